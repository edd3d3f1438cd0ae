//! Ports, their addresses, and the routes that start or end at them.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr},
};

use serde::{Deserialize, Serialize};

use crate::{
    GidKind, Link, PortConfig,
    fabric::{GlobalRoute, PortAddress, Route},
    ids::{Lid, Node},
};

const FULL_MEMBER: u16 = 0x8000;

/// Where a QP or a work request sends to: `struct ibv_ah_attr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Path {
    pub lid: Lid,
    pub service_level: u8,
    pub source_path_bits: u8,
    pub static_rate: u8,
    pub port: u8,
    pub global: Option<GlobalPath>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GlobalPath {
    pub gid: Ipv6Addr,
    pub source_index: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
}

pub struct Port {
    pub link: Link,
    pub lid: Lid,
    pub gids: BTreeMap<u8, (Ipv6Addr, GidKind)>,
    pub pkeys: Vec<u16>,
    pub up: bool,
    pub mtu: u32,
    pub max_message: u32,
    pub pkey_violations: u32,
    pub qkey_violations: u32,
    /// Packets that found no receive, and how many of them sysfs shows.
    pub out_of_buffer: u64,
    pub shown_out_of_buffer: u64,
}

impl Port {
    fn new(config: &PortConfig, node: Node, index: u16) -> Self {
        let unique = index << 10 | node.0;
        let link_local = |id: u64| Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(id));
        let defaults = match config.link {
            Link::InfiniBand => vec![(link_local(guid(unique)), GidKind::InfiniBand)],
            Link::Roce => {
                let v6 = link_local(0x0202_c9ff_fe00_0000 | u64::from(unique));
                // 198.18.0.0/15 is set aside for benchmarks, so no real host has it.
                let [high, low] = unique.to_be_bytes();
                let v4 = Ipv4Addr::new(198, 18, high, low).to_ipv6_mapped();
                let (v1, v2) = (GidKind::RoceV1, GidKind::RoceV2);
                vec![(v6, v1), (v6, v2), (v4, v1), (v4, v2)]
            }
        };
        let gids = &config.gids;
        Self {
            link: config.link,
            lid: config
                .lid
                .unwrap_or(Lid(if config.link == Link::Roce { 0 } else { unique })),
            gids: if gids.is_empty() {
                (0..).zip(defaults).collect()
            } else {
                gids.clone()
            },
            pkeys: config.pkeys.clone(),
            up: config.up,
            mtu: config.mtu,
            max_message: config.max_message,
            pkey_violations: 0,
            qkey_violations: 0,
            out_of_buffer: 0,
            shown_out_of_buffer: 0,
        }
    }

    pub fn gid_table_length(&self) -> u32 {
        let used = self
            .gids
            .keys()
            .next_back()
            .map_or(0, |&index| u32::from(index) + 1);
        used.max(if self.link == Link::Roce { 255 } else { 8 })
    }

    pub fn addresses(&self) -> Vec<PortAddress> {
        match self.link {
            // Any number of ports may wait for a subnet manager.
            Link::InfiniBand if self.lid.0 == 0 => Vec::new(),
            Link::InfiniBand => vec![PortAddress::Lid(self.lid)],
            Link::Roce => self
                .gids
                .values()
                .map(|&(gid, kind)| PortAddress::Gid(gid, kind))
                .collect(),
        }
    }

    pub fn has(&self, address: PortAddress) -> bool {
        match address {
            PortAddress::Lid(lid) => self.link == Link::InfiniBand && lid == self.lid && lid.0 != 0,
            PortAddress::Gid(gid, kind) => self.gids.values().any(|&entry| entry == (gid, kind)),
        }
    }

    /// Whether a unicast packet on `route` ends here.
    pub fn terminates(&self, route: &Route) -> bool {
        let has_gid = |global: GlobalRoute| self.gids.values().any(|e| e.0 == global.destination);
        self.has(route.destination) && route.global.is_none_or(has_gid)
    }

    /// The route of a packet sent along `path`, unless the port cannot form one.
    pub fn route(&self, path: &Path, pkey_index: u16) -> Option<Route> {
        let mut route = Route {
            source: PortAddress::Lid(self.lid),
            destination: PortAddress::Lid(path.lid),
            global: None,
            service_level: path.service_level,
            pkey: *self.pkeys.get(usize::from(pkey_index))?,
        };
        let Some(global) = path.global else {
            return (self.link == Link::InfiniBand).then_some(route);
        };
        let &(source, kind) = self.gids.get(&global.source_index)?;
        if self.link == Link::Roce {
            if is_ipv4(source) != is_ipv4(global.gid) {
                return None;
            }
            route.source = PortAddress::Gid(source, kind);
            route.destination = PortAddress::Gid(global.gid, kind);
        }
        route.global = Some(GlobalRoute {
            source,
            destination: global.gid,
            traffic_class: global.traffic_class,
            flow_label: global.flow_label,
            hop_limit: global.hop_limit,
        });
        Some(route)
    }

    /// Checks that the partition is the same, and that one side is a full member of it.
    pub fn admits_pkey(&mut self, pkey_index: u16, theirs: u16) -> bool {
        let ours = self
            .pkeys
            .get(usize::from(pkey_index))
            .copied()
            .unwrap_or(0);
        let admitted = (ours ^ theirs) & !FULL_MEMBER == 0 && (ours | theirs) & FULL_MEMBER != 0;
        self.pkey_violations = self.pkey_violations.saturating_add(u32::from(!admitted));
        admitted
    }
}

pub struct Ports {
    ports: Vec<Port>,
    node: Node,
}

impl Ports {
    pub fn new(configs: &[PortConfig], node: Node) -> Self {
        let ports = configs
            .iter()
            .zip(0..)
            .map(|(config, index)| Port::new(config, node, index));
        Self {
            ports: ports.collect(),
            node,
        }
    }

    pub fn guid(&self) -> u64 {
        guid(self.node.0)
    }

    pub fn count(&self) -> u8 {
        self.ports.len() as u8
    }

    /// Ports count from 1.
    pub fn get(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).checked_sub(1)?)
    }

    pub fn get_mut(&mut self, number: u8) -> Option<&mut Port> {
        self.ports.get_mut(usize::from(number).checked_sub(1)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u8, &Port)> {
        (1..).zip(&self.ports)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u8, &mut Port)> {
        (1..).zip(&mut self.ports)
    }

    pub fn have_ethernet(&self) -> bool {
        self.ports.iter().any(|port| port.link == Link::Roce)
    }

    pub fn count_out_of_buffer(&mut self, number: u8) {
        if let Some(port) = self.get_mut(number) {
            port.out_of_buffer += 1;
        }
    }

    pub fn have(&self, address: PortAddress) -> bool {
        self.ports.iter().any(|port| port.has(address))
    }
}

fn guid(unique: u16) -> u64 {
    0x0002_c903_0000_0000 | u64::from(unique)
}

pub fn is_ipv4(gid: Ipv6Addr) -> bool {
    gid.to_ipv4_mapped().is_some()
}

pub fn is_multicast(gid: Ipv6Addr) -> bool {
    gid.to_canonical().is_multicast()
}

/// The Ethernet address that a neighbour look-up gives for `gid`.
pub fn mac_of(gid: Ipv6Addr) -> [u8; 6] {
    let [.., a, b, c, d] = gid.octets();
    match (is_multicast(gid), is_ipv4(gid)) {
        (true, true) => [0x01, 0x00, 0x5e, b & 0x7f, c, d],
        (true, false) => [0x33, 0x33, a, b, c, d],
        (false, _) => [0x00, 0x02, 0xc9, 0x00, c, d],
    }
}
