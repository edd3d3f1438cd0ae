//! One end of a two-way connection, on a transport that is chosen at run time.

use std::fmt;

use anyhow::{Context, Result, bail};
use mlx5_direct::transport::{self, Addressee, Carries, Reaches};
use mlx5_direct::{
    CompletionQueue, Destination, Device, Endpoint, PostError, QueuePair, QueuePairBuilder,
    Request, SafePayload, SharedReceiveQueue, Slice, SrqNumber, Worker, XrcDomain, XrcTarget, op,
};
use serde::{Deserialize, Serialize};

use crate::host::Placement;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Reliable connected
    Rc,
    /// Unreliable connected: send and write
    Uc,
    /// Unreliable datagram: send, up to one MTU
    Ud,
    /// Extended reliable connected
    Xrc,
    /// Dynamically connected, on the direct path only
    Dc,
}

impl Transport {
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud)
    }

    /// The room that a receive needs in front of the message.
    pub fn header_bytes(self) -> usize {
        if self == Self::Ud { 40 } else { 0 }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    pub transport: Transport,
    pub placement: Placement,
    pub depth: usize,
    pub max_inline: Option<usize>,
    pub max_gather: usize,
}

/// What the other end needs to connect.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    sender: Vec<u8>,
    receiver: Vec<u8>,
    xrc_queue: u32,
}

enum Queues {
    Rc(QueuePair),
    Uc(QueuePair<transport::Unreliable>),
    Ud {
        qp: QueuePair<transport::Datagram>,
        to: Option<Destination>,
    },
    Xrc {
        qp: QueuePair<transport::XrcSender>,
        to: Option<SrqNumber>,
        target: XrcTarget,
        shared: SharedReceiveQueue,
    },
    Dc {
        qp: QueuePair<transport::DcInitiator>,
        to: Option<Destination<transport::DcInitiator>>,
        target: QueuePair<transport::DcTarget>,
        shared: SharedReceiveQueue,
    },
}

pub struct Channel {
    queues: Queues,
    pub sent: CompletionQueue,
    pub received: CompletionQueue,
}

impl Options {
    fn sender<T: transport::Sends>(&self, mut qp: QueuePairBuilder<T>) -> Result<QueuePair<T>> {
        if let Some(bytes) = self.max_inline {
            qp = qp.max_inline(bytes);
        }
        let qp = qp.send_depth(self.depth).max_gather(self.max_gather);
        Ok(self.placement.apply(qp).build()?)
    }

    fn two_way<T: transport::Receives>(
        &self,
        qp: QueuePairBuilder<T>,
        received: &CompletionQueue,
    ) -> Result<QueuePair<T>> {
        self.sender(qp.receive_depth(self.depth).receive_cq(received))
    }
}

/// Evaluates `$body` with whichever queue pair sends.
macro_rules! with_sender {
    ($queues:expr, |$qp:ident| $body:expr) => {
        match $queues {
            Queues::Rc($qp) => $body,
            Queues::Uc($qp) => $body,
            Queues::Ud { qp: $qp, .. } => $body,
            Queues::Xrc { qp: $qp, .. } => $body,
            Queues::Dc { qp: $qp, .. } => $body,
        }
    };
}

/// Defines a method that posts `request(0)` to `request(count - 1)` under one doorbell, and tells
/// how many the queue had room for.
macro_rules! poster {
    ($name:ident, $op:ty, paired: $($paired:ident)*, addressed: $($addressed:ident($aim:expr))*) => {
        #[inline]
        pub fn $name<P: SafePayload<Error: Into<PostError>>>(
            &mut self,
            count: usize,
            request: impl FnMut(usize) -> Request<$op, P>,
        ) -> Result<usize> {
            match &mut self.queues {
                $(Queues::$paired(qp) => post(qp, (), count, request),)*
                $(Queues::$addressed { qp, to: Some(to), .. } => post(qp, $aim(&*to), count, request),)*
                _ => bail!("this queue pair is not connected, or cannot {}", stringify!($name)),
            }
        }
    };
}

