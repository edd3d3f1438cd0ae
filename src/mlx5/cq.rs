//! The completion ring.

use std::cell::Cell;
use std::{ptr, slice};

use zerocopy::byteorder::big_endian::U32;

use super::cqe::{Cqe, Mark, OWNER};
use super::{Extent, barrier};

/// Where in the UAR page a completion queue is armed.
pub const ARM_OFFSET: usize = 0x20;

/// The last byte of every entry, as libmlx5 makes it.
const FRESH: u8 = 0xf0;

/// A short CQE: a hash, then the byte count.
type MiniCqe = [U32; 2];
const MINIS_PER_SLOT: usize = 8;

/// The next CQE of a ring, and where it lies.
pub struct Peeked {
    pub cqe: Cqe,
    slot: *mut Cqe,
}

/// The memory of a completion queue, and the place of its consumer.
#[repr(C)]
pub struct CqRing {
    next: Cell<*mut Cqe>,
    /// The owner bit that the device writes in this lap.
    owner: Cell<u8>,
    stride: usize,
    end: *mut Cqe,
    first: *mut Cqe,
    count: usize,
    /// Entries consumed in earlier laps.
    lap_start: Cell<u64>,
    /// The consumer index, then the arming word.
    record: *mut [u32; 2],
    arm_register: *mut u64,
    number: u32,
}

impl CqRing {
    /// # Safety
    /// `ring` has a power of two of entries, of 64 or 128 bytes, that the device has not yet written.
    /// `uar` is its UAR page. All stay valid while this is used, and nothing else in the process
    /// writes the entries or the record.
    pub unsafe fn new(ring: Extent, uar: *mut u8, number: u32) -> Self {
        // SAFETY: the loop below makes the ring what it has to be.
        let ring = unsafe { Self::resume(ring, uar, number, 0) };
        // With the owner bit of the second lap in every fresh slot, that bit alone tells "empty".
        for position in 0..ring.count as u64 {
            // SAFETY: a slot of the ring, which the device has not been told to write.
            unsafe { ring.slot(position).write(Cqe::marked(Mark::Skip, OWNER)) };
        }
        barrier::to_device();
        ring
    }

    /// Takes over a ring that libmlx5 has just made, or that was [parked](Self::park). Gives the count
    /// of its wake-ups as well, or `None` if anything else has used it.
    ///
    /// # Safety
    /// As for [`new`](Self::new), but the device may have written the ring if it is no longer doing so.
    pub unsafe fn take_over(extent: Extent, uar: *mut u8, number: u32) -> Option<(Self, u32)> {
        // SAFETY: the first entry and the consumer index, and the caller vouches for the rest.
        unsafe {
            let start = Self::resume(extent, uar, number, 0);
            let first = start.first.read_volatile();
            let Some((consumed, wakeups)) = first.parked_counts() else {
                let is_fresh = first.op_own == FRESH && extent.record.read_volatile() == 0;
                return is_fresh.then(|| (Self::new(extent, uar, number), 0));
            };
            let ring = Self::resume(extent, uar, number, consumed);
            ring.peek().is_none().then(|| {
                // A poll through libmlx5 may have put its own index in the record.
                ring.publish();
                (ring, wakeups)
            })
        }
    }

    /// Discards what is left, and notes its place in the first entry, which libmlx5 takes for an empty
    /// one. No queue completes on it now.
    pub fn park(&self, wakeups: u32) {
        while self.at(self.consumed()).is_some() {
            self.advance();
        }
        self.publish();
        let (consumed, lap) = (self.consumed(), self.count as u64);
        let stale_owner = self.owner_at(consumed.next_multiple_of(lap)) ^ OWNER;
        // SAFETY: the first slot of the ring, which the device is not writing.
        unsafe {
            self.first
                .write(Cqe::parked(consumed, wakeups, stale_owner))
        };
    }

    /// Carries on where another left off, which had taken `consumed` entries.
    ///
    /// # Safety
    /// As for [`new`](Self::new), which has been called on the ring.
    pub unsafe fn resume(ring: Extent, uar: *mut u8, number: u32, consumed: u64) -> Self {
        let Extent { count, stride, .. } = ring;
        // In a 128-byte entry the CQE is the second half.
        let first: *mut Cqe = ring.start.wrapping_add(stride - size_of::<Cqe>()).cast();
        let ring = Self {
            next: Cell::new(first),
            owner: Cell::new(0),
            stride,
            end: first.wrapping_byte_add(count * stride),
            first,
            count,
            lap_start: Cell::new(consumed & !(count as u64 - 1)),
            record: ring.record.cast(),
            arm_register: uar.wrapping_add(ARM_OFFSET).cast(),
            number,
        };
        ring.next.set(ring.slot(consumed));
        ring.owner.set(ring.owner_at(consumed));
        ring
    }

