//! A send-queue request, as both paths take it.

use super::{Access, Address, LocalKey, Operation, RemoteAddress, RemoteKey};

/// What a send-queue request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Opcode {
    Send,
    SendImmediate,
    SendInvalidate,
    Write,
    WriteImmediate,
    Read,
    FetchAdd,
    CompareSwap,
    Nop,
    Frame,
    FrameWithChecksums,
}

impl Opcode {
    #[inline(always)]
    pub const fn operation(self) -> Operation {
        match self {
            Self::Send | Self::SendImmediate | Self::SendInvalidate => Operation::Send,
            Self::Frame | Self::FrameWithChecksums => Operation::Send,
            Self::Write | Self::WriteImmediate => Operation::Write,
            Self::Read => Operation::Read,
            Self::FetchAdd => Operation::FetchAdd,
            Self::CompareSwap => Operation::CompareSwap,
            Self::Nop => Operation::Nop,
        }
    }
}

/// Which operands a request has. It is known from the request's type, so it costs no branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Plain,
    Remote,
    Atomic,
    /// No operands, and a payload that begins inside an Ethernet segment.
    Frame,
}

bitflags::bitflags! {
    /// The values are those of the mlx5 control segment.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u8 {
        const SOLICITED = 0x02;
        const SIGNALED = 0x08;
        /// Waits for an earlier change to a memory window.
        const SMALL_FENCE = 0x20;
        const FENCE = 0x80;
    }
}

/// A request without its payload and destination.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub id: u64,
    pub opcode: Opcode,
    pub flags: Flags,
    /// Immediate data or the key to invalidate, big-endian.
    pub immediate: u32,
    pub remote: RemoteAddress,
    /// What an atomic adds or swaps in.
    pub operand: u64,
    pub compare: u64,
}

impl Work {
    #[inline(always)]
    pub const fn new(opcode: Opcode, remote: RemoteAddress) -> Self {
        Self {
            id: 0,
            opcode,
            flags: Flags::empty(),
            immediate: 0,
            remote,
            operand: 0,
            compare: 0,
        }
    }

    /// A copy to hand to a function that is not inlined. Passing `self` would give it an address,
    /// and the hot path would then store every field.
    #[inline(always)]
    pub const fn spilled(&self, shape: Shape) -> Self {
        let atomic = matches!(shape, Shape::Atomic);
        Self {
            id: self.id,
            opcode: self.opcode,
            flags: self.flags,
            immediate: self.immediate,
            remote: RemoteAddress::new(self.remote.address(), self.remote.key()),
            operand: if atomic { self.operand } else { 0 },
            compare: if atomic { self.compare } else { 0 },
        }
    }
}

/// The two kinds of memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WindowKind {
    /// Any queue pair of the protection domain serves it. A bind replaces the one before.
    Type1,
    /// Only the queue pair that bound it serves it. It must be invalidated, here or by the peer,
    /// before the next bind.
    Type2,
}

/// A bind of a memory window, or with a length of zero its invalidation.
#[derive(Clone, Copy, Debug)]
pub struct WindowChange {
    pub kind: WindowKind,
    pub current_key: RemoteKey,
    pub new_key: RemoteKey,
    pub region_key: LocalKey,
    pub start: Address,
    pub len: u32,
    pub access: Access,
}
