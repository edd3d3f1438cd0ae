//! The card: it reads doorbell records and rings, moves data, and writes completions.

mod arrivals;
pub mod clock;
pub mod cq;
mod cqe;
mod datagram;
pub mod ethernet;
pub mod events;
pub mod keys;
pub mod port;
pub mod qp;
pub mod receive_queue;
mod reception;
mod recorder;
mod requester;
mod responder;
mod schedule;
mod scramble;
pub mod send_queue;
mod uar;
mod verdicts;
pub mod wqe;
mod xrc;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv6Addr,
};

use clock::Clock;
use cq::Cqs;
use ethernet::steering::Flows;
use events::Event;
use keys::Keys;
pub use port::Ports;
use qp::{Qp, State};
use receive_queue::Srq;
use recorder::Recorder;
use schedule::{Records, Schedule};
use send_queue::Pause;
use uar::Uars;

use crate::{
    Error, ReplayStatus,
    config::DeviceConfig,
    fabric::{Network, Peer, Route, Service, Ticket},
    faults::Injector,
    ids::{Qpn, Srqn},
    replay::Replay,
    violation::{Reports, Rule, Violation},
};

/// Everything that a QP works on, apart from itself.
pub struct Shared {
    pub ports: Ports,
    pub network: Network,
    pub reports: Reports,
    pub faults: Injector,
    /// A port that a fault has taken down, until the kernel has announced it.
    pub fallen_port: Option<u8>,
    pub keys: Keys,
    pub cqs: Cqs,
    pub srqs: BTreeMap<Srqn, Srq>,
    pub clock: Clock,
    pub recorder: Recorder,
    schedule: Schedule,
    last_ticket: u64,
    /// Counts what brings a request nearer to its end.
    pub work: usize,
    /// Counts packets, which may be retries that achieve nothing.
    activity: usize,
}

impl Shared {
    fn new_ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    /// The devices that a packet on `route` goes to.
    fn peers(&mut self, route: &Route, service: Service, to: Qpn) -> Vec<Peer> {
        if let Service::Xrc { srq } = service
            && to.is_shared()
            && let Some(owner) = self.network.reach(srq.node())
        {
            return vec![owner];
        }
        if let Some(group) = datagram::group_on(route, service) {
            self.network.members(group)
        } else if self.ports.have(route.destination) {
            vec![Peer::Local]
        } else {
            self.network.find(route.destination).into_iter().collect()
        }
    }
}

pub struct Card {
    pub qps: BTreeMap<Qpn, Qp>,
    pub groups: BTreeMap<Ipv6Addr, BTreeSet<Qpn>>,
    pub shared: Shared,
    pub flows: Flows,
    replay: Option<Replay>,
    records: Records,
    uars: Uars,
    /// Whether each pass ends every wait for a retry, however little time has gone by.
    counts_steps: bool,
}

impl Card {
    pub fn new(config: &DeviceConfig) -> Result<Self, Error> {
        let replay = Replay::of(config)?;
        let (network, ports) = connect(config)?;
        let shared = Shared {
            ports,
            network,
            reports: Reports {
                kept: Vec::new(),
                prints: config.prints_reports,
            },
            faults: Injector::new(config.faults.clone()),
            fallen_port: None,
            keys: Keys::new(),
            cqs: Cqs::default(),
            srqs: BTreeMap::new(),
            clock: Clock::new(),
            recorder: Recorder::default(),
            schedule: Schedule::default(),
            last_ticket: 0,
            work: 0,
            activity: 0,
        };
        Ok(Self {
            qps: BTreeMap::new(),
            groups: BTreeMap::new(),
            flows: Flows::default(),
            replay,
            shared,
            records: Records::default(),
            uars: Uars::new(config.stepped),
            counts_steps: config.stepped && config.fabric.is_none(),
        })
    }

    /// In a forked child: lets go of the parent's sockets, and stops serving its queues.
    pub fn disown(&mut self) {
        self.shared.network = Network::default();
        self.shared.schedule = Schedule::default();
        self.shared.cqs.stop_watching();
        self.records = Records::default();
        self.groups.clear();
        (self.flows, self.replay) = (Flows::default(), None);
        self.uars.clear();
        for qp in self.qps.values_mut() {
            let mut inert = Qp::new(qp.number, qp.transport);
            (inert.attributes, inert.pd) = (qp.attributes.clone(), qp.pd);
            inert.listeners = std::mem::take(&mut qp.listeners);
            *qp = inert;
        }
    }

    /// Makes a forked child a device of its own on the fabric.
    pub fn rejoin(&mut self, config: &DeviceConfig) -> Result<(), Error> {
        if config.fabric.is_some() {
            (self.shared.network, self.shared.ports) = connect(config)?;
        }
        Ok(())
    }

    /// Takes in what has happened outside: packets, doorbells and the passing of time.
    pub fn look(&mut self) {
        self.shared.network.receive();
        self.uars.begin_look();
        for qpn in self.records.changed() {
            self.read_record(qpn);
        }
        self.uars.end_look(&self.qps, &mut self.shared.reports);
        let now = (!self.counts_steps).then_some(self.shared.clock.now);
        for (deadline, qpn) in self.shared.schedule.take_expired(now) {
            let send = self.qps.get_mut(&qpn).and_then(|qp| qp.send.as_mut());
            if let Some(send) = send.filter(|send| send.setbacks.pause == Pause::Until(deadline)) {
                send.setbacks.pause = Pause::None;
                self.shared.schedule.wake(qpn);
            }
        }
    }

