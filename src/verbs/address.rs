//! The way to a peer's port, and the address handle that holds it.

use super::ProtectionDomain;
use super::handle::{Handle, check};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::work::{Gid, GidIndex, Lid, PortNumber};

/// The way from a local port to a peer's: what verbs calls an address vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The local port.
    pub port: PortNumber,
    /// The peer's LID; unused on Ethernet.
    pub lid: Lid,
    /// The service level, 0 to 15; on Ethernet the VLAN priority.
    pub service_level: u8,
    /// Which of the port's LIDs to send from, where it has several.
    pub source_path_bits: u8,
    /// An `ibv_rate` that caps the sending rate; zero for none.
    pub static_rate: u8,
    /// The global route header, which Ethernet always needs.
    pub global: Option<GlobalRoute>,
}

/// The part of a [`Route`] that goes in the global route header, or on RoCE v2 the IP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The peer's GID.
    pub gid: Gid,
    /// The local GID to send from.
    pub source_index: GidIndex,
    /// The traffic class; on RoCE v2 the DSCP and ECN bits.
    pub traffic_class: u8,
    /// How many routers a packet may pass.
    pub hop_limit: u8,
    /// The 20-bit flow label.
    pub flow_label: u32,
}

impl Route {
    pub(super) fn check(&self) -> Result<()> {
        Error::check_range("service_level", self.service_level.into(), 0, 15)?;
        let flow_label = self.global.map_or(0, |global| global.flow_label);
        Error::check_range("flow_label", flow_label as usize, 0, 0xf_ffff)
    }

    pub(super) fn to_verbs(self) -> sys::ibv_ah_attr {
        let global = self.global.unwrap_or_default();
        sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid {
                    raw: global.gid.get(),
                },
                flow_label: global.flow_label,
                sgid_index: global.source_index.get(),
                hop_limit: global.hop_limit,
                traffic_class: global.traffic_class,
            },
            dlid: self.lid.get(),
            sl: self.service_level,
            src_path_bits: self.source_path_bits,
            static_rate: self.static_rate,
            is_global: self.global.is_some().into(),
            port_num: self.port.get(),
        }
    }

    pub(super) fn from_verbs(raw: &sys::ibv_ah_attr) -> Self {
        Self {
            port: PortNumber::new(raw.port_num),
            lid: Lid::new(raw.dlid),
            service_level: raw.sl,
            source_path_bits: raw.src_path_bits,
            static_rate: raw.static_rate,
            global: (raw.is_global != 0).then(|| GlobalRoute {
                // SAFETY: both members of the union are plain bytes.
                gid: Gid::new(unsafe { raw.grh.dgid.raw }),
                source_index: GidIndex::new(raw.grh.sgid_index),
                traffic_class: raw.grh.traffic_class,
                hop_limit: raw.grh.hop_limit,
                flow_label: raw.grh.flow_label,
            }),
        }
    }
}

pub struct AddressHandle {
    handle: Handle<sys::ibv_ah, ProtectionDomain>,
}

impl AddressHandle {
    /// `described` names both ends, for the error.
    pub fn new(domain: &ProtectionDomain, route: Route, described: &str) -> Result<Self> {
        route.check()?;
        // SAFETY: the handle keeps the domain alive.
        let handle = unsafe {
            let ah = sys::ibv_create_ah(domain.as_ptr(), &mut route.to_verbs());
            Handle::new(ah, sys::ibv_destroy_ah, domain.clone())
        };
        handle.map(|handle| Self { handle }).map_err(|cause| {
            Error::os("ibv_create_ah", cause)
                .explained(ErrorKind::Address, format_args!("no route {described}"))
        })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_ah {
        self.handle.as_ptr()
    }

    /// The 48 bytes that libmlx5 would copy into a WQE.
    pub fn mlx5_vector(&self) -> Result<[u8; 48]> {
        // SAFETY: the handle is live, and has the vector inside it.
        unsafe { Ok(mlx5_vector_in(self.as_ptr())?.read()) }
    }
}

/// Where inside `handle` libmlx5 keeps its address vector.
///
/// # Safety
/// `handle` is live.
pub unsafe fn mlx5_vector_in(handle: *mut sys::ibv_ah) -> Result<*const [u8; 48]> {
    let mut layout = sys::mlx5dv_ah::default();
    let mut objects = sys::mlx5dv_obj::default();
    objects.ah.in_ = handle;
    objects.ah.out = &mut layout;
    // SAFETY: both pointers are valid; the call refuses a handle that is not libmlx5's.
    let code = unsafe { sys::mlx5dv_init_obj(&mut objects, sys::MLX5DV_OBJ_AH.into()) };
    check(code, "mlx5dv_init_obj on an address handle").map(|()| layout.av.cast_const().cast())
}
