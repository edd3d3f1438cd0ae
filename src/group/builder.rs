//! The options of a group, and the ways to set one up.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::rc::Rc;
use std::time::Duration;

use twox_hash::XxHash3_64;

use super::door::Door;
use super::table::Table;
use super::{Group, Row};
use crate::connect::listen;
use crate::message::{MessengerBuilder, Pace, Rank};
use crate::{Error, ErrorKind, Region, Result};

/// The options of a [`Group`] whose table has rows of the type `R`. It can cross threads.
#[must_use]
pub struct GroupBuilder<R = ()> {
    pub(super) options: Options,
    row: PhantomData<R>,
}

#[derive(Debug)]
pub struct Options {
    messenger: MessengerBuilder,
    pub name: String,
    capacity: usize,
    region_bytes: usize,
    pub timeout: Duration,
    pub listener: Option<TcpListener>,
}

impl GroupBuilder {
    pub(super) fn new(messenger: MessengerBuilder) -> Self {
        let options = Options {
            messenger,
            name: String::new(),
            capacity: 0,
            region_bytes: 0,
            timeout: Duration::from_secs(60),
            listener: None,
        };
        let row = PhantomData;
        Self { options, row }
    }

    /// Gives the group a shared state table with rows of the type `R`, the same on every node.
    pub fn row<R: Row>(self) -> GroupBuilder<R> {
        let (options, row) = (self.options, PhantomData);
        GroupBuilder { options, row }
    }
}

impl<R: Row> GroupBuilder<R> {
    /// Keeps out nodes that give another name. It guards against mistakes, and is no password.
    pub fn name(mut self, name: &str) -> Self {
        self.options.name = name.trim().to_owned();
        self
    }

    /// Leaves room for nodes that join later with any rank below `ranks`. There is always room for
    /// those that are there from the start.
    pub fn capacity(mut self, ranks: usize) -> Self {
        self.options.capacity = ranks;
        self
    }

    /// The size of this node's region, for one-sided access. The default is 0.
    pub fn region(mut self, bytes: usize) -> Self {
        self.options.region_bytes = bytes;
        self
    }

    /// How long set-up waits for the other nodes. The default is 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// Where other nodes call this one, in set-up and for [`Group::admit`].
    pub fn listener(mut self, listener: TcpListener) -> Self {
        self.options.listener = Some(listener);
        self
    }

    /// Sets up the group in which rank `i` listens at `addresses[i]`. Every node calls it with the
    /// same list. Without a [`listener`](Self::listener), this node binds its own address.
    pub fn from_addresses<A: ToSocketAddrs + fmt::Debug>(
        mut self,
        rank: Rank,
        addresses: &[A],
    ) -> Result<Group<R>> {
        check_place(rank, addresses.len())?;
        if self.options.listener.is_none() {
            self.options.listener = Some(listen(&addresses[rank.index()])?);
        }
        let (mut group, mut pace) = self.alone(rank, addresses.len())?;
        for (lower, address) in (0..rank.get()).zip(addresses) {
            group.call(Rank::new(lower), address, &mut pace)?;
        }
        group.admit_all(addresses.len(), &mut pace, |_, _| {})?;
        Ok(group)
    }

    /// Joins a running group as `rank`, by calling each of its `members`, which must
    /// [`admit`](Group::admit) it. With no members, it starts a group of one.
    pub fn join<A: ToSocketAddrs + fmt::Debug>(
        self,
        rank: Rank,
        members: &[(Rank, A)],
    ) -> Result<Group<R>> {
        let highest = members.iter().fold(rank, |most, member| most.max(member.0));
        let (mut group, mut pace) = self.alone(rank, highest.index() + 1)?;
        for (member, address) in members {
            group.call(*member, address, &mut pace)?;
        }
        Ok(group)
    }

    /// A group without members, and the time that its set-up has.
    pub(super) fn empty(self, rank: Rank, size: usize) -> Result<(Group<R>, Pace)> {
        let options = self.options;
        let capacity = options.capacity.max(size);
        Error::check_range("the number of ranks", capacity, 1, Rank::LIMIT)?;
        let messenger = options.messenger.build()?;
        let group = Group {
            rank,
            name: XxHash3_64::oneshot(options.name.as_bytes()),
            capacity,
            region: Rc::new(Region::new(&messenger, options.region_bytes.max(1))?),
            region_bytes: options.region_bytes,
            table: Table::new(messenger.as_ref(), size_of::<R>(), capacity)?,
            members: BTreeMap::new(),
            door: options.listener.map(Door::new).transpose()?,
            messenger,
        };
        Ok((group, Pace::new(options.timeout)))
    }

    pub(super) fn alone(self, rank: Rank, size: usize) -> Result<(Group<R>, Pace)> {
        let (mut group, pace) = self.empty(rank, size)?;
        let card = group.card_for(rank)?;
        group.add_card(&card)?;
        Ok((group, pace))
    }
}

pub fn check_place(rank: Rank, size: usize) -> Result<()> {
    match rank.index() < size {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "there is no rank {rank} in a group of {size}; ranks count from 0"
        ))),
    }
}

impl<R: Row> Group<R> {
    /// Admits callers until each rank below `size` is a member, and tells `note` where each listens.
    pub(super) fn admit_all(
        &mut self,
        size: usize,
        pace: &mut Pace,
        mut note: impl FnMut(Rank, SocketAddr),
    ) -> Result<()> {
        let mut present = self.members().filter(|rank| rank.index() < size).count();
        while present < size {
            let admitted = self.answer_door()?;
            if let Some((rank, address)) = admitted.filter(|(rank, _)| rank.index() < size) {
                note(rank, address);
                present += 1;
            } else if !pace.pause(self.progress()) {
                return Err(self.incomplete(size));
            }
        }
        Ok(())
    }

    fn incomplete(&self, size: usize) -> Error {
        let all = (0..size as u32).filter(|&rank| !self.members.contains_key(&Rank::new(rank)));
        let missing: Vec<u32> = all.collect();
        let mut message = format!(
            "the time for set-up ran out at rank {} with {} of {size} nodes missing, first {:?}",
            self.rank,
            missing.len(),
            &missing[..missing.len().min(8)]
        );
        if let Some(refusal) = self.door.as_ref().and_then(Door::last_refusal) {
            message += &format!("; the last caller was refused because {refusal}");
        }
        Error::new(ErrorKind::PeerUnreachable, message)
    }
}

impl<R> fmt::Debug for GroupBuilder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GroupBuilder").field(&self.options).finish()
    }
}
