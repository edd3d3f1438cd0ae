//! The scenarios that every transport runs, as far as it has the operation.

use anyhow::{Result, ensure};
use mlx5_direct::{
    BufferList, Operation, Region, RemoteAddress, RemoteWrite, Request, SafePayload, Slice, op,
};

use super::TransportScenario;
use super::rig::{Rig, equal, require};
use crate::channel::{Channel, Options, Transport};

/// Past the 256 bytes that BlueFlame takes, so that both kinds of doorbell are rung.
const INLINE: usize = 300;
const LONGEST: usize = 100_000;
const DEPTH: usize = 16;
/// Untouched bytes on each side of a message. It is odd, so that no message is aligned.
const GUARD: usize = 13;
const IMMEDIATE: u32 = 0x0102_03f4;

pub fn scenarios(transport: Transport) -> Vec<(&'static str, TransportScenario)> {
    let mut scenarios: Vec<(&str, TransportScenario)> = vec![
        ("send, inline", send_inline),
        ("send, from memory", send_from_memory),
        ("send, gathered", send_gathered),
    ];
    if transport != Transport::Ud {
        scenarios.push(("write, inline", write_inline));
        scenarios.push(("write, from memory", write_from_memory));
    }
    if transport.is_reliable() {
        scenarios.push(("read", read));
        scenarios.push(("atomics", atomics));
        scenarios.push(("fence", fence));
    }
    scenarios.push(("batches, over many laps", batches));
    scenarios.push(("flush (a signalled NOP)", flush));
    scenarios
}

/// Two connected channels, with memory at each end.
struct Ends {
    a: Channel,
    b: Channel,
    local: Region<RemoteWrite>,
    remote: Region<RemoteWrite>,
    header: usize,
    /// Around each length at which a device or a ring does something else.
    lengths: Vec<usize>,
}

impl Ends {
    fn new(rig: &Rig, transport: Transport) -> Result<Self> {
        let info = rig.device.info();
        require(
            transport != Transport::Xrc || info.has_xrc,
            "the device has no XRC",
        )?;
        require(
            transport != Transport::Dc || rig.is_direct(),
            "verbs has no DC",
        )?;
        let options = Options {
            transport,
            placement: rig.setting.placement,
            depth: DEPTH,
            max_inline: info.is_mlx5.then_some(INLINE),
            max_gather: 3,
        };
        let mut a = Channel::new(rig.device, &rig.worker, options)?;
        let mut b = Channel::new(rig.device, &rig.worker, options)?;
        a.connect(&b.address()?)?;
        b.connect(&a.address()?)?;
        let mtu = rig.setting.port.mtu.bytes();
        let mut lengths = vec![0, 1, 8, 31, 32, 33, 63, 64, 65, mtu - 1, mtu];
        if transport != Transport::Ud {
            lengths.extend([mtu + 1, 3 * mtu + 5, LONGEST]);
        }
        Ok(Self {
            a,
            b,
            local: Region::new(rig.device, LONGEST + 2 * GUARD)?,
            remote: Region::new(rig.device, LONGEST + 2 * GUARD)?,
            header: transport.header_bytes(),
            lengths,
        })
    }

    /// Every multiple of 16 with its neighbours, which covers each padding and each WQE size.
    fn inline_lengths(&self) -> impl Iterator<Item = usize> + use<> {
        let most = self.a.max_inline();
        (0..=most).filter(move |len| [0, 1, 11, 12, 13].contains(&(len % 16)) || *len == most)
    }

    fn staged(&self, message: &[u8]) -> Result<Slice> {
        self.local.write(GUARD, message)?;
        Ok(self.local.slice(GUARD..GUARD + message.len())?)
    }

    fn target(&self) -> RemoteAddress {
        self.remote.remote().start().offset(GUARD)
    }

    /// Sends `message` with `request`, and checks both completions and the bytes around it.
    fn deliver<P: SafePayload<Error: Into<mlx5_direct::PostError>>>(
        &mut self,
        rig: &mut Rig,
        message: &[u8],
        payload: P,
    ) -> Result<()> {
        let (id, start) = (message.len() as u64, GUARD + self.header);
        let expected = surround(rig, &self.remote, self.header, message)?;
        self.b
            .receive(self.remote.slice(GUARD..start + message.len() + 1)?, id)?;
        let (request, immediate) = with_immediate(Request::send(payload).id(id).signaled(), id);
        self.a.send(1, only(request)).and_then(all_of(1))?;
        rig.done(&self.a.sent, Operation::Send, id)?;
        let done = rig.done(&self.b.received, Operation::Receive, id)?;
        equal("the length", done.received_len(), Some(message.len()))?;
        equal("the immediate", done.immediate(), immediate)?;
        // What a datagram leaves in its header is undefined.
        match self.header {
            0 => rig.holds(&self.remote, 0, &expected),
            _ => rig.holds(&self.remote, start, &expected[start..]),
        }
    }

