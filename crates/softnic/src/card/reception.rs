//! How a message takes a receive WQE, fills it and completes it.

use super::{
    Shared,
    cqe::{Cqe, Kind, Sender, Syndrome},
    datagram,
    keys::{Access, User},
    qp::{Qp, Receives, Transport},
    receive_queue::Posted,
    responder::{DENIED, INVALID},
    wqe,
};
use crate::{
    fabric::{Operation, PortAddress, Refusal, Request, Service, Verdict},
    ids::{Cqn, Qpn, Srqn},
    violation::Rule,
};

/// Who a message comes from.
pub type Origin = (PortAddress, Qpn);

/// A receive WQE that a message is filling.
pub struct Reception {
    pub posted: Posted,
    pub user: User,
    pub cq: Cqn,
    pub user_index: u32,
    filled: u32,
}

impl Qp {
    pub(super) fn receive(
        &mut self,
        shared: &mut Shared,
        user: User,
        request: &Request,
        payload: &[u8],
    ) -> Result<(), Verdict> {
        if self.drops_for_length(request) {
            return Err(Verdict::Dropped);
        }
        let origin = (request.route.source, request.from);
        let mut reception = match self.arriving.get(&origin) {
            _ if request.offset == 0 => self.begin(shared, request)?,
            Some(begun) if begun.filled == request.offset => {
                self.arriving.remove(&origin).ok_or(INVALID)?
            }
            _ => return Err(INVALID),
        };
        let (kind, word) = match request.operation {
            Operation::Send(Some(immediate)) => (Kind::SendImmediate, immediate),
            Operation::SendInvalidate(key) => (Kind::SendInvalidate, key.0.to_be_bytes()),
            _ => (
                Kind::Send,
                u32::from(self.attributes.pkey_index).to_be_bytes(),
            ),
        };
        let mut cqe = self.completion(&reception, request, kind, word);
        let mut landed = self.land(shared, &reception, request, payload, &mut cqe);
        if let (Ok(()), Operation::SendInvalidate(key), true) =
            (landed, request.operation, request.is_last())
        {
            landed = shared
                .keys
                .invalidate(user, key)
                .ok_or(Syndrome::LocalAccess);
        }
        if let Err(syndrome) = landed {
            self.fail_reception(shared, &reception, syndrome);
            let goes_on = match self.transport {
                Transport::DcTarget { .. } => true,
                // Error class E: an SRQ cannot take the WQE back, so that alone fails.
                Transport::Datagram => syndrome == Syndrome::LocalLength,
                _ => false,
            };
            if !goes_on {
                self.fail(shared);
            }
            return Err(match syndrome {
                Syndrome::LocalLength => INVALID,
                Syndrome::LocalAccess => DENIED,
                _ => Verdict::Refused(Refusal::Operation),
            });
        }
        if request.is_last() {
            self.complete_receive(shared, reception.cq, cqe);
        } else {
            reception.filled = request.offset + request.length;
            self.arriving.insert(origin, reception);
        }
        Ok(())
    }

    /// Error class D: a datagram that is too long for a private queue leaves the receive posted.
    fn drops_for_length(&self, request: &Request) -> bool {
        let (Transport::Datagram, Receives::Own(ring)) = (self.transport, &self.receives) else {
            return false;
        };
        let needed = u64::from(datagram::GRH_SIZE) + u64::from(request.total);
        ring.next_capacity().is_some_and(|room| room < needed)
    }

