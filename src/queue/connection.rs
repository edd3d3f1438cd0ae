//! Takes a queue pair through its states, and works out the way to a peer.

use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};

use super::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::verbs::{
    GlobalRoute, LinkLayer, LocalPort, Mtu, Qp, QpAttributes, QpKind, QpState, Route,
};
use crate::work::{Access, DcKey, Gid, Lid, Psn, QKey};

/// How to reach a peer, and how patient to be with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConnectOptions {
    mtu: Option<Mtu>,
    service_level: u8,
    pub(super) traffic_class: u8,
    flow_label: u32,
    hop_limit: u8,
    timeout: u8,
    retries: u8,
    rnr_retries: u8,
    rnr_timer: u8,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = $field.into();
            self
        }
    )*};
}

impl ConnectOptions {
    /// The defaults, which each method states.
    pub const fn new() -> Self {
        Self {
            mtu: None,
            service_level: 0,
            traffic_class: 0,
            flow_label: 0,
            hop_limit: 64,
            timeout: 14,
            retries: 7,
            rnr_retries: 7,
            rnr_timer: 12,
        }
    }

    setters! {
        /// Caps the MTU, which is otherwise the smaller of the two ports'. Set it at both ends.
        mtu: Mtu;
        /// The service level, from 0, the default, to 15; on Ethernet the VLAN priority.
        service_level: u8;
        /// The traffic class; on RoCE v2 the DSCP and ECN bits. The default is 0.
        traffic_class: u8;
        /// The 20-bit flow label, which on RoCE v2 picks the UDP source port. The default is 0.
        flow_label: u32;
        /// How many routers a packet may pass. The default is 64.
        hop_limit: u8;
        /// See [`QpAttributes::timeout`]. The default is 14, which is 67 ms.
        timeout: u8;
        /// See [`QpAttributes::retries`]. The default is 7.
        retries: u8;
        /// See [`QpAttributes::rnr_retries`]. The default is 7: wait for a receive for ever.
        rnr_retries: u8;
        /// See [`QpAttributes::rnr_timer`]. The default is 12, which is 0.64 ms.
        rnr_timer: u8;
    }
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// What a queue pair was built with, and keeps across a reset.
#[derive(Clone)]
pub struct Identity {
    pub local: LocalPort,
    pub pkey_index: u16,
    pub qkey: QKey,
    pub dc_key: DcKey,
    /// For the transports that never call `connect`.
    pub options: ConnectOptions,
}

/// The control side of a queue pair.
pub struct Connection {
    pub qp: Qp,
    pub identity: Identity,
    pub psn: Psn,
    pub state: QpState,
}

pub fn random_word() -> Result<u64> {
    let mut bytes: [u8; 8] = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(|cause| Error::os("getrandom", cause))?;
    Ok(u64::from_ne_bytes(bytes))
}

impl Connection {
    pub fn new(qp: Qp, identity: Identity) -> Self {
        Self {
            qp,
            identity,
            psn: Psn::default(),
            state: QpState::Reset,
        }
    }

    /// The state that it was last put in, by the engine or the program. The device may since have
    /// failed it.
    pub fn state(&self) -> QpState {
        match self.qp.is_adopted() {
            true => self.qp.noted_state(),
            false => self.state,
        }
    }

    /// From the reset state to as far as the transport goes without a peer. An adopted queue pair is
    /// left to the program, until that calls `connect`.
    pub fn start(&mut self) -> Result<()> {
        self.state = QpState::Reset;
        // A fresh sequence number keeps out the late packets of an earlier connection.
        self.psn = Psn::new(random_word()? as u32 & 0xff_ffff);
        match self.qp.is_adopted() {
            true => Ok(()),
            false => self.open(),
        }
    }

