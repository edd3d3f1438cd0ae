//! The look-alike of `ibv_post_send`: lists, room, and the short way of a one-block request.

use std::ffi::c_int;
use std::hint::unreachable_unchecked;

use super::request::{Form, Request};
use super::{Errno, bytes_of, piece};
use crate::fallback::Sender;
use crate::memory::RawHeld;
use crate::mlx5::wqe::{self, Control, Segment};
use crate::mlx5::{SendRing, inline};
use crate::queue::core::ledger::{Finisher, RecordKind, Reporting, SendRecord};
use crate::queue::core::send::{Backend, SendQueue};
use crate::sys;
use crate::verbs::QpKind;
use crate::work::{Address, Flags, Opcode, Operation, RemoteAddress, RemoteKey, cold_path};

/// The first opcodes of verbs, in its order.
const SHORT: [Opcode; 5] = [
    Opcode::Write,
    Opcode::WriteImmediate,
    Opcode::Send,
    Opcode::SendImmediate,
    Opcode::Read,
];

/// What follows from the opcode of such a request.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Short {
    /// Unsignalled, then signalled.
    kinds: [RecordKind; 2],
    has_immediate: bool,
    opcode: u8,
}

static SHORTS: [Short; SHORT.len()] = {
    const fn short(index: usize) -> Short {
        let opcode = SHORT[index];
        Short {
            kinds: [
                kind(opcode.operation(), 1, false),
                kind(opcode.operation(), 1, true),
            ],
            has_immediate: matches!(opcode, Opcode::WriteImmediate | Opcode::SendImmediate),
            opcode: wqe::opcode(opcode),
        }
    }
    [short(0), short(1), short(2), short(3), short(4)]
};

#[inline(always)]
const fn kind(operation: Operation, blocks: usize, is_signalled: bool) -> RecordKind {
    RecordKind {
        reporting: match (is_signalled, blocks) {
            (false, _) => Reporting::ON_FAILURE,
            (true, 1) => Reporting::ALWAYS_BARE,
            (true, _) => Reporting::ALWAYS,
        },
        blocks: blocks as u8,
        operation,
        finisher: Finisher::Device,
    }
}

impl SendQueue {
    /// # Safety
    /// As for `ibv_post_send`, and the queue pair is live.
    #[inline(always)]
    pub unsafe fn post_like_verbs(
        &self,
        first: *mut sys::ibv_send_wr,
        refused: *mut *mut sys::ibv_send_wr,
    ) -> c_int {
        // SAFETY: passed on from the caller.
        unsafe {
            if !first.is_null() && (*first).next.is_null() && self.write_short::<true>(first) {
                return 0;
            }
            cold_path();
            self.post_list(first, refused)
        }
    }

    /// # Safety
    /// As for [`post_like_verbs`](Self::post_like_verbs).
    #[inline(never)]
    unsafe fn post_list(
        &self,
        mut next: *mut sys::ibv_send_wr,
        refused: *mut *mut sys::ibv_send_wr,
    ) -> c_int {
        let mut code: c_int = 0;
        // SAFETY: passed on from the caller.
        unsafe {
            if self.deferred.get().is_some() {
                self.ring_from(self.begin_batch());
            }
            let start = self.producer();
            while !next.is_null() {
                if !self.write_short::<false>(next)
                    && let Err(Errno(errno)) = self.write_long(next)
                {
                    (code, *refused) = (errno, next);
                    break;
                }
                next = (*next).next;
            }
            self.ring_from(start);
        }
        code
    }

