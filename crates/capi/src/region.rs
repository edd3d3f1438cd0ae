//! Registered memory, and the values that name a part of it.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use arrayvec::ArrayVec;
use mlx5_direct::{
    Access, Address, LocalKey, MemoryOptions, Registration, RemoteAddress, RemoteKey, RemoteRegion,
    Sge,
};

use self::m5d_access::*;
use crate::boundary::m5d_code::M5D_E_TOO_MANY_PIECES;
use crate::boundary::{
    Failure, Growable, Result, array, call, check_flags, copy_out, count, create, handle, release,
    write_info,
};
use crate::device::m5d_device;

/// The length of what m5d_region_export writes.
pub const M5D_REGION_BYTES: usize = 28;
const _: () = assert!(M5D_REGION_BYTES == RemoteRegion::BYTES);

/// More than any queue takes in one list.
const MOST_PIECES: usize = 64;

/// Memory that is registered with a device. Any thread may use it.
pub struct m5d_region {
    pub(crate) registration: Registration,
}

/// The bits that say what may be done with a region. They equal the IBV_ACCESS_ bits of these names.
#[repr(C)]
pub enum m5d_access {
    /// The device may write it: needed for receives, reads, and for the next two to write.
    M5D_ACCESS_LOCAL_WRITE = 1,
    /// Peers may write it.
    M5D_ACCESS_REMOTE_WRITE = 2,
    /// Peers may read it.
    M5D_ACCESS_REMOTE_READ = 4,
    /// Peers may use atomics on it.
    M5D_ACCESS_REMOTE_ATOMIC = 8,
    /// Its pages are not pinned; the device faults them in.
    M5D_ACCESS_ON_DEMAND = 64,
    /// The device may reorder its writes, so that only a completion tells that data has landed.
    M5D_ACCESS_RELAXED_ORDERING = 0x10_0000,
}

pub(crate) fn access_of(bits: u32) -> Result<Access> {
    let known = [
        M5D_ACCESS_LOCAL_WRITE,
        M5D_ACCESS_REMOTE_WRITE,
        M5D_ACCESS_REMOTE_READ,
        M5D_ACCESS_REMOTE_ATOMIC,
        M5D_ACCESS_ON_DEMAND,
        M5D_ACCESS_RELAXED_ORDERING,
    ];
    check_flags(bits, known.map(|bit| bit as u32).iter().sum(), "access")?;
    Ok(Access::from_bits_retain(bits))
}

/// A piece of local, registered memory. It has the layout of `struct ibv_sge`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct m5d_sge {
    /// Where it starts.
    pub address: u64,
    /// Its size in bytes, below 2 GiB.
    pub length: u32,
    /// The local key of its region.
    pub key: u32,
}

impl From<m5d_sge> for Sge {
    #[inline(always)]
    fn from(piece: m5d_sge) -> Self {
        Self::new(
            Address::new(piece.address),
            piece.length,
            LocalKey::new(piece.key),
        )
    }
}

/// Where a list is put in the engine's form.
pub(crate) type Room = ArrayVec<Sge, MOST_PIECES>;

/// # Safety
/// `pieces` is null, or has `count` of them.
#[inline(always)]
pub(crate) unsafe fn list(room: &mut Room, pieces: *const m5d_sge, count: usize) -> Result<&[Sge]> {
    if count > room.remaining_capacity() {
        return Err(Failure::new(
            M5D_E_TOO_MANY_PIECES,
            "no queue takes a list of more than 64 pieces",
        ));
    }
    // SAFETY: passed on from the caller.
    for &piece in unsafe { array(pieces, count, "pieces") }? {
        room.push(piece.into());
    }
    Ok(room)
}

/// A place in a peer's memory. Add to its address to move within the peer's region.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct m5d_remote {
    /// The address at the peer.
    pub address: u64,
    /// The remote key of the peer's region.
    pub key: u32,
    /// Never read.
    pub unused: u32,
}

impl From<m5d_remote> for RemoteAddress {
    #[inline(always)]
    fn from(remote: m5d_remote) -> Self {
        Self::new(Address::new(remote.address), RemoteKey::new(remote.key))
    }
}

