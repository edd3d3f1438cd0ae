//! The definitions that the hooks hide: libc's, or another preloaded library's.
//!
//! `dlsym` is not async-signal-safe, so all are looked up at load time. A hook that runs earlier,
//! or whose name libc no longer offers to `dlsym`, makes the system call itself.

use std::{
    ffi::{c_char, c_int, c_ulong, c_void},
    mem, ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use libc::{AT_FDCWD, syscall};

unsafe extern "C" {
    fn secure_getenv(name: *const c_char) -> *mut c_char;
}

macro_rules! next {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $fallback:expr;)*) => {
        #[allow(non_upper_case_globals)]
        mod found {
            use super::*;
            $(pub static $name: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());)*
        }

        extern "C" fn look_up() {$(
            let name = concat!(stringify!($name), "\0");
            // SAFETY: the name ends in a NUL.
            found::$name.store(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) }, Relaxed);
        )*
            // SAFETY: no precondition. It clears the error of a name that was not found.
            unsafe { libc::dlerror() };
        }

        $(pub unsafe fn $name($($argument: $kind),*) -> $result {
            type Function = unsafe extern "C-unwind" fn($($kind),*) -> $result;
            // SAFETY: the symbol is null or has this signature, and the caller keeps its contract.
            unsafe {
                match mem::transmute::<*mut c_void, Option<Function>>(found::$name.load(Relaxed)) {
                    Some(function) => function($($argument),*),
                    None => $fallback as $result,
                }
            }
        })*
    };
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = look_up;

type Path = *const c_char;
type Status = *mut libc::stat;

next! {
    getenv(name: Path) -> *mut c_char = secure_getenv(name);
    socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int =
        syscall(libc::SYS_socket, domain, kind, protocol);
    open(path: Path, flags: c_int, mode: u32) -> c_int =
        syscall(libc::SYS_openat, AT_FDCWD, path, flags, mode);
    open64(path: Path, flags: c_int, mode: u32) -> c_int = open(path, flags, mode);
    close(descriptor: c_int) -> c_int = syscall(libc::SYS_close, descriptor);
    ioctl(descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int =
        syscall(libc::SYS_ioctl, descriptor, request, argument);
    access(path: Path, mode: c_int) -> c_int = syscall(libc::SYS_faccessat, AT_FDCWD, path, mode);
    stat(path: Path, status: Status) -> c_int =
        syscall(libc::SYS_newfstatat, AT_FDCWD, path, status, 0);
    stat64(path: Path, status: Status) -> c_int = stat(path, status);
    __xstat(version: c_int, path: Path, status: Status) -> c_int = stat(path, status);
    __xstat64(version: c_int, path: Path, status: Status) -> c_int = stat(path, status);
    fstat(descriptor: c_int, status: Status) -> c_int =
        syscall(libc::SYS_fstat, descriptor, status);
    fstat64(descriptor: c_int, status: Status) -> c_int = fstat(descriptor, status);
    __fxstat(version: c_int, descriptor: c_int, status: Status) -> c_int =
        fstat(descriptor, status);
    __fxstat64(version: c_int, descriptor: c_int, status: Status) -> c_int =
        fstat(descriptor, status);
}
