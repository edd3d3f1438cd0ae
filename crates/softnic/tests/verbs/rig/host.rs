//! An open device, its memory and its events.

use std::{ffi::CStr, os::fd::BorrowedFd, ptr};

use memmap2::MmapRaw;
use mlx5_softnic::{Rule, SoftDevice, SoftDeviceBuilder};

use super::*;

pub const ALL_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND;
pub const REMOTE_ACCESS: u32 =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

pub fn stepped() -> SoftDeviceBuilder {
    SoftDevice::builder().stepped()
}

/// The devices that libibverbs lists. They stay allocated.
pub fn devices() -> Vec<(String, *mut ibv_device)> {
    let mut count = 0;
    let list = unsafe { ibv_get_device_list(&mut count) };
    let entry = |index| unsafe {
        let device = *list.add(index);
        let name = CStr::from_ptr(ibv_get_device_name(device));
        (name.to_string_lossy().into_owned(), device)
    };
    (0..count as usize).map(entry).collect()
}

fn never_block(descriptor: i32) {
    rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(descriptor) }, true).unwrap();
}

pub struct Host {
    pub device: SoftDevice,
    pub(super) context: *mut ibv_context,
    pub pd: Pd,
}

impl Host {
    pub fn new(builder: SoftDeviceBuilder) -> Self {
        let device = builder.plug().unwrap();
        let listed = devices().into_iter().find(|entry| entry.0 == device.name());
        let context = made(unsafe { ibv_open_device(listed.unwrap().1) }).unwrap();
        never_block(unsafe { (*context).async_fd });
        Self {
            device,
            context,
            pd: Pd(made(unsafe { ibv_alloc_pd(context) }).unwrap()),
        }
    }

    /// Makes further objects in a new context. The old one stays open for good.
    pub fn open_again(&mut self) {
        self.context = made(unsafe { ibv_open_device((*self.context).device) }).unwrap();
        self.pd = self.another_pd().unwrap();
    }

    pub fn sysfs(&self) -> std::path::PathBuf {
        let path = unsafe { CStr::from_ptr((*(*self.context).device).ibdev_path.as_ptr()) };
        path.to_str().unwrap().into()
    }

    /// Steps until nothing advances.
    pub fn settle(&self) {
        while self.device.step() > 0 {}
    }

    pub fn broken_rules(&self) -> Vec<Rule> {
        let violations = self.device.take_violations();
        violations.iter().map(|violation| violation.rule).collect()
    }

    /// Takes and acknowledges the asynchronous events.
    pub fn events(&self) -> Vec<ibv_event_type> {
        let next = || unsafe {
            let mut event = ibv_async_event::default();
            (ibv_get_async_event(self.context, &mut event) == 0).then(|| {
                ibv_ack_async_event(&mut event);
                event.event_type
            })
        };
        std::iter::from_fn(next).collect()
    }

    pub fn attributes(&self) -> ibv_device_attr_ex {
        let mut attributes = Default::default();
        done(unsafe { ibv_query_device_ex(self.context, ptr::null(), &mut attributes) }).unwrap();
        attributes
    }

    pub fn port(&self) -> ibv_port_attr {
        let mut port = Default::default();
        done(unsafe { ___ibv_query_port(self.context, 1, &mut port) }).unwrap();
        port
    }

    /// The way to the first port, from any device of the same link layer.
    pub fn path(&self) -> ibv_ah_attr {
        const IPV4_ROCE_V2: u8 = 3;
        let mut path = ibv_ah_attr {
            dlid: self.port().lid,
            port_num: 1,
            ..Default::default()
        };
        if path.dlid == 0 {
            (path.is_global, path.grh.sgid_index, path.grh.hop_limit) = (1, IPV4_ROCE_V2, 64);
            let gid = &mut path.grh.dgid;
            done(unsafe { ibv_query_gid(self.context, 1, IPV4_ROCE_V2.into(), gid) }).unwrap();
        }
        path
    }

    pub fn another_pd(&self) -> Result<Pd, Errno> {
        made(unsafe { ibv_alloc_pd(self.context) }).map(Pd)
    }

    pub fn channel(&self) -> Channel {
        let channel = made(unsafe { ibv_create_comp_channel(self.context) }).unwrap();
        never_block(unsafe { (*channel).fd });
        Channel(channel)
    }

    pub fn cq(&self, entries: i32, channel: Option<Channel>) -> Result<Cq, Errno> {
        let channel = channel.map_or(ptr::null_mut(), |channel| channel.0);
        made(unsafe { ibv_create_cq(self.context, entries, ptr::null_mut(), channel, 0) }).map(Cq)
    }

