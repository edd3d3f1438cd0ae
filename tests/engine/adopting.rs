//! Adopting a program's objects, lending the engine's own, and what is refused.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use mlx5_direct::interop::AdoptOptions;
use mlx5_reference::sys::*;
use mlx5_reference::{self as verbs, Kind};

use crate::support::*;

on_both_paths!(
    the_engines_queues_work_on_an_adopted_domain_and_region,
    a_queue_pair_made_on_lent_objects_is_adopted,
    a_queue_pair_of_another_domain_is_adopted,
    objects_that_do_not_belong_are_refused,
    a_shared_queue_has_one_completion_queue,
);
on_direct_path!(used_queues_are_refused_and_stay_the_programs);
mod soft {
    use super::*;

    on_direct_path!(what_cannot_be_driven_is_refused_by_name on roce());

    fn what_cannot_be_driven_is_refused_by_name(lab: &Lab) -> Outcome {
        let (program, kind) = (Program::new(lab), ErrorKind::Unsupported);
        let (cq, xrc) = (
            program.verbs.completion_queue(15),
            program.verbs.xrc_domain(),
        );
        let target = verbs::QueuePair::xrc_target(&program.verbs, &xrc);
        assert_error(program.adopt::<XrcSender>(&target), kind, &["XRC target"]);
        let capacity = verbs::Capacity {
            max_recv_wr: 0,
            max_recv_sge: 0,
            ..Program::CAPACITY
        };
        let dc = verbs::QueuePair::new(&program.verbs, Kind::DcInitiator, capacity, &cq, None);
        assert_error(
            program.adopt::<DcInitiator>(&dc),
            kind,
            &["DC", "dc_initiator"],
        );

        let (rc, raw) = (
            program.make(Kind::Rc, &cq),
            program.make(Kind::Ethernet, &cq),
        );
        let first = program.adopt::<Reliable>(&rc)?;
        assert_error(
            program.adopt::<Ethernet>(&raw),
            kind,
            &["raw Ethernet", "no other uses"],
        );
        drop(first);
        let _first = program.adopt::<Ethernet>(&raw)?;
        assert_error(
            program.adopt::<Reliable>(&rc),
            ErrorKind::InvalidInput,
            &["to itself"],
        );
        Ok(())
    }
}

fn the_engines_queues_work_on_an_adopted_domain_and_region(lab: &Lab) -> Outcome {
    let (program, mut memory) = (Program::new(lab), vec![0u8; 4096]);
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    // SAFETY: the memory outlives the region, that the registration, and nothing reads it meanwhile.
    let (made, registration) = unsafe {
        let made = program
            .verbs
            .register(&raw mut *memory.as_mut_slice(), access.bits());
        let registration = Registration::adopt(&program.domain, made.raw(), access)?;
        (made, registration)
    };
    assert_eq!(
        program.device.as_raw::<c_void>(),
        program.verbs.raw_context()
    );
    assert_eq!(
        program.domain.as_raw::<c_void>(),
        program.verbs.raw_domain()
    );
    assert_eq!(registration.as_raw::<c_void>(), made.raw());
    assert_eq!(
        (registration.local_key().get(), registration.remote().len()),
        (made.local_key(), 4096)
    );

    let cq = program.worker.completion_queue(16)?;
    let (mut a, mut b) = (
        program.worker.reliable(&cq).build()?,
        program.worker.reliable(&cq).build()?,
    );
    connect(&mut a, &mut b);
    a.post(Request::write(b"adopted", registration.remote().at(100, 7).unwrap()).signaled())?;
    lab.done(&cq);
    drop((registration, made));
    assert_eq!(&memory[100..107], b"adopted");
    Ok(())
}

fn a_queue_pair_made_on_lent_objects_is_adopted(lab: &Lab) -> Outcome {
    let (cq, pool) = (lab.cq(64), lab.pool(2, 64));
    let mut shared = lab.worker.shared_receive_queue(&cq).depth(4).build()?;
    let mut attributes = ibv_qp_init_attr {
        send_cq: cq.as_raw::<c_void>().cast(),
        recv_cq: cq.as_raw::<c_void>().cast(),
        srq: shared.as_raw::<c_void>().cast(),
        cap: Program::CAPACITY,
        qp_type: IBV_QPT_RC,
        ..Default::default()
    };
    // SAFETY: the queue pair is destroyed after what adopts it, and before what it is made on.
    unsafe {
        let made = ibv_create_qp(
            lab.device.as_ref().as_raw::<c_void>().cast(),
            &mut attributes,
        );
        let mut qp: QueuePair = lab
            .worker
            .adopt_queue_pair(made.cast::<c_void>(), AdoptOptions::new())?;
        assert_eq!(qp.as_raw::<c_void>(), made.cast());
        let mut peer = lab.end(|qp| qp);
        assert_eq!(
            (*peer.as_raw::<c_void>().cast::<ibv_qp>()).qp_num,
            peer.number().get()
        );
        connect(&mut qp, &mut peer);
        shared.receive(pool.take()?, 1)?;
        peer.send_inline(b"lent")?;
        assert_eq!(*lab.done(&cq).received().unwrap(), *b"lent");
        drop(qp);
        assert_eq!((*made).state, IBV_QPS_RESET);
        assert_eq!(ibv_destroy_qp(made), 0);
    }
    Ok(())
}

