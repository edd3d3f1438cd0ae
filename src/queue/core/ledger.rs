//! The sends that are under way, and which of them a completion finishes.

use std::cell::Cell;

use super::records::Records;
use super::room::Room;
use crate::memory::RawHeld;
use crate::work::{Fault, Operation, Place, Status};

/// Who finishes a request.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Finisher {
    Device,
    /// The fallback's flush: it is done when it is the oldest.
    Engine,
    /// The provider would not take it: it fails when it is the oldest.
    Refusal,
}

/// When the user is told of a request. One test of the byte tells the three apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Reporting(i8);

impl Reporting {
    pub const ON_FAILURE: Self = Self(0);
    pub const ALWAYS: Self = Self(1);
    /// Always; and the request is one block that holds nothing, so its poll has less to do.
    pub const ALWAYS_BARE: Self = Self(-1);

    #[inline(always)]
    pub fn is_bare(self) -> bool {
        self.0 < 0
    }
}

/// One for each block of the ring; a request uses that of its first block. One that is not in use
/// holds nothing, so that a stray CQE cannot give memory out twice.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct SendRecord {
    pub id: u64,
    pub kind: RecordKind,
    /// Of a look-alike's request: its queue's extra blocks so far, which turn blocks into requests.
    pub extra_before: u32,
    pub held: RawHeld,
}

/// The part of a record that is a constant at most posts, and so one store.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub struct RecordKind {
    pub reporting: Reporting,
    pub blocks: u8,
    pub operation: Operation,
    pub finisher: Finisher,
}

impl RecordKind {
    /// Of an unsignalled NOP.
    pub const IDLE: Self = Self {
        reporting: Reporting::ON_FAILURE,
        blocks: 1,
        operation: Operation::Nop,
        finisher: Finisher::Device,
    };

    #[inline(always)]
    pub fn is_reported(self) -> bool {
        self.reporting != Reporting::ON_FAILURE
    }
}

/// A request that has left the ledger.
#[derive(Clone, Copy)]
pub struct Retired {
    pub record: SendRecord,
    pub fault: Option<Fault>,
}

#[repr(C)]
pub struct SendLedger {
    pub producer: Cell<u64>,
    pub consumer: Cell<u64>,
    pub records: Records<SendRecord, 32>,
    /// The end of the latest request that holds memory and may be unsignalled.
    pub held_until: Cell<u64>,
    /// The end of the latest request of more than one block.
    pub wide_until: Cell<u64>,
    pub failed: Cell<bool>,
}

impl SendLedger {
    pub fn new(blocks: usize) -> Self {
        let (id, kind, held) = (0, RecordKind::IDLE, RawHeld::NOTHING);
        Self {
            producer: Cell::new(0),
            consumer: Cell::new(0),
            records: Records::new(
                blocks,
                SendRecord {
                    id,
                    kind,
                    extra_before: 0,
                    held,
                },
            ),
            held_until: Cell::new(0),
            wide_until: Cell::new(0),
            failed: Cell::new(false),
        }
    }

    #[inline(always)]
    pub fn blocks_in_use(&self) -> u64 {
        self.producer.get().wrapping_sub(self.consumer.get())
    }

    /// # Safety
    /// `place` is in a ring that is no longer than the ledger.
    #[inline(always)]
    pub unsafe fn enter_at(&self, place: Place<8>, record: SendRecord) {
        // SAFETY: the caller vouches for the place, and the cell is not borrowed.
        unsafe {
            let to = self.records.at_place(place).as_ptr();
            ((*to).id, (*to).kind) = (record.id, record.kind);
            if record.held != RawHeld::NOTHING {
                (*to).held = record.held;
            }
        }
    }

    /// The oldest request's counter and record, which is stale if the ledger is empty.
    #[inline(always)]
    pub fn oldest(&self) -> (u64, &Cell<SendRecord>) {
        let counter = self.consumer.get();
        (counter, self.records.at(counter))
    }

    /// Takes out the request that [`oldest`](Self::oldest) gave.
    #[inline(always)]
    pub fn take(&self, counter: u64, cell: &Cell<SendRecord>) -> SendRecord {
        let record = cell.get();
        // SAFETY: the cell is not borrowed.
        unsafe { (*cell.as_ptr()).held = RawHeld::NOTHING };
        self.consumer.set(counter + u64::from(record.kind.blocks));
        record
    }

