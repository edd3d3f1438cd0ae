//! Who owns a buffer, and in which order objects go.

use std::any::Any;

use crate::support::*;

on_both_paths!(
    a_posted_buffer_is_the_queues_until_it_is_polled,
    every_buffer_completes_exactly_once,
    leaving_a_poll_early_loses_nothing,
    posting_inside_the_poll_loop_echoes_a_stream,
    polls_can_nest,
    a_frozen_buffer_goes_to_many_peers_at_once,
    a_failure_gives_back_every_buffer,
    dropping_a_queue_pair_returns_its_buffers,
    a_queue_pair_can_be_dropped_inside_the_poll_loop,
    memory_stays_registered_while_a_request_uses_it,
    objects_can_be_dropped_in_any_order,
);

fn a_posted_buffer_is_the_queues_until_it_is_polled(lab: &Lab) -> Outcome {
    let ((mut a, mut b), sends, receives) = (lab.pair(), lab.pool(1, 8), lab.pool(1, 8));
    let buffer = sends.copy_of(b"mine")?;
    let place = buffer.as_ptr();
    b.receive(receives.take()?, 0)?;
    a.send(buffer, 0)?;
    assert_eq!(free_buffers(&receives), 0);
    drop(b.done());
    assert_eq!((free_buffers(&sends), free_buffers(&receives)), (0, 1));
    assert_eq!(a.done().into_buffer().unwrap().as_ptr(), place);
    assert_all_returned(&sends);
    Ok(())
}

fn every_buffer_completes_exactly_once(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair_with(|qp| qp.send_depth(16));
    let (pool, region) = (lab.pool(24, 8), lab.region(64));
    let (mut random, remote) = (fastrand::Rng::with_seed(5), region.remote().start());
    let (mut posted, mut completed): (u64, u64) = (0, 0);
    lab.until("all the writes", || {
        let mut batch = a.qp.batch();
        for _ in 0..random.usize(..12) {
            if random.bool() {
                let filler = batch.write_inline(&[0; 64][..random.usize(..64)], remote);
                assert!(filler.err().is_none_or(PostError::is_full));
            } else if let (0..2000, Ok(buffer)) = (posted, pool.copy_of(&posted.to_le_bytes())) {
                posted += u64::from(batch.write(buffer, remote, posted).is_ok());
            }
        }
        batch.ring();
        for done in a.cq.poll().take(random.usize(..12)).map(Result::unwrap) {
            assert_eq!(done.id(), completed);
            assert_eq!(*done.into_buffer().unwrap(), completed.to_le_bytes());
            completed += 1;
        }
        (completed == 2000).then_some(())
    });
    assert!(a.drain().is_empty());
    assert_all_returned(&pool);
    Ok(())
}

fn leaving_a_poll_early_loses_nothing(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(20, 8));
    // One CQE stands for the whole batch on the direct path.
    let mut batch = a.batch();
    for id in 0..20 {
        b.receive((), id)?;
        batch.send(pool.take()?, id)?;
    }
    batch.ring();
    assert_eq!(b.ids(20), Vec::from_iter(0..20));
    for id in 0..20 {
        drop(a.cq.poll());
        let done = lab.until("a send", || {
            let mut poll = std::mem::ManuallyDrop::new(a.cq.poll());
            poll.next()
        });
        assert_eq!(done?.id(), id);
    }
    assert_eq!(a.cq.poll().count(), 0);
    assert_all_returned(&pool);
    Ok(())
}

fn posting_inside_the_poll_loop_echoes_a_stream(lab: &Lab) -> Outcome {
    let (cq, pool) = (lab.cq(16), lab.pool(8, 8));
    let small = || {
        lab.worker
            .reliable(&cq)
            .send_depth(8)
            .receive_depth(4)
            .build()
    };
    let mut ends = [small()?, small()?];
    let [a, b] = &mut ends;
    connect(a, b);
    for _ in 0..4 {
        a.receive(pool.take()?, 0)?;
        b.receive(pool.take()?, 1)?;
    }
    a.send_inline(&0u32.to_le_bytes())?;
    let mut expected: u32 = 0;
    lab.until("the echoes", || {
        for done in cq.poll().map(Result::unwrap) {
            let (side, message) = (done.id(), done.received().unwrap());
            assert_eq!(*message, expected.to_le_bytes());
            expected += 1;
            ends[side as usize].receive(message, side).unwrap();
            if expected < 300 {
                ends[side as usize]
                    .send_inline(&expected.to_le_bytes())
                    .unwrap();
            }
        }
        (expected == 300).then_some(())
    });
    Ok(())
}

