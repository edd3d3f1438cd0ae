//! The structs of verbs, as `build.rs` binds them.

#![allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
