//! Two connected queue pairs: the single-queue cases.

use std::hint::black_box;

use anyhow::{Result, ensure};
use mlx5_direct::{
    CompletionQueue, PostError, QueuePair, RemoteAddress, Request, SharedReceiveQueue,
};

use super::BATCH;
use super::site::{LONGEST, PATTERN, Site, check_ids, run_device};
use super::tier::{MESSAGE, Tier};
use crate::{Meter, ROUND};

pub struct Link<T> {
    sender: QueuePair,
    receiver: QueuePair,
    shared: Option<SharedReceiveQueue>,
    outgoing: T,
    incoming: T,
    site: Site,
}

#[inline(never)]
fn write_arrays<const N: usize, const PER_DOORBELL: usize>(
    qp: &mut QueuePair,
    bytes: &[u8; N],
    target: RemoteAddress,
) -> Result<(), PostError> {
    let write = |id: usize| {
        Request::write(bytes, target.offset(id * N))
            .id(id as u64)
            .signaled()
    };
    for start in (0..ROUND).step_by(PER_DOORBELL) {
        if PER_DOORBELL == 1 {
            qp.post(write(start))?;
        } else {
            let mut batch = qp.batch();
            for id in start..start + PER_DOORBELL {
                batch.post(write(id))?;
            }
        }
    }
    Ok(())
}

#[inline(never)]
fn write_slices(qp: &mut QueuePair, bytes: &[u8], target: RemoteAddress) -> Result<(), PostError> {
    for id in 0..ROUND {
        let remote = target.offset(id * bytes.len());
        qp.post(Request::write(bytes, remote).id(id as u64).signaled())?;
    }
    Ok(())
}

#[inline(never)]
fn send<T: Tier, const PER_DOORBELL: usize>(
    qp: &mut QueuePair,
    memory: &mut T,
) -> Result<(), PostError> {
    let request = |(id, piece): (usize, T::Piece)| Request::send(piece).id(id as u64).signaled();
    // SAFETY: a rig drops its queue pairs before its memory, and reads that between rounds only.
    unsafe {
        if PER_DOORBELL == 1 {
            for next in (0..ROUND).zip(memory.pieces(0)) {
                qp.post_raw(request(next)).map_err(Into::into)?;
            }
            return Ok(());
        }
        for start in (0..ROUND).step_by(PER_DOORBELL) {
            let mut batch = qp.batch();
            for next in (start..start + PER_DOORBELL).zip(memory.pieces(start)) {
                batch.post_raw(request(next)).map_err(Into::into)?;
            }
        }
    }
    Ok(())
}

macro_rules! receive_loop {
    ($name:ident, $queue:ty) => {
        #[inline(never)]
        pub fn $name<T: Tier>(queue: &mut $queue, memory: &mut T) -> Result<(), PostError> {
            for start in (0..ROUND).step_by(BATCH) {
                let mut batch = queue.receive_batch();
                for (id, piece) in (start..start + BATCH).zip(memory.pieces(start)) {
                    // SAFETY: as in `send`.
                    unsafe { batch.receive_raw(piece, id as u64) }.map_err(Into::into)?;
                }
            }
            Ok(())
        }
    };
}

receive_loop!(receive_own, QueuePair);
receive_loop!(receive_shared, SharedReceiveQueue);
receive_loop!(
    receive_datagrams,
    QueuePair<mlx5_direct::transport::Datagram>
);

/// Adds up ids and lengths, as [`Tier::poll`] does.
#[inline(never)]
fn take_and_repost<T: Tier>(
    cq: &CompletionQueue,
    qp: &mut QueuePair,
    memory: &mut T,
) -> Result<u64> {
    let mut sum: u64 = 0;
    for done in cq.poll() {
        let done = done?;
        let id = done.id();
        sum += id + done.received_len().unwrap_or(0) as u64;
        memory.put_back(done);
        if let Some(piece) = memory.pieces(id as usize % ROUND).next() {
            // SAFETY: as in `send`.
            unsafe { qp.receive_raw(piece, id) }.map_err(Into::into)?;
        }
    }
    Ok(sum)
}

#[inline(never)]
fn poll_empty(cq: &CompletionQueue, handle: fn(u64)) -> Result<()> {
    for _ in 0..ROUND {
        if let Some(done) = cq.poll().next() {
            handle(done?.id());
        }
    }
    Ok(())
}

impl<T: Tier> Link<T> {
    pub fn open(site: Site) -> Result<Self> {
        Self::with(site, None, 64)
    }

    pub fn open_wide(site: Site) -> Result<Self> {
        Self::with(site, None, LONGEST)
    }

    pub fn open_shared(site: Site) -> Result<Self> {
        let shared = site
            .worker
            .shared_receive_queue(&site.receives)
            .depth(ROUND)
            .build()?;
        Self::with(site, Some(shared), 64)
    }

