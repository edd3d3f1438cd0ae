//! Calls with the arguments and the meaning of those of verbs.

#![allow(unsafe_code)]

use std::ffi::c_int;

use super::transport::Sends;
use super::{CompletionQueue, QueuePair, SharedReceiveQueue};
use crate::interop::{IbvRecvWr, IbvSendWr, IbvWc};

/// As `ibv_post_send`: posts the list `wr` under one doorbell, and gives zero. On a refusal it gives
/// an `errno` and sets `*bad_wr`, and the requests before that one are posted.
///
/// | `errno` | Cause |
/// |---|---|
/// | `ENOMEM` | `max_send_wr` requests are under way, or one has too many pieces or inline bytes |
/// | `EINVAL` | the queue pair is not ready to send, its transport lacks the opcode, or a piece has 2 GiB |
/// | `EOPNOTSUPP` | segmentation offload, or an atomic on a device without them |
///
/// Only what the program signals completes, so it must signal before the queue fills.
///
/// # Safety
/// As for `ibv_post_send`. The completion queue has room for every completion that can come before
/// the next poll. The CPU may read the first 18 bytes of an Ethernet frame at their address.
#[inline(always)]
pub unsafe fn post_send<T: Sends, W: IbvSendWr>(
    qp: &QueuePair<T>,
    wr: *mut W,
    bad_wr: *mut *mut W,
) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe { qp.core.send.post_like_verbs(wr.cast(), bad_wr.cast()) }
}

/// As `ibv_post_recv`: posts the list `wr`, and gives zero. On a refusal it gives an `errno` and sets
/// `*bad_wr`, and the receives before that one are posted.
///
/// It is `ENOMEM` if the queue is full. It is `EINVAL` for too many pieces, on a queue pair with a
/// shared queue, in the reset state, and for raw Ethernet until it is ready to receive.
///
/// # Safety
/// As for `ibv_post_recv`. The completion queue has room for every completion that can come before
/// the next [`poll_cq`] or post.
#[inline(always)]
pub unsafe fn post_recv<T: Sends, W: IbvRecvWr>(
    qp: &QueuePair<T>,
    wr: *mut W,
    bad_wr: *mut *mut W,
) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe {
        if qp.receive.is_shared() {
            crate::work::cold_path();
            *bad_wr = wr;
            return libc::EINVAL;
        }
        qp.receive.post_like_verbs(false, wr.cast(), bad_wr.cast())
    }
}

/// As `ibv_post_srq_recv`; see [`post_recv`].
///
/// # Safety
/// As for [`post_recv`].
#[inline(always)]
pub unsafe fn post_srq_recv<W: IbvRecvWr>(
    srq: &SharedReceiveQueue,
    wr: *mut W,
    bad_wr: *mut *mut W,
) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe { srq.queue.post_like_verbs(true, wr.cast(), bad_wr.cast()) }
}

/// As `ibv_poll_cq`: writes up to `num_entries` completions from `wc` on, and tells how many.
///
/// A buffer that was posted through the safe tier goes back to its pool.
///
/// # Safety
/// `wc` has room for `num_entries` of `struct ibv_wc`.
#[inline(always)]
pub unsafe fn poll_cq<W: IbvWc>(cq: &CompletionQueue, num_entries: c_int, wc: *mut W) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe {
        cq.core
            .poll_like_verbs(num_entries.max(0) as usize, wc.cast()) as c_int
    }
}

/// As `ibv_req_notify_cq`, for a program that reads the completion channel itself. Gives zero or an
/// `errno`.
///
/// Call [`count_cq_event`] for each event that comes of it.
pub fn req_notify_cq(cq: &CompletionQueue, solicited_only: c_int) -> c_int {
    let armed = cq
        .core
        .worker
        .check_present()
        .and_then(|()| cq.core.source.arm(solicited_only != 0));
    armed.map_or_else(|error| error.os_error().unwrap_or(libc::EINVAL), |()| 0)
}

/// Tells `cq` of an event that `ibv_get_cq_event` gave for it. The device ignores a request for the
/// next event unless that has counted all the earlier ones.
pub fn count_cq_event(cq: &CompletionQueue) {
    cq.core.source.count_wakeups(1);
}
