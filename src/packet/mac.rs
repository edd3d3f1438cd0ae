//! Ethernet addresses.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use crate::error::Error;

/// An Ethernet address. It parses from and prints as `02:00:5e:10:00:01`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MacAddress([u8; 6]);

impl MacAddress {
    /// Every station on the link.
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// Wraps the bytes as a frame has them.
    pub const fn new(bytes: [u8; 6]) -> Self {
        Self(bytes)
    }

    /// The bytes as a frame has them.
    pub const fn get(self) -> [u8; 6] {
        self.0
    }

    pub(super) fn of_group(group: Ipv4Addr) -> Self {
        let [_, high, middle, low] = group.octets();
        Self([0x01, 0x00, 0x5e, high & 0x7f, middle, low])
    }
}

impl FromStr for MacAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = macaddr::MacAddr6::from_str(text.trim());
        let parsed = parsed
            .map_err(|cause| Error::invalid(format!("{text:?} is not a MAC address: {cause}")))?;
        Ok(Self(parsed.into_array()))
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&macaddr::MacAddr6::from(self.0).to_string().to_lowercase())
    }
}

impl fmt::Debug for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MacAddress({self})")
    }
}
