//! The clock that stamps completions.

use std::fmt;
use std::sync::Arc;

use super::context::Context;
use super::handle::check;
use crate::error::{Error, Result};
use crate::sys;

/// A reading of a device's cycle counter. [`Clock`] turns it into nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// Wraps a raw count of device cycles.
    #[inline(always)]
    pub const fn new(cycles: u64) -> Self {
        Self(cycles)
    }

    /// The raw count of device cycles.
    #[inline(always)]
    pub const fn cycles(self) -> u64 {
        self.0
    }
}

/// A device's clock.
#[derive(Clone)]
pub struct Clock {
    context: Arc<Context>,
    has_calibration: bool,
}

impl Clock {
    pub(super) fn new(context: Arc<Context>) -> Result<Self> {
        let has_calibration = calibration(&context).is_some();
        if !has_calibration && context.info.clock_khz == 0 {
            let message = format!("{} has no timestamp clock", context.name());
            return Err(Error::unsupported(message));
        }
        Ok(Self {
            context,
            has_calibration,
        })
    }

    /// Whether [`nanoseconds`](Self::nanoseconds) gives the time of the device's PTP clock. If not,
    /// it counts from when the device started.
    pub fn is_wall_clock(&self) -> bool {
        self.has_calibration
    }

    /// Converts a timestamp, with no system call.
    ///
    /// The counter wraps, so convert a stamp within seconds of taking it.
    pub fn nanoseconds(&self, timestamp: Timestamp) -> u64 {
        match calibration(&self.context) {
            // SAFETY: the function only computes on `info`.
            Some(mut info) => unsafe { sys::mlx5dv_ts_to_ns(&mut info, timestamp.0) },
            None => {
                let khz = u128::from(self.context.info.clock_khz.max(1));
                (u128::from(timestamp.0) * 1_000_000 / khz) as u64
            }
        }
    }

    /// Reads the device's counter.
    pub fn now(&self) -> Result<Timestamp> {
        let mut values = sys::ibv_values_ex {
            comp_mask: sys::IBV_VALUES_MASK_RAW_CLOCK,
            ..Default::default()
        };
        // SAFETY: the context is open, and `values` is a valid place for the answer.
        let code = unsafe { sys::ibv_query_rt_values_ex(self.context.as_ptr(), &mut values) };
        check(code, "ibv_query_rt_values_ex")?;
        let clock = values.raw_clock;
        let whole = (clock.tv_sec as u64).wrapping_mul(1_000_000_000);
        Ok(Timestamp(whole.wrapping_add(clock.tv_nsec as u64)))
    }
}

/// The kernel's latest calibration, from the page that it shares with libmlx5.
fn calibration(context: &Context) -> Option<sys::mlx5dv_clock_info> {
    let mut info = sys::mlx5dv_clock_info::default();
    // SAFETY: the context is an open mlx5 one, and `info` is a valid place for the answer.
    (context.info.is_mlx5
        && unsafe { sys::mlx5dv_get_clock_info(context.as_ptr(), &mut info) } == 0)
        .then_some(info)
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clock").field(&self.context.name()).finish()
    }
}
