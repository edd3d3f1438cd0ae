//! The receive queue, a queue pair's own or shared.

use std::cell::{Cell, RefCell};
use std::hint::unreachable_unchecked;
use std::rc::Rc;

use super::CqCore;
use super::readiness::Readiness;
use super::records::Records;
use super::room::Lease;
use crate::fallback::Receiver;
use crate::memory::{Held, RawHeld};
use crate::mlx5::wqe::Segment;
use crate::mlx5::{ReceiveRing, SharedRing};
use crate::verbs::{Srq, SrqId};
use crate::work::{Contents, Data, Limits, PostError, Sge, cold_path};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ReceiveRecord {
    pub id: u64,
    pub held: RawHeld,
}

pub(super) const VACANT: ReceiveRecord = ReceiveRecord {
    id: 0,
    held: RawHeld::VACANT,
};

#[repr(C, u8)]
pub enum Backend {
    Ring(ReceiveRing),
    SharedRing(SharedRing),
    Verbs(Receiver),
    /// With the slots that are free.
    SharedVerbs(Receiver, RefCell<Vec<u16>>),
    /// The queue pair only sends.
    Absent,
}

/// A receive may take the hot path if its counter is below `open`.
#[derive(Default)]
struct Gate {
    /// No further than the lease, nor than the ring had room when it was last worked out.
    open: Cell<u64>,
    /// The end of the lease, or zero if the queue is not of this gate's kind.
    limit: Cell<u64>,
}

#[derive(Clone, Copy)]
pub struct Sharing {
    pub id: SrqId,
    pub is_xrc: bool,
}

#[repr(C, align(128))]
pub struct ReceiveQueue {
    /// Receives posted in all.
    pub(super) producer: Cell<u64>,
    /// For a direct ring of one piece to a receive.
    ring_gate: Gate,
    /// For such a shared queue.
    shared_gate: Gate,
    /// Receives finished in all.
    pub(super) consumer: Cell<u64>,
    pub(super) records: Records<ReceiveRecord, 16>,
    limits: Limits,
    pub(super) backend: Backend,
    pub(super) lease_end: Cell<u64>,
    lease: Lease,
    capacity: u64,
    pub readiness: Readiness,
    pub sharing: Option<Sharing>,
    /// A shared queue has it, unless that was destroyed or is with a snapshot.
    pub(super) srq: RefCell<Option<Srq>>,
    pub cq: Rc<CqCore>,
}

impl ReceiveQueue {
    /// On the direct path `capacity` is that of the ring; a shared ring has one more slot.
    pub fn new(backend: Backend, capacity: usize, pieces: usize, cq: Rc<CqCore>) -> Self {
        if capacity > 0 {
            cq.room.join();
        }
        let spare = usize::from(matches!(backend, Backend::SharedRing(_)));
        Self {
            producer: Cell::new(0),
            ring_gate: Gate::default(),
            shared_gate: Gate::default(),
            consumer: Cell::new(0),
            records: Records::new(capacity + spare, VACANT),
            limits: Limits {
                inline_bytes: 0,
                message_bytes: i32::MAX as u32,
                pieces: pieces as u32,
            },
            backend,
            lease_end: Cell::new(0),
            lease: Lease::default(),
            capacity: capacity as u64,
            readiness: Readiness::new(true),
            sharing: None,
            srq: RefCell::default(),
            cq,
        }
    }

    pub fn share(mut self, sharing: Sharing, srq: Option<Srq>) -> Rc<Self> {
        (self.sharing, self.srq) = (Some(sharing), RefCell::new(srq));
        self.cq.worker.clone().srqs.add(sharing.id, self)
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.sharing.is_some()
    }

    /// Whether it stands in for a shared receive ring, which settles its own receives.
    pub fn is_ring(&self) -> bool {
        self.is_shared() && matches!(self.backend, Backend::Absent)
    }

    pub fn with_srq<R>(&self, use_it: impl FnOnce(&Srq) -> R) -> Option<R> {
        self.srq.borrow().as_ref().map(use_it)
    }

    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    pub fn pieces(&self) -> usize {
        self.limits.pieces as usize
    }

    #[inline]
    pub fn posted(&self) -> usize {
        self.producer.get().wrapping_sub(self.consumer.get()) as usize
    }

