//! Inline data, gathered inline data, and gather and scatter lists.

use crate::support::*;

on_both_paths!(
    inline_data_of_every_length_arrives,
    inline_data_is_consumed_before_the_call_returns,
    gathered_inline_parts_are_joined,
    a_gather_list_is_sent_in_order_without_its_empty_pieces,
    a_scatter_list_is_filled_in_order,
    a_short_scatter_list_ends_where_it_ends,
    a_read_scatters_into_a_list,
    every_shape_survives_starting_in_every_slot,
    the_widest_requests_are_sent_and_wider_ones_refused,
);

fn list_of(pool: &BufferPool, parts: &[&[u8]]) -> BufferList {
    parts
        .iter()
        .map(|part| pool.copy_of(part).unwrap())
        .collect()
}

fn inline_data_of_every_length_arrives(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair_with(|qp| qp.max_inline(300));
    let (pool, region) = (lab.pool(1, 300), lab.region(301));
    assert_eq!(a.max_inline(), 300);
    for len in 0..=300 {
        let data = pattern(len as u64, len);
        b.receive(pool.take()?, 0)?;
        a.write_inline(&data, region.remote().start())?;
        a.send(&data, 0)?;
        assert_eq!(*b.message(), *data);
        assert_eq!(bytes_at(&region, 0, len + 1), [&data[..], &[0]].concat());
        a.done();
    }
    Ok(())
}

fn inline_data_is_consumed_before_the_call_returns(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(9, 64));
    let mut scratch = [0u8; 40];
    let mut batch = a.batch();
    for round in 0..9 {
        scratch.fill(round);
        match round % 3 {
            0 => batch.send_inline(&scratch)?,
            1 => batch.send_inline(&scratch[..])?,
            _ => batch.send_inline(&[&scratch[..13], &scratch[13..]])?,
        }
    }
    scratch.fill(0xff);
    std::hint::black_box(&mut scratch);
    b.fill_receives(&pool, 0);
    batch.ring();
    for round in 0..9 {
        assert_eq!(*b.message(), [round; 40]);
    }
    Ok(())
}

fn gathered_inline_parts_are_joined(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair_with(|qp| qp.max_inline(200));
    let (pool, mut random) = (lab.pool(1, 200), fastrand::Rng::with_seed(1));
    for seed in 0..200 {
        let data = pattern(seed, random.usize(..=200));
        let (mut parts, mut rest): (Vec<&[u8]>, &[u8]) = (Vec::new(), &data);
        while !rest.is_empty() {
            parts.push(
                rest.split_off(..random.usize(..=rest.len().min(40)))
                    .unwrap(),
            );
        }
        b.receive(pool.take()?, 0)?;
        a.send(&parts[..], 0)?;
        assert_eq!(*b.message(), *data, "{} parts", parts.len());
        a.done();
    }
    Ok(())
}

fn a_gather_list_is_sent_in_order_without_its_empty_pieces(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair_with(|qp| qp.max_gather(3)), lab.pool(6, 64));
    let parts: [&[u8]; 5] = [b"", b"head,", b"", b"body,", b"tail"];
    b.receive(pool.take()?, 0)?;
    a.send(list_of(&pool, &parts), 1)?;
    assert_eq!(*b.message(), *b"head,body,tail");
    let back = a.done().into_list().unwrap();
    assert_eq!(back.iter().collect::<Vec<_>>(), parts);

    b.receive(pool.take()?, 0)?;
    a.send(BufferList::new(), 2)?;
    assert!(b.message().is_empty());
    assert!(a.done().into_list().unwrap().is_empty());
    drop(back);
    assert_all_returned(&pool);
    Ok(())
}

fn a_scatter_list_is_filled_in_order(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair_with(|qp| qp.max_scatter(3)), lab.pool(3, 10));
    assert_eq!(b.max_scatter(), 3);
    for (len, lens) in [
        (4, [4, 0, 0]),
        (10, [10, 0, 0]),
        (25, [10, 10, 5]),
        (30, [10; 3]),
    ] {
        let data = pattern(len as u64, len);
        b.receive(list_of(&pool, &[b"", b"old", b""]), 0)?;
        a.send_inline(&data)?;
        let list = b.done().into_list().unwrap();
        assert_eq!(list.iter().map(<[u8]>::len).collect::<Vec<_>>(), lens);
        assert_eq!(list.iter().collect::<Vec<_>>().concat(), data);
    }
    Ok(())
}

