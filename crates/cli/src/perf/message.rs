//! One lane of `perf message`: a messenger in place of bare queues.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use hdrhistogram::Histogram;
use mlx5_direct::message::{self, Block, Envelope, MessageError, Messenger, Rank, Transfer};

use super::crew::Crew;
use super::lane::{Event, LaneAddress, Order, Role, Run};
use super::plan::{Plan, Protocol};
use super::samples::{Samples, latency_histogram};
use crate::pace::Pace;

pub const EAGER_LIMIT: usize = 4096;
/// The blocks of all threads, unless one message is larger. With a messenger they fit the usual
/// `ulimit -l` of 8 MiB.
const BLOCK_BYTES: usize = 2 << 20;
/// The bytes that a run moves one way if `--iters` is not given.
const DEFAULT_BYTES: usize = 1 << 30;
const PEER: Rank = Rank::new(0);
const NOW: Duration = Duration::ZERO;
/// Bytes are made and checked in parts of this size.
const PART: usize = 1 << 16;

/// How many messages are under way at a time: each has a block of its own.
pub fn depth(plan: &Plan, size: usize) -> usize {
    (BLOCK_BYTES / plan.threads / size.max(EAGER_LIMIT)).clamp(1, plan.depth)
}

/// Fewer of messages so large that the usual number would take hours.
pub fn default_iterations(usual: u64, sizes: &[usize]) -> u64 {
    let largest = sizes.iter().fold(1, |most, &size| size.max(most));
    ((DEFAULT_BYTES / largest) as u64).clamp(1, usual)
}

/// As [`lane::work`](super::lane::work).
pub fn work(
    run: &Run,
    crew: &Crew,
    index: usize,
    orders: &Receiver<Order>,
    tell: &dyn Fn(Event),
) -> Result<()> {
    let mut options = Messenger::builder(&run.side.nic.device).path(run.path.into());
    if let Some(port) = run.side.placement.port {
        options = options.port(port);
    }
    if let Some(index) = run.side.placement.gid_index {
        options = options.gid_index(index);
    }
    let mut messenger = options.eager_limit(EAGER_LIMIT).linger(NOW).build()?;
    tell(Event::Built(LaneAddress::Messenger(
        messenger.add_peer(PEER)?,
    )));
    match orders.recv() {
        Ok(Order::Connect(LaneAddress::Messenger(address))) => messenger.connect(PEER, &address)?,
        Ok(_) => bail!("the peer has no messenger"),
        Err(_) => return Ok(()),
    }
    let blocks = (0..depth(run.plan, run.size)).map(|_| messenger.allocate(run.size));
    let mut traffic = Traffic {
        free: blocks.collect::<Result<_, _>>()?,
        is_eager: match run.plan.protocol {
            Some(protocol) => protocol == Protocol::Eager,
            None => run.size <= EAGER_LIMIT,
        },
        used: Vec::new(),
        pace: Pace::new(run.side.nic.is_soft),
        messenger,
        run,
        crew,
        index,
    };
    tell(Event::Connected);
    if orders.recv().is_ok() {
        tell(Event::Finished(traffic.run()?));
    }
    while orders.recv().is_ok() {
        tell(Event::Checked);
    }
    Ok(())
}

struct Traffic<'a> {
    run: &'a Run<'a>,
    crew: &'a Crew,
    index: usize,
    messenger: Messenger,
    free: Vec<Block>,
    /// Eager messages go through the calls that borrow, which are the fastest.
    is_eager: bool,
    /// The protocols that have carried messages.
    used: Vec<Protocol>,
    pace: Pace,
}

/// A message that has been started.
enum Pending {
    Sent(Block),
    /// An eager receive, which needs no start.
    Expected(Block),
    Moving(Transfer<Block>),
}