    /// Writes a receive. The device sees it once it is published, which happens here if `publish`
    /// says so. `expect_shared` picks the hot path.
    ///
    /// # Safety
    /// The verbs queue is live. The memory stays valid until the receive finishes, which for the
    /// safe tier means that `record.held` owns it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn post<D: Data>(
        &self,
        data: D,
        record: ReceiveRecord,
        expect_shared: bool,
        publish: bool,
    ) -> Result<(), PostError> {
        let counter = self.producer.get();
        let gate = if expect_shared {
            &self.shared_gate
        } else {
            &self.ring_gate
        };
        if let Some(piece) = data.single()
            && piece.len() as i32 > 0
        {
            if counter < gate.open.get() || {
                cold_path();
                counter < self.reopen(gate)
            } {
                self.producer.set(counter + 1);
                // SAFETY: each gate opens only for its own backend, and only over free slots, of
                // which each has a record. The caller vouches for the memory.
                unsafe {
                    match &self.backend {
                        Backend::SharedRing(ring) if expect_shared => {
                            self.records.at(ring.write_narrow(piece) as u64).set(record);
                            if publish {
                                ring.publish(counter + 1);
                            }
                        }
                        Backend::Ring(ring) if !expect_shared => {
                            self.records
                                .at_place(ring.write_narrow(counter, piece))
                                .set(record);
                            if publish {
                                ring.publish(counter + 1);
                            }
                        }
                        _ => unreachable_unchecked(),
                    }
                }
                return Ok(());
            }
            cold_path();
        }
        // SAFETY: passed on from the caller.
        unsafe { self.post_general(data.spilled(), record, publish) }
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(never)]
    unsafe fn post_general<D: Data>(
        &self,
        data: D,
        record: ReceiveRecord,
        publish: bool,
    ) -> Result<(), PostError> {
        data.measure(&self.limits)?;
        let counter = self.producer.get();
        if self.posted() as u64 >= self.capacity {
            return Err(PostError::QueueFull);
        } else if counter >= self.lease_end.get() {
            self.renew_lease()?;
        }
        // SAFETY: passed on from the caller.
        unsafe {
            self.append(data.single(), pieces(&data), record)?;
            if publish {
                self.publish();
            }
        }
        Ok(())
    }

    /// Writes a receive that has room and is paid for. `single` is the whole of `list`, where that
    /// is known.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub(super) unsafe fn append(
        &self,
        single: Option<Sge>,
        list: impl Iterator<Item = Sge>,
        record: ReceiveRecord,
    ) -> Result<(), PostError> {
        let counter = self.producer.get();
        let slot = match &self.backend {
            Backend::Ring(ring) => {
                ring.write(counter, list);
                counter
            }
            Backend::SharedRing(ring) => ring.write(list) as u64,
            Backend::Verbs(receiver) => {
                // SAFETY: passed on from the caller.
                unsafe { receiver.post(counter as u16, single, list) }?;
                counter
            }
            Backend::SharedVerbs(receiver, free) => {
                let mut free = free.borrow_mut();
                let slot = *free.last().ok_or(PostError::QueueFull)?;
                // SAFETY: passed on from the caller.
                unsafe { receiver.post(slot, single, list) }?;
                free.pop();
                slot.into()
            }
            Backend::Absent => return Err(PostError::QueueFull),
        };
        self.records.at(slot).set(record);
        self.producer.set(counter + 1);
        Ok(())
    }

    /// A queue that is kept full comes here for every receive, so its lease reaches past the ring.
    #[inline(always)]
    fn reopen(&self, gate: &Gate) -> u64 {
        gate.open
            .set(gate.limit.get().min(self.consumer.get() + self.capacity));
        gate.open.get()
    }

    #[cold]
    fn renew_lease(&self) -> Result<(), PostError> {
        self.readiness.check()?;
        let more = self.cq.admit(&self.lease, u64::MAX);
        self.set_lease_end(self.producer.get() + 1 + more.ok_or(PostError::CompletionQueueFull)?);
        Ok(())
    }

    pub(super) fn set_lease_end(&self, end: u64) {
        self.lease_end.set(end);
        let gate = match &self.backend {
            Backend::Ring(ring) if ring.is_narrow() => &self.ring_gate,
            Backend::SharedRing(ring) if ring.is_narrow() => &self.shared_gate,
            _ => return,
        };
        gate.limit.set(end);
        self.reopen(gate);
    }

    /// Shows the device every receive that has been written.
    ///
    /// # Safety
    /// The verbs queue is live.
    #[inline]
    pub unsafe fn publish(&self) {
        // SAFETY: each receive was complete, and its memory vouched for, when it was posted.
        unsafe {
            match &self.backend {
                _ if self.readiness.has_moved() => {}
                Backend::Ring(ring) => ring.publish(self.producer.get()),
                Backend::SharedRing(ring) => ring.publish(self.producer.get()),
                _ => {}
            }
        }
    }

    #[inline(always)]
    fn take(&self, slot: u64) -> Option<ReceiveRecord> {
        let cell = self.records.at(slot);
        let record = cell.get();
        if record.held == RawHeld::VACANT {
            cold_path();
            return None;
        }
        // SAFETY: the cell is not borrowed. This keeps a stray CQE from giving the memory out twice.
        unsafe { (*cell.as_ptr()).held = RawHeld::VACANT };
        self.consumer.set(self.consumer.get() + 1);
        Some(record)
    }

    /// Copies `payload`, which came in the CQE that names a receive, to that receive's buffers.
    /// False if it does not fit.
    ///
    /// # Safety
    /// The CPU may write those buffers.
    #[inline(always)]
    pub(super) unsafe fn fill(&self, named: u16, payload: &[u8]) -> bool {
        let is_posted = |slot: u64| -> bool { self.records.at(slot).get().held != RawHeld::VACANT };
        let oldest = self.consumer.get();
        // SAFETY: the receive is posted, and the caller vouches for the rest.
        unsafe {
            match &self.backend {
                Backend::Ring(ring) => is_posted(oldest) && ring.fill(oldest, payload),
                Backend::SharedRing(ring) => {
                    is_posted(named.into()) && ring.fill(named.into(), payload)
                }
                _ => false,
            }
        }
    }

    /// Where [`fill`](Self::fill) would begin, if that receive is posted.
    #[inline(always)]
    pub(super) fn first_piece(&self, named: u16) -> Option<Segment> {
        let (slot, piece) = match &self.backend {
            Backend::SharedRing(ring) => (named.into(), ring.first_piece(named.into())),
            Backend::Ring(ring) => (self.consumer.get(), ring.first_piece(self.consumer.get())),
            _ => return None,
        };
        (self.records.at(slot).get().held != RawHeld::VACANT).then_some(piece)
    }

    /// Takes out the receive that a CQE names. The queue is a direct one.
    #[inline(always)]
    pub(super) fn settle_direct(&self, named: u16) -> Option<ReceiveRecord> {
        let Backend::SharedRing(ring) = &self.backend else {
            return self.take(self.consumer.get());
        };
        let record = self.take(named.into())?;
        ring.free(named.into());
        Some(record)
    }

    /// Takes out the receive that a completion names.
    #[inline]
    pub(super) fn settle(&self, named: u16) -> Option<ReceiveRecord> {
        match &self.backend {
            Backend::SharedVerbs(_, free) => self
                .take(named.into())
                .inspect(|_| free.borrow_mut().push(named)),
            _ => self.settle_direct(named),
        }
    }

    /// Posts a shared receive again after a page fault. False if it is no such receive.
    pub(super) fn retry(&self, named: u16) -> bool {
        let Backend::SharedRing(ring) = &self.backend else {
            return false;
        };
        let Some(record) = self.take(named.into()) else {
            return false;
        };
        self.records
            .at(ring.rewrite(named.into()) as u64)
            .set(record);
        self.producer.set(self.producer.get() + 1);
        self.set_lease_end(self.lease_end.get() + 1);
        self.cq.room.charge(1);
        // SAFETY: a shared ring lives as long as this queue, which still holds the memory.
        unsafe { self.publish() };
        true
    }

    pub(super) fn end_lease(&self) {
        let producer = self.producer.get();
        self.cq
            .room
            .refund(self.lease_end.get().saturating_sub(producer));
        self.cq.room.end(&self.lease);
        self.set_lease_end(producer);
    }

    /// Takes out every receive that is left, and starts afresh. The device has let go of the queue,
    /// and its completions have been purged.
    pub(super) fn clear(&self, mut each: impl FnMut(ReceiveRecord)) {
        self.end_lease();
        let oldest = self.consumer.get();
        for record in (0..self.records.len() as u64).filter_map(|age| self.take(oldest + age)) {
            self.cq.room.refund(1);
            each(record);
        }
        self.producer.set(0);
        self.consumer.set(0);
        self.set_lease_end(0);
    }

    /// Destroys the shared queue and frees its buffers. False if there is none, or it lives on.
    pub(super) fn destroy_srq(&self) -> bool {
        let is_gone = self.srq.take().is_some_and(Srq::destroy);
        if is_gone {
            // SAFETY: the device has let go, and each record is taken out once.
            self.clear(|record| drop(unsafe { Held::from_raw(record.held) }));
        }
        is_gone
    }
}

#[inline(always)]
fn pieces(data: &impl Data) -> impl Iterator<Item = Sge> {
    let mut list = match data.contents() {
        Contents::Registered(list) => Some(list),
        Contents::Inline(_) | Contents::Gathered(_) => None,
    };
    std::iter::from_fn(move || list.as_mut()?.next())
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        // What is still posted after this is the device's, and so is leaked.
        self.destroy_srq();
        self.end_lease();
        if let Some(sharing) = &self.sharing {
            self.cq.worker.srqs.remove(&sharing.id);
        }
        if self.capacity > 0 {
            self.cq.room.leave();
        }
    }
}
