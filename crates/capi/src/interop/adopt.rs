//! Driving the objects that a program made, and lending the engine's own.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::rc::Rc;

use mlx5_direct::interop::AdoptOptions;
use mlx5_direct::transport::Sends;
use mlx5_direct::{Device, ProtectionDomain, Registration, Worker};

use super::{CQS, QPS, SRQS};
use crate::boundary::m5d_code::M5D_E_UNSUPPORTED;
use crate::boundary::{Failure, Result, check_flags, create, handle, lend, pointer, share};
use crate::cq::m5d_cq;
use crate::device::m5d_device;
use crate::qp::{Others, m5d_qp};
use crate::region::{access_of, m5d_region};
use crate::sending::{AnySender, Sender};
use crate::srq::m5d_srq;
use crate::sys::{self, ibv_context, ibv_cq, ibv_mr, ibv_pd, ibv_qp, ibv_srq};
use crate::worker::m5d_worker;

/// The bits of m5d_qp_adopt's `flags`.
#[repr(C)]
pub enum m5d_adopt_flag {
    /// Vouches that the queue pair was made in a thread domain, all of whose queue pairs one worker
    /// drives. A lone request then goes through BlueFlame, and otherwise rings an 8-byte doorbell.
    M5D_PRIVATE_DOORBELL = 1,
}

fn opaque<T>(object: NonNull<T>) -> *mut c_void {
    object.as_ptr().cast()
}

/// The one worker of `chosen` and of the queues that are `driven`, or else a new one.
///
/// # Safety
/// `context` stays open while the result lives.
unsafe fn worker_for(
    context: *mut ibv_context,
    chosen: Option<Rc<m5d_worker>>,
    driven: impl IntoIterator<Item = Rc<m5d_cq>>,
) -> Result<Rc<m5d_worker>> {
    let mut workers = chosen
        .into_iter()
        .chain(driven.into_iter().map(|cq| cq.worker.clone()));
    let Some(first) = workers.next() else {
        // SAFETY: passed on from the caller.
        let device = unsafe { Device::adopt(context.cast::<c_void>()) }?;
        return Ok(m5d_worker::new(
            Worker::builder(&device).private_doorbell(false).build()?,
        ));
    };
    match workers.all(|other| Rc::ptr_eq(&other, &first)) {
        true => Ok(first),
        false => Err(Failure::invalid(
            "a completion or shared queue that it uses belongs to another worker; pass one worker to \
             every call that adopts these queues",
        )),
    }
}

fn driven_cq(cq: NonNull<ibv_cq>) -> Option<Rc<m5d_cq>> {
    // SAFETY: a handle leaves the table before it is freed.
    unsafe { share(CQS.find(cq)?.as_ptr()) }
}

fn driven_srq(srq: NonNull<ibv_srq>) -> Option<Rc<m5d_srq>> {
    // SAFETY: a handle leaves the table before it is freed.
    unsafe { share(SRQS.find(srq)?.as_ptr()) }
}

/// # Safety
/// As for [`Worker::adopt_completion_queue`]. If `cq` is driven, it is by `worker`.
unsafe fn adopt_cq(worker: &Rc<m5d_worker>, cq: NonNull<ibv_cq>) -> Result<Rc<m5d_cq>> {
    match driven_cq(cq) {
        Some(driven) => Ok(driven),
        // SAFETY: passed on from the caller.
        None => Ok(m5d_cq::new(
            unsafe { worker.worker.adopt_completion_queue(opaque(cq)) }?,
            worker.clone(),
        )),
    }
}

/// # Safety
/// As for [`Worker::adopt_shared_receive_queue`].
unsafe fn adopt_srq(cq: Rc<m5d_cq>, srq: NonNull<ibv_srq>) -> Result<Rc<m5d_srq>> {
    match driven_srq(srq) {
        Some(driven) if Rc::ptr_eq(&driven.cq, &cq) => Ok(driven),
        Some(_) => Err(Failure::invalid(
            "the shared receive queue completes on another completion queue",
        )),
        // SAFETY: passed on from the caller.
        None => Ok(m5d_srq::new(
            unsafe {
                cq.worker
                    .worker
                    .adopt_shared_receive_queue(opaque(srq), &cq.queue)
            }?,
            cq,
        )),
    }
}

