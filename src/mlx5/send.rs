//! The send ring.

use std::rc::Rc;

use super::doorbell::{Block, Doorbell, MOST_COPIED, RecordWord, copy_lanes, copy_words};
use super::lane::{Lane, lane};
use super::wqe::{self, Control, QpField, SEGMENTS_PER_BLOCK, Segment};
use super::{Extent, copy, ethernet, inline, scatter};
use crate::work::{
    Contents, Data, Flags, Opcode, Place, QpNumber, Shape, Size, WindowChange, Work, Wrap,
};

/// The memory of a send queue. Its owner counts what is in it.
///
/// Counters are in blocks and run freely; the device sees their low 16 bits.
pub struct SendRing {
    blocks: *mut Block,
    wrap: Wrap<8>,
    end: *mut Segment,
    pub(super) qp: QpField,
    pub(super) record: *mut u32,
    pub(super) doorbell: Rc<Doorbell>,
}

impl SendRing {
    /// # Safety
    /// `ring` has a power of two of blocks, and its record is the send queue's. Both stay valid
    /// while this is used, and only it writes them.
    pub unsafe fn new(ring: Extent, qp: QpNumber, doorbell: Rc<Doorbell>) -> Self {
        Self {
            blocks: ring.start.cast(),
            wrap: Wrap::new(ring.count),
            end: ring
                .start
                .wrapping_add(ring.count * wqe::BLOCK_BYTES)
                .cast(),
            qp: QpField::new(qp),
            record: ring.record,
            doorbell,
        }
    }

    pub fn extent(&self) -> Extent {
        Extent {
            start: self.blocks.cast(),
            count: self.wrap.len(),
            stride: wqe::BLOCK_BYTES,
            record: self.record,
        }
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    /// See [`scatter::fill`]. The list follows the first `head` segments of the WQE at `counter`.
    ///
    /// # Safety
    /// That WQE is a read or an atomic under way, and the CPU may write its buffers.
    pub unsafe fn fill(&self, counter: u64, head: usize, payload: &[u8]) -> bool {
        let segment = |index: usize| -> *mut Segment {
            let block = self.block(counter + (index / SEGMENTS_PER_BLOCK) as u64);
            block
                .cast::<Segment>()
                .wrapping_add(index % SEGMENTS_PER_BLOCK)
        };
        // SAFETY: each segment is inside a block of the ring, and the caller vouches for the rest.
        unsafe {
            let list = (head..self.segments_at(counter)).map(|index| segment(index).read());
            scatter::fill(list, payload)
        }
    }

    #[inline(always)]
    pub fn place(&self, counter: u64) -> Place<8> {
        self.wrap.place(counter)
    }

    #[inline(always)]
    pub(super) fn block(&self, counter: u64) -> *mut Block {
        self.place(counter).within(self.blocks)
    }

    /// Whether a lone WQE of one block goes through BlueFlame.
    #[inline(always)]
    pub fn has_blueflame(&self) -> bool {
        self.doorbell.copies(1)
    }

    /// A writer for the WQE at `counter`.
    #[inline(always)]
    pub fn writer(&self, counter: u64) -> WqeWriter<'_> {
        WqeWriter {
            ring: self,
            counter,
            place: self.place(counter),
            first: self.block(counter),
            next: self.block(counter).cast(),
            segments: 0,
            in_registers: false,
        }
    }

    /// Asks for a completion of the WQE at `counter`, which has not been rung.
    #[inline]
    pub fn signal(&self, counter: u64) {
        // SAFETY: the byte is inside a block of the ring.
        unsafe {
            *self.block(counter).cast::<u8>().add(wqe::FLAGS_OFFSET) |= Flags::SIGNALED.bits()
        };
    }

    #[inline(always)]
    pub fn segments_at(&self, counter: u64) -> usize {
        // SAFETY: the byte is inside a block of the ring.
        usize::from(unsafe { *self.block(counter).cast::<u8>().add(wqe::SIZE_OFFSET) })
    }

    /// The address vector of the WQE at `counter`, which has one.
    pub fn vector_at(&self, counter: u64) -> [Segment; 3] {
        // SAFETY: a block of the ring.
        let [_control, vector @ ..] = unsafe { self.block(counter).cast::<[Segment; 4]>().read() };
        vector
    }

    /// Rings for the WQE at `counter`, copying it through BlueFlame where that is allowed.
    ///
    /// # Safety
    /// As for [`ring_last`](Self::ring_last), and no other WQE is waiting for a doorbell.
    #[inline(always)]
    pub unsafe fn ring_only(&self, counter: u64, segments: usize) {
        let blocks = wqe::blocks(segments);
        let producer = counter + blocks as u64;
        // SAFETY: the caller vouches for the WQEs, and a half takes as many blocks as it copies.
        unsafe {
            if segments == 1 || !self.doorbell.copies(blocks) {
                return self.ring_last(counter, producer);
            }
            self.doorbell.ring_copying(
                self.record,
                RecordWord::new(producer),
                #[inline(always)]
                |half| {
                    for index in 0..blocks {
                        let block = self.block(counter + index as u64);
                        copy_lanes(half.add(8 * index), block.cast::<[_; 4]>().read());
                    }
                },
            );
        }
    }

