//! The three protocols for messages that wait at their sender until a receive takes them up.
//!
//! | Protocol | Sender | Receiver | Then |
//! |---|---|---|---|
//! | get | offer, with keys | reads | the receiver says done |
//! | put | offer | accept, with keys | the sender writes, and says done |
//! | copy | any offer | accept | the sender sends chunks, against credits |

use super::backlog::Queued;
use super::cache::Pinned;
use super::messenger::Hub;
use super::peer::{Peer, Purpose};
use super::transfer::{Loan, Outcome};
use super::wire::{Control, Place, Terms, code};
use super::{Envelope, Loss, MessageError, Protocol};
use crate::{Access, Address, RemoteAddress, RemoteKey, Request, Sge};

/// Longer requests would keep the frames behind them, and the other peers, waiting.
const LONGEST_PIECE: usize = 1 << 20;
const SHORTEST_STRIPE: usize = 4096;
const PIECES_ON_A_RAIL: u8 = 8;
/// The side that only waits hears of the other this often, and so can tell slow from stuck.
const SIGN_OF_LIFE_BYTES: usize = 16 << 20;

/// The number of an offer, and whose it was.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobKey(pub u64);

impl JobKey {
    pub fn sending(number: u64) -> Self {
        Self(number << 1)
    }

    pub fn receiving(number: u64) -> Self {
        Self(number << 1 | 1)
    }

    pub fn is_sending(self) -> bool {
        self.0 & 1 == 0
    }

    pub fn number(self) -> u64 {
        self.0 >> 1
    }
}

pub struct Job {
    /// Declared before the loan, so that it is dropped first.
    pinned: Option<Pinned>,
    pub loan: Loan,
    pub envelope: Envelope,
    /// Of a send: whether the receiver has answered.
    pub accepted: bool,
    place: Place,
    /// Reads or writes that the device has not finished.
    pieces: usize,
}

impl Job {
    fn new(loan: Loan, envelope: Envelope, pinned: Option<Pinned>, place: Place) -> Self {
        Self {
            pinned,
            loan,
            envelope,
            accepted: false,
            place,
            pieces: 0,
        }
    }

    /// No request may still use its memory. The peer's access ends here.
    pub fn finish(self, outcome: Outcome) {
        drop(self.pinned);
        self.loan.finish(outcome);
    }

    fn left(&self) -> usize {
        self.envelope.len - self.loan.layout.cursor.done
    }

    fn fall_back_to_copy(&mut self) {
        (self.pinned, self.envelope.protocol) = (None, Protocol::Copy);
    }
}

/// The way in which a frame breaks the protocol.
pub type Breach = &'static str;

impl Peer {
    /// Tells the peer of a message. Gives it back if there is no room.
    pub fn offer(&mut self, mut message: Queued, hub: &mut Hub) -> Option<Queued> {
        let (layout, envelope) = (&message.loan.layout, &mut message.envelope);
        if envelope.protocol != Protocol::Copy && message.pinned.is_none() {
            let access = match envelope.protocol {
                Protocol::Get => Access::REMOTE_READ,
                _ => Access::empty(),
            };
            message.pinned = hub.cache.borrow_mut().pin(layout, envelope.len, access);
        }
        let mut offer = Control::new(code::OFFER_COPY, self.offers_sent);
        offer.terms.tag.set(envelope.tag);
        offer.terms.len.set(envelope.len as u64);
        match (&message.pinned, envelope.protocol) {
            (Some(pinned), Protocol::Get) => {
                offer.code = code::OFFER_GET;
                offer.terms.place = pinned.place(layout, envelope.len);
            }
            (Some(_), _) => offer.code = code::OFFER_PUT,
            (None, _) => envelope.protocol = Protocol::Copy,
        }
        if !self.post_control(hub, &offer) {
            return Some(message);
        }
        let place = Place::default();
        let job = Job::new(message.loan, message.envelope, message.pinned, place);
        self.jobs.insert(JobKey::sending(offer.number), job);
        self.sent += 1;
        self.offers_sent += 1;
        None
    }

