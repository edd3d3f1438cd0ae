//! The process's soft devices, and the files that are open on them.
//!
//! The host's lock is taken before a device's, never while one is held.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    ffi::{CString, OsStr},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use rustix::io::Errno;

use crate::{
    Error,
    config::DeviceConfig,
    device::{self, Device, Pause},
    environment,
    hooks::{self, process},
    ids::Inode,
    kernel::{self, Call},
    memlock,
    sysfs::Sysfs,
};

const DEFAULT_DEVICE: u32 = 0;

struct Host {
    sysfs: Option<Sysfs>,
    plugged: BTreeMap<u32, Arc<Device>>,
    /// Contexts and completion channels. They keep an unplugged device alive.
    files: BTreeMap<Inode, Arc<Device>>,
    last_number: u32,
}

static HOST: Mutex<Host> = Mutex::new(Host {
    sysfs: None,
    plugged: BTreeMap::new(),
    files: BTreeMap::new(),
    last_number: DEFAULT_DEVICE,
});

fn host() -> MutexGuard<'static, Host> {
    HOST.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Host {
    /// Turns the hooks on. `check` says whether libibverbs may have been used already.
    fn activate(&mut self, check: bool) -> Result<(), Error> {
        if self.sysfs.is_some() {
            return Ok(());
        }
        memlock::enforce(environment::counts_memlock()?);
        kernel::check_file_size_limit().map_err(Error::System)?;
        let sysfs = Sysfs::create()?;
        let root = CString::new(sysfs.root().as_os_str().as_bytes()).expect("paths hold no NUL");
        let root = &*Box::leak(root.into_boxed_c_str());
        hooks::turn_on(root);
        let used = check.then(process::libibverbs_sysfs_path).flatten();
        if let Some(used) = used.filter(|&used| used != root) {
            hooks::turn_off();
            sysfs.release();
            return Err(Error::TooLate(OsStr::from_bytes(used.to_bytes()).into()));
        }
        self.sysfs = Some(sysfs);
        Ok(())
    }

    fn plug(&mut self, number: u32, mut config: DeviceConfig) -> Result<Arc<Device>, Error> {
        config.check()?;
        let exiting = || Error::System(std::io::Error::other("the process is exiting"));
        let sysfs = self.sysfs.as_ref().ok_or_else(exiting)?;
        config.sysfs = sysfs.device(number);
        let device = Device::start(number, config)?;
        // A forked relative may have described the default device already.
        let added = if sysfs.has(number) {
            Ok(())
        } else {
            sysfs.add(number, device.lock().ports())
        };
        if let Err(cause) = added {
            sysfs.remove(number);
            device.stop();
            return Err(Error::Directory {
                path: sysfs.root().into(),
                cause,
            });
        }
        self.plugged.insert(number, device.clone());
        Ok(device)
    }

    fn plug_next(&mut self, config: DeviceConfig) -> Result<Arc<Device>, Error> {
        self.last_number += 1;
        while self
            .sysfs
            .as_ref()
            .is_some_and(|sysfs| sysfs.has(self.last_number))
        {
            self.last_number += 1;
        }
        self.plug(self.last_number, config)
    }

    fn devices(&self) -> Vec<Arc<Device>> {
        let all = self.plugged.values().chain(self.files.values());
        let unique: BTreeMap<_, _> = all.map(|device| (device.number, device.clone())).collect();
        unique.into_values().collect()
    }
}

pub fn activate() -> Result<(), Error> {
    process::follow_fork_and_exit();
    host().activate(true)
}

pub fn plug_default() -> Result<(), Error> {
    let mut host = host();
    if !host.plugged.contains_key(&DEFAULT_DEVICE) {
        let (mut config, count) = (environment::device()?, environment::device_count()?);
        host.plug(DEFAULT_DEVICE, config.clone())?;
        config.replay = None;
        for _ in 1..count {
            host.plug_next(config.clone())?;
        }
    }
    Ok(())
}

/// Starts under `LD_PRELOAD`, where nobody can be handed an error: the program finds no device.
pub fn start_preloaded() {
    process::follow_fork_and_exit();
    let activated = host().activate(false);
    if activated.is_err() {
        // Otherwise a program that was meant for the soft NIC would run on the host's card.
        hooks::turn_on(c"/dev/null");
    }
    if let Err(error) = activated.and_then(|()| plug_default()) {
        crate::error::print(&error);
    }
}

pub fn plug(config: DeviceConfig) -> Result<Arc<Device>, Error> {
    host().plug_next(config)
}

pub fn unplug(device: &Device) {
    let mut host = host();
    host.plugged.remove(&device.number);
    if let Some(sysfs) = host.sysfs.as_ref().filter(|_| !device.is_inherited()) {
        sysfs.remove(device.number);
    }
    device.stop();
    device.lock().announce_removal();
}

pub fn has_device(number: u32) -> bool {
    host().plugged.contains_key(&number)
}

pub fn default_device() -> Option<Arc<Device>> {
    host().plugged.get(&DEFAULT_DEVICE).cloned()
}

pub fn stepped_devices() -> Vec<Arc<Device>> {
    host()
        .plugged
        .values()
        .filter(|device| device.is_stepped())
        .cloned()
        .collect()
}

pub fn open(number: u32) -> Result<OwnedFd, Errno> {
    let device = host().plugged.get(&number).cloned().ok_or(Errno::NOENT)?;
    let (descriptor, file) = device.open()?;
    host().files.insert(file, device);
    Ok(descriptor)
}

pub fn close(file: Inode) {
    let device = host().files.remove(&file);
    if let Some(device) = device {
        device.lock().close(file);
    }
}

pub fn ioctl(call: &Call) -> Result<(), Errno> {
    // A duplicate of a descriptor that has been closed, or one from another process.
    let device = host()
        .files
        .get(&call.context)
        .cloned()
        .ok_or(Errno::OPNOTSUPP)?;
    if let Some(channel) = device.ioctl(call)? {
        host().files.insert(channel, device);
    }
    Ok(())
}

thread_local! {
    /// Held across a fork, so that the child inherits no half-made change.
    static FROZEN: RefCell<Option<(MutexGuard<'static, Host>, Pause)>> = const { RefCell::new(None) };
}

pub fn freeze() {
    FROZEN.set(Some((host(), device::pause_all())));
}

pub fn thaw_in_parent() {
    FROZEN.take();
}

pub fn thaw_in_child() {
    if let Some((host, pause)) = FROZEN.take() {
        drop(pause);
        host.devices().iter().for_each(|device| device.disown());
    }
}

pub fn shut_down() {
    let mut host = host();
    host.plugged.values().for_each(|device| device.stop());
    if let Some(sysfs) = host.sysfs.take() {
        sysfs.release();
    }
}
