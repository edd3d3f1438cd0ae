//! The TCP link that carries addresses before the RDMA traffic starts.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::time::Duration;

use mlx5_direct::{SetupLink, SetupListener};

use crate::boundary::{array, call, copy_out, count, create, handle, release, text};
use crate::qp::m5d_qp;
use crate::sending::{AnySender, wrong_transport};

/// The most bytes in one message of an m5d_link.
pub const M5D_LINK_MAX_MESSAGE: usize = 65536;
const _: () = assert!(M5D_LINK_MAX_MESSAGE == SetupLink::MAX_MESSAGE);

/// Waits for peers to open an m5d_link.
pub struct m5d_listener {
    listener: SetupListener,
}

/// A TCP connection for swapping endpoints, regions and other small messages. Its peer may be a Rust
/// SetupLink. It is neither encrypted nor authenticated, so use it on a network that you trust.
pub struct m5d_link {
    link: SetupLink,
    /// A message that the caller had no room for.
    waiting: Option<Vec<u8>>,
}

impl m5d_link {
    fn new(link: SetupLink) -> Self {
        Self {
            link,
            waiting: None,
        }
    }
}

/// Listens on `address`, which is "HOST:PORT". With port 0 the system picks one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_listener_bind(
    address: *const c_char,
    out: Option<&mut MaybeUninit<*mut m5d_listener>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let listener = SetupListener::bind(unsafe { text(address, "address") }?.trim())?;
        handle(m5d_listener { listener })
    })
}

/// Returns the TCP port that it listens on, or a code.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_listener_port(listener: Option<&m5d_listener>) -> c_int {
    count(|| Ok(need!(listener).listener.address().port().into()))
}

/// Waits up to `timeout_ns` for a peer. The link starts with the same time-out, up to a minute.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_listener_accept(
    listener: Option<&m5d_listener>,
    timeout_ns: u64,
    out: Option<&mut MaybeUninit<*mut m5d_link>>,
) -> c_int {
    let timeout = Duration::from_nanos(timeout_ns);
    create(out, || {
        handle(m5d_link::new(need!(listener).listener.accept(timeout)?))
    })
}

/// Stops listening. Its links stay open.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_listener_release(listener: Option<Box<m5d_listener>>) -> c_int {
    release(listener, "listener")
}

/// Connects to the listener at `address`, which is "HOST:PORT", and keeps trying for `timeout_ns`
/// while there is none. The link starts with the same time-out, up to a minute.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_link_connect(
    address: *const c_char,
    timeout_ns: u64,
    out: Option<&mut MaybeUninit<*mut m5d_link>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let address = unsafe { text(address, "address") }?.trim();
        handle(m5d_link::new(SetupLink::connect(
            address,
            Duration::from_nanos(timeout_ns),
        )?))
    })
}

/// Sets how long each later call may wait for the peer.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_link_set_timeout(link: Option<&mut m5d_link>, timeout_ns: u64) -> c_int {
    call(|| {
        need!(link)
            .link
            .set_timeout(Duration::from_nanos(timeout_ns));
        Ok(())
    })
}

/// Swaps endpoints and connects `qp`. Both sides call it; when it returns, both can send.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_link_connect_qp(
    link: Option<&mut m5d_link>,
    qp: Option<&mut m5d_qp>,
) -> c_int {
    call(|| {
        let link = &mut need!(link).link;
        match &mut need!(qp).sender {
            AnySender::Reliable(sender) => Ok(link.connect_queue_pair(sender.settled())?),
            AnySender::Unreliable(sender) => Ok(link.connect_queue_pair(sender.settled())?),
            _ => Err(wrong_transport()),
        }
    })
}

/// Sends one message of up to M5D_LINK_MAX_MESSAGE bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_link_send(
    link: Option<&mut m5d_link>,
    data: *const c_void,
    length: usize,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let message = unsafe { array(data.cast(), length, "data") }?;
        Ok(need!(link).link.send(message)?)
    })
}

/// Waits for one message. Returns its length, or a code. After M5D_E_LIMIT the message is kept for a
/// call with more room; after any other failure the link is of no further use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_link_receive(
    link: Option<&mut m5d_link>,
    buffer: Option<NonNull<c_void>>,
    capacity: usize,
) -> c_int {
    count(|| {
        let (link, buffer) = (need!(link), need!(buffer));
        let message = link
            .waiting
            .take()
            .map_or_else(|| link.link.receive(), Ok)?;
        // SAFETY: the header's contract.
        let copied = unsafe { copy_out(&message, buffer.as_ptr(), capacity) };
        copied.inspect_err(|_| link.waiting = Some(message))
    })
}

/// Waits until the peer has called this too.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_link_barrier(link: Option<&mut m5d_link>) -> c_int {
    call(|| Ok(need!(link).link.barrier()?))
}

/// Hangs up.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_link_release(link: Option<Box<m5d_link>>) -> c_int {
    release(link, "link")
}
