//! The datagram transport (UD): destinations, senders, headers and multicast.

use std::net::Ipv6Addr;

use crate::support::*;

on_both_paths!(
    a_datagram_arrives_without_its_header,
    the_sender_can_be_answered,
    one_queue_pair_reaches_many_in_a_batch,
    a_list_hides_the_header_too,
    the_sender_is_found_in_a_region_too,
    a_datagram_past_the_mtu_is_refused,
    a_wrong_qkey_is_dropped,
    a_destination_may_be_dropped_once_it_is_posted,
    a_destination_of_another_domain_is_refused,
    every_datagram_survives_starting_in_every_slot,
    a_shared_queue_takes_datagrams,
    a_reset_queue_pair_is_ready_at_once,
);

const HEADER: usize = 40;

fn end(lab: &Lab) -> End<'_, Datagram> {
    lab.end_on(lab.cq(64), Worker::datagram, |qp| qp)
}

fn a_datagram_arrives_without_its_header(lab: &Lab) -> Outcome {
    let (mut a, mut b) = (end(lab), end(lab));
    let (to, mtu) = (a.destination(&b.endpoint())?, a.max_message());
    let pool = lab.pool(2, mtu + HEADER);
    assert_eq!(mtu, a.endpoint().mtu.bytes());
    for len in [0, 1, 32, 33, 64, 65, mtu] {
        let data = pattern(len as u64, len);
        b.receive(pool.take()?, 1)?;
        a.post(
            Request::send(pool.copy_of(&data)?)
                .immediate(len as u32)
                .id(2)
                .to(&to),
        )?;
        let got = b.done();
        assert_eq!(
            (got.received_len(), got.immediate()),
            (Some(len), Some(len as u32))
        );
        let message = got.received().unwrap();
        assert_eq!((&message[..], message.capacity()), (&data[..], mtu));
        assert_eq!(a.done().id(), 2);
    }
    Ok(())
}

fn the_sender_can_be_answered(lab: &Lab) -> Outcome {
    let (mut a, mut b, pool) = (end(lab), end(lab), lab.pool(2, 100));
    let (to, mut senders) = (a.destination(&b.endpoint())?, Vec::new());
    for _ in 0..2 {
        a.receive(pool.take()?, 0)?;
        b.receive(pool.take()?, 0)?;
        a.send_inline_to(b"ping", &to)?;
        let got = b.done();
        let sender = got.sender().unwrap();
        assert_eq!((sender.qp, sender.lid), (a.number(), a.endpoint().lid));
        let on_ethernet = a.endpoint().gid_kind != Some(GidKind::InfiniBand);
        assert_eq!(sender.gid, a.endpoint().gid.filter(|_| on_ethernet));
        // The buffer goes back as it came: its header must not be sent along.
        let back = b.reply_to(&sender)?;
        b.send_to(got.received().unwrap(), &back, 0)?;
        assert_eq!(*a.message(), *b"ping");
        assert_eq!(b.done().sender(), None);
        senders.push(sender);
    }
    assert_eq!(senders[0], senders[1]);
    Ok(())
}

fn one_queue_pair_reaches_many_in_a_batch(lab: &Lab) -> Outcome {
    let (mut a, pool) = (end(lab), lab.pool(4, 100));
    let qkey = |n: u32| move |qp: Builder<Datagram>| qp.qkey(QKey::new(0x100 + n));
    let mut peers = [0, 1, 2, 3].map(|n| lab.end_on(lab.cq(8), Worker::datagram, qkey(n)));
    let mut destinations = Vec::new();
    for peer in &mut peers {
        peer.receive(pool.take()?, 0)?;
        destinations.push(a.destination(&Endpoint::from_bytes(&peer.endpoint().to_bytes())?)?);
    }
    let mut batch = a.batch();
    for (n, to) in (0..).zip(&destinations) {
        batch.send_inline_to(&[n; 9], to)?;
    }
    batch.ring();
    for (n, peer) in (0..).zip(&peers) {
        assert_eq!(*peer.message(), [n; 9]);
    }
    assert!(a.drain().is_empty());
    Ok(())
}

fn a_list_hides_the_header_too(lab: &Lab) -> Outcome {
    let mut b = lab.end_on(lab.cq(8), Worker::datagram, |qp| qp.max_scatter(3));
    let (mut a, pool, data) = (end(lab), lab.pool(3, 32), pattern(1, 30));
    let to = a.destination(&b.endpoint())?;
    b.receive(
        (0..3).map(|_| pool.take().unwrap()).collect::<BufferList>(),
        0,
    )?;
    a.send_inline_to(&data, &to)?;
    let list = b.done().into_list().unwrap();
    assert_eq!(
        list.iter().collect::<Vec<_>>(),
        [&[], &data[..24], &data[24..]]
    );
    Ok(())
}

