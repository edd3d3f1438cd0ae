//! A send queue's ring, and the WQEs that have been fetched from it but have not completed.

use std::{collections::VecDeque, time::Instant};

use super::{
    Shared,
    cqe::{Cqe, Kind, Syndrome},
    qp::Transport,
    wqe::{BLOCK, Control, Flaw, Task, UNIT, describe},
};
use crate::{
    fabric::{Peer, Ticket},
    ids::{Cqn, Psn, Qpn},
    memory::Memory,
    violation::{Reports, Rule},
};

pub struct Work {
    /// The counter of its first block.
    pub index: u16,
    pub control: Control,
    bytes: Vec<u8>,
    /// What the decoder found wrong with it.
    pub flaw: Option<Flaw>,
    pub task: Task,
    /// Takes effect once everything before it has completed.
    pub failure: Option<Syndrome>,
    pub length: u32,
    pub sent: u32,
    pub acknowledged: u32,
    /// An answer that goes into the completion.
    pub scattered: Vec<u8>,
}

impl Work {
    pub fn fetches(&self) -> bool {
        matches!(&self.task, Task::Message(message) if message.operation.fetches())
    }
}

/// The packets that await a verdict. They belong to the first WQEs of the queue.
#[derive(Default)]
pub struct Flight {
    pub ticket: Ticket,
    pub peer: Option<Peer>,
    pub first_psn: Psn,
    pub packets: u32,
    pub bytes: u32,
    pub reads: u32,
    /// How many WQEs have been sent in full.
    pub whole: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pause {
    #[default]
    None,
    Until(Instant),
    /// A packet was lost, and the QP's time-out is infinite.
    Forever,
}

/// What has gone wrong since the last acknowledgement.
#[derive(Default)]
pub struct Setbacks {
    pub pause: Pause,
    pub losses: u8,
    pub not_ready: u8,
    /// A retry sends one packet, as those behind it would most likely be wasted.
    pub probing: bool,
}

pub struct SendQueue {
    ring: Memory,
    pub cq: Cqn,
    pub scatters: bool,
    /// The counter in the doorbell record when the card last looked.
    pub posted: u16,
    fetched: u16,
    pub pending: VecDeque<Work>,
    pub flight: Flight,
    pub setbacks: Setbacks,
    /// Whether a fault has delayed the next packet already.
    pub delayed: bool,
}

impl SendQueue {
    /// `ring` holds a power of two of blocks.
    pub fn new(ring: Memory, cq: Cqn, scatters: bool) -> Self {
        Self {
            ring,
            cq,
            scatters,
            posted: 0,
            fetched: 0,
            pending: VecDeque::new(),
            flight: Flight::default(),
            setbacks: Setbacks::default(),
            delayed: false,
        }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.ring.clone(), self.cq, self.scatters);
    }

    fn blocks(&self) -> usize {
        self.ring.len() / BLOCK
    }

    /// Copies `length` bytes from the block with counter `index` on, around the ring's end.
    fn read(&self, index: u16, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        for (block, number) in bytes.chunks_mut(BLOCK).zip(usize::from(index)..) {
            self.ring.read(number % self.blocks() * BLOCK, block);
        }
        bytes
    }

    pub fn read_wqe(&self, index: u16) -> (Control, Vec<u8>) {
        let mut unit = [0; UNIT];
        self.ring
            .read(usize::from(index) % self.blocks() * BLOCK, &mut unit);
        let control = Control::decode(&unit);
        (control, self.read(index, control.units.max(1) * UNIT))
    }

    /// Appends the next posted WQE to `pending`, if there is one.
    pub fn fetch(
        &mut self,
        shared: &mut Shared,
        qpn: Qpn,
        transport: Transport,
    ) -> Option<&mut Work> {
        let (index, available) = (self.fetched, self.posted.wrapping_sub(self.fetched));
        if available == 0 {
            return None;
        }
        let (control, bytes) = self.read_wqe(index);
        let task = self
            .check(&control, qpn, available)
            .and_then(|()| Task::decode(transport, &control, &bytes[UNIT..]));
        self.fetched = index.wrapping_add(control.blocks().min(available));
        shared.recorder.send(qpn, &bytes);
        shared.work += 1;
        self.pending.push_back(Work {
            index,
            control,
            bytes,
            flaw: task.as_ref().err().copied(),
            failure: task.is_err().then_some(Syndrome::LocalOperation),
            task: task.unwrap_or(Task::Nothing),
            length: 0,
            sent: 0,
            acknowledged: 0,
            scattered: Vec::new(),
        });
        self.pending.back_mut()
    }

    fn check(&self, control: &Control, qpn: Qpn, available: u16) -> Result<(), Flaw> {
        if usize::from(available) > self.blocks() {
            Err("the doorbell record is more than a ring ahead of it")
        } else if control.index != self.fetched {
            Err("its index is not its place in the queue")
        } else if control.qpn != qpn {
            Err("it names another QP")
        } else if control.blocks() > available {
            Err("its size reaches past the doorbell record")
        } else {
            Ok(())
        }
    }

    /// Reports what is wrong with the first WQE, which is about to complete.
    pub fn audit(&self, reports: &mut Reports, qpn: Qpn, transport: Transport) {
        let Some(work) = self.pending.front() else {
            return;
        };
        let (rule, flaw) = match work.flaw {
            Some(flaw) => (Rule::MalformedWqe, flaw),
            None if self.read(work.index, work.bytes.len()) == work.bytes => return,
            None => (
                Rule::SlotRewritten,
                "its slot was rewritten before it completed",
            ),
        };
        let (index, wqe) = (work.index, describe(transport, &work.bytes));
        reports.add(
            rule,
            Some(qpn),
            format!("the WQE at counter {index} is wrong, as {flaw}: {wqe}"),
        );
    }

    /// Completes the first WQE. A failure yields a CQE whether it was asked for or not.
    pub fn retire(
        &mut self,
        shared: &mut Shared,
        qpn: Qpn,
        user_index: u32,
        syndrome: Option<Syndrome>,
    ) {
        let Some(work) = self.pending.pop_front() else {
            return;
        };
        shared.work += 1;
        if syndrome.is_some() || work.control.signalled {
            let cqe = Cqe {
                kind: if syndrome.is_some() {
                    Kind::RequestError
                } else {
                    Kind::Request
                },
                qpn,
                user_index,
                wqe_counter: work.index,
                send_opcode: work.control.opcode,
                // A card defines it for nothing else.
                byte_count: if work.fetches() { work.length } else { 0 },
                syndrome,
                scattered: work.scattered,
                ..Cqe::default()
            };
            shared.cqs.stage(self.cq, cqe);
        }
    }

    /// Gives up on the packets in flight, so that they are sent again.
    pub fn rewind(&mut self) {
        self.flight = Flight::default();
        self.pending
            .iter_mut()
            .for_each(|work| work.sent = work.acknowledged);
    }
}
