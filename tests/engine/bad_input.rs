//! Each mistake gives an error that names its cause, and loses no buffer.

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::support::*;

on_any_path!(
    an_unknown_device_is_named_with_those_that_exist,
    an_unknown_port_or_gid_is_named
);
on_both_paths!(
    sizes_past_a_limit_are_named,
    a_post_before_connecting_gives_the_buffer_back,
    a_payload_past_its_limit_is_refused,
    a_bad_atomic_is_refused,
    a_wrong_remote_key_fails_its_request_and_flushes_the_next,
    access_outside_a_region_fails_and_changes_nothing,
    a_write_to_a_read_only_region_fails,
    a_region_of_another_domain_is_out_of_reach,
    a_buffer_of_another_domain_fails_and_comes_back,
    a_message_too_long_for_its_receive_fails_both_ends,
    a_peer_without_receives_is_named,
    a_peer_that_is_gone_is_named_with_the_route,
    a_second_connect_or_a_wrong_kind_of_peer_is_refused,
    a_queue_of_another_worker_is_refused,
);

fn an_unknown_device_is_named_with_those_that_exist(lab: &Lab) -> Outcome {
    let name = lab.device.name();
    assert!(Device::list()?.iter().any(|listed| listed == name));
    for wrong in ["mlx9_9", "", "a\0b"] {
        assert_error(
            Device::open(wrong),
            ErrorKind::NoDevice,
            &[&format!("{wrong:?}"), name],
        );
    }
    assert_eq!(Device::open(&format!(" {name}\n"))?.name(), name);
    Ok(())
}

fn an_unknown_port_or_gid_is_named(lab: &Lab) -> Outcome {
    let cq = lab.cq(8);
    for port in [0, 99].map(PortNumber::new) {
        let phrases = [&format!("no port {port}"), "its ports are 1 to"];
        assert_error(lab.device.port(port), ErrorKind::InvalidInput, &phrases);
        assert_error(
            lab.worker.reliable(&cq).port(port).build(),
            ErrorKind::InvalidInput,
            &phrases,
        );
    }
    let no_gid = lab
        .worker
        .reliable(&cq)
        .gid_index(GidIndex::new(250))
        .build();
    assert_error(
        no_gid,
        ErrorKind::Address,
        &["no GID at index 250", "index 0"],
    );
    let no_pkey = lab.worker.reliable(&cq).pkey_index(9999).build();
    assert_says(&no_pkey.unwrap_err(), &["pkey_index", "9999"]);
    Ok(())
}

fn sizes_past_a_limit_are_named(lab: &Lab) -> Outcome {
    type Setter = fn(Builder, usize) -> Builder;
    let cq = lab.cq(8);
    let setters: [(&str, Setter, bool); 5] = [
        ("send_depth", Builder::send_depth, false),
        ("receive_depth", Builder::receive_depth, true),
        ("max_inline", Builder::max_inline, true),
        ("max_gather", Builder::max_gather, false),
        ("max_scatter", Builder::max_scatter, false),
    ];
    for (name, set, takes_zero) in setters {
        let build = |value| set(lab.worker.reliable(&cq), value).build();
        for value in [1 << 20, (1 << 32) + 1, usize::MAX] {
            assert_error(
                build(value),
                ErrorKind::Limit,
                &[name, &value.to_string(), "limit of"],
            );
        }
        match takes_zero {
            true => drop(build(0)?),
            false => assert_error(build(0), ErrorKind::InvalidInput, &[name, "at least 1"]),
        }
    }
    assert_error(
        lab.worker.completion_queue(0),
        ErrorKind::InvalidInput,
        &["capacity is 0"],
    );
    assert_error(
        lab.worker.completion_queue(usize::MAX),
        ErrorKind::Limit,
        &["capacity"],
    );
    Ok(())
}

fn a_post_before_connecting_gives_the_buffer_back(lab: &Lab) -> Outcome {
    let (mut a, mut b, pool) = (lab.end(|qp| qp), lab.end(|qp| qp), lab.pool(2, 8));
    b.receive(pool.take()?, 0)?;
    assert_eq!(a.send_inline(b"x"), Err(PostError::NotConnected));
    assert_eq!(a.batch().send_inline(b"x"), Err(PostError::NotConnected));
    assert_eq!(a.flush(0), Err(PostError::NotConnected));
    let refused = a.send(pool.copy_of(b"early")?, 0).unwrap_err();
    assert_says(&refused, &["not connected", "`connect`"]);
    connect(&mut a, &mut b);
    a.send(refused.payload, 1)?;
    assert_eq!(*b.message(), *b"early");
    assert_eq!(a.done().id(), 1);
    Ok(())
}