/// Where a region is, and its keys. It grows.
#[repr(C)]
pub struct m5d_region_info {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// Bits of m5d_access.
    pub access: u32,
    /// Its first byte. For a dma-buf this is an offset, and not a pointer to follow.
    pub start: *mut c_void,
    /// Its size in bytes.
    pub length: usize,
    /// The key for an m5d_sge.
    pub local_key: u32,
    /// The key for a peer's m5d_remote.
    pub remote_key: u32,
}

// SAFETY: it is `repr(C)` integers and a pointer without gaps, the size first.
unsafe impl Growable for m5d_region_info {}

/// Maps `length` zeroed bytes and registers them with the m5d_access bits `access`. They are
/// page-aligned, near the device, faulted in, and from 1 MiB up on huge pages if the host has any.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_region_allocate(
    device: Option<&m5d_device>,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut m5d_region>>,
) -> c_int {
    create(out, || {
        let registration = Registration::allocate(
            &need!(device).domain,
            length,
            access_of(access)?,
            MemoryOptions::new(),
        )?;
        handle(m5d_region { registration })
    })
}

/// Registers the caller's memory, which stays allocated until the region is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_region_register(
    device: Option<&m5d_device>,
    start: Option<NonNull<c_void>>,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut m5d_region>>,
) -> c_int {
    create(out, || {
        let (domain, start) = (&need!(device).domain, need!(start).as_ptr().cast());
        // SAFETY: the caller keeps the memory allocated, and Rust has no reference to it.
        let registration = unsafe { Registration::new(domain, start, length, access_of(access)?) }?;
        handle(m5d_region { registration })
    })
}

/// Registers part of the dma-buf `fd`, such as GPU memory. Requests address it by offset in the dma-buf.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_region_register_dma_buf(
    device: Option<&m5d_device>,
    fd: c_int,
    offset: u64,
    length: usize,
    access: u32,
    out: Option<&mut MaybeUninit<*mut m5d_region>>,
) -> c_int {
    create(out, || {
        let domain = &need!(device).domain;
        if fd < 0 {
            return Err(Failure::invalid(format!(
                "`fd` is {fd}, which is no descriptor"
            )));
        }
        // SAFETY: the descriptor is only handed to the kernel, and Rust has no reference to the memory.
        let registration = unsafe {
            Registration::dma_buf(
                domain,
                BorrowedFd::borrow_raw(fd),
                offset,
                length,
                access_of(access)?,
            )
        }?;
        handle(m5d_region { registration })
    })
}

/// Deregisters the region, and unmaps it if the library mapped it. A request that still names it fails.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_region_release(region: Option<Box<m5d_region>>) -> c_int {
    release(region, "region")
}

/// Fills `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_region_query(
    region: Option<&m5d_region>,
    info: *mut m5d_region_info,
) -> c_int {
    let describe = || -> Result<m5d_region_info> {
        let registration = &need!(region).registration;
        let remote = registration.remote();
        Ok(m5d_region_info {
            size: 0,
            access: registration.access().bits(),
            start: ptr::with_exposed_provenance_mut(remote.start().address().get() as usize),
            length: remote.len(),
            local_key: registration.local_key().get(),
            remote_key: remote.start().key().get(),
        })
    };
    // SAFETY: the header's contract.
    call(|| unsafe { write_info(info, describe) })
}

/// Writes what a peer needs to reach the region, in a form that every later release reads. Returns
/// its length, which is M5D_REGION_BYTES, or a code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_region_export(
    region: Option<&m5d_region>,
    buffer: *mut c_void,
    capacity: usize,
) -> c_int {
    // SAFETY: the header's contract.
    count(|| unsafe {
        copy_out(
            &need!(region).registration.remote().to_bytes(),
            buffer,
            capacity,
        )
    })
}

/// Reads what a peer's m5d_region_export wrote: where its region starts, and how long that is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_remote_import(
    bytes: *const c_void,
    length: usize,
    start: Option<&mut MaybeUninit<m5d_remote>>,
    region_length: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    call(|| {
        let (start, region_length) = (need!(start), need!(region_length));
        // SAFETY: the header's contract.
        let region = RemoteRegion::from_bytes(unsafe { array(bytes.cast(), length, "bytes") }?)?;
        start.write(m5d_remote {
            address: region.start().address().get(),
            key: region.start().key().get(),
            unused: 0,
        });
        region_length.write(region.len());
        Ok(())
    })
}
