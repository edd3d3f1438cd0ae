//! Raw-packet QPs and flows. The frames are built by etherparse, which is independent of the card.

use std::{cell::Cell, fs, ptr};

use etherparse::PacketBuilder;
use mlx5_softnic::{Link, PortConfig, SoftDeviceBuilder};

use super::*;

pub const SOURCE_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const OTHER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const GROUP_MAC: [u8; 6] = [1, 0, 0x5e, 1, 2, 3];
pub const SOURCE: [u8; 4] = [192, 0, 2, 1];
pub const GROUP: [u8; 4] = [239, 1, 2, 3];
pub const SLOT: usize = 2048;

pub fn ethernet() -> SoftDeviceBuilder {
    stepped().port(PortConfig::new(Link::Roce))
}

pub fn udp(mac: [u8; 6], port: u16, payload: &[u8]) -> Vec<u8> {
    let builder = PacketBuilder::ethernet2(SOURCE_MAC, mac).ipv4(SOURCE, GROUP, 8);
    let mut frame = Vec::new();
    builder.udp(999, port).write(&mut frame, payload).unwrap();
    frame
}

/// Puts a VLAN tag in front of whatever follows the addresses.
pub fn tagged(frame: &[u8], protocol: u16, tag: u16) -> Vec<u8> {
    [
        &frame[..12],
        &protocol.to_be_bytes(),
        &tag.to_be_bytes(),
        &frame[12..],
    ]
    .concat()
}

/// `struct ibv_flow_attr` and the specifications that follow it.
#[derive(Clone)]
pub struct FlowRule {
    pub attributes: ibv_flow_attr,
    specs: Vec<u8>,
}

impl FlowRule {
    pub fn of(type_: ibv_flow_attr_type) -> Self {
        let attributes = ibv_flow_attr {
            type_,
            port: 1,
            ..Default::default()
        };
        Self {
            attributes,
            specs: Vec::new(),
        }
    }

    pub fn normal(priority: u16, flags: u32) -> Self {
        let mut rule = Self::of(IBV_FLOW_ATTR_NORMAL);
        (rule.attributes.priority, rule.attributes.flags) = (priority, flags);
        rule
    }

    pub fn any() -> Self {
        Self::normal(0, 0)
    }

    /// Adds a specification whose filter is zero but for `bytes` at `offset`, matched exactly.
    pub fn matching(self, kind: ibv_flow_spec_type, offset: usize, bytes: &[u8]) -> Self {
        self.masked(kind, offset, bytes, &vec![0xff; bytes.len()])
    }

    pub fn masked(
        self,
        kind: ibv_flow_spec_type,
        offset: usize,
        value: &[u8],
        mask: &[u8],
    ) -> Self {
        use std::mem::offset_of;
        macro_rules! layout {
            ($spec:ty) => {
                (
                    size_of::<$spec>(),
                    offset_of!($spec, val),
                    offset_of!($spec, mask),
                )
            };
        }
        let (size, value_at, mask_at) = match kind {
            IBV_FLOW_SPEC_ETH => layout!(ibv_flow_spec_eth),
            IBV_FLOW_SPEC_IPV4 => layout!(ibv_flow_spec_ipv4),
            IBV_FLOW_SPEC_IPV4_EXT => layout!(ibv_flow_spec_ipv4_ext),
            IBV_FLOW_SPEC_IPV6 => layout!(ibv_flow_spec_ipv6),
            IBV_FLOW_SPEC_VXLAN_TUNNEL => layout!(ibv_flow_spec_tunnel),
            _ => layout!(ibv_flow_spec_tcp_udp),
        };
        self.spec(
            kind,
            size,
            &[(value_at + offset, value), (mask_at + offset, mask)],
        )
    }

    pub fn udp_port(self, port: u16) -> Self {
        self.matching(IBV_FLOW_SPEC_UDP, 0, &port.to_be_bytes())
    }

    pub fn tag(self, tag: u32) -> Self {
        self.spec(IBV_FLOW_SPEC_ACTION_TAG, 12, &[(8, &tag.to_ne_bytes())])
    }

    pub fn dropping(self) -> Self {
        self.spec(IBV_FLOW_SPEC_ACTION_DROP, 8, &[])
    }

    fn spec(mut self, kind: u32, size: usize, parts: &[(usize, &[u8])]) -> Self {
        let mut spec = [&kind.to_ne_bytes()[..], &(size as u16).to_ne_bytes()].concat();
        spec.resize(size, 0);
        for (at, bytes) in parts {
            spec[*at..][..bytes.len()].copy_from_slice(bytes);
        }
        self.specs.extend(spec);
        self.attributes.num_of_specs += 1;
        self
    }

