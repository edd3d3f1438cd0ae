//! The options of a queue pair.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use super::connection::{Connection, Identity, random_word};
use super::core::{CqCore, DEEPEST, Enrolled, QpSizes, ReceiveQueue, SendSpec, WorkerCore};
use super::transport::{Datagram, DcTarget, Ethernet, Receives, Reliable, Sends, Transport};
use super::worker::check_on;
use super::{
    CompletionQueue, ConnectOptions, QueuePair, SharedReceiveQueue, SharedReceiveRing, Worker,
};
use crate::error::{Error, ErrorKind, Result};
use crate::verbs::{Device, Qp, QpCapacity, QpKind, QpSpec, ThreadDomain};
use crate::work::{DcKey, GidIndex, Limits, PortNumber, QKey};

/// What is tried when the user has not chosen: some devices take little inline, or nothing.
const DEFAULT_INLINE: [usize; 3] = [64, 32, 0];
/// The longest frame whose WQE still goes through BlueFlame.
const DEFAULT_INLINE_FRAME: usize = 226;
pub(super) const DEFAULT_QKEY: QKey = QKey::new(0x1111_1111);
/// With its header, more would not fit the six bits of a WQE's size.
pub(super) const MOST_INLINE: usize = 892;
/// Seven segments may come before the list.
pub(super) const MOST_PIECES: usize = crate::mlx5::wqe::MOST_SEGMENTS - 7;

/// The options of a [`QueuePair`] of the transport `T`. Each has a working default.
#[must_use]
pub struct QueuePairBuilder<T> {
    worker: Rc<WorkerCore>,
    domain: ThreadDomain,
    send_cq: Rc<CqCore>,
    receive_cq: Rc<CqCore>,
    shared: Option<Rc<ReceiveQueue>>,
    send_depth: usize,
    receive_depth: usize,
    max_inline: Option<usize>,
    max_gather: usize,
    max_scatter: usize,
    port: Option<PortNumber>,
    gid_index: Option<GidIndex>,
    pkey_index: u16,
    qkey: QKey,
    dc_key: Option<DcKey>,
    options: ConnectOptions,
    /// Of an Ethernet queue pair: its interface's device, and the longest frame.
    interface: Option<(Device, usize)>,
    transport: PhantomData<T>,
}

impl<T: Transport> QueuePairBuilder<T> {
    pub(super) fn new(worker: &Worker, cq: &Rc<CqCore>) -> Self {
        Self {
            worker: worker.core.clone(),
            domain: worker.domain.clone(),
            send_cq: cq.clone(),
            receive_cq: cq.clone(),
            shared: None,
            send_depth: 128,
            receive_depth: 128,
            max_inline: None,
            max_gather: 1,
            max_scatter: 1,
            port: None,
            gid_index: None,
            pkey_index: 0,
            qkey: DEFAULT_QKEY,
            dc_key: None,
            options: ConnectOptions::new(),
            interface: None,
            transport: PhantomData,
        }
    }

    pub(super) fn receiving_into(mut self, queue: &SharedReceiveQueue) -> Self {
        self.shared = Some(queue.queue.clone());
        self
    }

    /// The port to use. The default is the first that is active.
    pub fn port(mut self, port: PortNumber) -> Self {
        self.port = Some(port);
        self
    }

    /// The GID to send from. The default is [`Device::default_gid`](crate::Device::default_gid).
    pub fn gid_index(mut self, index: GidIndex) -> Self {
        self.gid_index = Some(index);
        self
    }

    /// The position of its partition key in the port's table. The default is 0.
    pub fn pkey_index(mut self, index: u16) -> Self {
        self.pkey_index = index;
        self
    }

    /// The options with which it connects, or reaches a destination.
    pub fn connect_options(mut self, options: ConnectOptions) -> Self {
        self.options = options;
        self
    }

