//! Hands each packet that arrives to the QPs that it is for.

use super::{Card, datagram};
use crate::{
    fabric::{Arrival, Header, Packet, Peer, Request, Response, Verdict},
    violation::Rule,
};

impl Card {
    pub(super) fn take_arrivals(&mut self) {
        while let Some(arrival) = self.shared.network.next_arrival() {
            self.shared.activity += 1;
            match arrival {
                Arrival::Packet(peer, Packet { header, payload }) => match header {
                    Header::Request(request) => self.serve(peer, &request, &payload),
                    Header::Response(response) => {
                        if let Some(qp) = self.qps.get_mut(&response.to) {
                            qp.take_response(&mut self.shared, peer, response, payload);
                        }
                    }
                    Header::Frame(departure) => self.take_frame(peer, departure, &payload),
                },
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
                    let detail = format!("a fabric peer was disconnected: {error}");
                    self.shared.reports.add(Rule::GarbledPeer, None, detail);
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
        let registry = self.borrow_target(request.to);
        let outcome = match self.qps.get_mut(&request.to) {
            Some(qp) => qp.respond(&mut self.shared, request, payload),
            None => Err(Verdict::Dropped),
        };
        self.return_target(request.to, registry);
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
