//! Pins what the compiler must refuse, and beside it what it must accept.
//!
//! Each file in `compile_fail/` breaks one family of rules. When a signature or the compiler's
//! wording changes, run this with `TRYBUILD=overwrite` and check that no error has gone.

use mlx5_direct::*;
use mlx5_softnic::SoftDevice;

#[test]
fn breaking_a_rule_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}

const _WHAT_CROSSES_THREADS: fn() = || {
    fn moves<T: Send>() {}
    fn is_shared<T: Send + Sync>() {}

    moves::<(BufferPool, BufferList, Window, WorkerBuilder, XrcTarget)>();
    moves::<(Completion, Failed)>();
    is_shared::<(Device, ProtectionDomain, Registration, XrcDomain)>();
    is_shared::<(Region<RemoteRead>, Region<RemoteWrite>, Region<Windowed>)>();
    is_shared::<(Buffer, Frozen, Slice)>();
    is_shared::<(Endpoint, Destination, RemoteRegion, Error)>();
};

#[test]
fn posting_inside_the_poll_loop_compiles_and_works() -> Result<()> {
    let nic = SoftDevice::builder().stepped().plug().unwrap();
    let device = Device::open(nic.name())?;
    let (worker, pool) = (Worker::new(&device)?, BufferPool::new(&device, 1, 64)?);
    let cq = worker.completion_queue(16)?;
    let mut qp = worker.reliable(&cq).build()?;
    qp.connect(&qp.endpoint())?;

    qp.receive(pool.take()?, 0)?;
    qp.send_inline(&[0])?;
    let mut heard = Vec::new();
    while nic.step() > 0 {
        for done in cq.poll() {
            if let Some(message) = done?.received() {
                let count = message[0];
                heard.push(count);
                qp.receive(message, 0)?;
                if count < 3 {
                    qp.batch().send_inline(&[count + 1])?;
                }
            }
        }
    }
    assert_eq!(heard, [0, 1, 2, 3]);
    Ok(())
}
