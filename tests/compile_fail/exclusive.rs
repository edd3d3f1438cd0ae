//! A batch or a trigger has its queue to itself, and cannot outlive it.

use mlx5_direct::{Buffer, CompletionQueue, QueuePair};

fn no_post_overtakes_a_batch(qp: &mut QueuePair) {
    let batch = qp.batch();
    qp.send_inline(b"early").unwrap();
    batch.ring();
}

fn no_post_takes_a_triggers_slot(qp: &mut QueuePair) {
    let trigger = qp.trigger().unwrap();
    qp.send_inline(b"early").unwrap();
    drop(trigger);
}

fn no_reset_under_a_batch_of_receives(qp: &mut QueuePair, buffer: Buffer) {
    let mut batch = qp.receive_batch();
    qp.reset().unwrap();
    batch.receive(buffer, 0).unwrap();
}

fn no_batch_outlives_its_queue_pair(mut qp: QueuePair) {
    let batch = qp.batch();
    drop(qp);
    batch.ring();
}

fn no_poll_outlives_its_queue(cq: CompletionQueue) {
    let mut poll = cq.poll();
    drop(cq);
    poll.next();
}

fn main() {}
