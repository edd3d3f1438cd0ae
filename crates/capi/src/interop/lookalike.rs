//! Calls with the signatures and the meaning of those of verbs. An object that the engine does not drive
//! goes on to its provider, as the inline functions of `verbs.h` would send it.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use libc::{EINVAL, EIO, EOPNOTSUPP};
use mlx5_direct::interop;

use super::{CQS, QPS, SRQS};
use crate::boundary::{Failure, guard_or, null, remember};
use crate::qp::m5d_qp;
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

type Post<Queue, Request> = unsafe extern "C" fn(
    Option<NonNull<Queue>>,
    Option<NonNull<Request>>,
    *mut *mut Request,
) -> c_int;

/// A `post` with a null argument: refuses it, or if it was only `bad_wr` posts with a place for that.
///
/// # Safety
/// As for `post`.
#[cold]
#[inline(never)]
unsafe extern "C" fn with_null<Queue, Request>(
    queue: Option<NonNull<Queue>>,
    wr: Option<NonNull<Request>>,
    bad_wr: *mut *mut Request,
    post: Post<Queue, Request>,
    name_of_queue: &&'static str,
) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe {
        if queue.is_some() && wr.is_some() {
            return post(queue, wr, &mut ptr::null_mut());
        }
        null(if queue.is_none() {
            name_of_queue
        } else {
            &"wr"
        });
        refuse(wr.map_or(ptr::null_mut(), NonNull::as_ptr), bad_wr, EINVAL)
    }
}

/// # Safety
/// `bad_wr` is null, or a place for a pointer.
unsafe fn refuse<Request>(wr: *mut Request, bad_wr: *mut *mut Request, errno: c_int) -> c_int {
    if !bad_wr.is_null() {
        // SAFETY: passed on from the caller.
        unsafe { bad_wr.write(wr) };
    }
    errno
}

/// Hands a list to the `provider` of a queue that completes on `cq`.
///
/// # Safety
/// As for that function.
#[inline(never)]
unsafe extern "C" fn pass_on<Queue, Request>(
    queue: *mut Queue,
    wr: *mut Request,
    bad_wr: *mut *mut Request,
    provider: Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>,
    cq: *mut ibv_cq,
) -> c_int {
    // SAFETY: passed on from the caller.
    unsafe {
        match provider {
            _ if NonNull::new(cq).and_then(|cq| CQS.find(cq)).is_some() => {
                refuse_stranger(wr, bad_wr)
            }
            Some(post) => post(queue, wr, bad_wr),
            None => refuse(wr, bad_wr, EOPNOTSUPP),
        }
    }
}

/// The engine would drop the completions of a queue that it does not know.
///
/// # Safety
/// As for [`refuse`].
#[cold]
#[inline(never)]
unsafe extern "C" fn refuse_stranger<Request>(
    wr: *mut Request,
    bad_wr: *mut *mut Request,
) -> c_int {
    remember(Failure::invalid(
        "the engine drives this queue pair's completion queue, so adopt the queue pair too",
    ));
    // SAFETY: passed on from the caller.
    unsafe { refuse(wr, bad_wr, EINVAL) }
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
        qp: &mut m5d_qp,
        wr: *mut c_void,
        bad_wr: *mut *mut c_void,
    ) -> c_int {
        // SAFETY: the terms are those of verbs.
        guard_or(EIO, || unsafe {
            on_any!(&mut qp.sender, |sender| interop::post_send(
                sender.settled(),
                wr,
                bad_wr
            ))
        })
    }

    // SAFETY: the terms are those of verbs, and a handle leaves the table before it is freed.
    unsafe {
        let (Some(object), Some(first), false) = (qp, wr, bad_wr.is_null()) else {
            return with_null(qp, wr, bad_wr, m5d_ibv_post_send, &"qp");
        };
        let Some(mut driven) = QPS.find(object) else {
            let qp = object.as_ptr();
            return pass_on(
                qp,
                first.as_ptr(),
                bad_wr,
                (*(*qp).context).ops.post_send,
                (*qp).send_cq,
            );
        };
        let (wr, bad_wr) = (first.as_ptr().cast::<c_void>(), bad_wr.cast());
        match &driven.as_ref().sender {
            AnySender::Reliable(sender) if sender.is_idle() => {
                guard_or(EIO, || interop::post_send(sender.qp(), wr, bad_wr))
            }
            _ => general(driven.as_mut(), wr, bad_wr),
        }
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
        any: &AnySender,
        wr: *mut c_void,
        bad_wr: *mut *mut c_void,
    ) -> c_int {
        // SAFETY: the terms are those of verbs.
        guard_or(EIO, || unsafe {
            on_any!(any, |sender| interop::post_recv(sender.qp(), wr, bad_wr))
        })
    }

    // SAFETY: the terms are those of verbs, and a handle leaves the table before it is freed.
    unsafe {
        let (Some(object), Some(first), false) = (qp, wr, bad_wr.is_null()) else {
            return with_null(qp, wr, bad_wr, m5d_ibv_post_recv, &"qp");
        };
        let Some(driven) = QPS.find(object) else {
            let qp = object.as_ptr();
            return pass_on(
                qp,
                first.as_ptr(),
                bad_wr,
                (*(*qp).context).ops.post_recv,
                (*qp).recv_cq,
            );
        };
        let (wr, bad_wr) = (first.as_ptr().cast::<c_void>(), bad_wr.cast());
        match &driven.as_ref().sender {
            AnySender::Reliable(sender) => {
                guard_or(EIO, || interop::post_recv(sender.qp(), wr, bad_wr))
            }
            other => general(other, wr, bad_wr),
        }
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
        let (Some(object), Some(first), false) = (srq, wr, bad_wr.is_null()) else {
            return with_null(srq, wr, bad_wr, m5d_ibv_post_srq_recv, &"srq");
        };
        let Some(driven) = SRQS.find(object) else {
            let srq = object.as_ptr();
            return pass_on(
                srq,
                first.as_ptr(),
                bad_wr,
                (*(*srq).context).ops.post_srq_recv,
                ptr::null_mut(),
            );
        };
        guard_or(EIO, || {
            interop::post_srq_recv(
                &driven.as_ref().queue,
                first.as_ptr().cast::<c_void>(),
                bad_wr.cast(),
            )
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
        if let Some(object) = cq
            && let Some(driven) = CQS.find(object)
            && !driven.as_ref().queue.may_have_completions()
            && num_entries >= 0
            && wc.is_some()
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
