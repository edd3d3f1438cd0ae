//! Working beside a program that makes its own verbs objects.
//!
//! | To | See |
//! |---|---|
//! | use the program's context, domain or region | [`Device::adopt`], [`ProtectionDomain::adopt`], [`Registration::adopt`] |
//! | drive the program's queues | [`Worker::adopt_queue_pair`], [`Worker::adopt_completion_queue`], [`Worker::adopt_shared_receive_queue`] |
//! | keep the program's work requests | [`post_send`], [`post_recv`], [`post_srq_recv`], [`poll_cq`], [`req_notify_cq`] |
//! | lend the engine's objects to verbs | `as_raw` on each of those types |
//!
//! Adopting borrows: the program still destroys its objects, after it has dropped what adopted them.
//!
//! Pointers may be to `c_void`, to the types of `rdma-sys` with the feature of that name, or to your
//! own bindings once they implement the traits here.
//!
//! [`Device::adopt`]: crate::Device::adopt
//! [`ProtectionDomain::adopt`]: crate::ProtectionDomain::adopt
//! [`Registration::adopt`]: crate::Registration::adopt
//! [`Worker::adopt_queue_pair`]: crate::Worker::adopt_queue_pair
//! [`Worker::adopt_completion_queue`]: crate::Worker::adopt_completion_queue
//! [`Worker::adopt_shared_receive_queue`]: crate::Worker::adopt_shared_receive_queue

#![allow(unsafe_code)]

mod objects;
mod structs;

pub use crate::queue::adopt::AdoptOptions;
pub use crate::queue::lookalike::{
    count_cq_event, poll_cq, post_recv, post_send, post_srq_recv, req_notify_cq,
};
pub(crate) use structs::non_null;
pub use structs::{IbvContext, IbvCq, IbvMr, IbvPd, IbvQp, IbvRecvWr, IbvSendWr, IbvSrq, IbvWc};
