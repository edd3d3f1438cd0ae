//! The receiving half of a QP: it checks each request, and carries it out.

use std::sync::atomic::Ordering::SeqCst;

use super::{
    Shared,
    cqe::{Cqe, Kind, Sender, Syndrome},
    datagram,
    events::Event,
    keys::{Access, User},
    qp::{Qp, Receives, State, Transport},
    receive::Posted,
    wqe::{self, Segment},
};
use crate::{
    fabric::{Operation, PortAddress, Refusal, Remote, Request, Service, Verdict},
    ids::{Cqn, Qpn, Srqn},
    memory::Memory,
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

/// The data that answers a request, or why it was not carried out.
type Outcome = Result<Vec<u8>, Verdict>;

const INVALID: Verdict = Verdict::Refused(Refusal::InvalidRequest);
const DENIED: Verdict = Verdict::Refused(Refusal::Access);

impl Qp {
    pub fn respond(&mut self, shared: &mut Shared, request: &Request, payload: &[u8]) -> Outcome {
        if !self.admits(shared, request) {
            return Err(Verdict::Dropped);
        }
        if self.attributes.state == State::ReadyToReceive
            && self.is_connected()
            && !self.established
        {
            self.established = true;
            self.raise(Event::CommunicationEstablished);
        }
        let outcome = self.execute(shared, request, payload);
        match outcome {
            Ok(_) => {
                shared.work += 1;
                self.attributes.receive_psn = request.psn.after(request.length, request.mtu);
            }
            // An unreliable QP drops a bad request, and a DC target serves others too.
            Err(Verdict::Refused(refusal))
                if self.transport.is_reliable()
                    && self.is_connected()
                    && self.attributes.state != State::Error =>
            {
                let denied = refusal == Refusal::Access;
                self.raise(if denied {
                    Event::QpAccessError
                } else {
                    Event::QpRequestError
                });
                self.fail(shared);
            }
            Err(Verdict::NotReady { .. }) => shared.ports.count_out_of_buffer(self.attributes.port),
            Err(_) => {}
        }
        outcome
    }

    fn is_connected(&self) -> bool {
        !matches!(
            self.transport,
            Transport::Datagram | Transport::DcTarget { .. }
        )
    }

    /// The checks that a packet fails in silence.
    fn admits(&self, shared: &mut Shared, request: &Request) -> bool {
        let (attributes, route) = (&self.attributes, &request.route);
        let Some(port) = shared.ports.get_mut(attributes.port) else {
            return false;
        };
        // The processes that share an XRC target stand for one host, whichever LID was dialled.
        let arrives = port.terminates(route)
            || datagram::group_of(request).is_some()
            || self.number.is_shared();
        let reaches_qp = arrives
            && port.up
            && request.largest_packet() <= port.mtu
            && attributes.state.receives()
            && port.admits_pkey(attributes.pkey_index, route.pkey);
        if !reaches_qp {
            return false;
        }
        // A QP that is connected elsewhere would send its acknowledgements there.
        let from_peer = request.from == attributes.peer
            && port
                .route(&attributes.path, 0)
                .is_some_and(|back| back.destination == route.source);
        let in_sequence = request.psn == attributes.receive_psn;
        match (self.transport, request.service) {
            (Transport::Reliable, Service::Reliable)
            | (Transport::XrcTarget(_), Service::Xrc { .. }) => from_peer && in_sequence,
            (Transport::Unreliable, Service::Unreliable) => {
                from_peer && (in_sequence || request.offset == 0) && !request.operation.fetches()
            }
            (Transport::Datagram, Service::Datagram { qkey }) => {
                let matches = qkey == attributes.qkey;
                port.qkey_violations = port.qkey_violations.saturating_add(u32::from(!matches));
                let whole = request.length == request.total;
                matches && whole && matches!(request.operation, Operation::Send(_))
            }
            (Transport::DcTarget { access_key }, Service::Dynamic { access_key: given }) => {
                access_key == given
            }
            _ => false,
        }
    }

    fn execute(&mut self, shared: &mut Shared, request: &Request, payload: &[u8]) -> Outcome {
        let smaller_mtu = request.mtu.min(self.attributes.mtu);
        if self.is_connected() && request.mtu != self.attributes.mtu && request.total > smaller_mtu
        {
            return Err(INVALID);
        }
        let mut user = self.user();
        if let (Service::Xrc { srq }, Transport::XrcTarget(domain)) =
            (request.service, self.transport)
        {
            let srq = shared
                .srqs
                .get(&srq)
                .filter(|srq| srq.xrc.is_some_and(|x| x.domain == domain));
            user.pd = srq.ok_or(INVALID)?.pd;
        }
        match request.operation {
            Operation::Send(_) | Operation::SendInvalidate(_) => {
                self.receive(shared, user, request, payload)?;
            }
            Operation::Write(target, immediate) => {
                let memory = self.reach(shared, user, request, target, Access::REMOTE_WRITE);
                // The packet with the immediate takes its receive even if it is denied.
                if memory.is_err()
                    && immediate.is_some()
                    && request.is_last()
                    && self.transport.is_reliable()
                    && let Ok(reception) = self.begin(shared, request)
                {
                    self.fail_reception(shared, &reception, Syndrome::LocalAccess);
                }
                let memory = memory?;
                let scrambled = match &memory {
                    Some(memory) => self.scramble(shared, request, memory, payload)?,
                    None => None,
                };
                let notice = immediate.filter(|_| request.is_last());
                let reception = notice.map(|_| self.begin(shared, request)).transpose()?;
                self.half_landed = None;
                match (memory, scrambled) {
                    (Some(memory), Some(words)) => words
                        .into_iter()
                        .for_each(|word| memory.write(word.start, &payload[word])),
                    (Some(memory), None) => memory.write(0, payload),
                    (None, _) => {}
                }
                if let (Some(reception), Some(word)) = (reception, notice) {
                    let cqe = self.completion(&reception, request, Kind::WriteImmediate, word);
                    self.complete_receive(shared, reception.cq, cqe);
                }
            }
            Operation::Read(target) => {
                let memory = self.reach(shared, user, request, target, Access::REMOTE_READ)?;
                return Ok(memory.map_or_else(Vec::new, |memory| memory.to_vec()));
            }
            Operation::FetchAdd { target, add } => {
                let word = self.reach_word(shared, user, request, target)?;
                return Ok(word.word64(0).fetch_add(add, SeqCst).to_ne_bytes().into());
            }
            Operation::CompareSwap {
                target,
                compare,
                swap,
            } => {
                let word = self.reach_word(shared, user, request, target)?;
                let (Ok(old) | Err(old)) = word
                    .word64(0)
                    .compare_exchange(compare, swap, SeqCst, SeqCst);
                return Ok(old.to_ne_bytes().into());
            }
        }
        Ok(Vec::new())
    }

    /// The memory that this packet touches. An empty message touches none, and needs no key.
    fn reach(
        &self,
        shared: &Shared,
        user: User,
        request: &Request,
        target: Remote,
        access: Access,
    ) -> Result<Option<Memory>, Verdict> {
        let mut enabled = Access::from_bits_truncate(self.attributes.access);
        if self.is_connected() && self.attributes.max_reads_in == 0 {
            enabled &= Access::REMOTE_WRITE;
        }
        if !enabled.contains(access) {
            return Err(INVALID);
        }
        if request.total == 0 {
            return Ok(None);
        }
        let whole = Segment {
            key: target.key,
            address: target.address,
            length: request.total,
        };
        let translate = |segment| shared.keys.translate(user, segment, access);
        // The first packet names the whole range, so a message that overshoots changes nothing.
        if request.offset == 0 && !request.is_last() {
            translate(whole).ok_or(DENIED)?;
        }
        whole
            .part(request.offset, request.length)
            .and_then(translate)
            .map(Some)
            .ok_or(DENIED)
    }

    fn reach_word(
        &self,
        shared: &Shared,
        user: User,
        request: &Request,
        target: Remote,
    ) -> Result<Memory, Verdict> {
        if !target.address.0.is_multiple_of(8) || (request.length, request.total) != (8, 8) {
            return Err(INVALID);
        }
        let word = self.reach(shared, user, request, target, Access::REMOTE_ATOMIC)?;
        word.filter(|word| word.is_aligned(8)).ok_or(INVALID)
    }

    fn receive(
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
    fn begin(&mut self, shared: &mut Shared, request: &Request) -> Result<Reception, Verdict> {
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

    fn completion(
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
