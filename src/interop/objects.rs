//! Adopting and lending contexts, domains and regions.

use super::{IbvContext, IbvMr, IbvPd, non_null};
use crate::error::Result;
use crate::verbs::{Context, Device, ProtectionDomain, Registration};
use crate::work::Access;

impl Device {
    /// A device over a context that the program opened, with a default protection domain of its own.
    ///
    /// The context's asynchronous events stay the program's to read, unless it calls
    /// [`next_event`](Self::next_event).
    ///
    /// # Safety
    /// `context` is null, which is refused, or stays open until the result and all that is made from
    /// it have been dropped.
    pub unsafe fn adopt(context: *mut impl IbvContext) -> Result<Self> {
        // SAFETY: passed on from the caller.
        Self::over(unsafe { Context::adopt(non_null(context, "context")?) }?)
    }

    /// Its `ibv_context`, which lasts as long as it does. Do not close it.
    pub fn as_raw<C: IbvContext>(&self) -> *mut C {
        self.context().as_ptr().cast()
    }
}

impl ProtectionDomain {
    /// A domain that the program allocated on the context of `device`. It is not a parent domain.
    ///
    /// # Safety
    /// `pd` is null, which is refused, or stays allocated until the result and all that is made from
    /// it have been dropped.
    pub unsafe fn adopt(device: &Device, pd: *mut impl IbvPd) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::borrowed(device, non_null(pd, "protection domain")?) }
    }

    /// Its `ibv_pd`, which lasts as long as it does. Destroy what is made on that before then.
    pub fn as_raw<P: IbvPd>(&self) -> *mut P {
        self.as_ptr().cast()
    }
}

impl Registration {
    /// A region that the program registered on `domain` with `access`, which verbs does not record.
    ///
    /// # Safety
    /// `mr` is null, which is refused, or stays registered until the result is dropped. Requests
    /// address it by its own addresses, or from zero if `access` is zero-based.
    pub unsafe fn adopt(
        domain: &impl AsRef<ProtectionDomain>,
        mr: *mut impl IbvMr,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::borrowed(domain.as_ref(), non_null(mr, "memory region")?, access) }
    }

    /// Its `ibv_mr`, which lasts as long as it does. Do not deregister it.
    pub fn as_raw<M: IbvMr>(&self) -> *mut M {
        self.as_ptr().cast()
    }
}
