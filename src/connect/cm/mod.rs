//! Connecting by IP address through the kernel's connection manager, rdma_cm.
//!
//! The peer can be any program that uses rdma_cm with a reliable connection. This module needs the
//! cargo feature `rdma-cm`, and a kernel device: the soft NIC has no connection manager.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use mlx5_direct::{Device, Worker, cm};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let patience = Duration::from_secs(10);
//!
//! // The server
//! let mut listener = cm::Listener::bind("0.0.0.0:7471")?;
//! while let Some(incoming) = listener.next_incoming(Duration::MAX)? {
//!     if !incoming.private_data().starts_with(b"v1") {
//!         incoming.reject(b"unknown version")?;
//!         continue;
//!     }
//!     let worker = Worker::new(&Device::open(incoming.device_name())?)?;
//!     let cq = worker.completion_queue(64)?;
//!     let mut qp = worker.reliable(&cq).port(incoming.port()).build()?;
//!     let mut connection = incoming.accept(&mut qp, b"welcome", patience)?;
//!     connection.wait_disconnected(Duration::MAX)?;
//! }
//!
//! // The client
//! let outgoing = cm::Outgoing::resolve("192.0.2.1:7471", patience)?;
//! let worker = Worker::new(&Device::open(outgoing.device_name())?)?;
//! let cq = worker.completion_queue(64)?;
//! let mut qp = worker.reliable(&cq).port(outgoing.port()).build()?;
//! let connection = outgoing.connect(&mut qp, b"v1", patience)?;
//! assert!(connection.private_data().starts_with(b"welcome"));
//! connection.disconnect(&mut qp)?;
//! # Ok(())
//! # }
//! ```
//!
//! Private data arrives padded with zeros to its limit, since the protocol carries no length. It is
//! neither encrypted nor authenticated.

mod connection;
mod failure;
mod handshake;
mod id;
mod listener;
mod outgoing;

pub use connection::Connection;
pub use failure::ConnectError;
pub use listener::{Incoming, Listener};
pub use outgoing::Outgoing;

/// The most bytes of private data in [`Outgoing::connect`].
pub const MAX_CONNECT_DATA: usize = 56;
/// The most bytes of private data in [`Incoming::accept`].
pub const MAX_ACCEPT_DATA: usize = 196;
/// The most bytes of private data in [`Incoming::reject`].
pub const MAX_REJECT_DATA: usize = 148;
