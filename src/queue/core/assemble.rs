//! Builds the engine's queues over unused verbs objects, for the path that their worker is on.

use std::cell::RefCell;
use std::rc::Rc;

use super::qp::Control;
use super::receive::{Backend as ReceiveBackend, Sharing};
use super::send::Backend as SendBackend;
use super::{CqCore, Enrolled, ReceiveQueue, SendQueue, SendSpec};
use crate::error::{Error, Result};
use crate::fallback::{Receiver, Sender};
use crate::mlx5::wqe::BLOCK_BYTES;
use crate::mlx5::{Extent, ReceiveRing, SendRing, SharedRing};
use crate::queue::connection::Connection;
use crate::verbs::{Qp, QpKind, Srq};

/// The 16-bit ring counters must be able to tell every request that is under way apart.
pub const DEEPEST: usize = 1 << 15;

/// What the provider granted a queue pair.
pub struct QpSizes {
    pub send: SendSpec,
    /// Zero means that it has no receive queue of its own.
    pub receive_depth: usize,
    pub scatter: usize,
    /// Whether only its worker rings its doorbell register.
    pub has_private_doorbell: bool,
}

fn checked_ring(what: &str, ring: Extent, least_stride: usize, most: usize) -> Result<Extent> {
    let Extent { count, stride, .. } = ring;
    match count.is_power_of_two()
        && count <= most
        && stride.is_power_of_two()
        && stride >= least_stride
    {
        true => Ok(ring),
        false => Err(Error::unsupported(format!(
            "libmlx5 made a {what} of {count} entries of {stride} bytes, which the engine cannot drive"
        ))),
    }
}

fn already_used(what: &str) -> Error {
    Error::invalid(format!(
        "the {what} has been posted to, and libmlx5 keeps to itself what is under way; adopt it \
         before its first post, receives included"
    ))
}

/// Refuses a queue pair of libmlx5's that has been posted to since it was made or reset.
pub fn check_unused(qp: &Qp) -> Result<()> {
    let record: *const [u32; 2] = qp.layout()?.dbrec.cast();
    // SAFETY: the doorbell record of a live queue pair has a word for each of its queues.
    match unsafe { record.read_volatile() } {
        [0, 0] => Ok(()),
        _ => Err(already_used("queue pair")),
    }
}

impl Enrolled {
    /// The queues of a queue pair that nothing has been posted to.
    pub fn assemble(
        connection: Connection,
        sizes: &QpSizes,
        send_cq: Rc<CqCore>,
        receive_cq: Rc<CqCore>,
        shared: Option<Rc<ReceiveQueue>>,
    ) -> Result<Self> {
        let (backend, blocks) = send_backend(&connection.qp, sizes, &send_cq)?;
        let receive = match shared {
            Some(queue) => queue,
            None => {
                let (backend, depth) = receive_backend(
                    &connection.qp,
                    sizes.receive_depth,
                    sizes.scatter,
                    &receive_cq,
                )?;
                Rc::new(ReceiveQueue::new(backend, depth, sizes.scatter, receive_cq))
            }
        };
        let send = SendQueue::new(backend, blocks, &sizes.send, send_cq);
        Ok(Self::new(
            send,
            receive,
            Control::Here(Box::new(connection)),
        ))
    }
}

fn send_backend(qp: &Qp, sizes: &QpSizes, cq: &CqCore) -> Result<(SendBackend, usize)> {
    let depth = sizes.send.depth;
    if depth == 0 {
        return Ok((SendBackend::Absent, 0));
    }
    if !cq.worker.is_direct {
        let is_datagram = qp.kind() == QpKind::Datagram;
        let handle_slots = if is_datagram {
            depth.next_power_of_two()
        } else {
            0
        };
        // SAFETY: every post requires that the queue pair is live.
        let sender = unsafe { Sender::new(qp, handle_slots) }?;
        return Ok((SendBackend::Fallback(sender), depth));
    }
    let layout = qp.layout()?;
    let ring = Extent {
        start: layout.sq.buf.cast(),
        count: layout.sq.wqe_cnt as usize,
        stride: layout.sq.stride as usize,
        record: layout.dbrec.wrapping_add(1),
    };
    let ring = checked_ring("send ring", ring, BLOCK_BYTES, DEEPEST)?;
    let (register, half_bytes) = (layout.bf.reg.cast(), layout.bf.size as usize);
    // SAFETY: the layout is that of a queue pair which libmlx5 never posts to. The second word of
    // the record is the send queue's.
    let send = unsafe {
        let doorbell = cq
            .worker
            .doorbell(register, half_bytes, sizes.has_private_doorbell);
        SendRing::new(ring, qp.number(), doorbell)
    };
    Ok((SendBackend::Direct(send), ring.count))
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
    if !cq.worker.is_direct {
        // SAFETY: every post requires that the queue pair is live.
        let receiver = unsafe { Receiver::own(qp, scatter) };
        return Ok((ReceiveBackend::Verbs(receiver), depth));
    }
    let layout = qp.layout()?;
    let ring = Extent {
        start: layout.rq.buf.cast(),
        count: layout.rq.wqe_cnt as usize,
        stride: layout.rq.stride as usize,
        record: layout.dbrec,
    };
    let ring = checked_ring("receive ring", ring, 16 * scatter.max(1), 2 * DEEPEST)?;
    // SAFETY: libmlx5 never posts to this ring. The first word of the record is the receive queue's.
    Ok((
        ReceiveBackend::Ring(unsafe { ReceiveRing::new(ring) }),
        ring.count,
    ))
}

/// For `srq`, which has room for `depth` receives of `pieces`. Gives the depth that it has as well.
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
    let layout = srq.layout()?;
    // SAFETY: the record of a live queue.
    if layout.head != 0 || unsafe { layout.dbrec.read_volatile() } != 0 {
        return Err(already_used("shared receive queue"));
    }
    // The layout has no count; the tail of a fresh list tells it. More WQEs may follow, which
    // libmlx5 keeps in reserve and the engine leaves alone.
    let tail = layout.tail as usize;
    let ring = Extent {
        start: layout.buf.cast(),
        count: tail + 1,
        stride: layout.stride as usize,
        record: layout.dbrec,
    };
    let ring = checked_ring("shared ring", ring, 16 * (pieces + 1), 2 * DEEPEST)?;
    // SAFETY: passed on from the caller.
    Ok((
        ReceiveBackend::SharedRing(unsafe { SharedRing::new(ring, (0, tail)) }),
        tail,
    ))
}

impl Sharing {
    pub fn of(srq: &Srq) -> Self {
        Self {
            id: srq.id(),
            is_xrc: srq.is_xrc(),
        }
    }
}

impl ReceiveQueue {
    /// The queue over `srq`, which has room for `depth` receives of `pieces`.
    pub fn shared(srq: Srq, depth: usize, pieces: usize, cq: Rc<CqCore>) -> Result<Rc<Self>> {
        // SAFETY: the queue keeps `srq`, which libmlx5 never posts to.
        let (backend, depth) = unsafe { shared_backend(&srq, depth, pieces, cq.worker.is_direct) }?;
        Ok(Self::new(backend, depth, pieces, cq).share(Sharing::of(&srq), Some(srq)))
    }
}
