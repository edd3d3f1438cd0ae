//! What a transfer can own.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Block, MessageError};

/// Byte ranges of a buffer, none of them empty.
pub struct Runs {
    pub ranges: Vec<Range<usize>>,
    pub total: usize,
}

pub(super) mod sealed {
    use super::*;

    /// The bytes lie on the heap, and stay where they are while nobody touches their owner.
    pub trait Source: 'static {
        fn bytes(&self) -> &[u8];

        /// The parts of the bytes that make the message, if not all. They lie inside the bytes.
        fn runs(&self) -> Result<Option<Rc<Runs>>, MessageError> {
            Ok(None)
        }
    }

    pub trait Target: Source {
        fn bytes_mut(&mut self) -> &mut [u8];
    }

    pub trait Flat: Source {
        const ELEMENT_BYTES: usize;
    }
}

/// Memory that a send owns until it finishes: a `Vec<T>`, `Box<[T]>`, `Rc<[T]>` or `Arc<[T]>` of
/// plain numbers or of `zerocopy` types, a [`Block`] or an `Rc` of one, or [`Pieces`] of any of these.
#[diagnostic::on_unimplemented(
    message = "a transfer cannot own a `{Self}`",
    note = "pass a `Vec`, a boxed slice or a `Block` by value; or lend a slice to `send`"
)]
pub trait Source: sealed::Source {}

/// Memory that a receive owns until it finishes: a [`Source`] that is not shared. Its room is its
/// length, which the receive does not change.
#[diagnostic::on_unimplemented(
    message = "a receive cannot own a `{Self}`",
    note = "pass a `Vec`, a boxed slice or a `Block` by value; or lend a slice to `receive`"
)]
pub trait Target: Source + sealed::Target {}

impl<B: sealed::Source> Source for B {}
impl<B: sealed::Target> Target for B {}

macro_rules! sources {
    ($([$($generic:tt)*] $owner:ty, $element:ty;)*) => {$(
        impl<$($generic)*> sealed::Source for $owner {
            fn bytes(&self) -> &[u8] {
                self[..].as_bytes()
            }
        }

        impl<$($generic)*> sealed::Flat for $owner {
            const ELEMENT_BYTES: usize = size_of::<$element>();
        }
    )*};
}

sources! {
    [T: IntoBytes + Immutable + 'static] Vec<T>, T;
    [T: IntoBytes + Immutable + 'static] Box<[T]>, T;
    [T: IntoBytes + Immutable + 'static] Rc<[T]>, T;
    [T: IntoBytes + Immutable + 'static] Arc<[T]>, T;
    [] Block, u8;
    [] Rc<Block>, u8;
}

impl<T: FromBytes + IntoBytes + Immutable + 'static> sealed::Target for Vec<T> {
    fn bytes_mut(&mut self) -> &mut [u8] {
        self[..].as_mut_bytes()
    }
}

impl<T: FromBytes + IntoBytes + Immutable + 'static> sealed::Target for Box<[T]> {
    fn bytes_mut(&mut self) -> &mut [u8] {
        self[..].as_mut_bytes()
    }
}

impl sealed::Target for Block {
    fn bytes_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Parts of a buffer that make one message, such as a column of a matrix.
///
/// Up to 16 pieces go to or from the device as they are; more are packed into its buffers. The two
/// ends of a message need not have the same pieces.
pub struct Pieces<B> {
    /// The memory. It may be changed or replaced between transfers.
    pub buffer: B,
    runs: Rc<Runs>,
    /// The range, in elements, that is the first to lie outside a buffer.
    furthest: Range<usize>,
}

impl<B: sealed::Flat> Pieces<B> {
    /// The elements of `buffer` in each of `ranges`, in that order. A range that lies outside the
    /// buffer fails the transfer.
    pub fn new(buffer: B, ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut runs = Runs {
            ranges: Vec::new(),
            total: 0,
        };
        let mut furthest = 0..0;
        for range in ranges {
            let [start, end] =
                [range.start, range.end].map(|at| at.saturating_mul(B::ELEMENT_BYTES));
            let reach = |range: &Range<usize>| (range.start > range.end, range.end);
            if reach(&range) > reach(&furthest) {
                furthest = range;
            }
            runs.total = runs.total.saturating_add(end.saturating_sub(start));
            match runs.ranges.last_mut() {
                _ if start >= end => {}
                Some(last) if last.end == start => last.end = end,
                _ => runs.ranges.push(start..end),
            }
        }
        Self {
            buffer,
            runs: Rc::new(runs),
            furthest,
        }
    }
}

impl<B: sealed::Flat> sealed::Source for Pieces<B> {
    fn bytes(&self) -> &[u8] {
        self.buffer.bytes()
    }

    fn runs(&self) -> Result<Option<Rc<Runs>>, MessageError> {
        let elements = self.bytes().len().checked_div(B::ELEMENT_BYTES);
        MessageError::check_range(&self.furthest, elements.unwrap_or(usize::MAX))?;
        Ok(Some(self.runs.clone()))
    }
}

impl<B: sealed::Flat + sealed::Target> sealed::Target for Pieces<B> {
    fn bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.bytes_mut()
    }
}

impl<B> std::fmt::Debug for Pieces<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (count, total) = (self.runs.ranges.len(), self.runs.total);
        write!(f, "Pieces({total} bytes in {count})")
    }
}
