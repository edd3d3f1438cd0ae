//! The `unsafe` tier: memory that the caller manages.

#![allow(unsafe_code)]

use std::cell::Cell;

use crate::support::*;

on_both_paths!(
    every_operation_works_on_the_callers_memory,
    raw_lists_gather_and_scatter,
    an_id_is_never_taken_for_a_buffer,
    small_payloads_reach_a_zero_based_region,
    a_wrong_local_key_fails_the_request,
    a_registration_can_move_to_other_memory,
);
on_any_path!(a_registration_refuses_what_makes_no_sense);

const ALL: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

#[repr(align(4096))]
struct Page([Cell<u8>; 4096]);

/// A registered page. Tests declare it before their queue pairs, so that it outlives them.
struct Own {
    registration: Registration,
    page: Box<Page>,
}

impl Page {
    fn new() -> Box<Self> {
        Box::new(Self([const { Cell::new(0) }; 4096]))
    }

    fn start(&self) -> *mut u8 {
        self.0.as_ptr().cast_mut().cast()
    }
}

impl Own {
    fn new(lab: &Lab, access: Access) -> Outcome<Self> {
        let page = Page::new();
        // SAFETY: the page is dropped after the registration, and is reached only through cells.
        let registration = unsafe { Registration::new(&lab.device, page.start(), 4096, access) }?;
        Ok(Self { registration, page })
    }

    fn sge(&self, offset: usize, len: usize) -> Sge {
        self.registration.sge(offset, len).unwrap()
    }

    fn set(&self, offset: usize, bytes: &[u8]) {
        let cells = &self.page.0[offset..];
        cells
            .iter()
            .zip(bytes)
            .for_each(|(cell, &byte)| cell.set(byte));
    }

    fn get(&self, offset: usize, len: usize) -> Vec<u8> {
        self.page.0[offset..][..len].iter().map(Cell::get).collect()
    }
}

fn every_operation_works_on_the_callers_memory(lab: &Lab) -> Outcome {
    let (own, data) = (Own::new(lab, ALL)?, pattern(1, 100));
    let ((mut a, mut b), remote) = (lab.pair(), own.registration.remote().start());
    own.set(0, &data);
    // SAFETY: the page outlives the queue pairs, and is read only once all has completed.
    unsafe {
        b.receive_raw(own.sge(200, 100), 1)?;
        a.post_raw(Request::send(own.sge(0, 100)).id(2))?;
        let mut batch = a.batch();
        batch.post_raw(Request::write(own.sge(0, 100), remote.offset(400)).id(3))?;
        batch.post_raw(Request::read(own.sge(600, 100), remote).id(4).signaled())?;
        batch.post_raw(Request::fetch_add(own.sge(800, 8), remote.offset(1000), 5))?;
        batch.post_raw(Request::compare_swap(
            own.sge(808, 8),
            remote.offset(1000),
            5,
            6,
        ))?;
    }
    let ids: Vec<u64> = a.drain().iter().map(Completion::id).collect();
    assert_eq!(ids, [4]);
    assert_eq!(b.done().received_len(), Some(100));
    for offset in [200, 400, 600] {
        assert_eq!(own.get(offset, 100), data, "at {offset}");
    }
    assert_eq!(own.get(808, 8), 5u64.to_ne_bytes());
    assert_eq!(own.get(1000, 8), 6u64.to_ne_bytes());
    Ok(())
}

fn raw_lists_gather_and_scatter(lab: &Lab) -> Outcome {
    let own = Own::new(lab, ALL)?;
    let (mut a, mut b) = lab.pair_with(|qp| qp.max_gather(2).max_scatter(2));
    own.set(0, b"worldhello ");
    let from = [own.sge(5, 6), own.sge(0, 0), own.sge(0, 5)];
    // SAFETY: the page outlives the queue pairs, and is read only once the receive has completed.
    unsafe {
        b.receive_raw(&[own.sge(100, 4), own.sge(0, 0), own.sge(200, 50)], 0)?;
        a.post_raw(Request::send(&from[..]))?;
    }
    assert_eq!(b.done().received_len(), Some(11));
    assert_eq!(own.get(100, 5), b"hell\0");
    assert_eq!(own.get(200, 8), b"o world\0");
    Ok(())
}

