//! The options of `capture`.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use mlx5_direct::PortNumber;

use crate::parse;

#[derive(clap::Args)]
pub struct Args {
    /// A multicast group or a unicast address, with its UDP port. Repeat it for more
    #[arg(long, required = true, value_name = "GROUP:PORT")]
    #[arg(value_delimiter = ',', value_parser = group)]
    udp: Vec<SocketAddr>,
    /// Stop after this many frames [default: at Ctrl-C, or at the end of a replay]
    #[arg(short, long, value_name = "N", value_parser = count)]
    pub count: Option<u64>,
    /// The pcap file to write, or `-` for standard output [default: only count]
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
    /// The port of the RDMA device that --device names [default: its first Ethernet port]
    #[arg(long, value_name = "N", value_parser = parse::port)]
    pub port: Option<PortNumber>,
    // These two share their values with the global options, and replace their help.
    /// An interface, one of its IP addresses, an RDMA device such as mlx5_0, or `soft`
    /// [default: the first device with an active port, or `soft` on a host that has none]
    #[arg(short, long, value_name = "NAME", value_parser = parse::name)]
    pub device: Option<String>,
    #[arg(long, hide = true)]
    pub json: bool,
}

impl Args {
    /// Each once, since a second flow would bring a second copy of every frame.
    pub fn groups(&self) -> BTreeSet<SocketAddr> {
        self.udp.iter().copied().collect()
    }
}

fn group(text: &str) -> Result<SocketAddr> {
    let parsed = text.trim().trim_start_matches("udp://").parse();
    let group: SocketAddr = parsed.map_err(|_| {
        anyhow!("write an IP address and a port, as 239.1.1.1:5000 or [ff05::1]:5000")
    })?;
    ensure!(group.port() != 0, "the port must be from 1 to 65535");
    ensure!(
        !group.ip().is_unspecified(),
        "give the group's own address, not a wildcard"
    );
    // Without an IPv6 scope, which a flow does not match on.
    Ok(SocketAddr::new(group.ip(), group.port()))
}

fn count(text: &str) -> Result<u64> {
    let count = parse::count(text)?;
    ensure!(
        count > 0,
        "it must be at least 1; leave it out for no limit"
    );
    Ok(count)
}
