//! A device for one test to configure, step and inspect.

use std::{fmt, path::PathBuf, sync::Arc};

use crate::{
    Error, Faults, Link, LiveObjects, PortConfig, ReplayStatus, Violation, config::DeviceConfig,
    device::Device, faults::Injector, host, ids::Qpn, sysfs,
};

/// Describes a [`SoftDevice`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SoftDeviceBuilder {
    config: DeviceConfig,
}

impl SoftDeviceBuilder {
    /// Adds a port. Without this call the device has one InfiniBand port.
    pub fn port(mut self, port: PortConfig) -> Self {
        self.config.ports.push(port);
        self
    }

    /// Gives the device no thread: it works only in [`SoftDevice::step`].
    pub fn stepped(mut self) -> Self {
        self.config.stepped = true;
        self
    }

    /// Models a host without write combining: every QP has `bf.size == 0`.
    ///
    /// As on such a host, the QPs of a context share one register. `ibv_alloc_td` fails with
    /// `EOPNOTSUPP` in rdma-core 44, and gives that same register in 65.
    pub fn without_blueflame(mut self) -> Self {
        self.config.without_blueflame = true;
        self
    }

    /// Gives the number of the last QP destroyed to the next one created.
    pub fn reuse_qp_numbers(mut self) -> Self {
        self.config.reuse_qp_numbers = true;
        self
    }

    /// Joins the devices, of any process, that name the same directory.
    ///
    /// Without this call the device is alone on its network, and opens no socket.
    pub fn fabric(mut self, directory: impl Into<PathBuf>) -> Self {
        self.config.fabric = Some(directory.into());
        self
    }

    /// Makes raw-packet QPs and flows need `CAP_NET_RAW` in the calling thread, as Linux does.
    pub fn require_net_raw(mut self) -> Self {
        self.config.requires_net_raw = true;
        self
    }

    /// Plays a pcap or pcapng file into the first Ethernet port, as fast as it is taken.
    ///
    /// It starts once a queue has a flow and a posted receive, and waits for buffers, so that no
    /// frame is lost. Attach every flow before posting.
    pub fn replay(mut self, file: impl Into<PathBuf>) -> Self {
        self.config.replay = Some(file.into());
        self
    }

    /// Plugs the device, and hides the host's real ones. It does not plug `mlx5_0`.
    ///
    /// # Errors
    ///
    /// A port is described wrongly or has an address that is taken on the fabric, a directory or
    /// a capture file cannot be used, a limit of the process is too low, or libibverbs was called
    /// before the first soft device was plugged.
    pub fn plug(mut self) -> Result<SoftDevice, Error> {
        if self.config.ports.is_empty() {
            self.config.ports.push(PortConfig::new(Link::InfiniBand));
        }
        host::activate()?;
        let device = host::plug(self.config)?;
        Ok(SoftDevice {
            name: sysfs::device_name(device.number),
            device,
        })
    }
}

/// One more device, so that the tests of one process can each have their own.
///
/// Dropping it unplugs it: open contexts get `IBV_EVENT_DEVICE_FATAL` and no more traffic, and
/// their objects can still be destroyed.
///
/// A `qpn` is a QP's number as verbs gives it. For one that names no QP of this device, a method
/// does nothing and returns nothing.
pub struct SoftDevice {
    name: String,
    device: Arc<Device>,
}

impl SoftDevice {
    /// Starts describing a device.
    pub fn builder() -> SoftDeviceBuilder {
        SoftDeviceBuilder::default()
    }

    /// The name under which libibverbs lists it: `mlx5_N`, unique in the process.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Does all the work that can be done now, on the calling thread.
    ///
    /// Returns how many WQEs, packets and retries it dealt with, and zero if nothing advanced.
    /// On a stepped device without a fabric, time passes by steps: each one ends every wait for a
    /// retry. A retry that may be repeated without limit does not count as advancing.
    pub fn step(&self) -> usize {
        self.device.step()
    }

    /// Counts the objects that exist now.
    pub fn live_objects(&self) -> LiveObjects {
        self.device.lock().live_objects()
    }

    /// How many destroy commands named an object that was in use or did not exist.
    pub fn refused_destroys(&self) -> usize {
        self.device.lock().refused_destroys
    }

