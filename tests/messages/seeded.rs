//! Random traffic among three messengers with tiny queues. `MLX5_DIRECT_TEST_SEEDS=FROM..TO` runs
//! other seeds.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use mlx5_softnic::Faults;

use crate::net::*;

const NODES: u32 = 3;
const MESSAGES: u64 = 30;
const LONGEST: usize = 12_000;

on_both_paths!(every_message_arrives_once_intact_and_in_order);

fn seeds(usual: Range<u64>) -> Range<u64> {
    std::env::var("MLX5_DIRECT_TEST_SEEDS").map_or(usual, |range| {
        let (from, to) = range.split_once("..").expect("seeds are FROM..TO");
        from.trim().parse().unwrap()..to.trim().parse().unwrap()
    })
}

fn every_message_arrives_once_intact_and_in_order(lab: &Lab) -> Outcome {
    for seed in seeds(0..3) {
        assert_eq!(run(lab, seed, || {}), 0, "seed {seed}");
    }
    Ok(())
}

/// The messages from one node to another.
struct Flow {
    from: Rank,
    to: Rank,
    seed: u64,
    sends: Vec<Transfer<Pieces<Vec<u8>>>>,
    started: u64,
    /// What the sender's closing flush said.
    flushed: Option<Result<(), MessageError>>,
    receives: VecDeque<Transfer<Pieces<Vec<u8>>>>,
    /// For each message in turn, whether it arrived.
    fates: Vec<bool>,
}

fn random_pieces(random: &mut Rng, bytes: Vec<u8>) -> Pieces<Vec<u8>> {
    let count = [1, 1, 1, 4, 40][random.usize(..5)];
    let size = bytes.len().div_ceil(count).max(1);
    // A gap after each piece keeps them from being joined.
    let spread: Vec<u8> = bytes
        .chunks(size)
        .flat_map(|it| [it, &[0]].concat())
        .collect();
    let ranges = bytes.chunks(size).enumerate();
    Pieces::new(
        spread,
        ranges.map(|(at, it)| at * (size + 1)..at * (size + 1) + it.len()),
    )
}

impl Flow {
    fn len(&self, tag: u64) -> usize {
        let mut random = Rng::with_seed(self.seed ^ tag << 32);
        let most = [16, 80, 300, 3000, LONGEST][random.usize(..5)];
        random.usize(..=most)
    }

    fn message(&self, tag: u64) -> Vec<u8> {
        pattern(self.seed + tag, self.len(tag))
    }

    fn send(&mut self, net: &mut Net, random: &mut Rng) {
        let (sender, tag) = (&mut net[self.from], self.started);
        if tag == MESSAGES {
            let flushed = self.flushed.unwrap_or_else(|| sender.flush(self.to, NOW));
            self.flushed = Some(flushed).filter(|it| *it != Err(MessageError::TimedOut));
            return;
        }
        let message = self.message(tag);
        sender.set_protocol(RENDEZVOUS.get(random.usize(..9)).copied());
        if message.len() <= 64 && random.bool() {
            sender.set_protocol(None);
            let refused =
                sender.send(self.to, tag, &message[..], NOW) == Err(MessageError::TimedOut);
            self.started += u64::from(!refused);
        } else {
            self.sends
                .push(sender.start_send(self.to, tag, random_pieces(random, message)));
            self.started += 1;
        }
    }

    fn receive(&mut self, net: &mut Net, random: &mut Rng) {
        let (receiver, tag) = (&mut net[self.to], self.fates.len() as u64);
        if let Some(outcome) = self.receives.front().and_then(Transfer::outcome) {
            let pieces = self.receives.pop_front().unwrap().into_buffer().unwrap();
            // No byte of a message is zero.
            let bytes: Vec<u8> = pieces
                .buffer
                .into_iter()
                .filter(|&byte| byte != 0)
                .collect();
            return self.record(outcome, &bytes);
        }
        let next = tag + self.receives.len() as u64;
        if next == MESSAGES || self.receives.len() > 3 {
            return;
        }
        let len = self.len(next);
        let is_eager = |it: Envelope| it.protocol == Protocol::Eager;
        if self.receives.is_empty() && random.bool() {
            if receiver.probe(self.from, NOW).is_ok_and(is_eager) {
                let mut bytes = vec![0u8; len];
                let outcome = receiver.receive(self.from, &mut bytes[..], NOW);
                self.record(outcome, &bytes);
            }
        } else {
            let room = vec![0; len + random.usize(..3)];
            let receiving = receiver.start_receive(self.from, random_pieces(random, room));
            self.receives.push_back(receiving);
        }
    }

