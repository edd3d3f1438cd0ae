//! Completions through `ibv_poll_cq`.

use std::ffi::c_int;
use std::ops::Range;

use super::{RECEIVE_BIT, status};
use crate::sys;
use crate::verbs::Cq;
use crate::work::{Arrival, Details, Fault, Lid, Notice, QpNumber};

const BATCH: usize = 32;

/// Polls a queue whose ring is the provider's, a batch at a time.
pub struct Poller {
    /// Kept between polls, since a provider writes only the fields that apply.
    batch: Box<[sys::ibv_wc; BATCH]>,
    timestamps: Option<Box<[u64; BATCH]>>,
    /// The part of the batch that has not been given out.
    unread: Range<usize>,
    /// The flags that mean a send with invalidate.
    invalidated: u32,
}

impl Poller {
    pub fn new(cq: &Cq, timestamps: bool) -> Self {
        let invalidated = match cq.context().info.is_soft_roce() {
            // It passes on the kernel's own flag, whose bit verbs uses for checksums.
            true => sys::IBV_WC_WITH_INV | sys::IBV_WC_IP_CSUM_OK,
            false => sys::IBV_WC_WITH_INV,
        };
        Self {
            batch: Box::default(),
            timestamps: timestamps.then(Box::default),
            unread: 0..0,
            invalidated,
        }
    }

    /// # Safety
    /// The provider owns the ring of `cq`, which has timestamps if this poller reads them.
    #[inline(always)]
    pub unsafe fn next(&mut self, cq: &Cq) -> Option<Notice> {
        if self.unread.is_empty() {
            let (cq, batch) = (cq.as_ptr(), &mut *self.batch);
            // SAFETY: the queue is live and the provider's, and the batch has room for that many.
            // A queue with timestamps is an extended one.
            self.unread = 0..unsafe {
                match &mut self.timestamps {
                    Some(timestamps) => poll_extended(cq.cast(), batch, timestamps),
                    None => {
                        sys::ibv_poll_cq(cq, BATCH as c_int, batch.as_mut_ptr()).max(0) as usize
                    }
                }
            };
        }
        let index = self.unread.next()? % BATCH;
        let timestamp = self.timestamps.as_ref().map_or(0, |stamps| stamps[index]);
        Some(notice(&self.batch[index], timestamp, self.invalidated))
    }
}

/// Tells how many it took.
///
/// # Safety
/// `cq` is live, the provider's, and was made with the standard fields and timestamps.
unsafe fn poll_extended(
    cq: *mut sys::ibv_cq_ex,
    batch: &mut [sys::ibv_wc; BATCH],
    timestamps: &mut [u64; BATCH],
) -> usize {
    let mut taken: usize = 0;
    // SAFETY: every field is read between the start and the end of a poll that found an entry.
    unsafe {
        if sys::ibv_start_poll(cq, &mut sys::ibv_poll_cq_attr::default()) != 0 {
            return 0;
        }
        for (done, timestamp) in batch.iter_mut().zip(timestamps) {
            (done.wr_id, done.status, *timestamp) = ((*cq).wr_id, (*cq).status, 0);
            done.vendor_err = sys::ibv_wc_read_vendor_err(cq);
            done.qp_num = sys::ibv_wc_read_qp_num(cq);
            if done.status == sys::IBV_WC_SUCCESS {
                *timestamp = sys::ibv_wc_read_completion_ts(cq);
                done.opcode = sys::ibv_wc_read_opcode(cq);
                done.wc_flags = sys::ibv_wc_read_wc_flags(cq);
                done.byte_len = sys::ibv_wc_read_byte_len(cq);
                done.__bindgen_anon_1.imm_data = sys::ibv_wc_read_imm_data(cq);
                done.src_qp = sys::ibv_wc_read_src_qp(cq);
                done.slid = sys::ibv_wc_read_slid(cq) as u16;
                done.sl = sys::ibv_wc_read_sl(cq);
            }
            taken += 1;
            if taken == BATCH || sys::ibv_next_poll(cq) != 0 {
                break;
            }
        }
        sys::ibv_end_poll(cq);
    }
    taken
}

#[inline(always)]
fn notice(done: &sys::ibv_wc, timestamp: u64, invalidated: u32) -> Notice {
    let is_receive = done.wr_id & RECEIVE_BIT != 0;
    let fault = (done.status != sys::IBV_WC_SUCCESS).then(|| Fault {
        status: status::from_verbs(done.status),
        vendor_code: done.vendor_err,
    });
    let mut details = Details::bare(QpNumber::new(done.qp_num));
    if fault.is_none() {
        (details.timestamp, details.byte_count) = (timestamp, done.byte_len);
    }
    if is_receive && fault.is_none() {
        let has = |flag: u32| -> bool { done.wc_flags & flag != 0 };
        // SAFETY: both members of the union are a `u32`.
        let extra = unsafe { done.__bindgen_anon_1.imm_data };
        (details.arrival, details.immediate) = if done.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM {
            (Arrival::WRITE_IMMEDIATE, u32::from_be(extra))
        } else if has(sys::IBV_WC_WITH_IMM) {
            (Arrival::SEND_IMMEDIATE, u32::from_be(extra))
        } else if has(invalidated) {
            (Arrival::SEND_INVALIDATE, extra)
        } else {
            (Arrival::SEND, 0)
        };
        details.path_bits = done.dlid_path_bits;
        details.checksums_valid = has(sys::IBV_WC_IP_CSUM_OK).into();
        details.source_lid = Lid::new(done.slid);
        details.source = done.src_qp & 0xff_ffff
            | u32::from(done.sl & 0xf) << 24
            | if has(sys::IBV_WC_GRH) {
                Details::GRH_PRESENT
            } else {
                0
            };
    }
    Notice {
        is_receive,
        counter: done.wr_id as u16,
        details,
        fault,
    }
}