fn polls_can_nest(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(9, 8), lab.region(8));
    let mut batch = a.batch();
    for id in 0..9 {
        batch.write(pool.take_len(8)?, region.remote().start(), id)?;
    }
    batch.ring();
    let mut ids: Vec<u64> = Vec::new();
    lab.until("nine writes", || {
        for outer in a.cq.poll() {
            ids.push(outer.unwrap().id());
            ids.extend(a.cq.poll().take(2).map(|inner| inner.unwrap().id()));
        }
        (ids.len() >= 9).then_some(())
    });
    assert_eq!(ids, Vec::from_iter(0..9));
    Ok(())
}

fn a_frozen_buffer_goes_to_many_peers_at_once(lab: &Lab) -> Outcome {
    let (pool, inboxes) = (lab.pool(1, 64), lab.pool(3, 64));
    let mut pairs = [lab.pair(), lab.pair(), lab.pair()];
    let news = pool.copy_of(b"news")?.freeze();
    for (a, b) in &mut pairs {
        b.receive(inboxes.take()?, 0)?;
        a.send(news.clone(), 0)?;
    }
    let news = news.thaw().unwrap_err();
    for (a, b) in &pairs {
        assert_eq!(*b.message(), *b"news");
        assert_eq!(*a.done().into_frozen().unwrap(), *b"news");
    }
    assert_eq!(free_buffers(&pool), 0);
    assert_eq!(*news.thaw().unwrap(), *b"news");
    assert_all_returned(&pool);
    Ok(())
}

fn a_failure_gives_back_every_buffer(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair_with(|qp| qp.max_gather(2));
    let (pool, region) = (lab.pool(6, 8), lab.region(8));
    let remote = region.remote().start();
    let list: BufferList = [pool.copy_of(b"3")?, pool.copy_of(b"4")?]
        .into_iter()
        .collect();
    a.receive(pool.copy_of(b"stale")?, 9)?;
    let mut batch = a.batch();
    batch.write(pool.copy_of(b"0")?, remote, 0)?;
    batch.write(pool.copy_of(b"1")?, with_wrong_key(remote), 1)?;
    batch.write(pool.copy_of(b"2")?.freeze(), remote, 2)?;
    batch.write(list, remote, 3)?;
    batch.ring();

    let mut outcomes: Vec<_> = (0..5).map(|_| lab.next(&a.cq)).collect();
    outcomes.sort_by_key(|outcome| outcome.as_ref().map_or_else(Failed::id, Completion::id));
    let mut outcomes = outcomes.into_iter();
    assert_eq!(*outcomes.next().unwrap()?.into_buffer().unwrap(), *b"0");
    let mut failed = |status: Status| {
        let failed = outcomes.next().unwrap().unwrap_err();
        assert_eq!((failed.status(), failed.qp()), (status, Some(a.number())));
        failed
    };
    assert_eq!(*failed(Status::RemoteAccess).into_buffer().unwrap(), *b"1");
    assert_eq!(*failed(Status::Flushed).into_frozen().unwrap(), *b"2");
    assert_eq!(failed(Status::Flushed).into_list().unwrap().len(), 2);
    assert!(failed(Status::Flushed).into_buffer().unwrap().is_empty());
    assert_all_returned(&pool);
    Ok(())
}

fn dropping_a_queue_pair_returns_its_buffers(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(4, 8));
    b.receive((), 0)?;
    a.receive(pool.take()?, 0)?;
    // One is finished but not polled, one waits for a receive, and one was never rung.
    a.send(pool.take()?, 1)?;
    a.send(pool.take()?, 2)?;
    let mut batch = a.batch();
    batch.send(pool.take()?, 3)?;
    batch.defer();
    b.done();
    drop(a.qp);
    assert_all_returned(&pool);
    assert_eq!(a.cq.poll().count(), 0);
    Ok(())
}

fn a_queue_pair_can_be_dropped_inside_the_poll_loop(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(5, 8), lab.region(8));
    let mut batch = a.batch();
    for id in 0..5 {
        batch.write(pool.take_len(8)?, region.remote().start(), id)?;
    }
    batch.ring();
    let (mut qp, mut seen) = (Some(a.qp), 0);
    lab.until("the first write", || {
        for done in a.cq.poll() {
            assert_eq!(done.unwrap().id(), 0);
            (qp, seen) = (None, seen + 1);
        }
        qp.is_none().then_some(())
    });
    assert_eq!(seen, 1);
    assert_all_returned(&pool);
    Ok(())
}

fn memory_stays_registered_while_a_request_uses_it(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair();
    let region = lab.region(8);
    region.write(0, b"region")?;
    a.send(lab.pool(1, 8).copy_of(b"pool")?, 1)?;
    a.send(region.slice(0..6)?, 2)?;
    drop(region);
    for expected in [&b"pool"[..], b"region"] {
        b.receive(lab.pool(1, 8).take()?, 0)?;
        assert_eq!(*b.message(), *expected);
    }
    assert_eq!(a.ids(2), [1, 2]);
    Ok(())
}

