//! The C API of mlx5-direct.
//!
//! The comments on public items are the header's, so they speak C. What every function asks of its
//! caller stands once, at the top of the header: see `cbindgen.toml`. A pointer to one value comes in
//! as an `Option` of a reference or a box, so only arrays, text and structs that grow need `unsafe`.

#![allow(unsafe_code, non_camel_case_types, clippy::missing_safety_doc)]

#[macro_use]
mod boundary;
mod sys;

// In the order of the header.
mod device;

mod region;

mod worker;

mod cq;

mod qp;

mod link;

mod sending;

mod receive;

mod completion;

mod srq;

mod destination;

mod ethernet;

mod interop;

// Only C reads this.
pub use device::M5D_FOREVER;