    /// What it was made with.
    pub fn whereabouts(&self) -> (Extent, *mut u8, u32) {
        let ring = Extent {
            start: self
                .first
                .wrapping_byte_sub(self.stride - size_of::<Cqe>())
                .cast(),
            count: self.count,
            stride: self.stride,
            record: self.record.cast(),
        };
        let uar = self.arm_register.wrapping_byte_sub(ARM_OFFSET).cast();
        (ring, uar, self.number)
    }

    /// Makes it empty for good, without a look at its memory.
    ///
    /// # Safety
    /// Only [`peek`](Self::peek) is called on it afterwards.
    pub unsafe fn let_go(&self) {
        static NEVER: Cqe = Cqe::marked(Mark::Skip, OWNER);
        self.next.set(ptr::from_ref(&NEVER).cast_mut());
        self.owner.set(0);
    }

    /// A ring that is never empty and never plain, so that every poll takes the general path.
    ///
    /// # Safety
    /// Only [`peek`](Self::peek) is called on it.
    pub unsafe fn detour() -> Self {
        static DETOUR: Cqe = Cqe::marked(Mark::Skip, 0);
        let only = ptr::from_ref(&DETOUR).cast_mut();
        Self {
            next: Cell::new(only),
            owner: Cell::new(0),
            stride: size_of::<Cqe>(),
            end: only,
            first: only,
            count: 1,
            lap_start: Cell::new(0),
            record: ptr::null_mut(),
            arm_register: ptr::null_mut(),
            number: 0,
        }
    }

    /// # Safety
    /// `slot` is in the ring.
    #[inline(always)]
    unsafe fn read_if_owned(slot: *const Cqe, owner: u8) -> Option<Cqe> {
        // SAFETY: the device may write the slot at any time, so its last byte is read alone. Once
        // that shows this lap's owner bit, the device leaves the slot until it is published.
        unsafe {
            let op_own = (&raw const (*slot).op_own).read_volatile() ^ owner;
            if op_own & OWNER != 0 {
                return None;
            }
            barrier::from_device();
            // Field by field, so that the compiler drops the loads that the caller has no use for.
            Some(Cqe {
                unused_head: [0; 17],
                path: (*slot).path,
                unused_reserved: [0; 4],
                source_lid: (*slot).source_lid,
                source: (*slot).source,
                checks: (*slot).checks,
                unused_middle: [0; 7],
                immediate: (*slot).immediate,
                unused_tag: [0; 4],
                byte_count: (*slot).byte_count,
                timestamp: (*slot).timestamp,
                qp: (*slot).qp,
                counter: (*slot).counter,
                signature: (*slot).signature,
                op_own,
            })
        }
    }

    /// The next CQE, if the device has written it.
    #[inline(always)]
    pub fn peek(&self) -> Option<Peeked> {
        let slot = self.next.get();
        // SAFETY: `next` is always a slot of the ring.
        let cqe = unsafe { Self::read_if_owned(slot, self.owner.get()) }?;
        Some(Peeked { cqe, slot })
    }

    /// The next CQE's kind, with its other fields blank. That needs no barrier.
    #[inline(always)]
    pub fn glance(&self) -> Option<Cqe> {
        // SAFETY: `next` is always a slot of the ring, whose last byte may be read at any time.
        let op_own =
            unsafe { (&raw const (*self.next.get()).op_own).read_volatile() } ^ self.owner.get();
        (op_own & OWNER == 0).then_some(Cqe {
            op_own,
            ..Cqe::marked(Mark::Skip, 0)
        })
    }

    /// As [`advance`](Self::advance), without reading the place again.
    ///
    /// # Safety
    /// `peeked` is from this ring.
    #[inline(always)]
    pub unsafe fn advance_past(&self, peeked: &Peeked) {
        self.move_on_from(peeked.slot);
    }

    /// Moves past the next CQE, which the device has written.
    #[inline(always)]
    pub fn advance(&self) {
        self.move_on_from(self.next.get());
    }

    #[inline(always)]
    fn move_on_from(&self, slot: *mut Cqe) {
        let next = slot.wrapping_byte_add(self.stride);
        self.next.set(next);
        if next == self.end {
            crate::work::cold_path();
            self.next.set(self.first);
            self.owner.set(self.owner.get() ^ OWNER);
            self.lap_start.set(self.lap_start.get() + self.count as u64);
        }
    }

    /// How many CQEs have been consumed in all.
    #[inline]
    pub fn consumed(&self) -> u64 {
        let bytes = self.next.get().addr().wrapping_sub(self.first.addr());
        self.lap_start
            .get()
            .wrapping_add((bytes >> self.stride.trailing_zeros()) as u64)
    }

    fn slot(&self, position: u64) -> *mut Cqe {
        let index = position as usize & (self.count - 1);
        self.first.wrapping_byte_add(index * self.stride)
    }

