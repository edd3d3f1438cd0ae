//! A posted buffer belongs to the queue until its completion gives it back.

use mlx5_direct::{Buffer, BufferList, Completion, Frozen, QueuePair, RemoteAddress};

fn a_sent_buffer_cannot_be_written(qp: &mut QueuePair, mut buffer: Buffer) {
    qp.send(buffer, 0).unwrap();
    buffer[0] = 1;
}

fn a_posted_receive_cannot_be_read(qp: &mut QueuePair, buffer: Buffer) -> u8 {
    qp.receive(buffer, 0).unwrap();
    buffer[0]
}

fn a_buffer_cannot_be_posted_twice(qp: &mut QueuePair, buffer: Buffer, remote: RemoteAddress) {
    qp.read(buffer, remote, 0).unwrap();
    qp.read(buffer, remote, 1).unwrap();
}

fn a_listed_buffer_cannot_be_used(list: &mut BufferList, mut buffer: Buffer) {
    list.push(buffer);
    buffer.clear();
}

fn a_buffer_comes_back_once(done: Completion) -> [Option<Buffer>; 2] {
    [done.received(), done.received()]
}

fn a_message_cannot_outlive_its_repost(qp: &mut QueuePair, message: Buffer) -> u8 {
    let bytes: &[u8] = &message;
    qp.receive(message, 0).unwrap();
    bytes[0]
}

fn a_frozen_buffer_cannot_be_written(frozen: &mut Frozen) {
    frozen[0] = 1;
}

fn main() {}
