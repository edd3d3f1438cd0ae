//! Scenarios for what queues can do besides the plain operations.

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    BufferList, CqOptions, Lid, LinkLayer, MulticastGroup, Notify, Operation, Region, RemoteWrite,
    Request, Worker,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Scenario;
use super::rig::{Pair, Rig, equal, require, same_bytes};

pub const SCENARIOS: &[(&str, Scenario)] = &[
    ("scattered receive", scatter),
    ("shared receive queue", shared_receives),
    ("send counter past 16 bits", counter_wrap),
    ("doorbells without BlueFlame", plain_doorbells),
    ("deferred doorbell", deferred_doorbell),
    ("prepared requests", prepared),
    ("write with notify", write_notify),
    ("reply to a datagram", datagram_reply),
    ("multicast", multicast),
    ("wake-ups", wake_ups),
    ("timestamps", timestamps),
    ("compressed completions", compression),
];

fn scatter(rig: &mut Rig) -> Result<()> {
    let mut pair = rig.pair_with(|qp| qp.max_scatter(3))?;
    let room = rig.pool.buffer_capacity();
    let source: Region<RemoteWrite> = Region::new(rig.device, 3 * room)?;
    // A list shorter than the queue's stride needs a terminator.
    for (pieces, len) in [(3, 3 * room), (2, room + 1), (1, 5), (3, 20)] {
        let list: BufferList = (0..pieces)
            .map(|_| rig.pool.take())
            .collect::<Result<_, _>>()?;
        let message = rig.bytes(len);
        source.write(0, &message)?;
        pair.b.receive(list, 1)?;
        pair.a.send(source.slice(0..len)?, 2)?;
        rig.done(&pair.a_cq, Operation::Send, 2)?;
        let list = rig.done(&pair.b_cq, Operation::Receive, 1)?.into_list();
        let list = list.context("the list did not come back")?;
        same_bytes(&list.iter().collect::<Vec<_>>().concat(), &message)?;
    }
    Ok(())
}

fn shared_receives(rig: &mut Rig) -> Result<()> {
    require(
        rig.device.info().max_shared_depth > 0,
        "the device has no shared receive queues",
    )?;
    let (sent, received) = (
        rig.worker.completion_queue(64)?,
        rig.worker.completion_queue(64)?,
    );
    let mut shared = rig
        .worker
        .shared_receive_queue(&received)
        .depth(7)
        .build()?;
    let connect = || {
        let sharer = rig.worker.reliable(&sent).shared_receive_queue(&shared);
        rig.connected(rig.worker.reliable(&sent), sharer)
    };
    let mut pairs = [connect()?, connect()?];
    for id in 0..3 {
        shared.receive(rig.pool.take()?, id)?;
    }
    for id in 0..40 {
        let ((sender, sharer), message) = (&mut pairs[rig.up_to(1)], rig.bytes(id as usize));
        sender.send(rig.pool.copy_of(&message)?, id)?;
        rig.done(&sent, Operation::Send, id)?;
        let done = rig.done(&received, Operation::Receive, id)?;
        equal("the queue pair", done.qp(), sharer.number())?;
        let buffer = done.received().context("the buffer did not come back")?;
        same_bytes(&buffer, &message)?;
        shared.receive(buffer, id + 3)?;
    }
    Ok(())
}

fn counter_wrap(rig: &mut Rig) -> Result<()> {
    // With its headers each write takes eight blocks of the ring, so 8,192 of them wrap the counter.
    const LEN: usize = 470;
    const BATCH: usize = 96;
    require(rig.device.info().is_mlx5, "only mlx5 has such a counter")?;
    let mut pair = rig.pair_with(|qp| qp.max_inline(LEN))?;
    let target: Region<RemoteWrite> = Region::new(rig.device, BATCH * LEN)?;
    for round in 0..90 {
        let bytes = rig.bytes(BATCH * LEN);
        let mut batch = pair.a.batch();
        for (index, chunk) in bytes.chunks(LEN).enumerate() {
            let write = Request::write(chunk, target.remote().start().offset(index * LEN));
            batch.post(if index + 1 == BATCH {
                write.id(round).signaled()
            } else {
                write
            })?;
        }
        batch.ring();
        rig.done(&pair.a_cq, Operation::Write, round)?;
        rig.holds(&target, 0, &bytes)?;
    }
    Ok(())
}

fn echo(rig: &mut Rig, pair: &mut Pair, len: usize) -> Result<()> {
    let message = rig.bytes(len);
    pair.b.receive(rig.pool.take()?, 1)?;
    pair.a.send(rig.pool.copy_of(&message)?, 2)?;
    rig.done(&pair.a_cq, Operation::Send, 2)?;
    rig.received(&pair.b_cq, 1, &message)
}

