//! The verbs memory window.

use std::sync::Arc;

use super::Registration;
use super::handle::Handle;
use crate::error::{Error, Result};
use crate::sys;
use crate::work::{RemoteKey, WindowKind};

/// A window, and the one region that it is ever bound to.
pub struct Window {
    handle: Handle<sys::ibv_mw, Arc<Registration>>,
}

impl Window {
    /// Gives the window's first key as well.
    pub fn new(region: Arc<Registration>, kind: WindowKind) -> Result<(Self, RemoteKey)> {
        let (pd, info) = (region.domain().as_ptr(), region.domain().device_info());
        let action = format!("ibv_alloc_mw of {kind:?} on {}", info.name);
        let kind = match kind {
            WindowKind::Type1 => sys::IBV_MW_TYPE_1,
            WindowKind::Type2 => sys::IBV_MW_TYPE_2,
        };
        // SAFETY: the handle keeps the region, and so its domain, alive.
        let handle =
            unsafe { Handle::new(sys::ibv_alloc_mw(pd, kind), sys::ibv_dealloc_mw, region) }
                .map_err(|cause| Error::os(action, cause))?;
        // SAFETY: the window is live.
        let key = RemoteKey::new(unsafe { (*handle.as_ptr()).rkey });
        Ok((Self { handle }, key))
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_mw {
        self.handle.as_ptr()
    }

    pub fn region(&self) -> &Registration {
        self.handle.needs()
    }
}
