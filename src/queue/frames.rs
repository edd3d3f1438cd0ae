//! A receive queue of Ethernet frames.
//!
//! Frames complete in order, and are only lent. So each WQE names the same buffer for good, and on
//! the direct path reposting a batch is one store to the doorbell record. The CQE of a frame has its
//! flow tag in place of a queue pair's number, which is why the queue has a completion queue to itself.

#![allow(unsafe_code)]

use std::iter;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use super::core::{Entry, ReceiveBackend, receive_backend};
use super::{CompletionQueue, CqOptions, Worker};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Mapping, MemoryOptions};
use crate::verbs::{Qp, QpAttributes, QpCapacity, QpKind, QpSpec, QpState};
use crate::work::{Access, Address, DcKey, Details, PortNumber, Sge, Status, cold_path};

const MOST_PER_REPOST: usize = 32;
/// libmlx5 makes no ring of less than 64 bytes.
const SHORTEST_RING: usize = 4;

/// The verbs queue pair with its buffers. Its flows keep it alive too.
pub struct FrameQueue {
    qp: ManuallyDrop<Qp>,
    memory: ManuallyDrop<Mapping>,
}

impl AsRef<Qp> for FrameQueue {
    fn as_ref(&self) -> &Qp {
        &self.qp
    }
}

impl Drop for FrameQueue {
    fn drop(&mut self) {
        // SAFETY: this is the last use of both. The memory goes only if the device has let go.
        unsafe {
            if ManuallyDrop::take(&mut self.qp).destroy() {
                ManuallyDrop::drop(&mut self.memory);
            }
        }
    }
}

pub struct FrameSpec {
    pub port: PortNumber,
    pub depth: usize,
    pub capacity: usize,
    pub timestamps: bool,
}

pub struct FrameRing {
    /// Buffers that have been given out, or passed over, in all.
    taken: u64,
    /// The count at which the next batch goes back.
    repost_at: u64,
    buffers: NonNull<u8>,
    mask: usize,
    stride: usize,
    capacity: u32,
    /// Buffers that have been posted in all.
    posted: u64,
    pub oversized: u64,
    backend: ReceiveBackend,
    pub queue: Arc<FrameQueue>,
    pub cq: CompletionQueue,
}

impl FrameRing {
    /// The device gets no buffer until [`start`](Self::start).
    pub fn new(worker: &Worker, spec: &FrameSpec) -> Result<Self> {
        let (depth, stride) = (
            spec.depth.next_power_of_two().max(SHORTEST_RING),
            spec.capacity.next_multiple_of(64),
        );
        let cq =
            worker.completion_queue_with(depth, CqOptions::new().timestamps(spec.timestamps))?;
        cq.core.lender.set(Some("a `packet::Receiver`"));
        let verbs_cq = cq.core.verbs()?;
        let (mut qp, _) = Qp::new(&QpSpec {
            kind: QpKind::Ethernet,
            domain: &worker.domain,
            send_cq: verbs_cq,
            receive_cq: verbs_cq,
            srq: None,
            capacity: QpCapacity {
                max_recv_wr: depth as u32,
                max_recv_sge: 1,
                ..Default::default()
            },
            direct: false,
            dc_key: DcKey::default(),
        })?;
        // libmlx5 zeroes the doorbell record at the second step, so buffers are posted after it.
        let settings = QpAttributes {
            port: Some(spec.port),
            ..QpAttributes::default()
        };
        qp.advance(QpState::Reset, QpState::Init, &settings)?;
        qp.advance(QpState::Init, QpState::ReadyToReceive, &settings)?;
        let (backend, granted) = receive_backend(&qp, depth, 1, &cq.core)?;
        if granted != depth {
            return Err(Error::unsupported(format!(
                "libmlx5 made a ring of {granted} frames, not {depth}"
            )));
        }
        let memory = Mapping::new(
            worker.as_ref(),
            depth * stride,
            Access::LOCAL_WRITE,
            MemoryOptions::new(),
        )?;
        let ring = Self {
            taken: 0,
            repost_at: 0,
            buffers: memory.start(),
            mask: depth - 1,
            stride,
            capacity: spec.capacity as u32,
            posted: 0,
            oversized: 0,
            backend,
            queue: Arc::new(FrameQueue {
                qp: ManuallyDrop::new(qp),
                memory: ManuallyDrop::new(memory),
            }),
            cq,
        };
        if let ReceiveBackend::Ring(wqes) = &ring.backend {
            (0..depth as u64)
                .for_each(|counter| wqes.write(counter, iter::once(ring.piece(counter))));
        }
        Ok(ring)
    }

