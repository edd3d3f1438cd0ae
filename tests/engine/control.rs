//! Queries, attributes, transitions, events and workers.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::support::*;

on_any_path!(
    the_device_and_its_ports_describe_themselves,
    connect_options_reach_the_device,
    attributes_change_on_a_running_queue_pair,
    a_refused_transition_names_the_attribute_at_fault,
    a_value_out_of_range_names_its_attribute,
    a_quiet_device_has_no_event,
);
on_both_paths!(
    a_queue_pair_can_be_connected_by_hand,
    a_worker_runs_on_the_core_it_is_given
);

/// `state` and what `set` adds.
fn change(state: Option<QpState>, set: impl FnOnce(&mut QpAttributes)) -> QpAttributes {
    let mut change = QpAttributes::default();
    change.state = state;
    set(&mut change);
    change
}

/// The move to ready-to-receive, towards `peer`, which is on the port of the connected `model`.
fn towards(peer: &Endpoint, model: &QueuePair) -> QpAttributes {
    change(Some(QpState::ReadyToReceive), |change| {
        change.route = model.query().unwrap().route;
        (change.mtu, change.peer, change.receive_psn) =
            (Some(peer.mtu), Some(peer.qp), Some(peer.psn));
        (change.reads_served, change.rnr_timer) = (Some(1), Some(12));
    })
}

fn the_device_and_its_ports_describe_themselves(lab: &Lab) -> Outcome {
    let (info, ports) = (lab.device.info(), lab.device.ports()?);
    assert_eq!(info.name, lab.device.name());
    assert!(info.guid != 0 && info.max_queue_pairs > 0 && info.max_pieces > 0);
    assert_eq!(ports.len(), usize::from(info.port_count));
    let port = ports
        .iter()
        .find(|port| port.state == PortState::Active)
        .unwrap();
    assert!(port.mtu <= port.max_mtu && port.max_message_bytes >= 1 << 20);
    assert_eq!(
        port.link_layer == LinkLayer::Ethernet,
        port.lid == Lid::new(0)
    );
    assert_eq!(lab.device.pkeys(port.number)?[0].get() & 0x7fff, 0x7fff);
    Ok(())
}

fn connect_options_reach_the_device(lab: &Lab) -> Outcome {
    let options = ConnectOptions::new()
        .timeout(17)
        .retries(3)
        .rnr_retries(4)
        .rnr_timer(5);
    let (mut a, mut b) = (lab.end(|qp| qp), lab.end(|qp| qp));
    a.connect_with(&b.endpoint(), &options)?;
    b.connect(&a.endpoint())?;
    let now = a.query()?;
    assert_eq!(
        (now.state, now.peer),
        (Some(QpState::ReadyToSend), Some(b.number()))
    );
    assert_eq!(
        [now.timeout, now.retries, now.rnr_retries, now.rnr_timer],
        [17, 3, 4, 5].map(Some)
    );
    assert_eq!(
        (now.send_psn, now.receive_psn),
        (Some(a.endpoint().psn), Some(b.endpoint().psn))
    );
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

fn attributes_change_on_a_running_queue_pair(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool, region) = (lab.pair(), lab.pool(1, 8), lab.region(8));
    b.modify(&change(None, |change| {
        (change.rnr_timer, change.access) = (Some(20), Some(Access::REMOTE_READ));
    }))?;
    assert_eq!(
        (b.query()?.rnr_timer, b.query()?.access),
        (Some(20), Some(Access::REMOTE_READ))
    );
    a.read(pool.take_len(8)?, region.remote().start(), 1)?;
    a.write(b"no", region.remote().start(), 2)?;
    assert_eq!(
        (a.done().id(), a.failed().id(), word_at(&region, 0)),
        (1, 2, 0)
    );
    Ok(())
}

