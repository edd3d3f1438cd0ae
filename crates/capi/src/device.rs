//! Devices, their clocks and their events.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use mlx5_direct::{Clock, Device, Event, PortNumber, ProtectionDomain, QpNumber, Timestamp};

use crate::boundary::{
    Growable, Result, call, copy_out, count, create, handle, release, text, write_info,
};
use crate::sys;

/// A time-out that never passes.
pub const M5D_FOREVER: u64 = 0xffff_ffff_ffff_ffffu64;

/// An open RDMA device with one protection domain. Any thread may use it.
pub struct m5d_device {
    pub(crate) device: Device,
    pub(crate) domain: ProtectionDomain,
    clock: mlx5_direct::Result<Clock>,
}

impl m5d_device {
    /// Without a `domain` it has the device's own.
    pub(crate) fn new(device: Device, domain: Option<ProtectionDomain>) -> Self {
        Self {
            domain: domain.unwrap_or_else(|| device.as_ref().clone()),
            clock: device.clock(),
            device,
        }
    }

    fn clock(&self) -> Result<&Clock> {
        self.clock.as_ref().map_err(|error| error.clone().into())
    }
}

/// The bits of m5d_device_info's `features`.
#[repr(C)]
pub enum m5d_feature {
    /// libmlx5 drives it, which the direct path needs.
    M5D_HAS_MLX5 = 1,
    /// It has fetch-add and compare-swap.
    M5D_HAS_ATOMICS = 2,
    /// It takes M5D_ACCESS_ON_DEMAND.
    M5D_HAS_ON_DEMAND_PAGING = 4,
    /// It can stamp completions and frames.
    M5D_HAS_CLOCK = 8,
    /// m5d_device_nanoseconds gives the time of its PTP clock, and not the time since it started.
    M5D_HAS_WALL_CLOCK = 16,
}

/// What a device is and can do. It grows.
#[repr(C)]
pub struct m5d_device_info {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// Bits of m5d_feature.
    pub features: u32,
    /// The kernel's name for it, such as "mlx5_0".
    pub name: [c_char; 64],
    /// The NUMA node that it hangs off, or -1.
    pub numa_node: i32,
    /// How many ports it has. They count from 1.
    pub port_count: u32,
    /// The most requests in one send or receive queue.
    pub max_queue_depth: u32,
    /// The most pieces in one list.
    pub max_pieces: u32,
    /// The most entries in one completion queue.
    pub max_completions: u32,
}

/// Something that happened on a device outside any request. It grows.
#[repr(C)]
pub struct m5d_event {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// An `enum ibv_event_type`, such as IBV_EVENT_PORT_ERR.
    pub kind: u32,
    /// The port that it is about, or 0.
    pub port: u32,
    /// The queue pair that it is about, or 0.
    pub qp_number: u32,
}

// SAFETY: both are `repr(C)` integers without gaps, the size first.
unsafe impl Growable for m5d_device_info {}
// SAFETY: as above.
unsafe impl Growable for m5d_event {}

/// `name`, cut to leave room for its final zero.
pub(crate) fn name_field<const N: usize>(name: &str) -> [c_char; N] {
    let mut bytes = name.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

/// A limit as a field of 32 bits.
pub(crate) fn saturated(limit: usize) -> u32 {
    u32::try_from(limit).unwrap_or(u32::MAX)
}

impl From<Event> for m5d_event {
    fn from(event: Event) -> Self {
        let plain = |kind: sys::ibv_event_type| Self {
            size: 0,
            kind,
            port: 0,
            qp_number: 0,
        };
        let of_qp = |kind: sys::ibv_event_type, qp: QpNumber| Self {
            qp_number: qp.get(),
            ..plain(kind)
        };
        let of_port = |kind: sys::ibv_event_type, port: PortNumber| Self {
            port: port.get().into(),
            ..plain(kind)
        };
        match event {
            Event::CqError(_) => plain(sys::IBV_EVENT_CQ_ERR),
            Event::QpFatal(qp) => of_qp(sys::IBV_EVENT_QP_FATAL, qp),
            Event::QpRequestError(qp) => of_qp(sys::IBV_EVENT_QP_REQ_ERR, qp),
            Event::QpAccessError(qp) => of_qp(sys::IBV_EVENT_QP_ACCESS_ERR, qp),
            Event::Established(qp) => of_qp(sys::IBV_EVENT_COMM_EST, qp),
            Event::SendQueueDrained(qp) => of_qp(sys::IBV_EVENT_SQ_DRAINED, qp),
            Event::PathMigrated(qp) => of_qp(sys::IBV_EVENT_PATH_MIG, qp),
            Event::PathMigrationFailed(qp) => of_qp(sys::IBV_EVENT_PATH_MIG_ERR, qp),
            Event::LastReceiveReached(qp) => of_qp(sys::IBV_EVENT_QP_LAST_WQE_REACHED, qp),
            Event::SrqError(_) => plain(sys::IBV_EVENT_SRQ_ERR),
            Event::SrqLimitReached(_) => plain(sys::IBV_EVENT_SRQ_LIMIT_REACHED),
            Event::PortActive(port) => of_port(sys::IBV_EVENT_PORT_ACTIVE, port),
            Event::PortDown(port) => of_port(sys::IBV_EVENT_PORT_ERR, port),
            Event::LidChanged(port) => of_port(sys::IBV_EVENT_LID_CHANGE, port),
            Event::PKeyChanged(port) => of_port(sys::IBV_EVENT_PKEY_CHANGE, port),
            Event::GidChanged(port) => of_port(sys::IBV_EVENT_GID_CHANGE, port),
            Event::ManagerChanged(port) => of_port(sys::IBV_EVENT_SM_CHANGE, port),
            Event::Reregister(port) => of_port(sys::IBV_EVENT_CLIENT_REREGISTER, port),
            Event::DeviceFatal => plain(sys::IBV_EVENT_DEVICE_FATAL),
            Event::Unknown(kind) => plain(kind),
            _ => plain(sys::ibv_event_type::MAX),
        }
    }
}

/// Writes the name of the host's RDMA device number `index`, from 0, into `buffer`. Returns 1, or 0
/// past the last device, or a code. 64 bytes are enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_device_list(
    index: u32,
    buffer: *mut c_char,
    capacity: usize,
) -> c_int {
    count(|| {
        // SAFETY: the header's contract.
        let copy = |bytes: &[u8]| unsafe { copy_out(bytes, buffer.cast(), capacity) };
        copy(b"\0")?;
        match Device::list()?.get(index as usize) {
            Some(name) => copy(format!("{name}\0").as_bytes()).map(|_| 1),
            None => Ok(0),
        }
    })
}

