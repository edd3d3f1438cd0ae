//! Why a post was refused.

/// Why a post was refused. The queue is unchanged and stays usable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// The queue pair is not ready to send; or is an adopted one, and not ready for receives.
    #[error("the queue pair is not connected; call `connect` first")]
    NotConnected,
    /// A snapshot has taken the queue over.
    #[error("a snapshot has taken this queue over; post to the one that is restored from it")]
    MovedToSnapshot,
    /// The send or receive queue has no room.
    #[error("the queue is full; ring any open batch, poll its completion queue, then post again")]
    QueueFull,
    /// One more request could overrun the completion queue.
    #[error(
        "the completion queue has no room for another request; poll it and post again, or make it larger (posted receives count too)"
    )]
    CompletionQueueFull,
    /// Inline data is longer than the queue pair's `max_inline`.
    #[error("inline data is longer than {limit} bytes; raise `max_inline` or send a buffer")]
    InlineTooLong {
        /// The most bytes that go inline.
        limit: u32,
    },
    /// The payload is longer than the port carries in one message, or a datagram than its MTU.
    #[error("the message is longer than the {limit} bytes that this queue carries")]
    MessageTooLong {
        /// The most bytes in one message.
        limit: u32,
    },
    /// An Ethernet frame is shorter than the 18 bytes that the device needs in the WQE.
    #[error("an Ethernet frame must have at least 18 bytes")]
    FrameTooShort,
    /// A gather or scatter list has more pieces than the queue was built for.
    #[error("the list has more than {limit} pieces; raise `max_gather` or `max_scatter`")]
    TooManyPieces {
        /// The most pieces in one request.
        limit: u32,
    },
    /// The target of an atomic or of a word write is not on an 8-byte boundary.
    #[error("the remote address is not a multiple of 8")]
    Misaligned,
    /// The place for an atomic's result is not one piece of 8 bytes.
    #[error("an atomic needs one piece of exactly 8 bytes for its result")]
    AtomicSize,
    /// The device has no atomics.
    #[error("this device has no atomic operations")]
    NoAtomics,
    /// Verbs has no form for this request, so only the direct path can post it.
    #[error("verbs has no form for this request; it needs the direct path")]
    DirectPathOnly,
    /// A notification could overtake its data.
    #[error("the remote region has relaxed ordering, so a notification could overtake its data")]
    RelaxedOrdering,
    /// A destination or window belongs to another device or protection domain.
    #[error("the destination or window belongs to another protection domain")]
    ForeignHandle,
    /// A window's range is empty, outside its region or longer than 2 GiB.
    #[error("the window's range must be inside its region, and from 1 byte to 2 GiB long")]
    WindowRange,
    /// The verbs provider refused the request.
    #[error("the verbs provider refused the request: {}", std::io::Error::from_raw_os_error(*errno))]
    Provider {
        /// What the provider returned.
        errno: i32,
    },
}

impl PostError {
    /// Whether the same post can succeed after a poll.
    #[inline]
    pub fn is_full(self) -> bool {
        matches!(self, Self::QueueFull | Self::CompletionQueueFull)
    }
}
