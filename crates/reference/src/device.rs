//! An open device, and the objects on it that are not work queues.

use std::ffi::CStr;
use std::rc::Rc;
use std::{ptr, slice};

use crate::object::{Object, check};
use crate::sys::*;

/// A context with a protection domain, and perhaps a thread domain that all its queue pairs share.
pub struct Device {
    pub(crate) context: Rc<Object<ibv_context>>,
    pub(crate) protection: Rc<Object<ibv_pd>>,
    pub(crate) parent: Rc<Object<ibv_pd>>,
}

impl Device {
    /// Opens the device called `name`, with no thread domain.
    pub fn plain(name: &str) -> Self {
        // SAFETY: the list is read before it is freed, and each object holds what it is made from.
        unsafe {
            let mut count = 0;
            let list = ibv_get_device_list(&mut count);
            assert!(!list.is_null(), "libibverbs lists no devices");
            let found = slice::from_raw_parts(list, count as usize)
                .iter()
                .find(|&&device| CStr::from_ptr(ibv_get_device_name(device)).to_str() == Ok(name));
            let context = ibv_open_device(*found.expect("the device is listed"));
            let context = Object::new(context, ibv_close_device, vec![]);
            ibv_free_device_list(list);

            let protection = ibv_alloc_pd(context.raw);
            let protection = Object::new(protection, ibv_dealloc_pd, vec![context.clone()]);
            Self {
                context,
                parent: protection.clone(),
                protection,
            }
        }
    }

    /// Opens the device called `name`, with a thread domain.
    pub fn open(name: &str) -> Self {
        let plain = Self::plain(name);
        let (context, protection) = (&plain.context, &plain.protection);
        // SAFETY: each object holds what it is made from.
        let parent = unsafe {
            let thread = ibv_alloc_td(context.raw, &mut ibv_td_init_attr::default());
            let thread = Object::new(thread, ibv_dealloc_td, vec![context.clone()]);
            let mut domains = ibv_parent_domain_init_attr {
                pd: protection.raw,
                td: thread.raw,
                ..Default::default()
            };
            let parent = ibv_alloc_parent_domain(context.raw, &mut domains);
            Object::new(parent, ibv_dealloc_pd, vec![protection.clone(), thread])
        };
        Self { parent, ..plain }
    }

    /// Registers `memory` with `IBV_ACCESS_*` flags.
    ///
    /// # Safety
    /// The memory outlives the region, and no reference to it exists while the device uses it.
    pub unsafe fn register(&self, memory: *mut [u8], access: u32) -> Region {
        // SAFETY: the caller vouches for the memory, and the region holds its domain.
        unsafe {
            let region = ibv_reg_mr(
                self.protection.raw,
                memory.cast(),
                memory.len(),
                access as _,
            );
            let parents = vec![self.protection.clone() as _];
            Region(Object::new(region, ibv_dereg_mr, parents))
        }
    }

    /// A window of `IBV_MW_TYPE_1` or `IBV_MW_TYPE_2`, to be bound to `region`.
    pub fn window(&self, region: &Region, kind: ibv_mw_type) -> Window {
        // SAFETY: the window holds its region, and through it the domain.
        let object = unsafe {
            let window = ibv_alloc_mw(self.protection.raw, kind);
            Object::new(window, ibv_dealloc_mw, vec![region.0.clone()])
        };
        Window {
            object,
            region: region.0.raw,
        }
    }

    /// A completion queue of at least `entries`.
    pub fn completion_queue(&self, entries: u16) -> CompletionQueue {
        let (context, none) = (&self.context, ptr::null_mut());
        // SAFETY: the queue holds its context.
        unsafe {
            let cq = ibv_create_cq(context.raw, entries.into(), none, none.cast(), 0);
            CompletionQueue(Object::new(cq, ibv_destroy_cq, vec![context.clone()]))
        }
    }

    /// As [`completion_queue`](Self::completion_queue), with a completion channel of its own.
    pub fn waking_completion_queue(&self, entries: u16) -> CompletionQueue {
        let context = &self.context;
        // SAFETY: the queue holds its channel, and that its context.
        unsafe {
            let channel = ibv_create_comp_channel(context.raw);
            let channel = Object::new(channel, ibv_destroy_comp_channel, vec![context.clone()]);
            let cq = ibv_create_cq(context.raw, entries.into(), ptr::null_mut(), channel.raw, 0);
            CompletionQueue(Object::new(cq, ibv_destroy_cq, vec![channel]))
        }
    }

    /// An address handle for `route`.
    pub fn address_handle(&self, mut route: ibv_ah_attr) -> AddressHandle {
        // SAFETY: the handle holds its domain.
        unsafe {
            let handle = ibv_create_ah(self.protection.raw, &mut route);
            let parents = vec![self.protection.clone() as _];
            AddressHandle(Object::new(handle, ibv_destroy_ah, parents))
        }
    }

    /// An XRC domain of this process alone.
    pub fn xrc_domain(&self) -> XrcDomain {
        const O_CREAT: i32 = 0o100;
        let mut attributes = ibv_xrcd_init_attr {
            comp_mask: IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: -1,
            oflags: O_CREAT,
        };
        // SAFETY: the domain holds its context.
        unsafe {
            let domain = ibv_open_xrcd(self.context.raw, &mut attributes);
            let parents = vec![self.context.clone() as _];
            XrcDomain(Object::new(domain, ibv_close_xrcd, parents))
        }
    }
}

/// Registered memory.
pub struct Region(pub(crate) Rc<Object<ibv_mr>>);

impl Region {
    /// Its key for local requests.
    pub fn local_key(&self) -> u32 {
        self.0.get(|region| region.lkey)
    }

    /// Its key for peers.
    pub fn remote_key(&self) -> u32 {
        self.0.get(|region| region.rkey)
    }
}

/// A memory window.
pub struct Window {
    pub(crate) object: Rc<Object<ibv_mw>>,
    pub(crate) region: *mut ibv_mr,
}

impl Window {
    /// The key of its latest bind.
    pub fn key(&self) -> u32 {
        self.object.get(|window| window.rkey)
    }

    pub(crate) fn is_type_1(&self) -> bool {
        self.object.get(|window| window.type_ == IBV_MW_TYPE_1)
    }
}

/// A completion queue.
pub struct CompletionQueue(pub(crate) Rc<Object<ibv_cq>>);

impl CompletionQueue {
    /// Takes the oldest completion.
    pub fn poll(&self) -> Option<ibv_wc> {
        let mut completion = ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        let count = unsafe { ibv_poll_cq(self.0.raw, 1, &mut completion) };
        assert!(count >= 0, "libmlx5 could not make sense of a CQE");
        (count == 1).then_some(completion)
    }
}

/// The way to a port.
pub struct AddressHandle(pub(crate) Rc<Object<ibv_ah>>);

impl AddressHandle {
    pub(crate) fn vector(&self) -> mlx5_wqe_av {
        let mut layout = mlx5dv_ah::default();
        let mut objects = mlx5dv_obj::default();
        (objects.ah.in_, objects.ah.out) = (self.0.raw, &raw mut layout);
        // SAFETY: the layout points into the live handle.
        unsafe {
            check(mlx5dv_init_obj(&mut objects, MLX5DV_OBJ_AH.into()));
            *layout.av
        }
    }
}

/// An XRC domain.
pub struct XrcDomain(pub(crate) Rc<Object<ibv_xrcd>>);
