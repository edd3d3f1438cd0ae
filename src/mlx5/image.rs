//! A WQE that is encoded ahead of time, and the place in a ring that is made ready for it.

use std::mem::offset_of;

use super::doorbell::{Block, Doorbell, RecordWord, copy_lanes};
use super::inline::COUNT_BYTES;
use super::lane::{Lane, lane, or};
use super::wqe::{self, Control, INLINE_FLAG, QpField, SEGMENTS_PER_BLOCK, Segment};
use super::{SendRing, ethernet};
use crate::work::{FRAME_LEAD, Flags};

/// Control, an address vector and a remote address.
const LONGEST_HEAD: usize = 5;

/// Puts the inline count on a segment's boundary.
const LEAD_ROOM: usize = 20;

/// A WQE with `N` bytes inline, but for what its ring adds: the counter and the queue pair.
#[derive(Clone)]
#[repr(C, align(16))]
pub struct Image<const N: usize> {
    head: [Segment; LONGEST_HEAD],
    /// Ends with what comes right before the payload: an inline count, or an Ethernet segment.
    lead: [u8; LEAD_ROOM],
    pub payload: [u8; N],
    /// Fills the last segment.
    padding: [u8; 15],
}

impl<const N: usize> Image<N> {
    pub fn new(payload: [u8; N]) -> Self {
        let mut image = Self {
            head: [[0; 2]; LONGEST_HEAD],
            lead: [0; LEAD_ROOM],
            payload,
            padding: [0; 15],
        };
        image.set_count(N as u32);
        image
    }

    /// Makes the first `len` bytes of the payload inline data.
    #[inline(always)]
    pub fn set_count(&mut self, len: u32) {
        self.lead[LEAD_ROOM - COUNT_BYTES..].copy_from_slice(&(len | INLINE_FLAG).to_be_bytes());
    }

    /// Makes the first `len` bytes of the payload a frame.
    #[inline(always)]
    pub fn set_frame(&mut self, len: u32, checksums: bool) {
        let segment: [u8; 16] = ethernet::lead(len, checksums).to_le_bytes();
        self.lead[LEAD_ROOM - FRAME_LEAD..].copy_from_slice(&segment[..FRAME_LEAD]);
    }

    /// How many segments the payload takes, with the `lead` bytes before it.
    #[inline(always)]
    const fn payload_segments(lead: usize) -> usize {
        if N == 0 { 0 } else { (lead + N).div_ceil(16) }
    }

    /// Sets segment `index` of those that come before the payload.
    #[inline(always)]
    pub fn set_head(&mut self, index: usize, segment: Segment) {
        self.head[index] = segment;
    }

    #[inline(always)]
    pub fn set_control(&mut self, control: Control) {
        self.head[0] = wqe::control(QpField::NONE, 0, control);
    }

    /// Segment `index` of the WQE, if its first `head` come before the payload. Past its end, which
    /// the device ignores, it gives the last segment again: that is in a register already.
    #[inline(always)]
    fn lane(&self, head: usize, lead: usize, index: usize) -> Lane {
        let index = index.min(head + Self::payload_segments(lead) - 1);
        let offset = match index.checked_sub(head) {
            None => 16 * index.min(LONGEST_HEAD - 1),
            Some(inline) => offset_of!(Self, payload) - lead + 16 * inline,
        };
        // SAFETY: the fields follow each other with no gap, and the padding completes a segment.
        unsafe {
            (&raw const *self)
                .cast::<Lane>()
                .byte_add(offset)
                .read_unaligned()
        }
    }

    #[inline(always)]
    fn block(&self, head: usize, lead: usize, block: usize) -> [Lane; SEGMENTS_PER_BLOCK] {
        let first = SEGMENTS_PER_BLOCK * block;
        [
            self.lane(head, lead, first),
            self.lane(head, lead, first + 1),
            self.lane(head, lead, first + 2),
            self.lane(head, lead, first + 3),
        ]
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
        // SAFETY: passed on from the caller.
        unsafe { self.fire_after(image, head, COUNT_BYTES) }
    }

    /// As [`fire`](Self::fire), for the image of a [frame](Image::set_frame).
    ///
    /// # Safety
    /// As for `fire`.
    #[inline(always)]
    pub unsafe fn fire_frame<const N: usize>(&self, image: &Image<N>) {
        // SAFETY: passed on from the caller.
        unsafe { self.fire_after(image, 1, FRAME_LEAD) }
    }

    /// # Safety
    /// As for [`fire`](Self::fire).
    #[inline(always)]
    unsafe fn fire_after<const N: usize>(&self, image: &Image<N>, head: usize, lead: usize) {
        let segments = head + Image::<N>::payload_segments(lead);
        let blocks = wqe::blocks(segments);
        let mut first = image.block(head, lead, 0);
        first[0] = or(first[0], self.control);
        // SAFETY: each store is inside a block of the ring, a half takes as many blocks as it
        // copies, and the caller vouches for the rest.
        unsafe {
            for (index, lane) in first.into_iter().enumerate().take(segments) {
                self.first_block.cast::<Lane>().add(index).write(lane);
            }
            for block in 1..blocks {
                let to = self.ring.block(self.counter + block as u64);
                to.cast::<[Lane; SEGMENTS_PER_BLOCK]>()
                    .write(image.block(head, lead, block));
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
            self.doorbell.ring_copying(
                self.record,
                producer,
                #[inline(always)]
                |half| {
                    copy_lanes(half, first);
                    for block in 1..blocks {
                        copy_lanes(half.add(8 * block), image.block(head, lead, block));
                    }
                },
            );
        }
    }
}
