//! Makes random rounds, steered so that each wanted case meets its slot.

use fastrand::Rng;
use mlx5_direct::Access;

use super::script::*;
use super::shape::{Case, Shape, shapes};

/// Within a datagram's MTU on RoCE, and with its header within a buffer.
const LONGEST_MESSAGE: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    LocalKey,
    LocalRange,
    RemoteKey,
    RemoteRange,
    ReceiveKey,
    ShortReceive,
    NoReceive,
    SecondBind,
    Failed(End),
}

pub struct Generator {
    rng: Rng,
    setup: Setup,
    /// The shapes of each op.
    shapes: Vec<Vec<Shape>>,
    ring_blocks: usize,
    /// How many blocks have been posted.
    pub blocks: usize,
    /// The cases that have yet to be posted, last first.
    pub goals: Vec<Case>,
    /// The shape of each request of the latest round.
    pub posted: Vec<Shape>,
    bound: [bool; WINDOWS],
    after_window: bool,
    next_id: u64,
    next_sink: usize,
}

impl Generator {
    pub fn new(setup: Setup, ring_blocks: usize, mut goals: Vec<Case>, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        rng.shuffle(&mut goals);
        let shapes = shapes(setup.transport);
        let by_op = shapes.chunk_by(|a, b| a.op == b.op);
        Self {
            rng,
            setup,
            shapes: by_op.map(<[Shape]>::to_vec).collect(),
            ring_blocks,
            blocks: 0,
            goals,
            posted: Vec::new(),
            bound: [false; WINDOWS],
            after_window: false,
            next_id: 0,
            next_sink: 0,
        }
    }

    pub fn round(&mut self) -> Round {
        (self.posted, self.next_sink) = (Vec::new(), SINK.start);
        let mut round = Round {
            batches_receives: self.rng.bool(),
            watches_doorbells: self.rng.bool(),
            ..Round::default()
        };
        // The other half of the ring is for the last WQE, and those still unsignalled from before.
        let end = self.blocks + self.rng.usize(1..=self.ring_blocks / 3);
        while self.blocks < end && self.posted.len() < RECEIVE_DEPTH - 1 {
            let (shape, alone) = self.choose();
            self.add(&mut round, shape, alone);
        }
        self.finish(round)
    }

    /// A round in which `fault` strikes, with sound requests before and after it.
    pub fn faulty_round(&mut self, fault: Fault) -> Round {
        (self.posted, self.next_sink) = (Vec::new(), SINK.start);
        let mut round = Round::default();
        let fits = |shape: Shape| match fault {
            Fault::LocalKey | Fault::LocalRange => shape.form.is_raw(),
            Fault::RemoteKey | Fault::RemoteRange => shape.op.is_remote(),
            Fault::ReceiveKey | Fault::ShortReceive | Fault::NoReceive => shape.op.is_send(),
            Fault::SecondBind | Fault::Failed(_) => true,
        };
        for position in 0..3 {
            let (shape, alone) = (self.filler(3, |_| true), self.rng.bool());
            if position != 1 {
                self.add(&mut round, shape, alone);
            } else if let Fault::SecondBind = fault {
                for _ in 0..2 {
                    self.bound = [false, false, true, true];
                    let bind = self.filler(3, |shape| shape.op == Op::BindType2);
                    self.add(&mut round, bind, true);
                }
            } else {
                let shape = self.filler(5, |shape| shape.payload_segments > 0 && fits(shape));
                self.add(&mut round, shape, alone);
                self.spoil(&mut round, fault);
            }
        }
        if let Fault::NoReceive = fault {
            round
                .receives
                .truncate(self.rng.usize(..round.receives.len()));
        }
        self.finish(round)
    }

