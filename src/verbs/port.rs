//! Ports, their addresses, and the choice of both for a queue pair.

use std::fmt;

use super::context::Context;
use super::handle::check;
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::work::{Gid, GidIndex, Lid, PKey, PortNumber};

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// An InfiniBand fabric, addressed by LID.
    InfiniBand,
    /// Ethernet (RoCE), addressed by GID.
    Ethernet,
}

/// How far a port has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, but no subnet manager has configured the port.
    Initializing,
    /// The subnet manager has configured the port, but not yet started it.
    Armed,
    /// The port carries traffic.
    Active,
}

/// The most payload in one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u8);

impl Mtu {
    /// The largest that fits an Ethernet frame of 1500 bytes.
    pub(crate) const SAFE: Self = Self(3);

    /// The MTU of 256, 512, 1024, 2048 or 4096 bytes.
    pub fn new(bytes: usize) -> Result<Self> {
        (1..=5)
            .map(Self)
            .find(|mtu| mtu.bytes() == bytes)
            .ok_or_else(|| {
                Error::invalid(format!(
                    "an MTU is 256, 512, 1024, 2048 or 4096 bytes, not {bytes}"
                ))
            })
    }

    /// Its size in bytes.
    pub const fn bytes(self) -> usize {
        128 << self.0
    }

    pub(super) fn from_verbs(value: sys::ibv_mtu) -> Self {
        Self(value.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096) as u8)
    }

    pub(super) fn to_verbs(self) -> sys::ibv_mtu {
        self.0.into()
    }
}

/// Its size in bytes.
impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

/// The state of a port.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number on the device.
    pub number: PortNumber,
    /// How far it has come up.
    pub state: PortState,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// Its LID; zero on Ethernet.
    pub lid: Lid,
    /// The LID of its subnet manager; zero on Ethernet.
    pub manager_lid: Lid,
    /// The MTU in use.
    pub mtu: Mtu,
    /// The largest MTU that it supports.
    pub max_mtu: Mtu,
    /// The most bytes in one message.
    pub max_message_bytes: usize,
    /// The link's nominal rate in Mbit/s; zero if unknown.
    pub megabits_per_second: u32,
    /// Whether every packet must carry a global route header.
    pub needs_global_route: bool,
    gid_table_len: usize,
    pub(super) pkey_table_len: u16,
}

/// The protocol that goes with a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which stays within one Ethernet segment.
    RoceV1,
    /// RoCE v2, which runs over UDP and can be routed.
    RoceV2,
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its position in the table.
    pub index: GidIndex,
    /// The address.
    pub gid: Gid,
    /// The protocol that goes with it.
    pub kind: GidKind,
    /// On Ethernet, the index of the network interface that has the address, as `ip link` shows it.
    pub interface_index: Option<u32>,
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, index {})", self.gid, self.kind, self.index)
    }
}

/// The active port and the GID that a queue pair sends from.
#[derive(Clone, Debug)]
pub struct LocalPort {
    pub info: PortInfo,
    pub gid: GidEntry,
}

