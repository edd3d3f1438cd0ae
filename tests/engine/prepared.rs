//! Requests that are encoded ahead of time, and triggers.

use crate::support::*;

on_both_paths!(
    prepared_requests_fire_in_any_order_between_ordinary_posts,
    patches_and_flags_reach_the_peer,
    a_shortened_request_carries_just_its_length,
    a_prepared_request_serves_any_queue_pair,
    a_dropped_or_forgotten_trigger_sends_nothing,
    polling_goes_on_while_a_trigger_waits,
    a_full_queue_refuses_and_recovers,
    a_request_that_cannot_go_is_refused,
    deferred_requests_go_before_a_fired_one,
    a_failed_request_carries_its_id,
    datagrams_are_prepared_with_their_destination,
    xrc_requests_are_prepared_with_their_queue,
);
on_direct_path!(dc_requests_are_prepared_with_their_destination);

/// Fires directly in even rounds and through a trigger in odd ones, once there is room.
macro_rules! fire {
    ($lab:expr, $end:expr, $request:expr, $round:expr) => {
        $lab.until("room to fire", || {
            assert_eq!($end.cq.poll().count(), 0);
            let fired = match $round % 2 {
                0 => $end.qp.fire($request),
                _ => $end.qp.trigger().and_then(|trigger| trigger.fire($request)),
            };
            fired
                .map_err(|error| assert!(error.is_full(), "{error}"))
                .ok()
        })
    };
}

/// The sizes lie at the ends of one to eight blocks, and the ring has few more than that.
fn prepared_requests_fire_in_any_order_between_ordinary_posts(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair_with(|qp| qp.send_depth(4).max_inline(476));
    let (pool, region) = (lab.pool(1, 476), lab.region(476));
    let (mut random, remote) = (fastrand::Rng::with_seed(2), region.remote().start());
    macro_rules! shots {
        ($($len:literal)*) => {[$({
            let mut send = Request::send(&[0; $len]).prepare();
            let mut write = Request::write(&[0; $len], remote).prepare();
            Box::new(move |a: &mut End<'_>, round: u64| {
                send.payload_mut().copy_from_slice(&pattern(round, $len));
                write.payload_mut().copy_from_slice(&pattern(!round, $len));
                fire!(lab, a, &write, round);
                fire!(lab, a, &send, round / 2);
                send.payload().len()
            }) as Box<dyn FnMut(&mut End<'_>, u64) -> usize>
        }),*]};
    }
    let mut shots = shots!(0 1 12 28 29 44 45 92 108 109 220 221 236 237 476);
    for round in 0..600 {
        if random.bool() {
            lab.until("room for a write", || {
                assert_eq!(a.cq.poll().count(), 0);
                a.write_inline(&[0; 100][..random.usize(..100)], remote)
                    .ok()
            });
        }
        b.receive(pool.take()?, 0)?;
        let len = shots[random.usize(..shots.len())](&mut a, round);
        assert_eq!(*b.message(), *pattern(round, len));
        assert_eq!(bytes_at(&region, 0, len), pattern(!round, len));
    }
    assert!(a.drain().is_empty());
    Ok(())
}

fn patches_and_flags_reach_the_peer(lab: &Lab) -> Outcome {
    let ((mut a, mut b), regions) = (lab.pair(), [lab.region(64), lab.region(64)]);
    let write = Request::write(b"round ?", regions[0].remote().start());
    let mut write = write.immediate(0xfeed).fence().signaled().prepare();
    for round in 0..8u8 {
        let (region, offset) = (&regions[usize::from(round) % 2], 8 * usize::from(round));
        write.payload_mut()[6] = round;
        write.set_id(round.into());
        write.set_remote(region.remote().start().offset(offset));
        b.receive((), 0)?;
        fire!(lab, a, &write.clone(), round);
        let done = a.done();
        assert_eq!(
            (done.id(), done.operation()),
            (round.into(), Operation::Write)
        );
        assert_eq!(b.done().immediate(), Some(0xfeed));
        assert_eq!(bytes_at(region, offset, 7), write.payload());
    }
    Ok(())
}

/// The queue takes less inline than the request has room for.
fn a_shortened_request_carries_just_its_length(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair_with(|qp| qp.send_depth(4).max_inline(150));
    let (pool, mut send) = (lab.pool(1, 172), Request::send(&[0; 172]).prepare());
    assert!(send.set_len(0).is_err() && send.set_len(173).is_err());
    assert!(matches!(
        a.qp.fire(&send),
        Err(PostError::InlineTooLong { .. })
    ));
    for round in 2..=301 {
        let len = round as usize / 2;
        send.payload_mut().copy_from_slice(&pattern(round, 172));
        send.set_len(len)?;
        b.receive(pool.take()?, 0)?;
        fire!(lab, a, &send, round);
        assert_eq!(*b.message(), send.payload()[..len]);
    }
    Ok(())
}

