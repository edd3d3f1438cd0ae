//! Length, protection and access errors, as each end sees them.

use mlx5_softnic::{Link, PortConfig};

use crate::rig::*;

const ONE_SIDED: [(ibv_wr_opcode, u32); 4] = [
    (IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE),
    (IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ),
    (IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC),
    (IBV_WR_ATOMIC_CMP_AND_SWP, IBV_ACCESS_REMOTE_ATOMIC),
];

/// Segments of eight bytes that no QP of the host's first PD may touch.
fn forbidden(host: &Host, memory: Region) -> [ibv_sge; 5] {
    let foreign = host.another_pd().unwrap().region(8, ALL_ACCESS).unwrap();
    let gone = host.pd.region(8, ALL_ACCESS).unwrap();
    gone.destroy().unwrap();
    let (mut wrong_key, mut before) = (memory.at(0, 8), memory.at(0, 8));
    wrong_key.lkey ^= 1;
    before.addr -= 8;
    [
        wrong_key,
        before,
        memory.at(MEMORY, 8),
        foreign.at(0, 8),
        gone.at(0, 8),
    ]
}

#[test]
fn good_requests_move_their_bytes() {
    let (host, a, b) = pair(IBV_QPT_RC);
    let word = |end: End| u64::from_ne_bytes(end.memory.buffer.read(0, 8).try_into().unwrap());
    a.memory.buffer.write(0, &7u64.to_ne_bytes());
    for (opcode, local, remote) in [
        (IBV_WR_RDMA_WRITE, 7, 7),
        (IBV_WR_ATOMIC_FETCH_AND_ADD, 7, 8),
        (IBV_WR_RDMA_READ, 8, 8),
        (IBV_WR_ATOMIC_CMP_AND_SWP, 8, 8),
    ] {
        a.qp.post(a.request(opcode, b, 8));
        host.settle();
        assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
        assert_eq!((word(a), word(b)), (local, remote));
    }
}

#[test]
fn a_bad_local_segment_is_a_protection_error_at_the_requester_alone() {
    for case in 0..5 {
        for opcode in [IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ] {
            let (host, a, b) = pair(IBV_QPT_RC);
            let local = forbidden(&host, a.memory)[case];
            a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
            a.qp.post(
                Request::new(opcode, local)
                    .remote(b.memory.at(0, 8))
                    .flags(0),
            );
            a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
            host.settle();
            let expected = [IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR];
            assert_eq!(a.cq.statuses(), expected, "case {case}");
            assert_eq!((a.qp.state(), b.qp.state()), (IBV_QPS_ERR, IBV_QPS_RTS));
        }
    }
}

#[test]
fn a_read_needs_local_write_access() {
    let (host, a, b) = pair(IBV_QPT_RC);
    let read_only = host.pd.region(8, 0).unwrap();
    a.qp.post(Request::new(IBV_WR_RDMA_READ, read_only.at(0, 8)).remote(b.memory.at(0, 8)));
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_LOC_PROT_ERR]);
}

#[test]
fn a_bad_remote_segment_is_an_access_error_at_both_ends() {
    for (opcode, right) in ONE_SIDED {
        for case in 0..6 {
            let (host, a, b) = pair(IBV_QPT_RC);
            let unentitled = host.pd.region(8, ALL_ACCESS & !right).unwrap().at(0, 8);
            let remote = forbidden(&host, b.memory).get(case).copied();
            b.receive(8);
            a.qp.post(Request::new(opcode, a.memory.at(0, 8)).remote(remote.unwrap_or(unentitled)));
            host.settle();
            assert_eq!(a.cq.statuses(), [IBV_WC_REM_ACCESS_ERR], "{opcode} {case}");
            assert_eq!(b.cq.statuses(), [IBV_WC_WR_FLUSH_ERR]);
            assert_eq!(host.events(), [IBV_EVENT_QP_ACCESS_ERR]);
            assert_eq!([a.qp.state(), b.qp.state()], [IBV_QPS_ERR; 2]);
        }
    }
}

