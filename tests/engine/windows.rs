//! Memory windows.

use crate::support::*;

on_both_paths!(
    a_type_1_window_grants_its_range_until_it_is_invalidated,
    a_type_2_window_grants_its_range_until_it_is_invalidated,
    a_type_1_window_is_bound_anew_under_another_key,
    a_window_grants_no_more_than_its_range_and_rights,
    the_peer_invalidates_a_window_with_a_send,
    a_window_that_is_still_bound_cannot_be_bound,
    dropping_a_window_takes_it_back,
    binds_survive_starting_in_every_slot,
    a_bad_bind_is_refused_and_keeps_the_key,
);

const READ_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

fn windowed(lab: &Lab, kind: WindowKind) -> Outcome<(Region<Windowed>, Window)> {
    let region = Region::<Windowed>::new(&lab.device, 4096)?;
    let window = region.window(kind)?;
    assert_eq!(window.kind(), kind);
    Ok((region, window))
}

#[track_caller]
fn assert_denied(peer: &mut End<'_>, place: RemoteAddress) {
    peer.write_inline(b"no", place).unwrap();
    assert_eq!(peer.failed().status(), Status::RemoteAccess);
}

fn assert_grants_until_invalidated(lab: &Lab, kind: WindowKind) -> Outcome {
    let ((mut owner, mut peer), pool) = (lab.pair(), lab.pool(1, 64));
    let (region, mut window) = windowed(lab, kind)?;
    peer.receive(pool.take()?, 0)?;
    // The key goes out at once: the send must wait for the bind.
    let granted = owner.bind(&mut window, 100..108, READ_WRITE, 1)?;
    owner.send_inline(&granted.to_bytes())?;
    let told = RemoteRegion::from_bytes(&peer.message())?;
    assert_eq!((told.len(), told.start().key()), (8, window.key()));
    peer.write_inline(b"granted!", told.start())?;
    peer.read(pool.take_len(8)?, told.start(), 0)?;
    assert_eq!(*peer.done().into_buffer().unwrap(), *b"granted!");

    owner.invalidate(&mut window, 2)?;
    for expected in [(1, Operation::Bind), (2, Operation::Invalidate)] {
        let done = owner.done();
        assert_eq!((done.id(), done.operation()), expected);
    }
    assert_denied(&mut peer, told.start());
    assert_eq!(bytes_at(&region, 99, 10), b"\0granted!\0");
    Ok(())
}

fn a_type_1_window_grants_its_range_until_it_is_invalidated(lab: &Lab) -> Outcome {
    assert_grants_until_invalidated(lab, WindowKind::Type1)
}

fn a_type_2_window_grants_its_range_until_it_is_invalidated(lab: &Lab) -> Outcome {
    assert_grants_until_invalidated(lab, WindowKind::Type2)
}

fn a_type_1_window_is_bound_anew_under_another_key(lab: &Lab) -> Outcome {
    let ((mut owner, _), (mut peer, _other)) = (lab.pair(), lab.pair());
    let (region, mut window) = windowed(lab, WindowKind::Type1)?;
    let old = owner.bind(&mut window, 0..8, READ_WRITE, 1)?;
    let new = owner.bind(&mut window, 0..8, READ_WRITE, 2)?;
    assert_eq!(owner.ids(2), [1, 2]);
    // It serves every queue pair of the domain, and not only the one that bound it.
    peer.write(b"new", new.start(), 0)?;
    peer.done();
    assert_denied(&mut peer, old.start());
    assert_eq!(bytes_at(&region, 0, 3), b"new");
    Ok(())
}

fn a_window_grants_no_more_than_its_range_and_rights(lab: &Lab) -> Outcome {
    for (access, offset) in [(READ_WRITE, 7), (Access::REMOTE_READ, 0)] {
        let (mut owner, mut peer) = lab.pair();
        let (region, mut window) = windowed(lab, WindowKind::Type2)?;
        let granted = owner.bind(&mut window, 8..16, access, 0)?;
        owner.done();
        assert_denied(&mut peer, granted.start().offset(offset));
        assert_eq!(bytes_at(&region, 0, 24), [0; 24]);
    }
    Ok(())
}

fn the_peer_invalidates_a_window_with_a_send(lab: &Lab) -> Outcome {
    let ((mut owner, mut peer), pool) = (lab.pair(), lab.pool(1, 8));
    let (region, mut window) = windowed(lab, WindowKind::Type2)?;
    let mut place = None;
    for round in 1..=3 {
        let granted = owner
            .bind(&mut window, 0..8, READ_WRITE | Access::REMOTE_ATOMIC, 0)?
            .start();
        owner.done();
        owner.receive(pool.take()?, 0)?;
        peer.fetch_add(region.slice(8..16)?, granted, 1, 0)?;
        peer.post(
            Request::send_and_invalidate(b"done", granted.key())
                .fence()
                .signaled(),
        )?;
        let got = owner.done();
        assert_eq!(
            (got.invalidated_key(), got.immediate()),
            (Some(granted.key()), None)
        );
        assert_eq!(*got.received().unwrap(), *b"done");
        assert_eq!(word_at(&region, 0), round);
        assert_eq!(
            [peer.done().operation(), peer.done().operation()],
            [Operation::FetchAdd, Operation::Send]
        );
        place = Some(granted);
    }
    assert_denied(&mut peer, place.unwrap());
    Ok(())
}

