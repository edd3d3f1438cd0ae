//! The card: it reads doorbell records and rings, moves data, and writes completions.

pub mod clock;
pub mod cq;
mod cqe;
mod datagram;
pub mod events;
pub mod keys;
pub mod port;
pub mod qp;
pub mod receive;
mod requester;
mod responder;
mod schedule;
pub mod send_queue;
pub mod wqe;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv6Addr,
};

use clock::Clock;
use cq::Cqs;
use events::Event;
use keys::Keys;
pub use port::Ports;
use qp::{Qp, State};
use receive::Srq;
use schedule::{Records, Schedule};
use send_queue::Pause;

use crate::{
    Error,
    config::DeviceConfig,
    fabric::{
        Arrival, Header, Network, Packet, Peer, Request, Response, Route, Service, Ticket, Verdict,
    },
    ids::{Qpn, Srqn},
};

/// Copies of the WQEs consumed, for tests.
#[derive(Default)]
pub struct Recorder {
    pub on: bool,
    pub sends: BTreeMap<Qpn, Vec<Vec<u8>>>,
    pub receives: BTreeMap<Qpn, Vec<Vec<u8>>>,
}

impl Recorder {
    fn send(&mut self, qpn: Qpn, wqe: &[u8]) {
        if self.on {
            self.sends.entry(qpn).or_default().push(wqe.into());
        }
    }

    fn receive(&mut self, qpn: Qpn, wqe: &[u8]) {
        if self.on {
            self.receives.entry(qpn).or_default().push(wqe.into());
        }
    }
}

/// Everything that a QP works on, apart from itself.
pub struct Shared {
    pub ports: Ports,
    pub network: Network,
    pub is_on_fabric: bool,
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
    fn peers(&mut self, route: &Route, service: Service) -> Vec<Peer> {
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
    records: Records,
    /// Whether each pass ends every wait for a retry, however little time has gone by.
    counts_steps: bool,
}

impl Card {
    pub fn new(config: &DeviceConfig) -> Result<Self, Error> {
        let (network, ports) = connect(config)?;
        let shared = Shared {
            ports,
            network,
            is_on_fabric: config.fabric.is_some(),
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
            shared,
            records: Records::default(),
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
        for qpn in self.records.changed() {
            self.read_record(qpn);
        }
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
        self.shared.work + self.shared.activity != before
    }

    /// Sends the packets, and then shows the completions, that have built up.
    pub fn publish(&mut self) {
        let shared = &mut self.shared;
        shared.network.flush();
        loop {
            let overrun = shared.cqs.publish(shared.clock.cycles);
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
        if state == State::Error {
            self.read_record(qpn);
        }
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return;
        };
        match (qp.attributes.state, &qp.record) {
            _ if state == State::Reset => self.records.forget(qpn),
            (State::Reset, Some(record)) => self.records.watch(qpn, record.clone()),
            _ => {}
        }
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
        self.records.forget(qpn);
        if let Some(mut qp) = self.qps.remove(&qpn) {
            qp.release_held(&mut self.shared);
        }
        for group in self.groups_of(qpn) {
            self.detach(qpn, group);
        }
    }

    pub fn groups_of(&self, qpn: Qpn) -> Vec<Ipv6Addr> {
        let joined = self
            .groups
            .iter()
            .filter(|(_, members)| members.contains(&qpn));
        joined.map(|(&group, _)| group).collect()
    }

    /// Returns whether the QP was attached.
    pub fn detach(&mut self, qpn: Qpn, group: Ipv6Addr) -> bool {
        let Some(members) = self.groups.get_mut(&group) else {
            return false;
        };
        let was_attached = members.remove(&qpn);
        if members.is_empty() {
            self.groups.remove(&group);
            self.shared.network.leave_group(group);
        }
        was_attached
    }

    pub fn clear_uar_page(&mut self, qpn: Qpn) {
        if let Some(uar) = self.qps.get(&qpn).and_then(|qp| qp.uar.as_ref()) {
            uar.write(0, &vec![0; uar.len()]);
        }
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
        let Some(qp) = self.qps.get_mut(&qpn) else {
            return;
        };
        if let (Some(send), Some(record)) = (&mut qp.send, &qp.record) {
            send.posted = record.record(1) as u16;
        }
        self.shared.schedule.wake(qpn);
    }

    fn take_arrivals(&mut self) {
        while let Some(arrival) = self.shared.network.next_arrival() {
            self.shared.activity += 1;
            match arrival {
                Arrival::Packet(
                    peer,
                    Packet {
                        header: Header::Request(request),
                        payload,
                    },
                ) => {
                    self.serve(peer, &request, &payload);
                }
                Arrival::Packet(
                    peer,
                    Packet {
                        header: Header::Response(response),
                        payload,
                    },
                ) => {
                    if let Some(qp) = self.qps.get_mut(&response.to) {
                        qp.take_response(&mut self.shared, peer, response, payload);
                    }
                }
                Arrival::Lost(peer) => {
                    for qp in self.qps.values_mut() {
                        let flight = qp.send.as_ref().map(|send| &send.flight);
                        if flight
                            .is_some_and(|flight| flight.packets > 0 && flight.peer == Some(peer))
                        {
                            qp.lose(&mut self.shared);
                        }
                    }
                }
                Arrival::Garbled(error) => {
                    eprintln!("mlx5-softnic: dropped a fabric peer: {error}")
                }
            }
        }
    }

    fn serve(&mut self, peer: Peer, request: &Request, payload: &[u8]) {
        if let Some(group) = datagram::group_of(request) {
            for qpn in self.groups.get(&group).into_iter().flatten() {
                let is_sender = peer == Peer::Local && *qpn == request.from;
                if let Some(qp) = self
                    .qps
                    .get_mut(qpn)
                    .filter(|qp| !(is_sender && qp.blocks_own_multicast))
                {
                    // Nobody is told what became of a datagram.
                    let _ = qp.respond(&mut self.shared, request, payload);
                }
            }
            return;
        }
        let outcome = match self.qps.get_mut(&request.to) {
            Some(qp) => qp.respond(&mut self.shared, request, payload),
            None => Err(Verdict::Dropped),
        };
        if request.service.is_acknowledged() {
            let (verdict, payload) = match outcome {
                Ok(data) => (Verdict::Done, data),
                Err(verdict) => (verdict, Vec::new()),
            };
            let response = Response {
                to: request.from,
                ticket: request.ticket,
                verdict,
            };
            self.shared.network.send(
                peer,
                Packet {
                    header: Header::Response(response),
                    payload,
                },
            );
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
