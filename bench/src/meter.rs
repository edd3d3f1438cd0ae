//! The measured region, as a clock and callgrind each see it.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::{Duration, Instant};

/// Collects the time of each loop that it is given.
#[derive(Default)]
pub struct Meter {
    samples: Vec<Duration>,
}

/// callgrind counts inside this function only.
#[unsafe(no_mangle)]
#[inline(never)]
fn mlx5_bench_counted(body: &mut dyn FnMut()) {
    black_box(body)();
    // Keeps the call from becoming a jump, which callgrind would not see return.
    black_box(());
}

/// callgrind writes its count out, and starts again, after this function.
#[unsafe(no_mangle)]
#[inline(never)]
fn mlx5_bench_cut(meter: &mut Meter) -> Vec<Duration> {
    std::mem::take(&mut black_box(meter).samples)
}

impl Meter {
    /// The options that make callgrind write one count for each [`take`](Self::take).
    pub const CALLGRIND_OPTIONS: [&str; 2] = [
        "--toggle-collect=mlx5_bench_counted",
        "--dump-after=mlx5_bench_cut",
    ];

    /// Runs `body` once, as the measured region.
    pub fn measure<R>(&mut self, body: impl FnOnce() -> R) -> R {
        let (mut body, mut outcome) = (Some(body), None);
        let mut once = || outcome = body.take().map(|body| body());
        let start = Instant::now();
        mlx5_bench_counted(&mut once);
        self.samples.push(start.elapsed());
        outcome.expect("the body has run")
    }

    /// The times since the last call.
    pub fn take(&mut self) -> Vec<Duration> {
        mlx5_bench_cut(self)
    }
}
