//! Each rule that the soft NIC reports, broken by hand.

use std::{io::Write, os::unix::net::UnixStream};

use mlx5_softnic::Rule;

use crate::rig::*;

const WRITE: u8 = 0x08;
const SEND: u8 = 0x0a;
const LOCAL_OPERATION: u8 = 0x02;
const FLUSHED: u8 = 0x05;

struct Bench {
    host: Host,
    a: End,
    b: End,
    ring: SendRing,
    completions: CompletionRing,
}

impl Bench {
    fn new() -> Self {
        let (host, a, b) = pair(IBV_QPT_RC);
        Self {
            ring: SendRing::of(a.qp),
            completions: CompletionRing::of(a.cq),
            host,
            a,
            b,
        }
    }

    /// Each index has another length, so that each BlueFlame copy can be seen.
    fn write(&self, index: u16) -> Vec<u8> {
        let length = usize::from(index % 999) + 1;
        let remote = remote_segment(self.b.memory.at(0, length));
        let local = data_segment(self.a.memory.at(0, length));
        self.ring.wqe(index, WRITE, &[remote, local])
    }

    fn post_with_copy(&self, index: u16, half: usize, copy: &[u8]) {
        self.ring.write(index, &self.write(index));
        self.ring.set_send_record(index + 1);
        self.ring.write_register(half, copy);
        self.host.settle();
    }

    /// The text of the only report, which must name the QP.
    fn report(&self, rule: Rule) -> String {
        let violations = self.host.device.take_violations();
        assert_eq!(violations.len(), 1, "{violations:?}");
        let (violation, qpn) = (&violations[0], self.a.qp.number());
        assert_eq!((violation.rule, violation.qpn), (rule, Some(qpn)));
        assert!(violation.to_string().starts_with(&format!("QP {qpn:#x}: ")));
        violation.to_string()
    }
}

#[test]
fn correct_posts_break_no_rule_over_many_laps() {
    let mut bench = Bench::new();
    for index in 0..5 * bench.ring.blocks() {
        let wqe = bench.write(index);
        let copy = if index % 3 == 0 { &wqe[..8] } else { &wqe };
        bench.post_with_copy(index, usize::from(index % 2), copy);
        assert_eq!(bench.completions.syndromes(), [0]);
    }
    assert_eq!(bench.host.broken_rules(), []);
}

#[test]
fn libmlx5_breaks_no_rule() {
    for builder in [stepped(), stepped().without_blueflame()] {
        let host = Host::new(builder);
        // More QPs than registers, so that some share one.
        let ends: Vec<_> = (0..20).map(|_| End::new(&host, IBV_QPT_RC)).collect();
        ends.iter().for_each(|&end| end.connect(&host, end));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let batch: Vec<_> = (0..random.usize(1..4))
                .map(|_| ends[random.usize(..20)])
                .collect();
            for &end in &batch {
                let flags = IBV_SEND_SIGNALED | (IBV_SEND_INLINE * random.u32(..2));
                let request = end.request(IBV_WR_RDMA_WRITE, end, random.usize(1..28));
                end.qp.post(request.flags(flags));
            }
            host.settle();
            let statuses: Vec<_> = batch.iter().flat_map(|end| end.cq.statuses()).collect();
            assert_eq!(statuses, vec![IBV_WC_SUCCESS; batch.len()]);
            assert_eq!(host.device.take_violations(), []);
        }
    }
}

#[test]
fn a_record_with_no_uar_write() {
    let bench = Bench::new();
    bench.ring.post(0, &bench.write(0));
    bench.host.settle();
    bench.ring.write(1, &bench.write(1));
    bench.ring.set_send_record(2);
    bench.host.settle();
    assert!(
        bench
            .report(Rule::MissingDoorbell)
            .contains("advanced to 2")
    );
}

#[test]
fn a_uar_write_with_no_record_sends_nothing() {
    let mut bench = Bench::new();
    bench.ring.write(0, &bench.write(0));
    bench.ring.write_register(0, &bench.write(0));
    bench.host.settle();
    assert_eq!(bench.completions.syndromes(), []);
}

#[test]
fn a_malformed_wqe_fails_and_is_shown() {
    let cases = [
        (2, 1, "its index is not its place"),
        (4, 0x7f, "it names another QP"),
        (7, 0, "its size is zero"),
        (7, 1, "its size is too small"),
        (7, 5, "its size reaches past the doorbell record"),
        (3, 0x77, "its opcode is not one of this transport's"),
        (0, 1, "its opcode modifier is not zero"),
        (11, 0xa8, "its fence mode is not defined"),
        (32, 0xff, "its size is too small"),
    ];
    for (offset, value, expected) in cases {
        let mut bench = Bench::new();
        let (good, mut wqe) = (bench.write(0), bench.write(0));
        wqe[offset] = value;
        bench.ring.post(0, &wqe);
        bench.ring.write_register(0, &good[..8]);
        bench.host.settle();
        assert_eq!(bench.completions.syndromes(), [LOCAL_OPERATION]);
        assert_eq!(bench.a.qp.state(), IBV_QPS_ERR);
        let report = bench.report(Rule::MalformedWqe);
        let first_word = u32::from_be_bytes(wqe[..4].try_into().unwrap());
        assert!(report.contains(expected), "{report}");
        assert!(
            report.contains(&format!("\n  {first_word:08x} ")),
            "{report}"
        );
    }
}

