//! Buffers, owned alone or frozen and shared.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use super::slot::{SharedSlot, Slot};
use crate::error::{Error, ErrorKind};

/// Why a buffer could not be had or filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BufferError {
    /// Every buffer of the pool is in use.
    #[error("every buffer of the pool is in use; poll for completions, or make the pool larger")]
    PoolEmpty,
    /// The bytes do not fit.
    #[error("{len} bytes do not fit in {capacity}")]
    TooLong {
        /// The size that was asked for.
        len: usize,
        /// The size that there is room for.
        capacity: usize,
    },
    /// A request still reads the staged message.
    #[error("a request still reads the staged message; wait for its completion")]
    Busy,
}

impl From<BufferError> for Error {
    fn from(error: BufferError) -> Self {
        Self::new(ErrorKind::Limit, error.to_string())
    }
}

/// Registered bytes from a [`BufferPool`](super::BufferPool), like a `Vec<u8>` that cannot grow.
///
/// A send, write or read covers its [`len`](slice::len) bytes; a receive may fill all of its room.
/// A post takes the buffer, and the completion gives it back. Dropping it returns it to its pool.
#[repr(transparent)]
pub struct Buffer(pub(super) Slot);

impl Buffer {
    /// The most bytes that it can hold. After a datagram it is 40 less, until the next
    /// [`clear`](Self::clear) or receive.
    #[inline]
    pub fn capacity(&self) -> usize {
        (self.0.room().len() - self.0.skipped()) as usize
    }

    /// Empties it.
    #[inline]
    pub fn clear(&mut self) {
        self.0.select(0, 0);
    }

    /// Sets its length, up to its capacity. New bytes hold whatever was there before.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), BufferError> {
        let capacity = self.capacity();
        if len > capacity {
            return Err(BufferError::TooLong { len, capacity });
        }
        self.0.select(self.0.skipped(), len as u32);
        Ok(())
    }

    /// Appends all of `bytes`, or none.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), BufferError> {
        let end = self.len();
        self.set_len(end + bytes.len())?;
        self[end..].copy_from_slice(bytes);
        Ok(())
    }

    /// Makes it read-only, so that clones of it can be under way to many peers at once.
    #[inline]
    pub fn freeze(self) -> Frozen {
        Frozen(SharedSlot::new(self.0))
    }

    #[inline(always)]
    pub(crate) fn slot(&self) -> &Slot {
        &self.0
    }

    /// See [`Slot::select`].
    #[inline(always)]
    pub(crate) fn select(&mut self, skip: u32, len: u32) {
        self.0.select(skip, len);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends as much as fits.
impl io::Write for Buffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let fitting = &bytes[..bytes.len().min(self.capacity() - self.len())];
        self.extend_from_slice(fitting).map_err(io::Error::other)?;
        Ok(fitting.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity())
    }
}

/// A read-only [`Buffer`] whose clones share its bytes. The last to drop returns it to its pool.
#[derive(Clone)]
pub struct Frozen(pub(super) SharedSlot);

impl Frozen {
    /// Makes it writable again, if no other clone is alive or under way.
    #[inline]
    pub fn thaw(self) -> Result<Buffer, Self> {
        self.0.into_sole().map(Buffer).map_err(Self)
    }

    #[inline(always)]
    pub(crate) fn slot(&self) -> &Slot {
        self.0.slot()
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.slot().bytes()
    }
}

impl AsRef<[u8]> for Frozen {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frozen({} bytes)", self.len())
    }
}
