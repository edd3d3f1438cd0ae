//! The guest's addresses, and one end of a connection.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use mlx5_direct::cm::*;
pub use mlx5_direct::*;
use rustix::event::{PollFd, PollFlags};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const MOMENT: Duration = Duration::from_millis(200);

pub const DEVICE: &str = "rxe0";
pub const HERE: &str = "192.0.2.1";
pub const HERE_V6: &str = "[2001:db8::1]";
/// On the device's network, where packets vanish.
pub const SILENT: &str = "192.0.2.2";

/// The guest has no way out, so only there may a test name any address that it likes.
pub fn assert_in_guest() {
    let mark = std::env::var_os("MLX5_DIRECT_TEST_GUEST");
    assert!(mark.is_some(), "run scripts/test-softroce");
}

pub fn listen() -> Listener {
    Listener::bind(format!("{HERE}:0")).unwrap()
}

pub fn next(listener: &mut Listener) -> Incoming {
    listener
        .next_incoming(PATIENCE)
        .unwrap()
        .expect("a request")
}

/// Gives the next request to `answer`, on a thread of its own.
pub fn serve<T: Send + 'static>(
    mut listener: Listener,
    answer: impl FnOnce(Incoming) -> T + Send + 'static,
) -> (SocketAddr, JoinHandle<T>) {
    let address = listener.address();
    (address, thread::spawn(move || answer(next(&mut listener))))
}

pub struct End {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub pool: BufferPool,
    pub device: Device,
}

impl End {
    /// A queue pair with one receive posted.
    pub fn new() -> Self {
        Self::with(DEVICE, ConnectOptions::new())
    }

    pub fn with(device: &str, options: ConnectOptions) -> Self {
        let device = Device::open(device).unwrap();
        let worker = Worker::new(&device).unwrap();
        let cq = worker.completion_queue(16).unwrap();
        let builder = worker.reliable(&cq).send_depth(8).receive_depth(4);
        let mut end = Self {
            qp: builder.connect_options(options).build().unwrap(),
            cq,
            pool: BufferPool::new(&device, 4, 16384).unwrap(),
            device,
        };
        end.post_receive();
        end
    }

    pub fn post_receive(&mut self) {
        self.qp.receive(self.pool.take().unwrap(), 0).unwrap();
    }

    pub fn connect(&mut self, to: SocketAddr, data: &[u8]) -> Result<Connection, ConnectError> {
        Outgoing::resolve(to, PATIENCE)?.connect(&mut self.qp, data, PATIENCE)
    }

    pub fn next(&self) -> Result<Completion, Failed> {
        let start = Instant::now();
        loop {
            if let Some(outcome) = self.cq.poll().next() {
                return outcome;
            }
            assert!(start.elapsed() < PATIENCE, "no completion came");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// The next message; its receive is posted again.
    pub fn message(&mut self) -> Vec<u8> {
        loop {
            if let Some(buffer) = self.next().unwrap().received() {
                self.post_receive();
                return buffer.to_vec();
            }
        }
    }

    pub fn say(&mut self, message: &[u8]) {
        let buffer = self.pool.copy_of(message).unwrap();
        self.qp.send(buffer, 0).unwrap();
    }

    /// Checks that the peer, which runs `echo`, sends back a message of several packets.
    pub fn assert_echoed(&mut self) {
        let message = pattern(10_000);
        self.say(&message);
        assert!(self.message() == message);
    }
}

/// Accepts, sends the first message back, and waits for the peer to leave.
pub fn echo(incoming: Incoming, data: &[u8]) -> Connection {
    let mut end = End::with(incoming.device_name(), ConnectOptions::new());
    let mut connection = incoming.accept(&mut end.qp, data, PATIENCE).unwrap();
    let message = end.message();
    end.say(&message);
    assert!(connection.wait_disconnected(PATIENCE).unwrap());
    connection
}

/// `len` bytes that depend on `len`, none of them zero.
pub fn pattern(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| random.u8(1..)).collect()
}

pub fn padded(data: &[u8], len: usize) -> Vec<u8> {
    [data, &vec![0; len - data.len()]].concat()
}

pub fn is_readable(source: &impl AsFd, timeout: Duration) -> bool {
    let mut watched = [PollFd::new(source, PollFlags::IN)];
    rustix::event::poll(&mut watched, Some(&timeout.try_into().unwrap())).unwrap() == 1
}

#[track_caller]
pub fn assert_error(result: Result<impl Debug, impl Into<Error>>, kind: ErrorKind, phrase: &str) {
    let error: Error = result.map_err(Into::into).unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(phrase),
        "{error:?}"
    );
}
