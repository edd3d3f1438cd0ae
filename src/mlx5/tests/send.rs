//! The send ring, its doorbell and the cutting of inline data.

use std::rc::Rc;

use fastrand::Rng;
use zerocopy::IntoBytes;

use super::{Guarded, POISON, data_segment, laid_out, random_bytes, random_pieces, record_of};
use crate::mlx5::wqe::{self, Control, MOST_SEGMENTS, Segment};
use crate::mlx5::{Doorbell, Image, SendRing, Shot, Wqe, inline, overhead};
use crate::sys::*;
use crate::work::{
    Address, Data, Flags, Limits, NoData, Opcode, QpNumber, RemoteAddress, RemoteKey, Shape, Work,
};

const BLOCKS: usize = 32;
const BLOCK: usize = 64;
const HALF: usize = 256;
const QP: u32 = 0xab_cdef;
/// Where the ring, the device's 16 bits and a 32-bit counter all wrap.
const WRAP: u64 = 1 << 32;
const LIMITS: Limits = Limits {
    inline_bytes: 1024,
    message_bytes: i32::MAX as u32,
    pieces: 64,
};

#[derive(Clone, Copy, PartialEq)]
enum Register {
    BlueFlame,
    NoCopies,
    NoHalves,
}

struct Queue {
    ring: SendRing,
    kind: Register,
    blocks: Guarded,
    record: Guarded,
    register: Guarded,
    doorbells: usize,
}

impl Queue {
    fn new(kind: Register) -> Self {
        let half = if kind == Register::NoHalves { 0 } else { HALF };
        let [blocks, record, register] = [BLOCKS * BLOCK, 4, (2 * half).max(8)].map(Guarded::new);
        // SAFETY: the memory is as large as is said, and lives beside the ring.
        let ring = unsafe {
            let doorbell = Doorbell::new(register.start.cast(), half, kind != Register::NoCopies);
            let (qp, doorbell) = (QpNumber::new(QP), Rc::new(doorbell));
            SendRing::new(blocks.ring(BLOCKS, &record), qp, doorbell)
        };
        Self {
            ring,
            kind,
            blocks,
            record,
            register,
            doorbells: 0,
        }
    }

    /// Checks that `wqe` is at `counter` and was rung for, and that nothing else was written.
    fn expect(&mut self, counter: u64, wqe: &[u8], alone: bool) {
        let (mut ring, blocks) = (self.blocks.read(), wqe.len().div_ceil(BLOCK));
        ring.rotate_left(counter as usize % BLOCKS * BLOCK);
        assert_eq!(&ring[..wqe.len()], wqe, "at {counter:#x}");
        assert!(is_untouched(&ring[blocks * BLOCK..]));
        assert_eq!(self.record.read(), record_of(counter + blocks as u64));

        let mut register = self.register.read();
        if self.kind != Register::NoHalves {
            register.rotate_left(self.doorbells % 2 * HALF);
        }
        let fits = (17..=HALF).contains(&wqe.len());
        let (same, written) = match alone && fits && self.kind == Register::BlueFlame {
            true => (wqe.len(), blocks * BLOCK),
            false => (8, 8),
        };
        assert_eq!(register[..same], wqe[..same], "at {counter:#x}");
        assert!(is_untouched(&register[written..]));
        self.doorbells += 1;
        for memory in [&self.blocks, &self.record, &self.register] {
            memory.poison();
        }
    }

    /// Posts a random request with `data`, which is `payload` in a WQE, in each of the last slots.
    fn post_in_last_slots(&mut self, rng: &mut Rng, head: Head, data: impl Data, payload: &[u8]) {
        let size = data.measure(&LIMITS).unwrap();
        for from_end in 0..=wqe::blocks(head.segments() + size.segments) as u64 {
            let (counter, work, route) = (WRAP - from_end, head.work(rng), head.route(rng));
            let request = Wqe {
                shape: head.shape,
                work: &work,
                route: &route,
                data,
                size,
            };
            let mut writer = self.ring.writer(counter);
            if rng.bool() {
                writer.keep_in_registers();
            }
            writer.control(request.control(work.flags));
            request.body(|segment| writer.put(segment));
            // SAFETY: no device reads the ring.
            unsafe { writer.ring() };
            self.expect(counter, &expected(counter, &work, &route, payload), true);
        }
    }
}

