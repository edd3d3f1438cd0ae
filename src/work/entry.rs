//! What a device reports about a finished request, as both paths give it.

use super::{Lid, QpNumber, Status};

/// What a completed request did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Operation {
    /// A send, with or without immediate data or a key to invalidate.
    Send,
    /// A write, with or without immediate data.
    Write,
    /// A read.
    Read,
    /// A fetch-and-add.
    FetchAdd,
    /// A compare-and-swap.
    CompareSwap,
    /// A request that does nothing.
    Nop,
    /// A `flush`: all earlier work of its queue pair is done.
    Flush,
    /// A bind of a memory window.
    Bind,
    /// An invalidation of a memory window.
    Invalidate,
    /// A receive, taken by a peer's send.
    Receive,
    /// A receive, taken by a peer's write with immediate data. Its buffer was not written.
    ReceiveWrite,
}

/// How a receive was taken. The values are the mlx5 CQE opcodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival(pub u8);

impl Arrival {
    /// Not a successful receive.
    pub const NONE: Self = Self(0);
    pub const WRITE_IMMEDIATE: Self = Self(1);
    pub const SEND: Self = Self(2);
    pub const SEND_IMMEDIATE: Self = Self(3);
    pub const SEND_INVALIDATE: Self = Self(4);
}

/// The fields of a completion that come from the device. A caller pays only for those it reads.
#[derive(Clone, Copy, Debug)]
pub struct Details {
    pub qp: QpNumber,
    pub arrival: Arrival,
    pub byte_count: u32,
    /// Immediate data or the invalidated key.
    pub immediate: u32,
    /// The sender's queue pair in bits 0-23, its service level in 24-27, GRH presence in 28-29.
    pub source: u32,
    pub source_lid: Lid,
    /// Which of the port's LIDs the message came to.
    pub path_bits: u8,
    pub timestamp: u64,
    /// Of an Ethernet frame; zero or one. A `bool` would lend its spare values to the `Result` around
    /// a completion, which every poll would then have to compute.
    pub checksums_valid: u8,
}

impl Details {
    pub const GRH_PRESENT: u32 = 0x3000_0000;

    /// For a completion that no device wrote.
    pub const fn bare(qp: QpNumber) -> Self {
        Self {
            qp,
            arrival: Arrival::NONE,
            byte_count: 0,
            immediate: 0,
            source: 0,
            source_lid: Lid::new(0),
            path_bits: 0,
            timestamp: 0,
            checksums_valid: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub status: Status,
    pub vendor_code: u32,
}

impl Fault {
    pub const FLUSHED: Self = Self {
        status: Status::Flushed,
        vendor_code: 0,
    };
}

/// One decoded CQE or work completion.
#[derive(Clone, Copy, Debug)]
pub struct Notice {
    pub is_receive: bool,
    /// Names the request: its ring counter, or on a shared queue its slot.
    pub counter: u16,
    pub details: Details,
    pub fault: Option<Fault>,
}
