//! What the lanes of one side share.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, ensure};
use crossbeam_utils::CachePadded;

pub struct Crew {
    dismissed: AtomicBool,
    /// How many times a lane has come to a starting line.
    arrivals: AtomicUsize,
    requests_done: Vec<CachePadded<AtomicU64>>,
}

impl Crew {
    pub fn new(lanes: usize) -> Self {
        Self {
            dismissed: AtomicBool::new(false),
            arrivals: AtomicUsize::new(0),
            requests_done: (0..lanes).map(|_| CachePadded::default()).collect(),
        }
    }

    pub fn dismiss(&self) {
        self.dismissed.store(true, Relaxed);
    }

    #[inline]
    pub fn check_wanted(&self) -> Result<()> {
        ensure!(!self.dismissed.load(Relaxed), "the run was called off");
        Ok(())
    }

    /// Calls `idle` until every lane has come here, so that all measure at the same time.
    pub fn line_up(&self, mut idle: impl FnMut() -> Result<()>) -> Result<()> {
        let everyone =
            (self.arrivals.fetch_add(1, Relaxed) + 1).next_multiple_of(self.requests_done.len());
        while self.arrivals.load(Relaxed) < everyone {
            idle()?;
        }
        Ok(())
    }

    #[inline]
    pub fn set_progress(&self, lane: usize, requests: u64) {
        self.requests_done[lane].store(requests, Relaxed);
    }

    pub fn progress(&self) -> u64 {
        let lanes = self.requests_done.iter();
        lanes.map(|done| done.load(Relaxed)).sum()
    }
}
