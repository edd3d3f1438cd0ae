//! From the `HOST:PORT` that a program gives to addresses and listeners.

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::{fmt, io};

use crate::{Error, ErrorKind, Result};

/// There is at least one.
pub fn resolve(address: &(impl ToSocketAddrs + fmt::Debug)) -> Result<Vec<SocketAddr>> {
    let cause = match address.to_socket_addrs().map(Vec::from_iter) {
        Ok(found) if !found.is_empty() => return Ok(found),
        Ok(_) => io::Error::new(io::ErrorKind::InvalidInput, "it has no address"),
        Err(cause) => cause,
    };
    let (kind, advice) = match cause.kind() {
        io::ErrorKind::InvalidInput => (ErrorKind::InvalidInput, "give HOST:PORT"),
        _ => (ErrorKind::PeerUnreachable, "check the host's name"),
    };
    Err(Error::os(format_args!("resolving {address:?}"), cause).explained(kind, advice))
}

pub fn listen(address: &(impl ToSocketAddrs + fmt::Debug)) -> Result<TcpListener> {
    TcpListener::bind(&*resolve(address)?)
        .map_err(|cause| Error::os(format_args!("listening on {address:?}"), cause))
}
