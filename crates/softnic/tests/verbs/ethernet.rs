//! Sending and receiving frames.

use std::{fs, time::SystemTime};

use etherparse::PacketBuilder;
use mlx5_softnic::{Faults, Link, PortConfig, Rule};
use rustix::thread::{CapabilitySet, capabilities};

use crate::rig::{process::give_up, *};

const PAYLOAD: &[u8] = b"an odd number of bytes.";

/// UDP and TCP over IPv4 and IPv6, each with the places of its checksums and its CQE header types.
fn samples() -> Vec<(Vec<u8>, Vec<usize>, u8)> {
    let mut samples = Vec::new();
    for (is_v4, is_udp) in [(true, true), (true, false), (false, true), (false, false)] {
        let link = PacketBuilder::ethernet2(SOURCE_MAC, OTHER_MAC);
        let (ip, mut checksums, transport_at, ip_type) = match is_v4 {
            true => (link.ipv4(SOURCE, GROUP, 8), vec![24], 34, 2 << 2),
            false => (link.ipv6([1; 16], [2; 16], 8), vec![], 54, 1 << 2),
        };
        let mut frame = Vec::new();
        match is_udp {
            true => ip.udp(1, 2).write(&mut frame, PAYLOAD).unwrap(),
            false => ip
                .tcp(1, 2, 3, 4)
                .ack(5)
                .write(&mut frame, PAYLOAD)
                .unwrap(),
        }
        checksums.push(transport_at + if is_udp { 6 } else { 16 });
        let types = ip_type | if is_udp { 2 << 4 } else { 4 << 4 };
        let shifted = checksums.iter().map(|at| at + 4).collect();
        samples.push((tagged(&frame, 0x8100, 5), shifted, types));
        samples.push((frame, checksums, types));
    }
    samples
}

#[test]
fn frames_reach_every_other_device_of_the_fabric() {
    let fabric = tempfile::tempdir().unwrap();
    let [here, there, yonder] = [(); 3].map(|()| Host::new(ethernet().fabric(fabric.path())));
    let taps = [&here, &there, &yonder].map(|host| Tap::with(host, &FlowRule::any()));
    // Enough for several laps of both rings.
    for length in 18..200 {
        let frame = udp(GROUP_MAC, 7, &vec![length; length.into()]);
        let inline = IBV_SEND_INLINE * u32::from(length % 2 == 0 && length < 150);
        taps[0].send(&here, &frame, IBV_SEND_SIGNALED | inline);
        assert_eq!(taps[0].cq.statuses(), [IBV_WC_SUCCESS]);
        for (host, tap) in [(&there, &taps[1]), (&yonder, &taps[2])] {
            host.settle();
            assert_eq!(tap.frames(), [&frame[..]]);
        }
    }
    assert_eq!(here.broken_rules(), []);
}

#[test]
fn a_context_hears_itself_only_by_sniffing_or_on_request() {
    let host = Host::new(ethernet());
    let sniffer = Tap::with(&host, &FlowRule::of(IBV_FLOW_ATTR_SNIFFER));
    let taps = [
        0,
        MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_MC,
        MLX5DV_QP_CREATE_TIR_ALLOW_SELF_LOOPBACK_UC,
    ]
    .map(|flags| Tap::empty(&host, flags));
    for tap in &taps {
        FlowRule::any().attach(tap.qp).unwrap();
        tap.post(4);
    }
    for (mac, expected) in [
        (GROUP_MAC, [0, 1, 0]),
        ([0; 6], [0, 0, 1]),
        (OTHER_MAC, [0; 3]),
    ] {
        taps[0].send(&host, &udp(mac, 7, PAYLOAD), 0);
        assert_eq!(taps.each_ref().map(|tap| tap.frames().len()), expected);
        assert_eq!(sniffer.frames().len(), 1);
    }
}

