//! The byte forms of endpoints and remote regions, which every later release must read.

use std::net::Ipv6Addr;

use crate::support::*;

#[rustfmt::skip]
const ENDPOINT: [u8; 48] = [
    b'm', b'5', b'e', 1,
    2, 3, 16, 0,
    0x00, 0x12, 0x34, 0x56,
    0x00, 0xab, 0xcd, 0xef,
    0x01, 0x07, 0x08, 0x00,
    0x11, 0x22, 0x33, 0x44,
    1, 2, 3, 4, 5, 6, 7, 8,
    0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1,
];

#[rustfmt::skip]
const REGION: [u8; 28] = [
    b'm', b'5', b'r', 1,
    0, 0, 0, 1,
    0x00, 0x00, 0x7f, 0x01, 0x02, 0x03, 0x04, 0x00,
    0, 0, 0, 1, 0, 0, 0, 2,
    0xa1, 0xb2, 0xc3, 0xd4,
];

fn changed<const N: usize>(mut bytes: [u8; N], at: usize, to: u8) -> [u8; N] {
    bytes[at] = to;
    bytes
}

#[test]
fn an_endpoint_has_its_golden_bytes() -> Outcome {
    let mut endpoint = Endpoint::new(QpKind::Datagram, QpNumber::new(0x12_3456));
    endpoint.psn = Psn::new(0xab_cdef);
    endpoint.lid = Lid::new(0x107);
    endpoint.gid = Some("::ffff:192.0.2.1".parse::<Ipv6Addr>()?.into());
    endpoint.gid_kind = Some(GidKind::RoceV2);
    endpoint.mtu = Mtu::new(2048)?;
    endpoint.reads_served = 16;
    endpoint.qkey = QKey::new(0x1122_3344);
    endpoint.dc_key = DcKey::new(0x0102_0304_0506_0708);
    assert_eq!(endpoint.to_bytes(), ENDPOINT);
    assert_eq!(Endpoint::from_bytes(&ENDPOINT)?, endpoint);
    Ok(())
}

#[test]
fn each_kind_keeps_its_code() -> Outcome {
    use QpKind::*;
    let kinds = [
        Reliable,
        Unreliable,
        Datagram,
        XrcSender,
        XrcTarget,
        DcInitiator,
        DcTarget,
        Ethernet,
    ];
    for (code, kind) in (0..).zip(kinds) {
        let bare = Endpoint::new(kind, QpNumber::new(1));
        assert_eq!(bare.to_bytes()[4], code);
        assert_eq!(Endpoint::from_bytes(&bare.to_bytes())?, bare);
    }
    for (code, kind) in (1..).zip([GidKind::InfiniBand, GidKind::RoceV1, GidKind::RoceV2]) {
        assert_eq!(
            Endpoint::from_bytes(&changed(ENDPOINT, 5, code))?.gid_kind,
            Some(kind)
        );
    }
    Ok(())
}

#[test]
fn a_remote_region_has_its_golden_bytes() -> Outcome {
    let start = RemoteAddress::new(Address::new(0x7f01_0203_0400), RemoteKey::new(0xa1b2_c3d4));
    for (relaxed, bytes) in [(true, REGION), (false, changed(REGION, 7, 0))] {
        let region = RemoteRegion::new(start.with_relaxed_ordering(relaxed), (1 << 32) + 2);
        assert_eq!(region.to_bytes(), bytes);
        assert_eq!(RemoteRegion::from_bytes(&bytes)?, region);
    }
    Ok(())
}

#[test]
fn garbled_bytes_are_refused_with_the_reason() {
    let cases: [(&[u8], &str); 11] = [
        (b"", "they begin \"\""),
        (b"GET / HTTP/1.1", "they begin \"GET / HT\""),
        (&REGION, "they begin \"m5r\\x01"),
        (&ENDPOINT[..47], "there are 47, not 48"),
        (&[&ENDPOINT[..], b"\n"].concat(), "there are 49, not 48"),
        (
            &changed(ENDPOINT, 3, 2),
            "version 2, and this library reads version 1",
        ),
        (&changed(ENDPOINT, 4, 8), "transport"),
        (&changed(ENDPOINT, 5, 4), "kind of GID"),
        (&changed(ENDPOINT, 8, 1), "queue pair or sequence number"),
        (&changed(ENDPOINT, 12, 1), "queue pair or sequence number"),
        (&changed(ENDPOINT, 19, 1), "MTU"),
    ];
    for (bytes, reason) in cases {
        assert_error(
            Endpoint::from_bytes(bytes),
            ErrorKind::PeerGarbled,
            &["an endpoint", reason],
        );
    }
    let mut endless = REGION;
    endless[16..24].fill(0xff);
    for (bytes, reason) in [(&endless[..], "past the end"), (&ENDPOINT, "they begin")] {
        let read = RemoteRegion::from_bytes(bytes);
        assert_error(read, ErrorKind::PeerGarbled, &["a remote region", reason]);
    }
}

#[test]
fn whatever_is_accepted_is_written_back_alike() -> Outcome {
    for (at, to) in (0..48).flat_map(|at| (0..=255).map(move |to| (at, to))) {
        if let Ok(endpoint) = Endpoint::from_bytes(&changed(ENDPOINT, at, to)) {
            assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes())?, endpoint);
        }
        if let Ok(region) = RemoteRegion::from_bytes(&changed(REGION, at % 28, to)) {
            assert_eq!(RemoteRegion::from_bytes(&region.to_bytes())?, region);
        }
    }
    Ok(())
}
