//! Playing capture files into a port.

use std::fs;

use mlx5_softnic::{Error, ReplayError, SoftDeviceBuilder};
use tempfile::NamedTempFile;

use crate::rig::*;

const MICROSECONDS: u32 = 0xa1b2_c3d4;
const NANOSECONDS: u32 = 0xa1b2_3c4d;
const ETHERNET: u32 = 1;

#[derive(Clone, Copy)]
struct Order(fn(u32) -> [u8; 4]);
const LITTLE: Order = Order(u32::to_le_bytes);
const BIG: Order = Order(u32::to_be_bytes);

impl Order {
    fn words(self, words: &[u32]) -> Vec<u8> {
        words.iter().copied().flat_map(self.0).collect()
    }

    /// Two 16-bit fields as one word.
    fn halves(self, first: u32, second: u32) -> u32 {
        match self.0(1) {
            [1, ..] => second << 16 | first,
            _ => first << 16 | second,
        }
    }

    fn pcap(self, magic: u32, link: u32, frames: &[Vec<u8>]) -> Vec<u8> {
        let mut file = self.words(&[magic, self.halves(2, 4), 0, 0, 65535, link]);
        for frame in frames {
            file.extend(self.words(&[1, 2, frame.len() as u32, frame.len() as u32]));
            file.extend(frame);
        }
        file
    }

    fn block(self, kind: u32, words: &[u32], data: &[u8]) -> Vec<u8> {
        let mut body = [&self.words(words), data].concat();
        body.resize(body.len().next_multiple_of(4), 0);
        let length = body.len() as u32 + 12;
        [self.words(&[kind, length]), body, self.words(&[length])].concat()
    }

    /// The frames are on the second interface, and statistics stand between them.
    fn pcapng(self, link: u32, frames: &[Vec<u8>]) -> Vec<u8> {
        let mut file = self.block(0x0a0d_0d0a, &[0x1a2b_3c4d, self.halves(1, 0), !0, !0], &[]);
        for link in [113, link] {
            file.extend(self.block(1, &[self.halves(link, 0), 0], &[]));
        }
        for frame in frames {
            let length = frame.len() as u32;
            file.extend(self.block(6, &[1, 0, 0, length, length], frame));
            file.extend(self.block(5, &[1, 0, 0], &[]));
        }
        file
    }
}

/// Every third frame is for port 7.
fn feed(count: u32) -> Vec<Vec<u8>> {
    let frame = |n: u32| {
        udp(
            GROUP_MAC,
            7 + n as u16 % 3,
            &n.to_be_bytes().repeat(n as usize % 300),
        )
    };
    (0..count).map(frame).collect()
}

fn replaying(bytes: &[u8]) -> (SoftDeviceBuilder, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    (ethernet().replay(file.path()), file)
}

/// The frames for port 7, and how the file ended.
fn play(bytes: &[u8]) -> (Vec<Vec<u8>>, Result<(), ReplayError>) {
    let (builder, _file) = replaying(bytes);
    let host = Host::new(builder);
    let tap = Tap::with(&host, &FlowRule::any().udp_port(7));
    let mut frames = Vec::new();
    loop {
        assert!(host.device.step() > 0);
        frames.extend(tap.frames());
        if let Some(end) = host.device.replay_status().unwrap().end {
            assert_eq!(out_of_buffer(&host), 0);
            return (frames, end);
        }
    }
}

#[test]
fn every_format_gives_the_subscribed_frames_in_order() {
    // The files are larger than the reader's buffer.
    let frames = feed(2000);
    let wanted: Vec<_> = frames.iter().step_by(3).cloned().collect();
    for file in [
        LITTLE.pcap(MICROSECONDS, ETHERNET, &frames),
        BIG.pcap(MICROSECONDS, ETHERNET, &frames),
        LITTLE.pcap(NANOSECONDS, ETHERNET, &frames),
        BIG.pcap(NANOSECONDS, ETHERNET, &frames),
        LITTLE.pcapng(ETHERNET, &frames),
        BIG.pcapng(ETHERNET, &frames),
        [
            LITTLE.pcapng(ETHERNET, &frames[..9]),
            BIG.pcapng(ETHERNET, &frames[9..]),
        ]
        .concat(),
    ] {
        assert!(play(&file) == (wanted.clone(), Ok(())));
    }
}

