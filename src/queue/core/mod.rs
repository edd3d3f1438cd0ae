//! The state behind the public queues: what is under way, and how much more may be.
//!
//! All of it is `Cell`s behind `Rc`s, so a post may happen inside a poll loop. Every step stores its
//! result before it returns, so forgetting a batch or a poll can leak but not corrupt.

#![allow(unsafe_code)]

mod admission;
mod assemble;
mod cq;
mod flush;
mod hot;
mod ledger;
mod lookalike;
mod posting;
mod prepared;
mod purge;
mod qp;
mod readiness;
mod receive;
mod records;
mod room;
mod runs;
mod scatter;
mod send;
pub mod snapshot;
mod source;
mod table;
mod window;
mod worker;

pub use assemble::{DEEPEST, QpSizes, check_unused, receive_backend, shared_backend};
pub use cq::{CqCore, Report};
pub use posting::{Aim, Posting};
pub use prepared::{Armed, Template};
pub use qp::{Enrolled, QpCore};
pub use receive::{Backend as ReceiveBackend, ReceiveQueue, ReceiveRecord, Sharing};
pub use send::{Doorbell, SendQueue, SendSpec};
pub use source::Entry;
pub use table::Table;
pub use worker::WorkerCore;
