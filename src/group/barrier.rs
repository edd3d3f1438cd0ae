//! Barriers and syncs.
//!
//! Each pair of nodes counts its own meetings, so no node depends on a third: one that dies or
//! joins disturbs nobody else's count.

use std::time::Duration;

use super::{Group, Row};
use crate::message::{MessageError, Rank, Signal};

#[derive(Clone, Copy, Default)]
struct Count {
    signalled: u64,
    /// One less than `signalled` while a meeting is open, also across a time-out.
    passed: u64,
}

#[derive(Default)]
pub struct Meetings([Count; 2]);

impl<R: Row> Group<R> {
    /// Waits until every member has entered the barrier. Whatever any of them wrote or pushed to this
    /// node before that has landed. After a time-out, call it again to go on waiting.
    ///
    /// A lost member holds nobody up: once all others are there, the barrier is passed and gives
    /// [`MessageError::Lost`]. It does so each time until the member is [removed](Self::remove_member).
    pub fn barrier(&mut self, timeout: Duration) -> Result<(), MessageError> {
        // Each starts with its own successor, so that no node is everybody's first.
        let mut ranks: Vec<Rank> = self.members().collect();
        let own = ranks.partition_point(|&rank| rank <= self.rank);
        ranks.rotate_left(own);
        self.meet(&ranks, Signal::Barrier, timeout)
    }

    /// As a [`barrier`](Self::barrier), between this node and `with` alone.
    pub fn sync(&mut self, with: Rank, timeout: Duration) -> Result<(), MessageError> {
        self.meet(&[with], Signal::Sync, timeout)
    }

    fn meet(
        &mut self,
        ranks: &[Rank],
        kind: Signal,
        timeout: Duration,
    ) -> Result<(), MessageError> {
        let (mut missing, mut outcome) = (ranks.to_vec(), Ok(()));
        self.block_on(timeout, |group| {
            missing.retain(|&rank| {
                !group.has_met(rank, kind).unwrap_or_else(|error| {
                    outcome = outcome.and(Err(error));
                    true
                })
            });
            Ok::<_, MessageError>(missing.is_empty().then_some(()))
        })?;
        for rank in ranks {
            if let Some(member) = self.members.get_mut(rank) {
                let count = &mut member.meetings.0[kind as usize];
                count.passed = count.signalled;
            }
        }
        outcome
    }

    fn has_met(&mut self, rank: Rank, kind: Signal) -> Result<bool, MessageError> {
        let member = self.members.get_mut(&rank);
        let meetings = &mut member.ok_or(MessageError::NoSuchPeer(rank))?.meetings;
        let (count, messenger) = (&mut meetings.0[kind as usize], &mut self.messenger);
        if count.signalled == count.passed {
            if !messenger.signal(rank, kind)? {
                return Ok(false);
            }
            count.signalled += 1;
        }
        // A node that has signalled may well have left since. One that has not may be waiting for a
        // signal that is still in the backlog.
        let arrived = messenger.signals_from(rank, kind) >= count.signalled;
        match messenger.has_frames_waiting(rank) {
            Ok(waiting) => Ok(arrived && !waiting),
            Err(_) if arrived => Ok(true),
            Err(error) => Err(error),
        }
    }
}