    /// Makes `fault` of the round's latest request.
    fn spoil(&mut self, round: &mut Round, fault: Fault) {
        let group = round.groups.last_mut().unwrap();
        let request = group.requests.last_mut().unwrap();
        let len: usize = request.pieces.iter().map(|piece| piece.len).sum();
        let piece = request.pieces.iter_mut().rfind(|piece| piece.len > 0);
        match fault {
            Fault::LocalKey => piece.unwrap().bad_key = true,
            Fault::LocalRange => {
                let piece = piece.unwrap();
                piece.offset = ARENA_BYTES + 1 - piece.len;
            }
            Fault::RemoteKey => request.remote.bad_key = true,
            Fault::RemoteRange => request.remote.offset = ARENA_BYTES,
            Fault::ReceiveKey | Fault::ShortReceive => {
                let bad_key = matches!(fault, Fault::ReceiveKey);
                let piece = self.sink(self.header() + len - usize::from(!bad_key));
                let receive = round.receives.last_mut().unwrap();
                (receive.form, receive.pieces) = (Form::Sge, vec![Piece { bad_key, ..piece }]);
            }
            Fault::Failed(end) => round.failing = Some(end),
            Fault::NoReceive | Fault::SecondBind => {}
        }
    }

    fn finish(&mut self, mut round: Round) -> Round {
        for group in &mut round.groups {
            if group.requests.len() > 1 && self.rng.u8(..4) == 0 {
                group.ringing = Ringing::Deferred;
            }
        }
        round.arena_end = self.next_sink;
        round
    }

    /// The next goal if this is its slot, and otherwise anything that does not step over that slot.
    fn choose(&mut self) -> (Shape, bool) {
        let alone = self.rng.u8(..3) == 0;
        let Some(&goal) = self.goals.last() else {
            return (self.filler(usize::MAX, |_| true), alone);
        };
        let ring = self.ring_blocks;
        match (2 * ring - goal.from_end - self.blocks % ring) % ring {
            0 if self.is_possible(goal.shape.op) => {
                self.goals.pop();
                (goal.shape, goal.alone)
            }
            0 => (self.filler(ring, |_| true), alone),
            distance => (self.filler(distance, |_| true), alone),
        }
    }

    fn filler(&mut self, most_blocks: usize, fits: impl Fn(Shape) -> bool) -> Shape {
        loop {
            let of_op = &self.shapes[self.rng.usize(..self.shapes.len())];
            let shape = of_op[self.rng.usize(..of_op.len())];
            if shape.blocks() <= most_blocks && self.is_possible(shape.op) && fits(shape) {
                return shape;
            }
        }
    }

    fn is_possible(&self, op: Op) -> bool {
        match op {
            Op::Nop => !self.after_window,
            // On DC it goes where the request before it went.
            Op::Flush => self.blocks > 0,
            _ => self.window_for(op).is_some(),
        }
    }

    fn window_for(&self, op: Op) -> Option<usize> {
        let mut of_type_2 = 1..SPARE_WINDOW;
        match op {
            Op::BindType2 => of_type_2.find(|&window| !self.bound[window]),
            Op::InvalidateType2 => of_type_2.find(|&window| self.bound[window]),
            _ => Some(0),
        }
    }

    fn add(&mut self, round: &mut Round, shape: Shape, alone: bool) {
        let request = self.request(shape);
        if shape.op.takes_a_receive() {
            let len = request.pieces.iter().map(|piece| piece.len).sum();
            let receive = self.receive(if shape.op.is_send() { len } else { 0 });
            round.receives.push(receive);
        }
        self.blocks += shape.blocks();
        self.posted.push(shape);
        self.after_window = shape.op.changes_a_window();
        // A change to a window rings for a deferred batch first, and so never ends one.
        let joins = !alone && !shape.op.changes_a_window() && self.rng.u8(..8) > 0;
        match round.groups.last_mut() {
            Some(open) if joins && open.ringing == Ringing::Batch => {
                open.requests.push(request);
                if !shape.fits_a_batch() {
                    open.ringing = Ringing::Deferred;
                }
            }
            _ => round.groups.push(Group {
                ringing: match alone || !shape.fits_a_batch() {
                    true => Ringing::Alone,
                    false => Ringing::Batch,
                },
                requests: vec![request],
                through_builder: self.rng.bool(),
                drops_a_trigger: self.rng.u8(..8) == 0,
            }),
        }
    }

