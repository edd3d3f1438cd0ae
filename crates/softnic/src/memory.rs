//! Every access to memory that the application can also reach.
//!
//! The application reads and writes these bytes while the card does, so no reference to them is
//! ever made. All accesses are atomic: aligned 8-byte words are never torn, and the bytes of a
//! write become visible in ascending order.
//!
//! A card pins pages and keeps them if the application unmaps them. A thread cannot, so the one
//! thing asked of the application is to keep a ring or region mapped until it has destroyed it.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::RawFd,
    ptr,
    sync::{
        Arc, LazyLock,
        atomic::{
            AtomicU8, AtomicU32, AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
};

use memmap2::MmapOptions;
use rustix::{io::Errno, param::page_size};

use crate::memlock::Charge;

/// A range of the process's memory. Accesses outside it panic.
#[derive(Clone)]
pub struct Memory {
    start: usize,
    length: usize,
    /// The mapping or the memlock charge behind the range.
    _owner: Option<Arc<dyn Send + Sync>>,
}

impl Memory {
    /// Checks, faults in and charges a range of the application's, like `ib_umem_get`.
    pub fn pin(address: u64, length: u64, writable: bool) -> Result<Self, Errno> {
        let mut memory = Self::on_demand(address, length)?;
        memory._owner = Some(Arc::new(Charge::new(address, address + length)?));
        memory.fault_in(writable)?;
        Ok(memory)
    }

    /// A range that may be unmapped: call [`Self::fault_in`] on a part before each access to it.
    pub fn on_demand(address: u64, length: u64) -> Result<Self, Errno> {
        if length == 0 || address.checked_add(length).is_none() {
            return Err(Errno::INVAL);
        }
        Ok(Self {
            start: address as usize,
            length: length as usize,
            _owner: None,
        })
    }

    /// Maps part of a file for the card's own use.
    pub fn map(file: RawFd, offset: u64, length: usize, writable: bool) -> Result<Self, Errno> {
        let mut options = MmapOptions::new();
        options.offset(offset).len(length);
        let mapping = if writable {
            options.map_raw(file)
        } else {
            options.map_raw_read_only(file)
        };
        let mapping =
            mapping.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::INVAL))?;
        let start = mapping.as_ptr().expose_provenance();
        Ok(Self {
            start,
            length,
            _owner: Some(Arc::new(mapping)),
        })
    }

    /// An argument of a system call.
    ///
    /// # Safety
    ///
    /// Unless it is null, the range must stay valid while the result or any part of it is in use.
    pub unsafe fn argument(address: u64, length: usize) -> Result<Self, Errno> {
        if address == 0 {
            return Err(Errno::FAULT);
        }
        Ok(Self {
            start: address as usize,
            length,
            _owner: None,
        })
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// Tells ranges apart by where they start.
    pub fn identity(&self) -> usize {
        self.start
    }

    pub fn is_aligned(&self, alignment: usize) -> bool {
        self.start.is_multiple_of(alignment)
    }

    pub fn part(&self, offset: usize, length: usize) -> Option<Self> {
        (offset.checked_add(length)? <= self.length).then(|| Self {
            start: self.start + offset,
            length,
            _owner: self._owner.clone(),
        })
    }

    /// Fails unless every page is mapped with the access asked for.
    pub fn fault_in(&self, writable: bool) -> Result<(), Errno> {
        /// Before Linux 5.14 a range can only be checked for holes.
        static CAN_POPULATE: LazyLock<bool> = LazyLock::new(|| {
            let probe = 0u8;
            advise((&raw const probe).addr(), 1, libc::MADV_POPULATE_READ).is_ok()
        });
        let advice = match (*CAN_POPULATE, writable) {
            (true, true) => libc::MADV_POPULATE_WRITE,
            (true, false) => libc::MADV_POPULATE_READ,
            (false, _) => libc::MADV_WILLNEED,
        };
        advise(self.start, self.length, advice).map_err(|_| Errno::FAULT)
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let source = self.pointer(offset, into.len());
        let (mut done, length, target) = (0, into.len(), into.as_mut_ptr());
        while done < length {
            // SAFETY: `pointer` checked the range, and a word is only taken whole and aligned.
            unsafe {
                let at = source.add(done);
                if at.addr() & 7 == 0 && length - done >= 8 {
                    let word = AtomicU64::from_ptr(at.cast()).load(Acquire);
                    target.add(done).cast::<[u8; 8]>().write(word.to_ne_bytes());
                    done += 8;
                } else {
                    target.add(done).write(AtomicU8::from_ptr(at).load(Acquire));
                    done += 1;
                }
            }
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.pointer(offset, bytes.len());
        let (mut done, length, source) = (0, bytes.len(), bytes.as_ptr());
        while done < length {
            // SAFETY: `pointer` checked the range, and a word is only taken whole and aligned.
            unsafe {
                let at = target.add(done);
                if at.addr() & 7 == 0 && length - done >= 8 {
                    let word = u64::from_ne_bytes(source.add(done).cast::<[u8; 8]>().read());
                    AtomicU64::from_ptr(at.cast()).store(word, Release);
                    done += 8;
                } else {
                    AtomicU8::from_ptr(at).store(source.add(done).read(), Release);
                    done += 1;
                }
            }
        }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        self.read(0, &mut bytes);
        bytes
    }

    /// Reads a big-endian word of a doorbell record.
    pub fn record(&self, word: usize) -> u32 {
        u32::from_be(self.word32(word * 4).load(Acquire))
    }

    pub fn word32(&self, offset: usize) -> &AtomicU32 {
        let word = self.pointer(offset, 4).cast::<u32>();
        assert!(word.is_aligned());
        // SAFETY: the word is in range and aligned.
        unsafe { AtomicU32::from_ptr(word) }
    }

    #[inline]
    pub fn word64(&self, offset: usize) -> &AtomicU64 {
        let word = self.pointer(offset, 8).cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: the word is in range and aligned.
        unsafe { AtomicU64::from_ptr(word) }
    }

    #[inline]
    fn pointer(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(length <= self.length && offset <= self.length - length);
        ptr::with_exposed_provenance_mut(self.start + offset)
    }
}

fn advise(start: usize, length: usize, advice: libc::c_int) -> io::Result<()> {
    let lead = start % page_size();
    let page = ptr::with_exposed_provenance_mut(start - lead);
    // SAFETY: prefetching changes no byte, and the kernel checks the range.
    match unsafe { libc::madvise(page, length + lead, advice) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
