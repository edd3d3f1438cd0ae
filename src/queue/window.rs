//! Granting and taking back memory windows.

#![allow(unsafe_code)]

use std::ops::Range;

use super::QueuePair;
use super::transport::Paired;
use crate::memory::Window;
use crate::work::{Access, PostError, RemoteRegion, WindowChange};

impl<T: Paired> QueuePair<T> {
    /// Binds `window` to `range` of its region with the remote rights in `access`, under a new key.
    /// Its completion carries `id`.
    ///
    /// The result can go to the peer in the very next send, which waits for the bind.
    pub fn bind(
        &mut self,
        window: &mut Window,
        range: Range<usize>,
        access: Access,
        id: u64,
    ) -> Result<RemoteRegion, PostError> {
        let (change, remote) = window.binding(range, access)?;
        self.change_window(window, &change, id).map(|()| remote)
    }

    /// Takes back what `window` granted. Its completion carries `id`.
    pub fn invalidate(&mut self, window: &mut Window, id: u64) -> Result<(), PostError> {
        let change = window.invalidation();
        self.change_window(window, &change, id)
    }

    fn change_window(
        &mut self,
        window: &mut Window,
        change: &WindowChange,
        id: u64,
    ) -> Result<(), PostError> {
        // SAFETY: `self` keeps the queue pair alive, and `window` is borrowed mutably.
        unsafe { self.core.send.change_window(&window.verbs, change, id) }?;
        window.key = change.new_key;
        Ok(())
    }
}