    /// As [`take`](Self::take), for a request that is [`Reporting::ALWAYS_BARE`].
    #[inline(always)]
    pub fn take_bare(&self, counter: u64, cell: &Cell<SendRecord>) -> SendRecord {
        self.consumer.set(counter + 1);
        SendRecord {
            held: RawHeld::NOTHING,
            ..cell.get()
        }
    }

    /// Takes the oldest request out, if there is one.
    #[inline]
    pub fn pop(&self) -> Option<SendRecord> {
        let (counter, cell) = self.oldest();
        (counter < self.producer.get()).then(|| self.take(counter, cell))
    }

    /// Takes the oldest request of the fallback out, if it is the one `named` and all is well.
    #[inline(always)]
    pub fn pop_named(&self, named: u16) -> Option<SendRecord> {
        let (counter, cell) = self.oldest();
        // One that no device finishes has to be announced when it becomes the oldest.
        let next_needs_no_help =
            self.records.at(counter + 1).get().kind.finisher == Finisher::Device;
        (counter as u16 == named
            && counter < self.producer.get()
            && !self.failed.get()
            && next_needs_no_help)
            .then(|| self.take(counter, cell))
    }

    /// The oldest request's counter, if no device will finish it.
    #[inline]
    pub fn oldest_without_device(&self) -> Option<u64> {
        let counter = self.consumer.get();
        let finisher = self.records.at(counter).get().kind.finisher;
        (finisher != Finisher::Device && counter < self.producer.get()).then_some(counter)
    }

    /// The counter of the request under way that a CQE names.
    #[inline(always)]
    pub fn counter_of(&self, named: u16) -> Option<u64> {
        let start = self.consumer.get();
        Some(start + u64::from(named.wrapping_sub(start as u16)))
            .filter(|&target| target < self.producer.get())
    }

    /// Retires the requests before `target` at once, if each is one block with nothing to report.
    #[inline(always)]
    pub fn skip_to(&self, target: u64, room: &Room) -> bool {
        let start = self.consumer.get();
        let can = self.held_until.get().max(self.wide_until.get()) <= start && !self.failed.get();
        if can {
            room.refund(target - start);
            self.consumer.set(target);
        }
        can
    }

    /// Works towards the request that a CQE names, which also finishes all those before it.
    ///
    /// Gives the next request to report, if any, and whether the CQE is used up.
    #[inline]
    pub fn settle(&self, named: u16, fault: Option<Fault>, room: &Room) -> (Option<Retired>, bool) {
        let Some(target) = self.counter_of(named) else {
            return (None, true);
        };
        if fault.is_none() && self.records.at(target).get().kind.finisher == Finisher::Device {
            // An unreliable queue pair can be put back to work without a reset.
            self.failed.set(false);
        }
        self.skip_to(target, room);
        while self.consumer.get() <= target {
            let is_named = self.consumer.get() == target;
            let Some(record) = self.pop() else { break };
            let fault = self.fault_of(&record, fault.filter(|_| is_named), is_named);
            if !is_named {
                room.refund(1);
            }
            if record.kind.is_reported() || fault.is_some() {
                return (Some(Retired { record, fault }), is_named);
            }
        }
        (None, true)
    }

    #[inline]
    fn fault_of(&self, record: &SendRecord, own: Option<Fault>, is_named: bool) -> Option<Fault> {
        let fault = match record.kind.finisher {
            Finisher::Device if is_named => own,
            _ if self.failed.get() => Some(Fault::FLUSHED),
            Finisher::Refusal => Some(Fault {
                status: Status::Refused,
                vendor_code: 0,
            }),
            Finisher::Device | Finisher::Engine => None,
        };
        if fault.is_some() {
            self.failed.set(true);
        }
        fault
    }

    /// Starts from zero, as the device does after a reset. The ledger is empty.
    pub fn restart(&self) {
        for counter in [
            &self.producer,
            &self.consumer,
            &self.held_until,
            &self.wide_until,
        ] {
            counter.set(0);
        }
        self.failed.set(false);
    }
}
