//! Which code posts a request: a table for each transport, by opcode and flags.

use std::ffi::c_int;

use super::VerbsRules;
use super::case::{Case, Payload};
use crate::queue::core::SendQueue;
use crate::sys;
use crate::verbs::QpKind;
use crate::work::{Flags, Opcode, Shape};

type Request = sys::ibv_send_wr;

/// Both are called as `post_like_verbs` is, for a request that has their place in the table.
#[derive(Clone, Copy)]
pub struct Way {
    /// Posts a list of one request, by any means.
    pub alone: unsafe fn(&SendQueue, *mut Request, *mut *mut Request) -> c_int,
    /// Writes a request without its doorbell, and tells whether it did.
    pub listed: unsafe fn(&SendQueue, *const Request) -> bool,
}

const NO_WAY: Way = Way {
    alone: SendQueue::post_list,
    listed: |_, _| false,
};

/// Tries each of the cases, and then goes the way `$next`.
macro_rules! way {
    ($($case:expr),+ => $next:expr) => {{
        #[inline(never)]
        unsafe fn alone(queue: &SendQueue, request: *mut Request, refused: *mut *mut Request) -> c_int {
            // SAFETY: see `Way`.
            unsafe { if $($case.write(queue, request, true))||+ { 0 } else { ($next.alone)(queue, request, refused) } }
        }

        #[inline(never)]
        unsafe fn listed(queue: &SendQueue, request: *const Request) -> bool {
            // SAFETY: see `Way`.
            unsafe { $($case.write(queue, request, false))||+ || ($next.listed)(queue, request) }
        }

        Way { alone, listed }
    }};
}

/// The fence, signal, solicit and inline flags of verbs.
const MIXES: usize = 16;

#[derive(Clone, Copy)]
struct Row {
    one_piece: [Way; MIXES],
    /// For any other number of pieces.
    list: Way,
}

/// `registered` and `inline` each have ways without a signal, with one, and for any flags.
const fn row(registered: [Way; 3], inline: [Way; 3], list: Way) -> Row {
    let (mut one_piece, mut mix) = ([NO_WAY; MIXES], 0);
    while mix < MIXES as u32 {
        let ways = if mix & sys::IBV_SEND_INLINE == 0 {
            registered
        } else {
            inline
        };
        one_piece[mix as usize] = match mix & !sys::IBV_SEND_INLINE {
            0 => ways[0],
            sys::IBV_SEND_SIGNALED => ways[1],
            _ => ways[2],
        };
        mix += 1;
    }
    Row { one_piece, list }
}

macro_rules! by_flags {
    ($case:expr => $next:expr) => {
        [
            way!(Case { flags: Some(Flags::empty()), ..$case } => $next),
            way!(Case { flags: Some(Flags::SIGNALED), ..$case } => $next),
            way!($case => $next),
        ]
    };
}

/// The row of an opcode that can carry inline data, or of an atomic.
macro_rules! row {
    (message: $is_datagram:literal, $opcode:ident, $shape:ident) => {{
        const CASE: Case = Case::new($is_datagram, Opcode::$opcode, Shape::$shape);
        const LONGER: Way = way!(CASE.of(Payload::InTwoSegments), CASE.of(Payload::InMore) => NO_WAY);
        const GATHERED: Way = way!(CASE.of(Payload::Gathered) => NO_WAY);
        let inline = by_flags!(CASE.of(Payload::InOneSegment) => LONGER);
        row(by_flags!(CASE => NO_WAY), inline, way!(CASE.of(Payload::Listed) => GATHERED))
    }};
    (atomic: $opcode:ident) => {
        row(by_flags!(Case::new(false, Opcode::$opcode, Shape::Atomic) => NO_WAY), [NO_WAY; 3], NO_WAY)
    };
}

const READ: Case = Case::new(false, Opcode::Read, Shape::Remote);
const FRAME: Case = Case::new(false, Opcode::Frame, Shape::Frame);

const OPCODES: usize = sys::IBV_WR_ATOMIC_FETCH_AND_ADD as usize + 1;

/// The rows of the first opcodes of verbs, taken apart so that an index is a shift.
pub struct Ways {
    one_piece: [[Way; MIXES]; OPCODES],
    lists: [Way; OPCODES],
}

impl Ways {
    const NONE: Self = Self {
        one_piece: [[NO_WAY; MIXES]; OPCODES],
        lists: [NO_WAY; OPCODES],
    };

    const UNRELIABLE: Self = Self::NONE
        .with(sys::IBV_WR_SEND, row!(message: false, Send, Plain))
        .with(
            sys::IBV_WR_SEND_WITH_IMM,
            row!(message: false, SendImmediate, Plain),
        )
        .with(sys::IBV_WR_RDMA_WRITE, row!(message: false, Write, Remote))
        .with(
            sys::IBV_WR_RDMA_WRITE_WITH_IMM,
            row!(message: false, WriteImmediate, Remote),
        );

    const RELIABLE: Self = Self::UNRELIABLE
        .with(
            sys::IBV_WR_RDMA_READ,
            row(
                by_flags!(READ => NO_WAY),
                [NO_WAY; 3],
                way!(READ.of(Payload::Listed) => NO_WAY),
            ),
        )
        .with(sys::IBV_WR_ATOMIC_CMP_AND_SWP, row!(atomic: CompareSwap))
        .with(sys::IBV_WR_ATOMIC_FETCH_AND_ADD, row!(atomic: FetchAdd));

    const DATAGRAM: Self = Self::NONE
        .with(sys::IBV_WR_SEND, row!(message: true, Send, Plain))
        .with(
            sys::IBV_WR_SEND_WITH_IMM,
            row!(message: true, SendImmediate, Plain),
        );

    const ETHERNET: Self = Self::NONE.with(
        sys::IBV_WR_SEND,
        row(
            by_flags!(FRAME => NO_WAY),
            [way!(FRAME.of(Payload::InMore) => NO_WAY); 3],
            NO_WAY,
        ),
    );

    const fn with(mut self, opcode: sys::ibv_wr_opcode, row: Row) -> Self {
        self.one_piece[opcode as usize] = row.one_piece;
        self.lists[opcode as usize] = row.list;
        self
    }

    #[inline(always)]
    pub fn shut() -> &'static Self {
        static SHUT: Ways = Ways::NONE;
        &SHUT
    }

    pub fn of(kind: QpKind) -> &'static Self {
        match kind {
            QpKind::Reliable => &Self::RELIABLE,
            QpKind::Unreliable => &Self::UNRELIABLE,
            QpKind::Datagram => &Self::DATAGRAM,
            QpKind::Ethernet => &Self::ETHERNET,
            _ => Self::shut(),
        }
    }
}

impl VerbsRules {
    /// The way of a request that has one piece.
    ///
    /// # Safety
    /// `request` is as `ibv_post_send` needs it.
    #[inline(always)]
    pub(super) unsafe fn way_for(&self, request: *const Request) -> Option<&'static Way> {
        // SAFETY: every request has these fields.
        unsafe {
            let row = self.ways.get().one_piece.get((*request).opcode as usize)?;
            ((*request).num_sge == 1)
                .then(|| &row[((*request).send_flags | self.forced_flags) as usize % MIXES])
        }
    }

    /// The way of a request that has any number.
    ///
    /// # Safety
    /// As for [`way_for`](Self::way_for).
    #[inline(always)]
    pub(super) unsafe fn list_way_for(&self, request: *const Request) -> Option<&'static Way> {
        // SAFETY: every request has an opcode.
        self.ways
            .get()
            .lists
            .get(unsafe { (*request).opcode } as usize)
    }
}
