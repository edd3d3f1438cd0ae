//! The payload of a request, as both paths take it.

use std::iter;

use super::{Address, LocalKey, PostError};

/// A run of registered memory: the payload of the `unsafe` tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sge {
    pub(crate) address: Address,
    pub(crate) len: u32,
    pub(crate) key: LocalKey,
}

impl Sge {
    /// The `len` bytes at `address`, in the registration that has `key`.
    #[inline(always)]
    pub const fn new(address: Address, len: u32, key: LocalKey) -> Self {
        Self { address, len, key }
    }

    /// Where it starts.
    #[inline(always)]
    pub const fn address(self) -> Address {
        self.address
    }

    /// Its size in bytes.
    #[inline(always)]
    pub const fn len(self) -> u32 {
        self.len
    }

    /// Whether it has no bytes.
    #[inline(always)]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The key of its registration.
    #[inline(always)]
    pub const fn key(self) -> LocalKey {
        self.key
    }
}

/// What one queue accepts in one request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub inline_bytes: u32,
    /// Below 2 GiB, since bit 31 of a data segment's count is the inline flag.
    pub message_bytes: u32,
    pub pieces: u32,
}

impl Limits {
    /// Every direct queue takes this much inline, so a shorter constant needs no check.
    pub const ALWAYS_INLINE: u32 = 12;
}

/// The measure of a payload that is within the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub bytes: u32,
    /// 16-byte units that it takes in a WQE.
    pub segments: usize,
}

impl Size {
    #[inline(always)]
    pub const fn inline(bytes: usize) -> Self {
        Self {
            bytes: bytes as u32,
            segments: if bytes == 0 {
                0
            } else {
                (bytes + 4).div_ceil(16)
            },
        }
    }
}

/// How many bytes of an Ethernet segment come before the frame.
pub const FRAME_LEAD: usize = 14;
/// How much of a frame in registered memory is copied into the WQE, and so the shortest frame.
pub const INLINED_HEADER: u32 = 18;

impl Size {
    /// The same bytes as an Ethernet frame, whose Ethernet segment is counted in.
    #[inline(always)]
    pub const fn as_frame(self, is_inline: bool) -> Self {
        let inlined = if is_inline {
            self.bytes
        } else {
            INLINED_HEADER
        };
        let segments =
            (FRAME_LEAD + inlined as usize).div_ceil(16) + (self.bytes > inlined) as usize;
        Self { segments, ..self }
    }
}

pub enum Contents<'a, I> {
    Inline(&'a [u8]),
    Gathered(&'a [&'a [u8]]),
    /// Yields no empty piece: the device would read a count of zero as 2 GiB.
    Registered(I),
}

type NoPieces = iter::Empty<Sge>;

pub trait Data: Copy {
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>>;

    /// Whether the number of its segments follows from its type, wherever it has a quick size.
    const IS_FIXED: bool = true;

    /// The size, if the payload is valid and that takes no loop to find out.
    #[inline(always)]
    fn quick_size(&self, _: &Limits) -> Option<Size> {
        None
    }

    /// The payload, if its type makes it one piece of registered memory.
    #[inline(always)]
    fn single(&self) -> Option<Sge> {
        None
    }

    /// The payload with any empty pieces, if its type fixes their number.
    #[inline(always)]
    fn array(&self) -> Option<&[Sge]> {
        None
    }

    #[inline(always)]
    fn measure(&self, limits: &Limits) -> Result<Size, PostError> {
        let inline_bytes = match self.contents() {
            Contents::Inline(bytes) => bytes.len(),
            Contents::Gathered(parts) => parts
                .iter()
                .fold(0, |sum: usize, part| sum.saturating_add(part.len())),
            Contents::Registered(pieces) => return measure_pieces(pieces, limits),
        };
        match limits.inline_bytes {
            limit if inline_bytes > limit as usize => Err(PostError::InlineTooLong { limit }),
            _ => Ok(Size::inline(inline_bytes)),
        }
    }

