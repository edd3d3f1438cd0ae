//! A power-of-two array that a free-running counter indexes without a bounds check.

use std::cell::Cell;

use crate::work::{Place, Wrap};

/// Keeps the records clear of whatever the allocator puts beside them, which may be another thread's.
const PADDING_BYTES: usize = 128;

/// `BYTES` is the size of a `T`.
#[repr(C)]
pub struct Records<T, const BYTES: usize> {
    first: *const Cell<T>,
    wrap: Wrap<BYTES>,
    _storage: Vec<Cell<T>>,
}

impl<T: Copy, const BYTES: usize> Records<T, BYTES> {
    /// At least `count` copies of `vacant`.
    pub fn new(count: usize, vacant: T) -> Self {
        let (count, padding) = (count.next_power_of_two(), PADDING_BYTES / size_of::<T>());
        let storage = vec![Cell::new(vacant); count + 2 * padding];
        Self {
            first: storage.as_ptr().wrapping_add(padding),
            wrap: Wrap::new(count),
            _storage: storage,
        }
    }

    pub fn len(&self) -> usize {
        self.wrap.len()
    }

    #[inline(always)]
    pub fn at(&self, counter: u64) -> &Cell<T> {
        // SAFETY: the place is by this array's own length.
        unsafe { self.at_place(self.wrap.place(counter)) }
    }

    /// # Safety
    /// `place` is in an array that is no longer than this.
    #[inline(always)]
    pub unsafe fn at_place<const UNIT: usize>(&self, place: Place<UNIT>) -> &Cell<T> {
        // SAFETY: the storage has `len` records from `first`, and never moves.
        unsafe { &*place.within(self.first.cast_mut()) }
    }
}