    pub fn start(&mut self) -> Result<()> {
        self.repost().map_err(|error| *error)
    }

    pub fn depth(&self) -> usize {
        self.mask + 1
    }

    #[inline(always)]
    fn buffer(&self, counter: u64) -> *mut u8 {
        self.buffers
            .as_ptr()
            .wrapping_add((counter as usize & self.mask) * self.stride)
    }

    fn piece(&self, counter: u64) -> Sge {
        let key = self.queue.memory.registration.local_key();
        Sge::new(Address::of(self.buffer(counter)), self.capacity, key)
    }

    /// Gives back every buffer that has been taken. `&mut self` shows that none is still lent.
    #[inline(never)]
    fn repost(&mut self) -> Result<(), Box<Error>> {
        // This also orders the reads of those frames before the device may overwrite them.
        self.cq.core.source.publish();
        let end = self.taken + self.depth() as u64;
        // SAFETY: `queue` keeps the queue pair alive, and the buffers for as long as that lives.
        unsafe {
            match &self.backend {
                ReceiveBackend::Verbs(receiver) => {
                    while self.posted < end {
                        let piece = Some(self.piece(self.posted));
                        receiver
                            .post(self.posted as u16, piece, iter::empty())
                            .map_err(Error::from)?;
                        self.posted += 1;
                    }
                }
                ReceiveBackend::Ring(wqes) => wqes.publish(end),
                _ => {}
            }
        }
        self.repost_at = self.taken + (self.depth() / 4).min(MOST_PER_REPOST) as u64;
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn next(&mut self) -> Result<Option<(&[u8], Details)>> {
        if self.taken >= self.repost_at {
            cold_path();
            self.repost().map_err(|error| *error)?;
        }
        let source = &self.cq.core.source;
        let Some(next) = source.peek() else {
            return Ok(None);
        };
        let mut details: Details = if next.cqe.is_plain_message() {
            source.advance_past(&next);
            next.cqe.details(true)
        } else {
            cold_path();
            let Some(details) = self.next_general()? else {
                return Ok(None);
            };
            details
        };
        details.timestamp &= self.cq.core.timestamp_mask;
        let (start, len) = (
            self.buffer(self.taken),
            details.byte_count.min(self.capacity),
        );
        self.taken += 1;
        // SAFETY: the device has finished with this buffer, and gets it back only through `&mut self`.
        Ok(Some((
            unsafe { slice::from_raw_parts(start, len as usize) },
            details,
        )))
    }

    /// The fallback, and errors. It leaves `taken` on the buffer of the frame that it gives.
    #[inline(never)]
    fn next_general(&mut self) -> Result<Option<Details>> {
        loop {
            let source = &self.cq.core.source;
            let Some(entry) = source.at(source.consumed()) else {
                return Ok(None);
            };
            source.advance();
            let (Entry::Notice(notice) | Entry::PageFault(notice)) = entry else {
                continue;
            };
            let Some(fault) = notice.fault else {
                return Ok(Some(notice.details));
            };
            self.taken += 1;
            if fault.status != Status::LocalLength {
                let message = format!(
                    "the receive queue has failed, and must be made anew: {}",
                    fault.status
                );
                return Err(Error::new(ErrorKind::Completion, message));
            }
            self.oversized += 1;
            // A run of these must not leave the ring empty while the caller sleeps.
            self.repost().map_err(|error| *error)?;
        }
    }
}
