//! The error of every control-path call.

use std::{fmt, io};

use crate::work::PostError;

/// The result of a control-path call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for programs that react to errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The host has no RDMA device, or none of that name.
    NoDevice,
    /// The port is not active.
    PortDown,
    /// A GID or LID is missing, or cannot reach the peer's.
    Address,
    /// The process may not pin that much memory.
    MemoryLock,
    /// The process lacks a capability, or access to the device.
    Permission,
    /// A size or count is past what the device or the library allows.
    Limit,
    /// An argument makes no sense, or does not belong with the others.
    InvalidInput,
    /// The device, or the chosen path, cannot do this.
    Unsupported,
    /// A queue pair refused a change of state or attribute.
    Transition,
    /// The peer did not answer, or hung up.
    PeerUnreachable,
    /// The peer's bytes are not what this library speaks.
    PeerGarbled,
    /// A request was refused at the post.
    Post,
    /// A request completed with an error.
    Completion,
    /// The operating system or the driver failed; see [`Error::os_error`].
    System,
    /// The peer's program turned down a connection.
    Rejected,
    /// The time ran out; nothing is known to be wrong with the peer.
    TimedOut,
}

/// An error that says which call failed, the likely cause and the remedy.
#[derive(Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    os_error: Option<i32>,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            os_error: None,
            message: message.into(),
        }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// `action` reads as the subject of "failed".
    pub(crate) fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause: io::Error = cause.into();
        let kind = match cause.raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT) => ErrorKind::Unsupported,
            _ => ErrorKind::System,
        };
        Self {
            kind,
            os_error: cause.raw_os_error(),
            message: format!("{action} failed: {cause}"),
        }
    }

    pub(crate) fn explained(mut self, kind: ErrorKind, cause: impl fmt::Display) -> Self {
        self.kind = kind;
        self.message = format!("{}; {cause}", self.message);
        self
    }

    /// Refuses a `value` outside `least..=most`.
    pub(crate) fn check_range(what: &str, value: usize, least: usize, most: usize) -> Result<()> {
        if value < least {
            let message = format!("{what} is {value}, but must be at least {least}");
            Err(Self::invalid(message))
        } else if value > most {
            let message = format!("{what} is {value}, past the limit of {most}");
            Err(Self::new(ErrorKind::Limit, message))
        } else {
            Ok(())
        }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The `errno` behind this error, if there is one.
    pub fn os_error(&self) -> Option<i32> {
        self.os_error
    }
}

/// Prints the message, since this is what a `main` that returns the error shows.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl From<PostError> for Error {
    fn from(error: PostError) -> Self {
        Self::new(ErrorKind::Post, error.to_string())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::NoDevice => io::ErrorKind::NotFound,
            ErrorKind::Permission => io::ErrorKind::PermissionDenied,
            ErrorKind::InvalidInput | ErrorKind::Limit => io::ErrorKind::InvalidInput,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::PeerGarbled => io::ErrorKind::InvalidData,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
