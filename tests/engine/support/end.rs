//! A queue pair with its completion queue.

use std::ops::{Deref, DerefMut};

use super::*;

pub struct End<'a, T: Transport = Reliable> {
    pub qp: QueuePair<T>,
    pub cq: CompletionQueue,
    pub(super) lab: &'a Lab,
}

impl<T: Transport> End<'_, T> {
    /// Waits for the next completion, which must be a success.
    #[track_caller]
    pub fn done(&self) -> Completion {
        self.lab.done(&self.cq)
    }

    /// Waits for the next completion, which must be a failure.
    #[track_caller]
    pub fn failed(&self) -> Failed {
        self.lab.next(&self.cq).unwrap_err()
    }

    /// Waits for the next completion, which must be a receive into a buffer.
    #[track_caller]
    pub fn message(&self) -> Buffer {
        self.done().received().expect("a receive into a buffer")
    }

    /// The ids of the next `count` completions.
    #[track_caller]
    pub fn ids(&self, count: usize) -> Vec<u64> {
        (0..count).map(|_| self.done().id()).collect()
    }
}

impl<T: Sends> End<'_, T> {
    /// Waits until all posted work is done, and gives the completions that it yielded.
    #[track_caller]
    pub fn drain(&mut self) -> Vec<Completion> {
        let (mut earlier, mut flushing) = (Vec::new(), false);
        self.lab.until("the send queue to drain", || {
            flushing = flushing || self.qp.flush(0).is_ok();
            for done in self.cq.poll().map(Result::unwrap) {
                match done.operation() {
                    Operation::Flush => return Some(()),
                    _ => earlier.push(done),
                }
            }
            None
        });
        earlier
    }
}

impl<T: Transport> Deref for End<'_, T> {
    type Target = QueuePair<T>;

    fn deref(&self) -> &QueuePair<T> {
        &self.qp
    }
}

impl<T: Transport> DerefMut for End<'_, T> {
    fn deref_mut(&mut self) -> &mut QueuePair<T> {
        &mut self.qp
    }
}
