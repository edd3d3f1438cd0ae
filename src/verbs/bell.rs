//! One descriptor that either the kernel or the library can make readable.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::error::{Error, Result};

pub struct Bell {
    ours: OwnedFd,
    either: OwnedFd,
}

impl Bell {
    /// Readable while `kernel` is, and from a [`ring`](Self::ring) until it is silenced.
    pub fn beside(kernel: BorrowedFd<'_>) -> Result<Self> {
        let build = || -> io::Result<Self> {
            let ours = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let either = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for source in [kernel, ours.as_fd()] {
                let data = epoll::EventData::new_u64(0);
                epoll::add(&either, source, data, epoll::EventFlags::IN)?;
            }
            Ok(Self { ours, either })
        };
        build().map_err(|cause| Error::os("making a descriptor to sleep on", cause))
    }

    pub fn ring(&self) {
        // It can only fail with the counter at its maximum, which is readable as well.
        let _ = rustix::io::write(&self.ours, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It can only fail with the counter already at zero.
        let _ = rustix::io::read(&self.ours, &mut [0; 8]);
    }

    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.either.as_fd()
    }
}