fn the_sender_is_found_in_a_region_too(lab: &Lab) -> Outcome {
    let (mut a, mut b, region) = (end(lab), end(lab), lab.region(100));
    let to = a.destination(&b.endpoint())?;
    b.receive(region.slice(0..100)?, 0)?;
    a.send_inline_to(b"here", &to)?;
    let (got, mut header) = (b.done(), [0; HEADER]);
    region.read(0, &mut header)?;
    assert_eq!(got.sender_from(&header).unwrap().qp, a.number());
    assert_eq!(
        bytes_at(&region, HEADER, got.received_len().unwrap()),
        b"here"
    );
    Ok(())
}

fn a_datagram_past_the_mtu_is_refused(lab: &Lab) -> Outcome {
    let mut a = end(lab);
    let (to, mtu) = (a.destination(&a.endpoint())?, a.max_message());
    let refused = a
        .send_to(lab.pool(1, mtu + 1).take_len(mtu + 1)?, &to, 0)
        .unwrap_err();
    assert_eq!(
        refused.error,
        PostError::MessageTooLong { limit: mtu as u32 }
    );
    let connected = lab.end(|qp| qp).endpoint();
    assert_error(
        a.destination(&connected),
        ErrorKind::InvalidInput,
        &["Datagram peer"],
    );
    Ok(())
}

fn a_wrong_qkey_is_dropped(lab: &Lab) -> Outcome {
    let (mut a, mut b, pool) = (end(lab), end(lab), lab.pool(1, 100));
    let mut stranger = b.endpoint();
    stranger.qkey = QKey::new(5);
    let (wrong, right) = (a.destination(&stranger)?, a.destination(&b.endpoint())?);
    b.receive(pool.take()?, 0)?;
    a.send_to(b"wrong", &wrong, 1)?;
    a.send_to(b"right", &right, 2)?;
    assert_eq!(a.ids(2), [1, 2]);
    assert_eq!(*b.message(), *b"right");
    Ok(())
}

fn a_destination_may_be_dropped_once_it_is_posted(lab: &Lab) -> Outcome {
    let (mut a, mut b, pool) = (end(lab), end(lab), lab.pool(1, 100));
    let to = a.destination(&b.endpoint())?;
    b.receive(pool.take()?, 0)?;
    let mut batch = a.batch();
    batch.send_inline_to(b"late", &to)?;
    std::thread::spawn(move || drop(to)).join().unwrap();
    batch.ring();
    assert_eq!(*b.message(), *b"late");
    Ok(())
}

fn a_destination_of_another_domain_is_refused(lab: &Lab) -> Outcome {
    let other = lab
        .worker_on(&ProtectionDomain::new(&lab.device)?)
        .build()?;
    let (mut a, theirs) = (
        end(lab),
        other.datagram(&other.completion_queue(8)?).build()?,
    );
    let foreign = theirs.destination(&a.endpoint())?;
    assert_eq!(
        a.send_inline_to(b"x", &foreign),
        Err(PostError::ForeignHandle)
    );
    Ok(())
}

/// The address fills the first block, so the payload can be all that lies past the ring's end.
fn every_datagram_survives_starting_in_every_slot(lab: &Lab) -> Outcome {
    let mut a = lab.end_on(lab.cq(8), Worker::datagram, |qp| {
        qp.send_depth(4).max_inline(188)
    });
    let (mut b, pool) = (end(lab), lab.pool(2, 188 + HEADER));
    let to = a.destination(&b.endpoint())?;
    for (len, round) in [1, 60, 61, 188]
        .into_iter()
        .flat_map(|len| (0..64).map(move |n| (len, n)))
    {
        let data = pattern(round, len);
        b.receive(pool.take()?, 0)?;
        match round / 16 {
            0 | 1 => a.send_to(&data, &to, 0)?,
            _ => a.send_to(pool.copy_of(&data)?, &to, 0)?,
        }
        assert_eq!(*b.message(), *data);
        a.done();
        // A flush takes one block, which makes the round's length odd if it was even.
        if round / 16 % 2 == 1 {
            a.drain();
        }
    }
    Ok(())
}

fn a_shared_queue_takes_datagrams(lab: &Lab) -> Outcome {
    let (cq, pool) = (lab.cq(8), lab.pool(2, 100));
    let mut shared = lab.worker.shared_receive_queue(&cq).depth(4).build()?;
    let (mut a, b) = (
        end(lab),
        lab.worker
            .datagram(&cq)
            .shared_receive_queue(&shared)
            .build()?,
    );
    shared.fill_receives(&pool, 0);
    let to = a.destination(&b.endpoint())?;
    a.send_inline_to(b"shared", &to)?;
    let got = lab.done(&cq);
    assert_eq!(
        (got.qp(), got.sender().unwrap().qp),
        (b.number(), a.number())
    );
    assert_eq!(*got.received().unwrap(), *b"shared");
    Ok(())
}

