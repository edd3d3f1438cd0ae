//! Shared receive queues.

use std::fmt;
use std::rc::Rc;

use super::Worker;
use super::core::{CqCore, Enrolled, ReceiveQueue, Sharing, WorkerCore};
use crate::error::{Error, Result};
use crate::verbs::{Srq, SrqId, ThreadDomain, XrcDomain};
use crate::work::SrqNumber;

/// Receives that any number of queue pairs draw on, so that memory does not grow with peers.
///
/// They complete in any order. The queue lives until it and all its queue pairs are dropped.
pub struct SharedReceiveQueue {
    pub(super) queue: Rc<ReceiveQueue>,
    id: SrqId,
    /// Dropping it destroys an XRC queue.
    _xrc: Option<Enrolled>,
}

impl SharedReceiveQueue {
    pub(super) fn new(queue: Rc<ReceiveQueue>, sharing: Sharing) -> Self {
        Self {
            _xrc: sharing.is_xrc.then(|| Enrolled::for_xrc(queue.clone())),
            id: sharing.id,
            queue,
        }
    }

    fn verbs<R>(&self, call: impl FnOnce(&Srq) -> Result<R>) -> Result<R> {
        let gone = || Err(self.queue.cq.worker.without_verbs());
        self.queue.with_srq(call).unwrap_or_else(gone)
    }

    /// What an [`Event`](crate::Event) calls it.
    pub fn id(&self) -> SrqId {
        self.id
    }

    /// The number by which XRC senders address it. Only an XRC queue has one.
    pub fn number(&self) -> Result<SrqNumber> {
        self.verbs(Srq::number)
    }

    /// How many receives it holds.
    pub fn depth(&self) -> usize {
        self.queue.capacity()
    }

    /// The most pieces in one scatter list.
    pub fn max_scatter(&self) -> usize {
        self.queue.pieces()
    }

    /// Asks for one [`Event::SrqLimitReached`](crate::Event::SrqLimitReached), when fewer than
    /// `limit` receives are left.
    pub fn set_limit(&mut self, limit: usize) -> Result<()> {
        self.verbs(|srq| srq.set_limit(limit))
    }

    /// Asks the device for the limit. It is zero before one is set, and after its event.
    pub fn limit(&self) -> Result<usize> {
        self.verbs(Srq::limit)
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue")
            .field("id", &self.id)
            .field("depth", &self.depth())
            .finish()
    }
}

/// The options of a [`SharedReceiveQueue`].
#[must_use]
pub struct SharedReceiveQueueBuilder {
    worker: Rc<WorkerCore>,
    domain: ThreadDomain,
    cq: Rc<CqCore>,
    depth: usize,
    max_scatter: usize,
    xrc: Option<XrcDomain>,
}

impl SharedReceiveQueueBuilder {
    pub(super) fn new(worker: &Worker, cq: &Rc<CqCore>) -> Self {
        Self {
            worker: worker.core.clone(),
            domain: worker.domain.clone(),
            cq: cq.clone(),
            depth: 511,
            max_scatter: 1,
            xrc: None,
        }
    }

    /// How many receives can always be posted. The default is 511.
    pub fn depth(mut self, receives: usize) -> Self {
        self.depth = receives;
        self
    }

    /// The most pieces in one scatter list. The default is 1.
    pub fn max_scatter(mut self, pieces: usize) -> Self {
        self.max_scatter = pieces;
        self
    }

    /// Makes it a queue that the XRC targets of `domain` deliver to. It then needs a completion
    /// queue to itself, because its completions name a target and not the queue.
    pub fn xrc(mut self, domain: &XrcDomain) -> Self {
        self.xrc = Some(domain.clone());
        self
    }

    /// Makes the queue.
    pub fn build(self) -> Result<SharedReceiveQueue> {
        self.cq.check_usable_by(&self.worker)?;
        let domain = &self.domain;
        if let Some(xrc) = &self.xrc {
            if !std::sync::Arc::ptr_eq(xrc.context(), domain.protection().context()) {
                return Err(Error::invalid(
                    "the XRC domain was made on another `Device`",
                ));
            }
            if self.cq.room.queues() > 0 {
                return Err(Error::invalid(
                    "an XRC receive queue needs a completion queue that nothing else uses",
                ));
            }
        }
        let verbs_cq = self.cq.verbs()?;
        let xrc = self.xrc.map(|xrc| (xrc, verbs_cq.clone()));
        let srq = Srq::new(domain, self.depth, self.max_scatter, xrc)?;
        let sharing = Sharing::of(&srq);
        let queue = ReceiveQueue::shared(srq, self.depth, self.max_scatter, self.cq)?;
        Ok(SharedReceiveQueue::new(queue, sharing))
    }
}

impl fmt::Debug for SharedReceiveQueueBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueueBuilder")
            .finish_non_exhaustive()
    }
}
