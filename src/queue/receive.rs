//! Posting receives, on a queue pair, on a shared queue, and in batches.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use super::core::{ReceiveQueue, ReceiveRecord};
use super::transport::Receives;
use super::{QueuePair, SafePayload, SharedReceiveQueue, Sink};
use crate::memory::BufferPool;

/// # Safety
/// The verbs queue is live. Memory that `into` does not own stays valid until the receive finishes.
#[inline(always)]
unsafe fn post<P: Sink>(
    queue: &ReceiveQueue,
    into: P,
    id: u64,
    shared: bool,
    publish: bool,
) -> Result<(), P::Error> {
    let into = ManuallyDrop::new(into);
    let record = ReceiveRecord {
        id,
        held: into.held(),
    };
    // SAFETY: passed on from the caller. On success the payload is never dropped, so the queue's
    // record is its only owner.
    let posted = unsafe { queue.post(into.room(), record, shared, publish) };
    posted.map_err(|error| ManuallyDrop::into_inner(into).refuse(error))
}

/// Receives that the device learns of together, when the batch is dropped. `Q` is their queue.
pub struct ReceiveBatch<'a, Q> {
    queue: &'a ReceiveQueue,
    owner: PhantomData<&'a mut Q>,
}

impl<Q> ReceiveBatch<'_, Q> {
    /// Shows the device the receives, as dropping the batch does.
    #[inline(always)]
    pub fn ring(self) {}
}

impl<Q> Drop for ReceiveBatch<'_, Q> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the borrow keeps the verbs queue alive.
        unsafe { self.queue.publish() }
    }
}

impl<Q> fmt::Debug for ReceiveBatch<'_, Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveBatch").finish_non_exhaustive()
    }
}

macro_rules! receives {
    ([$($generic:tt)*] $owner:ty, |$this:ident| $queue:expr, shared: $shared:literal) => {
        impl<$($generic)*> $owner {
            receives!(@post |$this| $queue, $shared, true);

            /// Starts a batch of receives.
            #[inline(always)]
            pub fn receive_batch(&mut self) -> ReceiveBatch<'_, Self> {
                let $this = self;
                ReceiveBatch { queue: $queue, owner: PhantomData }
            }

            /// Posts buffers from `pool`, all with `id`, until the queue is full or the pool empty.
            /// Tells how many.
            pub fn fill_receives(&mut self, pool: &BufferPool, id: u64) -> usize {
                let mut batch = self.receive_batch();
                let buffers = std::iter::from_fn(|| pool.take().ok());
                buffers.map_while(|buffer| batch.receive(buffer, id).ok()).count()
            }

            /// How many receives are posted and not yet polled.
            #[inline]
            pub fn posted_receives(&self) -> usize {
                let $this = self;
                $queue.posted()
            }
        }

        impl<$($generic)*> ReceiveBatch<'_, $owner> {
            receives!(@post |batch| batch.queue, $shared, false);
        }
    };
    (@post |$this:ident| $queue:expr, $shared:literal, $publish:literal) => {
        /// Posts `into` for one message. Its completion carries `id`, and gives a buffer back.
        ///
        /// A refused post changes nothing, and gives the payload back. A datagram needs 40 bytes
        /// more room than its payload.
        #[inline(always)]
        pub fn receive<P: SafePayload + Sink>(&mut self, into: P, id: u64) -> Result<(), P::Error> {
            // SAFETY: a safe payload owns its memory.
            unsafe { self.receive_raw(into, id) }
        }

        /// As [`receive`](Self::receive), for any payload: the `unsafe` tier.
        ///
        /// # Safety
        /// The memory of each [`Sge`](crate::Sge) stays registered under its key, and nothing else
        /// uses it, until the receive yields its completion or its queue is gone.
        #[inline(always)]
        pub unsafe fn receive_raw<P: Sink>(&mut self, into: P, id: u64) -> Result<(), P::Error> {
            let $this = self;
            // SAFETY: `self` keeps the verbs queue alive, and the caller vouches for the memory.
            unsafe { post($queue, into, id, $shared, $publish) }
        }
    };
}

receives!([T: Receives] QueuePair<T>, |qp| &qp.receive, shared: false);
receives!([] SharedReceiveQueue, |shared| &shared.queue, shared: true);
