//! Batches, deferred doorbells and flushes.

use crate::support::*;

on_both_paths!(
    a_mixed_batch_completes_in_order,
    a_buffer_amid_unsignaled_requests_completes_without_further_posts,
    an_empty_batch_does_nothing,
    a_refusal_leaves_the_rest_of_the_batch_alone,
    a_receive_batch_is_taken_in_order,
    a_flush_follows_all_earlier_work,
    flushes_of_an_idle_queue_complete_in_order,
    a_flush_of_a_failed_queue_pair_fails,
);

fn a_mixed_batch_completes_in_order(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool, region) = (lab.pair(), lab.pool(6, 64), lab.region(64));
    let remote = region.remote().start();
    b.receive(pool.take()?, 0)?;
    let mut batch = a.batch();
    batch.write(pool.copy_of(&40u64.to_ne_bytes())?, remote, 1)?;
    batch.fetch_add(pool.take()?, remote, 2, 2)?;
    batch.compare_swap(pool.take()?, remote, 42, 50, 3)?;
    batch.read(pool.take_len(8)?, remote, 4)?;
    batch.write_word(9, remote.offset(8))?;
    batch.send(pool.copy_of(b"last")?, 5)?;
    drop(batch);
    let done: Vec<Completion> = (0..5).map(|_| a.done()).collect();
    let seen: Vec<_> = done
        .iter()
        .map(|done| (done.id(), done.operation(), done.fetched()))
        .collect();
    let expected = [
        (1, Operation::Write, None),
        (2, Operation::FetchAdd, Some(40)),
        (3, Operation::CompareSwap, Some(42)),
        (4, Operation::Read, None),
        (5, Operation::Send, None),
    ];
    assert_eq!(seen, expected);
    let read = done.into_iter().nth(3).unwrap().into_buffer().unwrap();
    assert_eq!(*read, 50u64.to_ne_bytes());
    assert_eq!(*b.message(), *b"last");
    assert_eq!(word_at(&region, 1), 9);
    Ok(())
}

fn a_buffer_amid_unsignaled_requests_completes_without_further_posts(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(1, 8), lab.region(8));
    let remote = region.remote().start();
    for place in (0..5).cycle().take(100) {
        let mut batch = a.batch();
        for position in 0..5 {
            match position == place {
                true => batch.write(pool.copy_of(b"owned")?, remote, place)?,
                false => batch.write_inline(&[7; 8], remote)?,
            }
        }
        batch.ring();
        let done = a.done();
        assert_eq!(done.id(), place);
        assert_eq!(*done.into_buffer().unwrap(), *b"owned");
    }
    assert!(a.drain().is_empty());
    Ok(())
}

fn an_empty_batch_does_nothing(lab: &Lab) -> Outcome {
    lab.end(|qp| qp).batch().ring();
    let (mut a, mut b) = lab.pair();
    for _ in 0..2 {
        a.batch().ring();
        a.batch().defer();
        a.ring();
        b.receive_batch().ring();
        lab.assert_carries(&mut a, &mut b);
    }
    assert!(a.drain().is_empty());
    Ok(())
}

fn a_refusal_leaves_the_rest_of_the_batch_alone(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(1, 8), lab.region(16));
    let remote = region.remote().start();
    let mut batch = a.batch();
    batch.write(b"one", remote, 1)?;
    assert!(batch.write(&[1; 2000], remote, 2).is_err());
    batch.write(b"two", remote.offset(3), 3)?;
    assert!(
        batch
            .fetch_add(pool.take()?, remote.offset(1), 1, 4)
            .is_err()
    );
    batch.ring();
    let ids: Vec<u64> = a.drain().iter().map(Completion::id).collect();
    assert_eq!(ids, [1, 3]);
    assert_eq!(bytes_at(&region, 0, 7), b"onetwo\0");
    assert_all_returned(&pool);
    Ok(())
}

