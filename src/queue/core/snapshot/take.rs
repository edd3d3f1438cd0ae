//! Describes a worker's queues, and leaves them inert.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::OnceLock;

use super::Objects;
use super::format::{
    CqRow, Description, DoorbellRow, NONE, OPERATIONS, QpRow, ReceiveQueueRow, ReceiveRow,
    RequestRow, RingRow, WorkerRow, word,
};
use crate::error::{Error, Result};
use crate::memory::RawHeld;
use crate::mlx5::Extent;
use crate::queue::connection::random_word;
use crate::queue::core::readiness::Stage;
use crate::queue::core::{CqCore, QpCore, ReceiveQueue, SendQueue, WorkerCore, receive, send};
use crate::verbs::ThreadDomain;

/// Differs between loaded copies of the library, even if one takes the other's address.
pub fn this_instance() -> Result<u64> {
    static INSTANCE: OnceLock<u64> = OnceLock::new();
    random_word().map(|fresh| *INSTANCE.get_or_init(|| fresh))
}

impl WorkerCore {
    /// `origin` is that of the objects that an earlier snapshot has, if they are not here.
    ///
    /// # Safety
    /// No batch or trigger of its queues is open.
    pub unsafe fn snapshot(
        &self,
        domain: Option<&ThreadDomain>,
        origin: Option<u64>,
    ) -> Result<(Description, Objects)> {
        let cqs = self.cqs.all();
        self.check_movable(&cqs)?;
        let mut description = Description {
            worker: self.row(origin.map_or_else(random_word, Ok)?)?,
            ..Description::default()
        };
        let mut objects = Objects::none(description.worker.origin);
        objects.domain = domain.cloned();
        objects.scratch = self
            .scratch
            .get()
            .and_then(|scratch| scratch.memory.clone());
        // SAFETY: a queue pair leaves the table before it is freed, and nothing here drops one.
        let qps: Vec<&QpCore> = self
            .table
            .all()
            .into_iter()
            .map(|qp| unsafe { &*qp })
            .collect();

        let mut doorbells: HashMap<*mut u64, u64> = HashMap::new();
        for doorbell in self.doorbells.borrow().iter() {
            let (half_bytes, copies) = doorbell.shape();
            doorbells.insert(doorbell.register(), description.doorbells.len() as u64);
            description.doorbells.push(DoorbellRow {
                register: word(doorbell.register()),
                half_bytes: half_bytes as u64,
                copies: copies.into(),
                is_on_second_half: doorbell.is_on_second_half().into(),
            });
        }
        let mut positions: HashMap<*const ReceiveQueue, u64> = HashMap::new();
        let own = qps
            .iter()
            .map(|qp| qp.receive.clone())
            .filter(|queue| !queue.is_shared());
        for queue in self.srqs.all().into_iter().chain(own) {
            positions.insert(Rc::as_ptr(&queue), positions.len() as u64);
            objects
                .srqs
                .extend(queue.srq.take().map(|srq| (srq.id(), srq)));
            description.take_receives(&queue);
        }
        for qp in qps {
            let doorbell = match &qp.send.backend {
                send::Backend::Direct(ring) => doorbells[&ring.doorbell().register()],
                _ => NONE,
            };
            let row = QpRow {
                endpoint: zerocopy::transmute!(qp.endpoint().to_bytes()),
                receive_queue: positions[&Rc::as_ptr(&qp.receive)],
                doorbell,
                ..description.take_requests(&qp.send)
            };
            description.qps.push(row);
            let connection = qp
                .take_connection()
                .map(|connection| (connection, qp.route.take()));
            objects
                .connections
                .extend(connection.map(|kept| (qp.send.number(), kept)));
        }
        // Last, since their credits are whole only when every lease has ended.
        for cq in &cqs {
            description.cqs.push(take_entries(cq));
            objects
                .cqs
                .extend(cq.source.verbs.clone().map(|verbs| (verbs.id(), verbs)));
        }
        self.has_moved.set(true);
        Ok((description, objects))
    }

    fn check_movable(&self, cqs: &[Rc<CqCore>]) -> Result<()> {
        self.check_present()?;
        let has_ring = self.srqs.all().iter().any(|queue| queue.is_ring());
        let lender = cqs.iter().find_map(|cq| cq.lender.get());
        let obstacle = if !self.is_direct {
            "it is on the verbs path, where the provider keeps the queues' state".to_owned()
        } else if let Some(lender) = lender.or(has_ring.then_some("a `SharedReceiveRing`")) {
            format!("{lender} lends out its buffers; drop that and its completion queue first")
        } else if cqs.iter().any(|cq| !cq.set_aside.borrow().is_empty()) {
            "a dropped queue pair has left shared receives to be reported; poll them first"
                .to_owned()
        } else {
            return Ok(());
        };
        Err(Error::unsupported(format!(
            "the worker cannot be put in a snapshot: {obstacle}"
        )))
    }

