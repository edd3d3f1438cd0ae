//! The transports of a [`QueuePair`](crate::QueuePair), and what each can do.

use super::Destination;
use super::op::{self, Op};
use crate::verbs::QpKind;
use crate::work::SrqNumber;

pub(super) mod sealed {
    pub trait Transport {
        const KIND: crate::verbs::QpKind;
    }

    pub trait Aimed: Copy + crate::queue::core::Aim {}

    impl<A: crate::queue::core::Aim> Aimed for A {}

    pub trait Kept {
        type Lent<'a>: super::Addressee
        where
            Self: 'a;

        fn lend(&self) -> Self::Lent<'_>;
    }
}

/// A transport.
pub trait Transport: sealed::Transport {}

macro_rules! transports {
    ($($(#[$doc:meta])* $name:ident: $kind:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}

        impl sealed::Transport for $name {
            const KIND: QpKind = QpKind::$kind;
        }

        impl Transport for $name {}
    )*};
}

transports! {
    /// Reliable connected (RC): one peer, every operation, in order and acknowledged.
    Reliable: Reliable;
    /// Unreliable connected (UC): one peer, sends and writes, which may be lost.
    Unreliable: Unreliable;
    /// Unreliable datagram (UD): any peer or multicast group, sends of one MTU, which may be lost.
    Datagram: Datagram;
    /// The sending end of XRC: reliable, to any receive queue behind one
    /// [`XrcTarget`](crate::XrcTarget).
    XrcSender: XrcSender;
    /// A DC initiator: reliable, to any [`DcTarget`], with a connection made for each request.
    DcInitiator: DcInitiator;
    /// The end of DC that initiators reach. It only receives.
    DcTarget: DcTarget;
    /// The sending of raw Ethernet frames. See [`packet`](crate::packet).
    Ethernet: Ethernet;
}

/// A transport that has a send queue.
#[diagnostic::on_unimplemented(message = "a `{Self}` queue pair has no send queue")]
pub trait Sends: Transport {}

/// A transport that can have a receive queue of its own.
#[diagnostic::on_unimplemented(message = "a `{Self}` queue pair has no receive queue of its own")]
pub trait Receives: Sends {}

/// A transport that is connected to one peer.
#[diagnostic::on_unimplemented(message = "a `{Self}` queue pair is not connected to one peer")]
pub trait Connected: Sends {}

/// A transport whose two ends are alike, and whose requests name no destination: RC and UC.
#[diagnostic::on_unimplemented(message = "a request on a `{Self}` queue pair needs a destination")]
pub trait Paired:
    Connected + Receives + Reaches<()> + Carries<op::Send> + Carries<op::Write>
{
}

/// A transport that carries requests of the kind `O`.
#[diagnostic::on_unimplemented(message = "a `{Self}` queue pair cannot carry `{O}`")]
pub trait Carries<O: Op>: Sends {}

/// A transport whose requests name their destination with a `D`; `()` is for those that name none.
#[diagnostic::on_unimplemented(
    message = "`{D}` is not what a request on a `{Self}` queue pair is addressed with",
    note = "datagram, XRC and DC requests need `.to(destination)`; RC and UC requests take none"
)]
pub trait Reaches<D>: Sends {}

/// What a request can be addressed with.
pub trait Addressee: sealed::Aimed {}

impl Addressee for () {}
impl Addressee for SrqNumber {}
impl<T> Addressee for &Destination<T> {}

/// An [`Addressee`] as a [`Prepared`](crate::Prepared) request keeps it.
pub trait KeptAddressee: sealed::Kept {}

macro_rules! kept {
    ($([$($generic:tt)*] $kept:ty => $lent:ty, |$this:ident| $lend:expr;)*) => {$(
        impl<$($generic)*> KeptAddressee for $kept {}

        impl<$($generic)*> sealed::Kept for $kept {
            type Lent<'a> = $lent where Self: 'a;

            #[inline(always)]
            fn lend(&self) -> Self::Lent<'_> {
                let $this = self;
                $lend
            }
        }
    )*};
}

kept! {
    [] () => (), |nothing| *nothing;
    [] SrqNumber => SrqNumber, |number| *number;
    [T] Destination<T> => &'a Destination<T>, |destination| destination;
}

macro_rules! implement {
    ($($ability:path: $($transport:ty),*;)*) => {$($(impl $ability for $transport {})*)*};
}

implement! {
    Sends: Reliable, Unreliable, Datagram, XrcSender, DcInitiator, Ethernet;
    Receives: Reliable, Unreliable, Datagram;
    Connected: Reliable, Unreliable, XrcSender;
    Paired: Reliable, Unreliable;
    Carries<op::Send>: Reliable, Unreliable, Datagram, XrcSender, DcInitiator;
    Carries<op::Write>: Reliable, Unreliable, XrcSender, DcInitiator;
    Carries<op::SendInvalidate>: Reliable, XrcSender, DcInitiator;
    Carries<op::Read>: Reliable, XrcSender, DcInitiator;
    Carries<op::Atomic>: Reliable, XrcSender, DcInitiator;
    Carries<op::Nop>: Reliable, Unreliable;
    Carries<op::Frame>: Ethernet;
    Reaches<()>: Reliable, Unreliable, Ethernet;
    Reaches<&Destination<Datagram>>: Datagram;
    Reaches<&Destination<DcInitiator>>: DcInitiator;
    Reaches<SrqNumber>: XrcSender;
}
