//! The network: a queue for a device's packets to itself, and Unix sockets to other devices.

mod connection;
mod directory;
mod packet;
mod switch;

use std::{collections::VecDeque, io, net::Ipv6Addr, os::fd::OwnedFd, path::Path, sync::Arc};

use connection::ConnectionId;
use directory::Listing;
pub use packet::*;
use switch::Switch;

use crate::ids::Node;

/// What a device may send itself before it must take some of it in.
const LOOPBACK_BYTES: usize = 512 << 10;
const PACKET_OVERHEAD: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Local,
    Remote(ConnectionId),
}

#[expect(
    clippy::large_enum_variant,
    reason = "nearly every arrival is a packet"
)]
pub enum Arrival {
    Packet(Peer, Packet),
    /// The connection has ended, and what was unanswered on it never will be.
    Lost(Peer),
    Garbled(WireError),
}

#[derive(Default)]
pub struct Network {
    inbox: VecDeque<Arrival>,
    loopback_bytes: usize,
    /// Looked up at most once between two calls of [`Self::receive`].
    frame_takers: Option<Vec<Peer>>,
    switch: Option<Switch>,
}

impl Network {
    pub fn join(fabric: &Path) -> io::Result<Self> {
        Ok(Self {
            switch: Some(Switch::join(fabric)?),
            ..Self::default()
        })
    }

    /// Leaves the fabric for good. Dropping only closes the sockets, as a forked child must.
    pub fn leave(&mut self) {
        if let Some(switch) = self.switch.take() {
            switch.leave();
        }
    }

    pub fn node(&self) -> Node {
        self.switch
            .as_ref()
            .map_or(Node(1), |switch| switch.directory.node)
    }

    /// Readable when [`Self::receive`] or [`Self::flush`] has something to do.
    pub fn traffic(&self) -> Option<Arc<OwnedFd>> {
        self.switch.as_ref().map(|switch| switch.poller.clone())
    }

    pub fn directory(&self) -> Option<&Path> {
        self.switch
            .as_ref()
            .map(|switch| switch.directory.root.as_path())
    }

    pub fn reach(&mut self, node: Node) -> Option<Peer> {
        if node == self.node() {
            return Some(Peer::Local);
        }
        self.switch.as_mut()?.reach(node).map(Peer::Remote)
    }

    pub fn claim(&mut self, address: PortAddress) -> io::Result<()> {
        let Some(switch) = &mut self.switch else {
            return Ok(());
        };
        if switch.find(address).is_some() {
            let message = format!("another device on the fabric has the address {address:?}");
            return Err(io::Error::new(io::ErrorKind::AddrInUse, message));
        }
        switch.directory.list(Listing::Port(address))
    }

    pub fn join_group(&self, group: Ipv6Addr) -> io::Result<()> {
        self.switch.as_ref().map_or(Ok(()), |switch| {
            switch.directory.list(Listing::Group(group))
        })
    }

    pub fn leave_group(&self, group: Ipv6Addr) {
        if let Some(switch) = &self.switch {
            switch.directory.unlist(Listing::Group(group));
        }
    }

    /// The other device that has `address`.
    pub fn find(&mut self, address: PortAddress) -> Option<Peer> {
        self.switch.as_mut()?.find(address).map(Peer::Remote)
    }

    /// This device, and every other that has joined `group`.
    pub fn members(&mut self, group: Ipv6Addr) -> Vec<Peer> {
        self.with_listed(Listing::Group(group))
    }

    pub fn want_frames(&self) -> io::Result<()> {
        let switch = self.switch.as_ref();
        switch.map_or(Ok(()), |switch| switch.directory.list(Listing::Frames))
    }

    pub fn refuse_frames(&self) {
        if let Some(switch) = &self.switch {
            switch.directory.unlist(Listing::Frames);
        }
    }

    /// This device, and every other that has a flow: the fabric floods each frame.
    pub fn frame_takers(&mut self) -> Vec<Peer> {
        let known = self.frame_takers.take();
        let takers = known.unwrap_or_else(|| self.with_listed(Listing::Frames));
        self.frame_takers.insert(takers).clone()
    }

    fn with_listed(&mut self, listing: Listing) -> Vec<Peer> {
        let mut members = vec![Peer::Local];
        if let Some(switch) = &mut self.switch {
            let nodes = switch.directory.look_up(listing);
            members.extend(
                nodes
                    .into_iter()
                    .filter_map(|node| switch.reach(node))
                    .map(Peer::Remote),
            );
        }
        members
    }

    pub fn has_room(&self, peer: Peer) -> bool {
        match (peer, &self.switch) {
            (Peer::Remote(id), Some(switch)) => switch
                .connections
                .get(&id)
                .is_none_or(|connection| connection.has_room()),
            _ => self.loopback_bytes < LOOPBACK_BYTES,
        }
    }

    pub fn send(&mut self, peer: Peer, packet: Packet) {
        match peer {
            Peer::Local => {
                self.loopback_bytes += PACKET_OVERHEAD
                    + match &packet.header {
                        Header::Request(request) => request.length as usize,
                        Header::Response(_) => 0,
                        Header::Frame(_) => packet.payload.len(),
                    };
                self.inbox.push_back(Arrival::Packet(peer, packet));
            }
            Peer::Remote(id) => {
                if let Some(open) = self
                    .switch
                    .as_mut()
                    .and_then(|s| s.connections.get_mut(&id))
                {
                    open.queue(&packet);
                }
            }
        }
    }

    pub fn receive(&mut self) {
        self.frame_takers = None;
        if let Some(switch) = &mut self.switch {
            switch.receive(&mut self.inbox);
        }
    }

    pub fn next_arrival(&mut self) -> Option<Arrival> {
        let arrival = self.inbox.pop_front();
        if arrival.is_none() {
            self.loopback_bytes = 0;
        }
        arrival
    }

    pub fn flush(&mut self) {
        if let Some(switch) = &mut self.switch {
            switch.flush();
        }
    }
}
