//! Completion queue commands.

use std::time::Duration;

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
        cq::{Cq, CqRing, Moderation},
        events::Listener,
    },
    hooks,
    ids::{Cqn, Handle, Inode},
    memory::Memory,
};

/// A ring for `entries` completions and the spare slot that a resize needs.
fn pin_ring(address: u64, entries: u32, slot_size: u32) -> Result<CqRing, Errno> {
    if !(1..limits::CQ_SLOTS).contains(&entries) || ![64, 128].contains(&slot_size) {
        return Err(Errno::INVAL);
    }
    let slots = (entries + 1).next_power_of_two();
    let memory = Memory::pin(address, u64::from(slots * slot_size), true)?;
    Ok(CqRing {
        memory,
        slot_size: slot_size as usize,
    })
}

impl Kernel {
    pub(super) fn create_plain_cq(&mut self, call: &Call) -> Result<(), Errno> {
        let ib_uverbs_create_cq {
            user_handle,
            cqe,
            comp_vector,
            comp_channel,
            ..
        } = call.request()?;
        let request = ib_uverbs_ex_create_cq {
            user_handle,
            cqe,
            comp_vector,
            comp_channel,
            ..Default::default()
        };
        self.create_cq(call, &request)
    }

    pub(super) fn create_cq(
        &mut self,
        call: &Call,
        request: &ib_uverbs_ex_create_cq,
    ) -> Result<(), Errno> {
        let driver: mlx5_ib_create_cq = call.driver_request()?;
        let known = IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION | IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
        if request.flags & !known != 0
            || u32::from(driver.flags) & !MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX != 0
        {
            return Err(Errno::OPNOTSUPP);
        }
        let formats = [MLX5_IB_CQE_RES_FORMAT_HASH, MLX5_IB_CQE_RES_FORMAT_CSUM];
        if request.comp_vector >= limits::COMPLETION_VECTORS
            || driver.cqe_comp_en != 0 && !formats.contains(&driver.cqe_comp_res_format.into())
        {
            return Err(Errno::INVAL);
        }
        let channel = match request.comp_channel {
            ..0 => None,
            descriptor => {
                let file = hooks::status(descriptor).map(|status| Inode(status.st_ino));
                let queue = file
                    .and_then(|file| self.channels.get(&file))
                    .ok_or(Errno::BADF)?;
                Some(Listener::new(queue.clone(), request.user_handle))
            }
        };
        let ring = pin_ring(driver.buf_addr, request.cqe, driver.cqe_size)?;
        let entries = ring.slots() - 1;
        let errors = self.listener(call, request.user_handle)?;
        let mut cq = Cq::new(ring, doorbell_record(driver.db_addr)?, errors, channel);
        cq.ignores_overrun = request.flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0;
        cq.compresses = driver.cqe_comp_en != 0;
        let handle = self.objects.insert(call.context, Object::Cq, &[])?;
        self.card.shared.cqs.insert(Cqn(handle.0), cq);
        call.respond(&ib_uverbs_ex_create_cq_resp {
            base: ib_uverbs_create_cq_resp {
                cq_handle: handle.0,
                cqe: entries,
                ..Default::default()
            },
            comp_mask: 0,
            response_length: size_of::<ib_uverbs_ex_create_cq_resp>() as u32,
        })?;
        call.driver_respond(&handle.0)
    }

    pub(super) fn resize_cq(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_resize_cq = call.request()?;
        let driver: mlx5_ib_resize_cq = call.driver_request()?;
        let ring = pin_ring(driver.buf_addr, request.cqe, driver.cqe_size.into())?;
        let entries = ring.slots() - 1;
        self.cq(call, request.cq_handle)?
            .resize(ring)
            .ok_or(Errno::INVAL)?;
        call.respond(&entries)
    }

    pub(super) fn moderate_cq(&mut self, call: &Call) -> Result<(), Errno> {
        const MODERATE: u32 = 1;
        let request: ib_uverbs_ex_modify_cq = call.request()?;
        if request.attr_mask != MODERATE {
            return Err(Errno::OPNOTSUPP);
        }
        if request.attr.cq_period > limits::MODERATION_MICROSECONDS {
            return Err(Errno::INVAL);
        }
        self.cq(call, request.cq_handle)?.moderation = Moderation {
            count: request.attr.cq_count.into(),
            period: Duration::from_micros(request.attr.cq_period.into()),
        };
        Ok(())
    }

    pub(super) fn destroy_cq(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_destroy_cq = call.request()?;
        let reported = self.destroy(call.context, Handle(request.cq_handle), Kind::Cq)?;
        call.respond(&ib_uverbs_destroy_cq_resp {
            comp_events_reported: reported.completions,
            async_events_reported: reported.asynchronous,
        })
    }

    fn cq(&mut self, call: &Call, handle: u32) -> Result<&mut Cq, Errno> {
        let cqn = self.objects.cq(call.context, Handle(handle))?;
        self.card.shared.cqs.get_mut(cqn).ok_or(Errno::INVAL)
    }
}
