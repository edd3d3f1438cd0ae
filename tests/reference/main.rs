//! The engine against the stock rdma-core: its library, and its programs.

#![allow(unsafe_code)]

mod barrier_probes;
mod differential;
mod ethernet;
mod lookalikes;
mod pingpong;