fn a_payload_past_its_limit_is_refused(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair_with(|qp| qp.max_inline(100)), lab.pool(2, 8));
    let too_long = Err(PostError::InlineTooLong { limit: 100 });
    assert_eq!(a.send_inline(&[0; 101]), too_long);
    assert_eq!(a.send_inline(&vec![0; 1 << 20]), too_long);
    assert_eq!(a.send_inline(&[&[0; 100][..], &[0]]), too_long);
    let error = a.send_inline(&[0; 101][..]).unwrap_err();
    assert_says(&error, &["100 bytes", "max_inline"]);

    let list: BufferList = [pool.take_len(1)?, pool.take_len(1)?].into_iter().collect();
    let refused = a.send(list, 0).unwrap_err();
    assert_eq!(refused.error, PostError::TooManyPieces { limit: 1 });
    let refused = b.receive(refused.payload, 0).unwrap_err();
    assert_says(&refused, &["more than 1 pieces", "max_scatter"]);
    assert_eq!(Error::from(refused).kind(), ErrorKind::Post);
    assert_all_returned(&pool);
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

fn a_bad_atomic_is_refused(lab: &Lab) -> Outcome {
    let ((mut a, mut b), region) = (lab.pair(), lab.region(32));
    let (word, tiny) = (region.remote().start(), lab.pool(1, 7));
    let odd = a
        .fetch_add(region.slice(8..16)?, word.offset(4), 1, 0)
        .unwrap_err();
    assert_eq!(odd.error, PostError::Misaligned);
    assert_eq!(a.write_word(1, word.offset(1)), Err(PostError::Misaligned));
    let wide = a
        .compare_swap(region.slice(8..24)?, word, 0, 1, 0)
        .unwrap_err();
    let narrow = a.fetch_add(tiny.take()?, word, 1, 0).unwrap_err();
    let absent = a.fetch_add((), word, 1, 0).unwrap_err();
    assert_eq!(
        [wide.error, narrow.error, absent],
        [PostError::AtomicSize; 3]
    );
    lab.assert_carries(&mut a, &mut b);
    assert_eq!(bytes_at(&region, 0, 32), [0; 32]);
    Ok(())
}

fn a_wrong_remote_key_fails_its_request_and_flushes_the_next(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (lab.pair(), lab.region(16));
    let remote = region.remote().start();
    a.post(Request::write(b"fine", remote).id(1))?;
    a.post(Request::write(b"bad!", with_wrong_key(remote)).id(2))?;
    a.post(Request::write(b"late", remote).id(3).signaled())?;
    let (first, second) = (a.failed(), a.failed());
    assert_eq!((first.id(), first.status()), (2, Status::RemoteAccess));
    assert_eq!((second.id(), second.status()), (3, Status::Flushed));
    assert_says(
        &first,
        &[
            "Write with id 2",
            &a.number().to_string(),
            "remote key is wrong",
        ],
    );
    assert_says(&second, &["earliest failure"]);
    assert_eq!(Error::from(first).kind(), ErrorKind::Completion);
    assert_eq!(a.state()?, QpState::Error);
    assert_eq!(bytes_at(&region, 0, 4), b"fine");
    Ok(())
}

fn access_outside_a_region_fails_and_changes_nothing(lab: &Lab) -> Outcome {
    let (pool, region) = (lab.pool(1, 8), lab.region(16));
    let start = region.remote().start();
    for operation in [Operation::Write, Operation::Read, Operation::FetchAdd] {
        let ((mut a, _b), buffer) = (lab.pair(), pool.copy_of(&[1; 8])?);
        match operation {
            Operation::Write => a.write(buffer, start.offset(9), 0)?,
            Operation::Read => a.read(buffer, start.offset(9), 0)?,
            _ => a.fetch_add(buffer, start.offset(16), 1, 0)?,
        }
        let failed = a.failed();
        assert_eq!(
            (failed.operation(), failed.status()),
            (operation, Status::RemoteAccess)
        );
        assert_eq!(*failed.into_buffer().unwrap(), [1; 8]);
    }
    assert_eq!(bytes_at(&region, 0, 16), [0; 16]);
    Ok(())
}

fn a_write_to_a_read_only_region_fails(lab: &Lab) -> Outcome {
    let ((mut a, _b), region) = (lab.pair(), Region::<RemoteRead>::new(&lab.device, 8)?);
    a.write_inline(b"no", region.remote().start())?;
    assert_eq!(a.failed().status(), Status::RemoteAccess);
    assert_eq!(*region, [0; 8]);
    Ok(())
}

