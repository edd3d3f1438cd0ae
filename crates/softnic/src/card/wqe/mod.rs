//! Decodes work queue entries. Any bytes at all give a value or a named flaw.

mod address_vector;
mod ethernet;
mod umr;

pub use address_vector::AddressVector;
pub use umr::WindowUpdate;

use super::qp::Transport;
use crate::{
    fabric::{Operation, Remote},
    ids::{Address, Key, MASK_24, Qpn, Srqn},
};

/// A send queue is a ring of blocks, and a WQE's size is counted in units.
pub const BLOCK: usize = 64;
pub const UNIT: usize = 16;

const NOP: u8 = 0x00;
const SEND_INVALIDATE: u8 = 0x01;
const WRITE: u8 = 0x08;
const WRITE_IMMEDIATE: u8 = 0x09;
const SEND: u8 = 0x0a;
const SEND_IMMEDIATE: u8 = 0x0b;
const READ: u8 = 0x10;
const COMPARE_SWAP: u8 = 0x11;
const FETCH_ADD: u8 = 0x12;
const UMR: u8 = 0x25;

const INLINE: u32 = 1 << 31;
const END_OF_LIST: Key = Key(0x100);
/// The modes are numbered, not flags: none, small, fence, strong order, small and fence.
const LAST_FENCE_MODE: u8 = 4;

/// What is wrong with a WQE.
pub type Flaw = &'static str;

/// The first unit of a send WQE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Control {
    pub modifier: u8,
    pub index: u16,
    pub opcode: u8,
    pub qpn: Qpn,
    pub units: usize,
    pub fence_mode: u8,
    pub signalled: bool,
    pub solicited: bool,
    pub immediate: [u8; 4],
}

impl Control {
    pub fn decode(unit: &[u8; UNIT]) -> Self {
        let flags = unit[11];
        Self {
            modifier: unit[0],
            index: be16(unit, 1),
            opcode: unit[3],
            qpn: Qpn(be32(unit, 4) >> 8),
            units: usize::from(unit[7] & 0x3f),
            fence_mode: flags >> 5,
            signalled: flags & 0x08 != 0,
            solicited: flags & 0x02 != 0,
            immediate: field(unit, 12),
        }
    }

    pub fn blocks(&self) -> u16 {
        self.units.div_ceil(BLOCK / UNIT).max(1) as u16
    }
}

/// One entry of a gather or scatter list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    pub key: Key,
    pub address: Address,
    pub length: u32,
}

impl Segment {
    fn decode(unit: &[u8]) -> Self {
        let length = match be32(unit, 0) & !INLINE {
            0 => 1 << 31,
            length => length,
        };
        Self {
            length,
            key: Key(be32(unit, 4)),
            address: Address(be64(unit, 8)),
        }
    }

