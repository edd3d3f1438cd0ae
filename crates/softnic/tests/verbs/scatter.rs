//! Scatter-to-CQE, as the driver sets it up for queues that a plain verbs program makes.

use crate::rig::*;

/// Bits 2 and 3 of a CQE's last byte.
const IN_BUFFER: u8 = 0;
const IN_CQE: u8 = 1;
const BEFORE_CQE: u8 = 2;

/// The size of a CQ's slots, a payload's length, and where the payload goes.
const PLACES: [(u16, usize, u8); 8] = [
    (64, 0, IN_BUFFER),
    (64, 1, IN_CQE),
    (64, 32, IN_CQE),
    (64, 33, IN_BUFFER),
    (128, 32, IN_CQE),
    (128, 33, BEFORE_CQE),
    (128, 64, BEFORE_CQE),
    (128, 65, IN_BUFFER),
];

fn payload(length: usize) -> Vec<u8> {
    (1..=length as u8).collect()
}

/// An end under test with slots of `size`, and its peer, whose memory starts with a payload.
fn ends(
    host: &Host,
    qp_type: ibv_qp_type,
    size: u16,
    adjust: impl FnOnce(&mut ibv_qp_init_attr),
) -> (End, End) {
    let cq = host.cq_with_slots_of(size);
    let qp = Qp::with(host.pd, cq, qp_type, adjust).unwrap();
    with_peer(host, qp_type, End::of(host, qp, cq))
}

fn with_peer(host: &Host, qp_type: ibv_qp_type, end: End) -> (End, End) {
    let peer = End::new(host, qp_type);
    end.connect(host, peer);
    peer.connect(host, end);
    peer.memory.buffer.write(0, &payload(128));
    (end, peer)
}

/// Where the payload of the only completion is. A buffer is either filled or left alone.
fn place(host: &Host, end: End, length: usize) -> u8 {
    host.settle();
    let entries = CompletionRing::of(end.cq).peek();
    assert_eq!(entries.len(), 1);
    let (place, buffer) = (entries[0][63] >> 2 & 3, end.memory.buffer.read(0, length));
    match place {
        IN_BUFFER => assert_eq!(buffer, payload(length)),
        _ => assert_eq!(buffer, vec![0; length]),
    }
    if place == IN_CQE {
        assert_eq!(entries[0][..length], payload(length));
    }
    place
}

fn assert_libmlx5_delivers(end: End, length: usize) {
    assert_eq!(end.cq.statuses(), [IBV_WC_SUCCESS]);
    let expected = [payload(length), vec![0]].concat();
    assert_eq!(end.memory.buffer.read(0, length + 1), expected);
}

#[test]
fn a_short_send_lands_in_the_cqe_on_rc_and_uc_with_either_receive_queue() {
    let host = Host::new(stepped());
    for (qp_type, shares) in [IBV_QPT_RC, IBV_QPT_UC]
        .map(|t| [(t, false), (t, true)])
        .concat()
    {
        for (size, length, expected) in PLACES {
            let srq = shares.then(|| Srq::new(host.pd, 4).unwrap());
            let (end, peer) = ends(&host, qp_type, size, |attributes| {
                attributes.srq = srq.map_or(std::ptr::null_mut(), |srq| srq.0);
            });
            match srq {
                Some(srq) => srq.receive(end.memory.at(0, 128)),
                None => end.receive(128),
            }
            peer.send(length);
            assert_eq!(place(&host, end, length), expected, "{length} of {size}");
            assert_libmlx5_delivers(end, length);
        }
    }
}

#[test]
fn a_datagram_and_a_write_with_immediate_land_in_memory() {
    let host = Host::new(stepped());
    let (end, peer) = ends(&host, IBV_QPT_RC, 128, |_| {});
    end.receive(128);
    peer.qp
        .post(peer.request(IBV_WR_RDMA_WRITE_WITH_IMM, end, 8));
    assert_eq!(place(&host, end, 8), IN_BUFFER);

    let (end, peer) = ends(&host, IBV_QPT_UD, 128, |_| {});
    let handle = host.pd.address_handle(host.path()).unwrap();
    end.receive(128);
    peer.qp
        .post(Request::send(peer.memory.at(0, 8)).datagram(handle, end.qp.number(), QKEY));
    assert_eq!(place(&host, end, 0), IN_BUFFER);
    assert_eq!(end.memory.buffer.read(40, 8), payload(8));
}

#[test]
fn an_answer_lands_in_the_cqe_only_with_sq_sig_all() {
    let host = Host::new(stepped());
    let reads = PLACES.map(|case| (IBV_WR_RDMA_READ, case));
    let atomics = [IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP]
        .map(|opcode| (opcode, (64, 8, IN_CQE)));
    for (opcode, (size, length, with_flag)) in reads.into_iter().chain(atomics) {
        for (flag, expected) in [(0, IN_BUFFER), (1, with_flag)] {
            let (end, peer) = ends(&host, IBV_QPT_RC, size, |it| it.sq_sig_all = flag);
            end.qp.post(end.request(opcode, peer, length));
            assert_eq!(place(&host, end, length), expected, "{length} of {size}");
            // Before rdma-core 64, libmlx5 copies an answer from the wrong half of a wide slot.
            if size == 64 {
                assert_libmlx5_delivers(end, length);
            }
        }
    }
}