/// # Safety
/// As for [`Worker::adopt_queue_pair`].
unsafe fn sender<T: Sends>(
    worker: &m5d_worker,
    qp: NonNull<ibv_qp>,
    options: AdoptOptions,
) -> Result<Sender<T>> {
    // SAFETY: passed on from the caller.
    Ok(Sender::new(unsafe {
        worker.worker.adopt_queue_pair(opaque(qp), options)
    }?))
}

/// Makes a device over the program's `context`, with the protection domain `pd`, which is not a parent
/// domain, or with NULL one of its own.
///
/// Adopting only borrows. The program still destroys each of its objects, after it has released the
/// handle that adopted it and all that was made from that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_device_adopt(
    context: Option<NonNull<ibv_context>>,
    pd: Option<NonNull<ibv_pd>>,
    out: Option<&mut MaybeUninit<*mut m5d_device>>,
) -> c_int {
    // SAFETY: the comment's terms are the engine's.
    create(out, || unsafe {
        let device = Device::adopt(opaque(need!(context)))?;
        let domain = pd
            .map(|pd| ProtectionDomain::adopt(&device, opaque(pd)))
            .transpose()?;
        handle(m5d_device::new(device, domain))
    })
}

/// Makes a region over one that the program registered, on the device's protection domain, with the
/// m5d_access bits `access`. Only m5d_region_export needs this: a post takes the keys as they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_region_adopt(
    device: Option<&m5d_device>,
    mr: Option<NonNull<ibv_mr>>,
    access: u32,
    out: Option<&mut MaybeUninit<*mut m5d_region>>,
) -> c_int {
    create(out, || {
        // SAFETY: the program keeps it registered, and `access_of` refuses a zero-based one.
        let registration = unsafe {
            Registration::adopt(&need!(device).domain, opaque(need!(mr)), access_of(access)?)
        }?;
        handle(m5d_region { registration })
    })
}

/// Drives an RC, UC, UD, XRC sending or raw Ethernet queue pair that the program made and has not
/// posted to, in any state, with its completion queues and its shared receive queue. The m5d_ibv_ calls
/// then serve those objects, and the native calls serve `*out`. After a refusal, verbs still does.
///
/// With a NULL `worker`, queue pairs that share a completion queue share a worker, and each other gets
/// its own. `flags` has bits of m5d_adopt_flag.
///
/// Until it is released:
/// - every queue pair on those completion queues is adopted before it is posted to;
/// - nothing posts to, polls, arms or resizes them through verbs, nor destroys them;
/// - ibv_modify_qp and rdma_cm may connect it, but only m5d_qp_reset resets it;
/// - unless scatter-to-CQE is off, the CPU may write where its receives, reads and atomics point.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_qp_adopt(
    worker: *mut m5d_worker,
    qp: Option<NonNull<ibv_qp>>,
    flags: u32,
    out: Option<&mut MaybeUninit<*mut m5d_qp>>,
) -> c_int {
    // SAFETY: the comment's terms are the engine's.
    create(out, || unsafe {
        let qp = need!(qp);
        check_flags(flags, m5d_adopt_flag::M5D_PRIVATE_DOORBELL as u32, "flags")?;
        if QPS.find(qp).is_some() {
            return Err(Failure::invalid(
                "the engine drives this queue pair already",
            ));
        }
        let (raw, options) = (
            qp.as_ptr(),
            AdoptOptions::new().private_doorbell(flags != 0),
        );
        let (sends, receives) = (NonNull::new((*raw).send_cq), NonNull::new((*raw).recv_cq));
        let srq = NonNull::new((*raw).srq);
        let of_srq = srq.and_then(driven_srq).map(|srq| srq.cq.clone());
        let driven = sends
            .into_iter()
            .chain(receives)
            .filter_map(driven_cq)
            .chain(of_srq);
        let worker = worker_for((*raw).context, share(worker), driven)?;
        let sender = match (*raw).qp_type {
            sys::IBV_QPT_RC => AnySender::Reliable(sender(&worker, qp, options)?),
            sys::IBV_QPT_UC => AnySender::Unreliable(sender(&worker, qp, options)?),
            sys::IBV_QPT_UD => AnySender::Datagram(sender(&worker, qp, options)?),
            sys::IBV_QPT_RAW_PACKET => AnySender::Ethernet(sender(&worker, qp, options)?),
            sys::IBV_QPT_XRC_SEND => AnySender::Xrc(sender(&worker, qp, options)?),
            other => {
                let message = format!(
                    "a queue pair of type {other}, such as DC or an XRC target, cannot be adopted"
                );
                return Err(Failure::new(M5D_E_UNSUPPORTED, message));
            }
        };
        // The engine has adopted these with the queue pair, so this only gives them handles.
        let send_cq = adopt_cq(
            &worker,
            sends.or(receives).ok_or(Failure::Null("qp->send_cq"))?,
        )?;
        let receive_cq = receives.map(|cq| adopt_cq(&worker, cq)).transpose()?;
        let srq = srq
            .zip(receive_cq.clone())
            .map(|(srq, cq)| adopt_srq(cq, srq))
            .transpose()?;
        m5d_qp::handle(
            sender,
            Others {
                send_cq,
                receive_cq,
                srq,
            },
        )
    })
}