#[test]
fn a_write_that_overshoots_changes_nothing() {
    const LENGTH: usize = 200_000;
    let (host, a, _b) = pair(IBV_QPT_RC);
    let source = host.pd.region(LENGTH + 1, 0).unwrap();
    let target = host.pd.region(LENGTH, ALL_ACCESS).unwrap();
    source.buffer.write(0, &vec![1; LENGTH + 1]);
    a.qp.post(Request::new(IBV_WR_RDMA_WRITE, source.at(0, LENGTH + 1)).remote(target.at(0, 0)));
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_REM_ACCESS_ERR]);
    assert!(target.buffer.read(0, LENGTH).iter().all(|&byte| byte == 0));
}

#[test]
fn an_empty_write_needs_no_key() {
    let (host, a, _b) = pair(IBV_QPT_RC);
    a.qp.post(Request::new(IBV_WR_RDMA_WRITE, a.memory.at(0, 0)).remote(ibv_sge::default()));
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
}

fn assert_invalid_request(host: &Host, requester: End) {
    host.settle();
    assert_eq!(requester.cq.statuses(), [IBV_WC_REM_INV_REQ_ERR]);
    assert_eq!(host.events(), [IBV_EVENT_QP_REQ_ERR]);
}

#[test]
fn an_operation_that_the_responder_has_not_enabled_is_invalid() {
    for (opcode, right) in ONE_SIDED {
        let (host, a, b) = pair_with(IBV_QPT_RC, |_, b| b.qp_access_flags &= !right);
        a.qp.post(a.request(opcode, b, 8));
        assert_invalid_request(&host, a);
    }
    let (host, a, b) = pair_with(IBV_QPT_RC, |_, b| b.max_dest_rd_atomic = 0);
    a.qp.post(a.request(IBV_WR_RDMA_READ, b, 8));
    assert_invalid_request(&host, a);
}

#[test]
fn a_misaligned_atomic_is_invalid() {
    let (host, a, b) = pair(IBV_QPT_RC);
    let request = Request::new(IBV_WR_ATOMIC_FETCH_AND_ADD, a.memory.at(0, 8));
    a.qp.post(request.remote(b.memory.at(4, 8)));
    assert_invalid_request(&host, a);
}

#[test]
fn path_mtus_that_differ_fail_only_long_messages() {
    let (host, a, b) = pair_with(IBV_QPT_RC, |_, b| b.path_mtu = IBV_MTU_512);
    a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 512));
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
    a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 513));
    assert_invalid_request(&host, a);
}

#[test]
fn a_send_longer_than_its_receive_is_a_length_error() {
    // The shorter one would have fitted the completion itself.
    for length in [8, 4000] {
        let (host, a, b) = pair(IBV_QPT_RC);
        b.receive(length);
        b.receive(MEMORY);
        a.send(length + 1);
        host.settle();
        assert_eq!(a.cq.statuses(), [IBV_WC_REM_INV_REQ_ERR]);
        assert_eq!(b.cq.statuses(), [IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR]);
    }
}

#[test]
fn a_datagram_longer_than_its_receive_does_not_stop_the_qp() {
    for shares in [false, true] {
        let host = Host::new(stepped());
        let (srq, cq) = (Srq::new(host.pd, 4).unwrap(), host.cq(8, None).unwrap());
        let qp = Qp::with(host.pd, cq, IBV_QPT_UD, |it| {
            it.srq = if shares { srq.0 } else { std::ptr::null_mut() }
        });
        let end = End::of(&host, qp.unwrap(), cq);
        end.connect(&host, end);
        let handle = host.pd.address_handle(host.path()).unwrap();
        let buffers = [100, 200].map(|offset| end.memory.at(offset, 40 + 8));
        for (buffer, length) in buffers.into_iter().zip([9, 8]) {
            match shares {
                true => srq.receive(buffer),
                false => end.qp.receive(buffer),
            }
            let request = Request::send(end.memory.at(0, length)).flags(0);
            end.qp.post(request.datagram(handle, end.qp.number(), QKEY));
        }
        host.settle();
        let seen: Vec<_> = cq.poll().iter().map(|it| (it.wr_id, it.status)).collect();
        let [first, second] = buffers.map(|buffer| buffer.addr);
        match shares {
            true => assert_eq!(
                seen,
                [(first, IBV_WC_LOC_LEN_ERR), (second, IBV_WC_SUCCESS)]
            ),
            false => assert_eq!(seen, [(first, IBV_WC_SUCCESS)]),
        }
    }
}

