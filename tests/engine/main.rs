//! The engine as a user sees it: one body of tests, through the public API, on both paths.
//!
//! Each test plugs a soft NIC of its own, and fails if that reports a broken rule or a leak. With
//! `MLX5_DIRECT_TEST_DEVICE=NAME` the tests run on that device, and fail if it is absent.
//!
//! | A name with | is a test that |
//! |---|---|
//! | `::direct` | needs the direct path |
//! | `::verbs` | runs on the fallback |
//! | `::once` | takes whichever path the device gets |
//! | `soft::` | needs the soft NIC's controls, and so never runs on the named device |

#[macro_use]
mod support;

mod addressing;
mod adopted_queues;
mod adopting;
mod bad_input;
mod batches;
mod capacity;
mod completion_queues;
mod control;
mod creation;
mod datagrams;
mod device_memory;
mod doorbells;
mod dynamic_connections;
mod every_transport;
mod inline_and_lists;
mod lookalikes;
mod notify;
mod operations;
mod ownership;
mod pools;
mod prepared;
mod raw;
mod recovery;
mod registration;
mod setup_link;
mod shared_receives;
mod sleeping;
mod snapshot_format;
mod snapshots;
mod timestamps;
mod unreliable;
mod verbs_coverage;
mod windows;
mod wire;
mod xrc;
