//! Full queues, the engine's own signals, and room in the completion queue.

use crate::support::*;

on_both_paths!(
    a_full_send_queue_gives_the_buffer_back,
    a_full_receive_queue_gives_the_buffer_back,
    unsignaled_requests_fill_the_ring_and_all_of_it_comes_back,
    a_full_completion_queue_refuses_until_it_is_polled,
    everything_that_was_admitted_can_fail_at_once,
    idle_queue_pairs_do_not_starve_a_busy_one,
    a_completion_queue_of_one_carries_a_stream,
    dropped_queue_pairs_give_their_room_back,
);

/// Posts until a post is refused. Gives how many were taken, and the refusal.
fn fill<E>(mut post: impl FnMut(u64) -> Result<(), E>) -> (u64, E) {
    let refusal = (0..100_000).find_map(|id| post(id).err().map(|error| (id, error)));
    refusal.expect("the queue never filled")
}

fn a_full_send_queue_gives_the_buffer_back(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair_with(|qp| qp.send_depth(8));
    let (pool, region) = (lab.pool(128, 8), lab.region(8));
    let remote = region.remote().start();
    let (taken, refused) = fill(|id| a.write(pool.copy_of(&id.to_ne_bytes()).unwrap(), remote, id));
    assert!(taken >= 8, "only {taken}");
    assert_eq!(refused.error, PostError::QueueFull);
    assert_says(&refused, &["queue is full", "poll"]);
    assert_eq!(a.flush(0), Err(PostError::QueueFull));
    assert_eq!(a.done().id(), 0);
    a.write(refused.payload, remote, taken)?;
    assert_eq!(a.ids(taken as usize), Vec::from_iter(1..=taken));
    assert_eq!(word_at(&region, 0), taken);
    assert_all_returned(&pool);
    Ok(())
}

fn a_full_receive_queue_gives_the_buffer_back(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair_with(|qp| qp.receive_depth(5)), lab.pool(32, 8));
    let (taken, refused) = fill(|id| b.receive(pool.take().unwrap(), id));
    assert!(taken >= 5, "only {taken}");
    assert_eq!(refused.error, PostError::QueueFull);
    assert_eq!(b.fill_receives(&pool, 0), 0);
    a.send_inline(())?;
    assert_eq!(b.done().id(), 0);
    b.receive(refused.payload, taken)?;
    (0..taken).try_for_each(|_| a.send_inline(()))?;
    assert_eq!(b.ids(taken as usize), Vec::from_iter(1..=taken));
    assert_all_returned(&pool);
    Ok(())
}

/// Nobody asks for a completion here, so only the engine's own signals can free the ring.
fn unsignaled_requests_fill_the_ring_and_all_of_it_comes_back(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair_with(|qp| qp.send_depth(8).max_inline(188));
    let region = lab.region(188 * 200);
    for lens in [[8, 8], [188, 188], [8, 188]] {
        let data = |id: u64| pattern(id + lens[0] as u64, lens[id as usize % 2]);
        let post = |qp: &mut QueuePair, id: u64| {
            qp.write_inline(&data(id), region.remote().start().offset(188 * id as usize))
        };
        let (at_first, error) = fill(|id| post(&mut a, id));
        assert!(at_first >= 8, "only {at_first}");
        assert_eq!(error, PostError::QueueFull);
        for id in at_first..200 {
            lab.until("room in the ring", || {
                assert_eq!(a.cq.poll().count(), 0);
                post(&mut a, id).ok()
            });
        }
        assert!(a.drain().is_empty());
        for id in 0..200 {
            assert_eq!(
                bytes_at(&region, 188 * id as usize, data(id).len()),
                data(id)
            );
        }
        assert_eq!(fill(|id| post(&mut a, id)).0, at_first);
        a.drain();
    }
    Ok(())
}

fn pair_on(lab: &Lab, capacity: usize) -> (End<'_>, End<'_>) {
    let mut a = lab.end_on(lab.cq(capacity), Worker::reliable, |qp| qp);
    let mut b = lab.end(|qp| qp);
    connect(&mut a, &mut b);
    (a, b)
}

fn a_full_completion_queue_refuses_until_it_is_polled(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, region) = (pair_on(lab, 4), lab.pool(128, 8), lab.region(8));
    assert_eq!(a.cq.capacity(), 4);
    for _ in 0..10 {
        let (taken, refused) =
            fill(|id| a.write(pool.take().unwrap(), region.remote().start(), id));
        assert!(taken >= 4, "only {taken}");
        assert_eq!(refused.error, PostError::CompletionQueueFull);
        assert!(refused.error.is_full());
        assert_says(&refused, &["completion queue has no room", "larger"]);
        let refused = a.receive(refused.payload, 0).unwrap_err();
        assert_eq!(refused.error, PostError::CompletionQueueFull);
        assert_eq!(a.ids(taken as usize), Vec::from_iter(0..taken));
    }
    assert_all_returned(&pool);
    Ok(())
}

