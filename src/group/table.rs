//! The shared state table.
//!
//! Each node has a slot in every other's memory: its row, a version, and a hash of both. A reader
//! believes a copy only if the hash fits, so the order in which bytes land does not matter.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use twox_hash::XxHash3_64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Group;
use crate::message::{MessageError, Mirror, Rank};
use crate::{Error, ProtectionDomain, Region, RemoteAddress, RemoteWrite, Result};

const SEAL_BYTES: usize = 16;
const LONGEST_ROW: usize = 64 << 10;

/// A row of the shared state table: a number, an array, or a struct that derives these traits of
/// `zerocopy` 0.8. It has at most 64 KiB.
pub trait Row: FromBytes + IntoBytes + Immutable + Copy {}

impl<R: FromBytes + IntoBytes + Immutable + Copy> Row for R {}

pub struct Table {
    pub region: Region<RemoteWrite>,
    row_bytes: usize,
    /// This node's slot, as the others are to see it.
    own: Rc<RefCell<Vec<u8>>>,
    scratch: RefCell<Vec<u8>>,
}

/// The latest copy of a row that was whole.
#[derive(Clone, Copy)]
pub struct LastGood<R> {
    row: R,
    version: u64,
}

impl<R: Row> Default for LastGood<R> {
    fn default() -> Self {
        let row = R::new_zeroed();
        Self { row, version: 0 }
    }
}

/// The row, its version and its hash.
fn split(slot: &[u8]) -> (&[u8], u64, u64) {
    let (row, seal) = slot.split_at(slot.len() - SEAL_BYTES);
    let seal = u128::from_le_bytes(seal.try_into().unwrap_or_default());
    (row, seal as u64, (seal >> 64) as u64)
}

impl Table {
    pub fn new(domain: &ProtectionDomain, row_bytes: usize, capacity: usize) -> Result<Self> {
        Error::check_range("the size of a row", row_bytes, 0, LONGEST_ROW)?;
        let slot = vec![0; row_bytes.next_multiple_of(8) + SEAL_BYTES];
        let slots = if row_bytes == 0 { 1 } else { capacity };
        Ok(Self {
            region: Region::new(domain, slots * slot.len())?,
            row_bytes,
            scratch: RefCell::new(slot.clone()),
            own: Rc::new(RefCell::new(slot)),
        })
    }

    pub fn slot_bytes(&self) -> usize {
        self.row_bytes.next_multiple_of(8) + SEAL_BYTES
    }

    pub fn offset_of(&self, rank: Rank) -> usize {
        rank.index() * self.slot_bytes() * usize::from(self.row_bytes > 0)
    }

    /// For the next node of this rank. The last one can no longer write.
    pub fn wipe(&self, rank: Rank) -> Result<()> {
        let zeros = vec![0; self.slot_bytes()];
        self.region.write(self.offset_of(rank), &zeros)
    }

    fn update(&self, start: usize, bytes: &[u8]) {
        let mut slot = self.own.borrow_mut();
        slot[start..][..bytes.len()].copy_from_slice(bytes);
        let (row, version, _) = split(&slot);
        let (end, hash) = (row.len(), XxHash3_64::oneshot_with_seed(version + 1, row));
        let seal = u128::from(hash) << 64 | u128::from(version + 1);
        slot[end..].copy_from_slice(&seal.to_le_bytes());
    }

    /// What brings the slot at `remote` up to date after a change to `part`.
    pub fn mirror(&self, part: Range<usize>, remote: RemoteAddress) -> Mirror {
        let end = self.slot_bytes();
        let seal = end - SEAL_BYTES;
        let stale = match part.end.next_multiple_of(8) == seal {
            true => [part.start..end, end..end],
            false => [part, seal..end],
        };
        let bytes = self.own.clone();
        Mirror {
            bytes,
            remote,
            stale,
        }
    }

    pub fn has_been_pushed(&self) -> bool {
        split(&self.own.borrow()).1 > 0
    }

    fn refresh<R: Row>(&self, rank: Rank, last: &mut LastGood<R>) -> Option<()> {
        let mut copy = self.scratch.borrow_mut();
        self.region.read(self.offset_of(rank), &mut copy).ok()?;
        let (row, version, hash) = split(&copy);
        if version > last.version && hash == XxHash3_64::oneshot_with_seed(version, row) {
            let (row, _padding) = R::read_from_prefix(row).ok()?;
            *last = LastGood { row, version };
        }
        Some(())
    }
}

impl<R: Row> Group<R> {
    /// Makes `row` this node's row, and writes it to every other node. It never waits: a node that
    /// has no room gets the latest row later, and misses those in between.
    pub fn push(&mut self, row: &R) {
        self.push_bytes(0, row.as_bytes());
    }

    /// As [`push`](Self::push), for the `bytes` of `row` alone, such as one field at its
    /// [`offset_of!`](std::mem::offset_of). The rest of this node's row stays as it was.
    pub fn push_part(&mut self, row: &R, bytes: Range<usize>) -> Result<(), MessageError> {
        MessageError::check_range(&bytes, size_of::<R>())?;
        self.push_bytes(bytes.start, &row.as_bytes()[bytes]);
        Ok(())
    }

    fn push_bytes(&mut self, start: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        self.table.update(start, bytes);
        for (&rank, member) in self.members.iter().filter(|(rank, _)| **rank != self.rank) {
            let mirror = self.table.mirror(start..start + bytes.len(), member.slot);
            self.messenger.mirror(rank, mirror);
        }
        self.messenger.advance_if_behind();
    }

    /// A member's row, from local memory: zeros before its first push, and afterwards always a row
    /// that it has pushed, never older than the last that was read. `None` if `rank` is no member.
    pub fn row(&self, rank: Rank) -> Option<R> {
        let member = self.members.get(&rank)?;
        if rank == self.rank {
            let own = self.table.own.borrow();
            return R::read_from_prefix(&own).ok().map(|(row, _)| row);
        }
        let mut last = member.last_good.borrow_mut();
        self.table.refresh(rank, &mut last);
        Some(last.row)
    }

    /// The row of each member whose channel is open, this node included, in the order of their ranks.
    pub fn rows(&self) -> impl Iterator<Item = (Rank, R)> {
        let living = self.members().filter(|&rank| self.check_peer(rank).is_ok());
        living.filter_map(|rank| Some((rank, self.row(rank)?)))
    }

    /// Makes progress until `condition` holds, for up to `timeout`. It may look at rows, or at the
    /// [`region`](Self::region).
    pub fn wait_until(
        &mut self,
        timeout: Duration,
        mut condition: impl FnMut(&Self) -> bool,
    ) -> Result<(), MessageError> {
        self.block_on(timeout, |group| Ok(condition(group).then_some(())))
    }
}
