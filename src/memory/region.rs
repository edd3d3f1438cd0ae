//! Memory that peers can reach, with their rights in its type.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::mapping::Mapping;
use super::{MemoryOptions, Slice, Window};
use crate::error::{Error, Result};
use crate::verbs::ProtectionDomain;
use crate::work::{Access, RemoteRegion, WindowKind};

mod sealed {
    pub trait Sealed {
        const ACCESS: crate::work::Access;
    }
}

/// What peers may do with a [`Region`]: [`RemoteRead`], [`RemoteWrite`] or [`Windowed`].
pub trait Exposure: sealed::Sealed {}

/// An [`Exposure`] under which a peer may write at any time.
pub trait PeerWritable: Exposure {}

/// Peers may read. The region derefs to `[u8]`.
#[derive(Debug)]
pub enum RemoteRead {}

/// Peers may read, write and use atomics. The region is reached by copy or through atomics.
#[derive(Debug)]
pub enum RemoteWrite {}

/// Peers may do only what a bound [`Window`] allows. The region is reached as for [`RemoteWrite`].
#[derive(Debug)]
pub enum Windowed {}

impl sealed::Sealed for RemoteRead {
    const ACCESS: Access = Access::REMOTE_READ;
}

impl sealed::Sealed for RemoteWrite {
    const ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE);
}

impl sealed::Sealed for Windowed {
    const ACCESS: Access = Access::LOCAL_WRITE.union(Access::WINDOW_BIND);
}

impl Exposure for RemoteRead {}
impl Exposure for RemoteWrite {}
impl Exposure for Windowed {}
impl PeerWritable for RemoteWrite {}
impl PeerWritable for Windowed {}

/// Zeroed, registered memory that peers reach with one-sided requests.
///
/// Dropping it ends their access, once no [`Slice`] or [`Window`] of it is left.
pub struct Region<E: Exposure> {
    memory: Mapping,
    exposure: PhantomData<E>,
}

/// `E`'s access, less what the device would refuse to register.
fn access_on<E: Exposure>(domain: &ProtectionDomain) -> Access {
    match domain.device_info().has_atomics {
        true => E::ACCESS,
        false => E::ACCESS.difference(Access::REMOTE_ATOMIC),
    }
}

impl<E: Exposure> Region<E> {
    /// A page-aligned region of `len` bytes, which is at least 1.
    ///
    /// It is pinned: past `ulimit -l` the error is [`MemoryLock`](crate::ErrorKind::MemoryLock).
    pub fn new(domain: &impl AsRef<ProtectionDomain>, len: usize) -> Result<Self> {
        Self::with_options(domain, len, MemoryOptions::new())
    }

    /// As [`new`](Self::new), with a choice of pages and registration.
    pub fn with_options(
        domain: &impl AsRef<ProtectionDomain>,
        len: usize,
        options: MemoryOptions,
    ) -> Result<Self> {
        let domain = domain.as_ref();
        Ok(Self {
            memory: Mapping::new(domain, len, access_on::<E>(domain), options)?,
            exposure: PhantomData,
        })
    }

    /// Its size in bytes, which is never zero.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Changes what peers may do, and keeps the contents. The remote key may change.
    ///
    /// It is refused while a [`Slice`] or [`Window`] of it is alive or under way. On failure the
    /// region comes back with the error.
    pub fn reregister<New: Exposure>(mut self) -> Result<Region<New>, ReregisterError<E>> {
        let access = access_on::<New>(self.memory.registration.domain());
        match self.memory.reregister(access) {
            Ok(()) => Ok(Region {
                memory: self.memory,
                exposure: PhantomData,
            }),
            Err(error) => Err(ReregisterError {
                error,
                region: self,
            }),
        }
    }
}

impl Region<RemoteRead> {
    /// What a peer needs to read it.
    pub fn remote(&self) -> RemoteRegion {
        self.memory.registration.remote()
    }
}

impl Region<RemoteWrite> {
    /// What a peer needs to read and write it.
    pub fn remote(&self) -> RemoteRegion {
        self.memory.registration.remote()
    }
}

