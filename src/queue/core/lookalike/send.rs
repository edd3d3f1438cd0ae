//! The look-alike of `ibv_post_send`: lists, room, and the way that takes any request.

use std::ffi::c_int;

use super::Errno;
use super::request::{Form, Request};
use super::ways::Ways;
use crate::fallback::Sender;
use crate::memory::RawHeld;
use crate::mlx5::{SendRing, wqe};
use crate::queue::core::ledger::{Finisher, RecordKind, Reporting, SendRecord};
use crate::queue::core::send::{Backend, SendQueue};
use crate::sys;
use crate::work::{Flags, Operation, cold_path};

#[inline(always)]
pub(super) const fn kind(operation: Operation, blocks: usize, is_signalled: bool) -> RecordKind {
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
            if !first.is_null()
                && (*first).next.is_null()
                && let Some(way) = self.rules.way_for(first)
            {
                return (way.alone)(self, first, refused);
            }
            cold_path();
            self.post_other(first, refused)
        }
    }

    /// # Safety
    /// As for [`post_like_verbs`](Self::post_like_verbs).
    #[inline(never)]
    unsafe fn post_other(
        &self,
        first: *mut sys::ibv_send_wr,
        refused: *mut *mut sys::ibv_send_wr,
    ) -> c_int {
        // SAFETY: passed on from the caller.
        unsafe {
            if !first.is_null()
                && (*first).next.is_null()
                && let Some(way) = self.rules.list_way_for(first)
            {
                return (way.alone)(self, first, refused);
            }
            self.post_list(first, refused)
        }
    }

    /// # Safety
    /// As for [`post_like_verbs`](Self::post_like_verbs).
    #[inline(never)]
    pub(super) unsafe fn post_list(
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
                let is_written = match self.rules.way_for(next) {
                    Some(way) => (way.listed)(self, next),
                    None => self
                        .rules
                        .list_way_for(next)
                        .is_some_and(|way| (way.listed)(self, next)),
                };
                if !is_written && let Err(Errno(errno)) = self.write_long(next) {
                    (code, *refused) = (errno, next);
                    break;
                }
                next = (*next).next;
            }
            self.ring_from(start);
        }
        code
    }

    /// Any request, without its doorbell on the direct path.
    ///
    /// # Safety
    /// As for [`post_like_verbs`](Self::post_like_verbs), of the one request. No doorbell has been put off.
    #[inline(never)]
    unsafe fn write_long(&self, request: *const sys::ibv_send_wr) -> Result<(), Errno> {
        self.readiness.check()?;
        // SAFETY: passed on from the caller.
        unsafe {
            let form = Form::of(self.rules.kind, (*request).opcode)?;
            if self.is_at_depth() {
                return Err(Errno::NO_ROOM);
            }
            if self.rules.is_shut() {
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
    pub(super) fn is_at_depth(&self) -> bool {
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
        match form.changes_window() {
            true => self.rules.shut(),
            false => self.rules.ways.set(Ways::of(self.rules.kind)),
        }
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
            // A forgotten batch leaves a chain, which must go first.
            if sender.has_chain() {
                self.ring_chain(sender);
            }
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
