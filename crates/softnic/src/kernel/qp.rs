//! Creating and destroying queue pairs.

use rustix::io::Errno;

use super::{
    Call, Kernel,
    context::doorbell_record,
    limits,
    objects::{Kind, Object},
};
use crate::{
    abi::*,
    card::{
        ethernet::Loopback,
        events::Listener,
        qp::{Qp, Receives, Transport},
        receive_queue::ReceiveRing,
        send_queue::SendQueue,
        wqe::{BLOCK, UNIT},
    },
    ids::{Handle, Qpn},
    memory::Memory,
};

const MODELLED_FLAGS: u32 = MLX5_QP_FLAG_SCATTER_CQE
    | MLX5_QP_FLAG_ALLOW_SCATTER_CQE
    | MLX5_QP_FLAG_TYPE_DCT
    | MLX5_QP_FLAG_TYPE_DCI
    | MLX5_QP_FLAG_UAR_PAGE_INDEX;
const RAW_FLAGS: u32 = MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_UC | MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_MC;

impl Kernel {
    pub(super) fn create_plain_qp(&mut self, call: &Call) -> Result<(), Errno> {
        // After the address of its response, the plain command is the start of the extended one.
        let bytes = call.input_bytes(UVERBS_ATTR_CORE_IN)?;
        self.create_qp(
            call,
            &Plain::from_bytes(bytes.get(8..).ok_or(Errno::INVAL)?),
        )
    }

    pub(super) fn create_qp(
        &mut self,
        call: &Call,
        request: &ib_uverbs_ex_create_qp,
    ) -> Result<(), Errno> {
        let driver: mlx5_ib_create_qp = call.driver_request()?;
        let is_raw = u32::from(request.qp_type) == IB_UVERBS_QPT_RAW_PACKET;
        if is_raw {
            self.check_net_raw()?;
        }
        if driver.flags & !(MODELLED_FLAGS | if is_raw { RAW_FLAGS } else { 0 }) != 0
            || request.comp_mask != 0
            || request.create_flags & !IB_UVERBS_QP_CREATE_BLOCK_MULTICAST_LOOPBACK != 0
        {
            return Err(Errno::OPNOTSUPP);
        }
        let has = |flag: u32| driver.flags & flag != 0;
        let transport = match request.qp_type.into() {
            IB_UVERBS_QPT_RC => Transport::Reliable,
            IB_UVERBS_QPT_UC => Transport::Unreliable,
            IB_UVERBS_QPT_UD => Transport::Datagram,
            IB_UVERBS_QPT_RAW_PACKET if self.ports().have_ethernet() && request.is_srq == 0 => {
                Transport::Raw(Loopback {
                    context: call.context,
                    unicast: has(MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_UC),
                    multicast: has(MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_MC),
                })
            }
            IB_UVERBS_QPT_XRC_INI => Transport::XrcInitiator,
            IB_UVERBS_QPT_XRC_TGT => return self.create_xrc_target(call, request),
            IB_UVERBS_QPT_DRIVER if has(MLX5_QP_FLAG_TYPE_DCI) => Transport::DcInitiator,
            IB_UVERBS_QPT_DRIVER if has(MLX5_QP_FLAG_TYPE_DCT) => Transport::DcTarget {
                access_key: key_or_send_ring(&driver),
            },
            _ => return Err(Errno::OPNOTSUPP),
        };
        let is_dc_target = matches!(transport, Transport::DcTarget { .. });

        let mut qp = Qp::new(self.new_qp_number()?, transport);
        let mut parents = vec![Handle(request.pd_handle), Handle(request.send_cq_handle)];
        qp.pd = self.objects.pd(call.context, parents[0])?;
        let send_cq = self.objects.cq(call.context, parents[1])?;
        if transport != Transport::XrcInitiator {
            parents.push(Handle(request.recv_cq_handle));
            qp.receive_cq = Some(
                self.objects
                    .cq(call.context, Handle(request.recv_cq_handle))?,
            );
            if request.is_srq != 0 {
                parents.push(Handle(request.srq_handle));
                let srqn = self.objects.srq(call.context, Handle(request.srq_handle))?;
                if self
                    .card
                    .shared
                    .srqs
                    .get(&srqn)
                    .is_none_or(|srq| srq.xrc.is_some())
                {
                    return Err(Errno::INVAL);
                }
                qp.receives = Receives::Shared(srqn);
            }
        }
        qp.user_index = driver.uidx;
        qp.signals_all = request.sq_sig_all != 0;
        qp.blocks_own_multicast = request.create_flags != 0;
        let scatters = has(MLX5_QP_FLAG_SCATTER_CQE);
        let scatter_limit = |cqn| self.card.shared.cqs.scatter_limit(cqn);
        qp.scatters_receives = scatters
            && match transport {
                Transport::Reliable | Transport::Unreliable => true,
                // The driver turns it on only for a CQ of 128-byte slots.
                Transport::DcTarget { .. } => qp.receive_cq.map(scatter_limit) == Some(64),
                _ => false,
            };

        if is_dc_target {
            if request.is_srq == 0 {
                return Err(Errno::INVAL);
            }
        } else {
            let record = doorbell_record(driver.db_addr)?;
            let (receive_ring, send_ring) = pin_rings(&driver, is_raw)?;
            if let (Some(ring), Receives::Nothing) = (receive_ring, &qp.receives) {
                let stride = 1 << driver.rq_wqe_shift;
                qp.receives = Receives::Own(ReceiveRing::new(ring, stride, record.clone()));
            }
            let scatters_answers = scatters
                && matches!(transport, Transport::Reliable | Transport::DcInitiator)
                && (qp.signals_all || has(MLX5_QP_FLAG_ALLOW_SCATTER_CQE));
            qp.send = send_ring.map(|ring| SendQueue::new(ring, send_cq, scatters_answers));
            qp.record = Some(record);
            qp.uar = Some(
                self.context(call)?
                    .uars
                    .get(&driver.bfreg_index)
                    .ok_or(Errno::INVAL)?
                    .clone(),
            );
        }

        let qpn = qp.number;
        let listener = self.listener(call, request.user_handle)?;
        let handle = self
            .objects
            .insert(call.context, Object::Qp(qpn), &parents)?;
        qp.listeners.insert(handle, listener);
        self.card.qps.insert(qpn, qp);
        // A DC target learns its number when it becomes ready to receive.
        respond_created(
            call,
            request,
            handle,
            if is_dc_target { Qpn(0) } else { qpn },
        )
    }

