//! Protection domains, memory regions and memory windows.

use rustix::{io::Errno, param::page_size};

use super::{
    Call, Kernel,
    objects::{Kind, Object},
};
use crate::{
    abi::*,
    card::{
        keys::{Access, Mapping, Region, User},
        wqe::Segment,
    },
    hooks,
    ids::{Address, Handle, Key, Qpn},
    memory::Memory,
};

/// `ib_check_mr_access`. Optional flags, relaxed ordering among them, are accepted and ignored.
pub fn checked_access(flags: u32) -> Result<Access, Errno> {
    let access = Access::from_bits(flags & !IB_UVERBS_ACCESS_OPTIONAL_RANGE).ok_or(Errno::INVAL)?;
    if access.intersects(Access::REMOTE_CHANGE) && !access.contains(Access::LOCAL_WRITE) {
        return Err(Errno::INVAL);
    }
    Ok(access)
}

fn is_writable(access: Access) -> bool {
    access.intersects(Access::CHANGE | Access::BIND)
}

fn same_page_offset(first: u64, second: u64) -> Result<(), Errno> {
    (first ^ second)
        .is_multiple_of(page_size() as u64)
        .then_some(())
        .ok_or(Errno::INVAL)
}

/// Only `iova` decides a region's addresses. The zero-based flag counts on device memory alone.
fn user_region(address: u64, length: u64, iova: u64, access: Access) -> Result<Region, Errno> {
    same_page_offset(address, iova)?;
    let memory = match access.contains(Access::ON_DEMAND) {
        // An implicit region, which covers the whole address space.
        true if length == u64::MAX => return Err(Errno::OPNOTSUPP),
        true => Memory::on_demand(address, length)?,
        false => Memory::pin(address, length, is_writable(access))?,
    };
    Ok(Region {
        memory,
        start: Address(iova),
        access,
    })
}

impl Kernel {
    pub(super) fn allocate_pd(&mut self, call: &Call) -> Result<(), Errno> {
        let handle = self.objects.insert(call.context, Object::Pd, &[])?;
        call.respond(&handle.0)?;
        call.driver_respond(&handle.0)
    }

    /// The first of `parents` is the PD.
    pub(super) fn add_region(
        &mut self,
        call: &Call,
        region: Region,
        parents: &[Handle],
        can_reregister: bool,
    ) -> Result<(Handle, Key), Errno> {
        let pd = self.objects.pd(call.context, parents[0])?;
        let key = self
            .card
            .shared
            .keys
            .insert(pd, Mapping::Region(region))
            .ok_or(Errno::NOMEM)?;
        Ok((
            self.objects.insert(
                call.context,
                Object::Region {
                    key,
                    can_reregister,
                },
                parents,
            )?,
            key,
        ))
    }

    pub(super) fn register(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_reg_mr = call.request()?;
        let access = checked_access(request.access_flags)?;
        let region = user_region(request.start, request.length, request.hca_va, access)?;
        let (handle, key) = self.add_region(call, region, &[Handle(request.pd_handle)], true)?;
        let (mr_handle, lkey, rkey) = (handle.0, key.0, key.0);
        call.respond(&ib_uverbs_reg_mr_resp {
            mr_handle,
            lkey,
            rkey,
            ..Default::default()
        })
    }

    pub(super) fn reregister(&mut self, call: &Call) -> Result<(), Errno> {
        const TRANSLATION: u32 = 1;
        const PD: u32 = 1 << 1;
        const ACCESS: u32 = 1 << 2;

        let request: ib_uverbs_rereg_mr = call.request()?;
        let changes = |flag: u32| request.flags & flag != 0;
        let (handle, pd_handle) = (Handle(request.mr_handle), Handle(request.pd_handle));
        let &Object::Region {
            key,
            can_reregister: true,
        } = self.objects.get(call.context, handle, Kind::Region)?
        else {
            return Err(Errno::OPNOTSUPP);
        };
        if request.flags == 0 || changes(!(TRANSLATION | PD | ACCESS)) {
            return Err(Errno::INVAL);
        }
        let pd = changes(PD)
            .then(|| self.objects.pd(call.context, pd_handle))
            .transpose()?;
        let entry = self.card.shared.keys.entry(key).ok_or(Errno::INVAL)?;
        let Mapping::Region(region) = &mut entry.mapping else {
            return Err(Errno::INVAL);
        };
        let access = if changes(ACCESS) {
            checked_access(request.access_flags)?
        } else {
            region.access
        };
        if changes(TRANSLATION) {
            *region = user_region(request.start, request.length, request.hca_va, access)?;
        } else {
            if !access.contains(Access::ON_DEMAND) {
                region.memory.fault_in(is_writable(access))?;
            }
            region.access = access;
        }
        if let Some(pd) = pd {
            entry.pd = pd;
            self.objects.set_parents(handle, &[pd_handle]);
        }
        call.respond(&ib_uverbs_rereg_mr_resp {
            lkey: key.0,
            rkey: key.0,
            ..Default::default()
        })
    }

