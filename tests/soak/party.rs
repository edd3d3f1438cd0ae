//! One thread's side of a session: rounds of traffic, each ended by a reset.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use mlx5_direct::transport::{Datagram, Unreliable};
use mlx5_direct::*;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::footprint::Checkpoint;
use crate::ledger::{Expected, Ledger};
use crate::traffic::{self, INLINE, LONGEST, PeerMemory, Posted, REGION};
use crate::{Host, PATIENCE};

const PHASES: u64 = 4;
const ROUND: u64 = 1500;
/// Less than the queues hold together, so that the completion queue fills up too.
const CAPACITY: usize = 64;
const RECEIVES: usize = 15;
const DATAGRAM_HEADER: usize = 40;
/// More than a full completion queue of two-piece lists and a batch.
const BUFFERS: usize = 4 * CAPACITY + 16;

const RC: usize = 0;
const UC: usize = 1;
const UD: usize = 2;
/// Stands beside those three for the owner of a receive.
const SHARED: usize = 3;

/// What both parties of a session agree on, and which of the two this is.
pub struct Script {
    pub seed: u64,
    pub side: usize,
    /// By both together.
    pub requests: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub by_both: u64,
    posted: u64,
    received: u64,
    failed: u64,
    lost: u64,
    stale: u64,
    full: u64,
    rounds: u64,
}

impl Tally {
    pub fn met_faults(&self) -> bool {
        self.failed > 0 && self.lost > 0 && self.full > 0
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    WrongKey,
    PortDown,
    FailedQueuePair,
}

/// The device fails creations at random.
fn persist<T>(mut create: impl FnMut() -> Result<T>) -> T {
    let created = (0..100).find_map(|_| create().ok());
    created.unwrap_or_else(|| create().unwrap())
}

struct Queues {
    rc: QueuePair,
    uc: QueuePair<Unreliable>,
    ud: QueuePair<Datagram>,
    rc_is_shared: bool,
}

pub struct Party<'a> {
    host: &'a Host,
    link: SetupLink,
    script: Script,
    worker: Worker,
    cq: CompletionQueue,
    shared: SharedReceiveQueue,
    pool: BufferPool,
    region: Region<RemoteWrite>,
    random: Rng,
    next_id: u64,
    ledgers: [Ledger; 3],
    /// The owner of each posted receive.
    receives: HashMap<u64, usize>,
    may_fail: bool,
    rc_is_broken: bool,
    tally: Tally,
}

impl<'a> Party<'a> {
    pub fn new(host: &'a Host, path: Path, mut link: SetupLink, script: Script) -> Self {
        let worker = persist(|| Worker::builder(&host.device).path(path).build());
        let cq = persist(|| worker.completion_queue(CAPACITY));
        // At a checkpoint the peer waits for parties that may be far behind.
        link.set_timeout(Duration::MAX);
        Self {
            host,
            link,
            shared: persist(|| worker.shared_receive_queue(&cq).depth(RECEIVES).build()),
            pool: persist(|| BufferPool::new(&worker, BUFFERS, LONGEST + DATAGRAM_HEADER)),
            region: persist(|| Region::new(&worker, REGION)),
            random: Rng::with_seed(!script.seed ^ (script.side as u64) << 32),
            script,
            worker,
            cq,
            next_id: 0,
            ledgers: Default::default(),
            receives: HashMap::new(),
            may_fail: false,
            rc_is_broken: false,
            tally: Tally::default(),
        }
    }

    pub fn run(mut self, checkpoint: &Checkpoint) -> Tally {
        let mut agreed = Rng::with_seed(self.script.seed);
        for phase in 1..=PHASES {
            let mut queues = self.build();
            while self.tally.by_both * PHASES < self.script.requests * phase {
                let kinds = [
                    Sabotage::WrongKey,
                    Sabotage::PortDown,
                    Sabotage::FailedQueuePair,
                ];
                let sabotage = (self.tally.rounds % 4 == 1).then(|| {
                    let kind = kinds[(self.tally.rounds / 4 % 3) as usize];
                    (kind, agreed.usize(..2))
                });
                self.round(&mut queues, sabotage);
                if self.random.bool() {
                    queues = self.build();
                }
            }
            drop(queues);
            self.link.barrier().unwrap();
            checkpoint.pass();
            self.link.barrier().unwrap();
        }
        self.tally
    }

    fn build(&mut self) -> Queues {
        let (worker, cq) = (&self.worker, &self.cq);
        let (depth, rc_is_shared) = (4 << self.random.u8(..5), self.random.bool());
        macro_rules! sized {
            ($builder:expr) => {
                $builder
                    .send_depth(depth)
                    .receive_depth(RECEIVES)
                    .max_inline(INLINE)
                    .max_gather(2)
            };
        }
        Queues {
            rc: persist(|| match rc_is_shared {
                true => sized!(worker.reliable(cq))
                    .shared_receive_queue(&self.shared)
                    .build(),
                false => sized!(worker.reliable(cq)).build(),
            }),
            uc: persist(|| sized!(worker.unreliable(cq)).build()),
            ud: persist(|| sized!(worker.datagram(cq)).build()),
            rc_is_shared,
        }
    }

