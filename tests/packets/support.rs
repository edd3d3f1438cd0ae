//! An Ethernet port to test on, and frames for it.

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::sync::RwLock;

use etherparse::{PacketBuilder, VlanId};
pub use mlx5_direct::packet::*;
pub use mlx5_direct::*;
pub use mlx5_softnic::{Link, PortConfig, SoftDevice, SoftDeviceBuilder};

pub const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];
pub const OTHER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const GROUP: &str = "239.1.1.1:5000";

pub struct Rig<'a> {
    pub nic: &'a SoftDevice,
    pub interface: Interface,
    pub worker: Worker,
}

pub fn ethernet() -> SoftDeviceBuilder {
    SoftDevice::builder()
        .stepped()
        .port(PortConfig::new(Link::Roce))
}

/// Opening by name opens every device for a moment, which a check for leaks must not see.
pub static ALL_DEVICES: RwLock<()> = RwLock::new(());

pub fn run(path: Path, test: fn(Rig)) {
    let _shared = ALL_DEVICES.read();
    let nic = ethernet().plug().unwrap();
    let interface = Interface::open(nic.name()).unwrap();
    let worker = Worker::builder(&interface).path(path).build().unwrap();
    test(Rig {
        nic: &nic,
        interface,
        worker,
    });
    assert!(nic.take_violations().is_empty());
    assert_eq!((nic.live_objects().total(), nic.refused_destroys()), (0, 0));
}

impl Rig<'_> {
    pub fn receiver(&self) -> ReceiverBuilder<'_> {
        self.interface
            .receiver(&self.worker)
            .depth(16)
            .max_frame(1518)
    }

    pub fn inject(&self, frame: &[u8]) {
        self.nic.inject_frame(1, frame);
    }

    pub fn sent(&self) -> Vec<Vec<u8>> {
        while self.nic.step() > 0 {}
        self.nic.take_sent_frames()
    }
}

pub fn drain(receiver: &mut Receiver) -> Vec<Vec<u8>> {
    std::iter::from_fn(|| receiver.poll().unwrap().map(|frame| frame.to_vec())).collect()
}

pub fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// Built by another implementation than the engine's, checksums included.
pub fn packet(is_tcp: bool, vlan: Option<u16>, from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let (from, to) = (address(from), address(to));
    let ethernet = PacketBuilder::ethernet2(PEER_MAC, OTHER_MAC);
    macro_rules! ip {
        ($link:expr) => {
            match (from.ip(), to.ip()) {
                (IpAddr::V4(from), IpAddr::V4(to)) => $link.ipv4(from.octets(), to.octets(), 64),
                (IpAddr::V6(from), IpAddr::V6(to)) => $link.ipv6(from.octets(), to.octets(), 64),
                _ => panic!("mixed families"),
            }
        };
    }
    let ip = match vlan {
        Some(id) => ip!(ethernet.single_vlan(VlanId::try_new(id).unwrap())),
        None => ip!(ethernet),
    };
    let mut frame = Vec::new();
    match is_tcp {
        true => ip
            .tcp(from.port(), to.port(), 1, 1000)
            .write(&mut frame, payload)
            .unwrap(),
        false => ip
            .udp(from.port(), to.port())
            .write(&mut frame, payload)
            .unwrap(),
    }
    frame
}

pub fn udp(to: &str, payload: &[u8]) -> Vec<u8> {
    let from = if address(to).is_ipv4() {
        "10.0.0.9:7000"
    } else {
        "[fd00::9]:7000"
    };
    packet(false, None, from, to, payload)
}

#[track_caller]
pub fn assert_error(result: Result<impl Debug>, kind: ErrorKind, phrases: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(
            error.to_string().contains(phrase),
            "{error:?} does not say {phrase:?}"
        );
    }
}
