//! The options of a messenger.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Messenger;
use super::cache::Cache;
use super::inbox::Inbox;
use super::messenger::{Hub, Rail};
use super::wire::{CREDITS, EAGER_LIMITS, HEADER, MOST_RAILS};
use crate::{
    BufferPool, ConnectOptions, Error, GidIndex, Path, PortNumber, ProtectionDomain, Result, Worker,
};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub eager_limit: usize,
    pub copy_limit: usize,
    pub credits: usize,
    pub copy_window: usize,
    pub receive_buffers: usize,
    pub send_buffers: usize,
    pub send_depth: usize,
    pub completions: usize,
    pub cache_entries: usize,
    pub cache_bytes: usize,
    pub peer_timeout: Duration,
    pub linger: Duration,
    pub gid_index: Option<GidIndex>,
    pub connect_options: ConnectOptions,
}

impl Settings {
    /// Half of `peer_timeout` goes to eight tries of 4.096 µs × 2^n, each of which a device may
    /// stretch fourfold. The other half is the time between probes.
    pub fn patient_options(&self) -> ConnectOptions {
        let ticks = self.peer_timeout.as_nanos() / (2 * 8 * 4 * 4096);
        let exponent = ticks.max(1).ilog2().clamp(1, 31) as u8;
        let options = self.connect_options.timeout(exponent);
        options.retries(7).rnr_retries(7)
    }
}

/// The options of a [`Messenger`]. Each has a working default, and peers need not agree on them.
/// Unlike the messenger, it can cross threads.
#[derive(Clone, Debug)]
#[must_use]
pub struct MessengerBuilder {
    rails: Vec<(ProtectionDomain, Option<PortNumber>)>,
    path: Option<Path>,
    settings: Settings,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident($name:ident: $type:ty);)*) => {$(
        $(#[$doc])*
        pub fn $field(mut self, $name: $type) -> Self {
            self.settings.$field = $name.into();
            self
        }
    )*};
}

impl MessengerBuilder {
    pub(super) fn new(domain: &ProtectionDomain) -> Self {
        Self {
            rails: vec![(domain.clone(), None)],
            path: None,
            settings: Settings {
                eager_limit: 4096,
                copy_limit: 128 << 10,
                credits: 256,
                copy_window: 32,
                receive_buffers: 511,
                send_buffers: 128,
                send_depth: 128,
                completions: 2048,
                cache_entries: 1024,
                cache_bytes: 4 << 30,
                peer_timeout: Duration::from_secs(20),
                linger: Duration::from_secs(1),
                gid_index: None,
                connect_options: ConnectOptions::new(),
            },
        }
    }

    /// Insists on a path.
    pub fn path(mut self, path: Path) -> Self {
        self.path = Some(path);
        self
    }

    /// The port of the first rail. The default is the first that is active.
    pub fn port(mut self, port: PortNumber) -> Self {
        self.rails[0].1 = Some(port);
        self
    }

    /// Adds a port, of this device or another, to stripe `get` and `put` over. There may be four
    /// rails in all. Each connects to the peer's rail in the same position, if it has one.
    pub fn rail(mut self, domain: &impl AsRef<ProtectionDomain>, port: PortNumber) -> Self {
        self.rails.push((domain.as_ref().clone(), Some(port)));
        self
    }

