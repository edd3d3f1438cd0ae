//! A feed handler: MoldUDP64 over A and B lines. The first copy of a message wins, gaps are
//! reported, and a good quote is answered with a prepared packet.
//!
//! `cargo run --example feed_handler [INTERFACE [LINE_A LINE_B GATEWAY]]`. Without arguments it
//! trades against a made-up exchange on the soft NIC. The interface `soft` is the soft NIC as its
//! variables describe it, which is how a capture is replayed.

use std::env;
use std::error::Error;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::ExitCode;

use mlx5_softnic::{Link, PortConfig, SoftDevice};

use exchange::{Exchange, Order};
use handler::{Handler, Report};

mod arbiter;
mod exchange;
mod handler;
mod mold;
#[path = "../support/mod.rs"]
mod support;
#[cfg(test)]
mod tests;

const SOURCE_PORT: u16 = 26_000;

struct Addresses {
    lines: [SocketAddrV4; 2],
    /// Where orders go.
    gateway: SocketAddrV4,
}

const MADE_UP: Addresses = {
    const fn group(number: u8) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::new(239, 255, 0, number), 26_400)
    }
    Addresses {
        lines: [group(1), group(2)],
        gateway: group(3),
    }
};

/// Also gives the orders as the exchange got them.
fn demonstrate() -> Result<(Report, Vec<Order>), Box<dyn Error>> {
    let port = PortConfig::new(Link::Roce);
    let nic = SoftDevice::builder().port(port).plug()?;
    let mut exchange = Exchange::open(nic.name(), MADE_UP.gateway)?;
    let handler = Handler::open(nic.name(), &MADE_UP)?;
    exchange.publish(&MADE_UP)?;
    let report = handler.run(true)?;
    let orders = (0..report.orders).map(|_| exchange.next_order());
    Ok((report, orders.collect::<Result<_, _>>()?))
}

fn listen(interface: &str, addresses: &Addresses) -> Result<Report, Box<dyn Error>> {
    if interface != "soft" {
        return Handler::open(interface, addresses)?.run(false);
    }
    mlx5_softnic::install()?;
    Handler::open("mlx5_0", addresses)?.run(true)
}

fn address(text: &str) -> Result<SocketAddrV4, String> {
    let parsed = text.trim().parse();
    parsed.map_err(|_| format!("{text:?} is not an IPv4 address and a port, as 239.1.1.1:5000 is"))
}

fn run(arguments: &[String]) -> Result<Report, Box<dyn Error>> {
    match arguments {
        [] => {
            let (report, orders) = demonstrate()?;
            for (sequence, price) in orders {
                println!("the exchange got an order for quote {sequence} at {price}");
            }
            Ok(report)
        }
        [interface] => listen(interface, &MADE_UP),
        [interface, a, b, gateway] => {
            let (lines, gateway) = ([address(a)?, address(b)?], address(gateway)?);
            if lines[0] == lines[1] {
                return Err("the two lines need different addresses".into());
            }
            listen(interface, &Addresses { lines, gateway })
        }
        _ => Err("usage: feed_handler [INTERFACE [LINE_A LINE_B GATEWAY]]".into()),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match run(&arguments) {
        Ok(report) => println!("{report:#?}"),
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
