//! One socket between two devices. It never blocks.
//!
//! Requests flow from the device that connected, and responses flow back. A device stops reading
//! requests while its responses pile up, but always reads responses. So memory is bounded, and two
//! devices that flood each other cannot deadlock.

use std::{collections::VecDeque, io, os::fd::OwnedFd};

use rustix::{
    buffer::spare_capacity,
    event::epoll::{self, EventData, EventFlags},
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send},
};

use super::{Arrival, Header, Packet, Peer, packet::WireError};
use crate::ids::Node;

/// Unsent bytes at which a connection counts as full.
const HIGH_WATER: usize = 512 << 10;
const READ_SIZE: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

pub struct Connection {
    id: ConnectionId,
    socket: OwnedFd,
    /// The device at the other end, if this one connected to it.
    pub dialled: Option<Node>,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    interest: EventFlags,
}

pub enum Ended {
    Closed,
    Garbled(WireError),
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        socket: OwnedFd,
        dialled: Option<Node>,
        poller: &OwnedFd,
    ) -> io::Result<Self> {
        let interest = EventFlags::IN;
        epoll::add(poller, &socket, EventData::new_u64(id.0), interest)?;
        Ok(Self {
            id,
            socket,
            dialled,
            incoming: Vec::new(),
            outgoing: Vec::new(),
            interest,
        })
    }

    pub fn has_room(&self) -> bool {
        self.outgoing.len() < HIGH_WATER
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    pub fn queue(&mut self, packet: &Packet) {
        packet.encode(&mut self.outgoing);
    }

    pub fn flush(&mut self, poller: &OwnedFd) {
        if !self.outgoing.is_empty() {
            match send(
                &self.socket,
                &self.outgoing,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(sent) => drop(self.outgoing.drain(..sent)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The peer is gone, but its last answers may still wait to be read.
                Err(_) => self.outgoing.clear(),
            }
        }
        let mut interest = EventFlags::empty();
        interest.set(EventFlags::IN, self.may_read());
        interest.set(EventFlags::OUT, !self.outgoing.is_empty());
        let data = EventData::new_u64(self.id.0);
        if interest != self.interest && epoll::modify(poller, &self.socket, data, interest).is_ok()
        {
            self.interest = interest;
        }
    }

    pub fn receive(&mut self, inbox: &mut VecDeque<Arrival>) -> Result<(), Ended> {
        if !self.may_read() {
            return Ok(());
        }
        self.incoming
            .reserve(READ_SIZE.saturating_sub(self.incoming.len()));
        match recv(
            &self.socket,
            spare_capacity(&mut self.incoming),
            RecvFlags::DONTWAIT,
        ) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            Ok((0, _)) | Err(_) => return Err(Ended::Closed),
            Ok(_) => {}
        }
        let mut used = 0;
        while let Some((packet, size)) =
            Packet::decode(&self.incoming[used..]).map_err(Ended::Garbled)?
        {
            if matches!(packet.header, Header::Response(_)) != self.dialled.is_some() {
                return Err(Ended::Garbled(WireError::Malformed));
            }
            inbox.push_back(Arrival::Packet(Peer::Remote(self.id), packet));
            used += size;
        }
        self.incoming.drain(..used);
        Ok(())
    }

    /// Closing alone would leave the socket in the poller while a forked child still has it.
    pub fn close(self, poller: &OwnedFd) {
        let _ = epoll::delete(poller, &self.socket);
    }

    fn may_read(&self) -> bool {
        self.dialled.is_some() || self.has_room()
    }
}
