//! One end of a channel: its life, and the posts that everything else is made of.

use std::collections::{BTreeMap, VecDeque};

use zerocopy::IntoBytes;

use super::backlog::Queued;
use super::inbox::List;
use super::messenger::Hub;
use super::one_sided::{Errand, Mirror};
use super::receiving::Posted;
use super::rendezvous::{Job, JobKey};
use super::transfer::Ticket;
use super::wire::{self, CONTROL_FRAME, ChannelAddress, Control, HEADER, MOST_RAILS, SHORT_FRAME};
use super::{Envelope, Loss, MessageError, Protocol, Rank};
use crate::{
    Endpoint, Error, PostError, QpAttributes, QpNumber, QpState, QueuePair, RemoteAddress, Request,
    Result, SharedReceiveRing,
};

const MOST_INLINE: usize = 64;
/// No queue pair has this number.
const NOBODY: QpNumber = QpNumber::new(u32::MAX);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Added,
    Open,
    /// The device may still use the memory of its transfers.
    Closing(Loss),
    Closed(Loss),
}

/// What a completion is for. With the peer's rank it makes the request's id.
#[derive(Clone, Copy)]
pub enum Purpose {
    Nothing,
    Buffer,
    Errand,
    Job(JobKey),
}

impl Purpose {
    #[inline(always)]
    pub fn id(self, rank: Rank) -> u64 {
        let number = match self {
            Self::Nothing => 0,
            Self::Buffer => 1,
            Self::Errand => 2,
            Self::Job(key) => 3 + key.0,
        };
        number * Rank::LIMIT as u64 + u64::from(rank.get())
    }

    pub fn of(id: u64) -> (Self, Rank) {
        let purpose = match id / Rank::LIMIT as u64 {
            0 => Self::Nothing,
            1 => Self::Buffer,
            2 => Self::Errand,
            number => Self::Job(JobKey(number - 3)),
        };
        (purpose, Rank::new((id % Rank::LIMIT as u64) as u32))
    }
}

#[derive(Default)]
pub struct Peer {
    /// Messages and offers sent in all.
    pub sent: u64,
    /// A short message may take the hot path while `sent` is below this. That one test covers
    /// credits, a backlog to wait behind, a protocol that is insisted on and a closed channel.
    pub gate: u64,
    /// What `sent` may rise to with the credits so far.
    pub allowed: u64,
    /// The word that begins each frame to it, without the code.
    pub route: u32,
    /// The queue pair whose frames are believed.
    pub heard_on: QpNumber,
    /// Receives until credits go back.
    pub until_credit: u32,
    /// That of the first rail, which carries every frame.
    pub qp: Option<QueuePair>,
    pub other_rails: Vec<QueuePair>,
    pub rank: Rank,
    pub state: State,

    // What the two ends have settled on.
    pub eager_limit: usize,
    pub inline_limit: usize,
    pub largest_request: usize,
    pub window: u64,
    pub chunk_window: u64,

    pub chunk_credits: u64,
    pub owed_credits: u64,
    pub owed_chunks: u64,
    /// Whether a credit frame should go out, be it only as a sign of life.
    pub credit_due: bool,
    pub buffers_held: usize,
    pub requests_on_rail: [u8; MOST_RAILS],
    /// Rises with every frame and every piece of a transfer.
    pub activity: u64,
    pub offers_sent: u64,
    pub offers_seen: u64,
    pub signals_seen: [u64; 2],
    /// `sent` at the last flush, or `None` if another frame or a write has gone since.
    pub flushed_at: Option<u64>,

    pub is_busy: bool,
    pub controls: VecDeque<Control>,
    pub backlog: VecDeque<Queued>,
    pub jobs: BTreeMap<JobKey, Job>,
    /// Jobs that have ended, but to whose memory the peer still has a key.
    pub exposed: Vec<Job>,
    /// The jobs that have bytes left to post.
    pub moving: VecDeque<JobKey>,
    pub errands: VecDeque<Errand>,
    /// Errands whose last request has been posted.
    pub awaited: VecDeque<(Envelope, Ticket)>,
    pub mirror: Option<Mirror>,

    pub has_turn: bool,
    pub mail: List,
    pub receives: VecDeque<Posted>,
}

