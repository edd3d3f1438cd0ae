//! The hot path of a post, without the rest. It is for `crates/capi` alone, and no part of the API.
//!
//! A function that C calls cannot be inlined, and pays for a stack frame if it has a call anywhere in
//! it. These have none. False means that nothing was done, and that the ordinary post is next.

#![allow(unsafe_code)]

use super::core::{Doorbell, SendQueue};
use super::op::Op;
use super::transport::{Addressee, Carries, Reaches, Sends};
use super::{Batch, Payload, QueuePair, Request};

/// An inline payload `is_long` unless the compiler knows how many segments it has.
///
/// # Safety
/// As for [`Request::post_to`].
#[inline(always)]
unsafe fn try_post<O: Op, P: Payload + Copy, D: Addressee>(
    queue: &SendQueue,
    counter: u64,
    request: Request<O, P, D>,
    is_long: bool,
    doorbell: Doorbell,
) -> Option<u64> {
    // SAFETY: passed on from the caller. A payload that is `Copy` owns nothing.
    unsafe {
        match is_long {
            true => queue.try_post_long(counter, &request.posting(), doorbell),
            false => queue.try_post(counter, &request.posting(), doorbell),
        }
    }
}

#[doc(hidden)]
impl<T: Sends> QueuePair<T> {
    /// # Safety
    /// As for [`post_raw`](Self::post_raw).
    #[inline(always)]
    pub unsafe fn try_post_raw<O: Op, P: Payload + Copy, D: Addressee>(
        &mut self,
        request: Request<O, P, D>,
        is_long: bool,
    ) -> bool
    where
        T: Carries<O> + Reaches<D>,
    {
        let queue: &SendQueue = &self.core.send;
        // SAFETY: `self` keeps the queue pair alive, and the caller vouches for the memory.
        unsafe { try_post(queue, queue.producer(), request, is_long, Doorbell::Now) }.is_some()
    }
}

#[doc(hidden)]
impl<T: Sends> Batch<'_, T> {
    /// # Safety
    /// As for [`QueuePair::post_raw`].
    #[inline(always)]
    pub unsafe fn try_post_raw<O: Op, P: Payload + Copy, D: Addressee>(
        &mut self,
        request: Request<O, P, D>,
        is_long: bool,
    ) -> bool
    where
        T: Carries<O> + Reaches<D>,
    {
        // SAFETY: as in `post_raw`.
        let posted =
            unsafe { try_post(self.queue, self.producer, request, is_long, Doorbell::Later) };
        posted.map(|end| self.producer = end).is_some()
    }
}
