//! What is special to UD: multicast, and the network header in front of each receive.

use std::net::Ipv6Addr;

use super::{
    Card,
    ethernet::headers::internet_checksum,
    port::{is_ipv4, is_multicast},
};
use crate::{
    GidKind,
    config::FIRST_MULTICAST_LID,
    fabric::{Operation, PortAddress, Request, Route, Service},
    ids::{MASK_24, Qpn},
};

/// The room that every UD receive keeps for a network header.
pub const GRH_SIZE: u32 = 40;
pub const MULTICAST_QPN: Qpn = Qpn(MASK_24);

const NEXT_HEADER_BTH: u8 = 0x1b;
const NEXT_HEADER_UDP: u8 = 17;
/// The base and datagram transport headers, and the invariant CRC.
const TRANSPORT_OVERHEAD: u32 = 12 + 8 + 4;
const UDP_HEADER: u32 = 8;
const IPV4_HEADER: u16 = 20;

/// The multicast group that `route` leads to, if any.
pub fn group_on(route: &Route, service: Service) -> Option<Ipv6Addr> {
    let switched_as_multicast = match route.destination {
        PortAddress::Lid(lid) => lid.0 >= FIRST_MULTICAST_LID,
        PortAddress::Gid(..) => true,
    };
    let is_datagram = matches!(service, Service::Datagram { .. });
    let gid = route.global?.destination;
    (is_datagram && switched_as_multicast && is_multicast(gid)).then_some(gid)
}

pub fn group_of(request: &Request) -> Option<Ipv6Addr> {
    group_on(&request.route, request.service).filter(|_| request.to == MULTICAST_QPN)
}

/// What a RoCE completion reports in place of the service level.
pub fn header_type(gid: Ipv6Addr, kind: GidKind) -> u8 {
    match kind {
        GidKind::RoceV2 if is_ipv4(gid) => 2,
        GidKind::RoceV2 => 1,
        _ => 0,
    }
}

/// The bytes that end the reserved room: nothing, an IPv4 header, or a GRH or IPv6 header.
pub fn network_header(request: &Request) -> Vec<u8> {
    let Some(global) = request.route.global else {
        return Vec::new();
    };
    let over_udp = matches!(request.route.source, PortAddress::Gid(_, GidKind::RoceV2));
    let immediate = matches!(request.operation, Operation::Send(Some(_)));
    let length = request.length.next_multiple_of(4)
        + TRANSPORT_OVERHEAD
        + 4 * u32::from(immediate)
        + UDP_HEADER * u32::from(over_udp);
    let length = length as u16;

    if let (true, Some(source), Some(destination)) = (
        over_udp,
        global.source.to_ipv4_mapped(),
        global.destination.to_ipv4_mapped(),
    ) {
        let mut header = vec![0x45, global.traffic_class];
        header.extend(length.wrapping_add(IPV4_HEADER).to_be_bytes());
        header.extend([0, 0, 0x40, 0, global.hop_limit, NEXT_HEADER_UDP, 0, 0]);
        header.extend(source.octets());
        header.extend(destination.octets());
        let checksum = internet_checksum(&[&header]);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
        return header;
    }
    let first = 6 << 28 | u32::from(global.traffic_class) << 20 | global.flow_label & 0xf_ffff;
    let mut header = first.to_be_bytes().to_vec();
    header.extend(length.to_be_bytes());
    header.extend([
        if over_udp {
            NEXT_HEADER_UDP
        } else {
            NEXT_HEADER_BTH
        },
        global.hop_limit,
    ]);
    header.extend(global.source.octets());
    header.extend(global.destination.octets());
    header
}

impl Card {
    pub fn groups_of(&self, qpn: Qpn) -> Vec<Ipv6Addr> {
        let joined = self
            .groups
            .iter()
            .filter(|(_, members)| members.contains(&qpn));
        joined.map(|(&group, _)| group).collect()
    }

    /// Returns whether the QP was attached.
    pub fn detach(&mut self, qpn: Qpn, group: Ipv6Addr) -> bool {
        let Some(members) = self.groups.get_mut(&group) else {
            return false;
        };
        let was_attached = members.remove(&qpn);
        if members.is_empty() {
            self.groups.remove(&group);
            self.shared.network.leave_group(group);
        }
        was_attached
    }
}