fn a_reset_queue_pair_is_ready_at_once(lab: &Lab) -> Outcome {
    let (mut a, pool) = (end(lab), lab.pool(1, 100));
    let own = a.destination(&a.endpoint())?;
    a.receive(pool.take()?, 0)?;
    let back = a
        .reset()?
        .pop()
        .unwrap()
        .unwrap_err()
        .into_buffer()
        .unwrap();
    assert_eq!(back.len(), 0);
    a.receive(back, 0)?;
    a.send_inline_to(b"again", &own)?;
    assert_eq!(*a.message(), *b"again");
    Ok(())
}

#[test]
fn a_group_needs_a_multicast_address() -> Outcome {
    let group =
        |text: &str| MulticastGroup::new(text.parse::<Ipv6Addr>().unwrap().into(), Lid::new(0));
    assert_eq!(
        group("::ffff:239.1.2.3")?.gid().to_string(),
        "::ffff:239.1.2.3"
    );
    assert_error(
        group("fe80::1"),
        ErrorKind::InvalidInput,
        &["fe80::1 is not a multicast"],
    );
    Ok(())
}

/// Multicast is here because on a real fabric it would reach other hosts.
mod soft {
    use super::*;

    on_both_paths!(
        a_datagram_arrives_without_its_header on roce(),
        the_sender_can_be_answered on roce(),
        one_queue_pair_reaches_many_in_a_batch on roce(),
        a_destination_may_be_dropped_once_it_is_posted on roce(),
        the_sender_is_told_under_every_kind_of_gid on roce(),
        a_group_reaches_its_members_on_infiniband on stepped(),
        a_group_reaches_its_members_on_ethernet on roce(),
    );

    /// One buffer serves all, so an IPv4 header lands on top of an earlier IPv6 one.
    fn the_sender_is_told_under_every_kind_of_gid(lab: &Lab) -> Outcome {
        let (pool, gids) = (lab.pool(1, 100), lab.device.gids(PortNumber::new(1))?);
        for entry in gids.iter().chain(gids.iter().rev()) {
            let end = || lab.end_on(lab.cq(8), Worker::datagram, |qp| qp.gid_index(entry.index));
            let (mut a, mut b) = (end(), end());
            let to = a.destination(&b.endpoint())?;
            b.receive(pool.take()?, 0)?;
            a.send_inline_to(b"who?", &to)?;
            let sender = b.done().sender().unwrap();
            assert_eq!(
                (sender.gid, sender.lid),
                (Some(entry.gid), Lid::new(0)),
                "{entry}"
            );
            let back = b.reply_to(&sender)?;
            a.receive(pool.take()?, 0)?;
            b.send_inline_to(b"me", &back)?;
            assert_eq!(*a.message(), *b"me");
        }
        Ok(())
    }

    fn assert_multicasts(lab: &Lab, gid: &str, lid: u16) -> Outcome {
        let group = MulticastGroup::new(gid.parse::<Ipv6Addr>()?.into(), Lid::new(lid))?;
        let (mut a, mut peers, pool) = (end(lab), [end(lab), end(lab), end(lab)], lab.pool(3, 100));
        let to = a.multicast_destination(group)?;
        let mut who_hears = |peers: &mut [End<'_, Datagram>; 3]| {
            for peer in peers.iter_mut().filter(|peer| peer.posted_receives() == 0) {
                peer.receive(pool.take().unwrap(), 0).unwrap();
            }
            a.send_inline_to(b"all", &to).unwrap();
            lab.settle();
            peers.each_ref().map(|peer| {
                let Some(got) = peer.cq.poll().next() else {
                    return false;
                };
                let got = got.unwrap();
                assert_eq!(got.sender().unwrap().gid, a.endpoint().gid);
                *got.received().unwrap() == *b"all"
            })
        };
        for member in [0, 2, 2] {
            peers[member].attach_multicast(group)?;
        }
        assert_eq!(who_hears(&mut peers), [true, false, true]);
        peers[2].detach_multicast(group)?;
        assert_eq!(who_hears(&mut peers), [true, false, false]);
        assert_error(
            peers[2].detach_multicast(group),
            ErrorKind::InvalidInput,
            &["not attached"],
        );
        // The first is dropped while it is still attached.
        Ok(())
    }

    fn a_group_reaches_its_members_on_infiniband(lab: &Lab) -> Outcome {
        assert_multicasts(lab, "ff12:401b::7", 0xc007)
    }

    fn a_group_reaches_its_members_on_ethernet(lab: &Lab) -> Outcome {
        assert_multicasts(lab, "::ffff:239.0.0.7", 0)
    }
}
