//! What the device says about itself and its ports.

use rustix::io::Errno;

use super::{Call, Kernel, PCI_DEVICE, limits};
use crate::{
    GidKind, Link,
    abi::*,
    card::{clock::CLOCK_KHZ, keys::MAX_KEYS, port::Port},
};

const FIRMWARE_VERSION: u64 = 16 << 32 | 35 << 16 | 1000;

/// `enum ibv_device_cap_flags`: P_Key and Q_Key counters, port events, a system image GUID, RNR
/// NAKs, windows, XRC, memory management extensions and type 2B windows.
const CAPABILITIES: u32 =
    1 << 1 | 1 << 2 | 1 << 10 | 1 << 11 | 1 << 12 | 1 << 17 | 1 << 20 | 1 << 21 | 1 << 24;
/// Checksum offload on raw QPs, and flow steering.
const ETHERNET_CAPABILITIES: u32 = 1 << 26 | 1 << 29;
/// `enum ibv_raw_packet_caps`.
const RAW_CHECKSUMS: u32 = 1 << 2;
const ATOMIC_WITHIN_DEVICE: u32 = 1;

/// `enum ibv_odp_general_caps` and `enum ibv_odp_transport_cap_bits`.
const ODP_EXPLICIT: u64 = 1;
const ODP_SEND_AND_RECEIVE: u32 = 1 | 1 << 1 | 1 << 5;
const ODP_WRITE: u32 = 1 << 2;
const ODP_ALL: u32 = 0x3f;

/// The loopback interface stands behind every RoCE GID.
const INTERFACE_INDEX: u32 = 1;

pub fn mtu_code(bytes: u32) -> u8 {
    bytes.checked_ilog2().map_or(0, |log| log as u8 - 7)
}

impl Kernel {
    pub(super) fn query_device(&self, call: &Call) -> Result<(), Errno> {
        let ports = self.ports();
        let on_ethernet = |bits: u32| if ports.have_ethernet() { bits } else { 0 };
        let capabilities = CAPABILITIES | on_ethernet(ETHERNET_CAPABILITIES);
        let base = ib_uverbs_query_device_resp {
            fw_ver: FIRMWARE_VERSION,
            node_guid: ports.guid().to_be(),
            sys_image_guid: ports.guid().to_be(),
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: 0x02c9,
            vendor_part_id: PCI_DEVICE,
            max_qp: limits::QPS,
            max_qp_wr: limits::QUEUE_DEPTH,
            device_cap_flags: capabilities,
            max_sge: limits::SEGMENTS,
            max_sge_rd: limits::SEGMENTS,
            max_cq: limits::HANDLES,
            max_cqe: limits::CQ_SLOTS - 1,
            max_mr: MAX_KEYS.min(limits::HANDLES),
            max_mw: MAX_KEYS.min(limits::HANDLES),
            max_pd: limits::HANDLES,
            max_ah: limits::HANDLES,
            max_qp_rd_atom: limits::READS_IN_FLIGHT.into(),
            max_qp_init_rd_atom: limits::READS_IN_FLIGHT.into(),
            max_res_rd_atom: u32::from(limits::READS_IN_FLIGHT) * limits::QPS,
            atomic_cap: ATOMIC_WITHIN_DEVICE,
            max_mcast_grp: limits::HANDLES,
            max_mcast_qp_attach: limits::QPS,
            max_total_mcast_qp_attach: limits::HANDLES,
            max_srq: limits::SRQS,
            max_srq_wr: limits::QUEUE_DEPTH - 1,
            max_srq_sge: limits::SRQ_SEGMENTS,
            max_pkeys: ports
                .iter()
                .map(|(_, port)| port.pkeys.len() as u16)
                .max()
                .unwrap_or(0),
            local_ca_ack_delay: 16,
            phys_port_cnt: ports.count(),
            ..Default::default()
        };
        let fitting = |id, size: usize| size.min(call.output_room(id)) as u32;
        // The plain command has room for `base` alone.
        let mut response = ib_uverbs_ex_query_device_resp {
            base,
            response_length: fitting(
                UVERBS_ATTR_CORE_OUT,
                size_of::<ib_uverbs_ex_query_device_resp>(),
            ),
            timestamp_mask: u64::MAX >> 1,
            hca_core_clock: CLOCK_KHZ,
            device_cap_flags_ex: capabilities.into(),
            raw_packet_caps: on_ethernet(RAW_CHECKSUMS),
            max_dm_size: limits::DEVICE_MEMORY as u64,
            xrc_odp_caps: ODP_ALL,
            ..Default::default()
        };
        response.odp_caps.general_caps = ODP_EXPLICIT;
        response.odp_caps.per_transport_caps.rc_odp_caps = ODP_ALL;
        response.odp_caps.per_transport_caps.uc_odp_caps = ODP_SEND_AND_RECEIVE | ODP_WRITE;
        response.odp_caps.per_transport_caps.ud_odp_caps = ODP_SEND_AND_RECEIVE;
        response.cq_moderation_caps.max_cq_moderation_count = limits::MODERATION_COUNT;
        response.cq_moderation_caps.max_cq_moderation_period = limits::MODERATION_MICROSECONDS;
        call.respond(&response)?;
        call.driver_respond(&mlx5_ib_query_device_resp {
            response_length: fitting(UVERBS_ATTR_UHW_OUT, size_of::<mlx5_ib_query_device_resp>()),
            cqe_comp_caps: mlx5_ib_cqe_comp_caps {
                max_num: crate::card::cq::MAX_COMPRESSED as u32,
                supported_format: MLX5_IB_CQE_RES_FORMAT_HASH | MLX5_IB_CQE_RES_FORMAT_CSUM,
            },
            flags: MLX5_IB_QUERY_DEV_RESP_FLAGS_CQE_128B_COMP
                | MLX5_IB_QUERY_DEV_RESP_FLAGS_SCAT2CQE_DCT,
            ..Default::default()
        })
    }