    /// Writes a connected send, write or read of one piece that fits a block, if there is plainly
    /// room for it. With `RINGS` it is rung too.
    ///
    /// # Safety
    /// As for [`post_like_verbs`](Self::post_like_verbs), of the one request.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn write_short<const RINGS: bool>(&self, request: *const sys::ibv_send_wr) -> bool {
        // SAFETY: only the fields that go with the opcode are read, and only the bytes of an inline
        // piece. Each WQE is at most a block, for which the first test has found room.
        unsafe {
            let opcode = (*request).opcode;
            if opcode >= self.rules.short_opcodes.get()
                || (*request).num_sge != 1
                || self.ledger.blocks_in_use() >= self.rules.depth
            {
                return false;
            }
            let piece = piece(&*(*request).sg_list);
            if (*request).send_flags & sys::IBV_SEND_INLINE == 0 {
                if piece.len as i32 <= 0 {
                    return false;
                }
                self.write_block::<RINGS, 1>(request, [wqe::data(piece)]);
            } else if (1..=inline::room_in(1)).contains(&(piece.len as usize)) {
                self.write_block::<RINGS, 1>(request, [inline::one_segment(bytes_of(piece))]);
            } else if (inline::room_in(1) + 1..=inline::room_in(2)).contains(&(piece.len as usize))
                && piece.len <= self.limits.inline_bytes
            {
                self.write_block::<RINGS, 2>(request, inline::two_segments(bytes_of(piece)));
            } else {
                return false;
            }
        }
        true
    }

    /// # Safety
    /// As for [`write_short`](Self::write_short), which has admitted the request.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn write_block<const RINGS: bool, const PAYLOAD: usize>(
        &self,
        request: *const sys::ibv_send_wr,
        payload: [Segment; PAYLOAD],
    ) {
        // SAFETY: only the direct path opens the short way, and only for those opcodes. The ledger
        // has a record for each block of the ring, and the caller vouches for the rest.
        unsafe {
            let Backend::Direct(ring) = &self.backend else {
                unreachable_unchecked()
            };
            let (opcode, counter) = ((*request).opcode, self.producer());
            let short: &Short = SHORTS.get_unchecked(opcode as usize);
            let flags = self.rules.flags_of((*request).send_flags);
            let kind = short.kinds[usize::from(flags.contains(Flags::SIGNALED))];
            let place = ring.place(counter);
            let record = self.ledger.records.at_place(place).as_ptr();
            ((*record).id, (*record).kind) = ((*request).wr_id, kind);
            (*record).extra_before = self.rules.extra_blocks.get();
            self.ledger.producer.set(counter + 1);
            self.lease_end.set(counter + 1);
            self.cq.overdraw(1);

            let control = |segments: usize| -> Control {
                Control {
                    opcode: short.opcode,
                    segments,
                    flags,
                    immediate: match short.has_immediate {
                        true => (*request).__bindgen_anon_1.imm_data,
                        false => 0,
                    },
                }
            };
            if opcode & sys::IBV_WR_SEND != 0 {
                return put_block::<RINGS>(ring, counter, control(1 + PAYLOAD), &[], &payload);
            }
            let (address, key) = ((*request).wr.rdma.remote_addr, (*request).wr.rdma.rkey);
            let remote = wqe::remote(RemoteAddress::new(
                Address::new(address),
                RemoteKey::new(key),
            ));
            put_block::<RINGS>(ring, counter, control(2 + PAYLOAD), &[remote], &payload);
        }
    }

    /// Any request, without its doorbell on the direct path.
    ///
    /// # Safety
    /// As for [`write_short`](Self::write_short). No doorbell has been put off.
    #[inline(never)]
    unsafe fn write_long(&self, request: *const sys::ibv_send_wr) -> Result<(), Errno> {
        self.readiness.check()?;
        // SAFETY: passed on from the caller.
        unsafe {
            let form = Form::of(self.rules.kind, (*request).opcode)?;
            if self.is_at_depth() {
                return Err(Errno::NO_ROOM);
            }
            if self.rules.short_opcodes.get() == 0 {
                self.end_lease();
            }
            match &self.backend {
                Backend::Direct(ring) => self.write_direct(ring, request, form),
                Backend::Fallback(sender) => self.hand_to_provider(sender, request, form),
                Backend::Absent => Err(Errno::INVALID),
            }
        }
    }

    /// Whether as many requests are under way as the program made the queue for.
    #[inline(always)]
    fn is_at_depth(&self) -> bool {
        let (blocks, oldest) = (self.ledger.blocks_in_use(), self.ledger.oldest().1.get());
        let extra = self
            .rules
            .extra_blocks
            .get()
            .wrapping_sub(oldest.extra_before);
        blocks >= self.rules.depth && blocks.saturating_sub(extra.into()) >= self.rules.depth
    }

    /// # Safety
    /// As for [`write_long`](Self::write_long), which has ended the lease.
    #[inline(always)]
    unsafe fn write_direct(
        &self,
        ring: &SendRing,
        request: *const sys::ibv_send_wr,
        form: Form,
    ) -> Result<(), Errno> {
        // SAFETY: passed on from the caller. The blocks are found to be free before they are written.
        unsafe {
            let checked = Request::check(self, request, form)?;
            let blocks = wqe::blocks(checked.segments);
            if self.ledger.blocks_in_use() + blocks as u64 > self.capacity {
                return Err(Errno::NO_ROOM);
            }
            let mut flags = self.rules.flags_of((*request).send_flags);
            if self.needs_small_fence.replace(form.changes_window())
                && !flags.contains(Flags::FENCE)
            {
                flags |= Flags::SMALL_FENCE;
            }
            checked.write(self, ring.writer(self.producer()), flags);
            self.enter(
                (*request).wr_id,
                kind(form.operation(), blocks, flags.contains(Flags::SIGNALED)),
            );
        }
        self.rules.short_opcodes.set(match self.rules.kind {
            _ if form.changes_window() => 0,
            QpKind::Reliable => sys::IBV_WR_RDMA_READ + 1,
            QpKind::Unreliable => sys::IBV_WR_RDMA_READ,
            _ => 0,
        });
        Ok(())
    }

    /// # Safety
    /// As for [`write_direct`](Self::write_direct).
    unsafe fn hand_to_provider(
        &self,
        sender: &Sender,
        request: *const sys::ibv_send_wr,
        form: Form,
    ) -> Result<(), Errno> {
        if self.ledger.blocks_in_use() >= self.capacity {
            return Err(Errno::NO_ROOM);
        }
        // SAFETY: passed on from the caller.
        unsafe {
            sender.post_verbatim(request, self.producer())?;
            let is_signalled = self
                .rules
                .flags_of((*request).send_flags)
                .contains(Flags::SIGNALED);
            self.enter((*request).wr_id, kind(form.operation(), 1, is_signalled));
            if !is_signalled {
                self.rules.unsignalled_until.set(self.producer());
            }
        }
        Ok(())
    }

    /// Records a request, and pays for it outside any lease.
    #[inline(always)]
    fn enter(&self, id: u64, kind: RecordKind) {
        let (held, extra_before) = (RawHeld::NOTHING, self.rules.extra_blocks.get());
        self.push(SendRecord {
            id,
            kind,
            extra_before,
            held,
        });
        self.rules
            .extra_blocks
            .set(extra_before.wrapping_add(u32::from(kind.blocks) - 1));
        self.unspent.set(0);
        self.lease_end.set(self.producer());
        self.cq.overdraw(1);
    }
}

/// # Safety
/// The block at `counter` is free and takes all the segments. If it `RINGS`, no other WQE waits for a
/// doorbell, and the memory that this one names stays valid until it finishes.
#[cfg_attr(not(debug_assertions), inline(always))]
unsafe fn put_block<const RINGS: bool>(
    ring: &SendRing,
    counter: u64,
    control: Control,
    operands: &[Segment],
    payload: &[Segment],
) {
    let mut writer = ring.writer(counter);
    writer.keep_in_registers();
    writer.control(control);
    for &segment in operands {
        writer.put(segment);
    }
    for &segment in payload {
        writer.put(segment);
    }
    if RINGS {
        // SAFETY: passed on from the caller.
        unsafe { writer.ring() };
    }
}
