//! An open device file: its mappable pages, its events and its UARs.
//!
//! The file is a sparse memory file, so `mmap` of a UAR, a clock page or device memory works with
//! no hook. Page `command << 8 | index` holds what that mlx5 mmap command would map.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsRawFd, IntoRawFd, OwnedFd},
    sync::Arc,
};

use rustix::{
    fs::{MemfdFlags, Mode, fchmod, ftruncate, memfd_create},
    io::Errno,
    param::page_size,
    process::{Resource, getrlimit},
};

use super::{
    Call, Kernel, limits,
    objects::{Kind, Object},
};
use crate::{
    abi::*,
    card::{
        clock::Clock,
        events::{EventQueue, Listener},
    },
    hooks,
    ids::Inode,
    memory::Memory,
};

const UAR_SIZE: usize = 4096;
const FIRST_UAR_PAGE: u32 = (MLX5_IB_MMAP_DEVICE_MEM + 1) << 8;
const MAX_UARS: u32 = 2048;
/// Two halves of 256 bytes.
const BLUEFLAME_REGISTER: u32 = 512;

/// A mode and a size that no other file has, so that `fstat` alone tells a context file.
const FILE_MODE: u32 = 0o1606;
fn file_size() -> usize {
    (FIRST_UAR_PAGE + MAX_UARS) as usize * page_size() + 0x5f7
}

/// Past `ulimit -f`, sizing a context's file would kill the process with `SIGXFSZ`.
pub fn check_file_size_limit() -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if limit < file_size() as u64 => Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!(
                "`ulimit -f` allows files of {limit} bytes, and an open device is a sparse file \
                 of {}: raise the limit",
                file_size()
            ),
        )),
        _ => Ok(()),
    }
}

pub fn is_context_file(status: &libc::stat) -> bool {
    status.st_mode == libc::S_IFREG | FILE_MODE
        && status.st_nlink == 0
        && status.st_size as usize == file_size()
}

pub struct Context {
    file: Memory,
    clock_counter: Memory,
    clock_info: Memory,
    pub events: Option<Arc<EventQueue>>,
    pub uars: BTreeMap<u32, Memory>,
    /// Set in a forked child, which shares the pages and the events with its parent.
    pub is_inherited: bool,
}

impl Context {
    pub fn pages(&self, first: u32, bytes: usize) -> Result<Memory, Errno> {
        self.file
            .part(first as usize * page_size(), bytes)
            .ok_or(Errno::NOMEM)
    }

    pub fn tick(&self, clock: &Clock) {
        if !self.is_inherited {
            clock.show(&self.clock_counter, &self.clock_info);
        }
        if let Some(events) = &self.events {
            events.flush();
        }
    }
}

impl Kernel {
    pub fn open(&mut self) -> Result<(OwnedFd, Inode), Errno> {
        check_file_size_limit().map_err(|_| Errno::FBIG)?;
        let descriptor = memfd_create("mlx5-softnic", MemfdFlags::CLOEXEC)?;
        ftruncate(&descriptor, file_size() as u64)?;
        fchmod(&descriptor, Mode::from_raw_mode(FILE_MODE))?;
        let file = Memory::map(descriptor.as_raw_fd(), 0, file_size(), true)?;
        let page = |command: u32| file.part((command << 8) as usize * page_size(), UAR_SIZE);
        let context = Context {
            clock_counter: page(MLX5_IB_MMAP_CORE_CLOCK).ok_or(Errno::NOMEM)?,
            clock_info: page(MLX5_IB_MMAP_CLOCK_INFO).ok_or(Errno::NOMEM)?,
            file,
            events: None,
            uars: BTreeMap::new(),
            is_inherited: false,
        };
        let inode = hooks::track(&descriptor)?;
        self.contexts.insert(inode, context);
        Ok((descriptor, inode))
    }

    /// Ends a context and everything in it, or a completion channel.
    pub fn close(&mut self, file: Inode) {
        self.channels.remove(&file);
        if self.contexts.remove(&file).is_some() {
            for handle in self.objects.owned_by(file) {
                self.release(handle);
            }
            self.card.publish();
        }
    }

    pub(super) fn context(&mut self, call: &Call) -> Result<&mut Context, Errno> {
        self.contexts.get_mut(&call.context).ok_or(Errno::BADF)
    }

