//! UDP: finding the datagram in a frame, and sending with headers that are built once.

use std::ffi::{c_char, c_int, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::ptr::NonNull;
use std::slice;
use std::str::FromStr;

use mlx5_direct::packet::{Interface, MacAddress, UdpDatagram, UdpRoute, next_hop_mac};

use super::m5d_interface;
use crate::boundary::m5d_code::M5D_E_ADDRESS;
use crate::boundary::{
    Failure, Growable, Result, array, call, count, create, handle, narrow, read_options, release,
    text,
};
use crate::qp::{given, m5d_qp, with};
use crate::sending::{AnySender, wrong_transport};

/// The Ethernet, IPv4 and UDP headers from a local port to a destination. Any thread may use it.
pub struct m5d_udp_route {
    route: UdpRoute,
}

/// The options of a route. It grows.
#[repr(C)]
pub struct m5d_udp_route_options {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// How many routers a datagram may pass; 64 by default.
    pub hop_limit: u32,
    /// The IPv4 address to send from, as text; by default the interface's.
    pub source_address: *const c_char,
    /// The next hop's MAC address, as text. By default the kernel's tables give it, which can take an
    /// empty datagram to that hop and up to three seconds.
    pub next_hop: *const c_char,
    /// The byte that holds DSCP and ECN.
    pub traffic_class: u32,
    /// The VLAN id, up to 4,094. Frames are tagged only if this or the next is not 0.
    pub vlan: u16,
    /// The VLAN priority, up to 7.
    pub vlan_priority: u16,
}

// SAFETY: it is `repr(C)` integers and pointers without gaps, the size first.
unsafe impl Growable for m5d_udp_route_options {}

/// A UDP datagram inside a frame. Its size never changes.
#[repr(C)]
pub struct m5d_udp_datagram {
    /// What it carries, inside the frame.
    pub payload: *const u8,
    /// The payload's size in bytes.
    pub length: u32,
    /// The sender's port, in host order.
    pub source_port: u16,
    /// The destination's port, in host order.
    pub destination_port: u16,
    /// The sender's IPv6 address. An IPv4 one is mapped: it is the last four bytes.
    pub source_address: [u8; 16],
    /// The destination's address, likewise.
    pub destination_address: [u8; 16],
}

/// # Safety
/// `start` is null, or a string.
unsafe fn parsed<T: FromStr<Err: Display>>(
    start: *const c_char,
    name: &'static str,
    example: &str,
) -> Result<T> {
    // SAFETY: passed on from the caller.
    let text = unsafe { text(start, name) }?;
    text.trim().parse().map_err(|cause| {
        Failure::invalid(format!(
            "`{name}` has {text:?} where it needs the like of {example:?}: {cause}"
        ))
    })
}

/// # Safety
/// `start` is null, or a string.
pub(super) unsafe fn socket_address<T: FromStr<Err: Display>>(
    start: *const c_char,
    name: &'static str,
) -> Result<T> {
    // SAFETY: passed on from the caller.
    unsafe { parsed(start, name, "239.1.1.1:5000") }
}

impl m5d_udp_route_options {
    /// # Safety
    /// Its pointers are null, or strings.
    unsafe fn route(
        &self,
        interface: &Interface,
        source_port: u16,
        destination: SocketAddrV4,
    ) -> Result<UdpRoute> {
        // SAFETY: passed on from the caller.
        let (source, next_hop): (_, MacAddress) = unsafe {
            let source = match self.source_address.is_null() {
                false => parsed(self.source_address, "source_address", "192.0.2.7")?,
                true => interface.ipv4().ok_or_else(|| {
                    let message = format!(
                        "{} has no IPv4 address to send from; set `source_address`",
                        interface.name()
                    );
                    Failure::new(M5D_E_ADDRESS, message)
                })?,
            };
            match self.next_hop.is_null() {
                false => (
                    source,
                    parsed(self.next_hop, "next_hop", "02:00:5e:10:00:01")?,
                ),
                true => (source, next_hop_mac(interface.name(), *destination.ip())?),
            }
        };
        let mut route = UdpRoute::via(
            interface,
            next_hop,
            SocketAddrV4::new(source, source_port),
            destination,
        );
        route = with(
            route,
            "hop_limit",
            given(self.hop_limit),
            UdpRoute::hop_limit,
        )?;
        route = with(
            route,
            "traffic_class",
            given(self.traffic_class),
            UdpRoute::traffic_class,
        )?;
        match (self.vlan, self.vlan_priority) {
            (0, 0) => Ok(route),
            (id, priority) => Ok(route.vlan(id, narrow(priority, "vlan_priority")?)?),
        }
    }
}

/// Makes the route from `source_port` of `interface` to `destination`, such as "192.0.2.7:6000".
/// `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_udp_route_create(
    interface: Option<&m5d_interface>,
    source_port: u32,
    destination: *const c_char,
    options: *const m5d_udp_route_options,
    out: Option<&mut MaybeUninit<*mut m5d_udp_route>>,
) -> c_int {
    // SAFETY: the header's contract.
    create(out, || unsafe {
        let (interface, destination) = (
            &need!(interface).interface,
            socket_address(destination, "destination")?,
        );
        let route = read_options(options, "options")?.route(
            interface,
            narrow(source_port, "source_port")?,
            destination,
        )?;
        handle(m5d_udp_route { route })
    })
}

