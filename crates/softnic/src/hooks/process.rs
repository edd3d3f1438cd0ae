//! The process around the soft NIC: how it was loaded, its forks, its exit and its scheduler.

use std::{
    ffi::{CStr, c_char, c_void},
    mem, process,
    sync::{
        Once,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use crate::host;

/// The process that this copy of the soft NIC's state belongs to.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Whether this code was loaded as `libmlx5_softnic.so`, not linked into the program.
pub fn is_shared_library() -> bool {
    let object_of = |address: *const c_void| {
        // SAFETY: `Dl_info` is plain data, and `dladdr` only compares the address.
        unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            (libc::dladdr(address, &mut found) != 0).then_some(found.dli_fbase)
        }
    };
    // SAFETY: no precondition.
    let program = unsafe { libc::getauxval(libc::AT_PHDR) };
    let ours = object_of(is_shared_library as *const c_void);
    ours.is_some() && ours != object_of(program as *const c_void)
}

/// Where libibverbs looks for devices, if it is loaded. Asking settles it for good.
pub fn libibverbs_sysfs_path() -> Option<&'static CStr> {
    type Function = unsafe extern "C" fn() -> *const c_char;
    // SAFETY: that is the function's signature, and its string is never freed.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"ibv_get_sysfs_path".as_ptr());
        let path = mem::transmute::<*mut c_void, Option<Function>>(symbol)?();
        (!path.is_null()).then(|| CStr::from_ptr(path))
    }
}

/// A `vfork` child shares its parent's memory, and what it closes stays open in the parent.
pub fn is_vfork_child() -> bool {
    OWNER.load(Relaxed) != process::id()
}

pub fn follow_fork_and_exit() {
    extern "C" fn before_fork() {
        host::freeze();
    }
    extern "C" fn in_parent() {
        host::thaw_in_parent();
    }
    extern "C" fn in_child() {
        OWNER.store(process::id(), Relaxed);
        host::thaw_in_child();
    }
    extern "C" fn at_exit() {
        host::shut_down();
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        OWNER.store(process::id(), Relaxed);
        // SAFETY: the handlers take no argument and live as long as this code is loaded.
        unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
            libc::atexit(at_exit);
        }
    });
}

/// Runs `spawn` with signals blocked: a card handles none, so its thread must inherit no handler's
/// work, nor take a signal that the application waits for.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: the sets are plain data, and the second call restores what the first saved.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        result
    }
}

/// Asks for short time slices, with which Linux 6.12 and later let the calling thread preempt a
/// spinning application as soon as it wakes. Older kernels ignore the request.
pub fn prefer_short_slices() {
    // SAFETY: `sched_attr` is plain data, and both calls are given its size.
    unsafe {
        let mut policy: libc::sched_attr = mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut policy, size, 0) == 0 {
            policy.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const policy, 0);
        }
    }
}
