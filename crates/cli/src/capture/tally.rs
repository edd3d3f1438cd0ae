//! The counts and rates that `capture` shows.

use std::time::{Duration, Instant};

use mlx5_direct::packet::Receiver;

use crate::output;

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct Totals {
    frames: u64,
    bytes: u64,
}

pub struct Tally {
    totals: Totals,
    started: Instant,
    shown: (Instant, Totals),
}

impl Tally {
    pub fn new() -> Self {
        let (started, totals) = (Instant::now(), Totals::default());
        Self {
            totals,
            started,
            shown: (started, totals),
        }
    }

    pub fn add(&mut self, frame_len: usize) {
        self.totals.frames += 1;
        self.totals.bytes += frame_len as u64;
    }

    pub fn frames(&self) -> u64 {
        self.totals.frames
    }

    /// Once a second: the totals, and the rates since the previous line.
    pub fn progress(&mut self, receiver: &Receiver) -> Option<String> {
        let (then, before) = self.shown;
        if then.elapsed() < INTERVAL {
            return None;
        }
        self.shown = (Instant::now(), self.totals);
        let (seconds, line) = (
            self.started.elapsed().as_secs(),
            self.describe(receiver, then, before),
        );
        Some(format!("{seconds:>5} s  {line}"))
    }

    pub fn summary(&self, receiver: &Receiver) -> String {
        let line = self.describe(receiver, self.started, Totals::default());
        format!("Received {line}")
    }

    fn describe(&self, receiver: &Receiver, then: Instant, before: Totals) -> String {
        let per_second = |count: u64| count as f64 / then.elapsed().as_secs_f64();
        let dropped = match receiver.dropped() {
            Ok(count) => format!("{} dropped", output::count(count)),
            Err(_) => "the device does not count drops".to_owned(),
        };
        let oversized = match receiver.oversized() {
            0 => String::new(),
            count => format!(", {} too long for the MTU", output::count(count)),
        };
        format!(
            "{}, {}; {} frames/s, {}; {dropped}{oversized}",
            frames(self.totals.frames),
            output::bytes(self.totals.bytes),
            output::count(per_second(self.totals.frames - before.frames).round() as u64),
            output::bit_rate(per_second(self.totals.bytes - before.bytes)),
        )
    }
}

pub fn frames(count: u64) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} frame{ending}", output::count(count))
}
