//! How a blocking call waits.

use std::time::{Duration, Instant};
use std::{hint, thread};

const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_micros(500);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// Spins, then yields, then sleeps for a growing part of the time that it has been idle. It cannot
/// sleep on a completion queue: a peer's write yields no completion.
pub struct Pace {
    timeout: Duration,
    /// When the wait began, and when something last happened. A call that need not wait never
    /// reads the clock.
    since: Option<(Instant, Instant)>,
}

impl Pace {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            since: None,
        }
    }

    /// The time that is left. It runs from the first call of this or of `pause`.
    pub fn left(&mut self) -> Duration {
        let now = Instant::now();
        let (start, _) = self.since.get_or_insert((now, now));
        self.timeout.saturating_sub(now - *start)
    }

    /// Pauses unless `busy`. False once the time is up.
    pub fn pause(&mut self, busy: bool) -> bool {
        let now = Instant::now();
        let (start, active) = self.since.get_or_insert((now, now));
        let left = self.timeout.saturating_sub(now - *start);
        match now - *active {
            _ if left.is_zero() => return false,
            _ if busy => *active = now,
            idle if idle < SPIN => hint::spin_loop(),
            idle if idle < YIELD => thread::yield_now(),
            idle => thread::sleep((idle / 16).min(LONGEST_SLEEP).min(left)),
        }
        true
    }
}
