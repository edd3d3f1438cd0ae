//! Plays each round on both sides, and compares what the device saw and what came back.

use std::collections::BTreeSet;
use std::fmt::Write;

use mlx5_direct::Status;
use mlx5_softnic::{PortConfig, SoftDevice};

use super::canonical::{COMPLETION_BIT, FLAGS};
use super::engine::Engine;
use super::generate::{Fault, Generator};
use super::script::*;
use super::shape::{Case, cases, shapes};
use super::stock::Stock;

/// Posts until every case has met its slot, and at least `least_blocks` have been filled.
pub fn walk_the_ring(setup: Setup, seed: u64, least_blocks: usize) {
    let device = plug(setup);
    let ring_blocks = Engine::new(device.name(), setup).measure_ring();
    let mut sides = Sides::new(&device, setup, seed);
    let cases = cases(&shapes(setup.transport));
    let mut missing: BTreeSet<Case> = cases.iter().copied().collect();
    let mut generator = Generator::new(setup, ring_blocks, cases, seed);
    let (mut requests, mut receives, mut copies) = (0, 0, 0);
    while !generator.goals.is_empty() || generator.blocks < least_blocks {
        let round = generator.round();
        let seen = sides.play(&round);
        let failure = seen.outcomes.iter().find(|outcome| outcome.result.is_err());
        assert_eq!(failure, None, "{round:#?}");
        assert_eq!(seen.sends.len(), generator.posted.len());
        assert_eq!(seen.receives.len(), round.receives.len());

        // What counts is the index and size that the device read, and not the generator's plan.
        let groups = round.groups.iter();
        let ringings = groups.flat_map(|group| group.requests.iter().map(|_| group.ringing));
        for ((wqe, &shape), ringing) in seen.sends.iter().zip(&generator.posted).zip(ringings) {
            assert_eq!(wqe.len(), 16 * shape.segments, "{shape:?}");
            let index = usize::from(u16::from_be_bytes([wqe[1], wqe[2]]));
            missing.remove(&Case {
                shape,
                from_end: ring_blocks - index % ring_blocks,
                alone: ringing == Ringing::Alone,
            });
        }
        requests += seen.sends.len();
        receives += seen.receives.len();
        copies += seen.doorbells.iter().filter(|rung| rung.copied).count();
    }
    assert_eq!(missing, BTreeSet::new(), "these cases were never posted");
    assert!(receives > 100 * RECEIVE_DEPTH && copies > 100);
    let laps = generator.blocks / ring_blocks;
    println!("{setup:?}: {requests} requests in {laps} laps, {receives} receives, {copies} copies");
}

/// Breaks fresh connections in every way, a few rounds in, and must meet each of `statuses`.
pub fn inject_faults(setup: Setup, seed: u64, statuses: &[Status]) {
    const REPEATS: u64 = 6;
    use Fault::*;
    let mut faults = vec![LocalKey, LocalRange, ReceiveKey, ShortReceive, NoReceive];
    faults.push(Failed(End::Requester));
    if setup.transport != Transport::Ud {
        faults.extend([RemoteKey, RemoteRange]);
    }
    if setup.transport != Transport::Dc {
        faults.push(Failed(End::Responder));
    }
    if matches!(setup.transport, Transport::Rc | Transport::Uc) {
        faults.push(SecondBind);
    }
    let device = plug(setup);
    let ring_blocks = Engine::new(device.name(), setup).measure_ring();
    let mut met: Vec<Status> = Vec::new();
    for (&fault, attempt) in faults.iter().cycle().zip(0..REPEATS * faults.len() as u64) {
        let seed = seed << 32 | attempt;
        let mut sides = Sides::new(&device, setup, seed);
        let mut generator = Generator::new(setup, ring_blocks, Vec::new(), seed);
        for _ in 0..attempt % 8 {
            sides.play(&generator.round());
        }
        let outcomes = sides.play(&generator.faulty_round(fault)).outcomes;
        let failures = outcomes.into_iter().filter_map(|done| done.result.err());
        met.extend(failures.map(|(status, _)| status));
    }
    for status in statuses {
        assert!(met.contains(status), "{setup:?} never met {status:?}");
    }
}

fn plug(setup: Setup) -> SoftDevice {
    let builder = SoftDevice::builder().port(PortConfig::new(setup.link));
    let device = builder.stepped().plug().unwrap();
    device.set_recording(true);
    device
}

#[derive(Debug, PartialEq, Eq)]
struct Doorbell {
    second_half: bool,
    /// Whether the whole WQE was written, and not only its first word.
    copied: bool,
}

/// A round as one side played it, in canonical names.
struct Seen {
    sends: Vec<Vec<u8>>,
    receives: Vec<Vec<u8>>,
    doorbells: Vec<Doorbell>,
    /// The requester's send counter after each doorbell, and the responder's record at the end.
    records: Vec<Option<u32>>,
    outcomes: Vec<Outcome>,
}

struct Sides<'a> {
    engine: Engine,
    stock: Stock,
    device: &'a SoftDevice,
    setup: Setup,
    seed: u64,
    rounds: usize,
}

