//! Frames as they reach the wire.

use etherparse::{PacketBuilder, SlicedPacket, VlanId};
use mlx5_direct::transport::Ethernet;

use crate::support::*;

fn sender(rig: &Rig) -> (QueuePair<Ethernet>, CompletionQueue) {
    rig.nic.set_recording(true);
    let cq = rig.worker.completion_queue(64).unwrap();
    (
        rig.interface
            .sender(&rig.worker, &cq)
            .send_depth(4)
            .build()
            .unwrap(),
        cq,
    )
}

fn padded(frame: &[u8]) -> Vec<u8> {
    let mut frame = frame.to_vec();
    frame.resize(frame.len().max(60), 0);
    frame
}

fn route(rig: &Rig) -> UdpRoute {
    let (from, to) = (
        "10.0.0.1:6000".parse().unwrap(),
        "10.0.0.9:7000".parse().unwrap(),
    );
    UdpRoute::via(&rig.interface, MacAddress::new(PEER_MAC), from, to)
}

/// What `route` must put on the wire, with the checksums of another implementation.
fn expected(vlan: Option<u16>, payload: &[u8]) -> Vec<u8> {
    let (link, mut frame) = (PacketBuilder::ethernet2([0; 6], PEER_MAC), Vec::new());
    let ip = match vlan {
        Some(id) => {
            link.single_vlan(VlanId::try_new(id).unwrap())
                .ipv4([10, 0, 0, 1], [10, 0, 0, 9], 64)
        }
        None => link.ipv4([10, 0, 0, 1], [10, 0, 0, 9], 64),
    };
    ip.udp(6000, 7000).write(&mut frame, payload).unwrap();
    padded(&frame)
}

fn frames_of_every_length_and_form_leave_intact(rig: Rig) {
    let (mut qp, cq) = sender(&rig);
    let pool = BufferPool::new(&rig.interface, 1, 10_000).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for len in (18..=226).chain([1514, 10_000]) {
        let frame: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
        qp.post(Request::frame(pool.copy_of(&frame).unwrap()).id(len as u64))
            .unwrap();
        if len <= 226 {
            let (front, back) = frame.split_at(random.usize(..=len));
            let mut batch = qp.batch();
            batch.post(Request::frame(&frame)).unwrap();
            batch.post(Request::frame(&[front, back])).unwrap();
            batch.ring();
            qp.post(Request::frame(&frame)).unwrap();
        }
        assert_eq!(
            rig.sent(),
            vec![padded(&frame); if len <= 226 { 4 } else { 1 }]
        );
        let done: Vec<u64> = cq.poll().map(|done| done.unwrap().id()).collect();
        assert_eq!(done, [len as u64]);
    }
}

fn datagrams_leave_with_their_lengths_and_checksums(rig: Rig) {
    let (mut qp, cq) = sender(&rig);
    let pool = BufferPool::new(&rig.interface, 1, 1518).unwrap();
    for (vlan, route) in [
        (None, route(&rig)),
        (
            Some(100),
            route(&rig).vlan(5, 0).unwrap().vlan(100, 0).unwrap(),
        ),
    ] {
        for len in [0, 1, 17, 18, 100, 180] {
            let (payload, mut buffer) = (vec![len as u8; len], pool.take().unwrap());
            qp.send_udp(&route, &payload).unwrap();
            route.write_frame(&payload, &mut buffer).unwrap();
            qp.post(Request::frame(buffer).checksums()).unwrap();
            assert_eq!(rig.sent(), vec![expected(vlan, &payload); 2]);
            assert_eq!(cq.poll().filter(Result::is_ok).count(), 1);
        }
    }
}

fn a_route_sets_its_hops_class_and_priority(rig: Rig) {
    let (mut qp, _cq) = sender(&rig);
    let route = route(&rig)
        .hop_limit(3)
        .vlan(9, 5)
        .unwrap()
        .traffic_class(0xb8);
    qp.send_udp(&route, b"x").unwrap();
    let sent = rig.sent().remove(0);
    let ip = SlicedPacket::from_ethernet(&sent)
        .unwrap()
        .net
        .unwrap()
        .ipv4_ref()
        .unwrap()
        .header()
        .to_header();
    assert_eq!(
        (ip.time_to_live, ip.dscp.value(), &sent[14..16]),
        (3, 46, &[0xa0, 9][..])
    );
    assert_eq!(ip.header_checksum, ip.calc_header_checksum());
}

fn patch_and_fire<const N: usize>(rig: &Rig, qp: &mut QueuePair<Ethernet>, cq: &CompletionQueue) {
    let mut order = route(rig).prepare::<N>().unwrap();
    for price in 1..40 {
        order.payload_mut()[42..].fill(price);
        match price % 3 {
            0 => qp.fire(&order).unwrap(),
            1 => qp.trigger().unwrap().fire(&order).unwrap(),
            _ => qp.send_udp(&route(rig), &order.payload()[42..]).unwrap(),
        }
        assert_eq!(rig.sent(), [expected(None, &vec![price; N - 42])]);
        assert_eq!(cq.poll().count(), 0);
    }
}

