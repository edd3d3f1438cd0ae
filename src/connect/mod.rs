//! Getting addresses to a peer: their byte forms, and a TCP link for those who want one.

#[cfg(feature = "rdma-cm")]
pub mod cm;
mod link;
mod wire;

pub use link::{SetupLink, SetupListener};
