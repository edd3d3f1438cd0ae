//! Network interfaces.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use mlx5_direct::PortNumber;
use mlx5_direct::packet::Interface;

use crate::boundary::{Growable, Result, call, create, handle, narrow, release, text, write_info};
use crate::device::{m5d_device, name_field, saturated};

/// An Ethernet port of an RDMA device, with the kernel's interface on it as it was when opened. Any
/// thread may use it.
pub struct m5d_interface {
    pub(crate) interface: Interface,
}

/// What an interface is. It grows.
#[repr(C)]
pub struct m5d_interface_info {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// The kernel's name for it.
    pub name: [c_char; 16],
    /// The longest IP packet that it carries.
    pub mtu: u32,
    /// Its first IPv4 address in network order, or zeros.
    pub ipv4: [u8; 4],
    /// Its MAC address.
    pub mac: [u8; 6],
    /// Its port on its device.
    pub port: u16,
}

// SAFETY: it is `repr(C)` integers without gaps, the size first.
unsafe impl Growable for m5d_interface_info {}

/// Opens an interface by its name ("eth0"), by one of its IP addresses, or by its RDMA device
/// ("mlx5_0", or with a port "mlx5_0:2"). Make its workers and regions on m5d_interface_device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_interface_open(
    name: *const c_char,
    out: Option<&mut MaybeUninit<*mut m5d_interface>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let interface = Interface::open(unsafe { text(name, "name") }?)?;
        handle(m5d_interface { interface })
    })
}

/// The interface on a `port` of a device that is already open.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_interface_on_port(
    device: Option<&m5d_device>,
    port: u32,
    out: Option<&mut MaybeUninit<*mut m5d_interface>>,
) -> c_int {
    create(out, || {
        let interface = Interface::on_port(
            &need!(device).device,
            PortNumber::new(narrow(port, "port")?),
        )?;
        handle(m5d_interface { interface })
    })
}

/// Gives a new handle to the interface's device.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_interface_device(
    interface: Option<&m5d_interface>,
    out: Option<&mut MaybeUninit<*mut m5d_device>>,
) -> c_int {
    create(out, || {
        handle(m5d_device::new(
            need!(interface).interface.device().clone(),
            None,
        ))
    })
}

/// Fills `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_interface_query(
    interface: Option<&m5d_interface>,
    info: *mut m5d_interface_info,
) -> c_int {
    let describe = || -> Result<m5d_interface_info> {
        let interface = &need!(interface).interface;
        Ok(m5d_interface_info {
            size: 0,
            name: name_field(interface.name()),
            mtu: saturated(interface.mtu()),
            ipv4: interface.ipv4().map_or([0; 4], |address| address.octets()),
            mac: interface.mac().get(),
            port: interface.port().get().into(),
        })
    };
    // SAFETY: the header's contract.
    call(|| unsafe { write_info(info, describe) })
}

/// Gives up the handle. What was made from it carries on.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_interface_release(interface: Option<Box<m5d_interface>>) -> c_int {
    release(interface, "interface")
}
