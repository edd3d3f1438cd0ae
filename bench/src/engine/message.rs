//! Eager messages of one word, from one messenger to another.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Result, ensure};
use mlx5_direct::message::{ANY, MessageError, Messenger, Rank};

use super::site::{Site, check_ids, run_device};
use crate::{Meter, ROUND};

const SENDER: Rank = Rank::new(0);
const RECEIVER: Rank = Rank::new(1);

pub struct Channel {
    sender: Messenger,
    receiver: Messenger,
    source: Vec<u64>,
    target: Vec<u64>,
}

impl Channel {
    pub fn open(site: Site) -> Result<Self> {
        // The device stands still during a round, so the queue must hold all of it.
        let options = Messenger::builder(&site.worker)
            .path(site.worker.path())
            .send_depth(2 * ROUND)
            .linger(Duration::ZERO);
        let (mut sender, mut receiver) = (options.clone().build()?, options.build()?);
        let addresses = (sender.add_peer(RECEIVER)?, receiver.add_peer(SENDER)?);
        sender.connect(RECEIVER, &addresses.1)?;
        receiver.connect(SENDER, &addresses.0)?;
        Ok(Self {
            sender,
            receiver,
            source: (0..ROUND as u64).map(|index| !index).collect(),
            target: vec![0; ROUND],
        })
    }

    /// With the progress that takes in the credits and completions of the round before.
    #[inline(never)]
    fn send_all(&mut self) -> Result<(), MessageError> {
        let to = black_box(RECEIVER);
        self.sender.progress();
        for (tag, word) in self.source.iter().enumerate() {
            self.sender.send(to, tag as u64, word, Duration::ZERO)?;
        }
        Ok(())
    }

    /// With the reposts and the credits that go back. Gives the sum of the tags.
    #[inline(never)]
    fn receive_all(&mut self) -> Result<u64, MessageError> {
        let mut sum: u64 = 0;
        for word in &mut self.target {
            sum += self.receiver.receive(ANY, word, Duration::ZERO)?.tag;
        }
        self.receiver.progress();
        Ok(sum)
    }

    fn finish(&mut self, sum: u64) -> Result<()> {
        run_device();
        ensure!(self.target == self.source, "a message did not arrive");
        self.target.fill(0);
        check_ids(sum, 0)
    }

    pub fn send(&mut self, meter: &mut Meter) -> Result<()> {
        meter.measure(|| self.send_all())?;
        run_device();
        let sum = self.receive_all()?;
        self.finish(sum)
    }

    pub fn receive(&mut self, meter: &mut Meter) -> Result<()> {
        self.send_all()?;
        run_device();
        let sum = meter.measure(|| self.receive_all())?;
        self.finish(sum)
    }
}
