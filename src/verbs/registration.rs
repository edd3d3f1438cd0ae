//! Registered memory.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::{fmt, io, ptr};

use super::ProtectionDomain;
use super::handle::{Handle, check};
use super::memlock::pinning_error;
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::work::{Access, Address, LocalKey, RemoteAddress, RemoteKey, RemoteRegion, Sge};

type Owner = Box<dyn Send + Sync>;

/// Memory that the caller manages, registered with a device: the memory of the `unsafe` tier.
///
/// [`BufferPool`](crate::BufferPool) and [`Region`](crate::Region) own their memory and are safe.
pub struct Registration {
    handle: Handle<sys::ibv_mr, (ProtectionDomain, Owner)>,
    start: Address,
    len: usize,
    access: Access,
}

impl Registration {
    /// Registers the `len` bytes at `start`.
    ///
    /// # Safety
    /// The memory stays allocated until the registration is dropped. With remote write or atomic
    /// access, a peer may change it at any time, so no reference to it may exist meanwhile.
    pub unsafe fn new(
        domain: &impl AsRef<ProtectionDomain>,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the memory alive.
        unsafe { Self::owning(domain.as_ref(), start, len, access, Box::new(())) }
    }

    /// # Safety
    /// As for [`new`](Self::new), but `owner` may be what keeps the memory allocated.
    pub(crate) unsafe fn owning(
        domain: &ProtectionDomain,
        memory: *mut u8,
        len: usize,
        access: Access,
        owner: Owner,
    ) -> Result<Self> {
        check_request(domain, len, access)?;
        let start = device_address(memory, access);
        let (pd, flags) = (domain.as_ptr(), verbs_flags(access));
        // SAFETY: the caller vouches for the memory; the new region is handed straight over.
        unsafe {
            let mr = sys::ibv_reg_mr_iova2(pd, memory.cast(), len, start.get(), flags);
            Self::wrap(mr, domain, start, len, access, owner)
        }
        .map_err(|cause| {
            let device = domain.context().name();
            pinning_error(format_args!("ibv_reg_mr of {len} bytes on {device}"), cause)
        })
    }

    /// Registers `len` bytes of a dma-buf, such as GPU memory, from `offset`. Requests address
    /// them by their offset in the dma-buf.
    ///
    /// # Safety
    /// With remote write or atomic access, no reference to a mapping of the dma-buf exists while
    /// it is registered.
    pub unsafe fn dma_buf(
        domain: &impl AsRef<ProtectionDomain>,
        buffer: impl AsFd,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let (domain, fd) = (domain.as_ref(), buffer.as_fd().as_raw_fd());
        check_request(domain, len, access)?;
        let flags = verbs_flags(access) as c_int;
        // SAFETY: the kernel holds the dma-buf; the new region is handed straight over.
        unsafe {
            let mr = sys::ibv_reg_dmabuf_mr(domain.as_ptr(), offset, len, offset, fd, flags);
            Self::wrap(mr, domain, Address::new(offset), len, access, Box::new(()))
        }
        .map_err(|cause| {
            let error = Error::os(format_args!("ibv_reg_dmabuf_mr of {len} bytes"), cause);
            let kind = error.kind();
            error.explained(
                kind,
                "it needs a dma-buf that covers the range, Linux 5.12 and a driver that supports it",
            )
        })
    }

    /// # Safety
    /// `mr` is null or a new region of `domain`, over memory that stays valid while `owner` lives.
    pub(super) unsafe fn wrap(
        mr: *mut sys::ibv_mr,
        domain: &ProtectionDomain,
        start: Address,
        len: usize,
        access: Access,
        owner: Owner,
    ) -> io::Result<Self> {
        Ok(Self {
            // SAFETY: passed on from the caller.
            handle: unsafe { Handle::new(mr, sys::ibv_dereg_mr, (domain.clone(), owner)) }?,
            start,
            len,
            access,
        })
    }

    /// # Safety
    /// `mr` is live, outlives the result, and was registered with `access`.
    pub(crate) unsafe fn borrowed(
        domain: &ProtectionDomain,
        mr: ptr::NonNull<sys::ibv_mr>,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe {
            let region: &sys::ibv_mr = mr.as_ref();
            if domain.or_sibling(region.pd, "memory region")? != *domain {
                return Err(Error::invalid(
                    "the memory region was made on another protection domain; adopt that domain, and use it here",
                ));
            }
            Ok(Self {
                handle: Handle::borrowed(mr, (domain.clone(), Box::new(()))),
                start: device_address(region.addr.cast(), access),
                len: region.length,
                access,
            })
        }
    }

