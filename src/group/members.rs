//! A group, and who is in it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::barrier::Meetings;
use super::card::{Card, garbled};
use super::door::Door;
use super::table::{LastGood, Table};
use super::{GroupBuilder, Row};
use crate::message::{ChannelAddress, MessageError, Messenger, MessengerBuilder, Pace, Rank};
use crate::{Error, ProtectionDomain, Region, RemoteAddress, RemoteRegion, RemoteWrite, Result};

pub struct Member<R> {
    pub region: RemoteRegion,
    /// Where it keeps this node's row.
    pub slot: RemoteAddress,
    pub last_good: RefCell<LastGood<R>>,
    pub meetings: Meetings,
}

/// One node's view of a group whose shared state table has rows of the type `R`. See the
/// [module](super).
///
/// The node is a member too, with a channel to itself. Change its members through
/// [`add_member`](Self::add_member) and [`remove_member`](Self::remove_member): a peer that is added
/// to its messenger alone gets messages, and takes no part in barriers or the table.
pub struct Group<R = ()> {
    /// Declared first, so that peers lose their access before the memory goes.
    pub(super) messenger: Messenger,
    pub(super) rank: Rank,
    pub(super) name: u64,
    pub(super) capacity: usize,
    pub(super) region: Rc<Region<RemoteWrite>>,
    /// The region's size as it was asked for, which may be zero.
    pub(super) region_bytes: usize,
    pub(super) table: Table,
    pub(super) members: BTreeMap<Rank, Member<R>>,
    pub(super) door: Option<Door>,
}

impl Group {
    /// Starts a group whose messenger has the default options.
    pub fn builder(domain: &impl AsRef<ProtectionDomain>) -> GroupBuilder {
        Self::builder_with(Messenger::builder(domain))
    }

    /// Starts a group whose messenger has these options.
    pub fn builder_with(messenger: MessengerBuilder) -> GroupBuilder {
        GroupBuilder::new(messenger)
    }
}

impl<R: Row> Group<R> {
    /// This node's rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// How many members there are. One that is lost counts until it is removed.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// Their ranks, in order.
    pub fn members(&self) -> impl Iterator<Item = Rank> {
        self.members.keys().copied()
    }

    /// The first half of adding a node by any means of transport: gives the card to carry to that
    /// node's [`connect_member`](Self::connect_member). Each of the two adds the other.
    pub fn add_member(&mut self, rank: Rank) -> Result<Vec<u8>> {
        Ok(self.card_for(rank)?.as_bytes().to_vec())
    }

    /// The second half: makes the added node that wrote `card` a member, and gives its rank. That
    /// node must connect too, before any traffic and within half the `peer_timeout`.
    pub fn connect_member(&mut self, card: &[u8]) -> Result<Rank> {
        let card = Card::parse(card)?;
        self.add_card(&card)?;
        self.greet(card.rank());
        Ok(card.rank())
    }

    /// Drops another node, connected or only added, as [`Messenger::remove_peer`] does, with its row.
    /// The rank is then free for another node. Tells whether there was one.
    pub fn remove_member(&mut self, rank: Rank) -> bool {
        rank != self.rank && (self.members.remove(&rank).is_some() | self.remove_peer(rank))
    }

    pub(super) fn card_for(&mut self, rank: Rank) -> Result<Card> {
        self.check_rank(rank)?;
        let channel = ChannelAddress::parse(&self.messenger.add_peer(rank)?)?;
        self.table.wipe(rank)?;
        let region = RemoteRegion::new(self.region.remote().start(), self.region_bytes);
        Ok(Card {
            tag: Card::FORMAT.tag,
            rank: self.rank.get().into(),
            group: self.name.into(),
            row_bytes: (size_of::<R>() as u32).into(),
            capacity: (self.capacity as u32).into(),
            port: self.address().map_or(0, |address| address.port()).into(),
            region: region.to_bytes(),
            table: self.table.region.remote().to_bytes(),
            channel,
        })
    }

    fn check_rank(&self, rank: Rank) -> Result<()> {
        let what = "the rank, which the group's `capacity` bounds,";
        Error::check_range(what, rank.index(), 0, self.capacity - 1)
    }

    /// Gives the node's region, and this node's slot in its table.
    pub(super) fn check_card(&self, card: &Card) -> Result<(RemoteRegion, RemoteAddress)> {
        let (theirs, ours) = (card.rank(), self.rank);
        let refusal = if card.group.get() != self.name {
            format!("rank {theirs} belongs to a group of another name")
        } else if card.row_bytes.get() as usize != size_of::<R>() {
            let (len, own) = (card.row_bytes, size_of::<R>());
            format!(
                "the rows of rank {theirs} have {len} bytes, and those of rank {ours} have {own}"
            )
        } else if card.channel.known_as.get() != ours.get() {
            let meant = card.channel.known_as;
            format!("the card of rank {theirs} is for rank {meant}, and this is rank {ours}")
        } else {
            self.check_rank(theirs)?;
            ChannelAddress::parse(card.channel.as_bytes())?;
            let table = RemoteRegion::from_bytes(&card.table)?;
            match table.at(self.table.offset_of(ours), self.table.slot_bytes()) {
                Some(slot) => return Ok((RemoteRegion::from_bytes(&card.region)?, slot)),
                None => format!("rank {theirs} has a capacity of {}", card.capacity),
            }
        };
        Err(garbled(refusal))
    }

    pub(super) fn add_card(&mut self, card: &Card) -> Result<()> {
        let (region, slot) = self.check_card(card)?;
        self.messenger
            .connect(card.rank(), card.channel.as_bytes())?;
        let member = Member {
            region,
            slot,
            last_good: RefCell::default(),
            meetings: Meetings::default(),
        };
        self.members.insert(card.rank(), member);
        Ok(())
    }

    /// Gives a new member the row that the others already have.
    pub(super) fn greet(&mut self, rank: Rank) {
        if let (true, Some(member)) = (self.table.has_been_pushed(), self.members.get(&rank)) {
            let mirror = self.table.mirror(0..size_of::<R>(), member.slot);
            self.messenger.mirror(rank, mirror);
        }
    }

    /// Makes progress until `attempt` gives something. Even with no time it has two tries.
    pub(super) fn block_on<T, E: From<MessageError>>(
        &mut self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut Self) -> Result<Option<T>, E>,
    ) -> Result<T, E> {
        let (mut pace, mut busy) = (Pace::new(timeout), None);
        loop {
            if let Some(found) = attempt(self)? {
                return Ok(found);
            }
            if busy.is_some_and(|busy| !pace.pause(busy)) {
                return Err(MessageError::TimedOut.into());
            }
            busy = Some(self.progress());
        }
    }
}

impl<R> Deref for Group<R> {
    type Target = Messenger;

    #[inline(always)]
    fn deref(&self) -> &Messenger {
        &self.messenger
    }
}

impl<R> DerefMut for Group<R> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Messenger {
        &mut self.messenger
    }
}

impl<R> AsRef<ProtectionDomain> for Group<R> {
    fn as_ref(&self) -> &ProtectionDomain {
        self.messenger.as_ref()
    }
}

impl<R> fmt::Debug for Group<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank)
            .field("size", &self.members.len())
            .finish_non_exhaustive()
    }
}
