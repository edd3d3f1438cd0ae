//! Which frames a receiver gets.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::MacAddress;
use crate::error::{Error, Result};
use crate::verbs::{Filter, FlowKind, FlowSpec, Layer};

const LOWEST_PRIORITY: usize = 15;
const VLAN_ID_BITS: u16 = 0x0fff;

/// A value of which only the bits in a mask must match. A plain value converts to an exact match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Masked<T> {
    value: T,
    mask: T,
}

impl<T> Masked<T> {
    /// Matches what agrees with `value` wherever `mask` has a one.
    pub const fn new(value: T, mask: T) -> Self {
        Self { value, mask }
    }
}

trait Field: Copy {
    const BYTES: usize;

    fn network_order(self) -> impl IntoIterator<Item = u8>;
}

macro_rules! fields {
    ($($field:ty, $bytes:literal, $ones:expr, $encode:ident;)*) => {$(
        impl Field for $field {
            const BYTES: usize = $bytes;

            fn network_order(self) -> impl IntoIterator<Item = u8> {
                self.$encode()
            }
        }

        impl From<$field> for Masked<$field> {
            fn from(value: $field) -> Self {
                Self::new(value, $ones)
            }
        }
    )*};
}

fields! {
    u16, 2, u16::MAX, to_be_bytes;
    MacAddress, 6, MacAddress::BROADCAST, get;
    Ipv4Addr, 4, Ipv4Addr::BROADCAST, octets;
    Ipv6Addr, 16, Ipv6Addr::from_bits(u128::MAX), octets;
}

