//! From a call's flags and its queue pair's state to the shortest code that serves them.
//!
//! A Rust caller's request is inlined, so its constants fold away. A C caller's arrive in registers.
//! So each posting function is compiled once for each usual case, and only chooses among them. All
//! have its signature and cannot unwind, which makes that choice a jump.

use std::ffi::c_int;

use mlx5_direct::op::Message;
use mlx5_direct::{PostError, Request};

use crate::boundary::{Failure, Result, check_flags, remember};
use crate::qp::m5d_qp;

/// The bits of a post's `flags`. M5D_IMMEDIATE gives the others.
#[repr(C)]
pub enum m5d_post_flag {
    /// More requests follow, so leave the doorbell to them. The next post without this bit rings it
    /// once for them all, and so do m5d_qp_ring and a post that is refused.
    M5D_MORE = 1,
    /// Wakes a peer that sleeps for solicited completions only.
    M5D_SOLICITED = 2,
    /// Of a frame: has the device fill in the IPv4 header's checksum, and that of UDP or TCP.
    M5D_CHECKSUMS = 4,
    /// Asks for a completion when it succeeds. A failure always yields one.
    M5D_SIGNALED = 8,
    /// The upper 32 bits are immediate data. Write M5D_IMMEDIATE(value).
    M5D_HAS_IMMEDIATE = 16,
    /// Holds it back until the earlier reads and atomics of its queue pair have finished.
    M5D_FENCE = 128,
}

pub(crate) const MORE: u64 = m5d_post_flag::M5D_MORE as u64;
pub(super) const CHECKSUMS: u64 = m5d_post_flag::M5D_CHECKSUMS as u64;
pub(super) const HAS_IMMEDIATE: u64 = m5d_post_flag::M5D_HAS_IMMEDIATE as u64;
const SOLICITED: u64 = m5d_post_flag::M5D_SOLICITED as u64;
const SIGNALED: u64 = m5d_post_flag::M5D_SIGNALED as u64;
const FENCE: u64 = m5d_post_flag::M5D_FENCE as u64;
pub(super) const IMMEDIATE_VALUE: u64 = u64::MAX << 32;

/// The flags that each kind of request takes, beside `MORE`.
pub(super) const OF_MESSAGES: u64 = SIGNALED | FENCE | SOLICITED | HAS_IMMEDIATE;
pub(super) const OF_READS: u64 = SIGNALED | FENCE;
pub(super) const OF_FRAMES: u64 = SIGNALED | CHECKSUMS;

/// Nothing is open, and the request rings its own doorbell.
pub(super) const ALONE: u8 = 0;
/// The same, with immediate data.
pub(super) const ALONE_WITH_IMMEDIATE: u8 = 1;
/// A batch is open, and stays so.
pub(super) const BATCHED: u8 = 2;

/// Refuses the `flags` that are not `known`.
#[inline(always)]
pub(super) fn check_post_flags(flags: u64, known: u64) -> Result<()> {
    let value = if flags & known & HAS_IMMEDIATE != 0 {
        IMMEDIATE_VALUE
    } else {
        0
    };
    check_flags(flags, known | value, "flags")
}

/// The bits that the control segment has in the same places, so that this folds to a mask.
#[inline(always)]
pub(super) fn marked<O, P, D>(
    mut request: Request<O, P, D>,
    id: u64,
    flags: u64,
) -> Request<O, P, D> {
    if flags & SOLICITED != 0 {
        request = request.solicited();
    }
    if flags & SIGNALED != 0 {
        request = request.signaled();
    }
    if flags & FENCE != 0 {
        request = request.fence();
    }
    request.id(id)
}

#[inline(always)]
pub(super) fn with_immediate<O: Message, P, D>(
    request: Request<O, P, D>,
    flags: u64,
) -> Request<O, P, D> {
    match flags & HAS_IMMEDIATE {
        0 => request,
        _ => request.immediate((flags >> 32) as u32),
    }
}

/// Rings for what came before a refused post: nothing would ever make room otherwise.
#[cold]
#[inline(never)]
pub(super) fn ring_and_remember(qp: &mut m5d_qp, failure: Failure) -> c_int {
    qp.sender.ring();
    remember(failure)
}

#[cold]
#[inline(never)]
pub(super) fn ring_and_refuse(qp: &mut m5d_qp, error: PostError) -> c_int {
    ring_and_remember(qp, error.into())
}

/// Posts `$request` in the general way, on a queue pair of any of the transports.
macro_rules! post_generally {
    ($qp:ident: $($transport:ident)|+, $id:ident, $flags:ident in $known:expr, $(let $local:ident = $value:expr;)* => $request:expr) => {
        guard(|| {
            let mut attempt = || -> Result<()> {
                check_post_flags($flags, $known | MORE)?;
                $(let $local = $value;)*
                let request = marked($request, $id, $flags & $known);
                match &mut $qp.sender {
                    // SAFETY: the header's contract.
                    $(AnySender::$transport(sender) => Ok(unsafe { sender.post(request, $flags & MORE != 0) }?),)+
                    _ => Err(wrong_transport()),
                }
            };
            match attempt() {
                Ok(()) => 0,
                Err(failure) => ring_and_remember($qp, failure),
            }
        })
    };
}

