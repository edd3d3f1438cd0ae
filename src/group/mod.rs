//! Nodes that all know each other: barriers, one-sided access and a shared state table.
//!
//! A [`Group`] derefs to its [`Messenger`](crate::message::Messenger), for two-sided messages.
//!
//! ```
//! use std::time::Duration;
//! use mlx5_direct::Device;
//! use mlx5_direct::group::Group;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! mlx5_softnic::install()?; // leave this out on a host with a card
//! let patience = Duration::from_secs(60);
//! let options = Group::builder(&Device::open_first()?).row::<u64>();
//! # let mut group = if true { options.from_all_gather(Default::default(), 1, |own| Ok::<_, String>(own.to_vec()))? } else {
//! let mut group = options.from_launcher()?; // under mpirun or srun
//! # group };
//!
//! let step = 1;
//! group.push(&step);
//! group.wait_until(patience, |group| group.rows().all(|(_, theirs)| theirs >= step))?;
//! group.barrier(patience)?;
//! # Ok(()) }
//! ```

mod access;
mod barrier;
mod builder;
mod call;
mod card;
mod door;
mod gather;
mod handshake;
mod job;
mod launcher;
mod members;
mod table;

pub use builder::GroupBuilder;
pub use members::Group;
pub use table::Row;