impl Traffic<'_> {
    fn run(&mut self) -> Result<Samples> {
        let (plan, mut samples) = (self.run.plan, Samples::default());
        let phase = |first: u64| {
            let measured = first + plan.warmup;
            (first..measured, measured..measured + plan.iters)
        };
        let mut next = 0;
        if plan.measures_latency() {
            let (warmup, measured) = phase(next);
            next = measured.end;
            let mut histogram = latency_histogram()?;
            self.ping_pong(warmup, &mut histogram)?;
            histogram.reset();
            self.line_up()?;
            self.ping_pong(measured, &mut histogram)?;
            samples.latency = Some(histogram);
        }
        if plan.measures_bandwidth() {
            let (warmup, measured) = phase(next);
            self.stream(warmup)?;
            self.line_up()?;
            let start = Instant::now();
            self.stream(measured)?;
            samples.streaming = Some(start..Instant::now());
        }
        self.retry(|messenger| messenger.flush(PEER, NOW))?;
        samples.protocols = std::mem::take(&mut self.used);
        Ok(samples)
    }

    fn ping_pong(&mut self, numbers: Range<u64>, histogram: &mut Histogram<u64>) -> Result<()> {
        self.insist(self.run.plan.protocol);
        let Some(mut block) = self.free.pop() else {
            bail!("no block is free")
        };
        for number in numbers {
            if self.run.role == Role::Initiator {
                self.fill(&mut block, number);
                let start = Instant::now();
                let sending = self.send(block, number)?;
                block = self.finish(sending, number)?;
                let receiving = self.receive(block);
                block = self.finish(receiving, number)?;
                histogram.saturating_record(start.elapsed().as_nanos() as u64 / 2);
                self.check(&block, number)?;
            } else {
                let receiving = self.receive(block);
                block = self.finish(receiving, number)?;
                self.check(&block, number)?;
                self.fill(&mut block, number);
                let sending = self.send(block, number)?;
                block = self.finish(sending, number)?;
            }
            self.crew.set_progress(self.index, number + 1);
        }
        self.free.push(block);
        Ok(())
    }

    /// It ends when the responder has said that it has them all.
    fn stream(&mut self, numbers: Range<u64>) -> Result<()> {
        self.insist(self.run.plan.protocol);
        let sends = self.run.role == Role::Initiator;
        let (mut unstarted, mut pending) = (numbers.clone(), VecDeque::new());
        for number in numbers {
            while !unstarted.is_empty()
                && let Some(mut block) = self.free.pop()
            {
                pending.push_back(if sends {
                    self.fill(&mut block, unstarted.start);
                    self.send(block, unstarted.start)?
                } else {
                    self.receive(block)
                });
                unstarted.start += 1;
            }
            let Some(oldest) = pending.pop_front() else {
                bail!("no block is free")
            };
            let block = self.finish(oldest, number)?;
            if !sends {
                self.check(&block, number)?;
            }
            self.free.push(block);
            self.crew.set_progress(self.index, number + 1);
        }
        self.insist(None);
        match sends {
            true => self.retry(|messenger| messenger.receive(PEER, &mut (), NOW).map(drop)),
            false => self.retry(|messenger| messenger.send(PEER, 0, &(), NOW)),
        }
    }

    fn insist(&mut self, protocol: Option<Protocol>) {
        self.messenger.set_protocol(protocol.map(|it| match it {
            Protocol::Eager => message::Protocol::Eager,
            Protocol::Get => message::Protocol::Get,
            Protocol::Put => message::Protocol::Put,
            Protocol::Copy => message::Protocol::Copy,
        }));
    }

    fn send(&mut self, block: Block, number: u64) -> Result<Pending> {
        if !self.is_eager {
            return Ok(Pending::Moving(
                self.messenger.start_send(PEER, number, block),
            ));
        }
        self.retry(|messenger| messenger.send(PEER, number, &*block, NOW))?;
        self.note(message::Protocol::Eager)?;
        Ok(Pending::Sent(block))
    }

    fn receive(&mut self, block: Block) -> Pending {
        match self.is_eager {
            true => Pending::Expected(block),
            false => Pending::Moving(self.messenger.start_receive(PEER, block)),
        }
    }

    fn finish(&mut self, pending: Pending, number: u64) -> Result<Block> {
        let (envelope, block): (Envelope, Block) = match pending {
            Pending::Sent(block) => return Ok(block),
            Pending::Expected(mut block) => {
                let receive = |messenger: &mut Messenger| messenger.receive(PEER, &mut *block, NOW);
                (self.retry(receive)?, block)
            }
            Pending::Moving(transfer) => {
                while transfer.outcome().is_none() {
                    self.idle()?;
                }
                self.messenger
                    .wait(transfer, NOW)
                    .map_err(MessageError::from)?
            }
        };
        let Envelope { tag, len, .. } = envelope;
        ensure!(
            (tag, len) == (number, block.len()),
            "message {tag} of {len} bytes came in place of message {number}"
        );
        self.note(envelope.protocol).map(|()| block)
    }

    fn note(&mut self, protocol: message::Protocol) -> Result<()> {
        let protocol = match protocol {
            message::Protocol::Eager => Protocol::Eager,
            message::Protocol::Get => Protocol::Get,
            message::Protocol::Put => Protocol::Put,
            message::Protocol::Copy => Protocol::Copy,
            other => bail!("the {other} protocol is unknown to perf"),
        };
        if !self.used.contains(&protocol) {
            self.used.push(protocol);
        }
        Ok(())
    }

    /// The main thread watches the peer, so no wait here needs a time-out.
    #[inline]
    fn retry<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Messenger) -> Result<T, MessageError>,
    ) -> Result<T> {
        loop {
            match attempt(&mut self.messenger) {
                Err(MessageError::TimedOut) => self.idle()?,
                outcome => return Ok(outcome?),
            }
        }
    }

    fn idle(&mut self) -> Result<()> {
        if self.messenger.progress() {
            self.pace.progressed();
        } else {
            self.pace.idle();
        }
        self.crew.check_wanted()
    }

    fn line_up(&mut self) -> Result<()> {
        match self.run.role {
            Role::Initiator => self.crew.line_up(|| self.idle()),
            Role::Responder => Ok(()),
        }
    }

    /// Each message, lane and direction has bytes of its own, so none passes for another.
    fn bytes_of(&self, number: u64, from: Role) -> fastrand::Rng {
        fastrand::Rng::with_seed(number << 9 | (self.index as u64) << 1 | from as u64)
    }

    fn fill(&self, block: &mut [u8], number: u64) {
        if self.run.plan.verify {
            let mut random = self.bytes_of(number, self.run.role);
            block.chunks_mut(PART).for_each(|part| random.fill(part));
        }
    }

    fn check(&self, block: &[u8], number: u64) -> Result<()> {
        let random = || self.bytes_of(number, self.run.role.other());
        match self.run.plan.verify.then(|| first_wrong(block, random())) {
            Some(Some(at)) => bail!("verification failed: byte {at} of message {number} is wrong"),
            _ => Ok(()),
        }
    }
}

fn first_wrong(bytes: &[u8], mut random: fastrand::Rng) -> Option<usize> {
    let mut expected = vec![0; bytes.len().min(PART)];
    bytes.chunks(PART).enumerate().find_map(|(index, part)| {
        let expected = &mut expected[..part.len()];
        random.fill(expected);
        let differs = |at: &usize| part[*at] != expected[*at];
        let at = (part != expected).then(|| (0..part.len()).find(differs))??;
        Some(index * PART + at)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_fails_the_check() {
        let random = || fastrand::Rng::with_seed(3);
        let (mut bytes, mut maker) = (vec![0; 2 * PART + 5], random());
        bytes.chunks_mut(PART).for_each(|part| maker.fill(part));
        assert_eq!(first_wrong(&bytes, random()), None);
        for at in [2 * PART + 4, PART, 0] {
            bytes[at] ^= 1;
            assert_eq!(first_wrong(&bytes, random()), Some(at));
        }
    }
}
