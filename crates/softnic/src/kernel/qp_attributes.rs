//! Modifying and querying a queue pair.

use rustix::io::Errno;

use super::{
    Call, Kernel, limits,
    query::mtu_code,
    transitions::{self, Mask},
};
use crate::{
    Link,
    abi::*,
    card::{
        keys::Access,
        port::{GlobalPath, Path},
        qp::{Attributes, Receives, State, Transport},
    },
    ids::{Lid, MASK_24, Psn, Qpn},
};

const STATES: [State; 7] = [
    State::Reset,
    State::Init,
    State::ReadyToReceive,
    State::ReadyToSend,
    State::Drain,
    State::SendError,
    State::Error,
];

/// What may be asked of a DC target, which exists on the card from RTR on.
const OF_DC_TARGET: Mask = Mask::STATE
    .union(Mask::ACCESS)
    .union(Mask::PORT)
    .union(Mask::RNR_TIMER)
    .union(Mask::PATH)
    .union(Mask::MTU)
    .union(Mask::PKEY_INDEX);

fn state(code: u8) -> Result<State, Errno> {
    STATES.get(usize::from(code)).copied().ok_or(Errno::INVAL)
}

impl Kernel {
    pub(super) fn modify_qp(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_modify_qp = call.request()?;
        self.with_qp(call, request.qp_handle, |kernel, qpn| {
            kernel.modify(call, qpn, &request)
        })
    }

    pub(super) fn query_qp(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_query_qp = call.request()?;
        self.with_qp(call, request.qp_handle, |kernel, qpn| {
            kernel.query(call, qpn, Mask::from_bits_retain(request.attr_mask))
        })
    }

    fn modify(
        &mut self,
        call: &Call,
        qpn: Qpn,
        request: &ib_uverbs_modify_qp,
    ) -> Result<(), Errno> {
        let mask = Mask::from_bits(request.attr_mask).ok_or(Errno::OPNOTSUPP)?;
        if mask.intersects(Mask::ALTERNATE_PATH | Mask::MIGRATION) {
            return Err(Errno::OPNOTSUPP);
        }
        let qp = self.card.qps.get(&qpn).ok_or(Errno::INVAL)?;
        let (transport, mut attributes) = (qp.transport, qp.attributes.clone());
        let from = attributes.state;
        let to = if mask.contains(Mask::STATE) {
            state(request.qp_state)?
        } else {
            from
        };
        if !transitions::is_allowed(transport, from, to, mask)
            || mask.contains(Mask::CURRENT_STATE) && state(request.cur_qp_state)? != from
        {
            return Err(Errno::INVAL);
        }
        apply(&mut attributes, request, mask)?;
        if mask.intersects(Mask::PORT | Mask::PKEY_INDEX) {
            let is_raw = matches!(transport, Transport::Raw(_));
            let port = self.ports().get(attributes.port);
            let port = port.filter(|port| !is_raw || port.link == Link::Roce);
            port.and_then(|port| port.pkeys.get(usize::from(attributes.pkey_index)))
                .ok_or(Errno::INVAL)?;
        }
        if mask.contains(Mask::PATH) {
            if attributes.path.port != attributes.port {
                return Err(Errno::INVAL);
            }
            let is_dc = matches!(
                transport,
                Transport::DcInitiator | Transport::DcTarget { .. }
            );
            self.check_path(&attributes.path, !is_dc)?;
        }

        let qp = self.card.qps.get_mut(&qpn).ok_or(Errno::INVAL)?;
        qp.attributes = attributes;
        if from != to {
            qp.announces_drain =
                mask.contains(Mask::ANNOUNCE_DRAIN) && request.en_sqd_async_notify != 0;
        }
        self.card.change_state(qpn, to);
        call.driver_respond(&mlx5_ib_modify_qp_resp {
            response_length: size_of::<mlx5_ib_modify_qp_resp>() as u32,
            dctn: qpn.0,
            ..Default::default()
        })
    }

