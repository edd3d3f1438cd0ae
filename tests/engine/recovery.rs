//! The way back from a failure, and the end of a queue pair among others.

use crate::shared_receives::Hub;
use crate::support::*;

on_both_paths!(
    a_failed_pair_is_drained_reset_and_connected_again,
    a_reset_gives_every_request_that_was_not_polled,
    the_others_on_a_completion_queue_carry_on,
    the_others_on_a_shared_queue_carry_on,
    posts_to_a_failed_queue_pair_are_flushed,
    a_queue_pair_can_be_reset_before_it_connects,
);

fn id_and_status(outcome: &Result<Completion, Failed>) -> (u64, Option<Status>) {
    match outcome {
        Ok(done) => (done.id(), None),
        Err(failed) => (failed.id(), Some(failed.status())),
    }
}

fn a_failed_pair_is_drained_reset_and_connected_again(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair_with(|qp| qp.send_depth(8).receive_depth(4));
    let (pool, region) = (lab.pool(8, 8), lab.region(8));
    let (remote, number) = (region.remote().start(), a.number());
    for round in 0..10 {
        b.receive(pool.take()?, 0)?;
        a.write(pool.take_len(8)?, with_wrong_key(remote), 1)?;
        for _ in 0..round % 4 {
            a.write(pool.take_len(8)?, remote, 2)?;
        }
        assert_eq!(a.failed().status(), Status::RemoteAccess);
        // Every other round leaves the flushed requests for the reset to give.
        let polled = if round % 2 == 0 { round % 4 } else { 0 };
        (0..polled).for_each(|_| assert_eq!(a.failed().status(), Status::Flushed));
        assert_eq!(
            (a.reset()?.len(), b.reset()?.len()),
            (round % 4 - polled, 1)
        );
        assert_all_returned(&pool);
        assert_eq!((a.state()?, a.number()), (QpState::Init, number));
        assert_eq!(a.send_inline(()), Err(PostError::NotConnected));
        connect(&mut a, &mut b);
        lab.assert_carries(&mut a, &mut b);
        lab.assert_carries(&mut b, &mut a);
    }
    Ok(())
}

fn a_reset_gives_every_request_that_was_not_polled(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(5, 8));
    a.receive(pool.take()?, 1)?;
    a.receive(pool.take()?, 2)?;
    b.send(b"arrived", 0)?;
    b.done();
    a.send(pool.copy_of(b"waiting")?, 3)?;
    let mut batch = a.batch();
    batch.send(pool.copy_of(b"unrung")?, 4)?;
    batch.defer();

    let mut outcomes = a.reset()?;
    outcomes.sort_by_key(|outcome| id_and_status(outcome).0);
    let flushed = Some(Status::Flushed);
    let seen: Vec<_> = outcomes.iter().map(id_and_status).collect();
    assert_eq!(seen, [(1, None), (2, flushed), (3, flushed), (4, flushed)]);
    let contents = outcomes.into_iter().map(|outcome| {
        let buffer = outcome.map_or_else(Failed::into_buffer, Completion::into_buffer);
        buffer.unwrap().to_vec()
    });
    assert_eq!(
        contents.collect::<Vec<_>>(),
        [&b"arrived"[..], b"", b"waiting", b"unrung"]
    );
    assert_eq!((a.cq.poll().count(), a.posted_receives()), (0, 0));
    Ok(())
}

fn the_others_on_a_completion_queue_carry_on(lab: &Lab) -> Outcome {
    let (cq, pool) = (lab.cq(32), lab.pool(12, 8));
    let mut ends = [(); 3].map(|()| {
        let mut receiver = lab.worker.reliable(&cq).send_depth(4).build().unwrap();
        let mut sender = lab.end(|qp| qp.send_depth(4));
        connect(&mut receiver, &mut sender);
        (receiver, sender)
    });
    for id in 0..12 {
        let (receiver, sender) = &mut ends[id % 3];
        receiver.receive(pool.take()?, id as u64)?;
        sender.send(&[id as u8], 0)?;
        sender.done();
    }
    let [(mut reset, _), _survivor, (dropped, _)] = ends;
    let given: Vec<_> = reset.reset()?.iter().map(id_and_status).collect();
    assert_eq!(given, [0, 3, 6, 9].map(|id| (id, None)));
    drop(dropped);
    for id in [1, 4, 7, 10] {
        assert_eq!(*lab.done(&cq).received().unwrap(), [id]);
    }
    assert_eq!(cq.poll().count(), 0);
    assert_all_returned(&pool);
    Ok(())
}

fn the_others_on_a_shared_queue_carry_on(lab: &Lab) -> Outcome {
    let (mut hub, pool, region) = (Hub::new(lab, 7), lab.pool(7, 8), lab.region(8));
    let ((mut sender, mut failing), (mut other, _survivor)) = (hub.link(lab), hub.link(lab));
    for round in 0..6 {
        hub.shared.fill_receives(&pool, 0);
        hub.deliver(lab, &mut sender, b"unpolled");
        hub.deliver(lab, &mut other, &[round]);
        sender.write(b"bad", with_wrong_key(region.remote().start()), 0)?;
        assert!(lab.next(&hub.sent).is_err());
        let mut given = failing.reset()?;
        assert_eq!(*given.remove(0)?.received().unwrap(), *b"unpolled");
        assert!(given.is_empty() && sender.reset()?.is_empty());
        connect(&mut sender, &mut failing);
        assert_eq!(*lab.done(&hub.cq).received().unwrap(), [round]);
        assert_eq!((hub.shared.posted_receives(), free_buffers(&pool)), (5, 2));
    }
    Ok(())
}

