//! Protocols, sizes, pieces and rails.

use std::rc::Rc;
use std::sync::Arc;

use crate::net::*;

on_both_paths!(
    every_protocol_carries_every_size,
    the_library_chooses_by_size_and_memory,
    short_lists_go_as_they_are_and_long_ones_are_packed,
    a_dropped_transfer_goes_on,
);
on_any_path!(
    pieces_outside_their_buffer_fail_the_transfer,
    eager_is_refused_past_its_limit
);

fn every_protocol_carries_every_size(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    for len in (0..=60).chain([EAGER_LIMIT]) {
        assert_eq!(net.assert_carries(len), Protocol::Eager);
    }
    for protocol in RENDEZVOUS {
        net[A].set_protocol(Some(protocol));
        for len in [0, 1, 16, 255, 256, 257, 512, 4096, 4097, 20_000] {
            assert_eq!(net.assert_carries(len), protocol);
        }
    }
    Ok(())
}

fn the_library_chooses_by_size_and_memory(lab: &Lab) -> Outcome {
    use Protocol::*;
    let mut net = Net::new(lab, 2);
    let sizes = [EAGER_LIMIT, EAGER_LIMIT + 1, COPY_LIMIT, COPY_LIMIT + 1];
    assert_eq!(
        sizes.map(|len| net.assert_carries(len)),
        [Eager, Copy, Copy, Get]
    );
    let block = Rc::new(net[A].allocate(EAGER_LIMIT + 1)?);
    assert_eq!(net.carry(block, vec![0u8; 300]).0, Get);
    let shared: Arc<[f64]> = (0..1000).map(f64::from).collect();
    let (protocol, sent, received) = net.carry(shared, vec![0.0; 1000].into_boxed_slice());
    assert_eq!((protocol, &sent[..]), (Get, &received[..]));
    Ok(())
}

fn short_lists_go_as_they_are_and_long_ones_are_packed(lab: &Lab) -> Outcome {
    use Protocol::*;
    // `count` pieces of `total` elements in all, last first, with a gap after each.
    let ranges = |count: usize, total: usize| {
        let len = total / count;
        (0..count)
            .rev()
            .map(move |at| at * (len + 1)..at * (len + 1) + len)
    };
    let mut net = Net::new(lab, 2);
    for (total, gathered, scattered, expected) in [
        (32, 4, 32, Eager),
        (1632, 16, 1, Put),
        (1632, 1, 16, Get),
        (1632, 17, 1, Copy),
        (1632, 1, 17, Copy),
        (1632, 3, 4, Copy),
        (1632, 816, 1632, Copy),
    ] {
        let source: Vec<u32> = (1..=2 * total as u32).collect();
        let values = ranges(gathered, total).flatten().map(|at| source[at]);
        let mut wanted = vec![0u32; 2 * total];
        for (at, value) in ranges(scattered, total).flatten().zip(values) {
            wanted[at] = value;
        }
        let (protocol, _, received) = net.carry(
            Pieces::new(source, ranges(gathered, total)),
            Pieces::new(vec![0u32; 2 * total], ranges(scattered, total)),
        );
        assert_eq!(protocol, expected, "{gathered} pieces into {scattered}");
        assert_eq!(received.buffer, wanted);
    }
    Ok(())
}

fn a_dropped_transfer_goes_on(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    for protocol in RENDEZVOUS {
        net[A].set_protocol(Some(protocol));
        let data: Rc<[u8]> = pattern(1, 5000).into();
        let sending = net[A].start_send(B, 0, data.clone());
        drop(sending.into_buffer().unwrap_err());
        assert_eq!(Rc::strong_count(&data), 2);
        drop(net[B].start_receive(A, vec![0u8; 5000]));
        net.until("the buffer to be freed", |_| {
            (Rc::strong_count(&data) == 1).then_some(())
        });
    }
    net.assert_carries(5000);
    Ok(())
}

#[allow(clippy::reversed_empty_ranges)]
fn pieces_outside_their_buffer_fail_the_transfer(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    for bad in [8..11, 5..4, 12..12, 1..usize::MAX] {
        let (start, end, len) = (bad.start, bad.end, 10);
        let error = Some(Err(MessageError::OutOfRange { start, end, len }));
        let pieces = || Pieces::new(vec![0u64; len], [0..2, bad.clone(), 3..10]);
        assert_eq!(net[A].start_send(B, 0, pieces()).outcome(), error);
        let receiving = net[B].start_receive(A, pieces());
        assert_eq!(receiving.outcome(), error);
        assert_eq!(receiving.into_buffer().unwrap().buffer.len(), len);
    }
    net.assert_carries(8);
    Ok(())
}

fn eager_is_refused_past_its_limit(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    net[A].set_protocol(Some(Protocol::Eager));
    let (len, limit) = (EAGER_LIMIT + 1, EAGER_LIMIT);
    let error = MessageError::TooLongForEager { len, limit };
    assert_eq!(net[A].send(B, 0, &pattern(0, len)[..], NOW), Err(error));
    assert_eq!(
        net[A].start_send(B, 0, pattern(0, len)).outcome(),
        Some(Err(error))
    );
    net.assert_carries(limit);
    Ok(())
}

mod soft {
    use mlx5_softnic::Faults;

    use super::*;

