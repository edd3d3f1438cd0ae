//! Retry and RNR counts. On a stepped device each step ends one wait.

use std::time::{Duration, Instant};

use mlx5_softnic::{Link, PortConfig, SoftDevice};

use crate::rig::*;

/// How many steps it takes for a request to complete, and how it does.
fn outcome(host: &Host, end: End) -> Option<(u8, ibv_wc_status)> {
    (1..50).find_map(|steps| {
        host.device.step();
        end.cq.statuses().pop().map(|status| (steps, status))
    })
}

#[test]
fn a_send_is_tried_once_more_than_the_rnr_count() {
    for count in 0..7 {
        let (host, a, b) = pair_with(IBV_QPT_RC, |a, _| a.rnr_retry = count);
        a.send(8);
        assert_eq!(
            outcome(&host, a),
            Some((count + 1, IBV_WC_RNR_RETRY_EXC_ERR))
        );
        assert_eq!((a.qp.state(), b.qp.state()), (IBV_QPS_ERR, IBV_QPS_RTS));
    }
}

#[test]
fn an_rnr_count_of_seven_waits_for_ever_and_delivers_once() {
    let (host, a, b) = pair(IBV_QPT_RC);
    a.send(8);
    a.qp.post(
        a.request(IBV_WR_ATOMIC_FETCH_AND_ADD, b, 8)
            .remote(b.memory.at(64, 8)),
    );
    assert_eq!(outcome(&host, a), None);
    b.receive(8);
    b.receive(8);
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS; 2]);
    assert_eq!(b.cq.statuses(), [IBV_WC_SUCCESS]);
    assert_eq!(b.memory.buffer.read(64, 8), 1u64.to_ne_bytes());
}

#[test]
fn a_silent_peer_costs_one_time_out_more_than_the_retry_count() {
    for count in 0..=7 {
        let (host, a, b) = pair_with(IBV_QPT_RC, |a, _| a.retry_cnt = count);
        b.qp.enter(IBV_QPS_ERR).unwrap();
        a.send(8);
        assert_eq!(outcome(&host, a), Some((count + 2, IBV_WC_RETRY_EXC_ERR)));
    }
}

#[test]
fn a_time_out_of_zero_waits_for_ever() {
    let (host, a, b) = pair_with(IBV_QPT_RC, |a, _| a.timeout = 0);
    b.qp.destroy().unwrap();
    a.send(8);
    assert_eq!(outcome(&host, a), None);
}

#[test]
fn a_wrong_address_number_or_sequence_exhausts_the_retries() {
    let spoilers: [fn(&mut ibv_qp_attr, &mut ibv_qp_attr); 4] = [
        |a, _| a.ah_attr.dlid += 1,
        |a, _| a.dest_qp_num += 50,
        |a, _| a.sq_psn = 9,
        |_, b| b.dest_qp_num += 50,
    ];
    for spoil in spoilers {
        let (host, a, b) = pair_with(IBV_QPT_RC, spoil);
        a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
        host.settle();
        assert_eq!(a.cq.statuses(), [IBV_WC_RETRY_EXC_ERR]);
    }
}

#[test]
fn a_peer_that_becomes_ready_in_time_gets_the_retry() {
    let (host, a, b) = pair(IBV_QPT_RC);
    b.qp.enter(IBV_QPS_RESET).unwrap();
    a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
    host.device.step();
    b.connect(&host, a);
    assert_eq!(outcome(&host, a), Some((1, IBV_WC_SUCCESS)));
}

#[test]
fn a_device_that_leaves_the_fabric_is_given_up_after_the_time_outs() {
    for link in [Link::InfiniBand, Link::Roce] {
        let fabric = tempfile::tempdir().unwrap();
        let builder = SoftDevice::builder().port(PortConfig::new(link));
        let [here, there] = [(); 2].map(|()| Host::new(builder.clone().fabric(fabric.path())));
        let (a, b) = (End::new(&here, IBV_QPT_RC), End::new(&there, IBV_QPT_RC));
        a.connect(&there, b);
        b.connect(&here, a);
        let write = a.request(IBV_WR_RDMA_WRITE, b, 8);
        a.qp.post(write);
        assert_eq!(eventually(|| a.cq.statuses().pop()), IBV_WC_SUCCESS);
        drop(there);
        let start = Instant::now();
        a.qp.post(write);
        assert_eq!(eventually(|| a.cq.statuses().pop()), IBV_WC_RETRY_EXC_ERR);
        // Three attempts. The first timer may start from the beginning of the pass.
        assert!(start.elapsed() >= 2 * Duration::from_nanos(4096 << 8));
    }
}
