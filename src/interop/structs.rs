//! The types that may stand for the structs of verbs.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::error::{Error, Result};

macro_rules! structs {
    ($($name:ident: $c_name:ident;)*) => {$(
        #[doc = concat!("A type whose pointers are pointers to a `struct ", stringify!($c_name), "`.")]
        ///
        /// # Safety
        /// It is opaque, or has the layout of that struct.
        pub unsafe trait $name {}

        // SAFETY: it is opaque.
        unsafe impl $name for c_void {}

        #[cfg(feature = "rdma-sys")]
        // SAFETY: it is that crate's binding to the struct.
        unsafe impl $name for rdma_sys::$c_name {}
    )*};
}

structs! {
    IbvContext: ibv_context;
    IbvPd: ibv_pd;
    IbvMr: ibv_mr;
    IbvCq: ibv_cq;
    IbvQp: ibv_qp;
    IbvSrq: ibv_srq;
    IbvSendWr: ibv_send_wr;
    IbvRecvWr: ibv_recv_wr;
    IbvWc: ibv_wc;
}

pub fn non_null<Ours, Theirs>(object: *mut Theirs, what: &str) -> Result<NonNull<Ours>> {
    NonNull::new(object.cast())
        .ok_or_else(|| Error::invalid(format!("the {what} to adopt is null")))
}
