//! Both sides subscribe to one group, and must get the same frames with the same verdicts.

use mlx5_direct::packet::Receiver;
use mlx5_reference::Receive;

use super::*;

#[derive(Debug, Default, PartialEq)]
struct Burst {
    /// Each with whether its checksums hold.
    frames: Vec<(Vec<u8>, bool)>,
    oversized: u64,
}

impl Stock {
    fn post(&mut self, slot: usize) {
        let (id, pieces) = (slot as u64, vec![self.piece(slot, SLOT_BYTES)]);
        // SAFETY: the slot is read only after its completion.
        unsafe { self.qp.receive(&[Receive { id, pieces }]) };
    }

    fn drain(&mut self) -> Burst {
        let mut burst = Burst::default();
        while let Some(done) = self.cq.poll() {
            let slot = done.wr_id as usize;
            if done.status == IBV_WC_LOC_LEN_ERR {
                burst.oversized += 1;
            } else {
                assert_eq!((done.status, done.opcode), (IBV_WC_SUCCESS, IBV_WC_RECV));
                let frame = self.slot(slot, done.byte_len as usize).to_vec();
                let is_valid = done.wc_flags & IBV_WC_IP_CSUM_OK != 0;
                burst.frames.push((frame, is_valid));
            }
            self.post(slot);
        }
        burst
    }
}

fn drain(receiver: &mut Receiver) -> Burst {
    let (before, mut frames) = (receiver.oversized(), Vec::new());
    while let Some(frame) = receiver.poll().unwrap() {
        frames.push((frame.to_vec(), frame.checksums_valid()));
    }
    let oversized = receiver.oversized() - before;
    Burst { frames, oversized }
}

/// Injects a frame, and notes what should come of it.
fn inject(nic: &SoftDevice, rng: &mut Rng, expected: &mut Burst) {
    let len = match rng.u8(..10) {
        0 => rng.usize(SLOT_BYTES - 1..SLOT_BYTES + 3),
        _ => rng.usize(47..300),
    };
    let mut frame = datagram(rng, len);
    let ip = if frame[12] == 0x81 { 18 } else { 14 };
    let (time_to_live, port, payload) = (ip + 8, ip + 23, len - 1);
    let spoilt = [time_to_live, port, payload].get(rng.usize(..8)).copied();
    if let Some(at) = spoilt {
        frame[at] ^= 1;
    }
    nic.inject_frame(PORT, &frame);
    match spoilt {
        Some(at) if at == port => {}
        _ if len > SLOT_BYTES => expected.oversized += 1,
        _ => expected.frames.push((frame, spoilt.is_none())),
    }
}

#[test]
fn frames_arrive_alike_over_many_laps() {
    let (nic, interface, worker) = plug();
    let builder = interface.receiver(&worker).max_frame(SLOT_BYTES);
    let mut receiver = builder.depth(SLOTS).build().unwrap();
    let _subscription = receiver.subscribe(GROUP.into()).unwrap();
    let capacity = Capacity {
        max_recv_wr: SLOTS as u32,
        max_recv_sge: 1,
        ..Capacity::default()
    };
    let mut stock = Stock::new(&nic, capacity);
    let _flow = stock.qp.steer_udp(PORT, GROUP);
    (0..SLOTS).for_each(|slot| stock.post(slot));

    let mut rng = Rng::with_seed(1);
    for _ in 0..200 {
        let mut expected = Burst::default();
        for _ in 0..rng.usize(1..=SLOTS * 3 / 4) {
            inject(&nic, &mut rng, &mut expected);
        }
        assert_eq!(stock.drain(), expected);
        assert_eq!(drain(&mut receiver), expected);
    }
    assert!(nic.take_violations().is_empty());
}