    /// Writes `message`. A send follows a plain write, since on UC nothing else says it has landed.
    fn write<P: SafePayload<Error: Into<mlx5_direct::PostError>>>(
        &mut self,
        rig: &mut Rig,
        message: &[u8],
        payload: P,
    ) -> Result<()> {
        let id = message.len() as u64;
        let expected = surround(rig, &self.remote, 0, message)?;
        self.b.receive(self.remote.slice(0..1)?, id)?;
        let request = Request::write(payload, self.target()).id(id).signaled();
        let (request, immediate) = with_immediate(request, id);
        self.a.write(1, only(request)).and_then(all_of(1))?;
        rig.done(&self.a.sent, Operation::Write, id)?;
        if immediate.is_some() {
            let done = rig.done(&self.b.received, Operation::ReceiveWrite, id)?;
            equal("the length", done.received_len(), Some(message.len()))?;
            equal("the immediate", done.immediate(), immediate)?;
        } else {
            self.a.send(1, |_| Request::send(())).and_then(all_of(1))?;
            rig.done(&self.b.received, Operation::Receive, id)?;
        }
        rig.holds(&self.remote, 0, &expected)
    }
}

/// Fills the start of `region` with other bytes, and gives what it should hold once `message` has
/// landed after the guard and `header`.
fn surround(
    rig: &mut Rig,
    region: &Region<RemoteWrite>,
    header: usize,
    message: &[u8],
) -> Result<Vec<u8>> {
    let mut bytes = rig.bytes(GUARD + header + message.len() + GUARD);
    region.write(0, &bytes)?;
    bytes[GUARD + header..][..message.len()].copy_from_slice(message);
    Ok(bytes)
}

/// Odd ids get immediate data.
fn with_immediate<O: op::Message, P>(
    request: Request<O, P>,
    id: u64,
) -> (Request<O, P>, Option<u32>) {
    match id % 2 {
        0 => (request, None),
        _ => (request.immediate(IMMEDIATE), Some(IMMEDIATE)),
    }
}

fn only<R>(request: R) -> impl FnMut(usize) -> R {
    let mut request = Some(request);
    move |_| request.take().expect("one request is asked for once")
}

fn all_of(count: usize) -> impl Fn(usize) -> Result<()> {
    move |posted| {
        ensure!(posted == count, "the send queue is full before its depth");
        Ok(())
    }
}

fn send_inline(rig: &mut Rig, transport: Transport) -> Result<()> {
    let mut ends = Ends::new(rig, transport)?;
    for len in ends.inline_lengths() {
        let message = rig.bytes(len);
        ends.deliver(rig, &message, &message)?;
    }
    Ok(())
}

fn send_from_memory(rig: &mut Rig, transport: Transport) -> Result<()> {
    let mut ends = Ends::new(rig, transport)?;
    for len in ends.lengths.clone() {
        let message = rig.bytes(len);
        ends.deliver(rig, &message, ends.staged(&message)?)?;
    }
    Ok(())
}

fn send_gathered(rig: &mut Rig, transport: Transport) -> Result<()> {
    let mut ends = Ends::new(rig, transport)?;
    for lengths in [[1, 2, 3], [20, 0, 9], [0, 0, 5], [7, 200, 40]] {
        let pieces = lengths.map(|len| rig.bytes(len));
        let message = pieces.concat();
        let buffers = pieces.iter().map(|piece| rig.pool.copy_of(piece));
        let list: BufferList = buffers.collect::<Result<_, _>>()?;
        ends.deliver(rig, &message, list)?;
        if message.len() <= ends.a.max_inline() {
            ends.deliver(rig, &message, &pieces.each_ref().map(Vec::as_slice))?;
        }
    }
    Ok(())
}

fn write_inline(rig: &mut Rig, transport: Transport) -> Result<()> {
    let mut ends = Ends::new(rig, transport)?;
    for len in ends.inline_lengths() {
        let message = rig.bytes(len);
        ends.write(rig, &message, &message)?;
    }
    Ok(())
}

fn write_from_memory(rig: &mut Rig, transport: Transport) -> Result<()> {
    let mut ends = Ends::new(rig, transport)?;
    for len in ends.lengths.clone() {
        let message = rig.bytes(len);
        ends.write(rig, &message, ends.staged(&message)?)?;
    }
    Ok(())
}

fn read(rig: &mut Rig, transport: Transport) -> Result<()> {
    let mut ends = Ends::new(rig, transport)?;
    for len in ends.lengths.clone() {
        let (id, message) = (len as u64, rig.bytes(len));
        ends.remote.write(GUARD, &message)?;
        let expected = surround(rig, &ends.local, 0, &message)?;
        let request = Request::read(ends.local.slice(GUARD..GUARD + len)?, ends.target());
        ends.a.read(1, only(request.id(id))).and_then(all_of(1))?;
        rig.done(&ends.a.sent, Operation::Read, id)?;
        rig.holds(&ends.local, 0, &expected)?;
    }
    Ok(())
}

