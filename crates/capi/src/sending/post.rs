//! The posting functions.

use std::ffi::{c_int, c_void};
use std::hint::assert_unchecked;
use std::slice;

use mlx5_direct::{FramePayload, Request, Sge, op};

use super::ways::*;
use super::{AnySender, on_any, wrong_transport};
use crate::boundary::{Failure, Result, array, call, guard};
use crate::destination::m5d_destination;
use crate::qp::m5d_qp;
use crate::receive::show_receives;
use crate::region::{Room, list, m5d_remote, m5d_sge};

#[inline(always)]
pub(super) fn frame<P: FramePayload>(payload: P, flags: u64) -> Request<op::Frame, P> {
    match flags & CHECKSUMS {
        0 => Request::frame(payload),
        _ => Request::frame(payload).checksums(),
    }
}

/// Sends `piece` to one of the peer's receives, on a reliable or unreliable queue pair.
///
/// Like every post it takes the `id` for its completion and `flags` of m5d_post_flag, and returns
/// M5D_OK or the reason for a refusal, which leaves the queue usable. Its memory stays as it is until
/// this or a later request of the queue pair has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_send(
    qp: Option<&mut m5d_qp>,
    piece: m5d_sge,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Reliable | Unreliable, (piece: m5d_sge), id, flags in OF_MESSAGES,
        => with_immediate(Request::send(Sge::from(piece)), flags))
}

/// As m5d_send, for up to max_inline bytes of any memory, which are copied before it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_send_inline(
    qp: Option<&mut m5d_qp>,
    data: *const c_void,
    length: usize,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Reliable | Unreliable, (data: *const c_void, length: usize), id, flags in OF_MESSAGES,
        inline(data, length) as bytes in messages,
        => with_immediate(Request::send(bytes), flags))
}

/// As m5d_send, for one message from up to max_gather pieces.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_send_list(
    qp: Option<&mut m5d_qp>,
    pieces: *const m5d_sge,
    count: usize,
    id: u64,
    flags: u64,
) -> c_int {
    post_list!(qp: Reliable | Unreliable, (pieces, count), id, flags in OF_MESSAGES,
        => with_immediate(Request::send(pieces), flags))
}

/// Writes `piece` to the peer's memory, on a reliable or unreliable queue pair. With M5D_IMMEDIATE it
/// also takes one of the peer's receives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_write(
    qp: Option<&mut m5d_qp>,
    piece: m5d_sge,
    remote: m5d_remote,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Reliable | Unreliable, (piece: m5d_sge, remote: m5d_remote), id, flags in OF_MESSAGES,
        => with_immediate(Request::write(Sge::from(piece), remote.into()), flags))
}

/// As m5d_write, for up to max_inline bytes of any memory, which are copied before it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_write_inline(
    qp: Option<&mut m5d_qp>,
    data: *const c_void,
    length: usize,
    remote: m5d_remote,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Reliable | Unreliable, (data: *const c_void, length: usize, remote: m5d_remote), id, flags in OF_MESSAGES,
        inline(data, length) as bytes in messages,
        => with_immediate(Request::write(bytes, remote.into()), flags))
}

/// As m5d_write, from up to max_gather pieces.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_write_list(
    qp: Option<&mut m5d_qp>,
    pieces: *const m5d_sge,
    count: usize,
    remote: m5d_remote,
    id: u64,
    flags: u64,
) -> c_int {
    post_list!(qp: Reliable | Unreliable, (pieces, count, remote: m5d_remote), id, flags in OF_MESSAGES,
        => with_immediate(Request::write(pieces, remote.into()), flags))
}

/// Fills `piece` from the peer's memory, on a reliable queue pair.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_read(
    qp: Option<&mut m5d_qp>,
    piece: m5d_sge,
    remote: m5d_remote,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Reliable, (piece: m5d_sge, remote: m5d_remote), id, flags in OF_READS,
        => Request::read(Sge::from(piece), remote.into()))
}

