//! A steering rule that is attached to a raw queue pair.

use std::sync::Arc;

use super::Qp;
use super::handle::Handle;
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::work::PortNumber;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowKind {
    Matching,
    Sniffer,
    Leftovers,
    MulticastLeftovers,
}

/// The kinds of `ibv_flow_spec`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Layer {
    Ethernet = sys::IBV_FLOW_SPEC_ETH,
    Ipv4 = sys::IBV_FLOW_SPEC_IPV4,
    Ipv6 = sys::IBV_FLOW_SPEC_IPV6,
    Tcp = sys::IBV_FLOW_SPEC_TCP,
    Udp = sys::IBV_FLOW_SPEC_UDP,
}

impl Layer {
    /// The size of its struct, where in that its value lies, and where its mask.
    fn layout(self) -> (usize, usize, usize) {
        macro_rules! of {
            ($spec:ty) => {
                (
                    size_of::<$spec>(),
                    std::mem::offset_of!($spec, val),
                    std::mem::offset_of!($spec, mask),
                )
            };
        }
        match self {
            Self::Ethernet => of!(sys::ibv_flow_spec_eth),
            Self::Ipv4 => of!(sys::ibv_flow_spec_ipv4),
            Self::Ipv6 => of!(sys::ibv_flow_spec_ipv6),
            Self::Tcp | Self::Udp => of!(sys::ibv_flow_spec_tcp_udp),
        }
    }
}

/// The first fields of a layer's filter, in network order; a mask of zero matches anything.
pub struct Filter {
    pub layer: Layer,
    /// Each byte's value and mask.
    pub bytes: Vec<(u8, u8)>,
}

pub struct FlowSpec {
    pub kind: FlowKind,
    pub priority: u16,
    pub passes_on: bool,
    pub filters: Vec<Filter>,
}

impl FlowSpec {
    /// An `ibv_flow_attr` and the specifications that follow it, as words for their alignment.
    fn encode(&self, port: PortNumber) -> Vec<u32> {
        let mut bytes: Vec<u8> = vec![0; size_of::<sys::ibv_flow_attr>()];
        for filter in &self.filters {
            let (size, values, masks) = filter.layer.layout();
            let mut spec: Vec<u8> = vec![0; size];
            spec[..4].copy_from_slice(&(filter.layer as u32).to_ne_bytes());
            spec[4..6].copy_from_slice(&(size as u16).to_ne_bytes());
            for (index, (value, mask)) in filter.bytes.iter().enumerate() {
                (spec[values + index], spec[masks + index]) = (value & mask, *mask);
            }
            bytes.extend(spec);
        }
        let words = bytes.as_chunks().0.iter();
        let mut words: Vec<u32> = words.map(|word| u32::from_ne_bytes(*word)).collect();
        let attributes = sys::ibv_flow_attr {
            comp_mask: 0,
            type_: match self.kind {
                FlowKind::Matching => sys::IBV_FLOW_ATTR_NORMAL,
                FlowKind::Sniffer => sys::IBV_FLOW_ATTR_SNIFFER,
                FlowKind::Leftovers => sys::IBV_FLOW_ATTR_ALL_DEFAULT,
                FlowKind::MulticastLeftovers => sys::IBV_FLOW_ATTR_MC_DEFAULT,
            },
            size: bytes.len() as u16,
            priority: self.priority,
            num_of_specs: self.filters.len() as u8,
            port: port.get(),
            flags: if self.passes_on {
                sys::IBV_FLOW_ATTR_FLAGS_DONT_TRAP
            } else {
                0
            },
        };
        // SAFETY: the words begin with room for it, and it is aligned as they are.
        unsafe {
            words
                .as_mut_ptr()
                .cast::<sys::ibv_flow_attr>()
                .write(attributes)
        };
        words
    }
}

/// `Owner` holds the queue pair, which cannot be destroyed while it has a flow.
pub struct Flow<Owner> {
    _handle: Handle<sys::ibv_flow, Arc<Owner>>,
}

impl<Owner: AsRef<Qp>> Flow<Owner> {
    pub fn new(owner: &Arc<Owner>, port: PortNumber, spec: &FlowSpec) -> Result<Self> {
        let (qp, mut words): (&Qp, Vec<u32>) = ((**owner).as_ref(), spec.encode(port));
        // SAFETY: the words are whole attributes, and the handle keeps the queue pair alive.
        let handle = unsafe {
            let flow = sys::ibv_create_flow(qp.as_ptr(), words.as_mut_ptr().cast());
            Handle::new(flow, sys::ibv_destroy_flow, owner.clone())
        };
        let handle = handle.map_err(|cause| {
            let error = Error::os(
                format_args!("ibv_create_flow on {}", qp.context().name()),
                cause,
            );
            match error.os_error() {
                Some(libc::EEXIST) => error.explained(
                    ErrorKind::InvalidInput,
                    "another rule has the same match and priority, with a different action",
                ),
                _ => explain_permission(error),
            }
        })?;
        Ok(Self { _handle: handle })
    }
}

pub fn explain_permission(error: Error) -> Error {
    match error.os_error() {
        Some(libc::EPERM) => error.explained(
            ErrorKind::Permission,
            "raw Ethernet needs CAP_NET_RAW: run as root, or `setcap cap_net_raw+ep PROGRAM`",
        ),
        _ => error,
    }
}
