//! Scatter-to-CQE: a short payload that the device left in the CQE, and never wrote to its buffers.

use std::ptr;

use super::copy;
use super::wqe::Segment;

/// Copies `payload` to the buffers that the data segments of `list` name. False if they are too short.
///
/// # Safety
/// Each segment names memory that the CPU may write, or has the address zero, as those of the null
/// region and the end marker have.
#[inline(always)]
pub unsafe fn fill(list: impl Iterator<Item = Segment>, mut payload: &[u8]) -> bool {
    for [key_and_len, address] in list {
        let (room, address) = (u32::from_be(key_and_len as u32), u64::from_be(address));
        let (now, later) = payload.split_at(payload.len().min(room as usize));
        if address != 0 {
            let to: *mut u8 = ptr::with_exposed_provenance_mut(address as usize);
            // SAFETY: the caller vouches for the buffer, which has room for that much.
            unsafe { to.copy_from_nonoverlapping(now.as_ptr(), now.len()) };
        }
        payload = later;
        // What follows the end marker is stale.
        if payload.is_empty() || room == 0 {
            break;
        }
    }
    payload.is_empty()
}

/// As [`fill`], for up to 32 bytes and one segment. False leaves it to `fill`.
///
/// # Safety
/// As for [`fill`].
#[inline(always)]
pub unsafe fn fill_short([key_and_len, address]: Segment, payload: &[u8]) -> bool {
    let (len, room) = (payload.len(), u32::from_be(key_and_len as u32) as usize);
    if len > room || address == 0 {
        return false;
    }
    let to: *mut u8 = ptr::with_exposed_provenance_mut(u64::from_be(address) as usize);
    // SAFETY: the caller vouches for the buffer, which has room for that much.
    unsafe { copy::short(to, payload) };
    true
}
