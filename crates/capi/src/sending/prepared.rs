//! Requests that are built ahead of time, then patched and fired.
//!
//! The engine's have their length in their type. A C caller's takes the shortest type that fills as
//! many 64-byte blocks of WQE as it needs, and is shortened within the last.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use mlx5_direct::{Destination, PostError, Prepared, RemoteAddress, Request, op};

use super::post::frame;
use super::ways::*;
use super::{AnySender, on_any, wrong_transport};
use crate::boundary::m5d_code::M5D_E_LIMIT;
use crate::boundary::{
    Failure, Result, array, call, create, guard, handle, pointer, refused, release,
};
use crate::destination::m5d_destination;
use crate::qp::m5d_qp;
use crate::region::m5d_remote;

/// A send, write or frame of inline bytes whose WQE is already encoded. It belongs to no queue pair
/// and takes no room in one, so any number can be ready, and each can be fired any number of times.
pub struct m5d_prepared {
    request: Box<dyn Ready>,
    /// The length that it was prepared with.
    longest: usize,
}

trait Ready {
    /// It cannot unwind, so that `m5d_fire` can jump to it.
    extern "C" fn fire(&self, qp: &mut m5d_qp) -> c_int;

    fn bytes(&mut self) -> &mut [u8];

    fn shorten(&mut self, length: usize) -> Result<()>;

    fn rename(&mut self, id: u64);

    fn aim(&mut self, _: RemoteAddress) -> Result<()> {
        Err(Failure::invalid(
            "only a prepared write has a remote address",
        ))
    }
}

#[inline(always)]
fn code_of(outcome: std::result::Result<(), PostError>) -> c_int {
    outcome.map_or_else(|error| refused(error), |()| 0)
}

macro_rules! ready {
    ($op:ty, $destination:ty, $usual:ident $(| $other:ident)* $(, $aim:item)?) => {
        impl<const N: usize> Ready for Prepared<$op, N, $destination> {
            extern "C" fn fire(&self, qp: &mut m5d_qp) -> c_int {
                #[inline(never)]
                extern "C" fn general<const N: usize>(request: &Prepared<$op, N, $destination>, qp: &mut m5d_qp) -> c_int {
                    guard(|| match &mut qp.sender {
                        AnySender::$usual(sender) => code_of(sender.settled().fire(request)),
                        $(AnySender::$other(sender) => code_of(match sender.take_trigger() {
                            Some(trigger) => trigger.fire(request),
                            nothing => {
                                drop(nothing);
                                sender.settled().fire(request)
                            }
                        }),)*
                        _ => ring_and_remember(qp, wrong_transport()),
                    })
                }

                if let AnySender::$usual(sender) = &mut qp.sender {
                    if let Some(trigger) = sender.take_trigger() {
                        return guard(#[inline(always)] || code_of(trigger.fire(self)));
                    }
                    if sender.is_idle() {
                        return guard(#[inline(always)] || code_of(sender.apart_from_sends().fire(self)));
                    }
                }
                general(self, qp)
            }

            fn bytes(&mut self) -> &mut [u8] {
                self.payload_mut()
            }

            fn shorten(&mut self, length: usize) -> Result<()> {
                Ok(self.set_len(length)?)
            }

            fn rename(&mut self, id: u64) {
                self.set_id(id);
            }

            $($aim)?
        }
    };
}

ready!(op::Send, (), Reliable | Unreliable);
ready!(op::Send, Destination, Datagram);
ready!(op::Frame, (), Ethernet);
ready!(
    op::Write,
    (),
    Reliable | Unreliable,
    fn aim(&mut self, remote: RemoteAddress) -> Result<()> {
        self.set_remote(remote);
        Ok(())
    }
);

fn check_length(length: usize, longest: usize) -> Result<()> {
    match length {
        0 => Err(Failure::invalid(
            "a prepared request needs at least one byte",
        )),
        _ if length > longest => Err(Failure::new(
            M5D_E_LIMIT,
            format!("`length` is {length}, past this prepared request's limit of {longest}"),
        )),
        _ => Ok(()),
    }
}

/// Prepares `$request` over `$zeros` of the first of the lengths that holds `$bytes`.
macro_rules! prepare {
    ($bytes:ident in [$($length:literal),+], |$zeros:ident| $request:expr) => {{
        check_length($bytes.len(), [$($length),+].into_iter().max().unwrap_or(0))?;
        let mut request: Box<dyn Ready> = $(if $bytes.len() <= $length {
            let $zeros: &[u8; $length] = &[0; $length];
            Box::new($request.prepare())
        } else)+ {
            unreachable!("the length has been checked")
        };
        request.bytes()[..$bytes.len()].copy_from_slice($bytes);
        request.shorten($bytes.len())?;
        handle(m5d_prepared { request, longest: $bytes.len() })
    }};
}

/// # Safety
/// `data` is null, or has `length` bytes.
unsafe fn checked<'a>(
    data: *const c_void,
    length: usize,
    flags: u64,
    known: u64,
) -> Result<&'a [u8]> {
    // SAFETY: passed on from the caller.
    let bytes = unsafe { array(data.cast(), length, "data") }?;
    check_post_flags(flags, known).map(|()| bytes)
}