    fn record(&mut self, outcome: Result<Envelope, MessageError>, bytes: &[u8]) {
        let tag = self.fates.len() as u64;
        match outcome {
            Ok(envelope) => {
                assert_eq!((envelope.peer, envelope.tag), (self.from, tag));
                assert!(
                    envelope.len == bytes.len() && bytes == self.message(tag),
                    "{envelope:?}"
                );
            }
            Err(error) => assert!(matches!(error, MessageError::Lost { .. }), "{error}"),
        }
        self.fates.push(outcome.is_ok());
    }

    fn is_over(&self) -> bool {
        let sent = self.sends.iter().all(|send| send.outcome().is_some());
        sent && self.flushed.is_some() && self.fates.len() as u64 == MESSAGES
    }

    /// How many messages did not arrive. If any, the sender must have been told.
    fn losses(&self) -> usize {
        let losses = self.fates.iter().filter(|&&arrived| !arrived).count();
        let mut outcomes = self.sends.iter().filter_map(Transfer::outcome);
        let told = self.flushed != Some(Ok(())) || outcomes.any(|it| it.is_err());
        assert!(told || losses == 0, "{losses} were lost in silence");
        losses + usize::from(told)
    }
}

/// Gives the number of losses, real or feared. It fails by waiting in vain if there is a deadlock.
fn run(lab: &Lab, seed: u64, inject: impl FnOnce()) -> usize {
    run_with(lab, seed, Duration::from_secs(100), inject)
}

fn run_with(lab: &Lab, seed: u64, peer_timeout: Duration, inject: impl FnOnce()) -> usize {
    println!("seed {seed}");
    let mut random = Rng::with_seed(seed);
    let options = (0..NODES).map(|_| {
        small(lab)
            .eager_limit(random.usize(64..=1024))
            .credits(random.usize(1..=6))
            .copy_window(random.usize(1..=4))
            .receive_buffers(random.usize(1..=6))
            .send_buffers(random.usize(1..=6))
            .send_depth(random.usize(1..=6))
            .completions(random.usize(1..=8))
            .peer_timeout(peer_timeout)
            .connect_options(ConnectOptions::new().rnr_timer(1))
    });
    let mut net = Net::of(lab, options);
    inject();
    let pairs = (0..NODES * NODES).filter(|pair| pair / NODES != pair % NODES);
    let flows = pairs.map(|pair| Flow {
        from: Rank::new(pair / NODES),
        to: Rank::new(pair % NODES),
        seed: random.u64(..1 << 32),
        sends: Vec::new(),
        started: 0,
        flushed: None,
        receives: VecDeque::new(),
        fates: Vec::new(),
    });
    let mut flows: Vec<Flow> = flows.collect();
    let settled = |flows: &[Flow]| flows.iter().map(|flow| flow.fates.len()).sum::<usize>();
    while !flows.iter().all(Flow::is_over) {
        let before = settled(&flows);
        lab.until("the next message, or the end", || {
            for _ in 0..random.usize(1..30) {
                let flow = random.choice(&mut flows).unwrap();
                match random.u8(..3) {
                    0 => flow.send(&mut net, &mut random),
                    1 => flow.receive(&mut net, &mut random),
                    _ => _ = net[flow.to].progress(),
                }
            }
            (settled(&flows) > before || flows.iter().all(Flow::is_over)).then_some(())
        });
    }
    flows.iter().map(Flow::losses).sum()
}

mod soft {
    use super::*;

    on_both_paths!(
        delays_and_failed_registrations_lose_nothing on stepped(),
        a_fatal_fault_is_told_to_the_sender on stepped(),
    );

    fn faults(seed: u64) -> Faults {
        Faults::new(seed).delay(0.2).failed_creation(0.3)
    }

    fn delays_and_failed_registrations_lose_nothing(lab: &Lab) -> Outcome {
        for seed in seeds(100..110) {
            assert_eq!(run(lab, seed, || lab.nic().set_faults(faults(seed))), 0);
            lab.nic().set_faults(Faults::default());
        }
        Ok(())
    }

    fn a_fatal_fault_is_told_to_the_sender(lab: &Lab) -> Outcome {
        for seed in seeds(200..208) {
            let fatal = faults(seed).port_down_after(Rng::with_seed(seed).u64(..400));
            let peer_timeout = Duration::from_millis(100);
            assert!(run_with(lab, seed, peer_timeout, || lab.nic().set_faults(fatal)) > 0);
            lab.nic().set_faults(Faults::default());
            lab.nic().set_port_up(1, true);
        }
        Ok(())
    }
}
