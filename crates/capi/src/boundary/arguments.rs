//! Checks on what a caller passes.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{ptr, slice};

use super::m5d_code::*;
use super::{Failure, Result};

/// The argument, or else an early return with a failure that names it.
macro_rules! need {
    ($argument:ident) => {
        $argument.ok_or($crate::boundary::Failure::Null(stringify!($argument)))?
    };
}

/// As `need`, on a hot path that returns a code.
macro_rules! need_quickly {
    ($argument:ident) => {
        match $argument {
            Some(present) => present,
            None => return $crate::boundary::null(&stringify!($argument)),
        }
    };
}

/// # Safety
/// `start` is null or a string that ends in a zero and lasts for `'a`.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &'static str) -> Result<&'a str> {
    if start.is_null() {
        return Err(Failure::Null(name));
    }
    // SAFETY: passed on from the caller.
    let text = unsafe { CStr::from_ptr(start) };
    text.to_str()
        .map_err(|_| Failure::invalid(format!("`{name}` is {text:?}, which is not UTF-8")))
}

/// An empty one may be null.
///
/// # Safety
/// `start` is null, or has `count` values that last for `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(
    start: *const T,
    count: usize,
    name: &'static str,
) -> Result<&'a [T]> {
    if count == 0 {
        Ok(&[])
    } else if start.is_null() {
        Err(Failure::Null(name))
    } else if count > i32::MAX as usize {
        Err(too_long(name, count))
    } else {
        // SAFETY: passed on from the caller.
        Ok(unsafe { slice::from_raw_parts(start, count) })
    }
}

#[cold]
fn too_long(name: &str, count: usize) -> Failure {
    let message = format!(
        "the length of `{name}` is {count}, past the limit of {}",
        i32::MAX
    );
    Failure::new(M5D_E_LIMIT, message)
}

/// Copies `bytes` into the caller's `buffer`, and gives their length.
///
/// # Safety
/// `buffer` is null, or has room for `capacity` bytes.
pub(crate) unsafe fn copy_out(bytes: &[u8], buffer: *mut c_void, capacity: usize) -> Result<c_int> {
    if buffer.is_null() {
        return Err(Failure::Null("buffer"));
    } else if bytes.len() > capacity {
        let message = format!(
            "the buffer has {capacity} bytes, and {} are needed",
            bytes.len()
        );
        return Err(Failure::new(M5D_E_LIMIT, message));
    }
    // SAFETY: the bytes fit, and are the library's own.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.cast(), bytes.len()) };
    narrow(bytes.len(), "the length")
}

/// `value` in a narrower type, which it must fit.
pub(crate) fn narrow<Narrow: TryFrom<Wide>, Wide: Copy + std::fmt::Display>(
    value: Wide,
    name: &str,
) -> Result<Narrow> {
    Narrow::try_from(value).map_err(|_| {
        Failure::new(
            M5D_E_LIMIT,
            format!("{name} is {value}, which is out of its range"),
        )
    })
}

/// Refuses the bits of `flags` that are not `known`.
#[inline(always)]
pub(crate) fn check_flags<F: Into<u64>>(flags: F, known: F, name: &'static str) -> Result<()> {
    #[cold]
    fn unknown(name: &str, bits: u64) -> Failure {
        Failure::invalid(format!(
            "`{name}` has the bits {bits:#x}, which this call does not take"
        ))
    }
    match flags.into() & !known.into() {
        0 => Ok(()),
        bits => Err(unknown(name, bits)),
    }
}
