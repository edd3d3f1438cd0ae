//! Order, credits, fairness, and the life of a channel.

use crate::net::*;

on_both_paths!(
    receives_take_messages_in_order_whatever_their_protocol,
    a_sender_stops_at_its_credits_and_goes_on,
    messages_that_nobody_takes_do_not_shut_out_one_that_is_wanted,
    peers_take_turns_at_receives_from_any,
    a_small_buffer_gives_both_sizes_and_loses_nothing,
    a_discarded_message_fails_its_send,
    a_dead_peer_is_reported_and_what_it_sent_is_kept,
    a_removed_peer_frees_its_rank_and_its_buffers,
    ends_with_different_options_settle_on_the_smaller,
);
on_any_path!(
    bad_ranks_and_options_are_refused,
    a_receive_can_be_cancelled
);

fn receives_take_messages_in_order_whatever_their_protocol(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    let sizes = [5000, 0, 300, 8, 9000, 17].repeat(5);
    let receive = |net: &mut Net, index: usize| {
        let from = if index.is_multiple_of(3) {
            ANY
        } else {
            Some(A)
        };
        net[B].start_receive(from, vec![0u8; 9000])
    };
    let mut receives: Vec<_> = (0..7).map(|index| receive(&mut net, index)).collect();
    for (tag, &len) in (0..).zip(&sizes) {
        drop(net[A].start_send(B, tag, pattern(tag, len)));
    }
    net.probe(B, A);
    receives.extend((7..sizes.len()).map(|index| receive(&mut net, index)));
    for ((tag, len), transfer) in (0..).zip(sizes).zip(receives) {
        let (envelope, bytes) = net.finish(transfer);
        assert_eq!((envelope?.tag, envelope?.len), (tag, len));
        assert_eq!(bytes[..len], pattern(tag, len));
    }
    Ok(())
}

fn a_sender_stops_at_its_credits_and_goes_on(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    for tag in 0..8 {
        net[A].send(B, tag, &tag, NOW)?;
    }
    net.until("the flush", |net| net[A].flush(B, NOW).ok());
    assert_eq!(net[A].send(B, 8, &8u64, NOW), Err(MessageError::TimedOut));
    let (mut sent, mut received) = (8, 0);
    net.until("every message", |net| {
        sent += u64::from(sent < 100 && net[A].send(B, sent, &sent, NOW).is_ok());
        assert!(sent - received <= 8);
        let mut word = 0u64;
        if let Ok(envelope) = net[B].receive(A, &mut word, NOW) {
            assert_eq!((envelope.tag, word), (received, received));
            received += 1;
        }
        (received == 100).then_some(())
    });
    Ok(())
}

fn messages_that_nobody_takes_do_not_shut_out_one_that_is_wanted(lab: &Lab) -> Outcome {
    let oversubscribed = small(lab).receive_buffers(3).credits(40);
    let mut net = Net::of(lab, [small(lab), oversubscribed, small(lab)]);
    let flood = (0..40).map(|tag| net[A].start_send(B, tag, pattern(tag, 100)));
    let last = flood.last().unwrap();
    net.finish(last).0?;
    net.until("the flush", |net| net[A].flush(B, NOW).ok());
    net[C].send(B, 77, b"wanted", NOW)?;
    assert_eq!(net.probe(B, C).tag, 77);
    for tag in 0..40 {
        let mut bytes = [0u8; 100];
        assert_eq!(net[B].receive(A, &mut bytes, NOW)?.tag, tag);
        assert_eq!(bytes[..], pattern(tag, 100));
    }
    Ok(())
}

fn peers_take_turns_at_receives_from_any(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 3);
    for sender in [A, C] {
        (0..4).try_for_each(|tag| net[sender].send(B, tag, &(), NOW))?;
        net.until("the flush", |net| net[sender].flush(B, NOW).ok());
        net.probe(B, sender);
    }
    let senders = (0..8).map(|_| net[B].receive(ANY, &mut (), NOW).unwrap().peer);
    assert_eq!(senders.collect::<Vec<_>>(), [A, C].repeat(4));
    Ok(())
}

