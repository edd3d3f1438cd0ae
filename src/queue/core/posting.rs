//! A request on its way into a send queue.

#![deny(unsafe_code)]

use super::ledger::{Finisher, RecordKind, SendRecord};
use crate::fallback::{self, Head};
use crate::memory::RawHeld;
use crate::mlx5::overhead;
use crate::mlx5::wqe::{self, Segment};
use crate::verbs::ProtectionDomain;
use crate::work::{Data, Flags, Operation, Shape, Size, Work};

/// Where a request goes, in the form of each path.
pub trait Aim: Copy {
    const SEGMENTS: usize;

    fn segments(&self) -> impl AsRef<[Segment]>;

    fn for_verbs(&self) -> fallback::Aim<'_>;

    #[inline(always)]
    fn belongs_to(&self, _: &ProtectionDomain) -> bool {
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
#[derive(Clone, Copy)]
pub struct Posting<A, D> {
    pub shape: Shape,
    pub work: Work,
    pub aim: A,
    pub data: D,
    /// The queue owns this if the post succeeds.
    pub held: RawHeld,
    pub operation: Operation,
}

impl<A: Aim, D: Data> Posting<A, D> {
    #[inline(always)]
    pub(super) fn record(&self, blocks: usize) -> SendRecord {
        SendRecord {
            id: self.work.id,
            held: self.held,
            kind: RecordKind {
                reported: self.held != RawHeld::NOTHING
                    || self.work.flags.contains(Flags::SIGNALED),
                blocks: blocks as u8,
                operation: self.operation,
                finisher: Finisher::Device,
            },
        }
    }

    #[inline(always)]
    pub(super) fn blocks(&self, size: Size) -> usize {
        wqe::blocks(overhead(self.shape, A::SEGMENTS) + size.segments)
    }

    #[inline(always)]
    pub(super) fn head(&self, counter: u64) -> Head<'_> {
        Head {
            counter,
            shape: self.shape,
            work: &self.work,
            aim: self.aim.for_verbs(),
        }
    }
}
