//! Completion queue entries, and their 64 bytes.

use crate::ids::{Lid, Qpn};

pub const CQE_SIZE: usize = 64;
/// The payload that fits in a CQE itself. Twice as much fits in front of it in a 128-byte slot.
pub const SMALL_SCATTER: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Request = 0,
    WriteImmediate = 1,
    Send = 2,
    SendImmediate = 3,
    SendInvalidate = 4,
    Resize = 5,
    RequestError = 13,
    ResponseError = 14,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    WindowBind = 0x06,
    BadResponse = 0x10,
    LocalAccess = 0x11,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetryExceeded = 0x15,
    RnrRetryExceeded = 0x16,
}

impl Syndrome {
    /// Vendor syndromes are undocumented. This is the one that bug reports agree on.
    fn vendor(self) -> u8 {
        if self == Self::RetryExceeded { 0x81 } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sender {
    pub lid: Lid,
    pub qpn: Qpn,
    /// The service level; on RoCE, the type of the network header.
    pub level: u8,
    pub has_grh: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cqe {
    pub kind: Kind,
    /// For a received frame, its flow tag.
    pub qpn: Qpn,
    pub user_index: u32,
    pub wqe_counter: u16,
    pub send_opcode: u8,
    pub byte_count: u32,
    /// Immediate data, an invalidated key or a P_Key index, already big-endian.
    pub word: [u8; 4],
    pub sender: Sender,
    /// Which of a frame's headers are valid, and which it has.
    pub frame_status: [u8; 2],
    pub solicited: bool,
    pub syndrome: Option<Syndrome>,
    /// A payload that goes into the CQ instead of the posted buffer.
    pub scattered: Vec<u8>,
}

impl Cqe {
    /// All but the owner bit.
    pub fn encode(&self, timestamp: u64) -> [u8; CQE_SIZE] {
        let mut bytes = [0; CQE_SIZE];
        let mut put = |at: usize, field: &[u8]| bytes[at..at + field.len()].copy_from_slice(field);
        put(32, &self.user_index.to_be_bytes());
        put(
            56,
            &(u32::from(self.send_opcode) << 24 | self.qpn.0).to_be_bytes(),
        );
        put(60, &self.wqe_counter.to_be_bytes());
        if let Some(syndrome) = self.syndrome {
            put(54, &[syndrome.vendor(), syndrome as u8]);
        } else {
            let Sender {
                lid,
                qpn,
                level,
                has_grh,
            } = self.sender;
            let flags = u32::from(has_grh) << 28 | u32::from(level & 0xf) << 24;
            put(22, &lid.0.to_be_bytes());
            put(24, &(flags | qpn.0 & 0xff_ffff).to_be_bytes());
            put(28, &self.frame_status);
            put(36, &self.word);
            put(44, &self.byte_count.to_be_bytes());
            put(48, &timestamp.to_be_bytes());
        }
        let format = match self.scattered.len() {
            0 => 0,
            1..=SMALL_SCATTER => {
                put(0, &[0; SMALL_SCATTER]);
                put(0, &self.scattered);
                1
            }
            _ => 2,
        };
        put(
            63,
            &[(self.kind as u8) << 4 | format << 2 | u8::from(self.solicited) << 1],
        );
        bytes
    }

    /// Whether `next` differs from this receive completion only in what a mini-CQE can say.
    pub fn compresses_with(&self, next: &Self) -> bool {
        let follower = Self {
            wqe_counter: self.wqe_counter.wrapping_add(1),
            byte_count: next.byte_count,
            scattered: Vec::new(),
            ..*self
        };
        matches!(
            self.kind,
            Kind::Send | Kind::SendImmediate | Kind::WriteImmediate
        ) && self.scattered.is_empty()
            && follower == *next
    }

    /// The entry that stands for `count` compressed completions, of which this is the first.
    pub fn encode_title(&self, count: usize, timestamp: u64) -> [u8; CQE_SIZE] {
        let mut bytes = Self {
            byte_count: count as u32,
            ..self.clone()
        }
        .encode(timestamp);
        bytes[63] |= 3 << 2;
        bytes
    }

    /// Up to eight mini-CQEs. Their hash or checksum is left zero.
    pub fn encode_minis(group: &[Self]) -> [u8; CQE_SIZE] {
        let mut bytes = [0; CQE_SIZE];
        for (mini, cqe) in bytes.chunks_exact_mut(8).zip(group) {
            mini[4..].copy_from_slice(&cqe.byte_count.to_be_bytes());
        }
        bytes
    }
}
