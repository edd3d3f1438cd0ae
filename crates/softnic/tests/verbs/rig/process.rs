//! Tests of what a whole process shares: hooks, limits and capabilities.

use std::{
    env,
    ffi::CStr,
    io,
    os::fd::{FromRawFd, OwnedFd},
    process::{Command, Output},
};

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::Errno;

const MARK: &str = "SOFTNIC_TEST_CHILD";

pub fn is_child() -> bool {
    env::var_os(MARK).is_some()
}

/// Runs the test `name` again, in a process of its own with a fabric of its own.
pub fn rerun(name: &str, variables: &[(&str, &str)]) -> Output {
    let fabric = tempfile::tempdir().unwrap();
    Command::new(env::current_exe().unwrap())
        .args(["--exact", name, "--nocapture"])
        .env(MARK, "1")
        .env_remove("MLX5_SOFTNIC_MEMLOCK")
        .env("MLX5_SOFTNIC_FABRIC", fabric.path())
        .envs(variables.iter().copied())
        .output()
        .unwrap()
}

/// Runs `body`, which is all of the test `name`, in a process of its own.
pub fn alone(name: &str, variables: &[(&str, &str)], body: impl FnOnce()) {
    if is_child() {
        return body();
    }
    let output = rerun(name, variables);
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && out.contains(" 1 passed"),
        "{out}{errors}"
    );
}

/// Gives up a capability on this thread, and returns whether the thread had it.
pub fn give_up(capability: CapabilitySet) -> bool {
    let mut sets = capabilities(None).unwrap();
    let had = sets.effective.contains(capability);
    sets.effective.remove(capability);
    set_capabilities(None, sets).unwrap();
    had
}

fn checked(result: i32) -> Result<i32, Errno> {
    match result {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap()),
        result => Ok(result),
    }
}

/// The functions that the soft NIC hooks, called as any C code would.
pub mod hooked {
    use super::*;

    pub fn open(path: &CStr, flags: i32, mode: u32) -> Result<i32, Errno> {
        checked(unsafe { libc::open(path.as_ptr(), flags, mode) })
    }

    pub fn close(descriptor: i32) -> Result<i32, Errno> {
        checked(unsafe { libc::close(descriptor) })
    }

    pub fn access(path: &CStr) -> Result<i32, Errno> {
        checked(unsafe { libc::access(path.as_ptr(), libc::F_OK) })
    }

    /// The mode and the inode.
    pub fn stat(path: &CStr) -> Result<(u32, u64), Errno> {
        let mut status = unsafe { std::mem::zeroed() };
        checked(unsafe { libc::stat(path.as_ptr(), &mut status) })?;
        Ok((status.st_mode, status.st_ino))
    }

    pub fn fstat(descriptor: i32) -> Result<(u32, u64), Errno> {
        let mut status = unsafe { std::mem::zeroed() };
        checked(unsafe { libc::fstat(descriptor, &mut status) })?;
        Ok((status.st_mode, status.st_ino))
    }

    /// Returns the integer that the request writes.
    pub fn ioctl(descriptor: i32, request: libc::Ioctl) -> Result<i32, Errno> {
        let mut argument = [0i32; 64];
        checked(unsafe { libc::ioctl(descriptor, request, argument.as_mut_ptr()) })?;
        Ok(argument[0])
    }

    pub fn socket(domain: i32, kind: i32, protocol: i32) -> Result<OwnedFd, Errno> {
        checked(unsafe { libc::socket(domain, kind, protocol) })
            .map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
    }
}

/// Runs `body` in a forked child, and returns whether it gave true.
pub fn in_fork(body: impl FnOnce() -> bool) -> bool {
    match checked(unsafe { libc::fork() }).unwrap() {
        0 => {
            let passed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            unsafe { libc::_exit((!passed.unwrap_or(false)).into()) }
        }
        child => {
            let mut status = -1;
            checked(unsafe { libc::waitpid(child, &mut status, 0) }).unwrap();
            status == 0
        }
    }
}
