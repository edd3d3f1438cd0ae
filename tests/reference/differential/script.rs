//! What both sides are told to do, in terms that belong to neither, and what they report.

use std::ops::Range;

use mlx5_direct::{Access, Operation, Status};
use mlx5_softnic::Link;

use super::canonical::Names;

/// With its header it is 16 segments, so that the widest WQEs are too long for BlueFlame.
pub const MAX_INLINE: usize = 252;
pub const MAX_GATHER: usize = 14;
pub const RECEIVE_DEPTH: usize = 16;
pub const BUFFER_BYTES: usize = 1088;
pub const GRH_BYTES: usize = 40;

/// The parts of a side's arena. No request writes the first, and none reads the last.
pub const SOURCE: Range<usize> = 0..4096;
pub const TARGET: Range<usize> = 4096..8192;
pub const SINK: Range<usize> = 8192..ARENA_BYTES;
pub const ARENA_BYTES: usize = 128 << 10;
pub const WINDOWED_BYTES: usize = 4096;

/// Window 0 is of type 1. The last is never bound: it is what a send invalidates.
pub const WINDOWS: usize = 4;
pub const SPARE_WINDOW: usize = WINDOWS - 1;

pub const BAD_KEY: u32 = 0x0bad_0bad;
pub const QKEY: u32 = 0x1234_5678;
pub const DC_KEY: u64 = 0x0102_0304_0506_0708;
pub const SERVICE_LEVEL: u8 = 5;
pub const TRAFFIC_CLASS: u8 = 0x68;
pub const HOP_LIMIT: u8 = 33;
/// Without one, libmlx5 gives each RoCE address handle a random UDP port.
pub const FLOW_LABEL: u32 = 0x5_4321;
pub const RNR_RETRIES: u8 = 1;

/// Set in the id of a receive, since verbs does not say what a failed request was.
pub const RECEIVE_ID: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Rc,
    Uc,
    Ud,
    Xrc,
    Dc,
}

/// Where the responder's receives go, and the most pieces in one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receives {
    Private(usize),
    Shared(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub transport: Transport,
    pub link: Link,
    pub receives: Receives,
}

impl Setup {
    pub fn max_scatter(&self) -> usize {
        let (Receives::Private(pieces) | Receives::Shared(pieces)) = self.receives;
        pieces
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.receives, Receives::Shared(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Op {
    Send,
    SendImmediate,
    SendInvalidate,
    Write,
    WriteImmediate,
    Read,
    FetchAdd,
    CompareSwap,
    Nop,
    Flush,
    BindType1,
    InvalidateType1,
    BindType2,
    InvalidateType2,
}

impl Op {
    pub fn is_send(self) -> bool {
        self <= Self::SendInvalidate
    }

    pub fn takes_a_receive(self) -> bool {
        self.is_send() || self == Self::WriteImmediate
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    pub fn is_remote(self) -> bool {
        (Self::Write..=Self::CompareSwap).contains(&self)
    }

    /// Whether the device writes the local memory.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    pub fn changes_a_window(self) -> bool {
        self >= Self::BindType1
    }

    /// Whether the engine has it as a call that rings at once and always completes.
    pub fn is_a_call(self) -> bool {
        self >= Self::Flush
    }
}

/// The type that the engine is given a payload in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Unit,
    /// `&[u8; N]`.
    Array(usize),
    /// A prepared array, through `QueuePair::fire`.
    Fired(usize),
    /// A prepared array, through a trigger.
    Triggered(usize),
    /// `write_word`.
    Word,
    /// `&[u8]`.
    Bytes,
    /// `&[&[u8]]`.
    Parts,
    Sge,
    Sges,
    Slice,
    Buffer,
    Frozen,
    List,
}

impl Form {
    pub fn is_inline(self) -> bool {
        (Self::Array(0)..=Self::Parts).contains(&self)
    }

    pub fn is_prepared(self) -> bool {
        matches!(self, Self::Fired(_) | Self::Triggered(_))
    }

    /// Whether the engine owns it, and so owes a completion.
    pub fn is_held(self) -> bool {
        self >= Self::Slice
    }

    pub fn is_raw(self) -> bool {
        matches!(self, Self::Sge | Self::Sges)
    }
}

/// Bytes of the arena.
#[derive(Clone, Copy, Debug, Default)]
pub struct Piece {
    pub offset: usize,
    pub len: usize,
    pub bad_key: bool,
}

impl Piece {
    pub fn range(self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub id: u64,
    pub op: Op,
    pub form: Form,
    pub pieces: Vec<Piece>,
    /// The place at the peer, or the range of the windowed region to bind.
    pub remote: Piece,
    /// The immediate data, addend or new word; then the expected word.
    pub operands: [u64; 2],
    pub window: usize,
    pub access: Access,
    pub signaled: bool,
    pub solicited: bool,
    pub fence: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ringing {
    Alone,
    Batch,
    /// A batch that is deferred, and started by the post of the last request.
    Deferred,
}

/// The requests of one doorbell.
#[derive(Clone, Debug)]
pub struct Group {
    pub ringing: Ringing,
    pub requests: Vec<Request>,
    /// Whether the reference takes `ibv_wr_*` where it has the choice.
    pub through_builder: bool,
    /// Whether the engine first takes a trigger and drops it, which must leave no trace.
    pub drops_a_trigger: bool,
}

#[derive(Clone, Debug)]
pub struct Receive {
    pub id: u64,
    pub form: Form,
    pub pieces: Vec<Piece>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Requester,
    Responder,
}

/// What is posted between two polls.
#[derive(Clone, Debug, Default)]
pub struct Round {
    pub receives: Vec<Receive>,
    pub batches_receives: bool,
    /// An end to move to the error state once the receives are posted.
    pub failing: Option<End>,
    pub groups: Vec<Group>,
    /// Whether to read the doorbell register, which keeps the device from checking it.
    pub watches_doorbells: bool,
    /// How much of the arena the round uses.
    pub arena_end: usize,
}

impl Round {
    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        self.groups.iter().flat_map(|group| &group.requests)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub id: u64,
    pub qp: u32,
    /// A failure has its vendor code.
    pub result: Result<Success, (Status, u32)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Success {
    pub operation: Operation,
    pub received_len: Option<usize>,
    pub immediate: Option<u32>,
    pub invalidated_key: Option<u32>,
    pub sender: Option<Sender>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Sender {
    pub qp: u32,
    /// On InfiniBand only.
    pub lid: Option<u16>,
    pub has_gid: bool,
}

/// A requester and a responder, connected to each other.
pub trait Side {
    fn names(&mut self) -> &mut Names;

    fn receive(&mut self, round: &Round);

    fn fail(&mut self, end: End);

    fn post(&mut self, group: &Group);

    /// Takes every completion, once the device has nothing left to do.
    fn poll(&mut self, round: &Round) -> Vec<Outcome>;
}
