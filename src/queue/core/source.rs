//! Where a completion queue's entries come from: the device's ring, or the verbs provider.
//!
//! Both are a sequence of positions, so that one piece of code polls and purges either.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};

use crate::error::{Error, Result};
use crate::fallback::Poller;
use crate::mlx5::{CqRing, Cqe, Extent, Mark, Peeked};
use crate::verbs::{Cq, CqId};
use crate::work::{Details, Notice, QpNumber};

#[derive(Clone, Copy)]
pub enum Entry {
    Notice(Notice),
    /// A shared receive that met a page fault.
    PageFault(Notice),
    Mark(Mark),
}

impl From<Cqe> for Entry {
    #[inline]
    fn from(cqe: Cqe) -> Self {
        match cqe.notice() {
            Some(notice) if cqe.is_page_fault() => Self::PageFault(notice),
            Some(notice) => Self::Notice(notice),
            None => Self::Mark(cqe.mark().unwrap_or(Mark::Skip)),
        }
    }
}

pub enum Shortcut<R> {
    Taken(R),
    Empty,
    Closed,
}

/// What the provider has given and the user has not yet taken.
struct Polled {
    poller: Poller,
    verbs: Arc<Cq>,
    entries: VecDeque<Entry>,
    consumed: u64,
}

#[repr(C)]
pub struct Source {
    /// On the fallback it is a detour, which sends every poll to the general path.
    pub(super) ring: CqRing,
    polled: Option<RefCell<Polled>>,
    pub(super) wakeups: Cell<u32>,
    pub id: CqId,
    /// There is none if the queue was restored without it.
    pub(super) verbs: Option<Arc<Cq>>,
    /// Never readable. It stands in where there is no channel.
    silence: Option<OwnedFd>,
}

impl Source {
    pub fn direct(verbs: Cq) -> Result<Self> {
        let layout = verbs.layout()?;
        let ring = Extent {
            start: layout.buf.cast(),
            count: layout.cqe_cnt as usize,
            stride: layout.cqe_size as usize,
            record: layout.dbrec,
        };
        // SAFETY: the ring lives as long as `self`, and libmlx5 leaves it alone now. It is rewritten
        // only if the device has not begun on it.
        let taken = unsafe { CqRing::take_over(ring, layout.cq_uar.cast(), layout.cqn) };
        let (ring, wakeups) = taken.ok_or_else(|| {
            Error::invalid(
                "the completion queue has had completions that verbs was to poll, or another worker \
                 drives it; adopt it before its first use",
            )
        })?;
        Self::over(ring, verbs.id(), Some(Arc::new(verbs)))
            .inspect(|source| source.count_wakeups(wakeups))
    }

    /// `timestamps` tells whether `verbs` was made with them.
    pub fn fallback(verbs: Cq, timestamps: bool) -> Result<Self> {
        let verbs = Arc::new(verbs.wakeable()?);
        let polled = Polled {
            poller: Poller::new(&verbs, timestamps),
            verbs: verbs.clone(),
            entries: VecDeque::with_capacity(64),
            consumed: 0,
        };
        // SAFETY: with `polled` set, nothing but `peek` reaches the ring.
        let detour = unsafe { CqRing::detour() };
        Ok(Self {
            polled: Some(RefCell::new(polled)),
            ..Self::over(detour, verbs.id(), Some(verbs))?
        })
    }

    pub(super) fn over(ring: CqRing, id: CqId, verbs: Option<Arc<Cq>>) -> Result<Self> {
        let has_channel = verbs.as_ref().is_some_and(|cq| cq.channel_fd().is_some());
        let silence = (!has_channel).then(|| eventfd(0, EventfdFlags::CLOEXEC));
        Ok(Self {
            ring,
            polled: None,
            wakeups: Cell::new(0),
            id,
            verbs,
            silence: silence
                .transpose()
                .map_err(|cause| Error::os("eventfd", cause))?,
        })
    }

