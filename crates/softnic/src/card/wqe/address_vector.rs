//! The segment in which a UD or DC request names its destination.

use std::net::Ipv6Addr;

use super::{Flaw, Reader, be16, be32, be64, field};
use crate::{
    card::port::{GlobalPath, Path},
    ids::{Lid, MASK_24, Qpn},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddressVector {
    /// A DC access key, or a Q_Key in the upper half.
    pub key: u64,
    pub qpn: Qpn,
    pub mac: [u8; 6],
    rate_and_level: u8,
    lid: Lid,
    has_grh: bool,
    global: Option<GlobalPath>,
}

impl AddressVector {
    pub(super) fn decode(reader: &mut Reader<'_>) -> Result<Self, Flaw> {
        let base = reader.take(1)?;
        let mut vector = Self {
            key: be64(base, 0),
            qpn: Qpn(be32(base, 8) & MASK_24),
            mac: [0; 6],
            rate_and_level: base[12],
            lid: Lid(be16(base, 14)),
            has_grh: false,
            global: None,
        };
        let extended = base[8] & 0x80 != 0;
        if extended {
            let rest = reader.take(2)?;
            let word = be32(rest, 12);
            vector.mac = field(rest, 4);
            vector.has_grh = word & 1 << 30 != 0;
            vector.global = Some(GlobalPath {
                traffic_class: rest[10],
                hop_limit: rest[11],
                source_index: (word >> 20) as u8,
                flow_label: word & 0xf_ffff,
                gid: Ipv6Addr::from(field::<16>(rest, 16)),
            });
        }
        Ok(vector)
    }

    /// On Ethernet the header is always global, and the level field holds a priority.
    pub fn path(&self, ethernet: bool) -> Path {
        Path {
            lid: self.lid,
            service_level: (self.rate_and_level & 0xf) >> u8::from(ethernet),
            global: self.global.filter(|_| ethernet || self.has_grh),
            ..Path::default()
        }
    }
}
