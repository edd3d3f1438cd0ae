//! Sends, and the choice of their protocol.

use std::time::Duration;

use zerocopy::{Immutable, IntoBytes};

use super::backlog::Queued;
use super::layout::Layout;
use super::messenger::{Hub, find};
use super::peer::{Peer, Purpose};
use super::receiving::copy_short;
use super::rendezvous::JobKey;
use super::transfer::{Loan, Outcome};
use super::wire::{self, Control, HEADER, SHORT, SHORT_FRAME, code};
use super::{Loss, MessageError, Messenger, Pace, Protocol, Rank, Source, Transfer};
use crate::Request;

impl Peer {
    fn goes_eager(&self, len: usize, hub: &Hub) -> Result<bool, MessageError> {
        let limit = self.eager_limit;
        match hub.protocol {
            Some(Protocol::Eager) if len > limit => {
                Err(MessageError::TooLongForEager { len, limit })
            }
            Some(insisted) => Ok(insisted == Protocol::Eager),
            None => Ok(len <= limit),
        }
    }

    /// Sends an eager message if nothing is ahead of it, and it has a credit and room.
    fn send_at_once(&mut self, tag: u64, bytes: &[u8], hub: &mut Hub) -> bool {
        self.backlog.is_empty()
            && self.post_eager(hub, tag, bytes.len(), |body| body.copy_from_slice(bytes))
    }

    /// `large` is the protocol for large contiguous memory, unless another is insisted on.
    fn queue(&mut self, tag: u64, loan: Loan, large: Protocol, hub: &mut Hub) {
        let (layout, len) = (&loan.layout, loan.layout.len());
        let protocol = match (self.goes_eager(len, hub), hub.protocol) {
            (Err(error), _) => return loan.finish(Err(error)),
            (Ok(true), _) => Protocol::Eager,
            _ if !layout.is_short() => Protocol::Copy,
            (_, None)
                if len <= hub.settings.copy_limit
                    && !(large == Protocol::Get && hub.cache.borrow().would_keep(layout)) =>
            {
                Protocol::Copy
            }
            (_, insisted) => match insisted.unwrap_or(large) {
                Protocol::Get if !layout.is_contiguous() => Protocol::Put,
                protocol => protocol,
            },
        };
        self.backlog.push_back(Queued {
            pinned: None,
            envelope: self.envelope(tag, len, protocol),
            loan,
        });
        self.gate = 0;
    }

    /// Takes the newest send back, if it is `transfer` and the peer can have none of it yet.
    fn withdraw(&mut self, transfer: &Transfer<()>, hub: &mut Hub) -> bool {
        if (self.backlog.back()).is_some_and(|last| last.loan.ticket.is_of(transfer)) {
            self.backlog.pop_back();
            self.set_gate(hub);
            return true;
        }
        let key = JobKey::sending(self.offers_sent.wrapping_sub(1));
        let unanswered = self.jobs.get(&key).is_some_and(|job| {
            job.loan.ticket.is_of(transfer)
                && !job.accepted
                && job.envelope.protocol != Protocol::Get
        });
        if unanswered {
            self.jobs.remove(&key);
            self.tell(Control::new(code::WITHDRAW, key.number()), hub);
            self.serve_now(hub);
        }
        unanswered
    }
}

/// Closes a channel unless a transfer has let go of the memory that a blocking call lent it.
struct Recall<'a> {
    messenger: &'a mut Messenger,
    rank: Rank,
    needed: bool,
}

impl Drop for Recall<'_> {
    fn drop(&mut self) {
        if self.needed {
            self.messenger.close_channel(self.rank, Loss::Stalled);
        }
    }
}

