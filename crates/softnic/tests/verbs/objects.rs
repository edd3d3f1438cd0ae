//! Creating and destroying objects, and what the device refuses.

use std::net::Ipv6Addr;

use mlx5_softnic::{Error, Link, PortConfig};

use crate::rig::*;

#[test]
fn an_object_in_use_cannot_be_destroyed() {
    let host = Host::new(stepped());
    let (pd, cq) = (host.another_pd().unwrap(), host.cq(4, None).unwrap());
    let (srq, region) = (Srq::new(pd, 4).unwrap(), pd.region(8, 0).unwrap());
    let qp = Qp::with(pd, cq, IBV_QPT_UD, |qp| qp.srq = srq.0).unwrap();
    let group: Ipv6Addr = "ff0e::1".parse().unwrap();
    qp.membership(group, 0xc001, true).unwrap();
    let attempts = [qp.destroy(), srq.destroy(), cq.destroy(), pd.destroy()];
    assert_eq!(attempts, [Err(Errno::BUSY); 4]);
    assert_eq!(host.device.refused_destroys(), 4);

    qp.membership(group, 0xc001, false).unwrap();
    assert_eq!([qp.destroy(), srq.destroy(), cq.destroy()], [Ok(()); 3]);
    assert_eq!(pd.destroy(), Err(Errno::BUSY));
    assert_eq!([region.destroy(), pd.destroy()], [Ok(()); 2]);
    let live = host.device.live_objects();
    assert_eq!(
        (live.contexts, live.protection_domains, live.total()),
        (1, 1, 2)
    );
}

#[test]
fn a_region_destroyed_under_a_waiting_send_fails_it() {
    let (host, a, b) = pair(IBV_QPT_RC);
    a.send(100);
    host.settle();
    a.memory.destroy().unwrap();
    b.receive(100);
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_LOC_PROT_ERR]);
}

#[test]
fn a_failed_destroy_leaves_the_object_working() {
    let (host, a, b) = pair(IBV_QPT_RC);
    host.device.fail_next_destroy();
    assert_eq!(b.memory.destroy(), Err(Errno::IO));
    a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
    host.settle();
    assert_eq!(a.cq.statuses(), [IBV_WC_SUCCESS]);
    assert_eq!(b.memory.destroy(), Ok(()));
}

#[test]
fn a_bad_registration_is_refused() {
    let host = Host::new(stepped());
    let buffer = Buffer::new(4096);
    let attempt = |offset, length, access| host.pd.register(buffer, offset, length, access).err();
    assert_eq!(attempt(0, 8, IBV_ACCESS_REMOTE_WRITE), Some(Errno::INVAL));
    assert_eq!(attempt(0, 8, IBV_ACCESS_REMOTE_ATOMIC), Some(Errno::INVAL));
    assert_eq!(attempt(0, 0, 0), Some(Errno::INVAL));
    assert_eq!(attempt(1 << 60, 8, 0), Some(Errno::FAULT));
    assert_eq!(attempt(0, 8, IBV_ACCESS_RELAXED_ORDERING), None);
}

#[test]
fn sizes_past_the_advertised_limits_are_refused() {
    let host = Host::new(stepped());
    let (limits, cq) = (host.attributes().orig_attr, host.cq(4, None).unwrap());
    let too_deep = limits.max_qp_wr as u32 + 1;
    let attempts = [
        host.cq(limits.max_cqe + 1, None).err(),
        Srq::new(host.pd, limits.max_srq_wr as u32 + 2).err(),
        Qp::with(host.pd, cq, IBV_QPT_RC, |qp| qp.cap.max_recv_wr = too_deep).err(),
    ];
    assert_eq!(attempts, [Some(Errno::INVAL); 3]);
}

#[test]
fn a_resized_cq_keeps_its_completions() {
    let (host, a, b) = pair(IBV_QPT_RC);
    for id in 0..8 {
        a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8).id(id));
        host.settle();
        if id == 4 {
            assert_eq!(a.cq.resize(3), Err(Errno::INVAL));
            a.cq.resize(15).unwrap();
        }
    }
    assert!(a.cq.poll().iter().map(|entry| entry.wr_id).eq(0..8));
}

#[test]
fn what_is_not_modelled_is_refused_and_not_advertised() {
    let (host, a, _b) = pair(IBV_QPT_RC);
    for (feature, errno) in host.unmodelled_features() {
        assert_eq!(errno, Some(Errno::OPNOTSUPP), "{feature}");
    }
    for mask in [IBV_QP_ALT_PATH, IBV_QP_PATH_MIG_STATE, IBV_QP_RATE_LIMIT] {
        let result = a.qp.modify(towards(host.path(), a.qp), mask);
        assert_eq!(result, Err(Errno::OPNOTSUPP), "{mask:#x}");
    }
    let device = host.attributes();
    let absent = IBV_DEVICE_AUTO_PATH_MIG | IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_UD_IP_CSUM;
    assert_eq!(device.orig_attr.device_cap_flags & absent, 0);
    assert_eq!(
        device.odp_caps.general_caps & u64::from(IBV_ODP_SUPPORT_IMPLICIT),
        0
    );
    let limits = [
        device.max_wq_type_rq,
        device.rss_caps.supported_qpts,
        device.tso_caps.max_tso,
        device.tm_caps.max_num_tags,
        device.packet_pacing_caps.qp_rate_limit_max,
    ];
    assert_eq!(limits, [0; 5]);
}

#[test]
fn an_impossible_device_is_refused_with_its_flaw() {
    let infiniband = PortConfig::new(Link::InfiniBand);
    for (port, flaw) in [
        (infiniband.clone().mtu(1500), "MTU of 1500"),
        (infiniband.clone().lid(0xc000), "not a unicast LID"),
        (PortConfig::new(Link::Roce).lid(1), "has no LID"),
    ] {
        let error = stepped().port(port).plug().unwrap_err();
        assert!(
            matches!(&error, Error::Config(text) if text.contains(flaw)),
            "{error}"
        );
    }
    let fabric = tempfile::tempdir().unwrap();
    let unassigned = stepped()
        .port(infiniband.clone().lid(0))
        .fabric(fabric.path());
    let _both = [unassigned.clone(), unassigned].map(|builder| builder.plug().unwrap());
    let builder = stepped().port(infiniband.lid(5)).fabric(fabric.path());
    let _first = builder.clone().plug().unwrap();
    let error = builder.plug().unwrap_err().to_string();
    assert!(
        error.contains("another device on the fabric has the address"),
        "{error}"
    );
}
