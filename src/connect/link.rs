//! A TCP link that carries addresses before the RDMA traffic starts.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::{Format, listen, resolve};
use crate::transport::Connected;
use crate::verbs::wait_readable;
use crate::{Endpoint, Error, ErrorKind, QueuePair, Result};

/// A frame is this tag, a big-endian `u32` length, and that many bytes.
const FRAME: Format = Format {
    name: "a set-up message",
    tag: *b"m5s\x01",
};
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// A point in time, or never.
#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

impl Deadline {
    fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    fn left(self) -> io::Result<Duration> {
        let left = self.0.map_or(Duration::MAX, |end| {
            end.saturating_duration_since(Instant::now())
        });
        if left.is_zero() {
            Err(io::ErrorKind::TimedOut.into())
        } else {
            Ok(left)
        }
    }
}

/// Waits for peers to open a [`SetupLink`].
#[derive(Debug)]
pub struct SetupListener {
    listener: TcpListener,
    address: SocketAddr,
}

impl SetupListener {
    /// Listens on `address`. With port 0 the system picks one.
    pub fn bind(address: impl ToSocketAddrs + fmt::Debug) -> Result<Self> {
        let listener = listen(&address)?;
        let address = (listener.set_nonblocking(true))
            .and_then(|()| listener.local_addr())
            .map_err(|cause| Error::os("setting the listener up", cause))?;
        Ok(Self { listener, address })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits up to `timeout` for a peer. The link starts with the same time-out, up to a minute.
    ///
    /// If nobody comes, the error is [`PeerUnreachable`](ErrorKind::PeerUnreachable).
    pub fn accept(&self, timeout: Duration) -> Result<SetupLink> {
        let (deadline, address) = (Deadline::after(timeout), self.address);
        loop {
            match self.listener.accept() {
                Ok((stream, peer)) => return SetupLink::new(stream, peer, timeout),
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => {
                    return Err(Error::os(format_args!("accepting on {address}"), cause));
                }
                Err(_) if wait_readable(self.listener.as_fd(), deadline.0)? => {}
                Err(_) => {
                    let message = format!("no peer connected to {address} within {timeout:?}");
                    return Err(Error::new(ErrorKind::PeerUnreachable, message));
                }
            }
        }
    }
}

/// Readable while a peer waits to be accepted. Wait on it; do not accept from it.
impl AsFd for SetupListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// A TCP connection to a peer, for swapping endpoints, regions and other small messages.
///
/// It is neither encrypted nor authenticated, and a key that crosses it opens memory to whoever
/// reads it. Use it on a network that you trust, as RDMA itself requires.
///
/// A call fails with [`PeerUnreachable`](ErrorKind::PeerUnreachable) if the peer hangs up or outlasts
/// the time-out, and with [`PeerGarbled`](ErrorKind::PeerGarbled) if it speaks something else.
#[derive(Debug)]
pub struct SetupLink {
    stream: TcpStream,
    peer: SocketAddr,
    timeout: Duration,
}

impl SetupLink {
    /// The most bytes in one message.
    pub const MAX_MESSAGE: usize = 1 << 16;

    /// Connects to a [`SetupListener`], and keeps trying for `timeout` while there is none yet. It
    /// tries at least once. The link starts with the same time-out, up to a minute.
    pub fn connect(address: impl ToSocketAddrs + fmt::Debug, timeout: Duration) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        let candidates = resolve(&address)?;
        let mut last: io::Error = io::ErrorKind::TimedOut.into();
        for (attempt, peer) in candidates.iter().cycle().enumerate() {
            let left = deadline.left().unwrap_or_default();
            if left.is_zero() && attempt >= candidates.len() {
                break;
            }
            // A candidate that swallows packets must leave time for the others.
            match TcpStream::connect_timeout(
                peer,
                (left / candidates.len() as u32).max(RETRY_PAUSE),
            ) {
                Ok(stream) => return Self::new(stream, *peer, timeout),
                Err(cause) => last = cause,
            }
            thread::sleep(RETRY_PAUSE.min(left));
        }
        let advice = format_args!("check that the peer listens there (tried for {timeout:?})");
        let error = Error::os(format_args!("connecting to {address:?}"), last);
        Err(error.explained(ErrorKind::PeerUnreachable, advice))
    }

