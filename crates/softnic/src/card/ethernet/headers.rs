//! The card's packet parser, and its checksums. Any bytes at all can be parsed.

use std::ops::Range;

use super::steering::{self, Fields};

pub const ETHERNET_HEADER: usize = 14;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

const CUSTOMER_TAG: u16 = 0x8100;
const SERVICE_TAG: u16 = 0x88a8;
const MAX_TAGS: usize = 2;

/// What the parser found in a frame.
pub struct Headers {
    pub fields: Fields,
    is_fragment: bool,
    ipv4_header: Option<Range<usize>>,
    /// The source and destination, which a pseudo-header repeats.
    addresses: Range<usize>,
    /// A whole TCP segment or UDP datagram.
    segment: Option<Range<usize>>,
}

impl Headers {
    pub fn parse(frame: &[u8]) -> Self {
        let mut headers = Self {
            fields: Fields::NONE,
            is_fragment: false,
            ipv4_header: None,
            addresses: 0..0,
            segment: None,
        };
        // Parsing ends at the first header that is cut short or makes no sense.
        let _ = headers.parse_ethernet(frame);
        headers
    }

    fn parse_ethernet(&mut self, frame: &[u8]) -> Option<()> {
        self.fields.set(steering::MACS, frame.get(..12)?);
        let mut at = 12;
        if be16(frame, at)? == CUSTOMER_TAG {
            self.fields.set(steering::TAGGED, &[1]);
            self.fields.set(steering::TAG, frame.get(14..16)?);
        }
        for _ in 0..MAX_TAGS {
            if [CUSTOMER_TAG, SERVICE_TAG].contains(&be16(frame, at)?) {
                at += 4;
            }
        }
        let ether_type = be16(frame, at)?;
        self.fields
            .set(steering::ETHER_TYPE, &ether_type.to_be_bytes());
        let payload = match ether_type {
            IPV4 => self.parse_ipv4(frame, at + 2)?,
            IPV6 => self.parse_ipv6(frame, at + 2)?,
            _ => return None,
        };
        self.parse_transport(frame, payload)
    }

    fn parse_ipv4(&mut self, frame: &[u8], at: usize) -> Option<Range<usize>> {
        let header = frame.get(at..at + 20)?;
        let end = at + usize::from(header[0] & 0xf) * 4;
        if header[0] >> 4 != 4 || !(at + 20..=frame.len()).contains(&end) {
            return None;
        }
        self.fields.set(steering::IP_VERSION, &[4]);
        self.fields.set(steering::TRAFFIC_CLASS, &header[1..2]);
        self.fields.set(steering::PROTOCOL, &header[9..10]);
        self.fields.set(steering::IP_ADDRESSES, &header[12..20]);
        self.is_fragment = be16(header, 6)? & 0x3fff != 0;
        (self.ipv4_header, self.addresses) = (Some(at..end), at + 12..at + 20);
        Some(end..at + usize::from(be16(header, 2)?))
    }

    fn parse_ipv6(&mut self, frame: &[u8], at: usize) -> Option<Range<usize>> {
        const OPTIONS: [u8; 3] = [0, 43, 60];
        const FRAGMENT: u8 = 44;

        let header = frame
            .get(at..at + 40)
            .filter(|header| header[0] >> 4 == 6)?;
        self.fields.set(steering::IP_VERSION, &[6]);
        self.fields
            .set(steering::TRAFFIC_CLASS, &[(be16(header, 0)? >> 4) as u8]);
        self.fields.set(
            steering::FLOW_LABEL,
            &[0, header[1] & 0xf, header[2], header[3]],
        );
        self.fields.set(steering::IP_ADDRESSES, &header[8..40]);
        self.addresses = at + 8..at + 40;
        let (mut protocol, mut start) = (header[6], at + 40);
        while OPTIONS.contains(&protocol) {
            let [next, length] = be16(frame, start)?.to_be_bytes();
            (protocol, start) = (next, start + 8 + usize::from(length) * 8);
        }
        if protocol == FRAGMENT {
            (self.is_fragment, protocol) = (true, *frame.get(start)?);
        }
        self.fields.set(steering::PROTOCOL, &[protocol]);
        Some(start..at + 40 + usize::from(be16(header, 4)?))
    }