fn an_id_is_never_taken_for_a_buffer(lab: &Lab) -> Outcome {
    let (own, pool) = (Own::new(lab, ALL)?, lab.pool(1, 8));
    let ((mut a, mut b), buffer) = (lab.pair(), pool.take()?);
    for id in [buffer.as_ptr().addr() as u64, 1, 8, u64::MAX] {
        // SAFETY: the page outlives the queue pairs, and nothing reads it.
        unsafe {
            b.receive_raw(own.sge(8, 8), id)?;
            a.post_raw(Request::send(own.sge(0, 8)).id(id).signaled())?;
        }
        for done in [a.done(), b.done()] {
            assert_eq!(done.id(), id);
            assert!(done.into_buffer().is_none());
        }
    }
    assert_eq!(free_buffers(&pool), 0);
    Ok(())
}

/// Its addresses are offsets, so a payload that came inside the CQE could not be copied to them.
fn small_payloads_reach_a_zero_based_region(lab: &Lab) -> Outcome {
    let own = Own::new(lab, Access::LOCAL_WRITE | Access::ZERO_BASED)?;
    let (source, (mut a, mut b)) = (lab.region(65), lab.pair());
    assert_eq!(own.sge(16, 1).address(), Address::new(16));
    for len in [1, 32, 33, 64, 65] {
        let data = pattern(len as u64, len);
        source.write(0, &data)?;
        // SAFETY: the page outlives the queue pairs, and is read only once both have completed.
        unsafe {
            b.receive_raw(own.sge(16, 100), 0)?;
            a.post_raw(Request::read(own.sge(200, len), source.remote().start()))?;
        }
        a.send(source.slice(0..len)?, 0)?;
        a.done();
        assert_eq!(b.done().received_len(), Some(len));
        assert_eq!([own.get(16, len), own.get(200, len)], [&data[..]; 2]);
    }
    Ok(())
}

fn a_wrong_local_key_fails_the_request(lab: &Lab) -> Outcome {
    let own = Own::new(lab, ALL)?;
    let (mut a, _b) = lab.pair();
    let key = LocalKey::new(own.registration.local_key().get() ^ 0x55);
    let piece = Sge::new(own.sge(0, 8).address(), 8, key);
    // SAFETY: the device only reads, and finds no region under this key.
    unsafe { a.post_raw(Request::write(piece, own.registration.remote().start()).id(6)) }?;
    let failed = a.failed();
    assert_eq!((failed.id(), failed.status()), (6, Status::LocalProtection));
    assert_says(&failed, &["local key is wrong"]);
    Ok(())
}

fn a_registration_can_move_to_other_memory(lab: &Lab) -> Outcome {
    let (second, mut own) = (Page::new(), Own::new(lab, Access::LOCAL_WRITE)?);
    let (mut a, _b) = lab.pair();
    // SAFETY: the second page outlives the registration too, and no request is under way.
    unsafe {
        own.registration
            .reregister(Some((second.start(), 100)), ALL)
    }?;
    let remote = own.registration.remote();
    assert_eq!((remote.len(), own.registration.access()), (100, ALL));
    a.write(b"!", remote.start().offset(99), 0)?;
    a.done();
    assert_eq!((second.0[99].get(), own.get(99, 1)), (b'!', vec![0]));
    Ok(())
}

fn a_registration_refuses_what_makes_no_sense(lab: &Lab) -> Outcome {
    let own = Own::new(lab, ALL)?;
    // SAFETY: none of these registrations outlives the page.
    let register =
        |len, access| unsafe { Registration::new(&lab.device, own.page.start(), len, access) };
    assert_error(register(0, ALL), ErrorKind::InvalidInput, &["size is 0"]);
    assert_error(
        register(8, Access::REMOTE_WRITE),
        ErrorKind::InvalidInput,
        &["LOCAL_WRITE"],
    );
    assert!(own.registration.sge(4096, 0).is_some());
    for (offset, len) in [(4096, 1), (0, 4097), (usize::MAX, 2), (1, usize::MAX)] {
        assert!(own.registration.sge(offset, len).is_none());
    }
    Ok(())
}
