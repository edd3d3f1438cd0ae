//! Numbers that must not be mixed up.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

macro_rules! newtypes {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    )*};
}

newtypes! {
    /// A queue pair number.
    Qpn(u32);
    /// A completion queue number.
    Cqn(u32);
    /// A shared receive queue number.
    Srqn(u32);
    /// A protection domain number.
    Pdn(u32);
    /// A local or remote key: a 24-bit index and an 8-bit variant.
    Key(u32);
    /// An address as a key's region counts it, which need not be a pointer.
    Address(u64);
    /// A packet sequence number.
    Psn(u32);
    /// An InfiniBand local identifier.
    Lid(u16);
    /// A device's number on its fabric.
    Node(u16);
    /// What a flow marks its frames with, in their completions.
    FlowTag(u32);
    /// The kernel's name for an object.
    Handle(u32);
    /// Names a file that the soft NIC gave out, whichever descriptor refers to it.
    Inode(u64);
}

/// Queue numbers, sequence numbers and consumer indices are 24 bits wide.
pub const MASK_24: u32 = 0xff_ffff;

/// From here on, QP numbers are those of XRC targets that a fabric's processes share.
pub const FIRST_SHARED_QPN: u32 = 1 << 23;
/// An SRQ number starts with the number of its node.
pub const SRQS_PER_NODE: u32 = 1 << 13;

impl Qpn {
    /// A raw QP is a send queue and a receive queue, and goes by the number of the first.
    pub fn of_receive_queue(self) -> Self {
        Self(self.0 ^ (FIRST_SHARED_QPN >> 1))
    }

    pub fn is_shared(self) -> bool {
        self.0 >= FIRST_SHARED_QPN
    }
}

impl Srqn {
    pub fn node(self) -> Node {
        Node((self.0 / SRQS_PER_NODE) as u16)
    }
}

impl Key {
    pub fn index(self) -> u32 {
        self.0 >> 8
    }
}

impl Psn {
    /// The number that follows `bytes` sent in packets of `mtu`.
    pub fn after(self, bytes: u32, mtu: u32) -> Self {
        Self(self.0.wrapping_add(bytes.div_ceil(mtu.max(1)).max(1)) & MASK_24)
    }
}

/// Hands out numbers in rotation, so that a stale one stays invalid for as long as possible.
pub struct Numbers {
    range: Range<u32>,
    next: u32,
}

impl Numbers {
    pub fn new(range: Range<u32>) -> Self {
        Self {
            next: range.start,
            range,
        }
    }

    pub fn take(&mut self, in_use: impl Fn(u32) -> bool) -> Option<u32> {
        let mut candidates = (self.next..self.range.end).chain(self.range.start..self.next);
        let number = candidates.find(|&number| !in_use(number))?;
        self.next = number + 1;
        Some(number)
    }

    /// Makes `number` the next to be tried.
    pub fn resume_at(&mut self, number: u32) {
        if self.range.contains(&number) {
            self.next = number;
        }
    }
}
