//! Every RC operation and flag.

use crate::support::*;

on_both_paths!(
    a_send_arrives_whole_at_every_size,
    a_send_carries_its_immediate,
    an_empty_send_needs_no_memory_at_either_end,
    a_write_changes_only_its_range,
    a_write_with_immediate_takes_a_receive,
    a_read_fetches_as_much_as_its_buffer_is_long,
    empty_writes_and_reads_complete,
    fetch_add_gives_the_old_word_in_host_order,
    compare_swap_stores_only_on_a_match,
    a_fenced_send_carries_what_the_read_before_it_fetched,
    only_signaled_or_owning_requests_complete,
    ids_keep_all_their_bits,
    sends_and_receives_can_complete_on_different_queues,
    a_send_waits_for_a_late_receive,
    slices_of_a_region_serve_as_source_and_sink,
    a_queue_pair_can_talk_to_itself,
);
on_direct_path!(a_nop_completes_in_its_turn);
on_verbs_path!(a_nop_is_refused_by_name);
on_any_path!(the_two_paths_talk_to_each_other);

/// Around the sizes that a device may put in the CQE, around an MTU, and over many packets.
const SIZES: [usize; 11] = [1, 8, 32, 33, 64, 65, 1023, 1024, 4096, 4097, 40_000];

fn a_send_arrives_whole_at_every_size(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(2, 40_000));
    for (id, len) in (0..).zip(SIZES) {
        let message = pattern(id, len);
        b.receive(pool.take()?, 100 + id)?;
        a.send(pool.copy_of(&message)?, id)?;

        let got = b.done();
        assert_eq!((got.id(), got.qp()), (100 + id, b.number()));
        assert_eq!(got.operation(), Operation::Receive);
        assert_eq!((got.received_len(), got.immediate()), (Some(len), None));
        assert_eq!((got.timestamp(), got.sender()), (None, None));
        assert_eq!(*got.received().unwrap(), *message);

        let sent = a.done();
        assert_eq!((sent.id(), sent.qp()), (id, a.number()));
        assert_eq!(sent.operation(), Operation::Send);
        assert_eq!((sent.received_len(), sent.fetched()), (None, None));
        assert_eq!(*sent.into_buffer().unwrap(), *message);
    }
    Ok(())
}

fn a_send_carries_its_immediate(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(2, 64));
    for value in [0, 0x0102_0304, u32::MAX] {
        b.receive(pool.take()?, 0)?;
        a.post(Request::send(pool.copy_of(b"data")?).immediate(value))?;
        let got = b.done();
        assert_eq!(got.immediate(), Some(value));
        assert_eq!(got.invalidated_key(), None);
        assert_eq!(*got.received().unwrap(), *b"data");
        let sent = a.done();
        assert_eq!(
            (sent.operation(), sent.immediate()),
            (Operation::Send, None)
        );
    }
    Ok(())
}

fn an_empty_send_needs_no_memory_at_either_end(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(2, 64));
    b.receive((), 1)?;
    b.receive((), 2)?;
    b.receive(pool.copy_of(b"stale")?, 3)?;
    a.post(Request::send(()).immediate(9))?;
    // A length of zero in a data segment would mean 2 GiB.
    a.send(pool.take()?, 0)?;
    a.send_inline(b"")?;
    for (id, immediate) in [(1, Some(9)), (2, None)] {
        let got = b.done();
        assert_eq!((got.id(), got.immediate()), (id, immediate));
        assert_eq!(got.received_len(), Some(0));
        assert!(got.received().is_none());
    }
    assert!(b.message().is_empty());
    Ok(())
}

fn a_write_changes_only_its_range(lab: &Lab) -> Outcome {
    let ((mut a, b), pool) = (lab.pair(), lab.pool(1, 40_000));
    for (id, len) in (0..).zip(SIZES) {
        let (region, data) = (lab.region(len + 6), pattern(id, len));
        a.write(
            pool.copy_of(&data)?,
            region.remote().at(3, len).unwrap(),
            id,
        )?;
        let done = a.done();
        assert_eq!((done.id(), done.operation()), (id, Operation::Write));
        let expected = [&[0; 3], &data[..], &[0; 3]].concat();
        assert_eq!(bytes_at(&region, 0, len + 6), expected);
    }
    assert_eq!(b.cq.poll().count(), 0);
    Ok(())
}

