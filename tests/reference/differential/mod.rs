//! Posts the same seeded requests through libmlx5 and through the engine's direct path, and
//! demands the same WQEs, doorbells, completions and memory.
//!
//! # What is translated
//! Each side has objects of its own, so queue numbers, keys and addresses are compared by what they
//! name. A wrong one names nothing, and differs.
//!
//! # What is left out
//! - **The completion bit of a send WQE.** The engine also sets it to drain its ring, and lets the
//!   buffers of one doorbell share the CQE of the last WQE. libmlx5 is asked to signal every request
//!   for which the engine owes a completion, and those must be the same. A request that is
//!   `signaled` must have the bit.
//! - **The padding after inline data**, which `set_data_inl_seg` does not write.
//! - **What follows the end marker of a scatter list**, which `mlx5_post_recv` does not write.
//! - **The link of an SRQ WQE.** `mlx5_free_srq_wqe` and not the post writes it, at a time that
//!   changed in rdma-core 48. The device follows it, so a wrong link shows as a wrong list.
//!
//! libmlx5 leaves other bytes unwritten too: an XRC segment's tail, the operand that a fetch-add
//! lacks, most of a key context. Its ring is zeroed between rounds, so the engine must write zeros.
//!
//! # Where libmlx5 is no guide
//! - It has no NOP. The reference posts a raw WQE, which would lose the fence that follows a window
//!   change, so no NOP comes straight after one. A flush is a NOP as UCX writes it: fenced, and on
//!   DC with an address vector.
//! - `mlx5_post_srq_recv` writes an empty piece with a count of zero, which means 2 GiB. The
//!   reference drops such pieces first.

mod canonical;
mod engine;
mod engine_post;
mod generate;
mod run;
mod script;
mod shape;
mod stock;

use mlx5_direct::Status;
use mlx5_softnic::Link::{InfiniBand, Roce};

use run::{inject_faults, walk_the_ring};
use script::{Receives, Setup, Transport};

const fn setup(transport: Transport, link: mlx5_softnic::Link, receives: Receives) -> Setup {
    Setup {
        transport,
        link,
        receives,
    }
}

// A private queue of 1 or 4 pieces and a shared one of 1 or 3 can be filled, and then have no marker.
const RC: Setup = setup(Transport::Rc, InfiniBand, Receives::Private(4));
const RC_NARROW: Setup = setup(Transport::Rc, Roce, Receives::Private(1));
const RC_SHARED: Setup = setup(Transport::Rc, InfiniBand, Receives::Shared(3));
const UC: Setup = setup(Transport::Uc, Roce, Receives::Private(3));
const UD: Setup = setup(Transport::Ud, InfiniBand, Receives::Private(1));
const UD_ROCE: Setup = setup(Transport::Ud, Roce, Receives::Shared(2));
const XRC: Setup = setup(Transport::Xrc, InfiniBand, Receives::Shared(1));
const DC: Setup = setup(Transport::Dc, Roce, Receives::Shared(3));
const DC_INFINIBAND: Setup = setup(Transport::Dc, InfiniBand, Receives::Shared(1));

#[test]
fn rc_in_every_last_slot_and_past_the_counters_wrap() {
    walk_the_ring(RC, 1, (1 << 16) + 1000);
}

#[test]
fn uc_in_every_last_slot() {
    walk_the_ring(UC, 2, 0);
}

#[test]
fn ud_in_every_last_slot() {
    walk_the_ring(UD, 3, 0);
    walk_the_ring(UD_ROCE, 4, 0);
}

#[test]
fn xrc_in_every_last_slot() {
    walk_the_ring(XRC, 5, 0);
}

#[test]
fn dc_in_every_last_slot() {
    walk_the_ring(DC, 6, 0);
}

const RELIABLE_FAILURES: [Status; 7] = [
    Status::Flushed,
    Status::LocalLength,
    Status::LocalProtection,
    Status::ReceiverNotReady,
    Status::RemoteAccess,
    Status::RemoteInvalidRequest,
    Status::RemoteOperation,
];

#[test]
fn rc_fails_alike() {
    for (setup, seed) in [(RC_NARROW, 7), (RC_SHARED, 8)] {
        let more = [Status::RetriesExceeded, Status::WindowBind];
        inject_faults(setup, seed, &[&RELIABLE_FAILURES[..], &more].concat());
    }
}

#[test]
fn xrc_and_dc_fail_alike() {
    inject_faults(XRC, 9, &RELIABLE_FAILURES);
    inject_faults(DC_INFINIBAND, 10, &RELIABLE_FAILURES);
}

#[test]
fn uc_and_ud_fail_alike() {
    let failures = [
        Status::Flushed,
        Status::LocalLength,
        Status::LocalProtection,
    ];
    inject_faults(UC, 11, &failures);
    inject_faults(UD_ROCE, 12, &failures);
}
