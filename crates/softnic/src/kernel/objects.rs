//! The table of handles: who owns each object, and which objects keep it from being destroyed.

use std::collections::BTreeMap;

use rustix::io::Errno;

use super::{Kernel, device_memory::DeviceMemory, xrc::OpenDomain};
use crate::{
    card::{ethernet::steering::Table, receive_queue::Domain},
    ids::{Cqn, Handle, Inode, Key, Numbers, Pdn, Qpn, Srqn},
    memory::Memory,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Pd,
    Region,
    Window,
    Cq,
    Qp,
    Srq,
    AddressHandle,
    XrcDomain,
    DeviceMemory,
    Uar,
    Flow,
}

/// A PD's or a CQ's number is that of its handle.
pub enum Object {
    Pd,
    Region { key: Key, can_reregister: bool },
    Window(Key),
    Cq,
    Qp(Qpn),
    Srq(Srqn),
    AddressHandle,
    XrcDomain(OpenDomain),
    DeviceMemory(DeviceMemory),
    Uar(u32),
    Flow(Table),
}

impl Object {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Pd => Kind::Pd,
            Self::Region { .. } => Kind::Region,
            Self::Window(_) => Kind::Window,
            Self::Cq => Kind::Cq,
            Self::Qp(_) => Kind::Qp,
            Self::Srq(_) => Kind::Srq,
            Self::AddressHandle => Kind::AddressHandle,
            Self::XrcDomain(_) => Kind::XrcDomain,
            Self::DeviceMemory(_) => Kind::DeviceMemory,
            Self::Uar(_) => Kind::Uar,
            Self::Flow(_) => Kind::Flow,
        }
    }
}

struct Entry {
    context: Inode,
    object: Object,
    parents: Vec<Handle>,
    children: usize,
}

pub struct Objects {
    entries: BTreeMap<Handle, Entry>,
    handles: Numbers,
}

