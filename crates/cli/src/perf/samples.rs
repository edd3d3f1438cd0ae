//! What one lane of the initiator measured.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use hdrhistogram::Histogram;

use super::plan::Protocol;

/// An hour, in nanoseconds.
const LONGEST_LATENCY: u64 = 3_600_000_000_000;

#[derive(Default)]
pub struct Samples {
    /// In nanoseconds.
    pub latency: Option<Histogram<u64>>,
    pub streaming: Option<Range<Instant>>,
    pub inline: bool,
    /// Those that carried the messages of `perf message`.
    pub protocols: Vec<Protocol>,
}

pub fn latency_histogram() -> Result<Histogram<u64>> {
    Ok(Histogram::new_with_bounds(1, LONGEST_LATENCY, 3)?)
}