    fn open(&mut self) -> Result<()> {
        let (local, options) = (&self.identity.local, &self.identity.options);
        let mut settings = self.settings(options);
        settings.route = Some(route(
            local,
            Lid::default(),
            local.info.needs_global_route.then(Gid::default),
            options,
        ));
        self.advance(QpState::Init, &settings)?;
        match self.qp.kind() {
            QpKind::DcTarget => self.advance(QpState::ReadyToReceive, &settings),
            QpKind::Datagram | QpKind::DcInitiator | QpKind::Ethernet => {
                self.advance(QpState::ReadyToReceive, &settings)?;
                self.advance(QpState::ReadyToSend, &settings)
            }
            _ => Ok(()),
        }
    }

    pub fn modify(&mut self, change: &QpAttributes) -> Result<()> {
        self.qp.modify(change)?;
        self.state = change.state.unwrap_or(self.state);
        self.identity.qkey = change.qkey.unwrap_or(self.identity.qkey);
        self.psn = change.send_psn.unwrap_or(self.psn);
        Ok(())
    }

    pub(super) fn advance(&mut self, to: QpState, settings: &QpAttributes) -> Result<()> {
        self.qp.advance(self.state(), to, settings)?;
        self.state = to;
        Ok(())
    }

    /// Every attribute that does not depend on a peer.
    pub(super) fn settings(&self, options: &ConnectOptions) -> QpAttributes {
        let (device, port) = (&self.qp.context().info, &self.identity.local.info);
        let access = match self.qp.kind() {
            QpKind::Unreliable => Access::REMOTE_WRITE,
            QpKind::XrcSender => Access::empty(),
            _ if device.has_atomics => Access::REMOTE,
            _ => Access::REMOTE_READ | Access::REMOTE_WRITE,
        };
        let retries = match options.retries {
            // It takes 7 to mean for ever, and so would never report a dead peer.
            7 if device.is_soft_roce() => 6,
            retries => retries,
        };
        QpAttributes {
            access: Some(access),
            pkey_index: Some(self.identity.pkey_index),
            port: Some(port.number),
            qkey: Some(self.identity.qkey),
            mtu: Some(port.mtu.min(options.mtu.unwrap_or(port.mtu))),
            timeout: Some(options.timeout),
            retries: Some(retries),
            rnr_retries: Some(options.rnr_retries),
            rnr_timer: Some(options.rnr_timer),
            send_psn: Some(self.psn),
            reads_issued: Some(device.max_reads_issued),
            reads_served: Some(device.max_reads_served),
            ..QpAttributes::default()
        }
    }

    pub fn endpoint(&self) -> Endpoint {
        let Identity {
            local,
            qkey,
            dc_key,
            options,
            ..
        } = &self.identity;
        Endpoint {
            kind: self.qp.kind(),
            qp: self.qp.number(),
            psn: self.psn,
            lid: local.info.lid,
            gid: Some(local.gid.gid),
            gid_kind: Some(local.gid.kind),
            mtu: local.info.mtu.min(options.mtu.unwrap_or(local.info.mtu)),
            reads_served: self.qp.context().info.max_reads_served,
            qkey: *qkey,
            dc_key: *dc_key,
        }
    }

    /// Leaves it in the state from which it connects, or tells that it is past that.
    pub(super) fn prepare_to_connect(&mut self) -> Result<()> {
        if self.qp.is_adopted() && self.state() == QpState::Reset {
            self.open()?;
        }
        if self.state() != QpState::Init {
            let (number, state) = (self.qp.number(), self.state());
            let message =
                format!("queue pair {number} is already {state:?}; reset it to connect again");
            return Err(Error::new(ErrorKind::Transition, message));
        }
        Ok(())
    }

