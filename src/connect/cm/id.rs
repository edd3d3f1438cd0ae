//! Every call into librdmacm.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};
use std::{io, slice};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::net::SocketAddrAny;

use crate::verbs::wait_readable;
use crate::{
    Error, ErrorKind, PortNumber, QpAttributes, QpNumber, QpState, QueuePair, Result, sys,
};

fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_millis().clamp(1, c_int::MAX as u128) as c_int
}

struct Channel(NonNull<sys::rdma_event_channel>);

impl Channel {
    fn new() -> Result<Self> {
        // SAFETY: the call has no conditions.
        let channel = NonNull::new(unsafe { sys::rdma_create_event_channel() }).map(Self);
        let channel = channel.ok_or_else(|| {
            let error = Error::os("opening rdma_cm", io::Error::last_os_error());
            match error.os_error() {
                Some(libc::ENODEV | libc::ENOENT | libc::ENOSYS) => error.explained(
                    ErrorKind::NoDevice,
                    "it needs a kernel RDMA device, not the soft NIC, and /dev/infiniband/rdma_cm, \
                     which `modprobe rdma_ucm` makes",
                ),
                _ => error,
            }
        })?;
        fcntl_setfl(&channel, OFlags::NONBLOCK).map_err(|cause| Error::os("fcntl", cause))?;
        Ok(channel)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: this is the last use, and no identifier is left on the channel.
        unsafe { sys::rdma_destroy_event_channel(self.0.as_ptr()) }
    }
}

/// An identifier on some channel. Destroying it rejects a request or ends a connection.
struct Owned(NonNull<sys::rdma_cm_id>);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the last use, and every event was acknowledged when it was read.
        unsafe { sys::rdma_destroy_id(self.0.as_ptr()) };
    }
}

/// A copy of an event, which has been acknowledged.
pub struct Event {
    pub kind: sys::rdma_cm_event_type,
    /// A negated `errno`, or for a rejection InfiniBand's reason.
    pub status: i32,
    pub data: Vec<u8>,
    /// How many reads the peer can serve, and wants served.
    pub reads_issued: u8,
    pub reads_served: u8,
    /// The identifier that a connection request made.
    pub request: Option<Id>,
}

/// What one end tells the other.
pub struct Offer<'a> {
    qp: QpNumber,
    shares_receives: bool,
    /// The source of the retry counts and read depths.
    settings: &'a QpAttributes,
    data: &'a [u8],
}

impl<'a> Offer<'a> {
    pub fn of(qp: &QueuePair, settings: &'a QpAttributes, data: &'a [u8]) -> Self {
        Self {
            qp: qp.number(),
            shares_receives: qp.shares_receives(),
            settings,
            data,
        }
    }

    fn to_verbs(&self) -> sys::rdma_conn_param {
        sys::rdma_conn_param {
            private_data: self.data.as_ptr().cast(),
            private_data_len: self.data.len().min(u8::MAX.into()) as u8,
            responder_resources: self.settings.reads_served.unwrap_or(0),
            initiator_depth: self.settings.reads_issued.unwrap_or(0),
            flow_control: 0,
            retry_count: self.settings.retries.unwrap_or(0),
            rnr_retry_count: self.settings.rnr_retries.unwrap_or(0),
            srq: self.shares_receives.into(),
            qp_num: self.qp.get(),
        }
    }
}

/// An identifier with a channel to itself, so that nobody else takes its events.
pub struct Id {
    // Dropped before its channel.
    id: Owned,
    channel: Channel,
}

// SAFETY: librdmacm ties neither an identifier nor a channel to a thread.
unsafe impl Send for Id {}
// SAFETY: every call that writes to the identifier borrows it mutably.
unsafe impl Sync for Id {}

impl Id {
    pub fn new() -> Result<Self> {
        let (channel, mut id) = (Channel::new()?, ptr::null_mut());
        // SAFETY: the channel is live, and outlives the identifier.
        let code = unsafe {
            sys::rdma_create_id(
                channel.0.as_ptr(),
                &mut id,
                ptr::null_mut(),
                sys::RDMA_PS_TCP,
            )
        };
        check(code).map_err(|cause| Error::os("rdma_create_id", cause))?;
        let id = Owned(NonNull::new(id).expect("rdma_create_id gives an identifier"));
        Ok(Self { id, channel })
    }

