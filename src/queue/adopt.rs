//! Driving queues that the program made, and lending the engine's own.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::builder::{MOST_INLINE, MOST_PIECES};
use super::connection::{Connection, Identity};
use super::core::{
    CqCore, DEEPEST, Enrolled, QpSizes, ReceiveQueue, SendSpec, Sharing, check_unused,
};
use super::transport::{Sends, Transport};
use super::{CompletionQueue, ConnectOptions, QueuePair, SharedReceiveQueue, Worker};
use crate::error::{Error, Result};
use crate::interop::{IbvCq, IbvQp, IbvSrq, non_null};
use crate::sys;
use crate::verbs::{Cq, Qp, QpFacts, QpKind, QpState, Srq};
use crate::work::{DcKey, Limits, PortNumber};

/// The options of [`Worker::adopt_queue_pair`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct AdoptOptions {
    private_doorbell: bool,
}

impl AdoptOptions {
    /// Vouches for nothing.
    pub const fn new() -> Self {
        Self {
            private_doorbell: false,
        }
    }

    /// Vouches that the queue pair was made in a thread domain, all of whose queue pairs this worker
    /// drives. A lone request then goes through BlueFlame.
    ///
    /// Otherwise its register may be another thread's too, so it gets only 8-byte doorbells. Those
    /// are one store each, and take no lock.
    pub const fn private_doorbell(mut self, is_private: bool) -> Self {
        self.private_doorbell = is_private;
        self
    }
}

impl Worker {
    /// Drives a queue pair of the transport `T` that the program made on this worker's context,
    /// in whatever state it is. Its completion queues and shared receive queue are adopted
    /// with it, unless they have been.
    ///
    /// The program may go on to connect it with `ibv_modify_qp` or `rdma_cm`. Dropping the result
    /// resets the queue pair, and leaves it for the program to destroy.
    ///
    /// It is refused, by name, if it or one of those queues has been used, if it is a DC, XRC target
    /// or RSS queue pair, or if it receives Ethernet frames on a completion queue that others use.
    /// After a refusal the program can go on with it through verbs.
    ///
    /// # Safety
    /// - `qp` is null, which is refused, or outlives the result, as its protection domain does the
    ///   destinations that are made from that. It has no underlay (`source_qpn`).
    /// - Its other queues meet the terms of [`adopt_completion_queue`](Self::adopt_completion_queue)
    ///   and [`adopt_shared_receive_queue`](Self::adopt_shared_receive_queue).
    /// - Nothing is posted to it through verbs, `ibv_bind_mw` included, and it is reset only by
    ///   [`QueuePair::reset`]. No other thread modifies it during a call on the result.
    /// - Unless it was made with scatter-to-CQE off, the CPU may write the buffers of its receives,
    ///   reads and atomics at the addresses that they give. That rules out device memory, dma-bufs and
    ///   zero-based regions.
    /// - What `options` vouches for is true.
    pub unsafe fn adopt_queue_pair<T: Sends>(
        &self,
        qp: *mut impl IbvQp,
        options: AdoptOptions,
    ) -> Result<QueuePair<T>> {
        // SAFETY: passed on from the caller.
        unsafe { self.enrol(non_null(qp, "queue pair")?, T::KIND, options) }.map(QueuePair::new)
    }

    /// Drives a completion queue that the program made, or gives another handle to one that this
    /// worker drives. It stays adopted while a handle or a queue of it lives. It can then be adopted
    /// again; but once it has had a completion, verbs finds it empty for good.
    ///
    /// Native posts get half its entries as their [`capacity`](CompletionQueue::capacity).
    ///
    /// # Safety
    /// `cq` is null, which is refused, or outlives the result and every queue that uses it. Each queue
    /// that completes on it is this worker's, and it is neither polled, armed nor resized through verbs.
    pub unsafe fn adopt_completion_queue(&self, cq: *mut impl IbvCq) -> Result<CompletionQueue> {
        // SAFETY: passed on from the caller.
        unsafe { self.cq_over(non_null(cq, "completion queue")?) }
            .map(|core| CompletionQueue { core })
    }

