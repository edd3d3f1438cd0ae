//! A worker and its queues stay on their thread, which is why they need no lock.

use mlx5_direct::transport::Reliable;
use mlx5_direct::{Batch, BufferPool, CompletionQueue, Poll, QueuePair, QueuePairBuilder};
use mlx5_direct::{ReceiveBatch, SharedReceiveQueue, Trigger, Worker};

// These stand between a type and the error, which would otherwise name its private fields.
trait Moves {}
trait IsShared {}

#[diagnostic::do_not_recommend]
impl<T: Send> Moves for T {}
#[diagnostic::do_not_recommend]
impl<T: Sync> IsShared for T {}

fn moves<T: Moves>() {}
fn is_shared<T: IsShared>() {}

fn main() {
    moves::<Worker>();
    moves::<CompletionQueue>();
    moves::<QueuePair>();
    moves::<QueuePairBuilder<Reliable>>();
    moves::<SharedReceiveQueue>();
    moves::<Batch<'_, Reliable>>();
    moves::<ReceiveBatch<'_, QueuePair>>();
    moves::<Trigger<'_, Reliable>>();
    moves::<Poll<'_>>();

    is_shared::<Worker>();
    is_shared::<CompletionQueue>();
    is_shared::<QueuePair>();
    is_shared::<SharedReceiveQueue>();
    is_shared::<BufferPool>();
}
