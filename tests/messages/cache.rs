//! The registration cache.

#![allow(unsafe_code)]

use crate::net::*;

on_both_paths!(
    a_block_is_registered_once,
    the_cache_keeps_within_its_bounds,
    new_pages_at_an_old_address_are_registered_afresh,
);

const LEN: usize = 8192;

fn usage(messenger: &Messenger) -> (usize, u64, u64) {
    let usage = messenger.cache_usage();
    (usage.entries, usage.hits, usage.misses)
}

fn a_block_is_registered_once(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    let (mut source, mut target) = (net[A].allocate(LEN)?, net[B].allocate(LEN)?);
    for seed in 0..3 {
        source.copy_from_slice(&pattern(seed, LEN));
        (_, source, target) = net.carry(source, target);
        assert_eq!(*target, *source);
    }
    assert_eq!([usage(&net[A]), usage(&net[B])], [(1, 2, 1); 2]);

    // A key that lets the peer write is not kept.
    net[A].set_protocol(Some(Protocol::Put));
    drop(net.carry(source, target));
    assert_eq!([usage(&net[A]), usage(&net[B])], [(0, 3, 1), (0, 2, 2)]);
    // Nor is the registration of memory that the library knows nothing about.
    net.assert_carries(LEN);
    assert_eq!(usage(&net[A]), (0, 3, 2));
    Ok(())
}

fn the_cache_keeps_within_its_bounds(lab: &Lab) -> Outcome {
    for options in [
        small(lab).cache_entries(2),
        small(lab).cache_bytes(2 * LEN + 1),
    ] {
        let mut net = Net::of(lab, [options, small(lab)]);
        let blocks = [(); 3].map(|()| std::rc::Rc::new(net[A].allocate(LEN).unwrap()));
        // The third pushes out the second, which has gone unused for longer than the first.
        for (index, hits) in [(0, 0), (1, 0), (0, 1), (2, 1), (0, 2), (1, 2)] {
            net.carry(blocks[index].clone(), vec![0u8; LEN]);
            let usage = net[A].cache_usage();
            assert!(usage.entries <= 2 && usage.bytes <= 2 * LEN, "{usage:?}");
            assert_eq!(usage.hits, hits);
        }
    }
    let mut net = Net::of(lab, [small(lab).cache_bytes(LEN - 1), small(lab)]);
    let too_large = net[A].allocate(LEN)?;
    let (protocol, _kept, _) = net.carry(too_large, vec![0u8; LEN]);
    assert_eq!((protocol, usage(&net[A])), (Protocol::Get, (0, 0, 1)));
    Ok(())
}

fn new_pages_at_an_old_address_are_registered_afresh(lab: &Lab) -> Outcome {
    let mut net = Net::new(lab, 2);
    let mut foreign = vec![0u8; 3 * LEN];
    let skip = foreign.as_ptr().align_offset(LEN);
    let start = foreign[skip..].as_mut_ptr();
    for round in 0..3 {
        // SAFETY: the range is invalidated below, before it gets other pages or is freed.
        unsafe { net[A].cache_memory(start, LEN) };
        for again in 0..2 {
            let bytes = pattern(2 * round + again, LEN);
            foreign[skip..][..LEN].copy_from_slice(&bytes);
            let piece = Pieces::new(foreign, std::iter::once(skip..skip + LEN));
            let (_, piece, received) = net.carry(piece, vec![0u8; LEN]);
            assert_eq!(received, bytes);
            foreign = piece.buffer;
        }
        assert_eq!(usage(&net[A]), (1, round + 1, round + 1));
        net[A].invalidate_memory(start.wrapping_add(LEN - 1), 1);
        assert_eq!(net[A].cache_usage().bytes, 0);
        // A card would go on sending the old pages through a registration that had been kept.
        // SAFETY: the range lies in the vector, whose contents do not matter.
        unsafe { libc::madvise(start.cast(), LEN, libc::MADV_DONTNEED) };
    }

    // A new block most often gets the address of the last.
    for round in 0..3 {
        let mut block = net[A].allocate(LEN)?;
        block.copy_from_slice(&pattern(round, LEN));
        assert_eq!(net.carry(block, vec![0u8; LEN]).2, pattern(round, LEN));
        assert_eq!(usage(&net[A]), (0, 3, 4 + round));
    }
    Ok(())
}
