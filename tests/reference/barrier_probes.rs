//! The hot paths as functions with fixed names, for `check-barriers` to find in machine code.
//!
//! `scripts/test-aarch64` compiles this file alone. It is a module here so that it keeps compiling.

use mlx5_direct::transport::{Datagram, Reliable};
use mlx5_direct::{
    Buffer, CompletionQueue, Destination, Prepared, QueuePair, RemoteAddress, SharedReceiveQueue,
    Trigger, op,
};

#[unsafe(no_mangle)]
fn probe_send_word(qp: &mut QueuePair, word: u64, remote: RemoteAddress) -> bool {
    qp.write_word(word, remote).is_ok()
}

#[unsafe(no_mangle)]
fn probe_send_buffer(qp: &mut QueuePair, buffer: Buffer) -> bool {
    qp.send(buffer, 0).is_ok()
}

#[unsafe(no_mangle)]
fn probe_send_two_blocks(qp: &mut QueuePair<Datagram>, bytes: &[u8; 32], to: &Destination) -> bool {
    qp.send_inline_to(bytes, to).is_ok()
}

#[unsafe(no_mangle)]
fn probe_send_prepared(qp: &mut QueuePair, request: &Prepared<op::Send, 100>) -> bool {
    qp.fire(request).is_ok()
}

#[unsafe(no_mangle)]
fn probe_send_triggered(trigger: Trigger<'_, Reliable>, request: &Prepared<op::Send, 24>) -> bool {
    trigger.fire(request).is_ok()
}

#[unsafe(no_mangle)]
fn probe_receive(qp: &mut QueuePair, buffer: Buffer) -> bool {
    qp.receive(buffer, 0).is_ok()
}

#[unsafe(no_mangle)]
fn probe_receive_shared(queue: &mut SharedReceiveQueue, buffer: Buffer) -> bool {
    queue.receive(buffer, 0).is_ok()
}

#[unsafe(no_mangle)]
fn probe_poll(cq: &CompletionQueue) -> Option<Buffer> {
    cq.poll().next()?.ok()?.received()
}
