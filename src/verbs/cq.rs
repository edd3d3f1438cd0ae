//! The verbs completion queue and its wake-up channel.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rustix::fs::{OFlags, fcntl_setfl};

use super::CqId;
use super::alias::Alias;
use super::bell::Bell;
use super::context::Context;
use super::event::{can_read_at_once, wait_readable};
use super::handle::{Handle, Maker, check};
use super::memlock::pinning_error;
use crate::error::{Error, Result};
use crate::sys;

type Channel = Handle<sys::ibv_comp_channel, Arc<Context>>;

#[derive(Clone, Copy)]
pub struct CqSpec {
    pub entries: usize,
    pub timestamps: bool,
    pub compression: bool,
}

pub type CqLayout = sys::mlx5dv_cq;

enum Parent {
    Channel(Channel),
    /// Its channel, if it has one, is the program's.
    Adopted(Alias),
}

pub struct Cq {
    handle: Handle<sys::ibv_cq, Parent>,
    id: CqId,
    /// Only where the engine makes up completions that the device knows nothing of.
    bell: Option<Bell>,
    is_armed: AtomicBool,
}

impl Cq {
    pub fn new(context: &Arc<Context>, spec: CqSpec) -> Result<Self> {
        let (raw, device) = (context.as_ptr(), context.name());
        // SAFETY: the handle keeps the context open.
        let channel = unsafe {
            let channel = sys::ibv_create_comp_channel(raw);
            Handle::new(channel, sys::ibv_destroy_comp_channel, context.clone())
        }
        .map_err(|cause| Error::os(format_args!("ibv_create_comp_channel on {device}"), cause))?;
        // SAFETY: the live channel owns its descriptor.
        let descriptor = unsafe { BorrowedFd::borrow_raw((*channel.as_ptr()).fd) };
        fcntl_setfl(descriptor, OFlags::NONBLOCK)
            .map_err(|cause| Error::os("making the completion channel non-blocking", cause))?;

        let id = CqId::fresh();
        let (user, wake) = (id.as_user_context(), channel.as_ptr());
        let mut extended = sys::ibv_cq_init_attr_ex {
            cqe: spec.entries as u32,
            cq_context: user,
            channel: wake,
            wc_flags: sys::IBV_WC_STANDARD_FLAGS.into(),
            ..Default::default()
        };
        // SAFETY: the attributes are complete, and compression is asked only of an mlx5 device. An
        // extended queue begins with a plain one.
        let handle = unsafe {
            let cq: *mut sys::ibv_cq = if spec.compression {
                sys::mlx5dv_create_cq(raw, &mut extended, &mut compressed()).cast()
            } else if spec.timestamps {
                extended.wc_flags |= u64::from(sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP);
                sys::ibv_create_cq_ex(raw, &mut extended).cast()
            } else {
                sys::ibv_create_cq(raw, spec.entries as c_int, user, wake, 0)
            };
            Handle::new(cq, sys::ibv_destroy_cq, Parent::Channel(channel))
        };
        let with = match (spec.compression, spec.timestamps) {
            (true, _) => " with compression",
            (_, true) => " with timestamps",
            _ => "",
        };
        let handle = handle.map_err(|cause| {
            pinning_error(format_args!("ibv_create_cq{with} on {device}"), cause)
        })?;
        Ok(Self::over(handle, id))
    }

    /// # Safety
    /// `cq` is live, and outlives the result.
    pub unsafe fn adopt(context: &Arc<Context>, cq: NonNull<sys::ibv_cq>) -> Result<Self> {
        // SAFETY: passed on from the caller.
        context.check_is(unsafe { cq.as_ref() }.context, "completion queue")?;
        let id = CqId::fresh();
        let alias = Alias::new(context, cq.as_ptr(), id.0)
            .ok_or_else(|| Error::invalid("another worker has adopted the completion queue"))?;
        // SAFETY: passed on from the caller.
        Ok(Self::over(
            unsafe { Handle::borrowed(cq, Parent::Adopted(alias)) },
            id,
        ))
    }

    fn over(handle: Handle<sys::ibv_cq, Parent>, id: CqId) -> Self {
        Self {
            handle,
            id,
            bell: None,
            is_armed: AtomicBool::new(false),
        }
    }

    /// Lets [`wake`](Self::wake) make the descriptor readable.
    pub fn wakeable(mut self) -> Result<Self> {
        self.bell = self.channel_fd().map(Bell::beside).transpose()?;
        Ok(self)
    }

    /// Wakes whoever has armed the queue, as a completion of the device's would.
    pub fn wake(&self) {
        if let Some(bell) = &self.bell
            && self.is_armed.swap(false, Ordering::Relaxed)
        {
            bell.ring();
        }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.handle.as_ptr()
    }

    pub fn context(&self) -> &Context {
        match self.handle.needs() {
            Parent::Channel(channel) => channel.needs(),
            Parent::Adopted(alias) => &alias.context,
        }
    }