    on_both_paths!(
        transfers_are_cut_at_the_largest_message
            on stepped().port(PortConfig::new(Link::InfiniBand).max_message(5000)),
        either_side_falls_back_to_copy on stepped(),
        rails_share_a_large_message on stepped(),
        a_forgotten_messenger_keeps_its_buffers on stepped(),
        a_put_keeps_its_source_when_the_cache_lets_go on stepped(),
        a_key_that_cannot_be_revoked_closes_the_channel on stepped(),
    );

    fn transfers_are_cut_at_the_largest_message(lab: &Lab) -> Outcome {
        let mut net = Net::new(lab, 2);
        for protocol in [Protocol::Get, Protocol::Put] {
            net[A].set_protocol(Some(protocol));
            for len in [5000, 5001, 123_456] {
                assert_eq!(net.assert_carries(len), protocol);
            }
        }
        Ok(())
    }

    fn either_side_falls_back_to_copy(lab: &Lab) -> Outcome {
        let mut net = Net::new(lab, 2);
        let before = lab.nic().live_objects().total();
        for protocol in [Protocol::Get, Protocol::Put] {
            net[A].set_protocol(Some(protocol));
            // The sender registers first.
            for successes in [0, 1] {
                lab.nic()
                    .set_faults(Faults::new(0).failed_creation_after(successes));
                assert_eq!(net.assert_carries(10_000), Protocol::Copy);
                assert_eq!(lab.nic().live_objects().total(), before);
            }
        }
        Ok(())
    }

    fn rails_share_a_large_message(lab: &Lab) -> Outcome {
        let second = stepped().plug()?;
        let device = Device::open(second.name())?;
        let two_rails = small(lab).rail(&device, PortNumber::new(1));
        let mut net = Net::of(lab, [two_rails.clone(), two_rails]);
        for protocol in [Protocol::Get, Protocol::Put] {
            net[A].set_protocol(Some(protocol));
            let sending = net[A].start_send(B, 0, pattern(1, 100_000));
            let receiving = net[B].start_receive(A, vec![0u8; 100_000]);
            for _ in 0..10 {
                lab.settle();
                net.until("one turn", |_| Some(()));
            }
            assert_eq!(receiving.outcome(), None, "the second device has not run");
            net.until("the second rail", |_| {
                (second.step(), receiving.outcome()).1
            })?;
            assert_eq!(net.finish(receiving).1, pattern(1, 100_000));
            assert_eq!(net.finish(sending).0?.protocol, protocol);
        }
        // A peer with one rail gets everything on that.
        let mut uneven = Net::of(
            lab,
            [small(lab).rail(&device, PortNumber::new(1)), small(lab)],
        );
        assert_eq!(uneven.assert_carries(100_000), Protocol::Get);
        assert!(second.take_violations().is_empty());
        Ok(())
    }

    fn a_put_keeps_its_source_when_the_cache_lets_go(lab: &Lab) -> Outcome {
        let mut net = Net::new(lab, 2);
        let mut block = net[A].allocate(10_000)?;
        block.copy_from_slice(&pattern(1, 10_000));
        let start = block.as_ptr();
        net[A].set_protocol(Some(Protocol::Put));
        let sending = net[A].start_send(B, 0, block);
        let receiving = net[B].start_receive(A, vec![0u8; 10_000]);
        // B accepts and A posts its write, which the device has yet to see.
        for node in [B, A] {
            lab.settle();
            assert!(net[node].progress());
        }
        assert_eq!(net[A].cache_usage().entries, 1);
        net[A].invalidate_memory(start, 1);
        assert_eq!((net[A].cache_usage().entries, sending.outcome()), (0, None));
        assert_eq!(net.finish(receiving).1, pattern(1, 10_000));
        assert_eq!(net.finish(sending).0?.protocol, Protocol::Put);
        Ok(())
    }

    fn a_key_that_cannot_be_revoked_closes_the_channel(lab: &Lab) -> Outcome {
        let mut net = Net::new(lab, 2);
        net[A].set_protocol(Some(Protocol::Put));
        let sending = net[A].start_send(B, 0, pattern(1, 10_000));
        let receiving = net[B].start_receive(A, vec![0u8; 10_000]);
        net.finish(sending).0?;
        lab.nic().fail_next_destroy();
        let (peer, cause) = (A, Loss::KeyNotRevoked);
        let lost = MessageError::Lost { peer, cause };
        assert_eq!(net.finish(receiving).0, Err(lost));
        assert_eq!(net[B].check_peer(A), Err(lost));
        lab.expect_leak();
        Ok(())
    }

    fn a_forgotten_messenger_keeps_its_buffers(lab: &Lab) -> Outcome {
        let mut net = Net::new(lab, 2);
        let data: Rc<[u8]> = pattern(1, 5000).into();
        drop(net[A].start_send(B, 0, data.clone()));
        net.probe(B, A);
        let mut receiver = net.nodes.pop().unwrap();
        std::mem::forget(net.nodes.pop());
        let receiving = receiver.start_receive(A, vec![0u8; 5000]);
        lab.until("the read", || (receiver.progress(), receiving.outcome()).1)?;
        assert_eq!(receiving.into_buffer().unwrap(), *data);
        assert_eq!(Rc::strong_count(&data), 2);
        lab.expect_leak();
        Ok(())
    }
}
