//! A WQE that is encoded ahead of time, and the place in a ring that is made ready for it.

use std::array;

use super::SendRing;
use super::doorbell::{Block, Doorbell, RecordWord, copy_lanes};
use super::lane::{Lane, lane, or};
use super::wqe::{self, Control, INLINE_FLAG, QpField, SEGMENTS_PER_BLOCK, Segment};
use crate::work::{Flags, Size};

/// Control, an address vector and a remote address.
const LONGEST_HEAD: usize = 5;

/// A WQE with `N` bytes inline, but for what its ring adds: the counter and the queue pair.
#[derive(Clone)]
#[repr(C, align(16))]
pub struct Image<const N: usize> {
    head: [Segment; LONGEST_HEAD],
    count: u32,
    pub payload: [u8; N],
    /// Fills the last segment.
    padding: [u8; 15],
}

impl<const N: usize> Image<N> {
    pub fn new(payload: [u8; N]) -> Self {
        Self {
            head: [[0; 2]; LONGEST_HEAD],
            count: (N as u32 | INLINE_FLAG).to_be(),
            payload,
            padding: [0; 15],
        }
    }

    /// Sets segment `index` of those that come before the payload.
    #[inline(always)]
    pub fn set_head(&mut self, index: usize, segment: Segment) {
        self.head[index] = segment;
    }

    pub fn set_control(&mut self, control: Control) {
        self.head[0] = wqe::control(QpField::NONE, 0, control);
    }

    /// Segment `index` of the WQE, if its first `head` come before the payload. Past its end, which
    /// the device ignores, it gives the last segment again: that is in a register already.
    #[inline(always)]
    fn lane(&self, head: usize, index: usize) -> Lane {
        let index = index.min(head + Size::inline(N).segments - 1);
        let from_start = match index.checked_sub(head) {
            None => index.min(LONGEST_HEAD - 1),
            Some(inline) => LONGEST_HEAD + inline,
        };
        // SAFETY: the fields follow each other with no gap, and the padding completes a segment.
        unsafe { (&raw const *self).cast::<Lane>().add(from_start).read() }
    }
}

/// All that a doorbell needs which does not depend on the WQE, worked out beforehand.
#[derive(Clone, Copy)]
pub struct Shot<'a> {
    control: Lane,
    first_block: *mut Block,
    record: *mut u32,
    after_one_block: RecordWord,
    doorbell: &'a Doorbell,
    ring: &'a SendRing,
    counter: u64,
}

impl<'a> Shot<'a> {
    /// For the WQE at `counter`, which gets `flags` beside its own.
    #[inline(always)]
    pub fn new(ring: &'a SendRing, counter: u64, flags: Flags) -> Self {
        let control = Control {
            opcode: 0,
            segments: 0,
            flags,
            immediate: 0,
        };
        Self {
            control: lane(wqe::control(ring.qp, counter as u16, control)),
            first_block: ring.block(counter),
            record: ring.record,
            after_one_block: RecordWord::new(counter + 1),
            doorbell: &ring.doorbell,
            ring,
            counter,
        }
    }

    #[inline(always)]
    pub fn counter(&self) -> u64 {
        self.counter
    }

    /// Writes `image`, whose first `head` segments come before its payload, and rings for it.
    ///
    /// # Safety
    /// The ring [has BlueFlame](SendRing::has_blueflame) and is live, the WQE's blocks are free,
    /// and every earlier WQE is complete.
    #[inline(always)]
    pub unsafe fn fire<const N: usize>(&self, image: &Image<N>, head: usize) {
        let segments = head + Size::inline(N).segments;
        let blocks = wqe::blocks(segments);
        let lanes_of = |block: usize| -> [Lane; SEGMENTS_PER_BLOCK] {
            array::from_fn(|index| match SEGMENTS_PER_BLOCK * block + index {
                0 => or(image.lane(head, 0), self.control),
                index => image.lane(head, index),
            })
        };
        let first = lanes_of(0);
        // SAFETY: each store is inside a block of the ring, a half takes as many blocks as it
        // copies, and the caller vouches for the rest.
        unsafe {
            for (index, lane) in first.into_iter().enumerate().take(segments) {
                self.first_block.cast::<Lane>().add(index).write(lane);
            }
            for block in 1..blocks {
                let to = self.ring.block(self.counter + block as u64);
                to.cast::<[Lane; SEGMENTS_PER_BLOCK]>()
                    .write(lanes_of(block));
            }
            if segments == 1 || (blocks > 1 && !self.doorbell.copies(blocks)) {
                return self
                    .ring
                    .ring_last(self.counter, self.counter + blocks as u64);
            }
            let producer = match blocks {
                1 => self.after_one_block,
                _ => RecordWord::new(self.counter + blocks as u64),
            };
            self.doorbell.ring_copying(self.record, producer, |half| {
                copy_lanes(half, first);
                (1..blocks).for_each(|block| copy_lanes(half.add(8 * block), lanes_of(block)));
            });
        }
    }
}
