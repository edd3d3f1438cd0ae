//! Regions and windows, and the checks between a key and the memory behind it.

use std::collections::BTreeMap;

use super::wqe::{Segment, WindowUpdate};
use crate::{
    ids::{Address, Key, Numbers, Pdn, Qpn},
    memory::Memory,
};

/// Above the index of 0x100, the key that ends a receive list.
const FIRST_INDEX: u32 = 0x1000;
pub const MAX_KEYS: u32 = (1 << 24) - FIRST_INDEX;

bitflags::bitflags! {
    /// `enum ibv_access_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub struct Access: u32 {
        const LOCAL_WRITE = 1;
        const REMOTE_WRITE = 1 << 1;
        const REMOTE_READ = 1 << 2;
        const REMOTE_ATOMIC = 1 << 3;
        const BIND = 1 << 4;
        const ZERO_BASED = 1 << 5;
        const ON_DEMAND = 1 << 6;
        const HUGE_PAGES = 1 << 7;
    }
}

impl Access {
    pub const REMOTE_CHANGE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC);
    pub const REMOTE: Self = Self::REMOTE_CHANGE.union(Self::REMOTE_READ);
    pub const CHANGE: Self = Self::REMOTE_CHANGE.union(Self::LOCAL_WRITE);
}

#[derive(Clone)]
pub struct Region {
    pub memory: Memory,
    pub start: Address,
    pub access: Access,
}

#[derive(Clone, Copy)]
pub struct Binding {
    /// The part of a region behind the window.
    target: Segment,
    start: Address,
    access: Access,
    /// A type 2 window answers only on the QP that bound it.
    qp: Option<Qpn>,
}

pub enum Mapping {
    Region(Region),
    Window {
        type_2: bool,
        binding: Option<Binding>,
    },
}

pub struct Entry {
    pub key: Key,
    pub pd: Pdn,
    pub mapping: Mapping,
}

/// On whose behalf a key is used.
#[derive(Clone, Copy)]
pub struct User {
    pub pd: Pdn,
    pub qp: Qpn,
}

pub struct Keys {
    entries: BTreeMap<u32, Entry>,
    indices: Numbers,
    variant: u8,
}

