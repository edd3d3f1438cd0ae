//! A software ConnectX that runs under the stock libibverbs and libmlx5.
//!
//! It stands where the kernel and the card would be, so a program cannot tell it from a card and
//! needs no change to use it. There are three ways to start it:
//!
//! - `LD_PRELOAD=libmlx5_softnic.so COMMAND` gives any program the device `mlx5_0`.
//! - [`install`] does the same for a Rust program that links this crate.
//! - [`SoftDevice`] plugs one more device, for one test to configure, step and inspect.
//!
//! ```
//! use mlx5_softnic::{Link, PortConfig, SoftDevice};
//!
//! let device = SoftDevice::builder().port(PortConfig::new(Link::Roce)).stepped().plug()?;
//! // Open `device.name()` with libibverbs, post work, and then:
//! device.step();
//! assert_eq!(device.live_objects().total(), 0);
//! # Ok::<(), mlx5_softnic::Error>(())
//! ```
//!
//! Start it before the first verbs call: libibverbs decides once where to look for devices.
//! From then on the process sees soft devices only.

mod abi;
mod card;
mod config;
mod device;
mod environment;
mod error;
mod fabric;
mod faults;
mod hooks;
mod host;
mod ids;
mod kernel;
mod lease;
mod memlock;
mod memory;
mod replay;
mod soft_device;
mod sysfs;
mod violation;

pub use config::{GidKind, Link, PortConfig};
pub use error::Error;
pub use faults::Faults;
pub use kernel::LiveObjects;
pub use replay::{ReplayError, ReplayStatus};
pub use soft_device::{SoftDevice, SoftDeviceBuilder};
pub use violation::{Rule, Violation};

/// Plugs `mlx5_0`, configured by the variables below, and hides the host's real devices.
///
/// Any thread may call it, any number of times. Only the first call that succeeds reads them.
///
/// | `MLX5_SOFTNIC_…` | Values | Like |
/// |---|---|---|
/// | `LINK` | `ib` (default), `roce` | [`PortConfig::new`] |
/// | `FABRIC` | a directory; by default one per user | [`SoftDeviceBuilder::fabric`] |
/// | `STEPPED` | `on`, `off` (default) | [`SoftDeviceBuilder::stepped`] |
/// | `REQUIRE_NET_RAW` | `on`, `off` (default) | [`SoftDeviceBuilder::require_net_raw`] |
/// | `REPLAY` | a capture file | [`SoftDeviceBuilder::replay`] |
/// | `FAULTS` | such as `seed=7,loss=0.01` | the methods of [`Faults`] |
///
/// `MLX5_SOFTNIC_DEVICES=N` plugs up to 16 such devices, of which only the first replays.
/// `MLX5_SOFTNIC_MEMLOCK=off` stops counting pinned pages against `ulimit -l`. It is the only one
/// that also applies to a [`SoftDevice`].
///
/// These devices print each [`Violation`] to standard error.
///
/// # Errors
///
/// A variable has a bad value, a directory or a capture file cannot be used, a limit of the process
/// is too low, or libibverbs has already been called.
pub fn install() -> Result<(), Error> {
    host::activate()?;
    host::plug_default()
}

/// How far `mlx5_0` has come with `MLX5_SOFTNIC_REPLAY`, if it is installed and has a file.
///
/// The completions of all the frames that it counts are already in their CQs.
pub fn replay_status() -> Option<ReplayStatus> {
    host::default_device()?.lock().card.replay_status()
}

/// Steps every stepped device, and returns the sum of what [`SoftDevice::step`] would.
///
/// C programs call it as `size_t mlx5_softnic_step(void)`.
pub fn step() -> usize {
    host::stepped_devices()
        .iter()
        .map(|device| device.step())
        .sum()
}
