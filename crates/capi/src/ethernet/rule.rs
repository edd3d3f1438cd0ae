//! Which frames a receiver gets.

use std::net::{Ipv4Addr, Ipv6Addr};

use mlx5_direct::packet::{MacAddress, Masked, Rule};

use self::m5d_rule_flag::*;
use self::m5d_rule_kind::*;
use crate::boundary::{Failure, Growable, Result, check_flags, narrow};

/// The kinds of rule. Only the first takes fields, flags or a priority.
#[derive(strum::FromRepr)]
#[repr(C)]
pub enum m5d_rule_kind {
    /// The frames that match every field that is set.
    M5D_RULE_MATCHING = 0,
    /// A copy of every frame that the port receives or sends. It takes none away.
    M5D_RULE_SNIFFER = 1,
    /// Every frame that no other rule takes, nor the kernel.
    M5D_RULE_LEFTOVERS = 2,
    /// The multicast frames among those.
    M5D_RULE_MULTICAST_LEFTOVERS = 3,
}

/// The bits of a rule's `flags`.
#[repr(C)]
pub enum m5d_rule_flag {
    /// Matches UDP.
    M5D_RULE_UDP = 1,
    /// Matches TCP.
    M5D_RULE_TCP = 2,
    /// Takes a copy, and lets the frame go on to later rules and to the kernel.
    M5D_RULE_PASS_ON = 4,
}

/// A steering rule. It grows.
///
/// A field and its mask that are both zero match anything. With a zero mask the field must match
/// exactly; otherwise, wherever the mask has a one. Arrays are in network order, numbers in host order.
#[repr(C)]
pub struct m5d_rule {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// An m5d_rule_kind.
    pub kind: u32,
    /// Bits of m5d_rule_flag.
    pub flags: u32,
    /// From 0, which is tried first, to 15.
    pub priority: u32,
    /// The destination's MAC address.
    pub destination_mac: [u8; 6],
    /// Its mask.
    pub destination_mac_mask: [u8; 6],
    /// The sender's MAC address.
    pub source_mac: [u8; 6],
    /// Its mask.
    pub source_mac_mask: [u8; 6],
    /// The EtherType that follows any VLAN tag.
    pub ether_type: u16,
    /// Its mask.
    pub ether_type_mask: u16,
    /// The 12-bit VLAN id. Without it, tags make no difference.
    pub vlan: u16,
    /// Its mask.
    pub vlan_mask: u16,
    /// The destination of an IPv4 packet.
    pub destination_ipv4: [u8; 4],
    /// Its mask.
    pub destination_ipv4_mask: [u8; 4],
    /// The sender of an IPv4 packet.
    pub source_ipv4: [u8; 4],
    /// Its mask.
    pub source_ipv4_mask: [u8; 4],
    /// The destination of an IPv6 packet.
    pub destination_ipv6: [u8; 16],
    /// Its mask.
    pub destination_ipv6_mask: [u8; 16],
    /// The sender of an IPv6 packet.
    pub source_ipv6: [u8; 16],
    /// Its mask.
    pub source_ipv6_mask: [u8; 16],
    /// The destination's port. It needs M5D_RULE_UDP or M5D_RULE_TCP.
    pub destination_port: u16,
    /// Its mask.
    pub destination_port_mask: u16,
    /// The sender's port. It needs M5D_RULE_UDP or M5D_RULE_TCP.
    pub source_port: u16,
    /// Its mask.
    pub source_port_mask: u16,
}

// SAFETY: it is `repr(C)` integers without gaps, the size first.
unsafe impl Growable for m5d_rule {}

fn field<Raw: Default + PartialEq, T: Into<Masked<T>>>(
    value: Raw,
    mask: Raw,
    wrap: fn(Raw) -> T,
) -> Option<Masked<T>> {
    match (value == Raw::default(), mask == Raw::default()) {
        (true, true) => None,
        (false, true) => Some(wrap(value).into()),
        (_, false) => Some(Masked::new(wrap(value), wrap(mask))),
    }
}

impl m5d_rule {
    pub(super) fn checked(&self) -> Result<Rule> {
        let [udp, tcp, pass_on] =
            [M5D_RULE_UDP, M5D_RULE_TCP, M5D_RULE_PASS_ON].map(|bit| bit as u32);
        check_flags(self.flags, udp | tcp | pass_on, "rule->flags")?;
        let mut rule = match m5d_rule_kind::from_repr(self.kind as usize) {
            Some(M5D_RULE_MATCHING) => Rule::new(),
            Some(M5D_RULE_SNIFFER) => Rule::sniffer(),
            Some(M5D_RULE_LEFTOVERS) => Rule::leftovers(),
            Some(M5D_RULE_MULTICAST_LEFTOVERS) => Rule::multicast_leftovers(),
            None => {
                return Err(Failure::invalid(format!(
                    "`rule->kind` is {}, which is no m5d_rule_kind",
                    self.kind
                )));
            }
        };
        rule = match (self.flags & udp != 0, self.flags & tcp != 0) {
            (true, true) => {
                return Err(Failure::invalid(
                    "a rule cannot match both UDP and TCP; attach one for each",
                ));
            }
            (true, false) => rule.udp(),
            (false, true) => rule.tcp(),
            (false, false) => rule,
        };
        if self.flags & pass_on != 0 {
            rule = rule.pass_on();
        }
        macro_rules! fields {
            ($($name:ident, $mask:ident, $wrap:expr;)*) => {$(
                rule = field(self.$name, self.$mask, $wrap).map_or(rule, |masked| rule.$name(masked));
            )*};
        }
        fields! {
            destination_mac, destination_mac_mask, MacAddress::new;
            source_mac, source_mac_mask, MacAddress::new;
            ether_type, ether_type_mask, u16::from;
            vlan, vlan_mask, u16::from;
            destination_ipv4, destination_ipv4_mask, Ipv4Addr::from;
            source_ipv4, source_ipv4_mask, Ipv4Addr::from;
            destination_ipv6, destination_ipv6_mask, Ipv6Addr::from;
            source_ipv6, source_ipv6_mask, Ipv6Addr::from;
            destination_port, destination_port_mask, u16::from;
            source_port, source_port_mask, u16::from;
        }
        Ok(rule.priority(narrow(self.priority, "the rule's priority")?))
    }
}
