//! Tagged messages of any size between ranks.
//!
//! A [`Messenger`] belongs to one thread and has a channel to each of its peers. Messages from one
//! peer are received in the order in which they were sent. A tag travels with each; it selects
//! nothing. A [`Group`](crate::group::Group) connects the messengers of a whole job.
//!
//! ```
//! use std::time::Duration;
//! use mlx5_direct::Device;
//! use mlx5_direct::message::{ANY, Messenger, Rank};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! mlx5_softnic::install()?; // leave this out on a host with a card
//! let (me, patience) = (Rank::new(0), Duration::from_secs(60));
//! let mut messenger = Messenger::new(&Device::open_first()?)?;
//! let address = messenger.add_peer(me)?; // two processes would swap their addresses
//! messenger.connect(me, &address)?;
//!
//! // Blocking calls borrow their memory.
//! let mut residual = 0.0f64;
//! messenger.send(me, 1, &0.25f64, patience)?;
//! let envelope = messenger.receive(ANY, &mut residual, patience)?;
//! assert_eq!((envelope.peer, envelope.tag, residual), (me, 1, 0.25));
//!
//! // The others own it until they finish.
//! let receiving = messenger.start_receive(me, vec![0u32; 100_000]);
//! let sending = messenger.start_send(me, 2, vec![7u32; 100_000]);
//! let (_, field) = messenger.wait(receiving, patience)?;
//! messenger.wait(sending, patience)?;
//! assert_eq!(field[99_999], 7);
//! # Ok(()) }
//! ```

mod arrivals;
mod backlog;
mod block;
mod builder;
mod cache;
mod envelope;
mod error;
mod inbox;
mod layout;
mod memory;
mod messenger;
mod one_sided;
mod pace;
mod peer;
mod receiving;
mod rendezvous;
mod sending;
mod transfer;
mod wire;

pub use block::Block;
pub use builder::MessengerBuilder;
pub use cache::CacheUsage;
pub use envelope::{ANY, Envelope, Protocol, Rank};
pub use error::{Loss, MessageError};
pub use memory::{Pieces, Source, Target};
pub use messenger::Messenger;
pub use transfer::{Interrupted, Transfer};

pub(crate) use one_sided::{Mirror, RegionAccess};
pub(crate) use pace::Pace;
pub(crate) use wire::{ChannelAddress, Signal};
