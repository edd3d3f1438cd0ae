//! What a scenario works with, and how it waits for and checks results.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mlx5_direct::transport::{Reliable, Transport};
use mlx5_direct::{
    BufferPool, Completion, CompletionQueue, Device, Failed, GidEntry, Operation, Path,
    PeerWritable, PortInfo, QueuePair, QueuePairBuilder, Region, Status, Worker,
};

use crate::host::{Nic, Placement};
use crate::pace::Pace;

/// Why a check does not apply.
#[derive(Debug)]
pub struct LeftOut(pub &'static str);

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for LeftOut {}

pub fn require(condition: bool, otherwise: &'static str) -> Result<()> {
    ensure!(condition, LeftOut(otherwise));
    Ok(())
}

/// What all checks have in common.
pub struct Setting<'a> {
    pub nic: &'a Nic,
    pub placement: Placement,
    pub port: PortInfo,
    pub gid: GidEntry,
    pub timeout: Duration,
}

impl<'a> Setting<'a> {
    pub fn new(nic: &'a Nic, placement: Placement, timeout: Duration) -> Result<Self> {
        // A port that is down, or a wrong GID, is then one error and not one for each check.
        let worker = Worker::new(&nic.device)?;
        let qp = placement.apply(worker.reliable(&worker.completion_queue(16)?));
        qp.build()?;
        let port = nic.port(placement)?;
        let mut gids = nic.device.gids(port.number)?.into_iter();
        let gid = match gids.find(|entry| Some(entry.index) == placement.gid_index) {
            Some(chosen) => chosen,
            None => nic.device.default_gid(port.number)?,
        };
        Ok(Self {
            nic,
            placement,
            port,
            gid,
            timeout,
        })
    }
}

/// Two connected RC queue pairs, each with a completion queue of its own.
pub struct Pair {
    pub a: QueuePair,
    pub b: QueuePair,
    pub a_cq: CompletionQueue,
    pub b_cq: CompletionQueue,
}

pub struct Rig<'a> {
    pub setting: &'a Setting<'a>,
    pub device: &'a Device,
    pub worker: Worker,
    pub pool: BufferPool,
    random: fastrand::Rng,
    notes: Vec<String>,
}

impl<'a> Rig<'a> {
    pub fn new(setting: &'a Setting, path: Path) -> Result<Self> {
        let device = &setting.nic.device;
        Ok(Self {
            setting,
            device,
            worker: Worker::builder(device).path(path).build()?,
            pool: BufferPool::new(device, 64, 512)?,
            random: fastrand::Rng::with_seed(1),
            notes: Vec::new(),
        })
    }

    pub fn into_notes(self) -> Vec<String> {
        self.notes
    }

    pub fn is_direct(&self) -> bool {
        self.worker.path() == Path::Direct
    }

