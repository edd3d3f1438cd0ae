//! The limit on pinned memory, which regions and rings both count against.

use std::{fmt, io};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::error::{Error, ErrorKind};

/// How many bytes this process may pin (`ulimit -l`), or `None` if no limit binds it.
pub fn memory_lock_limit() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

/// The error of a call that pins memory.
pub fn pinning_error(action: impl fmt::Display, cause: io::Error) -> Error {
    let error = Error::os(action, cause);
    // The raw limit is given even to a privileged process: inside a user namespace it still binds.
    match (error.os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => error.explained(
            ErrorKind::MemoryLock,
            format_args!(
                "regions and queues are pinned, and `ulimit -l` allows {} KiB in all. Raise it: \
                 `memlock unlimited` in /etc/security/limits.conf, `LimitMEMLOCK=infinity` under \
                 systemd, or `--ulimit memlock=-1` in Docker",
                limit / 1024
            ),
        ),
        _ => error,
    }
}
