//! The native calls on queues that a program made with plain verbs.

#![allow(unsafe_code)]

use std::time::Duration;

use mlx5_direct::interop::AdoptOptions;
use mlx5_reference::{self as verbs, Kind};

use crate::support::*;

on_both_paths!(
    messages_of_every_short_length_arrive_whole,
    short_answers_arrive_whole,
    a_shared_queue_takes_short_messages,
    posts_wait_for_the_program_to_connect,
    the_engine_connects_and_resets_it,
    a_completion_queue_outlasts_its_queue_pairs,
    it_sleeps_on_the_programs_channel,
);

/// libmlx5 then makes entries of 128 bytes, which take up to 64 of payload.
mod soft_with_long_entries {
    use super::*;

    mod soft {
        use super::*;

        alone_on_both_paths!(all_arrives_whole on stepped(), "MLX5_CQE_SIZE" = "128");

        fn all_arrives_whole(lab: &Lab) -> Outcome {
            messages_of_every_short_length_arrive_whole(lab)?;
            a_shared_queue_takes_short_messages(lab)?;
            a_completion_queue_outlasts_its_queue_pairs(lab)?;
            // libmlx5 44 takes an answer from the wrong half of such an entry.
            match lab.worker.path() {
                Path::Direct => short_answers_arrive_whole(lab),
                _ => Ok(()),
            }
        }
    }
}

mod soft {
    use super::*;

    on_direct_path!(
        a_short_message_comes_in_its_completion on stepped(),
        only_a_vouched_register_gets_blueflame on stepped(),
    );

    /// Without this, the other tests could pass with no payload in any CQE.
    fn a_short_message_comes_in_its_completion(lab: &Lab) -> Outcome {
        let program = Program::new(lab);
        let (mut a, mut b) = program.pair::<Reliable>(Kind::Rc, false);
        let mut memory = [0u8; 8];
        let start = memory.as_mut_ptr();
        // SAFETY: the memory outlives the registration, and the device works only while it is stepped.
        unsafe {
            let registration = Registration::new(&program.domain, start, 8, Access::LOCAL_WRITE)?;
            b.end.receive_raw(registration.sge(0, 8).unwrap(), 0)?;
            a.end.send_inline(b"in a CQE")?;
            lab.settle();
            assert_eq!(start.cast::<[u8; 8]>().read_volatile(), [0; 8]);
            assert_eq!(b.end.done().received_len(), Some(8));
        }
        assert_eq!(&memory, b"in a CQE");
        Ok(())
    }

    fn only_a_vouched_register_gets_blueflame(lab: &Lab) -> Outcome {
        for is_private in [false, true] {
            let program = Program::over(lab, verbs::Device::open(lab.device.name()));
            let (cq, region) = (
                program.verbs.completion_queue(63),
                Region::<RemoteWrite>::new(&program.domain, 64)?,
            );
            let (made, peer) = (program.make(Kind::Rc, &cq), program.make(Kind::Rc, &cq));
            program.connect(&made, &peer);
            let options = AdoptOptions::new().private_doorbell(is_private);
            // SAFETY: it is dropped first, and the peer, which shares its register, never posts.
            let mut qp: QueuePair =
                unsafe { program.worker.adopt_queue_pair(made.raw(), options) }?;
            lab.nic().clear_uar_page(made.number());
            qp.write_inline(b"payload!", region.remote().start())?;
            let page = lab.nic().uar_page(made.number()).unwrap();
            assert_eq!(
                page.windows(8).any(|bytes| bytes == b"payload!"),
                is_private
            );
            lab.settle();
            assert_eq!(bytes_at(&region, 0, 8), b"payload!");
        }
        Ok(())
    }
}

fn messages_of_every_short_length_arrive_whole(lab: &Lab) -> Outcome {
    fn run<T: Paired>(program: &Program<'_>, kind: Kind) -> Outcome {
        let (mut a, mut b) = program.pair::<T>(kind, false);
        let (pool, small) = (program.pool(2, 100), program.pool(1, 20));
        for len in (0..=70).chain(0..=70) {
            let data = pattern(len as u64, len);
            b.end.receive(pool.take()?, len as u64)?;
            a.end
                .post(Request::send(pool.copy_of(&data)?).immediate(len as u32))?;
            let done = b.end.done();
            assert_eq!(
                (done.id(), done.immediate()),
                (len as u64, Some(len as u32))
            );
            assert_eq!(*done.received().unwrap(), *data);
            a.end.done();

            b.end
                .receive(BufferList::from_iter([small.take()?, pool.take()?]), 0)?;
            a.end.send(pool.copy_of(&data)?, 0)?;
            let parts = b.end.done().into_list().unwrap();
            assert_eq!(parts.iter().flatten().copied().collect::<Vec<u8>>(), data);
            a.end.done();
        }
        Ok(())
    }
    let program = Program::new(lab);
    run::<Reliable>(&program, Kind::Rc)?;
    run::<Unreliable>(&program, Kind::Uc)
}