fn a_small_buffer_gives_both_sizes_and_loses_nothing(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    for len in [8, 200, 5000] {
        let early = net[B].start_receive(A, vec![0u8; len - 1]);
        let sending = net[A].start_send(B, 1, pattern(1, len));
        let too_small = |capacity| MessageError::TooSmall {
            peer: A,
            len,
            capacity,
        };
        assert_eq!(net.finish(early).0, Err(too_small(len - 1)));
        let error = net[B].receive(ANY, &mut [0u8; 3], NOW).unwrap_err();
        assert_eq!(error, too_small(3));
        assert_says(&error, &[&format!("has {len} bytes"), "only 3"]);
        let fitting = net[B].start_receive(A, vec![0u8; len]);
        assert_eq!(net.finish(fitting).1, pattern(1, len));
        net.finish(sending).0?;
    }
    // The hot path must not cut a message short either.
    net[A].send(B, 2, &7u64, NOW)?;
    let error = lab.until("the message", || {
        let outcome = net[B].receive(A, &mut 0u32, NOW);
        Some(outcome).filter(|it| *it != Err(MessageError::TimedOut))
    });
    assert_says(&error.unwrap_err(), &["has 8 bytes", "only 4"]);
    Ok(())
}

fn a_discarded_message_fails_its_send(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    assert_eq!(net[B].discard(A), None);
    // More than the credits, which discarding must return.
    for _ in 0..10 {
        let sending = net[A].start_send(B, 1, pattern(1, 5000));
        assert_eq!(Some(net.probe(B, A)), net[B].discard(A));
        assert_eq!(net.finish(sending).0, Err(MessageError::Discarded(B)));
    }
    net.assert_carries(5000);
    Ok(())
}

fn a_dead_peer_is_reported_and_what_it_sent_is_kept(lab: &Lab) -> Outcome {
    let mut net = Net::of(lab, vec![small(lab).peer_timeout(SHORT_PEER_TIMEOUT); 3]);
    net[C].send(A, 5, b"last words", NOW)?;
    net.until("the flush", |net| net[C].flush(A, NOW).ok());
    let waiting = net[B].start_receive(C, vec![0u8; 8]);
    let offered = net[A].start_send(C, 0, pattern(0, 5000));
    net.probe(C, A);
    drop(net.nodes.pop());
    net.assert_carries(5000);

    let cause = Loss::Failed(Status::RetriesExceeded);
    let lost = MessageError::Lost { peer: C, cause };
    assert_eq!(net.finish(waiting).0, Err(lost));
    assert_eq!(net.finish(offered), (Err(lost), pattern(0, 5000)));
    assert_eq!(
        (net[A].next_lost(), net[A].next_lost()),
        (Some((C, cause)), None)
    );
    assert_eq!(net[A].send(C, 0, &(), NOW), Err(lost));
    assert_eq!(net[A].flush(C, NOW), Err(lost));
    let mut words = [0u8; 10];
    net[A].receive(C, &mut words, NOW)?;
    assert_eq!(&words, b"last words");
    assert_eq!(net[A].receive(C, &mut words, PATIENCE), Err(lost));
    net.assert_carries(5000);
    Ok(())
}

fn a_removed_peer_frees_its_rank_and_its_buffers(lab: &Lab) -> Outcome {
    let mut net = Net::of(lab, vec![small(lab).receive_buffers(7).send_buffers(4); 2]);
    for round in 0..8 {
        let sends: Vec<_> = (0..12)
            .map(|_| net[A].start_send(B, round, pattern(1, 200)))
            .collect();
        assert_eq!(net.probe(B, A).tag, round);
        assert!(net[A].remove_peer(B) && net[B].remove_peer(A));
        let (peer, cause) = (B, Loss::Closed);
        assert_eq!(
            sends[11].outcome(),
            Some(Err(MessageError::Lost { peer, cause }))
        );
        assert_eq!(net[B].probe(ANY, NOW), Err(MessageError::TimedOut));
        assert_eq!(net[A].next_lost(), None);
        let [a, b] = net.nodes.get_disjoint_mut([0, 1])?;
        link((a, A), (b, B));
    }
    net.assert_carries(1500);
    Ok(())
}

