//! Puts a payload that came inside its CQE where its request wanted it.
//!
//! Only an adopted queue pair has these: the engine makes its own without scatter-to-CQE.

use super::{CqCore, QpCore, Report};
use crate::mlx5::{Peeked, fill_short};
use crate::work::{Fault, Notice, Status};

impl CqCore {
    /// The usual case, with no loop and no call: a short message that fits its receive's first piece.
    #[inline(always)]
    pub(super) fn take_short_message(&self, next: &Peeked) -> Option<Report> {
        let (qp, named) = (self.find_cached(next.cqe.qp_key())?, next.cqe.counter());
        // SAFETY: the CQE is moved past only below. Whoever adopted the queue pair vouched that the
        // CPU may write its buffers.
        if !unsafe {
            fill_short(
                qp.receive.first_piece(named)?,
                self.source.ring.short_payload(next),
            )
        } {
            return None;
        }
        let record = qp.receive.settle_direct(named)?;
        self.source.advance_past(next);
        Some(Report::receive(
            record,
            qp,
            next.cqe.without_head().details(true),
            None,
        ))
    }

    /// Copies the payload of the CQE at `position`, if it has one, and fails `notice` if that does
    /// not fit. Doing so again does no harm. The queue is a direct one.
    pub(super) fn deliver(&self, qp: &QpCore, position: u64, notice: &mut Notice) {
        // SAFETY: as above; the CQE stays as it is throughout.
        let fits = unsafe {
            match self.source.ring.payload_at(position) {
                None => true,
                Some(payload) if notice.is_receive => qp.receive.fill(notice.counter, payload),
                Some(payload) => qp.send.fill(notice.counter, payload),
            }
        };
        if !fits {
            notice.fault = Some(Fault {
                status: Status::LocalLength,
                vendor_code: 0,
            });
        }
    }
}
