//! The verbs shared receive queue.

use std::sync::Arc;

use super::handle::{Handle, check};
use super::memlock::pinning_error;
use super::{Cq, SrqId, ThreadDomain, XrcDomain};
use crate::error::{Error, Result};
use crate::sys;
use crate::work::SrqNumber;

pub type SrqLayout = sys::mlx5dv_srq;

type Parents = (ThreadDomain, Option<(XrcDomain, Arc<Cq>)>);

pub struct Srq {
    handle: Handle<sys::ibv_srq, Parents>,
    id: SrqId,
    depth: usize,
}

impl Srq {
    pub fn new(
        domain: &ThreadDomain,
        depth: usize,
        pieces: usize,
        xrc: Option<(XrcDomain, Arc<Cq>)>,
    ) -> Result<Self> {
        let context = domain.protection().context();
        let (info, id) = (&context.info, SrqId::fresh());
        if info.max_shared_depth == 0 {
            let message = format!("{} has no shared receive queues", info.name);
            return Err(Error::unsupported(message));
        }
        // libmlx5 keeps one entry spare, within the device's limit.
        let most = (info.max_shared_depth - 1).min(1 << 15);
        Error::check_range("the shared queue's depth", depth, 1, most)?;
        Error::check_range("max_scatter", pieces, 1, info.max_shared_pieces)?;
        let mut attributes = sys::ibv_srq_init_attr_ex {
            srq_context: id.as_user_context(),
            attr: sys::ibv_srq_attr {
                max_wr: depth as u32,
                max_sge: pieces as u32,
                srq_limit: 0,
            },
            comp_mask: sys::IBV_SRQ_INIT_ATTR_PD | sys::IBV_SRQ_INIT_ATTR_TYPE,
            pd: domain.as_ptr(),
            ..Default::default()
        };
        if let Some((xrc, cq)) = &xrc {
            attributes.comp_mask |= sys::IBV_SRQ_INIT_ATTR_XRCD | sys::IBV_SRQ_INIT_ATTR_CQ;
            attributes.srq_type = sys::IBV_SRQT_XRC;
            attributes.xrcd = xrc.as_ptr();
            attributes.cq = cq.as_ptr();
        }
        // SAFETY: the handle keeps everything that the attributes name alive.
        let handle = unsafe {
            let srq = sys::ibv_create_srq_ex(context.as_ptr(), &mut attributes);
            Handle::new(srq, sys::ibv_destroy_srq, (domain.clone(), xrc))
        }
        .map_err(|cause| pinning_error(format_args!("ibv_create_srq on {}", info.name), cause))?;
        Ok(Self { handle, id, depth })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_srq {
        self.handle.as_ptr()
    }

    pub fn id(&self) -> SrqId {
        self.id
    }

    pub fn is_xrc(&self) -> bool {
        self.handle.needs().1.is_some()
    }

    pub fn number(&self) -> Result<SrqNumber> {
        if !self.is_xrc() {
            return Err(Error::invalid("only an XRC receive queue has a number"));
        }
        let mut number: u32 = 0;
        // SAFETY: the queue is live, and `number` is a valid place for the answer.
        let code = unsafe { sys::ibv_get_srq_num(self.as_ptr(), &mut number) };
        check(code, "ibv_get_srq_num").map(|()| SrqNumber::new(number))
    }

    pub fn limit(&self) -> Result<usize> {
        let mut attributes = sys::ibv_srq_attr::default();
        // SAFETY: the queue is live, and `attributes` is a valid place for the answer.
        let code = unsafe { sys::ibv_query_srq(self.as_ptr(), &mut attributes) };
        check(code, "ibv_query_srq").map(|()| attributes.srq_limit as usize)
    }

    pub fn set_limit(&self, limit: usize) -> Result<()> {
        Error::check_range("the shared queue's limit", limit, 0, self.depth)?;
        let mut attributes = sys::ibv_srq_attr {
            srq_limit: limit as u32,
            ..Default::default()
        };
        // SAFETY: the queue is live, and setting the limit does not touch its ring.
        let code = unsafe {
            sys::ibv_modify_srq(self.as_ptr(), &mut attributes, sys::IBV_SRQ_LIMIT as i32)
        };
        check(code, "ibv_modify_srq")
    }

    pub fn layout(&self) -> Result<SrqLayout> {
        let mut layout = SrqLayout::default();
        let mut objects = sys::mlx5dv_obj::default();
        objects.srq.in_ = self.as_ptr();
        objects.srq.out = &mut layout;
        // SAFETY: both pointers are valid; the call refuses a queue that is not libmlx5's.
        let code = unsafe { sys::mlx5dv_init_obj(&mut objects, sys::MLX5DV_OBJ_SRQ.into()) };
        check(code, "mlx5dv_init_obj on a shared receive queue").map(|()| layout)
    }

    /// False means that the queue lives on, and the device may still fill its buffers.
    #[must_use]
    pub fn destroy(self) -> bool {
        self.handle.destroy()
    }
}