    /// Takes an offer up into memory that has room for it.
    pub fn accept(
        &mut self,
        offer: Envelope,
        number: u64,
        place: Place,
        loan: Loan,
        hub: &mut Hub,
    ) {
        if let Err(error) = self.check_open() {
            return loan.finish(Err(error));
        }
        let layout = &loan.layout;
        let access = match offer.protocol {
            Protocol::Get if layout.is_short() => Some(Access::LOCAL_WRITE),
            Protocol::Put if layout.is_contiguous() => {
                Some(Access::LOCAL_WRITE | Access::REMOTE_WRITE)
            }
            _ => None,
        };
        let pinned =
            access.and_then(|access| hub.cache.borrow_mut().pin(layout, offer.len, access));
        let key = JobKey::receiving(number);
        let mut job = Job::new(loan, offer, pinned, place);
        match (&job.pinned, offer.protocol) {
            (Some(_), Protocol::Get) => self.moving.push_back(key),
            (Some(pinned), _) => {
                let mut answer = Control::new(code::ACCEPT_PUT, number);
                answer.terms.place = pinned.place(&job.loan.layout, offer.len);
                self.controls.push_back(answer);
            }
            (None, _) => {
                job.fall_back_to_copy();
                self.controls
                    .push_back(Control::new(code::ACCEPT_COPY, number));
            }
        }
        self.jobs.insert(key, job);
        self.wake(hub);
    }

    /// Acts on the receiver's answer to an offer.
    pub fn on_answer(
        &mut self,
        answer: u8,
        number: u64,
        terms: &Terms,
        hub: &mut Hub,
    ) -> Result<(), Breach> {
        if number >= self.offers_sent {
            return Err("an answer to no offer");
        }
        let key = JobKey::sending(number);
        let Some(job) = self.jobs.get_mut(&key) else {
            // The answer has crossed a withdrawal.
            return Ok(());
        };
        if std::mem::replace(&mut job.accepted, true) {
            return Err("a second answer to an offer");
        }
        match (answer, job.envelope.protocol) {
            (code::ACCEPT_COPY, _) => job.fall_back_to_copy(),
            (code::ACCEPT_PUT, Protocol::Put) => job.place = checked(terms.place, job.left())?,
            (code::GET_DONE, Protocol::Get) => return self.conclude(key, None, hub),
            (code::DISCARD, _) => {
                return self.conclude(key, Some(MessageError::Discarded(self.rank)), hub);
            }
            _ => return Err("an answer that does not fit its offer"),
        }
        self.moving.push_back(key);
        Ok(())
    }

    /// Ends a job on the peer's word. If the peer's key cannot be taken back, the memory is
    /// held until the channel has been destroyed.
    fn conclude(
        &mut self,
        key: JobKey,
        error: Option<MessageError>,
        hub: &mut Hub,
    ) -> Result<(), Breach> {
        let mut job = self.jobs.remove(&key).ok_or("the end of no transfer")?;
        if job.pinned.take().is_none_or(Pinned::revoke) {
            let outcome = error.map_or(Ok(job.envelope), Err);
            job.finish(outcome);
        } else {
            self.fail(Loss::KeyNotRevoked, hub);
            self.exposed.push(job);
        }
        Ok(())
    }

    /// The receive that has accepted the peer's offer `number`.
    fn receiving(&mut self, number: u64) -> Option<(JobKey, &mut Job)> {
        let key = (number < self.offers_seen).then(|| JobKey::receiving(number))?;
        Some((key, self.jobs.get_mut(&key)?))
    }

    pub fn on_put_done(&mut self, number: u64, hub: &mut Hub) -> Result<(), Breach> {
        match self.receiving(number) {
            Some((key, job)) if job.envelope.protocol == Protocol::Put => {
                self.conclude(key, None, hub)
            }
            _ => Err("the end of a put that was not accepted"),
        }
    }

    pub fn on_withdrawal(&mut self, number: u64, hub: &mut Hub) -> Result<(), Breach> {
        if hub.inbox.remove_offer(&mut self.mail, number) {
            hub.unmatched -= 1;
            self.count_receive(hub);
            return Ok(());
        }
        let withdrawn = MessageError::Withdrawn(self.rank);
        let was_offered = number < self.offers_seen;
        match self.receiving(number) {
            Some((key, job)) if job.envelope.protocol != Protocol::Get => {
                self.conclude(key, Some(withdrawn), hub)
            }
            // It has been discarded.
            None if was_offered => Ok(()),
            _ => Err("the withdrawal of what cannot be withdrawn"),
        }
    }

    pub fn on_chunk(&mut self, number: u64, bytes: &[u8], hub: &mut Hub) -> Result<(), Breach> {
        let (key, job) = (self.receiving(number))
            .filter(|(_, job)| job.envelope.protocol == Protocol::Copy)
            .ok_or("a chunk of no transfer")?;
        if bytes.len() > job.left() {
            return Err("a chunk past the end of its message");
        }
        job.loan.layout.scatter(bytes);
        if job.left() == 0 {
            self.conclude(key, None, hub)?;
        }
        self.owed_chunks += 1;
        self.credit_due |= self.owed_chunks >= hub.settings.copy_window.div_ceil(2) as u64;
        Ok(())
    }

