//! Why a message did not get through.

use super::Rank;
use crate::{Error, ErrorKind, PostError, Status};

/// Why a channel has closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Loss {
    /// A request failed. A peer that has died or left gives [`Status::RetriesExceeded`].
    #[error("{0}")]
    Failed(Status),
    /// The device refused a request.
    #[error("{0}")]
    Refused(PostError),
    /// The peer sent what the protocol does not allow.
    #[error("it broke the protocol with {0}")]
    Garbled(&'static str),
    /// A blocking call had to take its memory back in the middle of a transfer.
    #[error("a transfer stood still for too long while a blocking call lent it memory")]
    Stalled,
    /// The device refused to deregister a transfer's memory, so the peer had to be cut off from it.
    #[error("the device refused to take back a key that the peer held")]
    KeyNotRevoked,
    /// This side removed the peer, or dropped the messenger.
    #[error("this side closed it")]
    Closed,
}

/// Why a call or a transfer failed. After any but [`Lost`](Self::Lost), the channel carries on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MessageError {
    /// The time ran out.
    #[error("the time ran out while waiting for a peer")]
    TimedOut,
    /// The next message does not fit. It stays the next, until it is received or discarded.
    #[error(
        "the message from rank {peer} has {len} bytes, and the buffer only {capacity}; receive it into a larger one, or discard it"
    )]
    TooSmall {
        /// Its sender.
        peer: Rank,
        /// The size of the message in bytes.
        len: usize,
        /// The size of the buffer in bytes.
        capacity: usize,
    },
    /// The eager protocol was insisted on for a message that it cannot carry.
    #[error(
        "{len} bytes are past the eager limit of {limit}; raise `eager_limit` on both sides, or allow another protocol"
    )]
    TooLongForEager {
        /// The size of the message in bytes.
        len: usize,
        /// The smaller of the two sides' limits.
        limit: usize,
    },
    /// A range does not lie inside its buffer, region or row.
    #[error("the range {start}..{end} does not lie inside 0..{len}")]
    OutOfRange {
        /// Where the range starts.
        start: usize,
        /// Where it ends.
        end: usize,
        /// The length of what it should lie in.
        len: usize,
    },
    /// No peer of this rank has been added and connected.
    #[error("rank {0} is not a connected peer")]
    NoSuchPeer(Rank),
    /// The channel has closed. Messages to the peer since the last flush may not have arrived.
    #[error("the channel to rank {peer} has closed: {cause}")]
    Lost {
        /// The other end.
        peer: Rank,
        /// Why.
        cause: Loss,
    },
    /// The receiver discarded the message.
    #[error("rank {0} discarded the message")]
    Discarded(Rank),
    /// The sender's time ran out just as the receive took its message up.
    #[error("rank {0} withdrew the message when its time ran out")]
    Withdrawn(Rank),
    /// The messenger was dropped while a receive from any peer waited.
    #[error("the messenger was dropped before a message came")]
    Dropped,
}

impl MessageError {
    pub(crate) fn check_range(range: &std::ops::Range<usize>, len: usize) -> Result<(), Self> {
        let (start, end) = (range.start, range.end);
        match start <= end && end <= len {
            true => Ok(()),
            false => Err(Self::OutOfRange { start, end, len }),
        }
    }
}

impl From<MessageError> for Error {
    fn from(error: MessageError) -> Self {
        use MessageError::*;
        let kind = match error {
            Lost {
                cause: Loss::Garbled(_),
                ..
            } => ErrorKind::PeerGarbled,
            TimedOut => ErrorKind::TimedOut,
            Lost { .. } => ErrorKind::PeerUnreachable,
            TooSmall { .. } | TooLongForEager { .. } => ErrorKind::Limit,
            OutOfRange { .. } | NoSuchPeer(_) => ErrorKind::InvalidInput,
            Discarded(_) | Withdrawn(_) | Dropped => ErrorKind::Completion,
        };
        Self::new(kind, error.to_string())
    }
}
