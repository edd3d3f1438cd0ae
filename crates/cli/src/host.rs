//! The choice of device.

use std::{env, fs};

use anyhow::{Context, Result, bail};
use mlx5_direct::transport::Transport;
use mlx5_direct::{Device, ErrorKind, GidIndex, PortInfo, PortNumber, PortState, QueuePairBuilder};

use crate::{output, parse};

pub const SOFT: &str = "soft";
pub const SOFT_TIMES: &str =
    "Times on the soft NIC are this host's CPU cost, not a card's: there is no PCIe and no wire.";

/// An open device.
pub struct Nic {
    pub device: Device,
    /// What `--device` calls it.
    pub name: String,
    pub is_soft: bool,
}

/// Where on a device the queues go.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Placement {
    /// The device's port [default: the first that is active]
    #[arg(long, value_name = "N", value_parser = parse::port)]
    pub port: Option<PortNumber>,
    /// The GID to send from, as `info` lists them [default: RoCE v2 and routable, where there is one]
    #[arg(long, value_name = "N", value_parser = parse::gid_index)]
    pub gid_index: Option<GidIndex>,
}

impl Placement {
    pub fn apply<T: Transport>(self, mut qp: QueuePairBuilder<T>) -> QueuePairBuilder<T> {
        if let Some(port) = self.port {
            qp = qp.port(port);
        }
        if let Some(gid) = self.gid_index {
            qp = qp.gid_index(gid);
        }
        qp
    }
}

/// The entries of a directory under /sys/class.
pub fn sysfs_class(class: &str) -> Vec<String> {
    let entries = fs::read_dir(format!("/sys/class/{class}"));
    let entries = entries.into_iter().flatten().flatten();
    entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .collect()
}

fn soft_nic_is_preloaded() -> bool {
    env::var("LD_PRELOAD").is_ok_and(|libraries| libraries.contains("mlx5_softnic"))
}

/// Whether `wanted` means the embedded soft NIC. It must be decided before the first verbs call.
pub fn means_soft(wanted: Option<&str>) -> bool {
    if let Some(name) = wanted {
        return name.eq_ignore_ascii_case(SOFT);
    }
    let mut nodes = sysfs_class("infiniband_verbs").into_iter();
    let soft = !soft_nic_is_preloaded() && !nodes.any(|node| node.starts_with("uverbs"));
    if soft {
        output::note("note: this host has no RDMA device, so the soft NIC stands in for one");
    }
    soft
}

impl Nic {
    pub fn open(wanted: Option<&str>) -> Result<Self> {
        if means_soft(wanted) {
            if !soft_nic_is_preloaded() {
                mlx5_softnic::install().context("starting the soft NIC")?;
            }
            return Ok(Self {
                device: Device::open_first()?,
                name: SOFT.to_owned(),
                is_soft: true,
            });
        }
        let device = match (wanted, wanted.map_or_else(Device::open_first, Device::open)) {
            (Some(name), Err(error)) if error.kind() == ErrorKind::NoDevice => {
                let mut names = Device::list()?;
                names.push(format!("{SOFT} (the embedded soft NIC)"));
                let names = names.join(", ");
                bail!("no RDMA device is named {name:?}; --device takes: {names}")
            }
            (_, opened) => opened?,
        };
        Ok(Self {
            name: device.name().to_owned(),
            is_soft: soft_nic_is_preloaded(),
            device,
        })
    }

    /// The port that queues at `placement` will use.
    pub fn port(&self, placement: Placement) -> Result<PortInfo> {
        if let Some(number) = placement.port {
            return Ok(self.device.port(number)?);
        }
        let ports = self.device.ports()?.into_iter();
        let best = ports.min_by_key(|port| port.state != PortState::Active);
        best.with_context(|| format!("{} has no port", self.name))
    }

    /// Of a soft NIC: a name that is equal for those that can reach each other.
    pub fn soft_network(&self) -> Option<String> {
        self.is_soft.then(|| {
            let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
            let fabric = env::var_os("MLX5_SOFTNIC_FABRIC").map(fs::canonicalize);
            match fabric.and_then(Result::ok) {
                Some(directory) => format!("{} {}", boot.trim(), directory.display()),
                None => format!("{} {}", boot.trim(), rustix::process::geteuid().as_raw()),
            }
        })
    }

    /// The product name, where the part number is a known one.
    pub fn model(&self) -> String {
        let info = self.device.info();
        let model = match (info.is_mlx5, info.part_id) {
            _ if self.is_soft => "software ConnectX",
            (true, 4113 | 4114) => "Connect-IB",
            (true, 4115 | 4116) => "ConnectX-4",
            (true, 4117 | 4118) => "ConnectX-4 Lx",
            (true, 4119 | 4120) => "ConnectX-5",
            (true, 4121 | 4122) => "ConnectX-5 Ex",
            (true, 4123 | 4124) => "ConnectX-6",
            (true, 4125) => "ConnectX-6 Dx",
            (true, 4126) => "ConnectX virtual function",
            (true, 4127) => "ConnectX-6 Lx",
            (true, 4129) => "ConnectX-7",
            (true, 4131) => "ConnectX-8",
            (true, _) => "mlx5 device",
            (false, _) => "not an mlx5 device",
        };
        let (vendor, part) = (info.vendor_id, info.part_id);
        format!("{model} (vendor {vendor:#x}, part {part})")
    }
}
