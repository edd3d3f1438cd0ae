//! Every shape of send WQE that a transport has.

use super::script::{Form, MAX_GATHER, MAX_INLINE, Op, Transport};

/// On both sides of the first segment and block boundaries, and one of several blocks.
pub const ARRAY_LENGTHS: [usize; 9] = [0, 3, 8, 12, 13, 28, 29, 45, 220];
pub const PREPARED_LENGTHS: [usize; 6] = [0, 12, 13, 44, 45, 220];
const LONGEST_LIST: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub op: Op,
    pub form: Form,
    pub payload_segments: usize,
    /// The size of the whole WQE.
    pub segments: usize,
}

impl Shape {
    pub fn blocks(self) -> usize {
        self.segments.div_ceil(4)
    }

    /// Whether the engine can post it without ringing.
    pub fn fits_a_batch(self) -> bool {
        !self.op.is_a_call() && !self.form.is_prepared()
    }
}

/// A shape, and where and how it is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Case {
    pub shape: Shape,
    /// 1 is the ring's last slot.
    pub from_end: usize,
    /// Whether it has a doorbell to itself, and so is copied through BlueFlame if it fits.
    pub alone: bool,
}

/// Each shape in each slot from which it reaches the end of the ring, alone and in a batch.
pub fn cases(shapes: &[Shape]) -> Vec<Case> {
    let mut cases = Vec::new();
    for &shape in shapes {
        for from_end in 1..=shape.blocks() {
            for alone in [true, false] {
                if alone || shape.fits_a_batch() {
                    cases.push(Case {
                        shape,
                        from_end,
                        alone,
                    });
                }
            }
        }
    }
    cases
}

pub fn shapes(transport: Transport) -> Vec<Shape> {
    let mut shapes = Vec::new();
    for op in ops(transport) {
        for (form, sizes) in forms(transport, op) {
            shapes.extend(sizes.map(|payload_segments| Shape {
                op,
                form,
                payload_segments,
                segments: overhead(transport, op) + payload_segments,
            }));
        }
    }
    shapes
}

fn ops(transport: Transport) -> Vec<Op> {
    use Op::*;
    let all = [Send, SendImmediate, Flush];
    let writes = [Write, WriteImmediate];
    let reliable = [SendInvalidate, Read, FetchAdd, CompareSwap];
    let paired = [Nop, BindType1, InvalidateType1, BindType2, InvalidateType2];
    match transport {
        Transport::Rc => [&all[..], &writes, &reliable, &paired].concat(),
        Transport::Uc => [&all[..], &writes, &paired].concat(),
        Transport::Ud => all.to_vec(),
        Transport::Xrc | Transport::Dc => [&all[..], &writes, &reliable].concat(),
    }
}

pub fn inline_segments(bytes: usize) -> usize {
    match bytes {
        0 => 0,
        _ => (4 + bytes).div_ceil(16),
    }
}

/// The forms of `op`, each with the numbers of segments that its payload can take.
fn forms(transport: Transport, op: Op) -> Vec<(Form, std::ops::RangeInclusive<usize>)> {
    let sinks = [
        (Form::Unit, 0..=0),
        (Form::Sge, 0..=1),
        (Form::Sges, 0..=MAX_GATHER),
        (Form::Slice, 0..=1),
        (Form::Buffer, 0..=1),
        (Form::List, 0..=LONGEST_LIST),
    ];
    match op {
        Op::Read => sinks.to_vec(),
        _ if op.is_atomic() => sinks[1..].iter().map(|(form, _)| (*form, 1..=1)).collect(),
        _ if op >= Op::Nop => vec![(Form::Unit, 0..=0)],
        _ => {
            let mut forms = sinks.to_vec();
            forms.push((Form::Frozen, 0..=1));
            forms.push((Form::Bytes, 0..=inline_segments(MAX_INLINE)));
            forms.push((Form::Parts, 0..=inline_segments(MAX_INLINE)));
            for len in ARRAY_LENGTHS {
                let segments = inline_segments(len);
                forms.push((Form::Array(len), segments..=segments));
            }
            for len in PREPARED_LENGTHS
                .into_iter()
                .filter(|_| op != Op::SendInvalidate)
            {
                let segments = inline_segments(len);
                forms.push((Form::Fired(len), segments..=segments));
                forms.push((Form::Triggered(len), segments..=segments));
            }
            if op == Op::Write && matches!(transport, Transport::Rc | Transport::Uc) {
                forms.push((Form::Word, 1..=1));
            }
            forms
        }
    }
}

/// The segments between the control segment and the rest.
pub fn route_segments(transport: Transport) -> usize {
    match transport {
        Transport::Rc | Transport::Uc => 0,
        Transport::Xrc => 1,
        Transport::Ud | Transport::Dc => 3,
    }
}

fn overhead(transport: Transport, op: Op) -> usize {
    match op {
        Op::Flush if transport == Transport::Dc => 4,
        Op::Nop | Op::Flush => 1,
        Op::BindType1 | Op::BindType2 => 12,
        Op::InvalidateType1 | Op::InvalidateType2 => 8,
        _ => {
            let operands = usize::from(op.is_remote()) + usize::from(op.is_atomic());
            1 + route_segments(transport) + operands
        }
    }
}
