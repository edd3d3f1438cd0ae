//! Buffer pools, buffers, and the CPU's view of regions.

use std::io::Write;
use std::sync::mpsc;
use std::thread;

use crate::support::*;

on_any_path!(
    a_pool_gives_each_buffer_once_aligned_and_apart,
    a_buffer_never_grows_past_its_capacity,
    a_list_keeps_its_order_and_returns_its_buffers,
    buffers_return_from_other_threads,
    buffers_outlive_their_pool,
    a_region_is_copied_exactly_at_any_offset,
    a_region_refuses_ranges_outside_it,
    impossible_sizes_are_refused,
);
on_both_paths!(pools_carry_traffic_with_any_choice_of_pages);

fn a_pool_gives_each_buffer_once_aligned_and_apart(lab: &Lab) -> Outcome {
    let pool = lab.pool(10, 100);
    assert_eq!((pool.buffer_count(), pool.buffer_capacity()), (10, 100));
    let buffers: Vec<Buffer> = (0..10).map(|n| pool.copy_of(&[n; 100]).unwrap()).collect();
    let empty = pool.take().unwrap_err();
    assert_eq!(empty, BufferError::PoolEmpty);
    assert_says(&empty, &["in use", "larger"]);
    for (n, buffer) in (0..).zip(&buffers) {
        assert_eq!(
            (&buffer[..], buffer.as_ptr().addr() % 64),
            (&[n; 100][..], 0)
        );
    }
    drop(buffers);
    assert!(pool.take()?.is_empty());
    assert_all_returned(&pool);
    Ok(())
}

fn a_buffer_never_grows_past_its_capacity(lab: &Lab) -> Outcome {
    let pool = lab.pool(1, 10);
    let too_long = |len| BufferError::TooLong { len, capacity: 10 };
    assert_eq!(pool.take_len(11).unwrap_err(), too_long(11));
    assert_eq!(pool.copy_of(&[0; 12]).unwrap_err(), too_long(12));
    let mut buffer = pool.copy_of(b"abcdef")?;
    assert_eq!(buffer.extend_from_slice(b"ghijk"), Err(too_long(11)));
    assert_eq!(buffer.set_len(usize::MAX), Err(too_long(usize::MAX)));
    assert_eq!(*buffer, *b"abcdef");
    assert_eq!(buffer.write(b"ghijk")?, 4);
    assert!(buffer.write_all(b"l").is_err());
    assert_eq!(*buffer, *b"abcdefghij");
    buffer.clear();
    assert_eq!((buffer.len(), buffer.capacity()), (0, 10));
    Ok(())
}

fn a_list_keeps_its_order_and_returns_its_buffers(lab: &Lab) -> Outcome {
    let pool = lab.pool(10_000, 1);
    let mut list: BufferList = (0..9_999u32)
        .map(|n| pool.copy_of(&[n as u8]).unwrap())
        .collect();
    list.push(pool.copy_of(b"z")?);
    assert_eq!((list.len(), list.iter().last()), (10_000, Some(&b"z"[..])));
    assert_eq!(*list.pop_front().unwrap(), [0]);
    assert_eq!(*list.pop_front().unwrap(), [1]);
    drop(list);
    assert_all_returned(&pool);
    Ok(())
}

fn buffers_return_from_other_threads(lab: &Lab) -> Outcome {
    let pool = lab.pool(64, 8);
    thread::scope(|scope| {
        let outlets = [(); 2].map(|()| {
            let (outlet, inlet) = mpsc::channel::<(u64, Frozen)>();
            scope.spawn(move || {
                for (n, frozen) in inlet {
                    assert_eq!(*frozen, n.to_le_bytes());
                }
            });
            outlet
        });
        for n in 0..10_000u64 {
            let frozen = lab
                .until("a buffer", || pool.copy_of(&n.to_le_bytes()).ok())
                .freeze();
            for outlet in &outlets {
                outlet.send((n, frozen.clone())).unwrap();
            }
        }
    });
    assert_all_returned(&pool);
    Ok(())
}

fn buffers_outlive_their_pool(lab: &Lab) -> Outcome {
    let pool = lab.pool(3, 8);
    let (mut near, far) = (pool.take()?, pool.copy_of(b"far")?);
    thread::spawn(move || drop(pool)).join().unwrap();
    near.extend_from_slice(b"near")?;
    assert_eq!(thread::spawn(move || far.to_vec()).join().unwrap(), b"far");
    assert_eq!(*near, *b"near");
    Ok(())
}

fn a_region_is_copied_exactly_at_any_offset(lab: &Lab) -> Outcome {
    let (region, mut model) = (lab.region(37), [0; 37]);
    assert_eq!((region.len(), region.words().len()), (37, 4));
    for offset in 0..=37 {
        for len in 0..=37 - offset {
            let data = pattern((offset * 100 + len) as u64, len);
            region.write(offset, &data)?;
            model[offset..][..len].copy_from_slice(&data);
            assert_eq!(bytes_at(&region, offset, len), data);
            assert_eq!(bytes_at(&region, 0, 37), model);
        }
    }
    Ok(())
}

fn a_region_refuses_ranges_outside_it(lab: &Lab) -> Outcome {
    let (region, invalid) = (lab.region(16), ErrorKind::InvalidInput);
    assert_error(
        region.write(9, &[0; 8]),
        invalid,
        &["8 bytes at offset 9", "16 bytes"],
    );
    assert_error(region.read(usize::MAX, &mut [0; 2]), invalid, &["outside"]);
    assert_error(region.slice(8..17), invalid, &["9 bytes at offset 8"]);
    assert_error(
        region.slice(std::ops::Range { start: 9, end: 8 }),
        invalid,
        &["backwards"],
    );
    let remote = region.remote();
    assert_eq!(remote.at(8, 8), Some(remote.start().offset(8)));
    assert_eq!([remote.at(9, 8), remote.at(usize::MAX, 2)], [None; 2]);
    Ok(())
}

fn impossible_sizes_are_refused(lab: &Lab) -> Outcome {
    let pool = |count, capacity| BufferPool::new(&lab.device, count, capacity);
    assert_error(
        pool(0, 8),
        ErrorKind::InvalidInput,
        &["number of buffers is 0"],
    );
    assert_error(pool(8, 0), ErrorKind::InvalidInput, &["capacity is 0"]);
    assert_error(
        pool(1, 1 << 31),
        ErrorKind::Limit,
        &["capacity", "2147483647"],
    );
    assert_error(
        pool(usize::MAX, 8),
        ErrorKind::Limit,
        &["number of buffers"],
    );
    assert_error(pool(1 << 31, 1 << 30), ErrorKind::Limit, &["size to pin"]);
    let region = |len| Region::<RemoteWrite>::new(&lab.device, len);
    assert_error(region(0), ErrorKind::InvalidInput, &["is 0"]);
    assert_error(region(usize::MAX), ErrorKind::Limit, &["size to pin"]);
    Ok(())
}

fn pools_carry_traffic_with_any_choice_of_pages(lab: &Lab) -> Outcome {
    let ((mut a, mut b), data) = (lab.pair(), pattern(1, 1 << 19));
    for huge in [true, false] {
        let options = MemoryOptions::new().huge_pages(huge);
        let pool = BufferPool::with_options(&lab.device, 2, 1 << 19, options)?;
        b.receive(pool.take()?, 0)?;
        a.send(pool.copy_of(&data)?, 0)?;
        assert!(*b.message() == *data);
        a.done();
    }
    Ok(())
}
