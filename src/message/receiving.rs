//! Receives, and how they meet messages.

use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::arrivals::on_arrival;
use super::inbox::{Arrival, Body};
use super::layout::Layout;
use super::messenger::{Hub, find};
use super::peer::{Peer, State};
use super::transfer::{Loan, Outcome};
use super::wire::{Control, Header, SHORT, code};
use super::{Envelope, MessageError, Messenger, Pace, Protocol, Rank, Target, Transfer};

/// How often a waiting receive tries the hot path between two turns of everything else.
const QUICK_TRIES: usize = 32;

/// A receive that has been started and waits for a message.
pub struct Posted {
    /// Its place among all receives, for one peer or for any.
    order: u64,
    pub loan: Loan,
}

impl Envelope {
    pub(super) fn check_fits(&self, capacity: usize) -> Result<(), MessageError> {
        let Self { peer, len, .. } = *self;
        match len <= capacity {
            true => Ok(()),
            false => Err(MessageError::TooSmall {
                peer,
                len,
                capacity,
            }),
        }
    }
}

impl Hub {
    /// Credits go back in halves of the window, so the sender has some while the others travel.
    pub fn credit_batch(&self) -> u32 {
        self.settings.credits.div_ceil(2) as u32
    }
}

impl Peer {
    #[inline(always)]
    pub fn count_receive(&mut self, hub: &mut Hub) {
        self.until_credit -= 1;
        if self.until_credit == 0 {
            self.return_credits(hub);
        }
    }

    #[cold]
    fn return_credits(&mut self, hub: &mut Hub) {
        self.until_credit = hub.credit_batch();
        self.owed_credits += u64::from(self.until_credit);
        self.credit_due = true;
        if self.state == State::Open {
            self.post_credit(hub);
            self.wake(hub);
        }
    }

    pub fn oldest_receive(&mut self, hub: &mut Hub) -> Option<Loan> {
        let order = |posted: Option<&Posted>| posted.map_or(u64::MAX, |posted| posted.order);
        let posted = match order(self.receives.front()) < order(hub.receives.front()) {
            true => self.receives.pop_front(),
            false => hub.receives.pop_front(),
        }?;
        hub.unmatched -= 1;
        Some(posted.loan)
    }

    pub fn take_mail(&mut self, hub: &mut Hub) -> Option<Arrival> {
        hub.inbox
            .pop(&mut self.mail)
            .inspect(|_| hub.unmatched -= 1)
    }

    /// The message fits the loan.
    pub fn deliver(&mut self, arrival: Arrival, mut loan: Loan, hub: &mut Hub) {
        if let Body::Offered { number, place } = arrival.body {
            self.accept(arrival.envelope, number, place, loan, hub);
        } else {
            loan.layout.scatter(arrival.bytes());
            loan.finish(Ok(arrival.envelope));
            hub.inbox.release(arrival.body);
        }
        self.count_receive(hub);
    }
}

impl Messenger {
    /// Receives the next message of the peer `from`, or of [`ANY`](super::ANY), into the start of
    /// `into`: bytes, a number, or a slice of numbers.
    ///
    /// `timeout` bounds the wait for a message, and may be zero. One that is not eager is then seen
    /// through; if it stands still for `timeout`, and for the `peer_timeout`, its channel is closed.
    #[inline(always)]
    pub fn receive<T: FromBytes + IntoBytes + ?Sized>(
        &mut self,
        from: impl Into<Option<Rank>>,
        into: &mut T,
        timeout: Duration,
    ) -> Result<Envelope, MessageError> {
        let (from, into) = (from.into(), into.as_mut_bytes());
        match self.receive_eager(from, into) {
            Some(envelope) => Ok(envelope),
            // Rebuilt, so that the hot path's result need not go through memory.
            None => self
                .receive_any_size(from, into, timeout)
                .map(|it| Envelope { ..it }),
        }
    }

