//! The receive ring of a queue pair.

use super::doorbell::RecordWord;
use super::wqe::{self, Segment};
use super::{Extent, barrier, scatter};
use crate::work::{Place, Sge, Wrap};

/// The memory of a receive queue. Its owner counts what is in it.
pub struct ReceiveRing {
    segments: *mut Segment,
    wrap: Wrap<16>,
    /// Segments in each WQE.
    stride: usize,
    record: *mut u32,
}

impl ReceiveRing {
    /// # Safety
    /// `ring` has a power of two of WQEs, and its record is the receive queue's. Both stay valid
    /// while this is used, and only it writes them.
    pub unsafe fn new(ring: Extent) -> Self {
        Self {
            segments: ring.start.cast(),
            wrap: Wrap::new(ring.count),
            stride: ring.stride / size_of::<Segment>(),
            record: ring.record,
        }
    }

    pub fn extent(&self) -> Extent {
        Extent {
            start: self.segments.cast(),
            count: self.wrap.len(),
            stride: self.stride * size_of::<Segment>(),
            record: self.record,
        }
    }

    /// Whether a WQE is one segment, which needs no end marker.
    pub fn is_narrow(&self) -> bool {
        self.stride == 1
    }

    /// Gives the place that it wrote.
    ///
    /// # Safety
    /// The ring [`is_narrow`](Self::is_narrow).
    #[inline(always)]
    pub unsafe fn write_narrow(&self, counter: u64, piece: Sge) -> Place<16> {
        let place = self.wrap.place(counter);
        // SAFETY: with a stride of one segment, the ring is an array of segments.
        unsafe { place.within(self.segments).write(wqe::data(piece)) };
        place
    }

    #[inline]
    pub fn write(&self, counter: u64, pieces: impl Iterator<Item = Sge>) {
        // SAFETY: a WQE is `stride` segments inside the ring.
        unsafe { write_list(self.wqe(counter), self.stride, pieces) };
    }

    #[inline(always)]
    fn wqe(&self, counter: u64) -> *mut Segment {
        let slot = counter as usize & (self.wrap.len() - 1);
        self.segments.wrapping_add(slot * self.stride)
    }

    /// The first data segment of the WQE at `counter`.
    #[inline(always)]
    pub fn first_piece(&self, counter: u64) -> Segment {
        // SAFETY: a WQE has at least one segment.
        unsafe { self.wqe(counter).read() }
    }

    /// See [`scatter::fill`].
    ///
    /// # Safety
    /// The receive at `counter` is posted, and the CPU may write its buffers.
    #[inline(always)]
    pub unsafe fn fill(&self, counter: u64, payload: &[u8]) -> bool {
        // SAFETY: a WQE is `stride` segments inside the ring, and the caller vouches for the rest.
        unsafe {
            let list = (0..self.stride).map(|index| self.wqe(counter).add(index).read());
            scatter::fill(list, payload)
        }
    }

    /// # Safety
    /// The WQEs before `producer` are complete, and the memory that they name stays valid until
    /// they finish.
    #[inline(always)]
    pub unsafe fn publish(&self, producer: u64) {
        // SAFETY: the record is live, and the caller vouches for the WQEs.
        unsafe { publish(self.record, producer) }
    }
}

/// Writes as many of `pieces` as fit, and ends the list unless it fills the WQE.
///
/// # Safety
/// `to` is `room` writable segments.
#[inline(always)]
pub(super) unsafe fn write_list(to: *mut Segment, room: usize, pieces: impl Iterator<Item = Sge>) {
    let mut written: usize = 0;
    // SAFETY: `written` is below `room` at each write.
    unsafe {
        for piece in pieces.take(room) {
            to.add(written).write(wqe::data(piece));
            written += 1;
        }
        if written < room {
            to.add(written).write(wqe::END_OF_LIST);
        }
    }
}

/// A receive needs no doorbell: the device reads the record when a message comes.
///
/// # Safety
/// `record` is a live receive doorbell record, and `posted` WQEs are complete.
#[inline(always)]
pub(super) unsafe fn publish(record: *mut u32, posted: u64) {
    barrier::to_device();
    // SAFETY: passed on from the caller.
    unsafe { record.write_volatile(RecordWord::new(posted).0) };
}
