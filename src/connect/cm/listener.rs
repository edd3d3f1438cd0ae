//! The end that waits.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;
use std::{fmt, io};

use super::failure::gave_up;
use super::handshake::{Link, Patience};
use super::id::{Id, Offer};
use super::{Connection, MAX_ACCEPT_DATA, MAX_REJECT_DATA};
use crate::connect::resolve;
use crate::{Error, ErrorKind, PortNumber, QueuePair, Result, sys};

/// Waits for peers at an IP address and port. The ports are rdma_cm's own, apart from TCP's.
///
/// Dropping it rejects the requests that were not taken; connections live on.
pub struct Listener {
    id: Id,
    address: SocketAddr,
}

impl Listener {
    /// Listens on `address`: that of an RDMA device's interface, or `0.0.0.0` or `[::]` for all.
    /// With port 0 the system picks one.
    pub fn bind(address: impl ToSocketAddrs + fmt::Debug) -> Result<Self> {
        let mut last = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for candidate in resolve(&address)? {
            let mut id = Id::new()?;
            match id.listen(candidate) {
                Ok(()) => {
                    let address = id.addresses()[0].unwrap_or(candidate);
                    return Ok(Self { id, address });
                }
                Err(cause) => last = cause,
            }
        }
        let error = Error::os(format_args!("listening on {address:?}"), last);
        Err(match error.os_error() {
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => error.explained(
                ErrorKind::Address,
                "no RDMA device's interface has that address; `rdma link` lists the interfaces",
            ),
            _ => error,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The next request, or `None` once `timeout` has passed. With zero it only looks.
    pub fn next_incoming(&mut self, timeout: Duration) -> Result<Option<Incoming>> {
        let patience = Patience::of(timeout);
        while let Some(event) = self.id.next_event(patience.deadline)? {
            if let Some(id) = event.request {
                return Ok(Some(Incoming {
                    link: Link::new(id)?,
                    data: event.data,
                    reads_issued: event.reads_issued,
                    reads_served: event.reads_served,
                }));
            }
        }
        Ok(None)
    }
}

/// Readable while a request waits. Wait on it; do not read it.
impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A peer's request for a connection. It can go to the thread that will own the queue pair.
///
/// Dropping it rejects the request.
#[derive(Debug)]
pub struct Incoming {
    link: Link,
    data: Vec<u8>,
    reads_issued: u8,
    reads_served: u8,
}

impl Incoming {
    /// The address that the peer claims.
    pub fn peer(&self) -> SocketAddr {
        self.link.peer
    }

    /// The device that the request came in on, and that the queue pair must be on.
    pub fn device_name(&self) -> &str {
        &self.link.device
    }

    /// The port of that device.
    pub fn port(&self) -> PortNumber {
        self.link.port
    }

    /// What the peer sent with its request, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }

    /// Connects `qp`, answers with `data`, and waits up to `timeout` for the peer to confirm. When
    /// it returns, both can send. Post receives first.
    ///
    /// An error rejects the request. [`reset`](QueuePair::reset) `qp` before it is used again.
    pub fn accept(self, qp: &mut QueuePair, data: &[u8], timeout: Duration) -> Result<Connection> {
        Error::check_range(
            "the length of `accept`'s data",
            data.len(),
            0,
            MAX_ACCEPT_DATA,
        )?;
        let (mut link, patience) = (self.link, Patience::of(timeout));
        let mut settings = link.settings_of(qp)?;
        settings.reads_issued = settings.reads_issued.min(Some(self.reads_issued));
        settings.reads_served = settings.reads_served.min(Some(self.reads_served));
        link.make_ready(qp, &settings)?;
        let accepted = link.id.accept(&Offer::of(qp, &settings, data));
        accepted.map_err(|cause| link.step_failed("rdma_accept", cause))?;
        match patience.expect(&mut link.id, sys::RDMA_CM_EVENT_ESTABLISHED, link.peer) {
            Ok(_) => Ok(Connection::new(link, qp.number(), self.data)),
            // This is how a peer takes its request back.
            Err(failure) if failure.kind() == ErrorKind::Rejected => Err(gave_up(link.peer)),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Turns the peer away, with `data` to say why. A peer that has already left is no error.
    pub fn reject(mut self, data: &[u8]) -> Result<()> {
        Error::check_range(
            "the length of `reject`'s data",
            data.len(),
            0,
            MAX_REJECT_DATA,
        )?;
        let rejected = self.link.id.reject(data);
        match rejected.map_err(|cause| self.link.step_failed("rdma_reject", cause)) {
            Err(error) if error.kind() == ErrorKind::PeerUnreachable => Ok(()),
            outcome => outcome,
        }
    }
}