    /// Puts a send's payload in the posted buffer, or in the completion.
    fn land(
        &self,
        shared: &Shared,
        reception: &Reception,
        request: &Request,
        payload: &[u8],
        cqe: &mut Cqe,
    ) -> Result<(), Syndrome> {
        let (keys, user, list) = (&shared.keys, reception.user, &reception.posted.list);
        let reserved = if self.transport == Transport::Datagram {
            datagram::GRH_SIZE
        } else {
            0
        };
        if u64::from(reserved) + u64::from(request.offset + request.length) > wqe::capacity(list) {
            return Err(Syndrome::LocalLength);
        }
        let landed = if self.transport == Transport::Datagram {
            cqe.byte_count += reserved;
            let header = datagram::network_header(request);
            keys.scatter(user, list, reserved - header.len() as u32, &header)
                .and_then(|()| keys.scatter(user, list, reserved, payload))
        } else if self.scatters_receives && request.total <= shared.cqs.scatter_limit(reception.cq)
        {
            cqe.scattered = payload.into();
            keys.pieces(user, list, 0, request.length, Access::LOCAL_WRITE)
                .map(drop)
        } else {
            keys.scatter(user, list, request.offset, payload)
        };
        landed.ok_or(Syndrome::LocalProtection)
    }

    /// The receive WQE for a new message: that of one its sender abandoned, or the next.
    pub(super) fn begin(
        &mut self,
        shared: &mut Shared,
        request: &Request,
    ) -> Result<Reception, Verdict> {
        let srq = if let Service::Xrc { srq } = request.service {
            Some(srq)
        } else {
            None
        };
        let abandoned = self.arriving.remove(&(request.route.source, request.from));
        let not_ready = Verdict::NotReady {
            timer: self.attributes.rnr_timer,
        };
        abandoned
            .or_else(|| self.take_receive(shared, srq))
            .ok_or(not_ready)
    }

    pub fn take_receive(
        &mut self,
        shared: &mut Shared,
        xrc_srq: Option<Srqn>,
    ) -> Option<Reception> {
        let (mut user, mut cq, mut user_index) = (self.user(), self.receive_cq, self.user_index);
        let posted = match (&mut self.receives, xrc_srq) {
            (&mut Receives::Shared(number), _) | (_, Some(number)) => {
                let srq = shared.srqs.get_mut(&number)?;
                user.pd = srq.pd;
                if let Some(home) = srq.xrc {
                    (cq, user_index) = (Some(home.cq), home.user_index);
                }
                srq.take()?
            }
            (Receives::Own(ring), None) => ring.take()?,
            (Receives::Nothing, None) => return None,
        };
        shared.recorder.receive(self.number, &posted.bytes);
        if posted.overflowed {
            let detail = "the doorbell record counts more receives than the ring holds".into();
            shared
                .reports
                .add(Rule::ReceiveOverflow, Some(self.number), detail);
        }
        Some(Reception {
            posted,
            user,
            cq: cq?,
            user_index,
            filled: 0,
        })
    }

    pub(super) fn completion(
        &self,
        reception: &Reception,
        request: &Request,
        kind: Kind,
        word: [u8; 4],
    ) -> Cqe {
        let route = &request.route;
        let (lid, level) = match route.source {
            PortAddress::Lid(lid) => (lid, route.service_level),
            PortAddress::Gid(gid, kind) => (Default::default(), datagram::header_type(gid, kind)),
        };
        let has_grh = self.transport == Transport::Datagram && route.global.is_some();
        Cqe {
            kind,
            qpn: self.number,
            user_index: reception.user_index,
            wqe_counter: reception.posted.index,
            byte_count: request.total,
            word,
            sender: Sender {
                lid,
                qpn: request.from,
                level,
                has_grh,
            },
            solicited: request.solicited,
            ..Cqe::default()
        }
    }

    pub fn fail_reception(
        &mut self,
        shared: &mut Shared,
        reception: &Reception,
        syndrome: Syndrome,
    ) {
        let cqe = Cqe {
            kind: Kind::ResponseError,
            qpn: match (self.transport, &self.send) {
                (Transport::Raw(_), Some(_)) => self.number.of_receive_queue(),
                _ => self.number,
            },
            user_index: reception.user_index,
            wqe_counter: reception.posted.index,
            syndrome: Some(syndrome),
            ..Cqe::default()
        };
        self.complete_receive(shared, reception.cq, cqe);
    }
}