/// A failure gives a CQE even to the requests that asked for none.
fn everything_that_was_admitted_can_fail_at_once(lab: &Lab) -> Outcome {
    let (mut a, _b) = pair_on(lab, 16);
    let (taken, error) = fill(|id| match id % 3 {
        0 => a.receive((), id),
        _ => a.post(Request::send(()).id(id)),
    });
    assert!(taken >= 16, "only {taken}");
    assert_eq!(error, PostError::CompletionQueueFull);
    a.modify(&QpAttributes::to(QpState::Error))?;
    let mut ids: Vec<u64> = (0..taken).map(|_| a.failed().id()).collect();
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..taken));
    assert_eq!(a.cq.poll().count(), 0);
    Ok(())
}

fn idle_queue_pairs_do_not_starve_a_busy_one(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (pair_on(lab, 8), lab.region(8));
    let (remote, mut idle) = (region.remote().start(), Vec::new());
    for _ in 0..20 {
        let mut qp = lab
            .worker
            .reliable(&a.cq)
            .send_depth(16)
            .receive_depth(0)
            .build()?;
        qp.connect(&qp.endpoint())?;
        for _ in 0..3 {
            lab.until("room for a write", || {
                assert_eq!(a.cq.poll().count(), 0);
                qp.write_inline(b"idle", remote).ok()
            });
        }
        idle.push(qp);
    }
    for id in 0..8 {
        lab.until("the promised capacity", || {
            assert_eq!(a.cq.poll().count(), 0);
            a.receive((), id).ok()
        });
    }
    assert_eq!(a.posted_receives(), 8);
    Ok(())
}

fn a_completion_queue_of_one_carries_a_stream(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (pair_on(lab, 1), lab.region(8));
    for value in 1..=50 {
        lab.until("room for a write", || {
            assert_eq!(a.cq.poll().count(), 0);
            a.write_word(value, region.remote().start()).ok()
        });
    }
    a.drain();
    assert_eq!(word_at(&region, 0), 50);
    Ok(())
}

fn dropped_queue_pairs_give_their_room_back(lab: &Lab) -> Outcome {
    let (cq, mut counts) = (lab.cq(8), Vec::new());
    for _ in 0..10 {
        let mut qp = lab.worker.reliable(&cq).build()?;
        qp.connect(&qp.endpoint())?;
        qp.receive((), 0)?;
        counts.push(fill(|id| qp.send((), id)).0);
        drop(qp);
        assert_eq!(cq.poll().count(), 0);
    }
    assert!(
        counts.iter().all(|&count| count == counts[0] && count >= 7),
        "{counts:?}"
    );
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(
        a_poll_ends_even_if_completions_keep_coming on stepped(),
        the_sixteen_bit_counters_wrap on stepped(),
    );

    fn a_poll_ends_even_if_completions_keep_coming(lab: &Lab) -> Outcome {
        let ((mut a, _b), region) = (pair_on(lab, 8), lab.region(8));
        let remote = region.remote().start();
        a.write(b"x", remote, 0)?;
        lab.settle();
        let mut next: u64 = 0;
        for lap in 1..=10 {
            for done in a.cq.poll() {
                assert_eq!(done?.id(), next);
                next += 1;
                a.qp.write(b"x", remote, next)?;
                lab.settle();
            }
            assert_eq!(next, 8 * lap);
        }
        Ok(())
    }

    fn the_sixteen_bit_counters_wrap(lab: &Lab) -> Outcome {
        let ((mut a, mut b), pool) = (lab.pair(), lab.pool(100, 8));
        for first in (0..70_000u64).step_by(100) {
            let mut batch = a.batch();
            for id in first..first + 100 {
                b.receive(pool.take()?, id)?;
                match id % 100 {
                    99 => batch.send(&id.to_le_bytes(), id)?,
                    _ => batch.send_inline(&id.to_le_bytes())?,
                }
            }
            batch.ring();
            assert_eq!(a.done().id(), first + 99);
            for id in first..first + 100 {
                let got = b.done();
                assert_eq!(got.id(), id);
                assert_eq!(*got.received().unwrap(), id.to_le_bytes());
            }
        }
        Ok(())
    }
}
