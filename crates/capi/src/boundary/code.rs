//! The codes that calls return and completions carry.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use mlx5_direct::{ErrorKind, PostError, Status};
use strum::{EnumIter, EnumMessage, IntoEnumIterator};

use self::m5d_code::*;

/// What a call returns, and the status of a completion. Later versions may add negative codes.
// Each variant's comment is also its text at run time, so it keeps to one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, EnumMessage)]
#[repr(C)]
pub enum m5d_code {
    /// success
    M5D_OK = 0,
    /// a pointer that the call needs is null
    M5D_E_NULL = -1,
    /// an argument makes no sense, or does not belong with the others
    M5D_E_INVALID = -2,
    /// a size or count is past what the device or the library allows
    M5D_E_LIMIT = -3,
    /// the device, the path or this version of the library cannot do that
    M5D_E_UNSUPPORTED = -4,
    /// the host has no such RDMA device or interface
    M5D_E_NO_DEVICE = -5,
    /// the port is not active
    M5D_E_PORT_DOWN = -6,
    /// a GID, LID or IP address is missing, or cannot reach the peer's
    M5D_E_ADDRESS = -7,
    /// the process may not pin that much memory; raise ulimit -l
    M5D_E_MEMORY_LOCK = -8,
    /// the process lacks a capability, or access to the device
    M5D_E_PERMISSION = -9,
    /// the queue pair refused a change of state
    M5D_E_TRANSITION = -10,
    /// the peer did not answer, or hung up
    M5D_E_PEER_UNREACHABLE = -11,
    /// the peer's bytes are not what this library speaks
    M5D_E_PEER_GARBLED = -12,
    /// the device has failed the queue
    M5D_E_QUEUE_FAILED = -13,
    /// the operating system or the driver failed
    M5D_E_SYSTEM = -14,
    /// a bug in the library stopped the call; the objects that it was given are of no further use
    M5D_E_INTERNAL = -15,
    /// the time ran out; nothing is known to be wrong with the peer
    M5D_E_TIMED_OUT = -16,

    /// the queue or its completion queue is full; poll, then post again
    M5D_E_FULL = -32,
    /// the queue pair is not connected
    M5D_E_NOT_CONNECTED = -33,
    /// the queue pair's transport has no such operation
    M5D_E_TRANSPORT = -34,
    /// the data is longer than the queue pair's max_inline
    M5D_E_INLINE_TOO_LONG = -35,
    /// the message is longer than the queue pair's max_message
    M5D_E_MESSAGE_TOO_LONG = -36,
    /// the list has more pieces than the queue's max_gather or max_scatter
    M5D_E_TOO_MANY_PIECES = -37,

    /// flushed: the queue pair failed or was reset first; see its earliest failure
    M5D_E_FLUSHED = -64,
    /// the message is longer than the receive's memory, or than the port allows
    M5D_E_LOCAL_LENGTH = -65,
    /// the device or its provider found the request malformed
    M5D_E_LOCAL_OPERATION = -66,
    /// the local key is wrong, is of another protection domain, or does not cover the memory
    M5D_E_LOCAL_PROTECTION = -67,
    /// a peer's write named memory here that it may not write
    M5D_E_LOCAL_ACCESS = -68,
    /// the peer's answer broke the protocol
    M5D_E_BAD_RESPONSE = -69,
    /// the peer's receive is too small, or its queue pair does not allow the operation
    M5D_E_REMOTE_INVALID_REQUEST = -70,
    /// the remote key is wrong, or its region does not cover the range or allow the access
    M5D_E_REMOTE_ACCESS = -71,
    /// the peer could not carry out the request, or gave up on it
    M5D_E_REMOTE_OPERATION = -72,
    /// retries exceeded: the peer is gone, not connected, or unreachable at its address
    M5D_E_RETRIES_EXCEEDED = -73,
    /// the peer posted no receive in time
    M5D_E_RECEIVER_NOT_READY = -74,
    /// the request failed in a way that has no code of its own
    M5D_E_REQUEST_FAILED = -75,
}

impl From<ErrorKind> for m5d_code {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::NoDevice => M5D_E_NO_DEVICE,
            ErrorKind::PortDown => M5D_E_PORT_DOWN,
            ErrorKind::Address => M5D_E_ADDRESS,
            ErrorKind::MemoryLock => M5D_E_MEMORY_LOCK,
            ErrorKind::Permission => M5D_E_PERMISSION,
            ErrorKind::Limit => M5D_E_LIMIT,
            ErrorKind::InvalidInput | ErrorKind::Post => M5D_E_INVALID,
            ErrorKind::Unsupported => M5D_E_UNSUPPORTED,
            ErrorKind::Transition => M5D_E_TRANSITION,
            ErrorKind::PeerUnreachable | ErrorKind::Rejected => M5D_E_PEER_UNREACHABLE,
            ErrorKind::PeerGarbled => M5D_E_PEER_GARBLED,
            ErrorKind::TimedOut => M5D_E_TIMED_OUT,
            ErrorKind::Completion => M5D_E_QUEUE_FAILED,
            _ => M5D_E_SYSTEM,
        }
    }
}

impl From<PostError> for m5d_code {
    fn from(error: PostError) -> Self {
        match error {
            _ if error.is_full() => M5D_E_FULL,
            PostError::NotConnected => M5D_E_NOT_CONNECTED,
            PostError::InlineTooLong { .. } => M5D_E_INLINE_TOO_LONG,
            PostError::MessageTooLong { .. } => M5D_E_MESSAGE_TOO_LONG,
            PostError::TooManyPieces { .. } => M5D_E_TOO_MANY_PIECES,
            PostError::NoAtomics | PostError::DirectPathOnly => M5D_E_UNSUPPORTED,
            PostError::Provider { .. } => M5D_E_SYSTEM,
            _ => M5D_E_INVALID,
        }
    }
}

impl From<Status> for m5d_code {
    fn from(status: Status) -> Self {
        match status {
            Status::Flushed => M5D_E_FLUSHED,
            Status::LocalLength => M5D_E_LOCAL_LENGTH,
            Status::LocalOperation | Status::Refused => M5D_E_LOCAL_OPERATION,
            Status::LocalProtection => M5D_E_LOCAL_PROTECTION,
            Status::LocalAccess => M5D_E_LOCAL_ACCESS,
            Status::BadResponse => M5D_E_BAD_RESPONSE,
            Status::RemoteInvalidRequest => M5D_E_REMOTE_INVALID_REQUEST,
            Status::RemoteAccess => M5D_E_REMOTE_ACCESS,
            Status::RemoteOperation | Status::RemoteAborted => M5D_E_REMOTE_OPERATION,
            Status::RetriesExceeded => M5D_E_RETRIES_EXCEEDED,
            Status::ReceiverNotReady => M5D_E_RECEIVER_NOT_READY,
            _ => M5D_E_REQUEST_FAILED,
        }
    }
}

static TEXTS: LazyLock<HashMap<c_int, CString>> = LazyLock::new(|| {
    let entry = |code: m5d_code| -> Option<(c_int, CString)> {
        Some((code as c_int, CString::new(code.get_documentation()?).ok()?))
    };
    m5d_code::iter().filter_map(entry).collect()
});

/// What a code or a completion's status means. The text is never null, and lasts for good.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_strerror(code: c_int) -> *const c_char {
    let known = TEXTS.get(&code).map(CString::as_c_str);
    known
        .unwrap_or(c"not a code of this version of mlx5-direct")
        .as_ptr()
}