    fn request(&mut self, shape: Shape) -> Request {
        let Shape { op, form, .. } = shape;
        let window = self.window_for(op).unwrap();
        if op.changes_a_window() {
            self.bound[window] = matches!(op, Op::BindType1 | Op::BindType2);
        }
        let lengths = self.lengths(shape).into_iter();
        let pieces = lengths.map(|len| match op.fetches() {
            true => self.sink(len),
            false => self.piece(SOURCE, len),
        });
        let pieces: Vec<Piece> = pieces.collect();
        let mut remote = self.piece(TARGET, pieces.iter().map(|piece| piece.len).sum());
        if op.changes_a_window() {
            let len = self.rng.usize(1..=WINDOWED_BYTES);
            remote = self.piece(0..WINDOWED_BYTES, len);
        } else if op.is_atomic() {
            // A few words, and small numbers too, so that some comparisons succeed.
            remote.offset = TARGET.start + 8 * self.rng.usize(..4);
        } else if form == Form::Word {
            remote.offset &= !7;
        }
        let limit = if self.rng.bool() { u64::MAX } else { 1 };
        let has_flags = form != Form::Word && !op.is_a_call();
        Request {
            id: if form == Form::Word { 0 } else { self.id() },
            op,
            form,
            pieces,
            remote,
            operands: [self.rng.u64(..=limit), self.rng.u64(..=limit)],
            window,
            access: Access::from_bits_retain(self.rng.u32(..8) << 1),
            signaled: op.is_a_call() || has_flags && self.rng.u8(..3) == 0,
            solicited: has_flags && self.rng.u8(..4) == 0,
            fence: op == Op::Flush || has_flags && self.rng.u8(..4) == 0,
        }
    }

    /// The length of each piece of a payload that has `shape`.
    fn lengths(&mut self, shape: Shape) -> Vec<usize> {
        let segments = shape.payload_segments;
        let inline = match segments {
            0 => 0,
            _ => 16 * segments - 4 - self.rng.usize(..if segments == 1 { 12 } else { 16 }),
        };
        let mut lengths = match shape.form {
            Form::Unit => return vec![],
            Form::Array(len) | Form::Fired(len) | Form::Triggered(len) => return vec![len],
            Form::Word => return vec![8],
            Form::Bytes => return vec![inline],
            Form::Parts => {
                let parts = self.rng.usize(1..=6);
                return self.split(inline, parts);
            }
            _ if shape.op.is_atomic() => return vec![8],
            _ => (0..segments)
                .map(|_| self.rng.usize(1..=LONGEST_MESSAGE / segments))
                .collect::<Vec<usize>>(),
        };
        let is_list = matches!(shape.form, Form::Sges | Form::List);
        if is_list && segments < MAX_GATHER && self.rng.bool() || !is_list && segments == 0 {
            lengths.insert(self.rng.usize(..=segments), 0);
        }
        lengths
    }

    /// `parts` lengths, of which any may be zero, that add up to `total`.
    fn split(&mut self, total: usize, parts: usize) -> Vec<usize> {
        let mut cuts: Vec<usize> = (1..parts).map(|_| self.rng.usize(..=total)).collect();
        cuts.extend([0, total]);
        cuts.sort_unstable();
        cuts.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    fn header(&self) -> usize {
        GRH_BYTES * usize::from(self.setup.transport == Transport::Ud)
    }

    fn receive(&mut self, message: usize) -> Receive {
        let spare = self.rng.usize(..3) * 20;
        let room = self.header() + message + spare;
        let parts = self.rng.usize(1..=self.setup.max_scatter());
        let (form, lengths) = match self.rng.u8(..5) {
            0 if room == 0 => (Form::Unit, vec![]),
            0 => (Form::Sge, vec![room]),
            1 => (Form::Sges, self.split(room, parts)),
            2 => (Form::Slice, vec![room]),
            3 => (Form::Buffer, vec![BUFFER_BYTES]),
            _ => (Form::List, vec![BUFFER_BYTES; parts]),
        };
        Receive {
            id: self.id() | RECEIVE_ID,
            form,
            pieces: lengths.into_iter().map(|len| self.sink(len)).collect(),
        }
    }

    fn piece(&mut self, area: std::ops::Range<usize>, len: usize) -> Piece {
        Piece {
            offset: self.rng.usize(area.start..=area.end - len),
            len,
            bad_key: false,
        }
    }

    /// Bytes that nothing else in the round uses.
    fn sink(&mut self, len: usize) -> Piece {
        let start = self.next_sink;
        self.next_sink += len + 8;
        self.piece(start..self.next_sink, len)
    }

    /// Different each time, and with bits set throughout.
    fn id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id.wrapping_mul(0x9e37_79b9_7f4a_7c15) & !RECEIVE_ID
    }
}
