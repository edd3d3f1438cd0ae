//! The short code of the look-alike of `ibv_post_send`, for the usual requests.
//!
//! It is compiled for each case in [`ways`](super::ways), so all that follows from the case is a constant.

use std::hint::unreachable_unchecked;
use std::iter;

use super::request::{immediate_of, write_operands};
use super::send::kind;
use super::{bytes_of, list, piece, pieces};
use crate::mlx5::inline::{self, COUNT_BYTES};
use crate::mlx5::wqe::{self, Control, Segment};
use crate::mlx5::{WqeWriter, ethernet, overhead};
use crate::queue::core::send::{Backend, SendQueue};
use crate::sys;
use crate::work::{
    Address, Contents, FRAME_LEAD, Flags, INLINED_HEADER, LocalKey, Opcode, Sge, Shape, Size,
};

/// Where the payload is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Payload {
    Registered,
    /// In any number of registered pieces.
    Listed,
    InOneSegment,
    InTwoSegments,
    InMore,
    /// In any number of inline pieces.
    Gathered,
}

#[derive(Clone, Copy)]
pub struct Case {
    pub is_datagram: bool,
    pub opcode: Opcode,
    pub shape: Shape,
    pub payload: Payload,
    /// `None` takes the request's.
    pub flags: Option<Flags>,
}

impl Case {
    pub const fn new(is_datagram: bool, opcode: Opcode, shape: Shape) -> Self {
        Self {
            is_datagram,
            opcode,
            shape,
            payload: Payload::Registered,
            flags: None,
        }
    }

    #[inline(always)]
    pub const fn of(self, payload: Payload) -> Self {
        Self { payload, ..self }
    }

    /// The segments that the payload takes, if it is a plain one within the limits.
    #[inline(always)]
    fn measure(self, queue: &SendQueue, piece: Sge, list: &[sys::ibv_sge]) -> Option<usize> {
        let (is_frame, most) = (self.shape == Shape::Frame, queue.limits.inline_bytes);
        let (len, inlined) = (piece.len, Size::inline(piece.len as usize));
        let (one, two) = (inline::room_in(1) as u32, inline::room_in(2) as u32);
        match self.payload {
            Payload::Registered if is_frame => (len as i32 > INLINED_HEADER as i32).then_some(3),
            Payload::Registered => {
                (len as i32 > 0 && (self.shape != Shape::Atomic || queue.has_atomics)).then_some(1)
            }
            Payload::Listed => list
                .iter()
                .all(|piece| piece.length as i32 > 0)
                .then_some(list.len()),
            Payload::Gathered => (1..=most).contains(&len).then_some(inlined.segments),
            Payload::InOneSegment => (1..=one).contains(&len).then_some(1),
            Payload::InTwoSegments => (one < len && len <= two && len <= most).then_some(2),
            Payload::InMore if len <= two => None,
            Payload::InMore if is_frame => {
                (len <= most + INLINED_HEADER).then_some(inlined.as_frame(true).segments)
            }
            Payload::InMore => (len <= most).then_some(inlined.segments),
        }
    }

