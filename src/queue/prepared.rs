//! Requests that are built ahead of time, then patched and fired.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use super::core::{Armed, Posting, SendQueue, Template};
use super::op::{self, Preparable};
use super::transport::{Carries, KeptAddressee, Reaches, Sends};
use super::{Destination, QueuePair, Request};
use crate::memory::RawHeld;
use crate::verbs::QpKind;
use crate::work::{PostError, RemoteAddress, SrqNumber, cold_path};

/// A send, write or frame of `N` inline bytes whose WQE is already encoded.
///
/// It belongs to no queue pair and takes no room in one, so any number can be ready. Each can be
/// fired any number of times, in any order, between ordinary posts.
///
/// ```
/// # use mlx5_direct::{QueuePair, Request};
/// # fn trade(qp: &mut QueuePair, price: u64) -> mlx5_direct::Result<()> {
/// let mut order = Request::send(b"BUY ACME price=........").prepare();
/// // Later:
/// order.payload_mut()[15..].copy_from_slice(&price.to_le_bytes());
/// qp.fire(&order)?;
/// # Ok(()) }
/// ```
pub struct Prepared<O, const N: usize, D = ()> {
    template: Template<N>,
    destination: D,
    op: PhantomData<fn() -> O>,
}

macro_rules! prepare {
    ($([$($generic:tt)*] $lent:ty => $kept:ty, |$destination:ident| $keep:expr;)*) => {$(
        impl<O: Preparable, const N: usize, $($generic)*> Request<O, &[u8; N], $lent> {
            /// Encodes it, with a copy of its payload, to be fired later.
            pub fn prepare(self) -> Prepared<O, N, $kept> {
                let $destination = self.destination;
                Prepared {
                    template: Template::new(&Posting {
                        op: PhantomData::<O>,
                        work: self.work,
                        aim: self.destination,
                        data: self.payload,
                        held: RawHeld::NOTHING,
                        operation: self.work.opcode.operation(),
                    }),
                    destination: $keep,
                    op: PhantomData,
                }
            }
        }
    )*};
}

prepare! {
    [] () => (), |nothing| nothing;
    [] SrqNumber => SrqNumber, |number| number;
    [T] &Destination<T> => Destination<T>, |destination| destination.clone();
}

impl<O, const N: usize, D> Prepared<O, N, D> {
    /// The bytes that it carries.
    #[inline(always)]
    pub fn payload(&self) -> &[u8; N] {
        &self.template.image.payload
    }

    /// The bytes that it carries, to be patched. Firing copies them, so they are free at once.
    #[inline(always)]
    pub fn payload_mut(&mut self) -> &mut [u8; N] {
        &mut self.template.image.payload
    }

    /// Changes the number that its completions carry.
    #[inline(always)]
    pub fn set_id(&mut self, id: u64) {
        self.template.set_id(id);
    }
}

impl<O: Preparable, const N: usize, D: KeptAddressee> Prepared<O, N, D> {
    /// Has it carry only the first `len` bytes of its payload, from 1 to `N`.
    ///
    /// A length that shortens the WQE by a whole 64-byte block is fired as an ordinary post.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> crate::Result<()> {
        crate::Error::check_range("the prepared request's length", len, 1, N)?;
        self.template.set_len::<O, D::Lent<'_>>(len);
        Ok(())
    }
}

impl<const N: usize, D: KeptAddressee> Prepared<op::Write, N, D> {
    /// Changes where it writes.
    #[inline(always)]
    pub fn set_remote(&mut self, remote: RemoteAddress) {
        self.template.set_remote::<D::Lent<'_>>(remote);
    }
}

impl<O, const N: usize, D: Clone> Clone for Prepared<O, N, D> {
    fn clone(&self) -> Self {
        Self {
            template: self.template.clone(),
            destination: self.destination.clone(),
            op: PhantomData,
        }
    }
}

impl<O, const N: usize, D> fmt::Debug for Prepared<O, N, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared")
            .field("id", &self.template.id())
            .field("len", &N)
            .finish_non_exhaustive()
    }
}

