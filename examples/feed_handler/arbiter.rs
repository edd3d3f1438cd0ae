//! Merges two lines of one feed into one ordered stream. The first copy of a message wins.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::mold::{Packet, Session};

/// How many messages may wait behind a hole before it is given up.
pub const MOST_HELD: usize = 4096;

#[derive(Clone, Copy)]
pub enum Line {
    A,
    B,
}

pub enum Event<'a> {
    Message(u64, &'a [u8]),
    /// Messages that neither line brought.
    Gap(Range<u64>),
}

#[derive(Debug, Default, PartialEq)]
pub struct Counts {
    /// The messages that each line brought first.
    pub won: [u64; 2],
    /// Second copies, and messages that came after their gap was reported.
    pub discarded: u64,
    pub malformed: u64,
    pub of_other_sessions: u64,
}

pub struct Arbiter {
    session: Option<Session>,
    next: u64,
    /// How far each line has come. It will bring nothing before that.
    reached: [u64; 2],
    /// Only messages behind a hole are copied.
    held: BTreeMap<u64, Vec<u8>>,
    end: Option<u64>,
    pub counts: Counts,
}

impl Arbiter {
    /// It follows the first session that it hears, from message 1. Joining late shows as a gap.
    pub fn new() -> Self {
        Self {
            session: None,
            next: 1,
            reached: [1; 2],
            held: BTreeMap::new(),
            end: None,
            counts: Counts::default(),
        }
    }

    pub fn accept(&mut self, line: Line, payload: &[u8], emit: &mut impl FnMut(Event<'_>)) {
        let Some(packet) = Packet::parse(payload) else {
            self.counts.malformed += 1;
            return;
        };
        if *self.session.get_or_insert(packet.session) != packet.session {
            self.counts.of_other_sessions += 1;
            return;
        }
        for (sequence, message) in packet.messages() {
            if sequence < self.next || self.held.contains_key(&sequence) {
                self.counts.discarded += 1;
                continue;
            }
            if sequence == self.next {
                emit(Event::Message(sequence, message));
                self.next += 1;
            } else {
                self.held.insert(sequence, message.to_vec());
            }
            self.counts.won[line as usize] += 1;
        }
        if packet.ends_session {
            self.end = Some(packet.sequence);
        }
        let reached = &mut self.reached[line as usize];
        *reached = packet.end().max(*reached);
        match self.held.len() > MOST_HELD {
            true => self.give_up(emit),
            false => self.release(self.reached[0].min(self.reached[1]), emit),
        }
    }

    /// The message that one line has passed, and that the other may still bring.
    pub fn awaited(&self) -> Option<u64> {
        (self.next < self.furthest()).then_some(self.next)
    }

    /// Stops waiting for the line that is behind.
    pub fn give_up(&mut self, emit: &mut impl FnMut(Event<'_>)) {
        self.release(self.furthest(), emit);
    }

    pub fn has_ended(&self) -> bool {
        self.end.is_some_and(|end| self.next >= end)
    }

    fn furthest(&self) -> u64 {
        self.reached[0].max(self.reached[1])
    }

    /// Passes on the held messages whose turn it is. What is missing before `settled` is lost.
    fn release(&mut self, settled: u64, emit: &mut impl FnMut(Event<'_>)) {
        loop {
            while let Some(message) = self.held.remove(&self.next) {
                emit(Event::Message(self.next, &message));
                self.next += 1;
            }
            let first_held = self.held.keys().next();
            let resumption = first_held.map_or(settled, |&first| first.min(settled));
            if resumption <= self.next {
                return;
            }
            emit(Event::Gap(self.next..resumption));
            self.next = resumption;
        }
    }
}
