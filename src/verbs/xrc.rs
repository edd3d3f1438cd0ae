//! XRC domains.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use super::Device;
use super::context::Context;
use super::handle::Handle;
use crate::error::{Error, Result};
use crate::sys;

/// A group of XRC targets and the receive queues that they deliver to. Clones name the same domain.
#[derive(Clone)]
pub struct XrcDomain {
    handle: Arc<Handle<sys::ibv_xrcd, Arc<Context>>>,
}

impl XrcDomain {
    /// A domain that only this process uses.
    pub fn new(device: &Device) -> Result<Self> {
        Self::open(device, -1)
    }

    /// The domain that every process on this host gets by passing the same file. The first makes it.
    pub fn shared(device: &Device, file: impl AsFd) -> Result<Self> {
        Self::open(device, file.as_fd().as_raw_fd())
    }

    fn open(device: &Device, fd: RawFd) -> Result<Self> {
        let (context, name) = (device.context(), device.name());
        if !context.info.has_xrc {
            return Err(Error::unsupported(format!("{name} has no XRC transport")));
        }
        let mut attributes = sys::ibv_xrcd_init_attr {
            comp_mask: sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS,
            fd,
            oflags: libc::O_CREAT,
        };
        // SAFETY: the handle keeps the context open.
        let handle = unsafe {
            let domain = sys::ibv_open_xrcd(context.as_ptr(), &mut attributes);
            Handle::new(domain, sys::ibv_close_xrcd, context.clone())
        }
        .map_err(|cause| Error::os(format_args!("ibv_open_xrcd on {name}"), cause))?;
        Ok(Self {
            handle: Arc::new(handle),
        })
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.handle.needs()
    }

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_xrcd {
        self.handle.as_ptr()
    }
}

impl fmt::Debug for XrcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.context().name();
        f.debug_tuple("XrcDomain").field(&device).finish()
    }
}
