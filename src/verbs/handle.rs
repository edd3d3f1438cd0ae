//! Ownership of a verbs object, and the two ways in which verbs reports failure.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::{fmt, io};

use crate::error::{Error, Result};

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// Who made a verbs object, and so who destroys it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Maker {
    Library,
    Program,
}

/// Owns a verbs object, and keeps alive what it needs: its parents, and any memory it covers.
///
/// If the object cannot be destroyed the device may still use all of that, so it is leaked.
pub struct Handle<T, Needs> {
    object: NonNull<T>,
    destroy: Destroy<T>,
    needs: ManuallyDrop<Needs>,
}

// SAFETY: libibverbs allows control calls on any object from any thread.
unsafe impl<T, Needs: Send> Send for Handle<T, Needs> {}
// SAFETY: as above; libibverbs locks what such calls share.
unsafe impl<T, Needs: Sync> Sync for Handle<T, Needs> {}

impl<T, Needs> Handle<T, Needs> {
    /// Takes the result of a verbs call that returns null and sets `errno` on failure.
    ///
    /// # Safety
    /// `object` is null, or a new object that `destroy` frees and that `needs` keeps valid.
    pub unsafe fn new(object: *mut T, destroy: Destroy<T>, needs: Needs) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self {
            object,
            destroy,
            needs: ManuallyDrop::new(needs),
        })
    }

    /// Stands for an object that the program made, and will destroy.
    ///
    /// # Safety
    /// `object` outlives the result.
    pub unsafe fn borrowed(object: NonNull<T>, needs: Needs) -> Self {
        extern "C" fn leave<T>(_: *mut T) -> c_int {
            0
        }
        Self {
            object,
            destroy: leave,
            needs: ManuallyDrop::new(needs),
        }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    #[inline(always)]
    pub fn needs(&self) -> &Needs {
        &self.needs
    }

    /// Destroys the object now. False means that it lives on, and the device may still use it.
    #[must_use]
    pub fn destroy(self) -> bool {
        // SAFETY: `ManuallyDrop` keeps `drop` from running as well.
        unsafe { ManuallyDrop::new(self).release() }
    }

    /// # Safety
    /// `self` is not used again.
    unsafe fn release(&mut self) -> bool {
        // SAFETY: the object is live, and `destroy` is the call that frees it.
        let destroyed = unsafe { (self.destroy)(self.as_ptr()) } == 0;
        if destroyed {
            // SAFETY: the caller does not use `self` again.
            unsafe { ManuallyDrop::drop(&mut self.needs) };
        }
        destroyed
    }
}

impl<T, Needs> Drop for Handle<T, Needs> {
    fn drop(&mut self) {
        // SAFETY: this is the last use.
        unsafe { self.release() };
    }
}

/// Checks a call that returns zero, an `errno` of either sign, or -1 with `errno` set.
pub fn check(code: c_int, action: impl fmt::Display) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(Error::os(action, io::Error::last_os_error())),
        _ => Err(Error::os(
            action,
            io::Error::from_raw_os_error(code.wrapping_abs()),
        )),
    }
}