    /// Any descriptor that can be mapped passes for a dma-buf.
    pub(super) fn register_dmabuf(&mut self, call: &Call) -> Result<(), Errno> {
        let offset: u64 = call.input(UVERBS_ATTR_REG_DMABUF_MR_OFFSET)?;
        let length: u64 = call.input(UVERBS_ATTR_REG_DMABUF_MR_LENGTH)?;
        let iova: u64 = call.input(UVERBS_ATTR_REG_DMABUF_MR_IOVA)?;
        let descriptor = call.input::<u32>(UVERBS_ATTR_REG_DMABUF_MR_FD)? as i32;
        let access = checked_access(call.input(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)?)?;
        same_page_offset(offset, iova)?;
        let size = hooks::status(descriptor).ok_or(Errno::BADF)?.st_size as u64;
        if length == 0
            || offset.checked_add(length).is_none_or(|end| end > size)
            || !(Access::CHANGE | Access::REMOTE).contains(access)
        {
            return Err(Errno::INVAL);
        }
        let memory = Memory::map(descriptor, offset, length as usize, is_writable(access))?;
        let region = Region {
            memory,
            start: Address(iova),
            access,
        };
        let pd = call.handle(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)?;
        let (handle, key) = self.add_region(call, region, &[pd], false)?;
        call.give(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, handle.0)?;
        call.output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &key.0)?;
        call.output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &key.0)
    }

    /// Prefetches pages of on-demand regions.
    pub(super) fn advise(&mut self, call: &Call) -> Result<(), Errno> {
        let pd = self
            .objects
            .pd(call.context, call.handle(UVERBS_ATTR_ADVISE_MR_PD_HANDLE)?)?;
        let access = match call.input(UVERBS_ATTR_ADVISE_MR_ADVICE)? {
            IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => Access::ON_DEMAND,
            IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => Access::ON_DEMAND | Access::LOCAL_WRITE,
            _ => return Err(Errno::OPNOTSUPP),
        };
        let list = call.input_bytes(UVERBS_ATTR_ADVISE_MR_SGE_LIST)?;
        for entry in list
            .chunks_exact(size_of::<ib_uverbs_sge>())
            .map(ib_uverbs_sge::from_bytes)
        {
            let segment = Segment {
                key: Key(entry.lkey),
                address: Address(entry.addr),
                length: entry.length,
            };
            let user = User {
                pd,
                qp: Qpn::default(),
            };
            self.card
                .shared
                .keys
                .translate(user, segment, access)
                .ok_or(Errno::FAULT)?;
        }
        Ok(())
    }

    pub(super) fn allocate_window(&mut self, call: &Call) -> Result<(), Errno> {
        let request: ib_uverbs_alloc_mw = call.request()?;
        let pd_handle = Handle(request.pd_handle);
        let pd = self.objects.pd(call.context, pd_handle)?;
        if !(1..=2).contains(&request.mw_type) {
            return Err(Errno::INVAL);
        }
        let window = Mapping::Window {
            type_2: request.mw_type == 2,
            binding: None,
        };
        let key = self
            .card
            .shared
            .keys
            .insert(pd, window)
            .ok_or(Errno::NOMEM)?;
        let handle = self
            .objects
            .insert(call.context, Object::Window(key), &[pd_handle])?;
        call.respond(&ib_uverbs_alloc_mw_resp {
            mw_handle: handle.0,
            rkey: key.0,
            ..Default::default()
        })
    }
}