    setters! {
        /// The largest eager message, which is also the size of each buffer: from 64 bytes to
        /// 1 MiB, and 4,096 by default. A channel takes the smaller of its two ends'.
        eager_limit(bytes: usize);
        /// The largest message that is copied in preference to registering its memory for one
        /// transfer. The default is 128 KiB.
        copy_limit(bytes: usize);
        /// How many messages each peer may send ahead of this side's receives: up to 65,536, and
        /// 256 by default.
        credits(messages: usize);
        /// How many chunks of `copy` each peer may have in flight to this side: up to 65,536, and
        /// 32 by default.
        copy_window(chunks: usize);
        /// How many receive buffers all peers share. The direct path rounds it up to one below a
        /// power of two. The default is 511.
        receive_buffers(count: usize);
        /// How many send buffers all peers share; one peer gets up to a quarter. The default is 128.
        send_buffers(count: usize);
        /// How many requests can always be under way to each peer: up to 32,768, and 128 by default.
        send_depth(requests: usize);
        /// How many requests can always be under way to all peers together. The default is 2,048.
        completions(requests: usize);
        /// The most ranges that the registration cache keeps. The default is 1,024.
        cache_entries(count: usize);
        /// The most bytes that the registration cache keeps pinned. The default is 4 GiB.
        cache_bytes(bytes: usize);
        /// The time within which a dead peer is reported, at least 100 ms. The default is 20 s.
        ///
        /// The peer's device answers the probes, so a peer that only computes is never taken for dead.
        peer_timeout(time: Duration);
        /// How long dropping the messenger waits for what has been sent to arrive. The default is 1 s.
        linger(time: Duration);
        /// The GID to send from, on every rail.
        gid_index(index: GidIndex);
        /// The MTU, service level and so on. The timeout and retries follow from `peer_timeout`.
        connect_options(options: ConnectOptions);
    }

    /// Makes the messenger, for this thread. An option that is out of range is refused by name.
    pub fn build(self) -> Result<Messenger> {
        let settings = self.settings;
        let milliseconds = usize::try_from(settings.peer_timeout.as_millis());
        for (what, value, allowed) in [
            ("the number of rails", self.rails.len(), 1..=MOST_RAILS),
            ("eager_limit", settings.eager_limit, EAGER_LIMITS),
            ("credits", settings.credits, CREDITS),
            ("copy_window", settings.copy_window, CREDITS),
            ("send_depth", settings.send_depth, 1..=1 << 15),
            (
                "peer_timeout in milliseconds",
                milliseconds.unwrap_or(usize::MAX),
                100..=usize::MAX,
            ),
        ] {
            Error::check_range(what, value, *allowed.start(), *allowed.end())?;
        }
        let rails = self.rails.iter().map(|(domain, port)| {
            let worker = match self.path {
                Some(path) => Worker::builder(domain).path(path).build()?,
                None => Worker::new(domain)?,
            };
            let cq = worker
                .completion_queue(settings.completions)
                .map_err(sized_by("`completions`"))?;
            let port = *port;
            Ok(Rail { worker, cq, port })
        });
        let rails = rails.collect::<Result<Vec<Rail>>>()?;
        let first = &rails[0].worker;
        let domains = self.rails.into_iter().map(|(domain, _)| domain).collect();
        let cache = Cache::new(domains, settings.cache_entries, settings.cache_bytes);
        let frame = HEADER + settings.eager_limit;
        let ring = first
            .shared_receive_ring(settings.receive_buffers, frame)
            .map_err(sized_by("`receive_buffers` and `eager_limit`"))?;
        let buffers = BufferPool::new(first, settings.send_buffers, frame)
            .map_err(sized_by("`send_buffers` and `eager_limit`"))?;
        let hub = Hub {
            unmatched: 0,
            buffers,
            inbox: Inbox::new(settings.receive_buffers, settings.eager_limit),
            cache: Rc::new(RefCell::new(cache)),
            rails,
            settings,
            protocol: None,
            receives: VecDeque::new(),
            receives_started: 0,
            with_mail: VecDeque::new(),
            busy: VecDeque::new(),
            blocked: VecDeque::new(),
            closing: Vec::new(),
            lost: VecDeque::new(),
            probed: Instant::now(),
        };
        Ok(Messenger {
            peers: Vec::new(),
            ring,
            hub,
        })
    }
}

fn sized_by(options: &str) -> impl FnOnce(Error) -> Error {
    move |error| {
        let kind = error.kind();
        error.explained(kind, format_args!("a messenger sizes this by {options}"))
    }
}
