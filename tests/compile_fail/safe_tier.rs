//! The safe calls take no raw address.

use mlx5_direct::{Payload, QueuePair, Request, SafePayload, Sge};

fn a_safe_post_needs_a_safe_payload(qp: &mut QueuePair, payload: impl Payload) {
    let _ = qp.post(Request::send(payload));
}

/// Stands between a type and the error, which would otherwise list every safe payload.
trait IsSafe {}

#[diagnostic::do_not_recommend]
impl<P: SafePayload> IsSafe for P {}

fn safe<P: IsSafe>() {}

fn main() {
    safe::<mlx5_direct::Buffer>();
    safe::<Sge>();
    safe::<&[Sge]>();
    safe::<&[Sge; 2]>();
}
