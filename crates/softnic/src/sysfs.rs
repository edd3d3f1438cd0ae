//! The part of `/sys` that libibverbs and its users read, as real files.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::{
    Error, Link, abi,
    card::Ports,
    kernel::{PCI_DEVICE, PCI_VENDOR},
    lease::{self, Lease, Turn},
};

/// The major and minor number of every soft uverbs file: those of a host's first.
pub const CHARACTER_DEVICE: (u32, u32) = (231, 192);
const PREFIX: &str = "sysfs-";
const VERBS_CLASS: &str = "class/infiniband_verbs";

pub struct Sysfs(Lease);

impl Sysfs {
    pub fn create() -> Result<Self, Error> {
        let parent = lease::user_directory()?;
        let create = || {
            let turn = Turn::take(&parent)?;
            turn.sweep(PREFIX);
            let mut leases = (0..).filter_map(|n| turn.lease(&format!("{PREFIX}{n}")).transpose());
            let lease = leases.next().expect("the candidates never end")?;
            let version = abi::IB_USER_VERBS_ABI_VERSION.to_string();
            write_files(&lease.path.join(VERBS_CLASS), &[("abi_version", &version)])?;
            fs::create_dir(lease.path.join("class/infiniband"))?;
            Ok(Self(lease))
        };
        create().map_err(Error::directory(&parent))
    }

    pub fn root(&self) -> &Path {
        &self.0.path
    }

    /// Whether a device has this number, perhaps in a forked relative that shares the tree.
    pub fn has(&self, number: u32) -> bool {
        self.pci_function(number).exists()
    }

    pub fn device(&self, number: u32) -> PathBuf {
        self.pci_function(number)
            .join("infiniband")
            .join(device_name(number))
    }

    pub fn add(&self, number: u32, ports: &Ports) -> io::Result<()> {
        let name = device_name(number);
        let function = self.pci_function(number);
        let modalias = format!(
            "pci:v{PCI_VENDOR:08X}d{PCI_DEVICE:08X}sv{PCI_VENDOR:08X}sd00000007bc02sc07i00"
        );
        write_files(
            &function,
            &[
                ("modalias", &modalias),
                ("vendor", &format!("{PCI_VENDOR:#x}")),
                ("device", &format!("{PCI_DEVICE:#x}")),
                ("numa_node", "-1"),
            ],
        )?;

        let device = self.device(number);
        let guid = [48, 32, 16, 0].map(|shift| format!("{:04x}", ports.guid() >> shift & 0xffff));
        write_files(
            &device,
            &[
                ("node_type", "1: CA"),
                ("node_guid", &guid.join(":")),
                ("board_id", "SOFTNIC"),
            ],
        )?;
        symlink("../..", device.join("device"))?;
        for (number, port) in ports.iter() {
            let directory = device.join(format!("ports/{number}"));
            let link = if port.link == Link::Roce {
                "Ethernet"
            } else {
                "InfiniBand"
            };
            write_files(&directory, &[("link_layer", link)])?;
            write_files(&directory.join("hw_counters"), &[("out_of_buffer", "0")])?;
            for (index, pkey) in port.pkeys.iter().enumerate() {
                let entry = (&*index.to_string(), &*format!("{pkey:#06x}"));
                write_files(&directory.join("pkeys"), &[entry])?;
            }
            for index in port.gids.keys().filter(|_| port.link == Link::Roce) {
                write_files(
                    &directory.join("gid_attrs/ndevs"),
                    &[(&index.to_string(), "lo")],
                )?;
            }
        }
        if ports.have_ethernet() {
            fs::create_dir(function.join("net"))?;
            symlink("/sys/class/net/lo", function.join("net/lo"))?;
        }
        symlink(&device, self.root().join("class/infiniband").join(&name))?;

        // libibverbs skips hidden entries, so a thread that lists devices sees all or nothing.
        let hidden = self
            .root()
            .join(VERBS_CLASS)
            .join(format!(".uverbs{number}"));
        let (major, minor) = CHARACTER_DEVICE;
        write_files(
            &hidden,
            &[
                ("ibdev", &name),
                ("dev", &format!("{major}:{minor}")),
                ("abi_version", &abi::MLX5_IB_UVERBS_ABI_VERSION.to_string()),
            ],
        )?;
        symlink(&function, hidden.join("device"))?;
        fs::rename(hidden, self.verbs_entry(number))
    }

    pub fn remove(&self, number: u32) {
        // What cannot be removed now goes with the whole tree.
        let _ = fs::remove_dir_all(self.verbs_entry(number));
        let _ = fs::remove_file(
            self.root()
                .join("class/infiniband")
                .join(device_name(number)),
        );
        let _ = fs::remove_dir_all(self.pci_function(number));
    }

    /// Removes the tree, unless a forked relative still uses it.
    pub fn release(self) {
        let parent = self.root().with_file_name("");
        drop(self);
        if let Ok(turn) = Turn::take(&parent) {
            turn.sweep(PREFIX);
        }
    }

    fn verbs_entry(&self, number: u32) -> PathBuf {
        self.root()
            .join(VERBS_CLASS)
            .join(format!("uverbs{number}"))
    }

    fn pci_function(&self, number: u32) -> PathBuf {
        self.root()
            .join(format!("devices/pci0000:00/{number:04x}:03:00.0"))
    }
}

pub fn device_name(number: u32) -> String {
    format!("mlx5_{number}")
}

/// A count only grows, so it can be overwritten in place and no reader finds the file empty.
pub fn show_out_of_buffer(device: &Path, port: u8, count: u64) {
    let path = device.join(format!("ports/{port}/hw_counters/out_of_buffer"));
    // The file is gone once the device is unplugged.
    if let Ok(mut file) = fs::File::options().write(true).open(path) {
        let _ = io::Write::write_all(&mut file, format!("{count}\n").as_bytes());
    }
}

fn write_files(directory: &Path, files: &[(&str, &str)]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    files
        .iter()
        .try_for_each(|(name, line)| fs::write(directory.join(name), format!("{line}\n")))
}
