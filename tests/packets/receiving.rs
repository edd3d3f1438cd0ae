//! Frames, their buffers and their subscriptions.

use std::time::Duration;

use crate::support::*;

fn frames_arrive_whole_and_in_order_over_many_laps(rig: Rig) {
    let mut random = fastrand::Rng::with_seed(1);
    for depth in [1, 2, 16, 200] {
        let mut receiver = rig.receiver().depth(depth).build().unwrap();
        let _subscription = receiver.subscribe(address(GROUP)).unwrap();
        // Up to a quarter of the buffers may be waiting to be reposted.
        let room = receiver.depth() - receiver.depth() / 4;
        for _ in 0..60 {
            let burst: Vec<Vec<u8>> = (0..random.usize(1..=room))
                .map(|_| udp(GROUP, &vec![random.u8(..); random.usize(..=1476)]))
                .collect();
            burst.iter().for_each(|frame| rig.inject(frame));
            assert_eq!(drain(&mut receiver), burst);
        }
        assert_eq!((receiver.dropped().unwrap(), receiver.oversized()), (0, 0));
    }
}

fn a_lent_frame_is_not_overwritten_and_drops_are_counted(rig: Rig) {
    let mut receiver = rig.receiver().depth(4).build().unwrap();
    let _subscription = receiver.subscribe(address(GROUP)).unwrap();
    rig.inject(&udp(GROUP, b"first"));
    let frame = receiver.poll().unwrap().unwrap();
    (0..10).for_each(|_| rig.inject(&udp(GROUP, b"later")));
    assert_eq!(frame.udp_payload().unwrap(), b"first");
    assert_eq!(drain(&mut receiver).len(), 3);
    assert_eq!(receiver.dropped().unwrap(), 7);
    assert_eq!(rig.receiver().build().unwrap().dropped().unwrap(), 0);
}

fn flows_that_are_attached_while_building_begin_together(rig: Rig) {
    let groups = [GROUP, "239.1.1.2:5000"];
    let built = rig.receiver().build_with(|receiver| {
        let first = receiver.subscribe(address(groups[0]))?;
        rig.inject(&udp(groups[0], b"early"));
        Ok::<_, Error>([first, receiver.subscribe(address(groups[1]))?])
    });
    let (mut receiver, _subscriptions) = built.unwrap();
    let frames = groups.map(|group| udp(group, b"before the first poll"));
    frames.iter().for_each(|frame| rig.inject(frame));
    assert_eq!(drain(&mut receiver), frames);
    assert_eq!(receiver.dropped().unwrap(), 0);
}

fn a_subscription_takes_tagged_and_untagged_frames_of_its_group_only(rig: Rig) {
    for (group, from, others) in [
        (GROUP, "10.0.0.9:1", ["239.1.1.1:5001", "239.1.1.2:5000"]),
        (
            "10.0.0.1:5000",
            "10.0.0.9:1",
            ["10.0.0.1:5001", "10.0.0.2:5000"],
        ),
        (
            "[fd00::1]:5000",
            "[fd00::9]:1",
            ["[fd00::1]:5001", "[fd00::2]:5000"],
        ),
    ] {
        let mut receiver = rig.receiver().build().unwrap();
        let subscription = receiver.subscribe(address(group)).unwrap();
        let wanted = [None, Some(100)].map(|vlan| packet(false, vlan, from, group, b"wanted"));
        others
            .iter()
            .for_each(|other| rig.inject(&udp(other, b"other")));
        rig.inject(&packet(true, None, from, group, b"tcp"));
        wanted.iter().for_each(|frame| rig.inject(frame));
        assert_eq!(drain(&mut receiver), wanted);
        drop(subscription);
        rig.inject(&wanted[0]);
        assert!(drain(&mut receiver).is_empty());
    }
}