fn a_refused_transition_names_the_attribute_at_fault(lab: &Lab) -> Outcome {
    let ((mut running, _peer), mut fresh) = (lab.pair(), lab.end(|qp| qp));
    let (good, kind) = (
        towards(&running.endpoint(), &running),
        ErrorKind::Transition,
    );
    let skipping = fresh.modify(&QpAttributes::to(QpState::ReadyToSend));
    assert_error(skipping, kind, &["cannot go from Init to ReadyToSend"]);
    let (mut lacking, mut surplus) = (good, good);
    (lacking.rnr_timer, lacking.peer, surplus.retries) = (None, None, Some(1));
    assert_error(
        fresh.modify(&lacking),
        kind,
        &["Init to ReadyToReceive", "needs `rnr_timer`, `peer`"],
    );
    assert_error(fresh.modify(&surplus), kind, &["does not take `retries`"]);
    let too_late = running.modify(&change(Some(QpState::ReadyToSend), |change| {
        change.mtu = good.mtu;
    }));
    assert_error(
        too_late,
        kind,
        &[&running.number().to_string(), "does not take `mtu`"],
    );

    let (mut no_gid, mut global) = (good, GlobalRoute::default());
    (global.source_index, global.gid) = (GidIndex::new(250), running.endpoint().gid.unwrap());
    no_gid.route.as_mut().unwrap().global = Some(global);
    assert_error(
        fresh.modify(&no_gid),
        kind,
        &["`route` is wrong", "no GID at index 250"],
    );
    assert_eq!(fresh.state()?, QpState::Init);
    Ok(())
}

