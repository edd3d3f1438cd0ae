//! What a run measures. The side that connects decides it, and both sides check it.

use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::message::EAGER_LIMIT;
use crate::channel::Transport;
use crate::host::{Nic, Placement};
use crate::output;

const MOST_SIZES: usize = 64;
const LARGEST_SIZE: usize = 1 << 30;
const MOST_ITERATIONS: u64 = 1_000_000_000_000;
const DEEPEST: usize = 8192;
const MOST_THREADS: usize = 256;
const MOST_INLINE: usize = 892;

macro_rules! choices {
    ($($name:ident { $($(#[$doc:meta])* $variant:ident,)* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        pub enum $name {
            $($(#[$doc])* $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )*};
}

choices! {
    Op {
        /// A message into one of the peer's receives
        Send,
        /// A write to the peer's memory
        Write,
        /// A read of the peer's memory
        Read,
        /// A fetch-and-add on a word of the peer's memory
        Atomic,
        /// A tagged message of any size, between two messengers
        Message,
    }
    Protocol {
        /// At once, into one of the receiver's buffers
        Eager,
        /// The receiver reads
        Get,
        /// The sender writes, once it is clear to send
        Put,
        /// In chunks, through registered buffers
        Copy,
    }
    Measure {
        /// One request at a time
        #[value(alias = "lat")]
        Latency,
        /// As many at a time as --depth allows; this gives the message rate too
        #[value(alias = "bw", alias = "rate")]
        Bandwidth,
        /// One after the other
        Both,
    }
    Path {
        Direct,
        Verbs,
    }
}

impl From<Path> for mlx5_direct::Path {
    fn from(path: Path) -> Self {
        match path {
            Path::Direct => Self::Direct,
            Path::Verbs => Self::Verbs,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub op: Op,
    pub transport: Transport,
    pub measure: Measure,
    pub sizes: Vec<usize>,
    pub paths: Vec<Path>,
    /// For each thread, size, path and measure.
    pub iters: u64,
    pub warmup: u64,
    pub depth: usize,
    pub batch: usize,
    pub threads: usize,
    pub inline: Option<usize>,
    pub verify: bool,
    pub protocol: Option<Protocol>,
}

impl Plan {
    pub fn new(op: Op, sizes: Vec<usize>, paths: Vec<Path>) -> Self {
        Self {
            op,
            transport: Transport::Rc,
            measure: Measure::Both,
            sizes,
            paths,
            iters: 1000,
            warmup: 100,
            depth: 128,
            batch: 1,
            threads: 1,
            inline: None,
            verify: false,
            protocol: None,
        }
    }

    /// The paths alternate, so that a drift in the host's speed hits both alike.
    pub fn runs(&self) -> impl Iterator<Item = (usize, Path)> {
        let with_paths = |&size| self.paths.iter().map(move |&path| (size, path));
        self.sizes.iter().flat_map(with_paths)
    }

    pub fn measures_latency(&self) -> bool {
        self.measure != Measure::Bandwidth
    }

    pub fn measures_bandwidth(&self) -> bool {
        self.measure != Measure::Latency
    }

    /// How many requests one thread starts in one run, warm-up included.
    pub fn requests_per_thread(&self) -> u64 {
        (self.warmup + self.iters) * if self.measure == Measure::Both { 2 } else { 1 }
    }

    /// Refuses what no device could do.
    pub fn check(&self) -> Result<()> {
        within("--iters", self.iters, 1, MOST_ITERATIONS)?;
        within("--warmup", self.warmup, 0, MOST_ITERATIONS)?;
        within("--depth", self.depth, 1, DEEPEST)?;
        within("--batch", self.batch, 1, DEEPEST)?;
        within("--threads", self.threads, 1, MOST_THREADS)?;
        within("--inline", self.inline.unwrap_or(0), 0, MOST_INLINE)?;
        within("the number of sizes", self.sizes.len(), 1, MOST_SIZES)?;
        within("the number of paths", self.paths.len(), 1, 2)?;
        let Self {
            op,
            transport,
            batch,
            depth,
            ..
        } = *self;
        ensure!(
            batch <= depth,
            "--batch {batch} does not fit in --depth {depth}"
        );
        ensure!(
            op != Op::Atomic || self.sizes == [8],
            "an atomic is always 8 bytes; leave out --size and --sweep"
        );
        for &size in &self.sizes {
            within("--size", size, 0, LARGEST_SIZE)?;
        }
        self.check_message()?;
        match (transport, op) {
            (Transport::Ud, Op::Write) | (Transport::Ud | Transport::Uc, Op::Read | Op::Atomic) => {
                bail!("the {transport} transport has no {op}; use --transport rc, xrc or dc")
            }
            (Transport::Dc, _) if self.paths.contains(&Path::Verbs) => {
                bail!("verbs has no form for DC; it needs --path direct")
            }
            _ => Ok(()),
        }
    }

    fn check_message(&self) -> Result<()> {
        if self.op != Op::Message {
            ensure!(self.protocol.is_none(), "--protocol is for `perf message`");
            return Ok(());
        }
        ensure!(
            (self.transport, self.batch, self.inline) == (Transport::Rc, 1, None),
            "a messenger makes its own queues; leave out --transport, --batch and --inline"
        );
        let fits = self.sizes.iter().all(|&size| size <= EAGER_LIMIT);
        ensure!(
            fits || self.protocol != Some(Protocol::Eager),
            "an eager message has at most {EAGER_LIMIT} bytes; choose another --protocol"
        );
        Ok(())
    }

    /// Refuses what this device cannot do.
    pub fn check_on(&self, nic: &Nic, placement: Placement) -> Result<()> {
        let (name, port) = (&nic.name, nic.port(placement)?);
        let (limit, what) = match self.transport {
            _ if self.op == Op::Message => return Ok(()),
            Transport::Ud => (port.mtu.bytes(), "a datagram is one MTU, which is"),
            _ => (port.max_message_bytes, "a message is at most"),
        };
        if let Some(size) = self.sizes.iter().find(|&&size| size > limit) {
            let limit = output::bytes(limit as u64);
            bail!("--size {size} is past the limit: on {name} {what} {limit}");
        }
        let has_atomics = nic.device.info().has_atomics;
        ensure!(
            self.op != Op::Atomic || has_atomics,
            "{name} has no atomics"
        );
        Ok(())
    }
}

fn within<T: PartialOrd + fmt::Display>(what: &str, value: T, least: T, most: T) -> Result<()> {
    ensure!(value >= least, "{what} must be at least {least}");
    ensure!(value <= most, "{what} is {value}, past the limit of {most}");
    Ok(())
}
