//! Many queue pairs on one completion queue and one shared receive queue.

use anyhow::Result;
use mlx5_direct::{QueuePair, Request, SharedReceiveQueue};

use super::link::receive_shared;
use super::site::{Site, check_ids, run_device};
use super::tier::{MESSAGE, Tier};
use crate::{Meter, ROUND};

/// Shares no factor with a count of queue pairs, so that the turns visit each of them.
const STRIDE: usize = 3_067;

/// Each queue pair is connected to itself, so that it has sends and receives to complete.
pub struct FanIn<T> {
    qps: Vec<QueuePair>,
    turn: usize,
    shared: SharedReceiveQueue,
    outgoing: T,
    incoming: T,
    site: Site,
}

impl<T: Tier> FanIn<T> {
    pub fn open(site: Site, count: usize) -> Result<Self> {
        let worker = &site.worker;
        let shared = worker
            .shared_receive_queue(&site.receives)
            .depth(ROUND)
            .build()?;
        let qps = (0..count).map(|_| -> Result<QueuePair> {
            let builder = worker.reliable(&site.sends).shared_receive_queue(&shared);
            let mut qp = builder
                .send_depth(ROUND.div_ceil(count))
                .max_inline(0)
                .build()?;
            qp.connect(&qp.endpoint())?;
            Ok(qp)
        });
        let mut incoming = T::new(worker, MESSAGE)?;
        incoming.fill(0);
        Ok(Self {
            qps: qps.collect::<Result<_>>()?,
            turn: 0,
            outgoing: T::new(worker, MESSAGE)?,
            incoming,
            shared,
            site,
        })
    }

    /// Leaves a round of completions on each queue, no two in a row from one queue pair.
    fn exchange(&mut self) -> Result<()> {
        receive_shared(&mut self.shared, &mut self.incoming)?;
        let count = self.qps.len();
        for (id, piece) in (0..ROUND).zip(self.outgoing.pieces(0)) {
            self.turn = (self.turn + STRIDE) % count;
            let request = Request::send(piece).id(id as u64).signaled();
            // SAFETY: the queue pairs are dropped before the memory, which is read between rounds.
            unsafe { self.qps[self.turn].post_raw(request) }.map_err(Into::into)?;
            // Otherwise the device would take each queue pair's requests together.
            if (id + 1).is_multiple_of(count) {
                run_device();
            }
        }
        run_device();
        Ok(())
    }

    pub fn poll_sends(&mut self, meter: &mut Meter) -> Result<()> {
        self.exchange()?;
        check_ids(
            meter.measure(|| self.outgoing.poll::<false>(&self.site.sends))?,
            0,
        )?;
        let sum = self.incoming.poll::<true>(&self.site.receives)?;
        self.incoming.check_received(sum)
    }

    pub fn poll_receives(&mut self, meter: &mut Meter) -> Result<()> {
        self.exchange()?;
        check_ids(self.outgoing.poll::<false>(&self.site.sends)?, 0)?;
        let sum = meter.measure(|| self.incoming.poll::<true>(&self.site.receives))?;
        self.incoming.check_received(sum)
    }
}