fn a_region_of_another_domain_is_out_of_reach(lab: &Lab) -> Outcome {
    let region = Region::<RemoteWrite>::new(&ProtectionDomain::new(&lab.device)?, 8)?;
    let (mut a, _b) = lab.pair();
    a.write_word(1, region.remote().start())?;
    assert_eq!(a.failed().status(), Status::RemoteAccess);
    assert_eq!(word_at(&region, 0), 0);
    Ok(())
}

fn a_buffer_of_another_domain_fails_and_comes_back(lab: &Lab) -> Outcome {
    let pool = BufferPool::new(&ProtectionDomain::new(&lab.device)?, 1, 8)?;
    let ((mut a, _b), region) = (lab.pair(), lab.region(8));
    a.write(pool.copy_of(b"foreign")?, region.remote().start(), 0)?;
    let failed = a.failed();
    assert_eq!(failed.status(), Status::LocalProtection);
    assert_says(&failed, &["another protection domain"]);
    assert_eq!(*failed.into_buffer().unwrap(), *b"foreign");
    Ok(())
}

fn a_message_too_long_for_its_receive_fails_both_ends(lab: &Lab) -> Outcome {
    let ((mut a, mut b), pool) = (lab.pair(), lab.pool(1, 8));
    b.receive(pool.take()?, 1)?;
    a.send(&[1; 9], 2)?;
    let (here, there) = (b.failed(), a.failed());
    assert_eq!((here.id(), here.status()), (1, Status::LocalLength));
    assert_eq!(
        (there.id(), there.status()),
        (2, Status::RemoteInvalidRequest)
    );
    assert_says(&here, &["longer than the receive buffer"]);
    assert_says(&there, &["receive buffer is too small"]);
    assert!(here.into_buffer().unwrap().is_empty());
    Ok(())
}

fn a_peer_without_receives_is_named(lab: &Lab) -> Outcome {
    let options = ConnectOptions::new().rnr_retries(1).rnr_timer(1);
    let (mut a, _b) = lab.pair_with(|qp| qp.connect_options(options));
    a.send_inline(b"anyone?")?;
    let failed = a.failed();
    assert_eq!(failed.status(), Status::ReceiverNotReady);
    assert_says(&failed, &["posted no receive"]);
    Ok(())
}

fn a_peer_that_is_gone_is_named_with_the_route(lab: &Lab) -> Outcome {
    let (mut a, b) = lab.pair_with(|qp| qp.connect_options(impatient()));
    let (pool, gid) = (lab.pool(1, 8), b.endpoint().gid.unwrap());
    drop(b);
    a.send(pool.copy_of(b"hello?")?, 0)?;
    let failed = a.failed();
    assert_eq!(failed.status(), Status::RetriesExceeded);
    assert_says(&failed, &["the peer is gone", &format!("GID {gid}")]);
    assert_eq!(*failed.into_buffer().unwrap(), *b"hello?");
    Ok(())
}

fn a_second_connect_or_a_wrong_kind_of_peer_is_refused(lab: &Lab) -> Outcome {
    let (mut a, mut b) = (lab.end(|qp| qp), lab.end(|qp| qp));
    let (mut datagram, mut huge) = (b.endpoint(), b.endpoint());
    (datagram.kind, huge.qp) = (QpKind::Datagram, QpNumber::new(1 << 24));
    assert_error(
        a.connect(&datagram),
        ErrorKind::InvalidInput,
        &["Reliable peer", "Datagram"],
    );
    assert_error(a.connect(&huge), ErrorKind::Limit, &["queue pair number"]);
    let nowhere = Endpoint::new(QpKind::Reliable, b.number());
    assert_error(
        a.connect(&nowhere),
        ErrorKind::Address,
        &["no way", "no GID"],
    );
    connect(&mut a, &mut b);
    assert_error(
        a.connect(&b.endpoint()),
        ErrorKind::Transition,
        &["already", "reset"],
    );
    lab.assert_carries(&mut a, &mut b);
    Ok(())
}