impl Objects {
    pub fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            handles: Numbers::new(1..1 << 24),
        }
    }

    pub fn insert(
        &mut self,
        context: Inode,
        object: Object,
        parents: &[Handle],
    ) -> Result<Handle, Errno> {
        let number = self
            .handles
            .take(|number| self.entries.contains_key(&Handle(number)));
        let handle = Handle(number.ok_or(Errno::NOMEM)?);
        self.entries.insert(
            handle,
            Entry {
                context,
                object,
                parents: Vec::new(),
                children: 0,
            },
        );
        self.set_parents(handle, parents);
        Ok(handle)
    }

    pub fn set_parents(&mut self, handle: Handle, parents: &[Handle]) {
        let Some(entry) = self.entries.get_mut(&handle) else {
            return;
        };
        for former in std::mem::replace(&mut entry.parents, parents.into()) {
            self.entries
                .entry(former)
                .and_modify(|entry| entry.children -= 1);
        }
        for &parent in parents {
            self.entries
                .entry(parent)
                .and_modify(|entry| entry.children += 1);
        }
    }

    pub fn get(&self, context: Inode, handle: Handle, kind: Kind) -> Result<&Object, Errno> {
        let entry = self
            .entries
            .get(&handle)
            .filter(|entry| entry.context == context);
        entry
            .map(|entry| &entry.object)
            .filter(|object| object.kind() == kind)
            .ok_or(Errno::INVAL)
    }

    pub fn pd(&self, context: Inode, handle: Handle) -> Result<Pdn, Errno> {
        self.get(context, handle, Kind::Pd).map(|_| Pdn(handle.0))
    }

    pub fn cq(&self, context: Inode, handle: Handle) -> Result<Cqn, Errno> {
        self.get(context, handle, Kind::Cq).map(|_| Cqn(handle.0))
    }

    pub fn qp(&self, context: Inode, handle: Handle) -> Result<Qpn, Errno> {
        match self.get(context, handle, Kind::Qp)? {
            &Object::Qp(qpn) => Ok(qpn),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn srq(&self, context: Inode, handle: Handle) -> Result<Srqn, Errno> {
        match self.get(context, handle, Kind::Srq)? {
            &Object::Srq(srqn) => Ok(srqn),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn domain(&self, context: Inode, handle: Handle) -> Result<Domain, Errno> {
        match self.get(context, handle, Kind::XrcDomain)? {
            Object::XrcDomain(open) => Ok(open.domain),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn device_memory(&self, context: Inode, handle: Handle) -> Result<&Memory, Errno> {
        match self.get(context, handle, Kind::DeviceMemory)? {
            Object::DeviceMemory(allocation) => Ok(&allocation.memory),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Object> {
        self.entries.values().map(|entry| &entry.object)
    }

    pub fn owned_by(&self, context: Inode) -> Vec<Handle> {
        let owned = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.context == context);
        owned.map(|(&handle, _)| handle).collect()
    }

    fn remove(&mut self, handle: Handle) -> Option<(Inode, Object)> {
        self.set_parents(handle, &[]);
        self.entries
            .remove(&handle)
            .map(|entry| (entry.context, entry.object))
    }
}

/// The events of a destroyed object that the application has read.
#[derive(Default)]
pub struct Reported {
    pub asynchronous: u32,
    pub completions: u32,
}

impl Kernel {
    /// Destroys an object at the application's request.
    pub(super) fn destroy(
        &mut self,
        context: Inode,
        handle: Handle,
        kind: Kind,
    ) -> Result<Reported, Errno> {
        // libmlx5 frees its UARs by itself, also under QPs that the application left behind.
        if kind != Kind::Uar && std::mem::take(&mut self.fail_next_destroy) {
            return Err(Errno::IO);
        }
        let refusal = match self.objects.get(context, handle, kind) {
            Err(errno) => Some(errno),
            Ok(_) if self.objects.entries[&handle].children > 0 => Some(Errno::BUSY),
            Ok(&Object::Qp(qpn)) if !self.card.groups_of(qpn).is_empty() => Some(Errno::BUSY),
            Ok(_) => None,
        };
        if let Some(errno) = refusal {
            self.refused_destroys += 1;
            return Err(errno);
        }
        Ok(self.release(handle))
    }

    pub(super) fn release(&mut self, handle: Handle) -> Reported {
        let mut reported = Reported::default();
        let Some((context, object)) = self.objects.remove(handle) else {
            return reported;
        };
        let shared = &mut self.card.shared;
        // The events of a closed context need not be taken back.
        let open = self.contexts.get_mut(&context);
        let is_open = open.is_some();
        match object {
            Object::Pd | Object::AddressHandle | Object::DeviceMemory(_) => {}
            Object::XrcDomain(open) => {
                if open.hold.map(drop).is_some()
                    && let Some(Ok(registry)) = self.card.registry()
                {
                    registry.sweep();
                }
            }
            Object::Region { key, .. } | Object::Window(key) => shared.keys.remove(key),
            Object::Uar(page) => drop(open.and_then(|context| context.uars.remove(&page))),
            Object::Flow(table) => {
                self.card.flows.remove(handle, table);
                if self.card.flows.is_empty() {
                    shared.network.refuse_frames();
                }
            }
            Object::Cq => {
                if let Some(cq) = shared.cqs.remove(Cqn(handle.0)).filter(|_| is_open) {
                    reported.asynchronous = cq.errors.close();
                    reported.completions = cq.channel.map_or(0, |channel| channel.close());
                }
            }
            Object::Srq(srqn) => {
                if let Some(srq) = shared.srqs.remove(&srqn).filter(|_| is_open) {
                    reported.asynchronous = srq.events.close();
                }
            }
            Object::Qp(qpn) => {
                if let Some(listener) = self.release_qp(handle, qpn).filter(|_| is_open) {
                    reported.asynchronous = listener.close();
                }
            }
        }
        reported
    }
}
