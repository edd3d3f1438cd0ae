//! Receives through `ibv_post_recv` and `ibv_post_srq_recv`.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr;

use super::{RECEIVE_BIT, posted, verbs_piece};
use crate::sys;
use crate::verbs::{Qp, Srq};
use crate::work::{PostError, Sge};

enum Queue {
    Own(*mut sys::ibv_qp),
    Shared(*mut sys::ibv_srq),
}

/// Posts each receive at once: no provider rings a doorbell for one, so a batch would save little.
pub struct Receiver {
    queue: Queue,
    pieces: RefCell<Vec<sys::ibv_sge>>,
}

impl Receiver {
    /// # Safety
    /// `qp` outlives every call on the result.
    pub unsafe fn own(qp: &Qp, pieces: usize) -> Self {
        Self::new(Queue::Own(qp.as_ptr()), pieces)
    }

    /// # Safety
    /// `srq` outlives every call on the result.
    pub unsafe fn shared(srq: &Srq, pieces: usize) -> Self {
        Self::new(Queue::Shared(srq.as_ptr()), pieces)
    }

    fn new(queue: Queue, pieces: usize) -> Self {
        let pieces = RefCell::new(Vec::with_capacity(pieces));
        Self { queue, pieces }
    }

    /// The completion will carry `counter`. `single` is the whole of `list`, where that is known.
    ///
    /// # Safety
    /// The memory of `list` stays valid until the receive finishes.
    #[inline(always)]
    pub unsafe fn post(
        &self,
        counter: u16,
        single: Option<Sge>,
        list: impl Iterator<Item = Sge>,
    ) -> Result<(), PostError> {
        if let Some(piece) = single.filter(|piece| !piece.is_empty()) {
            // SAFETY: passed on from the caller.
            return unsafe { self.submit(counter, &mut [verbs_piece(piece)]) };
        }
        let mut pieces = self.pieces.borrow_mut();
        pieces.clear();
        pieces.extend(list.map(verbs_piece));
        // SAFETY: passed on from the caller.
        unsafe { self.submit(counter, &mut pieces) }
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    unsafe fn submit(&self, counter: u16, pieces: &mut [sys::ibv_sge]) -> Result<(), PostError> {
        let mut request = sys::ibv_recv_wr {
            wr_id: RECEIVE_BIT | u64::from(counter),
            next: ptr::null_mut(),
            sg_list: pieces.as_mut_ptr(),
            num_sge: pieces.len() as c_int,
        };
        let mut refused: *mut sys::ibv_recv_wr = ptr::null_mut();
        // SAFETY: the queue is live, and the caller vouches for the memory.
        posted(unsafe {
            match self.queue {
                Queue::Own(qp) => sys::ibv_post_recv(qp, &mut request, &mut refused),
                Queue::Shared(srq) => sys::ibv_post_srq_recv(srq, &mut request, &mut refused),
            }
        })
    }
}