fn a_receive_batch_is_taken_in_order(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair_with(|qp| qp.receive_depth(8)), lab.pool(5, 8));
    for lap in 0..10u64 {
        let mut batch = b.receive_batch();
        for id in 0..5 {
            batch.receive(pool.take()?, id)?;
        }
        batch.ring();
        assert_eq!(b.posted_receives(), 5);
        for id in 0..5 {
            a.send_inline(&(lap + id).to_le_bytes())?;
        }
        for id in 0..5 {
            let got = b.done();
            assert_eq!(got.id(), id);
            assert_eq!(*got.received().unwrap(), (lap + id).to_le_bytes());
        }
        assert_eq!(b.posted_receives(), 0);
    }
    Ok(())
}

fn a_flush_follows_all_earlier_work(lab: &Lab) -> Outcome {
    let ((mut a, mut b), region) = (lab.pair(), lab.region(80));
    a.send_inline(())?;
    for word in 0..10 {
        a.write_word(word + 1, region.remote().start().offset(8 * word as usize))?;
    }
    a.flush(77)?;
    a.write((), region.remote().start(), 78)?;
    // The send holds everything up until it finds a receive.
    assert_eq!(a.cq.poll().count(), 0);
    b.receive((), 0)?;
    let done = a.done();
    assert_eq!((done.id(), done.operation()), (77, Operation::Flush));
    assert_eq!(done.qp(), a.number());
    assert!((0..10).all(|word| word_at(&region, word) == word as u64 + 1));
    assert_eq!(a.done().id(), 78);
    Ok(())
}

fn flushes_of_an_idle_queue_complete_in_order(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair_with(|qp| qp.send_depth(4));
    for _ in 0..20 {
        (1..=3).try_for_each(|id| a.flush(id))?;
        assert_eq!(a.ids(3), [1, 2, 3]);
    }
    Ok(())
}

fn a_flush_of_a_failed_queue_pair_fails(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (lab.pair(), lab.region(8));
    a.write(b"x", with_wrong_key(region.remote().start()), 1)?;
    a.flush(2)?;
    assert_eq!(a.failed().id(), 1);
    a.flush(3)?;
    for id in [2, 3] {
        let failed = a.failed();
        assert_eq!((failed.id(), failed.operation()), (id, Operation::Flush));
        assert_eq!(failed.status(), Status::Flushed);
    }
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(
        nothing_starts_before_the_batch_rings on stepped(),
        deferred_requests_start_with_the_next_doorbell_of_any_kind on stepped(),
        a_forgotten_batch_strands_nothing on stepped(),
    );

    fn nothing_starts_before_the_batch_rings(lab: &Lab) -> Outcome {
        let ((mut a, _b), region) = (lab.pair(), lab.region(8 * 100));
        let mut batch = a.batch();
        for word in 0..100 {
            batch.write_word(1, region.remote().start().offset(8 * word))?;
        }
        lab.settle();
        assert!((0..100).all(|word| word_at(&region, word) == 0));
        batch.ring();
        lab.settle();
        assert!((0..100).all(|word| word_at(&region, word) == 1));
        Ok(())
    }

    fn deferred_requests_start_with_the_next_doorbell_of_any_kind(lab: &Lab) -> Outcome {
        let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(2, 8), lab.region(16));
        let remote = region.remote().start();
        for way in 1..=4u64 {
            for _ in 0..2 {
                let mut batch = a.batch();
                batch.write(pool.copy_of(&way.to_ne_bytes())?, remote, way)?;
                batch.defer();
            }
            lab.settle();
            assert_eq!(word_at(&region, 0), way - 1);
            match way {
                1 => a.ring(),
                2 => a.write_word(0, remote.offset(8))?,
                3 => a.batch().write_word(0, remote.offset(8))?,
                _ => a.flush(0)?,
            }
            assert_eq!(a.ids(2), [way; 2]);
            assert_eq!(word_at(&region, 0), way);
        }
        Ok(())
    }

    fn a_forgotten_batch_strands_nothing(lab: &Lab) -> Outcome {
        let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(1, 8), lab.region(16));
        let remote = region.remote().start();
        let mut batch = a.batch();
        batch.write(pool.copy_of(b"kept")?, remote, 1)?;
        std::mem::forget(batch);
        a.write(b"next", remote.offset(4), 2)?;
        assert_eq!(a.ids(2), [1, 2]);
        assert_eq!(bytes_at(&region, 0, 8), b"keptnext");
        assert_all_returned(&pool);
        Ok(())
    }
}
