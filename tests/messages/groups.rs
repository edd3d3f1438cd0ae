//! Barriers, one-sided access and changes of membership.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::net::*;

on_both_paths!(
    nobody_leaves_a_barrier_before_all_have_come,
    a_barrier_or_sync_that_timed_out_can_be_resumed,
    regions_are_read_and_written_at_offsets,
    access_outside_a_region_is_refused,
    a_dead_member_holds_nobody_up,
);

fn nobody_leaves_a_barrier_before_all_have_come(lab: &Lab) -> Outcome {
    let (options, entered) = (small(lab), AtomicU64::new(0));
    each_rank(
        4,
        || Group::builder_with(options.clone()).region(64),
        |mut group| {
            let me = group.rank().get() as usize;
            for round in 1..=20u64 {
                entered.fetch_add(1, SeqCst);
                for rank in (0..4).map(Rank::new) {
                    group.write(rank, 8 * me, &round, PATIENCE)?;
                }
                group.barrier(PATIENCE)?;
                assert!(entered.load(SeqCst) >= 4 * round);
                assert!((0..4).all(|rank| word_at(group.region(), rank) >= round));
            }
            Ok(())
        },
    );
    Ok(())
}

fn a_barrier_or_sync_that_timed_out_can_be_resumed(lab: &Lab) -> Outcome {
    let [mut a, mut b] = [A, B].map(|rank| alone(Group::builder_with(small(lab)), rank));
    introduce(&mut a, &mut b);
    let moment = Duration::from_millis(5);
    for _ in 0..3 {
        assert_eq!(a.barrier(moment), Err(MessageError::TimedOut));
    }
    assert_eq!(b.sync(A, moment), Err(MessageError::TimedOut));
    b.barrier(PATIENCE)?;
    assert_eq!(b.barrier(moment), Err(MessageError::TimedOut));
    a.barrier(PATIENCE)?;
    a.sync(B, PATIENCE)?;
    b.sync(A, PATIENCE)?;
    assert_eq!(a.sync(C, PATIENCE), Err(MessageError::NoSuchPeer(C)));
    Ok(())
}

fn regions_are_read_and_written_at_offsets(lab: &Lab) -> Outcome {
    let options = || Group::builder_with(small(lab)).region(30_000);
    let [mut a, mut b] = [A, B].map(|rank| alone(options(), rank));
    introduce(&mut a, &mut b);
    let bytes = pattern(1, 9001);

    // B's program takes no part in any of this.
    a.write(B, 3, &bytes[..], PATIENCE)?;
    a.flush(B, PATIENCE)?;
    assert_eq!(
        bytes_at(b.region(), 2, 9003),
        [&[0], &bytes[..], &[0]].concat()
    );
    let reading = a.start_read(B, 3, 100..9101);
    assert_eq!(a.wait(reading, PATIENCE)?.0.len, 9001);
    assert_eq!(bytes_at(a.region(), 100, 9001), bytes);
    let writing = a.start_write(B, 10_000, 100..9101);
    a.wait(writing, PATIENCE)?;
    assert_eq!(bytes_at(b.region(), 10_000, 9001), bytes);

    // More than the queue holds, none with a completion.
    for at in 0..200 {
        drop(a.start_write(B, 20_000 + at, 100 + at..101 + at));
    }
    let nothing = a.start_read(B, 30_000, 0..0);
    a.write(B, 20_200, &bytes[200], PATIENCE)?;
    a.send(B, 0, &(), PATIENCE)?;
    b.receive(A, &mut (), PATIENCE)?;
    assert_eq!(bytes_at(b.region(), 20_000, 201), bytes[..201]);
    assert_eq!(a.wait(nothing, PATIENCE)?.0.len, 0);
    Ok(())
}

fn access_outside_a_region_is_refused(lab: &Lab) -> Outcome {
    let mut a = alone(Group::builder_with(small(lab)).region(16), A);
    let mut b = alone(Group::builder_with(small(lab)), B);
    introduce(&mut a, &mut b);
    let outside = |start, end, len| MessageError::OutOfRange { start, end, len };
    assert_eq!((a.region_len(B), b.region_len(A)), (Some(0), Some(16)));
    assert_eq!(a.write(B, 0, &1u8, NOW), Err(outside(0, 1, 0)));
    assert_eq!(b.write(A, 9, &1u64, NOW), Err(outside(9, 17, 16)));
    assert!(b.write(A, usize::MAX, &1u64, NOW).is_err());
    assert_eq!(b.write(C, 0, &1u64, NOW), Err(MessageError::NoSuchPeer(C)));
    assert_eq!(
        a.start_read(A, 0, 9..17).outcome(),
        Some(Err(outside(9, 17, 16)))
    );
    b.write(A, 8, &7u64, PATIENCE)?;
    b.flush(A, PATIENCE)?;
    assert_eq!(word_at(a.region(), 1), 7);
    Ok(())
}

fn a_dead_member_holds_nobody_up(lab: &Lab) -> Outcome {
    let options = small(lab).peer_timeout(SHORT_PEER_TIMEOUT);
    each_rank(
        3,
        || Group::builder_with(options.clone()).row::<u64>(),
        |mut group| {
            if group.rank() == C {
                return Ok(());
            }
            (1..=1000).for_each(|count| group.push(&count));
            let outcome = group.barrier(PATIENCE);
            assert!(
                matches!(outcome, Err(MessageError::Lost { peer: C, .. })),
                "{outcome:?}"
            );
            assert_eq!(group.rows().collect::<Vec<_>>(), [(A, 1000), (B, 1000)]);
            assert_eq!(group.next_lost().map(|lost| lost.0), Some(C));
            assert!(group.remove_member(C) && !group.remove_member(C));
            assert_eq!((group.size(), group.row(C)), (2, None));
            Ok(group.barrier(PATIENCE)?)
        },
    );
    Ok(())
}
