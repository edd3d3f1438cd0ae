//! The look-alike of `ibv_poll_cq`.

use crate::fallback::status;
use crate::memory::Held;
use crate::queue::core::{CqCore, Report};
use crate::sys;
use crate::work::{Arrival, Details, Operation, cold_path};

impl CqCore {
    /// Tells how many it took.
    ///
    /// # Safety
    /// `to` is valid for `most` writes.
    #[inline(always)]
    pub unsafe fn poll_like_verbs(&self, most: usize, to: *mut sys::ibv_wc) -> usize {
        match self.source.peek() {
            None => 0,
            // SAFETY: passed on from the caller.
            Some(_) => unsafe { self.drain(most, to) },
        }
    }

    /// Apart, so that an empty poll saves no registers.
    ///
    /// # Safety
    /// As for [`poll_like_verbs`](Self::poll_like_verbs).
    #[inline(never)]
    unsafe fn drain(&self, most: usize, to: *mut sys::ibv_wc) -> usize {
        // SAFETY: each place is among the first `most`, and each report has just been taken.
        unsafe {
            let end = self.fold_runs(
                most,
                to,
                #[inline(always)]
                |to, report| {
                    self.describe(report, to);
                    to.add(1)
                },
            );
            self.publish_for_overdraft();
            end.offset_from_unsigned(to)
        }
    }

    /// Writes the fields that verbs defines for the completion. A buffer of the safe tier goes back to
    /// its pool.
    ///
    /// # Safety
    /// `to` is valid for a write. The report has just been taken from its queue.
    #[inline(always)]
    unsafe fn describe(&self, report: &Report, to: *mut sys::ibv_wc) {
        let details: &Details = &report.details;
        // SAFETY: passed on from the caller.
        unsafe {
            ((*to).wr_id, (*to).qp_num) = (report.id, details.qp.get());
            ((*to).status, (*to).wc_flags) = (sys::IBV_WC_SUCCESS, 0);
            if let Some(fault) = report.fault {
                cold_path();
                (*to).status = status::to_verbs(fault.status, self.worker.is_direct);
                (*to).vendor_err = fault.vendor_code;
            } else if report.is_receive {
                self.describe_arrival(report, to);
            } else {
                let (opcode, word) = SEND_OUTCOMES[report.operation as usize % SEND_OUTCOMES.len()];
                (*to).opcode = opcode;
                (*to).byte_len = if word == 0 { details.byte_count } else { word };
            }
            drop(Held::from_raw(report.held));
        }
    }

    /// # Safety
    /// `to` is valid for a write.
    #[inline(always)]
    unsafe fn describe_arrival(&self, report: &Report, to: *mut sys::ibv_wc) {
        let details: &Details = &report.details;
        let (opcode, mut flags, extra) = match details.arrival {
            Arrival::SEND => (sys::IBV_WC_RECV, 0, 0),
            Arrival::WRITE_IMMEDIATE => (
                sys::IBV_WC_RECV_RDMA_WITH_IMM,
                sys::IBV_WC_WITH_IMM,
                details.immediate.to_be(),
            ),
            Arrival::SEND_IMMEDIATE => (
                sys::IBV_WC_RECV,
                sys::IBV_WC_WITH_IMM,
                details.immediate.to_be(),
            ),
            _ => (sys::IBV_WC_RECV, sys::IBV_WC_WITH_INV, details.immediate),
        };
        if details.source & Details::GRH_PRESENT != 0 {
            flags |= sys::IBV_WC_GRH;
        }
        if details.checksums_valid != 0 && self.is_dedicated() {
            flags |= sys::IBV_WC_IP_CSUM_OK;
        }
        // SAFETY: passed on from the caller.
        unsafe {
            ((*to).opcode, (*to).wc_flags) = (opcode, flags);
            (*to).__bindgen_anon_1.imm_data = extra;
            (*to).byte_len = details.byte_count.wrapping_add(report.header_bytes.into());
            ((*to).src_qp, (*to).sl) = (
                details.source & 0xff_ffff,
                (details.source >> 24) as u8 & 0xf,
            );
            ((*to).slid, (*to).dlid_path_bits) = (details.source_lid.get(), details.path_bits);
            // Only the management queue pair, which the kernel keeps, has one.
            (*to).pkey_index = 0;
        }
    }
}

/// For each operation: its opcode, and the length of an atomic's result.
const SEND_OUTCOMES: [(sys::ibv_wc_opcode, u32); 16] = {
    let mut all = [(sys::IBV_WC_SEND, 0); 16];
    all[Operation::Write as usize].0 = sys::IBV_WC_RDMA_WRITE;
    all[Operation::Read as usize].0 = sys::IBV_WC_RDMA_READ;
    all[Operation::FetchAdd as usize] = (sys::IBV_WC_FETCH_ADD, 8);
    all[Operation::CompareSwap as usize] = (sys::IBV_WC_COMP_SWAP, 8);
    all[Operation::Bind as usize].0 = sys::IBV_WC_BIND_MW;
    all[Operation::Invalidate as usize].0 = sys::IBV_WC_LOCAL_INV;
    all
};
