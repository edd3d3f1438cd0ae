//! A shared receive queue whose buffers never leave it.
//!
//! Each WQE keeps one buffer for good, so posting it again writes only a link. The list's tail is
//! never posted: that is the WQE of the latest message, whose bytes can therefore be lent.

#![allow(unsafe_code)]

use std::hint::unreachable_unchecked;
use std::rc::Rc;
use std::{fmt, slice};

use super::Worker;
use super::core::{CqCore, Entry, ReceiveBackend, ReceiveQueue, Sharing, shared_backend};
use crate::error::{Error, Result};
use crate::memory::{Mapping, MemoryOptions};
use crate::verbs::Srq;
use crate::work::{Access, Address, Arrival, QpNumber, Sge, Status, cold_path};

/// Receives for any number of reliable queue pairs, with buffers and a completion queue of their own.
///
/// It is the cheapest way to receive, for a program that has finished with each message before it
/// takes the next. Once it is dropped, a message to one of its queue pairs fails.
pub struct SharedReceiveRing {
    cq: Rc<CqCore>,
    backend: ReceiveBackend,
    start: *mut u8,
    stride: usize,
    /// Messages until the device learns of the buffers that they have freed.
    until_publish: usize,
    batch: usize,
    /// As the device knows it.
    posted: u64,
    /// On the fallback, the buffers that are not posted.
    spare: Vec<u16>,
    capacity: u32,
    /// Also the highest slot. On the direct path it is one below a power of two.
    depth: usize,
    memory: Mapping,
    /// It owns the verbs queue, and takes no receives itself.
    pub(super) queue: Rc<ReceiveQueue>,
}

impl Worker {
    /// A [`SharedReceiveRing`] of at least `depth` receives of `capacity` bytes, below 2 GiB.
    ///
    /// It has one buffer more than that; on the direct path, the next power of two.
    pub fn shared_receive_ring(&self, depth: usize, capacity: usize) -> Result<SharedReceiveRing> {
        Error::check_range("a buffer's capacity", capacity, 1, i32::MAX as usize)?;
        let srq = Srq::new(&self.domain, depth, 1, None)?;
        // SAFETY: the ring keeps `srq` in its queue.
        let (backend, depth) = unsafe { shared_backend(&srq, depth, 1, self.core.is_direct) }?;
        if matches!(&backend, ReceiveBackend::SharedRing(ring) if !ring.is_narrow()) {
            return Err(Error::unsupported(
                "libmlx5 made a shared ring with wider entries than were asked for",
            ));
        }
        let (cq, stride) = (
            self.completion_queue(depth)?.core,
            capacity.next_multiple_of(64),
        );
        let (len, options) = ((depth + 1) * stride, MemoryOptions::new());
        let memory = Mapping::new(self.as_ref(), len, Access::LOCAL_WRITE, options)?;
        cq.lender.set(Some("a `SharedReceiveRing`"));
        let queue = ReceiveQueue::new(ReceiveBackend::Absent, 0, 1, cq.clone());
        let batch = depth.div_ceil(16);
        let mut ring = SharedReceiveRing {
            cq,
            backend,
            start: memory.start().as_ptr(),
            stride,
            until_publish: batch,
            batch,
            posted: 0,
            spare: Vec::with_capacity(depth + 1),
            capacity: capacity as u32,
            depth,
            memory,
            queue: queue.share(Sharing::of(&srq), Some(srq)),
        };
        ring.post_all()?;
        Ok(ring)
    }
}

