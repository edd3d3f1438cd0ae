//! Where a ring lies.

/// The memory of a ring of `count` entries of `stride` bytes, and its doorbell record.
#[derive(Clone, Copy)]
pub struct Extent {
    pub start: *mut u8,
    pub count: usize,
    pub stride: usize,
    pub record: *mut u32,
}
