//! Why a connection was not made.

use std::net::SocketAddr;
use std::{fmt, io};

use super::id::Event;
use crate::{Error, ErrorKind, sys};

/// Reasons for a rejection, from the InfiniBand specification.
const GAVE_UP: i32 = 4;
const NO_SUCH_SERVICE: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const INVALID_GID: i32 = 12;
const INVALID_MTU: i32 = 26;
const BY_THE_PROGRAM: i32 = 28;

/// The error of [`Outgoing::connect`](super::Outgoing::connect), with the data of a rejection.
///
/// `?` turns it into an [`Error`].
#[derive(Clone, thiserror::Error)]
#[error("{error}")]
pub struct ConnectError {
    error: Error,
    rejection: Option<Vec<u8>>,
}

impl ConnectError {
    /// What kind of thing went wrong. [`ErrorKind::Rejected`] means that the peer's program said no.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The private data of that rejection, padded with zeros.
    pub fn rejection(&self) -> Option<&[u8]> {
        self.rejection.as_deref()
    }

    /// Explains an `event` that came in place of the next step of the handshake with `peer`.
    pub(super) fn from_event(event: Event, peer: SocketAddr) -> Self {
        let unreachable = |message: String| Error::new(ErrorKind::PeerUnreachable, message);
        let refused = |why: &dyn fmt::Display| {
            let message = format!("the connection manager at {peer} refused: {why}");
            Error::new(ErrorKind::Address, message)
        };
        let failed = |action: fmt::Arguments<'_>, advice: &str| {
            let cause = io::Error::from_raw_os_error(event.status.wrapping_abs());
            Error::os(action, cause).explained(ErrorKind::PeerUnreachable, advice)
        };
        let error = match (event.kind, event.status) {
            (sys::RDMA_CM_EVENT_REJECTED, BY_THE_PROGRAM) => {
                return Self::rejected(event.data, peer);
            }
            (sys::RDMA_CM_EVENT_REJECTED, NO_SUCH_SERVICE) => {
                unreachable(format!("nothing listens for rdma_cm connections at {peer}"))
            }
            (sys::RDMA_CM_EVENT_REJECTED, GAVE_UP) | (sys::RDMA_CM_EVENT_DISCONNECTED, _) => {
                gave_up(peer)
            }
            (sys::RDMA_CM_EVENT_REJECTED, STALE_CONNECTION) => {
                refused(&"it still has a connection to a queue pair of this number; use a new one")
            }
            (sys::RDMA_CM_EVENT_REJECTED, INVALID_GID) => {
                refused(&"it has no such GID; check that both ends use one RoCE version")
            }
            (sys::RDMA_CM_EVENT_REJECTED, INVALID_MTU) => {
                refused(&"its MTU is smaller; give both interfaces the same")
            }
            (sys::RDMA_CM_EVENT_REJECTED, reason) => {
                refused(&format_args!("InfiniBand's rejection reason {reason}"))
            }
            (sys::RDMA_CM_EVENT_ADDR_ERROR, status) => {
                unresolved(peer, io::Error::from_raw_os_error(status.wrapping_abs()))
            }
            (sys::RDMA_CM_EVENT_ROUTE_ERROR, _) => failed(
                format_args!("finding a path to {peer}"),
                "on InfiniBand, check the subnet manager",
            ),
            (sys::RDMA_CM_EVENT_UNREACHABLE | sys::RDMA_CM_EVENT_CONNECT_ERROR, _) => failed(
                format_args!("the handshake with {peer}"),
                "check that the peer has an active RDMA device at that address",
            ),
            (kind, status) => Error::new(
                ErrorKind::System,
                format!("rdma_cm gave the unexpected event {kind}, status {status}, for {peer}"),
            ),
        };
        error.into()
    }

    fn rejected(data: Vec<u8>, peer: SocketAddr) -> Self {
        let message = match data.iter().rposition(|&byte| byte != 0) {
            Some(last) => format!(
                "the peer at {peer} rejected the connection: \"{}\"",
                data[..=last].escape_ascii()
            ),
            None => format!("the peer at {peer} rejected the connection"),
        };
        Self {
            error: Error::new(ErrorKind::Rejected, message),
            rejection: Some(data),
        }
    }
}

pub fn gave_up(peer: SocketAddr) -> Error {
    let message = format!("the peer at {peer} gave up before the connection was made");
    Error::new(ErrorKind::PeerUnreachable, message)
}

pub fn unresolved(peer: SocketAddr, cause: io::Error) -> Error {
    let error = Error::os(
        format_args!("finding an RDMA device that reaches {peer}"),
        cause,
    );
    match error.os_error() {
        Some(libc::ENODEV | libc::EADDRNOTAVAIL) => error.explained(
            ErrorKind::Address,
            "the route to it must leave by an RDMA device's interface; `rdma link` lists those",
        ),
        _ => error.explained(
            ErrorKind::PeerUnreachable,
            "check that `ping` reaches it through an RDMA device's interface",
        ),
    }
}

impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl From<Error> for ConnectError {
    fn from(error: Error) -> Self {
        Self {
            error,
            rejection: None,
        }
    }
}

impl From<ConnectError> for Error {
    fn from(failure: ConnectError) -> Self {
        failure.error
    }
}
