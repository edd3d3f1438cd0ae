//! The TCP link that carries addresses, on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType};

use crate::support::*;

on_both_paths!(two_threads_connect_and_share_a_region);

const SHORT: Duration = Duration::from_millis(50);

fn listener() -> SetupListener {
    SetupListener::bind("127.0.0.1:0").unwrap()
}

/// A link whose other end the test plays by hand.
fn link_to_stranger() -> Outcome<(SetupLink, TcpStream)> {
    let listener = listener();
    let stranger = TcpStream::connect(listener.address())?;
    Ok((listener.accept(PATIENCE)?, stranger))
}

/// A port that is the test's own, and refuses connections until the socket listens.
fn silent_port() -> Outcome<(std::os::fd::OwnedFd, SocketAddr)> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
    let address = SocketAddr::try_from(rustix::net::getsockname(&socket)?)?;
    Ok((socket, address))
}

fn two_threads_connect_and_share_a_region(lab: &Lab) -> Outcome {
    let (listener, builder) = (listener(), lab.worker_on(&lab.device));
    let address = listener.address();
    let server = thread::spawn(move || -> Result<Vec<u8>> {
        let worker = builder.build()?;
        let mut qp = worker.reliable(&worker.completion_queue(8)?).build()?;
        let region = Region::<RemoteWrite>::new(&worker, 8)?;
        let mut link = listener.accept(PATIENCE)?;
        link.connect_queue_pair(&mut qp)?;
        link.send(&region.remote().to_bytes())?;
        link.barrier()?;
        Ok(bytes_at(&region, 0, 5))
    });
    let (mut link, mut a) = (SetupLink::connect(address, PATIENCE)?, lab.end(|qp| qp));
    assert_eq!(link.peer(), address);
    link.connect_queue_pair(&mut a)?;
    a.write(
        b"hello",
        RemoteRegion::from_bytes(&link.receive()?)?.start(),
        0,
    )?;
    a.done();
    link.barrier()?;
    assert_eq!(server.join().unwrap()?, b"hello");
    Ok(())
}

#[test]
fn a_frame_has_its_golden_bytes() -> Outcome {
    let (mut link, mut stranger) = link_to_stranger()?;
    stranger.write_all(b"m5s\x01\0\0\0\x04ping")?;
    assert_eq!(link.exchange(b"pong!")?, b"ping");
    drop(link);
    let mut sent: Vec<u8> = Vec::new();
    stranger.read_to_end(&mut sent)?;
    assert_eq!(sent, b"m5s\x01\0\0\0\x05pong!");
    Ok(())
}

#[test]
fn the_longest_message_crosses_both_ways_at_once_and_a_longer_is_refused() -> Outcome {
    let listener = listener();
    let mut near = SetupLink::connect(listener.address(), PATIENCE)?;
    let mut far = listener.accept(PATIENCE)?;
    let message = |seed| pattern(seed, SetupLink::MAX_MESSAGE);
    let too_long = near.send(&[0; SetupLink::MAX_MESSAGE + 1]);
    assert_error(too_long, ErrorKind::Limit, &["65537", "65536"]);
    let other = thread::spawn(move || far.exchange(&message(2)));
    assert!(near.exchange(&message(1))? == message(2));
    assert!(other.join().unwrap()? == message(1));
    Ok(())
}

#[test]
fn a_client_waits_for_a_late_listener() -> Outcome {
    let (socket, address) = silent_port()?;
    let client = thread::spawn(move || SetupLink::connect(address, PATIENCE));
    thread::sleep(SHORT);
    rustix::net::listen(&socket, 1)?;
    assert_eq!(client.join().unwrap()?.peer(), address);
    Ok(())
}

#[test]
fn an_absent_peer_is_named() -> Outcome {
    let ((_socket, address), kind) = (silent_port()?, ErrorKind::PeerUnreachable);
    for timeout in [SHORT, Duration::ZERO] {
        let phrases = [&address.to_string(), "refused", "listens there"];
        assert_error(SetupLink::connect(address, timeout), kind, &phrases);
    }
    let (invalid, advice) = (ErrorKind::InvalidInput, &["HOST:PORT"]);
    assert_error(SetupLink::connect("127.0.0.1", SHORT), invalid, advice);
    assert_error(SetupListener::bind("127.0.0.1"), invalid, advice);
    let listener = listener();
    let address = listener.address().to_string();
    assert_error(
        listener.accept(SHORT),
        kind,
        &["no peer connected", &address],
    );
    assert_error(
        SetupListener::bind(&address),
        ErrorKind::System,
        &[&address, "in use"],
    );
    Ok(())
}

#[test]
fn a_peer_that_stalls_or_hangs_up_is_named() -> Outcome {
    for sent in [&b""[..], b"m5", b"m5s\x01\0\0\0\x09half"] {
        let (mut link, mut stranger) = link_to_stranger()?;
        let peer = link.peer().to_string();
        stranger.write_all(sent)?;
        link.set_timeout(SHORT);
        assert_error(
            link.receive(),
            ErrorKind::PeerUnreachable,
            &[&peer, "did not answer"],
        );

        let (mut link, mut stranger) = link_to_stranger()?;
        stranger.write_all(sent)?;
        drop(stranger);
        assert_error(link.receive(), ErrorKind::PeerUnreachable, &["hung up"]);
    }
    Ok(())
}

#[test]
fn a_garbled_peer_is_named() -> Outcome {
    let cases: [(&[u8], &str); 4] = [
        (b"SSH-2.0-OpenSSH\r\n", "they begin \"SSH-\""),
        (b"m5s\x02\0\0\0\0", "version 2"),
        (b"m5s\x01\xff\xff\xff\xff", "announce 4294967295 bytes"),
        (b"m5s\x01\0\0\0\x01x", "in place of a barrier"),
    ];
    for (sent, reason) in cases {
        let (mut link, mut stranger) = link_to_stranger()?;
        stranger.write_all(sent)?;
        assert_error(link.barrier(), ErrorKind::PeerGarbled, &[reason]);
    }
    Ok(())
}
