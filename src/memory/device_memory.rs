//! Memory on the device.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{BufferError, Slice};
use crate::error::{Error, Result};
use crate::mlx5::barrier;
use crate::verbs::{DeviceAllocation, ProtectionDomain};
use crate::work::{Access, Address, RemoteRegion, Sge};

/// Registered memory on the device itself, which it can send from without a trip over PCIe.
///
/// There is little of it, typically 128 KiB for the whole host. The CPU reaches it by copy only.
pub struct DeviceMemory {
    allocation: DeviceAllocation,
}

impl DeviceMemory {
    /// `len` bytes, rounded up to a multiple of 4, that no peer can reach.
    pub fn new(domain: &impl AsRef<ProtectionDomain>, len: usize) -> Result<Self> {
        Self::with_access(domain, len, Access::empty())
    }

    /// As [`new`](Self::new), with the remote rights in `access`.
    pub fn with_access(
        domain: &impl AsRef<ProtectionDomain>,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let len = len.checked_next_multiple_of(4).unwrap_or(len);
        let access = access & Access::REMOTE | Access::LOCAL_WRITE;
        DeviceAllocation::new(domain.as_ref(), len, access).map(|allocation| Self { allocation })
    }

    /// Its size in bytes, which is never zero.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.allocation.words().len() * 4
    }

    /// Copies the bytes at `offset` into `out`. The offset and the length are multiples of 4.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let words = self.words_at(offset, out.len())?;
        for (chunk, word) in out.as_chunks_mut::<4>().0.iter_mut().zip(words) {
            *chunk = word.load(Ordering::Relaxed).to_ne_bytes();
        }
        Ok(())
    }

    /// Copies `bytes` to `offset`. The offset and the length are multiples of 4.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        store(self.words_at(offset, bytes.len())?, bytes);
        Ok(())
    }

    /// Copies a message of any length to the start, and gives the slice that sends it.
    ///
    /// It is refused while any slice of this memory is alive or under way.
    #[inline]
    pub fn stage(&mut self, message: &[u8]) -> Result<Slice, BufferError> {
        let (len, capacity) = (message.len(), self.len());
        if len > capacity {
            return Err(BufferError::TooLong { len, capacity });
        }
        let registration = &self.allocation.registration;
        if Arc::strong_count(registration) > 1 {
            return Err(BufferError::Busy);
        }
        store(self.allocation.words(), message);
        Ok(Slice {
            sge: Sge::new(Address::new(0), len as u32, registration.local_key()),
            registration: registration.clone(),
        })
    }

    /// A range of it as the local side of a request.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Result<Slice> {
        Slice::new(&self.allocation.registration, range)
    }

    /// What a peer needs to reach it, with the rights given to [`with_access`](Self::with_access).
    pub fn remote(&self) -> RemoteRegion {
        self.allocation.registration.remote()
    }

    fn words_at(&self, offset: usize, len: usize) -> Result<&[AtomicU32]> {
        if !(offset | len).is_multiple_of(4) {
            return Err(Error::invalid(format!(
                "device memory is copied in multiples of 4 bytes, not {len} at offset {offset}"
            )));
        }
        self.allocation.registration.checked_sge(offset, len)?;
        Ok(&self.allocation.words()[offset / 4..][..len / 4])
    }
}

/// Stores whole words only, padding the last with zeros.
#[inline]
fn store(words: &[AtomicU32], bytes: &[u8]) {
    let (whole, tail) = bytes.as_chunks::<4>();
    for (chunk, word) in whole.iter().zip(words) {
        word.store(u32::from_le_bytes(*chunk), Ordering::Relaxed);
    }
    if let Some(word) = words.get(whole.len()).filter(|_| !tail.is_empty()) {
        let last = tail
            .iter()
            .rfold(0, |last: u32, &byte| last << 8 | u32::from(byte));
        word.store(last, Ordering::Relaxed);
    }
    // The mapping may be write-combining; the bytes must reach the device before a doorbell record.
    barrier::flush_write_combining();
}

impl fmt::Debug for DeviceMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceMemory({} bytes)", self.len())
    }
}