/// Frees it.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_udp_route_release(route: Option<Box<m5d_udp_route>>) -> c_int {
    release(route, "route")
}

/// Returns where in a frame the payload begins, which is 42 or with a VLAN tag 46, or a code.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_udp_route_header_length(route: Option<&m5d_udp_route>) -> c_int {
    count(|| Ok(need!(route).route.header_len() as c_int))
}

/// Writes the headers at the start of a `frame` of `length` bytes in all, whose other bytes are the
/// payload. Send or prepare it with M5D_CHECKSUMS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_udp_route_write_headers(
    route: Option<&m5d_udp_route>,
    frame: Option<NonNull<c_void>>,
    length: usize,
) -> c_int {
    call(|| {
        let (route, frame) = (need!(route), need!(frame).as_ptr().cast::<u8>());
        let length: u16 = narrow(length, "the frame's length")?;
        // SAFETY: the header's contract.
        Ok(route
            .route
            .write_headers(unsafe { slice::from_raw_parts_mut(frame, length.into()) })?)
    })
}

/// Sends a copy of `data` as one datagram, on an Ethernet queue pair. The whole frame must fit in
/// max_inline. It yields no completion unless it fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_send_udp(
    qp: Option<&mut m5d_qp>,
    route: Option<&m5d_udp_route>,
    data: *const c_void,
    length: usize,
) -> c_int {
    call(|| {
        let qp = need!(qp);
        qp.sender.ring();
        // SAFETY: the header's contract.
        let (route, payload) = (need!(route), unsafe { array(data.cast(), length, "data") }?);
        match &mut qp.sender {
            AnySender::Ethernet(sender) => Ok(sender.settled().send_udp(&route.route, payload)?),
            _ => Err(wrong_transport()),
        }
    })
}

#[inline(always)]
fn mapped(address: SocketAddr) -> [u8; 16] {
    match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// Finds the datagram in a frame, behind any VLAN tags and IPv4 options. Returns 1, or a code, or 0 for
/// another protocol, a fragment, an IPv6 extension header, or lengths that disagree.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_udp_parse(
    frame: *const c_void,
    length: usize,
    datagram: Option<&mut MaybeUninit<m5d_udp_datagram>>,
) -> c_int {
    let datagram = need_quickly!(datagram);
    count(|| {
        // SAFETY: the header's contract.
        let Some(found) = UdpDatagram::parse(unsafe { array(frame.cast(), length, "frame") }?)
        else {
            return Ok(0);
        };
        datagram.write(m5d_udp_datagram {
            payload: found.payload().as_ptr(),
            length: found.payload().len() as u32,
            source_port: found.source().port(),
            destination_port: found.destination().port(),
            source_address: mapped(found.source()),
            destination_address: mapped(found.destination()),
        });
        Ok(1)
    })
}
