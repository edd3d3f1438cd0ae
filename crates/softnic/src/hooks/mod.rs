//! The libc functions through which libibverbs reaches the kernel.
//!
//! There is no hook on `write`, because libibverbs sends every command through `ioctl` when it
//! can, and none on `mmap`, because a context's descriptor is a memory file. For anything that is
//! not a soft device's, a hook reads an atomic or two and calls the next definition: it takes no
//! lock and allocates nothing, so it is as async-signal-safe as the function that it replaces.
//!
//! `open` and `ioctl` are variadic in C. On x86-64 and aarch64 Linux their last argument arrives
//! in the same register as a fixed one.
#![allow(unsafe_code)]

mod descriptors;
mod next;
pub mod process;

use std::{
    ffi::{CStr, c_char, c_int, c_ulong, c_void},
    hint::black_box,
    os::fd::{IntoRawFd, OwnedFd},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

use rustix::io::Errno;

pub use descriptors::{status, track};

use crate::{
    abi, host,
    ids::Inode,
    kernel::{Call, is_context_file},
    sysfs::CHARACTER_DEVICE,
};

/// What `getenv` answers for `SYSFS_PATH`. While it is null, the hooks are off.
static SYSFS_PATH: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());

pub fn turn_on(sysfs: &'static CStr) {
    // The linker must keep the hooks of a program that names none of them.
    black_box(getenv as *const ());
    SYSFS_PATH.store(sysfs.as_ptr().cast_mut(), Ordering::Release);
}

pub fn turn_off() {
    SYSFS_PATH.store(ptr::null_mut(), Ordering::Release);
}

fn are_on() -> bool {
    !SYSFS_PATH.load(Ordering::Acquire).is_null()
}

fn fail(errno: Errno) -> c_int {
    // SAFETY: libc returns the address of this thread's `errno`.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    -1
}

/// The number of the soft device whose file `path` names.
///
/// # Safety
///
/// `path` is null or a C string.
unsafe fn soft_device(path: *const c_char) -> Option<u32> {
    if !are_on() || path.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    let path = unsafe { CStr::from_ptr(path) };
    let number = path
        .to_str()
        .ok()?
        .strip_prefix("/dev/infiniband/uverbs")?
        .parse()
        .ok()?;
    host::has_device(number).then_some(number)
}

/// Makes a soft device's file look like the character device that libibverbs insists on.
fn disguise(status: &mut libc::stat) {
    status.st_mode = libc::S_IFCHR | 0o666;
    status.st_rdev = libc::makedev(CHARACTER_DEVICE.0, CHARACTER_DEVICE.1);
    status.st_size = 0;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    // SAFETY: the caller passes a C string.
    if !name.is_null() && unsafe { CStr::from_ptr(name) } == c"SYSFS_PATH" {
        // This is the first thing libibverbs asks, so other preloaded programs pay nothing.
        if !are_on() && process::is_shared_library() {
            host::start_preloaded();
        }
        if are_on() {
            return SYSFS_PATH.load(Ordering::Acquire);
        }
    }
    // SAFETY: the caller's argument, unchanged.
    unsafe { next::getenv(name) }
}

/// Without RDMA netlink, libibverbs looks for devices in sysfs.
#[unsafe(no_mangle)]
unsafe extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if are_on() && domain == libc::AF_NETLINK && protocol == libc::NETLINK_RDMA {
        return fail(Errno::PROTONOSUPPORT);
    }
    // SAFETY: the caller's arguments, unchanged.
    unsafe { next::socket(domain, kind, protocol) }
}

// `open` and `close` are cancellation points, so `pthread_cancel` unwinds through them.
macro_rules! open_hooks {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(path: *const c_char, flags: c_int, mode: u32) -> c_int {
            // SAFETY: the caller passes a C string.
            match unsafe { soft_device(path) } {
                Some(number) => host::open(number).map_or_else(fail, OwnedFd::into_raw_fd),
                // SAFETY: the caller's arguments, unchanged.
                None => unsafe { next::$name(path, flags, mode) },
            }
        }
    )*};
}
open_hooks!(open open64);

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(descriptor: c_int) -> c_int {
    if let Some(file) = descriptors::untrack(descriptor) {
        host::close(file);
    }
    // SAFETY: the caller's argument, unchanged.
    unsafe { next::close(descriptor) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    if request as u32 == abi::RDMA_VERBS_IOCTL
        && are_on()
        && let Some(status) = status(descriptor).filter(is_context_file)
    {
        // SAFETY: the caller passes a command whose pointers are valid during this call.
        let call = unsafe { Call::new(Inode(status.st_ino), argument.expose_provenance() as u64) };
        return call
            .and_then(|call| host::ioctl(&call))
            .map_or_else(fail, |()| 0);
    }
    // SAFETY: the caller's arguments, unchanged.
    unsafe { next::ioctl(descriptor, request, argument) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the caller passes a C string, which goes on unchanged or as another.
    unsafe {
        next::access(
            soft_device(path).map_or(path, |_| c"/dev/null".as_ptr()),
            mode,
        )
    }
}

// Programs built against glibc before 2.33 call the forms that take a version first.
macro_rules! stat_hooks {
    ($($by_path:ident $by_descriptor:ident ($($version:ident)?);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $by_path(
            $($version: c_int,)? path: *const c_char, status: *mut libc::stat
        ) -> c_int {
            // SAFETY: the caller passes a C string and a buffer, which a success has filled.
            unsafe {
                let ours = soft_device(path).is_some();
                let path = if ours { c"/dev/null".as_ptr() } else { path };
                let result = next::$by_path($($version,)? path, status);
                if result == 0 && ours {
                    disguise(&mut *status);
                }
                result
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $by_descriptor(
            $($version: c_int,)? descriptor: c_int, status: *mut libc::stat
        ) -> c_int {
            // SAFETY: the caller passes a buffer, which a success has filled.
            unsafe {
                let result = next::$by_descriptor($($version,)? descriptor, status);
                if result == 0 && are_on() && is_context_file(&*status) {
                    disguise(&mut *status);
                }
                result
            }
        }
    )*};
}
stat_hooks! {
    stat fstat ();
    stat64 fstat64 ();
    __xstat __fxstat (version);
    __xstat64 __fxstat64 (version);
}

#[unsafe(no_mangle)]
extern "C" fn mlx5_softnic_step() -> usize {
    crate::step()
}
