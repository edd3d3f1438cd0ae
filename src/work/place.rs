//! From a free-running counter to its entry in any array of a power-of-two length.

/// A slot's number times `UNIT`. The CPU scales that by up to eight for free, so one value addresses
/// the slot in a ring and in its records without a shift for each.
#[derive(Clone, Copy)]
pub struct Place<const UNIT: usize>(usize);

impl<const UNIT: usize> Place<UNIT> {
    /// The entry in the array that begins at `first`.
    #[inline(always)]
    pub fn within<T>(self, first: *mut T) -> *mut T {
        const { assert!(size_of::<T>().is_multiple_of(UNIT)) };
        first.wrapping_byte_add(self.0 * (size_of::<T>() / UNIT))
    }
}

/// The length of such an array.
#[derive(Clone, Copy)]
pub struct Wrap<const UNIT: usize>(usize);

impl<const UNIT: usize> Wrap<UNIT> {
    /// `len` is a power of two.
    pub fn new(len: usize) -> Self {
        Self((len - 1) * UNIT)
    }

    pub fn len(self) -> usize {
        self.0 / UNIT + 1
    }

    #[inline(always)]
    pub fn place(self, counter: u64) -> Place<UNIT> {
        Place((counter as usize).wrapping_mul(UNIT) & self.0)
    }
}
