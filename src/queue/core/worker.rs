//! What the queues of one worker share.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::{CqCore, ReceiveQueue, Table};
use crate::error::{Error, Result};
use crate::memory::{Buffer, BufferPool};
use crate::mlx5::Doorbell;
use crate::verbs::{CqId, DomainId, ProtectionDomain, SrqId};
use crate::work::{PostError, Sge};

/// The queues of one kind, oldest first. Each takes itself out when it is dropped.
pub struct Members<Id, Queue>(RefCell<BTreeMap<Id, Weak<Queue>>>);

impl<Id: Ord, Queue> Members<Id, Queue> {
    pub fn add(&self, id: Id, queue: Queue) -> Rc<Queue> {
        let queue = Rc::new(queue);
        self.0.borrow_mut().insert(id, Rc::downgrade(&queue));
        queue
    }

    pub fn remove(&self, id: &Id) {
        self.0.borrow_mut().remove(id);
    }

    pub fn get(&self, id: &Id) -> Option<Rc<Queue>> {
        self.0.borrow().get(id)?.upgrade()
    }

    pub fn all(&self) -> Vec<Rc<Queue>> {
        self.0.borrow().values().filter_map(Weak::upgrade).collect()
    }
}

/// A place for the results of atomics that nobody wants.
#[derive(Clone)]
pub struct Scratch {
    pub word: Sge,
    /// A worker that was restored without its verbs objects leaves the memory with those.
    pub memory: Option<Arc<Buffer>>,
}

pub struct WorkerCore {
    pub table: Rc<Table>,
    pub domain: DomainId,
    pub is_direct: bool,
    pub has_atomics: bool,
    pub blueflame: bool,
    pub cqs: Members<CqId, CqCore>,
    pub srqs: Members<SrqId, ReceiveQueue>,
    pub(super) doorbells: RefCell<Vec<Rc<Doorbell>>>,
    pub(super) scratch: OnceCell<Scratch>,
    pub(super) has_moved: Cell<bool>,
}

impl WorkerCore {
    pub fn new(domain: DomainId, is_direct: bool, has_atomics: bool, blueflame: bool) -> Rc<Self> {
        Rc::new(Self {
            table: Table::empty(),
            domain,
            is_direct,
            has_atomics,
            blueflame,
            cqs: Members(RefCell::default()),
            srqs: Members(RefCell::default()),
            doorbells: RefCell::default(),
            scratch: OnceCell::new(),
            has_moved: Cell::new(false),
        })
    }

    /// Refuses a worker that a snapshot has taken over.
    pub fn check_present(&self) -> Result<()> {
        match self.has_moved.get() {
            false => Ok(()),
            true => Err(Error::invalid(
                "a snapshot has taken this worker's queues over; use those that are restored from it",
            )),
        }
    }

    /// The error of a call that needs a verbs object, on a queue that has none.
    pub fn without_verbs(&self) -> Error {
        self.check_present().err().unwrap_or_else(|| {
            Error::unsupported(
                "the queue was restored without its verbs objects, so it can only post and poll; \
                 restore it with `Snapshot::restore_with` for anything else",
            )
        })
    }

    /// The first call registers it, on the domain that `domain` gives.
    pub fn scratch_word(
        &self,
        domain: impl FnOnce() -> Option<ProtectionDomain>,
    ) -> Result<Sge, PostError> {
        if !self.has_atomics {
            return Err(PostError::NoAtomics);
        }
        if let Some(scratch) = self.scratch.get() {
            return Ok(scratch.word);
        }
        let pool = domain()
            .ok_or_else(|| self.without_verbs())
            .and_then(|domain| BufferPool::new(&domain, 1, 8));
        let memory = pool.and_then(|pool| Ok(pool.take()?));
        let memory = memory.map_err(|error| PostError::Provider {
            errno: error.os_error().unwrap_or(libc::ENOMEM),
        })?;
        let (word, memory) = (memory.slot().room(), Some(Arc::new(memory)));
        Ok(self.scratch.get_or_init(|| Scratch { word, memory }).word)
    }

    /// The state of `register`, which every queue pair that rings it must share.
    ///
    /// # Safety
    /// `register` and `half_bytes` are from the layout of a queue pair that stays alive while the
    /// result is rung. If it `is_private`, only this worker rings it.
    pub unsafe fn doorbell(
        &self,
        register: *mut u64,
        half_bytes: usize,
        is_private: bool,
    ) -> Rc<Doorbell> {
        // SAFETY: passed on from the caller.
        let fresh = unsafe { Doorbell::new(register, half_bytes, is_private && self.blueflame) };
        let mut known = self.doorbells.borrow_mut();
        match known.iter_mut().find(|known| known.register() == register) {
            Some(in_use) if Rc::strong_count(in_use) > 1 => in_use.clone(),
            // The program may have freed that register, and been given another at its address.
            Some(idle) => {
                *idle = Rc::new(fresh.turned(idle.is_on_second_half()));
                idle.clone()
            }
            None => {
                known.push(Rc::new(fresh));
                known[known.len() - 1].clone()
            }
        }
    }
}