/// Without a terminator the device would go on into the pieces that the slot held a lap ago.
fn a_short_scatter_list_ends_where_it_ends(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair_with(|qp| qp.max_scatter(4).receive_depth(2));
    let pool = lab.pool(4, 10);
    for _ in 0..4 {
        b.receive(list_of(&pool, &[b"", b"", b"", b""]), 0)?;
        a.send_inline(&[1; 40])?;
        assert_eq!(b.done().received_len(), Some(40));
    }
    b.receive(pool.take()?, 1)?;
    a.send_inline(&[2; 11])?;
    assert_eq!(b.failed().id(), 1);
    Ok(())
}

fn a_read_scatters_into_a_list(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool) = (lab.pair_with(|qp| qp.max_gather(3)), lab.pool(3, 64));
    let (region, data) = (lab.region(71), pattern(4, 71));
    region.write(0, &data)?;
    let into: BufferList = [7, 63, 1]
        .map(|len| pool.take_len(len).unwrap())
        .into_iter()
        .collect();
    a.read(into, region.remote().start(), 0)?;
    let list = a.done().into_list().unwrap();
    assert_eq!(
        list.iter().collect::<Vec<_>>(),
        [&data[..7], &data[7..70], &data[70..]]
    );
    Ok(())
}

/// A lap of requests that together take an odd number of blocks starts in every slot of the ring,
/// so each shape is run both with and without a one-block request between.
fn every_shape_survives_starting_in_every_slot(lab: &Lab) -> Outcome {
    const RING_BLOCKS: u64 = 16;
    let (mut a, _b) = lab.pair_with(|qp| qp.send_depth(4).max_inline(188).max_gather(12));
    let (pool, region) = (lab.pool(12, 16), lab.region(256));
    let remote = region.remote().start();
    for len in [28, 29, 92, 93, 156, 157, 188] {
        for (form, round) in (0..3).flat_map(|form| (0..2 * RING_BLOCKS).map(move |n| (form, n))) {
            let data = pattern(round + 100 * form, len);
            let parts: Vec<&[u8]> = data.chunks(if form == 1 { 27 } else { 16 }).collect();
            match form {
                0 => a.write(&data, remote, 1)?,
                1 => a.write(&parts[..], remote, 1)?,
                _ => a.write(list_of(&pool, &parts), remote, 1)?,
            }
            if round >= RING_BLOCKS {
                a.write_inline(b"-", remote.offset(255))?;
            }
            assert_eq!(a.done().id(), 1);
            assert_eq!(
                bytes_at(&region, 0, len),
                data,
                "form {form}, round {round}"
            );
        }
    }
    Ok(())
}

fn the_widest_requests_are_sent_and_wider_ones_refused(lab: &Lab) -> Outcome {
    let cq = lab.cq(8);
    let small = || lab.worker.reliable(&cq).send_depth(4).receive_depth(1);
    let widest = |fits: &dyn Fn(usize) -> bool| {
        let sizes: Vec<usize> = (1..1100).collect();
        sizes.partition_point(|&size| fits(size))
    };
    let inline = widest(&|bytes| small().max_inline(bytes).build().is_ok());
    let gather = widest(&|pieces| small().max_gather(pieces).build().is_ok());
    assert!(inline >= 256 && gather >= 16, "{inline} and {gather}");
    assert_error(
        small().max_inline(inline + 1).build(),
        ErrorKind::Limit,
        &["max_inline"],
    );
    assert_error(
        small().max_gather(gather + 1).build(),
        ErrorKind::Limit,
        &["max_gather"],
    );

    let (mut a, _b) = lab.pair_with(|qp| qp.send_depth(4).max_inline(inline).max_gather(gather));
    let (pool, region) = (lab.pool(gather + 1, 1), lab.region(inline + 1));
    let remote = region.remote().start();
    for round in 0..8 {
        let data = pattern(round, inline + 1);
        let limit = inline as u32;
        assert_eq!(
            a.write(&data, remote, 0),
            Err(PostError::InlineTooLong { limit })
        );
        a.write(&data[1..], remote, 1)?;
        assert_eq!(a.done().id(), 1);
        assert_eq!(bytes_at(&region, 0, inline), data[1..]);

        let parts: Vec<&[u8]> = data[..=gather].chunks(1).collect();
        let mut refused = a.write(list_of(&pool, &parts), remote, 0).unwrap_err();
        let limit = gather as u32;
        assert_eq!(refused.error, PostError::TooManyPieces { limit });
        refused.payload.pop_front();
        a.write(refused.payload, remote, 2)?;
        assert_eq!(a.done().id(), 2);
        assert_eq!(bytes_at(&region, 0, gather), data[1..=gather]);
    }
    Ok(())
}
