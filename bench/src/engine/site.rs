//! What every rig stands on: a worker, its completion queues and a region to write to.

use std::hint::black_box;

use anyhow::{Result, ensure};
use mlx5_direct::{CompletionQueue, Device, Path, Region, RemoteAddress, RemoteWrite, Worker};

use crate::ROUND;

/// The longest payload of any case.
pub const LONGEST: usize = 220;
/// Every byte of every payload.
pub const PATTERN: u8 = 0xa5;
/// The ids of a round, which count from zero.
pub const ID_SUM: u64 = (ROUND * (ROUND - 1) / 2) as u64;

pub struct Site {
    pub device: Device,
    pub worker: Worker,
    pub sends: CompletionQueue,
    pub receives: CompletionQueue,
    target: Region<RemoteWrite>,
}

impl Site {
    pub fn open(device: &str, path: Path) -> Result<Self> {
        let device = Device::open(device)?;
        let worker = Worker::builder(&device).path(path).build()?;
        Ok(Self {
            sends: worker.completion_queue(ROUND)?,
            receives: worker.completion_queue(ROUND)?,
            target: Region::new(&worker, ROUND * LONGEST)?,
            worker,
            device,
        })
    }

    pub fn target(&self) -> RemoteAddress {
        black_box(self.target.remote().start())
    }

    /// Checks that a round has written `len` bytes at each multiple of `len`, and wipes them.
    pub fn check_written(&self, len: usize) -> Result<()> {
        let mut bytes: Vec<u8> = vec![0; ROUND * len];
        self.target.read(0, &mut bytes)?;
        ensure!(
            bytes.iter().all(|&byte| byte == PATTERN),
            "a write did not land"
        );
        bytes.fill(0);
        Ok(self.target.write(0, &bytes)?)
    }

    /// Runs the device, and checks that a round of requests without buffers has completed.
    pub fn complete_inline(&self) -> Result<()> {
        run_device();
        let mut sum: u64 = 0;
        for done in self.sends.poll() {
            sum += done?.id();
        }
        check_ids(sum, 0)
    }
}

pub fn run_device() {
    while mlx5_softnic::step() > 0 {}
}

pub fn check_ids(sum: u64, added_to_each: usize) -> Result<()> {
    let expected = ID_SUM + (ROUND * added_to_each) as u64;
    ensure!(
        sum == expected,
        "the completions add up to {sum}, not {expected}"
    );
    Ok(())
}
