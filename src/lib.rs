//! An RDMA data-path engine for mlx5 devices.
//!
//! Verbs only creates the objects. The engine writes the WQEs, rings the doorbell and parses the
//! CQEs itself, with no system call, lock or allocation per message. On any other device the same
//! program runs on `ibv_post_send` and `ibv_poll_cq`.
//!
//! ```
//! use mlx5_direct::{BufferPool, Device, Worker};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! mlx5_softnic::install()?; // leave this out on a host with a card
//! let device = Device::open_first()?;
//! let pool = BufferPool::new(&device, 16, 4096)?;
//! let worker = Worker::new(&device)?;
//! let cq = worker.completion_queue(64)?;
//!
//! let (mut a, mut b) = (worker.reliable(&cq).build()?, worker.reliable(&cq).build()?);
//! a.connect(&b.endpoint())?;
//! b.connect(&a.endpoint())?;
//!
//! b.receive(pool.take()?, 0)?;
//! a.send_inline(b"tick")?;
//! loop {
//!     for done in cq.poll() {
//!         if let Some(message) = done?.received() {
//!             assert_eq!(&message[..], b"tick");
//!             return Ok(());
//!         }
//!     }
//! }
//! # }
//! ```
//!
//! | To | See |
//! |---|---|
//! | open a device | [`Device`], [`ProtectionDomain`] |
//! | make queues | [`Worker`], [`CompletionQueue`], [`QueuePair`], [`SharedReceiveQueue`], [`SharedReceiveRing`], [`transport`] |
//! | connect | [`Endpoint`], [`SetupLink`], [`Destination`]; `cm`, with the feature `rdma-cm` |
//! | get memory | [`BufferPool`], [`Region`], [`DeviceMemory`], [`Window`] |
//! | post and poll | [`Request`], [`Batch`], [`Completion`], [`Failed`] |
//! | build a request ahead of time | [`Prepared`], [`Trigger`] |
//! | send and receive Ethernet frames | [`packet`] |
//! | send messages of any size to ranks | [`message`], [`group`] |
//! | drive queues that verbs made | [`interop`] |
//! | move queues to another thread | [`snapshot`] |
//! | manage memory yourself | [`Registration`], [`Sge`], [`QueuePair::post_raw`] |

mod connect;
mod error;
mod fallback;
pub mod group;
pub mod interop;
#[cfg(doctest)]
mod manual;
mod memory;
pub mod message;
mod mlx5;
pub mod packet;
mod queue;
mod sys;
mod verbs;
mod work;

#[cfg(feature = "rdma-cm")]
pub use connect::cm;
pub use connect::{SetupLink, SetupListener};
pub use error::{Error, ErrorKind, Result};
pub use memory::{
    Buffer, BufferError, BufferList, BufferPool, DeviceMemory, Exposure, Frozen, MemoryOptions,
    PeerWritable, Region, RemoteRead, RemoteWrite, ReregisterError, Slice, Window, Windowed,
};
pub use queue::{
    Batch, Completion, CompletionQueue, ConnectOptions, CqOptions, Destination, Endpoint, Failed,
    FallbackReason, FramePayload, Inline, MulticastGroup, Notify, Origin, Path, Payload, Poll,
    Prepared, QueuePair, QueuePairBuilder, ReceiveBatch, Refused, Request, SafePayload,
    SenderAddress, SharedReceiveQueue, SharedReceiveQueueBuilder, SharedReceiveRing, Sink, Trigger,
    Worker, WorkerBuilder, XrcTarget, op, snapshot, transport,
};
pub use verbs::{
    AlternatePath, Clock, CqId, Device, DeviceInfo, Event, GidEntry, GidKind, GlobalRoute,
    LinkLayer, MigrationState, Mtu, PortInfo, PortState, ProtectionDomain, QpAttributes, QpKind,
    QpState, Registration, Route, SrqId, Timestamp, XrcDomain, memory_lock_limit,
};
pub use work::{
    Access, Address, DcKey, Gid, GidIndex, Lid, LocalKey, Operation, PKey, PortNumber, PostError,
    Psn, QKey, QpNumber, RemoteAddress, RemoteKey, RemoteRegion, Sge, SrqNumber, Status,
    WindowKind,
};
