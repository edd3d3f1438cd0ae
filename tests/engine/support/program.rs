//! A program that makes its own verbs objects, for the engine to adopt.

#![allow(unsafe_code)]

use mlx5_direct::interop::AdoptOptions;
use mlx5_reference::sys::{ibv_ah_attr, ibv_gid};
use mlx5_reference::{self as verbs, Capacity, Kind};

use super::*;

pub struct Program<'a> {
    pub worker: Worker,
    pub domain: ProtectionDomain,
    pub device: Device,
    pub verbs: verbs::Device,
    lab: &'a Lab,
}

/// An adopted queue pair with a completion queue of its own. The program's objects are dropped last.
pub struct Adopted<'a, T: Transport = Reliable> {
    pub end: End<'a, T>,
    pub made: verbs::QueuePair,
    pub made_cq: verbs::CompletionQueue,
}

impl<'a> Program<'a> {
    pub const CAPACITY: Capacity = Capacity {
        max_send_wr: 16,
        max_recv_wr: 16,
        max_send_sge: 2,
        max_recv_sge: 2,
        max_inline_data: 32,
    };

    pub fn new(lab: &'a Lab) -> Self {
        Self::over(lab, verbs::Device::plain(lab.device.name()))
    }

    pub fn over(lab: &'a Lab, verbs: verbs::Device) -> Self {
        // SAFETY: `verbs` is dropped last.
        let device = unsafe { Device::adopt(verbs.raw_context()) }.unwrap();
        // SAFETY: as above.
        let domain = unsafe { ProtectionDomain::adopt(&device, verbs.raw_domain()) }.unwrap();
        let worker = lab
            .worker_on(&domain)
            .private_doorbell(false)
            .build()
            .unwrap();
        Self {
            worker,
            domain,
            device,
            verbs,
            lab,
        }
    }

    pub fn pool(&self, count: usize, capacity: usize) -> BufferPool {
        BufferPool::new(&self.domain, count, capacity).unwrap()
    }

    pub fn make(&self, kind: Kind, cq: &verbs::CompletionQueue) -> verbs::QueuePair {
        verbs::QueuePair::plain(&self.verbs, kind, Self::CAPACITY, [cq, cq], None, false)
    }

    /// The caller drops the result before `qp`.
    pub fn adopt<T: Sends>(&self, qp: &verbs::QueuePair) -> Result<QueuePair<T>> {
        // SAFETY: see above; the tests post only to the result.
        unsafe { self.worker.adopt_queue_pair(qp.raw(), AdoptOptions::new()) }
    }

    /// The caller drops the result before `cq`.
    pub fn adopt_cq(&self, cq: &verbs::CompletionQueue) -> Result<CompletionQueue> {
        // SAFETY: see above; the tests poll only the result.
        unsafe { self.worker.adopt_completion_queue(cq.raw()) }
    }

    pub fn end<T: Sends>(&self, kind: Kind, signals_all: bool) -> Adopted<'a, T> {
        let made_cq = self.verbs.waking_completion_queue(63);
        let made = verbs::QueuePair::plain(
            &self.verbs,
            kind,
            Self::CAPACITY,
            [&made_cq; 2],
            None,
            signals_all,
        );
        let (qp, cq) = (self.adopt(&made).unwrap(), self.adopt_cq(&made_cq).unwrap());
        Adopted {
            end: End {
                qp,
                cq,
                lab: self.lab,
            },
            made,
            made_cq,
        }
    }

    /// Two that were adopted in the reset state, and that the program then connected.
    pub fn pair<T: Paired>(
        &self,
        kind: Kind,
        signals_all: bool,
    ) -> (Adopted<'a, T>, Adopted<'a, T>) {
        let (a, b) = (self.end(kind, signals_all), self.end(kind, signals_all));
        self.connect(&a.made, &b.made);
        (a, b)
    }

    /// Connects them with `ibv_modify_qp`.
    pub fn connect(&self, a: &verbs::QueuePair, b: &verbs::QueuePair) {
        for (qp, peer) in [(a, b), (b, a)] {
            qp.connect(&verbs::Connection {
                route: self.route(),
                peer: peer.number(),
                qkey: 7,
                rnr_retries: 7,
            });
        }
    }

    /// The way to its own port.
    pub fn route(&self) -> ibv_ah_attr {
        let port = self.device.port(PortNumber::new(1)).unwrap();
        let gid = self.device.default_gid(port.number).unwrap();
        let mut route = ibv_ah_attr {
            dlid: port.lid.get(),
            port_num: 1,
            is_global: (port.link_layer == LinkLayer::Ethernet).into(),
            ..Default::default()
        };
        (route.grh.dgid, route.grh.sgid_index) = (ibv_gid { raw: gid.gid.get() }, gid.index.get());
        route.grh.hop_limit = 64;
        route
    }
}
