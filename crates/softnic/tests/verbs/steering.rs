//! Which queue a frame goes to, and which rules are refused.

use etherparse::PacketBuilder;

use crate::rig::*;

const DONT_TRAP: u32 = IBV_FLOW_ATTR_FLAGS_DONT_TRAP;

/// Gives each rule a queue, and counts the copies of the frame in each.
fn copies<const N: usize>(rules: [FlowRule; N], frame: &[u8]) -> [usize; N] {
    let host = Host::new(ethernet());
    let taps = rules.map(|rule| Tap::with(&host, &rule));
    host.device.inject_frame(1, frame);
    taps.map(|tap| tap.frames().len())
}

fn takes(rule: &FlowRule, frame: &[u8]) -> bool {
    copies([rule.clone()], frame) == [1]
}

#[test]
fn each_field_is_matched() {
    let v4 = udp(GROUP_MAC, 7, b"data");
    let mut v6 = Vec::new();
    let builder = PacketBuilder::ethernet2(SOURCE_MAC, OTHER_MAC).ipv6([1; 16], [2; 16], 8);
    builder.tcp(1, 2, 3, 4).write(&mut v6, b"data").unwrap();
    // The frame, the field's place in it, and its place in the filter.
    for (frame, field, kind, offset) in [
        (&v4, 0..6, IBV_FLOW_SPEC_ETH, 0),
        (&v4, 6..12, IBV_FLOW_SPEC_ETH, 6),
        (&v4, 12..14, IBV_FLOW_SPEC_ETH, 12),
        (&tagged(&v4, 0x8100, 5), 14..16, IBV_FLOW_SPEC_ETH, 14),
        (&v4, 26..30, IBV_FLOW_SPEC_IPV4, 0),
        (&v4, 30..34, IBV_FLOW_SPEC_IPV4, 4),
        (&v4, 23..24, IBV_FLOW_SPEC_IPV4_EXT, 8),
        (&v4, 15..16, IBV_FLOW_SPEC_IPV4_EXT, 9),
        (&v4, 36..38, IBV_FLOW_SPEC_UDP, 0),
        (&v4, 34..36, IBV_FLOW_SPEC_UDP, 2),
        (&v6, 22..38, IBV_FLOW_SPEC_IPV6, 0),
        (&v6, 38..54, IBV_FLOW_SPEC_IPV6, 16),
        (&v6, 16..18, IBV_FLOW_SPEC_IPV6, 34),
        (&v6, 20..21, IBV_FLOW_SPEC_IPV6, 36),
        (&v6, 56..58, IBV_FLOW_SPEC_TCP, 0),
    ] {
        let rule = FlowRule::any().matching(kind, offset, &frame[field.clone()]);
        let mut other = frame.clone();
        other[field.end - 1] ^= 4;
        assert!(takes(&rule, frame) && !takes(&rule, &other), "{field:?}");
    }
    assert!(!takes(
        &FlowRule::any().matching(IBV_FLOW_SPEC_IPV4, 0, &[]),
        &v6
    ));
    assert!(!takes(
        &FlowRule::any().matching(IBV_FLOW_SPEC_TCP, 0, &[0, 7]),
        &v4
    ));
    let subnet = |value: &[u8]| FlowRule::any().masked(IBV_FLOW_SPEC_IPV4, 4, value, &[255, 255]);
    assert!(takes(&subnet(&[239, 1]), &v4) && !takes(&subnet(&[239, 2]), &v4));
}

#[test]
fn tags_and_options_are_looked_past_and_fragments_have_no_ports() {
    let (rule, frame) = (FlowRule::any().udp_port(7), udp(GROUP_MAC, 7, b"data"));
    let once = tagged(&frame, 0x8100, 5);
    assert!(takes(&rule, &once) && takes(&rule, &tagged(&once, 0x88a8, 6)));
    let vlan_zero = FlowRule::any().matching(IBV_FLOW_SPEC_ETH, 14, &[0, 0]);
    assert!(takes(&vlan_zero, &tagged(&frame, 0x8100, 0)) && !takes(&vlan_zero, &frame));

    let mut with_options = [&frame[..34], &[1; 4], &frame[34..]].concat();
    (with_options[14], with_options[17]) = (0x46, frame[17] + 4);
    assert!(takes(&rule, &with_options));
    let mut fragment = frame;
    fragment[21] = 1;
    assert!(!takes(&rule, &fragment));
}

#[test]
fn the_lowest_priority_number_takes_the_frame_unless_it_does_not_trap() {
    let (rule, frame) = (FlowRule::normal, udp(OTHER_MAC, 7, b""));
    assert_eq!(
        copies([rule(2, 0), rule(1, 0), rule(3, 0)], &frame),
        [0, 1, 0]
    );
    assert_eq!(
        copies([rule(1, 0), rule(1, DONT_TRAP), rule(3, 0)], &frame),
        [1, 1, 0]
    );
    assert_eq!(copies([rule(1, 0).dropping(), rule(2, 0)], &frame), [0, 0]);
}

