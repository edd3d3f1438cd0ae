//! From the name or address of a network interface to the RDMA device and port behind it.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs, io};

use super::{MacAddress, ReceiverBuilder};
use crate::transport::Ethernet;
use crate::{
    CompletionQueue, Device, Error, ErrorKind, LinkLayer, PortNumber, ProtectionDomain,
    QueuePairBuilder, Result, Worker,
};

const INTERFACES: &str = "/sys/class/net";
/// The Ethernet header with two VLAN tags.
const LONGEST_HEADER: usize = 22;
const LONGEST_MTU: usize = 9_978;

/// An Ethernet port of an RDMA device, with the kernel's interface on it as it was when opened.
#[derive(Clone)]
pub struct Interface {
    device: Device,
    port: PortNumber,
    name: String,
    index: u32,
    mac: MacAddress,
    mtu: usize,
    ipv4: Option<Ipv4Addr>,
}

fn read_value<T: FromStr>(file: &Path) -> Result<T> {
    let failed = |cause: io::Error| Error::os(format_args!("reading {}", file.display()), cause);
    let text = fs::read_to_string(file).map_err(failed)?;
    text.trim()
        .parse()
        .map_err(|_| failed(io::ErrorKind::InvalidData.into()))
}

fn names_in(directory: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

fn addresses() -> Result<Vec<if_addrs::Interface>> {
    if_addrs::get_if_addrs().map_err(|cause| Error::os("getifaddrs", cause))
}

/// An address's label, such as `eth0:1`, begins with its interface.
fn owner(address: &if_addrs::Interface) -> &str {
    address.name.split(':').next().unwrap_or_default()
}

/// Whether `upper` is `lower`, or a VLAN or bond above it.
fn rests_on(upper: &str, lower: &str) -> bool {
    let mut links = names_in(&Path::new(INTERFACES).join(upper));
    upper == lower
        || links.any(|link| {
            link.strip_prefix("lower_")
                .is_some_and(|next| rests_on(next, lower))
        })
}

fn port_directory(device: &Device, port: PortNumber) -> PathBuf {
    device.context().sysfs_path().join(format!("ports/{port}"))
}

fn interface_of(device: &Device, port: PortNumber) -> Result<String> {
    // The GID table names a bond, but is empty where RoCE is turned off.
    read_value(&port_directory(device, port).join("gid_attrs/ndevs/0")).or_else(|_: Error| {
        let net = device.context().sysfs_path().join("device/net");
        let is_ours = |name: &String| {
            read_value(&net.join(name).join("dev_port")).ok() == Some(port.get() - 1)
        };
        names_in(&net).find(is_ours).ok_or_else(|| {
            let message = format!(
                "{} port {port} has no network interface in this namespace",
                device.name()
            );
            Error::new(ErrorKind::NoDevice, message)
        })
    })
}

impl Interface {
    /// Opens an interface by its name (`eth0`), by one of its IP addresses, or by its RDMA device
    /// (`mlx5_0`, or with a port `mlx5_0:2`). A VLAN or a bond stands for the port under it.
    ///
    /// If there is no such interface on an RDMA device, the error lists those that would do.
    pub fn open(name_or_address: &str) -> Result<Self> {
        let (wanted, devices) = (name_or_address.trim(), Device::list()?);
        if let Ok(address) = IpAddr::from_str(wanted) {
            let found = addresses()?.into_iter().find(|known| known.ip() == address);
            let message = format!("no interface of this host has the address {address}");
            return Self::named(
                owner(&found.ok_or(Error::new(ErrorKind::NoDevice, message))?),
                &devices,
            );
        }
        let (device, port) = wanted
            .split_once(':')
            .map_or((wanted, None), |(device, port)| (device, Some(port)));
        if !devices.iter().any(|known| known == device) {
            return Self::named(wanted, &devices);
        }
        let device = Device::open(device)?;
        let port = match port.map(u8::from_str) {
            Some(Ok(number)) => PortNumber::new(number),
            Some(Err(_)) => {
                return Err(Error::invalid(format!(
                    "{wanted:?} does not end in a port's number"
                )));
            }
            None => {
                let mut ethernet = device
                    .ports()?
                    .into_iter()
                    .filter(|port| port.link_layer == LinkLayer::Ethernet);
                ethernet
                    .next()
                    .map_or(PortNumber::new(1), |port| port.number)
            }
        };
        Self::on_port(&device, port)
    }

    /// The interface on a port of a device that is already open.
    pub fn on_port(device: &Device, port: PortNumber) -> Result<Self> {
        device.context().check_ethernet(&device.port(port)?)?;
        Self::describe(device.clone(), port, interface_of(device, port)?)
    }

    fn named(name: &str, devices: &[String]) -> Result<Self> {
        let mut usable: Vec<String> = Vec::new();
        let mut refusal: Option<Error> = None;
        let exists = names_in(Path::new(INTERFACES)).any(|known| known == name);
        for device in devices {
            // One device that this user may not open should not hide the others.
            let Ok(device) = Device::open(device).map_err(|error| refusal = Some(error)) else {
                continue;
            };
            for port in device.ports()? {
                let Ok(own) = interface_of(&device, port.number) else {
                    continue;
                };
                if exists && rests_on(name, &own) {
                    device.context().check_ethernet(&port)?;
                    return Self::describe(device, port.number, name.to_owned());
                } else if port.link_layer == LinkLayer::Ethernet {
                    usable.push(format!("{own} ({})", device.name()));
                }
            }
        }
        let problem = match exists {
            true => format!("the interface {name} is not on an RDMA device"),
            false => format!("no interface or RDMA device is named {name:?}"),
        };
        let hint = match (
            usable.is_empty(),
            refusal.or_else(|| Device::open_first().err()),
        ) {
            (false, _) => format!("raw Ethernet can use {}", usable.join(", ")),
            (true, Some(error)) => error.to_string(),
            (true, None) => "this host's RDMA devices have no Ethernet port".to_owned(),
        };
        Err(Error::new(
            ErrorKind::NoDevice,
            format!("{problem}; {hint}"),
        ))
    }

    fn describe(device: Device, port: PortNumber, name: String) -> Result<Self> {
        let directory = Path::new(INTERFACES).join(&name);
        let ipv4 = addresses()?.iter().find_map(|address| match address.ip() {
            IpAddr::V4(ip) if owner(address) == name => Some(ip),
            _ => None,
        });
        Ok(Self {
            index: read_value(&directory.join("ifindex"))?,
            mac: read_value(&directory.join("address"))?,
            mtu: read_value::<usize>(&directory.join("mtu"))?.min(LONGEST_MTU),
            device,
            port,
            name,
            ipv4,
        })
    }

    /// Its RDMA device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its port on that device.
    pub fn port(&self) -> PortNumber {
        self.port
    }

    /// The kernel's name for it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its MAC address.
    pub fn mac(&self) -> MacAddress {
        self.mac
    }

    /// The longest IP packet that it carries, up to a ConnectX's 9,978 bytes.
    pub fn mtu(&self) -> usize {
        self.mtu
    }

    /// Its first IPv4 address, if it has one.
    pub fn ipv4(&self) -> Option<Ipv4Addr> {
        self.ipv4
    }

    /// Starts a [`Receiver`](super::Receiver) of the frames that arrive here. `worker` was made on
    /// this interface, or on its [`device`](Self::device).
    pub fn receiver<'a>(&'a self, worker: &'a Worker) -> ReceiverBuilder<'a> {
        ReceiverBuilder::new(worker, self)
    }

    /// Starts a queue pair that sends frames from here, and completes on `cq`. `worker` is as for
    /// [`receiver`](Self::receiver).
    pub fn sender(&self, worker: &Worker, cq: &CompletionQueue) -> QueuePairBuilder<Ethernet> {
        QueuePairBuilder::ethernet(worker, cq, (&self.device, self.port), self.longest_frame())
    }

    pub(super) fn index(&self) -> u32 {
        self.index
    }

    pub(super) fn longest_frame(&self) -> usize {
        self.mtu + LONGEST_HEADER
    }

    /// Frames that the port has dropped because a verbs queue had no buffer.
    pub(super) fn out_of_buffer(&self) -> Result<u64> {
        read_value(&port_directory(&self.device, self.port).join("hw_counters/out_of_buffer"))
    }
}

impl AsRef<ProtectionDomain> for Interface {
    fn as_ref(&self) -> &ProtectionDomain {
        self.device.as_ref()
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Interface({} on {}:{})",
            self.name,
            self.device.name(),
            self.port
        )
    }
}
