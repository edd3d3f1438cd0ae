//! Pools of registered buffers.

use std::fmt;

use super::mapping::Mapping;
use super::slot::Slots;
use super::{Buffer, BufferError, MemoryOptions};
use crate::error::{Error, ErrorKind, Result};
use crate::verbs::ProtectionDomain;
use crate::work::Access;

const CACHE_LINE: usize = 64;

/// Equal buffers, cut from one registration that no peer has a key to.
///
/// A dropped buffer returns here from any thread, without a lock. The pool itself can move to
/// another thread, but not be shared. Its memory lives until the pool and every buffer are gone.
pub struct BufferPool {
    slots: Slots,
    count: usize,
    capacity: usize,
}

impl BufferPool {
    /// `count` buffers of `capacity` bytes, below 2 GiB, each aligned to a cache line.
    ///
    /// They are pinned: past `ulimit -l` the error is [`MemoryLock`](ErrorKind::MemoryLock).
    pub fn new(
        domain: &impl AsRef<ProtectionDomain>,
        count: usize,
        capacity: usize,
    ) -> Result<Self> {
        Self::with_options(domain, count, capacity, MemoryOptions::new())
    }

    /// As [`new`](Self::new), with a choice of pages and registration.
    pub fn with_options(
        domain: &impl AsRef<ProtectionDomain>,
        count: usize,
        capacity: usize,
        options: MemoryOptions,
    ) -> Result<Self> {
        Error::check_range("a buffer's capacity", capacity, 1, i32::MAX as usize)?;
        Error::check_range("the number of buffers", count, 1, u32::MAX as usize)?;
        let stride = capacity.next_multiple_of(CACHE_LINE);
        let memory = Mapping::new(
            domain.as_ref(),
            count * stride,
            Access::LOCAL_WRITE,
            options,
        )?;
        let slots = Slots::new(memory, stride, capacity as u32).ok_or_else(|| {
            Error::new(
                ErrorKind::Limit,
                format!("no memory to track {count} buffers"),
            )
        })?;
        Ok(Self {
            slots,
            count,
            capacity,
        })
    }

    /// An empty buffer, or [`BufferError::PoolEmpty`]. It never waits.
    #[inline]
    pub fn take(&self) -> Result<Buffer, BufferError> {
        self.slots.take().map(Buffer).ok_or(BufferError::PoolEmpty)
    }

    /// A buffer of `len` bytes, to fill in place or read into. It holds what its last user left.
    #[inline]
    pub fn take_len(&self, len: usize) -> Result<Buffer, BufferError> {
        let mut buffer = self.take()?;
        buffer.set_len(len).map(|()| buffer)
    }

    /// A buffer that holds a copy of `bytes`.
    #[inline]
    pub fn copy_of(&self, bytes: &[u8]) -> Result<Buffer, BufferError> {
        let mut buffer = self.take()?;
        buffer.extend_from_slice(bytes).map(|()| buffer)
    }

    /// How many buffers it has, taken or not.
    pub fn buffer_count(&self) -> usize {
        self.count
    }

    /// The size of each buffer in bytes.
    pub fn buffer_capacity(&self) -> usize {
        self.capacity
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool")
            .field("count", &self.count)
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
