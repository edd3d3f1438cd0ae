//! The sending half of a QP: it turns WQEs into packets.

use std::time::Duration;

use super::{
    Shared,
    cqe::Syndrome,
    ethernet,
    events::Event,
    keys::{Keys, User},
    port::{is_multicast, mac_of},
    qp::{Qp, State, Transport},
    send_queue::{Pause, Setbacks, Work},
    wqe::{Checksums, Data, Destination, Message, Task},
};
use crate::{
    Link,
    fabric::{Departure, Header, MAX_PAYLOAD, Operation, Packet, Request, Route, Service},
    ids::Qpn,
};

/// How much one QP leaves unacknowledged.
const WINDOW_BYTES: u32 = 4 * MAX_PAYLOAD;
const WINDOW_PACKETS: u32 = 256;
/// A Q_Key with this bit stands for the QP's own.
const OWN_QKEY: u32 = 1 << 31;

/// What became of an attempt to send a packet.
enum Attempt {
    Sent,
    Wait,
    Delayed(Duration),
    Lost,
    Failed(Syndrome),
}

impl Qp {
    pub fn transmit(&mut self, shared: &mut Shared) {
        loop {
            let draining = self.attributes.state == State::Drain;
            let Some(send) = &mut self.send else { return };
            if send.setbacks.pause != Pause::None {
                return;
            }
            let (position, idle) = (send.flight.whole, send.flight.packets == 0);
            if position == send.pending.len() && (draining || !self.fetch(shared)) {
                if draining && idle && std::mem::take(&mut self.announces_drain) {
                    self.raise(Event::SendQueueDrained);
                }
                return;
            }
            let user = self.user();
            let Some(send) = &mut self.send else { return };
            let work = &mut send.pending[position];
            let outcome = match (&work.task, work.failure) {
                (Task::Message(_), None) => match self.send_packet(shared) {
                    Attempt::Sent => continue,
                    Attempt::Wait => return,
                    Attempt::Delayed(delay) => return self.delay(shared, delay),
                    Attempt::Lost if idle => return self.lose(shared),
                    Attempt::Failed(syndrome) if idle => Some(syndrome),
                    Attempt::Lost | Attempt::Failed(_) => return,
                },
                // What sends nothing takes effect in its turn.
                _ if !idle => return,
                (_, Some(syndrome)) => Some(syndrome),
                (Task::Window(update), _) => shared
                    .keys
                    .update_window(user, update)
                    .is_none()
                    .then_some(Syndrome::WindowBind),
                (Task::Nothing, _) => None,
            };
            match outcome {
                Some(syndrome) => return self.fail_send(shared, syndrome),
                None => self.retire(shared, None),
            }
        }
    }

    pub fn flush_sends(&mut self, shared: &mut Shared) {
        let Some(send) = &mut self.send else { return };
        send.rewind();
        send.setbacks = Setbacks::default();
        while !send.pending.is_empty() || send.fetch(shared, self.number, self.transport).is_some()
        {
            send.retire(
                shared,
                self.number,
                self.user_index,
                Some(Syndrome::Flushed),
            );
        }
    }

    fn fetch(&mut self, shared: &mut Shared) -> bool {
        let port = shared.ports.get(self.attributes.port);
        let limit = port.map_or(0, |port| match self.transport {
            Transport::Datagram => port.mtu,
            Transport::Raw(_) => MAX_PAYLOAD,
            _ => port.max_message,
        });
        let fetched = self
            .send
            .as_mut()
            .and_then(|send| send.fetch(shared, self.number, self.transport));
        let Some(work) = fetched else { return false };
        if let Task::Message(message) = &work.task {
            let length = message.length();
            let fits = match message.operation {
                Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => length == 8,
                _ => length <= limit.into(),
            };
            if fits {
                work.length = length as u32;
            } else {
                work.failure = Some(Syndrome::LocalLength);
            }
        }
        true
    }

    pub fn retire(&mut self, shared: &mut Shared, syndrome: Option<Syndrome>) {
        if let Some(send) = &mut self.send {
            send.audit(&mut shared.reports, self.number, self.transport);
            send.retire(shared, self.number, self.user_index, syndrome);
        }
    }

