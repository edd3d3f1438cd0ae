//! A power-of-two array that a free-running counter indexes without a bounds check.

use std::cell::Cell;

/// Keeps the records clear of whatever the allocator puts beside them, which may be another thread's.
const PADDING_BYTES: usize = 128;

#[repr(C)]
pub struct Records<T> {
    first: *const Cell<T>,
    mask: usize,
    _storage: Vec<Cell<T>>,
}

impl<T: Copy> Records<T> {
    /// At least `count` copies of `vacant`.
    pub fn new(count: usize, vacant: T) -> Self {
        let (count, padding) = (count.next_power_of_two(), PADDING_BYTES / size_of::<T>());
        let storage = vec![Cell::new(vacant); count + 2 * padding];
        Self {
            first: storage.as_ptr().wrapping_add(padding),
            mask: count - 1,
            _storage: storage,
        }
    }

    pub fn len(&self) -> usize {
        self.mask + 1
    }

    #[inline(always)]
    pub fn at(&self, counter: u64) -> &Cell<T> {
        // SAFETY: a masked counter is below `len`.
        unsafe { self.at_slot(counter as usize & self.mask) }
    }

    /// # Safety
    /// `slot` is below [`len`](Self::len).
    #[inline(always)]
    pub unsafe fn at_slot(&self, slot: usize) -> &Cell<T> {
        // SAFETY: the storage has `len` records from `first`, and never moves.
        unsafe { &*self.first.add(slot) }
    }
}
