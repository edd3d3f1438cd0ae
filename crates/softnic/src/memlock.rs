//! Counts pinned pages against `RLIMIT_MEMLOCK`, for the whole process, as the kernel does.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::{
    io::Errno,
    param::page_size,
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

static PINNED_BYTES: AtomicU64 = AtomicU64::new(0);
static ENFORCED: AtomicBool = AtomicBool::new(true);

pub fn enforce(on: bool) {
    ENFORCED.store(on, Relaxed);
}

/// Pages that count as pinned until this is dropped.
pub struct Charge(u64);

impl Charge {
    /// Charges every page that `start..end` touches, even one that is pinned already.
    pub fn new(start: u64, end: u64) -> Result<Self, Errno> {
        let page = page_size() as u64;
        let bytes = end.checked_next_multiple_of(page).ok_or(Errno::INVAL)? - start / page * page;
        let limit = limit();
        if limit == 0 {
            return Err(Errno::PERM);
        }
        let add = |pinned: u64| pinned.checked_add(bytes).filter(|&total| total <= limit);
        PINNED_BYTES
            .fetch_update(Relaxed, Relaxed, add)
            .map_err(|_| Errno::NOMEM)?;
        Ok(Self(bytes))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        PINNED_BYTES.fetch_sub(self.0, Relaxed);
    }
}

fn limit() -> u64 {
    let privileged =
        || capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if !ENFORCED.load(Relaxed) || privileged() {
        return u64::MAX;
    }
    getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX)
}
