//! Flushes, and what a group needs of a channel: reads, writes and signals. They share its queue
//! pair, so a write has landed before a message or signal that follows it arrives.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use super::messenger::Hub;
use super::peer::{Peer, Purpose, State};
use super::transfer::Ticket;
use super::wire::{Control, Signal, code};
use super::{Envelope, MessageError, Messenger, Pace, Protocol, Rank, Transfer};
use crate::{Region, RemoteAddress, RemoteWrite, Request};

/// A read or write between a range of a region and the peer's memory.
pub struct RegionAccess {
    pub is_write: bool,
    pub region: Rc<Region<RemoteWrite>>,
    /// It lies inside the region.
    pub local: Range<usize>,
    pub remote: RemoteAddress,
}

/// An access, or without one a flush. Errands are posted, and finish, in order.
pub struct Errand {
    access: Option<RegionAccess>,
    envelope: Envelope,
    pub ticket: Ticket,
}

/// Bytes to write to a peer from whatever they hold when their turn comes, so that a slow peer
/// misses values in place of piling them up.
pub struct Mirror {
    pub bytes: Rc<RefCell<Vec<u8>>>,
    pub remote: RemoteAddress,
    /// Written in this order.
    pub stale: [Range<usize>; 2],
}

impl Peer {
    fn start_errand(&mut self, access: Option<RegionAccess>, hub: &mut Hub) -> Transfer<()> {
        let (transfer, ticket) = Transfer::bare();
        let len = access.as_ref().map_or(0, |access| access.local.len());
        let protocol = match &access {
            Some(access) if !access.is_write => Protocol::Get,
            _ => Protocol::Put,
        };
        let envelope = self.envelope(0, len, protocol);
        let access = access.filter(|_| len > 0);
        self.errands.push_back(Errand {
            access,
            envelope,
            ticket,
        });
        self.serve_now(hub);
        transfer
    }

    pub fn post_next_errand(&mut self, hub: &mut Hub) -> bool {
        let Some(mut errand) = self.errands.pop_front() else {
            return false;
        };
        let posted = match &mut errand.access {
            Some(access) => self.post_access(access, hub),
            None => self.post_flush(hub),
        };
        if posted && errand.access.as_ref().is_none_or(|it| it.local.is_empty()) {
            self.awaited.push_back((errand.envelope, errand.ticket));
        } else {
            self.errands.push_front(errand);
        }
        posted
    }

    fn post_flush(&mut self, hub: &mut Hub) -> bool {
        let id = Purpose::Errand.id(self.rank);
        let posted = self.controls.is_empty()
            && self.mirror.is_none()
            && self.post_on(0, hub, |qp| qp.flush(id));
        if posted {
            self.flushed_at = Some(self.sent);
        }
        posted
    }

    fn post_access(&mut self, access: &mut RegionAccess, hub: &mut Hub) -> bool {
        let (start, len) = (
            access.local.start,
            access.local.len().min(self.largest_request),
        );
        let purpose = match len == access.local.len() {
            true => Purpose::Errand,
            false => Purpose::Nothing,
        };
        let (id, remote) = (purpose.id(self.rank), access.remote);
        let slice = access.region.slice(start..start + len);
        let slice = slice.expect("the range was checked, and the piece is below 2 GiB");
        let posted = self.post_on(0, hub, |qp| match access.is_write {
            true => Ok(qp.post(Request::write(slice, remote).id(id))?),
            false => Ok(qp.post(Request::read(slice, remote).id(id))?),
        });
        if posted {
            (access.local.start, access.remote) = (start + len, remote.offset(len));
        }
        posted
    }

    /// Writes a copy of as much of `bytes` as one request takes. Tells how much, if there was room.
    fn write_some(&mut self, bytes: &[u8], remote: RemoteAddress, hub: &mut Hub) -> Option<usize> {
        let len = bytes.len().min(self.eager_limit);
        let fill = |body: &mut [u8]| body.copy_from_slice(&bytes[..len]);
        self.post_copy(hub, Some(remote), len, fill).then_some(len)
    }

    pub fn post_mirror(&mut self, hub: &mut Hub) -> bool {
        let Some(mut mirror) = self.mirror.take() else {
            return false;
        };
        let next = mirror
            .stale
            .iter_mut()
            .find(|range| range.start < range.end);
        let posted = next.is_none_or(|range| {
            let bytes = &mirror.bytes.borrow()[range.clone()];
            let written = self.write_some(bytes, mirror.remote.offset(range.start), hub);
            written.map(|len| range.start += len).is_some()
        });
        self.mirror = Some(mirror).filter(|it| !it.stale.iter().all(Range::is_empty));
        posted
    }

