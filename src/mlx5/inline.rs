//! Cuts inline data into segments, without a call to `memcpy`.
//!
//! The data follows a four-byte count, and is padded with zeros. For a length that is known at
//! compile time all of this folds to a few loads and shifts.

#![deny(unsafe_code)]

use super::wqe::{INLINE_FLAG, Segment};

pub const COUNT_BYTES: usize = 4;

#[inline(always)]
pub fn count(len: u32) -> u128 {
    (len | INLINE_FLAG).to_be().into()
}

#[inline(always)]
fn segment(bits: u128) -> Segment {
    [bits as u64, (bits >> 64) as u64]
}

/// Up to 16 bytes as a little-endian number, by two loads that overlap in the middle.
#[cfg_attr(not(debug_assertions), inline(always))]
fn load(bytes: &[u8]) -> u128 {
    let len = bytes.len();
    if let (Some(low), Some(high)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let overlap = 8 * (16 - len) as u32;
        let high = u64::from_le_bytes(*high).checked_shr(overlap).unwrap_or(0);
        u128::from(u64::from_le_bytes(*low)) | u128::from(high) << 64
    } else if let (Some(low), Some(high)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let high = u64::from(u32::from_le_bytes(*high)) << (8 * (len - 4));
        (u64::from(u32::from_le_bytes(*low)) | high).into()
    } else if let (Some(&first), Some(&last)) = (bytes.first(), bytes.last()) {
        let middle = u32::from(bytes[len / 2]) << (8 * (len / 2));
        (u32::from(first) | middle | u32::from(last) << (8 * (len - 1))).into()
    } else {
        0
    }
}

/// Gives nothing for no bytes.
#[inline(always)]
pub fn contiguous(bytes: &[u8], put: impl FnMut(Segment)) {
    if !bytes.is_empty() {
        after::<COUNT_BYTES>(count(bytes.len() as u32), bytes, put);
    }
}

/// The most bytes that fit in so many segments.
pub const fn room_in(segments: usize) -> usize {
    16 * segments - COUNT_BYTES
}

/// The one segment of from 1 to 12 bytes.
#[inline(always)]
pub fn one_segment(bytes: &[u8]) -> Segment {
    segment(count(bytes.len() as u32) | load(bytes) << (8 * COUNT_BYTES))
}

/// The two segments of from 13 to 28 bytes.
#[inline(always)]
pub fn two_segments(bytes: &[u8]) -> [Segment; 2] {
    let (head, tail) = bytes.split_at(room_in(1));
    let first = count(bytes.len() as u32) | load(head) << (8 * COUNT_BYTES);
    [segment(first), segment(load(tail))]
}

/// Gives the `LEAD` bytes of `lead`, then `bytes`.
#[inline(always)]
pub fn after<const LEAD: usize>(lead: u128, bytes: &[u8], mut put: impl FnMut(Segment)) {
    let (head, rest) = bytes.split_at(bytes.len().min(16 - LEAD));
    put(segment(lead | load(head) << (8 * LEAD)));
    let (whole, tail) = rest.as_chunks::<16>();
    for chunk in whole {
        put(segment(u128::from_le_bytes(*chunk)));
    }
    if !tail.is_empty() {
        put(segment(load(tail)));
    }
}

/// `len` is the sum of the parts' lengths.
#[inline]
pub fn gathered<'a>(parts: impl Iterator<Item = &'a [u8]>, len: u32, put: impl FnMut(Segment)) {
    if len != 0 {
        parts_after(count(len), COUNT_BYTES, parts, put);
    }
}

/// Gives the first `lead_len` bytes of `lead`, which are fewer than 16, then the parts.
#[inline]
pub fn parts_after<'a>(
    lead: u128,
    lead_len: usize,
    parts: impl Iterator<Item = &'a [u8]>,
    mut put: impl FnMut(Segment),
) {
    let (mut pending, mut filled) = (lead, lead_len);
    for mut part in parts {
        while !part.is_empty() {
            let (taken, rest) = part.split_at(part.len().min(16 - filled));
            pending |= load(taken) << (8 * filled);
            (filled, part) = (filled + taken.len(), rest);
            if filled == 16 {
                put(segment(pending));
                (pending, filled) = (0, 0);
            }
        }
    }
    if filled != 0 {
        put(segment(pending));
    }
}
