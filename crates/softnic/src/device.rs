//! One device: the lock around it, and the thread that plays its card.

use std::{
    num::NonZero,
    ops::{Deref, DerefMut},
    os::fd::OwnedFd,
    process,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    thread::set_current_timer_slack,
};

use crate::{
    Error,
    config::DeviceConfig,
    hooks::process::{prefer_short_slices, without_signals},
    ids::Inode,
    kernel::{Call, Kernel},
};

/// A doorbell raises no interrupt here, so the thread naps, for longer the longer it is idle.
const SHORTEST_NAP: Duration = Duration::from_micros(15);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Shared by whoever holds a device's lock, and exclusive during a fork.
static RUNNING: RwLock<()> = RwLock::new(());

pub type Pause = RwLockWriteGuard<'static, ()>;

pub fn pause_all() -> Pause {
    RUNNING.write().unwrap_or_else(PoisonError::into_inner)
}

pub struct Device {
    pub number: u32,
    config: DeviceConfig,
    maker: u32,
    kernel: Mutex<Kernel>,
    /// Callers who want the lock, which the busy thread would otherwise keep to itself.
    waiting: AtomicUsize,
    /// Only locked together with `kernel`.
    thread: Mutex<Option<Thread>>,
    stopped: AtomicBool,
    /// Set in a forked child until it uses the device, and so needs a card of its own.
    dormant: AtomicBool,
}

pub struct Locked<'a> {
    kernel: MutexGuard<'a, Kernel>,
    _running: RwLockReadGuard<'static, ()>,
}

impl Deref for Locked<'_> {
    type Target = Kernel;
    fn deref(&self) -> &Kernel {
        &self.kernel
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Kernel {
        &mut self.kernel
    }
}

impl Device {
    pub fn start(number: u32, config: DeviceConfig) -> Result<Arc<Self>, Error> {
        let device = Arc::new(Self {
            number,
            maker: process::id(),
            kernel: Mutex::new(Kernel::new(&config)?),
            config,
            waiting: AtomicUsize::new(0),
            thread: Mutex::new(None),
            stopped: AtomicBool::new(false),
            dormant: AtomicBool::new(false),
        });
        device.spawn(&device.lock())?;
        Ok(device)
    }

    pub fn is_stepped(&self) -> bool {
        self.config.stepped
    }

    pub fn is_inherited(&self) -> bool {
        self.maker != process::id()
    }

    pub fn lock(&self) -> Locked<'_> {
        self.waiting.fetch_add(1, Relaxed);
        let running = RUNNING.read().unwrap_or_else(PoisonError::into_inner);
        let kernel = self.kernel.lock().unwrap_or_else(PoisonError::into_inner);
        self.waiting.fetch_sub(1, Relaxed);
        Locked {
            kernel,
            _running: running,
        }
    }

    pub fn step(&self) -> usize {
        let mut kernel = self.lock();
        if self.stopped.load(Relaxed) {
            0
        } else {
            kernel.step()
        }
    }

    pub fn open(self: &Arc<Self>) -> Result<(OwnedFd, Inode), Errno> {
        let mut kernel = self.lock_awake()?;
        self.unpark(&kernel);
        kernel.open()
    }

    /// Runs a command, and returns the completion channel that it made, if any.
    pub fn ioctl(self: &Arc<Self>, call: &Call) -> Result<Option<Inode>, Errno> {
        self.lock_awake()?.ioctl(call)
    }

    pub fn stop(&self) {
        let mut kernel = self.lock();
        self.stopped.store(true, Relaxed);
        kernel.unplug();
        self.unpark(&kernel);
    }

    /// In a forked child: the thread is gone, and the sockets and queues are the parent's.
    pub fn disown(&self) {
        self.waiting.store(0, Relaxed);
        self.dormant.store(true, Relaxed);
        let mut kernel = self.lock();
        *self.thread(&kernel) = None;
        kernel.disown();
    }

    fn lock_awake(self: &Arc<Self>) -> Result<Locked<'_>, Errno> {
        let mut kernel = self.lock();
        if self.dormant.load(Relaxed) && !self.stopped.load(Relaxed) {
            kernel
                .rejoin(&self.config)
                .and_then(|()| self.spawn(&kernel))
                .map_err(|error| {
                    crate::error::print(&error);
                    Errno::IO
                })?;
            self.dormant.store(false, Relaxed);
        }
        Ok(kernel)
    }

    fn thread(&self, _proof: &Locked<'_>) -> MutexGuard<'_, Option<Thread>> {
        self.thread.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn unpark(&self, kernel: &Locked<'_>) {
        if let Some(thread) = &*self.thread(kernel) {
            thread.unpark();
        }
    }

    fn spawn(self: &Arc<Self>, kernel: &Locked<'_>) -> Result<(), Error> {
        if !self.config.stepped {
            let (device, traffic) = (self.clone(), kernel.traffic());
            let builder = thread::Builder::new().name("mlx5-softnic".into());
            let spawned = without_signals(|| builder.spawn(move || device.run(traffic)));
            *self.thread(kernel) = Some(spawned.map_err(Error::System)?.thread().clone());
        }
        Ok(())
    }

    /// `traffic` becomes readable when the fabric has something for this device.
    fn run(&self, traffic: Option<Arc<OwnedFd>>) {
        prefer_short_slices();
        // The default slack of 50 µs would triple the shortest nap.
        let _ = set_current_timer_slack(NonZero::new(1000));
        let mut last_busy = Instant::now();
        loop {
            let (busy, in_use) = {
                let mut kernel = self.lock();
                if self.stopped.load(Relaxed) {
                    return;
                }
                (kernel.pass(), kernel.is_open())
            };
            if busy {
                last_busy = Instant::now();
                if self.waiting.load(Relaxed) == 0 {
                    continue;
                }
            }
            let nap = (last_busy.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
            match &traffic {
                // Even an unused device must answer, or a sender would wait for it for ever.
                Some(traffic) if !busy => {
                    let nap = if in_use { nap } else { 20 * LONGEST_NAP };
                    let limit = Timespec::try_from(nap).unwrap_or_default();
                    let _ = poll(&mut [PollFd::new(traffic, PollFlags::IN)], Some(&limit));
                }
                None if !in_use => thread::park(),
                _ => thread::sleep(nap),
            }
        }
    }
}
