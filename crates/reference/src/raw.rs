//! The verbs pointers behind the objects, for the engine to adopt.

use std::ffi::c_void;

use crate::{CompletionQueue, Device, QueuePair, Region, SharedQueue};

macro_rules! lend {
    ($($owner:ident . $method:ident = $field:tt, $what:literal;)*) => {$(
        impl $owner {
            #[doc = concat!("Its `", $what, "`.")]
            pub fn $method(&self) -> *mut c_void {
                self.$field.raw.cast()
            }
        }
    )*};
}

lend! {
    Device.raw_context = context, "ibv_context";
    Device.raw_domain = protection, "ibv_pd";
    Region.raw = 0, "ibv_mr";
    CompletionQueue.raw = 0, "ibv_cq";
    SharedQueue.raw = 0, "ibv_srq";
    QueuePair.raw = object, "ibv_qp";
}
