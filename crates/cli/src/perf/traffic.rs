//! The measured loops of one lane.
//!
//! Messages are numbered from zero through the whole run. Where the responder has to take each one,
//! it returns credit for them in empty messages, so that no message finds it without a receive.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use mlx5_direct::{RemoteAddress, RemoteRegion, Request, op};

use super::crew::Crew;
use super::lane::{Role, Run};
use super::plan::Op;
use super::samples::{Samples, latency_histogram};
use super::slots::Slots;
use crate::channel::{Channel, Transport};
use crate::pace::Pace;

pub struct Traffic<'a> {
    run: &'a Run<'a>,
    crew: &'a Crew,
    index: usize,
    channel: Channel,
    slots: Slots,
    remote: RemoteAddress,
    pace: Pace,
    /// Whether each message takes one of the peer's receives.
    takes_receive: bool,
    /// Every request of this side that is numbered below this has finished.
    finished: u64,
    receives_posted: u64,
}

impl<'a> Traffic<'a> {
    pub fn new(
        run: &'a Run<'a>,
        crew: &'a Crew,
        index: usize,
        channel: Channel,
        slots: Slots,
        remote: RemoteRegion,
    ) -> Result<Self> {
        let (plan, layout) = (run.plan, slots.layout);
        let remote = remote.at(0, layout.bytes());
        let mut traffic = Self {
            run,
            crew,
            index,
            channel,
            slots,
            remote: remote.context("the peer's region is too small for the plan")?,
            pace: Pace::new(run.side.nic.is_soft),
            // Only a completion promises that all of a write has landed, or on UC that any has.
            takes_receive: match plan.op {
                Op::Send | Op::Message => true,
                Op::Write => plan.verify || run.size == 0 || plan.transport == Transport::Uc,
                Op::Read | Op::Atomic => false,
            },
            finished: 0,
            receives_posted: 0,
        };
        if traffic.takes_receive {
            (0..layout.depth).try_for_each(|_| traffic.post_receive())?;
        }
        if plan.verify && plan.op == Op::Read && run.role == Role::Responder {
            for slot in 0..layout.slots() as u64 {
                traffic.slots.fill_source(slot, traffic.read_seed(slot))?;
            }
        }
        Ok(traffic)
    }

    pub fn run(&mut self) -> Result<Samples> {
        let (plan, initiates) = (self.run.plan, self.run.role == Role::Initiator);
        let mut samples = Samples {
            inline: self.slots.is_inline(),
            ..Samples::default()
        };
        let mut next = 0;
        let mut take = |count: u64| {
            next += count;
            next - count..next
        };
        if plan.measures_latency() {
            let (warmup, measured) = (take(plan.warmup), take(plan.iters));
            if initiates {
                let mut histogram = latency_histogram()?;
                self.one_by_one(warmup, &mut histogram)?;
                histogram.reset();
                self.line_up()?;
                self.one_by_one(measured, &mut histogram)?;
                samples.latency = Some(histogram);
                self.line_up()?;
            } else if self.is_answered() {
                self.answer(warmup.start..measured.end)?;
            }
        }
        if plan.measures_bandwidth() {
            let (warmup, measured) = (take(plan.warmup), take(plan.iters));
            if initiates {
                self.stream(warmup)?;
                self.line_up()?;
                let start = Instant::now();
                self.stream(measured)?;
                samples.streaming = Some(start..Instant::now());
            } else if self.takes_receive {
                self.absorb(warmup)?;
                self.absorb(measured)?;
            }
        }
        Ok(samples)
    }

    /// At the responder, once the initiator is done.
    pub fn closing_check(&self) -> Result<()> {
        let (plan, found) = (self.run.plan, self.slots.word(0));
        let added = plan.requests_per_thread();
        ensure!(
            !plan.verify || plan.op != Op::Atomic || found == added,
            "verification failed: the counter is {found} after {added} additions"
        );
        Ok(())
    }

    /// Whether latency is half of a ping-pong, rather than the time to a completion.
    fn is_answered(&self) -> bool {
        matches!(self.run.plan.op, Op::Send | Op::Write)
    }

    fn one_by_one(&mut self, numbers: Range<u64>, histogram: &mut Histogram<u64>) -> Result<()> {
        for number in numbers {
            self.prepare_alone(number)?;
            let start = Instant::now();
            self.post_alone(number)?;
            let nanoseconds = if self.is_answered() {
                let length = self.await_message(number)?;
                let round_trip = start.elapsed();
                self.accept_message(number, length)?;
                round_trip.as_nanos() / 2
            } else {
                while self.reap()? <= number {
                    self.idle()?;
                }
                let elapsed = start.elapsed();
                self.check_fetched(number..number + 1)?;
                elapsed.as_nanos()
            };
            histogram.saturating_record(nanoseconds as u64);
            self.progressed(number + 1)?;
        }
        Ok(())
    }

