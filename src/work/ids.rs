//! Keys, addresses and queue numbers.

use std::fmt;
use std::net::Ipv6Addr;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name($inner);

        impl $name {
            /// Wraps the number that verbs uses.
            #[inline(always)]
            pub const fn new(value: $inner) -> Self {
                Self(value)
            }

            /// The number that verbs uses.
            #[inline(always)]
            pub const fn get(self) -> $inner {
                self.0
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

number!(
    /// The 24-bit number of a queue pair on its device.
    QpNumber(u32), "{:#x}"
);
number!(
    /// The 24-bit number by which an XRC sender names a shared receive queue.
    SrqNumber(u32), "{:#x}"
);
number!(
    /// A 24-bit packet sequence number.
    Psn(u32), "{:#x}"
);
number!(
    /// The key that a datagram must carry to be accepted.
    QKey(u32), "{:#x}"
);
number!(
    /// The key that a DC initiator must present to a target.
    DcKey(u64), "{:#x}"
);
number!(
    /// A partition key.
    PKey(u16), "{:#06x}"
);
number!(
    /// A port's address within an InfiniBand subnet.
    Lid(u16), "{}"
);
number!(
    /// A port of a device, counted from 1.
    PortNumber(u8), "{}"
);
number!(
    /// A position in a port's GID table.
    GidIndex(u8), "{}"
);
number!(
    /// An address as the device sees it: a virtual address, or an offset in a zero-based region.
    Address(u64), "{:#x}"
);

impl Address {
    /// The address of `pointer` in an ordinary registration.
    #[inline(always)]
    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance() as u64)
    }

    /// The address `bytes` further on.
    #[inline(always)]
    #[must_use]
    pub const fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }
}

number!(
    /// The key that lets the local device use registered memory.
    LocalKey(u32), "{:#x}"
);

/// The key that lets a peer use registered memory.
// Kept big-endian, as a WQE wants it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RemoteKey(u32);

impl RemoteKey {
    /// Wraps the key that verbs uses.
    #[inline(always)]
    pub const fn new(value: u32) -> Self {
        Self(value.to_be())
    }

    /// The key that verbs uses.
    #[inline(always)]
    pub const fn get(self) -> u32 {
        u32::from_be(self.0)
    }

    #[inline(always)]
    pub(crate) const fn big_endian(self) -> u32 {
        self.0
    }
}

impl fmt::Display for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.get())
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({self})")
    }
}

/// A port's global address. On RoCE v2 it is an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// Wraps 16 bytes in network order.
    pub const fn new(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The 16 bytes in network order.
    pub const fn get(self) -> [u8; 16] {
        self.0
    }

    pub(crate) fn is_ipv4(self) -> bool {
        Ipv6Addr::from(self).to_ipv4_mapped().is_some()
    }

    /// Whether the first 64 bits, the subnet prefix, are equal.
    pub(crate) fn shares_subnet(self, other: Self) -> bool {
        self.0[..8] == other.0[..8]
    }

    pub(crate) fn is_link_local(self) -> bool {
        let address = Ipv6Addr::from(self);
        match address.to_ipv4_mapped() {
            Some(ipv4) => ipv4.is_link_local(),
            None => address.is_unicast_link_local(),
        }
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(address: Ipv6Addr) -> Self {
        Self(address.octets())
    }
}

impl From<Gid> for Ipv6Addr {
    fn from(gid: Gid) -> Self {
        Self::from(gid.0)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(*self), f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}