    /// The hot path: an eager message, straight from its receive buffer.
    #[inline(always)]
    fn receive_eager(&mut self, from: Option<Rank>, into: &mut [u8]) -> Option<Envelope> {
        if self.hub.unmatched != 0 {
            return None;
        }
        let (qp, frame) = self.ring.poll()?;
        if let Ok(frame) = frame
            && let Ok((header, body)) = Header::ref_from_prefix(frame)
            && let (sender, tag) = (header.sender(), header.number.get())
            && from.is_none_or(|from| from == sender)
            && let Some(peer) = find(&mut self.peers, sender)
            && peer.heard_on == qp
            && let Some(len) = copy_message(header, body, into)
        {
            peer.count_receive(&mut self.hub);
            return Some(Envelope {
                peer: sender,
                tag,
                len,
                protocol: Protocol::Eager,
            });
        }
        on_arrival(&mut self.peers, &mut self.hub, qp, frame);
        None
    }

    #[cold]
    #[inline(never)]
    fn receive_any_size(
        &mut self,
        from: Option<Rank>,
        into: &mut [u8],
        timeout: Duration,
    ) -> Outcome {
        let mut pace = Pace::new(timeout);
        loop {
            let mut busy = false;
            if self.next_message(from)?.is_none() {
                for _ in 0..if timeout.is_zero() { 0 } else { QUICK_TRIES } {
                    if let Some(envelope) = self.receive_eager(from, into) {
                        return Ok(envelope);
                    }
                }
                busy = self.advance() > 0;
            }
            if let Some(envelope) = self.next_message(from)? {
                envelope.check_fits(into.len())?;
                match self.receive_next_of(envelope.peer, into, timeout) {
                    Err(MessageError::Withdrawn(_)) => {}
                    outcome => return outcome,
                }
            }
            self.pause(&mut pace, busy)?;
        }
    }

    /// The peer has mail, which fits.
    #[allow(unsafe_code)]
    fn receive_next_of(&mut self, rank: Rank, into: &mut [u8], timeout: Duration) -> Outcome {
        let (peer, hub, arrival) = self.take_next_of(rank)?;
        let envelope = arrival.envelope;
        if envelope.protocol == Protocol::Eager {
            into[..envelope.len].copy_from_slice(arrival.bytes());
            hub.inbox.release(arrival.body);
            peer.count_receive(hub);
            return Ok(envelope);
        }
        let (transfer, ticket) = Transfer::bare();
        // SAFETY: `see_through` ends the transfer before the borrow ends.
        let layout = unsafe { Layout::target(into, None) };
        self.see_through(rank, &transfer, timeout, |peer, hub| {
            peer.deliver(arrival, Loan { layout, ticket }, hub);
        })
    }

    /// Also sends the peer to the end of the line for receives from any.
    fn take_next_of(&mut self, rank: Rank) -> Result<(&mut Peer, &mut Hub, Arrival), MessageError> {
        let (hub, missing) = (&mut self.hub, MessageError::NoSuchPeer(rank));
        if hub.with_mail.front() == Some(&rank) {
            hub.with_mail.rotate_left(1);
        }
        let peer = find(&mut self.peers, rank).ok_or(missing)?;
        let arrival = peer.take_mail(hub).ok_or(missing)?;
        Ok((peer, hub, arrival))
    }

    /// What a lost peer sent before the end can still be received.
    fn next_message(&mut self, from: Option<Rank>) -> Result<Option<Envelope>, MessageError> {
        if let Some(rank) = from {
            let peer = find(&mut self.peers, rank).ok_or(MessageError::NoSuchPeer(rank))?;
            return match self.hub.inbox.first(&peer.mail) {
                None if !matches!(peer.state, State::Closing(_)) => {
                    peer.check_open().map(|()| None)
                }
                next => Ok(next),
            };
        }
        while let Some(&rank) = self.hub.with_mail.front() {
            if let Some(peer) = find(&mut self.peers, rank) {
                match self.hub.inbox.first(&peer.mail) {
                    None => peer.has_turn = false,
                    next => return Ok(next),
                }
            }
            self.hub.with_mail.pop_front();
        }
        Ok(None)
    }

