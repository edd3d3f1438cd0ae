//! Structs that begin with their size, so that later versions can add to their end.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use super::m5d_code::*;
use super::{Failure, Result};

/// Far more than any struct will have; a larger size is memory that nobody set.
const LARGEST: usize = 4096;

/// # Safety
/// It is `repr(C)` without padding, begins with a `u32` for its size, and takes any bytes as a value.
pub(crate) unsafe trait Growable: Sized {}

/// # Safety
/// `start` is null, or begins with a size.
unsafe fn stated_size<T: Growable>(start: *const T, name: &'static str) -> Result<usize> {
    // SAFETY: passed on from the caller.
    let size = *unsafe { start.cast::<u32>().as_ref() }.ok_or(Failure::Null(name))? as usize;
    // No field is then cut in two.
    match (1..=LARGEST).contains(&size) && size.is_multiple_of(align_of::<T>()) {
        true => Ok(size),
        false => Err(Failure::invalid(format!(
            "`{name}->size` is {size}; set it to the struct's sizeof"
        ))),
    }
}

/// The caller's struct, with zeros for what it lacks, or for all of it if it is null. What a newer
/// caller has beyond it must be zero.
///
/// # Safety
/// `start` is null, or as long as its size says.
pub(crate) unsafe fn read_options<T: Growable>(start: *const T, name: &'static str) -> Result<T> {
    let mut options = MaybeUninit::<T>::zeroed();
    // SAFETY: the copy stays within both sizes, and any bytes make a `T`.
    unsafe {
        if !start.is_null() {
            let theirs: &[u8] = slice::from_raw_parts(start.cast(), stated_size(start, name)?);
            let (known, beyond) = theirs.split_at(theirs.len().min(size_of::<T>()));
            if let Some(offset) = beyond.iter().position(|&byte| byte != 0) {
                let at = known.len() + offset;
                let message =
                    format!("`{name}` sets a field at byte {at}, which needs a newer library");
                return Err(Failure::new(M5D_E_UNSUPPORTED, message));
            }
            ptr::copy_nonoverlapping(known.as_ptr(), options.as_mut_ptr().cast(), known.len());
        }
        Ok(options.assume_init())
    }
}

/// Fills as much of the caller's `info` as both know, zeroes the rest, and leaves its size alone.
///
/// # Safety
/// `info` is null, or as long as its size says.
pub(crate) unsafe fn write_info<T: Growable>(
    info: *mut T,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    // SAFETY: every write stays within the stated size.
    unsafe {
        let size = stated_size(info, "info")?;
        let value = make()?;
        ptr::write_bytes(info.cast::<u8>(), 0, size);
        ptr::copy_nonoverlapping(
            (&raw const value).cast::<u8>(),
            info.cast(),
            size.min(size_of::<T>()),
        );
        info.cast::<u32>().write(size as u32);
    }
    Ok(())
}
