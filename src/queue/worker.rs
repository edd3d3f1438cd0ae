//! Workers: one thread's queues, and the path that they take.

use std::rc::Rc;
use std::thread::{self, JoinHandle};
use std::{env, fmt};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::core::WorkerCore;
use super::transport::{Datagram, DcInitiator, DcTarget, Reliable, Unreliable, XrcSender};
use super::{
    CompletionQueue, CqOptions, QueuePairBuilder, SharedReceiveQueue, SharedReceiveQueueBuilder,
};
use crate::error::{Error, Result};
use crate::verbs::{Device, ProtectionDomain, ThreadDomain};

/// libmlx5 signs WQEs if one of these has any value, and does not say so in a queue's layout.
const SIGNATURE_VARIABLES: [&str; 2] = ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"];

/// How a worker's queues reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// The engine writes the rings and rings the doorbell itself.
    Direct,
    /// The fallback: `ibv_post_send` and `ibv_poll_cq`.
    Verbs,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Verbs => "verbs",
        })
    }
}

/// Why a worker is not on the direct path.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FallbackReason {
    /// The program asked for [`Path::Verbs`].
    #[error("the program asked for the verbs path")]
    Requested,
    /// libmlx5 does not drive the device.
    #[error("the device is not an mlx5 one")]
    NotMlx5,
    /// This environment variable makes libmlx5 sign its WQEs.
    #[error("{0} is set, which changes the format of the rings; unset it")]
    Signatures(&'static str),
    /// The device gave no private doorbell register.
    #[error("the device gave no thread domain ({0})")]
    NoThreadDomain(Error),
}

/// One thread's share of a device: it makes that thread's queues, and owns their doorbell register.
///
/// A worker and its queues cannot leave their thread, which is why they need no lock. Make it on
/// the thread that polls, or let [`WorkerBuilder::spawn`] do so.
pub struct Worker {
    pub(super) core: Rc<WorkerCore>,
    pub(super) domain: ThreadDomain,
    pub(super) fallback: Option<FallbackReason>,
}

impl Worker {
    /// A worker on the direct path if the device allows it, and otherwise on the fallback.
    pub fn new(domain: &impl AsRef<ProtectionDomain>) -> Result<Self> {
        Self::builder(domain).build()
    }

    /// Starts a worker with options.
    pub fn builder(domain: &impl AsRef<ProtectionDomain>) -> WorkerBuilder {
        WorkerBuilder {
            domain: domain.as_ref().clone(),
            path: None,
            private_doorbell: true,
            blueflame: env::var_os("MLX5_SHUT_UP_BF").is_none_or(|value| value == "0"),
        }
    }

    /// The path that all its queues take.
    pub fn path(&self) -> Path {
        if self.core.is_direct {
            Path::Direct
        } else {
            Path::Verbs
        }
    }

    /// Refuses a `device` that is not the one that the worker was made on.
    pub(crate) fn check_on(&self, device: &Device) -> Result<()> {
        check_on(&self.domain, device)
    }

    /// Why it is not on the direct path, if it is not.
    pub fn fallback_reason(&self) -> Option<&FallbackReason> {
        self.fallback.as_ref()
    }

    /// A completion queue with room for `capacity` requests, summed over the queues that use it.
    pub fn completion_queue(&self, capacity: usize) -> Result<CompletionQueue> {
        self.completion_queue_with(capacity, CqOptions::new())
    }

    /// As [`completion_queue`](Self::completion_queue), with timestamps or compression.
    pub fn completion_queue_with(
        &self,
        capacity: usize,
        options: CqOptions,
    ) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, options)
    }

    /// Starts a reliable connected (RC) queue pair that completes on `cq`.
    pub fn reliable(&self, cq: &CompletionQueue) -> QueuePairBuilder<Reliable> {
        QueuePairBuilder::new(self, &cq.core)
    }

    /// Starts an unreliable connected (UC) queue pair that completes on `cq`.
    pub fn unreliable(&self, cq: &CompletionQueue) -> QueuePairBuilder<Unreliable> {
        QueuePairBuilder::new(self, &cq.core)
    }

    /// Starts a datagram (UD) queue pair that completes on `cq`.
    pub fn datagram(&self, cq: &CompletionQueue) -> QueuePairBuilder<Datagram> {
        QueuePairBuilder::new(self, &cq.core)
    }

    /// Starts the sending end of an XRC connection, which completes on `cq`.
    pub fn xrc_sender(&self, cq: &CompletionQueue) -> QueuePairBuilder<XrcSender> {
        QueuePairBuilder::new(self, &cq.core)
    }

    /// Starts a DC initiator that completes on `cq`. It needs the direct path.
    pub fn dc_initiator(&self, cq: &CompletionQueue) -> QueuePairBuilder<DcInitiator> {
        QueuePairBuilder::new(self, &cq.core)
    }

    /// Starts a DC target that receives into `queue`. It needs the direct path.
    pub fn dc_target(&self, queue: &SharedReceiveQueue) -> QueuePairBuilder<DcTarget> {
        QueuePairBuilder::new(self, &queue.queue.cq).receiving_into(queue)
    }

    /// Starts a receive queue that many queue pairs can share, which completes on `cq`.
    pub fn shared_receive_queue(&self, cq: &CompletionQueue) -> SharedReceiveQueueBuilder {
        SharedReceiveQueueBuilder::new(self, &cq.core)
    }
}