    /// Makes the next command that destroys or deregisters an object fail with `EIO`.
    pub fn fail_next_destroy(&self) {
        self.device.lock().fail_next_destroy = true;
    }

    /// While on, keeps a copy of every WQE that the device consumes, and every frame that it sends.
    pub fn set_recording(&self, on: bool) {
        self.device.lock().card.shared.recorder.on = on;
    }

    /// Takes the recorded send WQEs of a QP: `ds * 16` bytes each, unwrapped.
    pub fn take_send_wqes(&self, qpn: u32) -> Vec<Vec<u8>> {
        self.device
            .lock()
            .card
            .shared
            .recorder
            .sends
            .remove(&Qpn(qpn))
            .unwrap_or_default()
    }

    /// Takes the recorded receive WQEs of a QP, those from an SRQ too: a whole stride each.
    pub fn take_receive_wqes(&self, qpn: u32) -> Vec<Vec<u8>> {
        self.device
            .lock()
            .card
            .shared
            .recorder
            .receives
            .remove(&Qpn(qpn))
            .unwrap_or_default()
    }

    /// The receive and send counters in a QP's doorbell record, in host order.
    pub fn doorbell_record(&self, qpn: u32) -> Option<[u32; 2]> {
        let kernel = self.device.lock();
        let record = kernel.card.qps.get(&Qpn(qpn))?.record.as_ref()?;
        Some([record.record(0), record.record(1)])
    }

    /// The 4096 bytes of a QP's UAR page as they stand. Its registers start at 0x800.
    pub fn uar_page(&self, qpn: u32) -> Option<Vec<u8>> {
        Some(
            self.device
                .lock()
                .card
                .qps
                .get(&Qpn(qpn))?
                .uar
                .as_ref()?
                .to_vec(),
        )
    }

    /// Zeroes a QP's UAR page, as if the doorbells written to it had been dropped.
    ///
    /// They are not reported as missing.
    pub fn clear_uar_page(&self, qpn: u32) {
        self.device.lock().card.clear_uar_page(Qpn(qpn));
    }

    /// While on, holds back a QP's receive completions; turning it off delivers them in order.
    ///
    /// This is what a long message does on a card: other QPs of the same SRQ take later WQEs and
    /// complete them first. A QP that fails, is reset or is destroyed delivers what it held.
    pub fn hold_receive_completions(&self, qpn: u32, on: bool) {
        self.device
            .lock()
            .card
            .hold_receive_completions(Qpn(qpn), on);
    }

    /// Takes the reports of broken rules, oldest first. Correct use gives none.
    ///
    /// Call it while no thread is between a post's doorbell record and its UAR write: a doorbell
    /// that is still missing now is reported.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.device.lock().card.take_violations()
    }

    /// Replaces the faults to inject. `Faults::default()` ends them.
    pub fn set_faults(&self, faults: Faults) {
        self.device.lock().card.shared.faults = Injector::new(faults);
    }

    /// Makes a frame arrive from the wire, as it is. Its completions are there on return.
    ///
    /// # Panics
    ///
    /// If the device has no such Ethernet port. Ports count from 1.
    pub fn inject_frame(&self, port: u8, frame: &[u8]) {
        let exists = self.device.lock().inject_frame(port, frame);
        assert!(exists, "{} has no Ethernet port {port}", self.name);
    }

    /// Takes the frames that left the device while it [recorded](Self::set_recording), as they
    /// were on the wire: padded, and with the checksums that were asked for.
    pub fn take_sent_frames(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.device.lock().card.shared.recorder.frames)
    }

    /// How far the [replay](SoftDeviceBuilder::replay) has come, if there is one.
    pub fn replay_status(&self) -> Option<ReplayStatus> {
        self.device.lock().card.replay_status()
    }

    /// Brings a port up or down, and raises `IBV_EVENT_PORT_ACTIVE` or `IBV_EVENT_PORT_ERR`.
    ///
    /// # Panics
    ///
    /// If the device has no such port. Ports count from 1.
    pub fn set_port_up(&self, port: u8, up: bool) {
        let exists = self.device.lock().set_port_up(port, up);
        assert!(exists, "{} has no port {port}", self.name);
    }
}

impl fmt::Debug for SoftDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SoftDevice")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl Drop for SoftDevice {
    fn drop(&mut self) {
        host::unplug(&self.device);
    }
}
