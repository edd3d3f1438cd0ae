//! A queue pair of any transport, with the batch or the trigger that it has open between calls.

use std::mem;

use mlx5_direct::op::Op;
use mlx5_direct::transport::{
    Addressee, Carries, Datagram, Ethernet, Reaches, Reliable, Sends, Unreliable, XrcSender,
};
use mlx5_direct::{Batch, Payload, PostError, QueuePair, Request, Trigger};

use crate::boundary::Failure;
use crate::boundary::m5d_code::M5D_E_TRANSPORT;

/// What borrows the queue pair's send queue.
#[repr(u8)]
pub(crate) enum Open<T: Sends + 'static> {
    Nothing,
    Batch(Batch<'static, T>),
    Trigger(Trigger<'static, T>),
}

/// It never moves while something is open, and reaches the send queue only through that.
#[repr(C)]
pub(crate) struct Sender<T: Sends + 'static> {
    open: Open<T>,
    qp: QueuePair<T>,
}

impl<T: Sends> Sender<T> {
    pub(crate) fn new(qp: QueuePair<T>) -> Self {
        Self {
            open: Open::Nothing,
            qp,
        }
    }

    pub(crate) fn qp(&self) -> &QueuePair<T> {
        &self.qp
    }

    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.open, Open::Nothing)
    }

    #[inline(always)]
    pub(crate) fn batch(&mut self) -> Option<&mut Batch<'static, T>> {
        match &mut self.open {
            Open::Batch(batch) => Some(batch),
            _ => None,
        }
    }

    /// The queue pair, for what leaves its send queue alone, or when it [is idle](Self::is_idle).
    #[inline(always)]
    pub(crate) fn apart_from_sends(&mut self) -> &mut QueuePair<T> {
        &mut self.qp
    }

    /// The queue pair, with its batch rung or its trigger given back.
    #[inline(always)]
    pub(crate) fn settled(&mut self) -> &mut QueuePair<T> {
        if !self.is_idle() {
            self.close();
        }
        &mut self.qp
    }

    #[inline(never)]
    fn close(&mut self) {
        self.open = Open::Nothing;
    }

    /// The queue pair, for a reset or its end: its batch is never started.
    pub(crate) fn abandoned(&mut self) -> &mut QueuePair<T> {
        if let Open::Batch(batch) = mem::replace(&mut self.open, Open::Nothing) {
            batch.defer();
        }
        &mut self.qp
    }

    /// The settled queue pair, for a borrow that goes into `open`.
    fn lent(&mut self) -> &'static mut QueuePair<T> {
        // SAFETY: every other use of the send queue empties `open` first, and so does `drop`.
        unsafe { &mut *(self.settled() as *mut QueuePair<T>) }
    }

    pub(crate) fn set_trigger(&mut self) -> Result<(), PostError> {
        if !matches!(self.open, Open::Trigger(_)) {
            self.open = Open::Trigger(self.lent().trigger()?);
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn take_trigger(&mut self) -> Option<Trigger<'_, T>> {
        if !matches!(self.open, Open::Trigger(_)) {
            return None;
        }
        match mem::replace(&mut self.open, Open::Nothing) {
            Open::Trigger(trigger) => Some(trigger),
            _ => None,
        }
    }

    /// As [`post`](Self::post), if the request continues what is open and takes the engine's hot path.
    /// False means that nothing was done. An inline payload `is_long` unless its segments fold.
    ///
    /// # Safety
    /// As for [`QueuePair::post_raw`].
    #[inline(always)]
    pub(crate) unsafe fn try_post<O: Op, P: Payload + Copy, D: Addressee>(
        &mut self,
        request: Request<O, P, D>,
        is_long: bool,
        more: bool,
    ) -> bool
    where
        T: Carries<O> + Reaches<D>,
    {
        // SAFETY: passed on from the caller.
        unsafe {
            match (&mut self.open, more) {
                (Open::Nothing, false) => self.qp.try_post_raw(request, is_long),
                (Open::Batch(batch), true) => batch.try_post_raw(request, is_long),
                _ => false,
            }
        }
    }

    /// Posts `request` after whatever is open. Unless `more` follow, it rings for them all.
    ///
    /// # Safety
    /// As for [`QueuePair::post_raw`].
    #[inline(always)]
    pub(crate) unsafe fn post<O: Op, P: Payload<Error = PostError>, D: Addressee>(
        &mut self,
        request: Request<O, P, D>,
        more: bool,
    ) -> Result<(), PostError>
    where
        T: Carries<O> + Reaches<D>,
    {
        if more && self.batch().is_none() {
            self.open = Open::Batch(self.lent().batch());
        }
        // SAFETY: passed on from the caller.
        unsafe {
            let Some(batch) = self.batch() else {
                return self.settled().post_raw(request);
            };
            batch.post_raw(request)?;
        }
        if !more {
            self.close();
        }
        Ok(())
    }
}

impl<T: Sends> Drop for Sender<T> {
    fn drop(&mut self) {
        self.abandoned();
    }
}

#[repr(u8)]
pub(crate) enum AnySender {
    Reliable(Sender<Reliable>),
    Unreliable(Sender<Unreliable>),
    Datagram(Sender<Datagram>),
    Ethernet(Sender<Ethernet>),
    Xrc(Sender<XrcSender>),
}

/// The same expression for every transport.
macro_rules! on_any {
    ($any:expr, |$sender:ident| $body:expr) => {
        match $any {
            AnySender::Reliable($sender) => $body,
            AnySender::Unreliable($sender) => $body,
            AnySender::Datagram($sender) => $body,
            AnySender::Ethernet($sender) => $body,
            AnySender::Xrc($sender) => $body,
        }
    };
}
pub(crate) use on_any;

impl AnySender {
    /// Rings for the batch, if one is open.
    pub(crate) fn ring(&mut self) {
        on_any!(self, |sender| if sender.batch().is_some() {
            sender.close();
        });
    }
}

#[cold]
pub(crate) fn wrong_transport() -> Failure {
    Failure::new(
        M5D_E_TRANSPORT,
        "the queue pair's transport has no such operation; see the transports that the call takes",
    )
}
