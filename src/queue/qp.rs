//! Queue pairs: their life and their state. Posting is in `post`, `receive` and `shorthand`.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use super::completion::outcome;
use super::core::{Enrolled, QpCore, ReceiveQueue};
use super::transport::{Connected, Receives, Reliable, Sends, Transport};
use super::{Completion, ConnectOptions, Endpoint, Failed};
use crate::error::{Error, Result};
use crate::verbs::{ProtectionDomain, QpAttributes, QpState};
use crate::work::QpNumber;

/// A send queue and a receive queue of the transport `T`. A [`Worker`](crate::Worker) makes it.
///
/// Dropping it ends whatever is under way, and returns those buffers to their pools.
pub struct QueuePair<T: Transport = Reliable> {
    pub(super) core: Enrolled,
    /// The one in `core`, one load nearer.
    pub(super) receive: Rc<ReceiveQueue>,
    transport: PhantomData<T>,
}

impl<T: Transport> QueuePair<T> {
    /// `core` is of the transport `T`.
    pub(super) fn new(core: Enrolled) -> Self {
        Self {
            receive: core.receive.clone(),
            core,
            transport: PhantomData,
        }
    }

    pub(super) fn protection_domain(&self) -> Result<ProtectionDomain> {
        let domain = self.core.connection()?.qp.domain().cloned();
        domain.ok_or_else(|| self.core.send.cq.worker.without_verbs())
    }

    /// Its number, which its completions and events carry.
    #[inline]
    pub fn number(&self) -> QpNumber {
        self.core.send.number()
    }

    /// What a peer needs to reach it. It changes with each [`reset`](QueuePair::reset).
    pub fn endpoint(&self) -> Endpoint {
        self.core.endpoint()
    }

    /// Asks the device for its attributes.
    pub fn query(&self) -> Result<QpAttributes> {
        self.core.connection()?.qp.query()
    }

    /// Asks the device for its state.
    pub fn state(&self) -> Result<QpState> {
        Ok(self.query()?.state.unwrap_or(QpState::Error))
    }

    /// Sets the attributes that are `Some`. A refusal names the one at fault.
    ///
    /// Moving to [`QpState::Error`] flushes every request through the completion queue. For
    /// [`QpState::Reset`], call [`reset`](QueuePair::reset).
    pub fn modify(&mut self, change: &QpAttributes) -> Result<()> {
        if change.state == Some(QpState::Reset) {
            return Err(Error::invalid(
                "`modify` cannot reset a queue pair; call `reset`, which gives its buffers back",
            ));
        }
        self.core.connection()?.modify(change)?;
        self.core.follow_state();
        Ok(())
    }
}

impl<T: Sends> QueuePair<T> {
    /// Ends whatever is under way, and makes the queue pair as good as new: the way back from a
    /// failure. Other queue pairs on its completion and shared queues carry on.
    ///
    /// It gives every request that has not been polled, finished or flushed, with its buffer. To
    /// connect again, both ends reset and exchange their new endpoints. An adopted queue pair is left
    /// in the reset state, for the program to take from there.
    #[allow(unsafe_code)]
    pub fn reset(&mut self) -> Result<Vec<Result<Completion, Failed>>> {
        let core: &QpCore = &self.core;
        let mut connection = core.connection()?;
        let mut outcomes: Vec<Result<Completion, Failed>> = Vec::new();
        let route = core.route.borrow().clone();
        core.reset(&mut connection.qp, |report| {
            let cq = if report.is_receive {
                &core.receive.cq
            } else {
                &core.send.cq
            };
            // SAFETY: the report has just been taken from its queue.
            outcomes.push(unsafe { outcome(&report, cq.timestamp_mask, |_| route.clone()) });
        })?;
        // The port may have come back with another LID. If it is still down, `connect` says so.
        let local = &connection.identity.local;
        let (port, gid) = (Some(local.info.number), Some(local.gid.index));
        if let Ok(now) = connection.qp.context().local_port(port, gid) {
            connection.identity.local = now;
        }
        connection.start()?;
        drop(connection);
        self.core.follow_state();
        Ok(outcomes)
    }

    /// The most bytes that one request carries inline.
    pub fn max_inline(&self) -> usize {
        self.core.send.limits().inline_bytes as usize
    }

    /// The most pieces in one gather list.
    pub fn max_gather(&self) -> usize {
        self.core.send.limits().pieces as usize
    }

    /// The most bytes in one message: the port's limit, or for datagrams its MTU.
    pub fn max_message(&self) -> usize {
        self.core.send.limits().message_bytes as usize
    }
}

impl<T: Receives> QueuePair<T> {
    /// The most pieces in one scatter list.
    pub fn max_scatter(&self) -> usize {
        self.receive.pieces()
    }
}

impl<T: Connected> QueuePair<T> {
    /// Connects to `peer`, working out the LID or GID, the MTU and the timers.
    ///
    /// The peer must connect to this queue pair's [`endpoint`](Self::endpoint) before anything is
    /// sent to it.
    pub fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        let options = self.core.connection()?.identity.options;
        self.connect_with(peer, &options)
    }

    /// As [`connect`](Self::connect), with `options` in place of those that it was built with.
    pub fn connect_with(&mut self, peer: &Endpoint, options: &ConnectOptions) -> Result<()> {
        let route = self.core.connection()?.connect(peer, options)?;
        self.core.route.replace(Some(route));
        self.core.follow_state();
        Ok(())
    }
}

impl<T: Transport> fmt::Debug for QueuePair<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePair")
            .field(&T::KIND)
            .field(&self.number())
            .finish()
    }
}
