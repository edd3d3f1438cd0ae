//! The verbs shared receive queue.

use std::ptr::NonNull;
use std::sync::Arc;

use super::alias::Alias;
use super::handle::{Handle, check};
use super::memlock::pinning_error;
use super::{Cq, ProtectionDomain, SrqId, ThreadDomain, XrcDomain};
use crate::error::{Error, Result};
use crate::sys;
use crate::work::SrqNumber;

pub type SrqLayout = sys::mlx5dv_srq;

/// Only held, never read.
#[allow(dead_code)]
enum Parents {
    Plain(ThreadDomain),
    Xrc(ThreadDomain, XrcDomain, Arc<Cq>),
    Adopted(ProtectionDomain, Alias),
}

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
        let parents = match xrc {
            Some((xrc, cq)) => Parents::Xrc(domain.clone(), xrc, cq),
            None => Parents::Plain(domain.clone()),
        };
        // SAFETY: the handle keeps everything that the attributes name alive.
        let handle = unsafe {
            let srq = sys::ibv_create_srq_ex(context.as_ptr(), &mut attributes);
            Handle::new(srq, sys::ibv_destroy_srq, parents)
        }
        .map_err(|cause| pinning_error(format_args!("ibv_create_srq on {}", info.name), cause))?;
        Ok(Self { handle, id, depth })
    }

    /// Gives the depth and the most pieces that the provider granted as well.
    ///
    /// # Safety
    /// `srq` is live, and outlives the result.
    pub unsafe fn adopt(
        domain: &ProtectionDomain,
        srq: NonNull<sys::ibv_srq>,
    ) -> Result<(Self, usize, usize)> {
        // SAFETY: passed on from the caller.
        let domain = unsafe { domain.or_sibling(srq.as_ref().pd, "shared receive queue") }?;
        let id = SrqId::fresh();
        let alias = Alias::new(domain.context(), srq.as_ptr(), id.0)
            .ok_or_else(|| Error::invalid("another worker has adopted the shared receive queue"))?;
        // SAFETY: passed on from the caller.
        let handle = unsafe { Handle::borrowed(srq, Parents::Adopted(domain.clone(), alias)) };
        let mut adopted = Self {
            handle,
            id,
            depth: 0,
        };
        let granted = adopted.query()?;
        adopted.depth = (granted.max_wr as usize).min(1 << 15);
        let depth = adopted.depth;
        Ok((adopted, depth, granted.max_sge as usize))
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_srq {
        self.handle.as_ptr()
    }

    pub fn id(&self) -> SrqId {
        self.id
    }

    pub fn is_xrc(&self) -> bool {
        matches!(self.handle.needs(), Parents::Xrc(..))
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
        Ok(self.query()?.srq_limit as usize)
    }

    fn query(&self) -> Result<sys::ibv_srq_attr> {
        let mut attributes = sys::ibv_srq_attr::default();
        // SAFETY: the queue is live, and `attributes` is a valid place for the answer.
        let code = unsafe { sys::ibv_query_srq(self.as_ptr(), &mut attributes) };
        check(code, "ibv_query_srq").map(|()| attributes)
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
        let is_ours = !matches!(self.handle.needs(), Parents::Adopted(..));
        self.handle.destroy() && is_ours
    }
}
