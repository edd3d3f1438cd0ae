//! Calls with the signatures and the meaning of those of verbs. An object that the engine does not drive
//! goes on to its provider, as the inline functions of `verbs.h` would send it.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use libc::{EINVAL, EIO, EOPNOTSUPP};
use mlx5_direct::interop;

use super::{CQS, QPS, SRQS};
use crate::boundary::{Failure, guard_or, null, remember};
use crate::sending::{AnySender, on_any};
use crate::sys::{
    self, ibv_comp_channel, ibv_cq, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_srq, ibv_wc,
};

/// As `need_quickly`, with the result that verbs has for a bad argument.
macro_rules! need_or {
    ($argument:ident, $result:expr) => {
        match $argument {
            Some(present) => present,
            None => {
                null(&stringify!($argument));
                return $result;
            }
        }
    };
}

/// Runs `post`, with a place for the first request that is refused. That is `wr` unless it says otherwise.
///
/// # Safety
/// `bad_wr` is null, or a place for a pointer.
#[inline(always)]
unsafe fn refusing<Request>(
    wr: Option<NonNull<Request>>,
    bad_wr: *mut *mut Request,
    post: impl FnOnce(*mut Request, *mut *mut Request) -> c_int,
) -> c_int {
    let mut refused: *mut Request = wr.map_or(ptr::null_mut(), NonNull::as_ptr);
    let errno = guard_or(EIO, || {
        post(need_or!(wr, EINVAL).as_ptr(), &raw mut refused)
    });
    if errno != 0 && !bad_wr.is_null() {
        // SAFETY: passed on from the caller.
        unsafe { bad_wr.write(refused) };
    }
    errno
}

/// The engine would drop the completions of a queue that it does not know.
fn is_stranger_on(cq: *mut ibv_cq) -> bool {
    let is_driven = NonNull::new(cq).and_then(|cq| CQS.find(cq)).is_some();
    if is_driven {
        remember(Failure::invalid(
            "the engine drives this queue pair's completion queue, so adopt the queue pair too",
        ));
    }
    is_driven
}

/// As ibv_post_send. Returns 0, or an errno with `*bad_wr` set to the first request that was not
/// posted. Here and in the next two calls `bad_wr` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_ibv_post_send(
    qp: Option<NonNull<ibv_qp>>,
    wr: Option<NonNull<ibv_send_wr>>,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    #[inline(never)]
    unsafe extern "C" fn general(
        qp: Option<NonNull<ibv_qp>>,
        wr: Option<NonNull<ibv_send_wr>>,
        bad_wr: *mut *mut ibv_send_wr,
    ) -> c_int {
        // SAFETY: the terms are those of verbs, and a handle leaves the table before it is freed.
        unsafe {
            refusing(wr, bad_wr, |wr, bad_wr| {
                let qp = need_or!(qp, EINVAL);
                match (QPS.find(qp), qp.as_ptr()) {
                    (Some(mut driven), _) => on_any!(&mut driven.as_mut().sender, |sender| {
                        interop::post_send(sender.settled(), wr.cast::<c_void>(), bad_wr.cast())
                    }),
                    (None, qp) if is_stranger_on((*qp).send_cq) => EINVAL,
                    (None, qp) => (*(*qp).context)
                        .ops
                        .post_send
                        .map_or(EOPNOTSUPP, |post| post(qp, wr, bad_wr)),
                }
            })
        }
    }

    // SAFETY: as in `general`.
    unsafe {
        if let (Some(object), Some(first), false) = (qp, wr, bad_wr.is_null())
            && let Some(driven) = QPS.find(object)
            && let AnySender::Reliable(sender) = &driven.as_ref().sender
            && sender.is_idle()
        {
            return guard_or(EIO, || {
                interop::post_send(sender.qp(), first.as_ptr().cast::<c_void>(), bad_wr.cast())
            });
        }
        general(qp, wr, bad_wr)
    }
}

/// As ibv_post_recv.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_ibv_post_recv(
    qp: Option<NonNull<ibv_qp>>,
    wr: Option<NonNull<ibv_recv_wr>>,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    #[inline(never)]
    unsafe extern "C" fn general(
        qp: Option<NonNull<ibv_qp>>,
        wr: Option<NonNull<ibv_recv_wr>>,
        bad_wr: *mut *mut ibv_recv_wr,
    ) -> c_int {
        // SAFETY: the terms are those of verbs, and a handle leaves the table before it is freed.
        unsafe {
            refusing(wr, bad_wr, |wr, bad_wr| {
                let qp = need_or!(qp, EINVAL);
                match (QPS.find(qp), qp.as_ptr()) {
                    (Some(driven), _) => on_any!(&driven.as_ref().sender, |sender| {
                        interop::post_recv(sender.qp(), wr.cast::<c_void>(), bad_wr.cast())
                    }),
                    (None, qp) if is_stranger_on((*qp).recv_cq) => EINVAL,
                    (None, qp) => (*(*qp).context)
                        .ops
                        .post_recv
                        .map_or(EOPNOTSUPP, |post| post(qp, wr, bad_wr)),
                }
            })
        }
    }

    // SAFETY: as in `general`.
    unsafe {
        if let (Some(object), Some(first), false) = (qp, wr, bad_wr.is_null())
            && let Some(driven) = QPS.find(object)
            && let AnySender::Reliable(sender) = &driven.as_ref().sender
        {
            return guard_or(EIO, || {
                interop::post_recv(sender.qp(), first.as_ptr().cast::<c_void>(), bad_wr.cast())
            });
        }
        general(qp, wr, bad_wr)
    }
}

