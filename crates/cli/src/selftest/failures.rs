//! Scenarios in which a request must fail, with the right status.

use anyhow::Result;
use mlx5_direct::{
    ConnectOptions, Operation, QpAttributes, QpState, Region, RemoteAddress, RemoteKey, RemoteRead,
    RemoteWrite, Request, Status,
};

use super::Scenario;
use super::rig::{Pair, Rig};

pub const SCENARIOS: &[(&str, Scenario)] = &[
    ("failure: wrong key, then a reset", wrong_key),
    ("failure: past the region's end", out_of_bounds),
    ("failure: no right to write", read_only),
    ("failure: receive too small", receive_too_small),
    ("failure: no receive posted", receiver_not_ready),
    ("failure: peer gone", peer_gone),
    ("failure: receives flushed", flushed_receives),
];

/// An unsignalled request reports its failure too, and those behind it are flushed.
fn wrong_key(rig: &mut Rig) -> Result<()> {
    let Pair {
        mut a, mut b, a_cq, ..
    } = rig.pair()?;
    let region: Region<RemoteWrite> = Region::new(rig.device, 64)?;
    let right = region.remote().start();
    let wrong = RemoteAddress::new(right.address(), RemoteKey::new(right.key().get() ^ 0x55));
    let mut batch = a.batch();
    batch.post(Request::write(b"wrong", wrong).id(1))?;
    batch.write(rig.pool.copy_of(b"behind")?, right, 2)?;
    batch.ring();
    rig.failed(&a_cq, Status::RemoteAccess, 1)?;
    rig.failed(&a_cq, Status::Flushed, 2)?;
    rig.holds(&region, 0, &[0; 64])?;

    a.reset()?;
    b.reset()?;
    a.connect(&b.endpoint())?;
    b.connect(&a.endpoint())?;
    a.write(rig.pool.copy_of(b"again")?, right, 3)?;
    rig.done(&a_cq, Operation::Write, 3)?;
    rig.holds(&region, 0, b"again")
}

fn out_of_bounds(rig: &mut Rig) -> Result<()> {
    let mut pair = rig.pair()?;
    let region: Region<RemoteWrite> = Region::new(rig.device, 64)?;
    pair.a
        .read(rig.pool.take_len(65)?, region.remote().start(), 1)?;
    rig.failed(&pair.a_cq, Status::RemoteAccess, 1)
}

fn read_only(rig: &mut Rig) -> Result<()> {
    let mut pair = rig.pair()?;
    let region: Region<RemoteRead> = Region::new(rig.device, 64)?;
    pair.a
        .write(rig.pool.copy_of(b"no")?, region.remote().start(), 1)?;
    rig.failed(&pair.a_cq, Status::RemoteAccess, 1)
}

fn receive_too_small(rig: &mut Rig) -> Result<()> {
    let mut pair = rig.pair()?;
    let region: Region<RemoteWrite> = Region::new(rig.device, 256)?;
    pair.b.receive(region.slice(0..100)?, 1)?;
    pair.a.send(rig.pool.take_len(200)?, 2)?;
    if rig.device.info().is_mlx5 {
        rig.failed(&pair.b_cq, Status::LocalLength, 1)?;
        rig.failed(&pair.a_cq, Status::RemoteInvalidRequest, 2)?;
    } else {
        // Soft-RoCE's statuses for this depend on the kernel.
        rig.failed_somehow(&pair.b_cq, 1)?;
        rig.failed_somehow(&pair.a_cq, 2)?;
    }
    rig.holds(&region, 100, &[0; 156])
}

fn receiver_not_ready(rig: &mut Rig) -> Result<()> {
    let impatient = ConnectOptions::new().rnr_retries(1);
    let mut pair = rig.pair_with(|qp| qp.connect_options(impatient))?;
    pair.a.send(rig.pool.copy_of(b"anyone?")?, 1)?;
    rig.failed(&pair.a_cq, Status::ReceiverNotReady, 1)
}

fn peer_gone(rig: &mut Rig) -> Result<()> {
    let impatient = ConnectOptions::new().timeout(12).retries(1);
    let mut pair = rig.pair_with(|qp| qp.connect_options(impatient))?;
    pair.b.reset()?;
    pair.a.send(rig.pool.copy_of(b"anyone?")?, 1)?;
    rig.failed(&pair.a_cq, Status::RetriesExceeded, 1)
}

fn flushed_receives(rig: &mut Rig) -> Result<()> {
    let mut pair = rig.pair()?;
    for id in 0..3 {
        pair.b.receive(rig.pool.take()?, id)?;
    }
    pair.b.modify(&QpAttributes::to(QpState::Error))?;
    (0..3).try_for_each(|id| rig.failed(&pair.b_cq, Status::Flushed, id))
}
