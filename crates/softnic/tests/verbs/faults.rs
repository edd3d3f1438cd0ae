//! Seeded faults.

use std::os::unix::process::ExitStatusExt;

use mlx5_softnic::{Faults, SoftDevice};

use crate::rig::{
    process::{is_child, rerun},
    *,
};

/// Which of 200 writes arrive.
fn arrivals(qp_type: ibv_qp_type, faults: Faults) -> Vec<u8> {
    let (host, a, b) = pair(qp_type);
    host.device.set_faults(faults);
    a.memory.buffer.write(0, &[1]);
    for offset in 0..200 {
        a.qp.post(
            a.request(IBV_WR_RDMA_WRITE, b, 1)
                .remote(b.memory.at(offset, 1)),
        );
        host.settle();
        assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
    }
    b.memory.buffer.read(0, 200)
}

#[test]
fn loss_follows_its_seed_and_spares_reliable_transports() {
    let lossy = |seed| Faults::new(seed).loss(0.25);
    let pattern = arrivals(IBV_QPT_UC, lossy(1));
    let lost = pattern.iter().filter(|&&byte| byte == 0).count();
    assert!((25..75).contains(&lost), "{lost} of 200 lost");
    assert_eq!(arrivals(IBV_QPT_UC, lossy(1)), pattern);
    assert_ne!(arrivals(IBV_QPT_UC, lossy(2)), pattern);
    assert_eq!(arrivals(IBV_QPT_RC, lossy(1)), [1; 200]);
}

#[test]
fn a_uc_message_that_lost_a_packet_is_never_completed() {
    const LENGTH: usize = 200_000;
    let (host, a, b) = pair(IBV_QPT_UC);
    let [source, target] = [(); 2].map(|()| host.pd.region(LENGTH, ALL_ACCESS).unwrap());
    host.device.set_faults(Faults::new(3).loss(0.2));
    b.qp.receive(target.at(0, LENGTH));
    let mut whole = 0;
    for round in 1..=30 {
        source.buffer.write(0, &vec![round; LENGTH]);
        a.qp.post(Request::send(source.at(0, LENGTH)));
        host.settle();
        assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
        if let Some(status) = b.cq.statuses().pop() {
            assert_eq!(status, IBV_WC_SUCCESS);
            assert!(target.buffer.read(0, LENGTH) == vec![round; LENGTH]);
            b.qp.receive(target.at(0, LENGTH));
            whole += 1;
        }
    }
    assert!((1..30).contains(&whole), "{whole}");
}

#[test]
fn delay_holds_packets_back_and_keeps_their_order() {
    let (host, a, b) = pair(IBV_QPT_RC);
    host.device.set_faults(Faults::new(1).delay(0.5));
    for length in 1..=16 {
        b.receive(16);
        a.send(length);
    }
    host.device.step();
    let mut received = b.cq.poll();
    assert!(received.len() < 16);
    host.settle();
    received.extend(b.cq.poll());
    assert!(received.iter().map(|entry| entry.byte_len).eq(1..=16));
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS; 16]);
}

#[test]
fn a_scrambled_write_is_seen_half_landed_in_whole_words_before_anything_later() {
    let (host, a, b) = pair(IBV_QPT_RC);
    host.device.set_faults(Faults::new(1).scrambled_writes(1.0));
    a.memory.buffer.write(0, &[1; 256]);
    a.qp.post(
        a.request(IBV_WR_RDMA_WRITE_WITH_IMM, b, 253)
            .remote(b.memory.at(3, 253)),
    );
    a.qp.post(
        a.request(IBV_WR_RDMA_WRITE, b, 8)
            .remote(b.memory.at(256, 8)),
    );
    host.device.step();
    let seen = b.memory.buffer.read(0, 264);
    let landed: Vec<_> = seen.chunks(8).map(|word| word[7]).collect();
    assert!(seen[8..].chunks(8).all(|word| word == [word[7]; 8]));
    assert_eq!((landed.iter().sum::<u8>(), landed[32]), (16, 0));
    assert!(!landed.iter().rev().is_sorted());
    assert_eq!(a.cq.statuses(), []);

    // No word lands twice, though the write also waits for a receive.
    b.memory.buffer.write(0, &[0; 256]);
    host.settle();
    b.receive(0);
    host.settle();
    let mut expected: Vec<_> = seen.iter().map(|byte| 1 - byte).collect();
    expected[..3].fill(0);
    assert_eq!(b.memory.buffer.read(0, 264), expected);
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS; 2]);
    assert_eq!(b.cq.statuses(), [IBV_WC_SUCCESS]);
}

