//! XRC: one connection to every receive queue of a domain.

use crate::support::*;

on_both_paths!(
    one_sender_reaches_each_queue_by_its_number,
    writes_reads_and_atomics_pass_through_the_target,
    every_request_survives_starting_in_every_slot,
    a_domain_is_shared_through_a_file,
    an_opened_target_outlives_its_maker,
    a_reset_connection_works_again,
    an_xrc_queue_keeps_its_completion_queue_to_itself,
);

struct Inbox {
    queue: SharedReceiveQueue,
    cq: CompletionQueue,
    number: SrqNumber,
    pool: BufferPool,
}

impl Inbox {
    fn new(worker: &Worker, domain: &XrcDomain) -> Outcome<Self> {
        let (cq, pool) = (
            worker.completion_queue(8)?,
            BufferPool::new(worker, 3, 200)?,
        );
        let queue = worker
            .shared_receive_queue(&cq)
            .depth(3)
            .xrc(domain)
            .build()?;
        let number = queue.number()?;
        Ok(Self {
            queue,
            cq,
            number,
            pool,
        })
    }

    /// Sends `message` here, and gives the target that it came through.
    #[track_caller]
    fn assert_hears(
        &mut self,
        lab: &Lab,
        sender: &mut End<'_, XrcSender>,
        message: &[u8],
    ) -> QpNumber {
        self.queue.fill_receives(&self.pool, 0);
        sender
            .post(Request::send(message).signaled().to(self.number))
            .unwrap();
        assert_eq!(sender.done().operation(), Operation::Send);
        let got = lab.done(&self.cq);
        let target = got.qp();
        assert_eq!(*got.received().unwrap(), *message);
        target
    }
}

fn connection<'a>(lab: &'a Lab, domain: &XrcDomain) -> Outcome<(End<'a, XrcSender>, XrcTarget)> {
    let mut sender = lab.end_on(lab.cq(32), Worker::xrc_sender, |qp| {
        qp.send_depth(4).max_inline(150)
    });
    let mut target = XrcTarget::new(domain)?;
    sender.connect(&target.endpoint())?;
    target.connect(&sender.endpoint())?;
    Ok((sender, target))
}

fn one_sender_reaches_each_queue_by_its_number(lab: &Lab) -> Outcome {
    let domain = XrcDomain::new(&lab.device)?;
    let mut inboxes = [
        Inbox::new(&lab.worker, &domain)?,
        Inbox::new(&lab.worker, &domain)?,
    ];
    let mut connections = [connection(lab, &domain)?, connection(lab, &domain)?];
    for round in 0..24 {
        let (sender, target) = &mut connections[round / 2 % 2];
        let through = inboxes[round % 2].assert_hears(lab, sender, &pattern(round as u64, round));
        assert_eq!(through, target.number());
    }
    assert!(inboxes.iter().all(|inbox| inbox.cq.poll().count() == 0));
    Ok(())
}

fn writes_reads_and_atomics_pass_through_the_target(lab: &Lab) -> Outcome {
    let (domain, pool, region) = (XrcDomain::new(&lab.device)?, lab.pool(3, 8), lab.region(8));
    let (mut inbox, (mut a, _target)) =
        (Inbox::new(&lab.worker, &domain)?, connection(lab, &domain)?);
    let (word, to) = (region.remote().start(), inbox.number);
    inbox.queue.receive((), 0)?;
    let mut batch = a.batch();
    batch.post(
        Request::write(&40u64.to_ne_bytes(), word)
            .immediate(3)
            .to(to),
    )?;
    batch.post(Request::fetch_add(pool.take()?, word, 2).to(to))?;
    batch.post(Request::compare_swap(pool.take()?, word, 42, 50).to(to))?;
    batch.post(Request::read(pool.take_len(8)?, word).to(to))?;
    batch.ring();
    assert_eq!(
        [a.done().fetched(), a.done().fetched()],
        [Some(40), Some(42)]
    );
    assert_eq!(*a.done().into_buffer().unwrap(), 50u64.to_ne_bytes());
    assert_eq!(lab.done(&inbox.cq).immediate(), Some(3));
    Ok(())
}

fn every_request_survives_starting_in_every_slot(lab: &Lab) -> Outcome {
    let domain = XrcDomain::new(&lab.device)?;
    let (mut inbox, (mut a, _target)) =
        (Inbox::new(&lab.worker, &domain)?, connection(lab, &domain)?);
    for (len, round) in [28, 29, 150]
        .into_iter()
        .flat_map(|len| (0..32).map(move |n| (len, n)))
    {
        inbox.assert_hears(lab, &mut a, &pattern(round, len));
        if round >= 16 {
            a.drain();
        }
    }
    Ok(())
}

fn a_domain_is_shared_through_a_file(lab: &Lab) -> Outcome {
    let (file, elsewhere) = (tempfile::tempfile()?, Device::open(lab.device.name())?);
    let (ours, theirs) = (
        XrcDomain::shared(&lab.device, &file)?,
        XrcDomain::shared(&elsewhere, &file)?,
    );
    let worker = lab.worker_on(&elsewhere).build()?;
    let (mut a, target) = connection(lab, &ours)?;
    assert_eq!(
        Inbox::new(&worker, &theirs)?.assert_hears(lab, &mut a, b"shared"),
        target.number()
    );

    let mixed = worker
        .shared_receive_queue(&worker.completion_queue(8)?)
        .xrc(&ours)
        .build();
    assert_error(mixed, ErrorKind::InvalidInput, &["another `Device`"]);
    let apart = XrcDomain::shared(&elsewhere, tempfile::tempfile()?)?;
    let number = target.number();
    assert_error(
        XrcTarget::open(&apart, number),
        ErrorKind::InvalidInput,
        &[&number.to_string()],
    );
    let mut stranger = Inbox::new(&worker, &apart)?;
    stranger.queue.receive((), 0)?;
    a.post(Request::send(()).id(7).to(stranger.number))?;
    assert_eq!((a.failed().id(), stranger.cq.poll().count()), (7, 0));
    Ok(())
}

