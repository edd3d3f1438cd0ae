//! What a poll yields.

use std::fmt;
use std::sync::Arc;

use super::core::Report;
use super::{Origin, SenderAddress};
use crate::error::{Error, ErrorKind};
use crate::memory::{Buffer, BufferList, Frozen, Held};
use crate::verbs::Timestamp;
use crate::work::{Arrival, Details, Fault, GRH_BYTES, Operation, QpNumber, RemoteKey, Status};

/// A request that succeeded. It owns the request's buffer, which returns to its pool if it is not
/// taken out.
pub struct Completion {
    id: u64,
    held: Held,
    /// An [`Operation`]'s discriminant. As the enum it would lend its spare values to the `Result`
    /// around it, and every poll would have to load it to tell success from failure.
    operation: u8,
    header_bytes: u8,
    details: Details,
}

/// Turns a report into what the user sees.
///
/// # Safety
/// The report has just been taken from its queue, and is used only this once.
#[allow(unsafe_code)]
#[inline(always)]
pub(super) unsafe fn outcome(
    report: &Report,
    timestamp_mask: u64,
    route: impl FnOnce(QpNumber) -> Option<Arc<str>>,
) -> Result<Completion, Failed> {
    // SAFETY: passed on from the caller.
    let completion = unsafe { Completion::new(report, timestamp_mask) };
    match report.fault {
        None => Ok(completion),
        Some(fault) => Err(Failed(Box::new(Failure {
            route: route(report.details.qp),
            completion,
            fault,
        }))),
    }
}

impl Completion {
    /// # Safety
    /// As for [`outcome`].
    #[allow(unsafe_code)]
    #[inline(always)]
    pub(super) unsafe fn new(report: &Report, timestamp_mask: u64) -> Self {
        let mut completion = Self {
            id: report.id,
            // SAFETY: the report owns it, and its request has finished.
            held: unsafe { Held::from_raw(report.held) },
            operation: report.operation as u8,
            header_bytes: report.header_bytes,
            details: Details {
                timestamp: report.details.timestamp & timestamp_mask,
                ..report.details
            },
        };
        if report.is_receive {
            let (skip, len) = completion.message();
            completion.held.select(skip, len);
        }
        completion
    }

    #[allow(unsafe_code)]
    #[inline(always)]
    fn posted_as(&self) -> Operation {
        // SAFETY: it was made from an `Operation`, which is a `u8`.
        unsafe { std::mem::transmute(self.operation) }
    }

