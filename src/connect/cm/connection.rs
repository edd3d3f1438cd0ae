//! A connection that stands.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::handshake::{Link, Patience};
use crate::{Error, QpAttributes, QpNumber, QpState, QueuePair, Result, sys};

/// The connection manager's half of a connected queue pair. Keep it as long as that is in use.
///
/// Dropping it tells the peer that the connection has ended, as the kernel does if the process
/// dies. The queue pair is left as it is; [`disconnect`](Self::disconnect) stops that too.
#[derive(Debug)]
#[must_use = "dropping it disconnects"]
pub struct Connection {
    link: Link,
    qp: QpNumber,
    data: Vec<u8>,
    ended: bool,
}

impl Connection {
    pub(super) fn new(link: Link, qp: QpNumber, data: Vec<u8>) -> Self {
        Self {
            link,
            qp,
            data,
            ended: false,
        }
    }

    /// This end's address.
    pub fn address(&self) -> SocketAddr {
        self.link.local
    }

    /// The peer's address.
    pub fn peer(&self) -> SocketAddr {
        self.link.peer
    }

    /// What the peer sent in the handshake, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }

    /// Whether the peer has disconnected, waiting up to `timeout` for that. With zero it only looks.
    ///
    /// Messages that came first are still in the completion queue. A host that loses power says
    /// nothing; that shows as [`Status::RetriesExceeded`](crate::Status::RetriesExceeded).
    pub fn wait_disconnected(&mut self, timeout: Duration) -> Result<bool> {
        let patience = Patience::of(timeout);
        while !self.ended {
            let Some(event) = self.link.id.next_event(patience.deadline)? else {
                return Ok(false);
            };
            // A peer that never got the last step of the handshake ends it with a rejection.
            if let sys::RDMA_CM_EVENT_DISCONNECTED | sys::RDMA_CM_EVENT_REJECTED = event.kind {
                self.ended = true;
                // This is the reply that the peer may be waiting for. If it is lost, the peer's
                // kernel times out to the same end.
                let _ = self.link.id.disconnect();
            }
        }
        Ok(true)
    }

    /// Fails `qp`, so that what is under way comes back [`Flushed`](crate::Status::Flushed), and
    /// tells the peer. It does not wait: poll for the sends that must arrive before calling it.
    ///
    /// After a [`reset`](QueuePair::reset), `qp` can connect again.
    pub fn disconnect(self, qp: &mut QueuePair) -> Result<()> {
        if (qp.number(), qp.device_name()) != (self.qp, &self.link.device) {
            return Err(Error::invalid(format!(
                "the connection to {} belongs to queue pair {} on {}, not to {} on {}",
                self.link.peer,
                self.qp,
                self.link.device,
                qp.number(),
                qp.device_name()
            )));
        }
        // Destroying the identifier then sends the request, or the reply to the peer's.
        qp.modify(&QpAttributes::to(QpState::Error))
    }
}

/// Readable when [`wait_disconnected`](Connection::wait_disconnected) has news. Wait on it until
/// that has said yes; do not read it.
impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.id.as_fd()
    }
}