#[test]
fn another_context_hears_multicast_and_another_port_everything() {
    let mut host = Host::new(ethernet().port(PortConfig::new(Link::Roce)));
    let sender = Tap::empty(&host, 0);
    let mut on_second_port = FlowRule::any();
    on_second_port.attributes.port = 2;
    let other_port = Tap::with(&host, &on_second_port);
    host.open_again();
    let other_context = Tap::with(&host, &FlowRule::any());
    for (mac, expected) in [(GROUP_MAC, 1), ([0; 6], 1), (OTHER_MAC, 0)] {
        sender.send(&host, &udp(mac, 7, PAYLOAD), 0);
        assert_eq!(other_context.frames().len(), expected);
        assert_eq!(other_port.frames().len(), 1);
    }
}

#[test]
fn a_short_frame_is_padded_after_its_checksums() {
    let host = Host::new(ethernet());
    host.device.set_recording(true);
    let mut frame = udp(OTHER_MAC, 7, b"x");
    Tap::empty(&host, 0).send(&host, &frame, IBV_SEND_IP_CSUM);
    frame.resize(60, 0);
    assert_eq!(host.device.take_sent_frames(), [frame]);
}

#[test]
fn checksums_are_filled_in_only_on_request() {
    let host = Host::new(ethernet());
    host.device.set_recording(true);
    for (good, checksums, _) in samples() {
        let (tap, mut blank) = (Tap::empty(&host, 0), good.clone());
        checksums
            .iter()
            .for_each(|&at| blank[at..at + 2].fill(0x55));
        tap.send(&host, &blank, IBV_SEND_IP_CSUM);
        tap.send(&host, &blank, 0);
        assert_eq!(host.device.take_sent_frames(), [good, blank]);
    }
}

#[test]
fn a_completion_tells_the_headers_and_which_checksums_hold() {
    let host = Host::new(ethernet());
    let tap = Tap::with(&host, &FlowRule::any());
    let mut ring = CompletionRing::of(tap.cq);
    let raw = SendRing::of(tap.qp);
    let mut count = Qp::DEPTH as u16;
    let mut status = |frame: &[u8]| {
        host.device.inject_frame(1, frame);
        count += 1;
        raw.set_receive_record(count);
        let entry = ring.take().pop().unwrap();
        [entry[28], entry[29]]
    };
    for (good, checksums, types) in samples() {
        assert_eq!(status(&good), [0b111, types]);
        assert_eq!(status(&[&good[..], &[9; 5]].concat()), [0b111, types]);
        let mut bad = good.clone();
        *bad.last_mut().unwrap() ^= 1;
        assert_eq!(status(&bad), [0b011, types]);
        assert_eq!(status(&good[..good.len() - 1]), [0b011, types & 0xf]);
        if let [ip, _] = checksums[..] {
            let mut bad = good.clone();
            bad[ip] ^= 1;
            assert_eq!(status(&bad), [0b101, types]);
        }
    }
    let mut frame = udp(OTHER_MAC, 7, PAYLOAD);
    frame[40..42].fill(0);
    assert_eq!(status(&frame)[0], 0b111);
    frame[20] |= 0x20;
    assert_eq!(status(&frame)[1], 0x80 | 2 << 2);
    assert_eq!(status(&[7; 14]), [0b001, 0]);
}

#[test]
fn libmlx5_reads_the_checksum_the_tag_and_the_time() {
    let host = Host::new(ethernet());
    let tap = Tap::with(&host, &FlowRule::any().tag(0xabcdef));
    let frame = udp(OTHER_MAC, 7, PAYLOAD);
    host.device.inject_frame(1, &frame);
    assert_ne!(tap.cq.poll()[0].wc_flags & IBV_WC_IP_CSUM_OK, 0);

    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let before = now();
    host.device.inject_frame(1, &frame);
    let (tag, stamp) = tap.tag_and_nanoseconds();
    assert_eq!(tag, 0xabcdef);
    let slack = 1_000_000_000;
    assert!((before - slack..now() + slack).contains(&stamp));
    host.device.inject_frame(1, &frame);
    assert!(tap.tag_and_nanoseconds().1 > stamp);
}