fn atomics(rig: &mut Rig, transport: Transport) -> Result<()> {
    // No two bytes are alike, so a lost swap shows; the sum carries across several.
    const FIRST: u64 = 0x0102_0304_f5f6_f7f8;
    const ADDEND: u64 = 0x1020_3040_5060_7080;
    const SWAPPED: u64 = 0x8877_6655_4433_2211;
    require(rig.device.info().has_atomics, "the device has no atomics")?;
    let mut ends = Ends::new(rig, transport)?;
    let (word, sum) = (ends.remote.remote().start(), FIRST + ADDEND);
    ends.remote.write(0, &FIRST.to_ne_bytes())?;
    let steps = [
        (
            Request::fetch_add(rig.pool.take()?, word, ADDEND),
            Operation::FetchAdd,
            FIRST,
            sum,
        ),
        (
            Request::compare_swap(rig.pool.take()?, word, FIRST, 0),
            Operation::CompareSwap,
            sum,
            sum,
        ),
        (
            Request::compare_swap(rig.pool.take()?, word, sum, SWAPPED),
            Operation::CompareSwap,
            sum,
            SWAPPED,
        ),
    ];
    for ((request, operation, old, new), id) in steps.into_iter().zip(1..) {
        ends.a.atomic(1, only(request.id(id))).and_then(all_of(1))?;
        let fetched = rig.done(&ends.a.sent, operation, id)?.fetched();
        equal("the fetched word", fetched, Some(old))?;
        rig.holds(&ends.remote, 0, &new.to_ne_bytes())?;
    }
    Ok(())
}

/// A fenced write carries what the read before it brought.
fn fence(rig: &mut Rig, transport: Transport) -> Result<()> {
    const HALF: usize = LONGEST / 2;
    let mut ends = Ends::new(rig, transport)?;
    let (message, start) = (rig.bytes(HALF), ends.remote.remote().start());
    ends.remote.write(0, &message)?;
    let staging = ends.local.slice(0..HALF)?;
    let read = Request::read(staging.clone(), start).id(1);
    let write = Request::write(staging, start.offset(HALF)).fence().id(2);
    ends.a.read(1, only(read)).and_then(all_of(1))?;
    ends.a.write(1, only(write)).and_then(all_of(1))?;
    rig.done(&ends.a.sent, Operation::Read, 1)?;
    rig.done(&ends.a.sent, Operation::Write, 2)?;
    rig.holds(&ends.remote, HALF, &message)
}

/// WQEs of mixed sizes, most of them unsignalled, so that some straddle the end of the ring.
fn batches(rig: &mut Rig, transport: Transport) -> Result<()> {
    const ROOM: usize = 512;
    let mut ends = Ends::new(rig, transport)?;
    for round in 0..60 {
        let (count, most) = (1 + rig.up_to(DEPTH / 2 - 1), ends.a.max_inline());
        let mut messages: Vec<Vec<u8>> = Vec::new();
        for index in 0..count {
            let len = rig.up_to(most);
            messages.push(rig.bytes(len));
            let room = ends.remote.slice(index * ROOM..(index + 1) * ROOM)?;
            ends.b.receive(room, index as u64)?;
        }
        let request = |index: usize| {
            let request = Request::send(&messages[index]).id(round);
            if index + 1 == count {
                request.signaled()
            } else {
                request
            }
        };
        ends.a.send(count, request).and_then(all_of(count))?;
        rig.done(&ends.a.sent, Operation::Send, round)?;
        for (index, message) in messages.iter().enumerate() {
            let done = rig.done(&ends.b.received, Operation::Receive, index as u64)?;
            equal("the length", done.received_len(), Some(message.len()))?;
            rig.holds(&ends.remote, index * ROOM + ends.header, message)?;
        }
    }
    Ok(())
}

/// On the direct path a flush is a NOP with no address, which libmlx5 never posts.
fn flush(rig: &mut Rig, transport: Transport) -> Result<()> {
    let mut ends = Ends::new(rig, transport)?;
    ends.a.flush(1)?;
    rig.done(&ends.a.sent, Operation::Flush, 1)?;
    ends.b.receive(ends.remote.slice(0..64)?, 2)?;
    ends.a.send(1, |_| Request::send(())).and_then(all_of(1))?;
    ends.a.flush(3)?;
    rig.done(&ends.a.sent, Operation::Flush, 3)?;
    rig.done(&ends.b.received, Operation::Receive, 2)?;
    let message = rig.bytes(100);
    ends.deliver(rig, &message, ends.staged(&message)?)
}