fn a_prepared_request_serves_any_queue_pair(lab: &Lab) -> Outcome {
    let (pool, tick) = (lab.pool(1, 8), Request::send(b"tick").prepare());
    let ((mut a, mut b), end) = (lab.pair(), || {
        lab.end_on(lab.cq(8), Worker::unreliable, |qp| qp)
    });
    let (mut c, mut d) = (end(), end());
    connect(&mut c, &mut d);
    for round in 0..2 {
        b.receive(pool.take()?, 0)?;
        fire!(lab, a, &tick, round);
        assert_eq!(*b.message(), *b"tick");
        d.receive(pool.take()?, 0)?;
        fire!(lab, c, &tick, round);
        assert_eq!(*d.message(), *b"tick");
    }
    Ok(())
}

fn a_dropped_or_forgotten_trigger_sends_nothing(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair_with(|qp| qp.send_depth(4));
    for round in 0..90 {
        for _ in 0..=round % 3 {
            lab.until("room for a trigger", || {
                assert_eq!(a.cq.poll().count(), 0);
                let trigger = a.qp.trigger().ok()?;
                if round % 2 == 0 {
                    std::mem::forget(trigger);
                }
                Some(())
            });
        }
        assert!(a.drain().is_empty());
        lab.assert_carries(&mut a, &mut b);
    }
    std::mem::forget(a.trigger()?);
    Ok(())
}

fn polling_goes_on_while_a_trigger_waits(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(2, 8));
    let answer = Request::send(b"answer").id(2).signaled().prepare();
    let (mut c, mut d) = lab.pair();
    for _ in 0..20 {
        b.receive((), 0)?;
        b.receive(pool.take()?, 0)?;
        a.send((), 1)?;
        let trigger = a.qp.trigger()?;
        assert_eq!(lab.done(&a.cq).id(), 1);
        // Another queue pair rings the same register meanwhile.
        lab.assert_carries(&mut c, &mut d);
        trigger.fire(&answer)?;
        assert_eq!((b.done().received_len(), a.done().id()), (Some(0), 2));
        assert_eq!(*b.message(), *b"answer");
    }
    Ok(())
}

fn a_full_queue_refuses_and_recovers(lab: &Lab) -> Outcome {
    for (capacity, through_trigger) in [(1, false), (1, true), (256, false), (256, true)] {
        let options = |qp: Builder| qp.send_depth(1).max_inline(8);
        let (mut a, mut b) = (
            lab.end_on(lab.cq(capacity), Worker::reliable, options),
            lab.end(|qp| qp),
        );
        connect(&mut a, &mut b);
        let (region, mut fired) = (lab.region(8), 0u64);
        let mut write = Request::write(&[0; 8], region.remote().start()).prepare();
        for _ in 0..5 {
            let before = fired;
            let error = loop {
                *write.payload_mut() = (fired + 1).to_ne_bytes();
                let outcome = match through_trigger {
                    true => a.trigger().and_then(|trigger| trigger.fire(&write)),
                    false => a.fire(&write),
                };
                let Err(error) = outcome else {
                    fired += 1;
                    continue;
                };
                break error;
            };
            assert!(error.is_full() && fired > before, "{error} after {fired}");
            assert!(a.drain().is_empty());
            assert_eq!(word_at(&region, 0), fired);
        }
    }
    Ok(())
}

fn a_request_that_cannot_go_is_refused(lab: &Lab) -> Outcome {
    let (mut a, mut b) = (lab.end(|qp| qp.max_inline(70)), lab.end(|qp| qp));
    let (short, long) = (
        Request::send(b"x").prepare(),
        Request::send(&[0; 71]).prepare(),
    );
    assert_eq!(a.fire(&short), Err(PostError::NotConnected));
    assert_eq!(
        a.trigger().and_then(|trigger| trigger.fire(&short)),
        Err(PostError::NotConnected)
    );
    connect(&mut a, &mut b);
    let too_long = Err(PostError::InlineTooLong { limit: 70 });
    for _ in 0..3 {
        assert_eq!([a.fire(&long), a.trigger()?.fire(&long)], [too_long; 2]);
        lab.assert_carries(&mut a, &mut b);
    }
    Ok(())
}

fn deferred_requests_go_before_a_fired_one(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(3, 8));
    let second = Request::send(b"second").prepare();
    for round in 0..4 {
        let mut batch = a.batch();
        batch.send(pool.copy_of(b"first")?, 1)?;
        batch.defer();
        b.receive(pool.take()?, 0)?;
        b.receive(pool.take()?, 0)?;
        match round % 2 {
            0 => a.fire(&second)?,
            _ => a.trigger()?.fire(&second)?,
        }
        assert_eq!(
            [b.message().to_vec(), b.message().to_vec()],
            [&b"first"[..], b"second"]
        );
        assert_eq!(a.done().id(), 1);
    }
    Ok(())
}