fn a_write_with_immediate_takes_a_receive(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool, region) = (lab.pair(), lab.pool(2, 300), lab.region(300));
    let data = pattern(1, 300);
    b.receive(pool.take()?, 5)?;
    let write = Request::write(pool.copy_of(&data)?, region.remote().start());
    a.post(write.immediate(0xa1b2_c3d4).solicited())?;
    let got = b.done();
    assert_eq!((got.id(), got.operation()), (5, Operation::ReceiveWrite));
    assert_eq!(got.immediate(), Some(0xa1b2_c3d4));
    assert_eq!(got.received_len(), Some(300));
    assert_eq!(bytes_at(&region, 0, 300), data);
    assert!(got.received().unwrap().is_empty());
    assert_eq!(a.done().operation(), Operation::Write);
    Ok(())
}

fn a_read_fetches_as_much_as_its_buffer_is_long(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool) = (lab.pair(), lab.pool(1, 50_000));
    let mut source = Region::<RemoteRead>::new(&lab.device, 50_000)?;
    source.copy_from_slice(&pattern(7, 50_000));
    for (offset, len) in SIZES.into_iter().enumerate() {
        let remote = source.remote().at(offset, len).unwrap();
        a.read(pool.take_len(len)?, remote, 3)?;
        let done = a.done();
        assert_eq!((done.id(), done.operation()), (3, Operation::Read));
        assert_eq!(*done.into_buffer().unwrap(), source[offset..][..len]);
    }
    Ok(())
}

fn empty_writes_and_reads_complete(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(2, 64), lab.region(64));
    let remote = region.remote().start();
    a.write((), remote, 1)?;
    a.write(pool.take()?, remote, 2)?;
    a.read((), remote, 3)?;
    a.read(pool.take()?, remote, 4)?;
    assert_eq!(a.ids(4), [1, 2, 3, 4]);
    assert_eq!(bytes_at(&region, 0, 64), [0; 64]);
    Ok(())
}

fn fetch_add_gives_the_old_word_in_host_order(lab: &Lab) -> Outcome {
    const START: u64 = 0x0102_0304_0506_0708;
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(2, 64), lab.region(16));
    let word = region.remote().at(8, 8).unwrap();
    region.write(8, &START.to_ne_bytes())?;
    a.fetch_add(pool.take()?, word, 1, 7)?;
    let done = a.done();
    assert_eq!((done.id(), done.operation()), (7, Operation::FetchAdd));
    assert_eq!(done.fetched(), Some(START));
    assert_eq!(*done.into_buffer().unwrap(), START.to_ne_bytes());
    assert_eq!(word_at(&region, 1), 0x0102_0304_0506_0709);

    // The first of a batch has no CQE of its own. The second takes one away, by wrapping.
    let mut batch = a.batch();
    batch.fetch_add(pool.take()?, word, 0x100, 8)?;
    batch.fetch_add(pool.take()?, word, u64::MAX, 9)?;
    batch.ring();
    assert_eq!(a.done().fetched(), Some(START + 1));
    assert_eq!(a.done().fetched(), Some(START + 0x101));
    assert_eq!(
        [word_at(&region, 0), word_at(&region, 1)],
        [0, START + 0x100]
    );
    Ok(())
}

fn compare_swap_stores_only_on_a_match(lab: &Lab) -> Outcome {
    const NEW: u64 = 0x1122_3344_5566_7788;
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(1, 8), lab.region(8));
    region.write(0, &5u64.to_ne_bytes())?;
    for (expected, after) in [(4, 5), (5, NEW)] {
        a.compare_swap(pool.take()?, region.remote().start(), expected, NEW, 0)?;
        let done = a.done();
        assert_eq!(done.operation(), Operation::CompareSwap);
        assert_eq!((done.fetched(), word_at(&region, 0)), (Some(5), after));
    }
    Ok(())
}

fn a_fenced_send_carries_what_the_read_before_it_fetched(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(1, 9000));
    let (source, staging, data) = (lab.region(9000), lab.region(9000), pattern(2, 9000));
    source.write(0, &data)?;
    b.receive(pool.take()?, 0)?;
    let mut batch = a.batch();
    batch.read(staging.slice(0..9000)?, source.remote().start(), 1)?;
    batch.post(Request::send(staging.slice(0..9000)?).fence().id(2))?;
    batch.ring();
    assert_eq!(*b.message(), *data);
    assert_eq!(a.ids(2), [1, 2]);
    Ok(())
}

fn only_signaled_or_owning_requests_complete(lab: &Lab) -> Outcome {
    let ((mut a, _b), pool, region) = (lab.pair(), lab.pool(1, 8), lab.region(8));
    let remote = region.remote().start();
    a.post(Request::write(b"a", remote).id(1))?;
    a.post(Request::write(b"b", remote).id(2).signaled())?;
    a.post(Request::write(pool.copy_of(b"c")?, remote).id(3))?;
    a.write(b"d", remote, 4)?;
    a.write_inline(b"e", remote)?;
    let ids: Vec<u64> = a.drain().iter().map(Completion::id).collect();
    assert_eq!(ids, [2, 3, 4]);
    assert_eq!(bytes_at(&region, 0, 1), b"e");
    Ok(())
}

