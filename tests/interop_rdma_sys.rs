//! A program that is written against `rdma-sys` moves its posts and polls to the engine.

#![allow(unsafe_code)]

use std::mem::{MaybeUninit, offset_of, zeroed};
use std::ptr::null_mut;

use mlx5_direct::interop::{self, AdoptOptions};
use mlx5_direct::{Access, Device, Path, ProtectionDomain, QueuePair, Registration, Worker};
use mlx5_reference::sys as headers;
use mlx5_softnic::SoftDevice;
use rdma_sys::*;

/// That crate writes these by hand.
#[test]
fn its_structs_have_the_layout_of_the_headers() {
    macro_rules! same {
        ($name:ident: $($field:ident),*) => {
            assert_eq!(size_of::<$name>(), size_of::<headers::$name>());
            $(assert_eq!(offset_of!($name, $field), offset_of!(headers::$name, $field));)*
        };
    }
    same!(ibv_send_wr: wr_id, next, sg_list, num_sge, opcode, send_flags, wr, qp_type);
    same!(ibv_recv_wr: wr_id, next, sg_list, num_sge);
    same!(ibv_wc: wr_id, status, opcode, vendor_err, byte_len, qp_num, src_qp, wc_flags, slid, sl);
}

#[test]
fn its_objects_are_adopted_and_lent_back() -> Result<(), Box<dyn std::error::Error>> {
    let nic = SoftDevice::builder().stepped().plug()?;
    let mut memory: [u8; 16] = *b"rdma-sys\0\0\0\0\0\0\0\0";
    let (start, access) = (memory.as_mut_ptr(), Access::LOCAL_WRITE);
    // SAFETY: each object is destroyed after what adopted it, and the memory outlives them all.
    unsafe {
        let list = ibv_get_device_list(null_mut());
        let context = ibv_open_device(*list);
        ibv_free_device_list(list);
        let (pd, cq) = (
            ibv_alloc_pd(context),
            ibv_create_cq(context, 15, null_mut(), null_mut(), 0),
        );
        let mr = ibv_reg_mr(pd, start.cast(), 16, access.bits() as i32);
        let mut attributes: ibv_qp_init_attr = zeroed();
        (attributes.send_cq, attributes.recv_cq, attributes.qp_type) =
            (cq, cq, ibv_qp_type::IBV_QPT_RC);
        (attributes.cap.max_send_wr, attributes.cap.max_send_sge) = (4, 1);
        (attributes.cap.max_recv_wr, attributes.cap.max_recv_sge) = (4, 1);
        let qp = ibv_create_qp(pd, &mut attributes);
        {
            let device = Device::adopt(context)?;
            let domain = ProtectionDomain::adopt(&device, pd)?;
            let registration = Registration::adopt(&domain, mr, access)?;
            let worker = Worker::builder(&domain).path(Path::Direct).build()?;
            let mut adopted: QueuePair = worker.adopt_queue_pair(qp, AdoptOptions::new())?;
            let completions = worker.adopt_completion_queue(cq)?;
            assert_eq!(
                (device.as_raw(), domain.as_raw(), registration.as_raw()),
                (context, pd, mr)
            );
            assert_eq!((adopted.as_raw(), completions.as_raw()), (qp, cq));
            let shared = worker.shared_receive_queue(&completions).build()?;
            assert_eq!((*shared.as_raw::<ibv_srq>()).context, context);
            adopted.connect(&adopted.endpoint())?;

            let mut pieces = [0, 8].map(|offset| ibv_sge {
                addr: start as u64 + offset,
                length: 8,
                lkey: (*mr).lkey,
            });
            let (mut send, mut receive): (ibv_send_wr, ibv_recv_wr) = (zeroed(), zeroed());
            (send.sg_list, send.num_sge, send.opcode) =
                (&raw mut pieces[0], 1, ibv_wr_opcode::IBV_WR_SEND);
            (receive.sg_list, receive.num_sge, receive.wr_id) = (&raw mut pieces[1], 1, 7);
            assert_eq!(
                interop::post_recv(&adopted, &raw mut receive, &mut null_mut()),
                0
            );
            assert_eq!(
                interop::post_send(&adopted, &raw mut send, &mut null_mut()),
                0
            );
            while nic.step() > 0 {}
            let mut done = MaybeUninit::<ibv_wc>::zeroed();
            assert_eq!(interop::poll_cq(&completions, 1, done.as_mut_ptr()), 1);
            let done = done.assume_init();
            assert_eq!(
                (done.wr_id, done.status, done.byte_len),
                (7, ibv_wc_status::IBV_WC_SUCCESS, 8)
            );
        }
        let codes = [
            ibv_destroy_qp(qp),
            ibv_dereg_mr(mr),
            ibv_destroy_cq(cq),
            ibv_dealloc_pd(pd),
            ibv_close_device(context),
        ];
        assert_eq!(codes, [0; 5]);
    }
    assert_eq!(&memory, b"rdma-sysrdma-sys");
    assert!(nic.take_violations().is_empty() && nic.live_objects().total() == 0);
    Ok(())
}