    /// Makes the queue pair. A connected transport can then take receives, and sends once it has
    /// connected; the others are ready at once.
    pub fn build(self) -> Result<QueuePair<T>> {
        self.check()?;
        let context = self.domain.protection().context();
        let identity = Identity {
            local: match (&self.interface, self.port) {
                (Some((device, _)), Some(port)) => {
                    check_on(&self.domain, device)?;
                    context.ethernet_port(port)?
                }
                _ => context.local_port(self.port, self.gid_index)?,
            },
            pkey_index: self.pkey_index,
            qkey: self.qkey,
            dc_key: match (T::KIND, self.dc_key) {
                (QpKind::DcTarget, None) => DcKey::new(random_word()?),
                (_, key) => key.unwrap_or_default(),
            },
            options: self.options,
        };
        let (qp, granted, inline) = self.create(identity.dc_key)?;
        let port = &identity.local.info;
        let message_bytes = match (T::KIND, &self.interface) {
            (QpKind::Datagram, _) => port.mtu.bytes(),
            (_, Some((_, longest_frame))) => *longest_frame,
            _ => port.max_message_bytes.min(i32::MAX as usize),
        };
        let mut connection = Connection::new(qp, identity);
        connection.start()?;
        let sizes = QpSizes {
            send: SendSpec {
                qp: connection.qp.number(),
                kind: T::KIND,
                domain: self.worker.domain,
                depth: (granted.max_send_wr as usize).min(DEEPEST) * usize::from(Self::sends()),
                limits: Limits {
                    inline_bytes: inline.min(message_bytes) as u32,
                    message_bytes: message_bytes as u32,
                    pieces: self.max_gather as u32,
                },
                signals_all: false,
            },
            receive_depth: (granted.max_recv_wr as usize).min(DEEPEST)
                * usize::from(self.own_receives() > 0),
            scatter: self.max_scatter,
            has_private_doorbell: self.domain.is_private(),
        };
        Enrolled::assemble(
            connection,
            &sizes,
            self.send_cq,
            self.receive_cq,
            self.shared,
        )
        .map(QueuePair::new)
    }

    fn sends() -> bool {
        T::KIND != QpKind::DcTarget
    }

    fn own_receives(&self) -> usize {
        let has_queue = matches!(
            T::KIND,
            QpKind::Reliable | QpKind::Unreliable | QpKind::Datagram
        );
        if has_queue && self.shared.is_none() {
            self.receive_depth
        } else {
            0
        }
    }

    fn check(&self) -> Result<()> {
        let info = self.domain.protection().device_info();
        if matches!(T::KIND, QpKind::DcInitiator | QpKind::DcTarget) && !self.worker.is_direct {
            return Err(Error::unsupported(
                "verbs has no form for DC; it needs the direct path",
            ));
        }
        let sharing = self.shared.as_ref().and_then(|queue| queue.sharing);
        if sharing.is_some_and(|sharing| sharing.is_xrc) {
            return Err(Error::invalid(
                "an XRC receive queue takes messages only through an XRC target",
            ));
        }
        self.send_cq.check_usable_by(&self.worker)?;
        self.effective_receive_cq().check_usable_by(&self.worker)?;
        let deepest = info.max_queue_depth.min(DEEPEST);
        Error::check_range("send_depth", self.send_depth, 1, deepest)?;
        Error::check_range("receive_depth", self.receive_depth, 0, deepest)?;
        Error::check_range("max_inline", self.max_inline.unwrap_or(0), 0, MOST_INLINE)?;
        let widest = info.max_pieces.min(MOST_PIECES);
        Error::check_range("max_gather", self.max_gather, 1, widest)?;
        Error::check_range("max_scatter", self.max_scatter, 1, widest)
    }

    fn effective_receive_cq(&self) -> &Rc<CqCore> {
        self.shared
            .as_ref()
            .map_or(&self.receive_cq, |queue| &queue.cq)
    }