/// As m5d_read, into up to max_gather pieces.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_read_list(
    qp: Option<&mut m5d_qp>,
    pieces: *const m5d_sge,
    count: usize,
    remote: m5d_remote,
    id: u64,
    flags: u64,
) -> c_int {
    post_list!(qp: Reliable, (pieces, count, remote: m5d_remote), id, flags in OF_READS,
        => Request::read(pieces, remote.into()))
}

/// Adds `addend` to the aligned 64-bit word at `remote`, on a reliable queue pair, and puts its old
/// value in the 8 bytes of `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_fetch_add(
    qp: Option<&mut m5d_qp>,
    result: m5d_sge,
    remote: m5d_remote,
    addend: u64,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Reliable, (result: m5d_sge, remote: m5d_remote, addend: u64), id, flags in OF_READS,
        => Request::fetch_add(Sge::from(result), remote.into(), addend))
}

/// As m5d_fetch_add, but sets the word to `desired` if it is `expected`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_compare_swap(
    qp: Option<&mut m5d_qp>,
    result: m5d_sge,
    remote: m5d_remote,
    expected: u64,
    desired: u64,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Reliable, (result: m5d_sge, remote: m5d_remote, expected: u64, desired: u64), id, flags in OF_READS,
        => Request::compare_swap(Sge::from(result), remote.into(), expected, desired))
}

/// As m5d_send, on a datagram queue pair.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_send_to(
    qp: Option<&mut m5d_qp>,
    destination: Option<&m5d_destination>,
    piece: m5d_sge,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Datagram, (destination: Option<&m5d_destination>, piece: m5d_sge), id, flags in OF_MESSAGES,
        need destination,
        => with_immediate(Request::send(Sge::from(piece)).to(&destination.destination), flags))
}

/// As m5d_send_inline, on a datagram queue pair.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_send_inline_to(
    qp: Option<&mut m5d_qp>,
    destination: Option<&m5d_destination>,
    data: *const c_void,
    length: usize,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Datagram, (destination: Option<&m5d_destination>, data: *const c_void, length: usize), id, flags in OF_MESSAGES,
        need destination, inline(data, length) as bytes in datagrams,
        => with_immediate(Request::send(bytes).to(&destination.destination), flags))
}

/// Sends a frame of 18 bytes or more, from its destination's MAC address on, on an Ethernet queue
/// pair. The device pads it and adds the CRC. The CPU reads its first bytes at the piece's address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_send_frame(
    qp: Option<&mut m5d_qp>,
    piece: m5d_sge,
    id: u64,
    flags: u64,
) -> c_int {
    if piece.address == 0 && qp.is_some() {
        return ring_and_remember(need_quickly!(qp), Failure::Null("piece.address"));
    }
    post!(qp: Ethernet, (piece: m5d_sge), id, flags in OF_FRAMES, => frame(Sge::from(piece), flags))
}

/// As m5d_send_frame, for up to max_inline bytes of any memory, which are copied before it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_send_frame_inline(
    qp: Option<&mut m5d_qp>,
    data: *const c_void,
    length: usize,
    id: u64,
    flags: u64,
) -> c_int {
    post!(qp: Ethernet, (data: *const c_void, length: usize), id, flags in OF_FRAMES,
        inline(data, length) as bytes in frames,
        => frame(bytes, flags))
}

/// Posts a marker whose completion, with `id`, tells that all earlier requests have finished.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_flush(qp: Option<&mut m5d_qp>, id: u64) -> c_int {
    call(|| {
        Ok(on_any!(&mut need!(qp).sender, |sender| sender
            .settled()
            .flush(id))?)
    })
}

/// Starts the requests, and shows the device the receives, that were posted with M5D_MORE.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_qp_ring(qp: Option<&mut m5d_qp>) -> c_int {
    call(|| {
        let qp = need!(qp);
        qp.sender.ring();
        show_receives(qp);
        Ok(())
    })
}
