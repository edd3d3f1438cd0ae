//! Generated traffic, and capture files of it.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use etherparse::{IpHeaders, Ipv4Header, PacketBuilder, VlanId, ip_number};
use fastrand::Rng;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReader, PcapTsResolution, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use pcap_file::{DataLink, Endianness};

pub type Frame = Vec<u8>;

pub const GROUPS: [&str; 4] = [
    "239.1.1.1:5000",
    "239.1.1.2:5000",
    "239.1.1.1:5002",
    "[fd00::1]:5000",
];
const IP: usize = 14;

#[derive(Clone, Copy, Default)]
struct Shape {
    is_tagged: bool,
    has_options: bool,
    is_tcp: bool,
}

fn packet(to: &str, shape: Shape, payload: &[u8]) -> Frame {
    let to: SocketAddr = to.parse().unwrap();
    let headers = match to {
        SocketAddr::V4(to) => {
            let (from, to) = ([10, 0, 0, 9], to.ip().octets());
            let mut header = Ipv4Header::new(0, 64, ip_number::UDP, from, to).unwrap();
            if shape.has_options {
                header.options = [1; 8].into();
            }
            IpHeaders::Ipv4(header, Default::default())
        }
        SocketAddr::V6(to) => {
            let header = etherparse::Ipv6Header {
                source: [0xfd; 16],
                destination: to.ip().octets(),
                hop_limit: 64,
                ..Default::default()
            };
            IpHeaders::Ipv6(header, Default::default())
        }
    };
    let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 9], [1, 0, 0x5e, 1, 1, 1]);
    let ip = match shape.is_tagged {
        true => link.single_vlan(VlanId::try_new(100).unwrap()).ip(headers),
        false => link.ip(headers),
    };
    let mut frame = Frame::new();
    match shape.is_tcp {
        true => ip.tcp(7000, to.port(), 1, 1).write(&mut frame, payload),
        false => ip.udp(7000, to.port()).write(&mut frame, payload),
    }
    .unwrap();
    frame
}

pub fn udp(to: &str, payload: &[u8]) -> Frame {
    packet(to, Shape::default(), payload)
}

/// What no subscription to [`GROUPS`] may bring, though most of it comes close.
fn noise(rng: &mut Rng, payload: &[u8]) -> Frame {
    let mut frame = udp(GROUPS[0], payload);
    match rng.u8(..10) {
        0 => return udp("239.1.1.1:5001", payload),
        1 => return udp("239.1.1.3:5000", payload),
        2 => {
            let tcp = Shape {
                is_tcp: true,
                ..Shape::default()
            };
            return packet(GROUPS[0], tcp, payload);
        }
        // A first fragment, and a later one whose data looks like the UDP header.
        3 => frame[IP + 6] = 0x20,
        4 => frame[IP + 6..][..2].copy_from_slice(&[0, 185]),
        // A runt, which ends before its port does.
        5 => frame.truncate(rng.usize(1..IP + 24)),
        // An IP header of no length, another version of IP, and ARP.
        6 => frame[IP] = 0x40,
        7 => frame[IP] = 0x55,
        8 => frame[IP - 1] = 0x06,
        _ => rng.fill(&mut frame),
    }
    frame
}

/// Frames, each with the group that it is for.
pub struct Feed(Vec<(Frame, Option<&'static str>)>);

impl Feed {
    /// It begins with the last group, whose frames a late subscription would miss.
    pub fn mixed(frames: usize) -> Self {
        let mut rng = Rng::with_seed(1);
        let frames = (0..frames).map(|number| {
            let len = if rng.u8(..50) == 0 { 8900 } else { 300 };
            let mut payload = vec![0; rng.usize(len - 300..len)];
            rng.fill(&mut payload);
            if number >= GROUPS.len() && rng.bool() {
                return (noise(&mut rng, &payload), None);
            }
            let group = GROUPS[GROUPS.len() - 1 - number % GROUPS.len()];
            let shape = Shape {
                is_tagged: rng.bool(),
                has_options: rng.bool(),
                is_tcp: false,
            };
            let mut frame = packet(group, shape, &payload);
            // A capture is of what came, wrong checksums included.
            if !payload.is_empty() && rng.u8(..20) == 0 {
                *frame.last_mut().unwrap() ^= 1;
            }
            (frame, Some(group))
        });
        Self(frames.collect())
    }

    pub fn frames(&self) -> Vec<Frame> {
        self.0.iter().map(|(frame, _)| frame.clone()).collect()
    }

    pub fn of(&self, groups: &[&str]) -> Vec<Frame> {
        let wanted = |group: &Option<&str>| group.is_some_and(|group| groups.contains(&group));
        let frames = self.0.iter().filter(|(_, group)| wanted(group));
        frames.map(|(frame, _)| frame.clone()).collect()
    }
}

pub fn pcap_with(header: PcapHeader, frames: &[Frame]) -> Vec<u8> {
    let mut writer = PcapWriter::with_header(Vec::new(), header).unwrap();
    for frame in frames {
        let record = PcapPacket::new(Duration::ZERO, frame.len() as u32, frame).unwrap();
        writer.write_packet(&record).unwrap();
    }
    writer.into_inner()
}

pub fn pcap(frames: &[Frame]) -> Vec<u8> {
    pcap_with(PcapHeader::default(), frames)
}

fn pcapng(endianness: Endianness, frames: &[Frame]) -> Vec<u8> {
    let mut writer = PcapNgWriter::with_endianness(Vec::new(), endianness).unwrap();
    let interface = InterfaceDescriptionBlock::new(DataLink::ETHERNET, 65_535);
    writer.write_pcapng_block(interface).unwrap();
    for frame in frames {
        let block = EnhancedPacketBlock {
            original_len: frame.len() as u32,
            data: frame.into(),
            ..Default::default()
        };
        writer.write_pcapng_block(block).unwrap();
    }
    writer.into_inner()
}

/// Both byte orders of pcapng, and of pcap in both resolutions.
pub fn in_every_format(frames: &[Frame]) -> Vec<Vec<u8>> {
    let mut files: Vec<Vec<u8>> = Vec::new();
    for endianness in [Endianness::Little, Endianness::Big] {
        for ts_resolution in [PcapTsResolution::MicroSecond, PcapTsResolution::NanoSecond] {
            let header = PcapHeader {
                endianness,
                ts_resolution,
                ..PcapHeader::default()
            };
            files.push(pcap_with(header, frames));
        }
        files.push(pcapng(endianness, frames));
    }
    files
}

/// The stamps and frames of a nanosecond pcap file, which must be whole.
pub fn read(path: &Path) -> (Vec<Duration>, Vec<Frame>) {
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    assert_eq!(reader.header().ts_resolution, PcapTsResolution::NanoSecond);
    let records = std::iter::from_fn(|| {
        let record = reader.next_packet()?.unwrap();
        assert_eq!(record.orig_len(), record.len());
        Some((record.timestamp(), record.data().to_vec()))
    });
    records.unzip()
}