fn a_subscription_holds_the_kernels_membership(rig: Rig) {
    let group = std::net::Ipv4Addr::new(239, 77, rig.worker.path() as u8, std::process::id() as u8);
    let listed = format!("{:08X}", u32::from_ne_bytes(group.octets()));
    let is_member = || {
        std::fs::read_to_string("/proc/net/igmp")
            .unwrap()
            .contains(&listed)
    };
    let receiver = rig.receiver().build().unwrap();
    let subscription = receiver.subscribe((group, 5000).into()).unwrap();
    assert!(is_member());
    drop(subscription);
    assert!(!is_member());
    assert_error(
        receiver.subscribe((group, 0).into()),
        ErrorKind::InvalidInput,
        &["port"],
    );
}

fn checksums_and_timestamps_are_reported(rig: Rig) {
    let mut receiver = rig.receiver().timestamps(true).build().unwrap();
    let mut unstamped = rig.receiver().build().unwrap();
    let _subscriptions =
        [&receiver, &unstamped].map(|queue| queue.subscribe(address(GROUP)).unwrap());
    let (clock, good) = (
        rig.interface.device().clock().unwrap(),
        udp(GROUP, b"payload"),
    );
    for (damaged, valid) in [(None, true), (Some(24), false), (Some(44), false)] {
        let mut frame = good.clone();
        damaged.into_iter().for_each(|at| frame[at] ^= 1);
        let before = clock.now().unwrap().cycles();
        rig.inject(&frame);
        let frame = receiver.poll().unwrap().unwrap();
        assert_eq!(frame.checksums_valid(), valid);
        assert!(
            (before..=clock.now().unwrap().cycles()).contains(&frame.timestamp().unwrap().cycles())
        );
        assert_eq!(unstamped.poll().unwrap().unwrap().timestamp(), None);
    }
}

fn oversized_frames_are_counted_and_the_queue_goes_on(rig: Rig) {
    let mut receiver = rig.receiver().depth(4).max_frame(100).build().unwrap();
    let _flow = receiver.attach(&Rule::sniffer()).unwrap();
    let (fits, jumbo, runt) = (
        udp(GROUP, &[1; 58]),
        udp(GROUP, &[2; 59]),
        udp(GROUP, b"")[..20].to_vec(),
    );
    for lap in 1..=5 {
        [&jumbo, &fits, &jumbo, &runt]
            .into_iter()
            .for_each(|frame| rig.inject(frame));
        assert_eq!(drain(&mut receiver), [fits.clone(), runt.clone()]);
        assert_eq!(receiver.oversized(), 2 * lap);
    }
}

fn a_sleeper_wakes_for_a_frame(rig: Rig) {
    let mut receiver = rig.receiver().build().unwrap();
    let _subscription = receiver.subscribe(address(GROUP)).unwrap();
    for _ in 0..40 {
        assert!(!receiver.wait(Duration::ZERO).unwrap());
        std::thread::scope(|scope| {
            let nic = rig.nic;
            scope.spawn(|| {
                nic.inject_frame(1, &udp(GROUP, b"wake"));
                nic.step()
            });
            assert!(receiver.wait(Duration::from_secs(60)).unwrap());
        });
        assert_eq!(drain(&mut receiver).len(), 1);
    }
}

fn a_flow_may_outlive_its_receiver(rig: Rig) {
    let receiver = rig.receiver().build().unwrap();
    let flow = receiver.attach(&Rule::sniffer()).unwrap();
    drop(receiver);
    (0..40).for_each(|_| rig.inject(&udp(GROUP, b"unheard")));
    assert_ne!(rig.nic.live_objects().total(), 0);
    drop(flow);
}

on_both_paths!(
    frames_arrive_whole_and_in_order_over_many_laps,
    a_lent_frame_is_not_overwritten_and_drops_are_counted,
    flows_that_are_attached_while_building_begin_together,
    a_subscription_takes_tagged_and_untagged_frames_of_its_group_only,
    a_subscription_holds_the_kernels_membership,
    checksums_and_timestamps_are_reported,
    oversized_frames_are_counted_and_the_queue_goes_on,
    a_sleeper_wakes_for_a_frame,
    a_flow_may_outlive_its_receiver,
);
