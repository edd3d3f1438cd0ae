//! Workers.

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr;
use std::rc::Rc;

use mlx5_direct::{Path, Worker};

use self::m5d_worker_flag::*;
use crate::boundary::{
    Failure, Growable, Result, call, check_flags, create, lend, release, take_back, write_info,
};
use crate::device::m5d_device;

/// One thread's share of a device: it makes that thread's queues, and owns their doorbell register.
pub struct m5d_worker {
    pub(crate) worker: Worker,
    fallback_reason: Option<CString>,
}

impl m5d_worker {
    pub(crate) fn new(worker: Worker) -> Rc<Self> {
        let reason = worker.fallback_reason().map(ToString::to_string);
        Rc::new(Self {
            fallback_reason: reason.map(|text| CString::new(text).unwrap_or_default()),
            worker,
        })
    }
}

/// The bits of m5d_worker_create's `flags`.
#[repr(C)]
pub enum m5d_worker_flag {
    /// Fails where the direct path cannot be had, in place of falling back to verbs.
    M5D_DIRECT_PATH = 1,
    /// Takes the fallback: ibv_post_send and ibv_poll_cq.
    M5D_VERBS_PATH = 2,
    /// Never copies a request to the device with its doorbell.
    M5D_NO_BLUEFLAME = 4,
    /// Takes no doorbell register of its own, of which a device has a few hundred. Its queue pairs
    /// then have no BlueFlame. A worker that only adopts needs none.
    M5D_SHARED_DOORBELL = 8,
}

/// How a worker reaches the device. It grows.
#[repr(C)]
pub struct m5d_worker_info {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// M5D_DIRECT_PATH or M5D_VERBS_PATH.
    pub path: u32,
    /// Why it is not on the direct path, or NULL if it is. The text lasts as long as the worker.
    pub fallback_reason: *const c_char,
}

// SAFETY: it is `repr(C)` integers and a pointer without gaps, the size first.
unsafe impl Growable for m5d_worker_info {}

/// Makes a worker, on the direct path if the device allows it and otherwise on the fallback.
/// `flags` has bits of m5d_worker_flag.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_worker_create(
    device: Option<&m5d_device>,
    flags: u32,
    out: Option<&mut MaybeUninit<*mut m5d_worker>>,
) -> c_int {
    create(out, || {
        let mut builder = Worker::builder(&need!(device).domain);
        let [direct, verbs, no_blueflame, shared] = [
            M5D_DIRECT_PATH,
            M5D_VERBS_PATH,
            M5D_NO_BLUEFLAME,
            M5D_SHARED_DOORBELL,
        ]
        .map(|bit| bit as u32);
        check_flags(flags, direct | verbs | no_blueflame | shared, "flags")?;
        builder = match (flags & direct != 0, flags & verbs != 0) {
            (true, true) => return Err(Failure::invalid("`flags` asks for both paths")),
            (true, false) => builder.path(Path::Direct),
            (false, true) => builder.path(Path::Verbs),
            (false, false) => builder,
        };
        if flags & no_blueflame != 0 {
            builder = builder.blueflame(false);
        }
        lend(m5d_worker::new(
            builder.private_doorbell(flags & shared == 0).build()?,
        ))
    })
}

/// Gives up the handle. The worker lives on while any of its queues does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_worker_release(worker: *mut m5d_worker) -> c_int {
    // SAFETY: the header's contract.
    release(unsafe { take_back(worker) }, "worker")
}

/// Fills `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_worker_query(
    worker: Option<&m5d_worker>,
    info: *mut m5d_worker_info,
) -> c_int {
    let describe = || -> Result<m5d_worker_info> {
        let reason = need!(worker).fallback_reason.as_ref();
        Ok(m5d_worker_info {
            size: 0,
            path: reason.map_or(M5D_DIRECT_PATH, |_| M5D_VERBS_PATH) as u32,
            fallback_reason: reason.map_or(ptr::null(), |text| text.as_ptr()),
        })
    };
    // SAFETY: the header's contract.
    call(|| unsafe { write_info(info, describe) })
}