fn ends_with_different_options_settle_on_the_smaller(lab: &Lab) -> Outcome {
    let narrow = small(lab).eager_limit(64).credits(1).copy_window(1);
    let mut net = Net::of(lab, [small(lab), narrow]);
    let protocols = [64, 65, 1000].map(|len| net.assert_carries(len));
    assert_eq!(protocols, [Protocol::Eager, Protocol::Copy, Protocol::Copy]);
    Ok(())
}

fn bad_ranks_and_options_are_refused(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    let address = net[A].add_peer(C)?;
    for rank in [C, Rank::new(9), Rank::new(u32::MAX)] {
        let error = MessageError::NoSuchPeer(rank);
        assert_eq!(net[A].send(rank, 0, &1u8, NOW), Err(error));
        assert_eq!(net[A].receive(rank, &mut 1u8, NOW), Err(error));
        assert_eq!(
            net[A].start_send(rank, 0, vec![1u8]).outcome(),
            Some(Err(error))
        );
    }
    assert_error(net[A].add_peer(B), ErrorKind::InvalidInput, &["already"]);
    assert_error(
        net[A].add_peer(Rank::new(1 << 20)),
        ErrorKind::Limit,
        &["1048575"],
    );
    assert_error(
        net[A].connect(B, &address),
        ErrorKind::InvalidInput,
        &["before"],
    );
    assert_error(
        small(lab).credits(0).build(),
        ErrorKind::InvalidInput,
        &["credits"],
    );
    let huge = small(lab).eager_limit(usize::MAX).build();
    assert_error(huge, ErrorKind::Limit, &["eager_limit"]);
    for (options, name) in [
        (small(lab).receive_buffers(usize::MAX), "`receive_buffers`"),
        (small(lab).send_buffers(usize::MAX), "`send_buffers`"),
        (small(lab).completions(usize::MAX), "`completions`"),
    ] {
        assert_error(options.build(), ErrorKind::Limit, &[name]);
    }
    assert!(net[A].allocate(usize::MAX).is_err());
    Ok(())
}

fn a_receive_can_be_cancelled(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    for from in [ANY, Some(A)] {
        let unwanted = net[B].start_receive(from, vec![9u8; 4]);
        assert_eq!(net[B].cancel_receive(unwanted).unwrap(), [9; 4]);
    }
    net.assert_carries(4);
    let orphan = net[B].start_receive(ANY, vec![0u8; 4]);
    drop(net);
    assert_eq!(orphan.outcome(), Some(Err(MessageError::Dropped)));
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(the_backlog_serves_peers_in_turn on stepped());

    /// Four buffers for five peers, of which the first have a long head start.
    fn the_backlog_serves_peers_in_turn(lab: &Lab) -> Outcome {
        let roomy = small(lab).credits(64).receive_buffers(127);
        let options = [small(lab).send_buffers(4)]
            .into_iter()
            .chain(vec![roomy; 5]);
        let mut net = Net::of(lab, options);
        let to_one = |net: &mut Net, rank| -> Vec<_> {
            let send = |_| net[A].start_send(Rank::new(rank), 0, pattern(0, 200));
            (0..30).map(send).collect()
        };
        let sends: Vec<_> = (1..=5).map(|rank| to_one(&mut net, rank)).collect();
        net.until("every send", |_| {
            let done = |it: &Vec<Transfer<_>>| it.iter().filter_map(Transfer::outcome).count();
            let counts: Vec<usize> = sends.iter().map(done).collect();
            let (least, most) = (counts.iter().min()?, counts.iter().max()?);
            assert!(most - least <= 2, "{counts:?}");
            (*least == 30).then_some(())
        });
        Ok(())
    }
}
