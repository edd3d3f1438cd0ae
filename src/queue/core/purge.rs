//! The end of a queue pair's life on its completion queues.
//!
//! libmlx5 does not clean a ring that it has handed over, so a CQE could outlive its queue pair and
//! be taken for one of the next with that number.

use std::ptr;
use std::rc::Rc;

use super::source::Entry;
use super::{CqCore, QpCore, Report};
use crate::memory::Held;
use crate::mlx5::Mark;
use crate::verbs::{Qp, QpAttributes, QpState};
use crate::work::{Details, Fault, QpNumber};

impl CqCore {
    /// Takes the entries of `qp` out of turn. `each` gives a report back to have it set aside.
    fn purge(&self, qp: &QpCore, each: &mut impl FnMut(Report) -> Option<Report>) {
        for position in self.source.consumed().. {
            let notice = match self.source.at(position) {
                None => break,
                Some(Entry::Mark(_)) => continue,
                Some(Entry::Notice(notice) | Entry::PageFault(notice)) => notice,
            };
            if (notice.is_receive && qp.receive.is_ring())
                || !self
                    .find(notice.details.qp)
                    .is_some_and(|found| ptr::eq(found, qp))
            {
                continue;
            }
            let (mut mark, mut used_up) = (Mark::Skip, false);
            while !used_up {
                let report;
                (report, used_up) = self.settle(qp, position, notice);
                if let Some(kept) = report.and_then(&mut *each) {
                    self.set_aside.borrow_mut().push_back(kept);
                    mark = Mark::SetAside;
                }
            }
            self.source.mark(position, mark);
        }
    }
}

impl QpCore {
    /// Gets every entry of the queue pair that is still to come into a place where `purge` finds it.
    fn quiesce(&self, qp: &mut Qp) {
        if self.receive.is_shared() {
            qp.stop_shared_receives();
        }
        self.cqs().for_each(|cq| cq.source.rescue());
    }

    /// Gives `each` every request that has not been polled, finished or not.
    fn collect(&self, mut each: impl FnMut(Report) -> Option<Report>) {
        self.cqs().for_each(|cq| cq.purge(self, &mut each));
        let (details, flushed) = (Details::bare(self.send.qp), Some(Fault::FLUSHED));
        self.send
            .clear(|record| _ = each(Report::send(record, details, flushed)));
        if !self.receive.is_shared() {
            self.receive
                .clear(|record| _ = each(Report::receive(record, self, details, flushed)));
        }
    }

    /// Moves `qp` to the reset state, and gives `each` every request that has not been polled.
    pub fn reset(&self, qp: &mut Qp, mut each: impl FnMut(Report)) -> crate::Result<()> {
        self.quiesce(qp);
        qp.modify(&QpAttributes::to(QpState::Reset))?;
        self.collect(|report| {
            each(report);
            None
        });
        Ok(())
    }

    /// Destroys `qp`, and frees the memory of its requests. Receives that it took from a shared
    /// queue are still reported, as flushed and of no queue pair, so that they can be posted again.
    pub(super) fn destroy(self: &Rc<Self>, mut qp: Qp) {
        self.quiesce(&mut qp);
        if !qp.destroy() {
            return std::mem::forget(self.clone());
        }
        self.collect(|report| {
            if self.receive.is_shared() && report.is_receive {
                return Some(Report {
                    details: Details::bare(QpNumber::new(0)),
                    fault: Some(Fault::FLUSHED),
                    ..report
                });
            }
            discard(report)
        });
        self.withdraw();
    }

    /// Destroys the XRC receive queue that this stands in for, if it is here.
    pub(super) fn destroy_xrc(self: &Rc<Self>) {
        if self.receive.with_srq(|_| ()).is_none() {
            return;
        }
        if !self.receive.destroy_srq() {
            return std::mem::forget(self.clone());
        }
        // The ring is gone, so the entries are passed over and not settled.
        let cq: &CqCore = &self.receive.cq;
        for position in cq.source.consumed().. {
            match cq.source.at(position) {
                None => break,
                Some(Entry::Mark(_)) => {}
                Some(_) => {
                    cq.source.mark(position, Mark::Skip);
                    // Its record was refunded, and the mark returns a credit as well.
                    cq.room.charge(1);
                }
            }
        }
        self.withdraw();
    }
}

fn discard(report: Report) -> Option<Report> {
    // SAFETY: the report owns it, and the device has let go of the queue pair.
    drop(unsafe { Held::from_raw(report.held) });
    None
}