impl Context {
    pub(super) fn port(&self, number: PortNumber) -> Result<PortInfo> {
        let (device, count) = (self.name(), self.info.port_count);
        if !(1..=count).contains(&number.get()) {
            return Err(Error::invalid(format!(
                "{device} has no port {number}; its ports are 1 to {count}"
            )));
        }
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and `port` has the size that the header passes.
        let code = unsafe { sys::___ibv_query_port(self.as_ptr(), number.get(), &mut port) };
        check(
            code,
            format_args!("ibv_query_port on {device} port {number}"),
        )?;
        let link_layer = match u32::from(port.link_layer) {
            sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        };
        Ok(PortInfo {
            number,
            state: match port.state {
                sys::IBV_PORT_ACTIVE | sys::IBV_PORT_ACTIVE_DEFER => PortState::Active,
                sys::IBV_PORT_ARMED => PortState::Armed,
                sys::IBV_PORT_INIT => PortState::Initializing,
                _ => PortState::Down,
            },
            link_layer,
            lid: Lid::new(port.lid),
            manager_lid: Lid::new(port.sm_lid),
            mtu: Mtu::from_verbs(port.active_mtu),
            max_mtu: Mtu::from_verbs(port.max_mtu),
            max_message_bytes: port.max_msg_sz as usize,
            megabits_per_second: lanes(port.active_width) * lane_megabits(port.active_speed),
            needs_global_route: link_layer == LinkLayer::Ethernet
                || u32::from(port.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            gid_table_len: port.gid_tbl_len.clamp(0, 256) as usize,
            pkey_table_len: port.pkey_tbl_len,
        })
    }

    pub(super) fn ports(&self) -> Result<Vec<PortInfo>> {
        (1..=self.info.port_count)
            .map(|number| self.port(PortNumber::new(number)))
            .collect()
    }

    fn gid(&self, port: &PortInfo, index: GidIndex) -> Option<GidEntry> {
        let mut entry = sys::ibv_gid_entry::default();
        let (number, position) = (port.number.get().into(), index.get().into());
        // SAFETY: the context is open, and `entry` has the size that the header passes.
        let code = unsafe { sys::ibv_query_gid_ex(self.as_ptr(), number, position, &mut entry, 0) };
        // SAFETY: both members of the union are plain bytes.
        let gid = Gid::new(unsafe { entry.gid.raw });
        // An unused InfiniBand entry may still show the subnet prefix.
        let unused = port.link_layer == LinkLayer::InfiniBand && gid.get()[8..] == [0; 8];
        (code == 0 && !unused).then_some(GidEntry {
            index,
            gid,
            interface_index: (entry.ndev_ifindex != 0).then_some(entry.ndev_ifindex),
            kind: match entry.gid_type {
                sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                _ => GidKind::InfiniBand,
            },
        })
    }

    pub(super) fn gids(&self, port: &PortInfo) -> Vec<GidEntry> {
        let indices = (0..port.gid_table_len).map(|index| GidIndex::new(index as u8));
        indices.filter_map(|index| self.gid(port, index)).collect()
    }

    pub(super) fn pkeys(&self, port: &PortInfo) -> Result<Vec<PKey>> {
        let query = |index: u16| -> Result<PKey> {
            let mut key: u16 = 0;
            // SAFETY: the context is open, and `key` is a valid place for the answer.
            let code = unsafe {
                sys::ibv_query_pkey(self.as_ptr(), port.number.get(), index.into(), &mut key)
            };
            check(code, format_args!("ibv_query_pkey on {}", self.name()))?;
            Ok(PKey::new(u16::from_be(key)))
        };
        (0..port.pkey_table_len).map(query).collect()
    }

    pub(super) fn choose_gid(&self, port: &PortInfo, wanted: Option<GidIndex>) -> Result<GidEntry> {
        let first = (port.link_layer == LinkLayer::InfiniBand).then_some(GidIndex::new(0));
        if let Some(entry) = wanted.or(first).and_then(|index| self.gid(port, index)) {
            return Ok(entry);
        }
        let table = self.gids(port);
        let place = format!("{} port {}", self.name(), port.number);
        if let Some(index) = wanted {
            let listed: Vec<String> = table.iter().map(GidEntry::to_string).collect();
            let listed = listed.join(", ");
            let message = format!("{place} has no GID at index {index}; it has [{listed}]");
            return Err(Error::new(ErrorKind::Address, message));
        }
        let best = table.into_iter().min_by_key(|entry| {
            let (gid, old) = (entry.gid, entry.kind != GidKind::RoceV2);
            (old, gid.is_link_local(), !gid.is_ipv4())
        });
        best.ok_or_else(|| {
            let message = format!("{place} has no GID; give its network interface an IP address");
            Error::new(ErrorKind::Address, message)
        })
    }

    /// The wanted port or else the first active one, with the wanted GID or else the best.
    pub fn local_port(&self, port: Option<PortNumber>, gid: Option<GidIndex>) -> Result<LocalPort> {
        let candidates = match port {
            Some(number) => vec![self.port(number)?],
            None => self.ports()?,
        };
        let info = candidates
            .into_iter()
            .min_by_key(|port| port.state != PortState::Active)
            .ok_or_else(|| Error::unsupported(format!("{} has no port", self.name())))?;
        self.check_active(&info)?;
        let gid = self.choose_gid(&info, gid)?;
        Ok(LocalPort { info, gid })
    }

    /// An active port for raw Ethernet, which needs no GID.
    pub fn ethernet_port(&self, port: PortNumber) -> Result<LocalPort> {
        let info = self.port(port)?;
        self.check_ethernet(&info)?;
        self.check_active(&info)?;
        let (index, gid, kind) = (GidIndex::default(), Gid::default(), GidKind::RoceV2);
        Ok(LocalPort {
            info,
            gid: GidEntry {
                index,
                gid,
                kind,
                interface_index: Default::default(),
            },
        })
    }

    pub fn check_ethernet(&self, info: &PortInfo) -> Result<()> {
        match info.link_layer {
            LinkLayer::Ethernet => Ok(()),
            LinkLayer::InfiniBand => Err(Error::unsupported(format!(
                "{} port {} is InfiniBand, and raw Ethernet needs an Ethernet port; switch a VPI card \
                 with `mlxconfig set LINK_TYPE_P{1}=ETH`, or the soft NIC with MLX5_SOFTNIC_LINK=roce",
                self.name(),
                info.number
            ))),
        }
    }

    fn check_active(&self, info: &PortInfo) -> Result<()> {
        let remedy = match (info.state, info.link_layer) {
            (PortState::Active, _) => return Ok(()),
            (PortState::Down, LinkLayer::Ethernet) => {
                "down; check the cable, and bring its interface up with `ip link set IFACE up`"
            }
            (PortState::Down, _) => "down; check the cable and the switch port",
            _ => "up but not active; start a subnet manager, such as `opensm`, on the fabric",
        };
        let message = format!("{} port {} is {remedy}", self.name(), info.number);
        Err(Error::new(ErrorKind::PortDown, message))
    }
}

fn lanes(width: u8) -> u32 {
    match width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    }
}

fn lane_megabits(speed: u8) -> u32 {
    match speed {
        1 => 2_500,
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 0,
    }
}
