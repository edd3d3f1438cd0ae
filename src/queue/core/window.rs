//! Binding and invalidating memory windows on the send queue.

use std::sync::Arc;

use super::SendQueue;
use super::ledger::{Finisher, RecordKind, Reporting, SendRecord};
use super::send::Backend;
use crate::memory::Holdable;
use crate::mlx5::wqe;
use crate::verbs::Window;
use crate::work::{Flags, Operation, PostError, WindowChange};

impl SendQueue {
    /// Posts `change` under its own doorbell. The queue keeps `window` alive until it completes.
    ///
    /// # Safety
    /// The queue pair is live, and no other thread uses `window`.
    pub unsafe fn change_window(
        &self,
        window: &Arc<Window>,
        change: &WindowChange,
        id: u64,
    ) -> Result<(), PostError> {
        if window.region().domain().id() != self.domain {
            return Err(PostError::ForeignHandle);
        }
        let blocks = match self.backend {
            Backend::Direct(_) => wqe::blocks(wqe::window_segments(change)),
            _ => 1,
        };
        let flags = self.claim(blocks, Flags::SIGNALED)?;
        let counter = self.producer();
        // SAFETY: the blocks are paid for, the record below holds the window, and the caller vouches
        // for the rest. Whatever was put off is rung first.
        unsafe {
            self.ring_from(self.begin_batch());
            match &self.backend {
                Backend::Direct(ring) => {
                    let mut writer = ring.writer(counter);
                    writer.window(change, self.qp, flags);
                    writer.ring();
                    self.needs_small_fence.set(true);
                    self.gate.set(0);
                }
                Backend::Fallback(sender) => sender.change_window(counter, window, change)?,
                Backend::Absent => return Err(PostError::NotConnected),
            }
        }
        let held = std::mem::ManuallyDrop::new(window.clone()).raw_held();
        let kind = RecordKind {
            reporting: Reporting::ALWAYS,
            blocks: blocks as u8,
            operation: if change.len == 0 {
                Operation::Invalidate
            } else {
                Operation::Bind
            },
            finisher: Finisher::Device,
        };
        self.push(SendRecord {
            id,
            kind,
            extra_before: 0,
            held,
        });
        Ok(())
    }
}
