//! Which QPs need attention: those whose record changed, whose timer ran out, or that were woken.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::atomic::Ordering::Acquire,
    time::Instant,
};

use crate::{ids::Qpn, memory::Memory};

struct Watch {
    record: Memory,
    seen: u64,
    qpn: Qpn,
}

/// The doorbell records, in one dense list: an idle QP costs a pass one load and one comparison.
#[derive(Default)]
pub struct Records {
    watches: Vec<Watch>,
    positions: BTreeMap<Qpn, usize>,
}

impl Records {
    pub fn watch(&mut self, qpn: Qpn, record: Memory) {
        self.forget(qpn);
        self.positions.insert(qpn, self.watches.len());
        self.watches.push(Watch {
            record,
            seen: 0,
            qpn,
        });
    }

    /// Returns whether the QP was watched.
    pub fn forget(&mut self, qpn: Qpn) -> bool {
        let Some(position) = self.positions.remove(&qpn) else {
            return false;
        };
        self.watches.swap_remove(position);
        if let Some(moved) = self.watches.get(position) {
            self.positions.insert(moved.qpn, position);
        }
        true
    }

    pub fn changed(&mut self) -> Vec<Qpn> {
        let mut changed = Vec::new();
        for watch in &mut self.watches {
            let now = watch.record.word64(0).load(Acquire);
            if now != watch.seen {
                watch.seen = now;
                changed.push(watch.qpn);
            }
        }
        changed
    }
}

#[derive(Default)]
pub struct Schedule {
    ready: Vec<Qpn>,
    is_ready: BTreeSet<Qpn>,
    timers: BTreeSet<(Instant, Qpn)>,
}

impl Schedule {
    pub fn wake(&mut self, qpn: Qpn) {
        if self.is_ready.insert(qpn) {
            self.ready.push(qpn);
        }
    }

    pub fn wake_at(&mut self, deadline: Instant, qpn: Qpn) {
        self.timers.insert((deadline, qpn));
    }

    pub fn take_ready(&mut self) -> Vec<Qpn> {
        self.is_ready.clear();
        mem::take(&mut self.ready)
    }

    /// Takes the timers that are due at `now`, or all of them if time does not count.
    pub fn take_expired(&mut self, now: Option<Instant>) -> BTreeSet<(Instant, Qpn)> {
        let later = now.map(|now| self.timers.split_off(&(now, Qpn(u32::MAX))));
        mem::replace(&mut self.timers, later.unwrap_or_default())
    }
}
