//! The features that do not depend on the transport, tried on each of them.

mod soft {
    use std::time::Duration;

    use crate::support::*;

    on_both_paths!(
        lists_and_device_memory_are_sent on stepped(),
        a_sleeper_wakes_to_a_stamped_message on roce(),
    );
    on_direct_path!(compressed_runs_keep_their_shared_buffers on stepped());

    /// What a test does with a sender, whose requests go to `to`, and the queue that they reach.
    trait Trial {
        fn run<T, D>(lab: &Lab, sender: &mut End<'_, T>, to: D, inbox: &mut Inbox) -> Outcome
        where
            T: Carries<op::Send> + Reaches<D>,
            D: Addressee;
    }

    struct Inbox {
        queue: SharedReceiveQueue,
        cq: CompletionQueue,
        pool: BufferPool,
    }

    impl Inbox {
        fn new(lab: &Lab, options: CqOptions, xrc: Option<&XrcDomain>) -> Outcome<Self> {
            let cq = lab.worker.completion_queue_with(32, options)?;
            let mut builder = lab.worker.shared_receive_queue(&cq).depth(31);
            if let Some(domain) = xrc {
                builder = builder.xrc(domain);
            }
            let (mut queue, pool) = (builder.build()?, lab.pool(31, 100));
            queue.fill_receives(&pool, 0);
            Ok(Self { queue, cq, pool })
        }
    }

    fn sender<T: Sends>(
        lab: &Lab,
        start: fn(&Worker, &CompletionQueue) -> Builder<T>,
    ) -> End<'_, T> {
        lab.end_on(lab.cq(64), start, |qp| qp.send_depth(32).max_gather(2))
    }

    fn on_paired<T: Paired, R: Trial>(
        lab: &Lab,
        options: CqOptions,
        start: fn(&Worker, &CompletionQueue) -> Builder<T>,
    ) -> Outcome {
        let (mut a, mut inbox) = (sender(lab, start), Inbox::new(lab, options, None)?);
        let mut b = start(&lab.worker, &inbox.cq)
            .shared_receive_queue(&inbox.queue)
            .build()?;
        connect(&mut a, &mut b);
        R::run(lab, &mut a, (), &mut inbox)
    }

    fn xrc<'a>(
        lab: &'a Lab,
        options: CqOptions,
    ) -> Outcome<(End<'a, XrcSender>, XrcTarget, Inbox)> {
        let (mut a, domain) = (
            sender(lab, Worker::xrc_sender),
            XrcDomain::new(&lab.device)?,
        );
        let mut target = XrcTarget::new(&domain)?;
        a.connect(&target.endpoint())?;
        target.connect(&a.endpoint())?;
        Ok((a, target, Inbox::new(lab, options, Some(&domain))?))
    }

    /// `options` are those of the receiving completion queue.
    fn on_each<R: Trial>(lab: &Lab, options: CqOptions) -> Outcome {
        on_paired::<_, R>(lab, options, Worker::reliable)?;
        on_paired::<_, R>(lab, options, Worker::unreliable)?;

        let (mut a, mut inbox) = (
            sender(lab, Worker::datagram),
            Inbox::new(lab, options, None)?,
        );
        let b = lab
            .worker
            .datagram(&inbox.cq)
            .shared_receive_queue(&inbox.queue)
            .build()?;
        let to = a.destination(&b.endpoint())?;
        R::run(lab, &mut a, &to, &mut inbox)?;

        let (mut a, _target, mut inbox) = xrc(lab, options)?;
        R::run(lab, &mut a, inbox.queue.number()?, &mut inbox)?;

        if lab.worker.path() == Path::Direct {
            let (mut a, mut inbox) = (
                sender(lab, Worker::dc_initiator),
                Inbox::new(lab, options, None)?,
            );
            let target = lab.worker.dc_target(&inbox.queue).build()?;
            let to = a.destination(&target.endpoint())?;
            R::run(lab, &mut a, &to, &mut inbox)?;
        }
        Ok(())
    }

    fn lists_and_device_memory_are_sent(lab: &Lab) -> Outcome {
        struct Payloads;
        impl Trial for Payloads {
            fn run<T, D>(lab: &Lab, a: &mut End<'_, T>, to: D, inbox: &mut Inbox) -> Outcome
            where
                T: Carries<op::Send> + Reaches<D>,
                D: Addressee,
            {
                let (pool, mut memory) = (lab.pool(2, 8), DeviceMemory::new(&lab.device, 16)?);
                let list = BufferList::from_iter([pool.copy_of(b"pay")?, pool.copy_of(b"load")?]);
                let mut batch = a.batch();
                batch.post(Request::send(&[&b"payl"[..], b"oad"]).to(to))?;
                batch.post(Request::send(list).id(1).to(to))?;
                batch.post(Request::send(memory.stage(b"payload")?).id(2).to(to))?;
                batch.defer();
                let ids: Vec<u64> = a.drain().iter().map(Completion::id).collect();
                assert_eq!(ids, [1, 2], "{:?}", a.qp);
                for _ in 0..3 {
                    assert_eq!(*lab.done(&inbox.cq).received().unwrap(), *b"payload");
                }
                Ok(())
            }
        }
        on_each::<Payloads>(lab, CqOptions::new())
    }

    fn a_sleeper_wakes_to_a_stamped_message(lab: &Lab) -> Outcome {
        struct Wake;
        impl Trial for Wake {
            fn run<T, D>(lab: &Lab, a: &mut End<'_, T>, to: D, inbox: &mut Inbox) -> Outcome
            where
                T: Carries<op::Send> + Reaches<D>,
                D: Addressee,
            {
                assert!(inbox.cq.arm_solicited()?);
                for (request, wakes) in [
                    (Request::send(()), false),
                    (Request::send(()).solicited(), true),
                ] {
                    a.post(request.immediate(wakes.into()).to(to))?;
                    lab.settle();
                    assert_eq!(is_readable(&inbox.cq, Duration::ZERO), wakes, "{:?}", a.qp);
                }
                let (first, second) = (lab.done(&inbox.cq), lab.done(&inbox.cq));
                assert_eq!([first.immediate(), second.immediate()], [Some(0), Some(1)]);
                assert!(first.timestamp().unwrap() < second.timestamp().unwrap());
                Ok(())
            }
        }
        on_each::<Wake>(lab, CqOptions::new().timestamps(true))
    }

    fn compressed_runs_keep_their_shared_buffers(lab: &Lab) -> Outcome {
        struct Runs;
        impl Trial for Runs {
            fn run<T, D>(lab: &Lab, a: &mut End<'_, T>, to: D, inbox: &mut Inbox) -> Outcome
            where
                T: Carries<op::Send> + Reaches<D>,
                D: Addressee,
            {
                for run in 1..=31 {
                    let message = |n: usize| pattern(n as u64, (n + run) % 60);
                    let mut batch = a.batch();
                    (0..run).try_for_each(|n| batch.post(Request::send(&message(n)).to(to)))?;
                    batch.ring();
                    a.drain();
                    for n in 0..run {
                        assert_eq!(*lab.done(&inbox.cq).received().unwrap(), *message(n));
                    }
                    assert_eq!(inbox.queue.fill_receives(&inbox.pool, 0), run);
                }
                Ok(())
            }
        }
        on_each::<Runs>(lab, CqOptions::new().compression(true))
    }
}