impl AsRef<ProtectionDomain> for Worker {
    fn as_ref(&self) -> &ProtectionDomain {
        self.domain.protection()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = self.as_ref().context().name();
        f.debug_tuple("Worker")
            .field(&device)
            .field(&self.path())
            .finish()
    }
}

/// The options of a [`Worker`]. Unlike the worker, it can cross threads.
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    domain: ProtectionDomain,
    path: Option<Path>,
    private_doorbell: bool,
    blueflame: bool,
}

impl WorkerBuilder {
    /// Insists on a path. Building fails if the direct path is asked for and cannot be had.
    pub fn path(mut self, path: Path) -> Self {
        self.path = Some(path);
        self
    }

    /// Whether a lone WQE is copied to the device with its doorbell, which saves the device a read
    /// over PCIe. It is, unless `MLX5_SHUT_UP_BF` is set. The fallback leaves this to libmlx5.
    pub fn blueflame(mut self, wanted: bool) -> Self {
        self.blueflame = wanted;
        self
    }

    /// Whether it takes a doorbell register of its own, which it does by default. A device has a few
    /// hundred. Without one, the queue pairs that it makes ring 8-byte doorbells on shared registers;
    /// a worker that only adopts queue pairs needs none.
    pub fn private_doorbell(mut self, wanted: bool) -> Self {
        self.private_doorbell = wanted;
        self
    }

    /// Makes the worker, for this thread.
    pub fn build(self) -> Result<Worker> {
        let (domain, no_thread_domain) = match self
            .private_doorbell
            .then(|| ThreadDomain::private(&self.domain))
        {
            Some(Ok(domain)) => (domain, None),
            other => (
                ThreadDomain::shared(&self.domain),
                other.and_then(Result::err),
            ),
        };
        let info = self.domain.device_info();
        let signing = SIGNATURE_VARIABLES
            .into_iter()
            .find(|name| env::var_os(name).is_some());
        let fallback = (self.path == Some(Path::Verbs))
            .then_some(FallbackReason::Requested)
            .or((!info.is_mlx5).then_some(FallbackReason::NotMlx5))
            .or(signing.map(FallbackReason::Signatures))
            .or(no_thread_domain.map(FallbackReason::NoThreadDomain));
        if let (Some(Path::Direct), Some(reason)) = (self.path, &fallback) {
            let message = format!("{} cannot take the direct path: {reason}", info.name);
            return Err(Error::unsupported(message));
        }
        let (id, is_direct) = (self.domain.id(), fallback.is_none());
        let core = WorkerCore::new(id, is_direct, info.has_atomics, self.blueflame);
        Ok(Worker {
            core,
            domain,
            fallback,
        })
    }

    /// Starts a thread that is pinned to the CPU numbered `core`, makes the worker there, and runs
    /// `body` with it. A failure to pin or to build is the thread's result, as the body's own would be.
    pub fn spawn<R: Send + 'static, E: From<Error> + Send + 'static>(
        self,
        core: usize,
        body: impl FnOnce(Worker) -> Result<R, E> + Send + 'static,
    ) -> Result<JoinHandle<Result<R, E>>> {
        Error::check_range("the core's number", core, 0, CpuSet::MAX_CPU - 1)?;
        let run = move || -> Result<R, E> {
            pin_to(core)?;
            body(self.build()?)
        };
        let thread = thread::Builder::new().name(format!("mlx5-worker-{core}"));
        thread
            .spawn(run)
            .map_err(|cause| Error::os("starting a worker's thread", cause))
    }
}

pub(super) fn check_on(domain: &ThreadDomain, device: &Device) -> Result<()> {
    match domain.protection().context().as_ptr() == device.context().as_ptr() {
        true => Ok(()),
        false => Err(Error::invalid(
            "the worker was made on another `Device` than the interface's; use `Worker::new(&interface)`",
        )),
    }
}

fn pin_to(core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).map_err(|cause| {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cores: Vec<usize> = (0..CpuSet::MAX_CPU)
            .filter(|&cpu| allowed.is_set(cpu))
            .collect();
        Error::os(format_args!("pinning a worker to core {core}"), cause).explained(
            crate::ErrorKind::InvalidInput,
            format_args!("this process runs on cores {cores:?}"),
        )
    })
}
