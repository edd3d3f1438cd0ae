//! The public data path: workers, queues, requests and completions.

mod batch;
mod builder;
mod completion;
mod connection;
mod core;
mod cq;
mod destination;
mod endpoint;
mod frames;
#[cfg(feature = "rdma-cm")]
mod managed;
mod notify;
pub mod op;
mod payload;
mod post;
mod prepared;
mod qp;
mod receive;
mod request;
mod shared_ring;
mod shorthand;
mod srq;
pub mod transport;
mod window;
mod worker;
mod xrc;

pub use batch::Batch;
pub use builder::QueuePairBuilder;
pub use completion::{Completion, Failed};
pub use connection::ConnectOptions;
pub use cq::{CompletionQueue, CqOptions, Poll};
pub use destination::{Destination, MulticastGroup, SenderAddress};
pub use endpoint::Endpoint;
pub use frames::{FrameQueue, FrameRing, FrameSpec};
pub use notify::Notify;
pub use payload::{FramePayload, Inline, Payload, Refused, SafePayload, Sink};
pub use prepared::{Prepared, Trigger};
pub use qp::QueuePair;
pub use receive::ReceiveBatch;
pub use request::Request;
pub use shared_ring::SharedReceiveRing;
pub use srq::{SharedReceiveQueue, SharedReceiveQueueBuilder};
pub use worker::{FallbackReason, Path, Worker, WorkerBuilder};
pub use xrc::XrcTarget;