    fn as_ptr(&self) -> *mut sys::rdma_cm_id {
        self.id.0.as_ptr()
    }

    pub fn listen(&mut self, address: SocketAddr) -> io::Result<()> {
        let mut address = SocketAddrAny::from(address);
        // SAFETY: the identifier is live, and the address is whole for its family.
        check(unsafe { sys::rdma_bind_addr(self.as_ptr(), address.as_mut_ptr().cast()) })?;
        // SAFETY: the identifier is live. A backlog of zero is the system's largest.
        check(unsafe { sys::rdma_listen(self.as_ptr(), 0) })
    }

    pub fn resolve_address(&mut self, peer: SocketAddr, timeout: Duration) -> io::Result<()> {
        let (mut peer, timeout) = (SocketAddrAny::from(peer), milliseconds(timeout));
        // SAFETY: the identifier is live, and the address is whole for its family.
        check(unsafe {
            sys::rdma_resolve_addr(
                self.as_ptr(),
                ptr::null_mut(),
                peer.as_mut_ptr().cast(),
                timeout,
            )
        })
    }

    pub fn resolve_route(&mut self, mut traffic_class: u8, timeout: Duration) -> io::Result<()> {
        // Zero is left unset, so that the administrator's default for the port applies.
        if traffic_class != 0 {
            let (level, name) = (
                sys::RDMA_OPTION_ID as c_int,
                sys::RDMA_OPTION_ID_TOS as c_int,
            );
            let value = (&raw mut traffic_class).cast();
            // SAFETY: the identifier is live, and this option is one byte.
            check(unsafe { sys::rdma_set_option(self.as_ptr(), level, name, value, 1) })?;
        }
        // SAFETY: the identifier is live.
        check(unsafe { sys::rdma_resolve_route(self.as_ptr(), milliseconds(timeout)) })
    }

    /// Its device and port, once it has them. The verbs context is librdmacm's own, not the engine's.
    pub fn device(&self) -> Result<(String, PortNumber)> {
        // SAFETY: the identifier is live, and keeps its context and that its device.
        let (device, port) = unsafe {
            let id = &*self.as_ptr();
            (id.verbs.as_ref().map(|verbs| &*verbs.device), id.port_num)
        };
        let device =
            device.ok_or_else(|| Error::new(ErrorKind::NoDevice, "rdma_cm named no device"))?;
        // SAFETY: libibverbs ends the name with a zero.
        let name = unsafe { CStr::from_ptr(device.name.as_ptr()) }.to_string_lossy();
        if device.transport_type != sys::IBV_TRANSPORT_IB {
            let message = format!("{name} is neither an InfiniBand nor a RoCE device");
            return Err(Error::unsupported(message));
        }
        Ok((name.into_owned(), PortNumber::new(port)))
    }

    /// The local address and the peer's, as far as they are known.
    pub fn addresses(&self) -> [Option<SocketAddr>; 2] {
        // SAFETY: the identifier is live.
        let both = unsafe { &(*self.as_ptr()).route.addr };
        let storage = [
            (&raw const both.__bindgen_anon_1).cast(),
            (&raw const both.__bindgen_anon_2).cast(),
        ];
        storage.map(|storage| {
            // SAFETY: each is a `sockaddr_storage`, which librdmacm allocated zeroed.
            let any = unsafe { SocketAddrAny::read(storage, size_of::<libc::sockaddr_in6>() as _) };
            any.try_into().ok()
        })
    }

    /// The attributes that the kernel would give a queue pair for the move to `state`.
    pub fn attributes(&mut self, state: QpState) -> io::Result<QpAttributes> {
        let (mut raw, mut mask) = (sys::ibv_qp_attr::default(), 0);
        raw.qp_state = state as u32;
        // SAFETY: the identifier is live, and both places are valid for the answer.
        check(unsafe { sys::rdma_init_qp_attr(self.as_ptr(), &mut raw, &mut mask) })?;
        Ok(QpAttributes::from_verbs(&raw))
    }

