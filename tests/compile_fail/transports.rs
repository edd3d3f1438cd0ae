//! A request that its transport cannot carry does not compile.

use mlx5_direct::transport::{Carries, Datagram, DcInitiator, DcTarget, Unreliable, XrcSender};
use mlx5_direct::{Buffer, Destination, Endpoint, QueuePair, RemoteAddress, Request, op};

fn a_datagram_cannot_read(qp: &mut QueuePair<Datagram>, into: Buffer, at: RemoteAddress, to: &Destination) {
    let _ = qp.post(Request::read(into, at).to(to));
}

fn a_datagram_needs_a_destination(qp: &mut QueuePair<Datagram>) {
    let _ = qp.post(Request::send(b"tick"));
}

fn a_datagram_does_not_connect(qp: &mut QueuePair<Datagram>, peer: &Endpoint) {
    let _ = qp.connect(peer);
}

fn rc_takes_no_destination(qp: &mut QueuePair, to: &Destination) {
    let _ = qp.post(Request::send(b"tick").to(to));
}

fn dc_takes_no_datagram_destination(qp: &mut QueuePair<DcInitiator>, to: &Destination<Datagram>) {
    let _ = qp.post(Request::send(b"tick").to(to));
}

fn an_xrc_sender_does_not_receive(qp: &mut QueuePair<XrcSender>, into: Buffer) {
    let _ = qp.receive(into, 0);
}

fn a_dc_target_does_not_send(qp: &mut QueuePair<DcTarget>) {
    let _ = qp.flush(0);
}

/// Stands between a transport and the error, which would otherwise list all that it carries.
trait Has<O> {}

#[diagnostic::do_not_recommend]
impl<O: op::Op, T: Carries<O>> Has<O> for T {}

fn has<T: Has<O>, O>() {}

fn main() {
    has::<Unreliable, op::Write>();
    has::<Unreliable, op::Read>();
    has::<Unreliable, op::Atomic>();
    has::<Datagram, op::Write>();
}