    /// Fails the first WQE. An unreliable QP goes on receiving.
    pub fn fail_send(&mut self, shared: &mut Shared, syndrome: Syndrome) {
        self.retire(shared, Some(syndrome));
        if self.transport.is_reliable() {
            self.fail(shared);
        } else {
            self.attributes.state = State::SendError;
            self.flush_sends(shared);
        }
    }

    /// Sends the next packet of the first WQE that has any left.
    fn send_packet(&mut self, shared: &mut Shared) -> Attempt {
        let Some(send) = &self.send else {
            return Attempt::Wait;
        };
        let work = &send.pending[send.flight.whole];
        let Task::Message(message) = &work.task else {
            return Attempt::Wait;
        };
        if !self.has_window_for(work) {
            return Attempt::Wait;
        }
        if !send.delayed
            && let Some(delay) = shared.faults.delay()
        {
            return Attempt::Delayed(delay);
        }
        if shared.faults.count_packet()
            && let Some(port) = shared.ports.get_mut(self.attributes.port)
        {
            port.up = false;
            shared.fallen_port = Some(self.attributes.port);
        }
        if let (Destination::Wire(checksums), Transport::Raw(own)) =
            (message.destination, self.transport)
        {
            let Some(frame) = gather(&shared.keys, self.user(), message, 0, work.length) else {
                return Attempt::Failed(Syndrome::LocalProtection);
            };
            let departure = Departure {
                port: self.attributes.port,
                context: own.context,
            };
            return self.send_frame(shared, departure, frame, checksums);
        }
        let length = (work.length - work.sent).min(MAX_PAYLOAD);
        let (service, to) = self.service(message);
        let lost = !service.is_acknowledged() && shared.faults.loses_packet();
        let route = self.route(shared, message, length).filter(|_| !lost);
        let peers = route.map_or_else(Vec::new, |route| shared.peers(&route, service, to));
        if !peers.iter().all(|&peer| shared.network.has_room(peer)) {
            shared.schedule.wake(self.number);
            return Attempt::Wait;
        }
        let Some(payload) = gather(&shared.keys, self.user(), message, work.sent, length) else {
            return Attempt::Failed(Syndrome::LocalProtection);
        };
        let reliable = service.is_acknowledged();
        if reliable
            && (peers.is_empty() || send.flight.packets > 0 && send.flight.peer != Some(peers[0]))
        {
            return Attempt::Lost;
        }
        let ticket = if send.flight.packets == 0 {
            shared.new_ticket()
        } else {
            send.flight.ticket
        };
        let psn = self.attributes.send_psn;
        if let (Some(route), Some((&last, others))) = (route, peers.split_last()) {
            let header = Header::Request(Request {
                route,
                service,
                from: self.number,
                to,
                ticket,
                psn,
                mtu: self.mtu(),
                solicited: work.control.solicited,
                operation: message.operation,
                total: work.length,
                offset: work.sent,
                length,
            });
            let packet = Packet { header, payload };
            others
                .iter()
                .for_each(|&peer| shared.network.send(peer, packet.clone()));
            shared.network.send(last, packet);
        }
        shared.activity += 1;
        self.attributes.send_psn = psn.after(length, self.mtu());

        let Some(send) = &mut self.send else {
            return Attempt::Wait;
        };
        send.delayed = false;
        let (work, flight) = (&mut send.pending[send.flight.whole], &mut send.flight);
        work.sent += length;
        let finished = work.sent == work.length;
        if reliable {
            if flight.packets == 0 {
                (flight.ticket, flight.peer, flight.first_psn) = (ticket, Some(peers[0]), psn);
            }
            flight.packets += 1;
            flight.bytes += length;
            flight.reads += u32::from(work.fetches());
            flight.whole += usize::from(finished);
        } else if finished {
            self.retire(shared, None);
        }
        Attempt::Sent
    }