#[test]
fn a_bad_receive_segment_is_a_remote_operation_error() {
    for case in 0..5 {
        let (host, a, b) = pair(IBV_QPT_RC);
        b.qp.receive(forbidden(&host, b.memory)[case]);
        a.send(8);
        host.settle();
        assert_eq!(a.cq.statuses(), [IBV_WC_REM_OP_ERR]);
        assert_eq!(b.cq.statuses(), [IBV_WC_LOC_PROT_ERR]);
    }
}

#[test]
fn a_message_over_the_ports_limit_is_a_length_error() {
    let host = Host::new(stepped().port(PortConfig::new(Link::InfiniBand).max_message(100)));
    let end = End::new(&host, IBV_QPT_RC);
    end.connect(&host, end);
    end.qp.post(end.request(IBV_WR_RDMA_WRITE, end, 100));
    end.qp.post(end.request(IBV_WR_RDMA_WRITE, end, 101));
    host.settle();
    assert_eq!(end.cq.statuses(), [IBV_WC_SUCCESS, IBV_WC_LOC_LEN_ERR]);
}

#[test]
fn uc_drops_bad_requests_in_silence() {
    let (host, a, b) = pair(IBV_QPT_UC);
    a.send(8);
    a.qp.post(Request::new(IBV_WR_RDMA_WRITE, a.memory.at(0, 8)).remote(b.memory.at(MEMORY, 8)));
    host.settle();
    b.receive(8);
    a.send(8);
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS; 3]);
    assert_eq!(
        (b.cq.statuses(), host.events()),
        (vec![IBV_WC_SUCCESS], vec![])
    );
}

#[test]
fn a_failed_ud_send_stops_only_the_send_queue() {
    let (host, a, b) = pair(IBV_QPT_UD);
    let handle = host.pd.address_handle(host.path()).unwrap();
    let datagram = |from: End, to: End, length| {
        let request = Request::send(from.memory.at(0, length));
        from.qp.post(request.datagram(handle, to.qp.number(), QKEY));
        host.settle();
    };
    datagram(a, b, 4097);
    datagram(a, b, 8);
    assert_eq!(a.cq.statuses(), [IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR]);
    assert_eq!(a.qp.state(), IBV_QPS_SQE);
    a.receive(48);
    datagram(b, a, 8);
    a.qp.enter(IBV_QPS_RTS).unwrap();
    datagram(a, b, 4096);
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS; 2]);
}

#[test]
fn a_wrong_q_key_is_dropped_and_counted() {
    let (host, a, b) = pair(IBV_QPT_UD);
    let handle = host.pd.address_handle(host.path()).unwrap();
    b.receive(48);
    for (qkey, arrivals) in [(QKEY + 1, 0), (QKEY, 1)] {
        a.qp.post(Request::send(a.memory.at(0, 8)).datagram(handle, b.qp.number(), qkey));
        host.settle();
        assert_eq!(b.cq.poll().len(), arrivals);
    }
    assert_eq!(host.port().qkey_viol_cntr, 1);
}

#[test]
fn limited_members_of_a_partition_cannot_talk_to_each_other() {
    let port = PortConfig::new(Link::InfiniBand).pkeys(&[0x7fff]);
    let host = Host::new(stepped().port(port));
    let end = End::new(&host, IBV_QPT_RC);
    end.connect(&host, end);
    end.qp.post(end.request(IBV_WR_RDMA_WRITE, end, 8));
    host.settle();
    assert_eq!(end.cq.statuses(), [IBV_WC_RETRY_EXC_ERR]);
    // The first attempt and two retries.
    assert_eq!(host.port().bad_pkey_cntr, 3);
}
