//! Protection domains and thread domains.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use super::context::Context;
use super::handle::Handle;
use super::{Device, DeviceInfo};
use crate::error::{Error, Result};
use crate::sys;

/// Tells live protection domains apart, and keeps none alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DomainId(pub usize);

/// A group of memory and queues that may be used together. Clones name the same domain.
///
/// Every [`Device`] has one, and stands in for it wherever a domain is asked for. Make another to
/// keep one set of peers away from another's memory.
#[derive(Clone)]
pub struct ProtectionDomain {
    handle: Arc<Handle<sys::ibv_pd, Arc<Context>>>,
}

impl ProtectionDomain {
    /// A new, empty domain on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Self::on(device.context().clone())
    }

    pub(super) fn on(context: Arc<Context>) -> Result<Self> {
        // SAFETY: the handle keeps the context open.
        let handle = unsafe {
            let pd = sys::ibv_alloc_pd(context.as_ptr());
            Handle::new(pd, sys::ibv_dealloc_pd, context.clone())
        };
        match handle {
            Ok(handle) => Ok(Self {
                handle: Arc::new(handle),
            }),
            Err(cause) => Err(Error::os(
                format_args!("ibv_alloc_pd on {}", context.name()),
                cause,
            )),
        }
    }

    /// # Safety
    /// `pd` is live, and outlives the result.
    pub(crate) unsafe fn borrowed(device: &Device, pd: NonNull<sys::ibv_pd>) -> Result<Self> {
        let context = device.context();
        // SAFETY: passed on from the caller.
        unsafe {
            context.check_is(pd.as_ref().context, "protection domain")?;
            Ok(Self {
                handle: Arc::new(Handle::borrowed(pd, context.clone())),
            })
        }
    }

    /// The domain of the `what` that was made on `pd`: this one, if that is it or a parent domain of
    /// it, or else another of its context.
    ///
    /// # Safety
    /// `pd` is live, and outlives the result.
    pub(super) unsafe fn or_sibling(&self, pd: *mut sys::ibv_pd, what: &str) -> Result<Self> {
        // SAFETY: both are live, and the caller vouches for the rest.
        unsafe {
            self.context().check_is((*pd).context, what)?;
            Ok(match (*pd).handle == (*self.as_ptr()).handle {
                true => self.clone(),
                false => Self {
                    handle: Arc::new(Handle::borrowed(
                        NonNull::new_unchecked(pd),
                        self.context().clone(),
                    )),
                },
            })
        }
    }

    #[inline]
    pub(crate) fn id(&self) -> DomainId {
        DomainId(self.as_ptr().addr())
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.handle.needs()
    }

    pub(crate) fn device_info(&self) -> &DeviceInfo {
        &self.context().info
    }

    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_pd {
        self.handle.as_ptr()
    }
}

impl PartialEq for ProtectionDomain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for ProtectionDomain {}

impl AsRef<ProtectionDomain> for ProtectionDomain {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.context().name();
        f.debug_tuple("ProtectionDomain").field(&device).finish()
    }
}

type Td = Handle<sys::ibv_td, ProtectionDomain>;

/// Where one thread makes its queues. With a verbs thread domain inside, they share a doorbell
/// register that nothing else uses, and libmlx5 takes no lock for them.
#[derive(Clone)]
pub struct ThreadDomain {
    protection: ProtectionDomain,
    parent: Option<Arc<Handle<sys::ibv_pd, Td>>>,
}

impl ThreadDomain {
    pub fn private(protection: &ProtectionDomain) -> Result<Self> {
        let context = protection.context().as_ptr();
        // SAFETY: the handle keeps the context open.
        let td = unsafe {
            let td = sys::ibv_alloc_td(context, &mut sys::ibv_td_init_attr::default());
            Handle::new(td, sys::ibv_dealloc_td, protection.clone())
        }
        .map_err(|cause| Error::os("ibv_alloc_td", cause))?;
        let mut attributes = sys::ibv_parent_domain_init_attr {
            pd: protection.as_ptr(),
            td: td.as_ptr(),
            ..Default::default()
        };
        // SAFETY: the handle keeps both domains alive.
        let parent = unsafe {
            let parent = sys::ibv_alloc_parent_domain(context, &mut attributes);
            Handle::new(parent, sys::ibv_dealloc_pd, td)
        }
        .map_err(|cause| Error::os("ibv_alloc_parent_domain", cause))?;
        Ok(Self {
            protection: protection.clone(),
            parent: Some(Arc::new(parent)),
        })
    }

    /// Its queue pairs ring the registers that libmlx5 shares out.
    pub fn shared(protection: &ProtectionDomain) -> Self {
        Self {
            protection: protection.clone(),
            parent: None,
        }
    }

    pub fn is_private(&self) -> bool {
        self.parent.is_some()
    }

    #[inline]
    pub fn protection(&self) -> &ProtectionDomain {
        &self.protection
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_pd {
        match &self.parent {
            Some(parent) => parent.as_ptr(),
            None => self.protection.as_ptr(),
        }
    }
}