    /// See [`Work::spilled`](super::Work::spilled).
    #[inline(always)]
    fn spilled(&self) -> Self {
        *self
    }
}

#[inline(always)]
fn measure_pieces(pieces: impl Iterator<Item = Sge>, limits: &Limits) -> Result<Size, PostError> {
    let (mut segments, mut bytes): (usize, u64) = (0, 0);
    for piece in pieces {
        if segments == limits.pieces as usize {
            let limit = limits.pieces;
            return Err(PostError::TooManyPieces { limit });
        }
        segments += 1;
        bytes += u64::from(piece.len);
    }
    match limits.message_bytes {
        limit if bytes > u64::from(limit) => Err(PostError::MessageTooLong { limit }),
        _ => Ok(Size {
            bytes: bytes as u32,
            segments,
        }),
    }
}

/// The payload of a request that has none.
#[derive(Clone, Copy, Debug)]
pub struct NoData;

impl Data for NoData {
    #[inline(always)]
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>> {
        Contents::Registered(NoPieces::default())
    }

    #[inline(always)]
    fn quick_size(&self, _: &Limits) -> Option<Size> {
        Some(Size::inline(0))
    }
}

impl<const N: usize> Data for &[u8; N] {
    #[inline(always)]
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>> {
        Contents::<NoPieces>::Inline(*self)
    }

    #[inline(always)]
    fn quick_size(&self, limits: &Limits) -> Option<Size> {
        (N <= Limits::ALWAYS_INLINE as usize || N <= limits.inline_bytes as usize)
            .then_some(Size::inline(N))
    }
}

impl Data for &[u8] {
    #[inline(always)]
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>> {
        Contents::<NoPieces>::Inline(self)
    }

    const IS_FIXED: bool = false;

    #[inline(always)]
    fn quick_size(&self, limits: &Limits) -> Option<Size> {
        (self.len().wrapping_sub(1) < limits.inline_bytes as usize)
            .then_some(Size::inline(self.len()))
    }
}

impl Data for &[&[u8]] {
    #[inline(always)]
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>> {
        Contents::<NoPieces>::Gathered(self)
    }
}

impl Data for Sge {
    #[inline(always)]
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>> {
        Contents::Registered((self.len != 0).then_some(*self).into_iter())
    }

    #[inline(always)]
    fn quick_size(&self, limits: &Limits) -> Option<Size> {
        // One comparison turns away both an empty and an oversized piece.
        (self.len.wrapping_sub(1) < limits.message_bytes).then_some(Size {
            bytes: self.len,
            segments: 1,
        })
    }

    #[inline(always)]
    fn single(&self) -> Option<Sge> {
        Some(*self)
    }

    #[inline(always)]
    fn spilled(&self) -> Self {
        Self::new(self.address, self.len, self.key)
    }
}

impl Data for &[Sge] {
    #[inline(always)]
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>> {
        Contents::Registered(self.iter().copied().filter(|piece| piece.len != 0))
    }
}

impl<const N: usize> Data for [Sge; N] {
    #[inline(always)]
    fn contents(&self) -> Contents<'_, impl Iterator<Item = Sge>> {
        Contents::Registered(self.iter().copied().filter(|piece| piece.len != 0))
    }

    #[inline(always)]
    fn quick_size(&self, limits: &Limits) -> Option<Size> {
        let bytes: u64 = self.iter().map(|piece| u64::from(piece.len)).sum();
        let is_plain = N <= limits.pieces as usize
            && self.iter().all(|piece| piece.len != 0)
            && bytes <= limits.message_bytes.into();
        is_plain.then_some(Size {
            bytes: bytes as u32,
            segments: N,
        })
    }

    #[inline(always)]
    fn array(&self) -> Option<&[Sge]> {
        Some(self)
    }

    #[inline(always)]
    fn spilled(&self) -> Self {
        self.map(|piece| piece.spilled())
    }
}
