//! Registers the memory of transfers, and keeps what may be kept.
//!
//! A registration outlives its transfer only inside a range that has been declared, and whoever
//! declares a range withdraws it before its pages go. So no entry is ever stale.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Messenger;
use super::layout::Layout;
use super::wire::Place;
use crate::{Access, LocalKey, ProtectionDomain, Registration};

/// The same memory, registered for each rail.
#[derive(Clone)]
pub struct Pinned(Rc<Vec<Rc<Registration>>>);

impl Pinned {
    pub fn key(&self, rail: usize) -> LocalKey {
        self.0[rail].local_key()
    }

    /// As dropping it. False if that should have ended its keys, and the device refused.
    #[must_use]
    pub fn revoke(self) -> bool {
        let rails = Rc::into_inner(self.0).into_iter().flatten();
        (rails.filter_map(Rc::into_inner)).all(Registration::deregister)
    }

    /// What a peer needs to reach the first `len` bytes of `layout`, which is contiguous.
    pub fn place(&self, layout: &Layout, len: usize) -> Place {
        let mut place = Place::default();
        place.address.set(layout.span(len).addr() as u64);
        for (key, registration) in place.keys.iter_mut().zip(&*self.0) {
            key.set(registration.remote().start().key().get());
        }
        place
    }
}

/// What the registration cache holds, and how it has fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheUsage {
    /// The ranges that are registered now.
    pub entries: usize,
    /// Their size in all.
    pub bytes: usize,
    /// The transfers that found their memory registered.
    pub hits: u64,
    /// The transfers that had to register it.
    pub misses: u64,
}

struct Declared {
    bytes: *mut [u8],
    /// With the time of its last use.
    pinned: Option<(Pinned, u64)>,
}

pub struct Cache {
    domains: Vec<ProtectionDomain>,
    most_entries: usize,
    most_bytes: usize,
    /// By their first address. No two overlap.
    declared: BTreeMap<usize, Declared>,
    /// The first address of each registered range, by the time of its last use.
    by_age: BTreeMap<u64, usize>,
    usage: CacheUsage,
}

/// A key that lets a peer write is never kept: the memory is lent as `&[u8]` again afterwards.
const KEPT_ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_READ);

impl Cache {
    pub fn new(domains: Vec<ProtectionDomain>, most_entries: usize, most_bytes: usize) -> Self {
        Self {
            domains,
            most_entries,
            most_bytes,
            declared: BTreeMap::new(),
            by_age: BTreeMap::new(),
            usage: CacheUsage::default(),
        }
    }

    /// The declared range that holds all of `span`, if it is one that could be kept.
    fn range_around(&self, span: *mut [u8]) -> Option<usize> {
        let (&start, range) = self.declared.range(..=span.addr()).next_back()?;
        let fits = self.most_entries > 0 && range.bytes.len() <= self.most_bytes;
        (fits && span.addr() + span.len() <= start + range.bytes.len()).then_some(start)
    }

    pub fn would_keep(&self, layout: &Layout) -> bool {
        self.range_around(layout.span(layout.len())).is_some()
    }

    /// Registers the first `len` bytes of `layout`, if that can be done. The caller drops the
    /// result before the layout.
    pub fn pin(&mut self, layout: &Layout, len: usize, access: Access) -> Option<Pinned> {
        let span = layout.span(len);
        if span.is_empty() {
            return Some(Pinned(Rc::default()));
        }
        let start = self.range_around(span);
        let kept = start.filter(|_| KEPT_ACCESS.contains(access));
        kept.and_then(|start| self.pin_declared(start)).or_else(|| {
            self.usage.misses += 1;
            self.register(span, access)
        })
    }

