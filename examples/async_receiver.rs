//! Waits for messages inside tokio, asleep, through the completion queue's descriptor.
//!
//! `cargo run --example async_receiver [DEVICE]`. Without a device it runs on the soft NIC.

use std::error::Error;
use std::time::Duration;

use mlx5_direct::{BufferPool, Completion, CompletionQueue, QueuePair, Worker};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

mod support;

const TICKS: u8 = 10;

/// The same order serves epoll: poll, arm, and sleep only if arming says that nothing came meanwhile.
async fn next(cq: &AsyncFd<CompletionQueue>) -> Result<Completion, Box<dyn Error>> {
    loop {
        if let Some(done) = cq.get_ref().poll().next() {
            return Ok(done?);
        }
        if cq.get_ref().arm()? {
            cq.readable().await?.clear_ready();
        }
    }
}

async fn listen(cq: &AsyncFd<CompletionQueue>) -> Result<(), Box<dyn Error>> {
    for tick in 0..TICKS {
        let message = next(cq).await?.received().ok_or("expected a message")?;
        assert_eq!(message[..], [tick]);
    }
    Ok(())
}

async fn tick(qp: &mut QueuePair) -> Result<(), Box<dyn Error>> {
    for tick in 0..TICKS {
        tokio::time::sleep(Duration::from_millis(5)).await;
        qp.send_inline(&[tick])?;
    }
    Ok(())
}

// A worker stays on its thread, so its tasks do too.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let device = support::open_device()?;
    let worker = Worker::new(&device)?;
    let (sent, heard) = (worker.completion_queue(64)?, worker.completion_queue(64)?);
    let (mut sender, mut receiver) = (
        worker.reliable(&sent).build()?,
        worker.reliable(&heard).build()?,
    );
    sender.connect(&receiver.endpoint())?;
    receiver.connect(&sender.endpoint())?;
    receiver.fill_receives(&BufferPool::new(&device, TICKS.into(), 64)?, 0);

    // SAFETY: a completion queue owns its descriptor, which never changes.
    #[allow(unsafe_code)]
    let heard = unsafe { AsyncFd::register_with_interest(heard, Interest::READABLE) }
        .map_err(std::io::Error::from)?;
    tokio::try_join!(listen(&heard), tick(&mut sender))?;
    println!("{TICKS} messages awaited on the {} path", worker.path());
    Ok(())
}

#[test]
fn runs_on_the_soft_nic() {
    main().unwrap();
}