impl Keys {
    pub fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            indices: Numbers::new(FIRST_INDEX..1 << 24),
            variant: 0,
        }
    }

    pub fn insert(&mut self, pd: Pdn, mapping: Mapping) -> Option<Key> {
        let index = self
            .indices
            .take(|index| self.entries.contains_key(&index))?;
        self.variant = self.variant.wrapping_add(0x35);
        let key = Key(index << 8 | u32::from(self.variant));
        self.entries.insert(index, Entry { key, pd, mapping });
        Some(key)
    }

    /// Looks up by index alone, as a window's variant changes with each bind.
    pub fn entry(&mut self, key: Key) -> Option<&mut Entry> {
        self.entries.get_mut(&key.index())
    }

    pub fn remove(&mut self, key: Key) {
        self.entries.remove(&key.index());
    }

    /// The memory behind `segment`, if its key lets `user` access all of it.
    pub fn translate(&self, user: User, segment: Segment, access: Access) -> Option<Memory> {
        match &self.exact(user.pd, segment.key)?.mapping {
            Mapping::Region(region) => region.translate(segment, access),
            Mapping::Window { binding, .. } => {
                let binding =
                    binding.filter(|binding| binding.qp.is_none_or(|qp| qp == user.qp))?;
                if !access.intersects(Access::REMOTE) || !binding.access.contains(access) {
                    return None;
                }
                let offset = segment.address.0.checked_sub(binding.start.0)?;
                let part = binding
                    .target
                    .part(offset.try_into().ok()?, segment.length)?;
                self.region(user.pd, part.key)?
                    .translate(part, local_right_for(access))
            }
        }
    }

    /// Copies the bytes at `offset` of a gather list.
    pub fn gather(&self, user: User, list: &[Segment], offset: u32, into: &mut [u8]) -> Option<()> {
        let mut done = 0;
        for piece in self.pieces(user, list, offset, into.len() as u32, Access::empty())? {
            piece.read(0, &mut into[done..done + piece.len()]);
            done += piece.len();
        }
        Some(())
    }

    /// Writes `bytes` at `offset` of a scatter list, or nothing if a key refuses.
    pub fn scatter(&self, user: User, list: &[Segment], offset: u32, bytes: &[u8]) -> Option<()> {
        let mut done = 0;
        for piece in self.pieces(user, list, offset, bytes.len() as u32, Access::LOCAL_WRITE)? {
            piece.write(0, &bytes[done..done + piece.len()]);
            done += piece.len();
        }
        Some(())
    }

    /// The memory behind `offset..offset + length` of a list.
    pub fn pieces(
        &self,
        user: User,
        list: &[Segment],
        mut offset: u32,
        mut length: u32,
        access: Access,
    ) -> Option<Vec<Memory>> {
        let mut pieces = Vec::new();
        for segment in list {
            let skipped = offset.min(segment.length);
            let taken = length.min(segment.length - skipped);
            if taken > 0 {
                pieces.push(self.translate(user, segment.part(skipped, taken)?, access)?);
            }
            offset -= skipped;
            length -= taken;
        }
        (length == 0).then_some(pieces)
    }

    /// Carries out a bind or a local invalidate.
    pub fn update_window(&mut self, user: User, update: &WindowUpdate) -> Option<()> {
        let binding = match update.bind {
            Some(bind) => {
                let region = self.region(user.pd, bind.target.key)?;
                let needed = Access::BIND | local_right_for(bind.access);
                region
                    .part(bind.target)
                    .filter(|_| region.access.contains(needed))?;
                let qp = update.qp;
                Some(Binding {
                    target: bind.target,
                    start: bind.start,
                    access: bind.access,
                    qp,
                })
            }
            None => None,
        };
        let entry = self.entry(update.key).filter(|entry| entry.pd == user.pd)?;
        let Mapping::Window {
            type_2,
            binding: current,
        } = &mut entry.mapping
        else {
            return None;
        };
        let owner = current.and_then(|current| current.qp);
        let allowed = !(update.check_free && current.is_some())
            && !(update.check_qp && (!*type_2 || owner.is_some_and(|qp| qp != user.qp)))
            && binding.is_none_or(|binding| binding.qp.is_some() == *type_2);
        allowed.then(|| {
            *current = binding;
            entry.key = Key(entry.key.0 & !0xff | u32::from(update.variant));
        })
    }

    /// Carries out the invalidation that a send brings.
    pub fn invalidate(&mut self, user: User, key: Key) -> Option<()> {
        let entry = self
            .entry(key)
            .filter(|entry| entry.key == key && entry.pd == user.pd)?;
        let Mapping::Window {
            type_2: true,
            binding,
        } = &mut entry.mapping
        else {
            return None;
        };
        binding
            .is_none_or(|binding| binding.qp == Some(user.qp))
            .then(|| *binding = None)
    }

    fn exact(&self, pd: Pdn, key: Key) -> Option<&Entry> {
        self.entries
            .get(&key.index())
            .filter(|entry| entry.key == key && entry.pd == pd)
    }

    fn region(&self, pd: Pdn, key: Key) -> Option<&Region> {
        match &self.exact(pd, key)?.mapping {
            Mapping::Region(region) => Some(region),
            Mapping::Window { .. } => None,
        }
    }
}

impl Region {
    fn part(&self, segment: Segment) -> Option<Memory> {
        let offset = segment.address.0.checked_sub(self.start.0)?;
        self.memory.part(offset as usize, segment.length as usize)
    }

    fn translate(&self, segment: Segment, access: Access) -> Option<Memory> {
        let part = self
            .part(segment)
            .filter(|_| self.access.contains(access))?;
        if self.access.contains(Access::ON_DEMAND) {
            part.fault_in(access.intersects(Access::CHANGE)).ok()?;
        }
        Some(part)
    }
}

/// What a region must allow for a window on it to grant `access`.
fn local_right_for(access: Access) -> Access {
    if access.intersects(Access::CHANGE) {
        Access::LOCAL_WRITE
    } else {
        Access::empty()
    }
}
