//! Two QPs that talk to each other.

use super::*;

pub const QKEY: u32 = 0x1234;
pub const MEMORY: usize = 8192;

/// Attributes that suit every transport and state.
pub fn towards(path: ibv_ah_attr, peer: Qp) -> ibv_qp_attr {
    ibv_qp_attr {
        port_num: 1,
        qkey: QKEY,
        qp_access_flags: REMOTE_ACCESS,
        ah_attr: path,
        path_mtu: IBV_MTU_1024,
        dest_qp_num: peer.number(),
        max_rd_atomic: 4,
        max_dest_rd_atomic: 4,
        min_rnr_timer: 1,
        timeout: 8,
        retry_cnt: 2,
        rnr_retry: 7,
        ..Default::default()
    }
}

/// A QP with a CQ and a region of its own.
#[derive(Clone, Copy)]
pub struct End {
    pub qp: Qp,
    pub cq: Cq,
    pub memory: Region,
}

impl End {
    pub fn new(host: &Host, qp_type: ibv_qp_type) -> Self {
        Self::on(host, host.cq(255, None).unwrap(), qp_type)
    }

    pub fn on(host: &Host, cq: Cq, qp_type: ibv_qp_type) -> Self {
        Self::of(host, Qp::new(host.pd, cq, qp_type).unwrap(), cq)
    }

    pub fn of(host: &Host, qp: Qp, cq: Cq) -> Self {
        Self {
            qp,
            cq,
            memory: host.pd.region(MEMORY, ALL_ACCESS).unwrap(),
        }
    }

    pub fn connect(self, host: &Host, peer: Self) {
        self.qp.bring_to(IBV_QPS_RTS, towards(host.path(), peer.qp));
    }

    pub fn send(self, length: usize) {
        self.qp.post(Request::send(self.memory.at(0, length)));
    }

    pub fn receive(self, length: usize) {
        self.qp.receive(self.memory.at(0, length));
    }

    /// A request between the starts of this end's memory and its peer's.
    pub fn request(self, opcode: ibv_wr_opcode, peer: Self, length: usize) -> Request {
        Request::new(opcode, self.memory.at(0, length)).remote(peer.memory.at(0, length))
    }
}

pub fn pair(qp_type: ibv_qp_type) -> (Host, End, End) {
    pair_with(qp_type, |_, _| {})
}

/// Connects two ends on one stepped device, after `adjust` has seen the attributes of each.
pub fn pair_with(
    qp_type: ibv_qp_type,
    adjust: impl FnOnce(&mut ibv_qp_attr, &mut ibv_qp_attr),
) -> (Host, End, End) {
    let host = Host::new(stepped());
    let (a, b) = (End::new(&host, qp_type), End::new(&host, qp_type));
    let (mut of_a, mut of_b) = (towards(host.path(), b.qp), towards(host.path(), a.qp));
    adjust(&mut of_a, &mut of_b);
    a.qp.bring_to(IBV_QPS_RTS, of_a);
    b.qp.bring_to(IBV_QPS_RTS, of_b);
    (host, a, b)
}

/// Calls `attempt` until it gives something.
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(start.elapsed().as_secs() < 60, "it never happened");
        std::thread::sleep(std::time::Duration::from_micros(200));
    }
}
