//! From a C struct of options to a queue pair of the engine.

use std::rc::Rc;

use mlx5_direct::transport::{Receives, Sends};
use mlx5_direct::{ConnectOptions, GidIndex, Mtu, PortNumber, QKey, QueuePair, QueuePairBuilder};

use self::m5d_exact::*;
use self::m5d_transport::*;
use super::m5d_qp;
use crate::boundary::{Failure, Growable, Result, check_flags, narrow, share};
use crate::cq::m5d_cq;
use crate::ethernet::m5d_interface;
use crate::sending::{AnySender, Sender};
use crate::srq::m5d_srq;

/// The transport of a queue pair.
#[derive(Clone, Copy, strum::FromRepr)]
#[repr(C)]
pub enum m5d_transport {
    /// Reliable connected (RC): one peer, every operation, in order and acknowledged.
    M5D_RELIABLE = 0,
    /// Unreliable connected (UC): one peer, sends and writes, which may be lost.
    M5D_UNRELIABLE = 1,
    /// Unreliable datagram (UD): any peer or multicast group, sends of one MTU, which may be lost.
    M5D_DATAGRAM = 2,
    /// The sending of raw Ethernet frames. It needs CAP_NET_RAW.
    M5D_ETHERNET = 3,
    /// The sending end of XRC. It can only be adopted, and posted to with m5d_ibv_post_send.
    M5D_XRC_SENDER = 4,
}

/// The bits of m5d_qp_options' `exact`. Each makes a zero in its field mean zero, and not the default.
#[repr(C)]
pub enum m5d_exact {
    /// With 0 it has no receive queue.
    M5D_EXACT_RECEIVE_DEPTH = 1,
    /// With 0 it sends from the first GID.
    M5D_EXACT_GID_INDEX = 2,
    /// With 0 the Q_Key is 0.
    M5D_EXACT_QKEY = 4,
    /// With 0 it waits for an acknowledgement for ever.
    M5D_EXACT_TIMEOUT = 8,
    /// With 0 it never sends a packet again.
    M5D_EXACT_RETRIES = 16,
    /// With 0 a send fails at once if the peer has no receive.
    M5D_EXACT_RNR_RETRIES = 32,
    /// With 0 peers are told to wait 655 ms.
    M5D_EXACT_RNR_TIMER = 64,
}

const ALL_EXACT: u32 = 2 * M5D_EXACT_RNR_TIMER as u32 - 1;