    fn with(site: Site, shared: Option<SharedReceiveQueue>, inline: usize) -> Result<Self> {
        let worker = &site.worker;
        let sender = worker
            .reliable(&site.sends)
            .send_depth(ROUND)
            .receive_depth(0);
        let receiver = worker.reliable(&site.receives).receive_depth(ROUND);
        let mut sender = sender.max_inline(inline).build()?;
        let mut receiver = match &shared {
            Some(shared) => receiver.shared_receive_queue(shared).build()?,
            None => receiver.build()?,
        };
        sender.connect(&receiver.endpoint())?;
        receiver.connect(&sender.endpoint())?;
        let mut incoming = T::new(worker, MESSAGE)?;
        incoming.fill(0);
        Ok(Self {
            sender,
            receiver,
            shared,
            outgoing: T::new(worker, MESSAGE)?,
            incoming,
            site,
        })
    }

    fn post_receives(&mut self) -> Result<(), PostError> {
        match &mut self.shared {
            Some(shared) => receive_shared(shared, &mut self.incoming),
            None => receive_own(&mut self.receiver, &mut self.incoming),
        }
    }

    fn post_sends(&mut self) -> Result<(), PostError> {
        send::<T, BATCH>(&mut self.sender, &mut self.outgoing)
    }

    fn complete_sends(&mut self) -> Result<()> {
        run_device();
        check_ids(self.outgoing.poll::<false>(&self.site.sends)?, 0)
    }

    fn complete_receives(&mut self) -> Result<()> {
        let sum = self.incoming.poll::<true>(&self.site.receives)?;
        self.incoming.check_received(sum)
    }

    pub fn write_inline<const N: usize, const PER_DOORBELL: usize>(
        &mut self,
        meter: &mut Meter,
    ) -> Result<()> {
        let (bytes, target) = (black_box(&[PATTERN; N]), self.site.target());
        meter.measure(|| write_arrays::<N, PER_DOORBELL>(&mut self.sender, bytes, target))?;
        self.site.complete_inline()?;
        self.site.check_written(N)
    }

    pub fn write_slice<const N: usize>(&mut self, meter: &mut Meter) -> Result<()> {
        let (bytes, target) = (black_box(&[PATTERN; N][..]), self.site.target());
        meter.measure(|| write_slices(&mut self.sender, bytes, target))?;
        self.site.complete_inline()?;
        self.site.check_written(N)
    }

    pub fn send<const PER_DOORBELL: usize>(&mut self, meter: &mut Meter) -> Result<()> {
        self.post_receives()?;
        meter.measure(|| send::<T, PER_DOORBELL>(&mut self.sender, &mut self.outgoing))?;
        self.complete_sends()?;
        self.complete_receives()
    }

    pub fn receive(&mut self, meter: &mut Meter) -> Result<()> {
        meter.measure(|| self.post_receives())?;
        self.post_sends()?;
        self.complete_sends()?;
        self.complete_receives()
    }

    pub fn poll_empty(&mut self, meter: &mut Meter) -> Result<()> {
        let handle: fn(u64) = black_box(|id| panic!("an empty queue completed request {id}"));
        meter.measure(|| poll_empty(&self.site.sends, handle))
    }

    pub fn poll_sends(&mut self, meter: &mut Meter) -> Result<()> {
        self.post_receives()?;
        self.post_sends()?;
        run_device();
        check_ids(
            meter.measure(|| self.outgoing.poll::<false>(&self.site.sends))?,
            0,
        )?;
        self.complete_receives()
    }

    /// One request in eight is signalled; the cost is per request.
    pub fn poll_selective(&mut self, meter: &mut Meter) -> Result<()> {
        let target = self.site.target();
        let mut batch = self.sender.batch();
        for id in 0..ROUND {
            let write = Request::write(&[PATTERN; 8], target.offset(8 * id)).id(id as u64);
            batch.post(if id % 8 == 7 { write.signaled() } else { write })?;
        }
        batch.ring();
        run_device();
        let sum = meter.measure(|| self.outgoing.poll::<false>(&self.site.sends))?;
        ensure!(
            sum == (7..ROUND as u64).step_by(8).sum::<u64>(),
            "a signalled write did not complete"
        );
        self.site.check_written(8)
    }

    /// The queue is kept full, and each buffer goes back as soon as it has completed.
    pub fn repost(&mut self, meter: &mut Meter) -> Result<()> {
        self.post_receives()?;
        self.post_sends()?;
        self.complete_sends()?;
        let (cq, qp) = (&self.site.receives, &mut self.receiver);
        check_ids(
            meter.measure(|| take_and_repost(cq, qp, &mut self.incoming))?,
            MESSAGE,
        )?;
        self.post_sends()?;
        self.complete_sends()?;
        self.complete_receives()
    }

    pub fn poll_receives(&mut self, meter: &mut Meter) -> Result<()> {
        self.post_receives()?;
        self.post_sends()?;
        self.complete_sends()?;
        let sum = meter.measure(|| self.incoming.poll::<true>(&self.site.receives))?;
        self.incoming.check_received(sum)
    }
}
