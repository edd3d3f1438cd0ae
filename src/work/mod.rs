//! Plain values that both paths share: identifiers, requests and completions.

mod data;
mod entry;
mod ids;
mod place;
mod post_error;
mod remote;
mod request;
mod status;

pub use data::{Contents, Data, FRAME_LEAD, INLINED_HEADER, Limits, NoData, Sge, Size};
pub use entry::{Arrival, Details, Fault, Notice, Operation};
pub use ids::{
    Address, DcKey, Gid, GidIndex, Lid, LocalKey, PKey, PortNumber, Psn, QKey, QpNumber, RemoteKey,
    SrqNumber,
};
pub use place::{Place, Wrap};
pub use post_error::PostError;
pub use remote::{Access, RemoteAddress, RemoteRegion};
pub use request::{Flags, Opcode, Shape, WindowChange, WindowKind, Work};
pub use status::Status;

/// The bytes that a datagram receive reserves for the global route header.
pub const GRH_BYTES: usize = 40;

/// Marks the branch that calls it as unlikely.
#[cold]
#[inline(always)]
pub fn cold_path() {}
