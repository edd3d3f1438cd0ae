//! The send queue: admits a request, records it, and hands it to one of the two paths.

use std::cell::Cell;
use std::hint::unreachable_unchecked;
use std::rc::Rc;

use super::CqCore;
use super::ledger::{Finisher, RecordKind, SendLedger, SendRecord};
use super::lookalike::VerbsRules;
use super::posting::{Aim, Posting};
use super::readiness::{Readiness, Stage};
use super::room::Lease;
use crate::fallback::Sender;
use crate::memory::RawHeld;
use crate::mlx5::inline;
use crate::mlx5::{SendRing, Wqe, overhead};
use crate::queue::op::Op;
use crate::verbs::{DomainId, QpKind};
use crate::work::{
    Contents, Data, Flags, Limits, Opcode, Operation, PostError, QpNumber, Shape, Size, cold_path,
};

/// When a request's doorbell is rung.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doorbell {
    Now,
    Later,
}

pub enum Backend {
    Direct(SendRing),
    Fallback(Sender),
    /// The queue pair only receives.
    Absent,
}

/// What a send queue was made with.
#[derive(Clone, Copy)]
pub struct SendSpec {
    pub qp: QpNumber,
    pub kind: QpKind,
    pub domain: DomainId,
    /// The requests that the provider granted. Zero means that there is no such queue.
    pub depth: usize,
    pub limits: Limits,
    /// The program's `sq_sig_all`, which only the look-alike of `ibv_post_send` heeds.
    pub signals_all: bool,
}

#[repr(C)]
pub struct SendQueue {
    pub(super) ledger: SendLedger,
    /// A request may take the hot path if it ends at or before this counter.
    ///
    /// That one test covers a full ring, a full completion queue and a signal that is due. The gate
    /// is zero on the fallback, before connecting, and whenever the next request needs special care.
    pub(super) gate: Cell<u64>,

    pub(super) backend: Backend,
    pub(super) limits: Limits,
    pub(super) has_atomics: bool,
    /// Where the latest request of more than one block begins.
    pub(super) last_wide: Cell<u64>,
    /// Where the leased credits run out, counted in blocks.
    pub(super) lease_end: Cell<u64>,
    /// Leased credits that wide requests stepped over. It wraps.
    pub(super) unspent: Cell<u64>,
    pub(super) lease: Lease,
    pub(super) capacity: u64,
    pub readiness: Readiness,
    /// Set by a change to a memory window, for the request after it.
    pub(super) needs_small_fence: Cell<bool>,
    /// Where the requests begin whose doorbell was put off.
    pub(super) deferred: Cell<Option<u64>>,
    pub(super) qp: QpNumber,
    pub domain: DomainId,
    pub cq: Rc<CqCore>,
    pub(super) rules: VerbsRules,
}

impl SendQueue {
    /// `capacity` is in blocks on the direct path, where it is the ring's, and otherwise in requests.
    pub fn new(backend: Backend, capacity: usize, spec: &SendSpec, cq: Rc<CqCore>) -> Self {
        if capacity > 0 {
            cq.room.join();
        }
        Self {
            gate: Cell::new(0),
            ledger: SendLedger::new(capacity),
            backend,
            limits: spec.limits,
            has_atomics: cq.worker.has_atomics,
            last_wide: Cell::new(0),
            lease_end: Cell::new(0),
            unspent: Cell::new(0),
            lease: Lease::default(),
            capacity: capacity as u64,
            readiness: Readiness::new(false),
            needs_small_fence: Cell::new(false),
            deferred: Cell::new(None),
            qp: spec.qp,
            domain: spec.domain,
            rules: VerbsRules::new(spec),
            cq,
        }
    }

    #[inline(always)]
    pub fn producer(&self) -> u64 {
        self.ledger.producer.get()
    }

