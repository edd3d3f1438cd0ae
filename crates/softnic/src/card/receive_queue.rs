//! Receive queues, private and shared.

use super::{
    events::{Event, Listener},
    wqe::{self, Segment, UNIT},
};
use crate::{
    ids::{Cqn, Pdn},
    memory::Memory,
};

/// A receive WQE that the card has taken.
pub struct Posted {
    /// What its completion reports: a counter on a private queue, an index on a shared one.
    pub index: u16,
    pub list: Vec<Segment>,
    pub bytes: Vec<u8>,
    /// Whether its slot has been posted to again already.
    pub overflowed: bool,
}

pub struct ReceiveRing {
    memory: Memory,
    stride: usize,
    record: Memory,
    consumed: u16,
}

impl ReceiveRing {
    /// `memory` holds a power of two of strides. The first word of `record` counts the posts.
    pub fn new(memory: Memory, stride: usize, record: Memory) -> Self {
        Self {
            memory,
            stride,
            record,
            consumed: 0,
        }
    }

    pub fn slots(&self) -> usize {
        self.memory.len() / self.stride
    }

    pub fn units(&self) -> u32 {
        (self.stride / UNIT) as u32
    }

    pub fn available(&self) -> u16 {
        (self.record.record(0) as u16).wrapping_sub(self.consumed)
    }

    fn is_full(&self) -> bool {
        usize::from(self.available()) >= self.slots()
    }

    pub fn reset(&mut self) {
        self.consumed = 0;
    }

    pub fn take(&mut self) -> Option<Posted> {
        let index = self.consumed;
        let bytes = self.consume(index)?;
        Some(Posted {
            index,
            list: wqe::decode_receive(&bytes),
            overflowed: self.is_full(),
            bytes,
        })
    }

    /// How many bytes the next receive of a private queue holds.
    pub fn next_capacity(&self) -> Option<u64> {
        let bytes = self.peek(self.consumed)?;
        Some(wqe::capacity(&wqe::decode_receive(&bytes)))
    }

    fn consume(&mut self, slot: u16) -> Option<Vec<u8>> {
        let bytes = self.peek(slot)?;
        self.consumed = self.consumed.wrapping_add(1);
        Some(bytes)
    }

    fn peek(&self, slot: u16) -> Option<Vec<u8>> {
        if self.available() == 0 {
            return None;
        }
        let mut bytes = vec![0; self.stride];
        self.memory
            .read(usize::from(slot) % self.slots() * self.stride, &mut bytes);
        Some(bytes)
    }
}

/// Names an XRC domain: by its file if it has one, and otherwise by its handle.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Domain {
    File { device: u64, inode: u64 },
    Private(u32),
}

/// What an XRC SRQ has of its own, where a plain one uses its QP's.
#[derive(Clone, Copy)]
pub struct XrcHome {
    pub domain: Domain,
    pub cq: Cqn,
    pub user_index: u32,
}

pub struct Srq {
    pub ring: ReceiveRing,
    pub pd: Pdn,
    pub xrc: Option<XrcHome>,
    pub events: Listener,
    /// The limit event is armed while this is not zero.
    pub limit: u32,
    /// The card follows the list's links, not the ring's order.
    pub next: u16,
}

impl Srq {
    pub fn max_segments(&self) -> u32 {
        self.ring.units() - 1
    }

    pub fn take(&mut self) -> Option<Posted> {
        let index = self.next;
        let bytes = self.ring.consume(index)?;
        self.next = (usize::from(wqe::decode_next_index(&bytes)) % self.ring.slots()) as u16;
        if u32::from(self.ring.available()) < self.limit {
            self.limit = 0;
            self.events.raise(Event::SrqLimitReached);
        }
        Some(Posted {
            index,
            list: wqe::decode_receive(&bytes[UNIT..]),
            overflowed: self.ring.is_full(),
            bytes,
        })
    }
}
