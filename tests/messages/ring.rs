//! The shared receive ring that a messenger stands on.

use crate::net::*;

on_both_paths!(
    messages_go_round_a_small_ring_many_times,
    a_lent_message_is_safe_from_the_device,
    queue_pairs_come_and_go_without_taking_buffers,
);

fn sender_to<'a>(lab: &'a Lab, ring: &SharedReceiveRing) -> (End<'a>, End<'a>) {
    let eager = |qp: Builder| qp.connect_options(ConnectOptions::new().rnr_timer(1));
    let (mut a, mut b) = (
        lab.end(eager),
        lab.end(|qp| eager(qp).shared_receive_ring(ring)),
    );
    connect(&mut a, &mut b);
    (a, b)
}

fn next(lab: &Lab, ring: &mut SharedReceiveRing) -> (QpNumber, Result<Vec<u8>, Status>) {
    lab.until("a message", || {
        ring.poll().map(|(qp, it)| (qp, it.map(Vec::from)))
    })
}

fn messages_go_round_a_small_ring_many_times(lab: &Lab) -> Outcome {
    for depth in [1, 3, 40] {
        let mut ring = lab.worker.shared_receive_ring(depth, 16)?;
        let (mut a, mut b) = sender_to(lab, &ring);
        let refused = b.receive(lab.pool(1, 16).take()?, 0).unwrap_err();
        assert_eq!(refused.error, PostError::QueueFull);
        for round in 0..6 {
            let messages = (0..50).map(|index| pattern(round + index, index as usize % 17));
            messages.clone().try_for_each(|it| a.send_inline(&it))?;
            for message in messages {
                assert_eq!(next(lab, &mut ring), (b.number(), Ok(message)));
            }
            a.flush(1)?;
            a.done();
        }
        let region = lab.region(64);
        a.post(Request::write(&[1; 32], region.remote().start()).immediate(1))?;
        assert_eq!(next(lab, &mut ring).1, Ok(Vec::new()));
    }
    assert!(lab.worker.shared_receive_ring(0, 16).is_err());
    assert!(lab.worker.shared_receive_ring(1, usize::MAX).is_err());
    Ok(())
}

fn a_lent_message_is_safe_from_the_device(lab: &Lab) -> Outcome {
    let mut ring = lab.worker.shared_receive_ring(3, 8)?;
    let (mut a, _b) = sender_to(lab, &ring);
    a.send(b"lent", 0)?;
    a.done();
    let lent = lab.until("the message", || {
        Some(ring.poll()?.1.unwrap().as_ptr().addr())
    });
    // All the receives that there are now, none of which may be that buffer.
    (0..3).try_for_each(|_| a.send(b"more", 0).map(|()| drop(a.done())))?;
    for _ in 0..3 {
        let place = lab.until("the rest", || Some(ring.poll()?.1.unwrap().as_ptr().addr()));
        assert_ne!(place, lent);
    }
    Ok(())
}

fn queue_pairs_come_and_go_without_taking_buffers(lab: &Lab) -> Outcome {
    let mut ring = lab.worker.shared_receive_ring(3, 8)?;
    for _ in 0..8 {
        let (mut a, b) = sender_to(lab, &ring);
        let number = b.number();
        a.send(b"kept", 0)?;
        a.done();
        a.send(b"too long by far", 0)?;
        lab.next(&a.cq).unwrap_err();
        drop(b);
        assert_eq!(next(lab, &mut ring), (number, Ok(b"kept".to_vec())));
        // Soft-RoCE gives the second of these.
        let too_long = [Status::LocalLength, Status::LocalOperation].map(|it| (number, Err(it)));
        assert!(too_long.contains(&next(lab, &mut ring)));
    }
    Ok(())
}
