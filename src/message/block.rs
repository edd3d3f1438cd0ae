//! Memory that tells the registration cache of its end.

use std::cell::RefCell;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::rc::{Rc, Weak};

use memmap2::MmapMut;

use super::Messenger;
use super::cache::Cache;
use crate::{Error, Result};

/// Zeroed, page-aligned memory whose registration its [`Messenger`] keeps from one transfer to the
/// next. That holds for a slice of it in a blocking call too.
pub struct Block {
    pages: MmapMut,
    cache: Weak<RefCell<Cache>>,
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(cache) = self.cache.upgrade() {
            let start = self.as_ptr().addr();
            cache.borrow_mut().invalidate(start, self.len());
        }
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.pages
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages
    }
}

impl AsRef<[u8]> for Block {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Block {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes)", self.len())
    }
}

impl Messenger {
    /// A block of `len` bytes. It is registered when a transfer first needs that.
    #[allow(unsafe_code)]
    pub fn allocate(&self, len: usize) -> Result<Block> {
        let mut pages = MmapMut::map_anon(len)
            .map_err(|cause| Error::os(format_args!("mapping {len} bytes"), cause))?;
        // SAFETY: the block invalidates the range before it unmaps it.
        unsafe { self.hub.cache.borrow_mut().declare(&raw mut *pages) };
        let cache = Rc::downgrade(&self.hub.cache);
        Ok(Block { pages, cache })
    }
}
