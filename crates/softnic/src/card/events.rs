//! The descriptors from which an application reads asynchronous and completion events.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use rustix::{
    io::{Errno, fcntl_dupfd_cloexec},
    net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair},
};

use crate::abi::{Plain, ib_uverbs_async_event_desc};

/// Small enough to be sent whole or not at all, and a multiple of both record sizes.
const BATCH: usize = 1024;

/// `enum ibv_event_type`.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    CommunicationEstablished = 4,
    SendQueueDrained = 5,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    SrqLimitReached = 15,
    LastWqeReached = 16,
}

/// A stream of records of one size, each starting with the `u64` that names its object.
pub struct EventQueue {
    record_size: usize,
    writer: OwnedFd,
    /// A copy of the application's end, through which unread events are taken back.
    reader: OwnedFd,
    /// What did not fit the socket.
    backlog: Mutex<Vec<u8>>,
}

impl EventQueue {
    /// Returns the queue, and the application's descriptor for it.
    pub fn new(record_size: usize) -> Result<(Arc<Self>, OwnedFd), Errno> {
        let (writer, theirs) = socketpair(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let reader = fcntl_dupfd_cloexec(&theirs, 0)?;
        Ok((
            Arc::new(Self {
                record_size,
                writer,
                reader,
                backlog: Mutex::default(),
            }),
            theirs,
        ))
    }

    pub fn push_async(&self, element: u64, event: Event) {
        let record = ib_uverbs_async_event_desc {
            element,
            event_type: event as u32,
            reserved: 0,
        };
        self.push(record.as_bytes());
    }

    fn push(&self, record: &[u8]) {
        self.backlog().extend_from_slice(record);
        self.flush();
    }

    pub fn flush(&self) {
        let mut backlog = self.backlog();
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let batches = backlog.chunks(BATCH);
        let sent: usize = batches
            .map_while(|batch| send(&self.writer, batch, flags).ok())
            .sum();
        backlog.drain(..sent);
    }

    /// Takes back the unread events of one object, and counts them.
    fn withdraw(&self, element: u64) -> u32 {
        let (mut unread, mut batch) = (Vec::new(), [0; 16 * BATCH]);
        while let Ok((length @ 1.., _)) = recv(&self.reader, &mut batch, RecvFlags::DONTWAIT) {
            unread.extend_from_slice(&batch[..length]);
        }
        let mut backlog = self.backlog();
        unread.append(&mut backlog);
        let mut withdrawn = 0;
        for record in unread.chunks_exact(self.record_size) {
            if record.starts_with(&element.to_ne_bytes()) {
                withdrawn += 1;
            } else {
                backlog.extend_from_slice(record);
            }
        }
        drop(backlog);
        self.flush();
        withdrawn
    }

    fn backlog(&self) -> MutexGuard<'_, Vec<u8>> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Where the events of one object go.
pub struct Listener {
    queue: Arc<EventQueue>,
    element: u64,
    raised: u32,
}

impl Listener {
    pub fn new(queue: Arc<EventQueue>, element: u64) -> Self {
        Self {
            queue,
            element,
            raised: 0,
        }
    }

    pub fn raise(&mut self, event: Event) {
        self.raised = self.raised.wrapping_add(1);
        self.queue.push_async(self.element, event);
    }

    pub fn raise_completion(&mut self) {
        self.raised = self.raised.wrapping_add(1);
        self.queue.push(&self.element.to_ne_bytes());
    }

    /// Drops the unread events, and returns how many were read: libibverbs waits until the
    /// application has acknowledged that many.
    pub fn close(self) -> u32 {
        match self.raised {
            0 => 0,
            raised => raised.wrapping_sub(self.queue.withdraw(self.element)),
        }
    }
}
