//! Why a device could not be plugged.

use std::{io, path::PathBuf};

/// Why the soft NIC could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An environment variable has a value that means nothing.
    #[error("{name}={value:?} is not valid: expected {expected}")]
    #[non_exhaustive]
    Variable {
        /// The variable.
        name: &'static str,
        /// What it holds.
        value: String,
        /// What it may hold.
        expected: &'static str,
    },
    /// A builder describes a device that cannot exist.
    #[error("invalid soft device: {0}")]
    Config(String),
    /// libibverbs had already chosen where to look for devices.
    #[error(
        "libibverbs already looks for devices in {}: start the soft NIC before the first verbs call",
        .0.display()
    )]
    TooLate(PathBuf),
    /// A directory of the soft NIC cannot be used.
    #[error("cannot use the directory {}: {cause}", path.display())]
    #[non_exhaustive]
    Directory {
        /// The directory.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// The capture file to replay cannot be used.
    #[error("cannot replay {}: {cause}", path.display())]
    #[non_exhaustive]
    Replay {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: crate::ReplayError,
    },
    /// The system refused a thread or a descriptor, or a limit of the process is too low.
    #[error("cannot start the soft NIC: {0}")]
    System(io::Error),
}

impl Error {
    pub(crate) fn directory(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Directory {
            path: path.into(),
            cause,
        }
    }
}

/// Writes a line to standard error. `eprintln!` would take a lock that a fork can leave held.
pub(crate) fn print(message: &dyn std::fmt::Display) {
    let line = format!("mlx5-softnic: {message}\n");
    // With standard error closed there is nobody to tell.
    let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
}
