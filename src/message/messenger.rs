//! The messenger: its peers, and the one function that moves everything on.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::builder::Settings;
use super::cache::Cache;
use super::inbox::Inbox;
use super::peer::{Peer, Purpose, State};
use super::receiving::Posted;
use super::transfer::Outcome;
use super::{
    ChannelAddress, Envelope, Interrupted, Loss, MessageError, MessengerBuilder, Pace, Protocol,
    Rank, Transfer,
};
use crate::{
    BufferPool, CompletionQueue, Error, Path, PortNumber, ProtectionDomain, Result,
    SharedReceiveRing, Worker,
};

pub struct Rail {
    pub worker: Worker,
    /// For its sends, reads and writes.
    pub cq: CompletionQueue,
    pub port: Option<PortNumber>,
}

/// What all peers share.
pub struct Hub {
    /// Messages and receives that wait for each other. While there are none, a receive may take
    /// its message straight from the device.
    pub unmatched: usize,
    pub buffers: BufferPool,
    pub rails: Vec<Rail>,
    pub cache: Rc<RefCell<Cache>>,
    pub settings: Settings,
    pub protocol: Option<Protocol>,
    pub inbox: Inbox,
    /// Those from any peer.
    pub receives: VecDeque<Posted>,
    pub receives_started: u64,
    /// The line of peers for receives from any. Some may have no mail left.
    pub with_mail: VecDeque<Rank>,
    /// The line of peers that have something to post, and room to form the next.
    pub busy: VecDeque<Rank>,
    pub blocked: VecDeque<Rank>,
    pub closing: Vec<Rank>,
    pub lost: VecDeque<(Rank, Loss)>,
    pub probed: Instant,
}

/// One thread's channels to its peers. See the [module](super).
///
/// Nothing runs in the background: transfers advance inside [`progress`](Self::progress) and the
/// calls that wait. Dropping it waits for a moment for what has been sent, and fails what is left.
pub struct Messenger {
    /// By rank. Declared first, so that the queue pairs go before the memory that they use.
    pub(super) peers: Vec<Option<Box<Peer>>>,
    pub(super) ring: SharedReceiveRing,
    pub(super) hub: Hub,
}

#[inline(always)]
pub fn find(peers: &mut [Option<Box<Peer>>], rank: Rank) -> Option<&mut Peer> {
    peers.get_mut(rank.index())?.as_deref_mut()
}

impl Messenger {
    /// A messenger with the default options and no peers. It pins about 2.6 MiB.
    pub fn new(domain: &impl AsRef<ProtectionDomain>) -> Result<Self> {
        Self::builder(domain).build()
    }

    /// Starts a messenger with options.
    pub fn builder(domain: &impl AsRef<ProtectionDomain>) -> MessengerBuilder {
        MessengerBuilder::new(domain.as_ref())
    }

    /// The path that its first rail takes.
    pub fn path(&self) -> Path {
        self.hub.rails[0].worker.path()
    }

    /// Makes this end of a channel to the peer that is to be known here as `rank`, and gives the
    /// address to carry to that peer's [`connect`](Self::connect).
    ///
    /// `rank` is below [`Rank::LIMIT`], and not in use.
    pub fn add_peer(&mut self, rank: Rank) -> Result<Vec<u8>> {
        Error::check_range("the rank", rank.index(), 0, Rank::LIMIT - 1)?;
        if find(&mut self.peers, rank).is_some() {
            let message = format!("rank {rank} is already a peer; remove it first");
            return Err(Error::invalid(message));
        }
        let peer = Box::new(Peer::new(rank, &self.ring, &self.hub)?);
        let address = peer.address(&self.hub).as_bytes().to_vec();
        let hub = &mut self.hub;
        if self.peers.len() <= rank.index() {
            self.peers.resize_with(rank.index() + 1, || None);
        }
        for line in [&mut hub.with_mail, &mut hub.busy, &mut hub.blocked] {
            line.reserve(self.peers.len().saturating_sub(line.len()));
        }
        self.peers[rank.index()] = Some(peer);
        Ok(address)
    }