fn posts_to_a_failed_queue_pair_are_flushed(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool) = (lab.pair(), lab.pool(1, 8));
    a.modify(&QpAttributes::to(QpState::Error))?;
    for id in 0..4 {
        match id % 2 {
            0 => a.send(pool.take()?, id)?,
            _ => a.receive(pool.take()?, id)?,
        }
        assert_eq!(id_and_status(&lab.next(&a.cq)), (id, Some(Status::Flushed)));
    }
    Ok(())
}

fn a_queue_pair_can_be_reset_before_it_connects(lab: &Lab) -> Outcome {
    let (mut a, mut b) = (lab.end(|qp| qp), lab.end(|qp| qp));
    b.receive((), 4)?;
    assert_eq!(id_and_status(&b.reset()?[0]), (4, Some(Status::Flushed)));
    let by_modify = a.modify(&QpAttributes::to(QpState::Reset));
    assert_error(by_modify, ErrorKind::InvalidInput, &["call `reset`"]);
    connect(&mut a, &mut b);
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(
        a_reused_number_inherits_no_completion on stepped().reuse_qp_numbers(),
        a_reused_number_is_not_taken_for_the_last_one_polled on stepped().reuse_qp_numbers(),
        a_connection_comes_back_after_its_port on stepped(),
    );

    fn a_reused_number_is_not_taken_for_the_last_one_polled(lab: &Lab) -> Outcome {
        let (cq, region, mut litter) = (lab.cq(8), lab.region(8), Vec::new());
        for id in 0..20 {
            let mut qp = lab.worker.reliable(&cq).build()?;
            qp.connect(&qp.endpoint())?;
            qp.write(b"word", region.remote().start(), id)?;
            assert_eq!(lab.done(&cq).id(), id);
            drop(qp);
            // Keeps the next queue pair from getting this one's memory as well as its number.
            litter.extend((1..200).map(|size| vec![0xffu8; 16 * size]));
        }
        Ok(())
    }

    /// The queue pair fails with unsignalled sends queued and shared receives in flight, and is
    /// dropped without a poll.
    fn a_reused_number_inherits_no_completion(lab: &Lab) -> Outcome {
        let (mut hub, pool, region) = (Hub::new(lab, 7), lab.pool(7, 8), lab.region(8));
        let ((mut other, survivor), remote) = (hub.link(lab), region.remote().start());
        let (mut sender, mut doomed) = hub.link(lab);
        let number = doomed.number();
        for round in 0..20 {
            hub.shared.fill_receives(&pool, 0);
            assert_eq!(hub.shared.posted_receives(), 7);
            hub.deliver(lab, &mut sender, b"landed");
            lab.nic().hold_receive_completions(number.get(), true);
            hub.deliver(lab, &mut sender, b"inflight");
            hub.deliver(lab, &mut other, &[round]);
            doomed.write_inline(b"bad", with_wrong_key(remote))?;
            (0..10).try_for_each(|_| doomed.write_inline(b"queued", remote))?;
            if round % 2 == 0 {
                lab.settle();
            }
            drop(doomed);

            doomed = lab
                .worker
                .reliable(&hub.cq)
                .shared_receive_queue(&hub.shared)
                .build()?;
            assert_eq!(doomed.number(), number);
            assert!(sender.reset()?.is_empty());
            connect(&mut sender, &mut doomed);
            doomed.write(b"fresh", remote, 99)?;
            lab.settle();
            let describe = |outcome: Result<Completion, Failed>| match outcome {
                Ok(done) => (
                    Some(done.qp()),
                    done.id(),
                    done.received().map(|got| got.to_vec()),
                ),
                Err(failed) => (
                    failed.qp(),
                    failed.id(),
                    failed.into_buffer().map(|_| Vec::new()),
                ),
            };
            let mut seen: Vec<_> = hub.cq.poll().map(describe).collect();
            seen.sort();
            let orphan = (None, 0, Some(Vec::new()));
            let carried = (Some(survivor.number()), 0, Some(vec![round]));
            assert_eq!(
                seen,
                [orphan.clone(), orphan, carried, (Some(number), 99, None)]
            );
        }
        Ok(())
    }

    fn a_connection_comes_back_after_its_port(lab: &Lab) -> Outcome {
        let (mut a, mut b) = lab.pair();
        lab.nic().set_port_up(1, false);
        a.send(b"cut off", 0)?;
        assert_eq!(a.failed().status(), Status::RetriesExceeded);
        assert!(a.reset()?.is_empty() && b.reset()?.is_empty());
        assert_error(a.connect(&b.endpoint()), ErrorKind::PortDown, &["down"]);
        lab.nic().set_port_up(1, true);
        connect(&mut a, &mut b);
        lab.assert_carries(&mut a, &mut b);
        Ok(())
    }
}
