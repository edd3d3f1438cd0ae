//! The side that posts through the engine's direct path.

use mlx5_direct::transport::{
    Datagram, DcInitiator, DcTarget, Receives, Reliable, Sends, Unreliable, XrcSender,
};
use mlx5_direct::{
    Buffer, BufferList, BufferPool, Completion, CompletionQueue, ConnectOptions, DcKey,
    Destination, Device, Failed, Operation, Path, PortNumber, QKey, QpAttributes, QpState,
    QueuePair, QueuePairBuilder, Region, SharedReceiveQueue, SrqNumber, WindowKind, Worker,
    XrcDomain, XrcTarget,
};
use mlx5_softnic::Link;

use super::canonical::{Area, Names};
use super::engine_post::{Memory, post_group, with_sink};
use super::script::*;

/// The shortest ring that takes the widest request, so that laps are cheap.
const SEND_DEPTH: usize = 4;

/// The address of the device's port.
#[derive(Clone, Copy)]
pub struct Port {
    pub lid: u16,
    pub gid: [u8; 16],
    pub gid_index: u8,
}

enum Ends {
    Rc(QueuePair<Reliable>, QueuePair<Reliable>),
    Uc(QueuePair<Unreliable>, QueuePair<Unreliable>),
    Ud(QueuePair<Datagram>, QueuePair<Datagram>, Destination),
    Xrc(QueuePair<XrcSender>, XrcTarget, SrqNumber),
    Dc(
        QueuePair<DcInitiator>,
        QueuePair<DcTarget>,
        Destination<DcInitiator>,
    ),
}

macro_rules! with_both {
    ($ends:expr, |$requester:pat_param, $responder:pat_param| $body:expr) => {
        match $ends {
            Ends::Rc($requester, $responder) => $body,
            Ends::Uc($requester, $responder) => $body,
            Ends::Ud($requester, $responder, _) => $body,
            Ends::Xrc($requester, $responder, _) => $body,
            Ends::Dc($requester, $responder, _) => $body,
        }
    };
}

pub struct Engine {
    setup: Setup,
    ends: Ends,
    shared: Option<SharedReceiveQueue>,
    cqs: Vec<CompletionQueue>,
    memory: Memory,
    device: Device,
}

fn options() -> ConnectOptions {
    ConnectOptions::new()
        .service_level(SERVICE_LEVEL)
        .traffic_class(TRAFFIC_CLASS)
        .flow_label(FLOW_LABEL)
        .hop_limit(HOP_LIMIT)
        .rnr_retries(RNR_RETRIES)
}

fn requester<T: Sends>(builder: QueuePairBuilder<T>) -> QueuePair<T> {
    let builder = builder.send_depth(SEND_DEPTH).connect_options(options());
    let builder = builder.max_inline(MAX_INLINE).max_gather(MAX_GATHER);
    builder.build().unwrap()
}

fn responder<T: Receives>(
    builder: QueuePairBuilder<T>,
    setup: Setup,
    shared: Option<&SharedReceiveQueue>,
) -> QueuePair<T> {
    let builder = match shared {
        Some(shared) => builder.shared_receive_queue(shared),
        None => builder.receive_depth(RECEIVE_DEPTH),
    };
    let builder = builder.max_scatter(setup.max_scatter());
    builder.connect_options(options()).build().unwrap()
}

