//! The UDP parser, against another and against garbage.

use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use crate::support::*;

fn with_options(frame: &[u8], words: u8) -> Vec<u8> {
    let mut longer = [&frame[..34], &vec![1; 4 * usize::from(words)], &frame[34..]].concat();
    longer[14] += words;
    longer[17] += 4 * words;
    longer
}

fn samples() -> Vec<Vec<u8>> {
    let plain = udp(GROUP, b"payload");
    let tagged = packet(false, Some(7), "10.0.0.9:7000", GROUP, b"payload");
    let twice_tagged = [&tagged[..12], &[0x88, 0xa8, 0, 5], &tagged[12..]].concat();
    let padded = [&plain[..], &[0; 11]].concat();
    let options = [1, 10].map(|words| with_options(&plain, words));
    [
        [
            udp("[ff05::1]:5000", b"payload"),
            tagged,
            twice_tagged,
            padded,
            plain,
        ]
        .as_slice(),
        &options,
    ]
    .concat()
}

#[test]
fn the_payload_is_found_behind_tags_and_options_and_before_padding() {
    for frame in samples() {
        let datagram = UdpDatagram::parse(&frame).unwrap();
        assert_eq!(datagram.payload(), b"payload");
        assert_eq!(
            (datagram.source().port(), datagram.destination().port()),
            (7000, 5000)
        );
        assert!(
            datagram.destination().ip().is_multicast() && !datagram.source().ip().is_multicast()
        );
    }
    assert_eq!(UdpDatagram::parse(&udp(GROUP, b"")).unwrap().payload(), b"");
}

#[test]
fn fragments_runts_and_other_protocols_have_none() {
    let whole = udp(GROUP, b"payload");
    for flags_and_offset in [[0x20, 0], [0, 1], [0x21, 0]] {
        let mut fragment = whole.clone();
        fragment[20..22].copy_from_slice(&flags_and_offset);
        assert!(UdpDatagram::parse(&fragment).is_none());
    }
    assert!((0..whole.len()).all(|len| UdpDatagram::parse(&whole[..len]).is_none()));
    assert!(UdpDatagram::parse(&packet(true, None, "10.0.0.9:1", GROUP, b"payload")).is_none());
}

#[test]
fn whatever_it_accepts_of_damaged_frames_another_parser_reads_the_same() {
    let (mut random, samples) = (fastrand::Rng::with_seed(6), samples());
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..50_000 {
        let mut frame = random.choice(&samples).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(12..frame.len());
            frame[at] = [
                random.u8(..),
                frame[at].wrapping_add(1),
                frame[at].wrapping_sub(1),
                0,
            ][random.usize(..4)];
        }
        let Some(ours) = UdpDatagram::parse(&frame) else {
            refused += 1;
            continue;
        };
        let theirs = SlicedPacket::from_ethernet(&frame).unwrap();
        let Some(TransportSlice::Udp(datagram)) = theirs.transport else {
            panic!("not UDP: {frame:x?}")
        };
        let destination: std::net::IpAddr = match theirs.net.unwrap() {
            NetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
            NetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
            other => panic!("{other:?}"),
        };
        assert_eq!(ours.payload(), datagram.payload());
        assert_eq!(
            ours.destination(),
            (destination, datagram.destination_port()).into()
        );
        accepted += 1;
    }
    assert!(
        accepted > 5_000 && refused > 5_000,
        "{accepted} and {refused}"
    );
}