fn a_queue_pair_of_another_domain_is_adopted(lab: &Lab) -> Outcome {
    let mut program = Program::new(lab);
    program.worker = lab.worker_on(&program.device).build()?;
    let (mut a, mut b) = (
        program.end::<Datagram>(Kind::Ud, false),
        program.end::<Datagram>(Kind::Ud, false),
    );
    program.connect(&a.made, &b.made);
    let mut endpoint = b.end.endpoint();
    endpoint.qkey = QKey::new(7);
    let (pool, destination) = (program.pool(1, 100), a.end.destination(&endpoint)?);
    b.end.receive(pool.take()?, 0)?;
    a.end.post(Request::send(b"across").to(&destination))?;
    assert_eq!(*b.end.message(), *b"across");
    Ok(())
}

fn objects_that_do_not_belong_are_refused(lab: &Lab) -> Outcome {
    let (program, kind, null) = (
        Program::new(lab),
        ErrorKind::InvalidInput,
        null_mut::<c_void>(),
    );
    let (cq, mut memory) = (program.verbs.completion_queue(15), [0u8; 8]);
    let (qp, options) = (program.make(Kind::Rc, &cq), AdoptOptions::new());
    // SAFETY: each is refused; the region is dropped before its memory.
    unsafe {
        let region = program.verbs.register(&raw mut memory, 0);
        assert_error(Device::adopt(null), kind, &["context", "null"]);
        assert_error(
            ProtectionDomain::adopt(&program.device, null),
            kind,
            &["null"],
        );
        assert_error(
            Registration::adopt(&program.domain, null, Access::empty()),
            kind,
            &["null"],
        );
        assert_error(program.worker.adopt_completion_queue(null), kind, &["null"]);
        assert_error(
            program.worker.adopt_queue_pair::<Reliable>(null, options),
            kind,
            &["null"],
        );
        assert_error(
            ProtectionDomain::adopt(&lab.device, program.verbs.raw_domain()),
            kind,
            &["another context"],
        );
        assert_error(
            lab.worker.adopt_completion_queue(cq.raw()),
            kind,
            &["another context"],
        );
        assert_error(
            lab.worker.adopt_queue_pair::<Reliable>(qp.raw(), options),
            kind,
            &["another context"],
        );
        let elsewhere = Registration::adopt(&program.device, region.raw(), Access::empty());
        assert_error(elsewhere, kind, &["another protection domain"]);
    }
    assert_error(
        program.adopt::<Datagram>(&qp),
        kind,
        &["Reliable", "not a Datagram"],
    );
    let _adopted = program.adopt::<Reliable>(&qp)?;
    assert_error(program.adopt::<Reliable>(&qp), kind, &["already"]);
    let other = lab.worker_on(&program.domain).build()?;
    // SAFETY: it is refused.
    assert_error(
        unsafe { other.adopt_completion_queue(cq.raw()) },
        kind,
        &["another worker"],
    );
    Ok(())
}

fn a_shared_queue_has_one_completion_queue(lab: &Lab) -> Outcome {
    let program = Program::new(lab);
    let shared = verbs::SharedQueue::new(&program.verbs, 8, 1, None);
    let cqs = [(); 2].map(|()| program.verbs.completion_queue(15));
    let [first, second] = cqs.each_ref().map(|cq| {
        verbs::QueuePair::plain(
            &program.verbs,
            Kind::Rc,
            Program::CAPACITY,
            [cq; 2],
            Some(&shared),
            false,
        )
    });
    let _adopted = program.adopt::<Reliable>(&first)?;
    assert_error(
        program.adopt::<Reliable>(&second),
        ErrorKind::Unsupported,
        &["one completion queue"],
    );
    Ok(())
}

fn used_queues_are_refused_and_stay_the_programs(lab: &Lab) -> Outcome {
    let (program, kind) = (Program::new(lab), ErrorKind::InvalidInput);
    let (cq, fresh_cq) = (
        program.verbs.completion_queue(15),
        program.verbs.completion_queue(15),
    );
    let shared = verbs::SharedQueue::new(&program.verbs, 8, 1, None);
    let (a, b) = (program.make(Kind::Rc, &cq), program.make(Kind::Rc, &cq));
    let sharing = verbs::QueuePair::plain(
        &program.verbs,
        Kind::Rc,
        Program::CAPACITY,
        [&cq; 2],
        Some(&shared),
        false,
    );
    program.connect(&a, &b);
    let receive = [verbs::Receive {
        id: 1,
        pieces: Vec::new(),
    }];
    let send = [verbs::Send {
        id: 2,
        action: verbs::Action::Send,
        flags: 0,
        pieces: Vec::new(),
        remote: (0, 0),
    }];
    // SAFETY: they name no memory.
    unsafe {
        b.receive(&receive);
        shared.receive(&receive);
        assert_error(
            program.adopt::<Reliable>(&b),
            kind,
            &["queue pair has been posted to"],
        );
        // This one gets as far as taking the completion queue.
        assert_error(
            program.adopt::<Reliable>(&sharing),
            kind,
            &["shared receive queue has been posted to"],
        );
        a.send(&send, verbs::Target::Peer, verbs::Interface::PostSend);
    }
    assert_eq!(lab.until("the program's own poll", || cq.poll()).wr_id, 1);
    assert_error(program.adopt::<Reliable>(&a), kind, &["posted to"]);
    assert_error(program.adopt_cq(&cq), kind, &["has had completions"]);
    assert_eq!(program.adopt_cq(&fresh_cq)?.capacity(), 8);
    Ok(())
}
