//! Admitting the nodes that call over TCP.
//!
//! Nothing here blocks on a caller, so a stranger that is silent, slow or garbled holds nobody up.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::card::Card;
use super::handshake::{READY, REFUSAL, fill, unblock};
use super::{Group, Row};
use crate::message::{Pace, Rank};
use crate::{Error, Result};

/// Past this many, a new caller takes the place of the oldest that has shown no card.
const MOST_CALLERS: usize = 64;
const CALLER_PATIENCE: Duration = Duration::from_secs(30);

struct Caller {
    stream: TcpStream,
    address: SocketAddr,
    since: Instant,
    bytes: Vec<u8>,
    /// Its card, once that has been answered.
    invited: Option<Card>,
}

pub struct Door {
    listener: TcpListener,
    callers: VecDeque<Caller>,
    last_refusal: Option<Error>,
}

impl Door {
    pub fn new(listener: TcpListener) -> Result<Self> {
        let unblocked = listener.set_nonblocking(true);
        unblocked.map_err(|cause| Error::os("setting the listener up", cause))?;
        Ok(Self {
            listener,
            callers: VecDeque::new(),
            last_refusal: None,
        })
    }

    pub fn last_refusal(&self) -> Option<&Error> {
        self.last_refusal.as_ref()
    }

    /// Takes one at a time, so that each has been read from before it can lose its place.
    fn accept(&mut self) {
        let stranger = self.callers.iter().position(|it| it.invited.is_none());
        let full = self.callers.len() >= MOST_CALLERS;
        if full && stranger.is_none() {
            return;
        }
        let accepted = self.listener.accept();
        match accepted.and_then(|(stream, address)| Ok((unblock(&stream)?, stream, address))) {
            Ok(((), stream, address)) => {
                if let (true, Some(oldest)) = (full, stranger) {
                    self.callers.remove(oldest);
                }
                self.callers.push_back(Caller {
                    stream,
                    address,
                    since: Instant::now(),
                    bytes: Vec::new(),
                    invited: None,
                });
            }
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) => self.last_refusal = Some(Error::os("accepting it", cause)),
        }
    }
}

impl<R: Row> Group<R> {
    /// Where this node listens for others, if it does.
    pub fn address(&self) -> Option<SocketAddr> {
        self.door.as_ref()?.listener.local_addr().ok()
    }

    /// Makes progress, and waits up to `timeout` for a node to [`join`](super::GroupBuilder::join).
    /// With a `timeout` of zero it can be called between other work, until it gives the new member.
    ///
    /// All members should admit a node between the same two barriers.
    pub fn admit(&mut self, timeout: Duration) -> Result<Option<Rank>> {
        let mut pace = Pace::new(timeout);
        loop {
            let busy = self.progress();
            let admitted = self.answer_door()?.map(|(rank, _)| rank);
            if admitted.is_some() || !pace.pause(busy) {
                return Ok(admitted);
            }
        }
    }

    /// Takes each caller a step further. Gives a new member, and where it listens.
    pub(super) fn answer_door(&mut self) -> Result<Option<(Rank, SocketAddr)>> {
        let deaf = || Error::invalid("this node does not listen; give its builder a `listener`");
        let door = self.door.as_mut().ok_or_else(deaf)?;
        door.accept();
        let (mut callers, mut admitted) = (std::mem::take(&mut door.callers), None);
        let mut refusal = None;
        callers.retain_mut(
            |caller| match admitted.is_none().then(|| self.answer(caller)) {
                None | Some(Ok(None)) => true,
                Some(Ok(Some(card))) => {
                    let address = SocketAddr::new(caller.address.ip(), card.port.get());
                    admitted = Some((card.rank(), address));
                    false
                }
                Some(Err(error)) => {
                    if let Some(card) = caller.invited {
                        self.remove_member(card.rank());
                    }
                    // It may have gone, and then needs no reason.
                    let _ = (&caller.stream)
                        .write_all(&[REFUSAL, error.to_string().as_bytes()].concat());
                    refusal = Some(error);
                    false
                }
            },
        );
        if let Some(door) = &mut self.door {
            door.callers = callers;
            door.last_refusal = refusal.or(door.last_refusal.take());
        }
        Ok(admitted)
    }

    /// Gives the caller's card once it is a member.
    fn answer(&mut self, caller: &mut Caller) -> Result<Option<Card>> {
        let address = caller.address;
        let lost = |cause: io::Error| Error::os(format_args!("hearing {address} out"), cause);
        if caller.since.elapsed() > CALLER_PATIENCE {
            return Err(lost(io::ErrorKind::TimedOut.into()));
        }
        let len = Card::BYTES + usize::from(caller.invited.is_some());
        let whole = fill(&caller.stream, &mut caller.bytes, len);
        Card::check_start(&caller.bytes)?;
        match (whole.map_err(lost)?, caller.invited) {
            (false, _) => Ok(None),
            (true, None) => {
                let card = Card::parse(&caller.bytes)?;
                self.check_card(&card)?;
                let own = self.card_for(card.rank())?;
                caller.invited = Some(card);
                caller.stream.write_all(own.as_bytes()).map_err(lost)?;
                Ok(None)
            }
            (true, Some(card)) => {
                self.add_card(&card)?;
                caller.stream.write_all(&[READY]).map_err(lost)?;
                self.greet(card.rank());
                Ok(Some(card))
            }
        }
    }
}