impl SharedReceiveRing {
    /// How many receives it has. Up to a sixteenth of them may be waiting to be posted again.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The next message, or why a receive failed, with its queue pair. It never blocks.
    ///
    /// Messages outlive their queue pair: poll until there are none before its number can be used
    /// again. A write with immediate data shows as an empty message.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<(QpNumber, Result<&[u8], Status>)> {
        let next = self.cq.source.peek()?;
        let (qp, slot, len) = if next.cqe.is_plain_message() {
            self.cq.source.advance_past(&next);
            let (details, slot) = (
                next.cqe.details(true),
                usize::from(next.cqe.counter()) & self.depth,
            );
            // SAFETY: only the direct path has plain CQEs, and this one has finished the receive.
            unsafe { self.turn(slot) };
            (details.qp, slot, details.byte_count)
        } else {
            cold_path();
            // Taken apart here, so that the hot path's result need not go through memory.
            match self.take_general()? {
                (qp, slot, Ok(len)) => (qp, slot, len),
                (qp, _, Err(status)) => return Some((qp, Err(status))),
            }
        };
        // SAFETY: the slot is one of the ring's, and only a call with `&mut self` posts it again.
        // The device would have failed a message that was longer than the buffer.
        let bytes =
            unsafe { slice::from_raw_parts(self.start.add(slot * self.stride), len as usize) };
        Some((qp, Ok(bytes)))
    }

    /// The fallback, failures and immediate data. Gives the slot, and the length of its message.
    #[inline(never)]
    fn take_general(&mut self) -> Option<(QpNumber, usize, Result<u32, Status>)> {
        let notice = loop {
            let entry = self.cq.source.at(self.cq.source.consumed());
            // A post that the provider refused is tried again.
            let Some(entry) = entry else {
                return self.post_spare(1).ok().and(None);
            };
            self.cq.source.advance();
            if let Entry::Notice(notice) | Entry::PageFault(notice) = entry {
                break notice;
            }
        };
        let slot = usize::from(notice.counter).min(self.depth);
        if let ReceiveBackend::SharedRing(_) = self.backend {
            // SAFETY: the path is the direct one, and the CQE has finished the slot's receive.
            unsafe { self.turn(slot) };
        } else {
            let _ = self.post_spare(0);
            self.spare.push(slot as u16);
        }
        let outcome = match (notice.fault, notice.details.arrival) {
            (Some(fault), _) => Err(fault.status),
            (None, Arrival::WRITE_IMMEDIATE) => Ok(0),
            (None, _) => Ok(notice.details.byte_count),
        };
        Some((notice.details.qp, slot, outcome))
    }

    /// Makes `slot` the tail, which frees the one before it to be posted.
    ///
    /// # Safety
    /// The path is the direct one, and `slot` is one of the ring's whose receive has finished.
    #[inline(always)]
    unsafe fn turn(&mut self, slot: usize) {
        // SAFETY: passed on from the caller; the ring was checked to be narrow.
        unsafe {
            let ReceiveBackend::SharedRing(ring) = &self.backend else {
                unreachable_unchecked()
            };
            ring.free_narrow(slot);
        }
        self.until_publish -= 1;
        if self.until_publish == 0 {
            self.publish(self.batch);
        }
    }

    /// The completion queue first, so that it has room for all that the receives can bring.
    #[cold]
    fn publish(&mut self, more: usize) {
        self.cq.source.publish();
        (self.until_publish, self.posted) = (self.batch, self.posted + more as u64);
        if let ReceiveBackend::SharedRing(ring) = &self.backend {
            // SAFETY: every WQE names its buffer, which the device can use only while it is mapped.
            unsafe { ring.publish(self.posted) };
        }
    }

    fn buffer(&self, slot: usize) -> Sge {
        let address = Address::of(self.start).offset(slot * self.stride);
        Sge::new(address, self.capacity, self.memory.registration.local_key())
    }

    fn post_all(&mut self) -> Result<()> {
        let ReceiveBackend::SharedRing(ring) = &self.backend else {
            self.spare
                .extend((0..=self.depth).rev().map(|slot| slot as u16));
            return self.post_spare(1);
        };
        // A fresh list is in order, and its tail is written too.
        for slot in 0..=self.depth {
            ring.write([self.buffer(slot)].into_iter());
        }
        self.publish(self.depth);
        Ok(())
    }

    /// On the fallback, posts the spare buffers but for `keep`.
    fn post_spare(&mut self, keep: usize) -> Result<()> {
        while let (ReceiveBackend::SharedVerbs(receiver, _), Some(&slot)) = (
            &self.backend,
            self.spare[keep.min(self.spare.len())..].last(),
        ) {
            let buffer = self.buffer(slot.into());
            // SAFETY: nothing borrows the buffer, which the device can use only while it is mapped.
            unsafe { receiver.post(slot, Some(buffer), [buffer].into_iter()) }?;
            self.spare.pop();
        }
        Ok(())
    }
}

impl fmt::Debug for SharedReceiveRing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveRing")
            .field("depth", &self.depth)
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