    pub(super) fn query_port(&self, call: &Call) -> Result<(), Errno> {
        const DOWN: u8 = 1;
        const ACTIVE: u8 = 4;
        const POLLING: u8 = 2;
        const LINK_UP: u8 = 5;
        const FOUR_LANES: u8 = 2;
        const EDR: u8 = 32;

        let request: ib_uverbs_query_port = call.request()?;
        let port = self.ports().get(request.port_num).ok_or(Errno::INVAL)?;
        let ethernet = port.link == Link::Roce;
        call.respond(&ib_uverbs_query_port_resp {
            port_cap_flags: if ethernet {
                IB_UVERBS_PCF_IP_BASED_GIDS
            } else {
                0
            },
            max_msg_sz: port.max_message,
            bad_pkey_cntr: port.pkey_violations,
            qkey_viol_cntr: port.qkey_violations,
            gid_tbl_len: port.gid_table_length(),
            pkey_tbl_len: port.pkeys.len() as u16,
            lid: port.lid.0,
            sm_lid: u16::from(!ethernet),
            state: if port.up { ACTIVE } else { DOWN },
            max_mtu: mtu_code(4096),
            active_mtu: mtu_code(port.mtu),
            max_vl_num: 1,
            active_width: FOUR_LANES,
            active_speed: EDR,
            phys_state: if port.up { LINK_UP } else { POLLING },
            link_layer: 1 + u8::from(ethernet),
            flags: if ethernet {
                IB_UVERBS_QPF_GRH_REQUIRED as u8
            } else {
                0
            },
            ..Default::default()
        })
    }

    pub(super) fn query_gid(&self, call: &Call) -> Result<(), Errno> {
        let number: u64 = call.input(UVERBS_ATTR_QUERY_GID_ENTRY_PORT)?;
        let number = u8::try_from(number).map_err(|_| Errno::INVAL)?;
        let index: u64 = call.input(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)?;
        let flags: u32 = call.input(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)?;
        let port = self.ports().get(number);
        let port = port.filter(|port| flags == 0 && index < port.gid_table_length().into());
        let mut entries = gid_entries(number, port.ok_or(Errno::INVAL)?);
        let entry = entries.find(|entry| u64::from(entry.gid_index) == index);
        call.output(
            UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY,
            &entry.ok_or(Errno::NODATA)?,
        )
    }

    pub(super) fn query_gid_table(&self, call: &Call) -> Result<(), Errno> {
        let size: u64 = call.input(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)?;
        let flags: u32 = call.input(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)?;
        let entries: Vec<_> = self
            .ports()
            .iter()
            .flat_map(|(n, port)| gid_entries(n, port))
            .collect();
        let room = call.output_room(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
        if flags != 0
            || room
                .checked_div(size as usize)
                .is_none_or(|fit| fit < entries.len())
        {
            return Err(Errno::INVAL);
        }
        let mut table = Vec::new();
        for (entry, count) in entries.iter().zip(1..) {
            table.extend_from_slice(entry.as_bytes());
            table.resize(count * size as usize, 0);
        }
        call.output_bytes(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, &table)?;
        call.output(
            UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES,
            &(entries.len() as u64),
        )
    }
}

fn gid_entries(number: u8, port: &Port) -> impl Iterator<Item = ib_uverbs_gid_entry> {
    port.gids
        .iter()
        .map(move |(&index, &(gid, kind))| ib_uverbs_gid_entry {
            gid: [0, 8].map(|offset| u64::from_bytes(&gid.octets()[offset..])),
            gid_index: index.into(),
            port_num: number.into(),
            gid_type: match kind {
                GidKind::InfiniBand => IB_UVERBS_GID_TYPE_IB,
                GidKind::RoceV1 => IB_UVERBS_GID_TYPE_ROCE_V1,
                GidKind::RoceV2 => IB_UVERBS_GID_TYPE_ROCE_V2,
            },
            netdev_ifindex: if kind == GidKind::InfiniBand {
                0
            } else {
                INTERFACE_INDEX
            },
        })
}
