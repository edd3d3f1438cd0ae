//! Queues, and the requests that are posted to them.

use std::{net::Ipv6Addr, ptr};

use super::*;

#[derive(Clone, Copy)]
pub struct Cq(pub(super) *mut ibv_cq);

impl Cq {
    pub fn poll(self) -> Vec<ibv_wc> {
        let next = || {
            let mut completion = ibv_wc::default();
            let count = unsafe { ibv_poll_cq(self.0, 1, &mut completion) };
            assert!(count >= 0, "libmlx5 cannot read a completion");
            (count == 1).then_some(completion)
        };
        std::iter::from_fn(next).collect()
    }

    pub fn statuses(self) -> Vec<ibv_wc_status> {
        self.poll().iter().map(|entry| entry.status).collect()
    }

    pub fn arm(self, solicited_only: bool) {
        done(unsafe { ibv_req_notify_cq(self.0, solicited_only.into()) }).unwrap();
    }

    pub fn resize(self, entries: i32) -> Result<(), Errno> {
        done(unsafe { ibv_resize_cq(self.0, entries) })
    }

    pub fn destroy(self) -> Result<(), Errno> {
        done(unsafe { ibv_destroy_cq(self.0) })
    }
}

fn receive_request(segment: &mut ibv_sge) -> ibv_recv_wr {
    ibv_recv_wr {
        wr_id: segment.addr,
        next: ptr::null_mut(),
        sg_list: segment,
        num_sge: 1,
    }
}

#[derive(Clone, Copy)]
pub struct Srq(pub *mut ibv_srq);

impl Srq {
    pub fn new(pd: Pd, depth: u32) -> Result<Self, Errno> {
        Self::with_segments(pd, depth, 1)
    }

    pub fn with_segments(pd: Pd, depth: u32, segments: u32) -> Result<Self, Errno> {
        let mut attributes = ibv_srq_init_attr::default();
        (attributes.attr.max_wr, attributes.attr.max_sge) = (depth, segments);
        made(unsafe { ibv_create_srq(pd.0, &mut attributes) }).map(Self)
    }

    pub fn receive(self, mut segment: ibv_sge) {
        let mut request = receive_request(&mut segment);
        done(unsafe { ibv_post_srq_recv(self.0, &mut request, &mut ptr::null_mut()) }).unwrap();
    }

    pub fn query(self) -> ibv_srq_attr {
        let mut attributes = ibv_srq_attr::default();
        done(unsafe { ibv_query_srq(self.0, &mut attributes) }).unwrap();
        attributes
    }

    pub fn set_limit(self, srq_limit: u32) -> Result<(), Errno> {
        let mut attributes = ibv_srq_attr {
            srq_limit,
            ..Default::default()
        };
        done(unsafe { ibv_modify_srq(self.0, &mut attributes, IBV_SRQ_LIMIT as i32) })
    }

    pub fn destroy(self) -> Result<(), Errno> {
        done(unsafe { ibv_destroy_srq(self.0) })
    }
}

/// A signalled send request with one segment.
#[derive(Clone, Copy)]
pub struct Request {
    request: ibv_send_wr,
    local: ibv_sge,
}

impl Request {
    pub fn new(opcode: ibv_wr_opcode, local: ibv_sge) -> Self {
        let request = ibv_send_wr {
            opcode,
            num_sge: 1,
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        Self { request, local }
    }

    pub fn send(local: ibv_sge) -> Self {
        Self::new(IBV_WR_SEND, local)
    }

    /// An atomic adds 1, or swaps 1 for 0.
    pub fn remote(mut self, target: ibv_sge) -> Self {
        let operands = &mut self.request.wr;
        if [IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP].contains(&self.request.opcode) {
            operands.atomic.remote_addr = target.addr;
            operands.atomic.rkey = target.lkey;
            operands.atomic.compare_add = 1;
        } else {
            operands.rdma.remote_addr = target.addr;
            operands.rdma.rkey = target.lkey;
        }
        self
    }

    pub fn datagram(mut self, handle: *mut ibv_ah, qpn: u32, qkey: u32) -> Self {
        self.request.wr.ud.ah = handle;
        self.request.wr.ud.remote_qpn = qpn;
        self.request.wr.ud.remote_qkey = qkey;
        self
    }

    pub fn flags(mut self, flags: u32) -> Self {
        self.request.send_flags = flags;
        self
    }

    pub fn id(mut self, id: u64) -> Self {
        self.request.wr_id = id;
        self
    }
}

#[derive(Clone, Copy)]
pub struct Qp(pub(super) *mut ibv_qp);

impl Qp {
    pub const DEPTH: u32 = 16;
    const CAPACITY: ibv_qp_cap = ibv_qp_cap {
        max_send_wr: Self::DEPTH,
        max_recv_wr: Self::DEPTH,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 0,
    };

    pub fn new(pd: Pd, cq: Cq, qp_type: ibv_qp_type) -> Result<Self, Errno> {
        Self::with(pd, cq, qp_type, |_| {})
    }

    pub fn with(
        pd: Pd,
        cq: Cq,
        qp_type: ibv_qp_type,
        adjust: impl FnOnce(&mut ibv_qp_init_attr),
    ) -> Result<Self, Errno> {
        let mut attributes = ibv_qp_init_attr {
            send_cq: cq.0,
            recv_cq: cq.0,
            qp_type,
            cap: Self::CAPACITY,
            ..Default::default()
        };
        adjust(&mut attributes);
        made(unsafe { ibv_create_qp(pd.0, &mut attributes) }).map(Self)
    }