impl Engine {
    pub fn new(name: &str, setup: Setup) -> Self {
        let device = Device::open(name).unwrap();
        let worker = Worker::builder(&device).path(Path::Direct).build().unwrap();
        // Both ends share one queue, but where XRC forbids it.
        let domain = (setup.transport == Transport::Xrc).then(|| XrcDomain::new(&device).unwrap());
        let cqs = (0..=usize::from(domain.is_some())).map(|_| worker.completion_queue(256));
        let cqs: Vec<_> = cqs.map(Result::unwrap).collect();
        let (cq, last_cq) = (&cqs[0], &cqs[cqs.len() - 1]);
        let shared = setup.is_shared().then(|| {
            let mut builder = worker.shared_receive_queue(last_cq).depth(RECEIVE_DEPTH);
            if let Some(domain) = &domain {
                builder = builder.xrc(domain);
            }
            builder.max_scatter(setup.max_scatter()).build().unwrap()
        });
        macro_rules! connected {
            ($kind:path, $a:expr, $b:expr $(, $more:expr)?) => {{
                let (mut a, mut b) = (requester($a), $b);
                a.connect(&b.endpoint()).unwrap();
                b.connect_with(&a.endpoint(), &options()).unwrap();
                $kind(a, b $(, $more)?)
            }};
        }
        let queue = shared.as_ref();
        let ends = match setup.transport {
            Transport::Rc => {
                let b = responder(worker.reliable(cq), setup, queue);
                connected!(Ends::Rc, worker.reliable(cq), b)
            }
            Transport::Uc => {
                let b = responder(worker.unreliable(cq), setup, queue);
                connected!(Ends::Uc, worker.unreliable(cq), b)
            }
            Transport::Xrc => {
                let b = XrcTarget::new(domain.as_ref().unwrap()).unwrap();
                let number = queue.unwrap().number().unwrap();
                connected!(Ends::Xrc, worker.xrc_sender(cq), b, number)
            }
            Transport::Ud => {
                let builder = || worker.datagram(cq).qkey(QKey::new(QKEY));
                let (a, b) = (requester(builder()), responder(builder(), setup, queue));
                let destination = a.destination(&b.endpoint()).unwrap();
                Ends::Ud(a, b, destination)
            }
            Transport::Dc => {
                let b = worker.dc_target(queue.unwrap()).dc_key(DcKey::new(DC_KEY));
                let b = b.connect_options(options()).build().unwrap();
                let a = requester(worker.dc_initiator(cq));
                let destination = a.destination(&b.endpoint()).unwrap();
                Ends::Dc(a, b, destination)
            }
        };

        let arena: Region<mlx5_direct::RemoteWrite> = Region::new(&device, ARENA_BYTES).unwrap();
        let windowed: Region<mlx5_direct::Windowed> = Region::new(&device, WINDOWED_BYTES).unwrap();
        let kinds = (0..WINDOWS).map(|index| [WindowKind::Type1, WindowKind::Type2][index.min(1)]);
        let windows: Vec<_> = kinds.map(|kind| windowed.window(kind).unwrap()).collect();
        let area = |words: &[std::sync::atomic::AtomicU64], key| {
            let start = words.as_ptr().cast_mut().cast();
            Area::of(
                std::ptr::slice_from_raw_parts_mut(start, size_of_val(words)),
                key,
            )
        };
        let names = Names {
            requester: with_both!(&ends, |a, _| a.number().get()),
            responder: with_both!(&ends, |_, b| b.number().get()),
            xrc_queue: domain.map_or(0, |_| queue.unwrap().number().unwrap().get()),
            // On mlx5 a region's two keys are one number.
            arena: area(arena.words(), Some(arena.remote().start().key().get())),
            windowed: area(windowed.words(), None),
            windows: windows.iter().map(|window| window.key().get()).collect(),
            ..Names::default()
        };
        let memory = Memory {
            names,
            pool: BufferPool::new(&device, 128, BUFFER_BYTES).unwrap(),
            arena,
            windows,
        };
        Self {
            setup,
            ends,
            shared,
            cqs,
            memory,
            device,
        }
    }

    pub fn port(&self) -> Port {
        let number = PortNumber::new(1);
        let entry = self.device.default_gid(number).unwrap();
        Port {
            lid: self.device.port(number).unwrap().lid.get(),
            gid: entry.gid.get(),
            gid_index: entry.index.get(),
        }
    }

    /// How many blocks the requester's ring has, found by filling it.
    pub fn measure_ring(mut self) -> usize {
        let mut flush = || with_both!(&mut self.ends, |a, _| a.flush(0));
        let posted = (0..).take_while(|_| flush().is_ok()).count();
        assert_eq!(flush(), Err(mlx5_direct::PostError::QueueFull));
        posted.next_power_of_two()
    }

    fn success(&self, done: &Completion, round: &Round) -> Success {
        let names = &self.memory.names;
        let sender = match round.receives.iter().find(|one| one.id == done.id()) {
            Some(receive) if receive.form == Form::Buffer => done.sender(),
            _ => done.sender_from(&[0; GRH_BYTES]),
        };
        Success {
            operation: done.operation(),
            received_len: done.received_len(),
            immediate: done.immediate(),
            invalidated_key: done
                .invalidated_key()
                .map(|key| names.window_key(key.get())),
            sender: sender.map(|sender| Sender {
                qp: names.qp(sender.qp.get()),
                lid: (self.setup.link == Link::InfiniBand).then_some(sender.lid.get()),
                has_gid: sender.gid.is_some(),
            }),
        }
    }

