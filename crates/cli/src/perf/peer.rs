//! The messages between the two sides of a run, and the watch that each keeps on the other.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use mlx5_direct::SetupLink;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use super::lane::LaneAddress;
use super::plan::Plan;
use super::report::Row;

const VERSION: u32 = 1;
/// Well inside the shortest time-out, so that the two sides need not agree on theirs.
const HEARTBEAT: Duration = Duration::from_millis(50);
/// More than a peer has reason to send without an answer.
const MOST_UNREAD: usize = 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Hello {
        plan: Plan,
        soft_network: Option<String>,
    },
    Lane(LaneAddress),
    /// The plan is accepted, or the lanes are connected.
    Ready,
    /// The run is over at this end. The initiator adds its figures.
    Done(Option<Row>),
    Alive,
    Failed(String),
}

#[derive(Serialize, Deserialize)]
struct Envelope<M> {
    mlx5_direct_perf: u32,
    message: M,
}

pub struct Peer {
    link: SetupLink,
    timeout: Duration,
    unread: VecDeque<Message>,
    last_heard: Instant,
    last_spoke: Instant,
}

impl Peer {
    pub fn new(mut link: SetupLink, timeout: Duration) -> Self {
        link.set_timeout(timeout);
        Self {
            link,
            timeout,
            unread: VecDeque::new(),
            last_heard: Instant::now(),
            last_spoke: Instant::now(),
        }
    }

    /// Runs `body`, and tells the peer why if it fails.
    pub fn reporting<T>(mut self, body: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        body(&mut self).inspect_err(|error| {
            // The peer may be gone, which may be the very error.
            let _ = self.send(&Message::Failed(format!("{error:#}")));
        })
    }

    pub fn send(&mut self, message: &Message) -> Result<()> {
        self.last_spoke = Instant::now();
        let bytes = serde_json::to_vec(&Envelope {
            mlx5_direct_perf: VERSION,
            message,
        })?;
        self.link.send(&bytes).or_else(|error| {
            // A peer that has left may have said why.
            self.read_all(Duration::ZERO)?;
            Err(error.into())
        })
    }

    /// The next message, for as long as the peer shows signs of life.
    pub fn next(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.unread.pop_front() {
                return Ok(message);
            }
            self.beat()?;
            self.read_one(HEARTBEAT)?;
        }
    }

    /// Keeps the link alive while this side is busy. It fails if the peer has.
    pub fn tend(&mut self) -> Result<()> {
        self.read_all(Duration::ZERO)?;
        self.beat()
    }

    pub fn out_of_turn(&self) -> Error {
        anyhow!(
            "the peer at {} sent a message out of turn",
            self.link.peer()
        )
    }

    fn beat(&mut self) -> Result<()> {
        match self.last_spoke.elapsed() >= HEARTBEAT {
            true => self.send(&Message::Alive),
            false => Ok(()),
        }
    }

    fn read_all(&mut self, patience: Duration) -> Result<()> {
        while self.read_one(patience)? {}
        Ok(())
    }

    /// Tells whether there was a message.
    fn read_one(&mut self, patience: Duration) -> Result<bool> {
        let (peer, timeout) = (self.link.peer(), self.timeout);
        let (mut link, patience) = (
            [PollFd::new(&self.link, PollFlags::IN)],
            Timespec::try_from(patience)?,
        );
        if retry_on_intr(|| poll(&mut link, Some(&patience)))? == 0 {
            ensure!(
                self.last_heard.elapsed() < timeout,
                "the peer at {peer} has been silent for {timeout:?}"
            );
            return Ok(false);
        }
        let bytes = self.link.receive()?;
        self.last_heard = Instant::now();
        let garbled = || format!("the peer at {peer} does not speak as `mlx5-direct perf` does");
        let envelope: Envelope<serde_json::Value> =
            serde_json::from_slice(&bytes).with_context(garbled)?;
        let version = envelope.mlx5_direct_perf;
        ensure!(
            version == VERSION,
            "the peer at {peer} speaks version {version} of the perf protocol, and this side \
             version {VERSION}; run the same release at both ends"
        );
        match serde_json::from_value(envelope.message).with_context(garbled)? {
            Message::Alive => {}
            Message::Failed(cause) => {
                bail!("the peer failed: {}", cause.replace(char::is_control, " "))
            }
            _ if self.unread.len() == MOST_UNREAD => return Err(self.out_of_turn()),
            message => self.unread.push_back(message),
        }
        Ok(true)
    }
}
