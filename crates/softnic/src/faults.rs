//! Seeded faults.

use std::time::Duration;

use fastrand::Rng;
use rustix::process::{Signal, getpid, kill_process};

const LONGEST_DELAY_MICROSECONDS: u64 = 200;

/// Faults for [`SoftDevice::set_faults`](crate::SoftDevice::set_faults) to inject.
///
/// On a stepped device without a fabric, the same seed and the same calls give the same faults.
/// A probability of 0 or less means never, and one of 1 or more means always.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Faults {
    seed: u64,
    delay: f64,
    loss: f64,
    scrambled_writes: f64,
    failed_creation: f64,
    failed_creation_after: Option<u64>,
    port_down_after: Option<u64>,
    killed_after: Option<u64>,
}

impl Faults {
    /// No faults yet.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            ..Self::default()
        }
    }

    /// Holds a packet back, and its QP's later ones with it, for up to 200 µs or for one step.
    pub fn delay(mut self, probability: f64) -> Self {
        self.delay = probability;
        self
    }

    /// Loses a UC or UD packet, or an Ethernet frame. Its send still completes.
    pub fn loss(mut self, probability: f64) -> Self {
        self.loss = probability;
        self
    }

    /// Lands the aligned 8-byte words of an RDMA write packet in a random order.
    ///
    /// On RC, half of them land 50 µs or one step before the rest. All land before the packet is
    /// acknowledged, and before the QP's next packet.
    pub fn scrambled_writes(mut self, probability: f64) -> Self {
        self.scrambled_writes = probability;
        self
    }

    /// Fails a command that creates or registers an object with `ENOMEM`.
    pub fn failed_creation(mut self, probability: f64) -> Self {
        self.failed_creation = probability;
        self
    }

    /// Lets `count` such commands succeed, and fails the next one only.
    pub fn failed_creation_after(mut self, count: u64) -> Self {
        self.failed_creation_after = Some(count);
        self
    }

    /// Lets the device send `packets`, and then takes down the port of the next one.
    pub fn port_down_after(mut self, packets: u64) -> Self {
        self.port_down_after = Some(packets);
        self
    }

    /// Lets the device send `packets`, and then kills **this process** with `SIGKILL`.
    ///
    /// It is for the peer of the program under test. Packets that have not left the process by
    /// then are lost with it.
    pub fn killed_after(mut self, packets: u64) -> Self {
        self.killed_after = Some(packets);
        self
    }

    /// Reads a list of `name=value`, in which each name is that of a method.
    pub(crate) fn parse(list: &str) -> Option<Self> {
        let mut items = list.split(',').filter(|item| !item.trim().is_empty());
        items.try_fold(Self::default(), |faults, item| {
            let (name, value) = item.split_once('=')?;
            let count = value.trim().parse().ok();
            let probability = value
                .trim()
                .parse()
                .ok()
                .filter(|p| (0.0..=1.0).contains(p));
            Some(match name.trim().replace('-', "_").as_str() {
                "seed" => Self {
                    seed: count?,
                    ..faults
                },
                "delay" => faults.delay(probability?),
                "loss" => faults.loss(probability?),
                "scrambled_writes" => faults.scrambled_writes(probability?),
                "failed_creation" => faults.failed_creation(probability?),
                "failed_creation_after" => faults.failed_creation_after(count?),
                "port_down_after" => faults.port_down_after(count?),
                "killed_after" => faults.killed_after(count?),
                _ => return None,
            })
        })
    }
}

/// Decides, event by event, whether a fault strikes.
pub(crate) struct Injector {
    faults: Faults,
    random: Rng,
}

impl Injector {
    pub fn new(faults: Faults) -> Self {
        Self {
            random: Rng::with_seed(faults.seed),
            faults,
        }
    }

    pub fn delay(&mut self) -> Option<Duration> {
        let strikes = self.strikes(self.faults.delay);
        strikes.then(|| Duration::from_micros(self.random.u64(1..=LONGEST_DELAY_MICROSECONDS)))
    }

    pub fn loses_packet(&mut self) -> bool {
        self.strikes(self.faults.loss)
    }

    /// The parts of a write in a random order, if it is to be scrambled.
    pub fn scramble<T>(&mut self, parts: impl FnOnce() -> Vec<T>) -> Option<Vec<T>> {
        let mut parts = self.strikes(self.faults.scrambled_writes).then(parts)?;
        self.random.shuffle(&mut parts);
        Some(parts)
    }

    pub fn fails_creation(&mut self) -> bool {
        count_down(&mut self.faults.failed_creation_after)
            | self.strikes(self.faults.failed_creation)
    }

    /// Counts a packet that is about to be sent, and returns whether its port goes down first.
    pub fn count_packet(&mut self) -> bool {
        if count_down(&mut self.faults.killed_after) {
            // A process may always signal itself.
            let _ = kill_process(getpid(), Signal::KILL);
        }
        count_down(&mut self.faults.port_down_after)
    }

    fn strikes(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.random.f64() < probability
    }
}

fn count_down(left: &mut Option<u64>) -> bool {
    let reached = *left == Some(0);
    *left = left.and_then(|left| left.checked_sub(1));
    reached
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_may_have_spaces_and_hyphens() {
        let parsed = Faults::parse("seed = 7, loss=0.25 ,port-down-after=3,");
        assert_eq!(parsed, Some(Faults::new(7).loss(0.25).port_down_after(3)));
    }

    #[test]
    fn unknown_names_and_impossible_values_are_refused() {
        for list in ["lose=0.1", "loss", "loss=2", "loss=nan", "seed=-1"] {
            assert_eq!(Faults::parse(list), None, "{list}");
        }
    }
}
