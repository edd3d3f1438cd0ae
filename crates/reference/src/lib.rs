//! The stock libmlx5, driven through plain verbs: the reference of the engine's tests.
//!
//! It shares no code with the engine, and speaks the raw numbers and structures of verbs. It serves
//! tests only, so a call that fails panics.

#![allow(unsafe_code)]

mod device;
mod flow;
mod object;
mod qp;
mod raw;
mod receive;
mod send;
pub mod sys;

pub use device::{AddressHandle, CompletionQueue, Device, Region, Window, XrcDomain};
pub use flow::Flow;
pub use qp::{Capacity, Connection, Kind, QueuePair};
pub use receive::{Receive, SharedQueue};
pub use send::{Action, Interface, Send, Target};
