//! Channels and groups, through the public API.
//!
//! Names are `TOPIC::[soft::]NAME::{direct,verbs,once}`, and `MLX5_DIRECT_TEST_DEVICE` picks the
//! device, both as in the engine's tests.

#[allow(dead_code, unused_imports, unused_macros)]
#[macro_use]
#[path = "../engine/support/mod.rs"]
mod support;

mod blocking;
mod cache;
mod channels;
mod groups;
mod hostile;
mod net;
mod processes;
mod ring;
mod seeded;
mod setup;
mod table;
mod transfers;
