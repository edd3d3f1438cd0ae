//! Pages for registered memory: huge where there are any, near the device, and faulted in.

#![allow(unsafe_code)]

use std::ffi::c_ulong;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{io, slice};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::error::{Error, Result};
use crate::verbs::{ProtectionDomain, Registration};
use crate::work::Access;

const SMALL_PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// How a pool or region gets and registers its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryOptions {
    huge_pages: bool,
    access: Access,
}

impl MemoryOptions {
    /// Pinned, ordered, and on huge pages from 1 MiB up where the host has any.
    pub const fn new() -> Self {
        Self {
            huge_pages: true,
            access: Access::empty(),
        }
    }

    /// Whether to use huge pages where the host has any.
    #[must_use]
    pub fn huge_pages(mut self, wanted: bool) -> Self {
        self.huge_pages = wanted;
        self
    }

    /// Lets the device reorder its writes on the PCIe bus, which is faster on some hosts. Only a
    /// completion then tells that data has landed.
    #[must_use]
    pub fn relaxed_ordering(mut self, wanted: bool) -> Self {
        self.access.set(Access::RELAXED_ORDERING, wanted);
        self
    }

    /// Leaves the pages unpinned and untouched until the CPU or the device uses them.
    #[must_use]
    pub fn on_demand(mut self, wanted: bool) -> Self {
        self.access.set(Access::ON_DEMAND, wanted);
        self
    }
}

impl Default for MemoryOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// Zeroed, page-aligned memory with its registration, which unmaps it only once the device has
/// let go.
pub struct Mapping {
    pub registration: Arc<Registration>,
    start: NonNull<u8>,
    len: usize,
    options: MemoryOptions,
}

// SAFETY: the pointer is to memory that the registration owns; access follows the borrow rules.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(
        domain: &ProtectionDomain,
        len: usize,
        access: Access,
        options: MemoryOptions,
    ) -> Result<Self> {
        let pinned = !options.access.contains(Access::ON_DEMAND);
        match pinned {
            true => Error::check_range("the size to pin, in bytes,", len, 1, host_memory())?,
            false => Error::check_range("the region's size", len, 1, isize::MAX as usize)?,
        }
        let pages = map(len, options.huge_pages && pinned)
            .map_err(|cause| Error::os(format_args!("mapping {len} bytes"), cause))?;
        if let Some(node) = domain.device_info().numa_node {
            prefer_node(&pages, node);
        }
        let start =
            NonNull::new(pages.as_mut_ptr()).ok_or_else(|| Error::invalid("mapped at zero"))?;
        // SAFETY: the registration owns the pages, and the types above lend them only as its
        // access allows.
        let registration = unsafe {
            let access = access | options.access;
            Registration::owning(domain, start.as_ptr(), len, access, Box::new(pages))?
        };
        // Only now, so that a size past `ulimit -l` is refused before any page is touched.
        for offset in (0..if pinned { len } else { 0 }).step_by(SMALL_PAGE) {
            // SAFETY: inside the mapping, which nobody else knows of yet.
            unsafe { start.add(offset).write_volatile(0) };
        }
        Ok(Self {
            registration: Arc::new(registration),
            start,
            len,
            options,
        })
    }

    /// Changes the access. No request or window may still use the memory.
    pub fn reregister(&mut self, access: Access) -> Result<()> {
        let registration = Arc::get_mut(&mut self.registration).ok_or_else(|| {
            Error::invalid("a slice or window of the region is still alive, or under way")
        })?;
        // SAFETY: the memory stays the same, and `&mut self` shows that none of it is lent.
        unsafe { registration.reregister(None, access | self.options.access) }
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The memory, rounded up to whole words.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is whole pages, so aligned and long enough.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), self.len.div_ceil(8)) }
    }

    /// # Safety
    /// Nothing writes the memory while the slice lives: no peer, request or atomic.
    #[inline]
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is this long, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    /// # Safety
    /// No peer or request writes the memory while the slice lives.
    #[inline]
    pub unsafe fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, and the caller rules out other writers.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Registration {
    /// Maps `len` zeroed, page-aligned bytes as a pool or a region would, and registers them. They
    /// start at the address of [`remote`](Self::remote), and are unmapped with the registration.
    pub fn allocate(
        domain: &impl AsRef<ProtectionDomain>,
        len: usize,
        access: Access,
        mut options: MemoryOptions,
    ) -> Result<Self> {
        if access.contains(Access::ZERO_BASED) {
            return Err(Error::invalid(
                "allocated memory cannot be zero-based, since only its address leads to it",
            ));
        }
        options.access |= access & Access::ON_DEMAND;
        let mapping = Mapping::new(domain.as_ref(), len, access, options)?;
        Arc::into_inner(mapping.registration)
            .ok_or_else(|| Error::invalid("the new registration is shared"))
    }
}

fn map(len: usize, huge_pages: bool) -> io::Result<MmapRaw> {
    let worth_it = huge_pages && len >= HUGE_PAGE / 2;
    if worth_it
        && let Ok(pages) = MmapOptions::new()
            .len(len.next_multiple_of(HUGE_PAGE))
            .huge(Some(HUGE_PAGE.ilog2() as u8))
            .map_anon()
    {
        return Ok(pages.into());
    }
    let pages = MmapOptions::new().len(len).map_anon()?;
    if worth_it {
        // A kernel without transparent huge pages refuses, and small pages will do.
        let _ = pages.advise(Advice::HugePage);
    }
    Ok(pages.into())
}

/// A preference only: where the kernel or a container refuses, any node will do.
fn prefer_node(pages: &MmapRaw, node: u32) {
    const BITS: usize = c_ulong::BITS as usize;
    let mut nodes: [c_ulong; 16] = [0; 16];
    let Some(word) = nodes.get_mut(node as usize / BITS) else {
        return;
    };
    *word = 1 << (node as usize % BITS);
    let (start, len, count) = (pages.as_mut_ptr(), pages.len(), nodes.len() * BITS);
    // SAFETY: the range is our mapping, and `nodes` has `count` bits.
    unsafe {
        libc::syscall(
            libc::SYS_mbind,
            start,
            len,
            libc::MPOL_PREFERRED,
            nodes.as_ptr(),
            count,
            0,
        )
    };
}

fn host_memory() -> usize {
    let host = rustix::system::sysinfo();
    (host.totalram as usize).saturating_mul(host.mem_unit as usize)
}