    #[inline]
    pub fn number(&self) -> QpNumber {
        self.qp
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn kind(&self) -> QpKind {
        self.rules.kind
    }

    /// Posts a request at `counter`, which is the producer, and gives the new producer.
    ///
    /// # Safety
    /// The queue pair is live. The payload's memory stays valid until the request finishes, which
    /// for the safe tier means that `held` owns it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn post<O: Op, A: Aim, D: Data>(
        &self,
        counter: u64,
        posting: &Posting<O, A, D>,
        doorbell: Doorbell,
    ) -> Result<u64, PostError> {
        if !D::IS_FIXED
            && let Contents::Inline(bytes) = posting.data.contents()
        {
            // SAFETY: passed on from the caller.
            let posted = unsafe {
                // A short slice is one segment whatever its length, so it gets the code of an array.
                match O::SHAPE != Shape::Frame && bytes.len() <= inline::room_in(1) {
                    true => self.try_post(counter, posting, doorbell),
                    false => self.try_post_long(counter, posting, doorbell),
                }
            };
            if let Some(end) = posted {
                return Ok(end);
            }
        }
        if let Some(size) = posting.quick_size(&self.limits)
            && self.check(posting, size).is_ok()
        {
            let end = counter + posting.blocks(size) as u64;
            if D::IS_FIXED && end - 1 < self.gate.get() {
                // SAFETY: only the direct path opens the gate, and only over free blocks.
                unsafe {
                    let Backend::Direct(ring) = &self.backend else {
                        unreachable_unchecked()
                    };
                    self.write(
                        ring,
                        counter,
                        posting,
                        (size, true),
                        posting.work.flags,
                        doorbell,
                    );
                }
                return Ok(end);
            }
            cold_path();
            if doorbell == Doorbell::Now
                && posting.work.opcode != Opcode::Nop
                && let Backend::Fallback(sender) = &self.backend
                && counter < self.lease_end.get()
                && !sender.has_chain()
            {
                // SAFETY: the lease shows that there is room, and the caller vouches for the rest.
                return unsafe { self.post_verbs(sender, counter, posting, size) }
                    .map(|()| counter + 1);
            }
        }
        let spilled = posting.spilled();
        // SAFETY: passed on from the caller.
        unsafe { self.post_general(&spilled, doorbell) }.map(|()| self.producer())
    }

    /// Refuses what the payload's size alone does not.
    #[inline(always)]
    pub fn check<O: Op, A: Aim, D>(
        &self,
        posting: &Posting<O, A, D>,
        size: Size,
    ) -> Result<(), PostError> {
        if O::SHAPE == Shape::Atomic {
            if !self.has_atomics {
                return Err(PostError::NoAtomics);
            } else if !posting.work.remote.is_word_aligned() {
                return Err(PostError::Misaligned);
            } else if (size.bytes, size.segments) != (8, 1) {
                return Err(PostError::AtomicSize);
            }
        }
        match posting.aim.belongs_to(self.domain) {
            true => Ok(()),
            false => Err(PostError::ForeignHandle),
        }
    }

    /// Everything that the gate turns away, and payloads whose size is not in their type.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(never)]
    pub(super) unsafe fn post_general<O: Op, A: Aim, D: Data>(
        &self,
        posting: &Posting<O, A, D>,
        doorbell: Doorbell,
    ) -> Result<(), PostError> {
        let size = posting.measure(&self.limits)?;
        self.check(posting, size)?;
        let counter = self.producer();
        // SAFETY: each arm claims room first, and the caller vouches for the rest.
        unsafe {
            match &self.backend {
                Backend::Direct(ring) => {
                    let flags = self.claim(posting.blocks(size), posting.work.flags)?;
                    if doorbell == Doorbell::Now && self.deferred.get().is_none() {
                        self.write(ring, counter, posting, (size, false), flags, Doorbell::Now);
                        return Ok(());
                    }
                    self.write(
                        ring,
                        counter,
                        posting,
                        (size, false),
                        flags,
                        Doorbell::Later,
                    );
                }
                Backend::Fallback(_) if posting.work.opcode == Opcode::Nop => {
                    return Err(PostError::DirectPathOnly);
                }
                Backend::Fallback(sender) => {
                    if counter >= self.lease_end.get() {
                        self.claim(1, Flags::empty())?;
                    }
                    if doorbell == Doorbell::Now && !sender.has_chain() {
                        return self.post_verbs(sender, counter, posting, size);
                    }
                    sender.append(posting.head(counter), &posting.data);
                    self.push(posting.record(1));
                }
                Backend::Absent => return Err(PostError::NotConnected),
            }
            if doorbell == Doorbell::Now {
                self.ring_from(self.deferred.take().unwrap_or(counter));
            }
        }
        Ok(())
    }

