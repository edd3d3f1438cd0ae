//! Raw Ethernet through libmlx5 and through the engine's direct path, on one soft NIC.

mod receiving;
mod sending;

use std::net::{Ipv4Addr, SocketAddrV4};

use etherparse::{PacketBuilder, VlanId};
use fastrand::Rng;
use memmap2::MmapMut;
use mlx5_direct::packet::Interface;
use mlx5_direct::{Device, Path, PortNumber, Worker};
use mlx5_reference::sys::*;
use mlx5_reference::{self as reference, Capacity, Connection, Kind};
use mlx5_softnic::{Link, PortConfig, SoftDevice};

const PORT: u8 = 1;
const GROUP: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(239, 1, 1, 1), 5000);
const SLOTS: usize = 64;
const SLOT_BYTES: usize = 1536;

fn plug() -> (SoftDevice, Interface, Worker) {
    let port = PortConfig::new(Link::Roce);
    let nic = SoftDevice::builder().port(port).stepped().plug().unwrap();
    let device = Device::open(nic.name()).unwrap();
    let interface = Interface::on_port(&device, PortNumber::new(PORT)).unwrap();
    let worker = Worker::builder(&device).path(Path::Direct).build().unwrap();
    (nic, interface, worker)
}

/// A raw queue pair of libmlx5, with registered slots for frames.
struct Stock {
    qp: reference::QueuePair,
    cq: reference::CompletionQueue,
    region: reference::Region,
    memory: MmapMut,
}

impl Stock {
    fn new(nic: &SoftDevice, capacity: Capacity) -> Self {
        let device = reference::Device::open(nic.name());
        let mut memory = MmapMut::map_anon(SLOTS * SLOT_BYTES).unwrap();
        // SAFETY: the memory is dropped last, and a stepped device uses it only when it is told to.
        let region = unsafe { device.register(&raw mut memory[..], IBV_ACCESS_LOCAL_WRITE) };
        let cq = device.completion_queue(2 * SLOTS as u16);
        let qp = reference::QueuePair::new(&device, Kind::Ethernet, capacity, &cq, None);
        qp.connect(&Connection {
            route: ibv_ah_attr {
                port_num: PORT,
                ..Default::default()
            },
            peer: 0,
            qkey: 0,
            rnr_retries: 0,
        });
        Self {
            qp,
            cq,
            region,
            memory,
        }
    }

    fn slot(&mut self, index: usize, len: usize) -> &mut [u8] {
        &mut self.memory[index * SLOT_BYTES..][..len]
    }

    fn piece(&mut self, index: usize, len: usize) -> ibv_sge {
        ibv_sge {
            addr: self.slot(index, len).as_mut_ptr().expose_provenance() as u64,
            length: len as u32,
            lkey: self.region.local_key(),
        }
    }
}

/// A datagram for [`GROUP`] with valid checksums, of `len` bytes in all, which is at least 46.
fn datagram(rng: &mut Rng, len: usize) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 9], [1, 0, 0x5e, 1, 1, 1]);
    let (from, to) = ([10, 0, 0, 9], GROUP.ip().octets());
    let ip = match rng.bool() {
        true => link
            .single_vlan(VlanId::try_new(7).unwrap())
            .ipv4(from, to, 64),
        false => link.ipv4(from, to, 64),
    };
    let (udp, mut frame) = (ip.udp(7000, GROUP.port()), Vec::new());
    let mut payload = vec![0; len - udp.size(0)];
    rng.fill(&mut payload);
    udp.write(&mut frame, &payload).unwrap();
    frame
}