    fn owner_at(&self, position: u64) -> u8 {
        u8::from(position & self.count as u64 != 0)
    }

    /// The CQE at `position`, if it is written and not yet consumed. Compression is undone first,
    /// so positions must be visited in order.
    #[inline]
    pub fn at(&self, position: u64) -> Option<Cqe> {
        if position.wrapping_sub(self.consumed()) >= self.count as u64 {
            return None;
        }
        // SAFETY: `slot` gives a slot of the ring.
        let cqe = unsafe { Self::read_if_owned(self.slot(position), self.owner_at(position)) }?;
        Some(if cqe.is_title() {
            self.expand(position, cqe)
        } else {
            cqe
        })
    }

    /// The payload that the device put in the ring with `peeked`, if it did.
    ///
    /// # Safety
    /// `peeked` is from this ring, and has not been moved past while the result is used.
    #[inline(always)]
    pub unsafe fn payload(&self, peeked: &Peeked) -> Option<&[u8]> {
        let (before, len) = peeked.cqe.scattered()?;
        // SAFETY: those bytes are inside the entry, which the device leaves until it is published.
        (before < self.stride)
            .then(|| unsafe { slice::from_raw_parts(peeked.slot.cast::<u8>().sub(before), len) })
    }

    /// As [`payload`](Self::payload), of a [short message](Cqe::is_short_message).
    ///
    /// # Safety
    /// As for `payload`.
    #[inline(always)]
    pub unsafe fn short_payload(&self, peeked: &Peeked) -> &[u8] {
        let len = peeked.cqe.byte_count.get().min(32);
        // SAFETY: those bytes are inside the CQE, which the device leaves until it is published.
        unsafe { slice::from_raw_parts(peeked.slot.cast(), len as usize) }
    }

    /// As [`payload`](Self::payload).
    ///
    /// # Safety
    /// The CQE at `position` is neither moved past nor marked while the result is used.
    pub unsafe fn payload_at(&self, position: u64) -> Option<&[u8]> {
        let (cqe, slot) = (self.at(position)?, self.slot(position));
        // SAFETY: passed on from the caller.
        unsafe { self.payload(&Peeked { cqe, slot }) }
    }

    /// Rewrites a compressed run as ordinary CQEs, in the slots that it covers, and gives the first.
    ///
    /// The short entries lie eight to a slot, at offsets 1, 8, 16 and so on from the title. Going
    /// backwards reads each of those slots before it is overwritten, and leaves no stale owner bit.
    #[cold]
    fn expand(&self, start: u64, title: Cqe) -> Cqe {
        let unconsumed = self.consumed() + self.count as u64 - start;
        let len = u64::from(title.byte_count.get()).clamp(1, unconsumed) as usize;
        let mut latest = title;
        for group in (0..len).step_by(MINIS_PER_SLOT).rev() {
            // SAFETY: the device wrote the whole run before its title, and leaves it until it is
            // published. Every address comes from `slot`.
            unsafe {
                let minis: [MiniCqe; MINIS_PER_SLOT] =
                    zerocopy::transmute!(self.slot(start + group.max(1) as u64).read());
                for (offset, [_, bytes]) in minis.into_iter().enumerate().take(len - group).rev() {
                    let position = start + (group + offset) as u64;
                    latest = title.expanded(group + offset, bytes, self.owner_at(position));
                    self.slot(position).write(latest);
                }
            }
        }
        latest
    }

    /// Replaces the CQE that [`at`](Self::at) gave for `position`.
    pub fn mark(&self, position: u64, mark: Mark) {
        // SAFETY: a slot of the ring, which the device leaves until it is published.
        unsafe {
            self.slot(position)
                .write(Cqe::marked(mark, self.owner_at(position)))
        };
    }

    fn index(&self) -> u32 {
        self.consumed() as u32 & 0xff_ffff
    }

    /// Lets the device reuse the consumed slots.
    #[inline]
    pub fn publish(&self) {
        barrier::release_to_device();
        // SAFETY: the record is live.
        unsafe { (&raw mut (*self.record)[0]).write_volatile(self.index().to_be()) };
    }

    /// Asks for one wake-up when there is a CQE past the consumed ones. `wakeups` counts those that
    /// the queue has had.
    pub fn arm(&self, wakeups: u32, solicited_only: bool) {
        self.publish();
        let command = (wakeups & 3) << 28 | u32::from(solicited_only) << 24 | self.index();
        // SAFETY: the record and the UAR page are live. The register takes one 8-byte store.
        unsafe {
            (&raw mut (*self.record)[1]).write_volatile(command.to_be());
            barrier::flush_write_combining();
            let doorbell = u64::from(command) << 32 | u64::from(self.number);
            self.arm_register.write_volatile(doorbell.to_be());
            barrier::flush_write_combining();
        }
    }
}
