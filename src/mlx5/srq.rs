//! The shared receive queue: a list that the device follows from WQE to WQE.

use std::cell::Cell;

use super::receive::{publish, write_list};
use super::wqe::{self, Segment};
use super::{Extent, scatter};
use crate::work::Sge;

/// Where a WQE's first segment has the index of the next.
pub const NEXT_OFFSET: usize = 2;

/// The memory of a shared receive queue, and its list of free WQEs from `head` to `tail`.
///
/// The tail is never posted, so that the link which the device will follow is always valid.
pub struct SharedRing {
    segments: *mut Segment,
    mask: usize,
    stride: usize,
    record: *mut u32,
    head: Cell<usize>,
    tail: Cell<usize>,
}

impl SharedRing {
    /// The free list of a ring that was never posted to runs from its first WQE to its last.
    ///
    /// # Safety
    /// `ring` has a power of two of WQEs, of at least two segments, and those from `head` to `tail`
    /// are linked and not posted. It stays valid while this is used, and only this writes it.
    pub unsafe fn new(ring: Extent, (head, tail): (usize, usize)) -> Self {
        Self {
            segments: ring.start.cast(),
            mask: ring.count - 1,
            stride: ring.stride / size_of::<Segment>(),
            record: ring.record,
            head: Cell::new(head),
            tail: Cell::new(tail),
        }
    }

    pub fn extent(&self) -> Extent {
        Extent {
            start: self.segments.cast(),
            count: self.mask + 1,
            stride: self.stride * size_of::<Segment>(),
            record: self.record,
        }
    }

    /// The head and the tail of the free list.
    pub fn ends(&self) -> (usize, usize) {
        (self.head.get(), self.tail.get())
    }

    /// The first data segment of the WQE in `slot`.
    #[inline(always)]
    pub fn first_piece(&self, slot: usize) -> Segment {
        // SAFETY: a WQE has at least one after its link.
        unsafe { self.wqe(slot).add(1).read() }
    }

    /// See [`scatter::fill`].
    ///
    /// # Safety
    /// The receive in `slot` is posted, and the CPU may write its buffers.
    #[inline(always)]
    pub unsafe fn fill(&self, slot: usize, payload: &[u8]) -> bool {
        // SAFETY: the list follows the WQE's first segment, and the caller vouches for the rest.
        unsafe {
            let list = (1..self.stride).map(|index| self.wqe(slot).add(index).read());
            scatter::fill(list, payload)
        }
    }

    #[inline(always)]
    fn wqe(&self, slot: usize) -> *mut Segment {
        // SAFETY: a masked slot is inside the ring.
        unsafe { self.segments.add((slot & self.mask) * self.stride) }
    }

    #[inline(always)]
    fn link(&self, slot: usize) -> *mut u16 {
        self.wqe(slot).wrapping_byte_add(NEXT_OFFSET).cast()
    }

    /// Takes the head of the free list. The owner has counted that it is not the tail.
    #[inline(always)]
    fn advance(&self) -> usize {
        let slot = self.head.get();
        // SAFETY: the link is inside a WQE.
        let next = u16::from_be(unsafe { self.link(slot).read() });
        self.head.set(usize::from(next) & self.mask);
        slot
    }

    /// Writes a receive, and gives the slot that its completion will name.
    #[inline(always)]
    pub fn write(&self, pieces: impl Iterator<Item = Sge>) -> usize {
        let slot = self.advance();
        // SAFETY: the list takes the segments of the WQE after its first.
        unsafe { write_list(self.wqe(slot).add(1), self.stride - 1, pieces) };
        slot
    }

    /// As [`write`](Self::write), for one piece.
    ///
    /// # Safety
    /// The ring [`is_narrow`](Self::is_narrow).
    #[inline(always)]
    pub unsafe fn write_narrow(&self, piece: Sge) -> usize {
        let slot = self.head.get();
        // SAFETY: the head is a slot of the ring, whose WQEs are a link and one segment.
        unsafe {
            let wqe = self.segments.add(2 * slot);
            let next = wqe.byte_add(NEXT_OFFSET).cast::<u16>().read();
            self.head.set(usize::from(u16::from_be(next)) & self.mask);
            wqe.add(1).write(wqe::data(piece));
        }
        slot
    }

    /// Whether a WQE has room for one piece only, which needs no end marker.
    pub fn is_narrow(&self) -> bool {
        self.stride == 2
    }

    /// Frees `slot`, and writes its receive again. Gives the new slot.
    pub fn rewrite(&self, slot: usize) -> usize {
        self.free(slot);
        let fresh = self.advance();
        // SAFETY: both are the lists of WQEs of the ring.
        unsafe {
            self.wqe(slot)
                .add(1)
                .copy_to(self.wqe(fresh).add(1), self.stride - 1)
        };
        fresh
    }

    /// Puts a finished WQE at the end of the free list.
    #[inline(always)]
    pub fn free(&self, slot: usize) {
        // SAFETY: the link is inside a WQE, and the device has not been given the tail.
        unsafe {
            self.link(self.tail.replace(slot))
                .write((slot as u16).to_be())
        };
    }

    /// As [`free`](Self::free).
    ///
    /// # Safety
    /// The ring [`is_narrow`](Self::is_narrow), and `slot` and its tail are slots of it.
    #[inline(always)]
    pub unsafe fn free_narrow(&self, slot: usize) {
        // SAFETY: the link is inside a WQE, and the device has not been given the tail.
        unsafe {
            let tail = self.segments.add(2 * self.tail.replace(slot));
            let link = tail.byte_add(NEXT_OFFSET).cast::<u16>();
            link.write((slot as u16).to_be());
        }
    }

    /// # Safety
    /// `posted` WQEs have been written in all, and the memory that they name stays valid until they
    /// finish.
    #[inline(always)]
    pub unsafe fn publish(&self, posted: u64) {
        // SAFETY: the record is live, and the caller vouches for the WQEs.
        unsafe { publish(self.record, posted) }
    }
}