    /// Changes the access, and the memory if `memory` is given. The keys may change.
    ///
    /// After an error the registration may be unusable, but still covers its old memory.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for the new memory and access. No request still uses the old.
    pub unsafe fn reregister(
        &mut self,
        memory: Option<(*mut u8, usize)>,
        access: Access,
    ) -> Result<()> {
        let (start, len) = memory.unwrap_or((ptr::null_mut(), self.len));
        check_request(self.domain(), len, access)?;
        if (access | self.access).contains(Access::ZERO_BASED) {
            return Err(Error::invalid(
                "a zero-based region cannot be re-registered",
            ));
        }
        let mut changes = sys::IBV_REREG_MR_CHANGE_ACCESS;
        if memory.is_some() {
            changes |= sys::IBV_REREG_MR_CHANGE_TRANSLATION;
        }
        let (changes, flags) = (changes as c_int, access.bits() as c_int);
        // SAFETY: the region is live, and the caller vouches for the memory.
        let code = unsafe {
            sys::ibv_rereg_mr(
                self.as_ptr(),
                changes,
                ptr::null_mut(),
                start.cast(),
                len,
                flags,
            )
        };
        if code != 0 {
            return Err(pinning_error("ibv_rereg_mr", io::Error::last_os_error()));
        }
        if memory.is_some() {
            (self.start, self.len) = (Address::of(start), len);
        }
        self.access = access;
        Ok(())
    }

    /// Faults the pages of an on-demand registration in, so that the first request need not wait.
    pub fn prefetch(&self, offset: usize, len: usize) -> Result<()> {
        let sge = self.checked_sge(offset, len)?;
        let mut piece = sys::ibv_sge {
            addr: sge.address.get(),
            length: sge.len,
            lkey: sge.key.get(),
        };
        let advice = match self.access.contains(Access::LOCAL_WRITE) {
            true => sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE,
            false => sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH,
        };
        const WAIT: u32 = 1;
        // SAFETY: the domain is live, and `piece` lies in one of its regions.
        let code =
            unsafe { sys::ibv_advise_mr(self.domain().as_ptr(), advice, WAIT, &mut piece, 1) };
        check(
            code,
            "ibv_advise_mr, which needs an on-demand registration,",
        )
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_mr {
        self.handle.as_ptr()
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.handle.needs().0
    }

    /// The key for local requests.
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        // SAFETY: the region is live.
        LocalKey::new(unsafe { (*self.handle.as_ptr()).lkey })
    }

    /// What a peer needs to reach the memory.
    pub fn remote(&self) -> RemoteRegion {
        // SAFETY: the region is live.
        let key = RemoteKey::new(unsafe { (*self.as_ptr()).rkey });
        let relaxed = self.access.contains(Access::RELAXED_ORDERING);
        let start = RemoteAddress::new(self.start, key).with_relaxed_ordering(relaxed);
        RemoteRegion::new(start, self.len)
    }

    /// The `len` bytes from `offset`, if they lie inside the registration.
    #[inline]
    pub fn sge(&self, offset: usize, len: usize) -> Option<Sge> {
        let short = u32::try_from(len).ok()?;
        (offset.checked_add(len)? <= self.len)
            .then(|| Sge::new(self.start.offset(offset), short, self.local_key()))
    }

    #[inline]
    pub(crate) fn checked_sge(&self, offset: usize, len: usize) -> Result<Sge> {
        self.sge(offset, len).ok_or_else(|| {
            Error::invalid(format!(
                "{len} bytes at offset {offset} are not a piece, below 4 GiB, of a region of {} bytes",
                self.len
            ))
        })
    }

    /// As dropping it. False means that the device refused, and its keys may still work.
    #[must_use]
    pub(crate) fn deregister(self) -> bool {
        self.handle.destroy()
    }

    /// The access that it was registered with.
    pub fn access(&self) -> Access {
        self.access
    }
}

fn device_address(memory: *mut u8, access: Access) -> Address {
    match access.contains(Access::ZERO_BASED) {
        true => Address::new(0),
        false => Address::of(memory),
    }
}

/// A device address of zero is what makes host memory zero-based; not every driver takes the flag.
fn verbs_flags(access: Access) -> u32 {
    access.difference(Access::ZERO_BASED).bits()
}

fn check_request(domain: &ProtectionDomain, len: usize, access: Access) -> Result<()> {
    let info = domain.device_info();
    Error::check_range("the region's size", len, 1, info.max_region_bytes as usize)?;
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
        && !access.contains(Access::LOCAL_WRITE)
    {
        return Err(Error::invalid(
            "remote write and atomic access need LOCAL_WRITE as well",
        ));
    }
    if access.contains(Access::ON_DEMAND) && !info.has_on_demand_paging {
        let message = format!("{} has no on-demand paging", info.name);
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(())
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("start", &self.start)
            .field("len", &self.len)
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}

const _: () = assert!(
    Access::LOCAL_WRITE.bits() == sys::IBV_ACCESS_LOCAL_WRITE
        && Access::REMOTE_WRITE.bits() == sys::IBV_ACCESS_REMOTE_WRITE
        && Access::REMOTE_READ.bits() == sys::IBV_ACCESS_REMOTE_READ
        && Access::REMOTE_ATOMIC.bits() == sys::IBV_ACCESS_REMOTE_ATOMIC
        && Access::WINDOW_BIND.bits() == sys::IBV_ACCESS_MW_BIND
        && Access::ZERO_BASED.bits() == sys::IBV_ACCESS_ZERO_BASED
        && Access::ON_DEMAND.bits() == sys::IBV_ACCESS_ON_DEMAND
        && Access::RELAXED_ORDERING.bits() == sys::IBV_ACCESS_RELAXED_ORDERING
);
