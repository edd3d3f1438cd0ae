//! Completion queues: making them, and sleeping on them. Polling is in `completion`.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::Duration;

use mlx5_direct::{CompletionQueue, CqOptions};

use self::m5d_cq_flag::*;
use crate::boundary::{
    address_of, call, check_flags, count, create, lend, release, share, take_back,
};
use crate::interop::CQS;
use crate::sys::ibv_cq;
use crate::worker::m5d_worker;

/// Where finished requests are collected. A native post that could overrun it is refused.
pub struct m5d_cq {
    pub(crate) queue: CompletionQueue,
    pub(crate) worker: Rc<m5d_worker>,
}

impl m5d_cq {
    pub(crate) fn new(queue: CompletionQueue, worker: Rc<m5d_worker>) -> Rc<Self> {
        let counted = Rc::new(Self { queue, worker });
        CQS.insert(counted.object(), address_of(&counted));
        counted
    }

    pub(crate) fn object(&self) -> *mut ibv_cq {
        self.queue.as_raw::<c_void>().cast()
    }
}

impl Drop for m5d_cq {
    fn drop(&mut self) {
        CQS.remove(self.object());
    }
}

/// The bits of m5d_cq_create's `flags`.
#[repr(C)]
pub enum m5d_cq_flag {
    /// Gives each completion a timestamp from the device's clock.
    M5D_CQ_TIMESTAMPS = 1,
    /// Lets the device pack runs of receive completions. It needs the direct path and no timestamps.
    M5D_CQ_COMPRESSION = 2,
}

/// Makes a completion queue with room for `capacity` requests, summed over the queues that use it.
/// Posts are quickest with 32 or more for each of those. `flags` has bits of m5d_cq_flag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_cq_create(
    worker: *mut m5d_worker,
    capacity: u32,
    flags: u32,
    out: Option<&mut MaybeUninit<*mut m5d_cq>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let worker = unsafe { share(worker) };
        let worker = need!(worker);
        let (timestamps, compression) = (M5D_CQ_TIMESTAMPS as u32, M5D_CQ_COMPRESSION as u32);
        check_flags(flags, timestamps | compression, "flags")?;
        let options = CqOptions::new()
            .timestamps(flags & timestamps != 0)
            .compression(flags & compression != 0);
        let queue = worker
            .worker
            .completion_queue_with(capacity as usize, options)?;
        lend(m5d_cq::new(queue, worker))
    })
}

/// Gives up the handle. The queue lives on while a queue pair or a shared queue uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_cq_release(cq: *mut m5d_cq) -> c_int {
    // SAFETY: the header's contract.
    release(unsafe { take_back(cq) }, "cq")
}

/// Spins for `spin_ns` and then sleeps, until there is something to poll. Returns 1, or 0 once
/// `timeout_ns` has passed, or a code. What there is may be the engine's own bookkeeping, so the
/// poll can still find nothing.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_cq_wait(cq: Option<&m5d_cq>, spin_ns: u64, timeout_ns: u64) -> c_int {
    let (spin, timeout) = (
        Duration::from_nanos(spin_ns),
        Duration::from_nanos(timeout_ns),
    );
    count(|| Ok(need!(cq).queue.spin_then_wait(spin, timeout)?.into()))
}

/// Clears the queue's descriptor, and has the next completion make it readable; with
/// `solicited_only`, the next failure or M5D_SOLICITED message. Returns 1 if it is safe to sleep on
/// the descriptor, or 0 if there is something to poll already, or a code.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_cq_arm(cq: Option<&m5d_cq>, solicited_only: c_int) -> c_int {
    count(|| {
        let queue = &need!(cq).queue;
        Ok(if solicited_only == 0 {
            queue.arm()
        } else {
            queue.arm_solicited()
        }?
        .into())
    })
}

/// Returns the descriptor that m5d_cq_arm speaks of, for epoll, or a code. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_cq_fd(cq: Option<&m5d_cq>) -> c_int {
    count(|| Ok(need!(cq).queue.as_raw_fd()))
}

/// Delays each wake-up until `completions` have come or `delay_us` has passed; up to 4,095 of either.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_cq_moderate(cq: Option<&m5d_cq>, completions: u32, delay_us: u32) -> c_int {
    let delay = Duration::from_micros(delay_us.into());
    call(|| Ok(need!(cq).queue.moderate(completions as usize, delay)?))
}
