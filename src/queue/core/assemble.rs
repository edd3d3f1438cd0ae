//! Builds the engine's queues over new verbs objects, for the path that their worker is on.

use std::cell::RefCell;
use std::rc::Rc;

use super::receive::Backend as ReceiveBackend;
use super::send::Backend as SendBackend;
use super::{CqCore, QpCore, ReceiveQueue, SendQueue};
use crate::error::{Error, Result};
use crate::fallback::{Receiver, Sender};
use crate::mlx5::wqe::BLOCK_BYTES;
use crate::mlx5::{ReceiveRing, SendRing, SharedRing};
use crate::verbs::{Qp, QpKind, Srq};
use crate::work::{GRH_BYTES, Limits, QpNumber};

/// What the provider granted. A depth of zero means that there is no such queue.
pub struct QpSizes {
    pub send_depth: usize,
    pub receive_depth: usize,
    pub scatter: usize,
    pub limits: Limits,
}

fn check_ring(what: &str, count: u32, stride: u32, least_stride: usize) -> Result<()> {
    match count.is_power_of_two() && stride.is_power_of_two() && stride as usize >= least_stride {
        true => Ok(()),
        false => Err(Error::unsupported(format!(
            "libmlx5 made a {what} of {count} entries of {stride} bytes, which the engine cannot drive"
        ))),
    }
}

impl QpCore {
    /// The queues of `qp`, which nothing has been posted to. They must not be posted to once it has
    /// been destroyed.
    pub fn new(
        qp: &Qp,
        sizes: &QpSizes,
        send_cq: Rc<CqCore>,
        receive_cq: Rc<CqCore>,
        shared: Option<Rc<ReceiveQueue>>,
    ) -> Result<Self> {
        let (backend, blocks) = send_backend(qp, sizes, &send_cq)?;
        let receive = match shared {
            Some(queue) => queue,
            None => {
                let (backend, depth) =
                    receive_backend(qp, sizes.receive_depth, sizes.scatter, &receive_cq)?;
                Rc::new(ReceiveQueue::new(
                    backend,
                    depth,
                    sizes.scatter,
                    None,
                    receive_cq,
                ))
            }
        };
        Ok(Self {
            receive,
            header_bytes: if qp.kind() == QpKind::Datagram {
                GRH_BYTES as u8
            } else {
                0
            },
            send: SendQueue::new(backend, blocks, sizes.limits, qp.number(), send_cq),
            route: RefCell::default(),
        })
    }

    /// Stands in for whichever XRC target a message to `receive` came through.
    pub fn for_xrc(receive: Rc<ReceiveQueue>) -> Self {
        let (limits, cq) = (Limits::default(), receive.cq.clone());
        Self {
            receive,
            header_bytes: 0,
            send: SendQueue::new(SendBackend::Absent, 0, limits, QpNumber::default(), cq),
            route: RefCell::default(),
        }
    }
}

fn send_backend(qp: &Qp, sizes: &QpSizes, cq: &CqCore) -> Result<(SendBackend, usize)> {
    if sizes.send_depth == 0 {
        return Ok((SendBackend::Absent, 0));
    }
    if !cq.worker.is_direct() {
        let is_datagram = qp.kind() == QpKind::Datagram;
        let handle_slots = if is_datagram {
            sizes.send_depth.next_power_of_two()
        } else {
            0
        };
        // SAFETY: every post requires that the queue pair is live.
        let sender = unsafe { Sender::new(qp, handle_slots) }?;
        return Ok((SendBackend::Fallback(sender), sizes.send_depth));
    }
    let layout = qp.layout()?;
    check_ring(
        "send ring",
        layout.sq.wqe_cnt,
        layout.sq.stride,
        BLOCK_BYTES,
    )?;
    let blocks = layout.sq.wqe_cnt as usize;
    Error::check_range("the send ring's length in blocks", blocks, 4, 1 << 15)?;
    // SAFETY: the layout is that of a queue pair in this worker's thread domain, which libmlx5 never
    // posts to. The second word of the record is the send queue's.
    let ring = unsafe {
        let doorbell = cq
            .worker
            .doorbell(layout.bf.reg.cast(), layout.bf.size as usize);
        SendRing::new(
            layout.sq.buf.cast(),
            blocks,
            layout.dbrec.add(1),
            qp.number(),
            doorbell,
        )
    };
    Ok((SendBackend::Direct(ring), blocks))
}

/// Gives the depth that it has as well.
pub fn receive_backend(
    qp: &Qp,
    depth: usize,
    scatter: usize,
    cq: &CqCore,
) -> Result<(ReceiveBackend, usize)> {
    if depth == 0 {
        return Ok((ReceiveBackend::Absent, 0));
    }
    if !cq.worker.is_direct() {
        // SAFETY: every post requires that the queue pair is live.
        let receiver = unsafe { Receiver::own(qp, scatter) };
        return Ok((ReceiveBackend::Verbs(receiver), depth));
    }
    let layout = qp.layout()?;
    check_ring(
        "receive ring",
        layout.rq.wqe_cnt,
        layout.rq.stride,
        16 * scatter,
    )?;
    let (depth, stride) = (layout.rq.wqe_cnt as usize, layout.rq.stride as usize);
    // SAFETY: libmlx5 never posts to this ring. The first word of the record is the receive queue's.
    let ring = unsafe { ReceiveRing::new(layout.rq.buf.cast(), depth, stride, layout.dbrec) };
    Ok((ReceiveBackend::Ring(ring), depth))
}

/// For `srq`, which is new and has room for `depth` receives of `pieces`. Gives the depth that it
/// has as well.
///
/// # Safety
/// `srq` outlives every use of the result, and nothing else posts to it.
pub unsafe fn shared_backend(
    srq: &Srq,
    depth: usize,
    pieces: usize,
    is_direct: bool,
) -> Result<(ReceiveBackend, usize)> {
    if !is_direct {
        // SAFETY: passed on from the caller.
        let receiver = unsafe { Receiver::shared(srq, pieces) };
        let free = RefCell::new((0..depth).rev().map(|slot| slot as u16).collect());
        return Ok((ReceiveBackend::SharedVerbs(receiver, free), depth));
    }
    // The layout has no count; the tail of a fresh list tells it. More WQEs may follow, which
    // libmlx5 keeps in reserve and the engine leaves alone.
    let layout = srq.layout()?;
    check_ring(
        "shared ring",
        layout.tail + 1,
        layout.stride,
        16 * (pieces + 1),
    )?;
    let (usable, stride) = (layout.tail as usize, layout.stride as usize);
    // SAFETY: passed on from the caller.
    let ring = unsafe { SharedRing::new(layout.buf.cast(), usable + 1, stride, layout.dbrec) };
    Ok((ReceiveBackend::SharedRing(ring), usable))
}

impl ReceiveQueue {
    /// The queue over `srq`, which is new and has room for `depth` receives of `pieces`.
    pub fn shared(srq: Srq, depth: usize, pieces: usize, cq: Rc<CqCore>) -> Result<Self> {
        // SAFETY: the queue owns `srq`, which libmlx5 never posts to.
        let (backend, depth) =
            unsafe { shared_backend(&srq, depth, pieces, cq.worker.is_direct()) }?;
        Ok(Self::new(backend, depth, pieces, Some(srq), cq))
    }
}
