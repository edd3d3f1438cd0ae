//! Posting to a send queue.

#[macro_use]
mod ways;

mod sender;

mod post;

mod prepared;

pub(crate) use sender::{AnySender, Sender, on_any, wrong_transport};
pub(crate) use ways::MORE;
