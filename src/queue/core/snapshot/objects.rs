//! The verbs objects of a worker whose queues are in a snapshot.

#![deny(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::memory::Buffer;
use crate::queue::connection::Connection;
use crate::verbs::{Cq, CqId, Srq, SrqId, ThreadDomain};
use crate::work::QpNumber;

/// The verbs objects behind a [`Snapshot`](crate::snapshot::Snapshot), whose memory it describes.
///
/// It can cross threads. Dropping it destroys those that the library made and resets adopted queue
/// pairs; buffers that were under way are leaked.
#[must_use = "dropping this destroys the queues that the snapshot describes"]
pub struct Objects {
    pub(super) origin: u64,
    /// With each one's route, in words.
    pub(super) connections: HashMap<QpNumber, (Box<Connection>, Option<Arc<str>>)>,
    pub(super) srqs: HashMap<SrqId, Srq>,
    pub(super) cqs: HashMap<CqId, Arc<Cq>>,
    pub(super) scratch: Option<Arc<Buffer>>,
    /// `None` once the objects have been restored.
    pub(super) domain: Option<ThreadDomain>,
}

impl Objects {
    pub(super) fn none(origin: u64) -> Self {
        Self {
            origin,
            connections: HashMap::new(),
            srqs: HashMap::new(),
            cqs: HashMap::new(),
            scratch: None,
            domain: None,
        }
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        for (_, (connection, _)) in self.connections.drain() {
            if !connection.qp.destroy() {
                std::mem::forget(self.scratch.clone());
            }
        }
    }
}

impl fmt::Debug for Objects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Objects")
            .field("queue_pairs", &self.connections.len())
            .field("shared_receive_queues", &self.srqs.len())
            .field("completion_queues", &self.cqs.len())
            .finish()
    }
}
