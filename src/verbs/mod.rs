//! The control path: one RAII type for each verbs object.

#![allow(unsafe_code)]

mod address;
mod adopted_qp;
mod alias;
mod attributes;
mod bell;
mod clock;
mod context;
mod cq;
mod device;
mod device_memory;
mod domain;
mod event;
mod flow;
mod handle;
mod limits;
mod memlock;
mod misfit;
mod opened_qp;
mod port;
mod qp;
mod registration;
mod srq;
mod transition;
mod window;
mod xrc;

pub use address::{AddressHandle, GlobalRoute, Route, mlx5_vector_in};
pub use adopted_qp::{QpFacts, StateWatch};
pub use attributes::{AlternatePath, MigrationState, QpAttributes, QpState};
pub use clock::{Clock, Timestamp};
pub use context::Context;
pub use cq::{Cq, CqSpec};
pub use device::Device;
pub use device_memory::DeviceAllocation;
pub use domain::{DomainId, ProtectionDomain, ThreadDomain};
pub use event::{CqId, Event, SrqId, wait_readable};
pub use flow::{Filter, Flow, FlowKind, FlowSpec, Layer};
pub use limits::DeviceInfo;
pub use memlock::memory_lock_limit;
pub use port::{GidEntry, GidKind, LinkLayer, LocalPort, Mtu, PortInfo, PortState};
pub use qp::{Qp, QpCapacity, QpKind, QpSpec};
pub use registration::Registration;
pub use srq::Srq;
pub use window::Window;
pub use xrc::XrcDomain;