fn plain_doorbells(rig: &mut Rig) -> Result<()> {
    let worker = Worker::builder(rig.device).path(rig.worker.path());
    rig.worker = worker.blueflame(false).build()?;
    let mut pair = rig.pair()?;
    (0..10).try_for_each(|len| echo(rig, &mut pair, len))
}

fn deferred_doorbell(rig: &mut Rig) -> Result<()> {
    let (mut pair, message) = (rig.pair()?, rig.bytes(50));
    pair.b.receive(rig.pool.take()?, 1)?;
    let mut batch = pair.a.batch();
    batch.send(rig.pool.copy_of(&message)?, 2)?;
    batch.defer();
    let early = pair.b_cq.wait(Duration::from_millis(20))?;
    ensure!(!early, "the message left before its doorbell");
    pair.a.ring();
    rig.done(&pair.a_cq, Operation::Send, 2)?;
    rig.received(&pair.b_cq, 1, &message)
}

fn prepared(rig: &mut Rig) -> Result<()> {
    let mut pair = rig.pair()?;
    require(
        pair.a.max_inline() >= 60,
        "the device takes too little inline",
    )?;
    let target: Region<RemoteWrite> = Region::new(rig.device, 8)?;
    let mut send = Request::send(&[0; 60]).id(1).signaled().prepare();
    let mut write = Request::write(&[0; 8], target.remote().start())
        .id(2)
        .signaled()
        .prepare();
    for round in 0..10 {
        send.payload_mut().copy_from_slice(&rig.bytes(60));
        write.payload_mut().copy_from_slice(&rig.bytes(8));
        pair.b.receive(rig.pool.take()?, round)?;
        if round % 2 == 0 {
            pair.a.fire(&send)?;
            pair.a.trigger()?.fire(&write)?;
        } else {
            pair.a.trigger()?.fire(&send)?;
            pair.a.fire(&write)?;
        }
        rig.done(&pair.a_cq, Operation::Send, 1)?;
        rig.done(&pair.a_cq, Operation::Write, 2)?;
        rig.received(&pair.b_cq, round, send.payload())?;
        rig.holds(&target, 0, write.payload())?;
    }
    Ok(())
}

/// The data is checked as soon as the word changes, before any completion is seen.
fn write_notify(rig: &mut Rig) -> Result<()> {
    const LEN: usize = 20_000;
    let mut pair = rig.pair()?;
    let source: Region<RemoteWrite> = Region::new(rig.device, LEN)?;
    let target: Region<RemoteWrite> = Region::new(rig.device, 8 + LEN)?;
    let word = target.remote().start();
    for round in 1..=10 {
        let notify = match round % 2 == 0 && rig.device.info().has_atomics {
            true => Notify::Counter(word, 1),
            false => Notify::Flag(word, round),
        };
        let message = rig.bytes(LEN);
        source.write(0, &message)?;
        pair.a
            .write_notify(source.slice(0..LEN)?, word.offset(8), notify, round)?;
        let changed = || (target.words()[0].load(Acquire) == round).then_some(());
        rig.wait_for("the notification", changed)?;
        rig.holds(&target, 8, &message)?;
        rig.done(&pair.a_cq, Operation::Write, round)?;
    }
    Ok(())
}

fn datagram_reply(rig: &mut Rig) -> Result<()> {
    let (sent, received) = (
        rig.worker.completion_queue(16)?,
        rig.worker.completion_queue(16)?,
    );
    let datagram = || rig.build(rig.worker.datagram(&sent).receive_cq(&received));
    let (mut client, mut server) = (datagram()?, datagram()?);
    server.receive(rig.pool.take()?, 1)?;
    client.receive(rig.pool.take()?, 2)?;
    let to_server = client.destination(&server.endpoint())?;
    client.send_to(rig.pool.copy_of(b"question")?, &to_server, 3)?;
    rig.done(&sent, Operation::Send, 3)?;
    let sender = rig.done(&received, Operation::Receive, 1)?.sender();
    let sender = sender.context("the datagram has no sender")?;
    equal("the sender", sender.qp, client.number())?;
    let to_client = server.reply_to(&sender)?;
    server.send_to(rig.pool.copy_of(b"answer")?, &to_client, 4)?;
    rig.done(&sent, Operation::Send, 4)?;
    rig.received(&received, 2, b"answer")
}