/// With `sq_sig_all`, the answers of reads and atomics come in their CQEs too.
fn short_answers_arrive_whole(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let (mut a, _b) = program.pair::<Reliable>(Kind::Rc, true);
    let (pool, region, data) = (
        program.pool(2, 100),
        Region::<RemoteWrite>::new(&program.domain, 128)?,
        pattern(3, 70),
    );
    region.write(0, &data)?;
    for len in 1..=70 {
        a.end
            .read(pool.take_len(len)?, region.remote().start(), 1)?;
        a.end
            .fetch_add(pool.take_len(8)?, region.remote().at(80, 8).unwrap(), 3, 2)?;
        assert_eq!(*a.end.done().into_buffer().unwrap(), data[..len]);
        assert_eq!(
            *a.end.done().into_buffer().unwrap(),
            (3 * (len as u64 - 1)).to_ne_bytes()
        );
    }
    Ok(())
}

fn a_shared_queue_takes_short_messages(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let (made_cq, made_shared) = (
        program.verbs.completion_queue(63),
        verbs::SharedQueue::new(&program.verbs, 7, 1, None),
    );
    let made = [(); 2].map(|()| {
        verbs::QueuePair::plain(
            &program.verbs,
            Kind::Rc,
            Program::CAPACITY,
            [&made_cq; 2],
            Some(&made_shared),
            false,
        )
    });
    program.connect(&made[0], &made[1]);
    let mut qps = [
        program.adopt::<Reliable>(&made[0])?,
        program.adopt(&made[1])?,
    ];
    let (cq, pool) = (program.adopt_cq(&made_cq)?, program.pool(3, 100));
    // SAFETY: it is dropped before the program's.
    let mut shared = unsafe {
        program
            .worker
            .adopt_shared_receive_queue(made_shared.raw(), &cq)
    }?;
    for len in 0..=70 {
        let data = pattern(len as u64, len);
        shared.receive(pool.take()?, 0)?;
        qps[len % 2].send(pool.copy_of(&data)?, 0)?;
        let done = [lab.done(&cq), lab.done(&cq)]
            .into_iter()
            .find(Completion::is_receive)
            .unwrap();
        assert_eq!(done.qp(), qps[1 - len % 2].number());
        assert_eq!(*done.received().unwrap(), *data);
    }
    Ok(())
}

fn posts_wait_for_the_program_to_connect(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let (mut a, mut b) = (
        program.end::<Reliable>(Kind::Rc, false),
        program.end::<Reliable>(Kind::Rc, false),
    );
    let pool = program.pool(2, 64);
    assert_eq!(a.end.send_inline(b"early"), Err(PostError::NotConnected));
    assert_eq!(
        b.end.receive(pool.take()?, 0).unwrap_err().error,
        PostError::NotConnected
    );
    program.connect(&a.made, &b.made);
    b.end.receive(pool.take()?, 0)?;
    b.end.receive(pool.take()?, 0)?;
    a.end.send_inline(b"in time")?;
    assert_eq!(*b.end.message(), *b"in time");
    drop(b);
    assert_all_returned(&pool);
    Ok(())
}

fn the_engine_connects_and_resets_it(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let (mut adopted, mut peer, pool) = (
        program.end::<Reliable>(Kind::Rc, false),
        lab.end(|qp| qp),
        program.pool(2, 64),
    );
    for round in 0..3 {
        connect(&mut adopted.end, &mut peer);
        adopted.end.receive(pool.take()?, 1)?;
        adopted.end.receive(pool.take()?, 2)?;
        peer.send_inline(&[round; 5])?;
        assert_eq!(*adopted.end.message(), [round; 5]);
        assert_eq!(adopted.end.reset()?.len(), 1);
        assert_eq!(adopted.end.state()?, QpState::Reset);
        peer.reset()?;
    }
    Ok(())
}

/// A server's connections come and go, and between them nothing keeps the queue adopted.
fn a_completion_queue_outlasts_its_queue_pairs(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let (made_cq, pool) = (
        program.verbs.waking_completion_queue(7),
        program.pool(2, 64),
    );
    for messages in [0, 1, 3, 4, 8, 5, 11, 0, 2] {
        let (made, mut peer) = (program.make(Kind::Rc, &made_cq), lab.end(|qp| qp));
        let (mut qp, cq) = (
            program.adopt::<Reliable>(&made)?,
            program.adopt_cq(&made_cq)?,
        );
        assert!(cq.poll().next().is_none());
        connect(&mut qp, &mut peer);
        for number in 0..messages {
            qp.receive(pool.take()?, 0)?;
            assert!(cq.arm()?);
            peer.send_inline(&[number])?;
            lab.until("a wake-up", || {
                is_readable(&cq, Duration::ZERO).then_some(())
            });
            if number + 1 < messages {
                assert_eq!(*lab.done(&cq).received().unwrap(), [number]);
            }
        }
        drop((qp, cq));
        assert!(made_cq.poll().is_none());
    }
    assert_all_returned(&pool);
    Ok(())
}

fn it_sleeps_on_the_programs_channel(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let ((mut a, mut b), pool) = (
        program.pair::<Reliable>(Kind::Rc, false),
        program.pool(1, 64),
    );
    for _ in 0..6 {
        b.end.receive(pool.take()?, 0)?;
        assert!(!b.end.cq.wait(Duration::from_millis(1))?);
        a.end.send_inline(b"wake")?;
        assert!(b.end.cq.wait(PATIENCE)?);
        assert_eq!(*b.end.message(), *b"wake");
    }
    let silent = program.verbs.completion_queue(7);
    assert_error(
        program.adopt_cq(&silent)?.wait(PATIENCE),
        ErrorKind::Unsupported,
        &["completion channel"],
    );
    Ok(())
}