/// Drives a completion queue that the program made and has not used, or gives another handle to one that
/// the engine drives. Native posts get half of its entries. `worker` is as for m5d_qp_adopt.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_cq_adopt(
    worker: *mut m5d_worker,
    cq: Option<NonNull<ibv_cq>>,
    out: Option<&mut MaybeUninit<*mut m5d_cq>>,
) -> c_int {
    // SAFETY: the terms of `m5d_qp_adopt` are the engine's.
    create(out, || unsafe {
        let cq = need!(cq);
        let worker = worker_for((*cq.as_ptr()).context, share(worker), driven_cq(cq))?;
        lend(adopt_cq(&worker, cq)?)
    })
}

/// Drives a basic shared receive queue that the program made and has not posted to, or gives another
/// handle to one that the engine drives. All its queue pairs complete their receives on `cq`. It cannot
/// be adopted twice, so keep this handle if it is posted to before, or between, its queue pairs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_srq_adopt(
    cq: *mut m5d_cq,
    srq: Option<NonNull<ibv_srq>>,
    out: Option<&mut MaybeUninit<*mut m5d_srq>>,
) -> c_int {
    // SAFETY: the terms of `m5d_qp_adopt` are the engine's.
    create(out, || unsafe {
        let cq = share(cq);
        lend(adopt_srq(need!(cq), need!(srq))?)
    })
}

/// The device's context, or NULL on failure. Like the next five, it lasts as long as the handle, is not
/// to be destroyed, and serves the calls of verbs that leave the rings alone, and the m5d_ibv_ calls.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_device_ibv_context(device: Option<&m5d_device>) -> *mut ibv_context {
    pointer(|| Ok(need!(device).device.as_raw::<c_void>().cast()))
}

/// The device's protection domain, or NULL on failure.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_device_ibv_pd(device: Option<&m5d_device>) -> *mut ibv_pd {
    pointer(|| Ok(need!(device).domain.as_raw::<c_void>().cast()))
}

/// The region as verbs has it, or NULL on failure.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_region_ibv_mr(region: Option<&m5d_region>) -> *mut ibv_mr {
    pointer(|| Ok(need!(region).registration.as_raw::<c_void>().cast()))
}

/// The completion queue as verbs has it, or NULL on failure.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_cq_ibv_cq(cq: Option<&m5d_cq>) -> *mut ibv_cq {
    pointer(|| Ok(need!(cq).object()))
}

/// The shared receive queue as verbs has it, or NULL on failure.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_srq_ibv_srq(srq: Option<&m5d_srq>) -> *mut ibv_srq {
    pointer(|| Ok(need!(srq).object()))
}

/// The queue pair as verbs has it, or NULL on failure.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_qp_ibv_qp(qp: Option<&m5d_qp>) -> *mut ibv_qp {
    pointer(|| Ok(need!(qp).object()))
}
