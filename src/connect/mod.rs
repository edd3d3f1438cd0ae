//! Getting addresses to a peer: their byte forms, and a TCP link for those who want one.

#[cfg(feature = "rdma-cm")]
pub mod cm;
mod format;
mod link;
mod tcp;
mod wire;

pub use format::Format;
pub use link::{SetupLink, SetupListener};
pub use tcp::{listen, resolve};
