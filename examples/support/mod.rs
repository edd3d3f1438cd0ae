//! What the examples share.

#![allow(dead_code, reason = "no example needs all of it")]

use std::error::Error;
use std::time::Duration;

use mlx5_direct::{Completion, CompletionQueue, Device};

/// The device that the first argument names, or else the soft NIC. Under test it is the latter.
pub fn open_device() -> Result<Device, Box<dyn Error>> {
    if let Some(name) = std::env::args().nth(1).filter(|_| !cfg!(test)) {
        return Ok(Device::open(&name)?);
    }
    mlx5_softnic::install()?;
    Ok(Device::open_first()?)
}

/// Sleeps until the next completion. A program that wants the lowest latency spins on `poll`.
pub fn next(cq: &CompletionQueue) -> Result<Completion, Box<dyn Error>> {
    loop {
        if let Some(done) = cq.poll().next() {
            return Ok(done?);
        }
        if !cq.wait(Duration::from_secs(30))? {
            return Err("nothing completed in 30 seconds".into());
        }
    }
}
