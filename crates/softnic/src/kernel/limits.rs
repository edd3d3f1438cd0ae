//! The limits that the device advertises and enforces, in the range of a ConnectX-5's.

pub const QPS: u32 = 1 << 18;
/// Blocks of a send queue, or WQEs of a receive queue.
pub const QUEUE_DEPTH: u32 = 1 << 15;
pub const SEND_WQE_BYTES: u16 = 1024;
pub const RECEIVE_WQE_BYTES: u16 = 512;
pub const SEGMENTS: u32 = 30;
pub const SRQ_SEGMENTS: u32 = 31;
pub const SRQS: u32 = crate::ids::SRQS_PER_NODE;
pub const CQ_SLOTS: u32 = 1 << 22;
pub const READS_IN_FLIGHT: u8 = 16;
pub const COMPLETION_VECTORS: u32 = 4;
pub const MODERATION_COUNT: u16 = 0xffff;
pub const MODERATION_MICROSECONDS: u16 = 0xfff;
pub const DEVICE_MEMORY: usize = 128 << 10;
pub const HANDLES: u32 = 1 << 23;
