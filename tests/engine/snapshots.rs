//! Moving a worker's queues through a snapshot.

#![allow(unsafe_code)]

use std::thread;
use std::time::{Duration, Instant};

use mlx5_direct::snapshot::{Objects, Restored, Snapshot};
use mlx5_reference::Kind;

use crate::support::*;

on_direct_path!(
    a_worker_carries_on_in_mid_lap_on_other_threads,
    the_old_handles_do_nothing,
    without_its_objects_a_queue_only_posts_and_polls,
    every_transport_comes_back,
    what_is_put_off_or_failing_comes_back,
    an_adopted_queue_pair_comes_back,
    a_restore_that_does_not_fit_is_refused_and_loses_nothing,
    a_worker_that_cannot_move_stays_as_it_was,
);
on_verbs_path!(the_fallback_is_refused);

fn take(worker: &Worker) -> Result<(Snapshot, Objects)> {
    // SAFETY: the tests have no batch open when they call this.
    unsafe { worker.snapshot() }
}

/// Moves `worker` in place.
fn moved(worker: &Worker) -> Outcome<(Worker, Restored)> {
    let (snapshot, mut objects) = take(worker)?;
    // SAFETY: it is the latest, and is restored once.
    Ok(unsafe { Snapshot::from_bytes(&snapshot.to_bytes())?.restore_with(&mut objects) }?)
}

/// Numbered messages from one queue pair to another of the same worker, a few at a time.
#[derive(Clone, Copy, Default)]
struct Stream {
    sent: u64,
    acknowledged: u64,
    received: u64,
}

impl Stream {
    fn message(number: u64) -> Vec<u8> {
        pattern(number, 1 + number as usize * 37 % 150)
    }

    /// Returns when `more` have been sent, with some unfinished and some not yet polled.
    fn run(
        &mut self,
        more: u64,
        [a, b]: &mut [QueuePair; 2],
        cq: &CompletionQueue,
        pool: &BufferPool,
    ) {
        let (goal, start) = (self.sent + more, Instant::now());
        while self.sent < goal {
            assert!(start.elapsed() < PATIENCE);
            while b.posted_receives() < 7 && b.receive(pool.take().unwrap(), 0).is_ok() {}
            self.take_one(cq);
            let (number, message) = (self.sent, Self::message(self.sent));
            let is_posted = self.sent < self.received + 6
                && match number % 3 {
                    0 => a.send(pool.copy_of(&message).unwrap(), number).is_ok(),
                    _ => a.send_inline(&message[..]).is_ok(),
                };
            match is_posted {
                true => self.sent += 1,
                false => thread::yield_now(),
            }
        }
    }

    fn take_one(&mut self, cq: &CompletionQueue) {
        let Some(done) = cq.poll().next().map(Result::unwrap) else {
            return;
        };
        let counter = match done.is_receive() {
            true => &mut self.received,
            false => &mut self.acknowledged,
        };
        let number = *counter * if done.is_receive() { 1 } else { 3 };
        assert!(done.is_receive() || done.id() == number);
        assert_eq!(*done.into_buffer().unwrap(), *Self::message(number));
        *counter += 1;
    }
}

/// Each leg stops at another place in every ring. Odd legs have no verbs object in reach.
fn a_worker_carries_on_in_mid_lap_on_other_threads(lab: &Lab) -> Outcome {
    let (worker, mut pool) = (lab.worker_on(&lab.device).build()?, lab.pool(40, 150));
    let cq = worker.completion_queue(32)?;
    let make = || {
        worker
            .reliable(&cq)
            .send_depth(8)
            .receive_depth(8)
            .max_inline(150)
            .build()
    };
    let ([mut a, mut b], mut stream) = ([make()?, make()?], Stream::default());
    connect(&mut a, &mut b);
    let (numbers, id) = ([a.number(), b.number()], cq.id());
    let mut old = [a, b];
    stream.run(13, &mut old, &cq, &pool);
    let (snapshot, mut objects) = take(&worker)?;
    assert_eq!(snapshot.completion_queues(), [id]);
    assert_eq!(
        snapshot.queue_pairs(),
        old.each_ref().map(QueuePair::endpoint)
    );
    drop((old, cq, worker));

    let mut bytes = snapshot.to_bytes();
    for leg in 0..40 {
        let mut carry_on =
            |objects: Option<&mut Objects>, pool: &mut BufferPool| -> Outcome<Vec<u8>> {
                // SAFETY: each snapshot is restored once, and the objects outlive every leg.
                unsafe {
                    let snapshot = Snapshot::from_bytes(&bytes)?;
                    let (whole, mut restored) = match objects {
                        None => (None, snapshot.restore()?),
                        Some(objects) => {
                            let (worker, restored) = snapshot.restore_with(objects)?;
                            (Some((worker, objects)), restored)
                        }
                    };
                    let (mut qps, cq) = (
                        numbers.map(|number| restored.take_queue_pair(number).unwrap()),
                        restored.take_completion_queue(id)?,
                    );
                    stream.run(1 + 7 * leg, &mut qps, &cq, pool);
                    let next;
                    match whole {
                        None => next = restored.snapshot()?,
                        Some((worker, objects)) => (next, *objects) = worker.snapshot()?,
                    }
                    Ok(next.to_bytes())
                }
            };
        let (objects, pool) = ((leg % 2 == 0).then_some(&mut objects), &mut pool);
        let Ok(next) =
            thread::scope(|scope| scope.spawn(|| carry_on(objects, pool)).join().unwrap());
        bytes = next;
    }

    // SAFETY: as above.
    let (_worker, mut restored) =
        unsafe { Snapshot::from_bytes(&bytes)?.restore_with(&mut objects) }?;
    let (mut b, cq) = (
        restored.take_queue_pair::<Reliable>(numbers[1])?,
        restored.take_completion_queue(id)?,
    );
    lab.until("the last messages", || {
        b.fill_receives(&pool, 0);
        stream.take_one(&cq);
        (stream.received == stream.sent && stream.acknowledged == stream.sent.div_ceil(3))
            .then_some(())
    });
    assert_eq!(stream.sent, 13 + 40 + 7 * 780);
    drop((b, restored));
    assert_all_returned(&pool);
    Ok(())
}

