//! The QP state machine.

use mlx5_softnic::{Link, PortConfig};

use crate::rig::*;

const TRANSPORTS: [ibv_qp_type; 3] = [IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD];

/// A new QP in the state before `qp_state`, and attributes for the step that remains.
fn just_before(host: &Host, qp_type: ibv_qp_type, qp_state: ibv_qp_state) -> (Qp, ibv_qp_attr) {
    let qp = Qp::new(host.pd, host.cq(4, None).unwrap(), qp_type).unwrap();
    let attributes = ibv_qp_attr {
        qp_state,
        ..towards(host.path(), qp)
    };
    qp.bring_to(qp_state - 1, attributes);
    (qp, attributes)
}

#[test]
fn each_required_attribute_is_required() {
    let host = Host::new(stepped());
    for qp_type in TRANSPORTS {
        for state in IBV_QPS_INIT..=IBV_QPS_RTS {
            let (qp, attributes) = just_before(&host, qp_type, state);
            let mask = required_mask(qp_type, state);
            for bit in (1..32)
                .map(|shift| 1 << shift)
                .filter(|bit| mask & bit != 0)
            {
                let result = qp.modify(attributes, mask & !bit);
                assert_eq!(result, Err(Errno::INVAL), "{qp_type} {state} {bit:#x}");
                assert_eq!(qp.state(), state - 1);
            }
            assert_eq!(qp.modify(attributes, mask), Ok(()));
            assert_eq!(qp.state(), state);
        }
    }
}

#[test]
fn an_attribute_of_another_step_or_transport_is_refused() {
    let host = Host::new(stepped());
    for (qp_type, state, extra) in [
        (IBV_QPT_RC, IBV_QPS_INIT, IBV_QP_QKEY),
        (IBV_QPT_RC, IBV_QPS_RTR, IBV_QP_SQ_PSN),
        (IBV_QPT_RC, IBV_QPS_RTS, IBV_QP_DEST_QPN),
        (IBV_QPT_UC, IBV_QPS_RTR, IBV_QP_MIN_RNR_TIMER),
        (IBV_QPT_UC, IBV_QPS_RTS, IBV_QP_TIMEOUT),
        (IBV_QPT_UD, IBV_QPS_INIT, IBV_QP_ACCESS_FLAGS),
        (IBV_QPT_UD, IBV_QPS_RTR, IBV_QP_AV),
    ] {
        let (qp, attributes) = just_before(&host, qp_type, state);
        let result = qp.modify(attributes, required_mask(qp_type, state) | extra);
        assert_eq!(result, Err(Errno::INVAL), "{qp_type} {state} {extra:#x}");
    }
}

#[test]
fn no_state_can_be_skipped_or_gone_back_to() {
    let host = Host::new(stepped());
    for (from, to) in [
        (IBV_QPS_RESET, IBV_QPS_RTR),
        (IBV_QPS_RESET, IBV_QPS_RTS),
        (IBV_QPS_INIT, IBV_QPS_RTS),
        (IBV_QPS_RTR, IBV_QPS_INIT),
        (IBV_QPS_RTR, IBV_QPS_RTR),
        (IBV_QPS_RTS, IBV_QPS_RTR),
    ] {
        let (qp, mut attributes) = just_before(&host, IBV_QPT_RC, from + 1);
        attributes.qp_state = to;
        let result = qp.modify(attributes, required_mask(IBV_QPT_RC, to));
        assert_eq!(result, Err(Errno::INVAL), "{from} to {to}");
    }
    let (qp, _) = just_before(&host, IBV_QPT_RC, IBV_QPS_INIT);
    assert_eq!(qp.enter(IBV_QPS_ERR), Err(Errno::INVAL));
    let (qp, _) = just_before(&host, IBV_QPT_RC, IBV_QPS_RTS);
    assert_eq!(qp.enter(IBV_QPS_ERR), Ok(()));
    assert_eq!(qp.enter(IBV_QPS_RTS), Err(Errno::INVAL));
    assert_eq!(qp.enter(IBV_QPS_RESET), Ok(()));
}

