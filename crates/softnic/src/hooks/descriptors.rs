//! Which descriptors are the soft NIC's, answered without a lock.

use std::{
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::io::Errno;

use super::{next, process};
use crate::ids::Inode;

/// A tag of the file behind each of our descriptors, and zero for all others. It spans the
/// kernel's default ceiling on descriptors; pages that are never written cost nothing.
static TAGS: [AtomicU32; 1 << 20] = [const { AtomicU32::new(0) }; 1 << 20];

fn tag(file: Inode) -> u32 {
    file.0 as u32 | 1 << 31
}

/// `fstat` without the disguise.
pub fn status(descriptor: RawFd) -> Option<libc::stat> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: the buffer is a `stat`, and a success fills it.
    unsafe { (next::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }
}

/// Asks to be told when the application closes `descriptor`.
pub fn track(descriptor: &OwnedFd) -> Result<Inode, Errno> {
    let slot = TAGS
        .get(descriptor.as_raw_fd() as usize)
        .ok_or(Errno::MFILE)?;
    let file = Inode(status(descriptor.as_raw_fd()).ok_or(Errno::BADF)?.st_ino);
    slot.store(tag(file), Relaxed);
    Ok(file)
}

/// The file that closing `descriptor` ends, if it is one of ours.
pub fn untrack(descriptor: RawFd) -> Option<Inode> {
    let slot = TAGS.get(usize::try_from(descriptor).ok()?)?;
    if slot.load(Relaxed) == 0 || process::is_vfork_child() {
        return None;
    }
    // `dup2` and `close_range` end a descriptor unseen, and then its number is used again.
    let expected = slot.swap(0, Relaxed);
    Some(Inode(status(descriptor)?.st_ino)).filter(|&file| tag(file) == expected)
}
