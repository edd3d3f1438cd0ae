//! Raw libibverbs and libmlx5 bindings for the soft NIC's tests, which must not use the engine.
#![allow(warnings, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