    fn answer(&mut self, numbers: Range<u64>) -> Result<()> {
        for number in numbers {
            let length = self.await_message(number)?;
            self.accept_message(number, length)?;
            self.prepare_alone(number)?;
            self.post_alone(number)?;
            self.pace.progressed();
        }
        Ok(())
    }

    /// How many messages one completion or one credit stands for. A full window less this still
    /// leaves room for a batch.
    fn stride(&self) -> u64 {
        let layout = &self.slots.layout;
        (layout.depth / 4).clamp(1, layout.depth - layout.batch + 1) as u64
    }

    fn stream(&mut self, numbers: Range<u64>) -> Result<()> {
        let (layout, stride, end) = (self.slots.layout, self.stride(), numbers.end);
        let (mut posted, mut retired) = (numbers.start, numbers.start);
        let mut credited = if self.takes_receive { posted } else { end };
        let mut next_signal = (posted + stride).min(end);
        while retired < end {
            let before = posted + retired;
            loop {
                let count = (end - posted).min(layout.batch as u64);
                if count == 0 || posted + count - retired > layout.depth as u64 {
                    break;
                }
                let batch = posted..posted + count;
                self.prepare(batch.clone())?;
                let signals = batch.end >= next_signal;
                posted += self.post(batch.clone(), signals)?;
                if posted < batch.end {
                    break;
                }
                while next_signal <= posted && next_signal < end {
                    next_signal = (next_signal + stride).min(end);
                }
            }
            while credited < end && self.take_receive()?.is_some() {
                self.post_receive()?;
                credited = (credited + stride).min(end);
            }
            let done = self.reap()?.min(credited).max(retired);
            self.check_fetched(retired..done)?;
            retired = done;
            match posted + retired == before {
                true => self.idle()?,
                false => self.progressed(retired)?,
            }
        }
        Ok(())
    }

    fn absorb(&mut self, numbers: Range<u64>) -> Result<()> {
        let stride = self.stride();
        let mut owed = 0;
        for number in numbers.clone() {
            let length = self.await_message(number)?;
            self.accept_message(number, length)?;
            self.pace.progressed();
            owed += 1;
            if owed == stride || number + 1 == numbers.end {
                while self.channel.send(1, |_| Request::send(()))? == 0 {
                    self.reap()?;
                    self.idle()?;
                }
                owed = 0;
            }
        }
        Ok(())
    }

    fn line_up(&mut self) -> Result<()> {
        self.crew.line_up(|| {
            self.pace.idle();
            self.crew.check_wanted()
        })?;
        self.pace.progressed();
        Ok(())
    }

    /// Differs with the lane, the direction and the message.
    fn seed(&self, from: Role, number: u64) -> u64 {
        (self.index as u64) << 56 | (from as u64) << 55 | number
    }

    /// What is read stays as it is for the whole run, so it goes by the slot.
    fn read_seed(&self, number: u64) -> u64 {
        self.seed(Role::Responder, self.slots.layout.slot(number) as u64)
    }