    fn row(&self, origin: u64) -> Result<WorkerRow> {
        let scratch = self.scratch.get().map(|scratch| scratch.word);
        Ok(WorkerRow {
            process: std::process::id().into(),
            instance: this_instance()?,
            origin,
            domain: self.domain.0 as u64,
            has_atomics: self.has_atomics.into(),
            blueflame: self.blueflame.into(),
            scratch: scratch.map_or([NONE; 2], |word| {
                [word.address.get(), word.key.get().into()]
            }),
        })
    }
}

fn ring_row(ring: Extent) -> RingRow {
    RingRow {
        start: word(ring.start),
        count: ring.count as u64,
        stride: ring.stride as u64,
        record: word(ring.record),
        // SAFETY: the record of a live queue.
        recorded: unsafe { ring.record.read_volatile() }.into(),
    }
}

fn take_entries(cq: &CqCore) -> CqRow {
    let (consumed, (ring, uar, number)) = (cq.source.publish(), cq.source.ring.whereabouts());
    // SAFETY: once its worker has moved, a poll stops at `peek`, and every other call is refused.
    unsafe { cq.source.ring.let_go() };
    CqRow {
        id: cq.source.id.0 as u64,
        ring: ring_row(ring),
        uar: word(uar),
        number: number.into(),
        consumed,
        wakeups: cq.source.wakeups.get().into(),
        capacity: cq.room.capacity() as u64,
        entries: cq.room.entries() as u64,
        credits: cq.room.credits(consumed),
        timestamps: (cq.timestamp_mask != 0).into(),
    }
}

impl Description {
    fn take_receives(&mut self, queue: &ReceiveQueue) {
        let (ring, (head, tail)) = match &queue.backend {
            receive::Backend::Ring(ring) => (ring_row(ring.extent()), (0, 0)),
            receive::Backend::SharedRing(ring) => (ring_row(ring.extent()), ring.ends()),
            _ => Default::default(),
        };
        self.receive_queues.push(ReceiveQueueRow {
            shared: queue.sharing.map_or(NONE, |sharing| sharing.id.0 as u64),
            is_xrc: queue.sharing.is_some_and(|sharing| sharing.is_xrc).into(),
            cq: queue.cq.source.id.0 as u64,
            ring,
            free: [head as u64, tail as u64],
            capacity: queue.capacity() as u64,
            pieces: queue.pieces() as u64,
            is_ready: queue.readiness.check().is_ok().into(),
            consumer: queue.consumer.get(),
            posted: queue.posted() as u64,
        });
        for slot in 0..queue.records.len() as u64 {
            let record = queue.records.at(slot).replace(receive::VACANT);
            if record.held != RawHeld::VACANT {
                self.receives.push(ReceiveRow {
                    slot,
                    id: record.id,
                    held: record.held.to_word(),
                });
            }
        }
        queue.consumer.set(queue.producer.get());
        queue.end_lease();
        queue.readiness.set(Stage::Moved);
    }

    /// Gives what the send queue knows of its queue pair's row.
    fn take_requests(&mut self, queue: &SendQueue) -> QpRow {
        let (ledger, limits, before) = (&queue.ledger, queue.limits, self.requests.len());
        queue.end_lease();
        let consumer = ledger.consumer.get();
        while let Some(record) = ledger.pop() {
            let operation = OPERATIONS
                .iter()
                .position(|&known| known == record.kind.operation);
            self.requests.push(RequestRow {
                id: record.id,
                held: record.held.to_word(),
                operation: operation.map_or(NONE, |position| position as u64),
                blocks: record.kind.blocks.into(),
                is_reported: record.kind.is_reported().into(),
                extra_before: record.extra_before.into(),
            });
        }
        let row = QpRow {
            domain: queue.domain.0 as u64,
            cq: queue.cq.source.id.0 as u64,
            ring: match &queue.backend {
                send::Backend::Direct(ring) => ring_row(ring.extent()),
                _ => RingRow::default(),
            },
            depth: queue.rules.depth,
            limits: [limits.inline_bytes, limits.message_bytes, limits.pieces].map(u64::from),
            signals_all: queue.rules.signals_all().into(),
            is_ready: queue.readiness.check().is_ok().into(),
            has_failed: ledger.failed.get().into(),
            needs_small_fence: queue.needs_small_fence.get().into(),
            deferred: queue.deferred.get().unwrap_or(NONE),
            consumer,
            held_until: ledger.held_until.get(),
            last_wide: [queue.last_wide.get(), ledger.wide_until.get()],
            extra_blocks: queue.rules.extra_blocks.get().into(),
            requests: (self.requests.len() - before) as u64,
            ..QpRow::default()
        };
        queue.clear(|_| {});
        queue.readiness.set(Stage::Moved);
        row
    }
}