fn the_old_handles_do_nothing(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool, region) = (lab.pair(), lab.pool(4, 64), lab.region(64));
    let mut shared = lab.worker.shared_receive_queue(&b.cq).build()?;
    let tick = Request::write(b"tick", region.remote().start()).prepare();
    b.receive(pool.take()?, 1)?;
    shared.receive(pool.take()?, 2)?;
    a.fire(&tick)?;
    a.send_inline(b"before")?;
    assert!(b.cq.wait(PATIENCE)?);
    let mut open_poll = b.cq.poll();
    let (_worker, mut restored) = moved(&lab.worker)?;

    assert!(open_poll.next().is_none());
    let gone = PostError::MovedToSnapshot;
    assert_eq!(
        (a.send_inline(b"after"), a.fire(&tick), a.flush(0)),
        (Err(gone), Err(gone), Err(gone))
    );
    assert_eq!(a.trigger().map(drop), Err(gone));
    assert_eq!(a.batch().post(Request::send(b"after")), Err(gone));
    assert_eq!(b.receive(pool.take()?, 0).unwrap_err().error, gone);
    assert_eq!(shared.receive(pool.take()?, 0).unwrap_err().error, gone);
    assert_eq!((b.fill_receives(&pool, 0), b.posted_receives()), (0, 0));
    let refusals = [
        a.reset().map(drop),
        a.query().map(drop),
        b.cq.wait(Duration::ZERO).map(drop),
        b.cq.arm().map(drop),
        b.cq.resize(8),
        shared.limit().map(drop),
        lab.worker.completion_queue(1).map(drop),
        lab.worker.reliable(&a.cq).build().map(drop),
        take(&lab.worker).map(drop),
    ];
    for refusal in refusals {
        assert_error(refusal, ErrorKind::InvalidInput, &["a snapshot has taken"]);
    }
    let cq = restored.take_completion_queue(b.cq.id())?;
    drop((a, b, shared));
    assert_eq!(*lab.done(&cq).received().unwrap(), *b"before");
    drop(restored);
    assert_all_returned(&pool);
    Ok(())
}

fn without_its_objects_a_queue_only_posts_and_polls(lab: &Lab) -> Outcome {
    let ((mut a, b), region) = (lab.pair(), lab.region(64));
    let (to, counter) = (
        region.remote().start(),
        Notify::Counter(region.remote().at(8, 8).unwrap(), 1),
    );
    a.write_notify(b"one", to, counter, 1)?;
    let (snapshot, objects) = take(&lab.worker)?;
    // SAFETY: it is restored once, and dropped before its objects.
    let mut restored = unsafe { snapshot.restore() }?;
    assert_error(
        restored.take_queue_pair::<Datagram>(a.number()),
        ErrorKind::InvalidInput,
        &["not a Datagram"],
    );
    let (mut qp, cq) = (
        restored.take_queue_pair::<Reliable>(a.number())?,
        restored.take_completion_queue(a.cq.id())?,
    );
    assert_error(
        restored.take_queue_pair::<Reliable>(a.number()),
        ErrorKind::InvalidInput,
        &["taken out"],
    );
    assert_eq!(qp.endpoint(), a.endpoint());
    qp.write_notify(b"two", to, counter, 2)?;
    qp.flush(3)?;
    assert_eq!([(); 3].map(|()| lab.done(&cq).id()), [1, 2, 3]);
    assert_eq!(
        (bytes_at(&region, 0, 3), word_at(&region, 1)),
        (b"two".to_vec(), 2)
    );
    for refusal in [
        qp.reset().map(drop),
        qp.connect(&b.endpoint()),
        cq.wait(Duration::ZERO).map(drop),
    ] {
        assert_error(refusal, ErrorKind::Unsupported, &["restore_with"]);
    }
    drop((qp, cq, restored, objects));
    Ok(())
}