#[test]
fn equal_rules_each_get_a_copy_and_overlapping_ones_do_not() {
    let (port, frame) = (FlowRule::any().udp_port(7), udp(OTHER_MAC, 7, b""));
    assert_eq!(
        copies([port.clone(), FlowRule::any(), port.clone()], &frame),
        [1, 0, 1]
    );

    let host = Host::new(ethernet());
    let tap = Tap::with(&host, &port);
    port.attach(tap.qp).unwrap();
    host.device.inject_frame(1, &frame);
    assert_eq!(tap.frames().len(), 1);
    assert_eq!(port.tag(1).attach(tap.qp).err(), Some(Errno::EXIST));
}

#[test]
fn a_multicast_rule_comes_after_every_priority() {
    let group = FlowRule::normal(0, 0).matching(IBV_FLOW_SPEC_ETH, 0, &GROUP_MAC);
    let frame = udp(GROUP_MAC, 7, b"");
    assert_eq!(copies([group, FlowRule::normal(15, 0)], &frame), [0, 1]);
}

#[test]
fn sniffers_see_everything_and_default_rules_what_is_left() {
    for (mac, port, expected) in [
        (GROUP_MAC, 7, [1, 1, 0, 0]),
        (GROUP_MAC, 8, [0, 1, 1, 1]),
        (OTHER_MAC, 8, [0, 1, 1, 0]),
        // The kernel takes these two.
        ([0; 6], 8, [0, 1, 0, 0]),
        ([0xff; 6], 8, [0, 1, 0, 0]),
    ] {
        let rules = [
            FlowRule::any().udp_port(7),
            FlowRule::of(IBV_FLOW_ATTR_SNIFFER),
            FlowRule::of(IBV_FLOW_ATTR_ALL_DEFAULT),
            FlowRule::of(IBV_FLOW_ATTR_MC_DEFAULT),
        ];
        assert_eq!(copies(rules, &udp(mac, port, b"")), expected);
    }
}

#[test]
fn a_flow_holds_its_qp_until_it_is_destroyed() {
    let host = Host::new(ethernet());
    let tap = Tap::empty(&host, 0);
    let flow = FlowRule::any().attach(tap.qp).unwrap();
    tap.post(1);
    assert_eq!(tap.qp.destroy(), Err(Errno::BUSY));
    assert_eq!(host.device.live_objects().flows, 1);
    flow.destroy();
    host.device.inject_frame(1, &udp(OTHER_MAC, 7, b""));
    assert_eq!((tap.frames().len(), tap.qp.destroy()), (0, Ok(())));
}

#[test]
fn bad_rules_are_refused_as_by_the_driver() {
    let host = Host::new(ethernet());
    let (qp, any) = (Tap::empty(&host, 0).qp, FlowRule::any);
    let mut second_port = any();
    second_port.attributes.port = 2;
    let mut untrapped_default = FlowRule::of(IBV_FLOW_ATTR_ALL_DEFAULT);
    untrapped_default.attributes.flags = DONT_TRAP;
    let arp = any().matching(IBV_FLOW_SPEC_ETH, 12, &[8, 6]);
    let cases = [
        (second_port, Errno::INVAL),
        (untrapped_default, Errno::INVAL),
        (FlowRule::normal(16, 0), Errno::NOMEM),
        (any().tag(1 << 24), Errno::INVAL),
        (
            any().masked(IBV_FLOW_SPEC_IPV4, 4, &GROUP, &[255]),
            Errno::INVAL,
        ),
        (arp.matching(IBV_FLOW_SPEC_IPV4, 4, &GROUP), Errno::INVAL),
        (
            any().matching(IBV_FLOW_SPEC_IPV4_EXT, 8, &[6]).udp_port(7),
            Errno::INVAL,
        ),
        (
            any().matching(IBV_FLOW_SPEC_IPV4_EXT, 10, &[64]),
            Errno::OPNOTSUPP,
        ),
        (
            any().matching(IBV_FLOW_SPEC_VXLAN_TUNNEL, 3, &[1]),
            Errno::OPNOTSUPP,
        ),
        (
            FlowRule::normal(0, IBV_FLOW_ATTR_FLAGS_EGRESS),
            Errno::OPNOTSUPP,
        ),
    ];
    for (number, (rule, errno)) in cases.into_iter().enumerate() {
        assert_eq!(rule.attach(qp).err(), Some(errno), "case {number}");
    }
    assert_eq!(
        any().attach(End::new(&host, IBV_QPT_RC).qp).err(),
        Some(Errno::INVAL)
    );
    assert_eq!(host.device.live_objects().flows, 0);
}
