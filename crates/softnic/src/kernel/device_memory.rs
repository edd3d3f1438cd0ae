//! Memory on the card, which the application maps through its context's file.

use std::ops::Range;

use rustix::{io::Errno, param::page_size};

use super::{Call, Kernel, limits, objects::Object, region::checked_access};
use crate::{
    abi::*,
    card::keys::{Access, Region},
    ids::Address,
    memory::Memory,
};

/// The card hands memory out in blocks, and gives each allocation pages of its own to be mapped.
const BLOCK: usize = 64;
const PAGES: u32 = 256;

pub struct DeviceMemory {
    pub memory: Memory,
    pages: Range<u32>,
}

impl Kernel {
    pub(super) fn allocate_device_memory(&mut self, call: &Call) -> Result<(), Errno> {
        let length: u64 = call.input(UVERBS_ATTR_ALLOC_DM_LENGTH)?;
        let alignment: u32 = call.input(UVERBS_ATTR_ALLOC_DM_ALIGNMENT)?;
        let kind = call
            .input(MLX5_IB_ATTR_ALLOC_DM_REQ_TYPE)
            .unwrap_or(MLX5_IB_UAPI_DM_TYPE_MEMIC);
        if kind != MLX5_IB_UAPI_DM_TYPE_MEMIC {
            return Err(Errno::OPNOTSUPP);
        }
        if !(1..=limits::DEVICE_MEMORY as u64).contains(&length) || alignment > page_size().ilog2()
        {
            return Err(Errno::INVAL);
        }
        let length = (length as usize).next_multiple_of(BLOCK);
        let others = self.objects.all().filter_map(|object| match object {
            Object::DeviceMemory(other) => Some(other),
            _ => None,
        });
        let others: Vec<_> = others.collect();
        if others.iter().map(|other| other.memory.len()).sum::<usize>() + length
            > limits::DEVICE_MEMORY
        {
            return Err(Errno::NOMEM);
        }
        let count = length.div_ceil(page_size()) as u32;
        let is_free = |pages: &Range<u32>| {
            others
                .iter()
                .all(|other| other.pages.end <= pages.start || pages.end <= other.pages.start)
        };
        let pages = (0..=PAGES - count)
            .map(|first| first..first + count)
            .find(is_free)
            .ok_or(Errno::NOMEM)?;
        let first = pages.start;
        let memory = self
            .context(call)?
            .pages(MLX5_IB_MMAP_DEVICE_MEM << 8 | first, length)?;
        let object = Object::DeviceMemory(DeviceMemory { memory, pages });
        call.give(
            UVERBS_ATTR_ALLOC_DM_HANDLE,
            self.objects.insert(call.context, object, &[])?.0,
        )?;
        call.output(MLX5_IB_ATTR_ALLOC_DM_RESP_START_OFFSET, &0u64)?;
        call.output(MLX5_IB_ATTR_ALLOC_DM_RESP_PAGE_INDEX, &(first as u16))
    }

    pub(super) fn register_device_memory(&mut self, call: &Call) -> Result<(), Errno> {
        let offset: u64 = call.input(UVERBS_ATTR_REG_DM_MR_OFFSET)?;
        let length: u64 = call.input(UVERBS_ATTR_REG_DM_MR_LENGTH)?;
        let access = checked_access(call.input(UVERBS_ATTR_REG_DM_MR_ACCESS_FLAGS)?)?;
        let pd = call.handle(UVERBS_ATTR_REG_DM_MR_PD_HANDLE)?;
        let allocation = call.handle(UVERBS_ATTR_REG_DM_MR_DM_HANDLE)?;
        let memory = self.objects.device_memory(call.context, allocation)?;
        let memory = memory
            .part(offset as usize, length as usize)
            .ok_or(Errno::INVAL)?;
        if access - (Access::CHANGE | Access::REMOTE) != Access::ZERO_BASED {
            return Err(Errno::INVAL);
        }
        let region = Region {
            memory,
            start: Address(0),
            access,
        };
        let (handle, key) = self.add_region(call, region, &[pd, allocation], false)?;
        call.give(UVERBS_ATTR_REG_DM_MR_HANDLE, handle.0)?;
        call.output(UVERBS_ATTR_REG_DM_MR_RESP_LKEY, &key.0)?;
        call.output(UVERBS_ATTR_REG_DM_MR_RESP_RKEY, &key.0)
    }
}
