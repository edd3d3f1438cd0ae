//! Queue pairs: their life and their state. Posting is in `sending` and `receive`.

mod options;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use mlx5_direct::{Endpoint, QpAttributes, QpState};

use self::options::m5d_transport::*;
pub(crate) use self::options::{Others, given, m5d_qp_options, with};
use crate::boundary::{
    Growable, Result, array, call, copy_out, count, create, read_options, release, share,
    write_info,
};
use crate::completion::m5d_completion;
use crate::cq::m5d_cq;
use crate::device::saturated;
use crate::interop::QPS;
use crate::sending::{AnySender, on_any, wrong_transport};
use crate::sys::ibv_qp;

/// The length of what m5d_qp_endpoint writes.
pub const M5D_ENDPOINT_BYTES: usize = 48;
const _: () = assert!(M5D_ENDPOINT_BYTES == Endpoint::BYTES);

/// A send queue and a receive queue.
pub struct m5d_qp {
    pub(crate) sender: AnySender,
    _others: Others,
}

impl m5d_qp {
    pub(crate) fn handle(sender: AnySender, others: Others) -> Result<*mut Self> {
        let qp = Box::new(Self {
            sender,
            _others: others,
        });
        let (object, handle) = (qp.object(), NonNull::from(Box::leak(qp)));
        QPS.insert(object, handle);
        Ok(handle.as_ptr())
    }

    pub(crate) fn object(&self) -> *mut ibv_qp {
        on_any!(&self.sender, |sender| sender.qp().as_raw::<c_void>().cast())
    }
}

impl Drop for m5d_qp {
    fn drop(&mut self) {
        QPS.remove(self.object());
    }
}

/// What a queue pair is, and what it takes. It grows.
#[repr(C)]
pub struct m5d_qp_info {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// An m5d_transport.
    pub transport: u32,
    /// Its number, which its completions and events carry.
    pub number: u32,
    /// An `enum ibv_qp_state`, as the device has it now.
    pub state: u32,
    /// The most bytes that one request carries inline.
    pub max_inline: u32,
    /// The most pieces in one list of a send, write or read.
    pub max_gather: u32,
    /// The most pieces in one receive; 0 if it takes none.
    pub max_scatter: u32,
    /// The most bytes in one message: the port's limit, a datagram's MTU, or the longest frame.
    pub max_message: u32,
}

// SAFETY: it is `repr(C)` integers without gaps, the size first.
unsafe impl Growable for m5d_qp_info {}

fn verbs_state(state: QpState) -> u32 {
    use crate::sys::*;
    match state {
        QpState::Reset => IBV_QPS_RESET,
        QpState::Init => IBV_QPS_INIT,
        QpState::ReadyToReceive => IBV_QPS_RTR,
        QpState::ReadyToSend => IBV_QPS_RTS,
        QpState::Drained => IBV_QPS_SQD,
        QpState::SendError => IBV_QPS_SQE,
        _ => IBV_QPS_ERR,
    }
}

/// # Safety
/// `bytes` is null, or has `length` of them.
pub(crate) unsafe fn endpoint_in(bytes: *const c_void, length: usize) -> Result<Endpoint> {
    // SAFETY: passed on from the caller.
    Ok(Endpoint::from_bytes(unsafe {
        array(bytes.cast(), length, "endpoint")
    }?)?)
}

/// Makes a queue pair of the worker of `cq`, on which it completes. `options` may be NULL. A
/// connected transport takes receives at once, and sends once it has connected; the others are ready.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_qp_create(
    cq: *mut m5d_cq,
    options: *const m5d_qp_options,
    out: Option<&mut MaybeUninit<*mut m5d_qp>>,
) -> c_int {
    // SAFETY: the header's contract.
    create(out, || unsafe {
        let cq = share(cq);
        let cq = need!(cq);
        read_options(options, "options")?.create(cq)
    })
}

/// Ends whatever is under way, with no completions, and destroys the queue pair. One that was adopted
/// is only reset, and is then the program's to destroy.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_qp_release(qp: Option<Box<m5d_qp>>) -> c_int {
    release(qp, "qp")
}

