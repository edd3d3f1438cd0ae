//! The completion ring, written by a seeded model of the device and by noise.

use std::collections::VecDeque;

use fastrand::Rng;

use super::{Guarded, POISON, laid_out, random_bytes};
use crate::mlx5::{CqRing, Cqe, Mark};
use crate::sys::*;

const NUMBER: u32 = 0x12_3456;
const COMPRESSED: u8 = 0x0c;
const MINIS_PER_SLOT: usize = 8;

struct Queue {
    ring: CqRing,
    count: usize,
    stride: usize,
    memory: Guarded,
    record: Guarded,
    uar: Guarded,
}

impl Queue {
    fn new(count: usize, stride: usize) -> Self {
        let [memory, record, uar] = [count * stride, 8, C_CQ_DOORBELL + 8].map(Guarded::new);
        record.write(0, &[0; 8]);
        // SAFETY: the memory is as large as is said, and lives beside the ring.
        let ring = unsafe { CqRing::new(memory.ring(count, &record), uar.start, NUMBER) };
        Self {
            ring,
            count,
            stride,
            memory,
            record,
            uar,
        }
    }

    fn write_slot(&self, position: u64, bytes: &[u8]) {
        let end = (position as usize % self.count + 1) * self.stride;
        self.memory.write(end - C_CQE_SIZE, bytes);
    }

    /// Writes a CQE whose other bytes are noise, and gives them.
    fn write_cqe(&self, rng: &mut Rng, position: u64, kind: u8, count: Option<u32>) -> Vec<u8> {
        let mut bytes = random_bytes(rng, C_CQE_SIZE);
        let (solicited, owner) = (rng.u8(..) & 2, (position / self.count as u64) as u8 & 1);
        bytes[C_CQE_OP_OWN] = kind | solicited | owner;
        if let Some(count) = count {
            bytes[C_CQE_BYTE_COUNT..][..4].copy_from_slice(&count.to_be_bytes());
        }
        self.write_slot(position, &bytes);
        bytes
    }

    /// Writes a run of `len` receives as the device packs it, which leaves most of its slots stale.
    fn write_run(&self, rng: &mut Rng, position: u64, len: usize) -> Vec<Fields> {
        let kind = (C_CQE_RESP_SEND as u8) << 4 | COMPRESSED;
        let title = Fields::of_bytes(&self.write_cqe(rng, position, kind, Some(len as u32)));
        let minis = random_bytes(rng, len.next_multiple_of(MINIS_PER_SLOT) * 8);
        for (group, bytes) in minis.chunks(C_CQE_SIZE).enumerate() {
            self.write_slot(position + (group * MINIS_PER_SLOT).max(1) as u64, bytes);
        }
        let entry = |index: usize| Fields {
            counter: title.counter.wrapping_add(index as u16),
            success: title.success.map(|[_, rest @ ..]| {
                let [immediate, source, lid, timestamp] = rest;
                let len = field(&minis, 8 * index + 4, 4);
                [len, immediate, source, lid, timestamp]
            }),
            ..title
        };
        (0..len).map(entry).collect()
    }

    fn published(&self) -> u64 {
        field(&self.record.read(), 0, 4)
    }
}

fn field(bytes: &[u8], offset: usize, width: usize) -> u64 {
    let bytes = bytes[offset..][..width].iter();
    bytes.fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// What a CQE says.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Fields {
    is_receive: bool,
    qp: u32,
    counter: u16,
    /// The byte count, immediate data, source, its LID and the timestamp.
    success: Option<[u64; 5]>,
}

impl Fields {
    fn of_bytes(bytes: &[u8]) -> Self {
        let opcode = usize::from(bytes[C_CQE_OP_OWN] >> 4);
        let is_receive = ![C_CQE_REQ, C_CQE_REQ_ERR].contains(&opcode);
        let of_receives = |width: usize| width * usize::from(is_receive);
        let places = [
            (C_CQE_BYTE_COUNT, 4),
            (C_CQE_IMMEDIATE, of_receives(4)),
            (C_CQE_SOURCE, of_receives(4)),
            (C_CQE_LID, of_receives(2)),
            (C_CQE_TIMESTAMP, 8),
        ];
        Self {
            is_receive,
            qp: field(bytes, C_CQE_QPN + 1, 3) as u32,
            counter: field(bytes, C_CQE_COUNTER, 2) as u16,
            success: (![C_CQE_REQ_ERR, C_CQE_RESP_ERR].contains(&opcode))
                .then(|| places.map(|(offset, width)| field(bytes, offset, width))),
        }
    }

    fn parsed(cqe: Cqe) -> Option<Self> {
        let notice = cqe.notice()?;
        let details = notice.details;
        let success = [
            details.byte_count.into(),
            details.immediate.into(),
            details.source.into(),
            details.source_lid.get().into(),
            details.timestamp,
        ];
        Some(Self {
            is_receive: notice.is_receive,
            qp: details.qp.get(),
            counter: notice.counter,
            success: notice.fault.is_none().then_some(success),
        })
    }
}

/// Takes a CQE as a poll does: a plain one straight away, and any other by its position.
fn take(ring: &CqRing) -> Option<Cqe> {
    let peeked = ring.peek()?;
    if peeked.cqe.is_plain_send() || peeked.cqe.is_plain_receive() {
        // SAFETY: it is from this ring.
        unsafe { ring.advance_past(&peeked) };
        return Some(peeked.cqe);
    }
    let cqe = ring.at(ring.consumed());
    ring.advance();
    Some(cqe.expect("what can be peeked has a position"))
}