fn every_transport_comes_back(lab: &Lab) -> Outcome {
    let (worker, pool, domain) = (&lab.worker, lab.pool(12, 100), XrcDomain::new(&lab.device)?);
    let (cq, xrc_cq) = (lab.cq(64), lab.cq(8));
    let mut shared = worker.shared_receive_queue(&cq).depth(3).build()?;
    let mut xrc_queue = worker
        .shared_receive_queue(&xrc_cq)
        .depth(3)
        .xrc(&domain)
        .build()?;
    let (mut xrc, mut xrc_target) = (worker.xrc_sender(&cq).build()?, XrcTarget::new(&domain)?);
    xrc.connect(&xrc_target.endpoint())?;
    xrc_target.connect(&xrc.endpoint())?;
    let (dc, dc_target) = (
        worker.dc_initiator(&cq).build()?,
        worker.dc_target(&shared).build()?,
    );
    let ud = worker.datagram(&cq).shared_receive_queue(&shared).build()?;
    let (to_dc, to_ud, to_xrc) = (
        dc.destination(&dc_target.endpoint())?,
        ud.destination(&ud.endpoint())?,
        xrc_queue.number()?,
    );
    let idle = worker.unreliable(&cq).build()?;
    shared.fill_receives(&pool, 0);
    xrc_queue.fill_receives(&pool, 0);

    let mut whole = moved(worker)?;
    for round in 0..5 {
        let restored = &mut whole.1;
        let (mut dc, mut ud) = (
            restored.take_queue_pair::<DcInitiator>(dc.number())?,
            restored.take_queue_pair::<Datagram>(ud.number())?,
        );
        let mut xrc = restored.take_queue_pair::<XrcSender>(xrc.number())?;
        let (cq, xrc_cq) = (
            restored.take_completion_queue(cq.id())?,
            restored.take_completion_queue(xrc_cq.id())?,
        );
        let mut queues = [
            restored.take_shared_receive_queue(shared.id())?,
            restored.take_shared_receive_queue(xrc_queue.id())?,
        ];
        dc.post(Request::send(&[round, 1]).to(&to_dc))?;
        assert_eq!(*lab.done(&cq).received().unwrap(), [round, 1]);
        ud.send_inline_to(&[round, 2], &to_ud)?;
        assert_eq!(*lab.done(&cq).received().unwrap(), [round, 2]);
        xrc.post(Request::send(&[round, 3]).to(to_xrc))?;
        assert_eq!(*lab.done(&xrc_cq).received().unwrap(), [round, 3]);
        assert_eq!(
            queues.each_mut().map(|queue| queue.fill_receives(&pool, 0)),
            [2, 1]
        );
        whole = moved(&whole.0)?;
    }

    let (worker, mut restored) = whole;
    let (mut idle, cq) = (
        restored.take_queue_pair::<Unreliable>(idle.number())?,
        restored.take_completion_queue(cq.id())?,
    );
    assert_eq!(idle.send_inline(b"early"), Err(PostError::NotConnected));
    let mut new = worker.unreliable(&cq).build()?;
    connect(&mut idle, &mut new);
    new.receive(pool.take()?, 0)?;
    idle.send_inline(b"connected")?;
    assert_eq!(*lab.done(&cq).received().unwrap(), *b"connected");
    drop((new, restored));
    assert_all_returned(&pool);
    Ok(())
}

fn what_is_put_off_or_failing_comes_back(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool, region) = (lab.pair(), lab.pool(4, 64), lab.region(64));
    let to = region.remote().start();
    let mut batch = a.batch();
    batch.post(Request::write(pool.copy_of(b"put off")?, to).id(1))?;
    batch.post(Request::write(&[7; 50], with_wrong_key(to)).id(2))?;
    batch.post(Request::write(&[7; 50], to).id(3))?;
    batch.defer();
    b.receive(pool.take()?, 4)?;
    assert!(a.cq.arm()?);

    let (worker, mut restored) = moved(&lab.worker)?;
    let (mut qp, cq) = (
        restored.take_queue_pair::<Reliable>(a.number())?,
        restored.take_completion_queue(a.cq.id())?,
    );
    qp.batch().ring();
    assert!(is_readable(&cq, PATIENCE));
    assert_eq!(*lab.done(&cq).into_buffer().unwrap(), *b"put off");
    cq.arm()?;

    let (_worker, mut restored) = moved(&worker)?;
    let (mut qp, cq) = (
        restored.take_queue_pair::<Reliable>(a.number())?,
        restored.take_completion_queue(a.cq.id())?,
    );
    for expected in [(2, Status::RemoteAccess), (3, Status::Flushed)] {
        let failed = lab.next(&cq).unwrap_err();
        assert_eq!((failed.id(), failed.status()), expected);
    }
    // The device would ignore this if the count of wake-ups had been lost.
    assert!(cq.arm()?);
    qp.write_inline(b"x", to)?;
    assert!(is_readable(&cq, PATIENCE));
    let mut peer = restored.take_queue_pair::<Reliable>(b.number())?;
    assert_eq!((qp.reset()?.len(), peer.reset()?.len()), (1, 1));
    assert_all_returned(&pool);
    Ok(())
}

