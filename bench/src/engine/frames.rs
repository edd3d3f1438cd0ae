//! Raw Ethernet. A sniffer brings the sender's 64-byte frames back to the receiver.

use std::hint::black_box;

use anyhow::{Result, ensure};
use mlx5_direct::packet::{Flow, Interface, Receiver, Rule, UdpRoute};
use mlx5_direct::transport::Ethernet;
use mlx5_direct::{PortNumber, PostError, Prepared, QueuePair, Request, op};

use super::site::{PATTERN, Site, check_ids, run_device};
use super::tier::Tier;
use crate::{Meter, ROUND};

const FRAME: usize = 64;
type Answer = Prepared<op::Frame, FRAME>;

pub struct Feed<T> {
    sender: QueuePair<Ethernet>,
    _flow: Flow,
    receiver: Receiver,
    tick: [u8; FRAME],
    answer: Answer,
    outgoing: T,
    site: Site,
}

#[inline(never)]
fn send_inline(qp: &mut QueuePair<Ethernet>, frame: &[u8; FRAME]) -> Result<(), PostError> {
    for id in 0..ROUND as u64 {
        qp.post(Request::frame(frame).checksums().id(id).signaled())?;
    }
    Ok(())
}

#[inline(never)]
fn send_registered<T: Tier>(qp: &mut QueuePair<Ethernet>, memory: &mut T) -> Result<(), PostError> {
    for (id, piece) in (0..ROUND as u64).zip(memory.pieces(0)) {
        let request = Request::frame(piece).checksums().id(id).signaled();
        // SAFETY: the memory is this process's, never changes, and outlives the queue pair.
        unsafe { qp.post_raw(request) }.map_err(Into::into)?;
    }
    Ok(())
}

/// Adds up each frame's length and last byte.
#[inline(never)]
fn receive(receiver: &mut Receiver) -> Result<usize> {
    let mut sum: usize = 0;
    for _ in 0..ROUND {
        if let Some(frame) = receiver.poll()? {
            sum += frame.len() + frame.last().map_or(0, |&byte| byte.into());
        }
    }
    Ok(sum)
}

/// Copies eight bytes of each datagram's payload into the end of the answer, and fires it.
#[inline(never)]
fn answer(
    receiver: &mut Receiver,
    qp: &mut QueuePair<Ethernet>,
    answer: &mut Answer,
) -> Result<()> {
    for _ in 0..ROUND {
        if let Some(frame) = receiver.poll()?
            && let Some(price) = frame.udp_payload().and_then(<[u8]>::first_chunk::<8>)
        {
            answer.payload_mut()[FRAME - 8..].copy_from_slice(price);
            qp.fire(answer)?;
        }
    }
    Ok(())
}

impl<T: Tier> Feed<T> {
    pub fn open(site: Site) -> Result<Self> {
        let (worker, interface) = (
            &site.worker,
            Interface::on_port(&site.device, PortNumber::new(1))?,
        );
        let receiver = interface
            .receiver(worker)
            .depth(2 * ROUND)
            .max_frame(FRAME)
            .build()?;
        let route = UdpRoute::new(&interface, 6000, "239.1.1.1:5000".parse()?)?;
        let answer: Answer = route.prepare()?;
        let mut tick: [u8; FRAME] = *answer.payload();
        tick[route.header_len()..].fill(PATTERN);
        Ok(Self {
            sender: interface
                .sender(worker, &site.sends)
                .send_depth(ROUND)
                .max_inline(FRAME)
                .build()?,
            _flow: receiver.attach(&Rule::sniffer())?,
            receiver,
            tick,
            answer,
            outgoing: T::new(worker, FRAME)?,
            site,
        })
    }

    fn queue_frames(&mut self) -> Result<()> {
        send_inline(&mut self.sender, &self.tick)?;
        self.site.complete_inline()
    }

    fn check_received(sum: usize) -> Result<()> {
        ensure!(
            sum == ROUND * (FRAME + usize::from(PATTERN)),
            "a frame did not arrive"
        );
        Ok(())
    }

    pub fn receive(&mut self, meter: &mut Meter) -> Result<()> {
        self.queue_frames()?;
        Self::check_received(meter.measure(|| receive(&mut self.receiver))?)
    }

    pub fn send_inline(&mut self, meter: &mut Meter) -> Result<()> {
        meter.measure(|| send_inline(&mut self.sender, black_box(&self.tick)))?;
        self.site.complete_inline()?;
        Self::check_received(receive(&mut self.receiver)?)
    }

    pub fn send_registered(&mut self, meter: &mut Meter) -> Result<()> {
        meter.measure(|| send_registered(&mut self.sender, &mut self.outgoing))?;
        run_device();
        check_ids(self.outgoing.poll::<false>(&self.site.sends)?, 0)?;
        Self::check_received(receive(&mut self.receiver)?)
    }

    pub fn answer(&mut self, meter: &mut Meter) -> Result<()> {
        self.queue_frames()?;
        self.answer.payload_mut()[FRAME - 8..].fill(0);
        meter.measure(|| answer(&mut self.receiver, &mut self.sender, &mut self.answer))?;
        run_device();
        ensure!(self.site.sends.poll().next().is_none(), "an answer failed");
        // Frees the ring of the unsignalled answers.
        self.sender.flush(0)?;
        run_device();
        ensure!(
            self.site.sends.poll().flatten().count() == 1,
            "the flush did not complete"
        );
        Self::check_received(receive(&mut self.receiver)?)
    }
}
