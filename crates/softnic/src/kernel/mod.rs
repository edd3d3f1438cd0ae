//! The kernel's side of a device: the uverbs commands that create and destroy its objects.

mod address;
mod call;
mod context;
mod cq;
mod device_memory;
mod dispatch;
mod flow;
mod limits;
mod live_objects;
mod objects;
mod qp;
mod qp_attributes;
mod query;
mod region;
mod srq;
mod transitions;
mod xrc;

use std::{collections::BTreeMap, mem, os::fd::OwnedFd, path::PathBuf, sync::Arc};

pub use call::Call;
use context::Context;
pub use context::{check_file_size_limit, is_context_file};
pub use live_objects::LiveObjects;
use objects::Objects;

use crate::{
    Error,
    card::{
        Card, Ports,
        events::{Event, EventQueue},
    },
    config::DeviceConfig,
    ids::{FIRST_SHARED_QPN, Inode, Node, Numbers},
};

/// A ConnectX-5.
pub const PCI_VENDOR: u32 = 0x15b3;
pub const PCI_DEVICE: u32 = 0x1017;

pub struct Kernel {
    pub card: Card,
    pub refused_destroys: usize,
    pub fail_next_destroy: bool,
    objects: Objects,
    contexts: BTreeMap<Inode, Context>,
    channels: BTreeMap<Inode, Arc<EventQueue>>,
    qp_numbers: Numbers,
    srq_numbers: Numbers,
    private_domains: u32,
    has_blueflame: bool,
    reuses_qp_numbers: bool,
    requires_net_raw: bool,
    sysfs: PathBuf,
}

/// Each device starts elsewhere, so that mixing up local and remote numbers does not go unnoticed.
fn qp_numbers(node: Node) -> Numbers {
    let mut numbers = Numbers::new(0x100..FIRST_SHARED_QPN);
    numbers.resume_at(0x100 + ((u32::from(node.0) - 1) << 12));
    numbers
}

fn srq_numbers(node: Node) -> Numbers {
    let first = u32::from(node.0) * limits::SRQS;
    Numbers::new(first..first + limits::SRQS)
}

impl Kernel {
    pub fn new(config: &DeviceConfig) -> Result<Self, Error> {
        let card = Card::new(config)?;
        let node = card.shared.network.node();
        Ok(Self {
            card,
            refused_destroys: 0,
            fail_next_destroy: false,
            objects: Objects::new(),
            contexts: BTreeMap::new(),
            channels: BTreeMap::new(),
            qp_numbers: qp_numbers(node),
            srq_numbers: srq_numbers(node),
            private_domains: 0,
            has_blueflame: !config.without_blueflame,
            reuses_qp_numbers: config.reuse_qp_numbers,
            requires_net_raw: config.requires_net_raw,
            sysfs: config.sysfs.clone(),
        })
    }

    pub fn ports(&self) -> &Ports {
        &self.card.shared.ports
    }

    pub fn traffic(&self) -> Option<Arc<OwnedFd>> {
        self.card.shared.network.traffic()
    }

    pub fn is_open(&self) -> bool {
        !self.contexts.is_empty()
    }

    /// Does a bounded amount of work, and returns whether there may be more.
    pub fn pass(&mut self) -> bool {
        self.look();
        self.round()
    }

    /// Does all the work that has been posted, and returns how much.
    pub fn step(&mut self) -> usize {
        self.card.shared.work = 0;
        self.look();
        while self.round() {}
        mem::take(&mut self.card.shared.work)
    }

    fn look(&mut self) {
        self.card.shared.clock.tick();
        self.card.look();
    }

    fn round(&mut self) -> bool {
        let busy = self.card.round();
        if let Some(port) = self.card.shared.fallen_port.take() {
            self.broadcast(port.into(), Event::PortError);
        }
        self.publish();
        busy
    }

    /// The clock goes first, so that no completion is stamped later than the clock that is read after it.
    fn publish(&mut self) {
        self.card.shared.clock.tick();
        self.contexts
            .values()
            .for_each(|context| context.tick(&self.card.shared.clock));
        self.channels.values().for_each(|channel| channel.flush());
        for (number, port) in self.card.shared.ports.iter_mut() {
            if mem::replace(&mut port.shown_out_of_buffer, port.out_of_buffer) != port.out_of_buffer
            {
                crate::sysfs::show_out_of_buffer(&self.sysfs, number, port.out_of_buffer);
            }
        }
        self.card.publish();
    }

    /// Returns whether the port exists, and is an Ethernet port.
    pub fn inject_frame(&mut self, port: u8, frame: &[u8]) -> bool {
        let exists = self.card.inject_frame(port, frame);
        self.publish();
        exists
    }

    /// Returns whether the port exists.
    pub fn set_port_up(&mut self, number: u8, up: bool) -> bool {
        let Some(port) = self.card.shared.ports.get_mut(number) else {
            return false;
        };
        if mem::replace(&mut port.up, up) != up {
            self.broadcast(
                number.into(),
                if up {
                    Event::PortActive
                } else {
                    Event::PortError
                },
            );
        }
        true
    }

    pub fn unplug(&mut self) {
        self.card.shared.network.leave();
    }

    pub fn announce_removal(&self) {
        self.broadcast(0, Event::DeviceFatal);
    }

    pub fn disown(&mut self) {
        self.card.disown();
        self.contexts
            .values_mut()
            .for_each(|context| context.is_inherited = true);
    }

    pub fn rejoin(&mut self, config: &DeviceConfig) -> Result<(), Error> {
        self.card.rejoin(config)?;
        let node = self.card.shared.network.node();
        (self.qp_numbers, self.srq_numbers) = (qp_numbers(node), srq_numbers(node));
        Ok(())
    }

    fn broadcast(&self, element: u64, event: Event) {
        let own = self
            .contexts
            .values()
            .filter(|context| !context.is_inherited);
        own.filter_map(|context| context.events.as_ref())
            .for_each(|queue| queue.push_async(element, event));
    }
}
