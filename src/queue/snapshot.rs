//! Moving a worker's queues to another thread, or to a component that is loaded anew.
//!
//! [`Worker::snapshot`] splits a worker in two. The [`Snapshot`] is a plain value that describes every
//! ring, doorbell record, counter and request under way. The [`Objects`] keep the verbs objects alive.
//!
//! [`Snapshot::restore`] builds the data path from the value alone, and [`Snapshot::restore_with`]
//! takes the objects back too. Either carries on in mid-lap, and no completion is lost.

#![allow(unsafe_code)]

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;

pub use super::core::snapshot::Objects;
use super::core::snapshot::{Description, Queues};
use super::core::{CqCore, Enrolled, WorkerCore};
use super::transport::Transport;
use super::{CompletionQueue, Endpoint, QueuePair, SharedReceiveQueue, Worker};
use crate::error::{Error, Result};
use crate::verbs::{CqId, SrqId};
use crate::work::QpNumber;

/// All the queues of a worker at one moment. It holds addresses, so it means something only in the
/// process that took it.
#[derive(Clone, PartialEq, Eq)]
pub struct Snapshot(Description);

impl Worker {
    /// Takes all its queues out of this thread, with whatever is under way on them and the turn of its
    /// BlueFlame register. Their handles stay safe to use and to drop: a post is refused with
    /// [`PostError::MovedToSnapshot`](crate::PostError::MovedToSnapshot), and a poll finds nothing.
    ///
    /// It refuses the verbs path, and a worker with a [`SharedReceiveRing`](crate::SharedReceiveRing),
    /// a messenger or a packet receiver. The worker is then as it was.
    ///
    /// # Safety
    /// Its queues are quiet: no [`Batch`](crate::Batch), [`ReceiveBatch`](crate::ReceiveBatch) or
    /// [`Trigger`](crate::Trigger) of theirs is open. Memory of the `unsafe` tier stays valid until its
    /// requests finish, or the objects are dropped.
    pub unsafe fn snapshot(&self) -> Result<(Snapshot, Objects)> {
        // SAFETY: passed on from the caller.
        let (description, objects) = unsafe { self.core.snapshot(Some(&self.domain), None) }?;
        Ok((Snapshot(description), objects))
    }
}

impl Snapshot {
    /// Its byte form, which every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    /// Reads the byte form. It refuses bytes that were changed or cut short, and a later version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Description::from_bytes(bytes).map(Self)
    }

    /// Its completion queues, oldest first.
    pub fn completion_queues(&self) -> Vec<CqId> {
        self.0.cq_ids().collect()
    }

    /// Its shared receive queues, oldest first.
    pub fn shared_receive_queues(&self) -> Vec<SrqId> {
        self.0.srq_ids().collect()
    }

    /// The endpoint of each of its queue pairs, which has its number and its transport.
    pub fn queue_pairs(&self) -> Vec<Endpoint> {
        self.0.endpoints().collect()
    }

    /// Builds its queues for this thread, without a call into verbs. They can post and poll; calls that
    /// need a verbs object, such as `connect`, `reset` and `wait`, are refused.
    ///
    /// It refuses a snapshot of another process, one whose doorbell records have moved on, and one with
    /// pool buffers that belong to another loaded copy of the library.
    ///
    /// # Safety
    /// - It is the latest snapshot of its queues, and no other restore of it has succeeded.
    /// - Its [`Objects`] live, unrestored, until the restored queues have been dropped or put in
    ///   another snapshot.
    pub unsafe fn restore(&self) -> Result<Restored> {
        // SAFETY: passed on from the caller.
        unsafe { self.0.restore(None) }.map(|(queues, _)| Restored::new(queues, false))
    }

    /// Builds the whole worker again, for this thread. On success it has emptied `objects`; after a
    /// refusal they are as they were.
    ///
    /// # Safety
    /// It is the latest snapshot of its queues, and no other restore of it has succeeded.
    pub unsafe fn restore_with(&self, objects: &mut Objects) -> Result<(Worker, Restored)> {
        // SAFETY: the queues take the objects over, and the caller vouches for the rest.
        let (queues, domain) = unsafe { self.0.restore(Some(objects)) }?;
        let worker = Worker {
            core: queues.worker.clone(),
            domain: domain.ok_or_else(|| queues.worker.without_verbs())?,
            fallback: None,
        };
        Ok((worker, Restored::new(queues, true)))
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers: Vec<QpNumber> = self.0.endpoints().map(|endpoint| endpoint.qp).collect();
        f.debug_struct("Snapshot")
            .field("queue_pairs", &numbers)
            .field("shared_receive_queues", &self.shared_receive_queues())
            .field("completion_queues", &self.completion_queues())
            .finish()
    }
}

