//! Builds a worker's queues from their description.

use std::any::Any;
use std::collections::HashMap;
use std::rc::Rc;

use super::Objects;
use super::format::{
    CqRow, Description, NONE, OPERATIONS, QpRow, ReceiveQueueRow, ReceiveRow, RequestRow, RingRow,
    damaged, pointer,
};
use super::take::this_instance;
use crate::error::{Error, Result};
use crate::memory::RawHeld;
use crate::mlx5::{CqRing, Doorbell, ReceiveRing, SendRing, SharedRing};
use crate::queue::core::ledger::{Finisher, RecordKind, Reporting, SendRecord};
use crate::queue::core::qp::Control;
use crate::queue::core::readiness::Stage;
use crate::queue::core::room::Room;
use crate::queue::core::source::Source;
use crate::queue::core::worker::Scratch;
use crate::queue::core::{
    CqCore, Enrolled, ReceiveQueue, ReceiveRecord, SendQueue, SendSpec, Sharing, WorkerCore,
    receive, send,
};
use crate::verbs::{CqId, DomainId, ThreadDomain};
use crate::work::{Address, Limits, LocalKey, Sge};

/// The queues of a snapshot, at work again.
pub struct Queues {
    pub qps: Vec<Enrolled>,
    pub srqs: Vec<(Rc<ReceiveQueue>, Sharing)>,
    pub cqs: HashMap<CqId, Rc<CqCore>>,
    pub worker: Rc<WorkerCore>,
    pub origin: u64,
}

fn unknown_queue() -> Error {
    damaged("a queue names another that is not in it")
}

impl Description {
    /// Gives the thread domain too, if the `objects` are given. They are taken only on success.
    ///
    /// # Safety
    /// Its verbs objects live as long as the result, and nothing else drives its queues.
    pub unsafe fn restore(
        &self,
        objects: Option<&mut Objects>,
    ) -> Result<(Queues, Option<ThreadDomain>)> {
        self.check_belongs_here(objects.as_deref())?;
        // SAFETY: passed on from the caller.
        unsafe { self.check_is_latest() }?;
        let (row, mut none) = (&self.worker, Objects::none(self.worker.origin));
        let worker = WorkerCore::new(
            DomainId(row.domain as usize),
            true,
            row.has_atomics != 0,
            row.blueflame != 0,
        );
        let mut queues = Queues {
            qps: Vec::new(),
            srqs: Vec::new(),
            cqs: HashMap::new(),
            worker,
            origin: row.origin,
        };
        let objects = objects.unwrap_or(&mut none);
        // SAFETY: the rows were taken from such queues, and the caller vouches for those.
        unsafe {
            // These alone can fail for want of a resource, and they take nothing from the objects.
            // Until all stand, the worker counts as moved, so that dropping one leaves its ring be.
            queues.worker.has_moved.set(true);
            for row in &self.cqs {
                let cq = row.restore(&queues.worker, objects)?;
                queues.cqs.insert(cq.source.id, cq);
            }
            queues.worker.has_moved.set(false);
            self.restore_worker(&queues.worker, objects);
            let mut receives = self.receives.iter();
            let receive_queues: Vec<Rc<ReceiveQueue>> = (self.receive_queues.iter())
                .map(|row| queues.add_receive_queue(row, &mut receives, objects))
                .collect::<Result<_>>()?;
            let mut requests = self.requests.iter();
            for row in &self.qps {
                let receive = receive_queues
                    .get(row.receive_queue as usize)
                    .ok_or_else(unknown_queue)?;
                queues.add_queue_pair(row, receive.clone(), &mut requests, objects)?;
            }
        }
        let domain = std::mem::replace(objects, Objects::none(row.origin))
            .domain
            .take();
        Ok((queues, domain))
    }