    fn query(&self, call: &Call, qpn: Qpn, mask: Mask) -> Result<(), Errno> {
        let qp = self.card.qps.get(&qpn).ok_or(Errno::INVAL)?;
        let attributes = &qp.attributes;
        if matches!(qp.transport, Transport::DcTarget { .. })
            && (attributes.state != State::ReadyToReceive || !OF_DC_TARGET.contains(mask))
        {
            return Err(Errno::INVAL);
        }
        let (max_recv_wr, max_recv_sge) = match &qp.receives {
            Receives::Own(ring) => (ring.slots() as u32, ring.units()),
            _ => (0, 0),
        };
        let is_sending = qp
            .send
            .as_ref()
            .is_some_and(|send| !send.pending.is_empty());
        let of_every_qp = ib_uverbs_query_qp_resp {
            qp_state: attributes.state as u8,
            cur_qp_state: attributes.state as u8,
            max_recv_wr,
            max_recv_sge,
            sq_sig_all: qp.signals_all.into(),
            ..Default::default()
        };
        // A raw QP has no context on the card to read, and the driver always names port 1.
        if matches!(qp.transport, Transport::Raw(_)) {
            return call.respond(&ib_uverbs_query_qp_resp {
                port_num: 1,
                ..of_every_qp
            });
        }
        call.respond(&ib_uverbs_query_qp_resp {
            dest: destination_of(&attributes.path),
            qkey: attributes.qkey,
            rq_psn: attributes.receive_psn.0,
            sq_psn: attributes.send_psn.0,
            dest_qp_num: attributes.peer.0,
            qp_access_flags: attributes.access,
            pkey_index: attributes.pkey_index,
            path_mtu: mtu_code(attributes.mtu),
            sq_draining: u8::from(attributes.state == State::Drain && is_sending),
            // The card keeps their logarithms, so even none reads back as one.
            max_rd_atomic: attributes.max_reads_out.next_power_of_two(),
            max_dest_rd_atomic: attributes.max_reads_in.next_power_of_two(),
            min_rnr_timer: attributes.rnr_timer,
            port_num: attributes.port,
            timeout: attributes.timeout,
            retry_cnt: attributes.retries,
            rnr_retry: attributes.rnr_retries,
            ..of_every_qp
        })
    }
}

/// Values are cut to the width of their field in the QP context, as the driver does.
fn apply(to: &mut Attributes, request: &ib_uverbs_modify_qp, mask: Mask) -> Result<(), Errno> {
    let reads = |count: u8| {
        (count <= limits::READS_IN_FLIGHT)
            .then_some(count)
            .ok_or(Errno::INVAL)
    };
    for attribute in mask {
        match attribute {
            Mask::ACCESS => to.access = request.qp_access_flags & Access::REMOTE.bits(),
            Mask::PKEY_INDEX => to.pkey_index = request.pkey_index,
            Mask::PORT => to.port = request.port_num,
            Mask::QKEY => to.qkey = request.qkey,
            Mask::PATH => to.path = path_of(&request.dest),
            Mask::MTU if !(1..=5).contains(&request.path_mtu) => return Err(Errno::INVAL),
            Mask::MTU => to.mtu = 128 << request.path_mtu,
            Mask::TIMEOUT => to.timeout = request.timeout & 31,
            Mask::RETRIES => to.retries = request.retry_cnt & 7,
            Mask::RNR_RETRIES => to.rnr_retries = request.rnr_retry & 7,
            Mask::RNR_TIMER => to.rnr_timer = request.min_rnr_timer & 31,
            Mask::RECEIVE_PSN => to.receive_psn = Psn(request.rq_psn & MASK_24),
            Mask::SEND_PSN => to.send_psn = Psn(request.sq_psn & MASK_24),
            Mask::READS_OUT => to.max_reads_out = reads(request.max_rd_atomic)?,
            Mask::READS_IN => to.max_reads_in = reads(request.max_dest_rd_atomic)?,
            Mask::PEER => to.peer = Qpn(request.dest_qp_num & MASK_24),
            _ => {}
        }
    }
    Ok(())
}

fn path_of(destination: &ib_uverbs_qp_dest) -> Path {
    Path {
        lid: Lid(destination.dlid),
        service_level: destination.sl & 0xf,
        source_path_bits: destination.src_path_bits,
        static_rate: destination.static_rate,
        port: destination.port_num,
        global: (destination.is_global != 0).then(|| GlobalPath {
            gid: destination.dgid.into(),
            source_index: destination.sgid_index,
            traffic_class: destination.traffic_class,
            flow_label: destination.flow_label & 0xf_ffff,
            hop_limit: destination.hop_limit,
        }),
    }
}

fn destination_of(path: &Path) -> ib_uverbs_qp_dest {
    let local = ib_uverbs_qp_dest {
        dlid: path.lid.0,
        sl: path.service_level,
        src_path_bits: path.source_path_bits,
        static_rate: path.static_rate,
        port_num: path.port,
        ..Default::default()
    };
    path.global.map_or(local, |global| ib_uverbs_qp_dest {
        is_global: 1,
        dgid: global.gid.octets(),
        sgid_index: global.source_index,
        traffic_class: global.traffic_class,
        flow_label: global.flow_label,
        hop_limit: global.hop_limit,
        ..local
    })
}
