//! The Ethernet segment, and the frame that begins inside it.
//!
//! A ConnectX-4 sends nothing unless the first 18 bytes are in the WQE, and `mlx5dv` does not tell
//! which cards need that, so they always are. An inline frame goes there whole.

use std::slice;

use super::inline;
use super::wqe::{self, Segment};
use crate::work::{Contents, FRAME_LEAD, INLINED_HEADER, Sge};

const IP_AND_TRANSPORT_CHECKSUMS: u128 = 0xc0;

/// The fields of the segment that come before its `inlined` bytes.
#[inline(always)]
pub fn lead(inlined: u32, checksums: bool) -> u128 {
    let flags = if checksums {
        IP_AND_TRANSPORT_CHECKSUMS
    } else {
        0
    };
    flags << 32 | u128::from((inlined as u16).to_be()) << 96
}

/// Gives `put` the segments of a frame of `len` bytes, which is at least [`INLINED_HEADER`].
///
/// # Safety
/// A registered frame is one piece, which the CPU may read at its address.
#[inline(always)]
pub unsafe fn frame(
    contents: Contents<'_, impl Iterator<Item = Sge>>,
    len: u32,
    checksums: bool,
    mut put: impl FnMut(Segment),
) {
    match contents {
        Contents::Inline(bytes) => inline::after::<FRAME_LEAD>(lead(len, checksums), bytes, put),
        Contents::Gathered(parts) => {
            inline::parts_after(lead(len, checksums), FRAME_LEAD, parts.iter().copied(), put)
        }
        Contents::Registered(mut pieces) => {
            let Some(piece) = pieces.next() else { return };
            let start: *const u8 = std::ptr::with_exposed_provenance(piece.address.get() as usize);
            // SAFETY: the caller vouches for the piece, which is that long.
            let header = unsafe { slice::from_raw_parts(start, INLINED_HEADER as usize) };
            inline::after::<FRAME_LEAD>(lead(INLINED_HEADER, checksums), header, &mut put);
            if len > INLINED_HEADER {
                let rest = piece.address.offset(header.len());
                put(wqe::data(Sge::new(rest, len - INLINED_HEADER, piece.key)));
            }
        }
    }
}
