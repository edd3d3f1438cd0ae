//! Reads a table out of a peer's memory, while the peer's CPU does nothing.
//!
//! `cargo run --example one_sided_reader [DEVICE]`. Without a device it runs on the soft NIC.

use std::error::Error;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use mlx5_direct::{
    BufferPool, Device, Region, RemoteRead, RemoteRegion, SetupLink, SetupListener, Worker,
};

mod support;

const ROWS: usize = 256;
const ROW_BYTES: usize = 64;
const PER_DOORBELL: usize = 32;
const PATIENCE: Duration = Duration::from_secs(30);

fn own_table(device: &Device, listener: &SetupListener) -> mlx5_direct::Result<()> {
    let mut table = Region::<RemoteRead>::new(device, ROWS * ROW_BYTES)?;
    for (number, row) in table.chunks_mut(ROW_BYTES).enumerate() {
        row.fill(number as u8);
    }
    let worker = Worker::new(device)?;
    let mut qp = worker.reliable(&worker.completion_queue(1)?).build()?;
    let mut link = listener.accept(PATIENCE)?;
    link.connect_queue_pair(&mut qp)?;
    link.send(&table.remote().to_bytes())?;
    // The device serves the reads. This only keeps the table alive until the reader is done.
    link.barrier()
}

fn read_table(device: &Device, owner: SocketAddr) -> Result<(), Box<dyn Error>> {
    let pool = BufferPool::new(device, PER_DOORBELL, ROW_BYTES)?;
    let worker = Worker::new(device)?;
    let cq = worker.completion_queue(PER_DOORBELL)?;
    let mut qp = worker.reliable(&cq).build()?;
    let mut link = SetupLink::connect(owner, PATIENCE)?;
    link.connect_queue_pair(&mut qp)?;
    let table = RemoteRegion::from_bytes(&link.receive()?)?;

    for first in (0..ROWS).step_by(PER_DOORBELL) {
        let mut batch = qp.batch();
        for number in first..first + PER_DOORBELL {
            let row = table
                .at(number * ROW_BYTES, ROW_BYTES)
                .ok_or("the table is too short")?;
            batch.read(pool.take_len(ROW_BYTES)?, row, number as u64)?;
        }
        batch.ring();
        for _ in 0..PER_DOORBELL {
            let done = support::next(&cq)?;
            let number = done.id();
            let row = done.into_buffer().ok_or("a read gives its buffer back")?;
            assert_eq!(row[..], [number as u8; ROW_BYTES]);
        }
    }
    println!("{ROWS} rows read on the {} path", worker.path());
    Ok(link.barrier()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = support::open_device()?;
    let listener = SetupListener::bind("127.0.0.1:0")?;
    thread::scope(|scope| {
        let owner = scope.spawn(|| own_table(&device, &listener));
        read_table(&device, listener.address())?;
        Ok(owner.join().expect("the owner panicked")?)
    })
}

#[test]
fn runs_on_the_soft_nic() {
    main().unwrap();
}
