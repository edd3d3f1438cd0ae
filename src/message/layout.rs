//! The memory of a transfer, and how far the transfer has come in it.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::rc::Rc;

use super::memory::Runs;
use crate::Address;

/// The longest list whose pieces are each given to the device.
const SHORT_LIST: usize = 16;

#[derive(Clone, Copy, Default)]
pub struct Cursor {
    /// Bytes of the message that have been passed.
    pub done: usize,
    run: usize,
    within: usize,
}

pub struct Layout {
    bytes: *mut [u8],
    runs: Option<Rc<Runs>>,
    writable: bool,
    pub cursor: Cursor,
}

impl Layout {
    /// # Safety
    /// `runs` lie inside `bytes`, which nothing frees or changes until the layout has been dropped
    /// and the device has finished with what it was given of them.
    pub unsafe fn source(bytes: &[u8], runs: Option<Rc<Runs>>) -> Self {
        Self {
            bytes: ptr::from_ref(bytes).cast_mut(),
            runs,
            writable: false,
            cursor: Cursor::default(),
        }
    }

    /// # Safety
    /// As for [`source`](Self::source), and nothing else reads the bytes either.
    pub unsafe fn target(bytes: &mut [u8], runs: Option<Rc<Runs>>) -> Self {
        Self {
            bytes,
            runs,
            writable: true,
            cursor: Cursor::default(),
        }
    }

    pub fn len(&self) -> usize {
        let runs = self.runs.as_ref();
        runs.map_or(self.bytes.len(), |runs| runs.total)
    }

    fn run(&self, index: usize) -> Option<Range<usize>> {
        match &self.runs {
            Some(runs) => runs.ranges.get(index).cloned(),
            None => (index == 0).then_some(0..self.bytes.len()),
        }
    }

    pub fn is_contiguous(&self) -> bool {
        self.run(1).is_none()
    }

    pub fn is_short(&self) -> bool {
        self.run(SHORT_LIST).is_none()
    }

    /// The least memory that holds the first `len` bytes. The list is short.
    pub fn span(&self, mut len: usize) -> *mut [u8] {
        let (mut start, mut end) = (self.bytes.len(), 0);
        for run in (0..).map_while(|index| self.run(index)) {
            if len > 0 {
                let taken = run.len().min(len);
                (start, end) = (start.min(run.start), end.max(run.start + taken));
                len -= taken;
            }
        }
        let first = self.bytes.cast::<u8>().wrapping_add(start);
        ptr::slice_from_raw_parts_mut(first, end.saturating_sub(start))
    }

    /// Passes up to `most` bytes that lie side by side. At the end there are none.
    fn pass(&mut self, most: usize) -> (*mut u8, usize) {
        let run = self.run(self.cursor.run).unwrap_or_default();
        let cursor = &mut self.cursor;
        let start = run.start + cursor.within;
        let len = (run.end - start).min(most);
        (cursor.done, cursor.within) = (cursor.done + len, cursor.within + len);
        if cursor.within == run.len() {
            (cursor.run, cursor.within) = (cursor.run + 1, 0);
        }
        (self.bytes.cast::<u8>().wrapping_add(start), len)
    }

    /// As `pass`, for the device.
    pub fn next_piece(&mut self, most: usize) -> (Address, usize) {
        let (start, len) = self.pass(most);
        (Address::of(start), len)
    }

    /// Fills `out` with the next bytes.
    pub fn gather(&mut self, mut out: &mut [u8]) {
        while let (start, len @ 1..) = self.pass(out.len()) {
            // SAFETY: the run lies in the bytes, which are lent to this layout and so not to `out`.
            unsafe { ptr::copy_nonoverlapping(start, out.as_mut_ptr(), len) };
            out = &mut out[len..];
        }
    }

    /// Makes `bytes` the next bytes.
    pub fn scatter(&mut self, mut bytes: &[u8]) {
        assert!(self.writable, "only a receive scatters");
        while let (start, len @ 1..) = self.pass(bytes.len()) {
            // SAFETY: the run lies in the bytes, which are this layout's alone.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, len) };
            bytes = &bytes[len..];
        }
    }
}
