//! The receiving half of a QP: it checks each request, and carries it out.

use std::sync::atomic::Ordering::SeqCst;

use super::{
    Shared,
    cqe::{Kind, Syndrome},
    datagram,
    events::Event,
    keys::{Access, User},
    qp::{Qp, State, Transport},
    wqe::Segment,
};
use crate::{
    fabric::{Operation, Refusal, Remote, Request, Service, Verdict},
    memory::Memory,
};

/// The data that answers a request, or why it was not carried out.
type Outcome = Result<Vec<u8>, Verdict>;

pub const INVALID: Verdict = Verdict::Refused(Refusal::InvalidRequest);
pub const DENIED: Verdict = Verdict::Refused(Refusal::Access);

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
}