impl Peer {
    pub fn new(rank: Rank, ring: &SharedReceiveRing, hub: &Hub) -> Result<Self> {
        let settings = &hub.settings;
        let qps = hub.rails.iter().enumerate().map(|(index, rail)| {
            let mut qp = rail.worker.reliable(&rail.cq);
            qp = match index {
                0 => qp.shared_receive_ring(ring),
                _ => qp.receive_depth(0).max_inline(0),
            };
            if let Some(port) = rail.port {
                qp = qp.port(port);
            }
            if let Some(index) = settings.gid_index {
                qp = qp.gid_index(index);
            }
            qp.connect_options(settings.patient_options())
                .send_depth(settings.send_depth)
                .build()
        });
        let mut other_rails = qps.collect::<Result<Vec<QueuePair>>>()?;
        let qp = other_rails.remove(0);
        other_rails.shrink_to_fit();
        let needed = HEADER + settings.eager_limit;
        Error::check_range("eager_limit with its header", needed, 0, qp.max_message())?;
        Ok(Self {
            rank,
            heard_on: qp.number(),
            inline_limit: qp.max_inline().min(MOST_INLINE),
            until_credit: hub.credit_batch(),
            flushed_at: Some(0),
            qp: Some(qp),
            other_rails,
            ..Self::default()
        })
    }

    fn qps(&self) -> impl Iterator<Item = &QueuePair> {
        self.qp.iter().chain(&self.other_rails)
    }

    pub fn address(&self, hub: &Hub) -> ChannelAddress {
        let mut address = ChannelAddress::blank();
        let largest = self.qps().map(QueuePair::max_message).min();
        address.known_as.set(self.rank.get());
        address.eager_limit.set(hub.settings.eager_limit as u32);
        address.credits.set(hub.settings.credits as u32);
        address.chunk_credits.set(hub.settings.copy_window as u32);
        address.largest_request.set(largest.unwrap_or(0) as u32);
        address.rails.set(self.qps().count() as u32);
        for (bytes, qp) in address.endpoints.iter_mut().zip(self.qps()) {
            *bytes = qp.endpoint().to_bytes();
        }
        address
    }

    pub fn connect(&mut self, theirs: &ChannelAddress, hub: &Hub) -> Result<()> {
        let ours = self.address(hub);
        let rails = theirs.rails.min(ours.rails).get() as usize;
        let endpoints = theirs.endpoints[..rails].iter();
        let endpoints = endpoints.map(|bytes| Endpoint::from_bytes(bytes));
        let endpoints = endpoints.collect::<Result<Vec<Endpoint>>>()?;
        let qps = self.qp.iter_mut().chain(&mut self.other_rails);
        for (qp, endpoint) in qps.zip(&endpoints) {
            qp.connect(endpoint)?;
        }
        self.other_rails.truncate(rails - 1);
        self.route = theirs.known_as.get() << 8;
        self.eager_limit = theirs.eager_limit.min(ours.eager_limit).get() as usize;
        self.largest_request = theirs.largest_request.min(ours.largest_request).get() as usize;
        self.window = theirs.credits.get().into();
        self.chunk_window = theirs.chunk_credits.get().into();
        (self.allowed, self.chunk_credits) = (self.window, self.chunk_window);
        self.state = State::Open;
        self.set_gate(hub);
        Ok(())
    }

    pub fn set_gate(&mut self, hub: &Hub) {
        let open = self.state == State::Open
            && self.backlog.is_empty()
            && self.inline_limit >= SHORT_FRAME
            && matches!(hub.protocol, None | Some(Protocol::Eager));
        self.gate = if open { self.allowed } else { 0 };
    }

    pub fn check_open(&self) -> Result<(), MessageError> {
        let peer = self.rank;
        match self.state {
            State::Open => Ok(()),
            State::Added => Err(MessageError::NoSuchPeer(peer)),
            State::Closing(cause) | State::Closed(cause) => Err(MessageError::Lost { peer, cause }),
        }
    }

    /// Stops its queue pairs. The messenger ends its transfers once it has taken what has arrived.
    #[cold]
    pub fn fail(&mut self, cause: Loss, hub: &mut Hub) {
        if matches!(cause, Loss::Garbled(_)) {
            self.heard_on = NOBODY;
        }
        if matches!(self.state, State::Added | State::Open) {
            (self.state, self.gate) = (State::Closing(cause), 0);
            hub.closing.push(self.rank);
            for qp in self.qp.iter_mut().chain(&mut self.other_rails) {
                // If this fails, destroying the queue pair stops it.
                let _ = qp.modify(&QpAttributes::to(QpState::Error));
            }
        }
    }

