//! The count of a device's objects, with which a test finds leaks.

use super::{Kernel, objects::Kind};

/// How many objects of each kind exist on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveObjects {
    /// Open contexts. Closing one destroys everything in it.
    pub contexts: usize,
    /// Protection domains.
    pub protection_domains: usize,
    /// Memory regions.
    pub regions: usize,
    /// Memory windows.
    pub windows: usize,
    /// Completion queues.
    pub completion_queues: usize,
    /// Completion completion_channels.
    pub completion_channels: usize,
    /// Queue pair handles.
    pub queue_pairs: usize,
    /// Shared receive queues.
    pub shared_receive_queues: usize,
    /// RoCE address handles. The kernel never hears of InfiniBand ones.
    pub address_handles: usize,
    /// XRC domain handles.
    pub xrc_domains: usize,
    /// Allocations of device memory.
    pub device_memories: usize,
    /// Flow steering rules.
    pub flows: usize,
}

impl LiveObjects {
    /// The sum of all the counts.
    pub fn total(&self) -> usize {
        self.contexts
            + self.protection_domains
            + self.regions
            + self.windows
            + self.completion_queues
            + self.completion_channels
            + self.queue_pairs
            + self.shared_receive_queues
            + self.address_handles
            + self.xrc_domains
            + self.device_memories
            + self.flows
    }
}

impl Kernel {
    pub fn live_objects(&self) -> LiveObjects {
        let count = |kind| {
            self.objects
                .all()
                .filter(|object| object.kind() == kind)
                .count()
        };
        LiveObjects {
            contexts: self.contexts.len(),
            protection_domains: count(Kind::Pd),
            regions: count(Kind::Region),
            windows: count(Kind::Window),
            completion_queues: count(Kind::Cq),
            completion_channels: self.channels.len(),
            queue_pairs: count(Kind::Qp),
            shared_receive_queues: count(Kind::Srq),
            address_handles: count(Kind::AddressHandle),
            xrc_domains: count(Kind::XrcDomain),
            device_memories: count(Kind::DeviceMemory),
            flows: count(Kind::Flow),
        }
    }
}
