//! What a post and a poll cost on the stepped soft NIC, whose own work is never measured.
//!
//! A [`Case`] is one operation through one [`Implementation`]. It runs in rounds: each sets the
//! queues up, hands a [`Meter`] a loop of [`ROUND`] operations, and checks that they were done.

mod engine;
mod meter;
mod peer;

use std::fmt;

use anyhow::Result;
use mlx5_softnic::{Link, PortConfig, SoftDevice};
use serde::{Deserialize, Serialize};

pub use engine::sweeps;
pub use meter::Meter;

/// Operations in one measured loop.
pub const ROUND: usize = 256;

/// A way to post and poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Implementation {
    /// The engine's `unsafe` tier on the direct path.
    Raw,
    /// The engine's safe tier on the direct path.
    Safe,
    /// The engine's `unsafe` tier on the fallback.
    Fallback,
    /// The native C API, called from C through the shared library.
    C,
    /// The C API's look-alikes, under the code of `Verbs`.
    CIbv,
    /// libmlx5 through `ibv_post_send` and `ibv_poll_cq`.
    Verbs,
    /// libmlx5 through `ibv_wr_*` and extended polling.
    VerbsWr,
    /// UCX's `rc_mlx5`.
    Ucx,
}

impl Implementation {
    /// Whether it is this project's.
    pub fn is_engine(self) -> bool {
        matches!(
            self,
            Self::Raw | Self::Safe | Self::Fallback | Self::C | Self::CIbv
        )
    }

    /// Its cases. Those of UCX and of the C API come from libraries that `scripts/compare` builds.
    pub fn cases(self) -> Result<Vec<Case>> {
        match self {
            Self::Raw | Self::Safe | Self::Fallback => Ok(engine::cases(self)),
            _ => peer::cases(self),
        }
    }
}

impl fmt::Display for Implementation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self).ok_or(fmt::Error)?;
        f.pad(value.get_name())
    }
}

type Round = Box<dyn FnMut(&mut Meter) -> Result<()>>;
type Start = Box<dyn Fn(&str) -> Result<Round>>;

/// An operation through an implementation.
pub struct Case {
    /// The operation's name. One that begins with `frame_` runs on Ethernet.
    pub op: String,
    start: Start,
}

impl Case {
    fn new(op: impl Into<String>, start: impl Fn(&str) -> Result<Round> + 'static) -> Self {
        Self {
            op: op.into(),
            start: Box::new(start),
        }
    }

    /// Makes its queues, on a device of its own.
    pub fn start(&self) -> Result<Running> {
        let link = if self.op.starts_with("frame_") {
            Link::Roce
        } else {
            Link::InfiniBand
        };
        let device = SoftDevice::builder()
            .port(PortConfig::new(link))
            .stepped()
            .plug()?;
        let round = (self.start)(device.name())?;
        Ok(Running { round, device })
    }
}

/// A [`Case`] with its queues.
pub struct Running {
    round: Round,
    device: SoftDevice,
}

impl Running {
    /// Runs one round, and fails if its work was not done or broke a rule of the device.
    pub fn round(&mut self, meter: &mut Meter) -> Result<()> {
        (self.round)(meter)?;
        let broken = self.device.take_violations();
        anyhow::ensure!(broken.is_empty(), "the soft NIC reports {broken:?}");
        Ok(())
    }
}

/// Lets 10,000 queue pairs past `ulimit -l`.
///
/// # Safety
/// The process has one thread.
#[allow(unsafe_code)]
pub unsafe fn lift_memory_limit() {
    // SAFETY: no other thread can be reading the environment.
    unsafe { std::env::set_var("MLX5_SOFTNIC_MEMLOCK", "off") };
}
