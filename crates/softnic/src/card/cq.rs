//! Completion queues: ownership, overrun, compression, arming and resizing.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::atomic::Ordering::Release,
    time::{Duration, Instant},
};

use super::{
    cqe::{CQE_SIZE, Cqe, Kind, SMALL_SCATTER},
    events::{Event, Listener},
};
use crate::{
    ids::{Cqn, MASK_24, Qpn},
    memory::Memory,
    violation::{Reports, Rule},
};

const CONSUMER_WORD: usize = 0;
const ARM_WORD: usize = 1;
const SOLICITED_ONLY: u32 = 1 << 24;
/// A first arming may write zero, so the word starts with a value that no arming has.
const NEVER_ARMED: u32 = u32::MAX;
const MINIS_PER_SLOT: usize = 8;
/// The most completions under one title.
pub const MAX_COMPRESSED: usize = 64;

pub struct CqRing {
    pub memory: Memory,
    pub slot_size: usize,
}

impl CqRing {
    pub fn slots(&self) -> u32 {
        (self.memory.len() / self.slot_size) as u32
    }

    /// A CQE is the last 64 bytes of its slot.
    fn offset(&self, index: u32) -> usize {
        ((index & (self.slots() - 1)) as usize + 1) * self.slot_size - CQE_SIZE
    }

    /// Hands a slot over. The owner bit is in the last word written.
    fn publish(&self, index: u32, mut bytes: [u8; CQE_SIZE]) {
        bytes[CQE_SIZE - 1] |= u8::from(index & self.slots() != 0);
        self.memory.write(self.offset(index), &bytes);
    }
}

#[derive(Clone, Copy, Default)]
pub struct Moderation {
    pub count: u32,
    pub period: Duration,
}

pub struct Cq {
    pub ring: CqRing,
    record: Memory,
    pub ignores_overrun: bool,
    pub compresses: bool,
    pub moderation: Moderation,
    pub errors: Listener,
    pub channel: Option<Listener>,
    produced: u32,
    /// The index after the last solicited or failed completion.
    solicited_end: Option<u32>,
    events_raised: u32,
    moderating_since: Option<Instant>,
    staged: Vec<Cqe>,
    dead: bool,
}

impl Cq {
    pub fn new(ring: CqRing, record: Memory, errors: Listener, channel: Option<Listener>) -> Self {
        if channel.is_some() {
            record.word32(ARM_WORD * 4).store(NEVER_ARMED, Release);
        }
        Self {
            ring,
            record,
            ignores_overrun: false,
            compresses: false,
            moderation: Moderation::default(),
            errors,
            channel,
            produced: 0,
            solicited_end: None,
            events_raised: 0,
            moderating_since: None,
            staged: Vec::new(),
            dead: false,
        }
    }

    fn unconsumed(&self) -> u32 {
        self.produced
            .wrapping_sub(self.record.record(CONSUMER_WORD))
            & MASK_24
    }

    /// Marks the end of the old ring, from which libmlx5 copies what has not been polled.
    pub fn resize(&mut self, ring: CqRing) -> Option<()> {
        if self.dead || self.unconsumed() >= ring.slots().min(self.ring.slots()) {
            return None;
        }
        self.ring.publish(
            self.produced,
            Cqe {
                kind: Kind::Resize,
                ..Cqe::default()
            }
            .encode(0),
        );
        self.produced = self.produced.wrapping_add(1);
        self.ring = ring;
        Some(())
    }

    /// Writes what is staged, and returns the QP of the first completion that did not fit.
    fn publish(&mut self, timestamp: u64) -> Option<Qpn> {
        let mut staged = mem::take(&mut self.staged);
        let slots = self.ring.slots();
        let room = if self.ignores_overrun {
            u32::MAX
        } else {
            slots.saturating_sub(self.unconsumed())
        };
        let lost = staged.get(room as usize).map(|cqe| cqe.qpn);
        staged.truncate(room as usize);
        let compresses = self.compresses;
        for run in staged.chunk_by(|cqe, next| compresses && cqe.compresses_with(next)) {
            run.chunks(MAX_COMPRESSED)
                .for_each(|run| self.write(run, timestamp));
        }
        lost
    }