#[test]
fn frames_that_find_no_buffer_are_counted_in_sysfs() {
    let host = Host::new(ethernet());
    let tap = Tap::with(&host, &FlowRule::any().udp_port(7));
    assert_eq!(out_of_buffer(&host), 0);
    for port in [7, 8].repeat(Qp::DEPTH as usize + 11) {
        host.device.inject_frame(1, &udp(GROUP_MAC, port, PAYLOAD));
    }
    assert_eq!(tap.frames().len(), Qp::DEPTH as usize);
    assert_eq!(out_of_buffer(&host), 11);
}

#[test]
fn receives_count_from_rtr_on() {
    let host = Host::new(ethernet());
    let (tap, frame) = (Tap::empty(&host, 0), udp(OTHER_MAC, 7, PAYLOAD));
    FlowRule::any().attach(tap.qp).unwrap();
    tap.qp.enter(IBV_QPS_RESET).unwrap();
    host.device.inject_frame(1, &frame);
    tap.qp.bring_to(IBV_QPS_INIT, towards(host.path(), tap.qp));
    tap.post(1);
    host.device.inject_frame(1, &frame);
    tap.qp.enter(IBV_QPS_RTR).unwrap();
    host.device.inject_frame(1, &frame);
    assert_eq!((tap.frames().len(), out_of_buffer(&host)), (1, 1));
}

#[test]
fn a_frame_too_long_for_its_buffer_fails_alone() {
    let host = Host::new(ethernet());
    let tap = Tap::with(&host, &FlowRule::any());
    for length in [SLOT + 1, 13, SLOT] {
        host.device.inject_frame(1, &vec![2; length]);
    }
    assert_eq!(tap.cq.statuses(), [IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS]);
    tap.qp.enter(IBV_QPS_ERR).unwrap();
    assert_eq!(tap.cq.statuses(), [IBV_WC_WR_FLUSH_ERR; 14]);
}

#[test]
fn a_send_that_inlines_too_little_is_reported() {
    let host = Host::new(ethernet());
    let tap = Tap::empty(&host, 0);
    let (ring, mut completions) = (SendRing::of(tap.qp), CompletionRing::of(tap.cq));
    let body = [[0; 16], data_segment(tap.memory.at(0, 60))];
    ring.post(0, &ring.wqe(0, 0x0a, &body));
    host.settle();
    assert_eq!(completions.syndromes(), [0x02]);
    let violation = host.device.take_violations().remove(0);
    assert_eq!(violation.rule, Rule::MalformedWqe);
    assert!(violation.to_string().contains("18 bytes"), "{violation}");
    assert_eq!(tap.qp.state(), IBV_QPS_SQE);
}

#[test]
fn loss_and_a_dead_port_swallow_frames() {
    let host = Host::new(ethernet());
    let (tap, frame) = (
        Tap::with(&host, &FlowRule::any()),
        udp(OTHER_MAC, 7, PAYLOAD),
    );
    host.device.set_recording(true);
    host.device.set_faults(Faults::new(0).loss(1.0));
    tap.send(&host, &frame, IBV_SEND_SIGNALED);
    host.device
        .set_faults(Faults::new(0).delay(1.0).port_down_after(1));
    tap.send(&host, &frame, IBV_SEND_SIGNALED);
    tap.send(&host, &frame, IBV_SEND_SIGNALED);
    host.device.inject_frame(1, &frame);
    assert_eq!(tap.cq.statuses(), [IBV_WC_SUCCESS; 3]);
    assert_eq!(host.device.take_sent_frames(), [frame]);
}

