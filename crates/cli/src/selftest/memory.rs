//! Scenarios for the kinds of memory.

use anyhow::Result;
use mlx5_direct::{
    Access, DeviceMemory, MemoryOptions, Operation, Region, RemoteWrite, Request, Status,
    WindowKind, Windowed,
};

use super::Scenario;
use super::rig::{Rig, equal, require, same_bytes};

pub const SCENARIOS: &[(&str, Scenario)] = &[
    ("window of type 1", |rig| {
        window(rig, WindowKind::Type1, false)
    }),
    ("window of type 2", |rig| {
        window(rig, WindowKind::Type2, false)
    }),
    ("send with invalidate", |rig| {
        window(rig, WindowKind::Type2, true)
    }),
    ("device memory", device_memory),
    ("on-demand paging", on_demand),
    ("relaxed ordering", |rig| {
        round_trip(rig, MemoryOptions::new().relaxed_ordering(true))
    }),
];

/// A write works while the window is bound, and fails once it has been taken back.
fn window(rig: &mut Rig, kind: WindowKind, by_the_peer: bool) -> Result<()> {
    require(
        rig.device.info().has_windows,
        "the device has no memory windows",
    )?;
    let (mut pair, message) = (rig.pair()?, rig.bytes(100));
    let region: Region<Windowed> = Region::new(rig.device, 4096)?;
    let mut window = region.window(kind)?;
    let granted = pair
        .b
        .bind(&mut window, 200..300, Access::REMOTE_WRITE, 1)?;
    rig.done(&pair.b_cq, Operation::Bind, 1)?;
    pair.a
        .write(rig.pool.copy_of(&message)?, granted.start(), 2)?;
    rig.done(&pair.a_cq, Operation::Write, 2)?;
    rig.holds(&region, 200, &message)?;

    if by_the_peer {
        let key = granted.start().key();
        pair.b.receive(rig.pool.take()?, 3)?;
        pair.a
            .post(Request::send_and_invalidate(rig.pool.copy_of(b"done")?, key).id(4))?;
        rig.done(&pair.a_cq, Operation::Send, 4)?;
        let done = rig.done(&pair.b_cq, Operation::Receive, 3)?;
        equal("the invalidated key", done.invalidated_key(), Some(key))?;
    } else {
        pair.b.invalidate(&mut window, 3)?;
        rig.done(&pair.b_cq, Operation::Invalidate, 3)?;
    }
    pair.a
        .write(rig.pool.copy_of(b"too late")?, granted.start(), 5)?;
    rig.failed(&pair.a_cq, Status::RemoteAccess, 5)?;
    rig.holds(&region, 200, &message)
}

/// Each message is sent right after it is staged, which a missing barrier would show.
fn device_memory(rig: &mut Rig) -> Result<()> {
    require(
        rig.device.info().device_memory_bytes > 0,
        "the device has no memory of its own",
    )?;
    let mut pair = rig.pair()?;
    let mut memory = DeviceMemory::with_access(rig.device, 256, Access::REMOTE_WRITE)?;
    for len in (1..=256).step_by(15) {
        let message = rig.bytes(len);
        pair.b.receive(rig.pool.take()?, 1)?;
        pair.a.send(memory.stage(&message)?, 2)?;
        rig.done(&pair.a_cq, Operation::Send, 2)?;
        rig.received(&pair.b_cq, 1, &message)?;
    }
    let (message, mut found) = (rig.bytes(64), [0; 64]);
    pair.a
        .write(rig.pool.copy_of(&message)?, memory.remote().start(), 3)?;
    rig.done(&pair.a_cq, Operation::Write, 3)?;
    memory.read(0, &mut found)?;
    same_bytes(&found, &message)
}

fn on_demand(rig: &mut Rig) -> Result<()> {
    require(
        rig.device.info().has_on_demand_paging,
        "the device has no on-demand paging",
    )?;
    round_trip(rig, MemoryOptions::new().on_demand(true))
}

/// Writes across a page boundary, and reads it back to another place.
fn round_trip(rig: &mut Rig, options: MemoryOptions) -> Result<()> {
    let (mut pair, message) = (rig.pair()?, rig.bytes(300));
    let region: Region<RemoteWrite> = Region::with_options(rig.device, 1 << 16, options)?;
    let place = region.remote().start().offset(4000);
    pair.a.write(rig.pool.copy_of(&message)?, place, 1)?;
    rig.done(&pair.a_cq, Operation::Write, 1)?;
    pair.a.read(region.slice(40_000..40_300)?, place, 2)?;
    rig.done(&pair.a_cq, Operation::Read, 2)?;
    rig.holds(&region, 40_000, &message)
}
