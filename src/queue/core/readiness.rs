//! Whether a queue takes requests at all.

use std::cell::Cell;

use crate::verbs::StateWatch;
use crate::work::PostError;

#[derive(Clone, Copy)]
pub enum Stage {
    Ready,
    Unconnected,
    /// The program connects an adopted queue pair without telling the engine.
    Awaiting(StateWatch),
    Moved,
}

pub struct Readiness(Cell<Stage>);

impl Readiness {
    pub fn new(is_ready: bool) -> Self {
        Self(Cell::new(if is_ready {
            Stage::Ready
        } else {
            Stage::Unconnected
        }))
    }

    /// A watch is of the queue's own queue pair, and is replaced when the queue lets go of that.
    pub fn set(&self, stage: Stage) {
        self.0.set(stage);
    }

    #[inline(always)]
    pub fn has_moved(&self) -> bool {
        matches!(self.0.get(), Stage::Moved)
    }

    /// Whether it is known to be, without a look at the queue pair.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        matches!(self.0.get(), Stage::Ready)
    }

    #[inline(always)]
    pub fn check(&self) -> Result<(), PostError> {
        match self.0.get() {
            Stage::Ready => Ok(()),
            _ => self.look_again(),
        }
    }

    #[cold]
    fn look_again(&self) -> Result<(), PostError> {
        match self.0.get() {
            // SAFETY: see `set`.
            Stage::Awaiting(watch) if unsafe { watch.is_reached() } => {
                self.0.set(Stage::Ready);
                Ok(())
            }
            Stage::Moved => Err(PostError::MovedToSnapshot),
            _ => Err(PostError::NotConnected),
        }
    }
}