/// As ibv_post_srq_recv.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_ibv_post_srq_recv(
    srq: Option<NonNull<ibv_srq>>,
    wr: Option<NonNull<ibv_recv_wr>>,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the terms are those of verbs, and a handle leaves the table before it is freed.
    unsafe {
        refusing(wr, bad_wr, |wr, bad_wr| {
            let srq = need_or!(srq, EINVAL);
            match (SRQS.find(srq), srq.as_ptr()) {
                (Some(driven), _) => interop::post_srq_recv(
                    &driven.as_ref().queue,
                    wr.cast::<c_void>(),
                    bad_wr.cast(),
                ),
                (None, srq) => (*(*srq).context)
                    .ops
                    .post_srq_recv
                    .map_or(EOPNOTSUPP, |post| post(srq, wr, bad_wr)),
            }
        })
    }
}

/// As ibv_poll_cq. Returns how many completions it wrote, or a negative errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_ibv_poll_cq(
    cq: Option<NonNull<ibv_cq>>,
    num_entries: c_int,
    wc: Option<NonNull<ibv_wc>>,
) -> c_int {
    /// Apart, so that an empty poll saves no registers.
    #[inline(never)]
    unsafe extern "C" fn general(
        cq: Option<NonNull<ibv_cq>>,
        num_entries: c_int,
        wc: Option<NonNull<ibv_wc>>,
    ) -> c_int {
        let (cq, wc) = (need_or!(cq, -EINVAL), need_or!(wc, -EINVAL).as_ptr());
        if num_entries < 0 {
            remember(Failure::invalid("`num_entries` is negative"));
            return -EINVAL;
        }
        // SAFETY: the terms are those of verbs, and a handle leaves the table before it is freed.
        guard_or(-EIO, || unsafe {
            match (CQS.find(cq), cq.as_ptr()) {
                (Some(driven), _) => {
                    interop::poll_cq(&driven.as_ref().queue, num_entries, wc.cast::<c_void>())
                }
                (None, cq) => (*(*cq).context)
                    .ops
                    .poll_cq
                    .map_or(-EOPNOTSUPP, |poll| poll(cq, num_entries, wc)),
            }
        })
    }

    // SAFETY: as in `general`.
    unsafe {
        if let (Some(object), 0.., Some(_)) = (cq, num_entries, wc)
            && let Some(driven) = CQS.find(object)
            && !driven.as_ref().queue.may_have_completions()
        {
            return 0;
        }
        general(cq, num_entries, wc)
    }
}

/// As ibv_req_notify_cq. Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_ibv_req_notify_cq(
    cq: Option<NonNull<ibv_cq>>,
    solicited_only: c_int,
) -> c_int {
    let cq = need_or!(cq, EINVAL);
    // SAFETY: the terms are those of verbs, and a handle leaves the table before it is freed.
    guard_or(EIO, || unsafe {
        match (CQS.find(cq), cq.as_ptr()) {
            (Some(driven), _) => interop::req_notify_cq(&driven.as_ref().queue, solicited_only),
            (None, cq) => (*(*cq).context)
                .ops
                .req_notify_cq
                .map_or(EOPNOTSUPP, |arm| arm(cq, solicited_only)),
        }
    })
}

/// As ibv_get_cq_event. Returns 0, or -1 with errno set. It counts as a use of the completion queue that
/// it gives, whose events are still acknowledged with ibv_ack_cq_events.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_ibv_get_cq_event(
    channel: Option<NonNull<ibv_comp_channel>>,
    cq: Option<&mut MaybeUninit<*mut ibv_cq>>,
    cq_context: Option<&mut MaybeUninit<*mut c_void>>,
) -> c_int {
    let invalid = || -> c_int {
        // SAFETY: it is this thread's own.
        unsafe { libc::__errno_location().write(EINVAL) };
        -1
    };
    let channel = need_or!(channel, invalid());
    let (cq, cq_context) = (need_or!(cq, invalid()), need_or!(cq_context, invalid()));
    // SAFETY: the terms are those of verbs, and a handle leaves the table before it is freed.
    guard_or(-1, || unsafe {
        let result =
            sys::ibv_get_cq_event(channel.as_ptr(), cq.as_mut_ptr(), cq_context.as_mut_ptr());
        if result == 0
            && let Some(driven) = NonNull::new(cq.assume_init()).and_then(|cq| CQS.find(cq))
        {
            interop::count_cq_event(&driven.as_ref().queue);
        }
        result
    })
}
