//! The count of a device's objects, with which a test finds leaks.

use super::{Kernel, objects::Kind};

/// How many objects of each kind exist on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveObjects {
    /// Open contexts. Closing one destroys everything in it.
    pub contexts: usize,
    /// Protection domains.
    pub pds: usize,
    /// Memory regions.
    pub regions: usize,
    /// Memory windows.
    pub windows: usize,
    /// Completion queues.
    pub cqs: usize,
    /// Completion channels.
    pub channels: usize,
    /// Queue pair handles.
    pub qps: usize,
    /// Shared receive queues.
    pub srqs: usize,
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
            + self.pds
            + self.regions
            + self.windows
            + self.cqs
            + self.channels
            + self.qps
            + self.srqs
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
            pds: count(Kind::Pd),
            regions: count(Kind::Region),
            windows: count(Kind::Window),
            cqs: count(Kind::Cq),
            channels: self.channels.len(),
            qps: count(Kind::Qp),
            srqs: count(Kind::Srq),
            address_handles: count(Kind::AddressHandle),
            xrc_domains: count(Kind::XrcDomain),
            device_memories: count(Kind::DeviceMemory),
            flows: count(Kind::Flow),
        }
    }
}
