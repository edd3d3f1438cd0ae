//! What the two ends of a handshake do alike.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::ConnectError;
use super::failure::gave_up;
use super::id::{Event, Id};
use crate::{Error, ErrorKind, PortNumber, QpAttributes, QpState, QueuePair, Result, sys};

/// A time-out that several steps share.
#[derive(Clone, Copy)]
pub struct Patience {
    whole: Duration,
    pub deadline: Option<Instant>,
}

impl Patience {
    pub fn of(whole: Duration) -> Self {
        let deadline = Instant::now().checked_add(whole);
        Self { whole, deadline }
    }

    /// Waits for the `wanted` event, and explains any other.
    pub fn expect(
        self,
        id: &mut Id,
        wanted: sys::rdma_cm_event_type,
        peer: SocketAddr,
    ) -> Result<Event, ConnectError> {
        match id.next_event(self.deadline)? {
            Some(event) if event.kind == wanted => Ok(event),
            Some(event) => Err(ConnectError::from_event(event, peer)),
            None => {
                let message = format!("the peer at {peer} did not answer within {:?}", self.whole);
                Err(Error::new(ErrorKind::PeerUnreachable, message).into())
            }
        }
    }
}

/// An identifier that knows its device and its peer.
pub struct Link {
    pub id: Id,
    pub device: String,
    pub port: PortNumber,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Link {
    pub fn new(id: Id) -> Result<Self> {
        let (device, port) = id.device()?;
        let [Some(local), Some(peer)] = id.addresses() else {
            return Err(Error::unsupported(
                "the peer's address is not an IP address",
            ));
        };
        Ok(Self {
            id,
            device,
            port,
            local,
            peer,
        })
    }

    /// The attributes that `qp` was built with, if it can serve this link.
    pub fn settings_of(&self, qp: &QueuePair) -> Result<QpAttributes> {
        let (settings, number) = (qp.unconnected_settings()?, qp.number());
        let (device, port) = (qp.device_name(), settings.port.unwrap_or_default());
        if (device, port) != (&self.device, self.port) {
            return Err(Error::invalid(format!(
                "queue pair {number} is on {device} port {port}, but {} is reached through {} port \
                 {}; build it on `device_name()` and `port()`",
                self.peer, self.device, self.port
            )));
        }
        Ok(settings)
    }

    /// Makes `qp` ready to send, on the path and with the numbers that the kernels agreed on.
    pub fn make_ready(&mut self, qp: &mut QueuePair, own: &QpAttributes) -> Result<()> {
        let peer = self.peer;
        let mut agreed = |state: QpState| -> Result<QpAttributes> {
            let attributes = self.id.attributes(state);
            attributes.map_err(|cause| self.step_failed("rdma_init_qp_attr", cause))
        };
        let initial = agreed(QpState::Init)?;
        let (receiving, sending) = (
            agreed(QpState::ReadyToReceive)?,
            agreed(QpState::ReadyToSend)?,
        );
        if let (Some(path), Some(most)) = (receiving.mtu, own.mtu)
            && path > most
        {
            let (path, most) = (path.bytes(), most.bytes());
            let message = format!(
                "the path to {peer} has an MTU of {path}, but the queue pair takes only {most}; \
                 rdma_cm cannot lower it, so leave `mtu` unset and give both interfaces the same"
            );
            return Err(Error::new(ErrorKind::Address, message));
        }
        let settings = QpAttributes {
            pkey_index: initial.pkey_index,
            route: receiving.route,
            mtu: receiving.mtu,
            peer: receiving.peer,
            receive_psn: receiving.receive_psn,
            send_psn: sending.send_psn,
            reads_served: own.reads_served.min(receiving.reads_served),
            reads_issued: own.reads_issued.min(sending.reads_issued),
            ..*own
        };
        qp.connect_as_agreed(&settings, format!("from {} to {peer}", self.local))
    }

    /// `EINVAL` is all that the kernel says of a handshake that the peer has left.
    pub fn step_failed(&self, step: &str, cause: io::Error) -> Error {
        match cause.raw_os_error() {
            Some(libc::EINVAL) => gave_up(self.peer),
            _ => Error::os(format_args!("{step} for {}", self.peer), cause),
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {} on {}", self.local, self.peer, self.device)
    }
}
