//! Requests for a send queue.

use std::fmt;
use std::marker::PhantomData;

use super::op::{self, Message};
use super::transport::Addressee;
use super::{FramePayload, Payload, Sink};
use crate::work::{Flags, Opcode, RemoteAddress, RemoteKey, Work};

/// A request of the kind `O`, with the payload `P` and the destination `D`.
///
/// It is put together in registers: what is constant in the source is constant in the WQE.
///
/// ```
/// # use mlx5_direct::{Buffer, QueuePair, RemoteAddress, Request};
/// # fn post(qp: &mut QueuePair, buffer: Buffer, remote: RemoteAddress) -> mlx5_direct::Result<()> {
/// qp.post(Request::write(buffer, remote).immediate(7).fence().id(42))?;
/// # Ok(()) }
/// ```
///
/// A request that takes a buffer or a slice always yields a completion. Any other yields one only
/// if it is [`signaled`](Self::signaled), or fails.
#[must_use = "a request does nothing until it is posted"]
#[derive(Clone, Copy)]
pub struct Request<O, P, D = ()> {
    pub(super) work: Work,
    pub(super) payload: P,
    pub(super) destination: D,
    op: PhantomData<O>,
}

impl<O, P> Request<O, P> {
    #[inline(always)]
    fn new(work: Work, payload: P) -> Self {
        Self {
            work,
            payload,
            destination: (),
            op: PhantomData,
        }
    }

    /// Addresses it: with a [`Destination`](crate::Destination) on a datagram or DC queue pair, or
    /// with the number of a receive queue on an XRC one.
    #[inline(always)]
    pub fn to<D: Addressee>(self, destination: D) -> Request<O, P, D> {
        Request {
            work: self.work,
            payload: self.payload,
            destination,
            op: PhantomData,
        }
    }
}

impl<P: Payload> Request<op::Send, P> {
    /// Sends `payload` to one of the peer's receives.
    #[inline(always)]
    pub fn send(payload: P) -> Self {
        Self::new(Work::new(Opcode::Send, RemoteAddress::NONE), payload)
    }
}

impl<P: Payload> Request<op::SendInvalidate, P> {
    /// Sends `payload`, and invalidates the peer's type 2 window that has `key`.
    #[inline(always)]
    pub fn send_and_invalidate(payload: P, key: RemoteKey) -> Self {
        let mut work = Work::new(Opcode::SendInvalidate, RemoteAddress::NONE);
        work.immediate = key.big_endian();
        Self::new(work, payload)
    }
}

impl<P: Payload> Request<op::Write, P> {
    /// Writes `payload` to the peer's memory.
    #[inline(always)]
    pub fn write(payload: P, remote: RemoteAddress) -> Self {
        Self::new(Work::new(Opcode::Write, remote), payload)
    }
}

impl<P: Sink> Request<op::Read, P> {
    /// Reads as many bytes of the peer's memory as `into` is long. For a buffer that is its length
    /// and not its capacity: see [`BufferPool::take_len`](crate::BufferPool::take_len).
    #[inline(always)]
    pub fn read(into: P, remote: RemoteAddress) -> Self {
        Self::new(Work::new(Opcode::Read, remote), into)
    }
}

impl<P: Sink> Request<op::Atomic, P> {
    /// Adds `addend` to the aligned word at `remote`, and puts its old value in `result`.
    #[inline(always)]
    pub fn fetch_add(mut result: P, remote: RemoteAddress, addend: u64) -> Self {
        result.fit_word();
        let mut work = Work::new(Opcode::FetchAdd, remote);
        work.operand = addend;
        Self::new(work, result)
    }

    /// Sets the aligned word at `remote` to `new` if it is `expected`, and puts its old value in
    /// `result` either way.
    #[inline(always)]
    pub fn compare_swap(mut result: P, remote: RemoteAddress, expected: u64, new: u64) -> Self {
        result.fit_word();
        let mut work = Work::new(Opcode::CompareSwap, remote);
        (work.operand, work.compare) = (new, expected);
        Self::new(work, result)
    }
}

impl<P: FramePayload> Request<op::Frame, P> {
    /// Sends `frame`, from its destination's MAC address on. The device pads it and adds the CRC.
    #[inline(always)]
    pub fn frame(frame: P) -> Self {
        Self::new(Work::new(Opcode::Frame, RemoteAddress::NONE), frame)
    }

    /// Has the device fill in the IPv4 header's checksum, and that of UDP or TCP.
    #[inline(always)]
    pub fn checksums(mut self) -> Self {
        self.work.opcode = Opcode::FrameWithChecksums;
        self
    }
}

impl Request<op::Nop, ()> {
    /// Does nothing. Verbs has no such request, so the fallback refuses it.
    #[inline(always)]
    pub fn nop() -> Self {
        Self::new(Work::new(Opcode::Nop, RemoteAddress::NONE), ())
    }
}

impl<O, P, D> Request<O, P, D> {
    /// Sets the number that its completion carries. It is zero otherwise.
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.work.id = id;
        self
    }

    /// Asks for a completion when it succeeds.
    #[inline(always)]
    pub fn signaled(self) -> Self {
        self.with(Flags::SIGNALED)
    }

    /// Holds it back until the earlier reads and atomics of its queue pair have finished.
    #[inline(always)]
    pub fn fence(self) -> Self {
        self.with(Flags::FENCE)
    }

    /// Wakes a peer that sleeps for solicited completions only. It means something only if the
    /// request takes one of the peer's receives.
    #[inline(always)]
    pub fn solicited(self) -> Self {
        self.with(Flags::SOLICITED)
    }

    #[inline(always)]
    fn with(mut self, flag: Flags) -> Self {
        self.work.flags |= flag;
        self
    }
}

impl<O: Message, P, D> Request<O, P, D> {
    /// Adds a number that the peer's completion carries. A write then takes one of its receives.
    #[inline(always)]
    pub fn immediate(mut self, value: u32) -> Self {
        self.work.immediate = value.to_be();
        self.work.opcode = match self.work.opcode {
            Opcode::Send | Opcode::SendImmediate => Opcode::SendImmediate,
            _ => Opcode::WriteImmediate,
        };
        self
    }
}

impl<O, P, D> fmt::Debug for Request<O, P, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("opcode", &self.work.opcode)
            .field("id", &self.work.id)
            .finish_non_exhaustive()
    }
}
