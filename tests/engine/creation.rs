//! Creation that fails at each step in turn, and leaves nothing behind.
//!
//! To have valgrind look for leaked memory as well:
//!
//! ```text
//! MLX5_DIRECT_TEST_CHILD=1 valgrind --leak-check=full --errors-for-leak-kinds=definite,indirect \
//!     --undef-value-errors=no --error-exitcode=1 TEST_BINARY --test-threads 1 a_refused_command
//! ```

mod soft {
    use mlx5_softnic::Faults;
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    use crate::support::*;

    /// Makes one of everything, with buffers of `pool` posted early.
    fn set_up(lab: &Lab, pool: &BufferPool) -> Result<()> {
        let device = Device::open(lab.device.name())?;
        let domain = ProtectionDomain::new(&device)?;
        let worker = lab.worker_on(&domain).build()?;
        let cq = worker.completion_queue(32)?;
        let stamping = worker.completion_queue_with(8, CqOptions::new().timestamps(true))?;
        let mut shared = worker.shared_receive_queue(&cq).depth(3).build()?;
        shared.receive(pool.take()?, 0)?;
        let mut a = worker.reliable(&cq).receive_cq(&stamping).build()?;
        a.receive(pool.take()?, 0)?;
        let mut b = worker.reliable(&cq).shared_receive_queue(&shared).build()?;
        a.connect(&b.endpoint())?;
        b.connect(&a.endpoint())?;

        let _pool = BufferPool::new(&domain, 4, 64)?;
        let _window = Region::<Windowed>::new(&domain, 64)?.window(WindowKind::Type2)?;
        let _memory = DeviceMemory::new(&domain, 64)?;
        let _unreliable = worker.unreliable(&cq).build()?;
        let datagram = worker.datagram(&cq).build()?;
        let _destination = datagram.destination(&datagram.endpoint())?;

        let (xrc, xrc_cq) = (XrcDomain::new(&device)?, worker.completion_queue(8)?);
        let _inbox = worker
            .shared_receive_queue(&xrc_cq)
            .depth(3)
            .xrc(&xrc)
            .build()?;
        let _ends = (worker.xrc_sender(&cq).build()?, XrcTarget::new(&xrc)?);
        if worker.path() == Path::Direct {
            let target = worker.dc_target(&shared).build()?;
            worker
                .dc_initiator(&cq)
                .build()?
                .destination(&target.endpoint())?;
        }
        Ok(())
    }

    fn open_descriptors() -> usize {
        std::fs::read_dir("/proc/self/fd").unwrap().count()
    }

    /// Runs `attempt` with 0, 1, 2 and so on until it says that it is through.
    fn each_step(lab: &Lab, mut attempt: impl FnMut(u64, &BufferPool) -> bool) -> u64 {
        let pool = lab.pool(2, 8);
        let holdings = || (lab.nic().live_objects(), open_descriptors());
        set_up(lab, &pool).unwrap();
        let before = holdings();
        let through = (0..200).find(|&step| {
            let through = attempt(step, &pool);
            lab.settle();
            assert_eq!(holdings(), before, "after step {step}");
            assert_all_returned(&pool);
            through
        });
        through.expect("set-up never got through")
    }

    fn a_refused_command_leaves_nothing_behind(lab: &Lab) -> Outcome {
        let mut failures = 0;
        each_step(lab, |step, pool| {
            lab.nic()
                .set_faults(Faults::new(0).failed_creation_after(step));
            let Err(error) = set_up(lab, pool) else {
                // The fallback shrugs some failures off. Set-up is through when the fault is still due.
                return ProtectionDomain::new(&lab.device).is_err();
            };
            assert_says(&error, &["ibv_", "failed"]);
            failures += 1;
            false
        });
        assert!(failures >= 20, "only {failures} steps failed");
        Ok(())
    }

    fn running_out_of_descriptors_leaves_nothing_behind(lab: &Lab) -> Outcome {
        let usual = getrlimit(Resource::Nofile);
        let steps = each_step(lab, |step, pool| {
            let current = Some(open_descriptors() as u64 - 1 + step);
            setrlimit(Resource::Nofile, Rlimit { current, ..usual }).unwrap();
            let outcome = set_up(lab, pool);
            setrlimit(Resource::Nofile, usual).unwrap();
            outcome.is_ok()
        });
        assert!(steps >= 7, "only {steps} descriptors were needed");
        Ok(())
    }

    // Descriptors can be counted only in a process that runs nothing else.
    alone_on_both_paths!(a_refused_command_leaves_nothing_behind on roce());
    alone_on_both_paths!(running_out_of_descriptors_leaves_nothing_behind on roce());
}
