//! What a queue keeps alive for a request, in one tagged pointer.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use super::slot::{SharedSlot, Slot};
use super::{Buffer, BufferList, Frozen};
use crate::verbs::{Registration, Window};

const TAG_BITS: usize = 0b111;

/// An owner that fits in one pointer with its low three bits free.
///
/// # Safety
/// `from_pointer` rebuilds the value that `pointer` was taken from, and `TAG` is unique and below 6.
pub unsafe trait Holdable: Sized {
    const TAG: usize;

    fn pointer(&self) -> *mut ();

    /// # Safety
    /// `pointer` came from a value that was then forgotten, and is rebuilt only once.
    unsafe fn from_pointer(pointer: *mut ()) -> Self;

    /// It owns nothing until `self` is forgotten.
    #[inline(always)]
    fn raw_held(&self) -> RawHeld {
        let held = RawHeld(self.pointer().map_addr(|address| address | Self::TAG));
        // SAFETY: no owner has that tag. Saying so lets the compiler tell at each post whether it holds memory.
        unsafe { std::hint::assert_unchecked(held != RawHeld::NOTHING) };
        held
    }
}

macro_rules! holdable {
    ($($owner:ty = $tag:literal, |$value:ident| $pointer:expr, |$raw:ident| $rebuild:expr;)*) => {
        $(
            // SAFETY: each line below has its own tag, and pairs a conversion with its inverse.
            unsafe impl Holdable for $owner {
                const TAG: usize = $tag;

                #[inline(always)]
                fn pointer(&self) -> *mut () {
                    let $value = self;
                    $pointer as *mut ()
                }

                #[inline(always)]
                unsafe fn from_pointer($raw: *mut ()) -> Self {
                    // SAFETY: passed on from the caller.
                    unsafe { $rebuild }
                }
            }
        )*

        /// # Safety
        /// `held` owns a value, and is not used again.
        #[inline(never)]
        unsafe fn release(held: RawHeld) {
            match held.tag() {
                // SAFETY: the tag tells the type, and the caller gives the value up.
                $($tag => drop(unsafe { <$owner>::from_pointer(held.pointer()) }),)*
                _ => {}
            }
        }
    };
}

holdable! {
    Buffer = 0, |buffer| buffer.0.as_raw(), |raw| Buffer(Slot::from_raw(raw.cast()));
    Frozen = 1, |frozen| frozen.slot().as_raw(), |raw| Frozen(SharedSlot::from_raw(raw.cast()));
    BufferList = 2,
        |list| list.first.as_ref().map_or(ptr::null_mut(), Slot::as_raw),
        |raw| BufferList { first: (!raw.is_null()).then(|| Slot::from_raw(raw.cast())) };
    Arc<Registration> = 3, |region| Arc::as_ptr(region), |raw| Arc::from_raw(raw.cast());
    Arc<Window> = 4, |window| Arc::as_ptr(window), |raw| Arc::from_raw(raw.cast());
}

/// A [`Held`] as it lies in a queue's record: plain bits that nothing drops.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct RawHeld(*mut ());

impl RawHeld {
    /// What inline data and the `unsafe` tier hold, so that no id is ever taken for a buffer.
    pub const NOTHING: Self = Self(ptr::without_provenance_mut(TAG_BITS - 1));
    /// Marks a record that has no request.
    pub const VACANT: Self = Self(ptr::without_provenance_mut(TAG_BITS));

    /// As a plain number, for a snapshot.
    pub fn to_word(self) -> u64 {
        self.0.expose_provenance() as u64
    }

    pub fn from_word(word: u64) -> Self {
        Self(ptr::with_exposed_provenance_mut(word as usize))
    }

    #[inline(always)]
    fn tag(self) -> usize {
        self.0.addr() & TAG_BITS
    }

    #[inline(always)]
    fn pointer(self) -> *mut () {
        self.0.map_addr(|address| address & !TAG_BITS)
    }
}

/// Owns the buffer, list or registration of a finished request, if it had one.
pub struct Held(RawHeld);

// SAFETY: every `Holdable` type is `Send`.
unsafe impl Send for Held {}
// SAFETY: every `Holdable` type is `Sync`.
unsafe impl Sync for Held {}

impl Held {
    /// # Safety
    /// `raw` is `NOTHING`, or its value was forgotten and is taken back only this once, after the
    /// device has finished with it.
    #[inline(always)]
    pub unsafe fn from_raw(raw: RawHeld) -> Self {
        Self(raw)
    }

    #[inline(always)]
    fn is<T: Holdable>(&self) -> bool {
        self.0.tag() == T::TAG
    }

    /// The value, if it is a `T`. Anything else is dropped.
    #[inline(always)]
    pub fn take<T: Holdable>(self) -> Option<T> {
        // SAFETY: the tag tells the type, and `self` gives the value up.
        self.is::<T>().then(|| unsafe {
            T::from_pointer(ManuallyDrop::new(self).0.0.wrapping_byte_sub(T::TAG))
        })
    }

    /// See [`Slot::select`]. It does nothing unless the value is a [`Buffer`].
    #[inline(always)]
    pub fn select(&mut self, skip: u32, len: u32) {
        if self.is::<Buffer>() {
            // SAFETY: the tag, which is zero, tells the type, and the copy is never dropped.
            ManuallyDrop::new(unsafe { Buffer::from_pointer(self.0.0) }).select(skip, len);
        }
    }

    /// Looks at the value, if it is a `T`.
    #[inline]
    pub fn inspect<T: Holdable, R>(&self, look: impl FnOnce(&T) -> R) -> Option<R> {
        if !self.is::<T>() {
            return None;
        }
        // SAFETY: the tag tells the type, and the copy is only lent, never dropped.
        let copy = ManuallyDrop::new(unsafe { T::from_pointer(self.0.pointer()) });
        Some(look(&copy))
    }
}

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 != RawHeld::NOTHING {
            // SAFETY: `self` owns the value.
            unsafe { release(self.0) }
        }
    }
}
