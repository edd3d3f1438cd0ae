//! The kernel's side of a device: the uverbs commands that create and destroy its objects.

mod address;
mod call;
mod context;
mod cq;
mod device_memory;
mod limits;
mod objects;
mod qp;
mod qp_attributes;
mod query;
mod region;
mod srq;
mod transitions;
mod xrc;

use std::{collections::BTreeMap, mem, os::fd::OwnedFd, sync::Arc};

pub use call::Call;
use context::Context;
pub use context::is_context_file;
pub use objects::LiveObjects;
use objects::{Kind, Objects};
use rustix::io::Errno;

use crate::{
    Error,
    abi::*,
    card::{
        Card, Ports,
        events::{Event, EventQueue},
    },
    config::DeviceConfig,
    ids::{Handle, Inode, Node, Numbers},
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
}

/// Each device starts elsewhere, so that mixing up local and remote numbers does not go unnoticed.
fn qp_numbers(node: Node) -> Numbers {
    let mut numbers = Numbers::new(0x100..1 << 23);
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
        self.card.publish();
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

    /// Runs a command, and returns the completion channel that it made, if any.
    pub fn ioctl(&mut self, call: &Call) -> Result<Option<Inode>, Errno> {
        let result = match (call.object, call.method) {
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => {
                match call.input(UVERBS_ATTR_WRITE_CMD)? {
                    IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => self.create_channel(call).map(Some),
                    command => self.write_command(call, command).map(|()| None),
                }
            }
            _ => self.method(call).map(|()| None),
        };
        self.publish();
        result
    }

    /// The methods that have no `write` form, or that tell more than theirs.
    fn method(&mut self, call: &Call) -> Result<(), Errno> {
        match (call.object, call.method) {
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT) => self.get_context(call),
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY) => self.query_gid(call),
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE) => self.query_gid_table(call),
            (UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC) => {
                self.open_async_events(call)
            }
            (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC) => self.allocate_uar(call),
            (MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY) => self.free_uar(call),
            (UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC) => self.allocate_device_memory(call),
            (UVERBS_OBJECT_DM, UVERBS_METHOD_DM_FREE) => {
                let handle = call.handle(UVERBS_ATTR_FREE_DM_HANDLE)?;
                self.destroy(call.context, handle, Kind::DeviceMemory)
                    .map(drop)
            }
            (UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG) => self.register_device_memory(call),
            (UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR) => self.register_dmabuf(call),
            (UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR) => self.advise(call),
            // This answer makes libibverbs repeat the call in its `write` form.
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT)
            | (UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY)
            | (
                UVERBS_OBJECT_PD | UVERBS_OBJECT_CQ | UVERBS_OBJECT_QP | UVERBS_OBJECT_SRQ
                | UVERBS_OBJECT_AH | UVERBS_OBJECT_MW | UVERBS_OBJECT_XRCD,
                ..UVERBS_ATTR_UHW_IN,
            ) => Err(Errno::PROTONOSUPPORT),
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    fn write_command(&mut self, call: &Call, command: u32) -> Result<(), Errno> {
        if command & IB_USER_VERBS_CMD_FLAG_EXTENDED != 0 {
            return match command & IB_USER_VERBS_CMD_COMMAND_MASK {
                IB_USER_VERBS_EX_CMD_QUERY_DEVICE => self.query_device(call),
                IB_USER_VERBS_EX_CMD_CREATE_CQ => self.create_cq(call, &call.request()?),
                IB_USER_VERBS_EX_CMD_MODIFY_CQ => self.moderate_cq(call),
                IB_USER_VERBS_EX_CMD_CREATE_QP => self.create_qp(call, &call.request()?),
                IB_USER_VERBS_EX_CMD_MODIFY_QP => self.modify_qp(call),
                _ => Err(Errno::OPNOTSUPP),
            };
        }
        let mut destroy = |kind| {
            self.destroy(call.context, Handle(call.request()?), kind)
                .map(drop)
        };
        match command {
            IB_USER_VERBS_CMD_DEALLOC_PD => destroy(Kind::Pd),
            IB_USER_VERBS_CMD_DEREG_MR => destroy(Kind::Region),
            IB_USER_VERBS_CMD_DEALLOC_MW => destroy(Kind::Window),
            IB_USER_VERBS_CMD_DESTROY_AH => destroy(Kind::AddressHandle),
            IB_USER_VERBS_CMD_CLOSE_XRCD => destroy(Kind::XrcDomain),
            IB_USER_VERBS_CMD_QUERY_DEVICE => self.query_device(call),
            IB_USER_VERBS_CMD_QUERY_PORT => self.query_port(call),
            IB_USER_VERBS_CMD_ALLOC_PD => self.allocate_pd(call),
            IB_USER_VERBS_CMD_REG_MR => self.register(call),
            IB_USER_VERBS_CMD_REREG_MR => self.reregister(call),
            IB_USER_VERBS_CMD_ALLOC_MW => self.allocate_window(call),
            IB_USER_VERBS_CMD_CREATE_CQ => self.create_plain_cq(call),
            IB_USER_VERBS_CMD_RESIZE_CQ => self.resize_cq(call),
            IB_USER_VERBS_CMD_DESTROY_CQ => self.destroy_cq(call),
            IB_USER_VERBS_CMD_CREATE_QP => self.create_plain_qp(call),
            IB_USER_VERBS_CMD_MODIFY_QP => self.modify_qp(call),
            IB_USER_VERBS_CMD_QUERY_QP => self.query_qp(call),
            IB_USER_VERBS_CMD_DESTROY_QP => self.destroy_qp(call),
            IB_USER_VERBS_CMD_CREATE_SRQ => self.create_plain_srq(call),
            IB_USER_VERBS_CMD_CREATE_XSRQ => self.create_srq(call, &call.request()?),
            IB_USER_VERBS_CMD_MODIFY_SRQ => self.modify_srq(call),
            IB_USER_VERBS_CMD_QUERY_SRQ => self.query_srq(call),
            IB_USER_VERBS_CMD_DESTROY_SRQ => self.destroy_srq(call),
            IB_USER_VERBS_CMD_CREATE_AH => self.create_address_handle(call),
            IB_USER_VERBS_CMD_ATTACH_MCAST => self.attach_multicast(call),
            IB_USER_VERBS_CMD_DETACH_MCAST => self.detach_multicast(call),
            IB_USER_VERBS_CMD_OPEN_XRCD => self.open_domain(call),
            IB_USER_VERBS_CMD_OPEN_QP => self.open_qp(call),
            _ => Err(Errno::OPNOTSUPP),
        }
    }
}
