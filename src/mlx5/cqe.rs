//! The fields of a CQE.

#![deny(unsafe_code)]

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::wqe;
use crate::work::{Arrival, Details, Fault, Lid, Notice, Opcode, QpNumber, Status};

pub const OWNER: u8 = 0x01;
const SOLICITED: u8 = 0x02;
const FORMAT: u8 = 0x0c;
const SCATTERED_32: u8 = 0x04;
const SCATTERED_64: u8 = 0x08;
const COMPRESSED: u8 = 0x0c;

const IP_AND_TRANSPORT_OK: u8 = 0x06;

const SEND_DONE: u8 = 0;
const SEND_ERROR: u8 = 13;
const RECEIVE_ERROR: u8 = 14;
/// The device never writes this opcode, so the engine has it for its marks.
const INVALID: u8 = 15;
/// In the place of a [`Mark`].
const PARKED: u8 = 0x70;

/// A queue pair's number and a WQE's opcode as a CQE has them, which is cheaper to compare than to
/// take apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpKey(u32);

impl QpKey {
    /// Equals no queue pair's key: that number addresses multicast groups.
    pub const NONE: Self = Self(u32::MAX);

    #[inline(always)]
    pub const fn number(self) -> QpNumber {
        QpNumber::new(u32::from_be(self.0) & 0xff_ffff)
    }
}

/// What the engine leaves in place of a CQE that it took out of turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Mark {
    /// Nothing is to be reported here.
    Skip,
    /// The next completion that was set aside is to be reported here.
    SetAside,
}

/// The 64 bytes that the device writes for a completion.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct Cqe {
    pub(super) unused_head: [u8; 17],
    pub(super) path: u8,
    pub(super) unused_reserved: [u8; 4],
    pub(super) source_lid: U16,
    pub(super) source: U32,
    /// Of an Ethernet frame: which of its headers are sound.
    pub(super) checks: u8,
    pub(super) unused_middle: [u8; 7],
    pub(super) immediate: U32,
    pub(super) unused_tag: [u8; 4],
    pub(super) byte_count: U32,
    /// In an error CQE, its last two bytes are the vendor's syndrome and the syndrome.
    pub(super) timestamp: U64,
    /// The WQE's opcode, then the queue pair's number; left in the device's byte order.
    pub(super) qp: u32,
    pub(super) counter: U16,
    pub(super) signature: u8,
    pub(super) op_own: u8,
}

impl Cqe {
    /// Looks valid in the first lap, and matches no queue pair.
    pub(super) const fn marked(mark: Mark, owner: u8) -> Self {
        let mut bytes: [u8; 64] = [0; 64];
        bytes[62] = mark as u8;
        bytes[63] = INVALID << 4 | owner;
        zerocopy::transmute!(bytes)
    }

    /// An empty entry that keeps the place of a ring whose driver has gone.
    pub(super) fn parked(consumed: u64, wakeups: u32, owner: u8) -> Self {
        Self {
            signature: PARKED,
            timestamp: consumed.into(),
            byte_count: wakeups.into(),
            ..Self::marked(Mark::Skip, owner)
        }
    }

    pub(super) fn parked_counts(&self) -> Option<(u64, u32)> {
        (self.opcode() == INVALID && self.signature == PARKED)
            .then(|| (self.timestamp.get(), self.byte_count.get()))
    }

    #[inline(always)]
    fn opcode(&self) -> u8 {
        self.op_own >> 4
    }

    /// A send that succeeded, with nothing scattered into the CQE.
    #[inline(always)]
    pub fn is_plain_send(&self) -> bool {
        self.op_own & !(OWNER | SOLICITED) == 0
    }

    /// Unless it is a plain send: a receive that succeeded, and neither invalidated a key nor was
    /// compressed.
    #[inline(always)]
    pub fn is_plain_receive(&self) -> bool {
        self.op_own & (0xc0 | FORMAT) == 0
    }

    /// A send or an Ethernet frame that was received, with no immediate data and no compression.
    #[inline(always)]
    pub fn is_plain_message(&self) -> bool {
        self.op_own & !(OWNER | SOLICITED) == Arrival::SEND.0 << 4
    }

    /// A send that was received, with or without immediate data, and whose payload is in the CQE.
    #[inline(always)]
    pub fn is_short_message(&self) -> bool {
        self.op_own & (0xe0 | FORMAT) == Arrival::SEND.0 << 4 | SCATTERED_32
    }