    /// Destroys its queue pairs, and only then gives back the memory of its transfers.
    pub fn close(&mut self, hub: &mut Hub) {
        let State::Closing(cause) = self.state else {
            return;
        };
        (self.state, self.heard_on) = (State::Closed(cause), NOBODY);
        (self.qp, self.other_rails, self.mirror) = (None, Vec::new(), None);
        (self.controls, self.moving) = Default::default();
        let peer = self.rank;
        let lost = Err(MessageError::Lost { peer, cause });
        hub.unmatched -= self.receives.len();
        let jobs = std::mem::take(&mut self.jobs).into_values();
        (jobs.chain(self.exposed.drain(..))).for_each(|job| job.finish(lost));
        (self.backlog.drain(..).map(|queued| queued.loan.ticket))
            .chain(self.receives.drain(..).map(|posted| posted.loan.ticket))
            .chain(self.errands.drain(..).map(|errand| errand.ticket))
            .chain(self.awaited.drain(..).map(|(_, ticket)| ticket))
            .for_each(|ticket| ticket.finish(lost));
        hub.lost.push_back((peer, cause));
    }

    /// Posts on `rail` with `post`, and tells whether there was room.
    pub fn post_on(
        &mut self,
        rail: usize,
        hub: &mut Hub,
        post: impl FnOnce(&mut QueuePair) -> Result<(), PostError>,
    ) -> bool {
        let qp = match rail.checked_sub(1) {
            None => self.qp.as_mut(),
            Some(other) => self.other_rails.get_mut(other),
        };
        match qp.map(post) {
            Some(Ok(())) => return true,
            Some(Err(error)) if !error.is_full() => self.fail(Loss::Refused(error), hub),
            _ => {}
        }
        false
    }

    /// Sends the `len` bytes that `fill` makes, or writes them to `remote`. They fit a buffer.
    pub fn post_copy(
        &mut self,
        hub: &mut Hub,
        remote: Option<RemoteAddress>,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        macro_rules! post {
            ($payload:expr, $purpose:expr) => {{
                let id = $purpose.id(self.rank);
                self.post_on(0, hub, |qp| match remote {
                    None => Ok(qp.post(Request::send($payload).id(id))?),
                    Some(remote) => Ok(qp.post(Request::write($payload, remote).id(id))?),
                })
            }};
        }
        self.flushed_at = None;
        if len <= self.inline_limit {
            let bytes = &mut [0; MOST_INLINE][..len];
            fill(bytes);
            return post!(&*bytes, Purpose::Nothing);
        }
        // A peer that takes nothing must leave buffers for the others.
        if self.buffers_held >= hub.settings.send_buffers.div_ceil(4) {
            return false;
        }
        let Ok(mut buffer) = hub.buffers.take_len(len) else {
            return false;
        };
        fill(&mut buffer);
        let posted = post!(buffer, Purpose::Buffer);
        self.buffers_held += usize::from(posted);
        posted
    }

    /// Sends a frame whose `len` bytes after the header are made by `fill`.
    pub fn post_frame(
        &mut self,
        hub: &mut Hub,
        (code, number): (u8, u64),
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let header = wire::header(self.route, code, number);
        self.post_copy(hub, None, HEADER + len, |frame| {
            frame[..HEADER].copy_from_slice(&header);
            fill(&mut frame[HEADER..]);
        })
    }

    pub fn post_control(&mut self, hub: &mut Hub, control: &Control) -> bool {
        let (header, len) = ((control.code, control.number), CONTROL_FRAME - HEADER);
        self.post_frame(hub, header, len, |body| {
            body.copy_from_slice(control.terms.as_bytes());
        })
    }

    /// Sends an eager message, if there is a credit and room for it.
    pub fn post_eager(
        &mut self,
        hub: &mut Hub,
        tag: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let posted = self.sent < self.allowed
            && match len <= wire::SHORT {
                true => self.post_frame(hub, (len as u8, tag), wire::SHORT, |body| {
                    body.fill(0);
                    fill(&mut body[..len]);
                }),
                false => self.post_frame(hub, (wire::code::EAGER, tag), len, fill),
            };
        self.sent += u64::from(posted);
        posted
    }

    /// Asks its device, and not its program, for a sign of life. Where there is no room, the
    /// requests in the way do the same.
    pub fn probe(&mut self, hub: &mut Hub) {
        let nowhere = RemoteAddress::new(Default::default(), Default::default());
        let request = Request::write((), nowhere).id(Purpose::Nothing.id(self.rank));
        self.post_on(0, hub, |qp| qp.post(request));
    }
}