    /// Lets an adopted ring be adopted again.
    pub(super) fn park(&self) {
        if self.polled.is_none() {
            self.ring.park(self.wakeups.get());
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        let channel = self.verbs.as_ref().and_then(|cq| cq.channel_fd());
        channel
            .or(self.silence.as_ref().map(OwnedFd::as_fd))
            .expect("a source is made with one or the other")
    }

    /// `None` means that the queue is empty. On the fallback the CQE is never a plain one.
    #[inline(always)]
    pub fn peek(&self) -> Option<Peeked> {
        self.ring.peek()
    }

    /// Moves past a plain CQE from [`peek`](Self::peek).
    #[inline(always)]
    pub fn advance_past(&self, plain: &Peeked) {
        // SAFETY: only the real ring gives a plain CQE, and the callers move past it just once.
        unsafe { self.ring.advance_past(plain) }
    }

    #[inline]
    pub fn consumed(&self) -> u64 {
        match &self.polled {
            None => self.ring.consumed(),
            Some(polled) => polled.borrow().consumed,
        }
    }

    /// The entry at `position`, if there is one yet. Positions are visited in order.
    #[inline]
    pub fn at(&self, position: u64) -> Option<Entry> {
        let Some(polled) = &self.polled else {
            return self.ring.at(position).map(Entry::from);
        };
        let Polled {
            poller,
            verbs,
            entries,
            consumed,
        } = &mut *polled.borrow_mut();
        let index = (position - *consumed) as usize;
        if index >= entries.len() {
            // SAFETY: the ring is the provider's, and the poller was made to match the queue.
            entries.push_back(Entry::Notice(unsafe { poller.next(verbs) }?));
        }
        entries.get(index).copied()
    }

    /// The fallback's short way: gives `take` the provider's next entry, unless others are ahead of
    /// it. What `take` declines becomes the first entry.
    #[inline(always)]
    pub fn take_polled<R>(&self, take: impl FnOnce(&Notice) -> Option<R>) -> Shortcut<R> {
        let Some(mut polled) = self
            .polled
            .as_ref()
            .map(RefCell::borrow_mut)
            .filter(|polled| polled.entries.is_empty())
        else {
            return Shortcut::Closed;
        };
        let polled: &mut Polled = &mut polled;
        // SAFETY: as in `at`.
        let Some(notice) = (unsafe { polled.poller.next(&polled.verbs) }) else {
            return Shortcut::Empty;
        };
        let Some(taken) = take(&notice) else {
            polled.entries.push_back(Entry::Notice(notice));
            return Shortcut::Closed;
        };
        polled.consumed += 1;
        Shortcut::Taken(taken)
    }

    /// Moves past the first entry, which [`at`](Self::at) gave.
    #[inline]
    pub fn advance(&self) {
        let Some(polled) = &self.polled else {
            return self.ring.advance();
        };
        let mut polled = polled.borrow_mut();
        polled.entries.pop_front();
        polled.consumed += 1;
    }

    /// Replaces the entry that [`at`](Self::at) gave for `position`.
    pub fn mark(&self, position: u64, mark: Mark) {
        let Some(polled) = &self.polled else {
            return self.ring.mark(position, mark);
        };
        let Polled {
            entries, consumed, ..
        } = &mut *polled.borrow_mut();
        if let Some(entry) = entries.get_mut((position - *consumed) as usize) {
            *entry = Entry::Mark(mark);
        }
    }

    /// Takes everything from the provider, which would discard a queue pair's entries at its end.
    pub fn rescue(&self) {
        let Some(polled) = &self.polled else { return };
        let Polled {
            poller,
            verbs,
            entries,
            ..
        } = &mut *polled.borrow_mut();
        // SAFETY: as in `at`.
        while let Some(notice) = unsafe { poller.next(verbs) } {
            entries.push_back(Entry::Notice(notice));
        }
    }

    /// Makes up the entry for a fallback request that no device will finish. It goes first, ahead
    /// of its queue pair's later requests.
    pub fn announce(&self, qp: QpNumber, counter: u64) {
        if let Some(polled) = &self.polled {
            polled
                .borrow_mut()
                .entries
                .push_front(Entry::Notice(Notice {
                    is_receive: false,
                    counter: counter as u16,
                    details: Details::bare(qp),
                    fault: None,
                }));
            polled.borrow().verbs.wake();
        }
    }

    /// Lets the device reuse the consumed entries, and tells how many there have been in all.
    #[inline]
    pub fn publish(&self) -> u64 {
        if self.polled.is_none() {
            self.ring.publish();
        }
        self.consumed()
    }

    /// The device ignores a request for a wake-up that does not know of all the earlier ones.
    pub fn count_wakeups(&self, count: u32) {
        self.wakeups.set(self.wakeups.get().wrapping_add(count));
    }

    /// Asks for one wake-up, at the next entry.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        match &self.polled {
            None => self.ring.arm(self.wakeups.get(), solicited_only),
            // SAFETY: the ring is the provider's.
            Some(polled) => unsafe { polled.borrow().verbs.arm(solicited_only) }?,
        }
        Ok(())
    }

    pub fn resize(&self, entries: usize) -> Result<()> {
        let Some(polled) = &self.polled else {
            return Err(Error::unsupported(
                "a completion queue cannot be resized on the direct path, since libmlx5 would move \
                 a ring that it no longer tracks; make it larger to begin with",
            ));
        };
        self.rescue();
        // SAFETY: the ring is the provider's.
        unsafe { polled.borrow().verbs.resize(entries) }
    }
}
