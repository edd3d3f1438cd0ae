//! Raw Ethernet: frames in and out past the kernel, on a port that the kernel goes on using.
//!
//! There is no TCP stack. The process needs `CAP_NET_RAW`.
//!
//! ```no_run
//! use mlx5_direct::Worker;
//! use mlx5_direct::packet::{Interface, UdpRoute};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let interface = Interface::open("eth0")?;
//! let worker = Worker::new(&interface)?;
//! let mut feed = interface.receiver(&worker).build()?;
//! let _subscription = feed.subscribe("239.1.1.1:5000".parse()?)?;
//!
//! let cq = worker.completion_queue(64)?;
//! let mut orders = interface.sender(&worker, &cq).build()?;
//! let exchange = UdpRoute::new(&interface, 6000, "192.0.2.7:6000".parse()?)?;
//! loop {
//!     if let Some(frame) = feed.poll()?
//!         && frame.udp_payload() == Some(b"tick")
//!     {
//!         orders.send_udp(&exchange, b"order")?;
//!     }
//!     for done in cq.poll() {
//!         done?;
//!     }
//! }
//! # }
//! ```

mod flow;
mod frame;
mod interface;
mod mac;
mod next_hop;
mod receiver;
mod rule;
mod udp;

pub use flow::{Flow, Subscription};
pub use frame::{Frame, UdpDatagram};
pub use interface::Interface;
pub use mac::MacAddress;
pub use next_hop::next_hop_mac;
pub use receiver::{Receiver, ReceiverBuilder};
pub use rule::{Masked, Rule};
pub use udp::UdpRoute;