fn a_window_that_is_still_bound_cannot_be_bound(lab: &Lab) -> Outcome {
    let ((mut owner, _peer), (_region, mut window)) =
        (lab.pair(), windowed(lab, WindowKind::Type2)?);
    owner.bind(&mut window, 0..8, READ_WRITE, 1)?;
    owner.bind(&mut window, 8..16, READ_WRITE, 2)?;
    assert_eq!(owner.done().id(), 1);
    let failed = owner.failed();
    assert_eq!(
        (failed.operation(), failed.status()),
        (Operation::Bind, Status::WindowBind)
    );
    assert_says(&failed, &["id 2", "still bound"]);
    Ok(())
}

fn dropping_a_window_takes_it_back(lab: &Lab) -> Outcome {
    let ((mut owner, mut peer), (region, mut window)) =
        (lab.pair(), windowed(lab, WindowKind::Type2)?);
    let granted = owner.bind(&mut window, 0..8, READ_WRITE, 0)?;
    owner.done();
    drop(region);
    peer.write(b"yes", granted.start(), 0)?;
    peer.done();
    drop(window);
    assert_denied(&mut peer, granted.start());
    Ok(())
}

/// A bind takes three blocks and an invalidation two, so that a round is odd. The key's low byte
/// wraps on the way.
fn binds_survive_starting_in_every_slot(lab: &Lab) -> Outcome {
    let (mut owner, mut peer) = lab.pair_with(|qp| qp.send_depth(4));
    let (region, mut window) = windowed(lab, WindowKind::Type2)?;
    for word in 0..260 {
        let granted = owner.bind(&mut window, 8 * word..8 * word + 8, READ_WRITE, 0)?;
        owner.done();
        peer.write(&(word as u64 + 1).to_ne_bytes(), granted.start(), 0)?;
        peer.done();
        owner.invalidate(&mut window, 0)?;
        owner.done();
        assert_eq!(word_at(&region, word), word as u64 + 1);
    }
    Ok(())
}

fn a_bad_bind_is_refused_and_keeps_the_key(lab: &Lab) -> Outcome {
    let ((mut owner, _peer), (_region, mut window)) =
        (lab.pair(), windowed(lab, WindowKind::Type2)?);
    let key = window.key();
    for (start, end) in [(8, 8), (9, 8), (4090, 4097), (0, usize::MAX)] {
        assert_eq!(
            owner.bind(&mut window, start..end, READ_WRITE, 0),
            Err(PostError::WindowRange)
        );
    }
    let unconnected = lab.end(|qp| qp).bind(&mut window, 0..8, READ_WRITE, 0);
    assert_eq!(
        (unconnected, window.key()),
        (Err(PostError::NotConnected), key)
    );
    let foreign = Region::<Windowed>::new(&ProtectionDomain::new(&lab.device)?, 8)?;
    let bound = owner.bind(&mut foreign.window(WindowKind::Type2)?, 0..8, READ_WRITE, 0);
    assert_eq!(bound, Err(PostError::ForeignHandle));
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(
        the_request_after_a_bind_waits_for_it on stepped(),
        a_type_2_window_serves_only_the_queue_pair_that_bound_it on stepped(),
        a_window_works_on_an_unreliable_connection on stepped(),
    );

    fn the_request_after_a_bind_waits_for_it(lab: &Lab) -> Outcome {
        const SMALL_FENCE: u8 = 0x20;
        let ((mut owner, _peer), scratch) = (lab.pair(), lab.region(8));
        let (_region, mut window) = windowed(lab, WindowKind::Type2)?;
        lab.nic().set_recording(true);
        owner.write_word(1, scratch.remote().start())?;
        owner.bind(&mut window, 0..8, READ_WRITE, 0)?;
        lab.settle();
        owner.write_word(2, scratch.remote().start())?;
        owner.write_word(3, scratch.remote().start())?;
        lab.settle();
        let wqes = lab.nic().take_send_wqes(owner.number().get());
        let fences: Vec<u8> = wqes.iter().map(|wqe| wqe[11] & 0xe0).collect();
        assert_eq!(fences, [0, 0, SMALL_FENCE, 0]);
        Ok(())
    }

    fn a_type_2_window_serves_only_the_queue_pair_that_bound_it(lab: &Lab) -> Outcome {
        let ((mut owner, _peer), (mut stranger, _other)) = (lab.pair(), lab.pair());
        let (_region, mut window) = windowed(lab, WindowKind::Type2)?;
        let granted = owner.bind(&mut window, 0..8, READ_WRITE, 0)?;
        owner.done();
        assert_denied(&mut stranger, granted.start());
        Ok(())
    }

    fn a_window_works_on_an_unreliable_connection(lab: &Lab) -> Outcome {
        let end = || {
            lab.end_on(lab.cq(8), Worker::unreliable, |qp| {
                qp.send_depth(1).max_inline(8)
            })
        };
        let (mut owner, mut peer, (region, mut window)) =
            (end(), end(), windowed(lab, WindowKind::Type2)?);
        connect(&mut owner, &mut peer);
        for value in 1..10 {
            let granted = owner.bind(&mut window, 0..8, Access::REMOTE_WRITE, 0)?;
            owner.done();
            peer.write_word(value, granted.start())?;
            peer.drain();
            owner.invalidate(&mut window, 0)?;
            owner.done();
            peer.write_word(0, granted.start())?;
            peer.drain();
            assert_eq!(word_at(&region, 0), value);
        }
        Ok(())
    }
}
