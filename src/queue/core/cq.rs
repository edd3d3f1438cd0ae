//! Turns the entries of a completion queue into finished requests.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use super::ledger::{Reporting, SendRecord};
use super::receive::ReceiveRecord;
use super::room::{Lease, Room};
use super::source::{Entry, Shortcut, Source};
use super::{QpCore, Table, WorkerCore};
use crate::error::{Error, Result};
use crate::memory::{Held, RawHeld};
use crate::mlx5::{Cqe, Mark, Peeked, QpKey};
use crate::verbs::{Context, Cq, CqSpec, DeviceInfo};
use crate::work::{Details, Fault, Notice, Operation, QpNumber, cold_path};

/// A finished request. Whoever gets it owns `held`.
#[derive(Clone, Copy)]
pub struct Report {
    pub id: u64,
    pub held: RawHeld,
    pub operation: Operation,
    pub is_receive: bool,
    pub header_bytes: u8,
    /// Its byte count leaves the header out.
    pub details: Details,
    pub fault: Option<Fault>,
}

impl Report {
    #[inline(always)]
    pub(super) fn send(record: SendRecord, details: Details, fault: Option<Fault>) -> Self {
        Self {
            id: record.id,
            held: record.held,
            operation: record.kind.operation,
            is_receive: false,
            header_bytes: 0,
            details,
            fault,
        }
    }

    #[inline(always)]
    pub(super) fn receive(
        record: ReceiveRecord,
        qp: &QpCore,
        mut details: Details,
        fault: Option<Fault>,
    ) -> Self {
        if fault.is_none() {
            details.byte_count = details.byte_count.wrapping_sub(qp.header_bytes.into());
        }
        Self {
            id: record.id,
            held: record.held,
            operation: Operation::Receive,
            is_receive: true,
            header_bytes: qp.header_bytes,
            details,
            fault,
        }
    }
}

#[repr(C, align(128))]
pub struct CqCore {
    pub worker: Rc<WorkerCore>,
    /// The queue pair of the latest CQE, which is most often that of the next.
    last: Cell<NonNull<QpCore>>,
    last_key: Cell<QpKey>,
    /// The worker's table, or the private one.
    table: Cell<*const Table>,
    /// All ones if the user asked for timestamps.
    pub timestamp_mask: u64,
    pub source: Source,
    pub room: Room,
    /// Set while one receive queue has this queue to itself.
    private_table: Cell<Option<Rc<Table>>>,
    /// Shared receives whose queue pair was dropped before they were polled.
    pub(super) set_aside: RefCell<VecDeque<Report>>,
    /// Names the ring of lent buffers that reads this queue by itself, if one does.
    pub lender: Cell<Option<&'static str>>,
}

/// Twice the capacity, so that there are spare entries to lease; one less, since the ring is the
/// next power of two above.
fn entries_for(capacity: usize, device: &DeviceInfo) -> Result<usize> {
    let most = device.max_completions;
    Error::check_range("the completion queue's capacity", capacity, 1, most)?;
    Ok((2 * capacity - 1).min(most))
}

impl CqCore {
    pub fn new(
        worker: &Rc<WorkerCore>,
        context: &Arc<Context>,
        capacity: usize,
        timestamps: bool,
        compression: bool,
    ) -> Result<Rc<Self>> {
        worker.check_present()?;
        let spec = CqSpec {
            entries: entries_for(capacity, &context.info)?,
            timestamps,
            compression,
        };
        Self::driving(worker, Cq::new(context, spec)?, capacity, timestamps)
    }

    /// The queue over `verbs`, on which nothing is under way.
    pub fn driving(
        worker: &Rc<WorkerCore>,
        verbs: Cq,
        capacity: usize,
        timestamps: bool,
    ) -> Result<Rc<Self>> {
        let room = Room::new(capacity, verbs.entries());
        let source = match worker.is_direct {
            true => Source::direct(verbs)?,
            false => Source::fallback(verbs, timestamps)?,
        };
        room.resume(room.entries() as u64, source.consumed());
        Ok(Self::over(worker, source, room, timestamps))
    }

