//! A datagram queue pair that sends to another.

use anyhow::Result;
use mlx5_direct::transport::Datagram;
use mlx5_direct::{Destination, PostError, QueuePair, Request};

use super::link::receive_datagrams;
use super::site::{Site, check_ids, run_device};
use super::tier::{MESSAGE, Tier};
use crate::{Meter, ROUND};

const HEADER: usize = 40;

pub struct Datagrams<T> {
    sender: QueuePair<Datagram>,
    receiver: QueuePair<Datagram>,
    destination: Destination,
    outgoing: T,
    incoming: T,
    site: Site,
}

#[inline(never)]
fn send<T: Tier>(
    qp: &mut QueuePair<Datagram>,
    memory: &mut T,
    to: &Destination,
) -> Result<(), PostError> {
    for (id, piece) in (0..ROUND).zip(memory.pieces(0)) {
        let request = Request::send(piece).id(id as u64).signaled().to(to);
        // SAFETY: the queue pairs are dropped before the memory, which is read between rounds.
        unsafe { qp.post_raw(request) }.map_err(Into::into)?;
    }
    Ok(())
}

impl<T: Tier> Datagrams<T> {
    pub fn open(site: Site) -> Result<Self> {
        let worker = &site.worker;
        let sender = worker
            .datagram(&site.sends)
            .send_depth(ROUND)
            .receive_depth(0)
            .build()?;
        let receiver = worker
            .datagram(&site.receives)
            .receive_depth(ROUND)
            .build()?;
        let mut incoming = T::new(worker, HEADER + MESSAGE)?;
        incoming.fill(0);
        Ok(Self {
            destination: sender.destination(&receiver.endpoint())?,
            sender,
            receiver,
            outgoing: T::new(worker, MESSAGE)?,
            incoming,
            site,
        })
    }

    pub fn send(&mut self, meter: &mut Meter) -> Result<()> {
        receive_datagrams(&mut self.receiver, &mut self.incoming)?;
        meter.measure(|| send(&mut self.sender, &mut self.outgoing, &self.destination))?;
        run_device();
        check_ids(self.outgoing.poll::<false>(&self.site.sends)?, 0)?;
        let sum = self.incoming.poll::<true>(&self.site.receives)?;
        self.incoming.check_received(sum)
    }
}