    /// `sabotage` names the side that commits it.
    fn round(&mut self, queues: &mut Queues, sabotage: Option<(Sabotage, usize)>) {
        (self.may_fail, self.rc_is_broken) = (sabotage.is_some(), false);
        let (mut memory, to) = self.connect(queues);
        let mine = sabotage.filter(|&(_, side)| side == self.script.side);
        let mut due = mine.map(|(kind, _)| (kind, self.tally.posted + self.random.u64(..ROUND)));
        let end = self.tally.posted + ROUND;
        self.pump_until(queues, |party, queues| {
            for _ in 0..party.random.usize(1..40) {
                match due.take_if(|(_, at)| party.tally.posted >= *at) {
                    Some((kind, _)) => party.sabotage(queues, kind, memory.start),
                    None => party.post(queues, &mut memory, &to),
                }
            }
            party.tally.posted >= end || party.rc_is_broken
        });
        for transport in [RC, UC, UD] {
            self.pump_until(queues, |party, queues| party.flush(queues, transport));
        }
        self.pump_until(queues, |party, _| party.ledgers.iter().all(Ledger::is_idle));
        if mine.is_some_and(|(kind, _)| kind == Sabotage::PortDown) {
            self.host.nic.set_port_up(1, true);
        }

        // The peer may need receives until it has said that it is done.
        let told = [self.ledgers[RC].sent, self.tally.posted].map(u64::to_le_bytes);
        self.link.send(told.as_flattened()).unwrap();
        self.pump_until(queues, |party, _| {
            let mut watched = [PollFd::new(&party.link, PollFlags::IN)];
            rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
        });
        let told = self.link.receive().unwrap();
        let [sent, posted] = [0, 1].map(|word| u64::from_le_bytes(told.as_chunks().0[word]));
        if sabotage.is_none() {
            self.pump_until(queues, |party, _| party.ledgers[RC].heard == sent);
        }
        self.tally.by_both = self.tally.posted + posted;
        self.reset(queues);
    }

    fn connect(&mut self, queues: &mut Queues) -> (PeerMemory, Destination) {
        self.region.write(0, &[0; REGION]).unwrap();
        // A busy host must not look like a dead peer, unless failures are expected anyway.
        let options = match self.may_fail {
            true => ConnectOptions::new().timeout(12).retries(2),
            false => ConnectOptions::new().timeout(22),
        };
        let mut swap = |ours: &[u8]| self.link.exchange(ours).unwrap();
        let ours = [
            queues.rc.endpoint(),
            queues.uc.endpoint(),
            queues.ud.endpoint(),
        ];
        let [rc, uc, ud] = ours.map(|ours| Endpoint::from_bytes(&swap(&ours.to_bytes())).unwrap());
        let region = RemoteRegion::from_bytes(&swap(&self.region.remote().to_bytes())).unwrap();
        queues.rc.connect_with(&rc, &options.rnr_timer(1)).unwrap();
        queues.uc.connect(&uc).unwrap();
        let to = persist(|| queues.ud.destination(&ud));
        self.link.barrier().unwrap();
        (PeerMemory::zeroed(region.start()), to)
    }

    fn sabotage(&mut self, queues: &mut Queues, kind: Sabotage, remote: RemoteAddress) {
        match kind {
            Sabotage::PortDown => self.host.nic.set_port_up(1, false),
            Sabotage::FailedQueuePair => {
                queues.rc.modify(&QpAttributes::to(QpState::Error)).unwrap()
            }
            Sabotage::WrongKey => self.pump_until(queues, |party, queues| {
                let wrong =
                    RemoteAddress::new(remote.address(), RemoteKey::new(!remote.key().get()));
                let posted = queues
                    .rc
                    .post(Request::write(b"x", wrong).id(party.next_id));
                party.record(RC, posted.map(|()| Expected::Silence))
            }),
        }
    }

    fn post(&mut self, queues: &mut Queues, memory: &mut PeerMemory, to: &Destination) {
        match self.random.u8(..10) {
            0 => {
                let (sent, id) = (&mut self.ledgers[UD].sent, self.next_id);
                let posted = traffic::send_datagram(
                    &mut queues.ud,
                    to,
                    &self.pool,
                    &mut self.random,
                    sent,
                    id,
                );
                self.record(UD, posted);
            }
            1 => {
                let (sent, id) = (&mut self.ledgers[UC].sent, self.next_id);
                let posted = traffic::send(
                    &mut queues.uc.batch(),
                    &self.pool,
                    &mut self.random,
                    sent,
                    id,
                );
                self.record(UC, posted);
            }
            2 => {
                let (sent, id) = (&mut self.ledgers[RC].sent, self.next_id);
                let posted = traffic::send_prepared(&mut queues.rc, &mut self.random, sent, id);
                self.record(RC, posted);
            }
            3 if self.random.u8(..8) == 0 => _ = self.flush(queues, RC),
            _ => {
                let mut batch = queues.rc.batch();
                for _ in 0..self.random.usize(1..4) {
                    let (pool, sent, id) = (&self.pool, &mut self.ledgers[RC].sent, self.next_id);
                    let posted = match self.random.u8(..3) {
                        0 => traffic::send(&mut batch, pool, &mut self.random, sent, id),
                        _ => memory.access(&mut batch, pool, &mut self.random, id),
                    };
                    self.record(RC, posted);
                }
            }
        }
    }

