//! A received frame, and the UDP datagram in it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;

use crate::verbs::Timestamp;
use crate::work::{Details, cold_path};

pub(super) const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
pub(super) const VLAN: u16 = 0x8100;
const SERVICE_VLAN: u16 = 0x88a8;
pub(super) const UDP: u8 = 17;
pub(super) const UDP_HEADER: usize = 8;

/// A frame as it came off the wire, without its CRC, lent from the receive ring until the next poll.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    bytes: &'a [u8],
    details: Details,
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub(super) fn new((bytes, details): (&'a [u8], Details)) -> Self {
        Self { bytes, details }
    }

    /// All of it, from the destination's MAC address on. A VLAN tag is left in place.
    #[inline(always)]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Whether the device found both its IP and its UDP or TCP checksum right. False also means
    /// that it did not check: another protocol, a fragment, or on the fallback IPv6.
    #[inline(always)]
    pub fn checksums_valid(&self) -> bool {
        self.details.checksums_valid != 0
    }

    /// When it arrived, if the receiver has [`timestamps`](super::ReceiverBuilder::timestamps).
    #[inline(always)]
    pub fn timestamp(&self) -> Option<Timestamp> {
        (self.details.timestamp != 0).then_some(Timestamp::new(self.details.timestamp))
    }

    /// See [`UdpDatagram::parse`].
    #[inline(always)]
    pub fn udp(&self) -> Option<UdpDatagram<'a>> {
        UdpDatagram::parse(self.bytes)
    }

    /// The payload of [`udp`](Self::udp).
    #[inline(always)]
    pub fn udp_payload(&self) -> Option<&'a [u8]> {
        Some(self.udp()?.payload())
    }
}

impl Deref for Frame<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl AsRef<[u8]> for Frame<'_> {
    #[inline(always)]
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

impl fmt::Debug for Frame<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frame({} bytes)", self.len())
    }
}

#[derive(Clone, Copy, Debug)]
enum Addresses<'a> {
    V4(&'a [u8; 20]),
    V6(&'a [u8; 40]),
}

/// A whole UDP datagram inside a frame.
#[derive(Clone, Copy, Debug)]
pub struct UdpDatagram<'a> {
    ip: Addresses<'a>,
    header: &'a [u8; UDP_HEADER],
    payload: &'a [u8],
}

#[inline(always)]
fn field<const N: usize, const AT: usize, const ALL: usize>(header: &[u8; ALL]) -> [u8; N] {
    const { assert!(AT + N <= ALL) };
    std::array::from_fn(|index| header[AT + index])
}

#[inline(always)]
fn number<const AT: usize, const ALL: usize>(header: &[u8; ALL]) -> u16 {
    u16::from_be_bytes(field::<2, AT, ALL>(header))
}

/// The header, and what it carries if that is all of a UDP datagram.
#[inline(always)]
fn ipv4(packet: &[u8]) -> Option<(Addresses<'_>, &[u8])> {
    const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
    let header: &[u8; 20] = packet.first_chunk()?;
    let is_whole = number::<6, 20>(header) & MORE_FRAGMENTS_AND_OFFSET == 0;
    if !(0x45..=0x4f).contains(&header[0]) || !is_whole || header[9] != UDP {
        return None;
    }
    let (start, end) = (
        4 * usize::from(header[0] & 0xf),
        number::<2, 20>(header).into(),
    );
    Some((Addresses::V4(header), packet.get(start..end)?))
}

#[inline]
fn ipv6(packet: &[u8]) -> Option<(Addresses<'_>, &[u8])> {
    let (header, rest): (&[u8; 40], &[u8]) = packet.split_first_chunk()?;
    let carried = rest.get(..number::<4, 40>(header).into())?;
    (header[0] >> 4 == 6 && header[6] == UDP).then_some((Addresses::V6(header), carried))
}

/// As [`ipv4`], for what follows an EtherType of `kind`.
#[inline(always)]
fn behind_tags(mut kind: u16, mut rest: &[u8]) -> Option<(Addresses<'_>, &[u8])> {
    while matches!(kind, VLAN | SERVICE_VLAN) {
        let tag: &[u8; 4];
        (tag, rest) = rest.split_first_chunk()?;
        kind = number::<2, 4>(tag);
    }
    match kind {
        IPV4 => ipv4(rest),
        IPV6 => ipv6(rest),
        _ => None,
    }
}

impl<'a> UdpDatagram<'a> {
    /// The datagram in an Ethernet frame, behind any VLAN tags and IPv4 options and without the
    /// frame's padding. Checksums are left to the device.
    ///
    /// `None` for another protocol, a fragment, an IPv6 extension header, or lengths that disagree.
    #[inline(always)]
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let (ethernet, rest): (&[u8; 14], &[u8]) = frame.split_first_chunk()?;
        let (ip, carried) = match number::<12, 14>(ethernet) {
            IPV4 => ipv4(rest)?,
            other => {
                cold_path();
                behind_tags(other, rest)?
            }
        };
        let header: &[u8; UDP_HEADER] = carried.first_chunk()?;
        let payload = carried.get(UDP_HEADER..number::<4, UDP_HEADER>(header).into())?;
        Some(Self {
            ip,
            header,
            payload,
        })
    }

    /// What it carries.
    #[inline(always)]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Who sent it.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        let ip: IpAddr = match self.ip {
            Addresses::V4(header) => field::<4, 12, 20>(header).into(),
            Addresses::V6(header) => field::<16, 8, 40>(header).into(),
        };
        SocketAddr::new(ip, number::<0, UDP_HEADER>(self.header))
    }

    /// Whom it is for: with multicast, the group and port.
    #[inline]
    pub fn destination(&self) -> SocketAddr {
        let ip: IpAddr = match self.ip {
            Addresses::V4(header) => field::<4, 16, 20>(header).into(),
            Addresses::V6(header) => field::<16, 24, 40>(header).into(),
        };
        SocketAddr::new(ip, number::<2, UDP_HEADER>(self.header))
    }
}
