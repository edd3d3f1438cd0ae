//! Write with notify, and words that are never torn.

use crate::support::*;

on_both_paths!(
    whoever_sees_the_flag_sees_the_data,
    many_writers_share_one_counter,
    a_word_is_never_seen_torn,
    relaxed_or_misaligned_places_are_refused,
    both_requests_are_posted_or_neither,
    a_failed_write_is_not_announced,
);

fn whoever_sees_the_flag_sees_the_data(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(1, 9000), lab.region(9008));
    let (flag, place) = (region.remote().start(), region.remote().start().offset(8));
    for round in 1..=40 {
        let data = pattern(round, if round % 2 == 0 { 9000 } else { 20 });
        match data.len() {
            20 => a.write_notify(&data, place, Notify::Flag(flag, round), round)?,
            _ => a.write_notify(
                pool.copy_of(&data)?,
                place,
                Notify::Flag(flag, round),
                round,
            )?,
        }
        lab.until("the flag", || (word_at(&region, 0) == round).then_some(()));
        assert!(bytes_at(&region, 8, data.len()) == data);
        let done = a.done();
        assert_eq!((done.id(), done.operation()), (round, Operation::Write));
    }
    assert!(a.drain().is_empty());
    Ok(())
}

fn many_writers_share_one_counter(lab: &Lab) -> Outcome {
    let (mut pairs, region) = ([lab.pair(), lab.pair(), lab.pair()], lab.region(32));
    let counter = region.remote().start();
    for (n, (writer, _)) in (1..).zip(&mut pairs) {
        let place = counter.offset(8 * usize::from(n));
        writer.write_notify(&[n; 8], place, Notify::Counter(counter, 10), n.into())?;
    }
    lab.until("the counter", || (word_at(&region, 0) == 30).then_some(()));
    assert_eq!(bytes_at(&region, 8, 24), [[1; 8], [2; 8], [3; 8]].concat());
    for (n, (writer, _)) in (1..).zip(&mut pairs) {
        assert_eq!(
            writer
                .drain()
                .iter()
                .map(Completion::id)
                .collect::<Vec<_>>(),
            [n]
        );
    }
    Ok(())
}

fn a_word_is_never_seen_torn(lab: &Lab) -> Outcome {
    const EVERY_BYTE: u64 = 0x0101_0101_0101_0101;
    let ((mut a, _b), region, mut next) = (lab.pair(), lab.region(8), 1);
    lab.until("the last word", || {
        while next <= 255
            && a.write_word(next * EVERY_BYTE, region.remote().start())
                .is_ok()
        {
            next += 1;
        }
        assert_eq!(a.cq.poll().count(), 0);
        (0..1000).for_each(|_| assert_eq!(word_at(&region, 0) % EVERY_BYTE, 0));
        (word_at(&region, 0) == u64::MAX).then_some(())
    });
    Ok(())
}

fn relaxed_or_misaligned_places_are_refused(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, ordered) = (lab.pair(), lab.pool(1, 8), lab.region(16));
    let options = MemoryOptions::new().relaxed_ordering(true);
    let relaxed = Region::<RemoteWrite>::with_options(&lab.device, 16, options)?;
    let (good, bad) = (ordered.remote().start(), relaxed.remote().start());
    for (place, notify, error) in [
        (bad, Notify::Flag(good, 1), PostError::RelaxedOrdering),
        (good, Notify::Counter(bad, 1), PostError::RelaxedOrdering),
        (good, Notify::Flag(good.offset(4), 1), PostError::Misaligned),
        (
            good,
            Notify::Counter(good.offset(1), 1),
            PostError::Misaligned,
        ),
    ] {
        let refused = a
            .write_notify(pool.copy_of(b"data")?, place, notify, 0)
            .unwrap_err();
        assert_eq!((refused.error, &refused.payload[..]), (error, &b"data"[..]));
    }
    assert!(a.drain().is_empty());
    assert_eq!(
        [bytes_at(&ordered, 0, 16), bytes_at(&relaxed, 0, 16)],
        [[0; 16]; 2]
    );
    Ok(())
}

/// With and without one request before them, so that room runs out between the two at least once.
fn both_requests_are_posted_or_neither(lab: &Lab) -> Outcome {
    for (capacity, lead) in [(256, 0), (256, 1), (4, 0), (4, 1)] {
        let mut a = lab.end_on(lab.cq(capacity), Worker::reliable, |qp| qp.send_depth(16));
        let (mut b, region) = (lab.end(|qp| qp), lab.region(16));
        connect(&mut a, &mut b);
        let (counter, place) = (region.remote().start(), region.remote().start().offset(8));
        (0..lead).try_for_each(|_| a.write_word(0, place))?;
        let mut posted: u64 = 0;
        let error = loop {
            match a.write_notify(
                &(posted + 1).to_ne_bytes(),
                place,
                Notify::Counter(counter, 1),
                0,
            ) {
                Ok(()) => posted += 1,
                Err(error) => break error,
            }
        };
        assert!(error.is_full() && posted > 0, "{error} after {posted}");
        assert_eq!(a.drain().len() as u64, posted);
        assert_eq!([word_at(&region, 0), word_at(&region, 1)], [posted; 2]);
    }
    Ok(())
}

fn a_failed_write_is_not_announced(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (lab.pair(), lab.region(16));
    let flag = region.remote().start();
    a.write_notify(
        b"data",
        with_wrong_key(flag.offset(8)),
        Notify::Flag(flag, 1),
        6,
    )?;
    for status in [Status::RemoteAccess, Status::Flushed] {
        let failed = a.failed();
        assert_eq!((failed.id(), failed.status()), (6, status));
    }
    assert_eq!(word_at(&region, 0), 0);
    Ok(())
}
