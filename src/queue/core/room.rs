//! Counts what could complete on a completion queue, so that it cannot overrun.
//!
//! Any request can yield a CQE, since a failing queue pair flushes them all, so each takes a credit.
//! A consumed CQE returns one, which costs the poll nothing: it is read off the consumer's place.
//!
//! A post does not count either. A queue leases credits for its next few requests and folds them
//! into its gate. An idle queue sits on its lease, and on the credits of its unsignalled sends, so
//! leases come only from the spare entries past the user's capacity. That capacity therefore always
//! circulates, however many queues are idle.

#![deny(unsafe_code)]

use std::cell::Cell;

/// So a send is signalled at least every 256 requests.
const LONGEST_LEASE: u64 = 255;

pub struct Room {
    /// The free credits, less the CQEs consumed in all. It wraps.
    balance: Cell<u64>,
    /// The device knows of at least this many consumed CQEs.
    pub published: Cell<u64>,
    capacity: Cell<u64>,
    entries: Cell<u64>,
    leased: Cell<u64>,
    queues: Cell<u64>,
    /// The longest lease, such that every queue can have one.
    fair_share: Cell<u64>,
}

/// A queue's part of the spare entries.
#[derive(Default)]
pub struct Lease(Cell<u64>);

impl Room {
    /// For a ring of `entries` of which the user was promised `capacity`.
    pub fn new(capacity: usize, entries: usize) -> Self {
        Self {
            balance: Cell::new(entries as u64),
            published: Cell::new(0),
            capacity: Cell::new(capacity as u64),
            entries: Cell::new(entries as u64),
            leased: Cell::new(0),
            queues: Cell::new(0),
            fair_share: Cell::new(1),
        }
    }

    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.capacity.get() as usize
    }

    pub fn entries(&self) -> usize {
        self.entries.get() as usize
    }

    /// The free credits, which a look-alike's posts can take below zero. It wraps.
    #[inline(always)]
    pub fn credits(&self, consumed: u64) -> u64 {
        self.balance.get().wrapping_add(consumed)
    }

    /// Carries on with `credits` on a ring of which the device knows `consumed` entries to be taken.
    pub fn resume(&self, credits: u64, consumed: u64) {
        self.balance.set(credits.wrapping_sub(consumed));
        self.published.set(consumed);
    }

    pub fn queues(&self) -> u64 {
        self.queues.get()
    }

    pub fn join(&self) {
        self.queues.set(self.queues.get() + 1);
        self.share_out();
    }

    pub fn leave(&self) {
        self.queues.set(self.queues.get() - 1);
        self.share_out();
    }

    #[inline(always)]
    fn spare(&self) -> u64 {
        self.entries.get().saturating_sub(self.capacity.get())
    }

    fn share_out(&self) {
        self.fair_share
            .set((self.spare() / self.queues.get().max(1)).clamp(1, LONGEST_LEASE));
    }

    #[inline]
    pub fn free(&self, consumed: u64) -> u64 {
        (self.credits(consumed) as i64).max(0) as u64
    }

    pub fn in_use(&self, consumed: u64) -> u64 {
        self.entries.get().saturating_sub(self.free(consumed))
    }

    /// Returns credits that will yield no CQE.
    #[inline(always)]
    pub fn refund(&self, credits: u64) {
        self.balance.set(self.balance.get().wrapping_add(credits));
    }

    #[inline]
    pub fn charge(&self, credits: u64) {
        self.refund(credits.wrapping_neg());
    }

    /// Whether more could complete than the device knows it has room for.
    #[inline(always)]
    pub fn is_overdrawn(&self) -> bool {
        (self.credits(self.published.get()) as i64) < 0
    }

    /// Takes a credit for one request, and leases up to `wanted` more in place of the queue's last
    /// lease. Gives how many, or `None` if there is no credit at all.
    #[inline]
    pub fn admit(&self, consumed: u64, lease: &Lease, wanted: u64) -> Option<u64> {
        let free = self.free(consumed).checked_sub(1)?;
        self.end(lease);
        let unleased = self.spare().saturating_sub(self.leased.get());
        let more = wanted.min(free).min(self.fair_share.get()).min(unleased);
        self.leased.set(self.leased.get() + more);
        lease.0.set(more);
        self.charge(1 + more);
        Some(more)
    }

    /// Gives a lease's spare entries back to all. Its credits are refunded apart from this.
    #[inline]
    pub fn end(&self, lease: &Lease) {
        self.leased.set(self.leased.get() - lease.0.take());
    }

    pub fn resize(&self, capacity: usize, entries: usize) {
        self.refund((entries as u64).wrapping_sub(self.entries.replace(entries as u64)));
        self.capacity.set(capacity as u64);
        self.share_out();
    }
}
