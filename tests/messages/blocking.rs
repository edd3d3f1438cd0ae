//! The calls that wait, and what their time-outs leave behind.

use crate::net::*;

on_both_paths!(
    borrowed_memory_goes_both_ways,
    a_send_that_times_out_is_never_delivered,
    a_stalled_transfer_gives_borrowed_memory_back,
    a_message_sent_just_before_the_end_arrives,
);

const MOMENT: Duration = Duration::from_millis(10);

fn borrowed_memory_goes_both_ways(lab: &Lab) -> Outcome {
    use Protocol::*;
    let options = small(lab);
    let cases = (0..=17).map(|len| (len, Eager));
    let cases = cases.chain([(256, Eager), (257, Copy), (2001, Put), (50_000, Put)]);
    each_rank(
        2,
        || Group::builder_with(options.clone()),
        |mut group| {
            for (tag, (len, protocol)) in (0..).zip(cases.clone()) {
                let (sent, mut received) = (pattern(tag, len), vec![0u8; len + 1]);
                if group.rank() == A {
                    group.send(B, tag, &sent[..], PATIENCE)?;
                }
                let envelope = group.receive(ANY, &mut received[..], PATIENCE)?;
                assert_eq!(
                    (envelope.tag, envelope.len, envelope.protocol),
                    (tag, len, protocol)
                );
                assert_eq!((&received[..len], received[len]), (&sent[..], 0));
                if group.rank() == B {
                    group.send(A, tag, &received[..len], PATIENCE)?;
                }
            }
            Ok(group.barrier(PATIENCE)?)
        },
    );
    Ok(())
}

fn a_send_that_times_out_is_never_delivered(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    assert_eq!(
        net[B].receive(A, &mut (), MOMENT),
        Err(MessageError::TimedOut)
    );
    // More than the credits: some are withdrawn from the peer, and some from the backlog.
    for len in [1000, 5000].repeat(6) {
        let outcome = net[A].send(B, 1, &pattern(1, len)[..], MOMENT);
        assert_eq!(outcome, Err(MessageError::TimedOut));
    }
    net.until("the flush", |net| net[A].flush(B, NOW).ok());
    assert_eq!(net[B].probe(A, MOMENT), Err(MessageError::TimedOut));
    net.assert_carries(5000);

    let crossing = net[B].start_receive(A, vec![0u8; 5000]);
    let crossing = net[B].wait(crossing, MOMENT).unwrap_err();
    assert_eq!(crossing.error, MessageError::TimedOut);
    assert!(net[A].send(B, 1, &pattern(1, 5000)[..], MOMENT).is_err());
    let (outcome, untouched) = net.finish(crossing.transfer);
    assert_eq!(
        (outcome, untouched),
        (Err(MessageError::Withdrawn(A)), vec![0; 5000])
    );
    net.assert_carries(5000);
    Ok(())
}

fn a_stalled_transfer_gives_borrowed_memory_back(lab: &Lab) -> Outcome {
    let impatient = small(lab).peer_timeout(Duration::from_millis(1100));
    let mut net = Net::of(
        lab,
        [small(lab).peer_timeout(SHORT_PEER_TIMEOUT), impatient],
    );
    net[A].set_protocol(Some(Protocol::Put));
    let sending = net[A].start_send(B, 0, pattern(1, 5000));
    net.probe(B, A);
    let mut lent = vec![0u8; 5000];
    let outcome = net[B].receive(A, &mut lent[..], NOW);
    assert!(
        matches!(outcome, Err(MessageError::Lost { peer: A, .. })),
        "{outcome:?}"
    );
    // Only now does the sender act on the key that it was given.
    assert!(net.finish(sending).0.is_err());
    assert_eq!(lent, [0; 5000]);
    Ok(())
}

fn a_message_sent_just_before_the_end_arrives(lab: &Lab) -> Outcome {
    let mut net = Net::of(lab, [small(lab), small(lab).linger(PATIENCE)]);
    (0..8).try_for_each(|tag| net[B].send(A, tag, &tag, NOW))?;
    drop(net.nodes.pop());
    for tag in 0..8 {
        assert_eq!(net[A].receive(B, &mut 0u64, PATIENCE)?.tag, tag);
    }
    Ok(())
}
