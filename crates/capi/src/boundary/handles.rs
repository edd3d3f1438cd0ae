//! The making and ending of handles. Most are boxes. Those that queues hold on to are counted.

use std::ffi::c_int;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::{Failure, Result, call};

/// A call that sets `out` to the handle that `make` gives, or to null.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    make: impl FnOnce() -> Result<*mut T>,
) -> c_int {
    call(|| {
        let out = need!(out).write(ptr::null_mut());
        *out = make()?;
        Ok(())
    })
}

/// A call that drops `handle`, which the caller knows as `name`.
pub(crate) fn release<Owner>(handle: Option<Owner>, name: &'static str) -> c_int {
    call(|| handle.map(drop).ok_or(Failure::Null(name)))
}

/// A handle that C owns until it is released as a box.
pub(crate) fn handle<T>(value: T) -> Result<*mut T> {
    Ok(Box::into_raw(Box::new(value)))
}

/// A handle that holds one count, until C gives it back.
pub(crate) fn lend<T>(counted: Rc<T>) -> Result<*mut T> {
    Ok(Rc::into_raw(counted).cast_mut())
}

/// The address that [`lend`] gives, without a count.
pub(crate) fn address_of<T>(counted: &Rc<T>) -> NonNull<T> {
    // SAFETY: it is an allocation's.
    unsafe { NonNull::new_unchecked(Rc::as_ptr(counted).cast_mut()) }
}

/// The count that `handle` held.
///
/// # Safety
/// It is null or from [`lend`], and is not used again.
pub(crate) unsafe fn take_back<T>(handle: *const T) -> Option<Rc<T>> {
    // SAFETY: passed on from the caller.
    (!handle.is_null()).then(|| unsafe { Rc::from_raw(handle) })
}

/// Another count on `handle`.
///
/// # Safety
/// It is null or points into a live `Rc`.
pub(crate) unsafe fn share<T>(handle: *const T) -> Option<Rc<T>> {
    // SAFETY: passed on from the caller, whose count is left as it was.
    unsafe { take_back(handle) }.map(|counted| Rc::clone(&ManuallyDrop::new(counted)))
}