/// The options of a queue pair. It grows.
#[repr(C)]
pub struct m5d_qp_options {
    /// Set it to the struct's sizeof.
    pub size: u32,
    /// An m5d_transport. The default is M5D_RELIABLE.
    pub transport: u32,
    /// How many requests can always be under way; 128 by default. One that yields no completion
    /// counts until a later one has been polled; the engine signals often enough for that.
    pub send_depth: u32,
    /// How many receives can always be posted; 128 by default.
    pub receive_depth: u32,
    /// The most bytes that one request carries inline; by default 64, or for Ethernet 226.
    pub max_inline: u32,
    /// The most pieces in one list of a send, write or read; 1 by default.
    pub max_gather: u32,
    /// The most pieces in one receive; 1 by default, which is also the fastest.
    pub max_scatter: u32,
    /// Bits of m5d_exact.
    pub exact: u32,
    /// Where its receives complete; by default with its sends.
    pub receive_cq: *mut m5d_cq,
    /// A shared queue to take its receives from. They complete on that queue's completion queue.
    pub srq: *mut m5d_srq,
    /// Where it sends frames from. M5D_ETHERNET needs it, and no other transport takes it.
    pub interface: *const m5d_interface,
    /// Its port; by default the first that is active.
    pub port: u32,
    /// The GID to send from; by default the best, with RoCE v2 and IPv4 first.
    pub gid_index: u32,
    /// The position of its partition key in the port's table.
    pub pkey_index: u32,
    /// Of M5D_DATAGRAM: the key that a datagram must carry; 0x11111111 by default.
    pub qkey: u32,
    /// A cap on the MTU in bytes, the same at both ends; by default the smaller of the two ports'.
    pub mtu: u32,
    /// The service level, up to 15; on Ethernet the VLAN priority.
    pub service_level: u32,
    /// The traffic class; on RoCE v2 the DSCP and ECN bits.
    pub traffic_class: u32,
    /// The 20-bit flow label, which on RoCE v2 picks the UDP source port.
    pub flow_label: u32,
    /// How many routers a packet may pass; 64 by default.
    pub hop_limit: u32,
    /// It waits 4.096 us times two to this power for an acknowledgement; by default 14, or 67 ms.
    pub timeout: u32,
    /// How often it then sends again, up to the default of 7.
    pub retries: u32,
    /// How often it tries a peer that has no receive. The default, 7, is for ever.
    pub rnr_retries: u32,
    /// The code for how long peers wait before they do so; by default 12, or 0.64 ms.
    pub rnr_timer: u32,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it is `repr(C)` integers and pointers without gaps, the size first.
unsafe impl Growable for m5d_qp_options {}

/// `set` applied to `subject` if there is a `value`, which must fit what that takes.
pub(crate) fn with<S, V: TryFrom<u32>>(
    subject: S,
    name: &str,
    value: Option<u32>,
    set: impl FnOnce(S, V) -> S,
) -> Result<S> {
    Ok(match value {
        Some(value) => set(subject, narrow(value, name)?),
        None => subject,
    })
}

/// A field in which zero asks for the default.
pub(crate) fn given(field: u32) -> Option<u32> {
    (field != 0).then_some(field)
}

impl m5d_qp_options {
    fn exactly(&self, field: u32, bit: m5d_exact) -> Option<u32> {
        (field != 0 || self.exact & bit as u32 != 0).then_some(field)
    }

    fn connect_options(&self) -> Result<ConnectOptions> {
        type Setter = fn(ConnectOptions, u8) -> ConnectOptions;
        let small: [(&str, Option<u32>, Setter); 7] = [
            (
                "service_level",
                given(self.service_level),
                ConnectOptions::service_level,
            ),
            (
                "traffic_class",
                given(self.traffic_class),
                ConnectOptions::traffic_class,
            ),
            (
                "hop_limit",
                given(self.hop_limit),
                ConnectOptions::hop_limit,
            ),
            (
                "timeout",
                self.exactly(self.timeout, M5D_EXACT_TIMEOUT),
                ConnectOptions::timeout,
            ),
            (
                "retries",
                self.exactly(self.retries, M5D_EXACT_RETRIES),
                ConnectOptions::retries,
            ),
            (
                "rnr_retries",
                self.exactly(self.rnr_retries, M5D_EXACT_RNR_RETRIES),
                ConnectOptions::rnr_retries,
            ),
            (
                "rnr_timer",
                self.exactly(self.rnr_timer, M5D_EXACT_RNR_TIMER),
                ConnectOptions::rnr_timer,
            ),
        ];
        let mut options = ConnectOptions::new().flow_label(self.flow_label);
        for (name, value, set) in small {
            options = with(options, name, value, set)?;
        }
        Ok(match given(self.mtu) {
            Some(bytes) => options.mtu(Mtu::new(bytes as usize)?),
            None => options,
        })
    }

    fn build<T: Sends>(&self, mut builder: QueuePairBuilder<T>) -> Result<QueuePair<T>> {
        builder = with(
            builder,
            "send_depth",
            given(self.send_depth),
            QueuePairBuilder::send_depth,
        )?;
        builder = with(
            builder,
            "max_inline",
            given(self.max_inline),
            QueuePairBuilder::max_inline,
        )?;
        builder = with(
            builder,
            "max_gather",
            given(self.max_gather),
            QueuePairBuilder::max_gather,
        )?;
        builder = with(
            builder,
            "pkey_index",
            given(self.pkey_index),
            QueuePairBuilder::pkey_index,
        )?;
        builder = with(builder, "port", given(self.port), |builder, port| {
            builder.port(PortNumber::new(port))
        })?;
        let gid_index = self.exactly(self.gid_index, M5D_EXACT_GID_INDEX);
        builder = with(builder, "gid_index", gid_index, |builder, index| {
            builder.gid_index(GidIndex::new(index))
        })?;
        Ok(builder.connect_options(self.connect_options()?).build()?)
    }