    /// `is_fixed` tells that the compiler knows how many segments `size` has.
    ///
    /// # Safety
    /// As for [`post`](Self::post), and the blocks from `counter` are free and paid for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn write<O: Op, A: Aim, D: Data>(
        &self,
        ring: &SendRing,
        counter: u64,
        posting: &Posting<O, A, D>,
        (size, is_fixed): (Size, bool),
        mut flags: Flags,
        doorbell: Doorbell,
    ) {
        let (route, blocks) = (posting.aim.segments(), posting.blocks(size));
        let wqe = Wqe {
            shape: O::SHAPE,
            work: &posting.work,
            route: route.as_ref(),
            data: posting.data,
            size,
        };
        let mut writer = ring.writer(counter);
        if doorbell == Doorbell::Later || (is_fixed && blocks == 1) {
            writer.keep_in_registers();
        }
        // SAFETY: the ledger has a record for each block of the ring.
        unsafe { self.ledger.enter_at(writer.place(), posting.record(blocks)) };
        self.advance(counter, blocks);
        let holds = posting.held != RawHeld::NOTHING;
        match doorbell {
            Doorbell::Now if holds => flags |= Flags::SIGNALED,
            Doorbell::Later if holds => self.ledger.held_until.set(counter + blocks as u64),
            _ => {}
        }
        writer.control(wqe.control(flags));
        // SAFETY: a frame has been measured, and only payloads that the CPU may read make one.
        unsafe {
            wqe.any_body(
                #[inline(always)]
                |segment| writer.put(segment),
            )
        };
        if doorbell == Doorbell::Now {
            // SAFETY: the WQE is complete, and the caller vouches for its memory.
            unsafe { writer.ring() };
        }
    }

    /// # Safety
    /// As for [`post`](Self::post); the request is paid for, and no chain waits.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn post_verbs<O: Op, A: Aim, D: Data>(
        &self,
        sender: &Sender,
        counter: u64,
        posting: &Posting<O, A, D>,
        size: Size,
    ) -> Result<(), PostError> {
        // Recorded first, so that nothing has to be kept across the call.
        self.ledger.records.at(counter).set(posting.record(1));
        self.ledger.producer.set(counter + 1);
        let pieces = if O::SHAPE == Shape::Frame {
            1
        } else {
            size.segments
        };
        // SAFETY: passed on from the caller.
        unsafe { sender.post(posting.head(counter), &posting.data, pieces) }
            .inspect_err(|_| self.withdraw_last())
    }

    #[cold]
    fn withdraw_last(&self) {
        let counter = self.producer() - 1;
        let cell = self.ledger.records.at(counter);
        let mut record = cell.get();
        (record.kind, record.held) = (RecordKind::IDLE, RawHeld::NOTHING);
        cell.set(record);
        self.ledger.producer.set(counter);
    }

    #[inline(always)]
    pub(super) fn advance(&self, counter: u64, blocks: usize) {
        let end = counter + blocks as u64;
        self.ledger.producer.set(end);
        if blocks > 1 {
            self.last_wide.set(counter);
            self.ledger.wide_until.set(end);
            self.unspent
                .set(self.unspent.get().wrapping_add(blocks as u64 - 1));
        }
    }

    /// Records a request that has been paid for.
    #[inline]
    pub(super) fn push(&self, record: SendRecord) {
        let counter = self.producer();
        self.ledger.records.at(counter).set(record);
        self.advance(counter, record.kind.blocks.into());
    }

    /// Where a new batch begins: it takes over the requests whose doorbell was put off.
    #[inline(always)]
    pub fn begin_batch(&self) -> u64 {
        self.deferred.take().unwrap_or(self.producer())
    }

    /// Leaves the requests from `start` for a later doorbell.
    #[inline]
    pub fn defer_from(&self, start: u64) {
        if start != self.producer() {
            self.deferred.set(Some(start));
            self.gate.set(0);
        }
    }

    /// Where the latest request begins. There has been one.
    #[inline(always)]
    pub(super) fn latest(&self) -> u64 {
        match self.ledger.wide_until.get() == self.producer() {
            true => self.last_wide.get(),
            false => self.producer() - 1,
        }
    }

    /// Rings for the requests from `start`, if there are any.
    ///
    /// # Safety
    /// The queue pair is live, and `start` came from [`begin_batch`](Self::begin_batch).
    #[inline]
    pub unsafe fn ring_from(&self, start: u64) {
        let producer = self.producer();
        match &self.backend {
            Backend::Direct(ring) if start != producer => {
                let last = self.latest();
                if self.ledger.held_until.get() > start {
                    ring.signal(last);
                }
                // SAFETY: each WQE was complete, and its memory vouched for, when it was posted.
                unsafe {
                    match last == start {
                        true => ring.ring_only(last, ring.segments_at(last)),
                        false => ring.ring_last(last, producer),
                    }
                }
            }
            // SAFETY: as above.
            Backend::Fallback(sender) => unsafe { self.ring_chain(sender) },
            _ => {}
        }
    }

    /// # Safety
    /// The queue pair is live.
    #[inline(never)]
    pub(super) unsafe fn ring_chain(&self, sender: &Sender) {
        // SAFETY: each request was checked, and its memory vouched for, when it was posted.
        let Err((first_refused, _)) = (unsafe { sender.ring() }) else {
            return;
        };
        sender.fail();
        for counter in first_refused..self.producer() {
            let cell = self.ledger.records.at(counter);
            let mut record = cell.get();
            record.kind.finisher = Finisher::Refusal;
            cell.set(record);
        }
        self.announce_if_oldest(first_refused);
    }

    /// Has the completion queue report the request at `counter`, if nothing is ahead of it.
    pub(super) fn announce_if_oldest(&self, counter: u64) {
        if self.ledger.oldest_without_device() == Some(counter) {
            self.cq.source.announce(self.qp, counter);
        }
    }

    /// Copies `payload`, which came in the CQE that names a read or an atomic, to that request's
    /// buffers. False if it does not fit.
    ///
    /// # Safety
    /// The CPU may write those buffers.
    pub(super) unsafe fn fill(&self, named: u16, payload: &[u8]) -> bool {
        let (Backend::Direct(ring), Some(counter)) = (&self.backend, self.ledger.counter_of(named))
        else {
            return false;
        };
        let shape = match self.ledger.records.at(counter).get().kind.operation {
            Operation::Read => Shape::Remote,
            Operation::FetchAdd | Operation::CompareSwap => Shape::Atomic,
            _ => return false,
        };
        let route_segments = usize::from(self.kind() == QpKind::XrcSender);
        // SAFETY: the request is under way, and the caller vouches for the rest.
        unsafe { ring.fill(counter, overhead(shape, route_segments), payload) }
    }

    /// Takes out every request that is left, and starts afresh. The device has let go of the queue,
    /// and its completions have been purged.
    pub(super) fn clear(&self, mut each: impl FnMut(SendRecord)) {
        self.readiness.set(Stage::Unconnected);
        self.rules.restart();
        self.end_lease();
        while let Some(record) = self.ledger.pop() {
            self.cq.room.refund(1);
            each(record);
        }
        self.ledger.restart();
        self.lease_end.set(0);
        self.needs_small_fence.set(false);
        self.deferred.set(None);
        if let Backend::Fallback(sender) = &self.backend {
            sender.clear();
        }
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        if self.capacity > 0 {
            self.cq.room.leave();
        }
    }
}