    /// Where the asynchronous events of a new object go.
    pub(super) fn listener(&mut self, call: &Call, element: u64) -> Result<Listener, Errno> {
        Ok(Listener::new(
            self.context(call)?.events.clone().ok_or(Errno::INVAL)?,
            element,
        ))
    }

    pub(super) fn get_context(&mut self, call: &Call) -> Result<(), Errno> {
        let request: mlx5_ib_alloc_ucontext_req_v2 = call.driver_request()?;
        // libmlx5 asks for DEVX first, and then again without it.
        if request.flags != 0
            || request.max_cqe_version == 0
            || request.lib_caps & MLX5_LIB_CAP_DYN_UAR as u64 == 0
        {
            return Err(Errno::OPNOTSUPP);
        }
        call.output(
            UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS,
            &limits::COMPLETION_VECTORS,
        )?;
        let support = u64::from(IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS);
        call.output(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &support)?;
        let room = call.output_room(UVERBS_ATTR_UHW_OUT);
        call.driver_respond(&mlx5_ib_alloc_ucontext_resp {
            qp_tab_size: limits::QPS,
            bf_reg_size: if self.has_blueflame {
                BLUEFLAME_REGISTER
            } else {
                0
            },
            cache_line_size: 64,
            max_sq_desc_sz: limits::SEND_WQE_BYTES,
            max_rq_desc_sz: limits::RECEIVE_WQE_BYTES,
            max_send_wqebb: limits::QUEUE_DEPTH,
            max_recv_wr: limits::QUEUE_DEPTH,
            max_srq_recv_wr: limits::QUEUE_DEPTH,
            num_ports: self.ports().count().into(),
            comp_mask: MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_CORE_CLOCK_OFFSET,
            response_length: size_of::<mlx5_ib_alloc_ucontext_resp>().min(room) as u32,
            cqe_version: 1,
            eth_min_inline: MLX5_USER_INLINE_MODE_L2 as u8,
            cmds_supp_uhw: (MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE
                | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH) as u8,
            clock_info_versions: 1 << MLX5_IB_CLOCK_INFO_V1,
            log_uar_size: UAR_SIZE.ilog2(),
            num_uars_per_page: 1,
            ..Default::default()
        })
    }

    pub(super) fn open_async_events(&mut self, call: &Call) -> Result<(), Errno> {
        let (queue, descriptor) = EventQueue::new(size_of::<ib_uverbs_async_event_desc>())?;
        self.context(call)?.events.get_or_insert(queue);
        call.give(
            UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE,
            descriptor.into_raw_fd() as u32,
        )
    }

    pub(super) fn create_channel(&mut self, call: &Call) -> Result<Inode, Errno> {
        let (queue, descriptor) = EventQueue::new(size_of::<ib_uverbs_comp_event_desc>())?;
        let inode = hooks::track(&descriptor)?;
        self.channels.insert(inode, queue);
        call.respond(&(descriptor.into_raw_fd() as u32))?;
        Ok(inode)
    }

    pub(super) fn allocate_uar(&mut self, call: &Call) -> Result<(), Errno> {
        let kind: u32 = call.input(MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE)?;
        if kind != MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC && !self.has_blueflame {
            return Err(Errno::OPNOTSUPP);
        }
        let context = self.context(call)?;
        let page = (0..MAX_UARS)
            .find(|page| !context.uars.contains_key(page))
            .ok_or(Errno::NOMEM)?;
        context
            .uars
            .insert(page, context.pages(FIRST_UAR_PAGE + page, UAR_SIZE)?);
        let handle = self.objects.insert(call.context, Object::Uar(page), &[])?;
        let offset = u64::from(FIRST_UAR_PAGE + page) * page_size() as u64;
        call.give(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, handle.0)?;
        call.output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &offset)?;
        call.output(
            MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH,
            &(page_size() as u32),
        )?;
        call.output(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &page)
    }

    pub(super) fn free_uar(&mut self, call: &Call) -> Result<(), Errno> {
        self.destroy(
            call.context,
            call.handle(MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE)?,
            Kind::Uar,
        )
        .map(drop)
    }
}

/// Pins a doorbell record. The kernel charges a page for many records, which is not counted here.
pub fn doorbell_record(address: u64) -> Result<Memory, Errno> {
    let record = Memory::on_demand(address, 8)?;
    record.fault_in(true)?;
    record.is_aligned(8).then_some(record).ok_or(Errno::INVAL)
}
