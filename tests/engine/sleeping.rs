//! Sleeping until a completion comes.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::support::*;

on_both_paths!(
    an_empty_wait_lasts_its_time_out,
    the_descriptor_turns_readable_once_for_each_arming,
    arming_tells_of_a_completion_that_came_first,
    only_a_solicited_message_or_a_failure_wakes_a_solicited_sleeper,
    no_wake_up_is_lost_between_two_threads,
    a_queue_is_dropped_with_a_wake_up_pending,
);

fn an_empty_wait_lasts_its_time_out(lab: &Lab) -> Outcome {
    let (cq, timeout) = (lab.cq(8), Duration::from_millis(20));
    assert!(!cq.wait(Duration::ZERO)?);
    for spin in [Duration::ZERO, timeout / 2, Duration::MAX] {
        let start = Instant::now();
        assert!(!cq.spin_then_wait(spin, timeout)?);
        assert!(start.elapsed() >= timeout);
    }
    Ok(())
}

/// More rounds than the two bits of the arming's sequence number count, and than the ring holds.
fn the_descriptor_turns_readable_once_for_each_arming(lab: &Lab) -> Outcome {
    let mut b = lab.end_on(lab.cq(2), Worker::reliable, |qp| qp);
    let mut a = lab.end(|qp| qp);
    connect(&mut a, &mut b);
    for id in 0..20 {
        b.receive((), id)?;
        (0..=id % 3).try_for_each(|_| b.cq.arm().map(|may_sleep| assert!(may_sleep)))?;
        assert!(!is_readable(&b.cq, Duration::ZERO));
        a.send((), id)?;
        assert!(is_readable(&b.cq, PATIENCE));
        assert_eq!(b.cq.poll().next().unwrap()?.id(), id);
        a.done();
    }
    Ok(())
}

fn arming_tells_of_a_completion_that_came_first(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (lab.pair(), lab.region(8));
    a.write(b"x", region.remote().start(), 1)?;
    assert!(a.cq.wait(Duration::MAX)?);
    assert!(!a.cq.arm()? && a.cq.wait(Duration::ZERO)?);
    assert_eq!(a.done().id(), 1);
    a.flush(2)?;
    assert!(a.cq.wait(PATIENCE)?);
    assert_eq!(a.done().id(), 2);
    Ok(())
}

fn only_a_solicited_message_or_a_failure_wakes_a_solicited_sleeper(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair();
    (0..3).try_for_each(|id| b.receive((), id))?;
    assert!(b.cq.arm_solicited()?);
    a.send((), 0)?;
    a.done();
    assert!(!is_readable(&b.cq, Duration::from_millis(10)));
    a.post(Request::send(()).solicited())?;
    assert!(is_readable(&b.cq, PATIENCE));
    assert_eq!(b.ids(2), [0, 1]);

    assert!(b.cq.arm_solicited()?);
    b.modify(&QpAttributes::to(QpState::Error))?;
    assert!(is_readable(&b.cq, PATIENCE));
    assert_eq!(b.failed().id(), 2);
    Ok(())
}

/// Each side sleeps before every message, so that one lost wake-up stops both.
fn no_wake_up_is_lost_between_two_threads(lab: &Lab) -> Outcome {
    fn play(
        builder: WorkerBuilder,
        serves: bool,
        tell: mpsc::Sender<Endpoint>,
        hear: mpsc::Receiver<Endpoint>,
    ) -> Outcome {
        let (worker, mut random) = (builder.build()?, fastrand::Rng::with_seed(serves.into()));
        let cq = worker.completion_queue(16)?;
        let mut qp = worker.reliable(&cq).build()?;
        qp.receive((), 0)?;
        tell.send(qp.endpoint())?;
        qp.connect(&hear.recv()?)?;
        tell.send(qp.endpoint())?;
        hear.recv()?;
        for round in 0..500 {
            if serves {
                qp.post(Request::send(()).immediate(round))?;
            }
            let got = loop {
                let (start, spin) = (Instant::now(), Duration::from_micros(random.u64(..100)));
                assert!(cq.spin_then_wait(spin, PATIENCE)? && start.elapsed() < PATIENCE);
                if let Some(got) = cq.poll().next() {
                    break got?;
                }
            };
            assert_eq!(got.immediate(), Some(round));
            qp.receive((), 0)?;
            if !serves {
                qp.post(Request::send(()).immediate(round))?;
            }
        }
        // The queue pair stays until the other side has had its last message.
        drop(tell);
        hear.recv().unwrap_err();
        Ok(())
    }
    let ((to_far, at_far), (to_near, at_near)) = (mpsc::channel(), mpsc::channel());
    let builder = lab.worker_on(&lab.device);
    let far = thread::spawn(move || play(builder, false, to_near, at_far));
    play(lab.worker_on(&lab.device), true, to_far, at_near)?;
    far.join().unwrap()
}

fn a_queue_is_dropped_with_a_wake_up_pending(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (lab.pair(), lab.region(8));
    assert!(a.cq.arm()?);
    a.write(b"x", region.remote().start(), 0)?;
    assert!(is_readable(&a.cq, PATIENCE));
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(
        a_flush_wakes_a_sleeper_that_armed_before_it on stepped(),
        moderation_holds_a_wake_up_back_for_its_count on stepped(),
    );

    /// An event loop arms once, and then trusts the descriptor while other tasks post.
    fn a_flush_wakes_a_sleeper_that_armed_before_it(lab: &Lab) -> Outcome {
        let (mut a, _b) = lab.pair();
        assert!(a.cq.arm()?);
        a.flush(1)?;
        lab.settle();
        assert!(is_readable(&a.cq, Duration::ZERO));
        assert_eq!(a.done().id(), 1);
        assert!(a.cq.arm()? && !is_readable(&a.cq, Duration::ZERO));
        Ok(())
    }

    fn moderation_holds_a_wake_up_back_for_its_count(lab: &Lab) -> Outcome {
        let (mut a, mut b) = lab.pair();
        assert_error(
            b.cq.moderate(4096, Duration::ZERO),
            ErrorKind::Limit,
            &["count", "4095"],
        );
        assert_error(
            b.cq.moderate(1, Duration::MAX),
            ErrorKind::Limit,
            &["microseconds"],
        );
        let delay = Duration::from_micros(4000);
        b.cq.moderate(3, delay)?;
        assert!(b.cq.arm()?);
        b.receive((), 0)?;
        a.send_inline(())?;
        let start = Instant::now();
        lab.until("the wake-up", || {
            is_readable(&b.cq, Duration::ZERO).then_some(())
        });
        assert!(start.elapsed() >= delay);
        Ok(())
    }
}
