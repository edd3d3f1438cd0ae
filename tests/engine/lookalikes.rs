//! The look-alikes of verbs beside the native calls. `tests/reference` holds them to libmlx5.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

use libc::{EINVAL, ENOMEM};
use mlx5_reference::Kind;
use mlx5_reference::sys::*;

use crate::support::*;

on_both_paths!(
    a_list_stops_at_the_request_that_is_refused,
    both_kinds_of_call_share_a_queue,
    the_program_reads_the_channel_itself,
    failures_have_the_numbers_of_verbs,
);

/// Gives the code, and the position of the request that was refused.
fn post(qp: &QueuePair, list: &mut [ibv_send_wr]) -> (i32, Option<usize>) {
    let (first, mut refused) = (list.as_mut_ptr(), null_mut::<c_void>());
    // SAFETY: the links stay inside the list, and its payloads are inline.
    unsafe {
        (1..list.len()).for_each(|index| (*first.add(index - 1)).next = first.add(index));
        let code = interop::post_send(qp, first.cast(), &mut refused);
        (
            code,
            (code != 0).then(|| refused.cast::<ibv_send_wr>().offset_from(first) as usize),
        )
    }
}

fn post_empty_receive(qp: &QueuePair, id: u64) -> i32 {
    let mut receive = ibv_recv_wr {
        wr_id: id,
        ..Default::default()
    };
    // SAFETY: it names no memory.
    unsafe { interop::post_recv(qp, (&raw mut receive).cast::<c_void>(), &mut null_mut()) }
}

fn poll(cq: &CompletionQueue) -> Option<ibv_wc> {
    let mut done = ibv_wc::default();
    // SAFETY: there is room for one.
    (unsafe { interop::poll_cq(cq, 1, (&raw mut done).cast::<c_void>()) } == 1).then_some(done)
}

fn piece(bytes: &[u8]) -> ibv_sge {
    ibv_sge {
        addr: bytes.as_ptr() as u64,
        length: bytes.len() as u32,
        lkey: 0,
    }
}

