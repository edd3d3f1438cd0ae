//! Address handles, neighbour resolution and multicast groups.

use std::net::Ipv6Addr;

use rustix::io::Errno;

use super::{Call, Kernel, objects::Object};
use crate::{
    GidKind, Link,
    abi::*,
    card::{
        port::{GlobalPath, Path, is_ipv4, is_multicast, mac_of},
        qp::Transport,
    },
    config::FIRST_MULTICAST_LID,
    fabric::PortAddress,
    ids::{Handle, Qpn},
};

const PERMISSIVE_LID: u16 = 0xffff;

impl Kernel {
    /// Checks a path's source. With `resolve`, also looks for its RoCE destination's neighbour.
    pub(super) fn check_path(&mut self, path: &Path, resolve: bool) -> Result<(), Errno> {
        let shared = &mut self.card.shared;
        let port = shared.ports.get(path.port).ok_or(Errno::INVAL)?;
        let Some(global) = path.global else {
            return if port.link == Link::Roce {
                Err(Errno::INVAL)
            } else {
                Ok(())
            };
        };
        if u32::from(global.source_index) >= port.gid_table_length() {
            return Err(Errno::INVAL);
        }
        let &(source, kind) = port.gids.get(&global.source_index).ok_or(Errno::NODATA)?;
        // A link-local RoCE v1 GID contains its Ethernet address.
        let self_evident = kind == GidKind::RoceV1 && global.gid.is_unicast_link_local();
        if port.link == Link::InfiniBand || !resolve || self_evident || is_multicast(global.gid) {
            return Ok(());
        }
        if is_ipv4(source) != is_ipv4(global.gid) {
            return Err(Errno::INVAL);
        }
        // Neighbour discovery knows nothing of RoCE versions.
        let answers = [GidKind::RoceV2, GidKind::RoceV1].into_iter().any(|kind| {
            let address = PortAddress::Gid(global.gid, kind);
            shared.ports.have(address) || shared.network.find(address).is_some()
        });
        if answers {
            Ok(())
        } else {
            Err(Errno::TIMEDOUT)
        }
    }

    pub(super) fn create_address_handle(&mut self, call: &Call) -> Result<(), Errno> {
        let ib_uverbs_create_ah {
            pd_handle, attr, ..
        } = call.request()?;
        self.objects.pd(call.context, Handle(pd_handle))?;
        let global = GlobalPath {
            gid: attr.grh.dgid.into(),
            source_index: attr.grh.sgid_index,
            traffic_class: attr.grh.traffic_class,
            flow_label: attr.grh.flow_label,
            hop_limit: attr.grh.hop_limit,
        };
        let path = Path {
            port: attr.port_num,
            global: (attr.is_global != 0).then_some(global),
            ..Path::default()
        };
        self.check_path(&path, true)?;
        let handle =
            self.objects
                .insert(call.context, Object::AddressHandle, &[Handle(pd_handle)])?;
        call.respond(&handle.0)?;
        call.driver_respond(&mlx5_ib_create_ah_resp {
            response_length: size_of::<mlx5_ib_create_ah_resp>() as u32,
            dmac: mac_of(global.gid),
            ..Default::default()
        })
    }

    pub(super) fn attach_multicast(&mut self, call: &Call) -> Result<(), Errno> {
        let (qpn, group) = self.membership(call)?;
        self.card
            .shared
            .network
            .join_group(group)
            .map_err(|_| Errno::NOMEM)?;
        self.card.groups.entry(group).or_default().insert(qpn);
        Ok(())
    }

    pub(super) fn detach_multicast(&mut self, call: &Call) -> Result<(), Errno> {
        let (qpn, group) = self.membership(call)?;
        self.card
            .detach(qpn, group)
            .then_some(())
            .ok_or(Errno::INVAL)
    }

    /// Attaching and detaching take the same arguments.
    fn membership(&self, call: &Call) -> Result<(Qpn, Ipv6Addr), Errno> {
        let request: ib_uverbs_attach_mcast = call.request()?;
        let qpn = self.objects.qp(call.context, Handle(request.qp_handle))?;
        let qp = self.card.qps.get(&qpn).ok_or(Errno::INVAL)?;
        let group = Ipv6Addr::from(request.gid);
        // A QP that has no port yet may end up on any.
        let on_ethernet = self.ports().iter().any(|(number, port)| {
            port.link == Link::Roce && [0, number].contains(&qp.attributes.port)
        });
        let lid_fits = on_ethernet || (FIRST_MULTICAST_LID..PERMISSIVE_LID).contains(&request.mlid);
        let valid = qp.transport == Transport::Datagram && is_multicast(group) && lid_fits;
        valid.then_some((qpn, group)).ok_or(Errno::INVAL)
    }
}