fn a_queue_of_another_worker_is_refused(lab: &Lab) -> Outcome {
    let other = lab.worker_on(&lab.device).build()?;
    let (ours, theirs) = (lab.cq(8), other.completion_queue(8)?);
    let shared = other.shared_receive_queue(&theirs).depth(4).build()?;
    for builder in [
        lab.worker.reliable(&theirs),
        lab.worker.reliable(&ours).receive_cq(&theirs),
        lab.worker.reliable(&ours).shared_receive_queue(&shared),
    ] {
        assert_error(
            builder.build(),
            ErrorKind::InvalidInput,
            &["another worker"],
        );
    }
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(
        a_port_that_is_down_is_named_with_its_remedy on stepped(),
        a_port_that_is_down_is_named_with_its_remedy_on_ethernet on roce(),
        a_message_past_the_ports_limit_is_refused
            on stepped().port(PortConfig::new(Link::InfiniBand).max_message(1000)),
    );

    fn assert_down(lab: &Lab, remedy: &str) -> Outcome {
        let (mut a, mut b) = (lab.end(|qp| qp), lab.end(|qp| qp));
        let phrases = [lab.device.name(), "port 1 is down", remedy];
        lab.nic().set_port_up(1, false);
        assert_eq!(lab.device.ports()?[0].state, PortState::Down);
        assert_error(
            lab.worker.reliable(&a.cq).build(),
            ErrorKind::PortDown,
            &phrases,
        );
        assert_error(a.connect(&b.endpoint()), ErrorKind::PortDown, &phrases);
        lab.nic().set_port_up(1, true);
        connect(&mut a, &mut b);
        lab.assert_carries(&mut a, &mut b);
        Ok(())
    }

    fn a_port_that_is_down_is_named_with_its_remedy(lab: &Lab) -> Outcome {
        assert_down(lab, "cable")
    }

    fn a_port_that_is_down_is_named_with_its_remedy_on_ethernet(lab: &Lab) -> Outcome {
        assert_down(lab, "ip link set")
    }

    fn a_message_past_the_ports_limit_is_refused(lab: &Lab) -> Outcome {
        let (mut a, _b) = lab.pair_with(|qp| qp.max_gather(2));
        let (pool, region) = (lab.pool(2, 1001), lab.region(1001));
        let (remote, too_long) = (
            region.remote().start(),
            PostError::MessageTooLong { limit: 1000 },
        );
        assert_eq!(a.max_message(), 1000);
        let halves: BufferList = [pool.take_len(500)?, pool.take_len(501)?]
            .into_iter()
            .collect();
        assert_eq!(a.write(halves, remote, 0).unwrap_err().error, too_long);
        assert_eq!(
            a.read(pool.take_len(1001)?, remote, 0).unwrap_err().error,
            too_long
        );
        a.write(pool.take_len(1000)?, remote, 1)?;
        assert_eq!(a.done().id(), 1);
        Ok(())
    }

    #[test]
    fn a_host_without_a_device_is_told_of_the_soft_nic() {
        in_own_process(
            |child| child,
            || {
                drop(threaded().plug().unwrap());
                assert_eq!(Device::list().unwrap(), [""; 0]);
                let phrases = ["no RDMA device", "mlx5_softnic::install()", "LD_PRELOAD"];
                assert_error(Device::open_first(), ErrorKind::NoDevice, &phrases);
                assert_error(Device::open("mlx5_0"), ErrorKind::NoDevice, &phrases);
            },
        );
    }

    #[test]
    fn the_limit_on_pinned_memory_is_named_with_its_remedy() {
        fn body(lab: &Lab) -> Outcome {
            let mut sets = capabilities(None)?;
            sets.effective.remove(CapabilitySet::IPC_LOCK);
            set_capabilities(None, sets)?;
            let limit = Some(64 << 10);
            setrlimit(
                Resource::Memlock,
                Rlimit {
                    current: limit,
                    maximum: limit,
                },
            )?;
            assert_eq!(memory_lock_limit(), limit);
            let (kind, phrases) = (
                ErrorKind::MemoryLock,
                ["`ulimit -l` allows 64 KiB", "limits.conf"],
            );
            assert_error(BufferPool::new(&lab.device, 32, 4096), kind, &phrases);
            assert_error(lab.worker.completion_queue(4096), kind, &phrases);
            assert_error(
                lab.worker.reliable(&lab.cq(8)).send_depth(4096).build(),
                kind,
                &phrases,
            );
            assert_eq!(free_buffers(&lab.pool(8, 4096)), 8);
            Ok(())
        }
        in_own_process(
            |child| child.env_remove("MLX5_SOFTNIC_MEMLOCK"),
            || Lab::run(None, Some(stepped()), body),
        );
    }

    #[test]
    fn signed_wqes_turn_the_direct_path_off() {
        fn body(lab: &Lab) -> Outcome {
            assert_says(
                lab.worker.fallback_reason().unwrap(),
                &["MLX5_QP_SIGNATURE is set"],
            );
            let insisting = Worker::builder(&lab.device).path(Path::Direct).build();
            assert_error(
                insisting,
                ErrorKind::Unsupported,
                &["direct path", "unset it"],
            );
            Ok(())
        }
        in_own_process(
            |child| child.env("MLX5_QP_SIGNATURE", "0"),
            || Lab::run(None, Some(stepped()), body),
        );
    }
}