    fn check_belongs_here(&self, objects: Option<&Objects>) -> Result<()> {
        let held = self
            .receives
            .iter()
            .map(|row| row.held)
            .chain(self.requests.iter().map(|row| row.held));
        let holds_buffers = held
            .map(RawHeld::from_word)
            .any(|held| held != RawHeld::NOTHING);
        let obstacle = if self.worker.process != u64::from(std::process::id()) {
            "it was taken in another process, whose addresses it holds"
        } else if holds_buffers && self.worker.instance != this_instance()? {
            "it has pool buffers under way, which belong to another loaded copy of the library; post \
             with the `unsafe` tier, or let the buffers complete before the snapshot"
        } else if objects.is_some_and(|objects| objects.origin != self.worker.origin) {
            "the objects are those of another snapshot"
        } else if objects.is_some_and(|objects| objects.domain.is_none()) {
            "its objects have been restored already"
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!(
            "the snapshot cannot be restored: {obstacle}"
        )))
    }

    /// # Safety
    /// Its verbs objects are live.
    unsafe fn check_is_latest(&self) -> Result<()> {
        let mut rings = (self.cqs.iter().map(|cq| &cq.ring))
            .chain(self.receive_queues.iter().map(|queue| &queue.ring))
            .chain(self.qps.iter().map(|qp| &qp.ring));
        let has_moved_on = |row: &RingRow| -> bool {
            // SAFETY: passed on from the caller.
            let now = row
                .extent()
                .map(|ring| unsafe { ring.record.read_volatile() });
            now.is_some_and(|now| u64::from(now) != row.recorded)
        };
        match rings.any(has_moved_on) {
            false => Ok(()),
            true => Err(Error::invalid(
                "the snapshot cannot be restored: its queues have been used since it was taken; restore the latest one",
            )),
        }
    }

    /// # Safety
    /// As for [`restore`](Self::restore).
    unsafe fn restore_worker(&self, worker: &WorkerCore, objects: &mut Objects) {
        let doorbells = self.doorbells.iter().map(|row| {
            let (register, half_bytes) = (pointer(row.register), row.half_bytes as usize);
            // SAFETY: it is rung only by the queue pairs that had it, which keep it mapped.
            let doorbell = unsafe { Doorbell::new(register, half_bytes, row.copies != 0) };
            Rc::new(doorbell.turned(row.is_on_second_half != 0))
        });
        worker.doorbells.borrow_mut().extend(doorbells);
        let [address, key] = self.worker.scratch;
        if address != NONE {
            worker.scratch.get_or_init(|| Scratch {
                word: Sge::new(Address::new(address), 8, LocalKey::new(key as u32)),
                memory: objects.scratch.take(),
            });
        }
    }
}

impl CqRow {
    /// # Safety
    /// As for [`Description::restore`].
    unsafe fn restore(&self, worker: &Rc<WorkerCore>, objects: &Objects) -> Result<Rc<CqCore>> {
        let (id, extent) = (
            CqId(self.id as usize),
            self.ring.extent().ok_or_else(unknown_queue)?,
        );
        // SAFETY: passed on from the caller.
        let ring =
            unsafe { CqRing::resume(extent, pointer(self.uar), self.number as u32, self.consumed) };
        let source = Source::over(ring, id, objects.cqs.get(&id).cloned())?;
        source.count_wakeups(self.wakeups as u32);
        let room = Room::new(self.capacity as usize, self.entries as usize);
        room.resume(self.credits, self.consumed);
        Ok(CqCore::over(worker, source, room, self.timestamps != 0))
    }
}

impl Queues {
    /// Keeps every queue alive, whatever becomes of its handle.
    pub fn keep_all(&self) -> Vec<Rc<dyn Any>> {
        let qps = self.qps.iter().map(|qp| qp.0.clone() as Rc<dyn Any>);
        let srqs = self
            .srqs
            .iter()
            .map(|(queue, _)| queue.clone() as Rc<dyn Any>);
        let cqs = self.cqs.values().map(|cq| cq.clone() as Rc<dyn Any>);
        qps.chain(srqs).chain(cqs).collect()
    }

    fn cq(&self, id: u64) -> Result<Rc<CqCore>> {
        self.cqs
            .get(&CqId(id as usize))
            .cloned()
            .ok_or_else(unknown_queue)
    }

