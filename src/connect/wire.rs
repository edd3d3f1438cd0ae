//! The versioned byte forms of [`Endpoint`] and [`RemoteRegion`]. Numbers are big-endian.

use zerocopy::byteorder::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Format;
use crate::{
    Address, DcKey, Endpoint, Error, Gid, GidKind, Lid, Mtu, Psn, QKey, QpKind, QpNumber,
    RemoteAddress, RemoteKey, RemoteRegion, Result,
};

/// A kind's code is its position, so both lists only ever grow at the end.
const QP_KINDS: [QpKind; 8] = [
    QpKind::Reliable,
    QpKind::Unreliable,
    QpKind::Datagram,
    QpKind::XrcSender,
    QpKind::XrcTarget,
    QpKind::DcInitiator,
    QpKind::DcTarget,
    QpKind::Ethernet,
];
const GID_KINDS: [Option<GidKind>; 4] = [
    None,
    Some(GidKind::InfiniBand),
    Some(GidKind::RoceV1),
    Some(GidKind::RoceV2),
];

const ENDPOINT: Format = Format {
    name: "an endpoint",
    tag: *b"m5e\x01",
};
const REGION: Format = Format {
    name: "a remote region",
    tag: *b"m5r\x01",
};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EndpointBytes {
    tag: [u8; 4],
    kind: u8,
    gid_kind: u8,
    reads_served: u8,
    reserved: u8,
    qp: U32,
    psn: U32,
    lid: U16,
    mtu_bytes: U16,
    qkey: U32,
    dc_key: U64,
    /// All zeros for none.
    gid: [u8; 16],
}

fn code<T: PartialEq>(list: &[T], value: &T) -> u8 {
    list.iter()
        .position(|listed| listed == value)
        .map_or(u8::MAX, |position| position as u8)
}

impl Endpoint {
    /// The length of its byte form.
    pub const BYTES: usize = size_of::<EndpointBytes>();

    /// Its byte form, which every later release reads.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(EndpointBytes {
            tag: ENDPOINT.tag,
            kind: code(&QP_KINDS, &self.kind),
            gid_kind: code(&GID_KINDS, &self.gid_kind),
            reads_served: self.reads_served,
            reserved: 0,
            qp: self.qp.get().into(),
            psn: self.psn.get().into(),
            lid: self.lid.get().into(),
            mtu_bytes: (self.mtu.bytes() as u16).into(),
            qkey: self.qkey.get().into(),
            dc_key: self.dc_key.get().into(),
            gid: self.gid.unwrap_or_default().get(),
        })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let raw: EndpointBytes = ENDPOINT.read(bytes)?;
        let bad =
            |field: &str| -> Error { ENDPOINT.garbled(format_args!("the {field} is invalid")) };
        if (raw.qp.get() | raw.psn.get()) >> 24 != 0 {
            return Err(bad("queue pair or sequence number"));
        }
        Ok(Self {
            kind: *QP_KINDS
                .get(usize::from(raw.kind))
                .ok_or_else(|| bad("transport"))?,
            qp: QpNumber::new(raw.qp.get()),
            psn: Psn::new(raw.psn.get()),
            lid: Lid::new(raw.lid.get()),
            gid: Some(Gid::new(raw.gid)).filter(|gid| *gid != Gid::default()),
            gid_kind: *GID_KINDS
                .get(usize::from(raw.gid_kind))
                .ok_or_else(|| bad("kind of GID"))?,
            mtu: Mtu::new(raw.mtu_bytes.into()).map_err(|_| bad("MTU"))?,
            reads_served: raw.reads_served,
            qkey: QKey::new(raw.qkey.get()),
            dc_key: DcKey::new(raw.dc_key.get()),
        })
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RegionBytes {
    tag: [u8; 4],
    flags: U32,
    address: U64,
    len: U64,
    key: U32,
}

const RELAXED_ORDERING: u32 = 1;

impl RemoteRegion {
    /// The length of its byte form.
    pub const BYTES: usize = size_of::<RegionBytes>();

    /// Its byte form, which every later release reads.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let start = self.start();
        zerocopy::transmute!(RegionBytes {
            tag: REGION.tag,
            flags: (RELAXED_ORDERING * u32::from(start.has_relaxed_ordering())).into(),
            address: start.address().get().into(),
            len: (self.len() as u64).into(),
            key: start.key().get().into(),
        })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let raw: RegionBytes = REGION.read(bytes)?;
        if raw.address.get().checked_add(raw.len.get()).is_none() {
            return Err(REGION.garbled("the region runs past the end of memory"));
        }
        let start = RemoteAddress::new(
            Address::new(raw.address.get()),
            RemoteKey::new(raw.key.get()),
        );
        let relaxed = raw.flags.get() & RELAXED_ORDERING != 0;
        Ok(Self::new(
            start.with_relaxed_ordering(relaxed),
            raw.len.get() as usize,
        ))
    }
}