impl Channel {
    pub fn new(device: &Device, worker: &Worker, options: Options) -> Result<Self> {
        let sent = worker.completion_queue(options.depth)?;
        let received = worker.completion_queue(options.depth)?;
        let shared = worker.shared_receive_queue(&received).depth(options.depth);
        let queues = match options.transport {
            Transport::Rc => Queues::Rc(options.two_way(worker.reliable(&sent), &received)?),
            Transport::Uc => Queues::Uc(options.two_way(worker.unreliable(&sent), &received)?),
            Transport::Ud => Queues::Ud {
                qp: options.two_way(worker.datagram(&sent), &received)?,
                to: None,
            },
            Transport::Xrc => {
                let (domain, place) = (XrcDomain::new(device)?, options.placement);
                Queues::Xrc {
                    qp: options.sender(worker.xrc_sender(&sent))?,
                    to: None,
                    target: XrcTarget::on_port(&domain, place.port, place.gid_index)?,
                    shared: shared.xrc(&domain).build()?,
                }
            }
            Transport::Dc => {
                let (qp, shared) = (options.sender(worker.dc_initiator(&sent))?, shared.build()?);
                Queues::Dc {
                    qp,
                    to: None,
                    target: options.placement.apply(worker.dc_target(&shared)).build()?,
                    shared,
                }
            }
        };
        Ok(Self {
            queues,
            sent,
            received,
        })
    }

    pub fn address(&self) -> Result<Address> {
        let sender = with_sender!(&self.queues, |qp| qp.endpoint());
        let (receiver, xrc_queue) = match &self.queues {
            Queues::Xrc { target, shared, .. } => (target.endpoint(), shared.number()?.get()),
            Queues::Dc { target, .. } => (target.endpoint(), 0),
            _ => (sender, 0),
        };
        Ok(Address {
            sender: sender.to_bytes().into(),
            receiver: receiver.to_bytes().into(),
            xrc_queue,
        })
    }

    pub fn connect(&mut self, peer: &Address) -> Result<()> {
        let receiver = Endpoint::from_bytes(&peer.receiver)?;
        match &mut self.queues {
            Queues::Rc(qp) => qp.connect(&receiver)?,
            Queues::Uc(qp) => qp.connect(&receiver)?,
            Queues::Ud { qp, to } => *to = Some(qp.destination(&receiver)?),
            Queues::Dc { qp, to, .. } => *to = Some(qp.destination(&receiver)?),
            Queues::Xrc { qp, to, target, .. } => {
                qp.connect(&receiver)?;
                target.connect(&Endpoint::from_bytes(&peer.sender)?)?;
                *to = Some(SrqNumber::new(peer.xrc_queue));
            }
        }
        Ok(())
    }

    pub fn max_inline(&self) -> usize {
        with_sender!(&self.queues, |qp| qp.max_inline())
    }

    pub fn flush(&mut self, id: u64) -> Result<()> {
        Ok(with_sender!(&mut self.queues, |qp| qp.flush(id))?)
    }

    #[inline]
    pub fn receive(&mut self, into: Slice, id: u64) -> Result<()> {
        match &mut self.queues {
            Queues::Rc(qp) => qp.receive(into, id),
            Queues::Uc(qp) => qp.receive(into, id),
            Queues::Ud { qp, .. } => qp.receive(into, id),
            Queues::Xrc { shared, .. } | Queues::Dc { shared, .. } => shared.receive(into, id),
        }
        .map_err(PostError::from)
        .context("posting a receive")
    }

    poster!(send, op::Send, paired: Rc Uc, addressed: Ud(by_reference) Xrc(by_value) Dc(by_reference));
    poster!(write, op::Write, paired: Rc Uc, addressed: Xrc(by_value) Dc(by_reference));
    poster!(read, op::Read, paired: Rc, addressed: Xrc(by_value) Dc(by_reference));
    poster!(atomic, op::Atomic, paired: Rc, addressed: Xrc(by_value) Dc(by_reference));
}

fn by_reference<T>(to: &Destination<T>) -> &Destination<T> {
    to
}

fn by_value(to: &SrqNumber) -> SrqNumber {
    *to
}

#[inline]
fn post<T, O, P, D>(
    qp: &mut QueuePair<T>,
    to: D,
    count: usize,
    mut request: impl FnMut(usize) -> Request<O, P>,
) -> Result<usize>
where
    T: Carries<O> + Reaches<D>,
    O: op::Op,
    P: SafePayload<Error: Into<PostError>>,
    D: Addressee,
{
    let mut posted = 0;
    let outcome = if count == 1 {
        qp.post(request(0).to(to)).map(|()| posted = 1)
    } else {
        let mut batch = qp.batch();
        (0..count).try_for_each(|index| batch.post(request(index).to(to)).map(|()| posted += 1))
    };
    match outcome.map_err(Into::<PostError>::into) {
        Err(error) if !error.is_full() => Err(error).context("posting a request"),
        _ => Ok(posted),
    }
}
