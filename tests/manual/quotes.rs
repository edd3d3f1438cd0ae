//! Makes the mistakes of docs/troubleshooting.md, and holds its quotations to what they give.

use std::fmt::{Debug, Display};
use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use mlx5_direct::group::Group;
use mlx5_direct::message::{Messenger, Rank};
use mlx5_direct::packet::Interface;
use mlx5_direct::*;
use mlx5_softnic::{Link, PortConfig, SoftDevice, SoftDeviceBuilder};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::page::Page;

type Outcome<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const NOW: Duration = Duration::ZERO;
const PATIENCE: Duration = Duration::from_secs(60);
const LOOPBACK: &str = "127.0.0.1:0";

/// The texts of the errors so far.
#[derive(Default)]
struct Said(Vec<String>);

impl Said {
    #[track_caller]
    fn by(&mut self, result: std::result::Result<impl Debug, impl Display>) {
        self.0.push(result.unwrap_err().to_string());
    }

    /// Repeats `attempt` until it is refused.
    fn in_the_end<E: Display>(&mut self, mut attempt: impl FnMut() -> Result<(), E>) {
        self.by((0..1000).try_for_each(|_| attempt()));
    }

    fn has(&self, quote: &str) -> bool {
        self.0.iter().any(|text| {
            let mut parts = quote.split('…');
            let rest = parts.try_fold(&text[..], |rest, part| Some(rest.split_once(part)?.1));
            rest.is_some()
        })
    }
}

struct Host {
    worker: Worker,
    cq: CompletionQueue,
    pool: BufferPool,
    device: Device,
    nic: SoftDevice,
}

impl Host {
    fn new(nic: SoftDeviceBuilder) -> Outcome<Self> {
        let nic = nic.stepped().plug()?;
        let device = Device::open(nic.name())?;
        let worker = Worker::new(&device)?;
        Ok(Self {
            cq: worker.completion_queue(256)?,
            pool: BufferPool::new(&device, 8, 8192)?,
            worker,
            device,
            nic,
        })
    }

    fn reliable(&self) -> QueuePairBuilder<transport::Reliable> {
        self.worker.reliable(&self.cq)
    }

    fn pair(&self) -> Outcome<(QueuePair, QueuePair)> {
        let options = ConnectOptions::new().rnr_retries(1);
        let make = || self.reliable().connect_options(options).build();
        let (mut a, mut b) = (make()?, make()?);
        a.connect(&b.endpoint())?;
        b.connect(&a.endpoint())?;
        Ok((a, b))
    }

    fn failures(&self, said: &mut Said) {
        while self.nic.step() > 0 {}
        let failures = self.cq.poll().filter_map(|done| done.err());
        said.0.extend(failures.map(|failed| failed.to_string()));
    }
}

fn on_ethernet() -> SoftDeviceBuilder {
    SoftDevice::builder().port(PortConfig::new(Link::Roce))
}

fn set_up(said: &mut Said) -> Outcome {
    drop(SoftDevice::builder().plug()?);
    said.by(Device::open_first());
    let host = Host::new(on_ethernet())?;
    said.by(Device::open("eth0"));
    said.by(host.reliable().send_depth(32_768).max_inline(892).build());
    let mut qp = host.reliable().build()?;
    for index in [2, 1].map(GidIndex::new) {
        said.by(qp.connect(&host.reliable().gid_index(index).build()?.endpoint()));
    }
    said.by(host.pair()?.0.connect(&qp.endpoint()));
    host.nic.set_port_up(1, false);
    said.by(host.reliable().build());

    let listener = SetupListener::bind(LOOPBACK)?;
    let address = listener.address();
    let mut stranger = TcpStream::connect(address)?;
    stranger.write_all(b"GET / HTTP/1.1\r\n")?;
    said.by(listener.accept(PATIENCE)?.receive());
    // Bound and not listening, so the port stays this test's own.
    let deaf = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?;
    deaf.bind(&LOOPBACK.parse::<std::net::SocketAddr>()?.into())?;
    let address = deaf.local_addr()?.as_socket().ok_or("no address")?;
    said.by(SetupLink::connect(address, NOW));
    Ok(())
}

