//! Shared receive queues. Posting to them is in `receive`.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::rc::Rc;

use mlx5_direct::{SharedReceiveQueue, SharedReceiveQueueBuilder};

use crate::boundary::{address_of, call, create, lend, release, share, take_back};
use crate::cq::m5d_cq;
use crate::interop::SRQS;
use crate::qp::{given, with};
use crate::sys::ibv_srq;

/// Receives that any number of queue pairs draw on. They complete in any order.
pub struct m5d_srq {
    pub(crate) queue: SharedReceiveQueue,
    pub(crate) cq: Rc<m5d_cq>,
}

impl m5d_srq {
    pub(crate) fn new(queue: SharedReceiveQueue, cq: Rc<m5d_cq>) -> Rc<Self> {
        let counted = Rc::new(Self { queue, cq });
        SRQS.insert(counted.object(), address_of(&counted));
        counted
    }

    pub(crate) fn object(&self) -> *mut ibv_srq {
        self.queue.as_raw::<c_void>().cast()
    }
}

impl Drop for m5d_srq {
    fn drop(&mut self) {
        SRQS.remove(self.object());
    }
}

/// Makes a shared receive queue that completes on `cq`, for `depth` receives of up to `max_scatter`
/// pieces. A zero takes the default: 511 receives, of one piece.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_srq_create(
    cq: *mut m5d_cq,
    depth: u32,
    max_scatter: u32,
    out: Option<&mut MaybeUninit<*mut m5d_srq>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let cq = unsafe { share(cq) };
        let cq = need!(cq);
        let mut builder = cq.worker.worker.shared_receive_queue(&cq.queue);
        builder = with(
            builder,
            "depth",
            given(depth),
            SharedReceiveQueueBuilder::depth,
        )?;
        builder = with(
            builder,
            "max_scatter",
            given(max_scatter),
            SharedReceiveQueueBuilder::max_scatter,
        )?;
        lend(m5d_srq::new(builder.build()?, cq))
    })
}

/// Gives up the handle. The queue lives on, with its receives, while a queue pair uses it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_srq_release(srq: *mut m5d_srq) -> c_int {
    // SAFETY: the header's contract.
    release(unsafe { take_back(srq) }, "srq")
}

/// Asks for one IBV_EVENT_SRQ_LIMIT_REACHED, when fewer than `limit` receives are left.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_srq_set_limit(srq: Option<&mut m5d_srq>, limit: u32) -> c_int {
    call(|| Ok(need!(srq).queue.set_limit(limit as usize)?))
}
