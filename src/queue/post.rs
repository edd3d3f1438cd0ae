//! Hands a request to its send queue: the one place where a payload changes owner.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use super::core::{Doorbell, Posting, SendQueue};
use super::op::Op;
use super::transport::{Addressee, Carries, Reaches, Sends};
use super::{Batch, Payload, QueuePair, Request, SafePayload};
use crate::verbs::QpKind;
use crate::work::{Data, PostError};

impl<O: Op, P: Payload, D: Addressee> Request<O, P, D> {
    #[inline(always)]
    pub(super) fn posting(&self) -> Posting<O, D, impl Data> {
        Posting {
            op: PhantomData,
            work: self.work,
            aim: self.destination,
            data: self.payload.data(),
            held: self.payload.held(),
            operation: self.work.opcode.operation(),
        }
    }

    /// Gives the new producer.
    ///
    /// # Safety
    /// The queue pair is live and `counter` is its producer. Memory that the payload does not own
    /// stays valid until the request finishes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn post_to(
        self,
        queue: &SendQueue,
        counter: u64,
        doorbell: Doorbell,
    ) -> Result<u64, P::Error> {
        let request = ManuallyDrop::new(self);
        // SAFETY: passed on from the caller. On success the payload is never dropped, so the
        // queue's record is its only owner.
        let posted = unsafe { queue.post(counter, &request.posting(), doorbell) };
        posted.map_err(|error| ManuallyDrop::into_inner(request).payload.refuse(error))
    }
}

impl<T: Sends> QueuePair<T> {
    /// Posts `request`, and rings its doorbell.
    ///
    /// A refused post changes nothing, and gives the payload back.
    #[inline(always)]
    pub fn post<O: Op, P: SafePayload, D: Addressee>(
        &mut self,
        request: Request<O, P, D>,
    ) -> Result<(), P::Error>
    where
        T: Carries<O> + Reaches<D>,
    {
        // SAFETY: a safe payload is copied at once, or owns its memory.
        unsafe { self.post_raw(request) }
    }

    /// As [`post`](Self::post), for any payload: the `unsafe` tier.
    ///
    /// # Safety
    /// Until the request has finished, the memory of each [`Sge`](crate::Sge) stays registered
    /// under its key; nothing writes what the device reads, or uses what it writes; and
    /// that of a frame is readable at its address. A request has
    /// finished once it or a later one of this queue pair has yielded a completion, or once the
    /// queue pair has been reset or dropped.
    #[inline(always)]
    pub unsafe fn post_raw<O: Op, P: Payload, D: Addressee>(
        &mut self,
        request: Request<O, P, D>,
    ) -> Result<(), P::Error>
    where
        T: Carries<O> + Reaches<D>,
    {
        let queue: &SendQueue = &self.core.send;
        // SAFETY: `self` keeps the queue pair alive, and the caller vouches for the memory.
        unsafe { request.post_to(queue, queue.producer(), Doorbell::Now) }.map(|_| ())
    }

    /// Posts a marker whose completion, with `id`, tells that all earlier requests have finished.
    #[inline]
    pub fn flush(&mut self, id: u64) -> Result<(), PostError> {
        let queue: &SendQueue = &self.core.send;
        // SAFETY: `self` keeps the queue pair alive.
        unsafe {
            match T::KIND {
                QpKind::DcInitiator => queue.flush(id, queue.latest_target()),
                _ => queue.flush(id, ()),
            }
        }
    }

    /// Starts a batch: requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_, T> {
        Batch::new(self)
    }

    /// Rings the doorbell that [`Batch::defer`] put off, if there is one.
    #[inline]
    pub fn ring(&mut self) {
        self.batch().ring();
    }
}