    pub fn id(&self) -> CqId {
        self.id
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.handle.needs(), Parent::Adopted(_))
    }

    /// How many completions it holds without overrunning.
    pub fn entries(&self) -> usize {
        // SAFETY: the queue is live.
        unsafe { (*self.as_ptr()).cqe as usize }
    }

    /// Takes the ring over from libmlx5, for good.
    pub fn layout(&self) -> Result<CqLayout> {
        let mut layout = CqLayout::default();
        let mut objects = sys::mlx5dv_obj::default();
        objects.cq.in_ = self.as_ptr();
        objects.cq.out = &mut layout;
        // SAFETY: both pointers are valid; the call refuses a queue that is not libmlx5's.
        let code = unsafe { sys::mlx5dv_init_obj(&mut objects, sys::MLX5DV_OBJ_CQ.into()) };
        check(code, "mlx5dv_init_obj on a completion queue").map(|()| layout)
    }

    fn channel(&self) -> Option<NonNull<sys::ibv_comp_channel>> {
        // SAFETY: the queue is live.
        NonNull::new(unsafe { (*self.as_ptr()).channel })
    }

    fn kernel_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel outlives its queues, and owns its descriptor.
        Some(unsafe { BorrowedFd::borrow_raw((*self.channel()?.as_ptr()).fd) })
    }

    /// An adopted queue may have none.
    pub fn channel_fd(&self) -> Option<BorrowedFd<'_>> {
        self.bell.as_ref().map(Bell::as_fd).or(self.kernel_fd())
    }

    /// Reads and acknowledges the pending wake-ups, and counts them.
    pub fn take_wakeups(&self) -> Result<u32> {
        // SAFETY: the channel outlives its queues.
        let alone =
            |channel: &NonNull<sys::ibv_comp_channel>| unsafe { (*channel.as_ptr()).refcnt } == 1;
        let (Some(channel), Some(fd)) = (self.channel().filter(alone), self.kernel_fd()) else {
            return Err(Error::unsupported(
                "to sleep on an adopted completion queue, give it a completion channel that serves \
                 no other; or read the channel yourself, with `interop::req_notify_cq`",
            ));
        };
        let maker = if self.is_adopted() {
            Maker::Program
        } else {
            Maker::Library
        };
        let (mut cq, mut user, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        while can_read_at_once(fd, maker)
            // SAFETY: the channel is live and serves only this queue.
            && unsafe { sys::ibv_get_cq_event(channel.as_ptr(), &mut cq, &mut user) } == 0
        {
            // SAFETY: the event just read is this queue's.
            unsafe { sys::ibv_ack_cq_events(cq, 1) };
            count += 1;
        }
        Ok(count)
    }

    /// Sleeps until a wake-up may be pending. False once `deadline` has passed.
    pub fn await_wakeup(&self, deadline: Option<Instant>) -> Result<bool> {
        self.channel_fd()
            .map_or(Ok(false), |fd| wait_readable(fd, deadline))
    }

    /// Delays a wake-up until `count` completions have come or `microseconds` have passed.
    pub fn moderate(&self, count: u16, microseconds: u16) -> Result<()> {
        let mut attributes = sys::ibv_modify_cq_attr {
            attr_mask: sys::IBV_CQ_ATTR_MODERATE,
            moderate: sys::ibv_moderate_cq {
                cq_count: count,
                cq_period: microseconds,
            },
        };
        // SAFETY: the queue is live, and the call does not touch its ring.
        let code = unsafe { sys::ibv_modify_cq(self.as_ptr(), &mut attributes) };
        check(code, "ibv_modify_cq")
    }

    /// # Safety
    /// The provider still owns the ring: [`layout`](Self::layout) was never called.
    pub unsafe fn arm(&self, solicited_only: bool) -> Result<()> {
        if let Some(bell) = &self.bell
            && !self.is_armed.swap(true, Ordering::Relaxed)
        {
            bell.silence();
        }
        // SAFETY: the queue is live and the provider's.
        let code = unsafe { sys::ibv_req_notify_cq(self.as_ptr(), solicited_only.into()) };
        check(code, "ibv_req_notify_cq")
    }

    /// # Safety
    /// As for [`arm`](Self::arm); this frees the old ring.
    pub unsafe fn resize(&self, entries: usize) -> Result<()> {
        // SAFETY: the queue is live and the provider's.
        let code = unsafe { sys::ibv_resize_cq(self.as_ptr(), entries as c_int) };
        check(code, format_args!("ibv_resize_cq to {entries} entries"))
    }
}

fn compressed() -> sys::mlx5dv_cq_init_attr {
    let mask =
        sys::MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE | sys::MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE;
    sys::mlx5dv_cq_init_attr {
        comp_mask: mask.into(),
        cqe_comp_res_format: sys::MLX5DV_CQE_RES_FORMAT_HASH as u8,
        flags: 0,
        // Only some devices compress 128-byte entries, which `MLX5_CQE_SIZE` could select.
        cqe_size: 64,
    }
}
