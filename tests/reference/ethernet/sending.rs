//! Both sides send the same frames from each of their ring's last slots, and must write the same
//! WQEs and put the same bytes on the wire.
//!
//! The engine puts an inline frame whole in the Ethernet segment. libmlx5 puts 18 bytes there, and
//! the rest in an inline data segment. So inline WQEs are compared by the bytes that they carry,
//! and the two rings do not advance alike: each is brought to its slot by its own fillers.
//! As for the other transports, the completion bit is left out, and libmlx5's ring is zeroed: what
//! it leaves unwritten, such as the immediate, the engine must write as zeros.

use mlx5_direct::transport::Ethernet;
use mlx5_direct::{BufferPool, CompletionQueue, QueuePair, Request};
use mlx5_reference::{Action, Interface as Calls, Send, Target};

use super::*;

const MAX_INLINE: usize = 226;
const HEADER: usize = 18;
const BLOCK: usize = 64;
/// The length of both rings, in blocks.
const LAP: usize = 64;
const DEPTH: usize = 8;
/// Offsets in a WQE.
const SEGMENTS: usize = 7;
const FLAGS: usize = 11;
const INLINED: usize = 28;
const FRAME: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Inline,
    Gathered,
    Prepared,
    Triggered,
    Buffer,
}

#[derive(Clone, Copy, Debug)]
struct Case<'a> {
    frame: &'a [u8],
    form: Form,
    checksums: bool,
}

/// A WQE of one block on either side.
const FILLER: Case<'static> = Case {
    frame: &[0xf1; 60],
    form: Form::Buffer,
    checksums: false,
};

trait Side {
    fn number(&self) -> u32;
    /// Gives the address of the frame.
    fn send(&mut self, case: Case<'_>) -> u64;
    fn completions(&mut self) -> usize;
}

struct Engine {
    qp: QueuePair<Ethernet>,
    cq: CompletionQueue,
    pool: BufferPool,
}

macro_rules! request {
    ($payload:expr, $case:expr) => {{
        let request = Request::frame($payload).signaled();
        match $case.checksums {
            true => request.checksums(),
            false => request,
        }
    }};
}

impl Engine {
    fn fire<const N: usize>(&mut self, case: Case<'_>) {
        let mut prepared = request!(&[0xee; N], case).prepare();
        prepared.payload_mut().copy_from_slice(case.frame);
        match case.form {
            Form::Triggered => self.qp.trigger().unwrap().fire(&prepared).unwrap(),
            _ => self.qp.fire(&prepared).unwrap(),
        }
    }
}

/// Each side of the lengths at which either library's WQE grows by a block.
macro_rules! prepared_lengths {
    ($($len:literal),*) => {
        const LENGTHS: &[usize] = &[$($len),*];

        fn fire(engine: &mut Engine, case: Case<'_>) {
            match case.frame.len() {
                $($len => engine.fire::<$len>(case),)*
                len => panic!("no prepared frame has {len} bytes"),
            }
        }
    };
}

prepared_lengths!(18, 19, 30, 31, 34, 35, 64, 94, 95, 98, 99, 162, 163, 226);

impl Side for Engine {
    fn number(&self) -> u32 {
        self.qp.number().get()
    }

    fn send(&mut self, case: Case<'_>) -> u64 {
        let (front, back) = case.frame.split_at(case.frame.len() / 3);
        let parts = [front, back];
        match case.form {
            Form::Inline => self.qp.post(request!(case.frame, case)).unwrap(),
            Form::Gathered => self.qp.post(request!(&parts, case)).unwrap(),
            Form::Prepared | Form::Triggered => fire(self, case),
            Form::Buffer => {
                let buffer = self.pool.copy_of(case.frame).unwrap();
                let address = buffer.as_ptr().addr() as u64;
                self.qp.post(request!(buffer, case)).unwrap();
                return address;
            }
        }
        0
    }

    fn completions(&mut self) -> usize {
        self.cq.poll().map(Result::unwrap).count()
    }
}

impl Side for (Stock, Calls) {
    fn number(&self) -> u32 {
        self.0.qp.number()
    }

    fn send(&mut self, case: Case<'_>) -> u64 {
        let (stock, len) = (&mut self.0, case.frame.len());
        stock.slot(0, len).copy_from_slice(case.frame);
        let piece = stock.piece(0, len);
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let request = Send {
            id: 0,
            action: Action::Send,
            flags: IBV_SEND_SIGNALED
                | flag(IBV_SEND_INLINE, case.form != Form::Buffer)
                | flag(IBV_SEND_IP_CSUM, case.checksums),
            pieces: vec![piece],
            remote: (0, 0),
        };
        // SAFETY: each request finishes before the next, and until then the slot is left alone.
        unsafe {
            stock.qp.zero_send_ring();
            stock.qp.send(&[request], Target::Peer, self.1);
        }
        piece.addr
    }

