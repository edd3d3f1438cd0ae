//! Raw Ethernet: frames leave by the port to every other, and flows steer those that arrive.

pub mod headers;
pub mod steering;

use headers::{ETHERNET_HEADER, Headers};
use steering::Flow;

use super::{
    Card, Shared,
    cqe::{Cqe, Kind, Syndrome},
    qp::{Qp, Receives, State, Transport},
    wqe::{self, Checksums},
};
use crate::{
    Link,
    fabric::{Departure, Header, Packet, Peer},
    ids::{Inode, Qpn},
};

/// Without the frame check sequence. A card pads what is shorter.
const SHORTEST_FRAME: usize = 60;
const REPLAYED_PER_ROUND: usize = 64;

/// Which of the frames that its own context sends a raw QP may receive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loopback {
    pub context: Inode,
    pub unicast: bool,
    pub multicast: bool,
}

/// Pads a frame, fills in its checksums and hands it to `peers`.
pub fn transmit(
    shared: &mut Shared,
    departure: Departure,
    peers: &[Peer],
    mut frame: Vec<u8>,
    checksums: Checksums,
) {
    let headers = Headers::parse(&frame);
    if checksums.ip {
        headers.fill_ip_checksum(&mut frame);
    }
    if checksums.transport {
        headers.fill_transport_checksum(&mut frame);
    }
    frame.resize(frame.len().max(SHORTEST_FRAME), 0);
    shared.recorder.frame(&frame);
    for &peer in peers {
        let (header, payload) = (Header::Frame(departure), frame.clone());
        shared.network.send(peer, Packet { header, payload });
    }
}

impl Card {
    pub(super) fn take_frame(&mut self, peer: Peer, departure: Departure, frame: &[u8]) {
        for port in 1..=self.shared.ports.count() {
            let sender =
                (peer == Peer::Local && port == departure.port).then_some(departure.context);
            let headers = Headers::parse(frame);
            for flow in self.takers(port, frame, &headers, sender) {
                self.deliver(&flow, frame, headers.status(frame));
            }
        }
    }

    /// Takes a frame from the wire, and returns whether the port is an Ethernet port.
    pub fn inject_frame(&mut self, port: u8, frame: &[u8]) -> bool {
        let headers = Headers::parse(frame);
        for flow in self.takers(port, frame, &headers, None) {
            self.deliver(&flow, frame, headers.status(frame));
        }
        let port = self.shared.ports.get(port);
        port.is_some_and(|port| port.link == Link::Roce)
    }

    /// Plays frames for as long as every queue that takes them has a buffer.
    pub(super) fn play(&mut self) {
        let Some(mut replay) = self.replay.take() else {
            return;
        };
        let port = replay.port;
        let is_up = self.shared.ports.get(port).is_some_and(|port| port.up);
        replay.started |= (self.flows.on(port)).any(|flow| self.buffers(flow.qp) > Some(0));
        if replay.started && is_up && self.flows.on(port).next().is_some() {
            for _ in 0..REPLAYED_PER_ROUND {
                let Some(frame) = replay.frame() else { break };
                let headers = Headers::parse(frame);
                let takers = self.takers(port, frame, &headers, None);
                let copies = |qpn| takers.iter().filter(|flow| flow.qp == qpn).count();
                let lacks =
                    |flow: &Flow| self.buffers(flow.qp).is_some_and(|n| n < copies(flow.qp));
                if takers.iter().any(lacks) {
                    break;
                }
                for flow in &takers {
                    self.deliver(flow, frame, headers.status(frame));
                }
                self.shared.work += 1;
                replay.advance();
            }
        }
        self.replay = Some(replay);
    }

    /// How many receives a QP has, unless it takes no frames. Its queue is ready from INIT on.
    fn buffers(&self, qpn: Qpn) -> Option<usize> {
        let qp = self.qps.get(&qpn)?;
        match (&qp.receives, qp.attributes.state) {
            (_, State::Reset | State::Error) => None,
            (Receives::Own(ring), _) => Some(ring.available().into()),
            _ => None,
        }
    }

    /// The rules that take a frame. `sender` is the context that sent it, if it left by this port.
    fn takers(
        &self,
        port: u8,
        frame: &[u8],
        headers: &Headers,
        sender: Option<Inode>,
    ) -> Vec<Flow> {
        let is_up = self.shared.ports.get(port).is_some_and(|port| port.up);
        if !is_up || frame.len() < ETHERNET_HEADER {
            return Vec::new();
        }
        let (fields, mut takers) = (&headers.fields, self.flows.sniffers(port));
        let loops_back = |flow: &Flow, sender| match self.qps.get(&flow.qp).map(|qp| qp.transport) {
            Some(Transport::Raw(own)) if fields.is_multicast() => {
                own.context != sender || own.multicast
            }
            Some(Transport::Raw(own)) if fields.is_for_interface() => {
                own.context != sender || own.unicast
            }
            _ => false,
        };
        let steered = self.flows.steer(port, fields).into_iter();
        takers.extend(steered.filter(|flow| sender.is_none_or(|sender| loops_back(flow, sender))));
        takers
    }

    fn deliver(&mut self, flow: &Flow, frame: &[u8], status: [u8; 2]) {
        if self.buffers(flow.qp).is_some()
            && let Some(qp) = self.qps.get_mut(&flow.qp)
        {
            qp.receive_frame(&mut self.shared, flow, frame, status);
        }
    }
}

impl Qp {
    fn receive_frame(&mut self, shared: &mut Shared, flow: &Flow, frame: &[u8], status: [u8; 2]) {
        let Some(reception) = self.take_receive(shared, None) else {
            return shared.ports.count_out_of_buffer(flow.port);
        };
        let list = &reception.posted.list;
        if frame.len() as u64 > wqe::capacity(list) {
            // Unlike an RDMA queue, an Ethernet one goes on after this error.
            return self.fail_reception(shared, &reception, Syndrome::LocalLength);
        }
        if shared
            .keys
            .scatter(reception.user, list, 0, frame)
            .is_none()
        {
            self.fail_reception(shared, &reception, Syndrome::LocalProtection);
            return self.fail(shared);
        }
        let cqe = Cqe {
            kind: Kind::Send,
            qpn: Qpn(flow.action.tag.0),
            user_index: reception.user_index,
            wqe_counter: reception.posted.index,
            byte_count: frame.len() as u32,
            frame_status: status,
            ..Cqe::default()
        };
        self.complete_receive(shared, reception.cq, cqe);
    }
}
