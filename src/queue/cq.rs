//! Completion queues: polling and sleeping.

use std::fmt;
use std::hint::spin_loop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::completion::outcome;
use super::core::CqCore;
use super::{Completion, Failed, Worker};
use crate::error::{Error, Result};
use crate::verbs::CqId;

/// The options of a [`CompletionQueue`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CqOptions {
    timestamps: bool,
    compression: bool,
}

impl CqOptions {
    /// Neither timestamps nor compression.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives each completion a [`timestamp`](Completion::timestamp) from the device's clock.
    #[must_use]
    pub fn timestamps(mut self, wanted: bool) -> Self {
        self.timestamps = wanted;
        self
    }

    /// Lets the device pack runs of receive completions, to spare the PCIe bus under load. It needs
    /// the direct path and excludes timestamps. It has been checked against source code only.
    #[must_use]
    pub fn compression(mut self, wanted: bool) -> Self {
        self.compression = wanted;
        self
    }
}

/// Where finished requests are collected.
///
/// It cannot overrun: a post that could overrun it is refused with
/// [`PostError::CompletionQueueFull`](crate::PostError::CompletionQueueFull).
pub struct CompletionQueue {
    pub(super) core: Rc<CqCore>,
}

impl CompletionQueue {
    pub(super) fn new(worker: &Worker, capacity: usize, options: CqOptions) -> Result<Self> {
        if options.compression && options.timestamps {
            return Err(Error::invalid(
                "a completion queue cannot have both compression and timestamps: a compressed run \
                 has only one stamp",
            ));
        }
        if let (true, Some(reason)) = (options.compression, worker.fallback_reason()) {
            let message = format!("compression needs the direct path, but {reason}");
            return Err(Error::unsupported(message));
        }
        let (core, context) = (&worker.core, worker.as_ref().context());
        CqCore::new(
            core,
            context,
            capacity,
            options.timestamps,
            options.compression,
        )
        .map(|core| Self { core })
    }

    /// The requests that have finished, oldest first, up to [`capacity`](Self::capacity) of them.
    /// Each that failed is an `Err`, and the poll goes on after it.
    ///
    /// It never blocks. Posting inside the loop is fine, and leaving it early loses nothing.
    #[inline(always)]
    pub fn poll(&self) -> Poll<'_> {
        self.poll_up_to(self.core.room.capacity())
    }

    /// As [`poll`](Self::poll), for at most `limit` requests.
    #[inline(always)]
    pub fn poll_up_to(&self, limit: usize) -> Poll<'_> {
        Poll {
            cq: &self.core,
            budget: limit,
        }
    }

    /// False if a poll is sure to find nothing. On the fallback, where only a poll can tell, it is
    /// always true.
    #[inline(always)]
    pub fn may_have_completions(&self) -> bool {
        self.core.source.peek().is_some()
    }

    /// How many requests can always be under way on it.
    pub fn capacity(&self) -> usize {
        self.core.room.capacity()
    }

    /// What an [`Event`](crate::Event) calls it.
    pub fn id(&self) -> CqId {
        self.core.source.id
    }

    /// Changes its capacity, and keeps what is in it. The direct path refuses.
    pub fn resize(&self, capacity: usize) -> Result<()> {
        self.core.resize(capacity)
    }

    /// Sleeps until there is something to poll, or `timeout` has passed. Tells which.
    ///
    /// What there is may be only the engine's own bookkeeping, so the poll can still come up empty.
    pub fn wait(&self, timeout: Duration) -> Result<bool> {
        self.spin_then_wait(Duration::ZERO, timeout)
    }

    /// As [`wait`](Self::wait), but spins for the first `spin` of the time.
    pub fn spin_then_wait(&self, spin: Duration, timeout: Duration) -> Result<bool> {
        let (verbs, start) = (self.core.verbs()?, Instant::now());
        while !self.core.has_entry() {
            if start.elapsed() < spin.min(timeout) {
                spin_loop();
            } else if self.arm()? && !verbs.await_wakeup(start.checked_add(timeout))? {
                return Ok(self.core.has_entry());
            }
        }
        Ok(true)
    }

    /// Makes the queue's descriptor readable at the next completion, for epoll or tokio.
    ///
    /// True means that it is safe to sleep on the descriptor. False means that there is something
    /// to poll already: poll, then arm again. Arming also clears the previous wake-up.
    pub fn arm(&self) -> Result<bool> {
        self.arm_for(false)
    }

    /// As [`arm`](Self::arm), for the next failure or [`solicited`](crate::Request::solicited) receive.
    pub fn arm_solicited(&self) -> Result<bool> {
        self.arm_for(true)
    }

    fn arm_for(&self, solicited_only: bool) -> Result<bool> {
        let source = &self.core.source;
        source.count_wakeups(self.core.verbs()?.take_wakeups()?);
        source.arm(solicited_only).map(|()| !self.core.has_entry())
    }

    /// Delays each wake-up until `count` completions have come or `delay` has passed. The device
    /// takes up to 4,095 of either, the delay in microseconds.
    pub fn moderate(&self, count: usize, delay: Duration) -> Result<()> {
        const MOST: usize = 4095;
        let microseconds = usize::try_from(delay.as_micros()).unwrap_or(usize::MAX);
        Error::check_range("the moderation count", count, 0, MOST)?;
        Error::check_range(
            "the moderation delay in microseconds",
            microseconds,
            0,
            MOST,
        )?;
        self.core
            .verbs()?
            .moderate(count as u16, microseconds as u16)
    }
}

/// The descriptor that [`arm`](CompletionQueue::arm) speaks of. Wait on it; do not read it.
impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.core.source.descriptor()
    }
}

impl AsRawFd for CompletionQueue {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("id", &self.id())
            .field("capacity", &self.capacity())
            .finish()
    }
}

/// The iterator of [`CompletionQueue::poll`].
#[must_use = "a poll takes nothing until it is iterated"]
pub struct Poll<'a> {
    cq: &'a CqCore,
    budget: usize,
}

impl Iterator for Poll<'_> {
    type Item = Result<Completion, Failed>;

    #[allow(unsafe_code)]
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<Self::Item> {
        let cq = self.cq;
        let next = cq.source.peek()?;
        self.budget = self.budget.checked_sub(1)?;
        // SAFETY: each report has just been taken from the queue.
        unsafe {
            let plain = cq.take_plain(
                &next,
                #[inline(always)]
                |report| Completion::new(report, cq.timestamp_mask),
            );
            if let Some(completion) = plain {
                return Some(Ok(completion));
            }
            crate::work::cold_path();
            Some(outcome(&cq.take_general()?, cq.timestamp_mask, |qp| {
                cq.route_of(qp)
            }))
        }
    }

    /// Compiles `each` once for every usual kind of completion.
    #[allow(unsafe_code)]
    #[inline(always)]
    fn fold<S, F: FnMut(S, Self::Item) -> S>(self, start: S, mut each: F) -> S {
        let cq = self.cq;
        cq.fold_runs(
            self.budget,
            start,
            #[inline(always)]
            |state, report| {
                // SAFETY: the report has just been taken from the queue.
                each(state, unsafe {
                    outcome(report, cq.timestamp_mask, |qp| cq.route_of(qp))
                })
            },
        )
    }
}

impl fmt::Debug for Poll<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poll").finish_non_exhaustive()
    }
}
