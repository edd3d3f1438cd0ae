//! DC: one initiator to any number of targets.

use crate::support::*;

on_direct_path!(
    one_initiator_reaches_many_targets,
    writes_reads_and_atomics_reach_a_target,
    every_request_survives_starting_in_every_slot,
    a_wrong_key_fails_the_initiator_until_it_is_reset,
    a_dropped_target_gives_its_receives_back,
);
on_verbs_path!(the_fallback_refuses_by_name);

/// A shared queue with full receives, for targets to receive into.
fn inbox(lab: &Lab) -> Outcome<(SharedReceiveQueue, CompletionQueue, BufferPool)> {
    let (cq, pool) = (lab.cq(16), lab.pool(7, 200));
    let mut shared = lab.worker.shared_receive_queue(&cq).depth(7).build()?;
    shared.fill_receives(&pool, 0);
    Ok((shared, cq, pool))
}

fn initiator(lab: &Lab) -> End<'_, DcInitiator> {
    let options = |qp: Builder<DcInitiator>| {
        qp.send_depth(4)
            .max_inline(150)
            .connect_options(impatient())
    };
    lab.end_on(lab.cq(16), Worker::dc_initiator, options)
}

fn one_initiator_reaches_many_targets(lab: &Lab) -> Outcome {
    let ((mut shared, cq, _pool), mut a) = (inbox(lab)?, initiator(lab));
    let targets = (0..200).map(|_| lab.worker.dc_target(&shared).build());
    let targets: Vec<QueuePair<DcTarget>> = targets.collect::<Result<_>>()?;
    assert_ne!(targets[0].endpoint().dc_key, targets[1].endpoint().dc_key);
    for (n, target) in (0..).zip(&targets) {
        assert_eq!(target.state()?, QpState::ReadyToReceive);
        let to = a.destination(&Endpoint::from_bytes(&target.endpoint().to_bytes())?)?;
        a.post(
            Request::send(&[n; 5])
                .immediate(n.into())
                .signaled()
                .to(&to),
        )?;
        let got = lab.done(&cq);
        assert_eq!(
            (got.qp(), got.immediate()),
            (target.number(), Some(n.into()))
        );
        let message = got.received().unwrap();
        assert_eq!(*message, [n; 5]);
        shared.receive(message, 0)?;
        a.done();
    }
    Ok(())
}

fn writes_reads_and_atomics_reach_a_target(lab: &Lab) -> Outcome {
    let ((shared, _cq, _pool), mut a) = (inbox(lab)?, initiator(lab));
    let (pool, region) = (lab.pool(3, 8), lab.region(8));
    let target = lab
        .worker
        .dc_target(&shared)
        .dc_key(DcKey::new(0x0102_0304_0506_0708))
        .build()?;
    let (word, to) = (region.remote().start(), a.destination(&target.endpoint())?);
    let mut batch = a.batch();
    batch.post(Request::write(&40u64.to_ne_bytes(), word).to(&to))?;
    batch.post(Request::fetch_add(pool.take()?, word, 2).to(&to))?;
    batch.post(Request::compare_swap(pool.take()?, word, 42, 50).to(&to))?;
    batch.post(Request::read(pool.take_len(8)?, word).to(&to))?;
    batch.ring();
    assert_eq!(
        [a.done().fetched(), a.done().fetched()],
        [Some(40), Some(42)]
    );
    assert_eq!(*a.done().into_buffer().unwrap(), 50u64.to_ne_bytes());
    Ok(())
}

fn every_request_survives_starting_in_every_slot(lab: &Lab) -> Outcome {
    let ((shared, _cq, _pool), mut a, region) = (inbox(lab)?, initiator(lab), lab.region(150));
    let target = lab.worker.dc_target(&shared).build()?;
    let to = a.destination(&target.endpoint())?;
    for (len, round) in [44, 45, 150]
        .into_iter()
        .flat_map(|len| (0..32).map(move |n| (len, n)))
    {
        let data = pattern(round, len);
        a.post(
            Request::write(&data, region.remote().start())
                .signaled()
                .to(&to),
        )?;
        a.done();
        assert_eq!(bytes_at(&region, 0, len), data);
        if round >= 16 {
            a.drain();
        }
    }
    Ok(())
}

fn a_wrong_key_fails_the_initiator_until_it_is_reset(lab: &Lab) -> Outcome {
    let ((shared, cq, _pool), mut a) = (inbox(lab)?, initiator(lab));
    let target = lab
        .worker
        .dc_target(&shared)
        .dc_key(DcKey::new(1))
        .build()?;
    let mut guessed = target.endpoint();
    guessed.dc_key = DcKey::new(2);
    let (wrong, right) = (a.destination(&guessed)?, a.destination(&target.endpoint())?);
    a.post(Request::send(b"wrong").id(1).to(&wrong))?;
    a.post(Request::send(b"flushed").id(2).to(&right))?;
    assert_eq!((a.failed().id(), a.failed().status()), (1, Status::Flushed));
    assert!(a.reset()?.is_empty());
    a.post(Request::send(b"right").to(&right))?;
    assert_eq!(*lab.done(&cq).received().unwrap(), *b"right");
    Ok(())
}

fn a_dropped_target_gives_its_receives_back(lab: &Lab) -> Outcome {
    let ((shared, cq, pool), mut a) = (inbox(lab)?, initiator(lab));
    let target = lab.worker.dc_target(&shared).build()?;
    let to = a.destination(&target.endpoint())?;
    a.post(Request::send(b"unpolled").signaled().to(&to))?;
    a.done();
    drop(target);
    assert_eq!(lab.next(&cq).unwrap_err().qp(), None);
    assert_eq!((shared.posted_receives(), free_buffers(&pool)), (6, 1));
    Ok(())
}

fn the_fallback_refuses_by_name(lab: &Lab) -> Outcome {
    let ((shared, cq, _pool), phrases) = (inbox(lab)?, ["no form for DC", "direct path"]);
    assert_error(
        lab.worker.dc_initiator(&cq).build(),
        ErrorKind::Unsupported,
        &phrases,
    );
    assert_error(
        lab.worker.dc_target(&shared).build(),
        ErrorKind::Unsupported,
        &phrases,
    );
    Ok(())
}

mod soft {
    use super::*;

    on_direct_path!(one_initiator_reaches_many_targets on roce());
}
