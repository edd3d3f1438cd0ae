//! A worker's queues as plain numbers, and back.

mod format;
mod objects;
mod restore;
mod take;

pub use format::Description;
pub use objects::Objects;
pub use restore::Queues;