#[test]
fn damaged_frames_pass_unchanged() {
    let host = Host::new(ethernet());
    let tap = Tap::with(&host, &FlowRule::of(IBV_FLOW_ATTR_SNIFFER));
    let (samples, mut random) = (samples(), fastrand::Rng::with_seed(6));
    for _ in 0..5000 {
        let mut frame = samples[random.usize(..samples.len())].0.clone();
        for _ in 0..random.usize(..4) {
            let at = random.usize(12..60);
            frame[at] = [random.u8(..), 0, 44, 0x4f][random.usize(..4)];
        }
        frame.truncate(random.usize(18..150));
        host.device.inject_frame(1, &frame);
        assert_eq!(tap.frames(), [&frame[..]]);
        tap.send(&host, &frame, IBV_SEND_IP_CSUM | IBV_SEND_SIGNALED);
        assert_eq!(tap.cq.statuses(), [IBV_WC_SUCCESS; 2]);
        tap.post(1);
    }
}

#[test]
fn a_raw_qp_may_lack_either_queue() {
    let host = Host::new(ethernet());
    let mut end = End::new(&host, IBV_QPT_RAW_PACKET);
    let new = |adjust: fn(&mut ibv_qp_init_attr)| {
        let qp = Qp::with(host.pd, end.cq, IBV_QPT_RAW_PACKET, adjust).unwrap();
        qp.bring_to(IBV_QPS_RTS, towards(host.path(), qp));
        qp
    };
    let receiver = new(|qp| qp.cap.max_send_wr = 0);
    end.qp = new(|qp| qp.cap.max_recv_wr = 0);
    let sniffer = FlowRule::of(IBV_FLOW_ATTR_SNIFFER);
    assert_eq!(sniffer.attach(end.qp).err(), Some(Errno::INVAL));
    sniffer.attach(receiver).unwrap();
    receiver.receive(end.memory.at(100, 100));
    end.send(100);
    host.settle();
    assert_eq!(end.cq.statuses(), [IBV_WC_SUCCESS; 2]);
}

#[test]
fn only_an_ethernet_port_has_raw_qps_and_an_interface() {
    let raw_qp = |host: &Host| Qp::new(host.pd, host.cq(4, None).unwrap(), IBV_QPT_RAW_PACKET);
    let steers = |host: &Host| {
        host.attributes().orig_attr.device_cap_flags & IBV_DEVICE_MANAGED_FLOW_STEERING != 0
    };
    let infiniband = Host::new(stepped());
    assert_eq!(raw_qp(&infiniband).err(), Some(Errno::OPNOTSUPP));
    assert!(!steers(&infiniband) && !infiniband.sysfs().join("device/net").exists());

    let mixed = Host::new(ethernet().port(PortConfig::new(Link::InfiniBand)));
    let qp = raw_qp(&mixed).unwrap();
    let on_infiniband = ibv_qp_attr {
        qp_state: IBV_QPS_INIT,
        port_num: 2,
        ..Default::default()
    };
    assert_eq!(
        qp.modify(on_infiniband, IBV_QP_STATE | IBV_QP_PORT),
        Err(Errno::INVAL)
    );
    assert!(steers(&mixed) && mixed.sysfs().join("device/net/lo").is_symlink());
    let interface = fs::read_to_string(mixed.sysfs().join("ports/1/gid_attrs/ndevs/0"));
    assert_eq!(interface.unwrap(), "lo\n");
}

/// Capabilities belong to a thread, so this one has its own.
#[test]
fn cap_net_raw_is_needed_only_on_request() {
    let test = || {
        let [lenient, strict] = [ethernet(), ethernet().require_net_raw()].map(Host::new);
        let raw_qp = |host: &Host| Qp::new(host.pd, host.cq(4, None).unwrap(), IBV_QPT_RAW_PACKET);
        let capable = (capabilities(None).unwrap().effective).contains(CapabilitySet::NET_RAW);
        let earlier = raw_qp(&strict);
        assert_eq!(earlier.is_ok(), capable);
        give_up(CapabilitySet::NET_RAW);
        assert_eq!(raw_qp(&strict).err(), Some(Errno::PERM));
        if let Ok(qp) = earlier {
            assert_eq!(FlowRule::any().attach(qp).err(), Some(Errno::PERM));
        }
        assert!(FlowRule::any().attach(raw_qp(&lenient).unwrap()).is_ok());
    };
    std::thread::spawn(test).join().unwrap();
}