/// Opens the device called `name`. With NULL, it opens the first that has an active port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_device_open(
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut m5d_device>>,
) -> c_int {
    create(out, || {
        let device = match name.is_null() {
            true => Device::open_first()?,
            // SAFETY: the header's contract.
            false => Device::open(unsafe { text(name, "name") }?)?,
        };
        handle(m5d_device::new(device, None))
    })
}

/// Gives up the handle. The device stays open while anything that was made from it lives.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_device_release(device: Option<Box<m5d_device>>) -> c_int {
    release(device, "device")
}

/// Fills `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_device_query(
    device: Option<&m5d_device>,
    info: *mut m5d_device_info,
) -> c_int {
    use m5d_feature::*;
    let describe = || -> Result<m5d_device_info> {
        let device = need!(device);
        let (facts, clock) = (device.device.info(), device.clock.as_ref());
        let features = [
            (M5D_HAS_MLX5, facts.is_mlx5),
            (M5D_HAS_ATOMICS, facts.has_atomics),
            (M5D_HAS_ON_DEMAND_PAGING, facts.has_on_demand_paging),
            (M5D_HAS_CLOCK, clock.is_ok()),
            (M5D_HAS_WALL_CLOCK, clock.is_ok_and(Clock::is_wall_clock)),
        ];
        Ok(m5d_device_info {
            size: 0,
            features: features
                .map(|(bit, has)| bit as u32 * u32::from(has))
                .iter()
                .sum(),
            name: name_field(&facts.name),
            numa_node: facts.numa_node.map_or(-1, |node| node as i32),
            port_count: facts.port_count.into(),
            max_queue_depth: saturated(facts.max_queue_depth),
            max_pieces: saturated(facts.max_pieces),
            max_completions: saturated(facts.max_completions),
        })
    };
    // SAFETY: the header's contract.
    call(|| unsafe { write_info(info, describe) })
}

/// Reads the device's clock, in the units of a completion's timestamp.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_device_now(
    device: Option<&m5d_device>,
    timestamp: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    call(|| {
        need!(timestamp).write(need!(device).clock()?.now()?.cycles());
        Ok(())
    })
}

/// Converts a timestamp, with no system call. The counter wraps, so do it within seconds.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_device_nanoseconds(
    device: Option<&m5d_device>,
    timestamp: u64,
    nanoseconds: Option<&mut MaybeUninit<u64>>,
) -> c_int {
    call(|| {
        need!(nanoseconds).write(
            need!(device)
                .clock()?
                .nanoseconds(Timestamp::new(timestamp)),
        );
        Ok(())
    })
}

/// Takes the next asynchronous event, which needs no acknowledgement. Returns 1, or 0 once
/// `timeout_ns` has passed, or a code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_device_next_event(
    device: Option<&m5d_device>,
    timeout_ns: u64,
    info: *mut m5d_event,
) -> c_int {
    count(|| {
        let mut came = false;
        let next = || -> Result<m5d_event> {
            let event = need!(device)
                .device
                .next_event(Duration::from_nanos(timeout_ns))?;
            came = event.is_some();
            Ok(event.unwrap_or(Event::Unknown(u32::MAX)).into())
        };
        // SAFETY: the header's contract.
        unsafe { write_info(info, next) }?;
        Ok(came.into())
    })
}

/// Returns a descriptor that is readable while there is an event, or a code. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_device_event_fd(device: Option<&m5d_device>) -> c_int {
    count(|| Ok(need!(device).device.event_fd().as_raw_fd()))
}
