//! One test's device and worker.

use std::cell::Cell;
use std::sync::{Condvar, Mutex};
use std::time::Instant;
use std::{env, thread};

use super::*;

pub const DEVICE: &str = "MLX5_DIRECT_TEST_DEVICE";

/// A place among the few tests that run at once, so that together they pin less than the 8 MiB that
/// an ordinary user may, however many cores there are.
struct Seat;

static FREE_SEATS: Mutex<usize> = Mutex::new(4);
static SEAT_FREED: Condvar = Condvar::new();

impl Seat {
    fn take() -> Self {
        let free = FREE_SEATS.lock().unwrap();
        *SEAT_FREED.wait_while(free, |free| *free == 0).unwrap() -= 1;
        Self
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        *FREE_SEATS.lock().unwrap() += 1;
        SEAT_FREED.notify_one();
    }
}

pub struct Lab {
    pub worker: Worker,
    pub device: Device,
    nic: Option<SoftDevice>,
    /// Waiting then drives the device, which is what a stepped one needs.
    steps: bool,
    leaks: Cell<bool>,
}

impl Lab {
    /// Runs `body` on `soft`, or else on the named device, or else on a default soft one.
    pub fn run(path: Option<Path>, soft: Option<SoftDeviceBuilder>, body: fn(&Lab) -> Outcome) {
        let named = env::var(DEVICE).ok().filter(|name| !name.trim().is_empty());
        let steps = soft.is_some();
        assert_eq!(steps, process::test_name().contains("soft::"));
        if steps && named.is_some() {
            // A process that has plugged a soft device sees no real one any more.
            return in_own_process(|child| child, || unreachable!());
        }
        let _seat = Seat::take();
        let nic = named
            .is_none()
            .then(|| soft.unwrap_or_default().plug().unwrap());
        let name = nic.as_ref().map(SoftDevice::name).or(named.as_deref());
        let device = Device::open(name.unwrap()).unwrap();
        let worker = match path {
            // Any other device must get the fallback without being asked.
            Some(path) if device.info().is_mlx5 || path == Path::Direct => {
                Worker::builder(&device).path(path).build().unwrap()
            }
            _ => Worker::new(&device).unwrap(),
        };
        assert_eq!(worker.path(), path.unwrap_or(worker.path()));
        let lab = Self {
            worker,
            device,
            nic,
            steps,
            leaks: Cell::new(false),
        };
        let Ok(()) = body(&lab);
        lab.close();
    }

    fn close(self) {
        drop((self.worker, self.device));
        let Some(nic) = self.nic else { return };
        let violations = nic.take_violations();
        let listed: Vec<String> = violations.iter().map(ToString::to_string).collect();
        assert!(listed.is_empty(), "{}", listed.join("\n"));
        let live = nic.live_objects();
        assert_eq!(live.total() > 0, self.leaks.get(), "left over: {live:?}");
        if !self.leaks.get() {
            assert_eq!(nic.refused_destroys(), 0, "destroyed twice or too early");
        }
    }

    /// The test must then end with objects left over.
    pub fn expect_leak(&self) {
        self.leaks.set(true);
    }

    pub fn nic(&self) -> &SoftDevice {
        assert!(self.steps, "only a `soft::` test may use the soft NIC");
        self.nic.as_ref().unwrap()
    }

    /// Lets the soft NIC do all that it can.
    pub fn settle(&self) {
        while self.nic().step() > 0 {}
    }

    /// The options of another worker on the same path.
    pub fn worker_on(&self, domain: &impl AsRef<ProtectionDomain>) -> WorkerBuilder {
        Worker::builder(domain).path(self.worker.path())
    }

    #[track_caller]
    pub fn pool(&self, count: usize, capacity: usize) -> BufferPool {
        BufferPool::new(&self.device, count, capacity).unwrap()
    }

    #[track_caller]
    pub fn region(&self, len: usize) -> Region<RemoteWrite> {
        Region::new(&self.device, len).unwrap()
    }

    #[track_caller]
    pub fn cq(&self, capacity: usize) -> CompletionQueue {
        self.worker.completion_queue(capacity).unwrap()
    }

    /// Tries `attempt` until it gives something.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = attempt() {
                return found;
            }
            assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
            if !self.steps || self.nic().step() == 0 {
                thread::sleep(Duration::from_micros(20));
            }
        }
    }

    #[track_caller]
    pub fn next(&self, cq: &CompletionQueue) -> Result<Completion, Failed> {
        self.until("a completion", || cq.poll().next())
    }

    #[track_caller]
    pub fn done(&self, cq: &CompletionQueue) -> Completion {
        self.next(cq).unwrap()
    }

    #[track_caller]
    pub fn event(&self) -> Event {
        self.until("an event", || {
            self.device.next_event(Duration::ZERO).unwrap()
        })
    }

    /// An RC queue pair with a completion queue of its own, not yet connected.
    #[track_caller]
    pub fn end(&self, options: impl Fn(Builder) -> Builder) -> End<'_> {
        self.end_on(self.cq(256), Worker::reliable, options)
    }

    /// A queue pair of the transport that `start` makes.
    #[track_caller]
    pub fn end_on<T: Transport>(
        &self,
        cq: CompletionQueue,
        start: fn(&Worker, &CompletionQueue) -> Builder<T>,
        options: impl Fn(Builder<T>) -> Builder<T>,
    ) -> End<'_, T> {
        let qp = options(start(&self.worker, &cq)).build().unwrap();
        End { qp, cq, lab: self }
    }

    /// Two RC queue pairs that are connected to each other.
    #[track_caller]
    pub fn pair(&self) -> (End<'_>, End<'_>) {
        self.pair_with(|qp| qp)
    }

    #[track_caller]
    pub fn pair_with(&self, options: impl Fn(Builder) -> Builder) -> (End<'_>, End<'_>) {
        let (mut a, mut b) = (self.end(&options), self.end(&options));
        connect(&mut a, &mut b);
        (a, b)
    }

    /// Sends one message from `from` to `to`, and checks that it arrives. Both must be idle.
    #[track_caller]
    pub fn assert_carries<T: Paired>(&self, from: &mut End<'_, T>, to: &mut End<'_, T>) {
        let (pool, message) = (self.pool(2, 200), pattern(200, 200));
        to.receive(pool.take().unwrap(), 1).unwrap();
        from.send(pool.copy_of(&message).unwrap(), 2).unwrap();
        assert_eq!(*to.message(), *message);
        assert_eq!(from.done().id(), 2);
    }
}
