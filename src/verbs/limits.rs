//! What a device is and can do.

use std::ptr;

use super::handle::check;
use crate::error::Result;
use crate::sys;

/// A device's identity, limits and features.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// Whether libmlx5 drives it, which the direct path needs.
    pub is_mlx5: bool,
    /// Its firmware version.
    pub firmware: String,
    /// Its node GUID.
    pub guid: u64,
    /// Its maker's IEEE identifier.
    pub vendor_id: u32,
    /// Its maker's part number, such as 4119 for a ConnectX-5.
    pub part_id: u32,
    /// The NUMA node that it hangs off, if the host has several and says so.
    pub numa_node: Option<u32>,
    /// How many ports it has.
    pub port_count: u8,
    /// The most queue pairs.
    pub max_queue_pairs: usize,
    /// The most requests in one send or receive queue.
    pub max_queue_depth: usize,
    /// The most pieces in one gather or scatter list.
    pub max_pieces: usize,
    /// The most completion queues.
    pub max_completion_queues: usize,
    /// The most entries in one completion queue.
    pub max_completions: usize,
    /// The most registrations.
    pub max_regions: usize,
    /// The most bytes in one registration.
    pub max_region_bytes: u64,
    /// The most receives in one shared receive queue; zero if it has none.
    pub max_shared_depth: usize,
    /// The most pieces in one receive of a shared receive queue.
    pub max_shared_pieces: usize,
    /// The most reads and atomics that one queue pair has under way.
    pub max_reads_issued: u8,
    /// The most reads and atomics that one queue pair serves at a time.
    pub max_reads_served: u8,
    /// The most multicast groups.
    pub max_multicast_groups: usize,
    /// Bytes of memory on the device; zero if it has none.
    pub device_memory_bytes: u64,
    /// The rate of its timestamp counter in kHz; zero if it has none.
    pub clock_khz: u64,
    /// Whether it has fetch-add and compare-swap.
    pub has_atomics: bool,
    /// Whether it has the XRC transport.
    pub has_xrc: bool,
    /// Whether it has memory windows.
    pub has_windows: bool,
    /// Whether it can register memory without pinning it.
    pub has_on_demand_paging: bool,
}

impl DeviceInfo {
    pub(crate) fn is_soft_roce(&self) -> bool {
        self.vendor_id == 0xff_ffff
    }

    /// # Safety
    /// `context` is open.
    pub(super) unsafe fn query(
        context: *mut sys::ibv_context,
        name: String,
        is_mlx5: bool,
    ) -> Result<Self> {
        let mut extended = sys::ibv_device_attr_ex::default();
        // SAFETY: the context is open, and `extended` has the size that the header passes.
        let code = unsafe { sys::ibv_query_device_ex(context, ptr::null(), &mut extended) };
        check(code, format_args!("ibv_query_device_ex on {name}"))?;
        // SAFETY: an open context holds its device.
        let sysfs = text(unsafe { &(*(*context).device).ibdev_path });
        let numa_node = std::fs::read_to_string(format!("{sysfs}/device/numa_node"));

        let basic = &extended.orig_attr;
        let count = |value: i32| -> usize { value.max(0) as usize };
        let small = |value: i32| -> u8 { value.clamp(0, u8::MAX.into()) as u8 };
        let has = |flag: u32| -> bool { basic.device_cap_flags & flag != 0 };
        Ok(Self {
            name,
            is_mlx5,
            firmware: text(&basic.fw_ver),
            guid: u64::from_be(basic.node_guid),
            vendor_id: basic.vendor_id,
            part_id: basic.vendor_part_id,
            numa_node: numa_node.ok().and_then(|node| node.trim().parse().ok()),
            port_count: basic.phys_port_cnt,
            max_queue_pairs: count(basic.max_qp),
            max_queue_depth: count(basic.max_qp_wr),
            max_pieces: count(basic.max_sge),
            max_completion_queues: count(basic.max_cq),
            max_completions: count(basic.max_cqe),
            max_regions: count(basic.max_mr),
            max_region_bytes: basic.max_mr_size,
            max_shared_depth: count(basic.max_srq_wr),
            max_shared_pieces: count(basic.max_srq_sge),
            max_reads_issued: small(basic.max_qp_init_rd_atom),
            max_reads_served: small(basic.max_qp_rd_atom),
            max_multicast_groups: count(basic.max_mcast_grp),
            device_memory_bytes: extended.max_dm_size,
            clock_khz: extended.hca_core_clock,
            has_atomics: basic.atomic_cap != sys::IBV_ATOMIC_NONE,
            has_xrc: has(sys::IBV_DEVICE_XRC),
            has_windows: has(sys::IBV_DEVICE_MEM_WINDOW
                | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A
                | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B),
            has_on_demand_paging: extended.odp_caps.general_caps & u64::from(sys::IBV_ODP_SUPPORT)
                != 0,
        })
    }
}

fn text(field: &[std::ffi::c_char]) -> String {
    let bytes = field.iter().map(|byte| byte.to_ne_bytes()[0]);
    String::from_utf8_lossy(&bytes.take_while(|&byte| byte != 0).collect::<Vec<u8>>()).into_owned()
}
