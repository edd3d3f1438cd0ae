//! Finding and opening devices.

use std::ffi::{CStr, OsStr, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::{io, slice};

use super::alias::Aliases;
use super::event::EventQueue;
use super::handle::{Handle, Maker};
use super::limits::DeviceInfo;
use crate::error::{Error, ErrorKind, Result};
use crate::sys;

const SOFT_NIC_ADVICE: &str = "To run without a card, use the soft NIC: call \
    `mlx5_softnic::install()` before anything else, or start the program with \
    LD_PRELOAD=libmlx5_softnic.so";

struct DeviceList {
    first: *mut *mut sys::ibv_device,
    len: usize,
}

impl DeviceList {
    fn get() -> Result<Self> {
        let mut len: c_int = 0;
        // SAFETY: `len` is a valid place for the count.
        let first = unsafe { sys::ibv_get_device_list(&mut len) };
        let cause = io::Error::last_os_error();
        // ENOSYS is a kernel without RDMA support, which has no devices.
        if first.is_null() && cause.raw_os_error() != Some(libc::ENOSYS) {
            return Err(Error::os("ibv_get_device_list", cause));
        }
        let len = len as usize;
        Ok(Self { first, len })
    }

    fn devices(&self) -> impl Iterator<Item = (String, *mut sys::ibv_device)> {
        let devices: &[*mut sys::ibv_device] = match self.first.is_null() {
            true => &[],
            // SAFETY: libibverbs gave `len` devices, which live until the list is freed.
            false => unsafe { slice::from_raw_parts(self.first, self.len) },
        };
        devices.iter().map(|&device| {
            // SAFETY: a listed device has a terminated name.
            let name = unsafe { CStr::from_ptr(sys::ibv_get_device_name(device)) };
            (name.to_string_lossy().into_owned(), device)
        })
    }

    fn names(&self) -> Vec<String> {
        let mut names: Vec<String> = self.devices().map(|(name, _)| name).collect();
        // mlx5_2 comes before mlx5_10.
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.first.is_null() {
            // SAFETY: the list is ours, and an opened device outlives it by its own count.
            unsafe { sys::ibv_free_device_list(self.first) };
        }
    }
}

pub fn device_names() -> Result<Vec<String>> {
    Ok(DeviceList::get()?.names())
}

pub fn no_device_error() -> Error {
    let message = format!(
        "this host has no RDMA device. With a card, load the `mlx5_ib` and `ib_uverbs` modules and \
         install `ibverbs-providers`; in a container, pass /dev/infiniband in. {SOFT_NIC_ADVICE}"
    );
    Error::new(ErrorKind::NoDevice, message)
}

/// An open device.
pub struct Context {
    pub events: EventQueue,
    pub(super) aliases: Aliases,
    pub info: DeviceInfo,
    handle: Handle<sys::ibv_context, ()>,
}

impl Context {
    pub fn open(name: &str) -> Result<Self> {
        let list = DeviceList::get()?;
        let Some((name, device)) = list.devices().find(|(listed, _)| listed == name) else {
            let names = list.names();
            if names.is_empty() {
                let cause = no_device_error();
                let message = format!("no RDMA device is named {name:?}: {cause}");
                return Err(Error::new(ErrorKind::NoDevice, message));
            }
            let names = names.join(", ");
            let message = format!("no RDMA device is named {name:?}; this host has {names}");
            return Err(Error::new(ErrorKind::NoDevice, message));
        };
        // SAFETY: `device` is live while `list` is.
        let handle =
            unsafe { Handle::new(sys::ibv_open_device(device), sys::ibv_close_device, ()) }
                .map_err(|cause| open_error(&name, cause))?;
        Self::over(handle, Maker::Library)
    }

    /// # Safety
    /// `context` is open, and outlives the result.
    pub unsafe fn adopt(context: NonNull<sys::ibv_context>) -> Result<Self> {
        // SAFETY: passed on from the caller.
        Self::over(unsafe { Handle::borrowed(context, ()) }, Maker::Program)
    }

    fn over(handle: Handle<sys::ibv_context, ()>, maker: Maker) -> Result<Self> {
        let raw = handle.as_ptr();
        // SAFETY: an open context holds its device, whose name is terminated, and its descriptor.
        let (info, event_fd) = unsafe {
            let device = (*raw).device;
            let name = CStr::from_ptr(sys::ibv_get_device_name(device)).to_string_lossy();
            (
                DeviceInfo::query(raw, name.into_owned(), sys::mlx5dv_is_supported(device))?,
                BorrowedFd::borrow_raw((*raw).async_fd),
            )
        };
        Ok(Self {
            events: EventQueue::new(event_fd, maker)?,
            aliases: Aliases::default(),
            info,
            handle,
        })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_context {
        self.handle.as_ptr()
    }

    /// Refuses the `what` that was made on `context`, unless that is this one.
    pub fn check_is(&self, context: *mut sys::ibv_context, what: &str) -> Result<()> {
        match context == self.as_ptr() {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "the {what} was made on another context than that of this `Device` ({}); adopt its own",
                self.name()
            ))),
        }
    }

    pub fn name(&self) -> &str {
        &self.info.name
    }

    pub fn sysfs_path(&self) -> PathBuf {
        // SAFETY: an open context keeps its device, whose path is terminated.
        let path = unsafe { CStr::from_ptr((*(*self.as_ptr()).device).ibdev_path.as_ptr()) };
        OsStr::from_bytes(path.to_bytes()).into()
    }
}

fn open_error(name: &str, cause: io::Error) -> Error {
    let denied = cause.kind() == io::ErrorKind::PermissionDenied;
    let error = Error::os(format_args!("ibv_open_device on {name}"), cause);
    match denied {
        true => error.explained(
            ErrorKind::Permission,
            "this user needs read and write access to /dev/infiniband/uverbs*",
        ),
        false => error,
    }
}