    /// The number that the request was posted with.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What the request did.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        match self.details.arrival {
            Arrival::WRITE_IMMEDIATE => Operation::ReceiveWrite,
            _ => self.posted_as(),
        }
    }

    /// Whether it is a receive, taken by a send or by a write with immediate data.
    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        self.posted_as() == Operation::Receive
    }

    /// The queue pair that did the work. For a shared receive, the one that the message came to.
    #[inline(always)]
    pub fn qp(&self) -> QpNumber {
        self.details.qp
    }

    /// Of a receive: how many bytes the peer sent or wrote, without a datagram's header.
    #[inline(always)]
    pub fn received_len(&self) -> Option<usize> {
        self.is_receive()
            .then_some(self.details.byte_count as usize)
    }

    /// How many bytes of a receive's memory to skip, and how many after those are the message.
    #[inline(always)]
    fn message(&self) -> (u32, u32) {
        match self.details.arrival {
            Arrival::WRITE_IMMEDIATE => (self.header_bytes.into(), 0),
            _ => (self.header_bytes.into(), self.details.byte_count),
        }
    }

    /// Of a receive: the immediate data, if the peer added any.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        matches!(
            self.details.arrival,
            Arrival::WRITE_IMMEDIATE | Arrival::SEND_IMMEDIATE
        )
        .then_some(self.details.immediate)
    }

    /// Of a receive: the key of the window that the peer invalidated, if it did.
    #[inline]
    pub fn invalidated_key(&self) -> Option<RemoteKey> {
        (self.details.arrival == Arrival::SEND_INVALIDATE)
            .then_some(RemoteKey::new(self.details.immediate))
    }

    /// Of an atomic into a [`Buffer`]: the word's value before the request.
    #[inline]
    pub fn fetched(&self) -> Option<u64> {
        if !matches!(
            self.posted_as(),
            Operation::FetchAdd | Operation::CompareSwap
        ) {
            return None;
        }
        let word = self
            .held
            .inspect(|buffer: &Buffer| buffer.first_chunk().copied());
        word.flatten().map(u64::from_ne_bytes)
    }

    /// When the device finished the request, if the queue has
    /// [`timestamps`](crate::CqOptions::timestamps). Requests of one batch may share a stamp.
    #[inline(always)]
    pub fn timestamp(&self) -> Option<Timestamp> {
        (self.details.timestamp != 0).then_some(Timestamp::new(self.details.timestamp))
    }

    /// Of a datagram in a [`Buffer`]: who sent it. See [`QueuePair::reply_to`](crate::QueuePair::reply_to).
    #[inline]
    pub fn sender(&self) -> Option<SenderAddress> {
        let header = self
            .held
            .inspect(|buffer: &Buffer| buffer.slot().whole_room().first_chunk().copied());
        self.sender_from(&header.flatten()?)
    }

    /// Of a datagram in any other memory: who sent it, given the first 40 bytes of that memory.
    #[inline]
    pub fn sender_from(&self, header: &[u8; GRH_BYTES]) -> Option<SenderAddress> {
        Some(self.origin()?.sender(header))
    }

    /// Of a datagram: the part of its sender's address that is not in its memory, to be kept for later.
    #[inline(always)]
    pub fn origin(&self) -> Option<Origin> {
        (self.is_receive() && self.header_bytes != 0).then(|| Origin::of(&self.details))
    }

    /// Of a receive into a [`Buffer`]: the buffer, holding the message. After a write with immediate
    /// data it is empty. Anything else gives `None`, and its buffer goes back to its pool.
    ///
    /// Dropping the buffer returns it to its pool, and does not post it again.
    #[inline(always)]
    pub fn received(self) -> Option<Buffer> {
        if self.is_receive() {
            self.into_buffer()
        } else {
            None
        }
    }

    /// The request's [`Buffer`], if it had one. After a receive it holds the message.
    #[inline(always)]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.held.take()
    }

    /// The request's [`Frozen`] buffer, if it had one.
    #[inline]
    pub fn into_frozen(self) -> Option<Frozen> {
        self.held.take()
    }

    /// The request's [`BufferList`], if it had one. After a receive it holds the message.
    #[inline]
    pub fn into_list(self) -> Option<BufferList> {
        let (is_receive, (skip, len)) = (self.is_receive(), self.message());
        let mut list: BufferList = self.held.take()?;
        if is_receive {
            list.select(skip, len);
        }
        Some(list)
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("operation", &self.operation())
            .field("qp", &self.qp())
            .field("received_len", &self.received_len())
            .finish_non_exhaustive()
    }
}

/// A request that failed. It owns the request's buffer, which returns to its pool if it is not
/// taken out. See [`QueuePair::reset`](crate::QueuePair::reset) for what to do next.
pub struct Failed(Box<Failure>);

/// Boxed, so that a poll loop keeps no registers for it.
struct Failure {
    completion: Completion,
    fault: Fault,
    route: Option<Arc<str>>,
}

impl Failed {
    /// The number that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.completion.id
    }

    /// What the request was to do.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.0.completion.posted_as()
    }

    /// Why it failed.
    #[inline]
    pub fn status(&self) -> Status {
        self.0.fault.status
    }

    /// The device's own code for the failure, which its maker's support will ask for.
    #[inline]
    pub fn vendor_code(&self) -> u32 {
        self.0.fault.vendor_code
    }

    /// Its queue pair. It is `None` for a shared receive whose queue pair has been dropped.
    #[inline]
    pub fn qp(&self) -> Option<QpNumber> {
        Some(self.0.completion.qp()).filter(|qp| qp.get() != 0)
    }

    /// The request's [`Buffer`], if it had one. That of a receive is empty.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.0.completion.into_buffer()
    }

    /// The request's [`Frozen`] buffer, if it had one.
    #[inline]
    pub fn into_frozen(self) -> Option<Frozen> {
        self.0.completion.into_frozen()
    }

    /// The request's [`BufferList`], if it had one.
    #[inline]
    pub fn into_list(self) -> Option<BufferList> {
        self.0.completion.into_list()
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} with id {}", self.operation(), self.id())?;
        if let Some(qp) = self.qp() {
            write!(f, " on queue pair {qp}")?;
        }
        write!(f, " failed: {}", self.status())?;
        if let (Status::RetriesExceeded, Some(route)) = (self.status(), &self.0.route) {
            write!(f, "; it sends {route}")?;
        }
        match self.vendor_code() {
            0 => Ok(()),
            code => write!(f, " (vendor code {code:#x})"),
        }
    }
}

impl fmt::Debug for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Failed({:?}): {self}", self.status())
    }
}

impl std::error::Error for Failed {}

impl From<Failed> for Error {
    #[cold]
    fn from(failed: Failed) -> Self {
        Self::new(ErrorKind::Completion, failed.to_string())
    }
}