/// The queues of a restored [`Snapshot`], to be taken out by name. Those that are left in it are
/// dropped with it.
#[must_use = "dropping this drops the restored queues"]
pub struct Restored {
    qps: HashMap<QpNumber, Enrolled>,
    srqs: HashMap<SrqId, SharedReceiveQueue>,
    cqs: HashMap<CqId, Rc<CqCore>>,
    worker: Rc<WorkerCore>,
    /// If the objects are elsewhere: their origin, and every queue, since none can be destroyed here.
    elsewhere: Option<(u64, Vec<Rc<dyn Any>>)>,
}

fn missing(what: &str, name: impl fmt::Display) -> Error {
    Error::invalid(format!(
        "{what} {name} is not in the snapshot, or has been taken out"
    ))
}

impl Restored {
    fn new(queues: Queues, has_objects: bool) -> Self {
        let elsewhere = (!has_objects).then(|| (queues.origin, queues.keep_all()));
        let srqs = queues.srqs.into_iter();
        Self {
            qps: queues
                .qps
                .into_iter()
                .map(|qp| (qp.send.number(), qp))
                .collect(),
            srqs: srqs
                .map(|(queue, sharing)| (sharing.id, SharedReceiveQueue::new(queue, sharing)))
                .collect(),
            cqs: queues.cqs,
            worker: queues.worker,
            elsewhere,
        }
    }

    /// Takes out the completion queue whose [`id`](CompletionQueue::id) was `id`.
    pub fn take_completion_queue(&mut self, id: CqId) -> Result<CompletionQueue> {
        let core = self
            .cqs
            .remove(&id)
            .ok_or_else(|| missing("completion queue", id))?;
        Ok(CompletionQueue { core })
    }

    /// Takes out the shared receive queue whose [`id`](SharedReceiveQueue::id) was `id`.
    pub fn take_shared_receive_queue(&mut self, id: SrqId) -> Result<SharedReceiveQueue> {
        self.srqs
            .remove(&id)
            .ok_or_else(|| missing("shared receive queue", id))
    }

    /// Takes out the queue pair that has `number`. It stays in if its transport is not `T`.
    pub fn take_queue_pair<T: Transport>(&mut self, number: QpNumber) -> Result<QueuePair<T>> {
        if let Some(kind) = self
            .qps
            .get(&number)
            .map(|qp| qp.send.kind())
            .filter(|&kind| kind != T::KIND)
        {
            return Err(Error::invalid(format!(
                "queue pair {number} is a {kind:?} one, not a {:?} one",
                T::KIND
            )));
        }
        let qp = self
            .qps
            .remove(&number)
            .ok_or_else(|| missing("queue pair", number))?;
        Ok(QueuePair::new(qp))
    }

    /// As [`Worker::snapshot`], for queues that were restored without their objects. The result goes
    /// with those same objects, and has every queue, even one whose handle has been dropped.
    ///
    /// # Safety
    /// As for [`Worker::snapshot`].
    pub unsafe fn snapshot(&self) -> Result<Snapshot> {
        let &(origin, _) = self.elsewhere.as_ref().ok_or_else(|| {
            Error::invalid("these queues have their objects; call `snapshot` on their worker, which gives those too")
        })?;
        // SAFETY: passed on from the caller.
        unsafe { self.worker.snapshot(None, Some(origin)) }
            .map(|(description, _)| Snapshot(description))
    }
}

impl fmt::Debug for Restored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Restored")
            .field("queue_pairs", &self.qps.keys())
            .field("shared_receive_queues", &self.srqs.keys())
            .field("completion_queues", &self.cqs.keys())
            .finish()
    }
}
