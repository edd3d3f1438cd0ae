//! Receives, and shared receive queues.

use std::ptr;
use std::rc::Rc;

use crate::object::{Object, Parent, check};
use crate::sys::*;
use crate::{CompletionQueue, Device, QueuePair, XrcDomain};

/// A receive request.
pub struct Receive {
    /// What its completion carries.
    pub id: u64,
    /// Its scatter list.
    pub pieces: Vec<ibv_sge>,
}

fn with_chain(receives: &[Receive], post: impl FnOnce(*mut ibv_recv_wr) -> i32) {
    let mut requests = vec![ibv_recv_wr::default(); receives.len()];
    let mut next = ptr::null_mut();
    for (request, receive) in requests.iter_mut().zip(receives).rev() {
        *request = ibv_recv_wr {
            wr_id: receive.id,
            next,
            sg_list: receive.pieces.as_ptr().cast_mut(),
            num_sge: receive.pieces.len() as i32,
        };
        next = request;
    }
    check(post(next));
}

impl QueuePair {
    /// Posts `receives` in one call.
    ///
    /// # Safety
    /// Nothing else uses the memory that they name until they complete.
    pub unsafe fn receive(&self, receives: &[Receive]) {
        // SAFETY: the queue is live, and the caller vouches for the memory.
        with_chain(receives, |chain| unsafe {
            ibv_post_recv(self.object.raw, chain, &mut ptr::null_mut())
        });
    }
}

/// A shared receive queue.
pub struct SharedQueue(pub(crate) Rc<Object<ibv_srq>>);

impl SharedQueue {
    /// A queue of `depth` receives of up to `pieces` each, for XRC if `xrc` says where.
    pub fn new(
        device: &Device,
        depth: u32,
        pieces: u32,
        xrc: Option<(&XrcDomain, &CompletionQueue)>,
    ) -> Self {
        let mut attributes = ibv_srq_init_attr_ex {
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
            srq_type: IBV_SRQT_BASIC,
            pd: device.parent.raw,
            ..Default::default()
        };
        (attributes.attr.max_wr, attributes.attr.max_sge) = (depth, pieces);
        let mut parents: Vec<Parent> = vec![device.parent.clone()];
        if let Some((domain, cq)) = xrc {
            attributes.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
            attributes.srq_type = IBV_SRQT_XRC;
            (attributes.xrcd, attributes.cq) = (domain.0.raw, cq.0.raw);
            parents.extend([domain.0.clone() as Parent, cq.0.clone()]);
        }
        // SAFETY: the queue holds everything that the attributes name.
        unsafe {
            let queue = ibv_create_srq_ex(device.context.raw, &mut attributes);
            Self(Object::new(queue, ibv_destroy_srq, parents))
        }
    }

    /// The number of an XRC queue.
    pub fn number(&self) -> u32 {
        let mut number = 0;
        // SAFETY: the queue is live.
        check(unsafe { ibv_get_srq_num(self.0.raw, &mut number) });
        number
    }

    /// As [`QueuePair::receive`].
    ///
    /// # Safety
    /// As there.
    pub unsafe fn receive(&self, receives: &[Receive]) {
        // SAFETY: the queue is live, and the caller vouches for the memory.
        with_chain(receives, |chain| unsafe {
            ibv_post_srq_recv(self.0.raw, chain, &mut ptr::null_mut())
        });
    }
}