    fn completions(&mut self) -> usize {
        let done = std::iter::from_fn(|| self.0.cq.poll());
        done.inspect(|done| assert_eq!(done.status, IBV_WC_SUCCESS))
            .count()
    }
}

#[derive(Debug, PartialEq)]
struct Sent {
    wqe: Vec<u8>,
    wire: Vec<u8>,
}

/// A side, and how many blocks it has posted.
struct Walker<S>(S, usize);

impl<S: Side> Walker<S> {
    fn send(&mut self, nic: &SoftDevice, case: Case<'_>) -> Sent {
        let (side, number) = (&mut self.0, self.1);
        let (qp, address) = (side.number(), side.send(case));
        while nic.step() > 0 {}
        let [mut wqe] = nic.take_send_wqes(qp).try_into().unwrap();
        let [wire] = nic.take_sent_frames().try_into().unwrap();
        assert_eq!(side.completions(), 1, "{case:?}");
        self.1 += wqe.len().div_ceil(BLOCK);
        let counter = nic.doorbell_record(qp).unwrap()[1];
        assert_eq!(counter as u16, self.1 as u16);
        assert_eq!(wqe[1..3], (number as u16).to_be_bytes());
        assert_eq!(wqe[4..SEGMENTS], qp.to_be_bytes()[1..]);
        wqe[1..3].fill(0);
        wqe[4..SEGMENTS].fill(0);
        wqe[FLAGS] &= !(MLX5_WQE_CTRL_CQ_UPDATE as u8);
        match case.form {
            Form::Buffer => rebase(&mut wqe, address),
            _ => flatten(&mut wqe),
        }
        Sent { wqe, wire }
    }

    /// Fills the ring until `blocks` are left before its end.
    fn approach_the_end(&mut self, nic: &SoftDevice, blocks: usize) {
        while !(self.1 + blocks).is_multiple_of(LAP) {
            self.send(nic, FILLER);
        }
    }
}

/// Makes a data segment's address an offset in its frame. The device has checked its key.
fn rebase(wqe: &mut [u8], frame: u64) {
    if let Some(segment) = wqe.get_mut(FRAME + HEADER..BLOCK) {
        let address = u64::from_be_bytes(segment[8..].try_into().unwrap());
        segment[4..8].fill(0);
        segment[8..].copy_from_slice(&(address - frame).to_be_bytes());
    }
}

/// Leaves the fields before the frame, without its lengths, and then all of the frame.
fn flatten(wqe: &mut Vec<u8>) {
    let end = FRAME + usize::from(u16::from_be_bytes([wqe[INLINED], wqe[INLINED + 1]]));
    let rest = wqe.split_off(end.next_multiple_of(16));
    wqe.truncate(end);
    if let Some((count, data)) = rest.split_first_chunk() {
        let count = (u32::from_be_bytes(*count) ^ 1 << 31) as usize;
        assert_eq!(rest.len(), (4 + count).next_multiple_of(16));
        wqe.extend(&data[..count]);
    }
    wqe[SEGMENTS] = 0;
    wqe[INLINED..FRAME].fill(0);
}

/// A datagram with a wrong checksum, or noise where there is no room for one.
fn frame_of(rng: &mut Rng, len: usize) -> Vec<u8> {
    if len < 47 {
        return (0..len).map(|_| rng.u8(..)).collect();
    }
    let mut frame = datagram(rng, len);
    frame[len - 1] ^= 1;
    frame
}

fn compare(calls: Calls, forms: &[Form], lengths: &[usize], last_slots: usize) {
    let (nic, interface, worker) = plug();
    let cq = worker.completion_queue(64).unwrap();
    let sender = interface.sender(&worker, &cq).send_depth(DEPTH);
    let qp = sender.max_inline(MAX_INLINE).build().unwrap();
    let pool = BufferPool::new(&interface, 1, SLOT_BYTES).unwrap();
    let capacity = Capacity {
        max_send_wr: DEPTH as u32,
        max_send_sge: 1,
        max_inline_data: MAX_INLINE as u32,
        ..Capacity::default()
    };
    let mut engine = Walker(Engine { qp, cq, pool }, 0);
    let mut stock = Walker((Stock::new(&nic, capacity), calls), 0);
    // libmlx5 sizes the engine's ring too, from the same capacity.
    assert_eq!(stock.0.0.qp.send_ring_blocks(), LAP);
    let mut rng = Rng::with_seed(2);
    nic.set_recording(true);
    let places = (1..=last_slots).map(Some);
    let places: Vec<Option<usize>> = places.chain([None]).collect();
    for (&len, &form) in lengths
        .iter()
        .flat_map(|len| forms.iter().map(move |form| (len, form)))
    {
        for (&place, checksums) in places.iter().flat_map(|at| [(at, false), (at, true)]) {
            if let Some(blocks) = place {
                engine.approach_the_end(&nic, blocks);
                stock.approach_the_end(&nic, blocks);
            }
            let frame = &frame_of(&mut rng, len);
            let case = Case {
                frame,
                form,
                checksums,
            };
            let sent = engine.send(&nic, case);
            assert_eq!(sent, stock.send(&nic, case), "{case:?} at {place:?}");
            assert_eq!(sent.wire[..len] != frame[..], checksums && len >= 47);
        }
    }
    assert!(nic.take_violations().is_empty());
}

#[test]
fn inline_frames_in_every_last_slot() {
    compare(Calls::PostSend, &[Form::Inline, Form::Gathered], LENGTHS, 4);
}

#[test]
fn prepared_frames_in_every_last_slot() {
    compare(
        Calls::PostSend,
        &[Form::Prepared, Form::Triggered],
        LENGTHS,
        4,
    );
}

#[test]
fn frames_from_a_buffer_in_the_last_slot() {
    for calls in [Calls::PostSend, Calls::Builder] {
        compare(calls, &[Form::Buffer], &[18, 19, 64, 1514], 1);
    }
}

#[test]
fn frames_of_every_inline_length() {
    let lengths: Vec<usize> = (HEADER..=MAX_INLINE).collect();
    let forms = [Form::Inline, Form::Gathered, Form::Buffer];
    compare(Calls::PostSend, &forms, &lengths, 0);
    compare(Calls::Builder, &forms, &lengths, 0);
}
