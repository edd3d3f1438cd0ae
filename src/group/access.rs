//! Reads and writes of the members' regions.

use std::ops::Range;
use std::time::Duration;

use zerocopy::{Immutable, IntoBytes};

use super::{Group, Row};
use crate::message::{MessageError, Rank, RegionAccess, Transfer};
use crate::{Region, RemoteAddress, RemoteWrite};

impl<R: Row> Group<R> {
    /// This node's region, which every member may read and write at any time.
    pub fn region(&self) -> &Region<RemoteWrite> {
        &self.region
    }

    /// The size of a member's region, or `None` if `rank` is no member.
    pub fn region_len(&self, rank: Rank) -> Option<usize> {
        self.members.get(&rank).map(|member| member.region.len())
    }

    fn place(&self, rank: Rank, offset: usize, len: usize) -> Result<RemoteAddress, MessageError> {
        let member = self.members.get(&rank);
        let region = member.ok_or(MessageError::NoSuchPeer(rank))?.region;
        region.at(offset, len).ok_or(MessageError::OutOfRange {
            start: offset,
            end: offset.saturating_add(len),
            len: region.len(),
        })
    }

    /// Writes a copy of `data` at `offset` in the region of `to`, with no completion. It lands before
    /// any later message, barrier or sync arrives there, and before a flush returns.
    ///
    /// `timeout` bounds the wait for room. If it runs out, a first part may have been written.
    pub fn write<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        to: Rank,
        offset: usize,
        data: &T,
        timeout: Duration,
    ) -> Result<(), MessageError> {
        let remote = self.place(to, offset, size_of_val(data))?;
        self.messenger.write(to, remote, data.as_bytes(), timeout)
    }

    /// Starts to write the range `from` of this node's region at `offset` in that of `to`, without
    /// a copy. The transfer finishes when the bytes have landed; drop it to go without a completion.
    pub fn start_write(&mut self, to: Rank, offset: usize, from: Range<usize>) -> Transfer<()> {
        self.start_access(to, offset, from, true)
    }

    /// Starts to read from `offset` in the region of `from` into the range `into` of this node's.
    pub fn start_read(&mut self, from: Rank, offset: usize, into: Range<usize>) -> Transfer<()> {
        self.start_access(from, offset, into, false)
    }

    fn start_access(
        &mut self,
        rank: Rank,
        offset: usize,
        local: Range<usize>,
        is_write: bool,
    ) -> Transfer<()> {
        let checked = MessageError::check_range(&local, self.region_bytes);
        match checked.and_then(|()| self.place(rank, offset, local.len())) {
            Ok(remote) => {
                let access = RegionAccess {
                    is_write,
                    region: self.region.clone(),
                    local,
                    remote,
                };
                self.messenger.start_errand(rank, Some(access))
            }
            Err(error) => Transfer::finished(Err(error), ()),
        }
    }
}
