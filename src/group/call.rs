//! Calling another node over TCP, again and again until it listens.

use std::fmt;
use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use zerocopy::IntoBytes;

use super::card::{Card, garbled};
use super::handshake::{READY, REFUSAL, fill, unblock};
use super::{Group, Row};
use crate::connect::resolve;
use crate::message::{Pace, Rank};
use crate::{Error, ErrorKind, Result};

const REDIAL_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_DIAL: Duration = Duration::from_secs(2);

impl<R: Row> Group<R> {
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
                    Card::check_start(&bytes)?;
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