    /// Tells whether it wrote the request. If it `rings`, no other WQE waits for a doorbell.
    ///
    /// # Safety
    /// As for `ibv_post_send`. The request has this case's opcode and flags, and one piece unless it is
    /// listed. The queue's ways are open.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn write(
        self,
        queue: &SendQueue,
        request: *const sys::ibv_send_wr,
        rings: bool,
    ) -> bool {
        // SAFETY: only the direct path opens the ways, and only the fields that go with the case are
        // read. The blocks are found to be free, and the ledger has a record for each.
        unsafe {
            let Backend::Direct(ring) = &queue.backend else {
                unreachable_unchecked()
            };
            let (rules, is_listed) = (
                &queue.rules,
                matches!(self.payload, Payload::Listed | Payload::Gathered),
            );
            let count = if is_listed {
                (*request).num_sge as u32
            } else {
                0
            };
            let is_inline = count > 0 && (*request).send_flags & sys::IBV_SEND_INLINE != 0;
            if count > queue.limits.pieces || is_inline != (self.payload == Payload::Gathered) {
                return false;
            }
            let list = list((*request).sg_list, count as usize);
            let piece = match is_listed {
                // It stands for the whole list, which is past every limit if its length does not fit.
                true => {
                    let len = list
                        .iter()
                        .fold(0, |sum: u32, piece| sum.saturating_add(piece.length));
                    Sge::new(Address::new(0), len, LocalKey::new(0))
                }
                false => piece(&*(*request).sg_list),
            };
            let Some(payload_segments) = self.measure(queue, piece, list) else {
                return false;
            };
            let segments =
                overhead(self.shape, 3 * usize::from(self.is_datagram)) + payload_segments;
            let (counter, blocks) = (queue.producer(), wqe::blocks(segments));
            let mut writer = ring.writer(counter);
            let is_long = matches!(self.payload, Payload::InMore | Payload::Gathered);
            let is_fixed = !is_long && !is_listed;
            if !queue.has_room_for(blocks, rings && is_fixed)
                || is_long && !writer.is_straight(blocks)
            {
                return false;
            }
            let vector = match self.is_datagram {
                true => match queue.vector_of(request) {
                    None => return false,
                    found => found,
                },
                false => None,
            };

            // Cut first, while few registers are in use.
            let cut = self.cut(piece);
            let flags = self
                .flags
                .unwrap_or_else(|| rules.flags_of((*request).send_flags));
            let record = queue.ledger.records.at_place(writer.place()).as_ptr();
            (*record).id = (*request).wr_id;
            (*record).kind = kind(
                self.opcode.operation(),
                blocks,
                flags.contains(Flags::SIGNALED),
            );
            (*record).extra_before = rules.extra_blocks.get();
            queue.ledger.producer.set(counter + blocks as u64);
            queue.lease_end.set(counter + blocks as u64);
            if blocks > 1 {
                queue.last_wide.set(counter);
                queue.ledger.wide_until.set(counter + blocks as u64);
                rules
                    .extra_blocks
                    .set(rules.extra_blocks.get().wrapping_add(blocks as u32 - 1));
            }

            // Before the doorbell, after which the device may need the room at once.
            queue.cq.overdraw_on_ring(1);
            if !rings || is_long || (is_fixed && blocks == 1) {
                writer.keep_in_registers();
            }
            writer.control(Control {
                opcode: wqe::opcode(self.opcode),
                segments,
                flags,
                immediate: immediate_of(request, self.opcode),
            });
            if let Some([first, second, third]) = vector {
                writer.put(first);
                writer.put(second);
                writer.put(third);
            }
            write_operands(request, self.opcode, self.shape, &mut writer);
            match cut {
                [Some(only), None] => writer.put(only),
                [Some(first), Some(second)] => {
                    writer.put(first);
                    writer.put(second);
                }
                _ if self.payload == Payload::Gathered => {
                    writer.put_parts(piece.len, pieces(list).map(|piece| bytes_of(piece)))
                }
                _ if is_listed => {
                    for piece in list {
                        writer.put(wqe::data(super::piece(piece)));
                    }
                }
                _ => self.copy(
                    piece,
                    (*request).send_flags & sys::IBV_SEND_IP_CSUM != 0,
                    &mut writer,
                ),
            }
            match (rings, is_long) {
                (true, true) => writer.ring_straight(blocks),
                (true, false) => writer.ring(),
                (false, _) => {}
            }
        }
        true
    }

    /// The payload's segments, if it has no more than two.
    ///
    /// # Safety
    /// `piece` has been measured, and the CPU may read what is inlined of it.
    #[inline(always)]
    unsafe fn cut(self, piece: Sge) -> [Option<Segment>; 2] {
        // SAFETY: passed on from the caller.
        unsafe {
            match (self.payload, self.shape) {
                (Payload::InMore | Payload::Listed | Payload::Gathered, _) | (_, Shape::Frame) => {
                    [None, None]
                }
                // Whatever length the program gives, libmlx5 has an atomic's result be one word.
                (_, Shape::Atomic) => [Some(wqe::data(Sge { len: 8, ..piece })), None],
                (Payload::Registered, _) => [Some(wqe::data(piece)), None],
                (Payload::InOneSegment, _) => [Some(inline::one_segment(bytes_of(piece))), None],
                (Payload::InTwoSegments, _) => {
                    let [first, second] = inline::two_segments(bytes_of(piece));
                    [Some(first), Some(second)]
                }
            }
        }
    }

    /// Writes any other payload.
    ///
    /// # Safety
    /// As for [`cut`](Self::cut). The WQE of a long one is straight.
    #[inline(always)]
    unsafe fn copy(self, piece: Sge, checksums: bool, writer: &mut WqeWriter<'_>) {
        // SAFETY: passed on from the caller.
        unsafe {
            match (self.payload, self.shape) {
                (Payload::InMore, Shape::Frame) => writer
                    .put_bytes::<FRAME_LEAD>(ethernet::lead(piece.len, checksums), bytes_of(piece)),
                (Payload::InMore, _) => {
                    writer.put_bytes::<COUNT_BYTES>(inline::count(piece.len), bytes_of(piece))
                }
                _ => {
                    let contents = Contents::Registered(iter::once(piece));
                    ethernet::frame(
                        contents,
                        piece.len,
                        checksums,
                        #[inline(always)]
                        |segment| writer.put(segment),
                    );
                }
            }
        }
    }
}

impl SendQueue {
    /// Within both the program's depth and the ring, which has at least that many blocks. Asked
    /// `roughly` about one block, it counts blocks as requests, and so may refuse what would fit.
    #[inline(always)]
    fn has_room_for(&self, blocks: usize, roughly: bool) -> bool {
        let used = self.ledger.blocks_in_use();
        match blocks {
            1 if used < self.rules.depth => true,
            1 if roughly => false,
            _ => used + blocks as u64 <= self.capacity && !self.is_at_depth(),
        }
    }
}
