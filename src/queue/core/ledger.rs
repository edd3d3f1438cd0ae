//! The sends that are under way, and which of them a completion finishes.

use std::cell::Cell;

use super::records::Records;
use super::room::Room;
use crate::memory::RawHeld;
use crate::work::{Fault, Operation, Status};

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

/// One for each block of the ring; a request uses that of its first block.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct SendRecord {
    pub id: u64,
    pub kind: RecordKind,
    pub held: RawHeld,
}

/// The part of a record that is a constant at most posts, and so one store.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub struct RecordKind {
    /// Whether the user is told of its success. Only then does `held` own anything.
    pub reported: bool,
    pub blocks: u8,
    pub operation: Operation,
    pub finisher: Finisher,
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
    pub records: Records<SendRecord>,
    /// The end of the latest request that holds memory and may be unsignalled.
    pub held_until: Cell<u64>,
    /// The end of the latest request of more than one block.
    pub wide_until: Cell<u64>,
    failed: Cell<bool>,
}

impl SendLedger {
    pub fn new(blocks: usize) -> Self {
        let kind = RecordKind {
            reported: false,
            blocks: 1,
            operation: Operation::Nop,
            finisher: Finisher::Device,
        };
        let (id, held) = (0, RawHeld::NOTHING);
        Self {
            producer: Cell::new(0),
            consumer: Cell::new(0),
            records: Records::new(blocks, SendRecord { id, held, kind }),
            held_until: Cell::new(0),
            wide_until: Cell::new(0),
            failed: Cell::new(false),
        }
    }

    #[inline(always)]
    pub fn blocks_in_use(&self) -> u64 {
        self.producer.get().wrapping_sub(self.consumer.get())
    }

    /// Takes the oldest request out, if `wanted` accepts its kind. Gives its counter as well.
    #[inline(always)]
    pub fn pop_if(&self, wanted: impl FnOnce(RecordKind) -> bool) -> Option<(u64, SendRecord)> {
        let counter = self.consumer.get();
        let cell = self.records.at(counter);
        let record = cell.get();
        if !wanted(record.kind) {
            return None;
        }
        // SAFETY: the cell is not borrowed. Clearing this one byte keeps a stray CQE from ever
        // giving the memory out twice.
        unsafe { (*cell.as_ptr()).kind.reported = false };
        self.consumer.set(counter + u64::from(record.kind.blocks));
        Some((counter, record))
    }

    /// Takes the oldest request out, if there is one.
    #[inline]
    pub fn pop(&self) -> Option<SendRecord> {
        let (_, mut record) = self.pop_if(|_| self.consumer.get() < self.producer.get())?;
        if !record.kind.reported {
            record.held = RawHeld::NOTHING;
        }
        Some(record)
    }

    /// The oldest request's counter, if no device will finish it.
    #[inline]
    pub fn oldest_without_device(&self) -> Option<u64> {
        let counter = self.consumer.get();
        let finisher = self.records.at(counter).get().kind.finisher;
        (finisher != Finisher::Device && counter < self.producer.get()).then_some(counter)
    }

    /// Works towards the request that a CQE names, which also finishes all those before it.
    ///
    /// Gives the next request to report, if any, and whether the CQE is used up.
    #[inline]
    pub fn settle(&self, named: u16, fault: Option<Fault>, room: &Room) -> (Option<Retired>, bool) {
        let start = self.consumer.get();
        let target = start + u64::from(named.wrapping_sub(start as u16));
        if target >= self.producer.get() {
            return (None, true);
        }
        if fault.is_none() && self.records.at(target).get().kind.finisher == Finisher::Device {
            // An unreliable queue pair can be put back to work without a reset.
            self.failed.set(false);
        }
        if self.held_until.get().max(self.wide_until.get()) <= start && !self.failed.get() {
            // Each of those before it is one block, and has nothing to report.
            room.refund(target - start);
            self.consumer.set(target);
        }
        while self.consumer.get() <= target {
            let is_named = self.consumer.get() == target;
            let Some(record) = self.pop() else { break };
            let fault = self.fault_of(&record, fault.filter(|_| is_named), is_named);
            if !is_named {
                room.refund(1);
            }
            if record.kind.reported || fault.is_some() {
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
