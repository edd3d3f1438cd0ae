//! The marker that completes after every earlier request of its send queue.

use std::marker::PhantomData;

use super::ledger::Finisher;
use super::send::Backend;
use super::{Doorbell, Posting, SendQueue};
use crate::memory::RawHeld;
use crate::queue::op;
use crate::work::{Flags, NoData, Opcode, Operation, PostError, RemoteAddress, Work};

impl SendQueue {
    /// Posts a marker that completes after every earlier request.
    ///
    /// # Safety
    /// The queue pair is live.
    pub unsafe fn flush(&self, id: u64) -> Result<(), PostError> {
        let posting = Posting {
            op: PhantomData::<op::Nop>,
            work: Work {
                id,
                flags: Flags::SIGNALED,
                ..Work::new(Opcode::Nop, RemoteAddress::NONE)
            },
            aim: (),
            data: NoData,
            held: RawHeld::NOTHING,
            operation: Operation::Flush,
        };
        if !matches!(self.backend, Backend::Fallback(_)) {
            // SAFETY: passed on from the caller; there is no payload.
            return unsafe { self.post_general(&posting, Doorbell::Now) };
        }
        self.claim(1, Flags::empty())?;
        // SAFETY: passed on from the caller.
        unsafe { self.ring_from(self.begin_batch()) };
        let (counter, mut record) = (self.producer(), posting.record(1));
        record.kind.finisher = Finisher::Engine;
        self.push(record);
        self.announce_if_oldest(counter);
        Ok(())
    }
}
