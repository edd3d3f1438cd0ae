//! The byte form of a snapshot: a header, six tables, and a checksum of all that.
//!
//! Every number is a little-endian `u64`. The rows are version 1, and never change.

#![deny(unsafe_code)]

use std::ptr;

use twox_hash::XxHash3_64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, Result};
use crate::mlx5::Extent;
use crate::queue::Endpoint;
use crate::verbs::{CqId, SrqId};
use crate::work::Operation;

const TAG: [u8; 8] = *b"m5w\x01\0\0\0\0";
const NAME_BYTES: usize = 3;

/// In place of a number that is absent.
pub const NONE: u64 = u64::MAX;

/// An operation's code is its position, so the list only ever grows at the end.
pub const OPERATIONS: [Operation; 9] = [
    Operation::Send,
    Operation::Write,
    Operation::Read,
    Operation::FetchAdd,
    Operation::CompareSwap,
    Operation::Nop,
    Operation::Flush,
    Operation::Bind,
    Operation::Invalidate,
];

const _: () = assert!(cfg!(target_endian = "little"));

macro_rules! rows {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }
    )*};
}

rows! {
    WorkerRow {
        process: u64,
        /// Tells loaded copies of the library apart.
        instance: u64,
        /// Pairs it with its objects.
        origin: u64,
        domain: u64,
        has_atomics: u64,
        blueflame: u64,
        /// The address and the key of the scratch word.
        scratch: [u64; 2],
    }

    /// All zeros for a queue that is absent.
    RingRow {
        start: u64,
        count: u64,
        stride: u64,
        record: u64,
        /// What the doorbell record held, which tells whether the snapshot is still the latest.
        recorded: u64,
    }

    DoorbellRow {
        register: u64,
        half_bytes: u64,
        copies: u64,
        is_on_second_half: u64,
    }

    CqRow {
        id: u64,
        ring: RingRow,
        uar: u64,
        number: u64,
        consumed: u64,
        wakeups: u64,
        capacity: u64,
        entries: u64,
        credits: u64,
        timestamps: u64,
    }

    /// Its receives are the next `posted` rows of their table.
    ReceiveQueueRow {
        /// Its identifier, if it is a shared one.
        shared: u64,
        is_xrc: u64,
        cq: u64,
        ring: RingRow,
        /// The ends of a shared ring's free list.
        free: [u64; 2],
        capacity: u64,
        pieces: u64,
        is_ready: u64,
        consumer: u64,
        posted: u64,
    }

    ReceiveRow {
        slot: u64,
        id: u64,
        held: u64,
    }

    /// Its requests are the next `requests` rows of their table, oldest first.
    QpRow {
        endpoint: [u64; Endpoint::BYTES / 8],
        domain: u64,
        /// A position in the table of receive queues.
        receive_queue: u64,
        cq: u64,
        ring: RingRow,
        /// A position in the table of doorbells.
        doorbell: u64,
        depth: u64,
        /// Inline bytes, message bytes and pieces.
        limits: [u64; 3],
        signals_all: u64,
        is_ready: u64,
        has_failed: u64,
        needs_small_fence: u64,
        deferred: u64,
        consumer: u64,
        held_until: u64,
        /// Where the latest request of more than one block begins and ends.
        last_wide: [u64; 2],
        extra_blocks: u64,
        requests: u64,
    }

    RequestRow {
        id: u64,
        held: u64,
        operation: u64,
        blocks: u64,
        is_reported: u64,
        extra_before: u64,
    }
}

pub fn word<T>(pointer: *mut T) -> u64 {
    pointer.expose_provenance() as u64
}

pub fn pointer<T>(word: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(word as usize)
}

impl RingRow {
    pub fn extent(&self) -> Option<Extent> {
        (self.count != 0).then(|| Extent {
            start: pointer(self.start),
            count: self.count as usize,
            stride: self.stride as usize,
            record: pointer(self.record),
        })
    }
}

