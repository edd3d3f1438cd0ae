//! Finds the handler of each command.

use rustix::io::Errno;

use super::{Call, Kernel, objects::Kind};
use crate::{
    abi::*,
    ids::{Handle, Inode},
};

/// Recent libibverbs tries this method first. Older kernel headers do not name it.
const METHOD_REG_MR: u32 = UVERBS_METHOD_REG_DMABUF_MR + 1;

impl Kernel {
    /// Runs a command, and returns the completion channel that it made, if any.
    pub fn ioctl(&mut self, call: &Call) -> Result<Option<Inode>, Errno> {
        if creates(call) && self.card.shared.faults.fails_creation() {
            return Err(Errno::NOMEM);
        }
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
            | (UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY | METHOD_REG_MR)
            | (
                UVERBS_OBJECT_PD | UVERBS_OBJECT_CQ | UVERBS_OBJECT_QP | UVERBS_OBJECT_SRQ
                | UVERBS_OBJECT_AH | UVERBS_OBJECT_MW | UVERBS_OBJECT_XRCD | UVERBS_OBJECT_FLOW,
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
                IB_USER_VERBS_EX_CMD_CREATE_FLOW => self.create_flow(call),
                IB_USER_VERBS_EX_CMD_DESTROY_FLOW => self.destroy_flow(call),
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

/// Whether a command makes an object. UARs are left out: libmlx5 allocates them on its own.
fn creates(call: &Call) -> bool {
    match (call.object, call.method) {
        (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => {
            let command = call.input::<u32>(UVERBS_ATTR_WRITE_CMD);
            matches!(
                command.map(|command| command & IB_USER_VERBS_CMD_COMMAND_MASK),
                Ok(IB_USER_VERBS_CMD_ALLOC_PD
                    | IB_USER_VERBS_CMD_REG_MR
                    | IB_USER_VERBS_CMD_ALLOC_MW
                    | IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL
                    | IB_USER_VERBS_CMD_CREATE_CQ
                    | IB_USER_VERBS_CMD_CREATE_QP
                    | IB_USER_VERBS_CMD_OPEN_QP
                    | IB_USER_VERBS_CMD_CREATE_SRQ
                    | IB_USER_VERBS_CMD_CREATE_XSRQ
                    | IB_USER_VERBS_CMD_CREATE_AH
                    | IB_USER_VERBS_EX_CMD_CREATE_FLOW
                    | IB_USER_VERBS_CMD_OPEN_XRCD)
            )
        }
        (UVERBS_OBJECT_DM, UVERBS_METHOD_DM_ALLOC)
        | (UVERBS_OBJECT_MR, UVERBS_METHOD_DM_MR_REG | UVERBS_METHOD_REG_DMABUF_MR) => true,
        _ => false,
    }
}
