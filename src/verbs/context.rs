//! Finding and opening devices.

use std::ffi::{CStr, OsStr, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{io, slice};

use super::event::EventQueue;
use super::handle::Handle;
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
        // SAFETY: as above.
        let is_mlx5 = unsafe { sys::mlx5dv_is_supported(device) };
        // SAFETY: the context is open, and owns its event descriptor.
        let (info, event_fd) = unsafe {
            (
                DeviceInfo::query(handle.as_ptr(), name, is_mlx5)?,
                BorrowedFd::borrow_raw((*handle.as_ptr()).async_fd),
            )
        };
        Ok(Self {
            events: EventQueue::new(event_fd)?,
            info,
            handle,
        })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_context {
        self.handle.as_ptr()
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
            ErrorKind::System,
            "this user needs read and write access to /dev/infiniband/uverbs*",
        ),
        false => error,
    }
}