#[test]
fn each_cqe_is_read_once_and_nothing_stale_ever_is() {
    const OPCODES: [usize; 7] = [
        C_CQE_REQ,
        C_CQE_RESP_WR_IMM,
        C_CQE_RESP_SEND,
        C_CQE_RESP_SEND_IMM,
        C_CQE_RESP_SEND_INV,
        C_CQE_REQ_ERR,
        C_CQE_RESP_ERR,
    ];
    let rng = &mut Rng::with_seed(7);
    for (count, stride) in [(2, 64), (8, 128), (16, 64), (64, 64), (64, 128)] {
        let queue = Queue::new(count, stride);
        // `None` is an entry that was replaced by a mark.
        let mut unread: VecDeque<Option<Fields>> = VecDeque::new();
        let (mut written, mut runs_over_the_end) = (0, 0);
        while written < 200 * count as u64 {
            let room = count - (written - queue.published()) as usize;
            match rng.u8(..8) {
                0..=1 if room > 0 => {
                    let kind = (OPCODES[rng.usize(..OPCODES.len())] as u8) << 4;
                    let bytes = queue.write_cqe(rng, written, kind, None);
                    unread.push_back(Some(Fields::of_bytes(&bytes)));
                    written += 1;
                }
                2 if room > 1 => {
                    let len = rng.usize(2..=room);
                    unread.extend(queue.write_run(rng, written, len).into_iter().map(Some));
                    runs_over_the_end += usize::from(written as usize % count + len > count);
                    written += len as u64;
                }
                3 => {
                    // A purge looks at all that is there, and takes some out of turn.
                    for (position, entry) in (queue.ring.consumed()..).zip(&mut unread) {
                        assert_eq!(queue.ring.at(position).map(Fields::parsed), Some(*entry));
                        if rng.u8(..8) == 0 {
                            queue.ring.mark(position, Mark::SetAside);
                            *entry = None;
                        }
                    }
                    assert!(queue.ring.at(written).is_none());
                }
                4 => {
                    queue.ring.publish();
                    assert_eq!(queue.published(), written - unread.len() as u64);
                }
                _ => {
                    for _ in 0..rng.usize(..=count) {
                        let (cqe, expected) = (take(&queue.ring), unread.pop_front());
                        assert_eq!(cqe.map(Fields::parsed), expected);
                        let mark = (expected == Some(None)).then_some(Mark::SetAside);
                        assert_eq!(cqe.and_then(|cqe| cqe.mark()), mark);
                    }
                }
            }
        }
        assert!(runs_over_the_end > 0);
        let memory = queue.memory.read();
        let mut first_halves = memory
            .chunks(stride)
            .map(|slot| &slot[..stride - C_CQE_SIZE]);
        assert!(first_halves.all(|half| half.iter().all(|&byte| byte == POISON)));
    }
}

#[test]
fn noise_keeps_the_parser_inside_the_ring() {
    let rng = &mut Rng::with_seed(8);
    let (mut taken, mut titles) = (0, 0);
    for (count, stride) in [(1, 64), (2, 128), (8, 64), (64, 64), (32, 128)] {
        let queue = Queue::new(count, stride);
        for _ in 0..500 {
            let start = queue.ring.consumed();
            queue.memory.write(0, &random_bytes(rng, queue.memory.len));
            for position in start..start + rng.u64(..=count as u64) {
                let len = [rng.u32(..4), rng.u32(..=2 * count as u32), rng.u32(..)];
                let (kind, len) = (rng.u8(..) & !3, len[rng.usize(..3)]);
                queue.write_cqe(rng, position, kind, Some(len));
                titles += usize::from(kind & COMPRESSED == COMPRESSED);
            }
            for cqe in (start..).map_while(|position| queue.ring.at(position)) {
                assert!(!cqe.is_title(), "a run was left packed");
                assert!(cqe.notice().is_none() || cqe.mark().is_none());
            }
            let now = (0..count).map_while(|_| take(&queue.ring)).count() as u64;
            assert_eq!(queue.ring.consumed(), start + now);
            taken += now;
        }
    }
    assert!(taken > 10_000 && titles > 1000, "{taken}, {titles}");
}

#[test]
fn arming_writes_the_record_and_the_register_with_24_bits_of_the_index() {
    let queue = Queue::new(64, 64);
    for (steps, wakeups, solicited_only) in [(0, 0, false), (70, 7, true), (1 << 24, 2, false)] {
        for _ in 0..steps {
            queue.ring.advance();
        }
        queue.ring.arm(wakeups, solicited_only);
        let index = queue.ring.consumed() & 0xff_ffff;
        let filter = C_CQ_DB_REQ_NOT_SOL as u64 * u64::from(solicited_only);
        let command = u64::from(wakeups % 4) << 28 | filter | index;
        let record = laid_out(8, &[(0, 4, index), (4, 4, command)]);
        assert_eq!(queue.record.read(), record);
        let register = laid_out(8, &[(0, 4, command), (4, 4, NUMBER.into())]);
        let untouched = vec![POISON; C_CQ_DOORBELL];
        assert_eq!(queue.uar.read(), [untouched, register].concat());
    }
}
