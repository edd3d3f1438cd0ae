//! Write with notify: data, then a word that tells the peer it is there.

#![allow(unsafe_code)]

use super::transport::Reliable;
use super::{QueuePair, Request, SafePayload};
use crate::work::{Limits, PostError, RemoteAddress};

/// The word that a [`QueuePair::write_notify`] changes once its data has landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notify {
    /// Stores the value in the aligned word.
    Flag(RemoteAddress, u64),
    /// Adds the value to the aligned word, so that many writers can share one counter.
    Counter(RemoteAddress, u64),
}

impl QueuePair<Reliable> {
    /// Writes `payload` to `remote` and then changes a word, in that order and under one doorbell.
    /// A peer that sees the word change with an acquire load sees all of the data.
    ///
    /// Both are posted or neither. The write's completion carries `id`; the notification yields one,
    /// with the same `id`, only if it fails. A region with relaxed ordering is refused.
    pub fn write_notify<P: SafePayload>(
        &mut self,
        payload: P,
        remote: RemoteAddress,
        notify: Notify,
        id: u64,
    ) -> Result<(), P::Error> {
        let write = Request::write(payload, remote)
            .id(id)
            .signaled_unless_held();
        let (Notify::Flag(word, value) | Notify::Counter(word, value)) = notify;
        let (worker, limits): (_, Limits) = (&self.core.send.cq.worker, self.core.send.limits());
        let scratch = match notify {
            _ if remote.has_relaxed_ordering() || word.has_relaxed_ordering() => {
                Err(PostError::RelaxedOrdering)
            }
            _ if !word.is_word_aligned() => Err(PostError::Misaligned),
            Notify::Counter(..) if self.core.send.domain != worker.domain => {
                Err(PostError::ForeignHandle)
            }
            Notify::Counter(..) => worker
                .scratch_word(|| self.protection_domain().ok())
                .map(Some),
            Notify::Flag(..) if limits.inline_bytes < 8 => Err(PostError::InlineTooLong {
                limit: limits.inline_bytes,
            }),
            Notify::Flag(..) => Ok(None),
        };
        let reserved = scratch.and_then(|scratch| {
            self.core
                .send
                .reserve_two(&write.posting())
                .map(|()| scratch)
        });
        let scratch = match reserved {
            Ok(scratch) => scratch,
            Err(error) => return Err(write.payload.refuse(error)),
        };
        let mut batch = self.batch();
        batch.post(write)?;
        let notified = match scratch {
            None => batch.post(Request::write(&value.to_ne_bytes(), word).id(id)),
            // SAFETY: the scratch word lives as long as the worker, and nothing ever reads it.
            Some(old) => unsafe { batch.post_raw(Request::fetch_add(old, word, value).id(id)) },
        };
        debug_assert!(notified.is_ok(), "it was checked, and has room reserved");
        Ok(())
    }
}