    /// Drives a shared receive queue that the program made and never posted to, or gives another
    /// handle to one that this worker drives. All its queue pairs complete their receives on `cq`.
    ///
    /// Verbs cannot take receives back from it. So once it has had any it cannot be adopted again, and
    /// pool buffers that are still posted when it is dropped are leaked.
    ///
    /// # Safety
    /// `srq` is null, which is refused, or outlives the result and its queue pairs. It is a basic one,
    /// not for XRC or tag matching, and nothing is posted to it through verbs.
    pub unsafe fn adopt_shared_receive_queue(
        &self,
        srq: *mut impl IbvSrq,
        cq: &CompletionQueue,
    ) -> Result<SharedReceiveQueue> {
        // SAFETY: passed on from the caller.
        let (queue, sharing) =
            unsafe { self.srq_over(non_null(srq, "shared receive queue")?, &cq.core) }?;
        Ok(SharedReceiveQueue::new(queue, sharing))
    }

    /// # Safety
    /// As for [`adopt_completion_queue`](Self::adopt_completion_queue).
    unsafe fn cq_over(&self, cq: NonNull<sys::ibv_cq>) -> Result<Rc<CqCore>> {
        self.core.check_present()?;
        let context = self.as_ref().context();
        // SAFETY: passed on from the caller.
        let known = self.core.cqs.get(&unsafe { context.cq_id(cq.as_ptr()) });
        if let Some(known) = known.filter(|known| {
            known
                .verbs()
                .is_ok_and(|known| known.as_ptr() == cq.as_ptr())
        }) {
            return Ok(known);
        }
        // SAFETY: passed on from the caller.
        let verbs = unsafe { Cq::adopt(context, cq) }?;
        let capacity = verbs.entries().div_ceil(2);
        CqCore::driving(&self.core, verbs, capacity, false)
    }

    /// # Safety
    /// As for [`adopt_shared_receive_queue`](Self::adopt_shared_receive_queue).
    unsafe fn srq_over(
        &self,
        srq: NonNull<sys::ibv_srq>,
        cq: &Rc<CqCore>,
    ) -> Result<(Rc<ReceiveQueue>, Sharing)> {
        cq.check_usable_by(&self.core)?;
        // SAFETY: passed on from the caller.
        let known = self
            .core
            .srqs
            .get(&unsafe { self.as_ref().context().srq_id(srq.as_ptr()) });
        let is_it = |known: &Srq| -> Option<Sharing> {
            (known.as_ptr() == srq.as_ptr()).then(|| Sharing::of(known))
        };
        if let Some(known) = known
            && let Some(sharing) = known.with_srq(is_it).flatten()
        {
            return match Rc::ptr_eq(&known.cq, cq) {
                true => Ok((known, sharing)),
                false => Err(Error::unsupported(
                    "the queue pairs of a shared receive queue must complete their receives on one \
                     completion queue, and this shared queue has another",
                )),
            };
        }
        // SAFETY: passed on from the caller.
        let (verbs, depth, pieces) = unsafe { Srq::adopt(self.as_ref(), srq) }?;
        let sharing = Sharing::of(&verbs);
        Ok((
            ReceiveQueue::shared(verbs, depth, pieces, cq.clone())?,
            sharing,
        ))
    }

    /// # Safety
    /// As for [`adopt_queue_pair`](Self::adopt_queue_pair).
    unsafe fn enrol(
        &self,
        qp: NonNull<sys::ibv_qp>,
        kind: QpKind,
        options: AdoptOptions,
    ) -> Result<Enrolled> {
        self.core.check_present()?;
        // SAFETY: passed on from the caller.
        let (qp, facts) = unsafe { Qp::adopt(self.as_ref(), qp) }?;
        if qp.kind() != kind {
            return Err(Error::invalid(format!(
                "the queue pair is a {:?} one, not a {kind:?} one",
                qp.kind()
            )));
        } else if !self.core.table.get(qp.number()).is_null() {
            return Err(Error::invalid(format!(
                "this worker drives queue pair {} already",
                qp.number()
            )));
        } else if self.core.is_direct {
            check_unused(&qp)?;
        }
        let connection = connection_of(qp, &facts)?;
        let sizes = self.sizes_of(&connection, &facts, options);
        // SAFETY: passed on from the caller.
        let (send_cq, receive_cq) = unsafe {
            (
                self.cq_over(facts.send_cq)?,
                self.cq_over(facts.receive_cq)?,
            )
        };
        send_cq.check_usable_by(&self.core)?;
        receive_cq.check_usable_by(&self.core)?;
        if kind == QpKind::Ethernet
            && (facts.srq.is_some() || sizes.receive_depth > 0 && receive_cq.room.queues() > 0)
        {
            return Err(Error::unsupported(
                "a raw Ethernet queue pair needs a receive queue of its own, on a completion queue \
                 that no other uses, since a frame's completion does not name its queue pair",
            ));
        }
        // SAFETY: passed on from the caller.
        let shared = facts
            .srq
            .map(|srq| unsafe { self.srq_over(srq, &receive_cq) })
            .transpose()?;
        Enrolled::assemble(
            connection,
            &sizes,
            send_cq,
            receive_cq,
            shared.map(|(queue, _)| queue),
        )
    }

