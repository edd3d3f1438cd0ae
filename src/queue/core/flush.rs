//! The marker that completes after every earlier request of its send queue.

use std::marker::PhantomData;

use super::ledger::Finisher;
use super::send::Backend;
use super::{Aim, Doorbell, Posting, SendQueue};
use crate::fallback;
use crate::memory::RawHeld;
use crate::mlx5::wqe::{self, Credential, Segment};
use crate::queue::op;
use crate::work::{
    DcKey, Flags, NoData, Opcode, Operation, PostError, QpNumber, RemoteAddress, Work,
};

/// The address vector for a NOP on a DC initiator. UCX, the only known user of one, gives it that.
#[derive(Clone, Copy)]
pub struct LatestTarget([Segment; 3]);

impl Aim for LatestTarget {
    const SEGMENTS: usize = 3;

    fn segments(&self) -> impl AsRef<[Segment]> {
        self.0
    }

    fn for_verbs(&self) -> fallback::Aim<'_> {
        fallback::Aim::Connected
    }
}

impl SendQueue {
    /// Of a DC initiator, whose every WQE has a vector. It is blank before the first request.
    pub fn latest_target(&self) -> LatestTarget {
        LatestTarget(match &self.backend {
            Backend::Direct(ring) if self.producer() > 0 => ring.vector_at(self.latest()),
            _ => wqe::address_vector(&[0; 48], QpNumber::new(0), Credential::Dc(DcKey::new(0))),
        })
    }

    /// Posts a marker that completes after every earlier request.
    ///
    /// # Safety
    /// The queue pair is live.
    pub unsafe fn flush(&self, id: u64, aim: impl Aim) -> Result<(), PostError> {
        let posting = Posting {
            op: PhantomData::<op::Nop>,
            work: Work {
                id,
                flags: Flags::SIGNALED | Flags::FENCE,
                ..Work::new(Opcode::Nop, RemoteAddress::NONE)
            },
            aim,
            data: NoData,
            held: RawHeld::NOTHING,
            operation: Operation::Flush,
        };
        if !matches!(self.backend, Backend::Fallback(_)) {
            // SAFETY: passed on from the caller; there is no payload.
            return unsafe { self.post_general(&posting, Doorbell::Now) };
        }
        // It would wait for a completion that is not coming.
        if self.rules.ends_unsignalled(&self.ledger) {
            return Err(PostError::DirectPathOnly);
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
