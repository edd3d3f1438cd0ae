//! Adding a node over TCP.
//!
//! The caller sends its card, and gets one back or a refusal in words. It connects and says so with
//! one byte; the other side then connects and answers with one. Nothing here blocks on a caller, so
//! a stranger that is silent, slow or garbled holds nobody up.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::card::{Card, garbled};
use super::{Group, Row};
use crate::message::{Pace, Rank};
use crate::{Error, ErrorKind, Result};

/// Begins a refusal, which is text up to the end of the stream.
const REFUSAL: &[u8] = b"m5n\x01";
const READY: u8 = b'.';
/// Past this many, a new caller takes the place of the oldest that has shown no card.
const MOST_CALLERS: usize = 64;
const CALLER_PATIENCE: Duration = Duration::from_secs(30);
const REDIAL_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_DIAL: Duration = Duration::from_secs(2);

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

pub fn listen(address: &(impl ToSocketAddrs + fmt::Debug)) -> Result<TcpListener> {
    TcpListener::bind(address)
        .map_err(|cause| Error::os(format_args!("listening on {address:?}"), cause))
}

pub fn resolve(address: &(impl ToSocketAddrs + fmt::Debug)) -> Result<Vec<SocketAddr>> {
    let found = address.to_socket_addrs().map_err(|cause| {
        Error::os(format_args!("resolving {address:?}"), cause)
            .explained(ErrorKind::PeerUnreachable, "give HOST:PORT")
    });
    Ok(found?.collect())
}

/// Reads what is there, until `bytes` has `len`. Tells whether it has.
fn fill(stream: &TcpStream, bytes: &mut Vec<u8>, len: usize) -> io::Result<bool> {
    let missing = len.saturating_sub(bytes.len());
    match stream.take(missing as u64).read_to_end(bytes) {
        Ok(count) if count < missing => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(cause),
        _ => Ok(bytes.len() >= len),
    }
}

fn unblock(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)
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
        if caller.bytes.len() >= Card::TAG.len() {
            Card::check_start(&caller.bytes)?;
        }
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

    /// Adds the node `rank`, which listens or will listen at `address`.
    pub(super) fn call(
        &mut self,
        rank: Rank,
        address: &(impl ToSocketAddrs + fmt::Debug),
        pace: &mut Pace,
    ) -> Result<()> {
        let candidates = resolve(address)?;
        let mut last: io::Error = io::ErrorKind::AddrNotAvailable.into();
        loop {
            for &candidate in &candidates {
                let patience = pace.left().clamp(REDIAL_PAUSE, LONGEST_DIAL);
                let stream = TcpStream::connect_timeout(&candidate, patience);
                let greeted = match stream.and_then(|it| unblock(&it).map(|()| it)) {
                    Ok(stream) => self.introduce(rank, &stream, pace),
                    Err(cause) => Ok(Err(cause)),
                };
                let place = format_args!("rank {rank} at {candidate}");
                match greeted
                    .map_err(|error| Error::new(error.kind(), format!("{place}: {error}")))?
                {
                    Ok(()) => return Ok(()),
                    Err(cause) => last = cause,
                }
                // The next try needs a channel that has not been connected.
                self.remove_member(rank);
            }
            if !pace.pause(self.progress()) {
                let action = format_args!("calling rank {rank} at {address:?}");
                let advice = "the time for set-up ran out; check that it listens there";
                return Err(Error::os(action, last).explained(ErrorKind::PeerUnreachable, advice));
            }
            std::thread::sleep(REDIAL_PAUSE.min(pace.left()));
        }
    }

    /// The inner error is one after which calling again may help.
    fn introduce(
        &mut self,
        rank: Rank,
        mut stream: &TcpStream,
        pace: &mut Pace,
    ) -> Result<io::Result<()>> {
        let own = self.card_for(rank)?;
        let answer = match stream.write_all(own.as_bytes()) {
            Ok(()) => self.hear(stream, Card::BYTES, pace)?,
            Err(cause) => Err(cause),
        };
        let card = match answer {
            Ok(bytes) => Card::parse(&bytes)?,
            Err(cause) => return Ok(Err(cause)),
        };
        if card.rank() != rank {
            return Err(garbled(format!("rank {} answered", card.rank())));
        }
        self.add_card(&card)?;
        match stream.write_all(&[READY]) {
            Ok(()) => Ok(self.hear(stream, 1, pace)?.map(drop)),
            Err(cause) => Ok(Err(cause)),
        }
    }

    /// Waits for `len` bytes, or for all of a refusal.
    fn hear(
        &mut self,
        stream: &TcpStream,
        len: usize,
        pace: &mut Pace,
    ) -> Result<io::Result<Vec<u8>>> {
        const LONGEST_REFUSAL: usize = 1024;
        let mut bytes: Vec<u8> = Vec::new();
        loop {
            // The last answer is followed by the end of the stream.
            let ended = fill(stream, &mut bytes, LONGEST_REFUSAL);
            match (bytes.strip_prefix(REFUSAL), ended) {
                (Some(_), Ok(false)) => {}
                (Some(reason), _) => {
                    let reason = String::from_utf8_lossy(reason).replace(char::is_control, " ");
                    return Err(garbled(format!("it refused this node because {reason}")));
                }
                (None, _) if bytes.len() >= len => return Ok(Ok(bytes)),
                (None, ended) => {
                    if bytes.len() >= Card::TAG.len() {
                        Card::check_start(&bytes)?;
                    }
                    if let Err(cause) = ended {
                        return Ok(Err(cause));
                    }
                }
            }
            if !pace.pause(self.progress()) {
                return Ok(Err(io::ErrorKind::TimedOut.into()));
            }
        }
    }
}
