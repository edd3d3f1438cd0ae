//! The bytes that messengers exchange. Numbers are little-endian.
//!
//! The version in a channel's address covers its frames too. Each frame begins with a word: a code
//! in the low byte, and above it the rank by which the receiver knows the sender.

use zerocopy::byteorder::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::Rank;
use crate::connect::Format;
use crate::{Endpoint, Result};

pub const MOST_RAILS: usize = 4;
/// The word, and then a message's tag or a chunk's transfer.
pub const HEADER: usize = 12;
/// A message up to this size is padded to it, so that its WQE has a constant shape. Its code is its
/// length.
pub const SHORT: usize = 16;
pub const SHORT_FRAME: usize = HEADER + SHORT;

/// The codes of the frames that are not short messages.
pub mod code {
    pub const EAGER: u8 = 0x20;
    pub const CHUNK: u8 = 0x21;
    pub const OFFER_GET: u8 = 0x30;
    pub const OFFER_PUT: u8 = 0x31;
    pub const OFFER_COPY: u8 = 0x32;
    pub const ACCEPT_PUT: u8 = 0x40;
    pub const ACCEPT_COPY: u8 = 0x41;
    pub const GET_DONE: u8 = 0x42;
    pub const PUT_DONE: u8 = 0x43;
    pub const DISCARD: u8 = 0x44;
    pub const WITHDRAW: u8 = 0x45;
    pub const CREDIT: u8 = 0x50;
    pub const SIGNAL: u8 = 0x51;
}

/// What a group counts for each peer.
#[derive(Clone, Copy)]
pub enum Signal {
    Barrier,
    Sync,
}

#[inline(always)]
pub fn header(route: u32, code: u8, number: u64) -> [u8; HEADER] {
    let mut bytes = [0; HEADER];
    bytes[..4].copy_from_slice(&(route | u32::from(code)).to_le_bytes());
    bytes[4..].copy_from_slice(&number.to_le_bytes());
    bytes
}

#[derive(Clone, Copy, FromBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Header {
    word: U32,
    pub number: U64,
}

impl Header {
    #[inline(always)]
    pub fn code(&self) -> u8 {
        self.word.get() as u8
    }

    /// The message in the rest of the frame, if that is an eager one.
    #[inline(always)]
    pub fn eager_message<'a>(&self, body: &'a [u8]) -> Option<&'a [u8]> {
        match self.code() {
            code::EAGER => Some(body),
            len => body.get(..len.into()).filter(|_| body.len() == SHORT),
        }
    }

    #[inline(always)]
    pub fn sender(&self) -> Rank {
        Rank::new(self.word.get() >> 8)
    }
}

/// A peer's memory, with its key on each rail.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Place {
    pub address: U64,
    pub keys: [U32; MOST_RAILS],
}

/// What follows the header of every frame that carries no payload.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Terms {
    pub tag: U64,
    /// Of an offer, the message's bytes. Of a credit, the chunks that it pays for.
    pub len: U64,
    pub place: Place,
}

pub const CONTROL_FRAME: usize = HEADER + size_of::<Terms>();

/// A frame without payload. `number` names a transfer or a signal, or counts message credits.
#[derive(Clone, Copy)]
pub struct Control {
    pub code: u8,
    pub number: u64,
    pub terms: Terms,
}

impl Control {
    pub fn new(code: u8, number: u64) -> Self {
        let terms = Terms::default();
        Self {
            code,
            number,
            terms,
        }
    }
}

/// One end of a channel, and the limits that it holds the other end to.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ChannelAddress {
    tag: [u8; 4],
    /// The rank by which this end knows the other.
    pub known_as: U32,
    pub eager_limit: U32,
    pub credits: U32,
    pub chunk_credits: U32,
    pub largest_request: U32,
    pub rails: U32,
    pub endpoints: [[u8; Endpoint::BYTES]; MOST_RAILS],
}

impl ChannelAddress {
    const FORMAT: Format = Format {
        name: "a channel address",
        tag: *b"m5c\x01",
    };

    pub fn blank() -> Self {
        Self {
            tag: Self::FORMAT.tag,
            ..Self::new_zeroed()
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let address: Self = Self::FORMAT.read(bytes)?;
        let fields = [
            ("rank", address.known_as, 0..=Rank::LIMIT - 1),
            ("eager limit", address.eager_limit, EAGER_LIMITS),
            ("number of credits", address.credits, CREDITS),
            ("copy window", address.chunk_credits, CREDITS),
            ("largest request", address.largest_request, 1..=usize::MAX),
            ("number of rails", address.rails, 1..=MOST_RAILS),
        ];
        for (name, value, allowed) in fields {
            if !allowed.contains(&(value.get() as usize)) {
                return Err(Self::FORMAT.garbled(format_args!("the {name} is {value}")));
            }
        }
        Ok(address)
    }
}

pub const EAGER_LIMITS: std::ops::RangeInclusive<usize> = 64..=1 << 20;
pub const CREDITS: std::ops::RangeInclusive<usize> = 1..=1 << 16;