fn write(id: u64, piece: &mut ibv_sge, to: RemoteAddress, flags: u32) -> ibv_send_wr {
    let mut request = ibv_send_wr {
        wr_id: id,
        sg_list: piece,
        num_sge: 1,
        opcode: IBV_WR_RDMA_WRITE,
        send_flags: IBV_SEND_INLINE | flags,
        ..Default::default()
    };
    (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (to.address().get(), to.key().get());
    request
}

fn a_list_stops_at_the_request_that_is_refused(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let (a, b) = (
        program.end::<Reliable>(Kind::Rc, false),
        program.end::<Reliable>(Kind::Rc, false),
    );
    let (region, mut word) = (
        Region::<RemoteWrite>::new(&program.domain, 4096)?,
        piece(b"12345678"),
    );
    let mut list = |count: usize| -> Vec<ibv_send_wr> {
        let flags = |id: usize| IBV_SEND_SIGNALED * u32::from(id % 2 == 1);
        (0..count)
            .map(|id| {
                write(
                    id as u64,
                    &mut word,
                    region.remote().at(8 * id, 8).unwrap(),
                    flags(id),
                )
            })
            .collect()
    };
    assert_eq!(post(&a.end, &mut list(2)), (EINVAL, Some(0)));
    assert_eq!(post_empty_receive(&a.end, 0), EINVAL);
    program.connect(&a.made, &b.made);

    let mut bad_opcode = list(4);
    bad_opcode[2].opcode = 99;
    assert_eq!(post(&a.end, &mut bad_opcode), (EINVAL, Some(2)));
    assert_eq!(lab.until("the second write", || poll(&a.end.cq)).wr_id, 1);
    assert_eq!(bytes_at(&region, 0, 17), b"1234567812345678\0");

    let depth = a.made.capacity().max_send_wr as usize;
    assert_eq!(post(&a.end, &mut list(depth + 3)), (ENOMEM, Some(depth)));
    for id in (1..depth as u64).step_by(2) {
        let done = lab.until("a write", || poll(&a.end.cq));
        assert_eq!(
            (done.wr_id, done.status, done.opcode),
            (id, IBV_WC_SUCCESS, IBV_WC_RDMA_WRITE)
        );
    }
    assert!(poll(&a.end.cq).is_none());

    let receives = a.made.capacity().max_recv_wr;
    assert!((0..receives).all(|id| post_empty_receive(&a.end, id.into()) == 0));
    assert_eq!(post_empty_receive(&a.end, 0), ENOMEM);
    Ok(())
}

/// Also over many laps of a small completion queue that only native polls read.
fn both_kinds_of_call_share_a_queue(lab: &Lab) -> Outcome {
    let mut random = fastrand::Rng::with_seed(8);
    let (mut a, mut b) = (
        lab.end_on(lab.cq(8), Worker::reliable, |qp| qp.send_depth(16)),
        lab.end(|qp| qp),
    );
    connect(&mut a, &mut b);
    let (region, pool, data) = (lab.region(64), lab.pool(8, 64), pattern(1, 60));
    let to = region.remote().start();
    for round in 0..600 {
        let (is_mixed, count) = (round >= 100, random.u64(1..=4));
        for id in 0..count {
            let mut piece = piece(&data[..random.usize(1..=60)]);
            match random.u8(..3) * u8::from(is_mixed) {
                0 => assert_eq!(
                    post(&a, &mut [write(id, &mut piece, to, IBV_SEND_SIGNALED)]),
                    (0, None)
                ),
                1 => a.write(pool.copy_of(&data)?, to, id)?,
                _ => {
                    let mut batch = a.batch();
                    batch.post(Request::write(&data[..], to).id(id).signaled())?;
                    batch.defer();
                    a.batch().ring();
                }
            }
        }
        for id in 0..count {
            let polled = match is_mixed && random.bool() {
                true => lab.until("a write", || poll(&a.cq)).wr_id,
                false => a.done().id(),
            };
            assert_eq!(polled, id);
        }
    }
    assert_all_returned(&pool);
    // No credit has been lost or made up.
    let spare = lab.pool(64, 8);
    let receives = std::iter::from_fn(|| a.receive(spare.take().ok()?, 0).ok()).count();
    assert!((8..=31).contains(&receives), "{receives}");
    Ok(())
}

fn the_program_reads_the_channel_itself(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let (mut a, b) = program.pair::<Reliable>(Kind::Rc, false);
    for id in 0..9 {
        assert_eq!(
            (
                post_empty_receive(&b.end, id),
                interop::req_notify_cq(&b.end.cq, 0)
            ),
            (0, 0)
        );
        assert!(!is_readable(&b.end.cq, Duration::ZERO));
        a.end.send_inline(b"")?;
        assert!(is_readable(&b.end.cq, PATIENCE));
        // SAFETY: the queue and its channel are live.
        unsafe {
            let (mut cq, mut user) = (b.made_cq.raw().cast::<ibv_cq>(), null_mut());
            assert_eq!(ibv_get_cq_event((*cq).channel, &mut cq, &mut user), 0);
            ibv_ack_cq_events(cq, 1);
        }
        interop::count_cq_event(&b.end.cq);
        let done = poll(&b.end.cq).unwrap();
        assert_eq!(
            (done.wr_id, done.opcode, done.byte_len),
            (id, IBV_WC_RECV, 0)
        );
    }
    Ok(())
}

fn failures_have_the_numbers_of_verbs(lab: &Lab) -> Outcome {
    let ((a, _b), region, mut word) = (lab.pair(), lab.region(8), piece(b"12345678"));
    let to = region.remote().start();
    let mut list = [
        write(1, &mut word, with_wrong_key(to), 0),
        write(2, &mut word, to, IBV_SEND_SIGNALED),
    ];
    assert_eq!(post(&a, &mut list), (0, None));
    for expected in [(1, IBV_WC_REM_ACCESS_ERR), (2, IBV_WC_WR_FLUSH_ERR)] {
        let done = lab.until("a failure", || poll(&a.cq));
        assert_eq!(
            ((done.wr_id, done.status), done.qp_num),
            (expected, a.number().get())
        );
    }
    Ok(())
}
