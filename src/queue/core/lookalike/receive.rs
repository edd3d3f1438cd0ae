//! The look-alike of `ibv_post_recv` and `ibv_post_srq_recv`.

use std::ffi::c_int;

use super::{Errno, list, piece, pieces};
use crate::memory::RawHeld;
use crate::queue::core::receive::{Backend, ReceiveQueue, ReceiveRecord};
use crate::sys;
use crate::work::cold_path;

impl ReceiveQueue {
    /// `is_shared` picks the hot path.
    ///
    /// # Safety
    /// As for `ibv_post_recv`, and the verbs queue is live.
    #[inline(always)]
    pub unsafe fn post_like_verbs(
        &self,
        is_shared: bool,
        mut next: *mut sys::ibv_recv_wr,
        refused: *mut *mut sys::ibv_recv_wr,
    ) -> c_int {
        let start = self.producer.get();
        // SAFETY: passed on from the caller.
        unsafe {
            macro_rules! narrow {
                ($ring:ident, |$counter:ident, $piece:ident| $write:expr) => {{
                    let (mut $counter, full) =
                        (start, self.consumer.get() + self.capacity() as u64);
                    while $counter < full && is_one_piece(next) {
                        let $piece = piece(&*(*next).sg_list);
                        $write.set(record(next));
                        ($counter, next) = ($counter + 1, (*next).next);
                    }
                    self.producer.set($counter);
                    if next.is_null() {
                        // Before the record, after which the device may need the room at once.
                        self.cq.overdraw_on_ring(self.step_over(start));
                        $ring.publish(self.producer.get());
                        return 0;
                    }
                    cold_path();
                }};
            }
            match &self.backend {
                _ if !self.readiness.is_ready() => {}
                Backend::Ring(ring) if !is_shared && ring.is_narrow() => {
                    narrow!(ring, |counter, piece| self
                        .records
                        .at_place(ring.write_narrow(counter, piece)))
                }
                Backend::SharedRing(ring) if is_shared && ring.is_narrow() => {
                    narrow!(ring, |counter, piece| self
                        .records
                        .at(ring.write_narrow(piece) as u64))
                }
                _ => {}
            }
            self.post_rest(start, next, refused)
        }
    }

    /// Goes on with a list, whose first receives were written from `start`.
    ///
    /// # Safety
    /// As for [`post_like_verbs`](Self::post_like_verbs).
    #[inline(never)]
    unsafe fn post_rest(
        &self,
        start: u64,
        mut next: *mut sys::ibv_recv_wr,
        refused: *mut *mut sys::ibv_recv_wr,
    ) -> c_int {
        let mut code: c_int = 0;
        // SAFETY: passed on from the caller.
        unsafe {
            while !next.is_null() {
                if let Err(Errno(errno)) = self.append_like_verbs(next) {
                    (code, *refused) = (errno, next);
                    break;
                }
                next = (*next).next;
            }
            if self.producer.get() != start {
                self.cq.overdraw(self.step_over(start));
                self.publish();
            }
        }
        code
    }

    /// # Safety
    /// As for [`post_like_verbs`](Self::post_like_verbs), of the one request.
    #[inline(always)]
    unsafe fn append_like_verbs(&self, request: *const sys::ibv_recv_wr) -> Result<(), Errno> {
        self.readiness.check()?;
        // SAFETY: passed on from the caller.
        unsafe {
            let count = (*request).num_sge as u32 as usize;
            if self.posted() >= self.capacity() {
                return Err(Errno::NO_ROOM);
            } else if count > self.pieces() {
                return Err(Errno::INVALID);
            }
            Ok(self.append(
                None,
                pieces(list((*request).sg_list, count)),
                record(request),
            )?)
        }
    }

    /// Moves the lease past the receives from `start`, which are paid for outside it, and counts them.
    #[inline(always)]
    fn step_over(&self, start: u64) -> u64 {
        let count = self.producer.get() - start;
        self.lease_end.set(self.lease_end.get() + count);
        count
    }
}

/// # Safety
/// `request` is null or valid.
#[inline(always)]
unsafe fn is_one_piece(request: *const sys::ibv_recv_wr) -> bool {
    // SAFETY: passed on from the caller.
    unsafe { !request.is_null() && (*request).num_sge == 1 && (*(*request).sg_list).length != 0 }
}

/// # Safety
/// `request` is valid.
#[inline(always)]
unsafe fn record(request: *const sys::ibv_recv_wr) -> ReceiveRecord {
    ReceiveRecord {
        // SAFETY: passed on from the caller.
        id: unsafe { (*request).wr_id },
        held: RawHeld::NOTHING,
    }
}
