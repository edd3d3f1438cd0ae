//! From a call's flags and its queue pair's state to the shortest code that serves them.
//!
//! A Rust caller's request is inlined, so its constants fold away. A C caller's arrive in registers.
//! So each posting function has short ways, compiled for one set of flags and one range of lengths, and
//! only chooses among them. They make no call, and so need no stack frame; what they cannot do they
//! leave to the general way. All have one signature and cannot unwind, so going on is a jump.

use std::ffi::c_int;

use mlx5_direct::Request;
use mlx5_direct::op::Message;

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
pub(super) const SIGNALED: u64 = m5d_post_flag::M5D_SIGNALED as u64;
pub(super) const FENCE: u64 = m5d_post_flag::M5D_FENCE as u64;
pub(super) const IMMEDIATE_VALUE: u64 = u64::MAX << 32;

/// The flags that each kind of request takes, beside `MORE`.
pub(super) const OF_MESSAGES: u64 = SIGNALED | FENCE | SOLICITED | HAS_IMMEDIATE;
pub(super) const OF_READS: u64 = SIGNALED | FENCE;
pub(super) const OF_FRAMES: u64 = SIGNALED | CHECKSUMS;

/// In place of a short way's flags: any but `MORE`, which are looked at when it runs.
pub(super) const ANY_FLAGS: u64 = u64::MAX;

/// Longer inline data has one way for all lengths.
const LONGEST_APART: usize = 64;

/// For each length, the last of `ways` whose range has it, or else `any`.
pub(super) const fn by_length<Way: Copy>(
    any: Way,
    ways: &[(usize, usize, Way)],
) -> [Way; LONGEST_APART + 1] {
    let (mut table, mut index) = ([any; LONGEST_APART + 1], 0);
    while index < ways.len() {
        let (mut length, most, way) = ways[index];
        while length <= most {
            table[length] = way;
            length += 1;
        }
        index += 1;
    }
    table
}

#[inline(always)]
pub(super) fn unknown_post_flags(flags: u64, known: u64) -> u64 {
    match flags & known & HAS_IMMEDIATE {
        0 => flags & !known,
        _ => flags & !(known | IMMEDIATE_VALUE),
    }
}