fn an_opened_target_outlives_its_maker(lab: &Lab) -> Outcome {
    let domain = XrcDomain::shared(&lab.device, tempfile::tempfile()?)?;
    let (mut inbox, (mut a, target)) =
        (Inbox::new(&lab.worker, &domain)?, connection(lab, &domain)?);
    let mut opened = XrcTarget::open(&domain, target.number())?;
    assert_error(
        opened.reset(),
        ErrorKind::Unsupported,
        &["where it was made"],
    );
    assert_eq!(opened.query()?.peer, Some(a.number()));
    drop(target);
    assert_eq!(
        inbox.assert_hears(lab, &mut a, b"still open"),
        opened.number()
    );
    Ok(())
}

fn a_reset_connection_works_again(lab: &Lab) -> Outcome {
    let (domain, region) = (XrcDomain::new(&lab.device)?, lab.region(8));
    let (mut inbox, (mut a, mut target)) =
        (Inbox::new(&lab.worker, &domain)?, connection(lab, &domain)?);
    a.post(Request::write(b"bad", with_wrong_key(region.remote().start())).to(inbox.number))?;
    assert_eq!(a.failed().status(), Status::RemoteAccess);
    assert!(a.reset()?.is_empty());
    target.reset()?;
    a.connect(&target.endpoint())?;
    target.connect(&a.endpoint())?;
    inbox.assert_hears(lab, &mut a, b"again");
    Ok(())
}

fn an_xrc_queue_keeps_its_completion_queue_to_itself(lab: &Lab) -> Outcome {
    let (domain, invalid) = (XrcDomain::new(&lab.device)?, ErrorKind::InvalidInput);
    let (mut inbox, (mut a, _target)) =
        (Inbox::new(&lab.worker, &domain)?, connection(lab, &domain)?);
    assert_error(
        lab.worker.reliable(&inbox.cq).build(),
        invalid,
        &["to itself"],
    );
    let member = lab
        .worker
        .reliable(&a.cq)
        .shared_receive_queue(&inbox.queue)
        .build();
    assert_error(member, invalid, &["only through an XRC target"]);
    let second = lab.worker.shared_receive_queue(&a.cq).xrc(&domain).build();
    assert_error(second, invalid, &["nothing else uses"]);

    // It is dropped with a message unpolled, and the completion queue then serves another.
    inbox.queue.fill_receives(&inbox.pool, 0);
    a.post(Request::send(b"unpolled").signaled().to(inbox.number))?;
    a.done();
    drop(inbox.queue);
    assert_all_returned(&inbox.pool);
    let (mut near, mut far) = (
        lab.end_on(inbox.cq, Worker::reliable, |qp| qp),
        lab.end(|qp| qp),
    );
    connect(&mut near, &mut far);
    (0..20).for_each(|_| lab.assert_carries(&mut far, &mut near));
    Ok(())
}

mod soft {
    use super::*;

    on_both_paths!(a_target_delivers_to_the_queue_of_another_host_process on threaded());

    /// The devices of one soft fabric stand for the processes of a host.
    fn a_target_delivers_to_the_queue_of_another_host_process(lab: &Lab) -> Outcome {
        let (fabric, file) = (tempfile::tempdir()?, tempfile::tempfile()?);
        let plug = || threaded().fabric(fabric.path()).plug();
        let nics = [plug()?, plug()?];
        {
            let [here, there] = nics.each_ref().map(|nic| Device::open(nic.name()).unwrap());
            let (ours, theirs) = (
                XrcDomain::shared(&here, &file)?,
                XrcDomain::shared(&there, &file)?,
            );
            let (near, far) = (
                lab.worker_on(&here).build()?,
                lab.worker_on(&there).build()?,
            );
            let (cq, mut target) = (near.completion_queue(8)?, XrcTarget::new(&ours)?);
            let patient = ConnectOptions::new().timeout(22);
            let mut sender = near.xrc_sender(&cq).connect_options(patient).build()?;
            sender.connect(&target.endpoint())?;
            target.connect(&sender.endpoint())?;
            let opened = XrcTarget::open(&theirs, target.number())?;
            let mut inboxes = [Inbox::new(&near, &ours)?, Inbox::new(&far, &theirs)?];
            for round in 0..6 {
                let inbox = &mut inboxes[usize::from(round) % 2];
                inbox.queue.fill_receives(&inbox.pool, 0);
                sender.post(Request::send(&[round]).signaled().to(inbox.number))?;
                let got = lab.done(&inbox.cq);
                assert_eq!(got.qp(), opened.number());
                assert_eq!(*got.received().unwrap(), [round]);
                lab.done(&cq);
            }
        }
        for nic in nics {
            assert_eq!(
                (nic.take_violations(), nic.live_objects().total()),
                (vec![], 0)
            );
        }
        Ok(())
    }
}