    /// An RC QP with `MLX5DV_QP_CREATE_*` flags.
    pub fn with_mlx5_flags(pd: Pd, cq: Cq, sq_sig_all: i32, flags: u32) -> Self {
        Self::of_mlx5(pd, cq, |common, own| {
            (common.qp_type, common.sq_sig_all) = (IBV_QPT_RC, sq_sig_all);
            own.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into();
            own.create_flags = flags;
        })
    }

    pub fn dc_target(pd: Pd, cq: Cq, srq: Srq) -> Self {
        Self::of_mlx5(pd, cq, |common, own| {
            (common.srq, common.cap) = (srq.0, Default::default());
            own.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCT;
        })
    }

    pub fn dc_initiator(pd: Pd, cq: Cq) -> Self {
        Self::of_mlx5(pd, cq, |common, own| {
            (common.cap.max_recv_wr, common.cap.max_recv_sge) = (0, 0);
            own.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
        })
    }

    /// A DC QP, unless `adjust` says otherwise.
    fn of_mlx5(
        pd: Pd,
        cq: Cq,
        adjust: impl FnOnce(&mut ibv_qp_init_attr_ex, &mut mlx5dv_qp_init_attr),
    ) -> Self {
        let mut common = ibv_qp_init_attr_ex {
            send_cq: cq.0,
            recv_cq: cq.0,
            cap: Self::CAPACITY,
            qp_type: IBV_QPT_DRIVER,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: pd.0,
            ..Default::default()
        };
        let mut own = mlx5dv_qp_init_attr {
            comp_mask: MLX5DV_QP_INIT_ATTR_MASK_DC.into(),
            ..Default::default()
        };
        adjust(&mut common, &mut own);
        Self(made(unsafe { mlx5dv_create_qp((*pd.0).context, &mut common, &mut own) }).unwrap())
    }

    pub fn number(self) -> u32 {
        unsafe { (*self.0).qp_num }
    }

    pub fn modify(self, mut attributes: ibv_qp_attr, mask: u32) -> Result<(), Errno> {
        done(unsafe { ibv_modify_qp(self.0, &mut attributes, mask as i32) })
    }

    pub fn enter(self, qp_state: ibv_qp_state) -> Result<(), Errno> {
        let attributes = ibv_qp_attr {
            qp_state,
            ..Default::default()
        };
        self.modify(attributes, IBV_QP_STATE)
    }

    pub fn query(self) -> ibv_qp_attr {
        self.ask(IBV_QP_STATE).unwrap().0
    }

    pub fn ask(self, mask: u32) -> Result<(ibv_qp_attr, ibv_qp_init_attr), Errno> {
        let (mut now, mut at_creation) = Default::default();
        done(unsafe { ibv_query_qp(self.0, &mut now, mask as i32, &mut at_creation) })?;
        Ok((now, at_creation))
    }

    pub fn state(self) -> ibv_qp_state {
        self.query().qp_state
    }

    /// Takes the QP from reset through each state up to `last`.
    pub fn bring_to(self, last: ibv_qp_state, attributes: ibv_qp_attr) {
        let qp_type = unsafe { (*self.0).qp_type };
        let masks = (IBV_QPS_INIT..=last).map(|state| required_mask(qp_type, state));
        self.bring_up(masks, attributes);
    }

    /// Takes the QP from reset through one state for each mask.
    pub fn bring_up(self, masks: impl IntoIterator<Item = u32>, mut attributes: ibv_qp_attr) {
        for (mask, state) in masks.into_iter().zip(IBV_QPS_INIT..) {
            attributes.qp_state = state;
            self.modify(attributes, mask | IBV_QP_STATE).unwrap();
        }
    }

    pub fn post(self, mut request: Request) {
        request.request.sg_list = &mut request.local;
        done(unsafe { ibv_post_send(self.0, &mut request.request, &mut ptr::null_mut()) }).unwrap();
    }

    /// The completion's id is the segment's address.
    pub fn receive(self, mut segment: ibv_sge) {
        let mut request = receive_request(&mut segment);
        done(unsafe { ibv_post_recv(self.0, &mut request, &mut ptr::null_mut()) }).unwrap();
    }

    pub fn membership(self, group: Ipv6Addr, lid: u16, joined: bool) -> Result<(), Errno> {
        let gid = ibv_gid {
            raw: group.octets(),
        };
        let change = if joined {
            ibv_attach_mcast
        } else {
            ibv_detach_mcast
        };
        done(unsafe { change(self.0, &gid, lid) })
    }

    pub fn destroy(self) -> Result<(), Errno> {
        done(unsafe { ibv_destroy_qp(self.0) })
    }
}

/// The table in the manual page of `ibv_modify_qp`.
pub fn required_mask(qp_type: ibv_qp_type, state: ibv_qp_state) -> u32 {
    let connection = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    let retries = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
    IBV_QP_STATE
        | match (qp_type, state) {
            (IBV_QPT_RAW_PACKET, IBV_QPS_INIT) => IBV_QP_PORT,
            (IBV_QPT_RAW_PACKET, _) | (IBV_QPT_UD, IBV_QPS_RTR) => 0,
            (IBV_QPT_UD, IBV_QPS_INIT) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            (_, IBV_QPS_INIT) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            (IBV_QPT_RC, IBV_QPS_RTR) => {
                connection | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
            }
            (_, IBV_QPS_RTR) => connection,
            (IBV_QPT_RC, _) => IBV_QP_SQ_PSN | retries,
            _ => IBV_QP_SQ_PSN,
        }
}