    pub fn part(self, offset: u32, length: u32) -> Option<Self> {
        let address = Address(self.address.0.checked_add(offset.into())?);
        (offset.checked_add(length)? <= self.length).then_some(Self {
            address,
            length,
            ..self
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    Inline(Vec<u8>),
    List(Vec<Segment>),
}

impl Data {
    pub fn length(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::List(list) => capacity(list),
        }
    }
}

pub fn capacity(list: &[Segment]) -> u64 {
    list.iter().map(|segment| u64::from(segment.length)).sum()
}

/// The checksums that the card is to fill in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Checksums {
    pub ip: bool,
    pub transport: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Destination {
    Connected,
    Srq(Srqn),
    Vector(AddressVector),
    Wire(Checksums),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub destination: Destination,
    pub operation: Operation,
    pub data: Vec<Data>,
}

impl Message {
    pub fn length(&self) -> u64 {
        self.data.iter().map(Data::length).sum()
    }

    /// Where the answer to a read or an atomic goes.
    pub fn scatter_list(&self) -> &[Segment] {
        match self.data.first() {
            Some(Data::List(list)) => list,
            _ => &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    Nothing,
    Message(Message),
    Window(WindowUpdate),
}

impl Task {
    /// `body` is everything after the control segment.
    pub fn decode(transport: Transport, control: &Control, body: &[u8]) -> Result<Self, Flaw> {
        let mut reader = Reader(body);
        match control.opcode {
            _ if control.units == 0 => Err("its size is zero"),
            _ if control.modifier != 0 => Err("its opcode modifier is not zero"),
            _ if control.fence_mode > LAST_FENCE_MODE => Err("its fence mode is not defined"),
            NOP => Ok(Self::Nothing),
            UMR if !matches!(transport, Transport::Datagram | Transport::Raw(_)) => {
                // On XRC, `ibv_post_send` leaves the SRQ segment out of a UMR, and `ibv_wr_*` may not.
                if transport == Transport::XrcInitiator && control.units % 4 == 1 {
                    reader.take(1)?;
                }
                umr::decode(control, &mut reader).map(Self::Window)
            }
            _ => decode_message(transport, control, &mut reader).map(Self::Message),
        }
    }
}

fn decode_message(
    transport: Transport,
    control: &Control,
    reader: &mut Reader<'_>,
) -> Result<Message, Flaw> {
    let offered = match control.opcode {
        opcode if matches!(transport, Transport::Raw(_)) => opcode == SEND,
        SEND | SEND_IMMEDIATE => true,
        WRITE | WRITE_IMMEDIATE => transport != Transport::Datagram,
        SEND_INVALIDATE | READ | COMPARE_SWAP | FETCH_ADD => transport.is_reliable(),
        _ => false,
    };
    if !offered {
        return Err("its opcode is not one of this transport's");
    }
    let mut data = Vec::new();
    let destination = match transport {
        Transport::Raw(_) => {
            let (checksums, header) = ethernet::decode(reader)?;
            data.push(Data::Inline(header.into()));
            Destination::Wire(checksums)
        }
        Transport::Datagram | Transport::DcInitiator => {
            Destination::Vector(AddressVector::decode(reader)?)
        }
        Transport::XrcInitiator => Destination::Srq(Srqn(be32(reader.take(1)?, 0) & MASK_24)),
        _ => Destination::Connected,
    };
    let operation = match control.opcode {
        SEND => Operation::Send(None),
        SEND_IMMEDIATE => Operation::Send(Some(control.immediate)),
        SEND_INVALIDATE => Operation::SendInvalidate(Key(u32::from_be_bytes(control.immediate))),
        WRITE => Operation::Write(reader.remote()?, None),
        WRITE_IMMEDIATE => Operation::Write(reader.remote()?, Some(control.immediate)),
        READ => Operation::Read(reader.remote()?),
        atomic => {
            let (target, operands) = (reader.remote()?, reader.take(1)?);
            let (swap, compare) = (be64(operands, 0), be64(operands, 8));
            match atomic {
                FETCH_ADD => Operation::FetchAdd { target, add: swap },
                _ => Operation::CompareSwap {
                    target,
                    compare,
                    swap,
                },
            }
        }
    };
    while !reader.0.is_empty() {
        let count = be32(reader.0, 0);
        if count & INLINE == 0 {
            let segment = Segment::decode(reader.take(1)?);
            match data.last_mut() {
                Some(Data::List(list)) => list.push(segment),
                _ => data.push(Data::List(vec![segment])),
            }
        } else if operation.fetches() {
            return Err("a read or an atomic has inline data");
        } else {
            let end = 4 + (count & !INLINE) as usize;
            data.push(Data::Inline(
                reader.take(end.div_ceil(UNIT))?[4..end].to_vec(),
            ));
        }
    }
    Ok(Message {
        destination,
        operation,
        data,
    })
}

/// A send WQE for people: decoded, and then unit by unit.
pub fn describe(transport: Transport, bytes: &[u8]) -> String {
    let Some((unit, body)) = bytes.split_first_chunk() else {
        return String::new();
    };
    let control = Control::decode(unit);
    let mut text = format!("{control:?}");
    if let Ok(task) = Task::decode(transport, &control, body) {
        text += &format!("\n  {task:?}");
    }
    for unit in bytes.chunks_exact(UNIT) {
        let [a, b, c, d] = [0, 4, 8, 12].map(|offset| be32(unit, offset));
        text += &format!("\n  {a:08x} {b:08x} {c:08x} {d:08x}");
    }
    text
}

/// The scatter list of a receive WQE, which ends at the terminator or with the stride.
pub fn decode_receive(units: &[u8]) -> Vec<Segment> {
    let segments = units.chunks_exact(UNIT).map(Segment::decode);
    segments
        .take_while(|segment| segment.key != END_OF_LIST)
        .collect()
}

/// The link in the first unit of an SRQ WQE.
pub fn decode_next_index(wqe: &[u8]) -> u16 {
    be16(wqe, 2)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, units: usize) -> Result<&'a [u8], Flaw> {
        self.0
            .split_off(..units * UNIT)
            .ok_or("its size is too small for its segments")
    }

    fn remote(&mut self) -> Result<Remote, Flaw> {
        let unit = self.take(1)?;
        Ok(Remote {
            address: Address(be64(unit, 0)),
            key: Key(be32(unit, 8)),
        })
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..]
        .first_chunk()
        .expect("fields lie within the units that were taken")
}

fn be16(bytes: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes(field(bytes, offset))
}

fn be32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(field(bytes, offset))
}

fn be64(bytes: &[u8], offset: usize) -> u64 {
    u64::from_be_bytes(field(bytes, offset))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// This reaches the transports and the UMRs that the tests on real rings leave out.
    #[test]
    fn any_bytes_give_a_task_or_a_flaw() {
        let transports = [
            Transport::Reliable,
            Transport::Unreliable,
            Transport::Datagram,
            Transport::XrcInitiator,
            Transport::DcInitiator,
            Transport::Raw(crate::card::ethernet::Loopback {
                context: Default::default(),
                unicast: false,
                multicast: false,
            }),
        ];
        let opcodes = [
            NOP,
            SEND_INVALIDATE,
            WRITE,
            SEND,
            READ,
            FETCH_ADD,
            UMR,
            0x77,
        ];
        let mut random = fastrand::Rng::with_seed(7);
        let mut outcomes = BTreeSet::new();
        for _ in 0..20_000 {
            let units = [random.usize(..64), 8, 12][random.usize(..3)];
            let mut bytes = vec![0; units.max(1) * UNIT];
            (bytes[3], bytes[7]) = (opcodes[random.usize(..opcodes.len())], units as u8);
            if bytes[3] == UMR && units == 12 {
                let binds: u64 = 1 | 1 << 6 | 1 << 13 | 0xf << 18 | 1 << 29;
                (bytes[16], bytes[21]) = (0x80, 4);
                bytes[24..32].copy_from_slice(&binds.to_be_bytes());
            }
            for _ in 0..random.usize(..bytes.len() / 4) {
                let at = random.usize(..bytes.len());
                bytes[at] = [random.u8(..), 0x80][random.usize(..2)];
            }
            let transport = transports[random.usize(..transports.len())];
            let (unit, body) = bytes.split_first_chunk().unwrap();
            outcomes.insert(
                match Task::decode(transport, &Control::decode(unit), body) {
                    Ok(Task::Nothing) => "nothing",
                    Ok(Task::Message(_)) => "message",
                    Ok(Task::Window(_)) => "window",
                    Err(flaw) => flaw,
                },
            );
            assert!(describe(transport, &bytes).lines().count() > units);
        }
        assert!(outcomes.len() >= 11, "{outcomes:?}");
    }
}