    fn pin_declared(&mut self, start: usize) -> Option<Pinned> {
        let bytes = self.declared.get(&start)?.bytes;
        let pinned = match self.release(start) {
            Some(pinned) => {
                self.usage.hits += 1;
                pinned
            }
            None => {
                while self.usage.entries >= self.most_entries
                    || self.usage.bytes + bytes.len() > self.most_bytes
                {
                    self.evict_oldest()?;
                }
                let pinned = self.register(bytes, KEPT_ACCESS)?;
                self.usage.misses += 1;
                pinned
            }
        };
        let now = self.usage.hits + self.usage.misses;
        self.declared.get_mut(&start)?.pinned = Some((pinned.clone(), now));
        self.by_age.insert(now, start);
        self.usage.entries += 1;
        self.usage.bytes += bytes.len();
        Some(pinned)
    }

    fn release(&mut self, start: usize) -> Option<Pinned> {
        let range = self.declared.get_mut(&start)?;
        let (pinned, used) = range.pinned.take()?;
        self.by_age.remove(&used);
        self.usage.entries -= 1;
        self.usage.bytes -= range.bytes.len();
        Some(pinned)
    }

    fn evict_oldest(&mut self) -> Option<()> {
        let (_, &start) = self.by_age.first_key_value()?;
        self.release(start).map(drop)
    }

    /// What the cache has pinned may be what is in the way, so a failure empties it and tries again.
    fn register(&mut self, bytes: *mut [u8], access: Access) -> Option<Pinned> {
        self.register_once(bytes, access).or_else(|| {
            self.evict_oldest()?;
            while self.evict_oldest().is_some() {}
            self.register_once(bytes, access)
        })
    }

    fn register_once(&self, bytes: *mut [u8], access: Access) -> Option<Pinned> {
        let mut rails: Vec<Rc<Registration>> = Vec::new();
        for domain in &self.domains {
            let first = self.domains.iter().position(|other| other == domain)?;
            let registration = match rails.get(first) {
                Some(shared) => shared.clone(),
                // SAFETY: the memory is a layout's, which outlives the result, or a declared
                // range's. Peers may write only to a target's layout, which nothing else refers to.
                None => Rc::new(
                    unsafe { Registration::new(domain, bytes.cast(), bytes.len(), access) }.ok()?,
                ),
            };
            rails.push(registration);
        }
        Some(Pinned(rails.into()))
    }

    /// # Safety
    /// As for [`Messenger::cache_memory`].
    pub unsafe fn declare(&mut self, bytes: *mut [u8]) {
        self.invalidate(bytes.addr(), bytes.len());
        if !bytes.is_empty() {
            let pinned = None;
            self.declared
                .insert(bytes.addr(), Declared { bytes, pinned });
        }
    }

    pub fn invalidate(&mut self, start: usize, len: usize) {
        let end = start.saturating_add(len);
        while let Some((&first, range)) = self.declared.range(..end).next_back()
            && len > 0
            && first + range.bytes.len() > start
        {
            self.release(first);
            self.declared.remove(&first);
        }
    }
}

impl Messenger {
    /// Lets the cache keep the registration of the caller's own `len` bytes at `start`, as it does
    /// a [`Block`](super::Block)'s. Peers that are sent any of them can read all of them.
    ///
    /// # Safety
    /// The memory is writable. It is not freed, unmapped or given other pages before it has been
    /// [invalidated](Self::invalidate_memory) or the messenger has been dropped.
    pub unsafe fn cache_memory(&mut self, start: *mut u8, len: usize) {
        let bytes = std::ptr::slice_from_raw_parts_mut(start, len);
        // SAFETY: passed on from the caller.
        unsafe { self.hub.cache.borrow_mut().declare(bytes) }
    }

    /// Makes the cache forget every range that overlaps the `len` bytes at `start`. Later transfers
    /// register them afresh.
    pub fn invalidate_memory(&mut self, start: *const u8, len: usize) {
        self.hub.cache.borrow_mut().invalidate(start.addr(), len);
    }

    /// What the registration cache holds.
    pub fn cache_usage(&self) -> CacheUsage {
        self.hub.cache.borrow().usage
    }
}