impl Region<Windowed> {
    /// A window onto this region. It grants nothing until a queue pair binds it.
    pub fn window(&self, kind: WindowKind) -> Result<Window> {
        Window::new(self.memory.registration.clone(), kind)
    }
}

#[allow(unsafe_code)]
impl Deref for Region<RemoteRead> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: it is registered without any write access, and lends no atomics.
        unsafe { self.memory.bytes() }
    }
}

/// A peer that reads meanwhile may see any mix of old and new bytes.
#[allow(unsafe_code)]
impl DerefMut for Region<RemoteRead> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { self.memory.bytes_mut() }
    }
}

impl<E: PeerWritable> Region<E> {
    /// Copies the bytes at `offset` into `out`. No aligned word is torn; more than that may be.
    ///
    /// A range that does not lie inside the region is refused.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let mut words = self.words_over(offset, out.len())?.iter();
        let mut next = || -> [u8; 8] {
            let word = words.next().map_or(0, |word| word.load(Ordering::Relaxed));
            word.to_ne_bytes()
        };
        let (head, rest) = out.split_at_mut(unaligned_head(offset, out.len()));
        if !head.is_empty() {
            head.copy_from_slice(&next()[offset % 8..][..head.len()]);
        }
        let (whole, tail) = rest.as_chunks_mut::<8>();
        whole.fill_with(&mut next);
        tail.copy_from_slice(&next()[..tail.len()]);
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` to `offset`, if they fit there.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let mut words = self.words_over(offset, bytes.len())?.iter();
        fence(Ordering::Release);
        let (head, rest) = bytes.split_at(unaligned_head(offset, bytes.len()));
        if !head.is_empty() {
            patch(words.next(), offset % 8, head);
        }
        let (whole, tail) = rest.as_chunks::<8>();
        for (chunk, word) in whole.iter().zip(&mut words) {
            word.store(u64::from_ne_bytes(*chunk), Ordering::Relaxed);
        }
        patch(words.next(), 0, tail);
        Ok(())
    }

    /// The whole region as words: word `i` is bytes `8 * i..8 * i + 8`.
    ///
    /// A peer's atomics are atomic among themselves, but not with the CPU's read-modify-writes.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        &self.memory.words()[..self.len() / 8]
    }

    /// A range of it as the local side of a request: a source to send or write, or a place to
    /// read or receive into. It lies inside the region, and is shorter than 4 GiB.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Result<Slice> {
        Slice::new(&self.memory.registration, range)
    }

    fn words_over(&self, offset: usize, len: usize) -> Result<&[AtomicU64]> {
        match offset.checked_add(len) {
            Some(_) if len == 0 && offset <= self.len() => Ok(&[]),
            Some(end) if end <= self.len() => Ok(&self.memory.words()[offset / 8..end.div_ceil(8)]),
            _ => Err(Error::invalid(format!(
                "{len} bytes at offset {offset} lie outside a region of {} bytes",
                self.len()
            ))),
        }
    }
}

/// How many of `len` bytes at `offset` come before the first word boundary.
fn unaligned_head(offset: usize, len: usize) -> usize {
    (offset.wrapping_neg() % 8).min(len)
}

/// Changes part of a word. Narrower atomics would race with the word-sized ones, which Rust forbids.
fn patch(word: Option<&AtomicU64>, at: usize, bytes: &[u8]) {
    let Some(word) = word else { return };
    let _ = word.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| {
        let mut new = old.to_ne_bytes();
        new[at..][..bytes.len()].copy_from_slice(bytes);
        Some(u64::from_ne_bytes(new))
    });
}

impl<E: Exposure> fmt::Debug for Region<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region")
            .field(&self.memory.registration)
            .finish()
    }
}

/// Why a region could not be [re-registered](Region::reregister), with the region.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct ReregisterError<E: Exposure> {
    /// Why it failed.
    pub error: Error,
    /// The region, with its contents. If it was the device that refused, its keys may be dead.
    pub region: Region<E>,
}

impl<E: Exposure> fmt::Debug for ReregisterError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

/// Drops the region.
impl<E: Exposure> From<ReregisterError<E>> for Error {
    fn from(failure: ReregisterError<E>) -> Self {
        failure.error
    }
}
