//! The hooks, linked into this program: what they leave alone, and when they start.

use std::{
    env,
    ffi::CString,
    fs,
    io::Write,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    thread,
    time::{Duration, Instant},
};

use mlx5_softnic::{Error, SoftDevice};
use rustix::net::{AddressFamily, SocketType, netlink};

use crate::rig::{
    process::{alone, hooked, in_fork},
    *,
};

const DEVICE_FILE: &std::ffi::CStr = c"/dev/infiniband/uverbs0";

/// rustix makes system calls itself, so it tells what the kernel answers.
fn kernel_stat(path: &std::ffi::CStr) -> Result<(u32, u64), Errno> {
    rustix::fs::stat(path).map(|status| (status.st_mode, status.st_ino))
}

fn soft_threads() -> Vec<std::path::PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks
        .map(|task| task.unwrap().path())
        .filter(|task| fs::read_to_string(task.join("comm")).is_ok_and(|n| n == "mlx5-softnic\n"))
        .collect()
}

fn assert_other_things_pass_through() {
    const RDMA_VERBS_IOCTL: libc::Ioctl = 0xc018_1b01;
    let directory = tempfile::tempdir().unwrap();
    let path = CString::new(directory.path().join("file").as_os_str().as_bytes()).unwrap();
    assert_eq!(hooked::open(&path, libc::O_RDONLY, 0), Err(Errno::NOENT));
    assert_eq!(hooked::access(&path), Err(Errno::NOENT));

    let file = hooked::open(&path, libc::O_CREAT | libc::O_RDWR, 0o500).unwrap();
    assert_eq!(kernel_stat(&path).unwrap().0, libc::S_IFREG | 0o500);
    assert_eq!(hooked::stat(&path), kernel_stat(&path));
    assert_eq!(hooked::fstat(file), kernel_stat(&path));
    assert_eq!(hooked::access(&path), Ok(0));
    assert_eq!(hooked::ioctl(file, RDMA_VERBS_IOCTL), Err(Errno::NOTTY));
    assert_eq!(hooked::close(file), Ok(0));
    assert_eq!(hooked::close(-1), Err(Errno::BADF));

    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"abc").unwrap();
    assert_eq!(hooked::ioctl(reader.as_raw_fd(), libc::FIONREAD), Ok(3));
    assert!(hooked::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_ROUTE).is_ok());
    for other in [c"/dev/infiniband/uverbs999", c"/dev/infiniband/rdma_cm"] {
        assert_eq!(hooked::stat(other), kernel_stat(other));
    }
    assert!(env::var_os("MLX5_SOFTNIC_FABRIC").is_some());
}

#[test]
fn linked_hooks_do_nothing_before_install() {
    alone("hooks::linked_hooks_do_nothing_before_install", &[], || {
        assert_other_things_pass_through();
        assert_eq!(env::var_os("SYSFS_PATH"), None);
        assert_eq!(hooked::stat(DEVICE_FILE), kernel_stat(DEVICE_FILE));
        assert_eq!(
            hooked::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_RDMA).err(),
            rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::RDMA)).err()
        );
        let real = fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count);
        assert!(devices().len() <= real);
        assert!(soft_threads().is_empty());

        // libibverbs has now settled on the real sysfs.
        assert!(matches!(mlx5_softnic::install(), Err(Error::TooLate(_))));
        assert_eq!(env::var_os("SYSFS_PATH"), None);
    });
}

#[test]
fn after_install_only_the_device_is_faked() {
    alone("hooks::after_install_only_the_device_is_faked", &[], || {
        mlx5_softnic::install().unwrap();
        mlx5_softnic::install().unwrap();
        let names: Vec<_> = devices().into_iter().map(|entry| entry.0).collect();
        assert_eq!(names, ["mlx5_0"]);
        let (mode, _) = hooked::stat(DEVICE_FILE).unwrap();
        assert_eq!(mode & libc::S_IFMT, libc::S_IFCHR);
        assert_other_things_pass_through();
    });
}

#[test]
fn the_thread_sleeps_when_idle() {
    alone("hooks::the_thread_sleeps_when_idle", &[], || {
        let fabric = tempfile::tempdir().unwrap();
        let host = Host::new(SoftDevice::builder().fabric(fabric.path()));
        let (a, b) = (End::new(&host, IBV_QPT_RC), End::new(&host, IBV_QPT_RC));
        a.connect(&host, b);
        b.connect(&host, a);
        let task = eventually(|| soft_threads().pop());
        let sleeps = || {
            let status = fs::read_to_string(task.join("status")).unwrap();
            let mut lines = status.lines();
            let count = lines.find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            count.unwrap().trim().parse::<u128>().unwrap()
        };
        // A thread that spins never gives way, and one that naps briefly does so far more often.
        thread::sleep(Duration::from_millis(50));
        let (start, before) = (Instant::now(), sleeps());
        eventually(|| (sleeps() > before + 50).then_some(()));
        let count = sleeps() - before;
        assert!(count <= 2 * start.elapsed().as_millis(), "{count} naps");

        a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 8));
        assert_eq!(eventually(|| a.cq.statuses().pop()), IBV_WC_SUCCESS);
    });
}

#[test]
fn a_forked_child_can_use_the_context_and_leaves_the_parent_working() {
    let name = "hooks::a_forked_child_can_use_the_context_and_leaves_the_parent_working";
    alone(name, &[], || {
        let fabric = tempfile::tempdir().unwrap();
        let host = Host::new(SoftDevice::builder().fabric(fabric.path()));
        let exchange = || {
            let (a, b) = (End::new(&host, IBV_QPT_RC), End::new(&host, IBV_QPT_RC));
            a.connect(&host, b);
            b.connect(&host, a);
            a.memory.buffer.write(0, b"forked");
            a.qp.post(a.request(IBV_WR_RDMA_WRITE, b, 6));
            eventually(|| a.cq.statuses().pop()) == IBV_WC_SUCCESS
                && b.memory.buffer.read(0, 6) == b"forked"
        };
        assert!(in_fork(exchange));
        assert!(exchange());
    });
}
