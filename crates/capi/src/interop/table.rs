//! From a verbs object's address to the handle that drives it, in a few instructions and without a lock.
//!
//! Verbs has no spare field for that: the context pointers are the program's.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use crate::cq::m5d_cq;
use crate::qp::m5d_qp;
use crate::srq::m5d_srq;
use crate::sys::{ibv_cq, ibv_qp, ibv_srq};

pub(crate) static QPS: Table<ibv_qp, m5d_qp> = Table::new();
pub(crate) static CQS: Table<ibv_cq, m5d_cq> = Table::new();
pub(crate) static SRQS: Table<ibv_srq, m5d_srq> = Table::new();

/// Half a megabyte of zeros, of which only the pages in use take memory.
const BUCKET_BITS: u32 = 14;

/// A slot is never freed or unlinked, only emptied and used again. So a reader may walk a chain while
/// another thread changes its other entries.
#[repr(C, align(32))]
struct Slot<Handle> {
    object: AtomicPtr<c_void>,
    handle: AtomicPtr<Handle>,
    next: AtomicPtr<Self>,
}

impl<Handle> Slot<Handle> {
    const fn empty() -> Self {
        Self {
            object: AtomicPtr::new(ptr::null_mut()),
            handle: AtomicPtr::new(ptr::null_mut()),
            next: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// The first slot from here on that holds `object`, or else the last of the chain.
    #[inline(always)]
    fn seek(&self, object: *mut c_void) -> Result<&Self, &Self> {
        let mut slot = self;
        while slot.object.load(Acquire) != object {
            // SAFETY: a link is null, or to a slot that is never freed.
            slot = unsafe { slot.next.load(Acquire).as_ref() }.ok_or(slot)?;
        }
        Ok(slot)
    }
}

#[cold]
fn rarely() {}

#[repr(C)]
pub(crate) struct Table<Object, Handle> {
    buckets: [Slot<Handle>; 1 << BUCKET_BITS],
    /// Keeps two writers from taking one empty slot.
    writing: Mutex<PhantomData<fn(Object)>>,
}

impl<Object, Handle> Table<Object, Handle> {
    const fn new() -> Self {
        Self {
            buckets: [const { Slot::empty() }; 1 << BUCKET_BITS],
            writing: Mutex::new(PhantomData),
        }
    }

    /// Threads' heaps lie at multiples of 64 MiB, so the bits above must count too.
    #[inline(always)]
    fn bucket(&self, object: *mut Object) -> &Slot<Handle> {
        const GOLDEN_RATIO: u32 = 0x9e37_79b1;
        &self.buckets
            [((object.addr() as u32).wrapping_mul(GOLDEN_RATIO) >> (32 - BUCKET_BITS)) as usize]
    }

    #[inline(always)]
    pub(crate) fn find(&self, object: NonNull<Object>) -> Option<NonNull<Handle>> {
        let (mut slot, wanted) = (self.bucket(object.as_ptr()), object.as_ptr().cast());
        if slot.object.load(Acquire) != wanted {
            rarely();
            slot = slot.seek(wanted).ok()?;
        }
        // SAFETY: the handle was stored before the object, and is never cleared.
        Some(unsafe { NonNull::new_unchecked(slot.handle.load(Relaxed)) })
    }

    /// `object` is not in the table.
    pub(crate) fn insert(&self, object: *mut Object, handle: NonNull<Handle>) {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = self
            .bucket(object)
            .seek(ptr::null_mut())
            .unwrap_or_else(|last| {
                let added: &Slot<Handle> = Box::leak(Box::new(Slot::empty()));
                last.next.store(ptr::from_ref(added).cast_mut(), Release);
                added
            });
        slot.handle.store(handle.as_ptr(), Relaxed);
        slot.object.store(object.cast(), Release);
    }

    /// Call it before the object is destroyed, and its address can be another's.
    pub(crate) fn remove(&self, object: *mut Object) {
        if let Ok(slot) = self.bucket(object).seek(object.cast()) {
            slot.object.store(ptr::null_mut(), Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(address: usize) -> NonNull<u8> {
        NonNull::new(ptr::without_provenance_mut(address)).unwrap()
    }

    fn slots(table: &Table<u8, u8>) -> usize {
        // SAFETY: a link is null, or to a slot that is never freed.
        let next = |slot: &&Slot<u8>| unsafe { slot.next.load(Acquire).as_ref() };
        table
            .buckets
            .iter()
            .flat_map(|first| std::iter::successors(Some(first), next))
            .count()
    }

    /// Addresses that differ only above bit 31 share a bucket.
    #[test]
    fn threads_on_one_chain_find_just_their_own() {
        static TABLE: Table<u8, u8> = Table::new();
        std::thread::scope(|scope| {
            for thread in 1..=4 {
                scope.spawn(move || {
                    for round in 1..20_000 {
                        let (object, handle) = (at((round * 8 + thread) << 32), at(round));
                        assert_eq!(TABLE.find(object), None);
                        TABLE.insert(object.as_ptr(), handle);
                        assert_eq!(TABLE.find(object), Some(handle));
                        TABLE.remove(object.as_ptr());
                    }
                });
            }
        });
        assert!(slots(&TABLE) < (1 << BUCKET_BITS) + 8);
    }

    #[test]
    fn it_holds_more_than_it_has_buckets() {
        static TABLE: Table<u8, u8> = Table::new();
        let objects = || (1..=50_000).map(|index| (index, at(0x5555_0000_0000 + 720 * index)));
        objects().for_each(|(index, object)| TABLE.insert(object.as_ptr(), at(index)));
        objects()
            .step_by(2)
            .for_each(|(_, object)| TABLE.remove(object.as_ptr()));
        assert!(
            objects()
                .all(|(index, object)| TABLE.find(object) == (index % 2 == 0).then(|| at(index)))
        );
    }
}
