//! From frames to orders.

use std::error::Error;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use mlx5_direct::packet::{Interface, Receiver, Subscription, UdpRoute};
use mlx5_direct::transport::Ethernet;
use mlx5_direct::{CompletionQueue, Prepared, QueuePair, Worker, op};

use crate::arbiter::{Arbiter, Counts, Event, Line};
use crate::exchange::{ORDER_LEN, price_in};
use crate::{Addresses, SOURCE_PORT, support};

/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 42;
const HIGHEST_PRICE: u32 = 100;
/// How long one line may lag before what the other has lost is a gap.
const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Debug, Default, PartialEq)]
pub struct Report {
    pub messages: u64,
    pub lost: u64,
    pub orders: u64,
    pub refused_orders: u64,
    pub bad_checksums: u64,
    pub dropped_frames: u64,
    pub lines: Counts,
}

struct Trader {
    sender: QueuePair<Ethernet>,
    order: Prepared<op::Frame, { HEADERS + ORDER_LEN }>,
    report: Report,
}

impl Trader {
    fn react(&mut self, event: Event<'_>) {
        match event {
            Event::Message(sequence, message) => self.on_message(sequence, message),
            Event::Gap(missing) => self.on_gap(missing),
        }
    }

    fn on_message(&mut self, sequence: u64, message: &[u8]) {
        if let Some(price) = price_in(message).filter(|&price| price <= HIGHEST_PRICE) {
            let order = &mut self.order.payload_mut()[HEADERS..];
            order[1..9].copy_from_slice(&sequence.to_be_bytes());
            order[9..].copy_from_slice(&price.to_be_bytes());
            match self.sender.fire(&self.order) {
                Ok(()) => self.report.orders += 1,
                Err(_) => self.report.refused_orders += 1,
            }
        }
        self.report.messages += 1;
    }

    /// A real handler would ask the exchange's retransmission server for them.
    fn on_gap(&mut self, missing: Range<u64>) {
        println!("gap: messages {} to {}", missing.start, missing.end - 1);
        self.report.lost += missing.end - missing.start;
    }
}

pub struct Handler {
    feed: Receiver,
    line_a: SocketAddr,
    _subscriptions: [Subscription; 2],
    sent: CompletionQueue,
    trader: Trader,
}

impl Handler {
    pub fn open(interface: &str, addresses: &Addresses) -> Result<Self, Box<dyn Error>> {
        let interface = Interface::open(interface)?;
        let worker = Worker::new(&interface)?;
        let sent = worker.completion_queue(64)?;
        let sender = interface.sender(&worker, &sent).send_depth(1024).build()?;
        let mut order = UdpRoute::new(&interface, SOURCE_PORT, addresses.gateway)?.prepare()?;
        order.payload_mut()[HEADERS] = b'O';

        // Last, since frames take buffers from here on.
        let [a, b] = addresses.lines.map(SocketAddr::from);
        let (feed, subscriptions) = interface.receiver(&worker).build_with(|feed| {
            Ok::<_, mlx5_direct::Error>([feed.subscribe(a)?, feed.subscribe(b)?])
        })?;
        Ok(Self {
            feed,
            line_a: a,
            _subscriptions: subscriptions,
            sent,
            trader: Trader {
                sender,
                order,
                report: Report::default(),
            },
        })
    }

    /// Until the session ends, or a replay does. It spins, unless the soft NIC needs the core.
    pub fn run(mut self, is_soft: bool) -> Result<Report, Box<dyn Error>> {
        let (mut arbiter, trader) = (Arbiter::new(), &mut self.trader);
        let mut stall: Option<(u64, Instant)> = None;
        let mut replay_end = None;
        while !arbiter.has_ended() {
            if let Some(frame) = self.feed.poll()? {
                let Some(datagram) = frame.udp().filter(|_| frame.checksums_valid()) else {
                    trader.report.bad_checksums += 1;
                    continue;
                };
                let is_a = datagram.destination() == self.line_a;
                let line = if is_a { Line::A } else { Line::B };
                arbiter.accept(line, datagram.payload(), &mut |event| trader.react(event));
            } else if let Some(end) = replay_end {
                arbiter.give_up(&mut |event| trader.react(event));
                end?;
                break;
            } else if is_soft {
                // A replay keeps no time, so a line's lag is not judged by the clock.
                replay_end = mlx5_softnic::replay_status().and_then(|status| status.end);
                self.feed.wait(PATIENCE)?;
            } else if let Some(awaited) = arbiter.awaited() {
                match stall {
                    Some((message, since)) if message == awaited => {
                        if since.elapsed() > PATIENCE {
                            arbiter.give_up(&mut |event| trader.react(event));
                        }
                    }
                    _ => stall = Some((awaited, Instant::now())),
                }
            }
            // This frees the send ring, and gives only failures.
            for done in self.sent.poll() {
                done?;
            }
        }
        trader.sender.flush(0)?;
        support::next(&self.sent)?;
        Ok(Report {
            dropped_frames: self.feed.dropped()?,
            lines: arbiter.counts,
            ..self.trader.report
        })
    }
}
