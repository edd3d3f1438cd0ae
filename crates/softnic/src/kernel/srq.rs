//! Shared receive queue commands.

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
        receive_queue::{ReceiveRing, Srq, XrcHome},
        wqe::UNIT,
    },
    ids::{Handle, Srqn},
    memory::Memory,
};

impl Kernel {
    pub(super) fn create_plain_srq(&mut self, call: &Call) -> Result<(), Errno> {
        let ib_uverbs_create_srq {
            user_handle,
            pd_handle,
            max_wr,
            max_sge,
            ..
        } = call.request()?;
        let request = ib_uverbs_create_xsrq {
            user_handle,
            pd_handle,
            max_wr,
            max_sge,
            ..Default::default()
        };
        self.create_srq(call, &request)
    }

    pub(super) fn create_srq(
        &mut self,
        call: &Call,
        request: &ib_uverbs_create_xsrq,
    ) -> Result<(), Errno> {
        let driver: mlx5_ib_create_srq = call.driver_request()?;
        if driver.flags != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        if request.max_wr >= limits::QUEUE_DEPTH || request.max_sge > limits::SRQ_SEGMENTS {
            return Err(Errno::INVAL);
        }
        let mut parents = vec![Handle(request.pd_handle)];
        let pd = self.objects.pd(call.context, parents[0])?;
        let xrc = match request.srq_type {
            IB_UVERBS_SRQT_BASIC => None,
            IB_UVERBS_SRQT_XRC => {
                let (domain, cq) = (Handle(request.xrcd_handle), Handle(request.cq_handle));
                parents.extend([domain, cq]);
                Some(XrcHome {
                    domain: self.objects.domain(call.context, domain)?,
                    cq: self.objects.cq(call.context, cq)?,
                    user_index: driver.uidx,
                })
            }
            _ => return Err(Errno::OPNOTSUPP),
        };
        let slots = (request.max_wr + 1).next_power_of_two();
        let stride = ((1 + request.max_sge.max(1) as usize) * UNIT).next_power_of_two();
        let memory = Memory::pin(driver.buf_addr, u64::from(slots) * stride as u64, false)?;
        let ring = ReceiveRing::new(memory, stride, doorbell_record(driver.db_addr)?);
        let events = self.listener(call, request.user_handle)?;
        // The limit given at creation arms nothing.
        let srq = Srq {
            ring,
            pd,
            xrc,
            events,
            limit: 0,
            next: 0,
        };

        let srqs = &mut self.card.shared.srqs;
        let number = self
            .srq_numbers
            .take(|number| srqs.contains_key(&Srqn(number)));
        let srqn = Srqn(number.ok_or(Errno::NOMEM)?);
        let handle = self
            .objects
            .insert(call.context, Object::Srq(srqn), &parents)?;
        srqs.insert(srqn, srq);
        call.respond(&ib_uverbs_create_srq_resp {
            srq_handle: handle.0,
            max_wr: slots - 1,
            max_sge: request.max_sge,
            srqn: srqn.0,
            ..Default::default()
        })?;
        call.driver_respond(&srqn.0)
    }

    pub(super) fn modify_srq(&mut self, call: &Call) -> Result<(), Errno> {
        const RESIZE: u32 = 1;
        const LIMIT: u32 = 1 << 1;
        let request: ib_uverbs_modify_srq = call.request()?;
        let srq = self.srq(call, request.srq_handle)?;
        let sets = |flag: u32| request.attr_mask & flag != 0;
        if sets(RESIZE) || sets(LIMIT) && request.srq_limit as usize >= srq.ring.slots() {
            return Err(Errno::INVAL);
        }
        if sets(LIMIT) {
            srq.limit = request.srq_limit;
        }
        Ok(())
    }

    pub(super) fn query_srq(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_query_srq = call.request()?;
        let srq = self.srq(call, request.srq_handle)?;
        call.respond(&ib_uverbs_query_srq_resp {
            max_wr: srq.ring.slots() as u32 - 1,
            max_sge: srq.max_segments(),
            srq_limit: srq.limit,
            reserved: 0,
        })
    }

    pub(super) fn destroy_srq(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_destroy_srq = call.request()?;
        call.respond(
            &self
                .destroy(call.context, Handle(request.srq_handle), Kind::Srq)?
                .asynchronous,
        )
    }

    fn srq(&mut self, call: &Call, handle: u32) -> Result<&mut Srq, Errno> {
        let srqn = self.objects.srq(call.context, Handle(handle))?;
        self.card.shared.srqs.get_mut(&srqn).ok_or(Errno::INVAL)
    }
}