/// Each byte's value and mask.
fn bytes<T: Field>(field: Option<Masked<T>>) -> Vec<(u8, u8)> {
    match field {
        Some(Masked { value, mask }) => value
            .network_order()
            .into_iter()
            .zip(mask.network_order())
            .collect(),
        None => vec![(0, 0); T::BYTES],
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    Tcp,
    Udp,
}

/// A steering rule, for [`Receiver::attach`](super::Receiver::attach). A frame must match every
/// field that is set. A frame that a rule takes no longer reaches the kernel.
///
/// ```
/// # use mlx5_direct::packet::{Masked, Rule};
/// # use std::net::Ipv4Addr;
/// let subnet = Masked::new(Ipv4Addr::new(10, 1, 0, 0), Ipv4Addr::new(255, 255, 0, 0));
/// let rule = Rule::new().vlan(100).source_ipv4(subnet).tcp().destination_port(9000);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Rule {
    kind: FlowKind,
    priority: u8,
    passes_on: bool,
    fields: Fields,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Fields {
    destination_mac: Option<Masked<MacAddress>>,
    source_mac: Option<Masked<MacAddress>>,
    ether_type: Option<Masked<u16>>,
    vlan: Option<Masked<u16>>,
    source_ipv4: Option<Masked<Ipv4Addr>>,
    destination_ipv4: Option<Masked<Ipv4Addr>>,
    source_ipv6: Option<Masked<Ipv6Addr>>,
    destination_ipv6: Option<Masked<Ipv6Addr>>,
    protocol: Option<Protocol>,
    source_port: Option<Masked<u16>>,
    destination_port: Option<Masked<u16>>,
}

macro_rules! matchers {
    ($($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $field(mut self, value: impl Into<Masked<$type>>) -> Self {
            self.fields.$field = Some(value.into());
            self
        }
    )*};
}

impl Rule {
    fn of_kind(kind: FlowKind) -> Self {
        Self {
            kind,
            priority: 0,
            passes_on: false,
            fields: Fields::default(),
        }
    }

    /// Matches every frame, until fields are set.
    pub fn new() -> Self {
        Self::of_kind(FlowKind::Matching)
    }

    /// Matches the UDP datagrams for an address and port, tagged or not.
    pub fn udp_to(destination: SocketAddr) -> Self {
        let rule = Self::new().udp().destination_port(destination.port());
        match destination.ip() {
            IpAddr::V4(address) => rule.destination_ipv4(address),
            IpAddr::V6(address) => rule.destination_ipv6(address),
        }
    }

    /// A copy of every frame that the port receives or sends. It takes none away.
    pub fn sniffer() -> Self {
        Self::of_kind(FlowKind::Sniffer)
    }

    /// The default rule: every frame that no other rule takes, nor the kernel.
    pub fn leftovers() -> Self {
        Self::of_kind(FlowKind::Leftovers)
    }

    /// As [`leftovers`](Self::leftovers), for multicast frames only.
    pub fn multicast_leftovers() -> Self {
        Self::of_kind(FlowKind::MulticastLeftovers)
    }

    matchers! {
        /// Matches the destination's MAC address.
        destination_mac: MacAddress;
        /// Matches the sender's MAC address.
        source_mac: MacAddress;
        /// Matches the EtherType that follows any VLAN tag.
        ether_type: u16;
        /// Matches tagged frames by their 12-bit VLAN id. Without this, tags make no difference.
        vlan: u16;
        /// Matches IPv4 packets by their sender.
        source_ipv4: Ipv4Addr;
        /// Matches IPv4 packets by their destination.
        destination_ipv4: Ipv4Addr;
        /// Matches IPv6 packets by their sender.
        source_ipv6: Ipv6Addr;
        /// Matches IPv6 packets by their destination.
        destination_ipv6: Ipv6Addr;
        /// Matches the sender's port. It needs [`udp`](Self::udp) or [`tcp`](Self::tcp).
        source_port: u16;
        /// Matches the destination's port. It needs [`udp`](Self::udp) or [`tcp`](Self::tcp).
        destination_port: u16;
    }

    /// Matches UDP.
    pub fn udp(mut self) -> Self {
        self.fields.protocol = Some(Protocol::Udp);
        self
    }

    /// Matches TCP.
    pub fn tcp(mut self) -> Self {
        self.fields.protocol = Some(Protocol::Tcp);
        self
    }

    /// From 0, the default, which is tried first, to 15. On mlx5 a rule that begins with a
    /// multicast destination is tried after all others, whatever its priority.
    pub fn priority(mut self, priority: u8) -> Self {
        self.priority = priority;
        self
    }

    /// Takes a copy, and lets the frame go on to later rules and to the kernel.
    pub fn pass_on(mut self) -> Self {
        self.passes_on = true;
        self
    }

    pub(super) fn spec(&self) -> Result<FlowSpec> {
        Error::check_range(
            "the rule's priority",
            self.priority.into(),
            0,
            LOWEST_PRIORITY,
        )?;
        let mut filters = self.fields.filters()?;
        if self.kind != FlowKind::Matching && *self != Self::of_kind(self.kind) {
            return Err(Error::invalid(
                "a sniffer or leftovers rule takes no field, priority or `pass_on`",
            ));
        } else if self.kind == FlowKind::Matching && filters.is_empty() {
            filters.push(Filter {
                layer: Layer::Ethernet,
                bytes: Vec::new(),
            });
        }
        Ok(FlowSpec {
            kind: self.kind,
            priority: self.priority.into(),
            passes_on: self.passes_on,
            filters,
        })
    }
}

impl Default for Rule {
    fn default() -> Self {
        Self::new()
    }
}

impl Fields {
    /// Each layer's fields go in the order of its `ibv_flow_*_filter`.
    fn filters(&self) -> Result<Vec<Filter>> {
        let has_ipv4 = self.source_ipv4.or(self.destination_ipv4).is_some();
        let has_ipv6 = self.source_ipv6.or(self.destination_ipv6).is_some();
        if has_ipv4 && has_ipv6 {
            return Err(Error::invalid(
                "a rule cannot match both IPv4 and IPv6 addresses; attach one for each",
            ));
        } else if self.protocol.is_none() && self.source_port.or(self.destination_port).is_some() {
            return Err(Error::invalid(
                "a rule that matches a port needs `udp` or `tcp`",
            ));
        }
        if let Some(vlan) = self.vlan {
            Error::check_range("the VLAN id", vlan.value.into(), 0, VLAN_ID_BITS.into())?;
        }
        let vlan = self
            .vlan
            .map(|vlan| Masked::new(vlan.value, vlan.mask & VLAN_ID_BITS));
        let has_ethernet = self.destination_mac.or(self.source_mac).is_some()
            || self.ether_type.or(vlan).is_some();
        let ethernet = [
            bytes(self.destination_mac),
            bytes(self.source_mac),
            bytes(self.ether_type),
            bytes(vlan),
        ];
        let transport = self.protocol.map(|protocol| match protocol {
            Protocol::Tcp => Layer::Tcp,
            Protocol::Udp => Layer::Udp,
        });
        let layers = [
            (has_ethernet.then_some(Layer::Ethernet), ethernet.concat()),
            (
                has_ipv4.then_some(Layer::Ipv4),
                [self.source_ipv4, self.destination_ipv4]
                    .map(bytes)
                    .concat(),
            ),
            (
                has_ipv6.then_some(Layer::Ipv6),
                [self.source_ipv6, self.destination_ipv6]
                    .map(bytes)
                    .concat(),
            ),
            (
                transport,
                [self.destination_port, self.source_port]
                    .map(bytes)
                    .concat(),
            ),
        ];
        Ok(layers
            .into_iter()
            .filter_map(|(layer, bytes)| {
                Some(Filter {
                    layer: layer?,
                    bytes,
                })
            })
            .collect())
    }
}