fn prepared_frames_are_patched_and_leave_with_valid_checksums(rig: Rig) {
    let (mut qp, cq) = sender(&rig);
    patch_and_fire::<42>(&rig, &mut qp, &cq);
    patch_and_fire::<64>(&rig, &mut qp, &cq);
    patch_and_fire::<99>(&rig, &mut qp, &cq);
    patch_and_fire::<226>(&rig, &mut qp, &cq);
    qp.fire(&Request::frame(&[7; 18]).prepare()).unwrap();
    qp.fire(&Request::frame(&[8; 34]).prepare()).unwrap();
    qp.flush(1).unwrap();
    assert_eq!(rig.sent(), [padded(&[7; 18]), padded(&[8; 34])]);
    assert_eq!(
        cq.poll().next().unwrap().unwrap().operation(),
        Operation::Flush
    );
}

fn a_frame_out_of_bounds_is_refused_and_given_back(rig: Rig) {
    let (mut qp, _cq) = sender(&rig);
    let (pool, route) = (
        BufferPool::new(&rig.interface, 1, 10_001).unwrap(),
        route(&rig),
    );
    assert_eq!(
        qp.post(Request::frame(&[0; 17])),
        Err(PostError::FrameTooShort)
    );
    assert_eq!(qp.post(Request::frame(())), Err(PostError::FrameTooShort));
    assert_eq!(
        qp.fire(&Request::frame(&[]).prepare()),
        Err(PostError::FrameTooShort)
    );
    assert_eq!(
        qp.trigger()
            .unwrap()
            .fire(&Request::frame(&[0; 17]).prepare()),
        Err(PostError::FrameTooShort)
    );
    assert_eq!(
        qp.send_udp(&route, &[0; 185]),
        Err(PostError::InlineTooLong { limit: 226 })
    );
    assert_eq!(
        qp.send_udp(&route, &vec![0; 70_000]),
        Err(PostError::MessageTooLong { limit: 9950 })
    );
    for (len, error) in [
        (17, PostError::FrameTooShort),
        (10_001, PostError::MessageTooLong { limit: 10_000 }),
    ] {
        let refused = qp
            .post(Request::frame(pool.take_len(len).unwrap()))
            .unwrap_err();
        assert_eq!((refused.error, refused.payload.len()), (error, len));
    }
    assert!(
        route
            .write_frame(&vec![0; 9951], &mut pool.take().unwrap())
            .is_err()
    );
    assert_error(route.prepare::<41>(), ErrorKind::InvalidInput, &["42"]);
    assert_error(route.vlan(4095, 0), ErrorKind::Limit, &["VLAN id"]);
    assert!(rig.sent().is_empty());
}

fn a_reset_sender_sends_again(rig: Rig) {
    let (mut qp, _cq) = sender(&rig);
    assert!(qp.reset().unwrap().is_empty());
    qp.send_udp(&route(&rig), b"again").unwrap();
    assert_eq!(rig.sent(), [expected(None, b"again")]);
}

#[test]
fn a_datagram_crosses_a_fabric_to_its_subscriber() {
    let fabric = tempfile::tempdir().unwrap();
    let plug = || {
        SoftDevice::builder()
            .port(PortConfig::new(Link::Roce))
            .fabric(fabric.path())
            .plug()
            .unwrap()
    };
    let nics = [plug(), plug()];
    let [near, far] = nics
        .each_ref()
        .map(|nic| Interface::open(nic.name()).unwrap());
    let (sending, listening) = (Worker::new(&near).unwrap(), Worker::new(&far).unwrap());
    let mut receiver = far.receiver(&listening).depth(8).build().unwrap();
    let _subscription = receiver.subscribe(address(GROUP)).unwrap();
    let mut qp = near
        .sender(&sending, &sending.completion_queue(8).unwrap())
        .build()
        .unwrap();
    qp.send_udp(
        &UdpRoute::new(&near, 6000, GROUP.parse().unwrap()).unwrap(),
        b"tick",
    )
    .unwrap();
    assert!(receiver.wait(std::time::Duration::from_secs(60)).unwrap());
    let frame = receiver.poll().unwrap().unwrap();
    assert!(frame.checksums_valid());
    assert_eq!(frame[..6], [1, 0, 0x5e, 1, 1, 1]);
    assert_eq!(
        (frame.udp().unwrap().source(), frame.udp_payload().unwrap()),
        (address("127.0.0.1:6000"), &b"tick"[..])
    );
}

on_both_paths!(
    frames_of_every_length_and_form_leave_intact,
    datagrams_leave_with_their_lengths_and_checksums,
    a_route_sets_its_hops_class_and_priority,
    prepared_frames_are_patched_and_leave_with_valid_checksums,
    a_frame_out_of_bounds_is_refused_and_given_back,
    a_reset_sender_sends_again,
);
