//! Making and connecting queue pairs.

use std::rc::Rc;

use crate::object::{Object, Parent, check};
use crate::sys::*;
use crate::{CompletionQueue, Device, SharedQueue, XrcDomain};

/// A transport, and which end of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Rc,
    Uc,
    Ud,
    XrcSender,
    XrcTarget,
    DcInitiator,
    DcTarget { key: u64 },
    Ethernet,
}

/// The sizes of a queue pair.
pub type Capacity = ibv_qp_cap;

/// What a queue pair needs on its way to the ready state. Each kind takes its share.
#[derive(Clone, Copy)]
pub struct Connection {
    /// The way to the peer's port.
    pub route: ibv_ah_attr,
    /// The peer's number.
    pub peer: u32,
    /// The key that a datagram must carry.
    pub qkey: u32,
    /// How often to try again when the peer has no receive.
    pub rnr_retries: u8,
}

/// A queue pair.
pub struct QueuePair {
    pub(crate) object: Rc<Object<ibv_qp>>,
    kind: Kind,
}

impl QueuePair {
    /// A queue pair of any kind but an XRC target, which takes every request of its transport.
    pub fn new(
        device: &Device,
        kind: Kind,
        capacity: Capacity,
        cq: &CompletionQueue,
        shared: Option<&SharedQueue>,
    ) -> Self {
        let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
        let writes = sends | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
        let windows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
        let reliable = writes
            | IBV_QP_EX_WITH_SEND_WITH_INV
            | IBV_QP_EX_WITH_RDMA_READ
            | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
            | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        let (qp_type, operations) = match kind {
            Kind::Rc => (IBV_QPT_RC, reliable | windows),
            Kind::Uc => (IBV_QPT_UC, writes | windows),
            Kind::Ud => (IBV_QPT_UD, sends),
            Kind::XrcSender => (IBV_QPT_XRC_SEND, reliable),
            Kind::DcInitiator => (IBV_QPT_DRIVER, reliable),
            Kind::DcTarget { .. } => (IBV_QPT_DRIVER, 0),
            Kind::Ethernet => (IBV_QPT_RAW_PACKET, IBV_QP_EX_WITH_SEND),
            Kind::XrcTarget => panic!("an XRC target is made on its domain"),
        };
        let mut attributes = ibv_qp_init_attr_ex {
            qp_type,
            send_cq: cq.0.raw,
            recv_cq: cq.0.raw,
            cap: capacity,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: device.parent.raw,
            ..Default::default()
        };
        let mut mlx5 = mlx5dv_qp_init_attr {
            comp_mask: MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
            // A payload inside the CQE would skip the device's check of the receive's key.
            create_flags: MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            ..Default::default()
        };
        if kind == Kind::Ethernet {
            (mlx5.comp_mask, mlx5.create_flags) = (0, 0);
        }
        if operations != 0 {
            attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            attributes.send_ops_flags = operations.into();
            mlx5.comp_mask |= u64::from(MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS);
            mlx5.send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE.into();
        }
        if qp_type == IBV_QPT_DRIVER {
            mlx5.comp_mask |= u64::from(MLX5DV_QP_INIT_ATTR_MASK_DC);
            mlx5.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
        }
        if let Kind::DcTarget { key } = kind {
            mlx5.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCT;
            mlx5.dc_init_attr.__bindgen_anon_1.dct_access_key = key;
        }
        let mut parents: Vec<Parent> = vec![device.parent.clone(), cq.0.clone()];
        if let Some(shared) = shared {
            attributes.srq = shared.0.raw;
            parents.push(shared.0.clone());
        }
        // SAFETY: the queue pair holds everything that the attributes name.
        let object = unsafe {
            let qp = mlx5dv_create_qp(device.context.raw, &mut attributes, &mut mlx5);
            Object::new(qp, ibv_destroy_qp, parents)
        };
        Self { object, kind }
    }

    /// A queue pair as `ibv_create_qp` makes it, and so with scatter-to-CQE. The completion queues are
    /// for its sends and its receives.
    pub fn plain(
        device: &Device,
        kind: Kind,
        capacity: Capacity,
        [send_cq, receive_cq]: [&CompletionQueue; 2],
        shared: Option<&SharedQueue>,
        signals_all: bool,
    ) -> Self {
        let mut attributes = ibv_qp_init_attr {
            qp_type: match kind {
                Kind::Rc => IBV_QPT_RC,
                Kind::Uc => IBV_QPT_UC,
                Kind::Ud => IBV_QPT_UD,
                Kind::XrcSender => IBV_QPT_XRC_SEND,
                Kind::Ethernet => IBV_QPT_RAW_PACKET,
                _ => panic!("ibv_create_qp makes no {kind:?}"),
            },
            send_cq: send_cq.0.raw,
            recv_cq: receive_cq.0.raw,
            srq: shared.map_or(std::ptr::null_mut(), |shared| shared.0.raw),
            cap: capacity,
            sq_sig_all: signals_all.into(),
            ..Default::default()
        };
        let mut parents: Vec<Parent> = vec![
            device.parent.clone(),
            send_cq.0.clone(),
            receive_cq.0.clone(),
        ];
        parents.extend(shared.map(|shared| shared.0.clone() as Parent));
        // SAFETY: the queue pair holds everything that the attributes name.
        let object = unsafe {
            Object::new(
                ibv_create_qp(device.parent.raw, &mut attributes),
                ibv_destroy_qp,
                parents,
            )
        };
        Self { object, kind }
    }