    /// A CQ whose slots have 64 or 128 bytes.
    pub fn cq_with_slots_of(&self, bytes: u16) -> Cq {
        let mut common = ibv_cq_init_attr_ex {
            cqe: 63,
            ..Default::default()
        };
        let mut own = mlx5dv_cq_init_attr {
            comp_mask: MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE.into(),
            cqe_size: bytes,
            ..Default::default()
        };
        Cq(
            made(unsafe { mlx5dv_create_cq(self.context, &mut common, &mut own) })
                .unwrap()
                .cast(),
        )
    }

    /// Tries features that a card has and the soft NIC has not.
    pub fn unmodelled_features(&self) -> Vec<(&'static str, Option<Errno>)> {
        let (context, pd, cq) = (self.context, self.pd.0, self.cq(4, None).unwrap().0);
        let mut work_queue = ibv_wq_init_attr {
            max_wr: 4,
            max_sge: 1,
            pd,
            cq,
            ..Default::default()
        };
        let mut devx = mlx5dv_context_attr {
            flags: MLX5DV_CONTEXT_FLAGS_DEVX,
            comp_mask: 0,
        };
        let on_demand = IBV_ACCESS_ON_DEMAND as i32;
        unsafe {
            vec![
                ("WQ", made(ibv_create_wq(context, &mut work_queue)).err()),
                (
                    "counters",
                    made(ibv_create_counters(context, &mut Default::default())).err(),
                ),
                (
                    "DEVX",
                    made(mlx5dv_open_device((*context).device, &mut devx)).err(),
                ),
                (
                    "implicit on-demand paging",
                    made(ibv_reg_mr(pd, ptr::null_mut(), usize::MAX, on_demand)).err(),
                ),
            ]
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        unsafe { ibv_close_device(self.context) };
    }
}

#[derive(Clone, Copy)]
pub struct Channel(*mut ibv_comp_channel);

impl Channel {
    /// Takes and acknowledges the completion events, and counts them.
    pub fn events(self) -> usize {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        let next = || unsafe {
            (ibv_get_cq_event(self.0, &mut cq, &mut context) == 0).then(|| ibv_ack_cq_events(cq, 1))
        };
        std::iter::from_fn(next).count()
    }
}

#[derive(Clone, Copy)]
pub struct Pd(pub(super) *mut ibv_pd);

impl Pd {
    pub fn region(self, length: usize, access: u32) -> Result<Region, Errno> {
        self.register(Buffer::new(length), 0, length, access)
    }

    pub fn register(
        self,
        buffer: Buffer,
        offset: usize,
        length: usize,
        access: u32,
    ) -> Result<Region, Errno> {
        let start = buffer.0.as_mut_ptr().wrapping_add(offset);
        let mr = made(unsafe { ibv_reg_mr(self.0, start.cast(), length, access as i32) })?;
        Ok(Region {
            mr,
            buffer,
            address: start as u64,
            key: unsafe { (*mr).lkey },
        })
    }

    pub fn address_handle(self, mut path: ibv_ah_attr) -> Result<*mut ibv_ah, Errno> {
        made(unsafe { ibv_create_ah(self.0, &mut path) })
    }

    pub fn destroy(self) -> Result<(), Errno> {
        done(unsafe { ibv_dealloc_pd(self.0) })
    }
}

/// Zeroed pages that are never unmapped.
#[derive(Clone, Copy)]
pub struct Buffer(&'static MmapRaw);

impl Buffer {
    pub fn new(length: usize) -> Self {
        let pages = memmap2::MmapMut::map_anon(length).unwrap();
        Self(Box::leak(Box::new(pages.into())))
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.0.len());
        unsafe { ptr::copy(bytes.as_ptr(), self.0.as_mut_ptr().add(offset), bytes.len()) };
    }

    pub fn read(self, offset: usize, length: usize) -> Vec<u8> {
        assert!(offset + length <= self.0.len());
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(offset), length) }.to_vec()
    }
}

#[derive(Clone, Copy)]
pub struct Region {
    mr: *mut ibv_mr,
    pub buffer: Buffer,
    pub address: u64,
    pub key: u32,
}

impl Region {
    pub fn at(self, offset: usize, length: usize) -> ibv_sge {
        ibv_sge {
            addr: self.address + offset as u64,
            length: length as u32,
            lkey: self.key,
        }
    }

    pub fn destroy(self) -> Result<(), Errno> {
        done(unsafe { ibv_dereg_mr(self.mr) })
    }
}
