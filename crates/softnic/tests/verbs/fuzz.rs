//! Damaged WQEs and packets: each gives a completion or a report, and touches only its regions.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    os::unix::net::{UnixListener, UnixStream},
};

use fastrand::Rng;
use mlx5_softnic::{Link, PortConfig, Rule};

use crate::rig::*;

const OPCODES: [ibv_wr_opcode; 8] = [
    IBV_WR_SEND,
    IBV_WR_SEND_WITH_IMM,
    IBV_WR_RDMA_WRITE,
    IBV_WR_RDMA_WRITE_WITH_IMM,
    IBV_WR_SEND_WITH_INV,
    IBV_WR_RDMA_READ,
    IBV_WR_ATOMIC_FETCH_AND_ADD,
    IBV_WR_ATOMIC_CMP_AND_SWP,
];
const TRANSPORTS: [(ibv_qp_type, usize); 3] = [(IBV_QPT_RC, 8), (IBV_QPT_UC, 4), (IBV_QPT_UD, 2)];
const GUARD: [u8; 4096] = [0xa5; 4096];

fn damage(random: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..random.usize(..4).min(bytes.len()) {
        let at = random.usize(..bytes.len());
        bytes[at] = match random.u8(..4) {
            0 => bytes[at] ^ 1 << random.u8(..8),
            1 => bytes[at].wrapping_add(1),
            2 => [0, 0x7f, 0x80, 0xff][random.usize(..4)],
            _ => random.u8(..),
        };
    }
}

/// An end whose region lies between two guards.
fn guarded(host: &Host, qp_type: ibv_qp_type) -> End {
    let buffer = Buffer::new(MEMORY + 2 * GUARD.len());
    buffer.write(0, &GUARD);
    buffer.write(GUARD.len() + MEMORY, &GUARD);
    End {
        memory: (host.pd.register(buffer, GUARD.len(), MEMORY, ALL_ACCESS)).unwrap(),
        ..End::new(host, qp_type)
    }
}

fn assert_guards_intact(end: End) {
    for offset in [0, GUARD.len() + MEMORY] {
        assert!(end.memory.buffer.read(offset, GUARD.len()) == GUARD);
    }
}

fn reconnect(end: End, attributes: ibv_qp_attr) {
    end.qp.enter(IBV_QPS_RESET).unwrap();
    end.qp.bring_to(IBV_QPS_RTS, attributes);
}

/// A valid request that ends where the regions do.
fn request(random: &mut Rng, opcodes: usize, a: End, b: End, handle: *mut ibv_ah) -> Request {
    let number = random.usize(..opcodes);
    let length = if number > 5 { 8 } else { 8 * random.usize(..6) };
    let inline = IBV_SEND_INLINE * u32::from(number < 5 && length < 28 && random.bool());
    let request = Request::new(OPCODES[number], a.memory.at(MEMORY - length, length))
        .flags(IBV_SEND_SIGNALED | inline);
    match opcodes {
        2 => request.datagram(handle, b.qp.number(), QKEY),
        _ => request.remote(b.memory.at(MEMORY - length, length)),
    }
}