fn a_value_out_of_range_names_its_attribute(lab: &Lab) -> Outcome {
    let (mut a, mut b, defaults) = (lab.end(|qp| qp), lab.end(|qp| qp), ConnectOptions::new());
    for (options, phrase) in [
        (defaults.timeout(32), "`timeout` is 32"),
        (defaults.retries(8), "`retries` is 8"),
        (defaults.rnr_retries(8), "`rnr_retries` is 8"),
        (defaults.rnr_timer(32), "`rnr_timer` is 32"),
        (defaults.service_level(16), "service_level is 16"),
    ] {
        assert_error(
            a.connect_with(&b.endpoint(), &options),
            ErrorKind::Limit,
            &[phrase],
        );
    }
    connect(&mut a, &mut b);
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

fn a_quiet_device_has_no_event(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair();
    lab.assert_carries(&mut a, &mut b);
    assert_eq!(lab.device.next_event(Duration::from_millis(5))?, None);
    assert!(!is_readable(&lab.device.event_fd(), Duration::ZERO));
    Ok(())
}

fn a_queue_pair_can_be_connected_by_hand(lab: &Lab) -> Outcome {
    let (mut a, mut b) = (lab.end(|qp| qp), lab.end(|qp| qp));
    b.connect(&a.endpoint())?;
    a.modify(&towards(&b.endpoint(), &b))?;
    assert_eq!(a.send_inline(()), Err(PostError::NotConnected));
    lab.assert_carries(&mut b, &mut a);
    let psn = a.endpoint().psn;
    a.modify(&change(Some(QpState::ReadyToSend), |change| {
        (change.send_psn, change.reads_issued) = (Some(psn), Some(1));
        (change.timeout, change.retries, change.rnr_retries) = (Some(14), Some(7), Some(7));
    }))?;
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

fn a_worker_runs_on_the_core_it_is_given(lab: &Lab) -> Outcome {
    let cores = || -> Vec<usize> {
        let allowed = sched_getaffinity(None).unwrap();
        (0..CpuSet::MAX_CPU)
            .filter(|&core| allowed.is_set(core))
            .collect()
    };
    let (last, builder) = (*cores().last().unwrap(), lab.worker_on(&lab.device));
    let pinned = builder
        .clone()
        .spawn(last, move |worker| Ok::<_, Error>((worker.path(), cores())))?;
    assert_eq!(pinned.join().unwrap()?, (lab.worker.path(), vec![last]));
    let absent = builder
        .clone()
        .spawn(CpuSet::MAX_CPU - 1, |_| Ok(()))?
        .join()
        .unwrap();
    assert_error(absent, ErrorKind::InvalidInput, &["runs on cores"]);
    assert_error(
        builder.spawn(usize::MAX, |_| Ok::<_, Error>(())),
        ErrorKind::Limit,
        &["core"],
    );
    Ok(())
}

mod soft {
    use super::*;
    use crate::shared_receives::Hub;

    on_any_path!(
        a_refused_transition_names_the_attribute_at_fault on roce(),
        the_service_level_and_traffic_class_reach_the_device on roce(),
        partitions_keep_queue_pairs_apart
            on stepped().port(PortConfig::new(Link::InfiniBand).pkeys(&[0xffff, 0x8001])),
        port_events_come_in_order_and_make_the_descriptor_readable on stepped(),
        events_name_the_queue_pair on stepped(),
        an_event_that_the_library_awaited_still_reaches_the_user on stepped(),
        an_unplugged_device_says_so_and_can_be_closed on stepped(),
    );
    on_both_paths!(a_drained_queue_holds_its_sends_back on stepped());

    fn the_service_level_and_traffic_class_reach_the_device(lab: &Lab) -> Outcome {
        let options = ConnectOptions::new()
            .service_level(5)
            .traffic_class(0xb8)
            .flow_label(0xabcde)
            .hop_limit(9);
        let (mut a, mut b) = lab.pair_with(|qp| qp.connect_options(options));
        let route = a.query()?.route.unwrap();
        let global = route.global.unwrap();
        assert_eq!((route.service_level, global.traffic_class), (5, 0xb8));
        assert_eq!((global.flow_label, global.hop_limit), (0xabcde, 9));
        lab.assert_carries(&mut a, &mut b);
        Ok(())
    }

    fn partitions_keep_queue_pairs_apart(lab: &Lab) -> Outcome {
        assert_eq!(
            lab.device.pkeys(PortNumber::new(1))?[..2],
            [0xffff, 0x8001].map(PKey::new)
        );
        let (mut a, mut b) = lab.pair_with(|qp| qp.pkey_index(1));
        assert_eq!(a.query()?.pkey_index, Some(1));
        lab.assert_carries(&mut a, &mut b);
        let (mut inside, mut outside) = (lab.end(|qp| qp.pkey_index(1)), lab.end(|qp| qp));
        connect(&mut inside, &mut outside);
        inside.receive((), 0)?;
        outside.send((), 0)?;
        assert_eq!(outside.failed().status(), Status::RetriesExceeded);
        Ok(())
    }

    fn port_events_come_in_order_and_make_the_descriptor_readable(lab: &Lab) -> Outcome {
        let port = PortNumber::new(1);
        lab.nic().set_port_up(1, false);
        lab.nic().set_port_up(1, true);
        for expected in [Event::PortDown(port), Event::PortActive(port)] {
            assert!(is_readable(&lab.device.event_fd(), PATIENCE));
            assert_eq!(lab.device.next_event(Duration::MAX)?, Some(expected));
        }
        assert!(!is_readable(&lab.device.event_fd(), Duration::ZERO));
        assert_eq!(Event::PortDown(port).to_string(), "port 1 went down");
        Ok(())
    }

    /// Dropping the queue pairs would hang if an event were left unacknowledged.
    fn events_name_the_queue_pair(lab: &Lab) -> Outcome {
        let (mut a, mut b, region) = (lab.end(|qp| qp), lab.end(|qp| qp), lab.region(8));
        a.connect(&b.endpoint())?;
        b.modify(&towards(&a.endpoint(), &a))?;
        lab.assert_carries(&mut a, &mut b);
        assert_eq!(lab.event(), Event::Established(b.number()));
        a.write_word(1, with_wrong_key(region.remote().start()))?;
        assert_eq!(lab.event(), Event::QpAccessError(b.number()));
        Ok(())
    }

    fn an_event_that_the_library_awaited_still_reaches_the_user(lab: &Lab) -> Outcome {
        let hub = Hub::new(lab, 4);
        let (_sender, receiver) = hub.link(lab);
        let number = receiver.number();
        drop(receiver);
        assert!(is_readable(&lab.device.event_fd(), Duration::ZERO));
        assert_eq!(lab.event(), Event::LastReceiveReached(number));
        Ok(())
    }

    fn an_unplugged_device_says_so_and_can_be_closed(_: &Lab) -> Outcome {
        let nic = stepped().plug()?;
        let device = Device::open(nic.name())?;
        let (worker, pool) = (Worker::new(&device)?, BufferPool::new(&device, 1, 8)?);
        let mut qp = worker.reliable(&worker.completion_queue(8)?).build()?;
        qp.receive(pool.take()?, 0)?;
        drop(nic);
        assert_eq!(device.next_event(PATIENCE)?, Some(Event::DeviceFatal));
        drop(qp);
        assert_all_returned(&pool);
        Ok(())
    }

    fn a_drained_queue_holds_its_sends_back(lab: &Lab) -> Outcome {
        let ((mut a, _b), region) = (lab.pair(), lab.region(8));
        a.modify(&change(Some(QpState::Drained), |change| {
            change.notify_drained = Some(true)
        }))?;
        assert_eq!(lab.event(), Event::SendQueueDrained(a.number()));
        a.write(b"held", region.remote().start(), 1)?;
        lab.settle();
        assert_eq!(word_at(&region, 0), 0);
        a.modify(&QpAttributes::to(QpState::ReadyToSend))?;
        assert_eq!(a.done().id(), 1);
        Ok(())
    }
}