    fn outcome(&self, done: Result<Completion, Failed>, round: &Round) -> Outcome {
        let (id, qp, result) = match &done {
            Ok(done) => (done.id(), done.qp(), Ok(self.success(done, round))),
            Err(failed) => {
                let failure = (failed.status(), failed.vendor_code());
                (failed.id(), failed.qp().unwrap(), Err(failure))
            }
        };
        let requests = round.requests().map(|one| (one.id, one.form));
        let receives = round.receives.iter().map(|one| (one.id, one.form));
        let form = requests.chain(receives).find(|one| one.0 == id);
        let buffers: Vec<Buffer> = match form.map(|one| one.1) {
            Some(Form::Buffer) => {
                let buffer = done.map_or_else(Failed::into_buffer, Completion::into_buffer);
                vec![buffer.expect("the buffer comes back")]
            }
            Some(Form::List) => {
                let list = done.map_or_else(Failed::into_list, Completion::into_list);
                let mut list: BufferList = list.unwrap_or_default();
                std::iter::from_fn(|| list.pop_front()).collect()
            }
            _ => Vec::new(),
        };
        if let (Ok(success), false) = (&result, buffers.is_empty())
            && success.operation == Operation::Receive
        {
            let held: usize = buffers.iter().map(|buffer| buffer.len()).sum();
            assert_eq!(Some(held), success.received_len);
        }
        for buffer in buffers {
            self.memory.copy_back(buffer);
        }
        let qp = self.memory.names.qp(qp.get());
        Outcome { id, qp, result }
    }
}

impl Side for Engine {
    fn names(&mut self) -> &mut Names {
        &mut self.memory.names
    }

    fn receive(&mut self, round: &Round) {
        let memory = &mut self.memory;
        macro_rules! post_one {
            ($queue:expr, $into:expr, $id:expr) => {{
                let (into, id) = ($into, $id);
                // SAFETY: the pieces are the round's own.
                unsafe { $queue.receive_raw(into, id) }.unwrap()
            }};
        }
        macro_rules! post_each {
            ($queue:expr) => {
                for Receive { id, form, pieces } in &round.receives {
                    with_sink!(memory, *form, pieces, |into| post_one!($queue, into, *id));
                }
            };
        }
        macro_rules! post {
            ($queue:expr) => {
                if round.batches_receives {
                    let mut batch = $queue.receive_batch();
                    post_each!(batch);
                } else {
                    post_each!($queue);
                }
            };
        }
        match (&mut self.shared, &mut self.ends) {
            // A queue pair passes its receives on to its shared queue.
            (None, Ends::Rc(_, qp)) => post!(qp),
            (_, Ends::Uc(_, qp)) => post!(qp),
            (_, Ends::Ud(_, qp, _)) => post!(qp),
            (shared, _) => {
                let shared = shared.as_mut().unwrap();
                post!(shared)
            }
        }
    }

    fn fail(&mut self, end: End) {
        let error = QpAttributes::to(QpState::Error);
        let modified = with_both!(&mut self.ends, |a, b| match end {
            End::Requester => a.modify(&error),
            End::Responder => b.modify(&error),
        });
        modified.unwrap();
    }

    fn post(&mut self, group: &Group) {
        let memory = &mut self.memory;
        match &mut self.ends {
            Ends::Rc(qp, _) => post_group(qp, (), memory, group),
            Ends::Uc(qp, _) => post_group(qp, (), memory, group),
            Ends::Ud(qp, _, destination) => post_group(qp, destination, memory, group),
            Ends::Xrc(qp, _, queue) => post_group(qp, *queue, memory, group),
            Ends::Dc(qp, _, destination) => post_group(qp, destination, memory, group),
        }
    }

    fn poll(&mut self, round: &Round) -> Vec<Outcome> {
        let completions = self.cqs.iter().flat_map(CompletionQueue::poll);
        completions.map(|done| self.outcome(done, round)).collect()
    }
}