    /// The same on both paths, and different each time.
    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.random.fill(&mut bytes);
        bytes
    }

    pub fn up_to(&mut self, most: usize) -> usize {
        self.random.usize(..=most)
    }

    pub fn build<T: Transport>(&self, qp: QueuePairBuilder<T>) -> Result<QueuePair<T>> {
        Ok(self.setting.placement.apply(qp).build()?)
    }

    pub fn pair(&self) -> Result<Pair> {
        self.pair_with(|qp| qp)
    }

    pub fn pair_with(
        &self,
        options: impl Fn(QueuePairBuilder<Reliable>) -> QueuePairBuilder<Reliable>,
    ) -> Result<Pair> {
        let (a_cq, b_cq) = (
            self.worker.completion_queue(128)?,
            self.worker.completion_queue(128)?,
        );
        let (a, b) = self.connected(
            options(self.worker.reliable(&a_cq)),
            options(self.worker.reliable(&b_cq)),
        )?;
        Ok(Pair { a, b, a_cq, b_cq })
    }

    pub fn connected(
        &self,
        a: QueuePairBuilder<Reliable>,
        b: QueuePairBuilder<Reliable>,
    ) -> Result<(QueuePair, QueuePair)> {
        let (mut a, mut b) = (self.build(a)?, self.build(b)?);
        a.connect(&b.endpoint())?;
        b.connect(&a.endpoint())?;
        Ok((a, b))
    }

    /// Waits until `look` finds something.
    pub fn wait_for<T>(
        &self,
        what: impl fmt::Display,
        mut look: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        // A software device of the kernel needs the core as much as the soft NIC does.
        let mut pace = Pace::new(self.setting.nic.is_soft || !self.device.info().is_mlx5);
        let timeout = self.setting.timeout;
        loop {
            if let Some(found) = look() {
                return Ok(found);
            }
            let late = pace.idle().is_some_and(|idle| idle > timeout);
            ensure!(!late, "{what} did not come within {timeout:?}");
        }
    }

    fn next(&mut self, cq: &CompletionQueue, id: u64) -> Result<Result<Completion, Failed>> {
        let outcome = self.wait_for(format_args!("the completion of request {id}"), || {
            cq.poll().next()
        })?;
        self.notes.push(match &outcome {
            Ok(done) => format!(
                "{:?} {}, length {:?}, immediate {:?}, fetched {:?}",
                done.operation(),
                done.id(),
                done.received_len(),
                done.immediate(),
                done.fetched()
            ),
            Err(failed) => format!(
                "{:?} {}, {:?}, vendor code {:#x}",
                failed.operation(),
                failed.id(),
                failed.status(),
                failed.vendor_code()
            ),
        });
        Ok(outcome)
    }

    /// The next completion, which must be this success.
    pub fn done(
        &mut self,
        cq: &CompletionQueue,
        operation: Operation,
        id: u64,
    ) -> Result<Completion> {
        let done = self.next(cq, id)?.map_err(mlx5_direct::Error::from)?;
        equal(
            "the completion",
            (done.operation(), done.id()),
            (operation, id),
        )?;
        Ok(done)
    }

    /// The next completion, which must be this failure.
    pub fn failed(&mut self, cq: &CompletionQueue, status: Status, id: u64) -> Result<()> {
        equal("the status", self.failed_somehow(cq, id)?, status)
    }

    pub fn failed_somehow(&mut self, cq: &CompletionQueue, id: u64) -> Result<Status> {
        match self.next(cq, id)? {
            Ok(done) => bail!("{done:?} succeeded where request {id} should fail"),
            Err(failed) => equal("the failed request", failed.id(), id).map(|()| failed.status()),
        }
    }

    /// The next completion, which must be this message in a buffer.
    pub fn received(&mut self, cq: &CompletionQueue, id: u64, message: &[u8]) -> Result<()> {
        let buffer = self.done(cq, Operation::Receive, id)?.received();
        same_bytes(buffer.as_deref().unwrap_or_default(), message)
    }

    /// Checks the bytes at `offset` of a region.
    pub fn holds<E: PeerWritable>(
        &mut self,
        region: &Region<E>,
        offset: usize,
        expected: &[u8],
    ) -> Result<()> {
        let mut found = vec![0; expected.len()];
        region.read(offset, &mut found)?;
        self.notes
            .push(format!("{} bytes at {offset}", found.len()));
        same_bytes(&found, expected)
    }
}

pub fn equal<T: PartialEq + fmt::Debug>(what: &str, found: T, expected: T) -> Result<()> {
    ensure!(
        found == expected,
        "{what} is {found:?} and should be {expected:?}"
    );
    Ok(())
}

pub fn same_bytes(found: &[u8], expected: &[u8]) -> Result<()> {
    let len = expected.len();
    equal("the length", found.len(), len)?;
    match found.iter().zip(expected).position(|(a, b)| a != b) {
        Some(at) => bail!(
            "byte {at} of {len} is {:#04x} and should be {:#04x}",
            found[at],
            expected[at]
        ),
        None => Ok(()),
    }
}
