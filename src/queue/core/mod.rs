//! The state behind the public queues: what is under way, and how much more may be.
//!
//! All of it is `Cell`s behind `Rc`s, so a post may happen inside a poll loop. Every step stores its
//! result before it returns, so forgetting a batch or a poll can leak but not corrupt.

#![allow(unsafe_code)]

mod admission;
mod assemble;
mod cq;
mod flush;
mod ledger;
mod posting;
mod prepared;
mod purge;
mod receive;
mod records;
mod room;
mod send;
mod source;
mod table;
mod window;

pub use assemble::{QpSizes, receive_backend, shared_backend};
pub use cq::{CqCore, Report};
pub use posting::{Aim, Posting};
pub use prepared::{Armed, Template};
pub use receive::{Backend as ReceiveBackend, ReceiveQueue, ReceiveRecord};
pub use send::{Doorbell, SendQueue};
pub use source::Entry;
pub use table::{QpCore, Table};
