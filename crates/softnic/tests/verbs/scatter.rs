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
    let end = End {
        qp: Qp::with(host.pd, cq, qp_type, adjust).unwrap(),
        cq,
        memory: host.pd.region(MEMORY, ALL_ACCESS).unwrap(),
    };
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
