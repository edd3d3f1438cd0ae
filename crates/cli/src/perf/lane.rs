//! One measuring thread, from making its queues to letting them go.

use std::sync::mpsc::Receiver;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct::{RemoteRegion, Worker};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::crew::Crew;
use super::plan::{Op, Path, Plan};
use super::samples::Samples;
use super::session::Side;
use super::slots::{Layout, Slots};
use super::traffic::Traffic;
use crate::channel::{self, Channel};

/// With this much inline, a WQE of any transport still fits one BlueFlame write of 256 bytes.
const DEFAULT_INLINE: usize = 188;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Initiator,
    Responder,
}

impl Role {
    pub fn other(self) -> Self {
        match self {
            Self::Initiator => Self::Responder,
            Self::Responder => Self::Initiator,
        }
    }
}

/// One size on one path.
pub struct Run<'a> {
    pub side: &'a Side<'a>,
    pub plan: &'a Plan,
    pub role: Role,
    pub size: usize,
    pub path: Path,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum LaneAddress {
    Queues {
        channel: channel::Address,
        region: Vec<u8>,
    },
    Messenger(Vec<u8>),
}

pub enum Order {
    Connect(LaneAddress),
    Proceed,
}

pub enum Event {
    Built(LaneAddress),
    Connected,
    Finished(Samples),
    Checked,
}

/// Answers each order with an event. The queues live until the orders end, since the peer may
/// still be using them.
pub fn work(
    run: &Run,
    crew: &Crew,
    index: usize,
    orders: &Receiver<Order>,
    tell: &dyn Fn(Event),
) -> Result<()> {
    if let Some(&core) = run.side.cores.get(index) {
        pin_to(core)?;
    }
    let device = &run.side.nic.device;
    if run.plan.op == Op::Message {
        return super::message::work(run, crew, index, orders, tell);
    }
    let worker = Worker::builder(device).path(run.path.into()).build()?;
    let layout = Layout::new(run.plan, run.size);
    let inline_up_to = run
        .plan
        .inline
        .or(device.info().is_mlx5.then_some(DEFAULT_INLINE));
    let wants_inline = matches!(run.plan.op, Op::Send | Op::Write)
        && inline_up_to.is_none_or(|most| run.size <= most);
    let options = channel::Options {
        transport: run.plan.transport,
        placement: run.side.placement,
        depth: layout.depth,
        max_inline: inline_up_to.map(|_| if wants_inline { run.size } else { 0 }),
        max_gather: 1,
    };
    let mut channel = Channel::new(device, &worker, options)?;
    let inline = wants_inline && run.size <= channel.max_inline();
    let slots = Slots::new(device, layout, inline)?;
    tell(Event::Built(LaneAddress::Queues {
        channel: channel.address()?,
        region: slots.remote().to_bytes().into(),
    }));

    let Ok(Order::Connect(peer)) = orders.recv() else {
        return Ok(());
    };
    let LaneAddress::Queues {
        channel: address,
        region,
    } = peer
    else {
        bail!("the peer has a messenger in place of queues");
    };
    channel.connect(&address)?;
    let remote = RemoteRegion::from_bytes(&region)?;
    let mut traffic = Traffic::new(run, crew, index, channel, slots, remote)?;
    tell(Event::Connected);

    if orders.recv().is_ok() {
        tell(Event::Finished(traffic.run()?));
    }
    while orders.recv().is_ok() {
        traffic.closing_check()?;
        tell(Event::Checked);
    }
    Ok(())
}

fn pin_to(core: usize) -> Result<()> {
    let refusal = || format!("core {core} does not exist, or this process may not run on it");
    ensure!(core < CpuSet::MAX_CPU, refusal());
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).with_context(refusal)
}
