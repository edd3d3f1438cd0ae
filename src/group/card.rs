//! What one node tells another about itself. Numbers are little-endian.

use zerocopy::byteorder::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::connect::Format;
use crate::message::{ChannelAddress, Rank};
use crate::{Error, ErrorKind, RemoteRegion, Result};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Card {
    pub tag: [u8; 4],
    pub rank: U32,
    /// A hash of the group's name.
    pub group: U64,
    pub row_bytes: U32,
    pub capacity: U32,
    /// Where the node listens, or zero.
    pub port: U16,
    pub region: [u8; RemoteRegion::BYTES],
    pub table: [u8; RemoteRegion::BYTES],
    /// It names the node that the card is for.
    pub channel: ChannelAddress,
}

impl Card {
    pub const FORMAT: Format = Format {
        name: "a group's card",
        tag: *b"m5g\x01",
    };
    pub const BYTES: usize = size_of::<Self>();

    /// Checks as much as has come.
    pub fn check_start(bytes: &[u8]) -> Result<()> {
        match bytes.len() < Self::FORMAT.tag.len() {
            true => Ok(()),
            false => Self::FORMAT.check(bytes),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::FORMAT.read(bytes)
    }

    pub fn rank(&self) -> Rank {
        Rank::new(self.rank.get())
    }
}

pub fn garbled(message: String) -> Error {
    Error::new(ErrorKind::PeerGarbled, message)
}