    pub(super) fn over(
        worker: &Rc<WorkerCore>,
        source: Source,
        room: Room,
        timestamps: bool,
    ) -> Rc<Self> {
        let core = Self {
            worker: worker.clone(),
            last_key: Cell::new(QpKey::NONE),
            last: Cell::new(NonNull::dangling()),
            table: Cell::new(Rc::as_ptr(&worker.table)),
            timestamp_mask: if timestamps { u64::MAX } else { 0 },
            source,
            room,
            private_table: Cell::new(None),
            set_aside: RefCell::default(),
            lender: Cell::new(None),
        };
        worker.cqs.add(core.source.id, core)
    }

    /// The verbs object, if the queue has it and no snapshot has taken it over.
    pub fn verbs(&self) -> Result<&Arc<Cq>> {
        self.worker.check_present()?;
        self.source
            .verbs
            .as_ref()
            .ok_or_else(|| self.worker.without_verbs())
    }

    pub fn resize(&self, capacity: usize) -> Result<()> {
        let verbs = self.verbs()?;
        let in_use = self.room.in_use(self.source.consumed()) as usize;
        self.source
            .resize(entries_for(capacity, &verbs.context().info)?.max(in_use))?;
        self.room.resize(capacity, verbs.entries());
        Ok(())
    }

    /// See [`Room::admit`]. Here the device must learn the consumer index: it never has more to write
    /// than was granted on the strength of a published index.
    #[inline]
    pub(super) fn admit(&self, lease: &Lease, wanted: u64) -> Option<u64> {
        self.room.admit(self.source.publish(), lease, wanted)
    }

    /// Takes credits whether there are any or not, since under verbs' rules the program answers for
    /// the room. It counts on all that it has polled, which a native poll does not publish.
    #[inline(always)]
    pub(super) fn overdraw(&self, credits: u64) {
        self.room.charge(credits);
        if self.room.is_overdrawn() {
            cold_path();
            self.publish_for_overdraft();
        }
    }

    /// As [`overdraw`](Self::overdraw) on the direct path, where it needs no call.
    #[inline(always)]
    pub(super) fn overdraw_on_ring(&self, credits: u64) {
        self.room.charge(credits);
        if self.room.is_overdrawn() {
            cold_path();
            self.source.ring.publish();
            self.room.published.set(self.source.ring.consumed());
        }
    }

    #[inline(always)]
    pub(super) fn publish_for_overdraft(&self) {
        self.room.published.set(self.source.publish());
    }

    pub(super) fn free_credits(&self) -> u64 {
        self.room.free(self.source.consumed())
    }

