//! The doorbell rules on a register that libmlx5 shares with a program's own posts.

use mlx5_softnic::Rule;

use crate::rig::*;

/// A QP that is connected to itself, and posted to by hand.
struct ByHand {
    end: End,
    ring: SendRing,
    index: u16,
}

impl ByHand {
    fn new(end: End) -> Self {
        Self {
            ring: SendRing::of(end.qp),
            end,
            index: 0,
        }
    }

    /// Puts a write in the ring and the record, and returns it.
    fn unrung(&mut self, length: usize) -> Vec<u8> {
        const WRITE: u8 = 0x08;
        let part = self.end.memory.at(0, length);
        let wqe = self.ring.wqe(
            self.index,
            WRITE,
            &[remote_segment(part), data_segment(part)],
        );
        self.ring.write(self.index, &wqe);
        self.index += 1;
        self.ring.set_send_record(self.index);
        wqe
    }

    fn ring_plainly(&mut self, half: usize) {
        let wqe = self.unrung(8);
        self.ring.write_register(half, &wqe[..8]);
    }

    fn copy(&mut self, half: usize, length: usize) {
        let wqe = self.unrung(length);
        self.ring.write_register(half, &wqe);
    }

    fn reconnect(&mut self, host: &Host) {
        self.end.qp.enter(IBV_QPS_RESET).unwrap();
        self.end.connect(host, self.end);
        self.index = 0;
    }
}

/// Makes QPs until two have one register.
fn neighbours(host: &Host) -> (End, End) {
    let mut ends: Vec<End> = Vec::new();
    let register = |end: End| SendRing::of(end.qp).register();
    while ends.len() < 64 {
        let end = End::new(host, IBV_QPT_RC);
        end.connect(host, end);
        match ends.iter().find(|&&other| register(other) == register(end)) {
            Some(&other) => return (other, end),
            None => ends.push(end),
        }
    }
    panic!("libmlx5 shares no register");
}

#[test]
fn plain_doorbells_to_either_half_break_no_rule_beside_libmlx5() {
    for (builder, halves) in [(stepped(), 2), (stepped().without_blueflame(), 1)] {
        let host = Host::new(builder);
        let (stock, own) = neighbours(&host);
        let (mut completions, mut own) = (CompletionRing::of(own.cq), ByHand::new(own));
        let (mut random, mut completed) = (fastrand::Rng::with_seed(2), 0);
        for _ in 0..2000 {
            for _ in 0..random.usize(1..3) {
                if random.bool() {
                    own.ring_plainly(random.usize(..halves));
                } else {
                    stock
                        .qp
                        .post(stock.request(IBV_WR_RDMA_WRITE, stock, random.usize(1..99)));
                }
                completed += 1;
            }
            host.settle();
            let successes = stock
                .cq
                .statuses()
                .into_iter()
                .filter(|&it| it == IBV_WC_SUCCESS);
            completed -= successes.count();
            completed -= completions
                .syndromes()
                .iter()
                .filter(|&&it| it == 0)
                .count();
            assert_eq!((completed, host.device.take_violations()), (0, vec![]));
        }
    }
}

#[test]
fn a_copy_to_the_half_of_another_qps_copy_is_reported() {
    let host = Host::new(stepped());
    let (stock, own) = neighbours(&host);
    stock.qp.post(stock.request(IBV_WR_RDMA_WRITE, stock, 8));
    host.settle();
    ByHand::new(own).copy(0, 9);
    host.settle();
    assert_eq!(host.broken_rules(), [Rule::BlueFlameHalf]);
}

#[test]
fn a_copy_to_the_half_of_the_same_qps_plain_doorbell_is_reported() {
    let host = Host::new(stepped());
    let mut own = ByHand::new(neighbours(&host).0);
    own.ring_plainly(1);
    host.settle();
    own.copy(1, 9);
    host.settle();
    assert_eq!(host.broken_rules(), [Rule::BlueFlameHalf]);
}

#[test]
fn a_missing_doorbell_is_not_excused_by_an_earlier_one_of_libmlx5() {
    let host = Host::new(stepped());
    let (stock, own) = neighbours(&host);
    stock.qp.post(stock.request(IBV_WR_RDMA_WRITE, stock, 8));
    host.settle();
    ByHand::new(own).unrung(8);
    host.settle();
    assert_eq!(host.broken_rules(), [Rule::MissingDoorbell]);
}

#[test]
fn the_copy_of_a_qp_that_is_gone_is_not_taken_for_the_next_ones() {
    let host = Host::new(stepped());
    let (stock, own) = neighbours(&host);
    host.settle();
    stock.qp.post(stock.request(IBV_WR_RDMA_WRITE, stock, 77));
    stock.qp.destroy().unwrap();
    ByHand::new(own).ring_plainly(0);
    host.settle();
    assert_eq!(host.device.take_violations(), []);
}

#[test]
fn a_doorbell_may_be_covered_by_the_very_bytes_that_were_there() {
    let host = Host::new(stepped());
    let (first, second) = neighbours(&host);
    let (mut first, mut second) = (ByHand::new(first), ByHand::new(second));
    first.ring_plainly(0);
    host.settle();
    first.reconnect(&host);
    second.ring_plainly(0);
    first.ring_plainly(0);
    host.settle();
    assert_eq!(host.device.take_violations(), []);
}
