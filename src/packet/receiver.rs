//! The queue of received frames, and its options.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::{Frame, Interface};
use crate::queue::{FrameRing, FrameSpec};
use crate::{Error, Result, Worker};

/// Leaves room under the usual `ulimit -l` of 8 MiB.
const DEFAULT_BYTES: usize = 4 << 20;
const DEEPEST: usize = 1 << 15;

/// The options of a [`Receiver`].
#[derive(Debug)]
#[must_use]
pub struct ReceiverBuilder<'a> {
    worker: &'a Worker,
    interface: &'a Interface,
    depth: Option<usize>,
    max_frame: usize,
    timestamps: bool,
}

impl<'a> ReceiverBuilder<'a> {
    pub(super) fn new(worker: &'a Worker, interface: &'a Interface) -> Self {
        Self {
            worker,
            interface,
            depth: None,
            max_frame: interface.longest_frame(),
            timestamps: false,
        }
    }

    /// How many frames can wait, rounded up to a power of two from 4 on. Up to 31 of those buffers,
    /// or a quarter, may be waiting to be reposted. The default is as many as fit in 4 MiB, and at
    /// most 2,048; the limit is 32,768.
    pub fn depth(mut self, frames: usize) -> Self {
        self.depth = Some(frames);
        self
    }

    /// The longest frame, from 64 to 65,535 bytes. The default is the MTU, with a header and two
    /// VLAN tags.
    pub fn max_frame(mut self, bytes: usize) -> Self {
        self.max_frame = bytes;
        self
    }

    /// Gives each frame a [`timestamp`](Frame::timestamp) from the device's clock.
    pub fn timestamps(mut self, wanted: bool) -> Self {
        self.timestamps = wanted;
        self
    }

    /// Makes the receiver. It gets no frame until it has a flow or a subscription.
    ///
    /// Without `CAP_NET_RAW` the error is [`Permission`](crate::ErrorKind::Permission).
    pub fn build(self) -> Result<Receiver> {
        let (receiver, ()) = self.build_with(|_| Ok::<_, Error>(()))?;
        Ok(receiver)
    }

    /// Makes the receiver, and lets `attach` subscribe and attach rules before it has any buffer.
    /// All of those therefore begin at the same frame, which for a replay is the first.
    ///
    /// It also returns what `attach` did, which is how the flows are kept.
    pub fn build_with<T, E: From<Error>>(
        self,
        attach: impl FnOnce(&Receiver) -> Result<T, E>,
    ) -> Result<(Receiver, T), E> {
        let mut receiver = self.without_buffers()?;
        let attached = attach(&receiver)?;
        receiver.dropped_before = receiver.interface.out_of_buffer();
        receiver.ring.start()?;
        Ok((receiver, attached))
    }

    fn without_buffers(self) -> Result<Receiver> {
        let (device, port) = (self.interface.device(), self.interface.port());
        self.worker.check_on(device)?;
        device.context().ethernet_port(port)?;
        Error::check_range("max_frame", self.max_frame, 64, u16::MAX.into())?;
        let fitting: usize = 1 << (DEFAULT_BYTES / self.max_frame).ilog2();
        let depth = self.depth.unwrap_or(fitting.min(2048));
        Error::check_range(
            "the receiver's depth",
            depth,
            1,
            DEEPEST.min(device.info().max_queue_depth),
        )?;
        let spec = FrameSpec {
            port,
            depth,
            capacity: self.max_frame,
            timestamps: self.timestamps,
        };
        Ok(Receiver {
            dropped_before: self.interface.out_of_buffer(),
            ring: FrameRing::new(self.worker, &spec)?,
            interface: self.interface.clone(),
        })
    }
}

/// A queue of the frames that its flows and subscriptions bring, in their order of arrival.
///
/// [`Interface::receiver`] makes it. It owns its buffers, lends each frame without a copy, and
/// reposts them in batches.
pub struct Receiver {
    pub(super) ring: FrameRing,
    pub(super) interface: Interface,
    dropped_before: Result<u64>,
}

impl Receiver {
    /// The next frame, if one has come. It never blocks, and fails only if the device has failed
    /// the queue.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Frame<'_>>> {
        Ok(self.ring.next()?.map(Frame::new))
    }

    /// How many frames can wait.
    pub fn depth(&self) -> usize {
        self.ring.depth()
    }

    /// How many frames the port has dropped for want of a buffer since this was made.
    ///
    /// It is the device's count, so it includes the port's other verbs queues. It reads a file: keep
    /// it off the hot path.
    pub fn dropped(&self) -> Result<u64> {
        let (before, now) = (
            self.dropped_before.clone()?,
            self.interface.out_of_buffer()?,
        );
        // The device counts in 32 bits.
        Ok((now as u32).wrapping_sub(before as u32).into())
    }

    /// How many frames the polls have passed over for being longer than `max_frame`.
    pub fn oversized(&self) -> u64 {
        self.ring.oversized
    }

    /// Sleeps until there is something to poll, or `timeout` has passed. Tells which.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        self.ring.cq.wait(timeout)
    }

    /// As [`CompletionQueue::arm`](crate::CompletionQueue::arm), for epoll or tokio.
    pub fn arm(&self) -> Result<bool> {
        self.ring.cq.arm()
    }
}

/// The descriptor that [`arm`](Receiver::arm) speaks of. Wait on it; do not read it.
impl AsFd for Receiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.cq.as_fd()
    }
}

impl AsRawFd for Receiver {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.cq.as_raw_fd()
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("interface", &self.interface)
            .field("depth", &self.depth())
            .finish()
    }
}
