//! The stock `rping` at the other end.
//!
//! In each round its client names a source, which the server reads, and then a sink, to which the
//! server writes the same text. The server answers each with a message of the same size.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Instant;

use crate::support::*;

const ROUNDS: usize = 3;
const SIZE: usize = 9000;

struct Rping(Option<Child>);

impl Rping {
    fn start(role: &str, address: SocketAddr) -> Self {
        let (ip, port) = (address.ip(), address.port());
        let options = format!("{role} -a {ip} -p {port} -C {ROUNDS} -S {SIZE} -v -V");
        let mut command = Command::new("rping");
        command.args(options.split(' '));
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(Some(command.spawn().unwrap()))
    }

    /// What it printed after each `prefix`.
    fn finish(mut self, prefix: &str) -> Vec<String> {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        let complaints = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{}: {complaints}", output.status);
        let printed = String::from_utf8(output.stdout).unwrap();
        let lines = printed.lines().filter_map(|line| line.strip_prefix(prefix));
        lines.map(str::to_owned).collect()
    }
}

impl Drop for Rping {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}

fn advertisement(place: RemoteAddress) -> Vec<u8> {
    let (address, key) = (place.address().get(), place.key().get());
    [
        &address.to_be_bytes()[..],
        &key.to_be_bytes(),
        &(SIZE as u32).to_be_bytes(),
    ]
    .concat()
}

fn advertised(message: &[u8]) -> RemoteAddress {
    assert_eq!(message[12..], (SIZE as u32).to_be_bytes());
    RemoteAddress::new(
        Address::new(u64::from_be_bytes(message[..8].try_into().unwrap())),
        RemoteKey::new(u32::from_be_bytes(message[8..12].try_into().unwrap())),
    )
}

/// The request of a client that has since been killed.
fn abandoned() -> Incoming {
    let mut listener = listen();
    let client = Rping::start("-c", listener.address());
    let incoming = next(&mut listener);
    drop(client);
    // Its kernel withdraws the request in the background. The outcome is the same if that is late.
    thread::sleep(MOMENT);
    incoming
}

in_guest! {
    fn the_engine_serves_the_stock_client() {
        let mut listener = listen();
        let client = Rping::start("-c", listener.address());
        let (mut end, mut texts) = (End::new(), Vec::new());
        let mut connection = next(&mut listener).accept(&mut end.qp, b"", PATIENCE)?;
        // rping offers to serve one read at a time.
        assert_eq!(end.qp.query()?.reads_issued, Some(1));
        for round in 0..ROUNDS {
            let source = advertised(&end.message());
            end.qp.read(end.pool.take_len(SIZE)?, source, 0)?;
            let text = end.next()?.into_buffer().unwrap();
            assert!(text.starts_with(format!("rdma-ping-{round}: ").as_bytes()));
            texts.push(String::from_utf8(text[..SIZE - 1].to_vec())?);
            end.qp.send_inline(&[0; 16])?;
            let sink = advertised(&end.message());
            end.qp.write(text, sink, 0)?;
            end.next()?;
            end.qp.send_inline(&[0; 16])?;
        }
        assert!(connection.wait_disconnected(PATIENCE)?);
        // With -V it has also compared what came back with what it offered.
        assert!(client.finish("ping data: ") == texts);
    }

    fn the_engine_is_a_client_of_the_stock_server() {
        // Below the range from which the other tests are given their ports.
        let address: SocketAddr = format!("{HERE}:7174").parse()?;
        let (server, start) = (Rping::start("-s", address), Instant::now());
        let (mut end, mut texts) = (End::new(), Vec::new());
        let connection = loop {
            match end.connect(address, b"") {
                Err(failure) if failure.to_string().contains("nothing listens") => {
                    assert!(start.elapsed() < PATIENCE, "{failure}");
                    thread::sleep(MOMENT);
                }
                outcome => break outcome?,
            }
        };
        let region = Region::<RemoteWrite>::new(&end.device, 2 * SIZE)?;
        for round in 0..ROUNDS {
            let mut random = fastrand::Rng::with_seed(round as u64);
            let text: String = (1..SIZE).map(|_| random.alphanumeric()).collect();
            region.write(0, text.as_bytes())?;
            for offset in [0, SIZE] {
                end.say(&advertisement(region.remote().start().offset(offset)));
                assert_eq!(end.message().len(), 16);
            }
            let mut echoed = vec![0; SIZE - 1];
            region.read(SIZE, &mut echoed)?;
            assert!(echoed == text.as_bytes());
            texts.push(text);
        }
        connection.disconnect(&mut end.qp)?;
        assert!(server.finish("server ping data: ") == texts);
    }

    fn the_stock_client_is_rejected() {
        let mut listener = listen();
        let mut client = Rping::start("-c", listener.address());
        next(&mut listener).reject(b"no")?;
        let output = client.0.take().unwrap().wait_with_output()?;
        let complaints = String::from_utf8(output.stderr)?;
        assert!(complaints.contains("RDMA_CM_EVENT_REJECTED, error 28"), "{complaints}");
    }

    fn accepting_a_client_that_has_left_says_so() {
        let outcome = abandoned().accept(&mut End::new().qp, b"", PATIENCE);
        assert_error(outcome, ErrorKind::PeerUnreachable, "gave up");
    }

    fn rejecting_a_client_that_has_left_is_no_error() {
        abandoned().reject(b"late")?;
    }

    fn a_killed_peer_is_a_disconnection() {
        let mut listener = listen();
        let (client, mut end) = (Rping::start("-c", listener.address()), End::new());
        let mut connection = next(&mut listener).accept(&mut end.qp, b"", PATIENCE)?;
        assert_eq!(end.message().len(), 16);
        assert!(!connection.wait_disconnected(MOMENT)?);
        drop(client);
        assert!(connection.wait_disconnected(PATIENCE)?);
    }
}
