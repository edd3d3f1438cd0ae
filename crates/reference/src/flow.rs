//! Steering frames to a raw Ethernet queue pair.

use std::net::SocketAddrV4;
use std::rc::Rc;

use crate::QueuePair;
use crate::object::Object;
use crate::sys::*;

/// An attached rule.
pub struct Flow {
    _object: Rc<Object<ibv_flow>>,
}

#[derive(Default)]
#[repr(C)]
struct UdpRule {
    attributes: ibv_flow_attr,
    ip: ibv_flow_spec_ipv4,
    udp: ibv_flow_spec_tcp_udp,
}

impl QueuePair {
    /// Brings it the UDP datagrams for `destination` that arrive on `port`.
    pub fn steer_udp(&self, port: u8, destination: SocketAddrV4) -> Flow {
        let mut rule = UdpRule::default();
        let (attributes, ip, udp) = (&mut rule.attributes, &mut rule.ip, &mut rule.udp);
        attributes.size = size_of::<UdpRule>() as u16;
        (attributes.num_of_specs, attributes.port) = (2, port);
        (ip.type_, ip.size) = (IBV_FLOW_SPEC_IPV4, size_of_val(ip) as u16);
        (ip.val.dst_ip, ip.mask.dst_ip) = (destination.ip().to_bits().to_be(), u32::MAX);
        (udp.type_, udp.size) = (IBV_FLOW_SPEC_UDP, size_of_val(udp) as u16);
        (udp.val.dst_port, udp.mask.dst_port) = (destination.port().to_be(), u16::MAX);
        // SAFETY: the specifications follow the attributes, and the flow holds its queue pair.
        let _object = unsafe {
            let flow = ibv_create_flow(self.object.raw, (&raw mut rule).cast());
            Object::new(flow, ibv_destroy_flow, vec![self.object.clone()])
        };
        Flow { _object }
    }
}
