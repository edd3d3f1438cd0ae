//! Sending UDP over IPv4, with headers that are built once.

use std::net::SocketAddrV4;

use super::frame::{IPV4, UDP, UDP_HEADER, VLAN};
use super::{Interface, MacAddress, next_hop_mac};
use crate::transport::Ethernet;
use crate::{
    Buffer, BufferError, Error, ErrorKind, PostError, Prepared, QueuePair, Request, Result, op,
};

const MACS: usize = 12;
const TAG: usize = 4;
const IP_HEADER: usize = 20;
const UNTAGGED: usize = MACS + 2 + IP_HEADER + UDP_HEADER;
const DONT_FRAGMENT: u8 = 0x40;

/// The Ethernet, IPv4 and UDP headers from a local port to a destination.
///
/// Only their lengths change from one datagram to the next. The checksums are left to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct UdpRoute {
    bytes: [u8; UNTAGGED + TAG],
    len: usize,
    max_payload: usize,
}

impl UdpRoute {
    /// From the interface's IPv4 address and `source_port` to `destination`, through the hop that
    /// [`next_hop_mac`] finds.
    pub fn new(interface: &Interface, source_port: u16, destination: SocketAddrV4) -> Result<Self> {
        let Some(address) = interface.ipv4() else {
            let message = format!(
                "{} has no IPv4 address to send from; give it one, or use `UdpRoute::via`",
                interface.name()
            );
            return Err(Error::new(ErrorKind::Address, message));
        };
        let hop = next_hop_mac(interface.name(), *destination.ip())?;
        Ok(Self::via(
            interface,
            hop,
            SocketAddrV4::new(address, source_port),
            destination,
        ))
    }

    /// As [`new`](Self::new), with the next hop and the source given.
    pub fn via(
        interface: &Interface,
        next_hop: MacAddress,
        source: SocketAddrV4,
        destination: SocketAddrV4,
    ) -> Self {
        const TIME_TO_LIVE: u8 = 64;
        let headers: [&[u8]; 8] = [
            &next_hop.get(),
            &interface.mac().get(),
            &IPV4.to_be_bytes(),
            &[
                0x45,
                0,
                0,
                0,
                0,
                0,
                DONT_FRAGMENT,
                0,
                TIME_TO_LIVE,
                UDP,
                0,
                0,
            ],
            &source.ip().octets(),
            &destination.ip().octets(),
            &source.port().to_be_bytes(),
            &destination.port().to_be_bytes(),
        ];
        let mut written = headers.into_iter().flatten().copied();
        Self {
            bytes: std::array::from_fn(|_| written.next().unwrap_or(0)),
            len: UNTAGGED,
            max_payload: interface.mtu().saturating_sub(IP_HEADER + UDP_HEADER),
        }
    }

    /// Tags the frames with a VLAN `id` of up to 4,094 and a `priority` of up to 7. They go out
    /// untagged otherwise, even from a VLAN interface.
    pub fn vlan(mut self, id: u16, priority: u8) -> Result<Self> {
        Error::check_range("the VLAN id", id.into(), 0, 4094)?;
        Error::check_range("the VLAN priority", priority.into(), 0, 7)?;
        if self.len == UNTAGGED {
            self.bytes.copy_within(MACS..UNTAGGED, MACS + TAG);
            self.len += TAG;
        }
        let tag = u32::from(VLAN) << 16 | u32::from(priority) << 13 | u32::from(id);
        self.bytes[MACS..][..TAG].copy_from_slice(&tag.to_be_bytes());
        Ok(self)
    }

    /// Sets how many routers a datagram may pass: its time to live. The default is 64.
    pub fn hop_limit(mut self, hops: u8) -> Self {
        self.bytes[self.ip_start() + 8] = hops;
        self
    }

    /// Sets the byte that holds DSCP and ECN. The default is 0.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.bytes[self.ip_start() + 1] = class;
        self
    }

    #[inline(always)]
    fn ip_start(&self) -> usize {
        self.header_len() - IP_HEADER - UDP_HEADER
    }

    /// Where in a frame the payload begins: at 42, or at 46 with a VLAN tag.
    #[inline(always)]
    pub fn header_len(&self) -> usize {
        self.len.clamp(UNTAGGED, UNTAGGED + TAG)
    }

    /// The longest payload that the interface's MTU allows. Nothing is fragmented.
    pub fn max_payload(&self) -> usize {
        self.max_payload
    }

    /// Of which the first [`header_len`](Self::header_len) bytes count.
    #[inline(always)]
    fn headers(&self, payload_len: usize) -> Option<[u8; UNTAGGED + TAG]> {
        let udp_len =
            (payload_len <= self.max_payload).then(|| (payload_len + UDP_HEADER) as u16)?;
        let (mut bytes, ip) = (self.bytes, self.ip_start());
        bytes[ip + 2..][..2].copy_from_slice(&(udp_len + IP_HEADER as u16).to_be_bytes());
        bytes[ip + IP_HEADER + 4..][..2].copy_from_slice(&udp_len.to_be_bytes());
        Some(bytes)
    }

    /// Makes `buffer` the frame that carries `payload`. Send it with
    /// [`checksums`](Request::checksums). On failure the buffer is unchanged.
    #[inline]
    pub fn write_frame(&self, payload: &[u8], buffer: &mut Buffer) -> Result<(), BufferError> {
        let (len, capacity, start) = (payload.len(), self.max_payload, self.header_len());
        let headers = self
            .headers(len)
            .ok_or(BufferError::TooLong { len, capacity })?;
        buffer.set_len(start + len)?;
        buffer[..start].copy_from_slice(&headers[..start]);
        buffer[start..].copy_from_slice(payload);
        Ok(())
    }

    /// Writes the headers at the start of `frame`, whose other bytes are the payload: for a frame in
    /// memory of your own. Send it with [`checksums`](Request::checksums).
    #[inline]
    pub fn write_headers(&self, frame: &mut [u8]) -> Result<()> {
        let (len, start) = (frame.len(), self.header_len());
        let what = "the frame's length, headers included,";
        Error::check_range(what, len, start, start + self.max_payload)?;
        let headers = self.headers(len - start).unwrap_or(self.bytes);
        frame[..start].copy_from_slice(&headers[..start]);
        Ok(())
    }

    /// A prepared frame of `N` bytes in all, with a payload of zeros from
    /// [`header_len`](Self::header_len) on. However that is patched, it leaves with valid checksums.
    pub fn prepare<const N: usize>(&self) -> Result<Prepared<op::Frame, N>> {
        let mut frame: [u8; N] = [0; N];
        self.write_headers(&mut frame)?;
        Ok(Request::frame(&frame).checksums().prepare())
    }
}

impl QueuePair<Ethernet> {
    /// Sends a copy of `payload` as one datagram. It yields no completion unless it fails.
    ///
    /// The whole frame must fit in `max_inline`; for a longer one see [`UdpRoute::write_frame`].
    #[inline]
    pub fn send_udp(&mut self, route: &UdpRoute, payload: &[u8]) -> Result<(), PostError> {
        let limit = route.max_payload as u32;
        let headers = route
            .headers(payload.len())
            .ok_or(PostError::MessageTooLong { limit })?;
        self.post(Request::frame(&[&headers[..route.header_len()], payload]).checksums())
    }
}