impl QpRow {
    pub fn endpoint(&self) -> Result<Endpoint> {
        Endpoint::from_bytes(self.endpoint.as_bytes())
            .map_err(|_| damaged("a queue pair's endpoint is garbled"))
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Description {
    pub(super) worker: WorkerRow,
    pub(super) doorbells: Vec<DoorbellRow>,
    pub(super) cqs: Vec<CqRow>,
    pub(super) receive_queues: Vec<ReceiveQueueRow>,
    pub(super) receives: Vec<ReceiveRow>,
    pub(super) qps: Vec<QpRow>,
    pub(super) requests: Vec<RequestRow>,
}

pub fn damaged(why: &str) -> Error {
    Error::invalid(format!(
        "the bytes are not a whole snapshot of mlx5-direct: {why}"
    ))
}

/// A table is its length, then its rows.
fn write_table<Row: IntoBytes + Immutable>(rows: &[Row], bytes: &mut Vec<u8>) {
    bytes.extend((rows.len() as u64).to_le_bytes());
    bytes.extend(rows.as_bytes());
}

fn read_row<Row: FromBytes>(bytes: &mut &[u8]) -> Result<Row> {
    let (row, rest) = Row::read_from_prefix(bytes).map_err(|_| damaged("they end early"))?;
    *bytes = rest;
    Ok(row)
}

fn read_table<Row: FromBytes>(bytes: &mut &[u8]) -> Result<Vec<Row>> {
    (0..read_row::<u64>(bytes)?)
        .map(|_| read_row(bytes))
        .collect()
}

impl Description {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes: Vec<u8> = [&TAG, self.worker.as_bytes()].concat();
        write_table(&self.doorbells, &mut bytes);
        write_table(&self.cqs, &mut bytes);
        write_table(&self.receive_queues, &mut bytes);
        write_table(&self.receives, &mut bytes);
        write_table(&self.qps, &mut bytes);
        write_table(&self.requests, &mut bytes);
        bytes.extend(XxHash3_64::oneshot(&bytes).to_le_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let ours = TAG[NAME_BYTES];
        match bytes
            .strip_prefix(&TAG[..NAME_BYTES])
            .and_then(<[u8]>::first)
        {
            Some(&theirs) if theirs == ours => {}
            Some(theirs) => {
                return Err(Error::unsupported(format!(
                    "the snapshot has version {theirs}, and this library reads version {ours}"
                )));
            }
            None => return Err(damaged("they do not begin \"m5w\"")),
        }
        let checked = bytes
            .split_last_chunk()
            .filter(|(body, sum)| XxHash3_64::oneshot(body) == u64::from_le_bytes(**sum));
        let (mut body, _) = checked
            .ok_or_else(|| damaged("their checksum is wrong, so they were cut short or changed"))?;
        read_row::<[u8; TAG.len()]>(&mut body)?;
        let description = Self {
            worker: read_row(&mut body)?,
            doorbells: read_table(&mut body)?,
            cqs: read_table(&mut body)?,
            receive_queues: read_table(&mut body)?,
            receives: read_table(&mut body)?,
            qps: read_table(&mut body)?,
            requests: read_table(&mut body)?,
        };
        description
            .qps
            .iter()
            .try_for_each(|qp| qp.endpoint().map(drop))?;
        body.is_empty()
            .then_some(description)
            .ok_or_else(|| damaged("they go on past its end"))
    }

    pub fn cq_ids(&self) -> impl Iterator<Item = CqId> {
        self.cqs.iter().map(|cq| CqId(cq.id as usize))
    }

    pub fn srq_ids(&self) -> impl Iterator<Item = SrqId> {
        self.receive_queues
            .iter()
            .filter_map(ReceiveQueueRow::shared)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = Endpoint> {
        self.qps.iter().filter_map(|qp| qp.endpoint().ok())
    }
}

impl ReceiveQueueRow {
    pub fn shared(&self) -> Option<SrqId> {
        (self.shared != NONE).then_some(SrqId(self.shared as usize))
    }
}