    /// Posts the next chunk, read or write of the oldest transfer that has any left.
    pub fn post_next_piece(&mut self, hub: &mut Hub) -> bool {
        let Some(&key) = self.moving.front() else {
            return false;
        };
        let Some(mut job) = self.jobs.remove(&key) else {
            return self.moving.pop_front().is_some();
        };
        let before = job.loan.layout.cursor;
        let posted = match job.pinned.clone() {
            None => self.post_chunk(key, &mut job, hub),
            Some(pinned) => job.left() == 0 || self.post_one_sided(key, &mut job, &pinned, hub),
        };
        if !posted {
            job.loan.layout.cursor = before;
        } else if job.left() == 0 {
            self.moving.pop_front();
        }
        self.activity += u64::from(posted);
        let finished = posted && job.left() == 0 && job.pieces == 0;
        self.jobs.insert(key, job);
        if finished {
            self.on_all_moved(key);
        }
        posted
    }

    /// Even an empty message has one chunk, so that its receiver knows it was not withdrawn.
    fn post_chunk(&mut self, key: JobKey, job: &mut Job, hub: &mut Hub) -> bool {
        let (header, len) = (
            (code::CHUNK, key.number()),
            job.left().min(self.eager_limit),
        );
        let posted = self.chunk_credits > 0
            && self.post_frame(hub, header, len, |body| job.loan.layout.gather(body));
        self.chunk_credits -= u64::from(posted);
        posted
    }

    /// The rail with the least under way gets the piece, so a faster one gets more.
    #[allow(unsafe_code)]
    fn post_one_sided(
        &mut self,
        key: JobKey,
        job: &mut Job,
        pinned: &Pinned,
        hub: &mut Hub,
    ) -> bool {
        let rails = 1 + self.other_rails.len();
        let rail = (0..rails).min_by_key(|&rail| self.requests_on_rail[rail]);
        let Some(rail) = rail.filter(|&rail| self.requests_on_rail[rail] < PIECES_ON_A_RAIL) else {
            return false;
        };
        let stripe = job.envelope.len.div_ceil(rails).min(LONGEST_PIECE);
        let most = stripe.next_multiple_of(SHORTEST_STRIPE);
        let most = most.min(self.largest_request).min(job.left());
        let done = job.loan.layout.cursor.done;
        let remote = RemoteAddress::new(
            Address::new(job.place.address.get()),
            RemoteKey::new(job.place.keys[rail].get()),
        );
        let (address, len) = job.loan.layout.next_piece(most);
        let (local, remote) = (
            Sge::new(address, len as u32, pinned.key(rail)),
            remote.offset(done),
        );
        let id = Purpose::Job(key).id(self.rank);
        // SAFETY: the piece lies in the job's loan and registration. A job that has pieces under way
        // is finished only by their completions, or after its queue pairs have been destroyed.
        let posted = self.post_on(rail, hub, |qp| unsafe {
            match key.is_sending() {
                true => qp.post_raw(Request::write(local, remote).id(id).signaled()),
                false => qp.post_raw(Request::read(local, remote).id(id).signaled()),
            }
        });
        if posted {
            job.pieces += 1;
            self.requests_on_rail[rail] += 1;
            self.credit_due |= done / SIGN_OF_LIFE_BYTES != (done + len) / SIGN_OF_LIFE_BYTES;
        }
        posted
    }

    pub fn on_piece_done(&mut self, key: JobKey, rail: usize) {
        self.requests_on_rail[rail] -= 1;
        self.activity += 1;
        if let Some(job) = self.jobs.get_mut(&key) {
            job.pieces -= 1;
            if job.pieces == 0 && job.left() == 0 {
                self.on_all_moved(key);
            }
        }
    }

    fn on_all_moved(&mut self, key: JobKey) {
        let Some(job) = self.jobs.remove(&key) else {
            return;
        };
        let envelope = job.envelope;
        job.finish(Ok(envelope));
        let done = match envelope.protocol {
            Protocol::Get => code::GET_DONE,
            Protocol::Put => code::PUT_DONE,
            _ => return,
        };
        self.controls.push_back(Control::new(done, key.number()));
    }
}

/// The device checks a key and a range when it uses them; the sum must not wrap before that.
pub fn checked(place: Place, len: usize) -> Result<Place, Breach> {
    let end = place.address.get().checked_add(len as u64);
    end.map(|_| place).ok_or("memory that runs past the end")
}
