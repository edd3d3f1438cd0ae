//! The doorbell register of a thread domain.

use std::cell::Cell;

use super::barrier;
use super::wqe::BLOCK_BYTES;

/// One block of a WQE.
pub type Block = [u64; 8];

/// A register whose two halves are written in turn.
///
/// The turn belongs to the register and not to a queue pair: two writes in a row to one half can
/// merge on their way to the device.
#[repr(align(128))]
pub struct Doorbell {
    next_half: Cell<*mut u64>,
    /// The bits in which the addresses of the halves differ; none if there is no BlueFlame.
    other_half: usize,
    /// The longest WQE that is copied whole.
    copied_blocks: usize,
    register: *mut u64,
}

impl Doorbell {
    /// `half_bytes` is zero for a register without BlueFlame.
    ///
    /// # Safety
    /// `register` stays mapped while this is rung, and has two halves of `half_bytes`, or eight
    /// bytes if that is zero. With BlueFlame, nothing else writes it.
    pub unsafe fn new(register: *mut u64, half_bytes: usize, copies: bool) -> Self {
        Self {
            next_half: Cell::new(register),
            other_half: register.addr() ^ (register.addr() + half_bytes),
            copied_blocks: if copies { half_bytes / BLOCK_BYTES } else { 0 },
            register,
        }
    }

    pub fn register(&self) -> *mut u64 {
        self.register
    }

    #[inline(always)]
    pub fn copies(&self, blocks: usize) -> bool {
        blocks <= self.copied_blocks
    }

    /// The whole doorbell sequence. `write` puts the WQE, or its first word, in the half it is given.
    ///
    /// # Safety
    /// `record` is a live send doorbell record, and every WQE before `producer` is in its ring.
    #[inline(always)]
    pub unsafe fn ring(&self, record: *mut u32, producer: u16, write: impl FnOnce(*mut u64)) {
        let half = self.next_half.get();
        self.next_half
            .set(half.map_addr(|address| address ^ self.other_half));
        barrier::to_device();
        // The record must be complete on its own: the device resumes from it if it drops a doorbell.
        // SAFETY: the caller vouches for the record.
        unsafe { record.write_volatile(u32::from(producer).to_be()) };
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
pub unsafe fn copy_block(to: *mut u64, block: Block) {
    #[cfg(target_arch = "x86_64")]
    for (index, word) in block.into_iter().enumerate() {
        // SAFETY: inside the caller's 64 bytes.
        unsafe { to.add(index).write_volatile(word) };
    }
    // Arm cores combine one long vector store far more reliably than eight short ones.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: four vectors are as long as a block, and the store fills the caller's 64 bytes.
    unsafe {
        let [a, b, c, d]: [std::arch::aarch64::uint64x2_t; 4] = std::mem::transmute(block);
        std::arch::asm!(
            "st1 {{v0.2d-v3.2d}}, [{to}]",
            to = in(reg) to, in("v0") a, in("v1") b, in("v2") c, in("v3") d,
            options(nostack, preserves_flags),
        );
    }
}
