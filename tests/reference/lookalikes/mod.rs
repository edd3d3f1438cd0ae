//! Gives the same seeded work requests to libmlx5 and to the look-alikes, on queues that plain verbs
//! made, and demands the same results, `bad_wr`, WQEs, completions, frames and memory.
//!
//! The sides take turns on one region, so only their queue numbers differ.

mod requests;
mod side;

use std::collections::BTreeSet;

use fastrand::Rng;
use mlx5_reference::sys::*;
use mlx5_reference::{self as reference, Kind};
use mlx5_softnic::{Link, PortConfig, SoftDevice};

use requests::Round;
use side::Side;

const MEMORY_BYTES: usize = 1 << 14;
const QKEY: u32 = 0x55;

#[derive(Clone, Copy, Debug)]
struct Setup {
    kind: Kind,
    link: Link,
    is_shared: bool,
    signals_all: bool,
    scatter: u32,
}

/// What both sides use.
struct Rig {
    setup: Setup,
    window: reference::Window,
    handle: reference::AddressHandle,
    region: reference::Region,
    route: ibv_ah_attr,
    device: reference::Device,
    memory: memmap2::MmapMut,
    nic: SoftDevice,
}

impl Rig {
    fn new(setup: Setup) -> Self {
        let nic = SoftDevice::builder()
            .port(PortConfig::new(setup.link))
            .stepped()
            .plug()
            .unwrap();
        nic.set_recording(true);
        let (device, mut memory) = (
            reference::Device::plain(nic.name()),
            memmap2::MmapMut::map_anon(MEMORY_BYTES).unwrap(),
        );
        let access = IBV_ACCESS_LOCAL_WRITE
            | IBV_ACCESS_REMOTE_WRITE
            | IBV_ACCESS_REMOTE_READ
            | IBV_ACCESS_REMOTE_ATOMIC
            | IBV_ACCESS_MW_BIND;
        // SAFETY: the memory is dropped after the region, and a stepped device uses it only when told to.
        let region = unsafe { device.register(&raw mut memory[..], access) };
        let (engine, port) = (
            mlx5_direct::Device::open(nic.name()).unwrap(),
            mlx5_direct::PortNumber::new(1),
        );
        let gid = engine.default_gid(port).unwrap();
        let mut route = ibv_ah_attr {
            dlid: engine.port(port).unwrap().lid.get(),
            sl: 3,
            port_num: 1,
            is_global: (setup.link == Link::Roce).into(),
            ..Default::default()
        };
        (route.grh.dgid, route.grh.sgid_index) = (ibv_gid { raw: gid.gid.get() }, gid.index.get());
        route.grh.hop_limit = 9;
        let (window, handle) = (
            device.window(&region, IBV_MW_TYPE_2),
            device.address_handle(route),
        );
        Self {
            setup,
            window,
            handle,
            region,
            route,
            device,
            memory,
            nic,
        }
    }
}

fn compare(setup: Setup, seed: u64) {
    let (mut rig, mut rng) = (Rig::new(setup), Rng::with_seed(seed));
    let (stock, engine) = (Side::new(&rig, false), Side::new(&rig, true));
    let (mut codes, mut wqes, mut completions) = (BTreeSet::new(), 0, 0);
    for number in 0..400 {
        let (round, mut before) = (
            Round::new(&rig, stock.capacity(), &mut rng),
            vec![0; MEMORY_BYTES],
        );
        rng.fill(&mut before);
        requests::address_frames(&mut before);
        let [(theirs, their_memory), (ours, our_memory)] = [&stock, &engine].map(|side| {
            rig.memory.copy_from_slice(&before);
            (side.play(&rig, &round), rig.memory.to_vec())
        });
        assert_eq!(ours, theirs, "{setup:?}, round {number}");
        assert!(our_memory == their_memory, "{setup:?}, round {number}");
        codes.extend(ours.results.iter().map(|(code, _)| *code));
        (wqes, completions) = (wqes + ours.wqes.len(), completions + ours.completions.len());
    }
    assert!(rig.nic.take_violations().is_empty());
    assert_eq!(codes, BTreeSet::from([0, libc::ENOMEM, libc::EINVAL]));
    assert!(
        wqes > 2000 && completions > 1000,
        "{wqes} WQEs, {completions} completions"
    );
}

const RC: Setup = Setup {
    kind: Kind::Rc,
    link: Link::InfiniBand,
    is_shared: false,
    signals_all: false,
    scatter: 1,
};

#[test]
fn rc() {
    compare(RC, 1);
    compare(
        Setup {
            signals_all: true,
            scatter: 4,
            ..RC
        },
        2,
    );
    compare(
        Setup {
            is_shared: true,
            scatter: 3,
            link: Link::Roce,
            ..RC
        },
        3,
    );
}

#[test]
fn uc() {
    compare(
        Setup {
            kind: Kind::Uc,
            scatter: 2,
            ..RC
        },
        4,
    );
}

#[test]
fn ud() {
    compare(
        Setup {
            kind: Kind::Ud,
            ..RC
        },
        5,
    );
    compare(
        Setup {
            kind: Kind::Ud,
            is_shared: true,
            link: Link::Roce,
            ..RC
        },
        6,
    );
}

#[test]
fn xrc() {
    compare(
        Setup {
            kind: Kind::XrcSender,
            is_shared: true,
            signals_all: true,
            ..RC
        },
        7,
    );
}

#[test]
fn ethernet() {
    compare(
        Setup {
            kind: Kind::Ethernet,
            link: Link::Roce,
            ..RC
        },
        8,
    );
}