/// The body of a posting function whose parameters are `qp`, those that are listed, `id` and `flags`.
///
/// The first transport is the usual one, and has the short ways. `inline(data, length) as bytes` makes
/// a slice of two of the parameters; the short ways are then also compiled for each length up to 64 that
/// is a multiple of 4, as those of C structs are.
macro_rules! post {
    (
        $qp:ident: $usual:ident $(| $other:ident)*, ($($name:ident: $type:ty),*), $id:ident, $flags:ident in $known:expr,
        $(need $handle:ident,)? $(inline($data:ident, $length:ident) as $bytes:ident,)? => $request:expr
    ) => {{
        const QUICK: u64 = $known & !HAS_IMMEDIATE;

        #[inline(never)]
        unsafe extern "C" fn general($qp: &mut m5d_qp, $($name: $type,)* $id: u64, $flags: u64) -> c_int {
            post_generally!(
                $qp: $usual $(| $other)*, $id, $flags in $known,
                $(let $handle = need!($handle);)?
                // SAFETY: the header's contract.
                $(let $bytes = unsafe { array($data.cast::<u8>(), $length, "data") }?;)?
                => $request
            )
        }

        /// `LENGTH` is that of the inline data, or zero for any.
        #[inline(never)]
        unsafe extern "C" fn short<const WAY: u8, const LENGTH: usize>(
            $qp: &mut m5d_qp, $($name: $type,)* $id: u64, $flags: u64,
        ) -> c_int {
            // SAFETY: the choice below has checked the transport, what is open and the pointers. The
            // header's contract covers the memory.
            guard(#[inline(always)] || unsafe {
                let AnySender::$usual(sender) = &mut $qp.sender else { unreachable_unchecked() };
                let $flags = match WAY {
                    ALONE_WITH_IMMEDIATE => $flags & (QUICK | IMMEDIATE_VALUE) | HAS_IMMEDIATE,
                    _ => $flags & QUICK,
                };
                $(let $handle = $handle.unwrap_unchecked();)?
                $(let $bytes: &[u8] = slice::from_raw_parts($data.cast(), if LENGTH == 0 { $length } else { LENGTH });)?
                let request = marked($request, $id, $flags);
                match WAY {
                    BATCHED => match sender.batch().unwrap_unchecked().post_raw(request) {
                        Ok(()) => 0,
                        Err(error) => ring_and_refuse($qp, error),
                    },
                    _ => sender.apart_from_sends().post_raw(request).map_or_else(|error| refused(error), |()| 0),
                }
            })
        }

        #[inline(always)]
        unsafe fn by_length<const WAY: u8>($qp: &mut m5d_qp, $($name: $type,)* $id: u64, $flags: u64) -> c_int {
            #[allow(unused_mut)]
            let mut way = short::<WAY, 0> as unsafe extern "C" fn(&mut m5d_qp, $($type,)* u64, u64) -> c_int;
            $(
                let fixed: &[_; 16] = &const { [
                    short::<WAY, 4>, short::<WAY, 8>, short::<WAY, 12>, short::<WAY, 16>,
                    short::<WAY, 20>, short::<WAY, 24>, short::<WAY, 28>, short::<WAY, 32>,
                    short::<WAY, 36>, short::<WAY, 40>, short::<WAY, 44>, short::<WAY, 48>,
                    short::<WAY, 52>, short::<WAY, 56>, short::<WAY, 60>, short::<WAY, 64>,
                ] };
                // The rotation sends any other length far past the end.
                match fixed.get($length.wrapping_sub(4).rotate_right(2)) {
                    Some(&exact) => way = exact,
                    None if $length > u16::MAX.into() => way = general,
                    None => {}
                }
            )?
            // SAFETY: passed on from the caller.
            unsafe { way($qp, $($name,)* $id, $flags) }
        }

        let $qp = need_quickly!($qp);
        // SAFETY: each way is taken only where its comment holds.
        unsafe {
            if let AnySender::$usual(sender) = &mut $qp.sender
                $(&& $handle.is_some())?
                $(&& !$data.is_null())?
            {
                if sender.is_idle() {
                    if $flags & !QUICK == 0 {
                        return by_length::<ALONE>($qp, $($name,)* $id, $flags);
                    } else if $known & HAS_IMMEDIATE != 0
                        && $flags & !(QUICK | IMMEDIATE_VALUE) == HAS_IMMEDIATE
                        $(&& $length <= u16::MAX.into())?
                    {
                        return short::<ALONE_WITH_IMMEDIATE, 0>($qp, $($name,)* $id, $flags);
                    }
                } else if sender.batch().is_some() && $flags & !QUICK == MORE {
                    return by_length::<BATCHED>($qp, $($name,)* $id, $flags);
                }
            }
            general($qp, $($name,)* $id, $flags)
        }
    }};
}
