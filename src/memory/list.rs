//! Gather and scatter lists of buffers, linked through their headers.

use std::{fmt, iter};

use super::Buffer;
use super::slot::Slot;
use crate::work::{Contents, Data, Sge};

/// Buffers that one request gathers from or scatters to, in order. It never allocates.
///
/// A queue pair takes as many as its `max_gather` or `max_scatter`, which are 1 by default.
#[derive(Default)]
pub struct BufferList {
    pub(super) first: Option<Slot>,
}

impl BufferList {
    /// An empty list.
    pub const fn new() -> Self {
        Self { first: None }
    }

    /// Adds `buffer` at the end, by walking the list, which is meant to be short.
    pub fn push(&mut self, buffer: Buffer) {
        self.extend([buffer]);
    }

    /// Takes the first buffer out.
    pub fn pop_front(&mut self) -> Option<Buffer> {
        let mut first = self.first.take()?;
        self.first = first.link_mut().take();
        Some(Buffer(first))
    }

    /// How many buffers it has.
    pub fn len(&self) -> usize {
        self.slots().count()
    }

    /// Whether it has no buffer.
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    /// The contents of each buffer.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.slots().map(Slot::bytes)
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        slots_from(self.first.as_ref())
    }

    pub(crate) fn pieces(&self, whole_room: bool) -> ListPieces<'_> {
        let first = self.first.as_ref();
        ListPieces { first, whole_room }
    }

    /// Spreads a received message of `len` bytes, of which the first `skip` are not payload.
    pub(crate) fn select(&mut self, mut skip: u32, mut len: u32) {
        let mut next = self.first.as_mut();
        while let Some(slot) = next {
            slot.select(skip, len);
            skip -= slot.skipped();
            len -= slot.contents().len();
            next = slot.link_mut().as_mut();
        }
    }
}

fn slots_from(first: Option<&Slot>) -> impl Iterator<Item = &Slot> {
    iter::successors(first, |slot| slot.link().as_ref())
}

impl Drop for BufferList {
    fn drop(&mut self) {
        while self.pop_front().is_some() {}
    }
}

impl Extend<Buffer> for BufferList {
    fn extend<I: IntoIterator<Item = Buffer>>(&mut self, buffers: I) {
        let mut end = &mut self.first;
        while let Some(slot) = end {
            end = slot.link_mut();
        }
        for buffer in buffers {
            end = end.insert(buffer.0).link_mut();
        }
    }
}

impl FromIterator<Buffer> for BufferList {
    fn from_iter<I: IntoIterator<Item = Buffer>>(buffers: I) -> Self {
        let mut list = Self::new();
        list.extend(buffers);
        list
    }
}

impl fmt::Debug for BufferList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferList({} buffers)", self.len())
    }
}

/// A list as the payload of a request.
#[derive(Clone, Copy)]
pub struct ListPieces<'a> {
    first: Option<&'a Slot>,
    whole_room: bool,
}

impl Data for ListPieces<'_> {
    #[inline]
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>> {
        let pieces = slots_from(self.first).map(|slot| match self.whole_room {
            true => slot.room(),
            false => slot.contents(),
        });
        Contents::Registered(pieces.filter(|piece| !piece.is_empty()))
    }
}
