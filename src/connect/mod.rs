//! Getting addresses to a peer: their byte forms, and a TCP link for those who want one.

mod link;
mod wire;

pub use link::{SetupLink, SetupListener};