    fn sizes_of(&self, connection: &Connection, facts: &QpFacts, options: AdoptOptions) -> QpSizes {
        let (granted, port, kind) = (
            &facts.capacity,
            &connection.identity.local.info,
            connection.qp.kind(),
        );
        let least_inline = Limits::ALWAYS_INLINE * u32::from(self.core.is_direct);
        let has_receives = facts.srq.is_none() && kind != QpKind::XrcSender;
        QpSizes {
            send: SendSpec {
                qp: connection.qp.number(),
                kind,
                domain: connection.qp.domain().unwrap_or(self.as_ref()).id(),
                depth: (granted.max_send_wr as usize).min(DEEPEST),
                limits: Limits {
                    inline_bytes: granted
                        .max_inline_data
                        .clamp(least_inline, MOST_INLINE as u32),
                    message_bytes: match kind {
                        QpKind::Datagram => port.mtu.bytes() as u32,
                        _ => port.max_message_bytes.min(i32::MAX as usize) as u32,
                    },
                    pieces: granted.max_send_sge.clamp(1, MOST_PIECES as u32),
                },
                signals_all: facts.signals_all,
            },
            receive_depth: (granted.max_recv_wr as usize).min(DEEPEST) * usize::from(has_receives),
            scatter: (granted.max_recv_sge as usize).max(1),
            has_private_doorbell: options.private_doorbell,
        }
    }
}

/// Takes what the program has set so far, and the engine's defaults for the rest.
fn connection_of(qp: Qp, facts: &QpFacts) -> Result<Connection> {
    let (now, state) = (&facts.attributes, qp.noted_state());
    let has_port = state != QpState::Reset;
    let port = now.port.filter(|port| has_port && port.get() != 0);
    let gid = now
        .route
        .and_then(|route| route.global)
        .map(|global| global.source_index);
    let identity = Identity {
        local: match qp.kind() {
            QpKind::Ethernet => qp
                .context()
                .ethernet_port(port.unwrap_or(PortNumber::new(1)))?,
            _ => qp
                .context()
                .local_port(port, gid.filter(|_| has_port && state != QpState::Init))?,
        },
        pkey_index: now.pkey_index.filter(|_| has_port).unwrap_or(0),
        qkey: now
            .qkey
            .filter(|_| has_port)
            .unwrap_or(super::builder::DEFAULT_QKEY),
        dc_key: DcKey::default(),
        options: ConnectOptions::new(),
    };
    let mut connection = Connection::new(qp, identity);
    connection.start()?;
    if let (QpState::ReadyToSend, Some(psn)) = (state, now.send_psn) {
        connection.psn = psn;
    }
    Ok(connection)
}

impl<T: Transport> QueuePair<T> {
    /// Its `ibv_qp`, for calls that leave its rings alone, such as `ibv_create_flow`. It is null while a
    /// snapshot's [`Objects`](crate::snapshot::Objects) have it.
    pub fn as_raw<Q: IbvQp>(&self) -> *mut Q {
        self.core
            .connection()
            .map_or(ptr::null_mut(), |connection| connection.qp.as_ptr().cast())
    }
}

impl CompletionQueue {
    /// Its `ibv_cq`, on which the program may make a queue pair for this worker to adopt. It is null
    /// while a snapshot's [`Objects`](crate::snapshot::Objects) have it.
    pub fn as_raw<C: IbvCq>(&self) -> *mut C {
        self.core
            .verbs()
            .map_or(ptr::null_mut(), |cq| cq.as_ptr().cast())
    }
}

impl SharedReceiveQueue {
    /// Its `ibv_srq`, on which the program may make a queue pair for this worker to adopt. It is null
    /// while a snapshot's [`Objects`](crate::snapshot::Objects) have it.
    pub fn as_raw<S: IbvSrq>(&self) -> *mut S {
        self.queue
            .with_srq(|srq| srq.as_ptr().cast())
            .unwrap_or(ptr::null_mut())
    }
}
