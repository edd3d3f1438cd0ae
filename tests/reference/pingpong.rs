//! An engine program as the peer of the stock `ibv_rc_pingpong -c`, each process on a soft NIC.
//!
//! That program sends from the buffer that it receives into, so it echoes. It exits with 0 on bad
//! data, which only its server looks for: it wants a zero at the start of each page.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use mlx5_direct::{
    Buffer, BufferPool, CompletionQueue, Device, Endpoint, Gid, Lid, Path, PortNumber, Psn, QpKind,
    QpNumber, QueuePair, Worker,
};
use mlx5_softnic::{Link, PortConfig, SoftDevice};
use rustix::param::page_size;

const ITERATIONS: u8 = 20;
const PATIENCE: Duration = Duration::from_secs(60);
/// `LID:QPN:PSN:GID` in hexadecimal, and a NUL.
const ADDRESS_BYTES: usize = 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1;
const DONE: &[u8; 5] = b"done\0";
const COMPLAINT: &str = "invalid data";

#[test]
fn the_stock_server_accepts_and_echoes_what_the_engine_sends() {
    for (path, link) in [(Path::Direct, Link::InfiniBand), (Path::Verbs, Link::Roce)] {
        let output = as_client(path, link, 0);
        assert!(!output.contains(COMPLAINT), "{output}");
    }
}

#[test]
fn the_stock_server_does_complain_of_wrong_bytes() {
    let output = as_client(Path::Direct, Link::InfiniBand, 1);
    assert!(output.contains(COMPLAINT), "{output}");
}

#[test]
fn the_engine_serves_the_stock_client() {
    for (path, link) in [(Path::Direct, Link::Roce), (Path::Verbs, Link::InfiniBand)] {
        let mut end = End::new(path, link);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let mut peer = end.start_peer(port, &["127.0.0.1"]);
        let mut socket = peer.await_socket(|| Ok(listener.accept()?.0));
        end.connect_to_address_from(&mut socket);
        end.write_address(&mut socket);
        let mut done = [0; DONE.len()];
        socket.read_exact(&mut done).unwrap();
        assert_eq!(&done, DONE);

        let mut expected = with_page_starts(vec![0x7b; message_bytes()], 0);
        for iteration in 0..ITERATIONS {
            assert!(end.next_message()[..] == expected, "message {iteration}");
            expected = message(iteration, 0);
            end.send(&expected);
        }
        let output = end.finish(peer);
        assert!(!output.contains(COMPLAINT), "{output}");
    }
}

/// Gives what the server printed.
fn as_client(path: Path, link: Link, page_start: u8) -> String {
    let mut end = End::new(path, link);
    let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|probe| probe.local_addr());
    let address = free.unwrap();
    let mut peer = end.start_peer(address.port(), &[]);
    let mut socket = peer.await_socket(|| TcpStream::connect(address));
    end.write_address(&mut socket);
    end.connect_to_address_from(&mut socket);
    socket.write_all(DONE).unwrap();
    for iteration in 0..ITERATIONS {
        let sent = message(iteration, page_start);
        end.send(&sent);
        assert!(end.next_message()[..] == sent, "echo {iteration}");
    }
    end.finish(peer)
}

fn message_bytes() -> usize {
    2 * page_size() + 100
}

fn message(seed: u8, page_start: u8) -> Vec<u8> {
    let mut bytes = vec![0; message_bytes()];
    fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
    with_page_starts(bytes, page_start)
}

fn with_page_starts(mut bytes: Vec<u8>, value: u8) -> Vec<u8> {
    let starts = bytes.iter_mut().step_by(page_size());
    starts.for_each(|byte| *byte = value);
    bytes
}

/// The engine's end.
struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    pool: BufferPool,
    sends_under_way: usize,
    link: Link,
    gid_index: u8,
    _nic: SoftDevice,
    fabric: tempfile::TempDir,
}

impl End {
    fn new(path: Path, link: Link) -> Self {
        let fabric = tempfile::tempdir().unwrap();
        let nic = SoftDevice::builder().port(PortConfig::new(link));
        let nic = nic.fabric(fabric.path()).plug().unwrap();
        let device = Device::open(nic.name()).unwrap();
        let worker = Worker::builder(&device).path(path).build().unwrap();
        let cq = worker.completion_queue(64).unwrap();
        let mut qp = worker.reliable(&cq).build().unwrap();
        let pool = BufferPool::new(&device, 2 * usize::from(ITERATIONS), message_bytes()).unwrap();
        for _ in 0..ITERATIONS {
            qp.receive(pool.take().unwrap(), 0).unwrap();
        }
        Self {
            qp,
            cq,
            pool,
            sends_under_way: 0,
            link,
            gid_index: device.default_gid(PortNumber::new(1)).unwrap().index.get(),
            _nic: nic,
            fabric,
        }
    }

