//! The operations of the direct path, through `ibv_post_send`, `ibv_post_recv` and `ibv_poll_cq`.
//!
//! Every request is signalled. Verbs has no request that does nothing, so nothing else could bring
//! out the completion of an unsignalled one.

#![allow(unsafe_code)]

mod cq;
mod receive;
mod send;
pub mod status;

pub use cq::Poller;
pub use receive::Receiver;
pub use send::{Aim, Head, Sender};

use crate::sys;
use crate::work::{PostError, Sge};

/// In the `wr_id` of a receive, since the opcode of a failed work completion is undefined.
const RECEIVE_BIT: u64 = 1 << 63;

#[inline(always)]
fn verbs_piece(piece: Sge) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: piece.address.get(),
        length: piece.len,
        lkey: piece.key.get(),
    }
}

#[inline(always)]
fn posted(code: std::ffi::c_int) -> Result<(), PostError> {
    match code {
        0 => Ok(()),
        errno => Err(PostError::Provider {
            errno: errno.wrapping_abs(),
        }),
    }
}
