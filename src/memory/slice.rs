//! Ranges of registered memory that a request can use without owning.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::verbs::Registration;
use crate::work::Sge;

/// A range of a writable [`Region`](super::Region) or of [`DeviceMemory`](super::DeviceMemory), as
/// the local side of a request. It keeps the memory registered until the request completes.
#[derive(Clone, Debug)]
pub struct Slice {
    pub(crate) registration: Arc<Registration>,
    pub(crate) sge: Sge,
}

impl Slice {
    #[inline]
    pub(super) fn new(registration: &Arc<Registration>, range: Range<usize>) -> Result<Self> {
        let len = range.end.checked_sub(range.start);
        let len =
            len.ok_or_else(|| Error::invalid(format!("the range {range:?} runs backwards")))?;
        Ok(Self {
            sge: registration.checked_sge(range.start, len)?,
            registration: registration.clone(),
        })
    }

    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.sge.len() as usize
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sge.is_empty()
    }
}
