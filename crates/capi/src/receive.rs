//! Posting receives, on a queue pair and on a shared queue.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use mlx5_direct::{PostError, Sge};

use crate::boundary::{Failure, Result, check_flags, guard, remember};
use crate::qp::m5d_qp;
use crate::region::{Room, list, m5d_sge};
use crate::sending::{AnySender, MORE, wrong_transport};
use crate::srq::m5d_srq;

/// The same expression for every transport that receives.
macro_rules! on_receiver {
    ($qp:expr, |$queue:ident| $body:expr, else $otherwise:expr) => {
        match &mut $qp.sender {
            AnySender::Reliable(sender) => on_receiver!(@ sender, $queue, $body),
            AnySender::Unreliable(sender) => on_receiver!(@ sender, $queue, $body),
            AnySender::Datagram(sender) => on_receiver!(@ sender, $queue, $body),
            _ => $otherwise,
        }
    };
    (@ $sender:ident, $queue:ident, $body:expr) => {{
        let $queue = $sender.apart_from_sends();
        $body
    }};
}

/// Posts on a queue pair or a shared queue. A batch that is never dropped never tells the device.
macro_rules! receive {
    ($queue:expr, $into:expr, $id:expr, $flags:expr) => {
        // SAFETY: the header's contract.
        unsafe {
            match $flags & MORE {
                0 => $queue.receive_raw($into, $id),
                _ => ManuallyDrop::new($queue.receive_batch()).receive_raw($into, $id),
            }
        }
    };
}

/// Shows the device every receive that has been posted.
pub(crate) fn show_receives(qp: &mut m5d_qp) {
    on_receiver!(qp, |queue| queue.receive_batch().ring(), else ());
}

/// What a refusal does first, as on a send queue.
trait Show {
    fn show(&mut self);

    #[cold]
    #[inline(never)]
    fn refuse(&mut self, error: PostError) -> c_int {
        self.fail(error.into())
    }

    #[cold]
    #[inline(never)]
    extern "C" fn refuse_flags(&mut self, flags: u64) -> c_int {
        self.attempt(flags, |_| Ok(()))
    }

    #[cold]
    #[inline(never)]
    fn fail(&mut self, failure: Failure) -> c_int {
        self.show();
        remember(failure)
    }

    #[inline(always)]
    fn attempt(&mut self, flags: u64, post: impl FnOnce(&mut Self) -> Result<()>) -> c_int {
        guard(
            || match check_flags(flags, MORE, "flags").and_then(|()| post(self)) {
                Ok(()) => 0,
                Err(failure) => self.fail(failure),
            },
        )
    }
}

impl Show for m5d_qp {
    fn show(&mut self) {
        show_receives(self);
    }
}

impl Show for m5d_srq {
    fn show(&mut self) {
        self.queue.receive_batch().ring();
    }
}

/// Posts `piece` for one message, which yields a completion with `id`. The only flag is M5D_MORE. A
/// datagram needs M5D_DATAGRAM_HEADER_BYTES more room than its message. On a queue pair with a shared
/// queue, the receive goes there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_receive(
    qp: Option<&mut m5d_qp>,
    piece: m5d_sge,
    id: u64,
    flags: u64,
) -> c_int {
    #[inline(never)]
    unsafe extern "C" fn general(qp: &mut m5d_qp, piece: m5d_sge, id: u64, flags: u64) -> c_int {
        qp.attempt(flags, |qp| {
            on_receiver!(qp, |queue| Ok(receive!(queue, Sge::from(piece), id, flags)?), else Err(wrong_transport()))
        })
    }

    let qp = need_quickly!(qp);
    if flags > MORE || !matches!(qp.sender, AnySender::Reliable(_)) {
        // SAFETY: the header's contract.
        return unsafe { general(qp, piece, id, flags) };
    }
    guard(|| {
        let posted =
            on_receiver!(qp, |queue| receive!(queue, Sge::from(piece), id, flags), else Ok(()));
        posted.map_or_else(|error| qp.refuse(error), |()| 0)
    })
}

/// As m5d_receive, for one message into up to max_scatter pieces.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_receive_list(
    qp: Option<&mut m5d_qp>,
    pieces: *const m5d_sge,
    count: usize,
    id: u64,
    flags: u64,
) -> c_int {
    need_quickly!(qp).attempt(flags, |qp| {
        let room = &mut Room::new();
        // SAFETY: the header's contract.
        let pieces = unsafe { list(room, pieces, count) }?;
        on_receiver!(qp, |queue| Ok(receive!(queue, pieces, id, flags)?), else Err(wrong_transport()))
    })
}

/// As m5d_receive, on a shared queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_srq_receive(
    srq: Option<&mut m5d_srq>,
    piece: m5d_sge,
    id: u64,
    flags: u64,
) -> c_int {
    let srq = need_quickly!(srq);
    if flags > MORE {
        return srq.refuse_flags(flags);
    }
    guard(|| {
        receive!(srq.queue, Sge::from(piece), id, flags)
            .map_or_else(|error| srq.refuse(error), |()| 0)
    })
}

/// As m5d_receive_list, on a shared queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_srq_receive_list(
    srq: Option<&mut m5d_srq>,
    pieces: *const m5d_sge,
    count: usize,
    id: u64,
    flags: u64,
) -> c_int {
    need_quickly!(srq).attempt(flags, |srq| {
        let room = &mut Room::new();
        // SAFETY: the header's contract.
        let pieces = unsafe { list(room, pieces, count) }?;
        Ok(receive!(srq.queue, pieces, id, flags)?)
    })
}

/// Shows the device the receives that were posted with M5D_MORE.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_srq_ring(srq: Option<&mut m5d_srq>) -> c_int {
    need_quickly!(srq).attempt(0, |srq| {
        srq.show();
        Ok(())
    })
}
