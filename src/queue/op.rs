//! The kinds of [`Request`](crate::Request), which decide the queue pairs that take it.

use crate::work::Shape;

pub(super) mod sealed {
    pub trait Op {
        const SHAPE: crate::work::Shape;
    }
}

/// A kind of request.
pub trait Op: sealed::Op {}

/// A kind of request that can use up one of the peer's receives: [`Send`] or [`Write`].
pub trait Message: Op {}

/// A kind of request that can be [`Prepared`](crate::Prepared).
pub trait Preparable: Op {}

macro_rules! ops {
    ($($(#[$doc:meta])* $name:ident: $shape:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}

        impl sealed::Op for $name {
            const SHAPE: Shape = Shape::$shape;
        }

        impl Op for $name {}
    )*};
}

ops! {
    /// A message for one of the peer's receives.
    Send: Plain;
    /// A send that also invalidates one of the peer's windows.
    SendInvalidate: Plain;
    /// A write to the peer's memory.
    Write: Remote;
    /// A read of the peer's memory.
    Read: Remote;
    /// A fetch-add or compare-swap on the peer's memory.
    Atomic: Atomic;
    /// A request that does nothing.
    Nop: Plain;
    /// An Ethernet frame.
    Frame: Frame;
}

impl Message for Send {}
impl Message for Write {}
impl Preparable for Send {}
impl Preparable for Write {}
impl Preparable for Frame {}