impl<T: Sends> QueuePair<T> {
    /// Posts `request` as it stands now, and rings its doorbell.
    #[inline(always)]
    pub fn fire<'r, O: Preparable, const N: usize, D: KeptAddressee>(
        &mut self,
        request: &'r Prepared<O, N, D>,
    ) -> Result<(), PostError>
    where
        T: Carries<O> + Reaches<D::Lent<'r>>,
    {
        let (queue, aim) = (&self.core.send, request.destination.lend());
        // SAFETY: `self` keeps the queue pair alive.
        unsafe { queue.fire(&request.template, PhantomData::<O>, aim) }.map(|_| ())
    }

    /// Does now the part of the next [`fire`](Self::fire) that does not depend on the request:
    /// finding room, and working out the slot and the doorbell.
    #[inline]
    pub fn trigger(&mut self) -> Result<Trigger<'_, T>, PostError> {
        let longest_head: usize = match T::KIND {
            QpKind::DcInitiator => 5,
            QpKind::Datagram => 4,
            QpKind::XrcSender => 3,
            _ => 2,
        };
        let queue: &SendQueue = &self.core.send;
        Ok(Trigger {
            armed: match T::KIND {
                QpKind::DcInitiator => queue.arm(longest_head, queue.latest_target())?,
                _ => queue.arm(longest_head, ())?,
            },
            queue,
            owner: PhantomData,
        })
    }
}

/// A queue pair that is ready to fire one [`Prepared`] request, whichever it turns out to be.
///
/// Take it while waiting for the decision; polling goes on meanwhile. Dropping it sends nothing.
///
/// ```
/// # use mlx5_direct::{QueuePair, Request};
/// # fn trade(qp: &mut QueuePair, next_price: impl Fn() -> u64) -> mlx5_direct::Result<()> {
/// let (mut buy, cancel) = (Request::send(&[0; 24]).prepare(), Request::send(b"CANCEL").prepare());
/// let trigger = qp.trigger()?;
/// match next_price() {
///     0 => trigger.fire(&cancel)?,
///     price => {
///         buy.payload_mut()[..8].copy_from_slice(&price.to_le_bytes());
///         trigger.fire(&buy)?
///     }
/// }
/// # Ok(()) }
/// ```
#[must_use = "a trigger sends nothing until it is fired"]
pub struct Trigger<'a, T: Sends> {
    armed: Option<Armed<'a>>,
    queue: &'a SendQueue,
    owner: PhantomData<&'a mut QueuePair<T>>,
}

impl<T: Sends> Trigger<'_, T> {
    /// Posts `request` as it stands now, and rings its doorbell.
    ///
    /// With BlueFlame it cannot find a queue full. Without, on the fallback, and straight after a
    /// deferred batch or a change to a window, it is an ordinary post, which the completion queue
    /// may have no room for.
    #[inline(always)]
    pub fn fire<'r, O: Preparable, const N: usize, D: KeptAddressee>(
        self,
        request: &'r Prepared<O, N, D>,
    ) -> Result<(), PostError>
    where
        T: Carries<O> + Reaches<D::Lent<'r>>,
    {
        let this = ManuallyDrop::new(self);
        let (template, aim) = (&request.template, request.destination.lend());
        // SAFETY: the borrow keeps the queue pair alive and other posts away. The slot was reserved
        // for the longest head of the transport, and `self` is used up.
        unsafe {
            match &this.armed {
                Some(armed) => this
                    .queue
                    .fire_armed(armed, template, PhantomData::<O>, aim),
                None => {
                    cold_path();
                    this.queue.post_template(template, PhantomData::<O>, aim)
                }
            }
        }
        .map(|_| ())
    }
}

impl<T: Sends> Drop for Trigger<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(armed) = &self.armed {
            self.queue.disarm(armed);
        }
    }
}

impl<T: Sends> fmt::Debug for Trigger<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trigger").finish_non_exhaustive()
    }
}
