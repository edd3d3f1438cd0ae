//! The segments of a WQE, each built in registers as two little-endian words.

#![deny(unsafe_code)]

use crate::work::{
    Access, DcKey, Flags, Opcode, QKey, QpNumber, RemoteAddress, Sge, SrqNumber, WindowChange,
    WindowKind,
};

/// Sixteen bytes of a WQE.
pub type Segment = [u64; 2];

pub const SEGMENTS_PER_BLOCK: usize = 4;
pub const BLOCK_BYTES: usize = 64;
/// The size field has six bits.
pub const MOST_SEGMENTS: usize = 63;

pub const FLAGS_OFFSET: usize = 11;
pub const SIZE_OFFSET: usize = 7;

pub const INLINE_FLAG: u32 = 1 << 31;
pub const EXTENDED_VECTOR_FLAG: u32 = 1 << 31;
pub const END_OF_LIST_KEY: u32 = 0x100;
/// Ends a scatter list that does not fill its receive WQE.
pub const END_OF_LIST: Segment = [pair(0, END_OF_LIST_KEY.to_be()), 0];

pub const UMR_OPCODE: u8 = 0x25;

#[inline(always)]
pub const fn blocks(segments: usize) -> usize {
    segments.div_ceil(SEGMENTS_PER_BLOCK)
}

/// Two 32-bit fields, in the order of their addresses.
#[inline(always)]
const fn pair(first: u32, second: u32) -> u64 {
    first as u64 | (second as u64) << 32
}

#[inline(always)]
pub const fn opcode(opcode: Opcode) -> u8 {
    match opcode {
        Opcode::Nop => 0x00,
        Opcode::SendInvalidate => 0x01,
        Opcode::Write => 0x08,
        Opcode::WriteImmediate => 0x09,
        Opcode::Send | Opcode::Frame | Opcode::FrameWithChecksums => 0x0a,
        Opcode::SendImmediate => 0x0b,
        Opcode::Read => 0x10,
        Opcode::CompareSwap => 0x11,
        Opcode::FetchAdd => 0x12,
    }
}

/// A queue pair's number where the first word of a control segment has it.
#[derive(Clone, Copy)]
pub struct QpField(u64);

impl QpField {
    /// For a WQE that is not yet any queue pair's.
    pub const NONE: Self = Self(0);

    pub const fn new(qp: QpNumber) -> Self {
        Self(pair(0, (qp.get() << 8).to_be()))
    }
}

/// The fields of a control segment that differ between requests.
#[derive(Clone, Copy)]
pub struct Control {
    pub opcode: u8,
    pub segments: usize,
    pub flags: Flags,
    /// Big-endian.
    pub immediate: u32,
}

/// A counter where the first word of a control segment has it.
#[inline(always)]
pub const fn counter_field(counter: u16) -> u64 {
    (counter.to_be() as u64) << 8
}

#[inline(always)]
pub const fn control(qp: QpField, counter: u16, control: Control) -> Segment {
    let shape = (control.opcode as u64) << 24 | (control.segments as u64) << (8 * SIZE_OFFSET);
    let flags = (control.flags.bits() as u32) << 24;
    [
        qp.0 | shape | counter_field(counter),
        pair(flags, control.immediate),
    ]
}

#[inline(always)]
pub const fn remote(remote: RemoteAddress) -> Segment {
    [
        remote.address().get().to_be(),
        pair(remote.key().big_endian(), 0),
    ]
}

#[inline(always)]
pub const fn atomic(operand: u64, compare: u64) -> Segment {
    [operand.to_be(), compare.to_be()]
}

/// `piece` is not empty, and shorter than 2 GiB.
#[inline(always)]
pub const fn data(piece: Sge) -> Segment {
    [
        pair(piece.key.get(), piece.len).to_be(),
        piece.address.get().to_be(),
    ]
}

#[inline(always)]
pub const fn xrc(queue: SrqNumber) -> Segment {
    [pair(queue.get().to_be(), 0), 0]
}

/// What a datagram or a DC initiator presents at its destination.
#[derive(Clone, Copy)]
pub enum Credential {
    Datagram(QKey),
    Dc(DcKey),
}

/// Completes the vector of an address handle, which knows only the way to the port.
#[inline]
pub fn address_vector(handle: &[u8; 48], qp: QpNumber, credential: Credential) -> [Segment; 3] {
    let mut vector: [u8; 48] = *handle;
    match credential {
        Credential::Datagram(key) => vector[..4].copy_from_slice(&key.get().to_be_bytes()),
        Credential::Dc(key) => vector[..8].copy_from_slice(&key.get().to_be_bytes()),
    }
    vector[8..12].copy_from_slice(&(qp.get() | EXTENDED_VECTOR_FLAG).to_be_bytes());
    zerocopy::transmute!(vector)
}

/// How many segments the UMR that makes `change` has, with its control segment.
pub const fn window_segments(change: &WindowChange) -> usize {
    if change.len == 0 { 8 } else { 12 }
}

/// The segments of that UMR after its control segment: UMR control, key context and one KLM.
pub fn window(change: &WindowChange, qp: QpNumber) -> [Segment; 11] {
    const INLINE_WITH_OFFSET: u64 = 0x80 | 0x10;
    const CHECK_FREE: u64 = 0x20;
    const CHECK_QP: u64 = 0x08;
    const SET_KEY_AND_FREE: u64 = 1 << 13 | 1 << 29;
    const SET_QP: u64 = 1 << 14;
    const SET_RANGE_AND_ACCESS: u64 = 1 | 1 << 6 | 0b1111 << 18;
    const IS_FREE: u32 = 0x40;
    const ANY_QP: u32 = 0xff_ffff;
    const KLM_SEGMENTS: u16 = 4;

    let (binds, per_qp) = (change.len != 0, change.kind == WindowKind::Type2);
    let (check, owner, key_byte) = match (per_qp, binds) {
        (true, true) => (CHECK_FREE, qp.get(), change.new_key.get() & 0xff),
        (true, false) => (CHECK_QP, ANY_QP, 0),
        (false, _) => (0, ANY_QP, change.new_key.get() & 0xff),
    };
    let mut umr = INLINE_WITH_OFFSET | check;
    let mut mask = SET_KEY_AND_FREE | if per_qp { SET_QP } else { 0 };
    let mut state = IS_FREE;
    let mut body: [Segment; 11] = [[0; 2]; 11];
    if binds {
        umr |= u64::from(KLM_SEGMENTS.to_be()) << 32;
        mask |= SET_RANGE_AND_ACCESS;
        state = window_rights(change.access) << 16;
        body[4] = [change.start.get().to_be(), u64::from(change.len).to_be()];
        body[7] = data(Sge::new(change.start, change.len, change.region_key));
    }
    body[0] = [umr, mask.to_be()];
    body[3] = [pair(state, (owner << 8 | key_byte).to_be()), 0];
    body
}

fn window_rights(access: Access) -> u32 {
    let rights = [
        (Access::REMOTE_READ, 0x10),
        (Access::REMOTE_WRITE, 0x20),
        (Access::REMOTE_ATOMIC, 0x40),
    ];
    let granted = rights.iter().filter(|(right, _)| access.contains(*right));
    granted.map(|(_, bit)| bit).sum()
}