#[test]
fn creation_flags_decide_whatever_sq_sig_all_says() {
    let host = Host::new(stepped());
    for (flags, sq_sig_all, expected) in [
        (MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE, 0, IN_CQE),
        (MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, 1, IN_BUFFER),
    ] {
        for reads in [false, true] {
            let cq = host.cq(4, None).unwrap();
            let qp = Qp::with_mlx5_flags(host.pd, cq, sq_sig_all, flags);
            let (end, peer) = with_peer(&host, IBV_QPT_RC, End::of(&host, qp, cq));
            if reads {
                end.qp.post(end.request(IBV_WR_RDMA_READ, peer, 8));
            } else {
                end.receive(8);
                peer.send(8);
            }
            assert_eq!(place(&host, end, 8), expected);
            assert_libmlx5_delivers(end, 8);
        }
    }
}

#[test]
fn an_unsignalled_read_lands_in_memory() {
    let host = Host::new(stepped());
    let cq = host.cq(4, None).unwrap();
    let qp = Qp::with_mlx5_flags(host.pd, cq, 0, MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE);
    let (end, peer) = with_peer(&host, IBV_QPT_RC, End::of(&host, qp, cq));
    qp.post(end.request(IBV_WR_RDMA_READ, peer, 8).flags(0));
    host.settle();
    assert_eq!(end.memory.buffer.read(0, 8), payload(8));
}

#[test]
fn a_dc_target_scatters_only_into_128_byte_slots() {
    const SEND: u8 = 0x0a;
    let host = Host::new(stepped());
    for (size, length, in_wide_slots) in PLACES {
        let (cq, srq) = (host.cq_with_slots_of(size), Srq::new(host.pd, 4).unwrap());
        let end = End::of(&host, Qp::dc_target(host.pd, cq, srq), cq);
        let (port, path) = (IBV_QP_PKEY_INDEX | IBV_QP_PORT, IBV_QP_AV | IBV_QP_PATH_MTU);
        let attributes = towards(host.path(), end.qp);
        let masks = [port | IBV_QP_ACCESS_FLAGS, path | IBV_QP_MIN_RNR_TIMER];
        end.qp.bring_up(masks, attributes);
        srq.receive(end.memory.at(0, 128));

        let cq = host.cq(4, None).unwrap();
        let peer = End::of(&host, Qp::dc_initiator(host.pd, cq), cq);
        let masks = [port, path, required_mask(IBV_QPT_RC, IBV_QPS_RTS)];
        peer.qp.bring_up(masks, attributes);
        peer.memory.buffer.write(0, &payload(length));
        let vector = u128::from(end.qp.number()) << 32 | u128::from(host.path().dlid);
        let mut units = vec![vector.to_be_bytes()];
        units.extend((length > 0).then(|| data_segment(peer.memory.at(0, length))));
        let ring = SendRing::of(peer.qp);
        ring.post(0, &ring.wqe(0, SEND, &units));

        let expected = if size == 128 {
            in_wide_slots
        } else {
            IN_BUFFER
        };
        assert_eq!(place(&host, end, length), expected, "{length} of {size}");
        assert_libmlx5_delivers(end, length);
    }
}

#[test]
fn the_variable_of_libmlx5_widens_a_plain_cq_for_every_lap_and_for_errors() {
    let name = "scatter::the_variable_of_libmlx5_widens_a_plain_cq_for_every_lap_and_for_errors";
    process::alone(name, &[("MLX5_CQE_SIZE", "128")], || {
        let host = Host::new(stepped());
        let end = End::on(&host, host.cq(3, None).unwrap(), IBV_QPT_RC);
        let (end, peer) = with_peer(&host, IBV_QPT_RC, end);
        let mut ring = CompletionRing::of(end.cq);
        for length in 33..=64 {
            end.receive(128);
            peer.send(length);
            host.settle();
            assert_eq!(peer.cq.statuses(), [IBV_WC_SUCCESS]);
            assert_eq!(ring.peek()[0][63] >> 2 & 3, BEFORE_CQE);
            assert_libmlx5_delivers(end, length);
        }
        end.receive(128);
        end.qp.enter(IBV_QPS_ERR).unwrap();
        host.settle();
        assert_eq!(end.cq.statuses(), [IBV_WC_WR_FLUSH_ERR]);
    });
}

#[test]
fn the_variable_of_libmlx5_turns_it_off() {
    let name = "scatter::the_variable_of_libmlx5_turns_it_off";
    process::alone(name, &[("MLX5_SCATTER_TO_CQE", "0")], || {
        let host = Host::new(stepped());
        let (end, peer) = ends(&host, IBV_QPT_RC, 64, |it| it.sq_sig_all = 1);
        end.receive(8);
        peer.send(8);
        assert_eq!(place(&host, end, 8), IN_BUFFER);
        let (end, peer) = ends(&host, IBV_QPT_RC, 64, |it| it.sq_sig_all = 1);
        end.qp.post(end.request(IBV_WR_RDMA_READ, peer, 8));
        assert_eq!(place(&host, end, 8), IN_BUFFER);
    });
}