fn ids_keep_all_their_bits(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair();
    let ids = [0, u64::MAX, 1 << 63, 0x0123_4567_89ab_cdef, 7, 7];
    for id in ids {
        b.receive((), id)?;
        a.send((), id)?;
    }
    assert_eq!(a.ids(ids.len()), ids);
    assert_eq!(b.ids(ids.len()), ids);
    Ok(())
}

fn sends_and_receives_can_complete_on_different_queues(lab: &Lab) -> Outcome {
    let receives = lab.cq(8);
    let (mut a, mut b) = (lab.end(|qp| qp.receive_cq(&receives)), lab.end(|qp| qp));
    connect(&mut a, &mut b);
    a.receive((), 1)?;
    b.receive((), 2)?;
    a.send((), 3)?;
    b.send((), 4)?;
    assert_eq!((lab.done(&receives).id(), a.done().id()), (1, 3));
    assert_eq!(a.cq.poll().count() + receives.poll().count(), 0);
    Ok(())
}

fn a_send_waits_for_a_late_receive(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(1, 8));
    a.send(b"early", 1)?;
    std::thread::sleep(std::time::Duration::from_millis(20));
    assert_eq!(a.cq.poll().count(), 0);
    b.receive(pool.take()?, 0)?;
    assert_eq!(*b.message(), *b"early");
    assert_eq!(a.done().id(), 1);
    Ok(())
}

fn slices_of_a_region_serve_as_source_and_sink(lab: &Lab) -> Outcome {
    let ((mut a, mut b), region, data) = (lab.pair(), lab.region(1024), pattern(3, 100));
    region.write(1, &data)?;
    b.receive(region.slice(201..400)?, 0)?;
    a.send(region.slice(1..101)?, 1)?;
    a.write(
        region.slice(1..101)?,
        region.remote().start().offset(401),
        2,
    )?;
    a.read(
        region.slice(601..701)?,
        region.remote().start().offset(1),
        3,
    )?;
    a.fetch_add(
        region.slice(800..808)?,
        region.remote().start().offset(8),
        0,
        4,
    )?;
    assert_eq!(b.done().received_len(), Some(100));
    assert_eq!(a.ids(4), [1, 2, 3, 4]);
    for offset in [201, 401, 601] {
        assert_eq!(bytes_at(&region, offset, 100), data, "at {offset}");
    }
    assert_eq!(bytes_at(&region, 800, 8), data[7..15]);
    Ok(())
}

fn a_queue_pair_can_talk_to_itself(lab: &Lab) -> Outcome {
    let (mut alone, pool) = (lab.end(|qp| qp), lab.pool(1, 8));
    let own = alone.endpoint();
    alone.connect(&own)?;
    alone.receive(pool.take()?, 0)?;
    alone.send_inline(b"echo")?;
    assert_eq!(*alone.message(), *b"echo");
    Ok(())
}

fn a_nop_completes_in_its_turn(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (lab.pair(), lab.region(8));
    a.write(b"first", region.remote().start(), 1)?;
    a.post(Request::nop().id(2))?;
    a.post(Request::nop().id(3).fence().signaled())?;
    assert_eq!(a.done().id(), 1);
    let done = a.done();
    assert_eq!((done.id(), done.operation()), (3, Operation::Nop));
    Ok(())
}

fn a_nop_is_refused_by_name(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair();
    lab.assert_carries(&mut a, &mut b);
    let alone = a.post(Request::nop()).unwrap_err();
    let batched = a.batch().post(Request::nop()).unwrap_err();
    assert_eq!([alone, batched], [PostError::DirectPathOnly; 2]);
    assert_says(&alone, &["verbs has no form", "direct path"]);
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

fn the_two_paths_talk_to_each_other(lab: &Lab) -> Outcome {
    let other = Worker::builder(&lab.device).path(Path::Verbs).build()?;
    assert!(matches!(
        other.fallback_reason(),
        Some(FallbackReason::Requested)
    ));
    let (cq, pool) = (other.completion_queue(8)?, lab.pool(2, 8));
    let (mut a, mut b) = (lab.end(|qp| qp), other.reliable(&cq).build()?);
    connect(&mut a, &mut b);
    a.receive(pool.take()?, 0)?;
    b.receive(pool.take()?, 0)?;
    a.send_inline(b"there")?;
    b.send_inline(b"back")?;
    assert_eq!(*lab.done(&cq).received().unwrap(), *b"there");
    assert_eq!(*a.message(), *b"back");
    Ok(())
}