/// Set-up is abandoned after each step in turn. On the soft NIC, the checks that end every test then
/// show that each object was destroyed once, and after its children.
fn objects_can_be_dropped_in_any_order(lab: &Lab) -> Outcome {
    let mut random = fastrand::Rng::with_seed(3);
    for steps in (0..5).cycle().take(30) {
        let device = Device::open(lab.device.name())?;
        let domain = ProtectionDomain::new(&device)?;
        let worker = lab.worker_on(&domain).build()?;
        let (cq, pool) = (worker.completion_queue(8)?, BufferPool::new(&domain, 3, 8)?);
        let mut objects: Vec<Box<dyn Any>> = vec![Box::new(pool.take()?)];
        if steps >= 1 {
            let shared = worker.shared_receive_queue(&cq).depth(4).build()?;
            let mut qp = worker.reliable(&cq).shared_receive_queue(&shared).build()?;
            if steps >= 2 {
                qp.receive(pool.take()?, 0)?;
            }
            if steps >= 3 {
                qp.connect(&qp.endpoint())?;
            }
            if steps >= 4 {
                qp.send(pool.copy_of(b"open")?, 0)?;
            }
            objects.extend([Box::new(shared) as Box<dyn Any>, Box::new(qp)]);
        }
        objects.extend([
            Box::new(device) as Box<dyn Any>,
            Box::new(domain),
            Box::new(worker),
            Box::new(cq),
            Box::new(pool),
        ]);
        random.shuffle(&mut objects);
    }
    let (mut a, mut b) = lab.pair();
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(
        a_forgotten_queue_pair_keeps_its_memory_for_the_device on stepped(),
        a_queue_pair_that_cannot_be_destroyed_keeps_its_buffers on stepped(),
        a_shared_queue_that_cannot_be_destroyed_keeps_its_buffers on stepped(),
        a_region_that_cannot_be_deregistered_stays_mapped on stepped(),
        a_forgotten_completion_leaks_only_its_buffer on stepped(),
    );

    /// Were the memory unmapped or deregistered, the device would fail the send.
    fn assert_still_receives(a: &mut End<'_>) -> Outcome {
        a.send(&[7; 64], 5)?;
        assert_eq!(a.done().id(), 5);
        Ok(())
    }

    fn a_forgotten_queue_pair_keeps_its_memory_for_the_device(lab: &Lab) -> Outcome {
        let ((mut a, mut b), pool) = (lab.pair(), lab.pool(1, 64));
        b.receive(pool.take()?, 0)?;
        std::mem::forget(b.qp);
        drop((b.cq, pool));
        lab.expect_leak();
        assert_still_receives(&mut a)
    }

    fn a_queue_pair_that_cannot_be_destroyed_keeps_its_buffers(lab: &Lab) -> Outcome {
        let ((mut a, mut b), pool) = (lab.pair(), lab.pool(2, 64));
        b.receive(pool.take()?, 0)?;
        lab.nic().fail_next_destroy();
        drop(b);
        assert_eq!(free_buffers(&pool), 1);
        drop(pool);
        lab.expect_leak();
        assert_still_receives(&mut a)
    }

    fn a_shared_queue_that_cannot_be_destroyed_keeps_its_buffers(lab: &Lab) -> Outcome {
        let (cq, pool) = (lab.cq(8), lab.pool(2, 64));
        let mut shared = lab.worker.shared_receive_queue(&cq).depth(4).build()?;
        shared.receive(pool.take()?, 0)?;
        lab.nic().fail_next_destroy();
        drop(shared);
        assert_eq!(free_buffers(&pool), 1);
        lab.expect_leak();
        Ok(())
    }

    fn a_region_that_cannot_be_deregistered_stays_mapped(lab: &Lab) -> Outcome {
        let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(1, 8), lab.region(8));
        let remote = region.remote().start();
        region.write(0, b"survivor")?;
        lab.nic().fail_next_destroy();
        drop(region);
        a.read(pool.take_len(8)?, remote, 0)?;
        assert_eq!(*a.done().into_buffer().unwrap(), *b"survivor");
        lab.expect_leak();
        Ok(())
    }

    fn a_forgotten_completion_leaks_only_its_buffer(lab: &Lab) -> Outcome {
        let ((mut a, mut b), pool) = (lab.pair(), lab.pool(2, 8));
        b.receive(pool.take()?, 0)?;
        a.send_inline(b"lost")?;
        std::mem::forget(b.done());
        assert_eq!(free_buffers(&pool), 1);
        lab.assert_carries(&mut a, &mut b);
        lab.expect_leak();
        Ok(())
    }
}