#[test]
fn values_out_of_range_are_refused() {
    type Spoil = fn(&mut ibv_qp_attr);
    let cases: [(_, Spoil, _); 9] = [
        (IBV_QPS_INIT, |a| a.port_num = 2, Errno::INVAL),
        (IBV_QPS_INIT, |a| a.pkey_index = 1, Errno::INVAL),
        (IBV_QPS_RTR, |a| a.path_mtu = 6, Errno::INVAL),
        (IBV_QPS_RTR, |a| a.max_dest_rd_atomic = 17, Errno::INVAL),
        (IBV_QPS_RTR, |a| a.ah_attr.port_num = 2, Errno::INVAL),
        (IBV_QPS_RTR, |a| a.ah_attr.is_global = 0, Errno::INVAL),
        (IBV_QPS_RTR, |a| a.ah_attr.grh.sgid_index = 9, Errno::NODATA),
        (
            IBV_QPS_RTR,
            |a| a.ah_attr.grh.dgid.raw = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 198, 19, 0, 1],
            Errno::TIMEDOUT,
        ),
        (IBV_QPS_RTS, |a| a.max_rd_atomic = 17, Errno::INVAL),
    ];
    let host = Host::new(stepped().port(PortConfig::new(Link::Roce)));
    for (number, (state, spoil, errno)) in cases.into_iter().enumerate() {
        let (qp, mut attributes) = just_before(&host, IBV_QPT_RC, state);
        spoil(&mut attributes);
        let result = qp.modify(attributes, required_mask(IBV_QPT_RC, state));
        assert_eq!(result, Err(errno), "case {number}");
    }
}

#[test]
fn a_query_returns_what_was_set() {
    let (host, a, b) = pair_with(IBV_QPT_RC, |a, _| (a.sq_psn, a.rq_psn) = (11, 22));
    let got = a.qp.query();
    assert_eq!((got.sq_psn, got.rq_psn), (11, 22));
    assert_eq!((got.timeout, got.retry_cnt, got.rnr_retry), (8, 2, 7));
    assert_eq!(
        (got.dest_qp_num, got.path_mtu),
        (b.qp.number(), IBV_MTU_1024)
    );
    assert_eq!(got.ah_attr.dlid, host.port().lid);
}

#[test]
fn the_error_state_flushes_both_queues_in_order_and_later_posts_too() {
    let (host, a, b) = pair(IBV_QPT_RC);
    for id in 0..3 {
        a.qp.post(Request::send(a.memory.at(0, 8)).flags(0).id(id));
    }
    a.receive(8);
    host.settle();
    a.qp.enter(IBV_QPS_ERR).unwrap();
    a.qp.post(Request::send(a.memory.at(0, 8)).flags(0).id(3));
    a.qp.receive(a.memory.at(8, 8));
    host.settle();
    let flushed = a.cq.poll();
    assert!(
        flushed
            .iter()
            .all(|entry| entry.status == IBV_WC_WR_FLUSH_ERR)
    );
    let (ids, address) = (flushed.iter().map(|entry| entry.wr_id), a.memory.address);
    assert_eq!(ids.collect::<Vec<_>>(), [0, 1, 2, address, 3, address + 8]);
    assert_eq!((host.events(), b.qp.state()), (vec![], IBV_QPS_RTS));
}

#[test]
fn a_reset_drops_work_in_silence_and_the_qp_works_again() {
    let (host, a, b) = pair(IBV_QPT_RC);
    a.send(8);
    host.settle();
    a.qp.enter(IBV_QPS_RESET).unwrap();
    a.connect(&host, b);
    b.receive(8);
    host.settle();
    assert_eq!((a.cq.statuses(), b.cq.statuses()), (vec![], vec![]));
    a.send(8);
    host.settle();
    assert_eq!([a.cq.statuses(), b.cq.statuses()], [[IBV_WC_SUCCESS]; 2]);
    assert_eq!(host.broken_rules(), []);
}

#[test]
fn a_drained_queue_holds_new_sends_until_it_is_ready_again() {
    let (host, a, b) = pair(IBV_QPT_RC);
    a.send(8);
    host.settle();
    let drain = ibv_qp_attr {
        qp_state: IBV_QPS_SQD,
        en_sqd_async_notify: 1,
        ..Default::default()
    };
    (a.qp
        .modify(drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY))
    .unwrap();
    a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
    host.settle();
    assert_eq!((host.events(), a.qp.query().sq_draining), (vec![], 1));
    b.receive(8);
    host.settle();
    assert_eq!(host.events(), [IBV_EVENT_SQ_DRAINED]);
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
    a.qp.enter(IBV_QPS_RTS).unwrap();
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
}