    #[inline]
    fn prepare(&mut self, numbers: Range<u64>) -> Result<()> {
        if !self.run.plan.verify {
            return Ok(());
        }
        for number in numbers {
            match self.run.plan.op {
                Op::Read => self.slots.spoil_sink(number, self.read_seed(number))?,
                Op::Atomic => self
                    .slots
                    .set_word(self.slots.layout.sink(number), !number)?,
                Op::Send | Op::Write | Op::Message => {
                    let seed = self.seed(self.run.role, number);
                    self.slots.fill_source(number, seed)?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn prepare_alone(&mut self, number: u64) -> Result<()> {
        match self.is_answered() && !self.takes_receive {
            true => self.slots.mark_source(number, self.run.role),
            false => self.prepare(number..number + 1),
        }
    }

    #[inline]
    fn post_alone(&mut self, number: u64) -> Result<()> {
        while self.post(number..number + 1, false)? == 0 {
            self.reap()?;
            self.idle()?;
        }
        Ok(())
    }

    /// Posts under one doorbell, and tells how many there was room for. A request that is not
    /// inline always yields a completion; with `signals`, the last one does in any case.
    #[inline]
    fn post(&mut self, numbers: Range<u64>, signals: bool) -> Result<u64> {
        let (channel, slots, layout) = (&mut self.channel, &self.slots, &self.slots.layout);
        let (count, remote) = ((numbers.end - numbers.start) as usize, self.remote);
        let takes_receive = self.takes_receive;
        macro_rules! post {
            ($kind:ident, |$number:ident| $request:expr) => {
                channel.$kind(count, |index| {
                    let $number = numbers.start + index as u64;
                    let request = $request.id($number + 1);
                    if signals && index + 1 == count {
                        request.signaled()
                    } else {
                        request
                    }
                })
            };
        }
        let sink = |number| remote.offset(layout.sink(number));
        let posted = match (self.run.plan.op, slots.is_inline()) {
            (Op::Send, true) => post!(send, |n| Request::send(slots.inline_source(n))),
            (Op::Send, false) => post!(send, |n| Request::send(slots.source(n))),
            (Op::Write, true) => post!(write, |n| {
                announced(
                    Request::write(slots.inline_source(n), sink(n)),
                    takes_receive,
                )
            }),
            (Op::Write, false) => post!(write, |n| {
                announced(Request::write(slots.source(n), sink(n)), takes_receive)
            }),
            (Op::Read, _) => post!(read, |n| {
                Request::read(slots.sink(n), remote.offset(layout.source(n)))
            }),
            (Op::Atomic, _) => post!(atomic, |n| Request::fetch_add(slots.sink(n), remote, 1)),
            (Op::Message, _) => bail!("messages have a lane of their own"),
        };
        Ok(posted? as u64)
    }

    /// Takes the send queue's completions, and gives `finished`.
    #[inline]
    fn reap(&mut self) -> Result<u64> {
        for done in self.channel.sent.poll() {
            let done = done.map_err(mlx5_direct::Error::from)?;
            self.finished = self.finished.max(done.id());
        }
        Ok(self.finished)
    }

    #[inline]
    fn post_receive(&mut self) -> Result<()> {
        let id = self.receives_posted;
        self.receives_posted += 1;
        self.channel.receive(self.slots.sink(id), id)
    }

    /// The length of the next message, if there is one.
    #[inline]
    fn take_receive(&mut self) -> Result<Option<usize>> {
        let done = self.channel.received.poll().next().transpose();
        let done = done.map_err(mlx5_direct::Error::from)?;
        Ok(done.and_then(|done| done.received_len()))
    }

    #[inline]
    fn await_message(&mut self, number: u64) -> Result<usize> {
        loop {
            if self.takes_receive {
                if let Some(length) = self.take_receive()? {
                    return Ok(length);
                }
            } else if self.slots.sink_is_marked(number, self.run.role.other()) {
                return Ok(self.run.size);
            }
            self.reap()?;
            self.idle()?;
        }
    }

    /// Checks message `number`, and replaces the receive that it took.
    #[inline]
    fn accept_message(&mut self, number: u64, length: usize) -> Result<()> {
        let size = self.run.size;
        ensure!(
            length == size,
            "message {number} has {length} bytes, not {size}"
        );
        if self.run.plan.verify {
            let from = self.run.role.other();
            let checked = self.slots.check_sink(number, self.seed(from, number));
            checked.with_context(|| {
                format!(
                    "verification failed at message {number}{}",
                    self.loss_hint()
                )
            })?;
        }
        match self.takes_receive {
            true => self.post_receive(),
            false => Ok(()),
        }
    }

    /// Checks what reads and atomics brought back.
    #[inline]
    fn check_fetched(&mut self, numbers: Range<u64>) -> Result<()> {
        if !self.run.plan.verify || self.is_answered() {
            return Ok(());
        }
        for number in numbers {
            if self.run.plan.op == Op::Read {
                let checked = self.slots.check_sink(number, self.read_seed(number));
                checked.with_context(|| format!("verification failed at read {number}"))?;
            } else {
                let old = self.slots.word(self.slots.layout.sink(number));
                ensure!(
                    old == number,
                    "verification failed: addition {number} fetched {old}"
                );
            }
        }
        Ok(())
    }

    #[inline]
    fn progressed(&mut self, requests: u64) -> Result<()> {
        self.pace.progressed();
        self.crew.set_progress(self.index, requests);
        self.crew.check_wanted()
    }

    #[inline]
    fn idle(&mut self) -> Result<()> {
        self.crew.check_wanted()?;
        let timeout = self.run.side.timeout;
        let stalled = self.pace.idle().is_some_and(|idle| idle > timeout);
        // A responder may wait long for a lane that waits for the others. Any real stall stops the
        // initiator too.
        if stalled && self.run.role == Role::Initiator {
            let hint = self.loss_hint();
            bail!("no traffic came from the peer for {timeout:?}{hint}; see --timeout");
        }
        Ok(())
    }

    fn loss_hint(&self) -> String {
        match self.run.plan.transport {
            transport if transport.is_reliable() => String::new(),
            transport => format!(" (a message may have been lost, which {transport} allows)"),
        }
    }
}

#[inline]
fn announced<P>(write: Request<op::Write, P>, wanted: bool) -> Request<op::Write, P> {
    if wanted { write.immediate(0) } else { write }
}
