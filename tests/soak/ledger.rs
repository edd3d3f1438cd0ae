//! What one queue pair has posted and heard, and so what it must see next.

use std::collections::VecDeque;

use mlx5_direct::{Completion, Failed, Operation};

/// What the success of a request must look like.
pub enum Expected {
    /// It asked for no completion.
    Silence,
    Done(Operation),
    /// It gives back a buffer with these bytes.
    Bytes(Operation, Vec<u8>),
}

/// The message with this `number`, which it begins with.
pub fn message(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number ^ (len as u64) << 32).fill(&mut bytes);
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    bytes
}

#[derive(Default)]
pub struct Ledger {
    under_way: VecDeque<(u64, Expected)>,
    has_failed: bool,
    /// The number of the round's first message, in either direction.
    first: u64,
    /// The number of the next message to send.
    pub sent: u64,
    /// The number after that of the latest message heard.
    pub heard: u64,
    pub lost: u64,
    /// Messages of an earlier round. A reset does not keep unreliable ones out.
    pub stale: u64,
}

impl Ledger {
    pub fn for_round(round: u64) -> Self {
        let first = round << 32;
        Self {
            first,
            sent: first,
            heard: first,
            ..Self::default()
        }
    }

    pub fn posted(&mut self, id: u64, expected: Expected) {
        self.under_way.push_back((id, expected));
    }

    pub fn is_idle(&self) -> bool {
        self.under_way.is_empty()
    }

    pub fn finish(&mut self, outcome: Result<Completion, Failed>) {
        let id = outcome.as_ref().map_or_else(Failed::id, Completion::id);
        let expected = loop {
            match self.under_way.pop_front() {
                Some((oldest, expected)) if oldest == id => break expected,
                Some((_, Expected::Silence)) if !self.has_failed => {}
                Some((oldest, _)) => panic!("{outcome:?} came, and request {oldest} never did"),
                None => panic!("{outcome:?} came twice, or was never posted"),
            }
        };
        let Ok(done) = outcome else {
            self.has_failed = true;
            return;
        };
        assert!(!self.has_failed, "{done:?} succeeded after a failure");
        match expected {
            Expected::Silence => panic!("{done:?} was not asked for"),
            Expected::Done(operation) => assert_eq!(done.operation(), operation),
            Expected::Bytes(operation, bytes) => {
                assert_eq!(done.operation(), operation);
                assert!(
                    *done.into_buffer().unwrap() == *bytes,
                    "{operation:?} {id} has other bytes"
                );
            }
        }
    }

    /// A message must be whole, and later than the last.
    pub fn hear(&mut self, bytes: &[u8]) {
        let number = u64::from_le_bytes(*bytes.first_chunk().unwrap());
        assert!(
            bytes == message(number, bytes.len()),
            "message {number} is garbled"
        );
        if number < self.first {
            self.stale += 1;
            return;
        }
        assert!(
            number >= self.heard,
            "message {number:#x} came late or twice"
        );
        self.lost += number - self.heard;
        self.heard = number + 1;
    }
}