    /// Gives the inline size that it settled on as well.
    fn create(&self, dc_key: DcKey) -> Result<(Qp, QpCapacity, usize)> {
        let attempt = |inline: usize| -> Result<(Qp, QpCapacity, usize)> {
            let inline = match self.domain.protection().device_info().is_mlx5 {
                true => inline.max(Limits::ALWAYS_INLINE as usize),
                false => inline,
            };
            let (sends, receives) = (u32::from(Self::sends()), self.own_receives() as u32);
            let capacity = QpCapacity {
                // A ring of fewer blocks could not take a window bind beside its unsignalled sends.
                max_send_wr: sends * self.send_depth.max(4) as u32,
                max_send_sge: sends * self.max_gather as u32,
                max_inline_data: sends * inline as u32,
                max_recv_wr: receives,
                max_recv_sge: receives.min(1) * self.max_scatter as u32,
            };
            let create = |srq: Option<&crate::verbs::Srq>| {
                Qp::new(&QpSpec {
                    kind: T::KIND,
                    domain: &self.domain,
                    send_cq: self.send_cq.verbs()?,
                    receive_cq: self.effective_receive_cq().verbs()?,
                    srq,
                    capacity,
                    direct: self.worker.is_direct,
                    dc_key,
                })
            };
            let shared = self
                .shared
                .as_ref()
                .and_then(|queue| queue.with_srq(|srq| create(Some(srq))));
            let (qp, granted) = shared.unwrap_or_else(|| create(None))?;
            Ok((qp, granted, inline))
        };
        let [first, smaller @ ..] = DEFAULT_INLINE;
        let first = if T::KIND == QpKind::Ethernet {
            DEFAULT_INLINE_FRAME
        } else {
            first
        };
        let mut created = attempt(self.max_inline.unwrap_or(first));
        for inline in smaller {
            let too_much = created
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::Limit);
            if too_much && self.max_inline.is_none() {
                created = attempt(inline).or(created);
            }
        }
        created
    }
}

impl<T: Sends> QueuePairBuilder<T> {
    /// How many requests can always be under way. The default is 128. One that yields no completion
    /// counts until a later one has been polled; the engine signals often enough for that.
    pub fn send_depth(mut self, requests: usize) -> Self {
        self.send_depth = requests;
        self
    }

    /// The most bytes that one request carries inline. The default is 64, or for an Ethernet frame
    /// 226, where the device allows it.
    pub fn max_inline(mut self, bytes: usize) -> Self {
        self.max_inline = Some(bytes);
        self
    }

    /// The most pieces in one gather list. The default is 1.
    pub fn max_gather(mut self, pieces: usize) -> Self {
        self.max_gather = pieces;
        self
    }
}

impl<T: Receives> QueuePairBuilder<T> {
    /// How many receives can always be posted. The default is 128; with 0 it has no receive queue.
    pub fn receive_depth(mut self, receives: usize) -> Self {
        self.receive_depth = receives;
        self
    }

    /// The most pieces in one scatter list. The default is 1, which is also the fastest.
    pub fn max_scatter(mut self, pieces: usize) -> Self {
        self.max_scatter = pieces;
        self
    }

    /// Has its receives complete on `cq`, apart from its sends.
    pub fn receive_cq(mut self, cq: &CompletionQueue) -> Self {
        self.receive_cq = cq.core.clone();
        self
    }

    /// Has it take its receives from `queue`, and complete them on that queue's completion queue.
    /// A receive that is posted on the queue pair then goes to `queue`.
    pub fn shared_receive_queue(self, queue: &SharedReceiveQueue) -> Self {
        self.receiving_into(queue)
    }
}

impl QueuePairBuilder<Reliable> {
    /// Has its messages go to `ring`. The queue pair then takes no receives of its own.
    pub fn shared_receive_ring(mut self, ring: &SharedReceiveRing) -> Self {
        self.shared = Some(ring.queue.clone());
        self
    }
}

impl QueuePairBuilder<Datagram> {
    /// The key that a datagram must carry to be accepted. The default is `0x11111111`.
    pub fn qkey(mut self, key: QKey) -> Self {
        self.qkey = key;
        self
    }
}

impl QueuePairBuilder<Ethernet> {
    pub(crate) fn ethernet(
        worker: &Worker,
        cq: &CompletionQueue,
        (device, port): (&Device, PortNumber),
        longest_frame: usize,
    ) -> Self {
        Self {
            port: Some(port),
            interface: Some((device.clone(), longest_frame)),
            ..Self::new(worker, &cq.core)
        }
    }
}

impl QueuePairBuilder<DcTarget> {
    /// The key that an initiator must present. The default is a random one.
    pub fn dc_key(mut self, key: DcKey) -> Self {
        self.dc_key = Some(key);
        self
    }
}

impl<T: Transport> fmt::Debug for QueuePairBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePairBuilder").field(&T::KIND).finish()
    }
}