#[test]
fn scrambled_writes_land_whole_in_the_end() {
    const LENGTH: usize = 200_001;
    for qp_type in [IBV_QPT_RC, IBV_QPT_UC] {
        let (host, a, _b) = pair(qp_type);
        (host.device).set_faults(Faults::new(2).scrambled_writes(0.7).delay(0.3));
        let [source, target] = [(); 2].map(|()| host.pd.region(LENGTH + 5, ALL_ACCESS).unwrap());
        let bytes: Vec<_> = (0..LENGTH).map(|index| (index % 251) as u8 + 1).collect();
        source.buffer.write(0, &bytes);
        a.qp.post(Request::new(IBV_WR_RDMA_WRITE, source.at(0, LENGTH)).remote(target.at(5, 0)));
        host.settle();
        assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
        assert!(target.buffer.read(5, LENGTH) == bytes);
    }
}

#[test]
fn a_port_goes_down_after_so_many_packets() {
    let (host, a, b) = pair(IBV_QPT_RC);
    host.device.set_faults(Faults::new(0).port_down_after(2));
    for expected in [IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_RETRY_EXC_ERR] {
        a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
        host.settle();
        assert_eq!(a.cq.statuses(), [expected]);
    }
    assert_eq!(host.events(), [IBV_EVENT_PORT_ERR]);
}

#[test]
fn a_peer_is_killed_after_so_many_packets() {
    let name = "faults::a_peer_is_killed_after_so_many_packets";
    let fabric = match is_child() {
        true => None,
        false => Some(tempfile::tempdir().unwrap()),
    };
    let directory = fabric.as_ref().map_or_else(
        || std::env::var("SHARED_FABRIC").unwrap(),
        |fabric| fabric.path().to_str().unwrap().into(),
    );
    let host = Host::new(SoftDevice::builder().fabric(&directory));
    let end = End::new(&host, IBV_QPT_RC);
    // The two devices of a new fabric have the LIDs 1 and 2, and the first QPs 0x100 and 0x1100.
    let mut attributes = towards(host.path(), end.qp);
    attributes.ah_attr.dlid ^= 3;
    attributes.dest_qp_num ^= 0x1000;
    end.qp.bring_to(IBV_QPS_RTS, attributes);
    if is_child() {
        host.device.set_faults(Faults::new(0).killed_after(3));
        for _ in 0..4 {
            end.send(8);
            assert_eq!(eventually(|| end.cq.statuses().pop()), IBV_WC_SUCCESS);
        }
        return;
    }
    (0..4).for_each(|_| end.receive(8));
    let output = rerun(name, &[("SHARED_FABRIC", &directory)]);
    assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{output:?}");
    host.device.step();
    assert_eq!(end.cq.statuses(), [IBV_WC_SUCCESS; 3]);
    end.send(8);
    let first = eventually(|| end.cq.statuses().first().copied());
    assert_eq!(first, IBV_WC_RETRY_EXC_ERR);
}

#[test]
fn each_creation_can_be_made_to_fail_in_turn() {
    for failing in 0..5 {
        let host = Host::new(stepped());
        let cq = host.cq(4, None).unwrap();
        let before = host.device.live_objects().total();
        (host.device).set_faults(Faults::new(0).failed_creation_after(failing as u64));
        let errors = [
            host.another_pd().err(),
            host.pd.region(8, 0).err(),
            host.cq(4, None).err(),
            Srq::new(host.pd, 4).err(),
            Qp::new(host.pd, cq, IBV_QPT_RC).err(),
        ];
        let expected = std::array::from_fn(|step| (step == failing).then_some(Errno::NOMEM));
        assert_eq!(errors, expected);
        assert_eq!(host.device.live_objects().total(), before + 4);
    }
}

#[test]
fn random_failures_to_create_follow_their_seed() {
    let pattern = |seed| {
        let host = Host::new(stepped());
        host.device
            .set_faults(Faults::new(seed).failed_creation(0.5));
        [(); 64].map(|()| host.another_pd().is_ok())
    };
    assert_eq!(pattern(5), pattern(5));
    assert_ne!(pattern(5), pattern(6));
}
