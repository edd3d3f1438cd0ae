//! A request on its way into a send queue.

#![deny(unsafe_code)]

use std::marker::PhantomData;

use super::ledger::{Finisher, RecordKind, Reporting, SendRecord};
use crate::fallback::{self, Head};
use crate::memory::RawHeld;
use crate::mlx5::overhead;
use crate::mlx5::wqe::{self, Segment};
use crate::queue::op::Op;
use crate::verbs::DomainId;
use crate::work::{
    Contents, Data, Flags, INLINED_HEADER, Limits, Operation, PostError, Shape, Size, Work,
};

/// Where a request goes, in the form of each path.
pub trait Aim: Copy {
    const SEGMENTS: usize;

    fn segments(&self) -> impl AsRef<[Segment]>;

    fn for_verbs(&self) -> fallback::Aim<'_>;

    #[inline(always)]
    fn belongs_to(&self, _: DomainId) -> bool {
        true
    }
}

impl Aim for () {
    const SEGMENTS: usize = 0;

    #[inline(always)]
    fn segments(&self) -> impl AsRef<[Segment]> {
        []
    }

    #[inline(always)]
    fn for_verbs(&self) -> fallback::Aim<'_> {
        fallback::Aim::Connected
    }
}

/// A request, reduced to plain values.
pub struct Posting<O, A, D> {
    pub op: PhantomData<O>,
    pub work: Work,
    pub aim: A,
    pub data: D,
    /// The queue owns this if the post succeeds.
    pub held: RawHeld,
    pub operation: Operation,
}

impl<O: Op, A: Aim, D: Data> Posting<O, A, D> {
    /// See [`Data::quick_size`].
    #[inline(always)]
    pub(super) fn quick_size(&self, limits: &Limits) -> Option<Size> {
        let size = self.data.quick_size(limits)?;
        // A frame of just its header has no data segment, so its size would not be a constant.
        (O::SHAPE != Shape::Frame || size.bytes > INLINED_HEADER).then(|| self.shaped(size))
    }

    #[inline(always)]
    pub(super) fn measure(&self, limits: &Limits) -> Result<Size, PostError> {
        match self.data.measure(limits)? {
            size if O::SHAPE == Shape::Frame && size.bytes < INLINED_HEADER => {
                Err(PostError::FrameTooShort)
            }
            size => Ok(self.shaped(size)),
        }
    }

    #[inline(always)]
    pub(super) fn shaped(&self, size: Size) -> Size {
        match O::SHAPE {
            Shape::Frame => size.as_frame(!matches!(self.data.contents(), Contents::Registered(_))),
            _ => size,
        }
    }

    /// See [`Work::spilled`].
    #[inline(always)]
    pub(super) fn spilled(&self) -> Self {
        Self {
            work: self.work.spilled(O::SHAPE),
            data: self.data.spilled(),
            ..*self
        }
    }

    #[inline(always)]
    pub(super) fn record(&self, blocks: usize) -> SendRecord {
        SendRecord {
            id: self.work.id,
            held: self.held,
            extra_before: 0,
            kind: RecordKind {
                reporting: match (
                    self.held != RawHeld::NOTHING,
                    self.work.flags.contains(Flags::SIGNALED),
                ) {
                    (false, false) => Reporting::ON_FAILURE,
                    (false, true) if blocks == 1 => Reporting::ALWAYS_BARE,
                    _ => Reporting::ALWAYS,
                },
                blocks: blocks as u8,
                operation: self.operation,
                finisher: Finisher::Device,
            },
        }
    }

    #[inline(always)]
    pub(super) fn blocks(&self, size: Size) -> usize {
        wqe::blocks(overhead(O::SHAPE, A::SEGMENTS) + size.segments)
    }

    #[inline(always)]
    pub(super) fn head(&self, counter: u64) -> Head<'_> {
        Head {
            counter,
            shape: O::SHAPE,
            work: &self.work,
            aim: self.aim.for_verbs(),
        }
    }
}
