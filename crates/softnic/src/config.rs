//! What a device and its ports look like.

use std::{collections::BTreeMap, net::Ipv6Addr, path::PathBuf};

use crate::{Error, Faults, ids::Lid};

pub(crate) const MAX_PORTS: usize = 8;
pub(crate) const FIRST_MULTICAST_LID: u16 = 0xc000;

/// The link layer of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// Addressed by LID.
    InfiniBand,
    /// Ethernet: RoCE, addressed by GID, and raw frames.
    Roce,
}

/// The type of a GID table entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// The only type on an InfiniBand port.
    InfiniBand,
    /// RoCE directly over Ethernet.
    RoceV1,
    /// RoCE over UDP.
    RoceV2,
}

/// One port of a [`SoftDevice`](crate::SoftDevice).
#[derive(Clone, Debug)]
#[must_use]
pub struct PortConfig {
    pub(crate) link: Link,
    pub(crate) lid: Option<Lid>,
    pub(crate) gids: BTreeMap<u8, (Ipv6Addr, GidKind)>,
    pub(crate) pkeys: Vec<u16>,
    pub(crate) up: bool,
    pub(crate) mtu: u32,
    pub(crate) max_message: u32,
}

impl PortConfig {
    /// An active port with addresses of its own, messages of up to 1 GiB, and the usual MTU:
    /// 4096 on InfiniBand and 1024 on RoCE.
    ///
    /// A RoCE port has a host's four GIDs: link-local v1 and v2, then IPv4 v1 and v2.
    pub fn new(link: Link) -> Self {
        Self {
            link,
            lid: None,
            gids: BTreeMap::new(),
            pkeys: vec![0xffff],
            up: true,
            mtu: if link == Link::Roce { 1024 } else { 4096 },
            max_message: 1 << 30,
        }
    }

    /// Sets the LID of an InfiniBand port. Zero is that of a port which no subnet manager has seen.
    pub fn lid(mut self, lid: u16) -> Self {
        self.lid = Some(Lid(lid));
        self
    }

    /// Sets one GID table entry. The first call replaces the default table; gaps are allowed.
    pub fn gid(mut self, index: u8, gid: Ipv6Addr, kind: GidKind) -> Self {
        self.gids.insert(index, (gid, kind));
        self
    }

    /// Replaces the P_Key table, which by default holds only `0xffff`.
    pub fn pkeys(mut self, pkeys: &[u16]) -> Self {
        self.pkeys = pkeys.to_vec();
        self
    }

    /// Starts the port in the down state.
    pub fn down(mut self) -> Self {
        self.up = false;
        self
    }

    /// Sets the active MTU: 256, 512, 1024, 2048 or 4096 bytes.
    pub fn mtu(mut self, bytes: u32) -> Self {
        self.mtu = bytes;
        self
    }

    /// Sets the largest message, at most 2 GiB.
    pub fn max_message(mut self, bytes: u32) -> Self {
        self.max_message = bytes;
        self
    }

    fn flaw(&self) -> Option<String> {
        let on_infiniband = self.link == Link::InfiniBand;
        let misfit = |kind: GidKind| (kind == GidKind::InfiniBand) != on_infiniband;
        if !self.mtu.is_power_of_two() || !(256..=4096).contains(&self.mtu) {
            Some(format!(
                "an MTU of {} is not 256, 512, 1024, 2048 or 4096",
                self.mtu
            ))
        } else if !(1..=1 << 31).contains(&self.max_message) {
            Some(format!(
                "a largest message of {} is not from 1 byte to 2 GiB",
                self.max_message
            ))
        } else if self.lid.is_some() && !on_infiniband {
            Some("a RoCE port has no LID".into())
        } else if let Some(lid) = self.lid.filter(|lid| lid.0 >= FIRST_MULTICAST_LID) {
            Some(format!("{lid:?} is not a unicast LID"))
        } else if let Some((gid, kind)) = self.gids.values().find(|entry| misfit(entry.1)) {
            Some(format!(
                "the {kind:?} GID {gid} does not fit a {:?} port",
                self.link
            ))
        } else if !(1..=128).contains(&self.pkeys.len()) {
            Some(format!(
                "a P_Key table holds 1 to 128 entries, not {}",
                self.pkeys.len()
            ))
        } else {
            None
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceConfig {
    pub ports: Vec<PortConfig>,
    pub stepped: bool,
    pub without_blueflame: bool,
    pub reuse_qp_numbers: bool,
    pub fabric: Option<PathBuf>,
    pub faults: Faults,
    pub prints_reports: bool,
    pub requires_net_raw: bool,
    pub replay: Option<PathBuf>,
    /// The device's directory, once it has a number.
    pub sysfs: PathBuf,
}

impl DeviceConfig {
    pub fn check(&self) -> Result<(), Error> {
        if self.ports.len() > MAX_PORTS {
            return Err(Error::Config(format!(
                "a device has at most {MAX_PORTS} ports"
            )));
        }
        for (port, number) in self.ports.iter().zip(1..) {
            if let Some(flaw) = port.flaw() {
                return Err(Error::Config(format!("port {number}: {flaw}")));
            }
        }
        Ok(())
    }
}