    fn parse_transport(&mut self, frame: &[u8], payload: Range<usize>) -> Option<()> {
        let shortest = match self.protocol() {
            TCP => 20,
            UDP => 8,
            _ => return None,
        };
        let segment = frame.get(payload.clone())?;
        if self.is_fragment || segment.len() < shortest {
            return None;
        }
        self.fields.set(steering::SOURCE_PORT, &segment[..2]);
        self.fields.set(steering::DESTINATION_PORT, &segment[2..4]);
        self.segment = Some(payload);
        Some(())
    }

    fn protocol(&self) -> u8 {
        self.fields.get(steering::PROTOCOL)[0]
    }

    fn checksum_at(&self, segment: &Range<usize>) -> usize {
        segment.start + if self.protocol() == TCP { 16 } else { 6 }
    }

    fn segment_checksum(&self, frame: &[u8], segment: Range<usize>) -> u16 {
        internet_checksum(&[
            &frame[self.addresses.clone()],
            &[0, self.protocol()],
            &(segment.len() as u16).to_be_bytes(),
            &frame[segment],
        ])
    }

    pub fn fill_ip_checksum(&self, frame: &mut [u8]) {
        if let Some(header) = self.ipv4_header.clone() {
            let header = &mut frame[header];
            header[10..12].fill(0);
            let checksum = internet_checksum(&[header]);
            header[10..12].copy_from_slice(&checksum.to_be_bytes());
        }
    }

    pub fn fill_transport_checksum(&self, frame: &mut [u8]) {
        if let Some(segment) = self.segment.clone() {
            let at = self.checksum_at(&segment);
            frame[at..at + 2].fill(0);
            let checksum = match self.segment_checksum(frame, segment) {
                0 if self.protocol() == UDP => 0xffff,
                checksum => checksum,
            };
            frame[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
        }
    }

    /// A CQE's `hds_ip_ext` and `l4_hdr_type_etc`: what is valid, and which headers there are.
    pub fn status(&self, frame: &[u8]) -> [u8; 2] {
        let (ip_type, ip_ok) = match (&self.ipv4_header, self.addresses.is_empty()) {
            (Some(header), _) => (2, internet_checksum(&[&frame[header.clone()]]) == 0),
            (None, false) => (1, true),
            (None, true) => (0, false),
        };
        let (transport_type, transport_ok) = self.segment.clone().map_or((0, false), |segment| {
            let is_udp = self.protocol() == UDP;
            let waived =
                is_udp && ip_type == 2 && be16(frame, self.checksum_at(&segment)) == Some(0);
            let kind = if is_udp {
                2
            } else {
                tcp_type(&frame[segment.clone()])
            };
            (kind, waived || self.segment_checksum(frame, segment) == 0)
        });
        [
            1 | u8::from(ip_ok) << 1 | u8::from(transport_ok) << 2,
            u8::from(self.is_fragment) << 7 | transport_type << 4 | ip_type << 2,
        ]
    }
}

/// No acknowledgement, a bare one, or one with data.
fn tcp_type(segment: &[u8]) -> u8 {
    let has_data = segment.len() > usize::from(segment[12] >> 4) * 4;
    match segment[13] & 0x10 {
        0 => 1,
        _ => 3 + u8::from(has_data),
    }
}

fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Only the last part may have an odd length.
pub fn internet_checksum(parts: &[&[u8]]) -> u16 {
    let pairs = parts.iter().flat_map(|part| part.chunks(2));
    !pairs.fold(0, |sum: u16, pair| {
        let word = u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}