    /// Connects the channel of `rank` to the `address` that the peer's [`add_peer`](Self::add_peer)
    /// gave. The peer must connect too, before anything is sent and within half the `peer_timeout`.
    pub fn connect(&mut self, rank: Rank, address: &[u8]) -> Result<()> {
        let address = ChannelAddress::parse(address)?;
        match find(&mut self.peers, rank) {
            Some(peer) if peer.state == State::Added => peer.connect(&address, &self.hub),
            _ => Err(Error::invalid(format!(
                "rank {rank} has not been added, or has been connected before"
            ))),
        }
    }

    /// Closes the channel at once, fails its transfers, drops the messages that it has brought and
    /// frees the rank. The peer will find this side dead. Tells whether there was such a peer.
    pub fn remove_peer(&mut self, rank: Rank) -> bool {
        self.close_channel(rank, Loss::Closed);
        let Some(mut peer) = self.peers.get_mut(rank.index()).and_then(Option::take) else {
            return false;
        };
        let hub = &mut self.hub;
        while let Some(arrival) = peer.take_mail(hub) {
            hub.inbox.release(arrival.body);
        }
        hub.with_mail.retain(|&other| other != rank);
        hub.busy.retain(|&other| other != rank);
        hub.lost.retain(|&(other, _)| other != rank);
        true
    }

    /// Whether the channel to `rank` is open, and if not, why not.
    pub fn check_peer(&self, rank: Rank) -> Result<(), MessageError> {
        let peer = self.peers.get(rank.index()).and_then(Option::as_deref);
        peer.ok_or(MessageError::NoSuchPeer(rank))?.check_open()
    }

    /// Makes progress, and gives a peer whose channel has closed by itself. Each is given once.
    pub fn next_lost(&mut self) -> Option<(Rank, Loss)> {
        self.progress();
        self.hub.lost.pop_front()
    }

    /// Takes in what has arrived, posts what has been waiting, and probes peers when that is due.
    /// It never blocks. Tells whether anything happened.
    pub fn progress(&mut self) -> bool {
        self.probe_peers();
        self.advance() > 0
    }

    /// Waits up to `timeout` for `transfer` to finish, and gives its buffer back.
    ///
    /// If it fails or the time runs out, the error holds the transfer.
    pub fn wait<B>(
        &mut self,
        transfer: Transfer<B>,
        timeout: Duration,
    ) -> Result<(Envelope, B), Interrupted<B>> {
        let (error, transfer) = match self.await_outcome(&transfer, timeout) {
            Some(Ok(envelope)) => match transfer.into_buffer() {
                Ok(buffer) => return Ok((envelope, buffer)),
                Err(transfer) => (MessageError::TimedOut, transfer),
            },
            Some(Err(error)) => (error, transfer),
            None => (MessageError::TimedOut, transfer),
        };
        Err(Interrupted { error, transfer })
    }

    pub(super) fn await_outcome<B>(
        &mut self,
        of: &Transfer<B>,
        timeout: Duration,
    ) -> Option<Outcome> {
        self.block_on(timeout, |_| Ok(of.outcome())).ok()
    }

    /// Makes progress until `attempt` gives something. Even with no time it has two tries.
    pub(crate) fn block_on<T>(
        &mut self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>, MessageError>,
    ) -> Result<T, MessageError> {
        let (mut pace, mut busy) = (Pace::new(timeout), None);
        loop {
            if let Some(found) = attempt(self)? {
                return Ok(found);
            }
            if let Some(busy) = busy {
                self.pause(&mut pace, busy)?;
            }
            busy = Some(self.advance() > 0);
        }
    }

    pub(super) fn pause(&mut self, pace: &mut Pace, busy: bool) -> Result<(), MessageError> {
        self.probe_peers();
        pace.pause(busy).then_some(()).ok_or(MessageError::TimedOut)
    }

    /// Progress without a look at the clock. Tells how much happened.
    pub(super) fn advance(&mut self) -> usize {
        let mut events = self.take_completions() + self.take_arrivals() + self.serve_backlog();
        while let Some(rank) = self.hub.closing.pop() {
            self.finish_closing(rank);
            events += 1;
        }
        events
    }

