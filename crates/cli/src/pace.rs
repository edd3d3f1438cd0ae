//! What a thread does between polls that find nothing.

use std::num::NonZero;
use std::time::{Duration, Instant};
use std::{hint, thread};

/// On a card, reading the clock at every poll would show in the latency.
const SPINS_PER_CLOCK_READ: u32 = 4096;
const NAP: Duration = Duration::from_micros(10);

/// Spins on a card. On the soft NIC it sleeps, since the NIC's own thread needs the core.
pub struct Pace {
    sleeps: bool,
    spins: u32,
    idle_since: Option<Instant>,
}

impl Pace {
    pub fn new(sleeps: bool) -> Self {
        if sleeps {
            // Without this a nap lasts 50 µs longer, which is slower but no less correct.
            let _ = rustix::thread::set_current_timer_slack(NonZero::new(1000));
        }
        Self {
            sleeps,
            spins: 0,
            idle_since: None,
        }
    }

    #[inline]
    pub fn progressed(&mut self) {
        (self.spins, self.idle_since) = (0, None);
    }

    /// Pauses. Now and then it tells how long there has been no progress.
    #[inline]
    pub fn idle(&mut self) -> Option<Duration> {
        self.spins = self.spins.wrapping_add(1);
        if self.sleeps {
            thread::sleep(NAP);
        } else if !self.spins.is_multiple_of(SPINS_PER_CLOCK_READ) {
            hint::spin_loop();
            return None;
        }
        Some(self.idle_since.get_or_insert_with(Instant::now).elapsed())
    }
}
