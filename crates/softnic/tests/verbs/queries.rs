//! What a program can learn about a queue that it did not make.

use mlx5_softnic::{Link, PortConfig};

use crate::rig::*;

fn signalling_and_capacities(qp: Qp) -> [u32; 6] {
    let made = qp.ask(IBV_QP_CAP).unwrap().1;
    let cap = made.cap;
    [
        made.sq_sig_all as u32,
        cap.max_send_wr,
        cap.max_send_sge,
        cap.max_inline_data,
        cap.max_recv_wr,
        cap.max_recv_sge,
    ]
}

#[test]
fn signalling_and_capacities_are_the_same_in_every_state() {
    let host = Host::new(ethernet());
    let cq = host.cq(4, None).unwrap();
    for qp_type in [IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_RAW_PACKET] {
        for flag in [0, 1] {
            let qp = Qp::with(host.pd, cq, qp_type, |it| {
                (it.sq_sig_all, it.cap.max_send_wr, it.cap.max_inline_data) = (flag, 20, 50);
                (it.cap.max_recv_wr, it.cap.max_recv_sge) = (20, 3);
            });
            let (qp, signals_all) = (qp.unwrap(), flag as u32);
            let first = signalling_and_capacities(qp);
            // The receive queue is rounded up in both directions.
            assert_eq!(
                [first[0], first[2], first[4], first[5]],
                [signals_all, 1, 32, 4]
            );
            assert!(first[1] >= 20 && first[3] >= 50, "{first:?}");
            for qp_state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
                let attributes = ibv_qp_attr {
                    qp_state,
                    ..towards(host.path(), qp)
                };
                qp.modify(attributes, required_mask(qp_type, qp_state))
                    .unwrap();
                assert_eq!(
                    (qp.state(), signalling_and_capacities(qp)),
                    (qp_state, first)
                );
            }
            let drained = (qp_type != IBV_QPT_RAW_PACKET).then_some(IBV_QPS_SQD);
            for state in drained.into_iter().chain([IBV_QPS_ERR, IBV_QPS_RESET]) {
                qp.enter(state).unwrap();
                assert_eq!((qp.state(), signalling_and_capacities(qp)), (state, first));
            }
            assert_eq!(qp.query().port_num, u8::from(qp_type == IBV_QPT_RAW_PACKET));
        }
    }
}

#[test]
fn reads_in_flight_come_back_as_powers_of_two() {
    let (_host, a, _) = pair_with(IBV_QPT_RC, |a, _| {
        (a.max_rd_atomic, a.max_dest_rd_atomic) = (5, 0)
    });
    let now = a.qp.query();
    assert_eq!((now.max_rd_atomic, now.max_dest_rd_atomic), (8, 1));
}

#[test]
fn a_raw_qp_names_port_1_whichever_it_is_on() {
    let host = Host::new(ethernet().port(PortConfig::new(Link::Roce)));
    let qp = End::new(&host, IBV_QPT_RAW_PACKET).qp;
    let on_second = ibv_qp_attr {
        port_num: 2,
        ..Default::default()
    };
    qp.bring_to(IBV_QPS_RTS, on_second);
    assert_eq!((qp.state(), qp.query().port_num), (IBV_QPS_RTS, 1));
}

#[test]
fn an_srq_gives_the_segments_of_its_stride_and_its_qp_no_receive_capacity() {
    let host = Host::new(stepped());
    let srq = Srq::with_segments(host.pd, 10, 2).unwrap();
    assert_eq!(srq.query().max_sge, 3);
    let qp = Qp::with(host.pd, host.cq(4, None).unwrap(), IBV_QPT_RC, |it| {
        it.srq = srq.0
    });
    assert_eq!(signalling_and_capacities(qp.unwrap())[4..], [0, 0]);
}

#[test]
fn a_dc_target_answers_only_when_ready_and_only_of_what_it_has() {
    let host = Host::new(stepped());
    let qp = Qp::dc_target(
        host.pd,
        host.cq(4, None).unwrap(),
        Srq::new(host.pd, 4).unwrap(),
    );
    let to_ready = IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU;
    for (qp_state, mask) in [
        (IBV_QPS_INIT, required_mask(IBV_QPT_RC, IBV_QPS_INIT)),
        (IBV_QPS_RTR, to_ready),
    ] {
        assert_eq!(qp.ask(IBV_QP_STATE).err(), Some(Errno::INVAL));
        qp.modify(
            ibv_qp_attr {
                qp_state,
                ..towards(host.path(), qp)
            },
            mask,
        )
        .unwrap();
    }
    assert_eq!(qp.ask(to_ready).unwrap().0.path_mtu, IBV_MTU_1024);
    assert_eq!(qp.ask(IBV_QP_CAP).err(), Some(Errno::INVAL));
}

#[test]
fn a_raw_qp_needs_one_queue_at_least() {
    let host = Host::new(ethernet());
    let cq = host.cq(4, None).unwrap();
    let qp = Qp::with(host.pd, cq, IBV_QPT_RAW_PACKET, |it| {
        it.cap = Default::default()
    });
    assert_eq!(qp.err(), Some(Errno::INVAL));
}