    pub fn attach(&self, qp: Qp) -> Result<Flow, Errno> {
        #[repr(C)]
        struct Command(ibv_flow_attr, [u8; 512]);
        let mut command = Command(self.attributes, [0; 512]);
        command.1[..self.specs.len()].copy_from_slice(&self.specs);
        made(unsafe { ibv_create_flow(qp.0, (&raw mut command).cast()) }).map(Flow)
    }
}

pub struct Flow(*mut ibv_flow);

impl Flow {
    pub fn destroy(self) {
        done(unsafe { ibv_destroy_flow(self.0) }).unwrap();
    }
}

/// A ready raw-packet QP with a slot for each receive and one for sending.
pub struct Tap {
    pub qp: Qp,
    pub cq: Cq,
    pub memory: Region,
    posted: Cell<usize>,
}

impl Tap {
    /// `flags` are those of `mlx5dv_create_qp`.
    pub fn empty(host: &Host, flags: u32) -> Self {
        let mut cq_attributes = ibv_cq_init_attr_ex {
            cqe: 63,
            wc_flags: (IBV_WC_EX_WITH_FLOW_TAG
                | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
                | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
                .into(),
            ..Default::default()
        };
        let cq = made(unsafe { ibv_create_cq_ex(host.context, &mut cq_attributes) });
        let cq = Cq(cq.unwrap().cast());
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: cq.0,
            recv_cq: cq.0,
            qp_type: IBV_QPT_RAW_PACKET,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: host.pd.0,
            ..Default::default()
        };
        let cap = &mut attributes.cap;
        (cap.max_send_wr, cap.max_recv_wr) = (Qp::DEPTH, Qp::DEPTH);
        (cap.max_send_sge, cap.max_recv_sge, cap.max_inline_data) = (1, 1, 200);
        let mut direct = mlx5dv_qp_init_attr {
            comp_mask: MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
            create_flags: flags,
            ..Default::default()
        };
        let qp = made(unsafe { mlx5dv_create_qp(host.context, &mut attributes, &mut direct) });
        let qp = Qp(qp.unwrap());
        qp.bring_to(IBV_QPS_RTS, towards(Default::default(), qp));
        let length = (Qp::DEPTH as usize + 1) * SLOT;
        Self {
            qp,
            cq,
            memory: host.pd.region(length, IBV_ACCESS_LOCAL_WRITE).unwrap(),
            posted: Cell::new(0),
        }
    }

    pub fn with(host: &Host, rule: &FlowRule) -> Self {
        let tap = Self::empty(host, 0);
        rule.attach(tap.qp).unwrap();
        tap.post(Qp::DEPTH as usize);
        tap
    }

    pub fn post(&self, count: usize) {
        for _ in 0..count {
            let slot = 1 + self.posted.replace(self.posted.get() + 1) % Qp::DEPTH as usize;
            self.qp.receive(self.memory.at(slot * SLOT, SLOT));
        }
    }

    /// Sends an unsignalled frame.
    pub fn send(&self, host: &Host, frame: &[u8], flags: u32) {
        self.memory.buffer.write(0, frame);
        self.qp
            .post(Request::send(self.memory.at(0, frame.len())).flags(flags));
        host.settle();
    }

    /// Takes the frames that have arrived, and posts as many receives.
    pub fn frames(&self) -> Vec<Vec<u8>> {
        let read = |entry: &ibv_wc| {
            assert_eq!((entry.status, entry.opcode), (IBV_WC_SUCCESS, IBV_WC_RECV));
            let offset = (entry.wr_id - self.memory.address) as usize;
            self.memory.buffer.read(offset, entry.byte_len as usize)
        };
        let frames: Vec<_> = self.cq.poll().iter().map(read).collect();
        self.post(frames.len());
        frames
    }

    /// Takes one completion, and gives its flow tag and its time since the epoch.
    pub fn tag_and_nanoseconds(&self) -> (u32, u64) {
        let cq = self.cq.0.cast();
        unsafe {
            done(ibv_start_poll(cq, ptr::from_mut(&mut Default::default()))).unwrap();
            let found = (
                ibv_wc_read_flow_tag(cq),
                ibv_wc_read_completion_wallclock_ns(cq),
            );
            ibv_end_poll(cq);
            found
        }
    }
}

pub fn out_of_buffer(host: &Host) -> u64 {
    let path = host.sysfs().join("ports/1/hw_counters/out_of_buffer");
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}
