//! The direct path, over raw ring memory. It makes no verbs call.

#![allow(unsafe_code)]

pub mod barrier;
mod copy;
mod cq;
mod cqe;
mod doorbell;
pub mod ethernet;
mod extent;
mod image;
pub mod inline;
mod lane;
mod receive;
mod scatter;
mod send;
mod srq;
pub mod wqe;

#[cfg(test)]
mod tests;

pub use cq::{CqRing, Peeked};
pub use cqe::{Cqe, Mark, QpKey};
pub use doorbell::Doorbell;
pub use extent::Extent;
pub use image::{Image, Shot};
pub use receive::ReceiveRing;
pub use scatter::fill_short;
pub use send::{SendRing, Wqe, WqeWriter, overhead};
pub use srq::SharedRing;
