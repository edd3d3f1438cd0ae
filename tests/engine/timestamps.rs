//! Completion timestamps and the device's clock.

use std::time::{Duration, Instant};

use crate::support::*;

on_both_paths!(a_stamp_lies_between_the_post_and_the_poll);
on_any_path!(stamps_convert_to_nanoseconds);

fn a_stamp_lies_between_the_post_and_the_poll(lab: &Lab) -> Outcome {
    let stamping = || {
        lab.worker
            .completion_queue_with(8, CqOptions::new().timestamps(true))
    };
    let mut a = lab.end_on(stamping()?, Worker::reliable, |qp| qp);
    let mut b = lab.end_on(stamping()?, Worker::reliable, |qp| qp);
    connect(&mut a, &mut b);
    let (clock, pool) = (lab.device.clock()?, lab.pool(1, 8));
    for id in 0..20 {
        b.receive(pool.take()?, id)?;
        let before = clock.now()?;
        a.post(Request::send(b"when?").immediate(7).id(id).signaled())?;
        let (got, sent) = (b.done(), a.done());
        let during = before..=fresh_reading(lab, &clock);
        assert!(
            [&got, &sent]
                .iter()
                .all(|done| during.contains(&done.timestamp().unwrap()))
        );
        assert_eq!(
            (got.id(), got.qp(), got.immediate()),
            (id, b.number(), Some(7))
        );
        assert_eq!(*got.received().unwrap(), *b"when?");
    }
    a.send(b"too long for it", 1)?;
    b.receive(pool.take()?, 2)?;
    assert_eq!(
        (a.failed().id(), b.failed().status()),
        (1, Status::LocalLength)
    );
    Ok(())
}

fn stamps_convert_to_nanoseconds(lab: &Lab) -> Outcome {
    let clock = lab.device.clock()?;
    let read = || (Instant::now(), fresh_reading(lab, &clock), Instant::now());
    let (before_first, first, after_first) = read();
    std::thread::sleep(Duration::from_millis(20));
    let (before_second, second, after_second) = read();
    let least = (before_second - after_first).mul_f64(0.99);
    let most = (after_second - before_first).mul_f64(1.01);
    let apart = Duration::from_nanos(clock.nanoseconds(second) - clock.nanoseconds(first));
    assert!(second.cycles() > first.cycles());
    assert!((least..=most).contains(&apart), "{apart:?}");
    Ok(())
}

/// A time that is later than the call. The soft NIC's counter moves in steps, and shows each late.
fn fresh_reading(lab: &Lab, clock: &Clock) -> Timestamp {
    (0..2).fold(clock.now().unwrap(), |last, _| {
        lab.until("the clock to move", || {
            clock.now().ok().filter(|&now| now > last)
        })
    })
}