fn multicast(rig: &mut Rig) -> Result<()> {
    let setting = rig.setting;
    // The datagram would leave the port, and a selftest sends nothing to others.
    require(setting.nic.is_soft, "it would not stay on loopback")?;
    // Other processes may share the soft NIC's network.
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let group = match setting.port.link_layer {
        LinkLayer::InfiniBand => {
            let gid = [
                0xff12,
                0x401b,
                0xffff,
                0,
                0,
                high.into(),
                middle.into(),
                low.into(),
            ];
            MulticastGroup::new(std::net::Ipv6Addr::from(gid).into(), Lid::new(0xc001))
        }
        _ => MulticastGroup::new(
            Ipv4Addr::new(239, high, middle, low)
                .to_ipv6_mapped()
                .into(),
            Lid::new(0),
        ),
    }?;
    let mut members = Vec::new();
    for _ in 0..2 {
        let cq = rig.worker.completion_queue(16)?;
        let mut member = rig.build(rig.worker.datagram(&cq))?;
        member.attach_multicast(group)?;
        member.receive(rig.pool.take()?, 1)?;
        members.push((member, cq));
    }
    let (sent, message) = (rig.worker.completion_queue(16)?, rig.bytes(99));
    let mut sender = rig.build(rig.worker.datagram(&sent))?;
    let to_group = sender.multicast_destination(group)?;
    sender.send_to(rig.pool.copy_of(&message)?, &to_group, 2)?;
    rig.done(&sent, Operation::Send, 2)?;
    members
        .iter()
        .try_for_each(|(_, cq)| rig.received(cq, 1, &message))
}

/// More than four, since the sequence number of an arming has two bits.
fn wake_ups(rig: &mut Rig) -> Result<()> {
    let mut pair = rig.pair()?;
    let patience = Timespec::try_from(rig.setting.timeout)?;
    for round in 0..10 {
        let solicited = round % 2 == 1;
        pair.b.receive(rig.pool.take()?, round)?;
        let armed = if solicited {
            pair.b_cq.arm_solicited()?
        } else {
            pair.b_cq.arm()?
        };
        ensure!(armed, "an empty completion queue could not be armed");
        let send = Request::send(rig.pool.copy_of(b"wake")?).id(round);
        pair.a
            .post(if solicited { send.solicited() } else { send })?;
        let woken = poll(
            &mut [PollFd::new(&pair.b_cq, PollFlags::IN)],
            Some(&patience),
        )?;
        ensure!(woken == 1, "arming number {round} gave no wake-up");
        rig.received(&pair.b_cq, round, b"wake")?;
        rig.done(&pair.a_cq, Operation::Send, round)?;
    }
    Ok(())
}

fn timestamps(rig: &mut Rig) -> Result<()> {
    require(rig.device.info().clock_khz > 0, "the device has no clock")?;
    let (clock, stamped) = (rig.device.clock()?, CqOptions::new().timestamps(true));
    let cq = rig.worker.completion_queue_with(16, stamped)?;
    let (mut a, _b) = rig.connected(rig.worker.reliable(&cq), rig.worker.reliable(&cq))?;
    let target: Region<RemoteWrite> = Region::new(rig.device, 8)?;
    for id in 0..3 {
        let before = clock.now()?;
        a.write(rig.pool.copy_of(b"stamp")?, target.remote().start(), id)?;
        let stamp = rig.done(&cq, Operation::Write, id)?.timestamp();
        let (stamp, after) = (
            stamp.context("a completion has no timestamp")?,
            clock.now()?,
        );
        let [before, stamp, after] = [before, stamp, after].map(|time| clock.nanoseconds(time));
        ensure!(
            (before..=after).contains(&stamp),
            "the timestamp {stamp} is not between the clock's {before} and {after}"
        );
    }
    Ok(())
}

/// The device compresses when it likes, so this offers it bursts and checks whatever it does.
fn compression(rig: &mut Rig) -> Result<()> {
    const BURST: u64 = 27;
    require(rig.is_direct(), "it needs the direct path")?;
    let sent = rig.worker.completion_queue(64)?;
    let received = rig
        .worker
        .completion_queue_with(40, CqOptions::new().compression(true))?;
    let (mut a, mut b) =
        rig.connected(rig.worker.reliable(&sent), rig.worker.reliable(&received))?;
    for round in 0..12 {
        let messages: Vec<Vec<u8>> = (0..BURST as usize).map(|len| rig.bytes(35 + len)).collect();
        let mut batch = a.batch();
        for (message, id) in messages.iter().zip(0..) {
            b.receive(rig.pool.take()?, id)?;
            batch.send_inline(message)?;
        }
        batch.ring();
        a.flush(round)?;
        rig.done(&sent, Operation::Flush, round)?;
        for (message, id) in messages.iter().zip(0..) {
            rig.received(&received, id, message)?;
        }
    }
    Ok(())
}