fn is_untouched(bytes: &[u8]) -> bool {
    *bytes == [POISON; BLOCKS * BLOCK][..bytes.len()]
}

/// What comes before a payload.
#[derive(Clone, Copy)]
struct Head {
    shape: Shape,
    route_segments: usize,
}

impl Head {
    fn all() -> impl Iterator<Item = Self> {
        let with = |shape| {
            [0, 1, 3].map(|route_segments| Self {
                shape,
                route_segments,
            })
        };
        [Shape::Plain, Shape::Remote, Shape::Atomic]
            .into_iter()
            .flat_map(with)
    }

    fn segments(self) -> usize {
        overhead(self.shape, self.route_segments)
    }

    fn route(self, rng: &mut Rng) -> Vec<Segment> {
        let segment = |_| [rng.u64(..), rng.u64(..)];
        (0..self.route_segments).map(segment).collect()
    }

    fn work(self, rng: &mut Rng) -> Work {
        let opcode = match self.shape {
            Shape::Plain => Opcode::SendImmediate,
            Shape::Remote => Opcode::WriteImmediate,
            Shape::Atomic => Opcode::CompareSwap,
            Shape::Frame => Opcode::Frame,
        };
        let remote = RemoteAddress::new(Address::new(rng.u64(..)), RemoteKey::new(rng.u32(..)));
        Work {
            flags: Flags::from_bits_truncate(rng.u8(..)),
            immediate: rng.u32(..),
            operand: rng.u64(..),
            compare: rng.u64(..),
            ..Work::new(opcode, remote)
        }
    }
}

fn expected(counter: u64, work: &Work, route: &[Segment], payload: &[u8]) -> Vec<u8> {
    let remote = [
        (C_REMOTE_ADDRESS, 8, work.remote.address().get()),
        (C_REMOTE_KEY, 4, work.remote.key().get().into()),
    ];
    let atomic = [
        (C_ATOMIC_OPERAND, 8, work.operand),
        (C_ATOMIC_COMPARE, 8, work.compare),
    ];
    let operands = match work.opcode {
        Opcode::SendImmediate => vec![],
        Opcode::WriteImmediate => laid_out(16, &remote),
        _ => [laid_out(16, &remote), laid_out(16, &atomic)].concat(),
    };
    let body = [route.as_bytes(), &operands, payload].concat();
    let (opcode, segments) = (wqe::opcode(work.opcode), 1 + body.len() as u64 / 16);
    let control = [
        (
            C_CONTROL_OPCODE,
            4,
            (counter & 0xffff) << 8 | u64::from(opcode),
        ),
        (C_CONTROL_QPN, 4, u64::from(QP) << 8 | segments),
        (C_CONTROL_FLAGS, 1, work.flags.bits().into()),
        (C_CONTROL_IMMEDIATE, 4, u32::from_be(work.immediate).into()),
    ];
    [laid_out(C_CONTROL_SIZE, &control), body].concat()
}

fn inline_segments(bytes: &[u8]) -> Vec<u8> {
    if bytes.is_empty() {
        return Vec::new();
    }
    let count = (bytes.len() | C_INLINE_SEG) as u32;
    let mut segments = [&count.to_be_bytes(), bytes].concat();
    segments.resize(segments.len().next_multiple_of(16), 0);
    segments
}

#[test]
fn every_shape_in_each_of_the_last_slots() {
    let rng = &mut Rng::with_seed(1);
    for (kind, widest) in [
        (Register::BlueFlame, MOST_SEGMENTS),
        (Register::NoCopies, 9),
        (Register::NoHalves, 9),
    ] {
        let mut queue = Queue::new(kind);
        for head in Head::all() {
            queue.post_in_last_slots(rng, head, NoData, &[]);
            let piece = random_pieces(rng, 1)[0];
            queue.post_in_last_slots(rng, head, piece, &data_segment(piece));
            for segments in 1..=widest - head.segments() {
                let pieces = random_pieces(rng, segments);
                let list: Vec<u8> = pieces.iter().copied().flat_map(data_segment).collect();
                queue.post_in_last_slots(rng, head, &pieces[..], &list);

                let len = 16 * segments - 4 - rng.usize(..12);
                let bytes = random_bytes(rng, len);
                let (payload, cut) = (inline_segments(&bytes), rng.usize(..=len));
                queue.post_in_last_slots(rng, head, &bytes[..], &payload);
                queue.post_in_last_slots(rng, head, &[&bytes[..cut], &bytes[cut..]][..], &payload);
            }
        }
    }
}