    fn flush(&mut self, queues: &mut Queues, transport: usize) -> bool {
        let posted = match transport {
            RC => queues.rc.flush(self.next_id),
            UC => queues.uc.flush(self.next_id),
            _ => queues.ud.flush(self.next_id),
        };
        self.record(transport, posted.map(|()| Expected::Done(Operation::Flush)))
    }

    /// Notes the post of `next_id`, and tells whether it was taken.
    fn record(&mut self, transport: usize, posted: Posted) -> bool {
        match posted {
            Ok(expected) => {
                self.ledgers[transport].posted(self.next_id, expected);
                self.next_id += 1;
                self.tally.posted += 1;
                true
            }
            Err(error) => {
                assert!(error.is_full(), "{error}");
                self.tally.full += 1;
                false
            }
        }
    }

    /// Polls, and keeps receives posted, until `step` says that it is done.
    fn pump_until(
        &mut self,
        queues: &mut Queues,
        mut step: impl FnMut(&mut Self, &mut Queues) -> bool,
    ) {
        let start = Instant::now();
        loop {
            self.replenish(queues);
            if step(self, queues) {
                return;
            }
            let finished: Vec<_> = self
                .cq
                .poll()
                .take(self.random.usize(1..CAPACITY))
                .collect();
            if finished.is_empty() {
                assert!(start.elapsed() < PATIENCE, "stuck at {:?}", self.tally);
                self.cq.wait(Duration::from_millis(1)).unwrap();
            }
            finished
                .into_iter()
                .for_each(|outcome| self.settle(queues, outcome));
        }
    }

    fn replenish(&mut self, queues: &mut Queues) {
        macro_rules! fill {
            ($queue:expr, $owner:expr) => {
                while $queue.posted_receives() < RECEIVES {
                    if let Err(refused) = $queue.receive(self.pool.take().unwrap(), self.next_id) {
                        assert!(refused.error.is_full(), "{refused}");
                        break;
                    }
                    self.receives.insert(self.next_id, $owner);
                    self.next_id += 1;
                }
            };
        }
        fill!(self.shared, SHARED);
        if !queues.rc_is_shared && !self.rc_is_broken {
            fill!(queues.rc, RC);
        }
        fill!(queues.uc, UC);
        fill!(queues.ud, UD);
    }

    fn settle(&mut self, queues: &Queues, outcome: Result<Completion, Failed>) {
        if let Err(failed) = &outcome {
            assert!(
                self.may_fail && failed.qp() == Some(queues.rc.number()),
                "{failed}"
            );
            self.rc_is_broken = true;
            self.tally.failed += 1;
        }
        self.account(queues, outcome);
    }

    fn account(&mut self, queues: &Queues, outcome: Result<Completion, Failed>) {
        let (id, operation, qp) = match &outcome {
            Ok(done) => (done.id(), done.operation(), Some(done.qp())),
            Err(failed) => (failed.id(), failed.operation(), failed.qp()),
        };
        let numbers = [queues.rc.number(), queues.uc.number(), queues.ud.number()];
        let transport = numbers
            .iter()
            .position(|&number| Some(number) == qp)
            .unwrap();
        if operation != Operation::Receive {
            return self.ledgers[transport].finish(outcome);
        }
        let owner = if transport == RC && queues.rc_is_shared {
            SHARED
        } else {
            transport
        };
        assert_eq!(self.receives.remove(&id), Some(owner), "{outcome:?}");
        if let Ok(got) = outcome {
            self.ledgers[transport].hear(&got.received().unwrap());
            self.tally.received += 1;
        }
    }

    /// Afterwards only the shared queue holds buffers.
    fn reset(&mut self, queues: &mut Queues) {
        let given = [queues.rc.reset(), queues.uc.reset(), queues.ud.reset()];
        for outcome in given.into_iter().flat_map(Result::unwrap) {
            self.account(queues, outcome);
        }
        assert_eq!(self.cq.poll().count(), 0);
        assert_eq!((self.ledgers[RC].lost, self.ledgers[RC].stale), (0, 0));
        assert!(self.receives.values().all(|&owner| owner == SHARED));
        assert_eq!(self.receives.len(), self.shared.posted_receives());
        let free: Vec<Buffer> = std::iter::from_fn(|| self.pool.take().ok()).collect();
        assert_eq!(free.len() + self.receives.len(), BUFFERS);

        self.tally.lost += self.ledgers[UC].lost + self.ledgers[UD].lost;
        self.tally.stale += self.ledgers[UC].stale + self.ledgers[UD].stale;
        self.tally.rounds += 1;
        self.ledgers = [(); 3].map(|()| Ledger::for_round(self.tally.rounds));
        // The device would keep them for us.
        while self
            .host
            .device
            .next_event(Duration::ZERO)
            .unwrap()
            .is_some()
        {}
    }
}
