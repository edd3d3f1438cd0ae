//! A server that answers each request in the buffer that it came in, and a client for it.
//!
//! `cargo run --example rpc_server [DEVICE]`. Without a device it runs on the soft NIC.

use std::error::Error;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use mlx5_direct::{BufferPool, Device, SetupLink, SetupListener, Worker};

mod support;

const CALLS: usize = 1000;
const DEPTH: usize = 16;
const PATIENCE: Duration = Duration::from_secs(30);

fn serve(device: &Device, listener: &SetupListener) -> mlx5_direct::Result<()> {
    let worker = Worker::new(device)?;
    let cq = worker.completion_queue(2 * DEPTH)?;
    let mut qp = worker.reliable(&cq).receive_depth(DEPTH).build()?;
    qp.fill_receives(&BufferPool::new(device, DEPTH, 256)?, 0);
    listener.accept(PATIENCE)?.connect_queue_pair(&mut qp)?;

    // A buffer goes round: received, answered in place, sent, and posted again.
    while cq.wait(PATIENCE)? {
        for done in cq.poll() {
            let done = done?;
            let is_request = done.is_receive();
            match done.into_buffer() {
                Some(goodbye) if is_request && goodbye.is_empty() => return Ok(()),
                Some(mut request) if is_request => {
                    request.make_ascii_uppercase();
                    qp.send(request, 0)?;
                }
                Some(sent) => qp.receive(sent, 0)?,
                None => {}
            }
        }
    }
    Ok(())
}

fn call(device: &Device, server: SocketAddr) -> Result<(), Box<dyn Error>> {
    let worker = Worker::new(device)?;
    let cq = worker.completion_queue(2 * DEPTH)?;
    let mut qp = worker.reliable(&cq).build()?;
    qp.fill_receives(&BufferPool::new(device, 1, 256)?, 0);
    SetupLink::connect(server, PATIENCE)?.connect_queue_pair(&mut qp)?;

    for number in 0..CALLS {
        qp.send_inline(format!("call {number}").as_bytes())?;
        let answer = support::next(&cq)?.received().ok_or("expected an answer")?;
        assert_eq!(&answer[..], format!("CALL {number}").as_bytes());
        qp.receive(answer, 0)?;
    }
    // An empty message says goodbye. It must have left before the queue pair is dropped.
    qp.send((), 0)?;
    support::next(&cq)?;
    println!("{CALLS} calls answered on the {} path", worker.path());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let device = support::open_device()?;
    let listener = SetupListener::bind("127.0.0.1:0")?;
    thread::scope(|scope| {
        let server = scope.spawn(|| serve(&device, &listener));
        call(&device, listener.address())?;
        Ok(server.join().expect("the server panicked")?)
    })
}

#[test]
fn runs_on_the_soft_nic() {
    main().unwrap();
}
