//! The doorbell register of a thread domain.

use std::cell::Cell;

use super::barrier;
use super::lane::{Lane, lane};
use super::wqe::{BLOCK_BYTES, SEGMENTS_PER_BLOCK};

/// One block of a WQE.
pub type Block = [u64; 8];

/// A producer's counter as its doorbell record has it.
#[derive(Clone, Copy)]
pub struct RecordWord(pub(super) u32);

impl RecordWord {
    #[inline(always)]
    pub fn new(producer: u64) -> Self {
        // The low 16 bits, big-endian.
        Self((producer as u32).to_be() & 0xffff_0000)
    }
}

/// A register whose two halves are written in turn.
///
/// The turn belongs to the register and not to a queue pair: two writes in a row to one half can
/// merge on their way to the device.
#[repr(align(128))]
pub struct Doorbell {
    next_half: Cell<*mut u64>,
    /// The bits in which the addresses of the halves differ; none if there is no BlueFlame.
    other_half: usize,
    copies: bool,
    register: *mut u64,
}

/// What every ConnectX has. A register with halves of any other size gets plain doorbells.
const HALF_BYTES: usize = 256;
/// The most blocks that go through BlueFlame.
pub const MOST_COPIED: usize = HALF_BYTES / BLOCK_BYTES;

impl Doorbell {
    /// `half_bytes` is zero for a register without BlueFlame.
    ///
    /// # Safety
    /// `register` stays mapped while this is rung, and has two halves of `half_bytes`, or eight
    /// bytes if that is zero. If it `copies`, nothing else writes it.
    pub unsafe fn new(register: *mut u64, half_bytes: usize, copies: bool) -> Self {
        let other_half = register.addr() ^ (register.addr() + half_bytes);
        Self {
            next_half: Cell::new(register),
            other_half,
            copies: copies && half_bytes == HALF_BYTES && other_half == HALF_BYTES,
            register,
        }
    }

    pub fn register(&self) -> *mut u64 {
        self.register
    }

    /// What it was made with, as far as that matters.
    pub fn shape(&self) -> (usize, bool) {
        let half_bytes = (self.register.addr() ^ self.other_half) - self.register.addr();
        (half_bytes, self.copies)
    }

    pub fn is_on_second_half(&self) -> bool {
        self.next_half.get() != self.register
    }

    /// Takes over the turn of an earlier user of the register.
    #[must_use]
    pub fn turned(self, is_on_second_half: bool) -> Self {
        let turn = self.other_half * usize::from(is_on_second_half);
        self.next_half
            .set(self.register.map_addr(|first| first ^ turn));
        self
    }

    /// Whether a WQE of so many blocks is copied whole.
    #[inline(always)]
    pub fn copies(&self, blocks: usize) -> bool {
        blocks <= MOST_COPIED && self.copies
    }

    /// Rings with the first word of the last WQE.
    ///
    /// # Safety
    /// `record` is a live send doorbell record, and every WQE before `producer` is in its ring.
    #[inline(always)]
    pub unsafe fn ring(&self, record: *mut u32, producer: RecordWord, word: u64) {
        // SAFETY: a half takes a word, and the caller vouches for the rest.
        unsafe {
            self.sequence(self.other_half, record, producer, |half| {
                half.write_volatile(word)
            })
        }
    }

    /// Rings with a whole WQE, which `copy` puts in the half that it is given.
    ///
    /// # Safety
    /// As for [`ring`](Self::ring), and the register [`copies`](Self::copies) that WQE.
    #[inline(always)]
    pub unsafe fn ring_copying(
        &self,
        record: *mut u32,
        producer: RecordWord,
        copy: impl FnOnce(*mut u64),
    ) {
        // SAFETY: passed on from the caller.
        unsafe { self.sequence(HALF_BYTES, record, producer, copy) }
    }

    /// # Safety
    /// As for [`ring`](Self::ring).
    #[inline(always)]
    unsafe fn sequence(
        &self,
        other_half: usize,
        record: *mut u32,
        producer: RecordWord,
        write: impl FnOnce(*mut u64),
    ) {
        let half = self.next_half.get();
        barrier::to_device();
        // After that barrier the turn is one instruction on memory; after the next, the following
        // post would have to wait for it. So would it if the compiler narrowed this to one byte.
        let turn: *mut *mut u64 = self.next_half.as_ptr();
        // SAFETY: the cell is ours, and not borrowed.
        unsafe { turn.write_volatile(turn.read_volatile().map_addr(|half| half ^ other_half)) };
        // The record must be complete on its own: the device resumes from it if it drops a doorbell.
        // SAFETY: the caller vouches for the record.
        unsafe { record.write_volatile(producer.0) };
        barrier::flush_write_combining();
        write(half);
        barrier::flush_write_combining();
    }
}

/// Stores a block in ascending order, so that it leaves the CPU as one write.
///
/// # Safety
/// `to` is 64 writable bytes, aligned to 64.
#[inline(always)]
pub unsafe fn copy_lanes(to: *mut u64, lanes: [Lane; SEGMENTS_PER_BLOCK]) {
    #[cfg(target_arch = "x86_64")]
    for (index, lane) in lanes.into_iter().enumerate() {
        // SAFETY: inside the caller's 64 bytes.
        unsafe { to.cast::<Lane>().add(index).write_volatile(lane) };
    }
    // Arm cores combine one long vector store far more reliably than four short ones.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the store fills the caller's 64 bytes.
    unsafe {
        let [a, b, c, d] = lanes;
        std::arch::asm!(
            "st1 {{v0.2d-v3.2d}}, [{to}]",
            to = in(reg) to, in("v0") a, in("v1") b, in("v2") c, in("v3") d,
            options(nostack, preserves_flags),
        );
    }
}

/// As [`copy_lanes`], for a block whose first `segments` are in general registers and whose others
/// do not matter.
///
/// # Safety
/// As for [`copy_lanes`].
#[inline(always)]
pub unsafe fn copy_words(to: *mut u64, block: Block, segments: usize) {
    // SAFETY: every store is inside the caller's 64 bytes.
    unsafe {
        if cfg!(target_arch = "aarch64") {
            return copy_lanes(to, zerocopy::transmute!(block));
        }
        for (index, word) in block.into_iter().enumerate().take(2 * segments) {
            to.add(index).write_volatile(word);
        }
        for index in segments..SEGMENTS_PER_BLOCK {
            to.cast::<Lane>().add(index).write_volatile(lane([0; 2]));
        }
    }
}
