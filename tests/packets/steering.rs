//! Which frames each rule takes.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::support::*;

fn each_field_selects_its_frames(rig: Rig) {
    let mut from_elsewhere = udp("10.0.0.1:80", b"");
    (from_elsewhere[5], from_elsewhere[11]) = (0x11, 0x19);
    let frames = [
        packet(false, None, "10.0.0.9:7000", "10.0.0.1:5000", b""),
        packet(false, Some(100), "10.1.0.9:7001", "10.0.0.2:5001", b""),
        packet(true, Some(101), "10.1.2.9:7000", "10.0.0.1:5000", b""),
        packet(false, None, "[fd00::9]:7000", "[fd00::1]:5000", b""),
        packet(true, None, "[fd01::9]:9", "[fd00::2]:443", b""),
        from_elsewhere,
    ];
    let (any, mac, v4, v6) = (Rule::new(), MacAddress::new, Ipv4Addr::new, |text: &str| {
        text.parse::<Ipv6Addr>().unwrap()
    });
    let cases: [(Rule, &[usize]); 17] = [
        (any, &[0, 1, 2, 3, 4, 5]),
        (Rule::sniffer(), &[0, 1, 2, 3, 4, 5]),
        (any.destination_mac(mac(OTHER_MAC)), &[0, 1, 2, 3, 4]),
        (
            any.source_mac(Masked::new(mac([0xff; 6]), mac([0, 0, 0, 0, 0, 0x10]))),
            &[5],
        ),
        (any.ether_type(0x86dd), &[3, 4]),
        (any.vlan(100), &[1]),
        (any.vlan(Masked::new(100, 0xfffe)), &[1, 2]),
        (
            any.source_ipv4(Masked::new(v4(10, 1, 9, 9), v4(255, 255, 0, 0))),
            &[1, 2],
        ),
        (any.destination_ipv4(v4(10, 0, 0, 1)), &[0, 2, 5]),
        (
            any.source_ipv6(Masked::new(v6("fd01::"), v6("ffff::"))),
            &[4],
        ),
        (any.destination_ipv6(v6("fd00::1")), &[3]),
        (any.tcp(), &[2, 4]),
        (any.udp(), &[0, 1, 3, 5]),
        (any.udp().source_port(7001), &[1]),
        (
            any.udp().destination_port(Masked::new(5000, 0xfffe)),
            &[0, 1, 3],
        ),
        (any.tcp().destination_port(443), &[4]),
        (
            any.vlan(101)
                .destination_ipv4(v4(10, 0, 0, 1))
                .tcp()
                .source_port(7000),
            &[2],
        ),
    ];
    let mut receiver = rig.receiver().build().unwrap();
    for (rule, expected) in cases {
        let _flow = receiver.attach(&rule).unwrap();
        frames.iter().for_each(|frame| rig.inject(frame));
        let expected: Vec<Vec<u8>> = expected
            .iter()
            .map(|&index| frames[index].clone())
            .collect();
        assert_eq!(drain(&mut receiver), expected, "{rule:?}");
    }
}

fn priorities_copies_and_leftovers_share_the_frames_out(rig: Rig) {
    let rules = [
        Rule::new().udp().destination_port(1).priority(1),
        Rule::new().udp().priority(2),
        Rule::new().udp().destination_port(2).pass_on(),
        Rule::leftovers(),
        Rule::sniffer(),
    ];
    let mut receivers = rules.map(|rule| {
        let receiver = rig.receiver().build().unwrap();
        (receiver.attach(&rule).unwrap(), receiver)
    });
    rig.inject(&udp("10.0.0.1:1", b""));
    (0..2).for_each(|_| rig.inject(&udp("10.0.0.1:2", b"")));
    (0..4).for_each(|_| rig.inject(&packet(true, None, "10.0.0.9:1", "10.0.0.1:1", b"")));
    assert_eq!(
        receivers
            .each_mut()
            .map(|(_, receiver)| drain(receiver).len()),
        [1, 2, 2, 4, 7]
    );
}

fn multicast_leftovers_leave_unicast_alone(rig: Rig) {
    let mut receiver = rig.receiver().build().unwrap();
    let _flow = receiver.attach(&Rule::multicast_leftovers()).unwrap();
    let mut multicast = udp(GROUP, b"");
    multicast[..6].copy_from_slice(&[1, 0, 0x5e, 1, 1, 1]);
    rig.inject(&udp("10.0.0.1:1", b""));
    rig.inject(&multicast);
    assert_eq!(drain(&mut receiver), [multicast]);
}

fn a_rule_that_makes_no_sense_is_named(rig: Rig) {
    let (receiver, any) = (rig.receiver().build().unwrap(), Rule::new());
    let both = any
        .source_ipv4(Ipv4Addr::LOCALHOST)
        .destination_ipv6(Ipv6Addr::LOCALHOST);
    assert_error(
        receiver.attach(&both),
        ErrorKind::InvalidInput,
        &["both IPv4 and IPv6"],
    );
    assert_error(
        receiver.attach(&any.source_port(1)),
        ErrorKind::InvalidInput,
        &["`udp` or `tcp`"],
    );
    assert_error(
        receiver.attach(&Rule::sniffer().udp()),
        ErrorKind::InvalidInput,
        &["sniffer"],
    );
    assert_error(
        receiver.attach(&any.priority(16)),
        ErrorKind::Limit,
        &["priority", "15"],
    );
    assert_error(
        receiver.attach(&any.vlan(4096)),
        ErrorKind::Limit,
        &["VLAN", "4095"],
    );
}

on_both_paths!(
    each_field_selects_its_frames,
    priorities_copies_and_leftovers_share_the_frames_out,
    multicast_leftovers_leave_unicast_alone,
    a_rule_that_makes_no_sense_is_named,
);