#[test]
fn a_record_more_than_a_ring_ahead() {
    let mut bench = Bench::new();
    let count = bench.ring.blocks() + 1;
    (0..count).for_each(|index| bench.ring.post(index, &bench.write(index)));
    bench.host.settle();
    let syndromes = bench.completions.syndromes();
    assert_eq!(syndromes[..2], [LOCAL_OPERATION, FLUSHED]);
    assert!(
        bench
            .report(Rule::MalformedWqe)
            .contains("more than a ring ahead")
    );
}

#[test]
fn a_blueflame_copy_that_differs_from_the_ring() {
    let bench = Bench::new();
    bench.post_with_copy(0, 0, &bench.write(0));
    let mut copy = bench.write(1);
    copy[20] ^= 1;
    bench.post_with_copy(1, 1, &copy);
    let report = bench.report(Rule::BlueFlameDiffers);
    assert!(
        report.contains("ring: ") && report.contains("copy: "),
        "{report}"
    );
}

#[test]
fn the_first_blueflame_copy_is_checked_too() {
    let bench = Bench::new();
    bench.post_with_copy(0, 0, &bench.write(0)[..32]);
    bench.report(Rule::BlueFlameDiffers);
}

#[test]
fn a_blueflame_copy_to_the_half_just_used() {
    let bench = Bench::new();
    bench.post_with_copy(0, 0, &bench.write(0));
    bench.post_with_copy(1, 0, &bench.write(1));
    assert!(bench.report(Rule::BlueFlameHalf).contains("Write("));
}

#[test]
fn a_slot_rewritten_before_it_completed() {
    let bench = Bench::new();
    let data = data_segment(bench.a.memory.at(0, 8));
    // The send waits for a receive.
    bench.ring.post(0, &bench.ring.wqe(0, SEND, &[data]));
    bench.host.settle();
    bench.ring.write(0, &bench.write(bench.ring.blocks()));
    bench.b.receive(8);
    bench.host.settle();
    assert!(bench.report(Rule::SlotRewritten).contains("Send("));
}

#[test]
fn a_send_before_the_qp_is_ready() {
    let mut bench = Bench::new();
    bench.a.qp.enter(IBV_QPS_RESET).unwrap();
    (bench.a.qp).bring_to(IBV_QPS_RTR, towards(bench.host.path(), bench.b.qp));
    bench.ring.post(0, &bench.write(0));
    bench.host.settle();
    assert_eq!(bench.completions.syndromes(), []);
    assert!(
        bench
            .report(Rule::PostedTooEarly)
            .contains("ReadyToReceive")
    );
}

#[test]
fn more_receives_than_the_ring_holds() {
    for (posted, expected) in [(16, vec![]), (17, vec![Rule::ReceiveOverflow])] {
        let bench = Bench::new();
        (bench.ring).write_receive(0, data_segment(bench.a.memory.at(0, 8)));
        bench.ring.set_receive_record(posted);
        bench.b.send(8);
        bench.host.settle();
        assert_eq!(bench.host.broken_rules(), expected);
    }
}

#[test]
fn a_stale_consumer_index_overruns_the_cq() {
    let mut bench = Bench::new();
    for index in 0..256 {
        bench.ring.post(index, &bench.write(index));
        bench.host.settle();
        assert_eq!(bench.completions.peek().len(), 1);
    }
    assert_eq!(bench.host.broken_rules(), []);
    bench.ring.post(256, &bench.write(256));
    bench.host.settle();
    assert_eq!(bench.completions.peek().len(), 0);
    let report = bench.report(Rule::CqOverrun);
    assert!(
        report.contains("consumer index in the record is 0"),
        "{report}"
    );
    assert_eq!(bench.host.events(), [IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL]);
    assert_eq!(bench.a.qp.state(), IBV_QPS_ERR);
}

#[test]
fn a_garbled_peer_is_disconnected() {
    for (bytes, expected) in [
        (&b"GET / HTTP/1.1\r\n"[..], "malformed frame"),
        (b"X\xee\0\0\0\0\0\0", "wire version 238"),
    ] {
        let fabric = tempfile::tempdir().unwrap();
        let host = Host::new(stepped().fabric(fabric.path()));
        let mut peer = UnixStream::connect(fabric.path().join("v1/node-1/socket")).unwrap();
        peer.write_all(bytes).unwrap();
        host.settle();
        let violations = host.device.take_violations();
        assert_eq!(violations[0].rule, Rule::GarbledPeer);
        assert!(
            violations[0].to_string().contains(expected),
            "{violations:?}"
        );
        eventually(|| peer.write_all(b"more").err());
    }
}