    fn build_receiving<T: Receives>(
        &self,
        mut builder: QueuePairBuilder<T>,
        others: &Others,
    ) -> Result<Sender<T>> {
        let depth = self.exactly(self.receive_depth, M5D_EXACT_RECEIVE_DEPTH);
        builder = with(
            builder,
            "receive_depth",
            depth,
            QueuePairBuilder::receive_depth,
        )?;
        builder = with(
            builder,
            "max_scatter",
            given(self.max_scatter),
            QueuePairBuilder::max_scatter,
        )?;
        if let Some(cq) = &others.receive_cq {
            builder = builder.receive_cq(&cq.queue);
        }
        if let Some(srq) = &others.srq {
            builder = builder.shared_receive_queue(&srq.queue);
        }
        self.build(builder).map(Sender::new)
    }

    /// # Safety
    /// Its handles are null or live.
    pub(super) unsafe fn create(&self, cq: Rc<m5d_cq>) -> Result<*mut m5d_qp> {
        check_flags(self.exact, ALL_EXACT, "exact")?;
        check_flags(self.reserved, 0, "reserved")?;
        // SAFETY: passed on from the caller.
        let (receive_cq, srq, interface) = unsafe {
            (
                share(self.receive_cq),
                share(self.srq),
                self.interface.as_ref(),
            )
        };
        let others = Others {
            send_cq: cq,
            receive_cq,
            srq,
        };
        let (worker, queue) = (&others.send_cq.worker.worker, &others.send_cq.queue);
        let sender = match (m5d_transport::from_repr(self.transport as usize), interface) {
            (Some(M5D_RELIABLE), None) => {
                AnySender::Reliable(self.build_receiving(worker.reliable(queue), &others)?)
            }
            (Some(M5D_UNRELIABLE), None) => {
                AnySender::Unreliable(self.build_receiving(worker.unreliable(queue), &others)?)
            }
            (Some(M5D_DATAGRAM), None) => {
                let qkey = self.exactly(self.qkey, M5D_EXACT_QKEY);
                let builder = with(worker.datagram(queue), "qkey", qkey, |builder, key| {
                    builder.qkey(QKey::new(key))
                })?;
                AnySender::Datagram(self.build_receiving(builder, &others)?)
            }
            (Some(M5D_ETHERNET), Some(_))
                if self.port != 0 || others.receive_cq.is_some() || others.srq.is_some() =>
            {
                return Err(Failure::invalid(
                    "an Ethernet queue pair only sends, from its interface's port; receive with an m5d_receiver",
                ));
            }
            (Some(M5D_ETHERNET), Some(interface)) => AnySender::Ethernet(Sender::new(
                self.build(interface.interface.sender(worker, queue))?,
            )),
            (Some(M5D_XRC_SENDER) | None, _) => {
                let message = format!(
                    "`transport` is {}, which is none that can be created",
                    self.transport
                );
                return Err(Failure::invalid(message));
            }
            _ => {
                return Err(Failure::invalid(
                    "`interface` goes with M5D_ETHERNET, and with no other transport",
                ));
            }
        };
        m5d_qp::handle(sender, others)
    }
}

/// The queues that a queue pair keeps alive.
pub(crate) struct Others {
    pub(crate) send_cq: Rc<m5d_cq>,
    pub(crate) receive_cq: Option<Rc<m5d_cq>>,
    pub(crate) srq: Option<Rc<m5d_srq>>,
}
