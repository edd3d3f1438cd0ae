//! Lets go of an XRC target that libmlx5 opened, without libmlx5.
//!
//! `mlx5_open_qp` gives its queue pair no doorbell record, yet `mlx5_destroy_qp` frees one, and so
//! corrupts the context or crashes (rdma-core 44 to 65 at least). The kernel is asked directly.

use std::ffi::c_int;

use crate::sys;

// From <rdma/rdma_user_ioctl_cmds.h>, <rdma/ib_user_ioctl_cmds.h> and <rdma/ib_user_verbs.h>.
const VERBS_IOCTL: libc::Ioctl = libc::_IOWR::<Header>(0x1b, 1);
const DEVICE_OBJECT: u16 = 0;
const INVOKE_WRITE_METHOD: u16 = 0;
const MLX5_DRIVER: u32 = 1;
const CORE_IN: u16 = 0;
const CORE_OUT: u16 = 1;
const WRITE_COMMAND: u16 = 2;
const MANDATORY: u16 = 1;
const DESTROY_QP: u64 = 27;

#[derive(Default)]
#[repr(C)]
struct Header {
    length: u16,
    object: u16,
    method: u16,
    attribute_count: u16,
    reserved: u64,
    driver: u32,
    padding: u32,
}

#[repr(C)]
struct Attribute {
    id: u16,
    len: u16,
    flags: u16,
    reserved: u16,
    /// An input of up to eight bytes, or else a pointer.
    data: u64,
}

#[repr(C)]
struct Call(Header, [Attribute; 3]);

#[derive(Default)]
#[repr(C)]
struct DestroyQp {
    response: u64,
    handle: u32,
    reserved: u32,
}

/// Stands in for `ibv_destroy_qp`. libmlx5's own note of the queue pair, under 1 KiB, is leaked.
///
/// # Safety
/// `qp` is live, came from `ibv_open_qp` on an mlx5 device, and is not used again.
pub unsafe extern "C" fn close(qp: *mut sys::ibv_qp) -> c_int {
    // SAFETY: the queue pair and its context are live.
    let (descriptor, handle) = unsafe { ((*(*qp).context).cmd_fd, (*qp).handle) };
    let request = DestroyQp {
        handle,
        ..Default::default()
    };
    let mut events_reported: u32 = 0;
    let attribute = |id: u16, len: usize, data: u64| Attribute {
        id,
        len: len as u16,
        flags: MANDATORY,
        reserved: 0,
        data,
    };
    let input = (&raw const request).expose_provenance() as u64;
    let output = (&raw mut events_reported).expose_provenance() as u64;
    let mut call = Call(
        Header {
            length: size_of::<Call>() as u16,
            object: DEVICE_OBJECT,
            method: INVOKE_WRITE_METHOD,
            attribute_count: 3,
            driver: MLX5_DRIVER,
            ..Default::default()
        },
        [
            attribute(WRITE_COMMAND, size_of::<u64>(), DESTROY_QP),
            attribute(CORE_IN, size_of::<DestroyQp>(), input),
            attribute(CORE_OUT, size_of::<u32>(), output),
        ],
    );
    // SAFETY: the call has the kernel's layout, and what it points to outlives it.
    unsafe { libc::ioctl(descriptor, VERBS_IOCTL, &raw mut call) }
}
