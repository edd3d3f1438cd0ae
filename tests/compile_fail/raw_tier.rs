//! Raw addresses need `unsafe`.

use mlx5_direct::{Access, Device, QueuePair, Registration, Request, Sge};

fn posts_are_unsafe(qp: &mut QueuePair, piece: Sge) {
    qp.post_raw(Request::send(piece)).unwrap();
    qp.batch().post_raw(Request::send(piece)).unwrap();
    qp.receive_raw(piece, 0).unwrap();
}

fn registration_is_unsafe(device: &Device, start: *mut u8) {
    Registration::new(device, start, 1, Access::empty()).unwrap();
}

fn main() {}
