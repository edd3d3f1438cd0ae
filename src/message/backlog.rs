//! What found no room or no credit, and the turns in which peers get it posted.

use std::mem;

use super::cache::Pinned;
use super::messenger::{Hub, find};
use super::peer::{Peer, State};
use super::transfer::Loan;
use super::wire::{Control, code};
use super::{Envelope, Messenger, Protocol};

/// A message of which the peer knows nothing yet.
pub struct Queued {
    /// Declared before the loan, so that it is dropped first.
    pub pinned: Option<Pinned>,
    pub envelope: Envelope,
    pub loan: Loan,
}

impl Peer {
    pub fn has_work(&self) -> bool {
        let idle = !self.credit_due
            && self.controls.is_empty()
            && self.backlog.is_empty()
            && self.moving.is_empty()
            && self.errands.is_empty()
            && self.mirror.is_none();
        !idle && self.state == State::Open
    }

    /// Gives it turns from the next call that advances.
    pub fn wake(&mut self, hub: &mut Hub) {
        if self.has_work() && !mem::replace(&mut self.is_busy, true) {
            hub.busy.push_back(self.rank);
        }
    }

    /// Posts what it can now. That jumps no queue: room is freed only just before peers take their
    /// turns, so whatever is still free, none of them could use.
    pub fn serve_now(&mut self, hub: &mut Hub) {
        while self.take_turn(hub) {}
        self.wake(hub);
    }

    pub fn tell(&mut self, control: Control, hub: &mut Hub) {
        if self.state == State::Open {
            self.controls.push_back(control);
            self.wake(hub);
        }
    }

    /// Posts one request of each kind that waits. Tells whether it got anywhere.
    fn take_turn(&mut self, hub: &mut Hub) -> bool {
        self.has_work()
            && (self.post_credit(hub)
                | self.post_next_control(hub)
                | self.post_next_message(hub)
                | self.post_next_piece(hub)
                | self.post_mirror(hub)
                | self.post_next_errand(hub))
    }

    pub fn post_credit(&mut self, hub: &mut Hub) -> bool {
        if !self.credit_due {
            return false;
        }
        let mut credit = Control::new(code::CREDIT, self.owed_credits);
        credit.terms.len.set(self.owed_chunks);
        // Nobody needs to wait for a credit to arrive.
        let flushed_at = self.flushed_at;
        let posted = self.post_control(hub, &credit);
        self.flushed_at = flushed_at;
        if posted {
            (self.owed_credits, self.owed_chunks, self.credit_due) = (0, 0, false);
        }
        posted
    }

    fn post_next_control(&mut self, hub: &mut Hub) -> bool {
        let next = self.controls.front().copied();
        next.is_some_and(|control| self.post_control(hub, &control))
            && self.controls.pop_front().is_some()
    }

    fn post_next_message(&mut self, hub: &mut Hub) -> bool {
        let has_credit = self.sent < self.allowed;
        let Some(mut next) = has_credit.then(|| self.backlog.pop_front()).flatten() else {
            return false;
        };
        let Envelope { tag, len, .. } = next.envelope;
        let refused = if next.envelope.protocol != Protocol::Eager {
            self.offer(next, hub)
        } else if self.post_eager(hub, tag, len, |body| next.loan.layout.gather(body)) {
            next.loan.finish(Ok(next.envelope));
            None
        } else {
            next.loan.layout.cursor = Default::default();
            Some(next)
        };
        let posted = refused.map(|next| self.backlog.push_front(next)).is_none();
        self.set_gate(hub);
        posted
    }
}

impl Messenger {
    /// Gives busy peers turns until none can post. They line up for the next time in the order in
    /// which they got stuck, which puts those first that got nothing.
    pub(super) fn serve_backlog(&mut self) -> usize {
        let mut turns = 0;
        while let Some(rank) = self.hub.busy.pop_front() {
            let Some(peer) = find(&mut self.peers, rank) else {
                continue;
            };
            if peer.take_turn(&mut self.hub) {
                turns += 1;
                self.hub.busy.push_back(rank);
            } else if peer.has_work() {
                self.hub.blocked.push_back(rank);
            } else {
                peer.is_busy = false;
            }
        }
        mem::swap(&mut self.hub.busy, &mut self.hub.blocked);
        turns
    }
}