    fn write(&mut self, run: &[Cqe], timestamp: u64) {
        let (first, index) = (&run[0], self.produced);
        if run.len() > 1 {
            for (group, number) in run.chunks(MINIS_PER_SLOT).zip(0..) {
                let slot = index.wrapping_add((number * MINIS_PER_SLOT as u32).max(1));
                self.ring
                    .memory
                    .write(self.ring.offset(slot), &Cqe::encode_minis(group));
            }
            self.ring
                .publish(index, first.encode_title(run.len(), timestamp));
        } else {
            if first.scattered.len() > SMALL_SCATTER {
                self.ring
                    .memory
                    .write(self.ring.offset(index) - CQE_SIZE, &first.scattered);
            }
            self.ring.publish(index, first.encode(timestamp));
        }
        self.produced = index.wrapping_add(run.len() as u32);
        if first.solicited || first.syndrome.is_some() {
            self.solicited_end = Some(self.produced);
        }
    }

    /// Raises the event if the CQ is armed and holds a completion past the armed index.
    ///
    /// An arming counts while its sequence number is that of the next event, so it is one-shot.
    fn notify(&mut self, now: Instant) -> bool {
        let arm = self.record.record(ARM_WORD);
        if arm >> 28 != self.events_raised & 3 {
            return false;
        }
        let past_armed = |end: u32| end.wrapping_sub(arm) & MASK_24;
        let waiting = past_armed(self.produced);
        let wanted = if arm & SOLICITED_ONLY == 0 {
            Some(self.produced)
        } else {
            self.solicited_end
        };
        if !wanted.is_some_and(|end| (1..=waiting).contains(&past_armed(end))) {
            return false;
        }
        let since = *self.moderating_since.get_or_insert(now);
        if waiting < self.moderation.count && now - since < self.moderation.period {
            return false;
        }
        self.moderating_since = None;
        self.events_raised = self.events_raised.wrapping_add(1);
        self.channel
            .as_mut()
            .map(Listener::raise_completion)
            .is_some()
    }
}

/// Completions are staged, and published once the packets of the same work have been sent: an
/// application that exits on seeing one must not take its peer's acknowledgement with it.
#[derive(Default)]
pub struct Cqs {
    queues: BTreeMap<Cqn, Cq>,
    with_channel: BTreeSet<Cqn>,
    with_staged: Vec<Cqn>,
}

impl Cqs {
    pub fn insert(&mut self, cqn: Cqn, cq: Cq) {
        if cq.channel.is_some() {
            self.with_channel.insert(cqn);
        }
        self.queues.insert(cqn, cq);
    }

    pub fn get_mut(&mut self, cqn: Cqn) -> Option<&mut Cq> {
        self.queues.get_mut(&cqn)
    }

    pub fn remove(&mut self, cqn: Cqn) -> Option<Cq> {
        self.with_channel.remove(&cqn);
        self.queues.remove(&cqn)
    }

    /// Stops looking at the arm records of the CQs that exist now.
    pub fn stop_watching(&mut self) {
        self.with_channel.clear();
    }

    /// The longest payload that a completion on this CQ can carry.
    pub fn scatter_limit(&self, cqn: Cqn) -> u32 {
        self.queues
            .get(&cqn)
            .map_or(0, |cq| cq.ring.slot_size as u32 / 2)
    }

    pub fn stage(&mut self, cqn: Cqn, cqe: Cqe) {
        if let Some(cq) = self.queues.get_mut(&cqn).filter(|cq| !cq.dead) {
            if cq.staged.is_empty() {
                self.with_staged.push(cqn);
            }
            cq.staged.push(cqe);
        }
    }

    /// Returns the CQs that overran.
    pub fn publish(&mut self, timestamp: u64, reports: &mut Reports) -> Vec<Cqn> {
        let mut overrun = mem::take(&mut self.with_staged);
        overrun.retain(|cqn| {
            let Some(cq) = self.queues.get_mut(cqn) else {
                return false;
            };
            let lost = cq.publish(timestamp);
            cq.dead = lost.is_some();
            if cq.dead {
                cq.errors.raise(Event::CqError);
                let detail = format!(
                    "CQ {cqn:?} overran its {} slots: the card is at index {}, and the consumer index in the record is {}",
                    cq.ring.slots(), cq.produced & MASK_24, cq.record.record(CONSUMER_WORD));
                reports.add(Rule::CqOverrun, lost, detail);
            }
            cq.dead
        });
        overrun
    }

    /// Returns how many events were raised.
    pub fn notify(&mut self, now: Instant) -> usize {
        let notify = |cqn: &&Cqn| self.queues.get_mut(cqn).is_some_and(|cq| cq.notify(now));
        self.with_channel.iter().filter(notify).count()
    }
}
