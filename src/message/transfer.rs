//! The handle of a transfer, which shares its buffer with the messenger until it finishes.

use std::any::Any;
use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use super::layout::Layout;
use super::{Envelope, MessageError, Source, Target};
use crate::Error;

pub type Outcome = Result<Envelope, MessageError>;

struct Shared<B: ?Sized> {
    outcome: Cell<Option<Outcome>>,
    buffer: B,
}

/// The messenger's share of a transfer. While it lives, nobody can reach or free the buffer.
pub struct Ticket(Rc<Shared<dyn Any>>);

impl Ticket {
    pub fn finish(self, outcome: Outcome) {
        self.0.outcome.set(Some(outcome));
    }

    pub fn is_of<B>(&self, transfer: &Transfer<B>) -> bool {
        matches!(&transfer.0, State::Shared(shared) if std::ptr::addr_eq(&**shared, &*self.0))
    }
}

/// A transfer's memory, with the ticket that keeps it alive.
pub struct Loan {
    pub layout: Layout,
    pub ticket: Ticket,
}

impl Loan {
    pub fn finish(self, outcome: Outcome) {
        self.ticket.finish(outcome);
    }
}

enum State<B> {
    /// It finished at once, and so needed no allocation.
    Finished(Outcome, B),
    Shared(Rc<Shared<B>>),
}

/// A send, receive, read or write that has been started, with its buffer `B`.
///
/// It advances whenever its messenger does. Dropping it does not stop it: the buffer is freed when
/// the transfer ends.
#[must_use = "this is the only way to learn how the transfer ends, and to get its buffer back"]
pub struct Transfer<B>(State<B>);

impl<B> Transfer<B> {
    pub(crate) fn finished(outcome: Outcome, buffer: B) -> Self {
        Self(State::Finished(outcome, buffer))
    }

    /// How it ended, if it has.
    pub fn outcome(&self) -> Option<Result<Envelope, MessageError>> {
        match &self.0 {
            State::Finished(outcome, _) => Some(*outcome),
            State::Shared(shared) => shared.outcome.get(),
        }
    }

    /// Its buffer, if it has ended either way.
    pub fn into_buffer(self) -> Result<B, Self> {
        match self.0 {
            State::Finished(_, buffer) => Ok(buffer),
            State::Shared(shared) => Rc::try_unwrap(shared)
                .map(|shared| shared.buffer)
                .map_err(|shared| Self(State::Shared(shared))),
        }
    }
}

impl<B: 'static> Transfer<B> {
    /// `describe` sees the buffer in its final place.
    fn share<R>(buffer: B, describe: impl FnOnce(&mut B) -> R) -> (Self, Ticket, R) {
        let outcome = Cell::new(None);
        let mut shared = Rc::new(Shared { outcome, buffer });
        let described = describe(&mut Rc::get_mut(&mut shared).expect("it is new").buffer);
        let ticket = Ticket(shared.clone());
        (Self(State::Shared(shared)), ticket, described)
    }

    fn lend(
        buffer: B,
        describe: impl FnOnce(&mut B) -> Result<Layout, MessageError>,
    ) -> (Self, Option<Loan>) {
        match Self::share(buffer, describe) {
            (transfer, ticket, Ok(layout)) => (transfer, Some(Loan { layout, ticket })),
            (transfer, ticket, Err(error)) => {
                ticket.finish(Err(error));
                (transfer, None)
            }
        }
    }
}

impl Transfer<()> {
    pub(super) fn bare() -> (Self, Ticket) {
        let (transfer, ticket, ()) = Self::share((), |_| ());
        (transfer, ticket)
    }
}

#[allow(unsafe_code)]
impl<B: Source> Transfer<B> {
    /// Without a loan, the transfer has already failed.
    pub(super) fn from_source(buffer: B) -> (Self, Option<Loan>) {
        // SAFETY: the loan's ticket keeps the buffer alive and out of reach.
        Self::lend(buffer, |buffer| unsafe {
            Ok(Layout::source(buffer.bytes(), buffer.runs()?))
        })
    }

    /// As `from_source`.
    pub(super) fn from_target(buffer: B) -> (Self, Option<Loan>)
    where
        B: Target,
    {
        Self::lend(buffer, |buffer| {
            let runs = buffer.runs()?;
            // SAFETY: as above.
            Ok(unsafe { Layout::target(buffer.bytes_mut(), runs) })
        })
    }
}

impl<B> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transfer").field(&self.outcome()).finish()
    }
}

/// A wait that did not end in success, with its transfer.
///
/// That keeps it on its thread. For an error that is `Send`, turn it into a [`MessageError`].
#[non_exhaustive]
pub struct Interrupted<B> {
    /// Why. After [`MessageError::TimedOut`] the transfer is still under way.
    pub error: MessageError,
    /// The transfer, to wait for again or to take the buffer from.
    pub transfer: Transfer<B>,
}

impl<B> fmt::Debug for Interrupted<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Interrupted({:?}): {}", self.error, self.error)
    }
}

impl<B> fmt::Display for Interrupted<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Interrupted<B> {}

/// Drops the transfer.
impl<B> From<Interrupted<B>> for MessageError {
    fn from(interrupted: Interrupted<B>) -> Self {
        interrupted.error
    }
}

/// Drops the transfer.
impl<B> From<Interrupted<B>> for Error {
    fn from(interrupted: Interrupted<B>) -> Self {
        interrupted.error.into()
    }
}