fn posts(said: &mut Said) -> Outcome {
    let host = Host::new(SoftDevice::builder())?;
    said.by(host.reliable().build()?.send_inline(b"early"));
    let (mut a, mut b) = host.pair()?;
    said.by(a.send(&[0; 100], 0));
    let list = [host.pool.copy_of(b"a")?, host.pool.copy_of(b"b")?];
    said.by(a.send(BufferList::from_iter(list), 0));
    let mut datagram = host.worker.datagram(&host.cq).build()?;
    let to = datagram.destination(&datagram.endpoint())?;
    said.by(datagram.send_to(host.pool.take_len(8192)?, &to, 0));
    said.in_the_end(|| a.send_inline(b"never polled"));
    b.fill_receives(&host.pool, 0);
    said.by(host.pool.take());

    let mut crowded = host
        .worker
        .reliable(&host.worker.completion_queue(8)?)
        .build()?;
    crowded.connect(&crowded.endpoint())?;
    crowded.fill_receives(&BufferPool::new(&host.device, 128, 8)?, 0);
    said.by(crowded.send_inline(b"no room"));
    Ok(())
}

fn requests(said: &mut Said) -> Outcome {
    let host = Host::new(on_ethernet())?;
    let (mut alone, _) = host.pair()?;
    alone.send_inline(b"to the dead")?;
    alone.send_inline(b"behind it")?;
    let mut unready = host.pair()?;
    unready.0.send_inline(b"no receive")?;
    let mut short = host.pair()?;
    short
        .1
        .receive(BufferPool::new(&host.device, 1, 4)?.take()?, 0)?;
    short.0.send_inline(b"too long")?;
    let mut stale = host.pair()?;
    let dropped = Region::<RemoteWrite>::new(&host.device, 64)?.remote();
    stale.0.write_inline(b"too late", dropped.start())?;
    let mut foreign = host.pair()?;
    let opened_again = Device::open(host.device.name())?;
    foreign.1.receive(host.pool.take()?, 0)?;
    foreign
        .0
        .send(BufferPool::new(&opened_again, 1, 8)?.copy_of(b"a")?, 0)?;
    host.failures(said);
    Ok(())
}

fn messages(said: &mut Said) -> Outcome {
    let nic = SoftDevice::builder().plug()?;
    let options = Messenger::builder(&Device::open(nic.name())?)
        .receive_buffers(15)
        .send_buffers(8);
    let (mut messenger, me) = (options.clone().build()?, Rank::new(0));
    let address = messenger.add_peer(me)?;
    messenger.connect(me, &address)?;
    messenger.send(me, 0, b"four", PATIENCE)?;
    said.by(messenger.receive(me, &mut [0u8; 3], PATIENCE));
    said.by(messenger.send(me, 0, &[0u8; 5000], NOW));
    nic.set_port_up(1, false);
    let lost = messenger.start_send(me, 0, vec![0u8; 5000]);
    said.by(messenger.wait(lost, PATIENCE));
    nic.set_port_up(1, true);

    let group = || Group::builder_with(options.clone()).timeout(NOW);
    said.by(group().from_launcher());
    said.by(group().join::<&str>(me, &[])?.write(me, 0, &1u64, NOW));
    said.by(group().from_addresses(me, &[LOOPBACK; 2]));
    Ok(())
}

/// It gives up capabilities, and so has a thread of its own.
fn without_privileges(said: &mut Said) -> Outcome {
    let mut sets = capabilities(None)?;
    sets.effective -= CapabilitySet::NET_RAW | CapabilitySet::IPC_LOCK;
    set_capabilities(None, sets)?;
    let infiniband = Host::new(SoftDevice::builder())?;
    said.by(Interface::open(infiniband.device.name()));
    let host = Host::new(on_ethernet().require_net_raw())?;
    said.by(Interface::open("no-such-thing"));
    let interface = Interface::on_port(&host.device, PortNumber::new(1))?;
    said.by(interface.receiver(&host.worker).build());

    let current = Some(64 << 10);
    setrlimit(
        Resource::Memlock,
        Rlimit {
            current,
            ..getrlimit(Resource::Memlock)
        },
    )?;
    said.by(BufferPool::new(&host.device, 32, 4096));
    Ok(())
}

/// The only test here that opens a device, since it changes the whole process.
#[test]
#[allow(unsafe_code)]
fn troubleshooting_quotes_real_errors() {
    for launcher in ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"] {
        // SAFETY: no thread of this program has called into C yet.
        unsafe { std::env::remove_var(launcher) };
    }
    let mut said = Said::default();
    for mistakes in [set_up, posts, requests, messages, without_privileges] {
        std::thread::scope(|scope| _ = scope.spawn(|| mistakes(&mut said).unwrap()));
    }
    let cells = Page::read("docs/troubleshooting.md").first_cells;
    let quotes = cells.iter().filter(|(head, _)| head == "It says");
    let (real, unreal): (Vec<_>, Vec<_>) = quotes.partition(|(_, quote)| said.has(quote));
    assert!(
        unreal.is_empty() && !real.is_empty(),
        "{unreal:#?}\n{:#?}",
        said.0
    );
}
