//! The hot paths of a post that make no call. `None` leaves all as it was, for the general post.

use std::hint::unreachable_unchecked;

use super::send::Backend;
use super::{Aim, Doorbell, Posting, SendQueue};
use crate::mlx5::inline::{self, COUNT_BYTES};
use crate::mlx5::{SendRing, Wqe, ethernet};
use crate::queue::op::Op;
use crate::work::{Contents, Data, FRAME_LEAD, NoData, Opcode, Shape, Size};

impl SendQueue {
    #[inline(always)]
    fn admit<O: Op, A: Aim, D: Data>(
        &self,
        counter: u64,
        posting: &Posting<O, A, D>,
    ) -> Option<(&SendRing, Size)> {
        let size = posting.quick_size(&self.limits)?;
        if self.check(posting, size).is_err()
            || counter + posting.blocks(size) as u64 > self.gate.get()
        {
            return None;
        }
        match &self.backend {
            Backend::Direct(ring) => Some((ring, size)),
            // SAFETY: only the direct path opens the gate.
            _ => unsafe { unreachable_unchecked() },
        }
    }

    /// For a payload whose number of segments the compiler can work out. Gives the new producer.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn try_post<O: Op, A: Aim, D: Data>(
        &self,
        counter: u64,
        posting: &Posting<O, A, D>,
        doorbell: Doorbell,
    ) -> Option<u64> {
        let (ring, size) = self.admit(counter, posting)?;
        // SAFETY: the gate opens only over free blocks, and the caller vouches for the rest.
        unsafe {
            self.write(
                ring,
                counter,
                posting,
                (size, true),
                posting.work.flags,
                doorbell,
            )
        };
        Some(counter + posting.blocks(size) as u64)
    }

    /// For inline bytes of any length from 8 up, unless they would run round the end of the ring.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn try_post_long<O: Op, A: Aim, D: Data>(
        &self,
        counter: u64,
        posting: &Posting<O, A, D>,
        doorbell: Doorbell,
    ) -> Option<u64> {
        let Contents::Inline(bytes @ [_, _, _, _, _, _, _, _, ..]) = posting.data.contents() else {
            return None;
        };
        let (ring, size) = self.admit(counter, posting)?;
        let (mut writer, blocks) = (ring.writer(counter), posting.blocks(size));
        if !writer.is_straight(blocks) {
            return None;
        }
        let route = posting.aim.segments();
        let head = Wqe {
            shape: O::SHAPE,
            work: &posting.work,
            route: route.as_ref(),
            data: NoData,
            size,
        };
        // SAFETY: the gate opens only over free blocks, each of which has a record. Inline bytes hold
        // nothing, and the caller vouches for the rest.
        unsafe {
            self.ledger.enter_at(writer.place(), posting.record(blocks));
            self.advance(counter, blocks);
            writer.keep_in_registers();
            writer.control(head.control(posting.work.flags));
            head.body(
                #[inline(always)]
                |segment| writer.put(segment),
            );
            if O::SHAPE == Shape::Frame {
                let checksums = posting.work.opcode == Opcode::FrameWithChecksums;
                writer.put_bytes::<FRAME_LEAD>(ethernet::lead(size.bytes, checksums), bytes);
            } else {
                writer.put_bytes::<COUNT_BYTES>(inline::count(size.bytes), bytes);
            }
            if doorbell == Doorbell::Now {
                writer.ring_straight(blocks);
            }
        }
        Some(counter + blocks as u64)
    }
}