    pub(super) fn new_qp_number(&mut self) -> Result<Qpn, Errno> {
        let qps = &self.card.qps;
        if qps.len() >= limits::QPS as usize {
            return Err(Errno::NOMEM);
        }
        self.qp_numbers
            .take(|number| qps.contains_key(&Qpn(number)))
            .map(Qpn)
            .ok_or(Errno::NOMEM)
    }

    pub(super) fn destroy_qp(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_destroy_qp = call.request()?;
        call.respond(
            &self
                .destroy(call.context, Handle(request.qp_handle), Kind::Qp)?
                .asynchronous,
        )
    }

    /// Drops one handle. The QP goes with the last.
    pub(super) fn release_qp(&mut self, handle: Handle, qpn: Qpn) -> Option<Listener> {
        let listeners = &mut self.card.qps.get_mut(&qpn)?.listeners;
        let listener = listeners.remove(&handle);
        if listeners.is_empty() {
            self.card.remove_qp(qpn);
            if self.reuses_qp_numbers {
                self.qp_numbers.resume_at(qpn.0);
            }
        }
        listener
    }
}

/// One field holds a DC target's key, or the address of a raw QP's send ring.
fn key_or_send_ring(driver: &mlx5_ib_create_qp) -> u64 {
    u64::from_bytes(&driver.as_bytes()[std::mem::offset_of!(mlx5_ib_create_qp, __bindgen_anon_1)..])
}

/// The receive ring and the send ring, which follows it unless the QP is raw. Either may be absent.
fn pin_rings(
    driver: &mlx5_ib_create_qp,
    is_raw: bool,
) -> Result<(Option<Memory>, Option<Memory>), Errno> {
    let fits = |count: u32| count == 0 || count.is_power_of_two() && count <= limits::QUEUE_DEPTH;
    let shifts = UNIT.ilog2()..=limits::RECEIVE_WQE_BYTES.ilog2();
    if !fits(driver.sq_wqe_count)
        || !fits(driver.rq_wqe_count)
        || is_raw && driver.sq_wqe_count == 0 && driver.rq_wqe_count == 0
        || driver.rq_wqe_count > 0 && !shifts.contains(&driver.rq_wqe_shift)
    {
        return Err(Errno::INVAL);
    }
    let receive_bytes = (driver.rq_wqe_count as usize).wrapping_shl(driver.rq_wqe_shift);
    let send_bytes = driver.sq_wqe_count as usize * BLOCK;
    if is_raw {
        let pin = |address, bytes: usize| {
            (bytes > 0)
                .then(|| Memory::pin(address, bytes as u64, false))
                .transpose()
        };
        return Ok((
            pin(driver.buf_addr, receive_bytes)?,
            pin(key_or_send_ring(driver), send_bytes)?,
        ));
    }
    if receive_bytes + send_bytes == 0 {
        return Ok((None, None));
    }
    let buffer = Memory::pin(driver.buf_addr, (receive_bytes + send_bytes) as u64, false)?;
    let ring = |offset, bytes| buffer.part(offset, bytes).filter(|_| bytes > 0);
    Ok((ring(0, receive_bytes), ring(receive_bytes, send_bytes)))
}

pub fn respond_created(
    call: &Call,
    request: &ib_uverbs_ex_create_qp,
    handle: Handle,
    qpn: Qpn,
) -> Result<(), Errno> {
    call.respond(&ib_uverbs_ex_create_qp_resp {
        base: ib_uverbs_create_qp_resp {
            qp_handle: handle.0,
            qpn: qpn.0,
            max_send_wr: request.max_send_wr,
            max_recv_wr: request.max_recv_wr,
            max_send_sge: request.max_send_sge,
            max_recv_sge: request.max_recv_sge,
            max_inline_data: request.max_inline_data,
            ..Default::default()
        },
        comp_mask: 0,
        response_length: size_of::<ib_uverbs_ex_create_qp_resp>() as u32,
    })?;
    call.driver_respond(&0u32)
}
