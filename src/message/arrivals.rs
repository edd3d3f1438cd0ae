//! Checks each frame that arrives, and acts on it.

use zerocopy::FromBytes;

use super::inbox::{Arrival, Body};
use super::messenger::{Hub, find};
use super::peer::Peer;
use super::rendezvous::{Breach, checked};
use super::transfer::Loan;
use super::wire::{Header, Terms, code};
use super::{Envelope, Loss, Messenger, Protocol};
use crate::{QpNumber, Status};

impl Messenger {
    /// Takes at most a ring's worth, so that fast senders cannot keep the caller here.
    pub(super) fn take_arrivals(&mut self) -> usize {
        let mut taken = 0;
        while taken < self.ring.depth()
            && let Some((qp, frame)) = self.ring.poll()
        {
            on_arrival(&mut self.peers, &mut self.hub, qp, frame);
            taken += 1;
        }
        taken
    }
}

#[inline(always)]
pub fn on_arrival(
    peers: &mut [Option<Box<Peer>>],
    hub: &mut Hub,
    qp: QpNumber,
    frame: Result<&[u8], Status>,
) {
    match frame {
        Ok(frame) => on_frame(peers, hub, qp, frame),
        Err(status) => blame(peers, hub, qp, Loss::Failed(status)),
    }
}

#[cold]
fn blame(peers: &mut [Option<Box<Peer>>], hub: &mut Hub, qp: QpNumber, cause: Loss) {
    if let Some(peer) = peers.iter_mut().flatten().find(|peer| peer.heard_on == qp) {
        peer.fail(cause, hub);
    }
}

#[inline(never)]
fn on_frame(peers: &mut [Option<Box<Peer>>], hub: &mut Hub, qp: QpNumber, frame: &[u8]) {
    if let Ok((header, body)) = Header::read_from_prefix(frame)
        && let Some(peer) = find(peers, header.sender())
        && peer.heard_on == qp
    {
        peer.activity += 1;
        match peer.on_frame(header, body, hub) {
            Ok(()) => peer.wake(hub),
            Err(breach) => peer.fail(Loss::Garbled(breach), hub),
        }
    } else {
        let cause = Loss::Garbled("a frame without a header, or under another's rank");
        blame(peers, hub, qp, cause);
    }
}

impl Peer {
    fn on_frame(&mut self, header: Header, body: &[u8], hub: &mut Hub) -> Result<(), Breach> {
        let (code, number) = (header.code(), header.number.get());
        if let Some(bytes) = header.eager_message(body) {
            return self.on_eager(number, bytes, hub);
        } else if code == code::CHUNK {
            return self.on_chunk(number, body, hub);
        }
        let terms = Terms::read_from_bytes(body).map_err(|_| "a frame of the wrong length")?;
        match code {
            code::OFFER_GET => self.on_offer(Protocol::Get, number, &terms, hub),
            code::OFFER_PUT => self.on_offer(Protocol::Put, number, &terms, hub),
            code::OFFER_COPY => self.on_offer(Protocol::Copy, number, &terms, hub),
            code::ACCEPT_PUT | code::ACCEPT_COPY | code::GET_DONE | code::DISCARD => {
                self.on_answer(code, number, &terms, hub)
            }
            code::PUT_DONE => self.on_put_done(number, hub),
            code::WITHDRAW => self.on_withdrawal(number, hub),
            code::CREDIT => self.on_credit(number, terms.len.get(), hub),
            code::SIGNAL => {
                let seen = self.signals_seen.get_mut(number as usize);
                seen.map(|seen| *seen += 1).ok_or("an unknown signal")
            }
            _ => Err("an unknown kind of frame"),
        }
    }

    pub fn envelope(&self, tag: u64, len: usize, protocol: Protocol) -> Envelope {
        Envelope {
            peer: self.rank,
            tag,
            len,
            protocol,
        }
    }

    fn on_offer(
        &mut self,
        protocol: Protocol,
        number: u64,
        terms: &Terms,
        hub: &mut Hub,
    ) -> Result<(), Breach> {
        if number != self.offers_seen {
            return Err("an offer out of sequence");
        }
        self.offers_seen += 1;
        let len = isize::try_from(terms.len.get()).map_err(|_| "a length that no memory has")?;
        let envelope = self.envelope(terms.tag.get(), len as usize, protocol);
        let place = checked(terms.place, envelope.len)?;
        let body = Body::Offered { number, place };
        match self.match_up(&envelope, hub)? {
            Some(loan) => self.deliver(Arrival { envelope, body }, loan, hub),
            None => self.keep(Arrival { envelope, body }, hub),
        }
        Ok(())
    }

    fn on_credit(&mut self, messages: u64, chunks: u64, hub: &Hub) -> Result<(), Breach> {
        let unpaid = self.window - (self.allowed - self.sent);
        if messages > unpaid || chunks > self.chunk_window - self.chunk_credits {
            return Err("more credits than it was owed for");
        }
        self.allowed += messages;
        self.chunk_credits += chunks;
        self.set_gate(hub);
        Ok(())
    }

    fn on_eager(&mut self, tag: u64, bytes: &[u8], hub: &mut Hub) -> Result<(), Breach> {
        let envelope = self.envelope(tag, bytes.len(), Protocol::Eager);
        if let Some(mut loan) = self.match_up(&envelope, hub)? {
            loan.layout.scatter(bytes);
            loan.finish(Ok(envelope));
            self.count_receive(hub);
        } else {
            let body = hub.inbox.keep(bytes);
            self.keep(Arrival { envelope, body }, hub);
        }
        Ok(())
    }

    /// The oldest receive that a new message fits. Those before it fail.
    fn match_up(&mut self, message: &Envelope, hub: &mut Hub) -> Result<Option<Loan>, Breach> {
        if self.mail.len() >= hub.settings.credits {
            return Err("more messages than it had credits for");
        }
        while let Some(loan) = self.oldest_receive(hub) {
            match message.check_fits(loan.layout.len()) {
                Err(error) => loan.finish(Err(error)),
                Ok(()) => return Ok(Some(loan)),
            }
        }
        Ok(None)
    }

    fn keep(&mut self, arrival: Arrival, hub: &mut Hub) {
        hub.inbox.push(&mut self.mail, arrival);
        hub.unmatched += 1;
        if !std::mem::replace(&mut self.has_turn, true) {
            hub.with_mail.push_back(self.rank);
        }
    }
}