    /// Rings for every WQE before `producer`, of which the last begins at `last`.
    ///
    /// # Safety
    /// Those WQEs are complete, and the memory that they name stays valid until they finish.
    #[inline(always)]
    pub unsafe fn ring_last(&self, last: u64, producer: u64) {
        // SAFETY: the word is inside the ring, and the caller vouches for the rest.
        unsafe {
            let word = self.block(last).cast::<u64>().read();
            self.doorbell
                .ring(self.record, RecordWord::new(producer), word);
        }
    }
}

/// Writes a WQE a segment at a time, and follows the ring round its end.
pub struct WqeWriter<'a> {
    ring: &'a SendRing,
    counter: u64,
    place: Place<8>,
    first: *mut Block,
    next: *mut Segment,
    segments: usize,
    in_registers: bool,
}

impl WqeWriter<'_> {
    /// Where in the ring the WQE begins.
    #[inline(always)]
    pub fn place(&self) -> Place<8> {
        self.place
    }

    /// Says, before anything is written, that the WQE is never read back from the ring or that it is
    /// one block of a size that the compiler knows. It is then stored straight from the general
    /// registers. Otherwise it goes in vectors, which the BlueFlame copy can reload without a stall.
    #[inline(always)]
    pub fn keep_in_registers(&mut self) {
        self.in_registers = true;
    }

    /// Comes first.
    #[inline(always)]
    pub fn control(&mut self, control: Control) {
        self.put(wqe::control(self.ring.qp, self.counter as u16, control));
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn put(&mut self, segment: Segment) {
        let begins_block = self.segments != 0 && self.segments.is_multiple_of(SEGMENTS_PER_BLOCK);
        if begins_block && self.next == self.ring.end {
            self.next = self.ring.blocks.cast();
        }
        // SAFETY: inside a block of the ring.
        unsafe {
            if self.in_registers {
                self.next.cast::<u64>().write(segment[0]);
                self.next.cast::<u64>().add(1).write(segment[1]);
            } else {
                self.next.cast::<Lane>().write(lane(segment));
            }
            self.next = self.next.add(1);
        }
        self.segments += 1;
    }

    /// Writes the whole WQE that makes `change` on the queue pair `qp`.
    #[inline(always)]
    pub fn window(&mut self, change: &WindowChange, qp: QpNumber, flags: Flags) {
        let segments = wqe::window_segments(change);
        self.control(Control {
            opcode: wqe::UMR_OPCODE,
            segments,
            flags,
            immediate: change.current_key.big_endian(),
        });
        for &segment in &wqe::window(change, qp)[..segments - 1] {
            self.put(segment);
        }
    }

    /// Whether a WQE of so many blocks ends before the ring does.
    #[inline(always)]
    pub fn is_straight(&self, blocks: usize) -> bool {
        self.first.wrapping_add(blocks).cast() <= self.ring.end
    }

    /// Ends the WQE with the `LEAD` bytes of `lead`, then `bytes`. For a length that is not a constant
    /// this is far shorter than cutting segments. The padding keeps what the ring had there.
    ///
    /// # Safety
    /// The WQE [is straight](Self::is_straight) and has room for them, and there are at least 8 `bytes`.
    #[inline(always)]
    pub unsafe fn put_bytes<const LEAD: usize>(&mut self, lead: u128, bytes: &[u8]) {
        // SAFETY: passed on from the caller; the lead lies in the next segment.
        unsafe {
            self.next.cast::<u128>().write(lead);
            copy::long(self.next.cast::<u8>().add(LEAD), bytes);
        }
    }

    /// Ends the WQE with `parts` as inline data, of `len` bytes in all.
    ///
    /// # Safety
    /// The WQE [is straight](Self::is_straight) and has room for them.
    #[inline(always)]
    pub unsafe fn put_parts<'p>(&mut self, len: u32, parts: impl Iterator<Item = &'p [u8]>) {
        // SAFETY: passed on from the caller; the count lies in the next segment.
        unsafe {
            self.next.cast::<u128>().write(inline::count(len));
            let mut to = self.next.cast::<u8>().add(inline::COUNT_BYTES);
            for part in parts {
                match part.len() <= 32 {
                    true => copy::short(to, part),
                    false => copy::long(to, part),
                }
                to = to.add(part.len());
            }
        }
    }

    /// As [`ring`](Self::ring), after [`put_bytes`](Self::put_bytes) or [`put_parts`](Self::put_parts).
    ///
    /// # Safety
    /// As for `ring`, and the WQE has so many `blocks`.
    #[inline(always)]
    pub unsafe fn ring_straight(self, blocks: usize) {
        let (doorbell, record) = (&*self.ring.doorbell, self.ring.record);
        let producer = RecordWord::new(self.counter + blocks as u64);
        // SAFETY: the caller vouches for the WQEs, and a half takes as many blocks as it copies.
        unsafe {
            if !doorbell.copies(blocks) {
                return doorbell.ring(record, producer, self.first.cast::<u64>().read());
            }
            doorbell.ring_copying(
                record,
                producer,
                #[inline(always)]
                |half| {
                    // A constant bound leaves no loop.
                    for index in (0..MOST_COPIED).take_while(|&index| index == 0 || index < blocks)
                    {
                        copy_lanes(
                            half.add(8 * index),
                            self.first.add(index).cast::<[_; 4]>().read(),
                        );
                    }
                },
            );
        }
    }

    /// Rings for this WQE alone. It is at its best when the size is known at compile time.
    ///
    /// # Safety
    /// As for [`SendRing::ring_only`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn ring(self) {
        if !self.in_registers || !(2..=SEGMENTS_PER_BLOCK).contains(&self.segments) {
            // SAFETY: passed on from the caller.
            return unsafe { self.ring.ring_only(self.counter, self.segments) };
        }
        // Read before the first barrier, these loads fold into the stores that made the WQE, and
        // the copy comes straight from registers.
        let mut block: Block = [0; 8];
        for (index, word) in block.iter_mut().enumerate().take(2 * self.segments) {
            // SAFETY: inside the block.
            *word = unsafe { self.first.cast::<u64>().add(index).read() };
        }
        let doorbell: &Doorbell = &self.ring.doorbell;
        let producer = RecordWord::new(self.counter + 1);
        // SAFETY: the caller vouches for the WQEs. A half takes a block if the register copies one.
        unsafe {
            if !doorbell.copies(1) {
                crate::work::cold_path();
                return doorbell.ring(self.ring.record, producer, block[0]);
            }
            doorbell.ring_copying(
                self.ring.record,
                producer,
                #[inline(always)]
                |half| copy_words(half, block, self.segments),
            );
        }
    }
}

