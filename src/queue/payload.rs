//! What a request can carry.

use std::fmt;

use crate::error::Error;
use crate::memory::{Buffer, BufferList, Frozen, Holdable, RawHeld, Slice};
use crate::work::{Data, NoData, PostError, Sge};

pub(super) mod sealed {
    use super::{Data, RawHeld};

    pub trait Payload: Sized {
        fn data(&self) -> impl Data;

        /// What the queue owns once `self` is forgotten.
        #[inline(always)]
        fn held(&self) -> RawHeld {
            RawHeld::NOTHING
        }
    }

    pub trait Sink: Payload {
        /// What a receive may fill.
        #[inline(always)]
        fn room(&self) -> impl Data {
            self.data()
        }

        /// Makes it the place for an atomic's result, where that needs no choice.
        #[inline(always)]
        fn fit_word(&mut self) {}
    }
}

/// The local side of a request.
///
/// | Type | It is | Tier |
/// |---|---|---|
/// | `&[u8; N]`, `&[u8]`, `&[&[u8]]` | copied into the WQE before the call returns | safe |
/// | [`Buffer`], [`Frozen`], [`BufferList`] | owned by the queue, and given back by the completion | safe |
/// | [`Slice`] | kept registered by the queue until the completion | safe |
/// | [`Sge`], `&[Sge]`, or the faster `&[Sge; N]` | the caller's to keep valid | `unsafe` |
///
/// An array's length is known at compile time, which makes it the cheapest to post.
pub trait Payload: sealed::Payload {
    /// What a refused post gives: the reason, with the payload if the post took it by value.
    type Error;

    #[doc(hidden)]
    fn refuse(self, error: PostError) -> Self::Error;
}

/// A [`Payload`] of the safe tier.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a payload of the safe tier")]
pub trait SafePayload: Payload {}

/// A [`Payload`] that is copied into the WQE.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be sent inline",
    note = "pass bytes, such as `text.as_bytes()` or `&number.to_le_bytes()`"
)]
pub trait Inline: SafePayload<Error = PostError> {}

/// A [`Payload`] that the device may write: the place for a receive, a read or an atomic's result.
#[diagnostic::on_unimplemented(message = "the device cannot write into a `{Self}`")]
pub trait Sink: Payload + sealed::Sink {}

/// A [`Payload`] that can be an Ethernet frame: inline bytes, or one piece whose first bytes the CPU
/// can read. An [`Sge`] must therefore have an address of this process, and not an offset.
#[diagnostic::on_unimplemented(message = "a `{Self}` cannot be sent as an Ethernet frame")]
pub trait FramePayload: Payload {}

impl<P: Inline> FramePayload for P {}
impl FramePayload for Buffer {}
impl FramePayload for Frozen {}
impl FramePayload for Sge {}

/// A refused post, with the payload that it would have taken.
#[non_exhaustive]
pub struct Refused<P> {
    /// Why it was refused.
    pub error: PostError,
    /// The payload, untouched.
    pub payload: P,
}

impl<P> fmt::Debug for Refused<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Refused({:?}): {}", self.error, self.error)
    }
}

impl<P> fmt::Display for Refused<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<P> std::error::Error for Refused<P> {}

/// Drops the payload, which returns a buffer to its pool.
impl<P> From<Refused<P>> for PostError {
    #[inline]
    fn from(refused: Refused<P>) -> Self {
        refused.error
    }
}

/// Drops the payload, which returns a buffer to its pool.
impl<P> From<Refused<P>> for Error {
    fn from(refused: Refused<P>) -> Self {
        refused.error.into()
    }
}

macro_rules! borrowed {
    ($([$($generic:tt)*] $payload:ty, |$this:ident| $data:expr;)*) => {$(
        impl<$($generic)*> sealed::Payload for $payload {
            #[inline(always)]
            fn data(&self) -> impl Data {
                let $this = self;
                $data
            }
        }

        impl<$($generic)*> Payload for $payload {
            type Error = PostError;

            #[inline(always)]
            fn refuse(self, error: PostError) -> PostError {
                error
            }
        }
    )*};
}

borrowed! {
    [] (), |_nothing| NoData;
    [const N: usize] &[u8; N], |bytes| *bytes;
    [] &[u8], |bytes| *bytes;
    [] &Vec<u8>, |bytes| bytes.as_slice();
    [] &[&[u8]], |parts| *parts;
    [const N: usize] &[&[u8]; N], |parts| parts.as_slice();
    [] Sge, |piece| *piece;
    [] &[Sge], |pieces| *pieces;
    [const N: usize] &[Sge; N], |pieces| **pieces;
}

macro_rules! owned {
    ($($payload:ty, |$this:ident| $data:expr, $owner:expr;)*) => {$(
        impl sealed::Payload for $payload {
            #[inline(always)]
            fn data(&self) -> impl Data {
                let $this = self;
                $data
            }

            #[inline(always)]
            fn held(&self) -> RawHeld {
                let $this = self;
                $owner.raw_held()
            }
        }

        impl Payload for $payload {
            type Error = Refused<Self>;

            #[inline(always)]
            fn refuse(self, error: PostError) -> Refused<Self> {
                Refused { error, payload: self }
            }
        }

        impl SafePayload for $payload {}
    )*};
}

owned! {
    Buffer, |buffer| buffer.slot().contents(), buffer;
    Frozen, |frozen| frozen.slot().contents(), frozen;
    BufferList, |list| list.pieces(false), list;
    Slice, |slice| slice.sge, slice.registration;
}

macro_rules! mark {
    ($first:path, $second:path: $([$($generic:tt)*] $payload:ty),*) => {$(
        impl<$($generic)*> $first for $payload {}
        impl<$($generic)*> $second for $payload {}
    )*};
}

mark!(SafePayload, Inline:
    [] (), [const N: usize] &[u8; N], [] &[u8], [] &Vec<u8>, [] &[&[u8]], [const N: usize] &[&[u8]; N]);
mark!(sealed::Sink, Sink: [] (), [] Slice, [] Sge, [] &[Sge], [const N: usize] &[Sge; N]);

impl Sink for Buffer {}

impl sealed::Sink for Buffer {
    #[inline(always)]
    fn room(&self) -> impl Data {
        self.slot().room()
    }

    #[inline(always)]
    fn fit_word(&mut self) {
        self.select(0, 8);
    }
}

impl Sink for BufferList {}

impl sealed::Sink for BufferList {
    #[inline(always)]
    fn room(&self) -> impl Data {
        self.pieces(true)
    }
}