    pub fn connect(&mut self, offer: &Offer<'_>) -> io::Result<()> {
        // SAFETY: the identifier is live and has a device, as `resolve_route` has succeeded.
        check(unsafe { sys::rdma_connect(self.as_ptr(), &mut offer.to_verbs()) })
    }

    pub fn accept(&mut self, offer: &Offer<'_>) -> io::Result<()> {
        // SAFETY: the identifier is live and has a device, as it came with a request.
        check(unsafe { sys::rdma_accept(self.as_ptr(), &mut offer.to_verbs()) })
    }

    pub fn reject(&mut self, data: &[u8]) -> io::Result<()> {
        let len = data.len().min(u8::MAX.into()) as u8;
        // SAFETY: the identifier is live, and `data` has at least `len` bytes.
        check(unsafe { sys::rdma_reject(self.as_ptr(), data.as_ptr().cast(), len) })
    }

    pub fn establish(&mut self) -> io::Result<()> {
        // SAFETY: the identifier is live.
        check(unsafe { sys::rdma_establish(self.as_ptr()) })
    }

    pub fn disconnect(&mut self) -> io::Result<()> {
        // SAFETY: the identifier is live.
        check(unsafe { sys::rdma_disconnect(self.as_ptr()) })
    }

    /// The next event, or `None` once `deadline` has passed. It looks at least once.
    pub fn next_event(&mut self, deadline: Option<Instant>) -> Result<Option<Event>> {
        loop {
            let mut raw = ptr::null_mut();
            // SAFETY: the channel is live, and does not block.
            match check(unsafe { sys::rdma_get_cm_event(self.channel.0.as_ptr(), &mut raw) }) {
                // SAFETY: the event has just been read.
                Ok(()) => match unsafe { take(raw) }? {
                    event if event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                        let message = "the RDMA device was removed";
                        return Err(Error::new(ErrorKind::NoDevice, message));
                    }
                    // It concerns only those who fail over between bonded interfaces.
                    event if event.kind == sys::RDMA_CM_EVENT_ADDR_CHANGE => {}
                    event => return Ok(Some(event)),
                },
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => {
                    return Err(Error::os("rdma_get_cm_event", cause));
                }
                Err(_) if wait_readable(self.as_fd(), deadline)? => {}
                Err(_) => return Ok(None),
            }
        }
    }
}

/// Copies and acknowledges the event, and moves a request's new identifier to a channel of its own.
///
/// # Safety
/// `raw` came from `rdma_get_cm_event` on a live channel, and is not yet acknowledged.
unsafe fn take(raw: *mut sys::rdma_cm_event) -> Result<Event> {
    // SAFETY: the event is live until it is acknowledged. Reliable connections fill in `conn`,
    // other events leave it zero, and its data has the length that it states.
    let (mut event, id) = unsafe {
        let (source, offer) = (&*raw, (*raw).param.conn);
        let data = match offer.private_data.is_null() {
            true => &[],
            false => {
                slice::from_raw_parts(offer.private_data.cast(), offer.private_data_len.into())
            }
        };
        let event = Event {
            kind: source.event,
            status: source.status,
            data: data.to_vec(),
            reads_issued: offer.initiator_depth,
            reads_served: offer.responder_resources,
            request: None,
        };
        let id = NonNull::new(source.id);
        sys::rdma_ack_cm_event(raw);
        (event, id)
    };
    if let (sys::RDMA_CM_EVENT_CONNECT_REQUEST, Some(id)) = (event.kind, id) {
        let (id, channel) = (Owned(id), Channel::new()?);
        // SAFETY: both are live, and no event of the new identifier has been read.
        check(unsafe { sys::rdma_migrate_id(id.0.as_ptr(), channel.0.as_ptr()) })
            .map_err(|cause| Error::os("rdma_migrate_id", cause))?;
        event.request = Some(Id { id, channel });
    }
    Ok(event)
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
