//! The header behind each buffer, and its way back to its pool from any thread.
//!
//! The pool's owner takes slots from a private list. A dropped slot goes on a shared stack, which
//! the owner empties in one swap, so there is no lock and no ABA problem. When the pool is dropped
//! it closes the stack, and the last slot to come home frees everything.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering, fence};

use crossbeam_utils::CachePadded;

use super::mapping::Mapping;
use crate::work::{Address, LocalKey, Sge, cold_path};

/// It lies outside the registered memory, where no device can write it.
#[repr(C, align(64))]
pub struct Header {
    /// The buffer's contents are the `len` bytes at `data`, which lie inside its room.
    data: *mut u8,
    key: LocalKey,
    len: u32,
    room: *mut u8,
    /// Each length follows a copy of the key, so that a post reads both in one load.
    room_key: LocalKey,
    room_len: u32,
    /// The next in the free list, the returned stack or a buffer list.
    next: *mut Header,
    sharers: AtomicUsize,
    home: *mut Home,
}

struct Home {
    returned: CachePadded<AtomicPtr<Header>>,
    /// The slots that have not come home for good, and one for the pool.
    outstanding: AtomicUsize,
    headers: *mut [Header],
    _memory: Mapping,
}

/// In `Home::returned` once the pool is gone.
const CLOSED: *mut Header = ptr::dangling_mut();

/// # Safety
/// The caller owns `count` of `outstanding`, and does not touch `home` again.
unsafe fn retire(home: *mut Home, count: usize) {
    // SAFETY: `home` lives while anything is outstanding; the one who takes it to zero is alone.
    unsafe {
        if (*home).outstanding.fetch_sub(count, Ordering::AcqRel) == count {
            let home = Box::from_raw(home);
            drop(Box::from_raw(home.headers));
        }
    }
}

/// The owner's end of a pool.
pub struct Slots {
    home: *mut Home,
    free: Cell<*mut Header>,
}

// SAFETY: the private list moves with its owner, and everything shared is atomic.
unsafe impl Send for Slots {}

impl Slots {
    /// Cuts `memory` into slots of `room_len` bytes, `stride` apart. `None` if out of memory.
    pub fn new(memory: Mapping, stride: usize, room_len: u32) -> Option<Self> {
        let count = memory.len() / stride.max(room_len as usize);
        let (start, key) = (memory.start().as_ptr(), memory.registration.local_key());
        let mut headers: Vec<Header> = Vec::new();
        headers.try_reserve_exact(count).ok()?;
        let home = Box::into_raw(Box::new(Home {
            returned: CachePadded::default(),
            outstanding: AtomicUsize::new(count + 1),
            headers: ptr::slice_from_raw_parts_mut(ptr::null_mut(), 0),
            _memory: memory,
        }));
        headers.extend((0..count).map(|index| Header {
            data: start.wrapping_add(index * stride),
            len: 0,
            key,
            room: start.wrapping_add(index * stride),
            room_key: key,
            room_len,
            next: ptr::null_mut(),
            sharers: AtomicUsize::new(0),
            home,
        }));
        let headers = Box::into_raw(headers.into_boxed_slice());
        let mut free: *mut Header = ptr::null_mut();
        // SAFETY: both allocations are new and ours alone, and `index` is in range.
        unsafe {
            (*home).headers = headers;
            for index in (0..count).rev() {
                let header = headers.cast::<Header>().add(index);
                (*header).next = mem::replace(&mut free, header);
            }
        }
        let free = Cell::new(free);
        Some(Self { home, free })
    }

    #[inline]
    pub fn take(&self) -> Option<Slot> {
        let mut header = self.free.get();
        if header.is_null() {
            // SAFETY: the pool keeps its home alive. Acquire pairs with the release in `Slot::drop`.
            header = unsafe {
                (*self.home)
                    .returned
                    .swap(ptr::null_mut(), Ordering::Acquire)
            };
        }
        let mut slot = Slot(NonNull::new(header)?);
        self.free.set(mem::take(&mut slot.header_mut().next));
        slot.select(0, 0);
        Some(slot)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: the slots on both lists are at home and ours; we own their counts and the pool's.
        unsafe {
            let mut at_home: usize = 0;
            for mut header in [
                self.free.get(),
                (*self.home).returned.swap(CLOSED, Ordering::Acquire),
            ] {
                while !header.is_null() {
                    at_home += 1;
                    header = (*header).next;
                }
            }
            retire(self.home, at_home + 1);
        }
    }
}

/// Sole ownership of one header and its room.
#[repr(transparent)]
pub struct Slot(NonNull<Header>);

// SAFETY: like a `Box`; going home is atomic.
unsafe impl Send for Slot {}
// SAFETY: a shared reference only reads.
unsafe impl Sync for Slot {}

impl Slot {
    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the home, and so the header, lives while this slot is outstanding.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn header_mut(&mut self) -> &mut Header {
        // SAFETY: as above, and this slot is the only way to it.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    pub fn as_raw(&self) -> *mut Header {
        self.0.as_ptr()
    }