fn a_failed_request_carries_its_id(lab: &Lab) -> Outcome {
    let region = lab.region(8);
    let bad = Request::write(b"x", with_wrong_key(region.remote().start()))
        .id(41)
        .prepare();
    for round in 0..2 {
        let (mut a, _b) = lab.pair();
        fire!(lab, a, &bad, round);
        let failed = a.failed();
        assert_eq!((failed.id(), failed.operation()), (41, Operation::Write));
        assert_eq!(failed.status(), Status::RemoteAccess);
    }
    Ok(())
}

fn datagrams_are_prepared_with_their_destination(lab: &Lab) -> Outcome {
    let end = || lab.end_on(lab.cq(8), Worker::datagram, |qp| qp.send_depth(4));
    let (mut a, mut peers, pool) = (end(), [end(), end()], lab.pool(1, 104));
    let to = |peer: &End<'_, Datagram>| a.destination(&peer.endpoint()).unwrap();
    let short = Request::send(b"short").to(&to(&peers[0])).prepare();
    let long = Request::send(&[7; 64]).to(&to(&peers[1])).prepare();
    for round in 0..40 {
        peers[0].receive(pool.take()?, 0)?;
        fire!(lab, a, &short, round);
        assert_eq!(*peers[0].message(), *b"short");
        peers[1].receive(pool.take()?, 0)?;
        fire!(lab, a, &long, round / 2);
        assert_eq!(*peers[1].message(), [7; 64]);
    }
    let other = lab
        .worker_on(&ProtectionDomain::new(&lab.device)?)
        .build()?;
    let mut stranger = other.datagram(&other.completion_queue(8)?).build()?;
    let fired = [stranger.fire(&short), stranger.trigger()?.fire(&short)];
    assert_eq!(fired, [Err(PostError::ForeignHandle); 2]);
    Ok(())
}

fn xrc_requests_are_prepared_with_their_queue(lab: &Lab) -> Outcome {
    let (domain, cq, region) = (XrcDomain::new(&lab.device)?, lab.cq(8), lab.region(120));
    let mut queue = lab
        .worker
        .shared_receive_queue(&cq)
        .depth(3)
        .xrc(&domain)
        .build()?;
    let mut a = lab.end_on(lab.cq(8), Worker::xrc_sender, |qp| qp.send_depth(4));
    let mut target = XrcTarget::new(&domain)?;
    a.connect(&target.endpoint())?;
    target.connect(&a.endpoint())?;
    let write = Request::write(b"xrc", region.remote().start()).immediate(1);
    let mut write = write.to(queue.number()?).prepare();
    for round in 0..40 {
        queue.receive((), 0)?;
        write.set_remote(region.remote().start().offset(3 * round));
        fire!(lab, a, &write, round);
        assert_eq!(lab.done(&cq).immediate(), Some(1));
    }
    assert_eq!(bytes_at(&region, 0, 120), b"xrc".repeat(40));
    Ok(())
}

fn dc_requests_are_prepared_with_their_destination(lab: &Lab) -> Outcome {
    let (cq, region) = (lab.cq(8), lab.region(80));
    let shared = lab.worker.shared_receive_queue(&cq).depth(3).build()?;
    let target = lab.worker.dc_target(&shared).build()?;
    let mut a = lab.end_on(lab.cq(8), Worker::dc_initiator, |qp| qp.send_depth(4));
    let to = a.destination(&target.endpoint())?;
    let mut write = Request::write(b"dc", region.remote().start())
        .to(&to)
        .prepare();
    for round in 0..40 {
        write.set_remote(region.remote().start().offset(2 * round));
        fire!(lab, a, &write, round);
    }
    assert!(a.drain().is_empty());
    assert_eq!(bytes_at(&region, 0, 80), b"dc".repeat(40));
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(
        prepared_requests_fire_in_any_order_between_ordinary_posts on stepped(),
        a_dropped_or_forgotten_trigger_sends_nothing on stepped(),
        the_widest_request_can_be_prepared on stepped(),
        a_bounded_poll_takes_no_more_than_it_is_asked on stepped(),
    );

    fn the_widest_request_can_be_prepared(lab: &Lab) -> Outcome {
        let (mut a, _b) = lab.pair_with(|qp| qp.send_depth(4).max_inline(828));
        let region = lab.region(828);
        let mut write = Request::write(&[0; 828], region.remote().start()).prepare();
        for round in 0..70 {
            write.payload_mut().copy_from_slice(&pattern(round, 828));
            fire!(lab, a, &write, round);
            a.drain();
            assert_eq!(bytes_at(&region, 0, 828), write.payload());
        }
        Ok(())
    }

    fn a_bounded_poll_takes_no_more_than_it_is_asked(lab: &Lab) -> Outcome {
        let (mut a, mut b) = lab.pair();
        for id in 0..9 {
            b.receive((), id)?;
            a.send_inline(())?;
        }
        lab.settle();
        let ids = |most| {
            b.cq.poll_up_to(most)
                .map(|got| got.unwrap().id())
                .collect::<Vec<_>>()
        };
        assert_eq!(
            [ids(0), ids(2), ids(usize::MAX)],
            [vec![], vec![0, 1], Vec::from_iter(2..9)]
        );
        Ok(())
    }
}
