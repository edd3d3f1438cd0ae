//! The public face of an open device.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::context::{self, Context};
use super::{Clock, DeviceInfo, Event, GidEntry, PortInfo, PortState, ProtectionDomain};
use crate::error::Result;
use crate::work::{PKey, PortNumber};

/// An open RDMA device with a default protection domain. Clones share both.
#[derive(Clone)]
pub struct Device {
    domain: ProtectionDomain,
}

impl Device {
    /// The names of the host's RDMA devices.
    pub fn list() -> Result<Vec<String>> {
        context::device_names()
    }

    /// Opens the device called `name`, such as `mlx5_0`.
    pub fn open(name: &str) -> Result<Self> {
        Self::over(Context::open(name.trim())?)
    }

    pub(crate) fn over(context: Context) -> Result<Self> {
        Ok(Self {
            domain: ProtectionDomain::on(Arc::new(context))?,
        })
    }

    /// Opens the first device that has an active port, or else the first that opens.
    pub fn open_first() -> Result<Self> {
        let mut best: Result<Self> = Err(context::no_device_error());
        for name in Self::list()? {
            match Self::open(&name) {
                Ok(device) if device.has_active_port() => return Ok(device),
                opened if best.is_err() => best = opened,
                _ => {}
            }
        }
        best
    }

    fn has_active_port(&self) -> bool {
        self.ports()
            .is_ok_and(|ports| ports.iter().any(|port| port.state == PortState::Active))
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.domain.context()
    }

    /// The kernel's name for the device.
    pub fn name(&self) -> &str {
        self.context().name()
    }

    /// Its identity, limits and features.
    pub fn info(&self) -> &DeviceInfo {
        &self.context().info
    }

    /// The present state of one port.
    pub fn port(&self, port: PortNumber) -> Result<PortInfo> {
        self.context().port(port)
    }

    /// The present state of every port.
    pub fn ports(&self) -> Result<Vec<PortInfo>> {
        self.context().ports()
    }

    /// The entries of a port's GID table that are in use.
    pub fn gids(&self, port: PortNumber) -> Result<Vec<GidEntry>> {
        Ok(self.context().gids(&self.port(port)?))
    }

    /// The GID that a queue pair on this port takes unless told otherwise.
    ///
    /// RoCE v2 comes before v1, a routable address before a link-local one, and IPv4 before IPv6.
    pub fn default_gid(&self, port: PortNumber) -> Result<GidEntry> {
        self.context().choose_gid(&self.port(port)?, None)
    }

    /// A port's partition keys, in the order of their indices.
    pub fn pkeys(&self, port: PortNumber) -> Result<Vec<PKey>> {
        self.context().pkeys(&self.port(port)?)
    }

    /// The clock that stamps this device's completions.
    pub fn clock(&self) -> Result<Clock> {
        Clock::new(self.context().clone())
    }

    /// The next asynchronous event, already acknowledged, or `None` once `timeout` has passed.
    ///
    /// The device keeps the latest 65,536 events that nobody has taken.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        self.context().next_event(timeout)
    }

    /// A descriptor that is readable while [`next_event`](Self::next_event) has something to give.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.context().events.as_fd()
    }
}

impl AsRef<ProtectionDomain> for Device {
    fn as_ref(&self) -> &ProtectionDomain {
        &self.domain
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