    /// The sizes that it was granted.
    pub fn capacity(&self) -> Capacity {
        let (mut now, mut made) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        // SAFETY: the queue pair is live, and both places are valid for the answer.
        check(unsafe { ibv_query_qp(self.object.raw, &mut now, IBV_QP_CAP as i32, &mut made) });
        made.cap
    }

    /// The receiving end of an XRC connection.
    pub fn xrc_target(device: &Device, domain: &XrcDomain) -> Self {
        let mut attributes = ibv_qp_init_attr_ex {
            qp_type: IBV_QPT_XRC_RECV,
            comp_mask: IBV_QP_INIT_ATTR_XRCD,
            xrcd: domain.0.raw,
            ..Default::default()
        };
        // SAFETY: the queue pair holds its domain.
        let object = unsafe {
            let qp = ibv_create_qp_ex(device.context.raw, &mut attributes);
            Object::new(qp, ibv_destroy_qp, vec![domain.0.clone()])
        };
        let kind = Kind::XrcTarget;
        Self { object, kind }
    }

    /// Its number. A DC target has one only after [`connect`](Self::connect).
    pub fn number(&self) -> u32 {
        self.object.get(|qp| qp.qp_num)
    }

    /// Takes it from the reset state to the last that its kind has.
    pub fn connect(&self, connection: &Connection) {
        let local = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        let open = local | IBV_QP_ACCESS_FLAGS;
        let way = IBV_QP_AV | IBV_QP_PATH_MTU;
        let peer = way | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let serving = peer | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let timed = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT;
        let retrying = timed | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        let masks: &[u32] = match self.kind {
            Kind::Rc => &[open, serving, retrying],
            Kind::Uc => &[open, peer, IBV_QP_SQ_PSN],
            Kind::Ud => &[local | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN],
            Kind::XrcSender => &[open, peer, retrying],
            Kind::XrcTarget => &[open, serving, timed],
            Kind::DcInitiator => &[local, way, retrying],
            Kind::DcTarget { .. } => &[open, way | IBV_QP_MIN_RNR_TIMER],
            Kind::Ethernet => &[IBV_QP_PORT, 0, 0],
        };
        let access = match self.kind {
            Kind::Uc => IBV_ACCESS_REMOTE_WRITE,
            _ => IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
        };
        let attributes = ibv_qp_attr {
            port_num: connection.route.port_num,
            qp_access_flags: access,
            qkey: connection.qkey,
            ah_attr: connection.route,
            path_mtu: IBV_MTU_1024,
            dest_qp_num: connection.peer,
            max_dest_rd_atomic: 16,
            max_rd_atomic: 16,
            min_rnr_timer: 12,
            timeout: 14,
            retry_cnt: 7,
            rnr_retry: connection.rnr_retries,
            ..Default::default()
        };
        for (&mask, state) in masks.iter().zip([IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]) {
            self.modify(state, attributes, mask);
        }
    }

    /// Moves it to the error state.
    pub fn fail(&self) {
        self.modify(IBV_QPS_ERR, ibv_qp_attr::default(), 0);
    }

    fn modify(&self, state: ibv_qp_state, mut attributes: ibv_qp_attr, mask: u32) {
        attributes.qp_state = state;
        let mask = (mask | IBV_QP_STATE) as i32;
        // SAFETY: the queue pair is live.
        check(unsafe { ibv_modify_qp(self.object.raw, &mut attributes, mask) });
    }

    fn layout(&self) -> mlx5dv_qp {
        let mut layout = mlx5dv_qp::default();
        let mut objects = mlx5dv_obj::default();
        (objects.qp.in_, objects.qp.out) = (self.object.raw, &raw mut layout);
        // SAFETY: the queue pair is live, and `layout` is a valid place for the answer.
        check(unsafe { mlx5dv_init_obj(&mut objects, MLX5DV_OBJ_QP.into()) });
        layout
    }

    /// The length of its send ring.
    pub fn send_ring_blocks(&self) -> usize {
        self.layout().sq.wqe_cnt as usize
    }

    /// Zeroes the send ring, so that a byte which libmlx5 does not write is zero and not stale.
    ///
    /// # Safety
    /// It has a send queue, and the device has finished every request on it.
    pub unsafe fn zero_send_ring(&self) {
        let ring = self.layout().sq;
        let bytes = (ring.wqe_cnt * ring.stride) as usize;
        // SAFETY: the layout describes a live ring, which the caller says is idle.
        unsafe { ring.buf.cast::<u8>().write_bytes(0, bytes) };
    }
}
