//! Receive queues that many queue pairs share.

use std::time::Duration;

use crate::support::*;

on_both_paths!(
    many_queue_pairs_draw_on_one_queue,
    a_full_shared_queue_gives_the_buffer_back,
    lists_of_any_length_share_a_queue,
    the_limit_raises_one_event,
    the_queue_lives_as_long_as_its_queue_pairs,
    impossible_shared_queues_are_refused,
);

/// A shared queue with connections into it. Each has a sender, whose sends complete on `sent`.
pub struct Hub {
    pub shared: SharedReceiveQueue,
    pub cq: CompletionQueue,
    pub sent: CompletionQueue,
}

impl Hub {
    pub fn new(lab: &Lab, depth: usize) -> Self {
        let (cq, sent) = (lab.cq(64), lab.cq(64));
        let shared = lab
            .worker
            .shared_receive_queue(&cq)
            .depth(depth)
            .build()
            .unwrap();
        Self { shared, cq, sent }
    }

    /// A sender, and the queue pair that receives from it into the shared queue.
    pub fn link(&self, lab: &Lab) -> (QueuePair, QueuePair) {
        let small = |cq| lab.worker.reliable(cq).send_depth(16).receive_depth(4);
        let mut sender = small(&self.sent).build().unwrap();
        let mut receiver = small(&self.cq)
            .shared_receive_queue(&self.shared)
            .build()
            .unwrap();
        connect(&mut sender, &mut receiver);
        (sender, receiver)
    }

    /// Sends `message`, and waits until the sender knows that it has arrived.
    #[track_caller]
    pub fn deliver(&self, lab: &Lab, sender: &mut QueuePair, message: &[u8]) {
        sender.send(message, 0).unwrap();
        lab.done(&self.sent);
    }
}

fn many_queue_pairs_draw_on_one_queue(lab: &Lab) -> Outcome {
    let (mut hub, pool) = (Hub::new(lab, 7), lab.pool(7, 16));
    let mut links = [(); 4].map(|()| hub.link(lab));
    assert_eq!(hub.shared.fill_receives(&pool, 5), 7);
    for round in 0..60u8 {
        let (sender, receiver) = &mut links[usize::from(round) * 3 % 4];
        hub.deliver(lab, sender, &[round; 9]);
        let got = lab.done(&hub.cq);
        assert_eq!((got.id(), got.qp()), (5, receiver.number()));
        let message = got.received().unwrap();
        assert_eq!(*message, [round; 9]);
        // A receive that is posted on a member goes to the shared queue as well.
        match round % 3 {
            0 => hub.shared.receive(message, 5)?,
            1 => hub.shared.receive_batch().receive(message, 5)?,
            _ => receiver.receive(message, 5)?,
        }
        assert_eq!(hub.shared.posted_receives(), 7);
    }
    drop((hub, links));
    assert_all_returned(&pool);
    Ok(())
}

fn a_full_shared_queue_gives_the_buffer_back(lab: &Lab) -> Outcome {
    let (mut hub, pool) = (Hub::new(lab, 5), lab.pool(40, 8));
    let ((mut sender, _receiver), depth) = (hub.link(lab), hub.shared.depth());
    assert!(depth >= 5);
    assert_eq!(hub.shared.fill_receives(&pool, 0), depth);
    let refused = hub.shared.receive(pool.take()?, 0).unwrap_err();
    assert_eq!(refused.error, PostError::QueueFull);
    for round in 0..depth as u8 {
        hub.deliver(lab, &mut sender, &[round]);
        assert_eq!(*lab.done(&hub.cq).received().unwrap(), [round]);
    }
    hub.shared.receive(refused.payload, 0)?;
    Ok(())
}

fn lists_of_any_length_share_a_queue(lab: &Lab) -> Outcome {
    let (cq, sent, pool) = (lab.cq(8), lab.cq(8), lab.pool(3, 10));
    let shared = lab
        .worker
        .shared_receive_queue(&cq)
        .depth(3)
        .max_scatter(3)
        .build()?;
    assert_eq!(shared.max_scatter(), 3);
    let mut hub = Hub { shared, cq, sent };
    let (mut sender, _receiver) = hub.link(lab);
    for pieces in [3, 0, 1, 2, 3].into_iter().cycle().take(20) {
        let (list, data) = (
            (0..pieces).map(|_| pool.take().unwrap()),
            pattern(7, 10 * pieces),
        );
        hub.shared.receive(list.collect::<BufferList>(), 0)?;
        hub.deliver(lab, &mut sender, &data);
        let list = lab.done(&hub.cq).into_list().unwrap();
        assert_eq!(list.iter().collect::<Vec<_>>().concat(), data);
    }
    Ok(())
}

