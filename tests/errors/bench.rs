//! Two queue pairs with a page each, and a record of all that they see.

use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use mlx5_direct::op::Op;
use mlx5_direct::transport::*;
use mlx5_direct::*;
use mlx5_softnic::SoftDevice;

pub const PAGE: usize = 4096;
pub const ALL: Access = Access::LOCAL_WRITE
    .union(Access::REMOTE_READ)
    .union(Access::REMOTE_WRITE)
    .union(Access::REMOTE_ATOMIC);

/// Only a failing row waits this long.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long an outcome must hold, since some say that nothing happens.
const QUIET: Duration = Duration::from_millis(50);

pub trait Kind: Receives + Sized {
    fn build(worker: &Worker, cq: &CompletionQueue) -> QueuePairBuilder<Self>;
    fn join(_: &mut QueuePair<Self>, _: &Endpoint) {}
}

impl Kind for Reliable {
    fn build(worker: &Worker, cq: &CompletionQueue) -> QueuePairBuilder<Self> {
        worker.reliable(cq)
    }

    fn join(qp: &mut QueuePair<Self>, peer: &Endpoint) {
        qp.connect(peer).unwrap();
    }
}

impl Kind for Unreliable {
    fn build(worker: &Worker, cq: &CompletionQueue) -> QueuePairBuilder<Self> {
        worker.unreliable(cq)
    }

    fn join(qp: &mut QueuePair<Self>, peer: &Endpoint) {
        qp.connect(peer).unwrap();
    }
}

impl Kind for Datagram {
    fn build(worker: &Worker, cq: &CompletionQueue) -> QueuePairBuilder<Self> {
        worker.datagram(cq)
    }
}

#[repr(align(4096))]
struct Page([AtomicU8; PAGE]);

impl Page {
    fn register(&self, domain: &ProtectionDomain, access: Access) -> Registration {
        let start = self.0.as_ptr().cast_mut().cast();
        // SAFETY: `End` drops the page last, and reaches it only through atomics.
        unsafe { Registration::new(domain, start, PAGE, access) }.unwrap()
    }
}

pub struct End<T: Kind> {
    pub qp: QueuePair<T>,
    cq: CompletionQueue,
    memory: Registration,
    page: Box<Page>,
    fill: u8,
    completions: Vec<String>,
    events: Vec<&'static str>,
}

impl<T: Kind> End<T> {
    fn new(device: &Device, worker: &Worker, fill: u8) -> Self {
        let cq = worker.completion_queue(16).unwrap();
        let page = Box::new(Page([(); PAGE].map(|()| AtomicU8::new(fill))));
        let builder = T::build(worker, &cq).send_depth(8).receive_depth(4);
        Self {
            qp: builder.build().unwrap(),
            cq,
            memory: page.register(device.as_ref(), ALL),
            page,
            fill,
            completions: Vec::new(),
            events: Vec::new(),
        }
    }

    pub fn fail(&mut self) {
        self.qp.modify(&QpAttributes::to(QpState::Error)).unwrap();
    }

    fn note(&mut self, posted: Result<(), PostError>) {
        let refusal = posted.err().map(|refusal| format!("{refusal:?}"));
        self.completions.extend(refusal);
    }

    fn outcome(&mut self) -> Vec<String> {
        let polled = self.cq.poll().map(|outcome| match outcome {
            Ok(_) => "ok".to_owned(),
            Err(failed) => format!("{:?}", failed.status()),
        });
        self.completions.extend(polled);
        let mut words = self.completions.clone();
        words.extend(self.events.iter().map(ToString::to_string));
        let state = Some(self.qp.state().unwrap()).filter(|&state| state != QpState::ReadyToSend);
        words.extend(state.map(|state| format!("{state:?}")));
        let is_changed = |byte: &AtomicU8| byte.load(Ordering::Acquire) != self.fill;
        words.extend(
            self.page
                .0
                .iter()
                .any(is_changed)
                .then(|| "written".to_owned()),
        );
        words
    }
}

pub struct Bench<T: Kind> {
    pub requester: End<T>,
    pub responder: End<T>,
    device: Device,
    path: Path,
}

impl<T: Kind> Bench<T> {
    pub fn run(scenario: fn(&mut Self), model: &str, rxe: Option<&str>) {
        let named = env::var("MLX5_DIRECT_TEST_DEVICE").unwrap_or_default();
        let nic = (named.trim().is_empty()).then(|| SoftDevice::builder().plug().unwrap());
        let device = Device::open(nic.as_ref().map_or(&named, |nic| nic.name())).unwrap();
        let (paths, expected): (&[Path], &str) = match device.info().is_mlx5 {
            true => (&[Path::Direct, Path::Verbs], model),
            false => (&[Path::Verbs], rxe.unwrap_or(model)),
        };
        for &path in paths {
            let worker = Worker::builder(&device).path(path).build().unwrap();
            let mut bench = Self {
                requester: End::new(&device, &worker, 0x11),
                responder: End::new(&device, &worker, 0x22),
                device: device.clone(),
                path,
            };
            T::join(&mut bench.requester.qp, &bench.responder.qp.endpoint());
            T::join(&mut bench.responder.qp, &bench.requester.qp.endpoint());
            scenario(&mut bench);
            bench.expect(expected);
        }
    }

