//! The receive buffers that all peers share.

#![allow(unsafe_code)]

use std::{mem, ptr, slice};

use memmap2::{MmapMut, MmapRaw};

use super::wire::{HEADER, SHORT_FRAME};
use crate::{
    Access, Address, CompletionQueue, Error, Failed, LocalKey, QpNumber, Registration, Result, Sge,
    SharedReceiveQueue, Status, Worker,
};

/// A buffer that the device has finished with. Only its pool makes one, and posting it ends it.
#[must_use]
pub struct Landed {
    /// Also the id of its receive.
    address: u64,
    pub len: usize,
    pub qp: QpNumber,
}

pub enum Polled {
    Frame(Landed),
    Failure(Option<QpNumber>, Status),
}

pub struct Pool {
    pub queue: SharedReceiveQueue,
    cq: CompletionQueue,
    key: LocalKey,
    room: u32,
    count: usize,
    /// Buffers that the device's provider would not take back.
    refused: Vec<u64>,
    // Dropped in this order, after the queue.
    _registration: Registration,
    _pages: MmapRaw,
}

impl Pool {
    pub fn new(worker: &Worker, count: usize, payload: usize) -> Result<Self> {
        let cq = worker.completion_queue(count)?;
        let queue = worker.shared_receive_queue(&cq).depth(count).build()?;
        let stride = (HEADER + payload).next_multiple_of(64);
        let len = count * stride;
        let pages: MmapRaw = MmapMut::map_anon(len)
            .map_err(|cause| Error::os(format_args!("mapping {len} bytes"), cause))?
            .into();
        let start = pages.as_mut_ptr();
        // SAFETY: the pages are dropped after the registration, and peers get no access.
        let registration = unsafe { Registration::new(worker, start, len, Access::LOCAL_WRITE) }?;
        let mut pool = Self {
            queue,
            cq,
            key: registration.local_key(),
            room: (HEADER + payload) as u32,
            count,
            refused: Vec::new(),
            _registration: registration,
            _pages: pages,
        };
        for index in 0..count {
            pool.post(Address::of(start).get() + (index * stride) as u64);
        }
        Ok(pool)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn poll(&mut self) -> Option<Polled> {
        match self.cq.poll_up_to(1).next()? {
            Ok(done) => {
                let landed = Landed {
                    address: done.id(),
                    len: done.received_len().unwrap_or(0),
                    qp: done.qp(),
                };
                // It holds no buffer, and looking for one would cost every message.
                mem::forget(done);
                Some(Polled::Frame(landed))
            }
            Err(failed) => {
                let (qp, status) = self.recover(failed);
                Some(Polled::Failure(qp, status))
            }
        }
    }

    #[cold]
    fn recover(&mut self, failed: Failed) -> (Option<QpNumber>, Status) {
        self.post(failed.id());
        (failed.qp(), failed.status())
    }

    /// A write with immediate data reports a length that has nothing to do with the buffer.
    #[inline]
    pub fn frame<'a>(&'a self, landed: &'a Landed) -> &'a [u8] {
        let start = ptr::with_exposed_provenance(landed.address as usize);
        // SAFETY: the buffer is this pool's, has this much room, and is not posted.
        unsafe { slice::from_raw_parts(start, landed.len.min(self.room as usize)) }
    }

    /// The start of the buffer, whatever the length of its frame.
    #[inline(always)]
    pub fn start<'a>(&'a self, landed: &'a Landed) -> &'a [u8; SHORT_FRAME] {
        // SAFETY: as above; no eager limit is below the size of a short message.
        unsafe { &*ptr::with_exposed_provenance(landed.address as usize) }
    }

    #[inline(always)]
    pub fn repost(&mut self, landed: Landed) {
        self.post(landed.address);
    }

    #[inline(always)]
    fn post(&mut self, address: u64) {
        let piece = Sge::new(Address::new(address), self.room, self.key);
        // SAFETY: the buffer is this pool's, nothing refers to it, and the queue goes first.
        if unsafe { self.queue.receive_raw(piece, address) }.is_err() {
            self.set_aside(address);
        }
    }

    #[cold]
    fn set_aside(&mut self, address: u64) {
        self.refused.push(address);
    }

    pub fn retry_refused(&mut self) {
        if let Some(address) = self.refused.pop() {
            self.post(address);
        }
    }
}
