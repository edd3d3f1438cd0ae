//! What devices send each other, and its form on a socket.
//!
//! A frame is an 8-byte prefix, a postcard-encoded [`Header`] and the payload. The prefix holds
//! the magic byte, the wire version, and the two lengths as little-endian `u16` and `u32`.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::{
    GidKind,
    ids::{Address, Inode, Key, Lid, Psn, Qpn, Srqn},
};

pub const WIRE_VERSION: u8 = 3;
/// Longer messages are cut into packets of this size, a multiple of every MTU.
pub const MAX_PAYLOAD: u32 = 64 << 10;
const MAGIC: u8 = b'X';
const PREFIX: usize = 8;
const MAX_HEADER: usize = 512;

/// What a switch delivers by: a LID on InfiniBand, a GID and its version on RoCE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PortAddress {
    Lid(Lid),
    Gid(Ipv6Addr, #[serde(with = "WireGidKind")] GidKind),
}

/// Keeps serde out of the public type.
#[derive(Serialize, Deserialize)]
#[serde(remote = "GidKind")]
enum WireGidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GlobalRoute {
    pub source: Ipv6Addr,
    pub destination: Ipv6Addr,
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub source: PortAddress,
    pub destination: PortAddress,
    pub global: Option<GlobalRoute>,
    pub service_level: u8,
    pub pkey: u16,
}

/// The transport, with the extra header that it carries.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Service {
    Reliable,
    Unreliable,
    Datagram { qkey: u32 },
    Xrc { srq: Srqn },
    Dynamic { access_key: u64 },
}

impl Service {
    pub fn is_acknowledged(self) -> bool {
        !matches!(self, Self::Unreliable | Self::Datagram { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remote {
    pub address: Address,
    pub key: Key,
}

/// Immediate data, in the order in which it stood in the WQE.
pub type Immediate = [u8; 4];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    Send(Option<Immediate>),
    SendInvalidate(Key),
    Write(Remote, Option<Immediate>),
    Read(Remote),
    CompareSwap {
        target: Remote,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        target: Remote,
        add: u64,
    },
}

impl Operation {
    /// Whether the data travels in the response.
    pub fn fetches(self) -> bool {
        matches!(
            self,
            Self::Read(_) | Self::CompareSwap { .. } | Self::FetchAdd { .. }
        )
    }
}

/// Names one attempt of one requester, so that answers to an abandoned attempt are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ticket(pub u64);

/// The bytes `offset..offset + length` of a message of `total` bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub route: Route,
    pub service: Service,
    pub from: Qpn,
    pub to: Qpn,
    pub ticket: Ticket,
    pub psn: Psn,
    pub mtu: u32,
    pub solicited: bool,
    pub operation: Operation,
    pub total: u32,
    pub offset: u32,
    pub length: u32,
}

impl Request {
    pub fn is_last(&self) -> bool {
        self.offset + self.length == self.total
    }

    /// The largest packet that this request would put on a real link.
    pub fn largest_packet(&self) -> u32 {
        self.length.min(self.mtu)
    }

    fn is_consistent(&self, payload: usize) -> bool {
        let carried = if self.operation.fetches() {
            0
        } else {
            self.length
        };
        self.length <= MAX_PAYLOAD
            && payload == carried as usize
            && self
                .offset
                .checked_add(self.length)
                .is_some_and(|end| end <= self.total)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Refusal {
    InvalidRequest,
    Access,
    Operation,
}

/// Every request of an acknowledged service gets exactly one verdict.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Done,
    /// A card would stay silent. Saying so lets the requester time out only on real losses,
    /// never because the responder's process is slow.
    Dropped,
    NotReady {
        timer: u8,
    },
    Refused(Refusal),
    /// An injected fault wants the packet once more. It counts as no retry.
    Again,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub to: Qpn,
    pub ticket: Ticket,
    pub verdict: Verdict,
}

/// Where an Ethernet frame left. It matters only to the device that sent it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departure {
    pub port: u8,
    pub context: Inode,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Header {
    Request(Request),
    Response(Response),
    Frame(Departure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub header: Header,
    pub payload: Vec<u8>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum WireError {
    #[error("it speaks wire version {0}, and this device speaks {WIRE_VERSION}")]
    Version(u8),
    #[error("it sent a malformed frame")]
    Malformed,
}

impl Packet {
    pub fn encode(&self, stream: &mut Vec<u8>) {
        let mut buffer = [0; MAX_HEADER];
        let header = postcard::to_slice(&self.header, &mut buffer).expect("headers are small");
        stream.extend_from_slice(&[MAGIC, WIRE_VERSION]);
        stream.extend_from_slice(&(header.len() as u16).to_le_bytes());
        stream.extend_from_slice(&(self.payload.len() as u32).to_le_bytes());
        stream.extend_from_slice(header);
        stream.extend_from_slice(&self.payload);
    }

    /// The first packet of `stream` and its size, once all of it is there.
    pub fn decode(stream: &[u8]) -> Result<Option<(Self, usize)>, WireError> {
        let Some((prefix, rest)) = stream.split_first_chunk::<PREFIX>() else {
            return Ok(None);
        };
        let [magic, version, low, high, payload_length @ ..] = *prefix;
        let header_length = usize::from(u16::from_le_bytes([low, high]));
        let payload_length = u32::from_le_bytes(payload_length);
        if magic == MAGIC && version != WIRE_VERSION {
            return Err(WireError::Version(version));
        }
        if magic != MAGIC || header_length > MAX_HEADER || payload_length > MAX_PAYLOAD {
            return Err(WireError::Malformed);
        }
        let Some(body) = rest.get(..header_length + payload_length as usize) else {
            return Ok(None);
        };
        let (header, payload) = body.split_at(header_length);
        match postcard::from_bytes(header) {
            Ok(Header::Request(request)) if !request.is_consistent(payload.len()) => {
                Err(WireError::Malformed)
            }
            Ok(header) => Ok(Some((
                Self {
                    header,
                    payload: payload.into(),
                },
                PREFIX + body.len(),
            ))),
            Err(_) => Err(WireError::Malformed),
        }
    }
}
