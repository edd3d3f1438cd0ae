//! The plain values that describe a message.

use std::fmt;

/// The number of a peer, or of a node of a group. The program chooses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Rank(u32);

impl Rank {
    /// Every rank in use is below this. A messenger keeps 8 bytes for each up to its highest.
    pub const LIMIT: usize = 1 << 20;

    /// The rank with this number.
    #[inline(always)]
    pub const fn new(number: u32) -> Self {
        Self(number)
    }

    /// Its number.
    #[inline(always)]
    pub const fn get(self) -> u32 {
        self.0
    }

    #[inline(always)]
    pub(crate) const fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// In place of a rank: receive from whichever peer has a message. Peers take turns.
pub const ANY: Option<Rank> = None;

/// How the bytes of a message travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// At once, into one of the receiver's buffers.
    Eager,
    /// The receiver reads the sender's memory.
    Get,
    /// The sender writes the receiver's memory, once it has been told where.
    Put,
    /// In chunks, through the registered buffers of both sides.
    Copy,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eager => "eager",
            Self::Get => "get",
            Self::Put => "put",
            Self::Copy => "copy",
        })
    }
}

/// All about a message but its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Envelope {
    /// The other end.
    pub peer: Rank,
    /// The number that the sender gave it.
    pub tag: u64,
    /// Its size in bytes.
    pub len: usize,
    /// The protocol that carried it or, from a probe, the one that its sender proposes.
    pub protocol: Protocol,
}