    /// Refuses a new queue of `worker` that this queue could not serve.
    pub fn check_usable_by(&self, worker: &Rc<WorkerCore>) -> Result<()> {
        worker.check_present()?;
        if !Rc::ptr_eq(worker, &self.worker) {
            Err(Error::invalid(
                "the completion or shared queue belongs to another worker",
            ))
        } else if self.is_dedicated() {
            Err(Error::invalid(
                "an XRC or raw Ethernet receive queue has this completion queue to itself",
            ))
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(super) fn is_dedicated(&self) -> bool {
        self.table.get() != Rc::as_ptr(&self.worker.table)
    }

    pub(super) fn is_dedicated_to(&self, core: *const QpCore) -> bool {
        // SAFETY: this queue owns the table.
        self.is_dedicated() && unsafe { (*self.table.get()).get(QpNumber::default()) } == core
    }

    /// Sends every completion to `core`, or with null goes back to the worker's table.
    ///
    /// # Safety
    /// `core` lives until this is called again.
    pub(super) unsafe fn dedicate(&self, core: *const QpCore) {
        // SAFETY: passed on from the caller.
        let private = (!core.is_null()).then(|| unsafe { Table::answering(core) });
        self.table
            .set(Rc::as_ptr(private.as_ref().unwrap_or(&self.worker.table)));
        self.private_table.set(private);
        // A frame's CQE has its flow tag for a key, which could be the one that means none.
        self.last
            .set(NonNull::new(core.cast_mut()).unwrap_or(NonNull::dangling()));
        self.forget_last();
    }

    pub(super) fn forget_last(&self) {
        self.last_key.set(QpKey::NONE);
    }

    #[inline(always)]
    pub(super) fn find(&self, qp: QpNumber) -> Option<&QpCore> {
        // SAFETY: this queue owns the table, from which a queue pair is removed before it is freed.
        // No caller keeps the reference while user code runs.
        unsafe { (*self.table.get()).get(qp).as_ref() }
    }

    #[inline(always)]
    pub(super) fn find_cached(&self, key: QpKey) -> Option<&QpCore> {
        if key == self.last_key.get() {
            // SAFETY: a queue pair clears the key before it is freed, to one that no CQE has.
            return Some(unsafe { self.last.get().as_ref() });
        }
        cold_path();
        let qp = self.find(key.number())?;
        self.last_key.set(key);
        self.last.set(qp.into());
        Some(qp)
    }

    /// The hot path: gives `finish` a successful request that is to be reported. `None` leaves all as
    /// it was.
    ///
    /// A CQE stays in the ring until the last request that it finishes has been reported.
    #[inline(always)]
    pub fn take_plain<R>(&self, next: &Peeked, finish: impl FnOnce(&Report) -> R) -> Option<R> {
        let cqe: &Cqe = &next.cqe;
        if cqe.is_plain_send() {
            let ledger = &self.find_cached(cqe.qp_key())?.send.ledger;
            let (counter, oldest) = ledger.oldest();
            let reporting = oldest.get().kind.reporting;
            let record = if counter as u16 != cqe.counter() {
                if reporting == Reporting::ON_FAILURE {
                    return None;
                }
                self.room.refund(1);
                ledger.take(counter, oldest)
            } else if reporting.is_bare() {
                let record = ledger.take_bare(counter, oldest);
                self.source.advance_past(next);
                // Apart from the others, so that the caller's code knows that nothing is held.
                return Some(finish(&Report::send(record, cqe.details(false), None)));
            } else if reporting != Reporting::ON_FAILURE {
                self.source.advance_past(next);
                ledger.take(counter, oldest)
            } else {
                return None;
            };
            Some(finish(&Report::send(record, cqe.details(false), None)))
        } else if cqe.is_plain_receive() {
            Some(finish(&self.take_plain_receive(next)?))
        } else {
            cold_path();
            None
        }
    }

    /// Of a plain send: takes it if it is the oldest request, of one block, and holds nothing.
    #[inline(always)]
    pub(super) fn take_bare_send(&self, next: &Peeked) -> Option<Report> {
        let ledger = &self.find_cached(next.cqe.qp_key())?.send.ledger;
        let (counter, oldest) = ledger.oldest();
        if counter as u16 != next.cqe.counter() || !oldest.get().kind.reporting.is_bare() {
            return None;
        }
        let record = ledger.take_bare(counter, oldest);
        self.source.advance_past(next);
        Some(Report::send(record, next.cqe.details(false), None))
    }

    #[inline(always)]
    pub(super) fn take_plain_receive(&self, next: &Peeked) -> Option<Report> {
        let qp = self.find_cached(next.cqe.qp_key())?;
        let record = qp.receive.settle_direct(next.cqe.counter())?;
        self.source.advance_past(next);
        Some(Report::receive(record, qp, next.cqe.details(true), None))
    }

    /// What [`take_plain`](Self::take_plain) leaves: on the fallback, everything.
    #[inline(never)]
    pub fn take_general(&self) -> Option<Report> {
        if let Some(next) = self.source.peek()
            && next.cqe.is_plain_send()
            && let Some(report) = self.take_after_unsignalled(&next)
        {
            return Some(report);
        }
        loop {
            match self.source.take_polled(
                #[inline(always)]
                |notice| self.settle_in_order(notice),
            ) {
                Shortcut::Taken((report, true)) => return Some(report),
                Shortcut::Taken((_, false)) => {}
                Shortcut::Empty => return None,
                Shortcut::Closed => return self.take_any(),
            }
        }
    }

    /// The usual case of selective signalling: a send that is to be reported, after some that are not.
    #[inline(always)]
    pub(super) fn take_after_unsignalled(&self, next: &Peeked) -> Option<Report> {
        let ledger = &self.find_cached(next.cqe.qp_key())?.send.ledger;
        let target = ledger.counter_of(next.cqe.counter())?;
        let record = ledger.records.at(target);
        if !record.get().kind.is_reported() || !ledger.skip_to(target, &self.room) {
            return None;
        }
        self.source.advance_past(next);
        Some(Report::send(
            ledger.take(target, record),
            next.cqe.details(false),
            None,
        ))
    }

    /// Settles a success that finishes just one request, and tells whether that is to be reported.
    #[inline(always)]
    fn settle_in_order(&self, notice: &Notice) -> Option<(Report, bool)> {
        let qp = self
            .find(notice.details.qp)
            .filter(|_| notice.fault.is_none())?;
        if notice.is_receive {
            let record = qp.receive.settle(notice.counter)?;
            return Some((Report::receive(record, qp, notice.details, None), true));
        }
        let record = qp.send.ledger.pop_named(notice.counter)?;
        Some((
            Report::send(record, notice.details, None),
            record.kind.is_reported(),
        ))
    }

    /// Payloads in CQEs, errors, compression, the engine's own signals, and entries that were taken out of turn.
    #[inline(never)]
    fn take_any(&self) -> Option<Report> {
        if let Some(next) = self.source.peek()
            && next.cqe.is_short_message()
            && let Some(report) = self.take_short_message(&next)
        {
            return Some(report);
        }
        loop {
            let position = self.source.consumed();
            let (report, qp) = match self.source.at(position)? {
                Entry::Mark(Mark::Skip) => (None, None),
                Entry::Mark(Mark::SetAside) => (self.set_aside.borrow_mut().pop_front(), None),
                Entry::PageFault(notice) if self.retry(&notice) => (None, None),
                Entry::Notice(notice) | Entry::PageFault(notice) => {
                    let qp = self.find(notice.details.qp);
                    match qp.map(|qp| self.settle(qp, position, notice)) {
                        Some((report, false)) => return report,
                        Some((report, true)) => (report, qp.filter(|_| !notice.is_receive)),
                        None => (None, None),
                    }
                }
            };
            self.source.advance();
            if let Some(send) = qp.map(|qp| &qp.send)
                && let Some(counter) = send.ledger.oldest_without_device()
            {
                self.source.announce(send.qp, counter);
            }
            if report.is_some() {
                return report;
            }
        }
    }

    fn retry(&self, notice: &Notice) -> bool {
        self.find(notice.details.qp)
            .is_some_and(|qp| qp.receive.retry(notice.counter))
    }

    /// Gives the next request that the notice at `position` finishes, and whether it is used up.
    #[inline]
    pub(super) fn settle(
        &self,
        qp: &QpCore,
        position: u64,
        mut notice: Notice,
    ) -> (Option<Report>, bool) {
        if self.worker.is_direct {
            self.deliver(qp, position, &mut notice);
        }
        if notice.is_receive {
            let record = qp.receive.settle(notice.counter);
            let report =
                record.map(|record| Report::receive(record, qp, notice.details, notice.fault));
            return (report, true);
        }
        let (retired, used_up) = qp
            .send
            .ledger
            .settle(notice.counter, notice.fault, &self.room);
        let report =
            retired.map(|retired| Report::send(retired.record, notice.details, retired.fault));
        (report, used_up)
    }

    /// Both ends of a queue pair's connection, in words.
    #[cold]
    pub fn route_of(&self, qp: QpNumber) -> Option<Arc<str>> {
        self.find(qp)?.route.borrow().clone()
    }

    pub fn has_entry(&self) -> bool {
        self.source.at(self.source.consumed()).is_some()
    }
}

impl Drop for CqCore {
    fn drop(&mut self) {
        self.worker.cqs.remove(&self.source.id);
        if self.verbs().is_ok_and(|verbs| verbs.is_adopted()) {
            self.source.park();
        }
        for report in self.set_aside.take() {
            // SAFETY: the report owns it, and its receive has finished.
            drop(unsafe { Held::from_raw(report.held) });
        }
    }
}
