//! Whether a send queue has room for a request, in its ring and on its completion queue.

#![deny(unsafe_code)]

use super::send::Backend;
use super::{Aim, Posting, SendQueue};
use crate::queue::op::Op;
use crate::work::{Data, Flags, PostError};

impl SendQueue {
    /// Pays for a request of `blocks`, and gives the flags that it must then have.
    #[inline(always)]
    pub(super) fn claim(&self, blocks: usize, flags: Flags) -> Result<Flags, PostError> {
        match self.producer() + blocks as u64 <= self.gate.get() {
            true => Ok(flags),
            false => self.claim_past_gate(blocks as u64, flags),
        }
    }

    #[cold]
    fn claim_past_gate(&self, blocks: u64, mut flags: Flags) -> Result<Flags, PostError> {
        if self.producer() + blocks > self.lease_end.get() {
            self.renew_lease(blocks)?;
            // Only a completion frees blocks and credits, so each lease begins by signalling the last.
            flags |= Flags::SIGNALED;
        }
        if self.needs_small_fence.take() && !flags.contains(Flags::FENCE) {
            flags |= Flags::SMALL_FENCE;
        }
        if matches!(self.backend, Backend::Direct(_)) && self.deferred.get().is_none() {
            self.gate.set(self.lease_end.get());
        }
        Ok(flags)
    }

    fn renew_lease(&self, blocks: u64) -> Result<(), PostError> {
        let room = self.room_after(blocks)?;
        self.rules.shut();
        self.refund_lease();
        // With no more than a quarter of the ring unsignalled, the rest always drains.
        let more = self.cq.admit(&self.lease, room.min(self.capacity / 4));
        let more = more.ok_or(PostError::CompletionQueueFull)?;
        self.lease_end.set(self.producer() + blocks + more);
        // This request paid one credit, and not one for each block.
        self.unspent.set(1u64.wrapping_sub(blocks));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn room_after(&self, blocks: u64) -> Result<u64, PostError> {
        self.readiness.check()?;
        let used = self.ledger.blocks_in_use().saturating_add(blocks);
        self.capacity.checked_sub(used).ok_or(PostError::QueueFull)
    }

    pub(super) fn refund_lease(&self) {
        let unused = self.lease_end.replace(self.producer()) - self.producer();
        self.cq
            .room
            .refund(unused.wrapping_add(self.unspent.take()));
        self.gate.set(0);
    }

    pub(super) fn end_lease(&self) {
        self.refund_lease();
        self.cq.room.end(&self.lease);
    }

    /// Adds `more` blocks, which are free in the ring, to the latest request.
    #[inline]
    pub(super) fn widen_last(&self, more: u64) {
        let (before, lease_end) = (self.producer(), self.lease_end.get());
        let (end, stepped_over) = (before + more, more.min(lease_end - before));
        self.unspent
            .set(self.unspent.get().wrapping_add(stepped_over));
        self.lease_end.set(lease_end.max(end));
        self.ledger.producer.set(end);
        self.ledger.wide_until.set(end);
        self.last_wide.set(before - 1);
    }

    /// Makes sure that the next two posts find room, if the second is one block.
    pub fn reserve_two<O: Op, A: Aim, D: Data>(
        &self,
        first: &Posting<O, A, D>,
    ) -> Result<(), PostError> {
        let size = first.measure(&self.limits)?;
        let blocks = match self.backend {
            Backend::Direct(_) => first.blocks(size) as u64 + 1,
            _ => 2,
        };
        if self.producer() + blocks <= self.lease_end.get() {
            return Ok(());
        }
        self.room_after(blocks)?;
        self.refund_lease();
        match self.cq.free_credits() {
            0 | 1 => Err(PostError::CompletionQueueFull),
            _ => Ok(()),
        }
    }
}
