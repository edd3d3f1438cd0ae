//! Checks each frame that arrives, and acts on it.

use zerocopy::FromBytes;

use super::inbox::{Arrival, Body};
use super::messenger::{Hub, find};
use super::peer::Peer;
use super::pool::{Landed, Polled};
use super::rendezvous::{Breach, checked};
use super::wire::{HEADER, Header, SHORT, Terms, code};
use super::{Envelope, Loss, Messenger, Protocol};
use crate::QpNumber;

impl Messenger {
    /// Takes at most a pool's worth, so that fast senders cannot keep the caller here.
    pub(super) fn take_arrivals(&mut self) -> usize {
        let mut taken = 0;
        while taken < self.hub.pool.count()
            && let Some(polled) = self.hub.pool.poll()
        {
            match polled {
                Polled::Frame(landed) => self.on_frame(landed),
                Polled::Failure(qp, status) => self.blame(qp, Loss::Failed(status)),
            }
            taken += 1;
        }
        taken
    }

    #[cold]
    pub(super) fn blame(&mut self, qp: Option<QpNumber>, cause: Loss) {
        let mut peers = self.peers.iter_mut().flatten();
        if let Some(peer) = peers.find(|peer| Some(peer.heard_on) == qp) {
            peer.fail(cause, &mut self.hub);
        }
    }

    #[inline(never)]
    pub(super) fn on_frame(&mut self, landed: Landed) {
        let (hub, qp) = (&mut self.hub, landed.qp);
        let frame = hub.pool.frame(&landed);
        let header = Header::read_from_prefix(frame).map(|(header, _)| header);
        let header = header.ok().filter(|_| frame.len() == landed.len);
        let sender = header.and_then(|header| find(&mut self.peers, header.sender()));
        let (Some(header), Some(peer)) = (header, sender.filter(|peer| peer.heard_on == qp)) else {
            hub.pool.repost(landed);
            let cause = Loss::Garbled("a frame without a header, or under another's rank");
            return self.blame(Some(qp), cause);
        };
        peer.activity += 1;
        match peer.on_frame(header, landed, hub) {
            Ok(()) => peer.wake(hub),
            Err(breach) => peer.fail(Loss::Garbled(breach), hub),
        }
    }
}

impl Peer {
    fn on_frame(&mut self, header: Header, landed: Landed, hub: &mut Hub) -> Result<(), Breach> {
        let (code, number) = (header.code(), header.number.get());
        let body = &hub.pool.frame(&landed)[HEADER..];
        let eager_len = match code {
            code::EAGER => Some(body.len()),
            short => Some(usize::from(short)).filter(|&len| len <= SHORT && body.len() == SHORT),
        };
        if let Some(len) = eager_len {
            let envelope = self.envelope(number, len, Protocol::Eager);
            let body = Body::Landed(landed);
            return self.on_message(Arrival { envelope, body }, hub);
        }
        if code == code::CHUNK {
            let checked = self.on_chunk(number, body, hub);
            hub.pool.repost(landed);
            return checked;
        }
        let terms = Terms::read_from_bytes(body).ok();
        hub.pool.repost(landed);
        let terms = terms.ok_or("a frame of the wrong length")?;
        match code {
            code::OFFER_GET => self.on_offer(Protocol::Get, number, &terms, hub),
            code::OFFER_PUT => self.on_offer(Protocol::Put, number, &terms, hub),
            code::OFFER_COPY => self.on_offer(Protocol::Copy, number, &terms, hub),
            code::ACCEPT_PUT | code::ACCEPT_COPY | code::GET_DONE | code::DISCARD => {
                self.on_answer(code, number, &terms)
            }
            code::PUT_DONE => self.on_put_done(number),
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
        self.on_message(Arrival { envelope, body }, hub)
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

    fn on_message(&mut self, mut arrival: Arrival, hub: &mut Hub) -> Result<(), Breach> {
        if self.mail.len() >= hub.settings.credits {
            hub.release(arrival.body);
            return Err("more messages than it had credits for");
        }
        while let Some(loan) = self.oldest_receive(hub) {
            match arrival.envelope.check_fits(loan.layout.len()) {
                Err(error) => loan.finish(Err(error)),
                Ok(()) => {
                    self.deliver(arrival, loan, hub);
                    return Ok(());
                }
            }
        }
        // Half of the pool always stays with the device, or a message that is waited for could be
        // shut out by those that are not.
        if let Body::Landed(landed) = &arrival.body
            && hub.inbox.landed() >= hub.pool.count() / 2
        {
            let bytes = &hub.pool.frame(landed)[HEADER..][..arrival.envelope.len];
            let moved = Body::Moved(bytes.into());
            hub.release(std::mem::replace(&mut arrival.body, moved));
        }
        hub.inbox.push(&mut self.mail, arrival);
        hub.unmatched += 1;
        if !std::mem::replace(&mut self.has_turn, true) {
            hub.with_mail.push_back(self.rank);
        }
        Ok(())
    }
}
