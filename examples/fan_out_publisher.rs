//! Sends each update to many subscribers from one frozen buffer, with no copy for each.
//!
//! `cargo run --example fan_out_publisher [DEVICE]`. Without a device it runs on the soft NIC.

use std::error::Error;
use std::io::Write;

use mlx5_direct::{BufferPool, QueuePair, Worker};

mod support;

const SUBSCRIBERS: usize = 8;
const UPDATES: usize = 100;

fn main() -> Result<(), Box<dyn Error>> {
    let device = support::open_device()?;
    let worker = Worker::new(&device)?;
    let sent = worker.completion_queue(SUBSCRIBERS)?;
    let heard = worker.completion_queue(SUBSCRIBERS)?;
    let inboxes = BufferPool::new(&device, SUBSCRIBERS, 256)?;

    // The subscribers would be on other hosts, and their endpoints would come over a `SetupLink`.
    let mut outlets: Vec<QueuePair> = Vec::new();
    let mut subscribers: Vec<QueuePair> = Vec::new();
    for number in 0..SUBSCRIBERS {
        let mut outlet = worker.reliable(&sent).receive_depth(0).build()?;
        let mut subscriber = worker.reliable(&heard).build()?;
        outlet.connect(&subscriber.endpoint())?;
        subscriber.connect(&outlet.endpoint())?;
        subscriber.receive(inboxes.take()?, number as u64)?;
        outlets.push(outlet);
        subscribers.push(subscriber);
    }

    // One buffer is enough: it returns to the pool when its last send has completed.
    let outbox = BufferPool::new(&device, 1, 256)?;
    for sequence in 0..UPDATES {
        let mut update = outbox.take()?;
        write!(update, "update {sequence}")?;
        let update = update.freeze();
        for outlet in &mut outlets {
            outlet.send(update.clone(), sequence as u64)?;
        }
        for _ in 0..SUBSCRIBERS {
            support::next(&sent)?;
            let done = support::next(&heard)?;
            let number = done.id();
            let message = done.received().ok_or("expected a message")?;
            assert_eq!(message[..], update[..]);
            subscribers[number as usize].receive(message, number)?;
        }
    }
    println!(
        "{UPDATES} updates reached {SUBSCRIBERS} subscribers on the {} path",
        worker.path()
    );
    Ok(())
}

#[test]
fn runs_on_the_soft_nic() {
    main().unwrap();
}