    /// Waits for this outcome, which must then hold.
    pub fn expect(&mut self, expected: &str) {
        let start = Instant::now();
        while self.outcome() != expected && start.elapsed() < PATIENCE {
            thread::sleep(QUIET / 5);
        }
        thread::sleep(QUIET);
        assert_eq!(self.outcome(), expected, "on the {} path", self.path);
    }

    fn outcome(&mut self) -> String {
        while let Some(event) = self.device.next_event(Duration::ZERO).unwrap() {
            let (name, number) = match event {
                Event::QpFatal(number) => ("QpFatal", number),
                Event::QpRequestError(number) => ("QpRequestError", number),
                Event::QpAccessError(number) => ("QpAccessError", number),
                other => panic!("unexpected event: {other}"),
            };
            let ends = [&mut self.requester, &mut self.responder];
            let end = ends.into_iter().find(|end| end.qp.number() == number);
            end.expect("an event of these queue pairs")
                .events
                .push(name);
        }
        let divider = vec!["|".to_owned()];
        let words = [self.requester.outcome(), divider, self.responder.outcome()];
        words.concat().join(" ")
    }

    pub fn domain(&self) -> ProtectionDomain {
        self.device.as_ref().clone()
    }

    pub fn another_domain(&self) -> ProtectionDomain {
        ProtectionDomain::new(&self.device).unwrap()
    }

    /// Gives the requester's page new keys, and takes the old ones away.
    pub fn register_requester(&mut self, domain: &ProtectionDomain, access: Access) {
        self.requester.memory = self.requester.page.register(domain, access);
    }

    pub fn register_responder(&mut self, domain: &ProtectionDomain, access: Access) {
        self.responder.memory = self.responder.page.register(domain, access);
    }

    /// The start of the requester's page.
    pub fn source(&self, len: usize) -> Sge {
        self.requester.memory.sge(0, len).unwrap()
    }

    /// Somewhere in the responder's page, apart from `target`.
    pub fn sink(&self, len: usize) -> Sge {
        self.responder.memory.sge(PAGE / 2, len).unwrap()
    }

    /// The start of the responder's page.
    pub fn target(&self) -> RemoteAddress {
        self.responder.memory.remote().start()
    }

    pub fn receive(&mut self, into: Sge) {
        // SAFETY: the memory is the responder's page, which outlives its queue pair.
        let posted = unsafe { self.responder.qp.receive_raw(into, 0) };
        self.responder.note(posted);
    }

    pub fn post<O: Op, P: Payload<Error = PostError>, D: Addressee>(
        &mut self,
        request: Request<O, P, D>,
    ) where
        T: Carries<O> + Reaches<D>,
    {
        // SAFETY: the memory is the requester's page, which outlives its queue pair; the device
        // refuses the keys and ranges that are not.
        let posted = unsafe { self.requester.qp.post_raw(request.signaled()) };
        self.requester.note(posted);
    }
}

impl Bench<Reliable> {
    pub fn reconnect(&mut self, options: impl Fn(ConnectOptions) -> ConnectOptions) {
        let options = options(ConnectOptions::new());
        self.reconnect_each(options, options);
    }

    pub fn reconnect_with_responder_mtu(&mut self, bytes: usize) {
        let options = ConnectOptions::new();
        self.reconnect_each(options, options.mtu(Mtu::new(bytes).unwrap()));
    }

    fn reconnect_each(&mut self, requester: ConnectOptions, responder: ConnectOptions) {
        let (a, b) = (&mut self.requester.qp, &mut self.responder.qp);
        a.reset().unwrap();
        b.reset().unwrap();
        a.connect_with(&b.endpoint(), &requester).unwrap();
        b.connect_with(&a.endpoint(), &responder).unwrap();
    }
}

impl Bench<Datagram> {
    /// Sends to the responder's endpoint as `alter` leaves it.
    pub fn send_datagram(&mut self, payload: Sge, alter: impl Fn(&mut Endpoint)) {
        let mut peer = self.responder.qp.endpoint();
        alter(&mut peer);
        let destination = self.requester.qp.destination(&peer).unwrap();
        self.post(Request::send(payload).to(&destination));
    }
}