    /// # Safety
    /// `header` came from `as_raw` of a slot that was then forgotten, and is taken back only once.
    #[inline(always)]
    pub unsafe fn from_raw(header: *mut Header) -> Self {
        // SAFETY: a slot's pointer is not null.
        Self(unsafe { NonNull::new_unchecked(header) })
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        let header = self.header();
        // SAFETY: the contents lie in this slot's room, which no peer has a key to. A device writes
        // it only while a queue, and not the user, owns the slot.
        unsafe { slice::from_raw_parts(header.data, header.len as usize) }
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let header = self.header();
        // SAFETY: as above, and the slot is borrowed mutably.
        unsafe { slice::from_raw_parts_mut(header.data, header.len as usize) }
    }

    #[inline]
    pub fn whole_room(&self) -> &[u8] {
        let header = self.header();
        // SAFETY: as for `bytes`.
        unsafe { slice::from_raw_parts(header.room, header.room_len as usize) }
    }

    /// How many bytes of the room lie before the contents.
    #[inline(always)]
    pub fn skipped(&self) -> u32 {
        (self.header().data.addr() - self.header().room.addr()) as u32
    }

    /// Makes the `len` bytes after the first `skip` the contents, as far as they are in the room.
    #[inline(always)]
    pub fn select(&mut self, skip: u32, len: u32) {
        let header = self.header_mut();
        let (mut skip, mut len) = (skip, len);
        if u64::from(skip) + u64::from(len) > u64::from(header.room_len) {
            cold_path();
            skip = skip.min(header.room_len);
            len = header.room_len - skip;
        }
        header.data = header.room.wrapping_add(skip as usize);
        header.len = len;
    }

    #[inline(always)]
    pub fn contents(&self) -> Sge {
        let header = self.header();
        Sge::new(Address::of(header.data), header.len, header.key)
    }

    #[inline(always)]
    pub fn room(&self) -> Sge {
        let header = self.header();
        // SAFETY: a pool refuses to make buffers of no bytes, or of 2 GiB.
        unsafe { std::hint::assert_unchecked(header.room_len as i32 > 0) };
        Sge::new(Address::of(header.room), header.room_len, header.room_key)
    }

    /// The slot after this one in a list. `Slot`'s own drop does not follow the link.
    #[inline]
    pub fn link(&self) -> &Option<Slot> {
        // SAFETY: an `Option<Slot>` is a nullable pointer, and an owned slot's link is null or owned.
        unsafe { &*(&raw const (*self.as_raw()).next).cast() }
    }

    #[inline]
    pub fn link_mut(&mut self) -> &mut Option<Slot> {
        // SAFETY: as above, and the slot is borrowed mutably.
        unsafe { &mut *(&raw mut (*self.as_raw()).next).cast() }
    }
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the slot's last use.
        unsafe { send_home(self.as_raw()) }
    }
}

/// # Safety
/// The caller owns the slot, and gives it up.
unsafe fn send_home(header: *mut Header) {
    // SAFETY: the home lives while the slot is outstanding, which it is until `retire`, or until
    // the exchange succeeds; neither is followed by another access.
    unsafe {
        let home = (*header).home;
        let mut top = (*home).returned.load(Ordering::Relaxed);
        while top != CLOSED {
            (*header).next = top;
            match (*home).returned.compare_exchange_weak(
                top,
                header,
                Ordering::Release,
                Ordering::Relaxed,
            ) {
                Ok(_) => return,
                Err(current) => top = current,
            }
        }
        retire(home, 1);
    }
}

/// Shared, read-only ownership of a slot.
pub struct SharedSlot(ManuallyDrop<Slot>);

impl SharedSlot {
    #[inline]
    pub fn new(mut slot: Slot) -> Self {
        *slot.header_mut().sharers.get_mut() = 1;
        Self(ManuallyDrop::new(slot))
    }

    /// # Safety
    /// `header` is that of a shared slot that was forgotten, and is taken back only once.
    #[inline(always)]
    pub unsafe fn from_raw(header: *mut Header) -> Self {
        // SAFETY: passed on from the caller; the inner slot is only ever lent immutably.
        Self(ManuallyDrop::new(unsafe { Slot::from_raw(header) }))
    }

    #[inline(always)]
    pub fn slot(&self) -> &Slot {
        &self.0
    }

    #[inline]
    pub fn into_sole(self) -> Result<Slot, Self> {
        // Acquire pairs with the release in `drop`: the other sharers have finished reading.
        if self.0.header().sharers.load(Ordering::Acquire) != 1 {
            return Err(self);
        }
        // SAFETY: this is the only sharer, and it is forgotten.
        Ok(unsafe { Slot::from_raw(ManuallyDrop::new(self).0.as_raw()) })
    }
}

impl Clone for SharedSlot {
    #[inline]
    fn clone(&self) -> Self {
        // A 64-bit count cannot be driven to overflow, even by forgetting clones.
        self.0.header().sharers.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the count now covers this owner.
        unsafe { Self::from_raw(self.0.as_raw()) }
    }
}

impl Drop for SharedSlot {
    #[inline]
    fn drop(&mut self) {
        if self.0.header().sharers.fetch_sub(1, Ordering::Release) == 1 {
            fence(Ordering::Acquire);
            // SAFETY: this was the last sharer.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
