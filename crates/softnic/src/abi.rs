//! The kernel's uverbs structures, and their conversion to and from bytes.
#![allow(unsafe_code)]

use std::{mem, ptr, slice};

#[allow(
    dead_code,
    non_camel_case_types,
    non_upper_case_globals,
    non_snake_case
)]
#[allow(
    unsafe_op_in_unsafe_fn,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/uverbs.rs"));
}
pub use generated::*;

/// `_IOWR(RDMA_IOCTL_MAGIC, 1, struct ib_uverbs_ioctl_hdr)`, which bindgen cannot evaluate.
pub const RDMA_VERBS_IOCTL: u32 =
    3 << 30 | (size_of::<ib_uverbs_ioctl_hdr>() as u32) << 16 | RDMA_IOCTL_MAGIC << 8 | 1;

/// A structure that is nothing but its bytes.
///
/// # Safety
///
/// Every bit pattern must be a valid value, and there must be no padding.
pub unsafe trait Plain: Sized {
    /// Missing bytes count as zero and extra ones are ignored: that is how the ABI grows.
    fn from_bytes(bytes: &[u8]) -> Self {
        // SAFETY: any bytes are a valid `Self`, and the copy stays within both objects.
        unsafe {
            let mut value: Self = mem::zeroed();
            let length = bytes.len().min(size_of::<Self>());
            ptr::copy_nonoverlapping(bytes.as_ptr(), (&raw mut value).cast(), length);
            value
        }
    }

    fn as_bytes(&self) -> &[u8] {
        // SAFETY: `Self` has no padding, so all its bytes are initialised.
        unsafe { slice::from_raw_parts(ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

macro_rules! plain {
    ($($name:ty)*) => {$(
        // SAFETY: uverbs structures hold only integers, and spell out their padding as fields.
        unsafe impl Plain for $name {}
    )*};
}

plain! {
    u16 u32 u64
    ib_uverbs_ioctl_hdr ib_uverbs_attr ib_uverbs_gid_entry ib_uverbs_sge
    ib_uverbs_query_device_resp ib_uverbs_ex_query_device_resp mlx5_ib_query_device_resp
    ib_uverbs_query_port ib_uverbs_query_port_resp
    mlx5_ib_alloc_ucontext_req_v2 mlx5_ib_alloc_ucontext_resp mlx5_ib_clock_info
    ib_uverbs_reg_mr ib_uverbs_reg_mr_resp ib_uverbs_rereg_mr ib_uverbs_rereg_mr_resp
    ib_uverbs_alloc_mw ib_uverbs_alloc_mw_resp
    ib_uverbs_create_cq ib_uverbs_ex_create_cq ib_uverbs_ex_create_cq_resp mlx5_ib_create_cq
    ib_uverbs_resize_cq mlx5_ib_resize_cq ib_uverbs_ex_modify_cq
    ib_uverbs_destroy_cq ib_uverbs_destroy_cq_resp
    ib_uverbs_create_srq ib_uverbs_create_xsrq ib_uverbs_create_srq_resp mlx5_ib_create_srq
    ib_uverbs_modify_srq ib_uverbs_query_srq ib_uverbs_query_srq_resp ib_uverbs_destroy_srq
    ib_uverbs_ex_create_qp ib_uverbs_ex_create_qp_resp mlx5_ib_create_qp ib_uverbs_open_qp
    ib_uverbs_modify_qp mlx5_ib_modify_qp_resp ib_uverbs_query_qp ib_uverbs_query_qp_resp
    ib_uverbs_destroy_qp ib_uverbs_attach_mcast
    ib_uverbs_create_ah mlx5_ib_create_ah_resp ib_uverbs_open_xrcd
    ib_uverbs_create_flow ib_uverbs_create_flow_resp ib_uverbs_destroy_flow ib_uverbs_flow_spec_hdr
    ib_uverbs_async_event_desc
}