fn an_adopted_queue_pair_comes_back(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let (a, b) = (
        program.end::<Reliable>(Kind::Rc, false),
        program.end::<Reliable>(Kind::Rc, false),
    );
    let (pool, (_worker, mut restored)) = (program.pool(1, 64), moved(&program.worker)?);
    let [mut from, mut to] = [&a, &b].map(|old| {
        restored
            .take_queue_pair::<Reliable>(old.end.number())
            .unwrap()
    });
    assert_eq!(from.send_inline(b"early"), Err(PostError::NotConnected));
    program.connect(&a.made, &b.made);
    to.receive(pool.take()?, 0)?;
    from.send_inline(b"adopted")?;
    let cq = restored.take_completion_queue(b.end.cq.id())?;
    assert_eq!(*lab.done(&cq).received().unwrap(), *b"adopted");
    Ok(())
}

fn a_restore_that_does_not_fit_is_refused_and_loses_nothing(lab: &Lab) -> Outcome {
    let ((a, _b), region, kind) = (lab.pair(), lab.region(8), ErrorKind::InvalidInput);
    let ((first, mut objects), (_, mut others)) = (
        take(&lab.worker)?,
        take(&lab.worker_on(&lab.device).build()?)?,
    );
    // SAFETY: the objects outlive the queues. The breaches of the contract are those that are refused.
    unsafe {
        assert_error(first.restore_with(&mut others), kind, &["another snapshot"]);
        let mut restored = first.restore()?;
        let mut qp = restored.take_queue_pair::<Reliable>(a.number())?;
        qp.post(
            Request::write(b"moved on", region.remote().start())
                .id(5)
                .signaled(),
        )?;
        drop(qp);
        let second = restored.snapshot()?;
        assert_eq!(second.queue_pairs(), first.queue_pairs());
        assert_error(first.restore(), kind, &["used since", "latest"]);
        assert_error(first.restore_with(&mut objects), kind, &["used since"]);

        let (_worker, mut restored) = second.restore_with(&mut objects)?;
        assert_error(
            second.restore_with(&mut objects),
            kind,
            &["restored already"],
        );
        assert_error(restored.snapshot(), kind, &["their worker"]);
        assert_eq!(
            lab.done(&restored.take_completion_queue(a.cq.id())?).id(),
            5
        );
    }
    Ok(())
}

fn a_worker_that_cannot_move_stays_as_it_was(lab: &Lab) -> Outcome {
    let ((mut a, mut b), ring) = (lab.pair(), lab.worker.shared_receive_ring(4, 64)?);
    assert_error(
        take(&lab.worker),
        ErrorKind::Unsupported,
        &["SharedReceiveRing"],
    );
    lab.assert_carries(&mut a, &mut b);
    drop(ring);
    take(&lab.worker).map(drop)?;
    Ok(())
}

fn the_fallback_is_refused(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair();
    assert_error(take(&lab.worker), ErrorKind::Unsupported, &["verbs path"]);
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

mod soft {
    use super::*;

    on_direct_path!(the_register_keeps_its_turn on stepped());

    fn the_register_keeps_its_turn(lab: &Lab) -> Outcome {
        let ((a, _b), region) = (lab.pair(), lab.region(8));
        let (number, mut whole, mut halves) = (a.number(), moved(&lab.worker)?, Vec::new());
        for _ in 0..4 {
            let mut qp = whole.1.take_queue_pair::<Reliable>(number)?;
            lab.nic().clear_uar_page(number.get());
            qp.write_inline(b"payload!", region.remote().start())?;
            let page = lab.nic().uar_page(number.get()).unwrap();
            halves.push(
                page.windows(8)
                    .position(|bytes| bytes == b"payload!")
                    .unwrap()
                    / 256
                    % 2,
            );
            lab.settle();
            whole = moved(&whole.0)?;
        }
        assert_eq!(halves, [0, 1, 0, 1]);
        Ok(())
    }
}
