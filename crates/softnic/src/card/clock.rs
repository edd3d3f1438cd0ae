//! The free-running core clock, and the page that converts its cycles to wall-clock time.

use std::{
    sync::atomic::Ordering::{Relaxed, SeqCst},
    time::{Duration, Instant, SystemTime},
};

use crate::{
    abi::{MLX5_IB_CLOCK_INFO_KERNEL_UPDATING, Plain, mlx5_ib_clock_info},
    memory::Memory,
};

pub const CLOCK_KHZ: u64 = 156_250;
const SHIFT: u32 = 23;
const MULTIPLIER: u32 = ((1_000_000 << SHIFT) / CLOCK_KHZ) as u32;
/// The driver's cycle counter is 41 bits wide.
const MASK: u64 = (1 << 41) - 1;
const REFRESH_CYCLES: u64 = CLOCK_KHZ * 1000;
/// Well within the half hour after which `mlx5dv_ts_to_ns` overflows.
const INFO_LIFETIME: Duration = Duration::from_secs(600);

pub struct Clock {
    started: Instant,
    started_on_wall: Duration,
    pub now: Instant,
    pub cycles: u64,
}

impl Clock {
    pub fn new() -> Self {
        let started_on_wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let started = Instant::now();
        Self {
            started,
            started_on_wall,
            now: started,
            cycles: 0,
        }
    }

    pub fn tick(&mut self) {
        self.now = Instant::now();
        self.cycles =
            ((self.now - self.started).as_nanos() * u128::from(CLOCK_KHZ) / 1_000_000) as u64;
    }

    /// Shows the time in one context's pages.
    pub fn show(&self, counter: &Memory, info: &Memory) {
        let before = u64::from_be(counter.word64(0).swap(self.cycles.to_be(), SeqCst));
        let sequence = info.word32(0).load(Relaxed);
        if sequence != 0 && before / REFRESH_CYCLES == self.cycles / REFRESH_CYCLES {
            return;
        }
        let fresh = mlx5_ib_clock_info {
            nsec: (self.started_on_wall + (self.now - self.started)).as_nanos() as u64,
            cycles: self.cycles & MASK,
            mult: MULTIPLIER,
            shift: SHIFT,
            mask: MASK,
            overflow_period: INFO_LIFETIME.as_nanos() as u64,
            ..Default::default()
        };
        info.word32(0)
            .store(sequence | MLX5_IB_CLOCK_INFO_KERNEL_UPDATING, SeqCst);
        info.write(8, &fresh.as_bytes()[8..]);
        info.word32(0).store(
            (sequence | MLX5_IB_CLOCK_INFO_KERNEL_UPDATING).wrapping_add(1),
            SeqCst,
        );
    }
}
