//! A queue pair's address.

use crate::verbs::{GidKind, Mtu, QpKind};
use crate::work::{DcKey, Gid, Lid, Psn, QKey, QpNumber};

/// What a peer needs to reach a queue pair.
///
/// Get it from [`QueuePair::endpoint`](crate::QueuePair::endpoint), and carry it over by any means
/// with [`to_bytes`](Self::to_bytes). For a peer that does not use this library, start from
/// [`new`](Self::new) and fill in what it told you.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its transport.
    pub kind: QpKind,
    /// Its number.
    pub qp: QpNumber,
    /// The sequence number of its first packet.
    pub psn: Psn,
    /// Its port's LID; zero on Ethernet.
    pub lid: Lid,
    /// The GID that it sends from. Ethernet needs it.
    pub gid: Option<Gid>,
    /// The protocol of that GID, if known.
    pub gid_kind: Option<GidKind>,
    /// The largest MTU that it takes. Both ends of a connection must settle on the same.
    pub mtu: Mtu,
    /// The most reads and atomics that it serves at a time.
    pub reads_served: u8,
    /// The key that a datagram to it must carry.
    pub qkey: QKey,
    /// The key of a DC target.
    pub dc_key: DcKey,
}

impl Endpoint {
    /// An endpoint with no port address yet, an MTU of 1024, and one read served at a time.
    pub fn new(kind: QpKind, qp: QpNumber) -> Self {
        Self {
            kind,
            qp,
            psn: Psn::default(),
            lid: Lid::default(),
            gid: None,
            gid_kind: None,
            mtu: Mtu::SAFE,
            reads_served: 1,
            qkey: QKey::default(),
            dc_key: DcKey::default(),
        }
    }
}
