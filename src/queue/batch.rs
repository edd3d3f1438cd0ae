//! Requests that share one doorbell.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use super::core::{Doorbell, SendQueue};
use super::op::Op;
use super::transport::{Addressee, Carries, Reaches, Sends};
use super::{Payload, QueuePair, Request, SafePayload};

/// Requests that share one doorbell, which is rung when the batch is dropped.
///
/// Nothing in it starts before then, so a batch that meets a full queue must be rung before polling
/// can make room.
pub struct Batch<'a, T: Sends> {
    pub(super) queue: &'a SendQueue,
    start: u64,
    /// A copy of the queue's, which can stay in a register.
    pub(super) producer: u64,
    owner: PhantomData<&'a mut QueuePair<T>>,
}

impl<'a, T: Sends> Batch<'a, T> {
    #[inline(always)]
    pub(super) fn new(qp: &'a mut QueuePair<T>) -> Self {
        let queue: &SendQueue = &qp.core.send;
        Self {
            queue,
            start: queue.begin_batch(),
            producer: queue.producer(),
            owner: PhantomData,
        }
    }

    /// Adds `request`. A refused post changes nothing, and gives the payload back.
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
    /// As for [`QueuePair::post_raw`].
    #[inline(always)]
    pub unsafe fn post_raw<O: Op, P: Payload, D: Addressee>(
        &mut self,
        request: Request<O, P, D>,
    ) -> Result<(), P::Error>
    where
        T: Carries<O> + Reaches<D>,
    {
        // SAFETY: the borrow keeps the queue pair alive, and its producer from moving under us. The
        // caller vouches for the memory.
        self.producer = unsafe { request.post_to(self.queue, self.producer, Doorbell::Later) }?;
        Ok(())
    }

    /// Rings the doorbell, as dropping the batch does.
    #[inline(always)]
    pub fn ring(self) {}

    /// Leaves the requests written but not started. They start with the queue pair's next doorbell,
    /// or at [`QueuePair::ring`].
    #[inline]
    pub fn defer(self) {
        let batch = ManuallyDrop::new(self);
        batch.queue.defer_from(batch.start);
    }
}

impl<T: Sends> Drop for Batch<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the borrow keeps the queue pair alive, and `start` is from `begin_batch`.
        unsafe { self.queue.ring_from(self.start) }
    }
}

impl<T: Sends> fmt::Debug for Batch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").finish_non_exhaustive()
    }
}