    /// Does a bounded amount of work, and returns whether there was any.
    pub fn round(&mut self) -> bool {
        let before = self.shared.work + self.shared.activity;
        self.take_arrivals();
        for qpn in self.shared.schedule.take_ready() {
            if let Some(qp) = self.qps.get_mut(&qpn) {
                qp.advance(&mut self.shared);
            }
        }
        self.take_arrivals();
        self.play();
        self.shared.work + self.shared.activity != before
    }

    /// Sends the packets, and then shows the completions, that have built up.
    pub fn publish(&mut self) {
        let shared = &mut self.shared;
        shared.network.flush();
        loop {
            let overrun = shared.cqs.publish(shared.clock.cycles, &mut shared.reports);
            if overrun.is_empty() {
                break;
            }
            for qp in self
                .qps
                .values_mut()
                .filter(|qp| overrun.iter().any(|&cqn| qp.uses(cqn)))
            {
                if !matches!(qp.attributes.state, State::Reset | State::Error) {
                    qp.raise(Event::QpFatal);
                    qp.fail(shared);
                }
            }
        }
        shared.work += shared.cqs.notify(shared.clock.now);
    }

    /// Acts on the state that `ibv_modify_qp` asks for.
    pub fn change_state(&mut self, qpn: Qpn, state: State) {
        match (self.qps.get(&qpn).map(|qp| qp.attributes.state), state) {
            (_, State::Reset) => self.unwatch(qpn),
            (_, State::Error) => self.read_record(qpn),
            (Some(State::Reset), _) => self.watch(qpn),
            _ => {}
        }
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return;
        };
        match state {
            State::Reset => qp.reset(&mut self.shared),
            State::Error => qp.fail(&mut self.shared),
            _ => {
                qp.attributes.state = state;
                self.shared.schedule.wake(qpn);
            }
        }
    }

    pub fn remove_qp(&mut self, qpn: Qpn) {
        self.unwatch(qpn);
        if let Some(mut qp) = self.qps.remove(&qpn) {
            qp.release_held(&mut self.shared);
        }
        for group in self.groups_of(qpn) {
            self.detach(qpn, group);
        }
    }

    pub fn replay_status(&self) -> Option<ReplayStatus> {
        self.replay.as_ref().map(|replay| replay.status.clone())
    }

    pub fn clear_uar_page(&mut self, qpn: Qpn) {
        if let Some(uar) = self.qps.get(&qpn).and_then(|qp| qp.uar.as_ref()) {
            self.uars.wipe(uar);
        }
    }

    /// Takes the reports, counting every post as finished.
    pub fn take_violations(&mut self) -> Vec<Violation> {
        for qpn in self.uars.suspects() {
            self.uars.judge(qpn, &mut self.shared.reports);
        }
        std::mem::take(&mut self.shared.reports.kept)
    }

    pub fn hold_receive_completions(&mut self, qpn: Qpn, on: bool) {
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return;
        };
        if on {
            qp.held.get_or_insert_default();
        } else {
            qp.release_held(&mut self.shared);
            qp.held = None;
            self.publish();
        }
    }

    fn read_record(&mut self, qpn: Qpn) {
        self.shared.schedule.wake(qpn);
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return;
        };
        let (Some(send), Some(record), Some(uar)) = (&mut qp.send, &qp.record, &qp.uar) else {
            return;
        };
        let (from, to) = (send.posted, record.record(1) as u16);
        send.posted = to;
        let reports = &mut self.shared.reports;
        match qp.attributes.state {
            _ if from == to => {}
            state @ (State::Init | State::ReadyToReceive) => {
                reports.add(
                    Rule::PostedTooEarly,
                    Some(qpn),
                    format!("a send was posted in state {state:?}"),
                );
            }
            _ => self.uars.note_post(qpn, uar, from, to, reports),
        }
    }

    /// Starts reading the doorbells of a QP that leaves the reset state.
    fn watch(&mut self, qpn: Qpn) {
        if let Some(Qp {
            record: Some(record),
            uar: Some(uar),
            ..
        }) = self.qps.get(&qpn)
        {
            self.records.watch(qpn, record.clone());
            self.uars.add_user(uar);
        }
    }

    fn unwatch(&mut self, qpn: Qpn) {
        if self.records.forget(qpn)
            && let Some(uar) = self.qps.get(&qpn).and_then(|qp| qp.uar.as_ref())
        {
            self.uars.judge(qpn, &mut self.shared.reports);
            self.uars.remove_user(uar);
        }
    }
}

fn connect(config: &DeviceConfig) -> Result<(Network, Ports), Error> {
    let Some(fabric) = &config.fabric else {
        let network = Network::default();
        let ports = Ports::new(&config.ports, network.node());
        return Ok((network, ports));
    };
    let mut network = Network::join(fabric).map_err(Error::directory(fabric))?;
    let ports = Ports::new(&config.ports, network.node());
    let claimed = ports
        .iter()
        .flat_map(|(_, port)| port.addresses())
        .try_for_each(|a| network.claim(a));
    if let Err(cause) = claimed {
        network.leave();
        return Err(Error::Directory {
            path: fabric.clone(),
            cause,
        });
    }
    Ok((network, ports))
}