impl<'a> Sides<'a> {
    fn new(device: &'a SoftDevice, setup: Setup, seed: u64) -> Self {
        let mut engine = Engine::new(device.name(), setup);
        let mut stock = Stock::new(device.name(), setup, engine.port());
        let (ours, theirs) = (engine.names().arena, stock.names().arena);
        // SAFETY: nothing has been posted.
        let (ours, theirs) = unsafe { (ours.bytes(0..SINK.start), theirs.bytes(0..SINK.start)) };
        fastrand::Rng::with_seed(seed).fill(ours);
        theirs.copy_from_slice(ours);
        Self {
            engine,
            stock,
            device,
            setup,
            seed,
            rounds: 0,
        }
    }

    fn play(&mut self, round: &Round) -> Seen {
        self.rounds += 1;
        let theirs = play(&mut self.stock, self.device, self.setup, round);
        let ours = play(&mut self.engine, self.device, self.setup, round);
        let (setup, seed, number) = (self.setup, self.seed, self.rounds);
        let place = || format!("{setup:?}, seed {seed}, round {number}: {round:?}");
        for (ours, theirs) in [
            (&ours.sends, &theirs.sends),
            (&ours.receives, &theirs.receives),
        ] {
            assert_eq!(ours.len(), theirs.len(), "{}", place());
            for (ours, theirs) in ours.iter().zip(theirs) {
                assert!(ours == theirs, "{}\n{}", beside(ours, theirs), place());
            }
        }
        assert_eq!(ours.doorbells, theirs.doorbells, "{}", place());
        assert_eq!(ours.records, theirs.records, "{}", place());
        assert_eq!(ours.outcomes, theirs.outcomes, "{}", place());

        let [our_memory, their_memory] = [self.engine.names().arena, self.stock.names().arena]
            // SAFETY: the device works only while it is stepped.
            .map(|arena| unsafe { arena.bytes(0..round.arena_end) });
        assert!(our_memory == their_memory, "memory differs: {}", place());
        ours
    }
}

fn play(side: &mut dyn Side, device: &SoftDevice, setup: Setup, round: &Round) -> Seen {
    let (requester, responder) = (side.names().requester, side.names().responder);
    side.receive(round);
    if let Some(end) = round.failing {
        side.fail(end);
    }
    let (mut registers, mut records) = (Vec::new(), Vec::new());
    for group in &round.groups {
        if round.watches_doorbells {
            device.clear_uar_page(requester);
        }
        side.post(group);
        records.push(device.doorbell_record(requester).map(|record| record[1]));
        registers.extend(round.watches_doorbells.then(|| device.uar_page(requester)));
    }
    while device.step() > 0 {}
    records.push(device.doorbell_record(responder).map(|record| record[0]));
    let violations = device.take_violations();
    assert!(violations.is_empty(), "{violations:#?}\n{round:?}");

    let mut outcomes = side.poll(round);
    // Only the order within each queue is promised.
    outcomes.sort_by_key(|outcome| outcome.id & RECEIVE_ID);
    let (mut sends, mut receives) = (
        device.take_send_wqes(requester),
        device.take_receive_wqes(responder),
    );
    let mut posted = 0;
    let doorbells = round.groups.iter().zip(registers).map(|(group, page)| {
        posted += group.requests.len();
        doorbell(&page.unwrap(), &sends[posted - 1])
    });
    let doorbells = doorbells.collect();
    let names = side.names();
    for (wqe, request) in sends.iter_mut().zip(round.requests()) {
        let has_bit = wqe[FLAGS] & COMPLETION_BIT != 0;
        assert!(has_bit || !request.signaled, "{request:?} is not signalled");
        names.send_wqe(wqe, setup.transport);
    }
    for wqe in &mut receives {
        names.receive_wqe(wqe, setup.is_shared());
    }
    names.buffers.clear();
    Seen {
        sends,
        receives,
        doorbells,
        records,
        outcomes,
    }
}

/// What one doorbell, whose last WQE is `wqe`, did to a blank UAR page.
fn doorbell(page: &[u8], wqe: &[u8]) -> Doorbell {
    const BLANK: [u8; 256] = [0; 256];
    let halves = page.chunks(BLANK.len()).enumerate();
    let written: Vec<_> = halves.filter(|(_, half)| *half != BLANK).collect();
    let [(index, half)] = written[..] else {
        panic!("one doorbell wrote {} halves", written.len());
    };
    let copied = half[8..] != BLANK[8..];
    let len = if copied { wqe.len() } else { 8 };
    assert!(half[..len] == wqe[..len], "{}", beside(&half[..len], wqe));
    Doorbell {
        second_half: index % 2 == 1,
        copied,
    }
}

/// Two WQEs, a segment to a line.
fn beside(left: &[u8], right: &[u8]) -> String {
    let mut text = format!("{} bytes against {}\n", left.len(), right.len());
    for (left, right) in left.chunks(16).zip(right.chunks(16)) {
        let mark = if left == right { "  " } else { "!=" };
        writeln!(text, "{left:02x?} {mark} {right:02x?}").unwrap();
    }
    text
}