#[inline(always)]
pub(super) fn check_post_flags(flags: u64, known: u64) -> Result<()> {
    check_flags(unknown_post_flags(flags, known), 0, "flags")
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

/// As `post`, for a list. One of a few pieces has a short way on a reliable queue pair.
macro_rules! post_list {
    (
        $qp:ident: $($transport:ident)|+, ($pieces:ident, $count:ident $(, $name:ident: $type:ty)?),
        $id:ident, $flags:ident in $known:expr, => $request:expr
    ) => {{
        #[inline(never)]
        unsafe extern "C" fn general(
            $qp: &mut m5d_qp, $pieces: *const m5d_sge, $count: usize, $($name: $type,)? $id: u64, $flags: u64,
        ) -> c_int {
            post_generally!($qp: $($transport)|+, $id, $flags in $known,
                let room = &mut Room::new();
                // SAFETY: the header's contract.
                let $pieces = unsafe { list(room, $pieces, $count) }?;
                => $request)
        }

        /// # Safety
        /// There are `COUNT` pieces.
        #[inline(never)]
        unsafe extern "C" fn short<const COUNT: usize>(
            $qp: &mut m5d_qp, $pieces: *const m5d_sge, $count: usize, $($name: $type,)? $id: u64, $flags: u64,
        ) -> c_int {
            // SAFETY: the header's contract, and this function's.
            unsafe {
                if let AnySender::Reliable(sender) = &mut $qp.sender
                    && !$pieces.is_null()
                    && unknown_post_flags($flags, $known | MORE) == 0
                {
                    let $pieces = &$pieces.cast::<[m5d_sge; COUNT]>().read().map(Sge::from);
                    if sender.try_post(marked($request, $id, $flags & $known), false, $flags & MORE != 0) {
                        return 0;
                    }
                }
                general($qp, $pieces, $count, $($name,)? $id, $flags)
            }
        }

        let way = match $count {
            1 => short::<1>,
            2 => short::<2>,
            3 => short::<3>,
            _ => general,
        };
        // SAFETY: each way has the count that it is for.
        unsafe { way(need_quickly!($qp), $pieces, $count, $($name,)? $id, $flags) }
    }};
}

/// The table of `$short`'s ways for inline data. What fills one segment has ways of its own, and so have
/// the usual sizes of a C struct. The way from 0 to 0 takes any length.
macro_rules! lengths {
    (messages: $($rest:tt)*) => {
        lengths!([1 3, 4 4, 5 7, 8 8, 9 11, 12 12, 16 16, 24 24, 32 32, 48 48, 64 64] $($rest)*)
    };
    (datagrams: $($rest:tt)*) => {
        lengths!([1 11, 12 12] $($rest)*)
    };
    (frames: $($rest:tt)*) => {
        lengths!([64 64] $($rest)*)
    };
    ([$($least:literal $most:literal),+] $short:ident<$flags:ident> as $way:ty) => {
        const { by_length($short::<$flags, 0, 0> as $way, &[$(($least, $most, $short::<$flags, $least, $most>)),+]) }
    };
}

/// The body of a posting function whose parameters are `qp`, those that are listed, `id` and `flags`.
///
/// The first transport is the usual one, and has the short ways. `need` unwraps a handle, and `inline`
/// makes a slice of two parameters and names their table of `lengths`.
macro_rules! post {
    (
        $qp:ident: $usual:ident $(| $other:ident)*, ($($name:ident: $type:ty),*), $id:ident, $flags:ident in $known:expr,
        $(need $handle:ident,)? $(inline($data:ident, $length:ident) as $bytes:ident in $table:ident,)? => $request:expr
    ) => {{
        type Way = unsafe extern "C" fn(&mut m5d_qp, $($type,)* u64, u64) -> c_int;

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

        /// # Safety
        /// But for checksums, the flags are `FLAGS`. Unless `MOST` is 0, inline data has from `LEAST` to `MOST` bytes.
        #[inline(never)]
        unsafe extern "C" fn short<const FLAGS: u64, const LEAST: usize, const MOST: usize>(
            $qp: &mut m5d_qp, $($name: $type,)* $id: u64, $flags: u64,
        ) -> c_int {
            // SAFETY: the header's contract, and this function's.
            unsafe {
                if let AnySender::$usual(sender) = &mut $qp.sender
                    $(&& let Some($handle) = $handle)?
                    $(&& !$data.is_null() && (MOST != 0 || $length <= u16::MAX.into()))?
                {
                    let $flags = if FLAGS == ANY_FLAGS { $flags & ($known | IMMEDIATE_VALUE) } else { FLAGS | $flags & $known & CHECKSUMS };
                    let _is_long = false;
                    $(
                        let _is_long = MOST == 0;
                        assert_unchecked(_is_long || LEAST <= $length && $length <= MOST);
                        let $bytes: &[u8] = slice::from_raw_parts($data.cast(), if LEAST == MOST && !_is_long { MOST } else { $length });
                    )?
                    if sender.try_post(marked($request, $id, $flags), _is_long, $flags & MORE != 0) {
                        return 0;
                    }
                }
                general($qp, $($name,)* $id, $flags)
            }
        }

        #[inline(always)]
        unsafe fn with_flags<const FLAGS: u64>($qp: &mut m5d_qp, $($name: $type,)* $id: u64, $flags: u64) -> c_int {
            let _way: Way = short::<FLAGS, 0, 0>;
            $(let _way: Way = (&lengths!($table: short<FLAGS> as Way)).get($length).map_or(_way, |&way| way);)?
            // SAFETY: passed on from the caller; the table has each length's way.
            unsafe { _way($qp, $($name,)* $id, $flags) }
        }

        let $qp = need_quickly!($qp);
        // SAFETY: each way has the flags that it is for.
        unsafe {
            if $flags & !(MORE | SIGNALED | $known & CHECKSUMS) == 0 {
                // Bit by bit, so that this stays two branches and does not become another table.
                match ($flags & MORE != 0, $flags & SIGNALED != 0) {
                    (false, false) => with_flags::<0>($qp, $($name,)* $id, $flags),
                    (false, true) => with_flags::<SIGNALED>($qp, $($name,)* $id, $flags),
                    (true, false) => with_flags::<MORE>($qp, $($name,)* $id, $flags),
                    (true, true) => with_flags::<{ MORE | SIGNALED }>($qp, $($name,)* $id, $flags),
                }
            } else if $known & FENCE != 0 && unknown_post_flags($flags, $known) == 0 {
                with_flags::<ANY_FLAGS>($qp, $($name,)* $id, $flags)
            } else {
                general($qp, $($name,)* $id, $flags)
            }
        }
    }};
}
