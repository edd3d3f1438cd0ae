//! Asynchronous events.

use std::collections::{HashSet, VecDeque};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, ptr};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{OFlags, fcntl_setfl};

use super::bell::Bell;
use super::context::Context;
use super::handle::Maker;
use crate::error::{Error, Result};
use crate::sys;
use crate::work::{PortNumber, QpNumber};

const KEPT_EVENTS: usize = 1 << 16;

macro_rules! object_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub(crate) usize);

        impl $name {
            pub(super) fn fresh() -> Self {
                static NEXT: AtomicUsize = AtomicUsize::new(1);
                Self(NEXT.fetch_add(1, Ordering::Relaxed))
            }

            /// The identifier travels in the object's user-context pointer.
            pub(super) fn as_user_context(self) -> *mut c_void {
                ptr::without_provenance_mut(self.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

object_id!(
    /// Names a completion queue in an [`Event`]. The process never reuses one.
    CqId
);
object_id!(
    /// Names a shared receive queue in an [`Event`]. The process never reuses one.
    SrqId
);

/// Something that happened on a device outside any request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Event {
    /// The completion queue overran or failed, and is dead.
    CqError(CqId),
    /// The queue pair failed in a way that no completion could report.
    QpFatal(QpNumber),
    /// A peer sent the queue pair an invalid request; it is in the error state.
    QpRequestError(QpNumber),
    /// A peer broke the access rights of a region; the queue pair is in the error state.
    QpAccessError(QpNumber),
    /// A queue pair that is only ready to receive got its first packet.
    Established(QpNumber),
    /// A queue pair that was told to drain has finished its sends.
    SendQueueDrained(QpNumber),
    /// The queue pair moved to its alternate path.
    PathMigrated(QpNumber),
    /// The queue pair could not move to its alternate path.
    PathMigrationFailed(QpNumber),
    /// A failed queue pair will take no more receives from its shared queue.
    LastReceiveReached(QpNumber),
    /// The shared receive queue failed.
    SrqError(SrqId),
    /// Fewer receives are left in the shared queue than its limit, which is now disarmed.
    SrqLimitReached(SrqId),
    /// The port became active.
    PortActive(PortNumber),
    /// The port went down.
    PortDown(PortNumber),
    /// The port's LID changed.
    LidChanged(PortNumber),
    /// The port's partition keys changed.
    PKeyChanged(PortNumber),
    /// The port's GID table changed.
    GidChanged(PortNumber),
    /// The port has a new subnet manager.
    ManagerChanged(PortNumber),
    /// The subnet manager asks the port's clients to register again.
    Reregister(PortNumber),
    /// The device failed, and everything on it must be closed.
    DeviceFatal,
    /// An `ibv_event_type` that this library does not know.
    Unknown(u32),
}

impl Event {
    /// # Safety
    /// `raw` came from `ibv_get_async_event` and is not yet acknowledged, so its object is live.
    unsafe fn decode(raw: &sys::ibv_async_event, context: &Context) -> Self {
        // SAFETY: each closure is called only for the events that carry its member of the union.
        let (qp, cq, srq, port) = unsafe {
            (
                || QpNumber::new((*raw.element.qp).qp_num),
                || context.cq_id(raw.element.cq),
                || context.srq_id(raw.element.srq),
                || PortNumber::new(raw.element.port_num as u8),
            )
        };
        match raw.event_type {
            sys::IBV_EVENT_CQ_ERR => Self::CqError(cq()),
            sys::IBV_EVENT_QP_FATAL => Self::QpFatal(qp()),
            sys::IBV_EVENT_QP_REQ_ERR => Self::QpRequestError(qp()),
            sys::IBV_EVENT_QP_ACCESS_ERR => Self::QpAccessError(qp()),
            sys::IBV_EVENT_COMM_EST => Self::Established(qp()),
            sys::IBV_EVENT_SQ_DRAINED => Self::SendQueueDrained(qp()),
            sys::IBV_EVENT_PATH_MIG => Self::PathMigrated(qp()),
            sys::IBV_EVENT_PATH_MIG_ERR => Self::PathMigrationFailed(qp()),
            sys::IBV_EVENT_QP_LAST_WQE_REACHED => Self::LastReceiveReached(qp()),
            sys::IBV_EVENT_SRQ_ERR => Self::SrqError(srq()),
            sys::IBV_EVENT_SRQ_LIMIT_REACHED => Self::SrqLimitReached(srq()),
            sys::IBV_EVENT_PORT_ACTIVE => Self::PortActive(port()),
            sys::IBV_EVENT_PORT_ERR => Self::PortDown(port()),
            sys::IBV_EVENT_LID_CHANGE => Self::LidChanged(port()),
            sys::IBV_EVENT_PKEY_CHANGE => Self::PKeyChanged(port()),
            sys::IBV_EVENT_GID_CHANGE => Self::GidChanged(port()),
            sys::IBV_EVENT_SM_CHANGE => Self::ManagerChanged(port()),
            sys::IBV_EVENT_CLIENT_REREGISTER => Self::Reregister(port()),
            sys::IBV_EVENT_DEVICE_FATAL => Self::DeviceFatal,
            other => Self::Unknown(other),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CqError(cq) => write!(f, "completion queue {cq} overran or failed"),
            Self::QpFatal(qp) => write!(f, "queue pair {qp} failed"),
            Self::QpRequestError(qp) => write!(f, "queue pair {qp} got an invalid request"),
            Self::QpAccessError(qp) => write!(f, "queue pair {qp} denied its peer access"),
            Self::Established(qp) => write!(f, "queue pair {qp} got its first packet"),
            Self::SendQueueDrained(qp) => write!(f, "queue pair {qp} finished its sends"),
            Self::PathMigrated(qp) => write!(f, "queue pair {qp} took its alternate path"),
            Self::PathMigrationFailed(qp) => write!(f, "queue pair {qp} could not change path"),
            Self::LastReceiveReached(qp) => write!(f, "queue pair {qp} took its last receive"),
            Self::SrqError(srq) => write!(f, "shared receive queue {srq} failed"),
            Self::SrqLimitReached(srq) => write!(f, "shared receive queue {srq} is low"),
            Self::PortActive(port) => write!(f, "port {port} became active"),
            Self::PortDown(port) => write!(f, "port {port} went down"),
            Self::LidChanged(port) => write!(f, "port {port} has a new LID"),
            Self::PKeyChanged(port) => write!(f, "port {port} has new partition keys"),
            Self::GidChanged(port) => write!(f, "port {port} has new GIDs"),
            Self::ManagerChanged(port) => write!(f, "port {port} has a new subnet manager"),
            Self::Reregister(port) => write!(f, "port {port} asks its clients to register again"),
            Self::DeviceFatal => f.write_str("the device failed"),
            Self::Unknown(code) => write!(f, "unknown event {code}"),
        }
    }
}

#[derive(Default)]
struct Backlog {
    events: VecDeque<Event>,
    /// Queue pairs that will take no more shared receives.
    quiet: HashSet<QpNumber>,
}

/// The library reads the kernel's events too, so those meant for the user wait here.
pub struct EventQueue {
    backlog: Mutex<Backlog>,
    /// It rings while the backlog has an event.
    bell: Bell,
    /// A program reads the events of its own context, so the library then takes none unasked.
    maker: Maker,
}

impl EventQueue {
    pub(super) fn new(kernel: BorrowedFd<'_>, maker: Maker) -> Result<Self> {
        if maker == Maker::Library {
            fcntl_setfl(kernel, OFlags::NONBLOCK)
                .map_err(|cause| Error::os("making the event descriptor non-blocking", cause))?;
        }
        Ok(Self {
            maker,
            backlog: Mutex::default(),
            bell: Bell::beside(kernel)?,
        })
    }

    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl Context {
    /// # Safety
    /// `cq` is live.
    pub unsafe fn cq_id(&self, cq: *mut sys::ibv_cq) -> CqId {
        // SAFETY: passed on from the caller.
        CqId(
            self.aliases
                .get(cq)
                .unwrap_or(unsafe { (*cq).cq_context.addr() }),
        )
    }

    /// # Safety
    /// `srq` is live.
    pub unsafe fn srq_id(&self, srq: *mut sys::ibv_srq) -> SrqId {
        // SAFETY: passed on from the caller.
        SrqId(
            self.aliases
                .get(srq)
                .unwrap_or(unsafe { (*srq).srq_context.addr() }),
        )
    }

    fn kernel_events(&self) -> BorrowedFd<'_> {
        // SAFETY: the open context owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    /// Moves the kernel's events to the backlog, and acknowledges them.
    fn collect_events(&self) -> MutexGuard<'_, Backlog> {
        let queue = &self.events;
        let mut backlog = queue.backlog.lock().unwrap_or_else(PoisonError::into_inner);
        let mut raw = MaybeUninit::<sys::ibv_async_event>::zeroed();
        while can_read_at_once(self.kernel_events(), queue.maker)
            // SAFETY: the context is open, and `raw` is a valid place for the event.
            && unsafe { sys::ibv_get_async_event(self.as_ptr(), raw.as_mut_ptr()) } == 0
        {
            // SAFETY: the call filled `raw`; a destroy of its object waits for the acknowledgement.
            let event = unsafe {
                let event = Event::decode(raw.assume_init_ref(), self);
                sys::ibv_ack_async_event(raw.as_mut_ptr());
                event
            };
            if let (Event::LastReceiveReached(qp), Maker::Library) = (event, queue.maker) {
                backlog.quiet.insert(qp);
            }
            if backlog.events.len() == KEPT_EVENTS {
                backlog.events.pop_front();
            }
            backlog.events.push_back(event);
            queue.bell.ring();
        }
        backlog
    }

    pub(super) fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        let deadline = Instant::now().checked_add(timeout);
        loop {
            let mut backlog = self.collect_events();
            let event = backlog.events.pop_front();
            if backlog.events.is_empty() {
                self.events.bell.silence();
            }
            drop(backlog);
            if event.is_some() || !wait_readable(self.events.as_fd(), deadline)? {
                return Ok(event);
            }
        }
    }

    /// Waits until the failed queue pair `qp` will take no more shared receives.
    pub(super) fn await_last_receive(&self, qp: QpNumber, timeout: Duration) {
        // Another thread may collect the event, so no descriptor can be slept on for long.
        const GLANCE: Duration = Duration::from_millis(1);
        if self.events.maker == Maker::Program {
            return std::thread::sleep(GLANCE);
        }
        let start = Instant::now();
        while !self.collect_events().quiet.contains(&qp) && start.elapsed() < timeout {
            let _ = wait_readable(self.kernel_events(), Some(Instant::now() + GLANCE));
        }
    }

    /// Forgets that `qp` was quiet, once it is reset or its number is free.
    pub(super) fn forget_last_receive(&self, qp: QpNumber) {
        if self.events.maker == Maker::Library {
            self.collect_events().quiet.remove(&qp);
        }
    }
}

/// The library's own descriptors never block. A program's may, and its flags are left alone.
pub(super) fn can_read_at_once(fd: BorrowedFd<'_>, maker: Maker) -> bool {
    let mut watched = [PollFd::new(&fd, PollFlags::IN)];
    maker == Maker::Library
        || rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}

/// Sleeps until `fd` may be readable. False once `deadline` has passed; `None` never does.
pub fn wait_readable(fd: BorrowedFd<'_>, deadline: Option<Instant>) -> Result<bool> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    if left == Some(Duration::ZERO) {
        return Ok(false);
    }
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    match rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], left.as_ref()) {
        Ok(ready) => Ok(ready > 0),
        Err(rustix::io::Errno::INTR) => Ok(true),
        Err(cause) => Err(Error::os("poll", cause)),
    }
}