#[test]
fn a_batch_is_rung_by_the_first_word_of_its_last_wqe() {
    let rng = &mut Rng::with_seed(2);
    let (mut queue, head) = (Queue::new(Register::BlueFlame), Head::all().next().unwrap());
    for counter in WRAP - 3..=WRAP {
        let (mut work, route) = (head.work(rng), vec![[1, 2]; 6]);
        let mut writer = queue.ring.writer(counter);
        writer.control(Control {
            opcode: wqe::opcode(work.opcode),
            segments: 7,
            flags: work.flags - Flags::SIGNALED,
            immediate: work.immediate,
        });
        route.iter().for_each(|&segment| writer.put(segment));
        assert_eq!(queue.ring.segments_at(counter), 7);
        assert_eq!(queue.ring.vector_at(counter), route[..3]);
        queue.ring.signal(counter);
        work.flags |= Flags::SIGNALED;
        // SAFETY: no device reads the ring.
        unsafe { queue.ring.ring_last(counter, counter + 2) };
        queue.expect(counter, &expected(counter, &work, &route, &[]), false);
    }
}

#[test]
fn every_prepared_shape_in_each_of_the_last_slots() {
    fn fire<const N: usize>(queue: &mut Queue, rng: &mut Rng, head: Head) {
        let payload: [u8; N] = std::array::from_fn(|_| rng.u8(..));
        let (work, route, inline) = (head.work(rng), head.route(rng), inline_segments(&payload));
        let request = Wqe {
            shape: head.shape,
            work: &work,
            route: &route,
            data: NoData,
            size: (&payload).measure(&LIMITS).unwrap(),
        };
        let (mut image, mut index) = (Image::new(payload), 0);
        image.set_control(request.control(work.flags - Flags::SIGNALED));
        request.body(|segment| {
            index += 1;
            image.set_head(index, segment);
        });
        for counter in WRAP - wqe::blocks(request.segments()) as u64..=WRAP {
            let shot = Shot::new(&queue.ring, counter, work.flags & Flags::SIGNALED);
            // SAFETY: the ring has BlueFlame, and no device reads it.
            unsafe { shot.fire(&image, head.segments()) };
            queue.expect(counter, &expected(counter, &work, &route, &inline), true);
        }
    }
    let (queue, rng) = (&mut Queue::new(Register::BlueFlame), &mut Rng::with_seed(3));
    for head in Head::all().filter(|head| head.shape != Shape::Atomic) {
        macro_rules! lengths {
            ($($len:literal)*) => { $(fire::<$len>(queue, rng, head);)* };
        }
        lengths!(0 1 12 13 28 29 44 45 108 172 173 220 236 237 892);
    }
}

#[test]
fn inline_data_of_every_length_is_read_within_its_bounds() {
    let page = Guarded::new(rustix::param::page_size());
    page.write(0, &random_bytes(&mut Rng::with_seed(4), page.len));
    // SAFETY: nothing writes the page from here on.
    let whole = unsafe { std::slice::from_raw_parts(page.start, page.len) };
    for len in 0..=300 {
        for bytes in [&whole[..len], &whole[whole.len() - len..]] {
            let mut segments: Vec<Segment> = Vec::new();
            inline::contiguous(bytes, |segment| segments.push(segment));
            assert_eq!(segments.as_bytes(), inline_segments(bytes));
        }
    }
    for (first, second) in (0..=36).flat_map(|first| (0..=36).map(move |second| (first, second))) {
        for third in [0, 1, 17] {
            let parts = [
                &whole[..first],
                &whole[whole.len() - second..],
                &whole[100..][..third],
            ];
            let (joined, mut segments) = (parts.concat(), Vec::<Segment>::new());
            inline::gathered(parts.into_iter(), joined.len() as u32, |segment| {
                segments.push(segment)
            });
            assert_eq!(segments.as_bytes(), inline_segments(&joined));
        }
    }
}