/// A request as the direct path encodes it.
#[derive(Clone, Copy)]
pub struct Wqe<'a, D> {
    pub shape: Shape,
    pub work: &'a Work,
    pub route: &'a [Segment],
    pub data: D,
    pub size: Size,
}

impl<D: Data> Wqe<'_, D> {
    #[inline(always)]
    pub fn segments(&self) -> usize {
        overhead(self.shape, self.route.len()) + self.size.segments
    }

    #[inline(always)]
    pub fn control(&self, flags: Flags) -> Control {
        Control {
            opcode: wqe::opcode(self.work.opcode),
            segments: self.segments(),
            flags,
            immediate: self.work.immediate,
        }
    }

    /// As [`body`](Self::body), for a request of any shape.
    ///
    /// # Safety
    /// A frame is no shorter than its inlined header. One in registered memory is a single piece that
    /// the CPU may read.
    #[inline(always)]
    pub unsafe fn any_body(&self, put: impl FnMut(Segment)) {
        if self.shape != Shape::Frame {
            return self.body(put);
        }
        let checksums = self.work.opcode == Opcode::FrameWithChecksums;
        // SAFETY: passed on from the caller.
        unsafe { ethernet::frame(self.data.contents(), self.size.bytes, checksums, put) }
    }

    /// Gives `put` every segment after the control segment, of a request that is not a frame.
    #[inline(always)]
    pub fn body(&self, mut put: impl FnMut(Segment)) {
        for &segment in self.route {
            put(segment);
        }
        if matches!(self.shape, Shape::Remote | Shape::Atomic) {
            put(wqe::remote(self.work.remote));
        }
        if self.shape == Shape::Atomic {
            put(wqe::atomic(self.work.operand, self.work.compare));
        }
        if let (Some(piece), 1) = (self.data.single(), self.size.segments) {
            return put(wqe::data(piece));
        }
        // With no piece to leave out, this loop unrolls.
        if let Some(pieces) = self.data.array()
            && pieces.len() == self.size.segments
        {
            for &piece in pieces {
                put(wqe::data(piece));
            }
            return;
        }
        match self.data.contents() {
            Contents::Inline(bytes) => inline::contiguous(bytes, put),
            Contents::Gathered(parts) => {
                inline::gathered(parts.iter().copied(), self.size.bytes, put)
            }
            Contents::Registered(pieces) => {
                for piece in pieces {
                    put(wqe::data(piece));
                }
            }
        }
    }
}

/// How many segments come before the payload.
#[inline(always)]
pub const fn overhead(shape: Shape, route_segments: usize) -> usize {
    route_segments
        + match shape {
            Shape::Plain | Shape::Frame => 1,
            Shape::Remote => 2,
            Shape::Atomic => 3,
        }
}