/// Fills `info`. It makes a system call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_qp_query(qp: Option<&m5d_qp>, info: *mut m5d_qp_info) -> c_int {
    let describe = || -> Result<m5d_qp_info> {
        let any = &need!(qp).sender;
        let (transport, max_scatter) = match any {
            AnySender::Reliable(sender) => (M5D_RELIABLE, sender.qp().max_scatter()),
            AnySender::Unreliable(sender) => (M5D_UNRELIABLE, sender.qp().max_scatter()),
            AnySender::Datagram(sender) => (M5D_DATAGRAM, sender.qp().max_scatter()),
            AnySender::Ethernet(_) => (M5D_ETHERNET, 0),
            AnySender::Xrc(_) => (M5D_XRC_SENDER, 0),
        };
        Ok(on_any!(any, |sender| m5d_qp_info {
            size: 0,
            transport: transport as u32,
            number: sender.qp().number().get(),
            state: verbs_state(sender.qp().state()?),
            max_inline: saturated(sender.qp().max_inline()),
            max_gather: saturated(sender.qp().max_gather()),
            max_scatter: saturated(max_scatter),
            max_message: saturated(sender.qp().max_message()),
        }))
    };
    // SAFETY: the header's contract.
    call(|| unsafe { write_info(info, describe) })
}

/// Writes what a peer needs to reach the queue pair, in a form that every later release reads.
/// Returns its length, which is M5D_ENDPOINT_BYTES, or a code. It changes with each reset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_qp_endpoint(
    qp: Option<&m5d_qp>,
    buffer: *mut c_void,
    capacity: usize,
) -> c_int {
    count(|| {
        let endpoint = on_any!(&need!(qp).sender, |sender| sender.qp().endpoint());
        // SAFETY: the header's contract.
        unsafe { copy_out(&endpoint.to_bytes(), buffer, capacity) }
    })
}

/// Connects to what the peer's m5d_qp_endpoint wrote, working out the address, the MTU and the
/// timers. The peer must have connected too before anything is sent to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_qp_connect(
    qp: Option<&mut m5d_qp>,
    endpoint: *const c_void,
    length: usize,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (qp, peer) = (need!(qp), unsafe { endpoint_in(endpoint, length) }?);
        match &mut qp.sender {
            AnySender::Reliable(sender) => Ok(sender.settled().connect(&peer)?),
            AnySender::Unreliable(sender) => Ok(sender.settled().connect(&peer)?),
            _ => Err(wrong_transport()),
        }
    })
}

/// Moves the queue pair to the error state, so that all that is under way completes as flushed.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_qp_fail(qp: Option<&mut m5d_qp>) -> c_int {
    let mut change = QpAttributes::default();
    change.state = Some(QpState::Error);
    call(|| {
        Ok(on_any!(&mut need!(qp).sender, |sender| sender
            .settled()
            .modify(&change))?)
    })
}

/// Ends whatever is under way, and makes the queue pair as good as new: the way back from a failure.
/// To connect again, both ends reset and swap their new endpoints.
///
/// Afterwards it calls `each`, unless that is NULL, with `context` and every request that had not been
/// polled, finished or flushed. `each` may call the library, and must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_qp_reset(
    qp: *mut m5d_qp,
    each: Option<unsafe extern "C" fn(completion: *const m5d_completion, context: *mut c_void)>,
    context: *mut c_void,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract. The reference has ended before `each` can use the handle.
        let qp = unsafe { qp.as_mut() };
        let unpolled = on_any!(&mut need!(qp).sender, |sender| sender.abandoned().reset())?;
        if let Some(each) = each {
            for outcome in unpolled {
                // SAFETY: the caller's function, with the caller's context.
                unsafe {
                    each(
                        m5d_completion::write(&mut MaybeUninit::uninit(), outcome),
                        context,
                    )
                };
            }
        }
        Ok(())
    })
}