    /// If the payload is in the ring: how many bytes before the CQE it begins, and its length.
    #[inline(always)]
    pub(super) fn scattered(&self) -> Option<(usize, usize)> {
        let (before, room) = match self.op_own & FORMAT {
            _ if self.opcode() > Arrival::SEND_INVALIDATE.0 => return None,
            SCATTERED_32 => (0, 32),
            SCATTERED_64 => (64, 64),
            _ => return None,
        };
        // A requester's byte count holds only for a read. An atomic's result is one word.
        let len = match self.opcode() == SEND_DONE && self.qp as u8 != wqe::opcode(Opcode::Read) {
            true => 8,
            false => self.byte_count.get() as usize,
        };
        Some((before, len.min(room)))
    }

    /// Blanks the fields that a payload inside the CQE lies over.
    #[inline(always)]
    pub fn without_payload(&self) -> Self {
        match self.op_own & FORMAT {
            SCATTERED_32 => self.without_head(),
            _ => *self,
        }
    }

    #[inline(always)]
    pub fn without_head(&self) -> Self {
        Self {
            path: 0,
            source_lid: 0.into(),
            source: 0.into(),
            checks: 0,
            ..*self
        }
    }

    pub fn mark(&self) -> Option<Mark> {
        (self.opcode() == INVALID).then_some(match self.signature {
            byte if byte == Mark::SetAside as u8 => Mark::SetAside,
            _ => Mark::Skip,
        })
    }

    /// The title of a compressed run, whose length is in `byte_count`.
    pub(super) fn is_title(&self) -> bool {
        self.op_own & FORMAT == COMPRESSED && self.mark().is_none()
    }

    /// Entry `index` of the run that has this title.
    pub(super) fn expanded(&self, index: usize, byte_count: U32, owner: u8) -> Self {
        Self {
            byte_count,
            counter: self.counter().wrapping_add(index as u16).into(),
            op_own: self.op_own & !(FORMAT | OWNER) | owner,
            ..*self
        }
    }

    #[inline(always)]
    pub fn qp_key(&self) -> QpKey {
        QpKey(self.qp)
    }

    #[inline(always)]
    pub fn counter(&self) -> u16 {
        self.counter.get()
    }

    /// Of a CQE that is no error.
    #[inline(always)]
    pub fn details(&self, is_receive: bool) -> Details {
        let of_any = Details {
            byte_count: self.byte_count.get(),
            timestamp: self.timestamp.get(),
            ..Details::bare(self.qp_key().number())
        };
        match is_receive {
            false => of_any,
            true => Details {
                arrival: Arrival(self.opcode()),
                immediate: self.immediate.get(),
                source: self.source.get(),
                source_lid: Lid::new(self.source_lid.get()),
                path_bits: self.path & 0x7f,
                checksums_valid: (self.checks & IP_AND_TRANSPORT_OK == IP_AND_TRANSPORT_OK).into(),
                ..of_any
            },
        }
    }

    /// `None` for a CQE that finishes no request.
    #[inline]
    pub fn notice(&self) -> Option<Notice> {
        let (is_receive, failed) = match self.opcode() {
            SEND_DONE => (false, false),
            1..=4 => (true, false),
            SEND_ERROR => (false, true),
            RECEIVE_ERROR => (true, true),
            _ => return None,
        };
        Some(Notice {
            is_receive,
            counter: self.counter(),
            details: match failed {
                true => Details::bare(self.qp_key().number()),
                false => self.without_payload().details(is_receive),
            },
            fault: failed.then(|| self.fault()),
        })
    }

    /// A shared receive that met a page fault, which is to be posted again and not reported.
    pub fn is_page_fault(&self) -> bool {
        self.opcode() == RECEIVE_ERROR && self.syndromes() == (0x93, 0x22)
    }

    fn syndromes(&self) -> (u8, u8) {
        let [.., vendor, syndrome] = self.timestamp.to_bytes();
        (vendor, syndrome)
    }

    fn fault(&self) -> Fault {
        let (vendor, syndrome) = self.syndromes();
        Fault {
            vendor_code: vendor.into(),
            status: match syndrome {
                0x01 => Status::LocalLength,
                0x02 => Status::LocalOperation,
                0x04 => Status::LocalProtection,
                0x05 => Status::Flushed,
                0x06 => Status::WindowBind,
                0x10 => Status::BadResponse,
                0x11 => Status::LocalAccess,
                0x12 => Status::RemoteInvalidRequest,
                0x13 => Status::RemoteAccess,
                0x14 => Status::RemoteOperation,
                0x15 => Status::RetriesExceeded,
                0x16 => Status::ReceiverNotReady,
                0x22 => Status::RemoteAborted,
                other => Status::Unknown(other),
            },
        }
    }
}