    /// Gives both ends of the connection in words.
    pub fn connect(&mut self, peer: &Endpoint, options: &ConnectOptions) -> Result<Arc<str>> {
        self.prepare_to_connect()?;
        let local = &self.identity.local;
        // The port may have gone down since the queue pair was built.
        self.qp
            .context()
            .local_port(Some(local.info.number), Some(local.gid.index))?;
        let (route, described) = self.route_to(peer, options)?;
        let mut settings = self.settings(options);
        settings.route = Some(route);
        settings.mtu = settings.mtu.min(Some(peer.mtu));
        settings.peer = Some(peer.qp);
        settings.receive_psn = Some(peer.psn);
        settings.reads_issued = settings.reads_issued.min(Some(peer.reads_served));
        // On RoCE the kernel resolves the peer's MAC address here, and times out if it cannot.
        self.advance(QpState::ReadyToReceive, &settings)
            .map_err(|error| match error.os_error() {
                Some(_) => error.explained(
                    ErrorKind::Address,
                    format_args!("there may be no way {described}"),
                ),
                None => error,
            })?;
        self.advance(QpState::ReadyToSend, &settings)?;
        Ok(described.into())
    }

    /// The way to `peer`, and both its ends in words.
    pub fn route_to(&self, peer: &Endpoint, options: &ConnectOptions) -> Result<(Route, String)> {
        let (kind, local) = (self.qp.kind(), &self.identity.local);
        if peer.kind != counterpart(kind) {
            return Err(Error::invalid(format!(
                "a {kind:?} queue pair needs a {:?} peer, not a {:?} one",
                counterpart(kind),
                peer.kind
            )));
        }
        Error::check_range(
            "the peer's queue pair number",
            peer.qp.get() as usize,
            0,
            0xff_ffff,
        )?;
        let theirs = match (peer.gid, peer.gid_kind) {
            (Some(gid), Some(kind)) => format!("GID {gid} ({kind})"),
            (Some(gid), None) => format!("GID {gid}"),
            (None, _) => "no GID".to_owned(),
        };
        let described = match local.info.link_layer {
            LinkLayer::Ethernet => format!("from GID {} to {theirs}", local.gid),
            LinkLayer::InfiniBand => format!(
                "from LID {}, GID {} to LID {}, {theirs}",
                local.info.lid, local.gid, peer.lid
            ),
        };
        if let Some(obstacle) = obstacle(local, peer) {
            let message = format!("there is no way {described}: {obstacle}");
            return Err(Error::new(ErrorKind::Address, message));
        }
        let global = peer
            .gid
            .filter(|&gid| local.info.needs_global_route || !gid.shares_subnet(local.gid.gid));
        Ok((route(local, peer.lid, global, options), described))
    }
}

fn counterpart(kind: QpKind) -> QpKind {
    match kind {
        QpKind::XrcSender => QpKind::XrcTarget,
        QpKind::XrcTarget => QpKind::XrcSender,
        QpKind::DcInitiator => QpKind::DcTarget,
        QpKind::DcTarget => QpKind::DcInitiator,
        alike => alike,
    }
}

/// What is sure to keep packets from getting from `local` to `peer`.
fn obstacle(local: &LocalPort, peer: &Endpoint) -> Option<&'static str> {
    let on_ethernet = local.info.link_layer == LinkLayer::Ethernet;
    if peer.gid_kind.is_some_and(|kind| kind != local.gid.kind) {
        Some(
            "both ends need the same link layer and RoCE version; choose a port with `port`, or a GID with `gid_index`",
        )
    } else if !on_ethernet && peer.lid == Lid::default() {
        Some("on InfiniBand the peer needs a LID")
    } else if local.info.needs_global_route && peer.gid.is_none_or(|gid| gid == Gid::default()) {
        Some("this port needs the peer's GID")
    } else if on_ethernet
        && peer
            .gid
            .is_some_and(|gid| gid.is_ipv4() != local.gid.gid.is_ipv4())
    {
        Some("one is IPv4 and the other IPv6; choose another GID with `gid_index`")
    } else {
        None
    }
}

/// With `gid`, the route has a global header.
pub fn route(local: &LocalPort, lid: Lid, gid: Option<Gid>, options: &ConnectOptions) -> Route {
    Route {
        port: local.info.number,
        lid,
        service_level: options.service_level,
        global: gid.map(|gid| GlobalRoute {
            gid,
            source_index: local.gid.index,
            traffic_class: options.traffic_class,
            hop_limit: options.hop_limit,
            flow_label: options.flow_label,
        }),
        ..Route::default()
    }
}
