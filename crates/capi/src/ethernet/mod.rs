//! Raw Ethernet. Frames are sent through `sending`.

mod interface;

mod receiver;

mod rule;

mod udp;

pub(crate) use interface::m5d_interface;