    /// # Safety
    /// As for [`Description::restore`].
    unsafe fn add_receive_queue<'a>(
        &mut self,
        row: &ReceiveQueueRow,
        receives: &mut impl Iterator<Item = &'a ReceiveRow>,
        objects: &mut Objects,
    ) -> Result<Rc<ReceiveQueue>> {
        let ends = (row.free[0] as usize, row.free[1] as usize);
        // SAFETY: passed on from the caller.
        let backend = unsafe {
            match (row.ring.extent(), row.shared()) {
                (None, _) => receive::Backend::Absent,
                (Some(ring), None) => receive::Backend::Ring(ReceiveRing::new(ring)),
                (Some(ring), Some(_)) => receive::Backend::SharedRing(SharedRing::new(ring, ends)),
            }
        };
        let queue = ReceiveQueue::new(
            backend,
            row.capacity as usize,
            row.pieces as usize,
            self.cq(row.cq)?,
        );
        queue.consumer.set(row.consumer);
        queue.producer.set(row.consumer + row.posted);
        queue.set_lease_end(queue.producer.get());
        if row.is_ready == 0 {
            queue.readiness.set(Stage::Unconnected);
        }
        for &ReceiveRow { slot, id, held } in receives.take(row.posted as usize) {
            queue.records.at(slot).set(ReceiveRecord {
                id,
                held: RawHeld::from_word(held),
            });
        }
        let Some(id) = row.shared() else {
            return Ok(Rc::new(queue));
        };
        let sharing = Sharing {
            id,
            is_xrc: row.is_xrc != 0,
        };
        let queue = queue.share(sharing, objects.srqs.remove(&id));
        self.srqs.push((queue.clone(), sharing));
        Ok(queue)
    }

    /// # Safety
    /// As for [`Description::restore`].
    unsafe fn add_queue_pair<'a>(
        &mut self,
        row: &QpRow,
        receive: Rc<ReceiveQueue>,
        requests: &mut impl Iterator<Item = &'a RequestRow>,
        objects: &mut Objects,
    ) -> Result<()> {
        let (endpoint, [inline_bytes, message_bytes, pieces]) =
            (row.endpoint()?, row.limits.map(|limit| limit as u32));
        let spec = SendSpec {
            qp: endpoint.qp,
            kind: endpoint.kind,
            domain: DomainId(row.domain as usize),
            depth: row.depth as usize,
            limits: Limits {
                inline_bytes,
                message_bytes,
                pieces,
            },
            signals_all: row.signals_all != 0,
        };
        let doorbell = self
            .worker
            .doorbells
            .borrow()
            .get(row.doorbell as usize)
            .cloned();
        let backend = match row.ring.extent() {
            // SAFETY: passed on from the caller.
            Some(ring) => send::Backend::Direct(unsafe {
                SendRing::new(ring, spec.qp, doorbell.ok_or_else(unknown_queue)?)
            }),
            None => send::Backend::Absent,
        };
        let send = SendQueue::new(backend, row.ring.count as usize, &spec, self.cq(row.cq)?);
        row.refill(&send, requests)?;
        let (control, route) = match objects.connections.remove(&spec.qp) {
            Some((connection, route)) => (Control::Here(connection), route),
            None => (Control::Elsewhere(endpoint), None),
        };
        let qp = Enrolled::new(send, receive, control);
        qp.route.replace(route);
        self.qps.push(qp);
        Ok(())
    }
}

impl QpRow {
    fn refill<'a>(
        &self,
        queue: &SendQueue,
        requests: &mut impl Iterator<Item = &'a RequestRow>,
    ) -> Result<()> {
        let ledger = &queue.ledger;
        ledger.consumer.set(self.consumer);
        ledger.producer.set(self.consumer);
        for request in requests.take(self.requests as usize) {
            queue.push(request.record()?);
        }
        queue.unspent.set(0);
        queue.lease_end.set(queue.producer());
        queue.last_wide.set(self.last_wide[0]);
        ledger.wide_until.set(self.last_wide[1]);
        ledger.held_until.set(self.held_until);
        ledger.failed.set(self.has_failed != 0);
        queue.needs_small_fence.set(self.needs_small_fence != 0);
        queue
            .deferred
            .set(Some(self.deferred).filter(|&start| start != NONE));
        queue.rules.extra_blocks.set(self.extra_blocks as u32);
        if self.is_ready != 0 {
            queue.readiness.set(Stage::Ready);
        }
        Ok(())
    }
}

impl RequestRow {
    fn record(&self) -> Result<SendRecord> {
        let operation = OPERATIONS.get(self.operation as usize);
        Ok(SendRecord {
            id: self.id,
            kind: RecordKind {
                reporting: if self.is_reported != 0 {
                    Reporting::ALWAYS
                } else {
                    Reporting::ON_FAILURE
                },
                blocks: self.blocks as u8,
                operation: *operation
                    .ok_or_else(|| damaged("a request has an unknown operation"))?,
                finisher: Finisher::Device,
            },
            extra_before: self.extra_before as u32,
            held: RawHeld::from_word(self.held),
        })
    }
}
