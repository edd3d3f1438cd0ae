//! A made-up exchange: its two messages, and a short session with every kind of trouble in it.

use std::error::Error;
use std::net::SocketAddrV4;
use std::ops::Range;
use std::time::Duration;

use mlx5_direct::Worker;
use mlx5_direct::packet::{Interface, Receiver, Subscription, UdpRoute};

use crate::arbiter::Line::{self, A, B};
use crate::{Addresses, SOURCE_PORT, mold, support};

pub const SESSION: mold::Session = *b"EXAMPLE001";
/// An order is `O`, the sequence number of the quote that it takes, and that quote's price.
pub const ORDER_LEN: usize = 13;

/// The sequence number and the price in an order.
pub type Order = (u64, u32);

/// A quote is `Q` and a price.
pub fn price_in(message: &[u8]) -> Option<u32> {
    let price = message.strip_prefix(b"Q")?.try_into().ok()?;
    Some(u32::from_be_bytes(price))
}

/// Every tenth is a bargain.
pub fn quote(sequence: u64) -> Vec<u8> {
    let price = 100 + (sequence % 10) as u32;
    [&b"Q"[..], &price.to_be_bytes()].concat()
}

pub fn quotes(sequences: Range<u64>) -> Vec<u8> {
    let messages: Vec<Vec<u8>> = sequences.clone().map(quote).collect();
    mold::encode(SESSION, sequences.start, &messages)
}

fn session() -> Vec<(Line, Vec<u8>)> {
    let cut_short = quotes(41..46)[..30].to_vec();
    vec![
        (A, quotes(1..11)),
        (B, quotes(1..11)),
        // The lines need not cut the stream alike.
        (B, quotes(11..16)),
        (A, quotes(11..21)),
        (B, quotes(16..21)),
        // A loses 21 to 30, and B brings them late.
        (A, quotes(31..41)),
        (B, quotes(21..31)),
        (B, quotes(31..41)),
        // Both lose 41 to 50, which only their heartbeats show.
        (A, cut_short),
        (A, quotes(51..51)),
        (B, quotes(51..51)),
        (A, quotes(51..61)),
        (B, quotes(51..61)),
        (A, mold::encode_end(SESSION, 61)),
        (B, mold::encode_end(SESSION, 61)),
    ]
}

pub struct Exchange {
    interface: Interface,
    worker: Worker,
    orders: Receiver,
    _subscription: Subscription,
}

impl Exchange {
    pub fn open(device: &str, gateway: SocketAddrV4) -> Result<Self, Box<dyn Error>> {
        let interface = Interface::open(device)?;
        let worker = Worker::new(&interface)?;
        let orders = interface.receiver(&worker).depth(16).build()?;
        Ok(Self {
            _subscription: orders.subscribe(gateway.into())?,
            interface,
            worker,
            orders,
        })
    }

    pub fn publish(&self, addresses: &Addresses) -> Result<(), Box<dyn Error>> {
        let cq = self.worker.completion_queue(16)?;
        let mut sender = self.interface.sender(&self.worker, &cq).build()?;
        for (line, packet) in session() {
            let group = addresses.lines[line as usize];
            let route = UdpRoute::new(&self.interface, SOURCE_PORT, group)?;
            sender.send_udp(&route, &packet)?;
        }
        sender.flush(0)?;
        support::next(&cq).map(drop)
    }

    pub fn next_order(&mut self) -> Result<Order, Box<dyn Error>> {
        loop {
            if let Some(frame) = self.orders.poll()? {
                let payload = frame.udp_payload().filter(|_| frame.checksums_valid());
                let fields =
                    payload.and_then(|order| order.strip_prefix(b"O")?.split_first_chunk());
                let (&sequence, price) = fields.ok_or("a damaged order came")?;
                let price = u32::from_be_bytes(price.try_into()?);
                return Ok((u64::from_be_bytes(sequence), price));
            } else if !self.orders.wait(Duration::from_secs(30))? {
                return Err("no order came in 30 seconds".into());
            }
        }
    }
}
