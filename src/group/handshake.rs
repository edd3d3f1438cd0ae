//! What both ends of a call over TCP know.
//!
//! The caller sends its card, and gets one back or a refusal in words. It connects and says so with
//! one byte; the other side then connects and answers with one.

use std::io::{self, Read};
use std::net::TcpStream;

/// Begins a refusal, which is text up to the end of the stream.
pub const REFUSAL: &[u8] = b"m5n\x01";
pub const READY: u8 = b'.';

/// Reads what is there, until `bytes` has `len`. Tells whether it has.
pub fn fill(stream: &TcpStream, bytes: &mut Vec<u8>, len: usize) -> io::Result<bool> {
    let missing = len.saturating_sub(bytes.len());
    match stream.take(missing as u64).read_to_end(bytes) {
        Ok(count) if count < missing => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(cause),
        _ => Ok(bytes.len() >= len),
    }
}

pub fn unblock(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_nonblocking(true)
}
