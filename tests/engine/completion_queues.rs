//! Resizing, compression, and the size of a CQE.

use crate::support::*;

on_verbs_path!(
    a_resized_queue_keeps_its_completions,
    the_fallback_refuses_compression_by_name
);
on_direct_path!(
    resizing_is_refused_by_name,
    compressed_runs_give_every_message
);
on_both_paths!(
    compression_and_timestamps_exclude_each_other,
    a_spinning_poll_never_sees_half_an_entry
);

fn compression() -> CqOptions {
    CqOptions::new().compression(true)
}

/// The poll races the device over a small ring, each of whose slots held another entry a lap ago.
fn a_spinning_poll_never_sees_half_an_entry(lab: &Lab) -> Outcome {
    let mut b = lab.end_on(lab.cq(4), Worker::reliable, |qp| qp);
    let (mut a, pool) = (lab.end(|qp| qp), lab.pool(1, 64));
    connect(&mut a, &mut b);
    for round in 0..300 {
        let data = pattern(round.into(), round as usize % 61);
        b.receive(pool.take()?, 0)?;
        a.post(Request::send(&data).immediate(round).signaled())?;
        let got = lab.until("a message", || (0..2000).find_map(|_| b.cq.poll().next()))?;
        assert_eq!(got.immediate(), Some(round));
        assert_eq!(*got.received().unwrap(), *data);
        a.done();
    }
    Ok(())
}

fn a_resized_queue_keeps_its_completions(lab: &Lab) -> Outcome {
    let (mut a, mut b) = (
        lab.end(|qp| qp),
        lab.end_on(lab.cq(4), Worker::reliable, |qp| qp),
    );
    connect(&mut a, &mut b);
    let mut next = 0;
    for capacity in [100, 2, 50] {
        let count = b.cq.capacity() as u64;
        for id in next..next + count {
            b.receive((), id)?;
            a.send_inline(())?;
        }
        a.drain();
        b.cq.resize(capacity)?;
        assert_eq!(b.cq.capacity(), capacity);
        assert_eq!(b.ids(count as usize), Vec::from_iter(next..next + count));
        next += count;
    }
    assert_error(b.cq.resize(0), ErrorKind::InvalidInput, &["capacity is 0"]);
    Ok(())
}

fn resizing_is_refused_by_name(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair();
    assert_error(
        b.cq.resize(512),
        ErrorKind::Unsupported,
        &["resized on the direct path", "larger"],
    );
    assert_eq!(b.cq.capacity(), 256);
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

fn the_fallback_refuses_compression_by_name(lab: &Lab) -> Outcome {
    let made = lab.worker.completion_queue_with(8, compression());
    assert_error(
        made,
        ErrorKind::Unsupported,
        &["compression needs the direct path"],
    );
    Ok(())
}

fn compression_and_timestamps_exclude_each_other(lab: &Lab) -> Outcome {
    let made = lab
        .worker
        .completion_queue_with(8, compression().timestamps(true));
    assert_error(
        made,
        ErrorKind::InvalidInput,
        &["both compression and timestamps"],
    );
    Ok(())
}

/// Runs of every length cross the ring's end many times, and are polled in pieces.
fn compressed_runs_give_every_message(lab: &Lab) -> Outcome {
    let cq = lab.worker.completion_queue_with(64, compression())?;
    let (mut a, mut b) = (lab.end(|qp| qp), lab.end_on(cq, Worker::reliable, |qp| qp));
    connect(&mut a, &mut b);
    let (pool, mut next) = (lab.pool(64, 64), 0u64);
    let message = |id: u64| pattern(id, id as usize % 61);
    for run in (1..=40).chain([64, 1, 64, 2]) {
        let mut batch = a.batch();
        for id in next..next + run {
            b.receive(pool.take()?, id)?;
            batch.send_inline(&message(id))?;
        }
        batch.ring();
        a.drain();
        for id in next..next + run {
            let got = b.done();
            assert_eq!((got.id(), got.qp()), (id, b.number()));
            assert_eq!(*got.received().unwrap(), *message(id));
        }
        assert_eq!(b.cq.poll().count(), 0);
        next += run;
    }
    Ok(())
}

mod soft {
    use super::*;

    on_direct_path!(
        compressed_runs_give_every_message on stepped(),
        a_reset_takes_its_own_out_of_compressed_runs on stepped(),
        a_sleeper_wakes_for_a_compressed_run on stepped(),
    );

    fn a_reset_takes_its_own_out_of_compressed_runs(lab: &Lab) -> Outcome {
        let (cq, pool) = (
            lab.worker.completion_queue_with(64, compression())?,
            lab.pool(40, 8),
        );
        let mut ends =
            [(); 2].map(|()| (lab.end(|qp| qp), lab.worker.reliable(&cq).build().unwrap()));
        for lap in 0..8 {
            for (sender, receiver) in &mut ends {
                connect(sender, receiver);
                for id in 0..20 {
                    receiver.receive(pool.take()?, id)?;
                    sender.send_inline(&[lap, id as u8])?;
                }
                sender.drain();
            }
            let assert_is = |got: Result<Completion, Failed>, id: u8| {
                assert_eq!(*got.unwrap().received().unwrap(), [lap, id]);
            };
            (0..3).for_each(|id| assert_is(lab.next(&cq), id));
            let [(_, first), (_, second)] = &mut ends;
            let (given, polled) = match lap % 2 {
                0 => (first.reset()?, 0..20),
                _ => (second.reset()?, 3..20),
            };
            assert_eq!(given.len() + polled.len(), 37);
            (20 - given.len() as u8..)
                .zip(given)
                .for_each(|(id, got)| assert_is(got, id));
            polled.for_each(|id| assert_is(lab.next(&cq), id));
            for (sender, receiver) in &mut ends {
                assert!(sender.reset()?.is_empty() && receiver.reset()?.is_empty());
            }
        }
        Ok(())
    }

    fn a_sleeper_wakes_for_a_compressed_run(lab: &Lab) -> Outcome {
        let cq = lab.worker.completion_queue_with(16, compression())?;
        let (mut a, mut b) = (lab.end(|qp| qp), lab.end_on(cq, Worker::reliable, |qp| qp));
        connect(&mut a, &mut b);
        for _ in 0..10 {
            assert!(b.cq.arm()? && !is_readable(&b.cq, std::time::Duration::ZERO));
            for id in 0..10 {
                b.receive((), id)?;
                a.send_inline(())?;
            }
            lab.settle();
            assert!(is_readable(&b.cq, PATIENCE));
            assert_eq!(b.ids(4), [0, 1, 2, 3]);
            assert!(!b.cq.arm()?);
            assert_eq!(b.ids(6), [4, 5, 6, 7, 8, 9]);
        }
        Ok(())
    }

    #[test]
    fn cqes_of_128_bytes_are_read_from_their_second_half() {
        fn body(lab: &Lab) -> Outcome {
            let mut a = lab.end_on(lab.cq(2), Worker::reliable, |qp| qp);
            let (mut b, region) = (lab.end(|qp| qp), lab.region(8));
            connect(&mut a, &mut b);
            for _ in 0..10 {
                lab.assert_carries(&mut a, &mut b);
                lab.assert_carries(&mut b, &mut a);
            }
            a.write_word(1, with_wrong_key(region.remote().start()))?;
            assert_eq!(a.failed().status(), Status::RemoteAccess);
            Ok(())
        }
        in_own_process(
            |child| child.env("MLX5_CQE_SIZE", "128"),
            || Lab::run(Some(Path::Direct), Some(stepped()), body),
        );
    }
}
