//! Copies of a few bytes, by moves that overlap: no call, and no shift.

use std::arch::asm;

/// Copies `bytes` if there are from `WIDTH` to twice as many, and tells whether there are at least that.
///
/// # Safety
/// `to` has room for them.
#[inline(always)]
unsafe fn ends<const WIDTH: usize>(to: *mut u8, bytes: &[u8]) -> bool {
    let (Some(head), Some(tail)) = (bytes.first_chunk::<WIDTH>(), bytes.last_chunk::<WIDTH>())
    else {
        return false;
    };
    // SAFETY: both lie within the room.
    unsafe {
        to.cast::<[u8; WIDTH]>().write(*head);
        to.add(bytes.len() - WIDTH)
            .cast::<[u8; WIDTH]>()
            .write(*tail);
    }
    true
}

/// # Safety
/// There are up to 32 `bytes`, and `to` has room for them.
#[inline(always)]
pub unsafe fn short(to: *mut u8, bytes: &[u8]) {
    // SAFETY: passed on from the caller.
    let _ = unsafe {
        ends::<16>(to, bytes)
            || ends::<8>(to, bytes)
            || ends::<4>(to, bytes)
            || ends::<2>(to, bytes)
            || ends::<1>(to, bytes)
    };
}

/// # Safety
/// There are at least 8 `bytes`, and `to` has room for them.
#[inline(always)]
pub unsafe fn long(to: *mut u8, bytes: &[u8]) {
    const STEP: usize = 32;
    // SAFETY: each move lies within both, since it begins no later than a step before their end.
    unsafe {
        let Some(last) = bytes.len().checked_sub(STEP) else {
            let _ = ends::<16>(to, bytes) || ends::<8>(to, bytes);
            return;
        };
        let step = |at: usize| {
            to.add(at)
                .cast::<[u8; STEP]>()
                .write(bytes.as_ptr().add(at).cast::<[u8; STEP]>().read())
        };
        let mut at: usize = 0;
        while at < last {
            step(at);
            at += STEP;
            // Hides the count of turns. The compiler would unroll the loop, or make a call of it.
            asm!("/* {} */", inout(reg) at, options(pure, nomem, nostack, preserves_flags));
        }
        step(last);
    }
}