    fn new(stream: TcpStream, peer: SocketAddr, timeout: Duration) -> Result<Self> {
        stream
            .set_nodelay(true)
            .map_err(|cause| Error::os("setting TCP_NODELAY", cause))?;
        let timeout = timeout.clamp(RETRY_PAUSE, Duration::from_secs(60));
        Ok(Self {
            stream,
            peer,
            timeout,
        })
    }

    /// The peer's TCP address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// Sets how long each later call may wait for the peer.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Sends one message of up to [`MAX_MESSAGE`](Self::MAX_MESSAGE) bytes.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        Error::check_range(
            "a set-up message's length",
            message.len(),
            0,
            Self::MAX_MESSAGE,
        )?;
        let frame = [&FRAME.tag, &(message.len() as u32).to_be_bytes(), message].concat();
        let sent = self
            .stream
            .set_write_timeout(Some(self.timeout.max(RETRY_PAUSE)));
        sent.and_then(|()| self.stream.write_all(&frame))
            .map_err(|cause| self.lost(cause))
    }

    /// Waits for one message. After an error the link is of no further use.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let deadline = Deadline::after(self.timeout);
        let (mut tag, mut len): ([u8; 4], [u8; 4]) = ([0; 4], [0; 4]);
        self.read(&mut tag, deadline)?;
        FRAME.check(&tag)?;
        self.read(&mut len, deadline)?;
        let len = u32::from_be_bytes(len) as usize;
        if len > Self::MAX_MESSAGE {
            return Err(FRAME.garbled(format_args!("they announce {len} bytes")));
        }
        let mut message: Vec<u8> = vec![0; len];
        self.read(&mut message, deadline).map(|()| message)
    }

    /// Sends `message`, and gives the peer's. Both sides call it.
    pub fn exchange(&mut self, message: &[u8]) -> Result<Vec<u8>> {
        self.send(message)?;
        self.receive()
    }

    /// Waits until the peer has called this too.
    pub fn barrier(&mut self) -> Result<()> {
        match self.exchange(&[])?.len() {
            0 => Ok(()),
            len => Err(FRAME.garbled(format_args!("{len} bytes came in place of a barrier"))),
        }
    }

    /// Swaps endpoints and connects `qp`. Both sides call it; when it returns, both can send.
    pub fn connect_queue_pair<T: Connected>(&mut self, qp: &mut QueuePair<T>) -> Result<()> {
        let peer = Endpoint::from_bytes(&self.exchange(&qp.endpoint().to_bytes())?)?;
        qp.connect(&peer)?;
        self.barrier()
    }

    /// One deadline covers the whole message, so that a peer cannot hold us by trickling it.
    fn read(&mut self, mut into: &mut [u8], deadline: Deadline) -> Result<()> {
        while !into.is_empty() {
            let armed = deadline
                .left()
                .and_then(|left| self.stream.set_read_timeout(Some(left)));
            match armed.and_then(|()| self.stream.read(into)) {
                Ok(0) => return Err(self.lost(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) => into = &mut into[count..],
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(self.lost(cause)),
            }
        }
        Ok(())
    }

    fn lost(&self, cause: io::Error) -> Error {
        let (peer, timeout) = (self.peer, self.timeout);
        let message = match cause.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
                format!("the peer at {peer} did not answer within {timeout:?}")
            }
            io::ErrorKind::UnexpectedEof => format!("the peer at {peer} hung up"),
            _ => format!("the peer at {peer} hung up: {cause}"),
        };
        Error::new(ErrorKind::PeerUnreachable, message)
    }
}

/// Readable when the peer has sent something or hung up. Wait on it; do not read it.
impl AsFd for SetupLink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