    /// Waits up to `timeout` for a message that no receive has taken, and tells of it. It is what
    /// the next receive from its peer gets.
    pub fn probe(
        &mut self,
        from: impl Into<Option<Rank>>,
        timeout: Duration,
    ) -> Result<Envelope, MessageError> {
        let from = from.into();
        self.block_on(timeout, |messenger| messenger.next_message(from))
    }

    /// Drops the message of `from` that a probe or a [`TooSmall`](MessageError::TooSmall) has told
    /// of, if there is one. Unless it is eager, its send fails.
    pub fn discard(&mut self, from: Rank) -> Option<Envelope> {
        let (peer, hub, arrival) = self.take_next_of(from).ok()?;
        if let Body::Offered { number, .. } = arrival.body {
            peer.tell(Control::new(code::DISCARD, number), hub);
        }
        hub.inbox.release(arrival.body);
        peer.count_receive(hub);
        peer.serve_now(hub);
        Some(arrival.envelope)
    }

    /// Starts to receive the next message of the peer `from`, or of [`ANY`](super::ANY), into the
    /// start of `buffer`. Receives take messages in the order in which they were started.
    pub fn start_receive<B: Target>(
        &mut self,
        from: impl Into<Option<Rank>>,
        buffer: B,
    ) -> Transfer<B> {
        let (transfer, loan) = Transfer::from_target(buffer);
        if let Some(loan) = loan {
            self.post_receive(from.into(), loan);
        }
        transfer
    }

    fn post_receive(&mut self, from: Option<Rank>, loan: Loan) {
        let taken = match self.next_message(from) {
            Ok(None) => return self.queue_receive(from, loan),
            Ok(Some(next)) => next.check_fits(loan.layout.len()).map(|()| next.peer),
            Err(error) => Err(error),
        };
        match taken.and_then(|rank| self.take_next_of(rank)) {
            Ok((peer, hub, arrival)) => {
                peer.deliver(arrival, loan, hub);
                peer.serve_now(hub);
            }
            Err(error) => loan.finish(Err(error)),
        }
    }

    fn queue_receive(&mut self, from: Option<Rank>, loan: Loan) {
        let hub = &mut self.hub;
        let order = hub.receives_started;
        hub.receives_started += 1;
        hub.unmatched += 1;
        let peer = from.and_then(|rank| find(&mut self.peers, rank));
        let queue = peer.map_or(&mut hub.receives, |peer| &mut peer.receives);
        queue.push_back(Posted { order, loan });
    }

    /// Takes back a receive that no message has met, and gives its buffer. Any other transfer comes
    /// back as it is.
    pub fn cancel_receive<B>(&mut self, transfer: Transfer<B>) -> Result<B, Transfer<B>> {
        let own = self
            .peers
            .iter_mut()
            .flatten()
            .map(|peer| &mut peer.receives);
        let taken = own.chain([&mut self.hub.receives]).find_map(|queue| {
            let is_it = |posted: &Posted| posted.loan.ticket.is_of(&transfer);
            queue.remove(queue.iter().position(is_it)?)
        });
        let Some(posted) = taken else {
            return Err(transfer);
        };
        drop(posted);
        self.hub.unmatched -= 1;
        transfer.into_buffer()
    }
}

/// Gives its length, if the frame has an eager message that fits.
#[inline(always)]
fn copy_message(header: &Header, body: &[u8], into: &mut [u8]) -> Option<usize> {
    // Where the type of `into` tells its size, this copy is a load and a store.
    if body.len() == SHORT && into.len() <= SHORT && usize::from(header.code()) == into.len() {
        copy_short(&body[..into.len()], into);
        return Some(into.len());
    }
    let bytes = header.eager_message(body)?;
    into.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(bytes.len())
}

/// Up to 16 bytes, without a call to `memcpy`.
#[inline(always)]
pub fn copy_short(from: &[u8], to: &mut [u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        if last > 0 {
            to[last..].copy_from_slice(&from[last..]);
        }
    }
    match from.len() {
        8.. => both_ends::<8>(from, to),
        4.. => both_ends::<4>(from, to),
        2.. => both_ends::<2>(from, to),
        1 => to[0] = from[0],
        0 => {}
    }
}