    fn take_completions(&mut self) -> usize {
        let mut taken = 0;
        for rail in 0..self.hub.rails.len() {
            while let Some(done) = self.hub.rails[rail].cq.poll().next() {
                taken += 1;
                let id = done
                    .as_ref()
                    .map_or_else(|failed| failed.id(), |done| done.id());
                let (purpose, rank) = Purpose::of(id);
                let Some(peer) = find(&mut self.peers, rank) else {
                    continue;
                };
                match (done, purpose) {
                    (Err(failed), _) => peer.fail(Loss::Failed(failed.status()), &mut self.hub),
                    (Ok(_), Purpose::Nothing) => {}
                    (Ok(_), Purpose::Buffer) => peer.buffers_held -= 1,
                    (Ok(_), Purpose::Job(key)) => peer.on_piece_done(key, rail),
                    (Ok(_), Purpose::Errand) => {
                        if let Some((envelope, ticket)) = peer.awaited.pop_front() {
                            ticket.finish(Ok(envelope));
                        }
                    }
                }
                peer.wake(&mut self.hub);
            }
        }
        taken
    }

    fn probe_peers(&mut self) {
        let now = Instant::now();
        if now - self.hub.probed >= self.hub.settings.peer_timeout / 2 {
            self.hub.probed = now;
            for peer in self.peers.iter_mut().flatten() {
                if peer.state == State::Open {
                    peer.probe(&mut self.hub);
                }
            }
        }
    }

    pub(super) fn close_channel(&mut self, rank: Rank, cause: Loss) {
        if let Some(peer) = find(&mut self.peers, rank) {
            peer.fail(cause, &mut self.hub);
            self.hub.closing.retain(|&other| other != rank);
            self.finish_closing(rank);
        }
    }

    /// The peer takes whatever this device has acknowledged for delivered, so that is taken in first.
    fn finish_closing(&mut self, rank: Rank) {
        self.take_arrivals();
        if let Some(peer) = find(&mut self.peers, rank) {
            peer.close(&mut self.hub);
        }
        // Nothing may be left under a queue pair number that the next peer could get.
        self.take_arrivals();
    }

    pub(super) fn any_peer(&mut self, rank: Rank) -> Result<(&mut Peer, &mut Hub), MessageError> {
        let peer = find(&mut self.peers, rank).ok_or(MessageError::NoSuchPeer(rank))?;
        Ok((peer, &mut self.hub))
    }

    pub(super) fn open_peer(&mut self, rank: Rank) -> Result<(&mut Peer, &mut Hub), MessageError> {
        let (peer, hub) = self.any_peer(rank)?;
        peer.check_open().map(|()| (peer, hub))
    }

    /// A send finishes before its message has left, and a program may well end right after it.
    fn linger(&mut self) {
        let open = self.peers.iter().flatten();
        let open = open.filter(|peer| peer.state == State::Open && peer.is_unflushed());
        let ranks: Vec<Rank> = open.map(|peer| peer.rank).collect();
        let flushes = ranks.into_iter().map(|rank| self.start_errand(rank, None));
        let mut flushes: Vec<Transfer<()>> = flushes.collect();
        let _ = self.block_on(self.hub.settings.linger, |_| {
            flushes.retain(|flush| flush.outcome().is_none());
            Ok(flushes.is_empty().then_some(()))
        });
    }
}

impl Drop for Messenger {
    fn drop(&mut self) {
        if !self.hub.settings.linger.is_zero() && !std::thread::panicking() {
            self.linger();
        }
        for peer in self.peers.iter_mut().flatten() {
            peer.fail(Loss::Closed, &mut self.hub);
            peer.close(&mut self.hub);
        }
        for posted in self.hub.receives.drain(..) {
            posted.loan.finish(Err(MessageError::Dropped));
        }
    }
}

/// The domain of its first rail.
impl AsRef<ProtectionDomain> for Messenger {
    fn as_ref(&self) -> &ProtectionDomain {
        self.hub.rails[0].worker.as_ref()
    }
}

impl fmt::Debug for Messenger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Messenger")
            .field("peers", &self.peers.iter().flatten().count())
            .field("rails", &self.hub.rails.len())
            .finish_non_exhaustive()
    }
}