    fn start_peer(&self, port: u16, server: &[&str]) -> Peer {
        // Cargo builds a dependency's shared library beside the tests.
        let test = env::current_exe().unwrap();
        let library = test.with_file_name("libmlx5_softnic.so");
        assert!(library.exists(), "{} is missing", library.display());
        let mut command = Command::new("ibv_rc_pingpong");
        command
            .env("LD_PRELOAD", library)
            .env("MLX5_SOFTNIC_FABRIC", self.fabric.path())
            .env("MLX5_SOFTNIC_LINK", "ib")
            .args(["-c", &format!("-p{port}"), &format!("-n{ITERATIONS}")])
            .arg(format!("-s{}", message_bytes()));
        if self.link == Link::Roce {
            command.env("MLX5_SOFTNIC_LINK", "roce");
            command.arg(format!("-g{}", self.gid_index));
        }
        let child = command.args(server).stdout(Stdio::piped()).spawn();
        Peer(child.expect("ibv_rc_pingpong, of the package ibverbs-utils, is installed"))
    }

    fn write_address(&self, socket: &mut TcpStream) {
        let own = self.qp.endpoint();
        let (lid, qp, psn) = (own.lid.get(), own.qp.get(), own.psn.get());
        // A GID that is not zero makes the peer add a global route header.
        let gid = own.gid.filter(|_| self.link == Link::Roce);
        let gid = u128::from_be_bytes(gid.unwrap_or_default().get());
        let text = format!("{lid:04x}:{qp:06x}:{psn:06x}:{gid:032x}\0");
        socket.write_all(text.as_bytes()).unwrap();
    }

    fn connect_to_address_from(&mut self, socket: &mut TcpStream) {
        let mut text = [0; ADDRESS_BYTES];
        socket.read_exact(&mut text).unwrap();
        let fields = str::from_utf8(&text[..ADDRESS_BYTES - 1]).unwrap();
        let mut fields = fields.split(':');
        let [lid, qp, psn, gid] =
            [(); 4].map(|()| u128::from_str_radix(fields.next().unwrap(), 16).unwrap());
        let mut peer = Endpoint::new(QpKind::Reliable, QpNumber::new(qp as u32));
        (peer.lid, peer.psn) = (Lid::new(lid as u16), Psn::new(psn as u32));
        peer.gid = (gid != 0).then(|| Gid::new(gid.to_be_bytes()));
        self.qp.connect(&peer).unwrap();
    }

    fn send(&mut self, bytes: &[u8]) {
        self.qp.send(self.pool.copy_of(bytes).unwrap(), 0).unwrap();
        self.sends_under_way += 1;
    }

    /// Takes one completion, and gives its message if it has one.
    fn advance(&mut self) -> Option<Buffer> {
        assert!(self.cq.wait(PATIENCE).unwrap(), "the peer went quiet");
        let done = self.cq.poll().next()?.unwrap();
        self.sends_under_way -= usize::from(!done.is_receive());
        done.received()
    }

    fn next_message(&mut self) -> Buffer {
        loop {
            if let Some(message) = self.advance() {
                return message;
            }
        }
    }

    /// Sees the exchange out, and gives what the peer printed.
    fn finish(mut self, mut peer: Peer) -> String {
        while self.sends_under_way > 0 {
            assert!(self.advance().is_none(), "the peer sent one too many");
        }
        let mut output = String::new();
        let stdout = peer.0.stdout.as_mut().unwrap();
        stdout.read_to_string(&mut output).unwrap();
        assert!(peer.0.wait().unwrap().success(), "{output}");
        assert!(output.contains(&format!("{ITERATIONS} iters")), "{output}");
        output
    }
}

/// The stock program, which would spin for ever if a test failed.
struct Peer(Child);

impl Peer {
    fn await_socket(&mut self, attempt: impl Fn() -> std::io::Result<TcpStream>) -> TcpStream {
        let start = Instant::now();
        loop {
            match attempt() {
                Ok(socket) => {
                    socket.set_read_timeout(Some(PATIENCE)).unwrap();
                    return socket;
                }
                Err(error) => {
                    let early = [ErrorKind::WouldBlock, ErrorKind::ConnectionRefused];
                    assert!(early.contains(&error.kind()), "{error}");
                }
            }
            assert_eq!(self.0.try_wait().unwrap(), None, "the peer has ended");
            assert!(start.elapsed() < PATIENCE, "the peer never connected");
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