    fn send_frame(
        &mut self,
        shared: &mut Shared,
        departure: Departure,
        frame: Vec<u8>,
        checksums: Checksums,
    ) -> Attempt {
        let peers = shared.network.frame_takers();
        if !peers.iter().all(|&peer| shared.network.has_room(peer)) {
            shared.schedule.wake(self.number);
            return Attempt::Wait;
        }
        let is_up = shared.ports.get(departure.port).is_some_and(|port| port.up);
        if is_up && !shared.faults.loses_packet() {
            ethernet::transmit(shared, departure, &peers, frame, checksums);
        }
        if let Some(send) = &mut self.send {
            send.delayed = false;
        }
        self.retire(shared, None);
        Attempt::Sent
    }

    fn has_window_for(&self, work: &Work) -> bool {
        let Some(send) = self.send.as_ref().filter(|send| send.flight.packets > 0) else {
            return true;
        };
        // XRC and DC may go to another process with each WQE, and only one socket keeps order.
        self.transport == Transport::Reliable
            && !send.setbacks.probing
            && !(work.control.fence_mode != 0 && work.sent == 0)
            && send.flight.packets < WINDOW_PACKETS
            && send.flight.bytes < WINDOW_BYTES
            && !(work.fetches() && send.flight.reads >= self.attributes.max_reads_out.max(1).into())
    }

    pub fn mtu(&self) -> u32 {
        if self.transport == Transport::Datagram {
            4096
        } else {
            self.attributes.mtu
        }
    }

    fn service(&self, message: &Message) -> (Service, Qpn) {
        let peer = self.attributes.peer;
        match (message.destination, self.transport) {
            (Destination::Connected, Transport::Unreliable) => (Service::Unreliable, peer),
            (Destination::Wire(_), _) => (Service::Unreliable, peer),
            (Destination::Connected, _) => (Service::Reliable, peer),
            (Destination::Srq(srq), _) => (Service::Xrc { srq }, peer),
            (Destination::Vector(vector), Transport::Datagram) => {
                let given = (vector.key >> 32) as u32;
                let qkey = if given & OWN_QKEY == 0 {
                    given
                } else {
                    self.attributes.qkey
                };
                (Service::Datagram { qkey }, vector.qpn)
            }
            (Destination::Vector(vector), _) => (
                Service::Dynamic {
                    access_key: vector.key,
                },
                vector.qpn,
            ),
        }
    }

    /// The packet's route, unless it cannot leave the port.
    fn route(&self, shared: &Shared, message: &Message, length: u32) -> Option<Route> {
        let port = shared.ports.get(self.attributes.port);
        let port = port.filter(|port| port.up && length.min(self.mtu()) <= port.mtu)?;
        let Destination::Vector(vector) = message.destination else {
            return port.route(&self.attributes.path, self.attributes.pkey_index);
        };
        let ethernet = port.link == Link::Roce;
        let route = port.route(&vector.path(ethernet), self.attributes.pkey_index)?;
        let gid = route.global.map(|global| global.destination);
        let misaddressed = ethernet && gid.is_some_and(|gid| mac_of(gid) != vector.mac)
            || self.transport != Transport::Datagram && gid.is_some_and(is_multicast);
        (!misaddressed).then_some(route)
    }
}

/// The payload of the packet that carries `offset..offset + length` of a message.
fn gather(keys: &Keys, user: User, message: &Message, offset: u32, length: u32) -> Option<Vec<u8>> {
    if message.operation.fetches() {
        return Some(Vec::new());
    }
    let mut payload = vec![0; length as usize];
    let (mut skip, mut rest) = (u64::from(offset), payload.as_mut_slice());
    for data in &message.data {
        let skipped = skip.min(data.length());
        let taken = (data.length() - skipped).min(rest.len() as u64) as usize;
        let part = rest.split_off_mut(..taken)?;
        match data {
            Data::Inline(bytes) => part.copy_from_slice(&bytes[skipped as usize..][..taken]),
            Data::List(list) => keys.gather(user, list, skipped as u32, part)?,
        }
        skip -= skipped;
    }
    Some(payload)
}
