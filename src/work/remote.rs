//! Names for a peer's memory.

use super::{Address, RemoteKey};

bitflags::bitflags! {
    /// What the device and peers may do with registered memory, and how it is registered.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// The local device may write: needed for receives, reads and any remote write.
        const LOCAL_WRITE = 1;
        /// Peers may write.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read.
        const REMOTE_READ = 1 << 2;
        /// Peers may use atomics.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound to it.
        const WINDOW_BIND = 1 << 4;
        /// Requests address it by offset from its start.
        const ZERO_BASED = 1 << 5;
        /// Its pages are not pinned; the device faults them in.
        const ON_DEMAND = 1 << 6;
        /// The device may reorder its writes to it on the PCIe bus.
        const RELAXED_ORDERING = 1 << 20;
    }
}

impl Access {
    pub(crate) const REMOTE: Self = Self::REMOTE_READ
        .union(Self::REMOTE_WRITE)
        .union(Self::REMOTE_ATOMIC);
}

/// A place in a peer's memory, with the key to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    address: Address,
    key: RemoteKey,
    relaxed: bool,
}

impl RemoteAddress {
    pub(crate) const NONE: Self = Self::new(Address::new(0), RemoteKey::new(0));

    /// A place in a region that was registered without relaxed ordering.
    #[inline(always)]
    pub const fn new(address: Address, key: RemoteKey) -> Self {
        Self {
            address,
            key,
            relaxed: false,
        }
    }

    /// The same place, marked with whether its region has relaxed ordering.
    #[inline(always)]
    #[must_use]
    pub const fn with_relaxed_ordering(self, relaxed: bool) -> Self {
        Self { relaxed, ..self }
    }

    /// The place `bytes` further on. The peer's device checks the bounds.
    #[inline(always)]
    #[must_use]
    pub const fn offset(self, bytes: usize) -> Self {
        Self {
            address: self.address.offset(bytes),
            ..self
        }
    }

    /// The address at the peer.
    #[inline(always)]
    pub const fn address(self) -> Address {
        self.address
    }

    /// The key to the peer's region.
    #[inline(always)]
    pub const fn key(self) -> RemoteKey {
        self.key
    }

    /// Whether writes to this place may land out of order.
    #[inline(always)]
    pub const fn has_relaxed_ordering(self) -> bool {
        self.relaxed
    }

    #[inline(always)]
    pub(crate) const fn is_word_aligned(self) -> bool {
        self.address.get().is_multiple_of(8)
    }
}

/// A peer's region: what to hand over so that the other side can read or write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    start: RemoteAddress,
    len: usize,
}

impl RemoteRegion {
    /// The `len` bytes from `start`.
    pub const fn new(start: RemoteAddress, len: usize) -> Self {
        Self { start, len }
    }

    /// Its first byte.
    #[inline(always)]
    pub const fn start(self) -> RemoteAddress {
        self.start
    }

    /// Its size in bytes.
    #[inline(always)]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The place at `offset`, if `len` bytes from there lie inside the region.
    #[inline(always)]
    pub fn at(self, offset: usize, len: usize) -> Option<RemoteAddress> {
        (offset.checked_add(len)? <= self.len).then(|| self.start.offset(offset))
    }
}