    /// Whether something that was sent or written may not have arrived.
    pub fn is_unflushed(&self) -> bool {
        self.flushed_at != Some(self.sent)
            || !(self.controls.is_empty() && self.errands.is_empty() && self.awaited.is_empty())
            || self.mirror.is_some()
    }
}

impl Messenger {
    /// Waits until every message that was sent or started to `to` has reached that peer's memory.
    ///
    /// An eager send finishes before that, so this is how its sender learns of a failure.
    pub fn flush(&mut self, to: Rank, timeout: Duration) -> Result<(), MessageError> {
        let (mut pace, mut marker) = (Pace::new(timeout), None::<Transfer<()>>);
        loop {
            let busy = self.advance() > 0;
            if let Some(outcome) = marker.as_ref().and_then(Transfer::outcome) {
                return outcome.map(drop);
            }
            let (peer, hub) = self.open_peer(to)?;
            let sending = !peer.backlog.is_empty() || peer.jobs.keys().any(|key| key.is_sending());
            if !sending && !peer.is_unflushed() {
                return Ok(());
            } else if !sending && marker.is_none() && peer.errands.is_empty() {
                marker = Some(peer.start_errand(None, hub));
            }
            self.pause(&mut pace, busy)?;
        }
    }

    /// Without an access, it finishes once all that has been posted to the peer has arrived.
    pub(crate) fn start_errand(
        &mut self,
        rank: Rank,
        access: Option<RegionAccess>,
    ) -> Transfer<()> {
        match self.open_peer(rank) {
            Ok((peer, hub)) => peer.start_errand(access, hub),
            Err(error) => Transfer::finished(Err(error), ()),
        }
    }

    /// Returns once `bytes` have been copied.
    pub(crate) fn write(
        &mut self,
        to: Rank,
        remote: RemoteAddress,
        bytes: &[u8],
        timeout: Duration,
    ) -> Result<(), MessageError> {
        let mut done = 0;
        self.block_on(timeout, |messenger| {
            let (peer, hub) = messenger.open_peer(to)?;
            while done < bytes.len() && peer.errands.is_empty() {
                match peer.write_some(&bytes[done..], remote.offset(done), hub) {
                    Some(len) => done += len,
                    None => break,
                }
            }
            Ok((done == bytes.len()).then_some(()))
        })
    }

    /// Merges `mirror` with what the peer still lacks of the same bytes.
    pub(crate) fn mirror(&mut self, to: Rank, mut mirror: Mirror) {
        let Ok((peer, hub)) = self.open_peer(to) else {
            return;
        };
        let earlier = peer.mirror.take().into_iter().flat_map(|it| it.stale);
        for (range, earlier) in mirror.stale.iter_mut().zip(earlier) {
            if !earlier.is_empty() {
                *range = range.start.min(earlier.start)..range.end.max(earlier.end);
            }
        }
        peer.mirror = Some(mirror);
        peer.serve_now(hub);
    }

    /// Sends a signal behind the peer's errands. False while there are any to wait for.
    pub(crate) fn signal(&mut self, to: Rank, signal: Signal) -> Result<bool, MessageError> {
        let (peer, hub) = self.open_peer(to)?;
        let clear = peer.errands.is_empty() && peer.awaited.is_empty() && peer.mirror.is_none();
        if clear {
            peer.tell(Control::new(code::SIGNAL, signal as u64), hub);
            peer.serve_now(hub);
        }
        Ok(clear)
    }

    pub(crate) fn has_frames_waiting(&mut self, to: Rank) -> Result<bool, MessageError> {
        let (peer, _) = self.any_peer(to)?;
        match peer.state {
            // Frames from it may still be on their way in.
            State::Closing(_) => Ok(true),
            _ => peer.check_open().map(|()| !peer.controls.is_empty()),
        }
    }

    /// For calls that never wait, and may be all that a program makes for a long time.
    pub(crate) fn advance_if_behind(&mut self) {
        if !self.hub.busy.is_empty() {
            self.advance();
        }
    }

    pub(crate) fn signals_from(&mut self, rank: Rank, signal: Signal) -> u64 {
        let peer = self.any_peer(rank);
        peer.map_or(0, |(peer, _)| peer.signals_seen[signal as usize])
    }
}
