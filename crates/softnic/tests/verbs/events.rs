//! Asynchronous and completion events.

use crate::rig::*;

#[test]
fn the_first_packet_in_rtr_establishes_communication() {
    let (host, a, b) = pair(IBV_QPT_RC);
    b.qp.enter(IBV_QPS_RESET).unwrap();
    b.qp.bring_to(IBV_QPS_RTR, towards(host.path(), a.qp));
    a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
    a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
    host.settle();
    assert_eq!(host.events(), [IBV_EVENT_COMM_EST]);
}

#[test]
fn a_port_announces_each_change() {
    let (host, a, b) = pair(IBV_QPT_RC);
    host.device.set_port_up(1, false);
    host.device.set_port_up(1, false);
    assert_eq!(host.port().state, IBV_PORT_DOWN);
    a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_RETRY_EXC_ERR]);
    host.device.set_port_up(1, true);
    assert_eq!(host.events(), [IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE]);
}

#[test]
fn an_srq_announces_its_limit_once_and_a_failed_qp_its_last_wqe() {
    let host = Host::new(stepped());
    let (a, mut b) = (End::new(&host, IBV_QPT_RC), End::new(&host, IBV_QPT_RC));
    let srq = Srq::new(host.pd, 7).unwrap();
    b.qp = Qp::with(host.pd, b.cq, IBV_QPT_RC, |qp| qp.srq = srq.0).unwrap();
    a.connect(&host, b);
    b.connect(&host, a);
    (0..5).for_each(|_| srq.receive(b.memory.at(0, 8)));
    assert_eq!(srq.set_limit(1000), Err(Errno::INVAL));
    srq.set_limit(3).unwrap();
    for expected in [&[][..], &[], &[IBV_EVENT_SRQ_LIMIT_REACHED], &[]] {
        a.send(8);
        host.settle();
        assert_eq!(host.events(), expected);
    }
    b.qp.enter(IBV_QPS_ERR).unwrap();
    assert_eq!(host.events(), [IBV_EVENT_QP_LAST_WQE_REACHED]);
    // The receive that is left belongs to the SRQ, and is not flushed.
    assert_eq!(b.cq.statuses(), [IBV_WC_SUCCESS; 4]);
}

#[test]
fn destroying_an_object_withdraws_its_unread_events() {
    let (host, a, b) = pair(IBV_QPT_RC);
    a.qp.post(Request::new(IBV_WR_RDMA_WRITE, a.memory.at(0, 8)).remote(ibv_sge::default()));
    host.settle();
    host.device.set_port_up(1, false);
    b.qp.destroy().unwrap();
    assert_eq!(host.events(), [IBV_EVENT_PORT_ERR]);
}

fn with_channel() -> (Host, End, End, Channel) {
    let host = Host::new(stepped());
    let channel = host.channel();
    let a = End::new(&host, IBV_QPT_RC);
    let b = End::on(&host, host.cq(15, Some(channel)).unwrap(), IBV_QPT_RC);
    a.connect(&host, b);
    b.connect(&host, a);
    (host, a, b, channel)
}

#[test]
fn arming_gives_one_event() {
    let (host, a, b, channel) = with_channel();
    let deliver = || {
        b.receive(8);
        a.send(8);
        host.settle();
        assert_eq!((a.cq.poll().len(), b.cq.poll().len()), (1, 1));
        channel.events()
    };
    assert_eq!(deliver(), 0);
    // The sequence number has two bits.
    for _ in 0..9 {
        b.cq.arm(false);
        host.settle();
        assert_eq!(channel.events(), 0);
        assert_eq!([deliver(), deliver()], [1, 0]);
    }
}

#[test]
fn arming_behind_a_completion_gives_its_event_at_once() {
    let (host, a, b, channel) = with_channel();
    b.receive(8);
    a.send(8);
    host.settle();
    b.cq.arm(false);
    host.settle();
    assert_eq!(channel.events(), 1);
}

#[test]
fn solicited_only_waits_for_the_flag_or_an_error() {
    let (host, a, b, channel) = with_channel();
    b.cq.arm(true);
    for (flags, events) in [(0, 0), (IBV_SEND_SOLICITED, 1)] {
        b.receive(8);
        a.qp.post(Request::send(a.memory.at(0, 8)).flags(flags));
        host.settle();
        assert_eq!((b.cq.poll().len(), channel.events()), (1, events));
    }
    b.cq.arm(true);
    b.receive(8);
    b.qp.enter(IBV_QPS_ERR).unwrap();
    host.settle();
    assert_eq!(channel.events(), 1);
}