impl Messenger {
    /// Sends `data` (bytes, a number, or a slice of numbers) and returns once it may be changed.
    ///
    /// `timeout` bounds the wait for a credit and, unless the message is eager, for a receive to
    /// take it up. If it runs out, the message is never delivered. Otherwise the transfer is seen
    /// through, as in [`receive`](Self::receive). With a `timeout` of zero an eager send never waits.
    #[inline(always)]
    pub fn send<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: Rank,
        tag: u64,
        data: &T,
        timeout: Duration,
    ) -> Result<(), MessageError> {
        match self.send_short(to, tag, data.as_bytes()) {
            true => Ok(()),
            false => self.send_any_size(to, tag, data.as_bytes(), timeout),
        }
    }

    /// The hot path.
    #[inline(always)]
    fn send_short(&mut self, to: Rank, tag: u64, bytes: &[u8]) -> bool {
        if bytes.len() <= SHORT
            && let Some(peer) = find(&mut self.peers, to)
            && peer.sent < peer.gate
            && let Some(qp) = &mut peer.qp
        {
            let mut frame = [0; SHORT_FRAME];
            frame[..HEADER].copy_from_slice(&wire::header(peer.route, bytes.len() as u8, tag));
            copy_short(bytes, &mut frame[HEADER..][..bytes.len()]);
            if qp
                .post(Request::send(&frame).id(Purpose::Nothing.id(to)))
                .is_ok()
            {
                peer.sent += 1;
                return true;
            }
        }
        false
    }

    #[cold]
    #[inline(never)]
    #[allow(unsafe_code)]
    fn send_any_size(
        &mut self,
        to: Rank,
        tag: u64,
        bytes: &[u8],
        timeout: Duration,
    ) -> Result<(), MessageError> {
        let (peer, hub) = self.open_peer(to)?;
        if peer.goes_eager(bytes.len(), hub)? {
            return self.block_on(timeout, |messenger| {
                let (peer, hub) = messenger.open_peer(to)?;
                Ok(peer.send_at_once(tag, bytes, hub).then_some(()))
            });
        }
        let (transfer, ticket) = Transfer::bare();
        // SAFETY: `see_through` ends the transfer before the borrow ends.
        let layout = unsafe { Layout::source(bytes, None) };
        // Not get: a key that the peer holds could not be taken back when the time runs out.
        let start = |peer: &mut Peer, hub: &mut Hub| {
            peer.queue(tag, Loan { layout, ticket }, Protocol::Put, hub);
        };
        self.see_through(to, &transfer, timeout, start).map(drop)
    }

    /// Runs a transfer that `start` begins on borrowed memory. However this returns or unwinds,
    /// neither the messenger nor the device refers to that memory afterwards.
    pub(super) fn see_through(
        &mut self,
        rank: Rank,
        transfer: &Transfer<()>,
        timeout: Duration,
        start: impl FnOnce(&mut Peer, &mut Hub),
    ) -> Outcome {
        let patience = timeout.max(self.hub.settings.peer_timeout);
        let mut recall = Recall {
            messenger: self,
            rank,
            needed: true,
        };
        let messenger = &mut *recall.messenger;
        let (peer, hub) = messenger.any_peer(rank)?;
        start(peer, hub);
        peer.serve_now(hub);
        let mut outcome = messenger.await_outcome(transfer, timeout);
        let (peer, hub) = messenger.any_peer(rank)?;
        if outcome.is_none() && peer.withdraw(transfer, hub) {
            outcome = Some(Err(MessageError::TimedOut));
        }
        let (mut pace, mut seen) = (Pace::new(patience), peer.activity);
        while outcome.is_none() {
            let busy = messenger.advance() > 0;
            outcome = transfer.outcome();
            let activity = messenger.any_peer(rank)?.0.activity;
            if std::mem::replace(&mut seen, activity) != activity {
                pace = Pace::new(patience);
            } else if messenger.pause(&mut pace, busy).is_err() {
                break;
            }
        }
        recall.needed = outcome.is_none();
        outcome.unwrap_or(Err(MessageError::Lost {
            peer: rank,
            cause: Loss::Stalled,
        }))
    }

    /// Starts to send `data`, and never waits: what cannot go yet joins the backlog.
    ///
    /// The transfer finishes once `data` is free again. [`flush`](Self::flush) tells that it has arrived.
    pub fn start_send<B: Source>(&mut self, to: Rank, tag: u64, data: B) -> Transfer<B> {
        let (peer, hub) = match self.open_peer(to) {
            Ok(found) => found,
            Err(error) => return Transfer::finished(Err(error), data),
        };
        let bytes = data.bytes();
        if matches!(data.runs(), Ok(None))
            && peer.goes_eager(bytes.len(), hub) == Ok(true)
            && peer.send_at_once(tag, bytes, hub)
        {
            let envelope = peer.envelope(tag, bytes.len(), Protocol::Eager);
            return Transfer::finished(Ok(envelope), data);
        }
        let (transfer, loan) = Transfer::from_source(data);
        if let Some(loan) = loan {
            peer.queue(tag, loan, Protocol::Get, hub);
            peer.serve_now(hub);
        }
        transfer
    }

    /// Insists on a protocol for the sends that follow, or with `None` leaves the choice to the
    /// library. Memory that cannot be registered, or is in too many pieces, is copied all the same,
    /// and [`Pieces`](super::Pieces) are put in place of being got.
    pub fn set_protocol(&mut self, protocol: Option<Protocol>) {
        if std::mem::replace(&mut self.hub.protocol, protocol) != protocol {
            for peer in self.peers.iter_mut().flatten() {
                peer.set_gate(&self.hub);
            }
        }
    }
}
