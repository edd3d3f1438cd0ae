//! Memory windows.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::verbs::{self, Registration};
use crate::work::{
    Access, Address, PostError, RemoteAddress, RemoteKey, RemoteRegion, WindowChange, WindowKind,
};

const LONGEST: usize = 1 << 31;

/// A key to part of a [`Region`](super::Region) that a queue pair grants and takes back, at the
/// cost of one request each. Dropping the window takes it back too.
pub struct Window {
    pub(crate) verbs: Arc<verbs::Window>,
    pub(crate) key: RemoteKey,
    kind: WindowKind,
}

impl Window {
    pub(super) fn new(region: Arc<Registration>, kind: WindowKind) -> Result<Self> {
        let (window, key) = verbs::Window::new(region, kind)?;
        Ok(Self {
            verbs: Arc::new(window),
            key,
            kind,
        })
    }

    /// Its kind.
    pub fn kind(&self) -> WindowKind {
        self.kind
    }

    /// The key of its latest bind.
    pub fn key(&self) -> RemoteKey {
        self.key
    }

    /// The bind of `range`, and what a peer will need to use it.
    pub(crate) fn binding(
        &self,
        range: Range<usize>,
        access: Access,
    ) -> Result<(WindowChange, RemoteRegion), PostError> {
        let (region, len) = (self.verbs.region(), range.len());
        let piece = region
            .sge(range.start, len)
            .filter(|_| (1..=LONGEST).contains(&len));
        let piece = piece.ok_or(PostError::WindowRange)?;
        let change = WindowChange {
            new_key: self.next_key(),
            start: piece.address(),
            len: piece.len(),
            access: access & Access::REMOTE,
            ..self.invalidation()
        };
        let start = RemoteAddress::new(change.start, change.new_key)
            .with_relaxed_ordering(region.access().contains(Access::RELAXED_ORDERING));
        Ok((change, RemoteRegion::new(start, len)))
    }

    pub(crate) fn invalidation(&self) -> WindowChange {
        WindowChange {
            kind: self.kind,
            current_key: self.key,
            // A window of type 1 is taken back by a bind of no bytes, which has a key of its own.
            new_key: match self.kind {
                WindowKind::Type1 => self.next_key(),
                WindowKind::Type2 => self.key,
            },
            region_key: self.verbs.region().local_key(),
            start: Address::new(0),
            len: 0,
            access: Access::empty(),
        }
    }

    /// The low byte of a key is the user's to vary, so that an old key stops working.
    fn next_key(&self) -> RemoteKey {
        let key = self.key.get();
        RemoteKey::new(key & !0xff | key.wrapping_add(1) & 0xff)
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window")
            .field(&self.kind)
            .field(&self.key)
            .finish()
    }
}