/// Prepares an m5d_send_inline of 1 to 236 bytes, which is the most that goes out with its doorbell.
/// It takes that call's flags but for M5D_MORE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_prepare_send(
    data: *const c_void,
    length: usize,
    id: u64,
    flags: u64,
    out: Option<&mut MaybeUninit<*mut m5d_prepared>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let bytes = unsafe { checked(data, length, flags, OF_MESSAGES) }?;
        prepare!(bytes in [44, 108, 172, 236], |zeros| marked(with_immediate(Request::send(zeros), flags), id, flags))
    })
}

/// Prepares an m5d_write_inline of 1 to 220 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_prepare_write(
    data: *const c_void,
    length: usize,
    remote: m5d_remote,
    id: u64,
    flags: u64,
    out: Option<&mut MaybeUninit<*mut m5d_prepared>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let bytes = unsafe { checked(data, length, flags, OF_MESSAGES) }?;
        prepare!(bytes in [28, 92, 156, 220], |zeros| {
            marked(with_immediate(Request::write(zeros, remote.into()), flags), id, flags)
        })
    })
}

/// Prepares an m5d_send_inline_to of 1 to 188 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_prepare_send_to(
    destination: Option<&m5d_destination>,
    data: *const c_void,
    length: usize,
    id: u64,
    flags: u64,
    out: Option<&mut MaybeUninit<*mut m5d_prepared>>,
) -> c_int {
    create(out, || {
        let destination = &need!(destination).destination;
        // SAFETY: the header's contract.
        let bytes = unsafe { checked(data, length, flags, OF_MESSAGES) }?;
        prepare!(bytes in [60, 124, 188], |zeros| {
            marked(with_immediate(Request::send(zeros).to(destination), flags), id, flags)
        })
    })
}

/// Prepares an m5d_send_frame_inline of up to 226 bytes. With M5D_CHECKSUMS it leaves with valid
/// checksums, however it is patched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_prepare_frame(
    data: *const c_void,
    length: usize,
    id: u64,
    flags: u64,
    out: Option<&mut MaybeUninit<*mut m5d_prepared>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let bytes = unsafe { checked(data, length, flags, OF_FRAMES) }?;
        prepare!(bytes in [34, 98, 162, 226], |zeros| marked(frame(zeros, flags), id, flags))
    })
}

/// The bytes that it carries, to be patched in place, or NULL on failure. The pointer lasts until the
/// request is released, and is not aligned. Firing copies the bytes, so they are free at once.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_prepared_data(prepared: Option<&mut m5d_prepared>) -> *mut c_void {
    pointer(|| Ok(need!(prepared).request.bytes().as_mut_ptr().cast()))
}

/// Has it carry only its first `length` bytes, from 1 to the length that it was prepared with. One that
/// makes its WQE a whole 64-byte block shorter is fired as an ordinary post.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_prepared_set_length(
    prepared: Option<&mut m5d_prepared>,
    length: usize,
) -> c_int {
    call(|| {
        let prepared = need!(prepared);
        check_length(length, prepared.longest)?;
        prepared.request.shorten(length)
    })
}

/// Changes the number that its completions carry.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_prepared_set_id(prepared: Option<&mut m5d_prepared>, id: u64) -> c_int {
    call(|| {
        need!(prepared).request.rename(id);
        Ok(())
    })
}

/// Changes where a prepared write goes.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_prepared_set_remote(
    prepared: Option<&mut m5d_prepared>,
    remote: m5d_remote,
) -> c_int {
    call(|| need!(prepared).request.aim(remote.into()))
}

/// Frees it. What has been fired still goes.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_prepared_release(prepared: Option<Box<m5d_prepared>>) -> c_int {
    release(prepared, "prepared")
}

/// Does now the part of the next m5d_fire that does not depend on the request: finding room, and
/// working out the slot and the doorbell. Call it while there is nothing to do. Polls and receives go
/// on meanwhile; any other post undoes it.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_qp_set_trigger(qp: Option<&mut m5d_qp>) -> c_int {
    call(|| Ok(on_any!(&mut need!(qp).sender, |sender| sender.set_trigger())?))
}

/// Posts `prepared` as it stands now, and rings its doorbell. It needs no trigger, but is quicker with one.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_fire(qp: Option<&mut m5d_qp>, prepared: Option<&m5d_prepared>) -> c_int {
    need_quickly!(prepared).request.fire(need_quickly!(qp))
}