#[test]
fn it_starts_with_a_flow_and_a_receive_and_waits_for_the_slowest_queue() {
    let (builder, _file) = replaying(&LITTLE.pcap(MICROSECONDS, ETHERNET, &feed(30)));
    let host = Host::new(builder);
    let played = || {
        host.settle();
        host.device.replay_status().unwrap().played
    };
    let [slow, fast] = [(); 2].map(|()| Tap::empty(&host, 0));
    FlowRule::any().udp_port(9).attach(slow.qp).unwrap();
    fast.post(16);
    assert_eq!(played(), 0);
    FlowRule::any().udp_port(7).attach(fast.qp).unwrap();
    assert_eq!(played(), 2);
    slow.post(2);
    assert_eq!(played(), 8);
    slow.qp.enter(IBV_QPS_ERR).unwrap();
    assert_eq!((played(), fast.frames().len()), (30, 10));
}

#[test]
fn a_flaw_further_on_ends_the_replay_after_the_good_frames() {
    let frames = feed(5);
    let good = vec![frames[0].clone(), frames[3].clone()];
    let pcap = LITTLE.pcap(MICROSECONDS, ETHERNET, &frames);
    let pcapng = BIG.pcapng(ETHERNET, &frames);
    let huge = [&pcap[..], &LITTLE.words(&[1, 2, 1 << 30, 1 << 30])].concat();
    let snapped = [&pcap[..], &LITTLE.words(&[1, 2, 4, 90, 0])].concat();
    for (bytes, expected) in [
        (&pcap[..pcap.len() - 1], "truncated after 4 frames"),
        (&pcapng[..pcapng.len() - 30], "truncated after 4 frames"),
        (&huge, "corrupt after 5 frames"),
        (&snapped, "frame 6 was cut from 90 to 4 bytes"),
    ] {
        let (played, end) = play(bytes);
        let error = end.unwrap_err().to_string();
        assert!(played == good && error.contains(expected), "{error}");
    }
}

#[test]
fn a_file_that_is_bad_from_the_start_is_refused_by_name() {
    let pcap = LITTLE.pcap(MICROSECONDS, ETHERNET, &feed(1));
    for (bytes, expected) in [
        (&b""[..], "neither a pcap nor"),
        (&[b'x'; 100], "neither a pcap nor"),
        (&pcap[..10], "truncated after 0 frames"),
        (&pcap[..50], "truncated after 0 frames"),
        (&BIG.pcap(NANOSECONDS, 113, &feed(1)), "link type is 113"),
        (&LITTLE.pcapng(101, &feed(1)), "link type is 101"),
    ] {
        let (builder, file) = replaying(bytes);
        let error = builder.plug().unwrap_err();
        assert!(error.to_string().contains(file.path().to_str().unwrap()));
        assert!(
            matches!(&error, Error::Replay { cause, .. } if cause.to_string().contains(expected)),
            "{error}"
        );
    }
    let message = |builder: SoftDeviceBuilder| builder.plug().unwrap_err().to_string();
    assert!(message(ethernet().replay("/nonexistent")).contains("No such file"));
    assert!(message(stepped().replay("feed.pcap")).contains("MLX5_SOFTNIC_LINK=roce"));
}

#[test]
fn damaged_files_end_and_never_panic() {
    let files = [
        LITTLE.pcap(MICROSECONDS, ETHERNET, &feed(4)),
        BIG.pcapng(ETHERNET, &feed(4)),
    ];
    let (mut random, mut faults) = (fastrand::Rng::with_seed(9), 0);
    for round in 0..50 {
        let mut bytes = files[round % 2].clone();
        for _ in 0..4 {
            let at = random.usize(..bytes.len());
            bytes[at] = [random.u8(..), 0][random.usize(..2)];
        }
        let (builder, _file) = replaying(&bytes);
        let is_refused = builder.plug().is_err();
        faults += usize::from(is_refused || play(&bytes).1.is_err());
    }
    assert!((5..45).contains(&faults), "{faults}");
}
