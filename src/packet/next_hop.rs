//! The MAC address that a frame needs to reach an IPv4 address.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};
use std::{io, thread};

use procfs::net::ARPFlags;
use socket2::{Domain, Socket, Type};

use super::MacAddress;
use crate::error::{Error, ErrorKind, Result};

/// The kernel's own default: three probes, a second apart.
const PATIENCE: Duration = Duration::from_secs(3);
const DISCARD_PORT: u16 = 9;

/// The MAC address of the next hop from the kernel's `interface` towards `destination`: the host
/// itself if it is on the link, and otherwise its gateway in the main routing table.
///
/// If the kernel does not know that address, this sends the hop an empty UDP datagram to make it
/// ask, and waits up to three seconds. Multicast and broadcast addresses need no look-up.
pub fn next_hop_mac(interface: &str, destination: Ipv4Addr) -> Result<MacAddress> {
    if destination.is_multicast() {
        return Ok(MacAddress::of_group(destination));
    } else if destination.is_broadcast() {
        return Ok(MacAddress::BROADCAST);
    } else if destination.is_loopback() {
        return Ok(MacAddress::default());
    }
    let Some(hop) = next_hop(interface, destination)? else {
        return Ok(MacAddress::BROADCAST);
    };
    if let Some(mac) = neighbour(interface, hop)? {
        return Ok(mac);
    }
    provoke_arp(interface, hop)
        .map_err(|cause| Error::os(format_args!("asking {interface} for {hop}"), cause))?;
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(5));
        if let Some(mac) = neighbour(interface, hop)? {
            return Ok(mac);
        }
    }
    let message =
        format!("{hop}, the next hop to {destination}, does not answer ARP on {interface}");
    Err(Error::new(ErrorKind::PeerUnreachable, message))
}

/// `None` for the broadcast address of a subnet on the link.
fn next_hop(interface: &str, destination: Ipv4Addr) -> Result<Option<Ipv4Addr>> {
    let routes = procfs::net::route()
        .map_err(|cause| Error::os("reading the routes", io::Error::other(cause)))?;
    let matching = routes
        .into_iter()
        .filter(|route| route.iface == interface && destination & route.mask == route.destination);
    let Some(best) = matching.min_by_key(|route| (!route.mask, route.metrics)) else {
        let message = format!("{interface} has no route to {destination}; see `ip route`");
        return Err(Error::new(ErrorKind::Address, message));
    };
    let is_broadcast =
        (destination | best.mask).is_broadcast() && best.mask.to_bits().count_zeros() > 1;
    Ok(match best.gateway.is_unspecified() {
        true => (!is_broadcast).then_some(destination),
        false => Some(best.gateway),
    })
}

fn neighbour(interface: &str, hop: Ipv4Addr) -> Result<Option<MacAddress>> {
    let table = procfs::net::arp()
        .map_err(|cause| Error::os("reading the ARP table", io::Error::other(cause)))?;
    let known = table.into_iter().find(|entry| {
        entry.device == interface && entry.ip_address == hop && entry.flags.contains(ARPFlags::COM)
    });
    Ok(known
        .and_then(|entry| entry.hw_address)
        .map(MacAddress::new))
}

fn provoke_arp(interface: &str, hop: Ipv4Addr) -> io::Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    socket
        .send_to(&[], &SocketAddrV4::new(hop, DISCARD_PORT).into())
        .map(|_| ())
}
