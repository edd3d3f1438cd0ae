//! Posts and polls that take verbs' own structs, and follow its rules in place of the engine's.
//!
//! Nothing is signalled that the program did not ask for, and no post is refused for want of room on
//! the completion queue. Credits are still counted, so these calls and the native ones can be mixed.

mod case;
mod poll;
mod receive;
mod request;
mod send;
mod ways;

use std::cell::Cell;
use std::ffi::c_int;
use std::slice;

use self::ways::Ways;
use super::SendSpec;
use super::ledger::SendLedger;
use crate::sys;
use crate::verbs::QpKind;
use crate::work::{Address, Flags, LocalKey, PostError, Sge};

/// Why verbs would refuse a request.
#[derive(Clone, Copy)]
struct Errno(c_int);

impl Errno {
    const INVALID: Self = Self(libc::EINVAL);
    const NO_ROOM: Self = Self(libc::ENOMEM);
    const UNSUPPORTED: Self = Self(libc::EOPNOTSUPP);
}

impl From<PostError> for Errno {
    fn from(error: PostError) -> Self {
        match error {
            PostError::Provider { errno } => Self(errno),
            PostError::QueueFull => Self::NO_ROOM,
            _ => Self::INVALID,
        }
    }
}

/// What a send queue keeps for the look-alike of `ibv_post_send`.
#[repr(C)]
pub struct VerbsRules {
    /// They are shut unless the queue is a direct one whose latest request came through here, and left
    /// nothing special for the next.
    ways: Cell<&'static Ways>,
    /// The flags of verbs that every request has.
    forced_flags: u32,
    /// How many blocks its requests have taken beyond one each. It wraps.
    pub(super) extra_blocks: Cell<u32>,
    /// The program's `max_send_wr`.
    pub(super) depth: u64,
    /// For each mix of the fence, signal and solicit flags of verbs.
    flags: [Flags; 8],
    pub(super) kind: QpKind,
    /// Where libmlx5 keeps the vector inside an address handle, once that has been looked up.
    vector_offset: Cell<Option<usize>>,
    /// On the fallback: the end of the latest unsignalled request.
    unsignalled_until: Cell<u64>,
}

impl VerbsRules {
    pub fn new(spec: &SendSpec) -> Self {
        let translate = |verbs: usize| -> Flags {
            let has = |bit: u32| -> bool { verbs as u32 & bit != 0 };
            let mut flags = Flags::empty();
            flags.set(Flags::FENCE, has(sys::IBV_SEND_FENCE));
            flags.set(
                Flags::SIGNALED,
                has(sys::IBV_SEND_SIGNALED) || spec.signals_all,
            );
            flags.set(Flags::SOLICITED, has(sys::IBV_SEND_SOLICITED));
            flags
        };
        Self {
            ways: Cell::new(Ways::shut()),
            forced_flags: sys::IBV_SEND_SIGNALED * u32::from(spec.signals_all),
            extra_blocks: Cell::new(0),
            depth: spec.depth as u64,
            flags: std::array::from_fn(translate),
            kind: spec.kind,
            vector_offset: Cell::new(None),
            unsignalled_until: Cell::new(0),
        }
    }

    pub fn signals_all(&self) -> bool {
        self.flags[0].contains(Flags::SIGNALED)
    }

    #[inline(always)]
    fn flags_of(&self, verbs: u32) -> Flags {
        self.flags[verbs as usize % 8]
    }

    /// Sends the next request the long way.
    #[inline(always)]
    pub fn shut(&self) {
        self.ways.set(Ways::shut());
    }

    fn is_shut(&self) -> bool {
        std::ptr::eq(self.ways.get(), Ways::shut())
    }

    pub fn restart(&self) {
        self.shut();
        self.unsignalled_until.set(0);
    }

    /// Whether the latest request of the fallback is under way, and will yield no completion.
    pub fn ends_unsignalled(&self, ledger: &SendLedger) -> bool {
        ledger.blocks_in_use() > 0 && self.unsignalled_until.get() == ledger.producer.get()
    }
}

/// # Safety
/// `first` is `count` pieces, unless that is zero.
#[inline(always)]
unsafe fn list<'a>(first: *const sys::ibv_sge, count: usize) -> &'a [sys::ibv_sge] {
    match count {
        0 => &[],
        // SAFETY: passed on from the caller.
        _ => unsafe { slice::from_raw_parts(first, count) },
    }
}

#[inline(always)]
fn piece(piece: &sys::ibv_sge) -> Sge {
    Sge::new(
        Address::new(piece.addr),
        piece.length,
        LocalKey::new(piece.lkey),
    )
}

/// Leaves out the empty ones, whose count the device would read as 2 GiB.
#[inline(always)]
fn pieces(list: &[sys::ibv_sge]) -> impl Iterator<Item = Sge> + Clone {
    list.iter().map(piece).filter(|piece| !piece.is_empty())
}

/// # Safety
/// `piece` is not empty, and the CPU may read it at its address.
#[inline(always)]
unsafe fn bytes_of<'a>(piece: Sge) -> &'a [u8] {
    let start: *const u8 = std::ptr::with_exposed_provenance(piece.address.get() as usize);
    // SAFETY: passed on from the caller.
    unsafe { slice::from_raw_parts(start, piece.len as usize) }
}
