//! The end that calls.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::failure::unresolved;
use super::handshake::{Link, Patience};
use super::id::{Id, Offer};
use super::{ConnectError, Connection, MAX_CONNECT_DATA};
use crate::connect::resolve;
use crate::{Error, ErrorKind, PortNumber, QueuePair, Result, sys};

/// A peer's address, and the local device that reaches it. Nothing has been asked of the peer yet.
#[derive(Debug)]
pub struct Outgoing {
    link: Link,
}

impl Outgoing {
    /// Finds the device that reaches `address`. Of a name's several addresses it takes the first
    /// that some device reaches; they share `timeout`.
    pub fn resolve(address: impl ToSocketAddrs + fmt::Debug, timeout: Duration) -> Result<Self> {
        let candidates = resolve(&address)?;
        let share = timeout / candidates.len() as u32;
        let mut outcome = Self::resolve_one(candidates[0], share);
        for &peer in &candidates[1..] {
            outcome = outcome.or_else(|_| Self::resolve_one(peer, share));
        }
        outcome
    }

    fn resolve_one(peer: SocketAddr, timeout: Duration) -> Result<Self> {
        let (mut id, patience) = (Id::new()?, Patience::of(timeout));
        let started = id.resolve_address(peer, timeout);
        started.map_err(|cause| unresolved(peer, cause))?;
        patience.expect(&mut id, sys::RDMA_CM_EVENT_ADDR_RESOLVED, peer)?;
        Link::new(id).map(|link| Self { link })
    }

    /// The address that was taken.
    pub fn peer(&self) -> SocketAddr {
        self.link.peer
    }

    /// The device that reaches it, and that the queue pair must be on.
    pub fn device_name(&self) -> &str {
        &self.link.device
    }

    /// The port of that device.
    pub fn port(&self) -> PortNumber {
        self.link.port
    }

    /// Asks for a connection with `data`, waits up to `timeout` for the answer, and connects `qp`.
    /// When it returns, both can send. Post receives first.
    ///
    /// A rejection or a time-out leaves `qp` as it was, receives included, for another try.
    pub fn connect(
        self,
        qp: &mut QueuePair,
        data: &[u8],
        timeout: Duration,
    ) -> Result<Connection, ConnectError> {
        Error::check_range(
            "the length of `connect`'s data",
            data.len(),
            0,
            MAX_CONNECT_DATA,
        )?;
        let (mut link, patience) = (self.link, Patience::of(timeout));
        let (settings, peer) = (link.settings_of(qp)?, link.peer);

        let started = link.id.resolve_route(qp.traffic_class(), timeout);
        started.map_err(|cause| {
            Error::os(format_args!("finding a path to {peer}"), cause).explained(
                ErrorKind::Address,
                "give the address of an RDMA device's interface, which a loopback address is not",
            )
        })?;
        patience.expect(&mut link.id, sys::RDMA_CM_EVENT_ROUTE_RESOLVED, peer)?;

        let asked = link.id.connect(&Offer::of(qp, &settings, data));
        asked.map_err(|cause| Error::os(format_args!("rdma_connect to {peer}"), cause))?;
        let answer = patience.expect(&mut link.id, sys::RDMA_CM_EVENT_CONNECT_RESPONSE, peer)?;
        link.make_ready(qp, &settings)?;
        let confirmed = link.id.establish();
        confirmed.map_err(|cause| link.step_failed("rdma_establish", cause))?;
        Ok(Connection::new(link, qp.number(), answer.data))
    }
}