#[test]
fn damaged_wqes() {
    let mut random = Rng::with_seed(0x5eed);
    let mut syndromes = BTreeSet::new();
    for (qp_type, opcodes) in TRANSPORTS {
        let host = Host::new(stepped());
        let (a, b) = (guarded(&host, qp_type), guarded(&host, qp_type));
        let (of_a, of_b) = (towards(host.path(), b.qp), towards(host.path(), a.qp));
        let handle = host.pd.address_handle(host.path()).unwrap();
        let (ring, peer_ring) = (SendRing::of(a.qp), SendRing::of(b.qp));
        let (mut sent, mut received) = (CompletionRing::of(a.cq), CompletionRing::of(b.cq));
        host.device.set_recording(true);
        for _ in 0..2000 {
            // libmlx5 writes the WQE, and the error state hands it over unexecuted.
            reconnect(a, of_a);
            a.qp.post(request(&mut random, opcodes, a, b, handle));
            a.qp.enter(IBV_QPS_ERR).unwrap();
            let mut wqe = host.device.take_send_wqes(a.qp.number()).pop().unwrap();
            sent.take();
            reconnect(a, of_a);
            reconnect(b, of_b);

            let mut receive = data_segment(b.memory.at(MEMORY - 80, 80));
            if random.u8(..4) == 0 {
                damage(&mut random, &mut receive);
            }
            peer_ring.write_receive(0, receive);
            peer_ring.set_receive_record(1);
            damage(&mut random, &mut wqe);
            wqe[11] |= 0x08;
            ring.post(0, &wqe);
            host.settle();
            a.qp.enter(IBV_QPS_ERR).unwrap();
            b.qp.enter(IBV_QPS_ERR).unwrap();
            let outcome = sent.syndromes();
            assert!(!outcome.is_empty(), "no completion for {wqe:02x?}");
            assert_eq!(received.take().len(), 1, "{wqe:02x?}");
            syndromes.insert(outcome[0]);
        }
        assert_guards_intact(a);
        assert_guards_intact(b);
        assert!(host.broken_rules().contains(&Rule::MalformedWqe));
    }
    // Success, and length, operation, protection and remote errors: the damage reaches deep.
    let expected = BTreeSet::from([0, 0x01, 0x02, 0x04, 0x12, 0x13, 0x14]);
    assert!(syndromes.is_superset(&expected), "{syndromes:x?}");
}

/// Passes on what has arrived, damaged half of the time.
fn relay(random: &mut Rng, mut from: &UnixStream, mut to: &UnixStream) {
    let mut bytes = Vec::new();
    from.set_nonblocking(true).unwrap();
    // It ends with `WouldBlock`, or with the connection.
    let _ = from.read_to_end(&mut bytes);
    if random.bool() {
        damage(random, &mut bytes);
    }
    let _ = to.write_all(&bytes);
}

/// The test stands between two fabrics, and poses as the receiver on the sender's.
#[test]
fn damaged_packets() {
    let mut random = Rng::with_seed(0xfab);
    let mut statuses = BTreeSet::new();
    for (qp_type, opcodes) in TRANSPORTS {
        let fabrics = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [here, there] = [0, 1].map(|side| {
            let port = PortConfig::new(Link::InfiniBand).lid(10 + side as u16);
            Host::new(stepped().port(port).fabric(fabrics[side].path()))
        });
        let stand_in = fabrics[0].path().join("v1/node-9");
        fs::create_dir(&stand_in).unwrap();
        fs::write(stand_in.join("lid-11"), "").unwrap();
        let listener = UnixListener::bind(stand_in.join("socket")).unwrap();

        let (a, b) = (guarded(&here, qp_type), guarded(&there, qp_type));
        let (mut of_a, of_b) = (towards(there.path(), b.qp), towards(here.path(), a.qp));
        (of_a.timeout, of_a.rnr_retry) = (0, 0);
        let handle = here.pd.address_handle(there.path()).unwrap();
        for _ in 0..1000 {
            reconnect(a, of_a);
            reconnect(b, of_b);
            b.qp.receive(b.memory.at(MEMORY - 80, 80));
            a.qp.post(request(&mut random, opcodes, a, b, handle));
            here.device.step();
            let sender = listener.accept().unwrap().0;
            let receiver = UnixStream::connect(fabrics[1].path().join("v1/node-1/socket")).unwrap();
            relay(&mut random, &sender, &receiver);
            there.device.step();
            relay(&mut random, &receiver, &sender);
            here.device.step();
            // Closing would not do while another test's fork holds a copy.
            sender.shutdown(std::net::Shutdown::Both).unwrap();
            here.device.step();

            a.qp.enter(IBV_QPS_ERR).unwrap();
            b.qp.enter(IBV_QPS_ERR).unwrap();
            let outcome = a.cq.statuses();
            assert_eq!((outcome.len(), b.cq.poll().len()), (1, 1));
            statuses.insert(outcome[0]);
        }
        assert_guards_intact(a);
        assert_guards_intact(b);
        assert!(there.broken_rules().contains(&Rule::GarbledPeer));
    }
    let expected = [IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, IBV_WC_REM_ACCESS_ERR];
    assert!(statuses.is_superset(&expected.into()), "{statuses:?}");
}