fn the_limit_raises_one_event(lab: &Lab) -> Outcome {
    let mut hub = Hub::new(lab, 15);
    let (mut sender, _receiver) = hub.link(lab);
    (0..8).try_for_each(|id| hub.shared.receive((), id))?;
    assert_eq!(hub.shared.limit()?, 0);
    hub.shared.set_limit(4)?;
    assert_eq!(hub.shared.limit()?, 4);
    (0..3).for_each(|_| hub.deliver(lab, &mut sender, b""));
    assert_eq!(lab.device.next_event(Duration::ZERO)?, None);
    (0..5).for_each(|_| hub.deliver(lab, &mut sender, b""));
    assert_eq!(lab.event(), Event::SrqLimitReached(hub.shared.id()));
    assert_eq!(
        (lab.device.next_event(Duration::ZERO)?, hub.shared.limit()?),
        (None, 0)
    );
    assert_error(hub.shared.set_limit(16), ErrorKind::Limit, &["limit is 16"]);
    Ok(())
}

fn the_queue_lives_as_long_as_its_queue_pairs(lab: &Lab) -> Outcome {
    let (mut hub, pool) = (Hub::new(lab, 4), lab.pool(2, 8));
    let (mut sender, receiver) = hub.link(lab);
    hub.shared.fill_receives(&pool, 0);
    drop(hub.shared);
    sender.send_inline(b"still")?;
    assert_eq!(*lab.done(&hub.cq).received().unwrap(), *b"still");
    assert_eq!(free_buffers(&pool), 1);
    drop(receiver);
    assert_all_returned(&pool);
    Ok(())
}

fn impossible_shared_queues_are_refused(lab: &Lab) -> Outcome {
    let cq = lab.cq(8);
    let queue = || lab.worker.shared_receive_queue(&cq);
    assert_error(
        queue().depth(0).build(),
        ErrorKind::InvalidInput,
        &["depth is 0"],
    );
    assert_error(
        queue().depth(1 << 20).build(),
        ErrorKind::Limit,
        &["depth is 1048576"],
    );
    assert_error(
        queue().max_scatter(1000).build(),
        ErrorKind::Limit,
        &["max_scatter"],
    );
    assert_error(
        queue().depth(1).build()?.number(),
        ErrorKind::InvalidInput,
        &["only an XRC"],
    );
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(receives_complete_in_any_order_and_keep_their_buffers on stepped());
    // Their rings pin more than an ordinary user may.
    alone_on_both_paths!(
        ten_thousand_queue_pairs_share_one_completion_and_one_receive_queue on stepped(),
        "MLX5_SOFTNIC_MEMLOCK" = "off"
    );

    fn receives_complete_in_any_order_and_keep_their_buffers(lab: &Lab) -> Outcome {
        let (mut hub, pool) = (Hub::new(lab, 3), lab.pool(3, 8));
        let mut links = [(); 3].map(|()| hub.link(lab));
        let (mut order, mut random) = ([2, 0, 1], fastrand::Rng::with_seed(1));
        for lap in 0..40 {
            for id in 0..3 {
                hub.shared.receive(pool.take()?, id)?;
            }
            for (n, (sender, receiver)) in (0..).zip(&mut links) {
                lab.nic()
                    .hold_receive_completions(receiver.number().get(), true);
                hub.deliver(lab, sender, &[lap, n]);
            }
            for n in order {
                let receiver = links[n].1.number();
                lab.nic().hold_receive_completions(receiver.get(), false);
                let got = lab.done(&hub.cq);
                assert_eq!((got.id(), got.qp()), (n as u64, receiver));
                assert_eq!(*got.received().unwrap(), [lap, n as u8]);
            }
            random.shuffle(&mut order);
        }
        Ok(())
    }

    fn ten_thousand_queue_pairs_share_one_completion_and_one_receive_queue(lab: &Lab) -> Outcome {
        const COUNT: usize = 10_000;
        let (cq, pool) = (lab.cq(1024), lab.pool(511, 16));
        let mut shared = lab.worker.shared_receive_queue(&cq).build()?;
        let member = || {
            lab.worker
                .reliable(&cq)
                .send_depth(4)
                .shared_receive_queue(&shared)
                .build()
        };
        let mut members: Vec<QueuePair> = (0..COUNT).map(|_| member()).collect::<Result<_>>()?;
        for [a, b] in members.as_chunks_mut().0 {
            connect(a, b);
        }
        shared.fill_receives(&pool, 0);
        let mut heard: Vec<u64> = vec![0; COUNT];
        for round in 0..3u64 {
            let mut senders: Vec<usize> = (0..COUNT).collect();
            fastrand::Rng::with_seed(round).shuffle(&mut senders);
            for wave in senders.chunks(400) {
                for &from in wave {
                    let parts = [&from.to_le_bytes()[..], &round.to_le_bytes()];
                    members[from].send(&parts, from as u64)?;
                }
                for _ in 0..2 * wave.len() {
                    let done = lab.done(&cq);
                    let (id, qp) = (done.id() as usize, done.qp());
                    let Some(message) = done.received() else {
                        assert_eq!(qp, members[id].number());
                        continue;
                    };
                    let to = usize::from_le_bytes(message[..8].try_into()?) ^ 1;
                    assert_eq!(
                        (qp, &message[8..]),
                        (members[to].number(), &heard[to].to_le_bytes()[..])
                    );
                    heard[to] += 1;
                    shared.receive(message, 0)?;
                }
            }
        }
        assert!(heard.iter().all(|&count| count == 3));
        drop((members, shared));
        assert_all_returned(&pool);
        Ok(())
    }
}
