//! One side of a session: it agrees on the plan, and takes the lanes through each run.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use mlx5_direct::SetupLink;

use super::crew::Crew;
use super::lane::{self, Event, Order, Role, Run};
use super::peer::{Message, Peer};
use super::plan::{Path, Plan};
use super::report::{Report, Row};
use crate::host::{Nic, Placement};
use crate::output;

const TICK: Duration = Duration::from_millis(25);
const PROGRESS_AFTER: Duration = Duration::from_millis(500);

/// What each side chooses for itself.
pub struct Side<'a> {
    pub nic: &'a Nic,
    pub placement: Placement,
    /// Empty for no pinning.
    pub cores: &'a [usize],
    pub timeout: Duration,
    /// A responder's path, if it is not to follow the plan.
    pub own_path: Option<Path>,
}

impl<'a> Side<'a> {
    pub fn new(nic: &'a Nic) -> Self {
        Self {
            nic,
            placement: Placement::default(),
            cores: &[],
            timeout: Duration::from_secs(10),
            own_path: None,
        }
    }

    pub fn initiate(&self, link: SetupLink, plan: &Plan) -> Result<Report> {
        Peer::new(link, self.timeout).reporting(|peer| {
            peer.send(&Message::Hello {
                plan: plan.clone(),
                soft_network: self.nic.soft_network(),
            })?;
            let Message::Ready = peer.next()? else {
                return Err(peer.out_of_turn());
            };
            self.run_all(peer, plan, Role::Initiator)
        })
    }

    pub fn respond(&self, link: SetupLink, agree: impl Fn(&Plan) -> Result<()>) -> Result<Report> {
        Peer::new(link, self.timeout).reporting(|peer| {
            let Message::Hello { plan, soft_network } = peer.next()? else {
                return Err(peer.out_of_turn());
            };
            plan.check().context("the plan of the run is invalid")?;
            agree(&plan)?;
            plan.check_on(self.nic, self.placement)?;
            ensure!(
                soft_network == self.nic.soft_network(),
                "a soft NIC reaches only other soft NICs on its own host, of the same user or with \
                 the same MLX5_SOFTNIC_FABRIC"
            );
            ensure!(
                self.cores.is_empty() || self.cores.len() >= plan.threads,
                "the listener's --cores has no core for each of {} threads",
                plan.threads
            );
            peer.send(&Message::Ready)?;
            self.run_all(peer, &plan, Role::Responder)
        })
    }

    fn run_all(&self, peer: &mut Peer, plan: &Plan, role: Role) -> Result<Report> {
        let per_run = plan.requests_per_thread() * plan.threads as u64;
        let style = ProgressStyle::with_template("{msg:16} {wide_bar} {percent:>3}%, {eta} left")?;
        let total = per_run * plan.runs().count() as u64;
        let bar = ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        let can_go_direct = super::default_path(self.nic)? == Path::Direct;
        let mut rows: Vec<Row> = Vec::new();
        for (size, planned) in plan.runs() {
            let path = match (role, self.own_path) {
                (Role::Responder, Some(own)) => own,
                (Role::Responder, None) if !can_go_direct => Path::Verbs,
                _ => planned,
            };
            bar.set_message(format!("{}, {path}", output::bytes(size as u64)));
            let before = rows.len() as u64 * per_run;
            let show = |done: u64| {
                if role == Role::Initiator && bar.is_hidden() && bar.elapsed() > PROGRESS_AFTER {
                    bar.set_draw_target(ProgressDrawTarget::stderr());
                }
                bar.set_position(before + done);
            };
            let run = Run {
                side: self,
                plan,
                role,
                size,
                path,
            };
            rows.push(Row {
                path,
                ..run_once(&run, peer, &show)?
            });
        }
        Ok(Report::new(self.nic, plan, rows))
    }
}

/// The lanes of one run, as the main thread sees them. Dropping it lets them go.
struct Lanes<'a> {
    crew: &'a Crew,
    orders: Vec<Sender<Order>>,
    events: Receiver<(usize, Result<Event>)>,
    show: &'a dyn Fn(u64),
}

impl Lanes<'_> {
    /// One event from each lane, in the lanes' order. It keeps the peer in sight meanwhile.
    fn gather(&self, peer: &mut Peer) -> Result<impl Iterator<Item = Event> + use<>> {
        let mut events: Vec<(usize, Event)> = Vec::new();
        while events.len() < self.orders.len() {
            let event = self.events.recv_timeout(TICK);
            // First, since the peer's failure is the likely cause of a lane's.
            peer.tend()?;
            match event {
                Ok((index, event)) => events.push((index, event?)),
                Err(RecvTimeoutError::Timeout) => (self.show)(self.crew.progress()),
                Err(RecvTimeoutError::Disconnected) => bail!("the measuring threads have died"),
            }
        }
        events.sort_by_key(|(index, _)| *index);
        Ok(events.into_iter().map(|(_, event)| event))
    }

    fn order(&self, mut order: impl FnMut() -> Result<Order>) -> Result<()> {
        for lane in &self.orders {
            // A lane that has ended has left its reason among the events.
            let _ = lane.send(order()?);
        }
        Ok(())
    }
}

impl Drop for Lanes<'_> {
    fn drop(&mut self) {
        self.crew.dismiss();
    }
}

fn run_once(run: &Run, peer: &mut Peer, show: &dyn Fn(u64)) -> Result<Row> {
    let crew = &Crew::new(run.plan.threads);
    thread::scope(|scope| {
        let (to_main, events) = mpsc::channel();
        let mut lanes = Lanes {
            crew,
            orders: Vec::new(),
            events,
            show,
        };
        for index in 0..run.plan.threads {
            let (to_main, (to_lane, orders)) = (to_main.clone(), mpsc::channel());
            lanes.orders.push(to_lane);
            let body = move || {
                // The main thread stops listening only when the run has failed.
                let tell = |event| drop(to_main.send((index, event)));
                let work = || lane::work(run, crew, index, &orders, &|event| tell(Ok(event)));
                // The other lanes would wait for ever for one that had died in silence.
                let outcome = panic::catch_unwind(AssertUnwindSafe(work));
                if let Err(error) = outcome.unwrap_or_else(|_| bail!("a measuring thread panicked"))
                {
                    tell(Err(error));
                }
            };
            let thread = thread::Builder::new().name(format!("lane-{index}"));
            thread
                .spawn_scoped(scope, body)
                .context("starting a thread")?;
        }
        drop(to_main);
        conduct(run, &lanes, peer)
    })
}

fn conduct(run: &Run, lanes: &Lanes, peer: &mut Peer) -> Result<Row> {
    for event in lanes.gather(peer)? {
        if let Event::Built(address) = event {
            peer.send(&Message::Lane(address))?;
        }
    }
    lanes.order(|| match peer.next()? {
        Message::Lane(address) => Ok(Order::Connect(address)),
        _ => Err(peer.out_of_turn()),
    })?;
    lanes.gather(peer)?.for_each(drop);
    peer.send(&Message::Ready)?;
    let Message::Ready = peer.next()? else {
        return Err(peer.out_of_turn());
    };
    lanes.order(|| Ok(Order::Proceed))?;
    let finished = lanes.gather(peer)?.filter_map(|event| match event {
        Event::Finished(samples) => Some(samples),
        _ => None,
    });

    // The responder has the last word, after its closing check.
    if run.role == Role::Initiator {
        let row = Row::new(run, finished.collect())?;
        peer.send(&Message::Done(Some(row.clone())))?;
        let Message::Done(None) = peer.next()? else {
            return Err(peer.out_of_turn());
        };
        return Ok(row);
    }
    let Message::Done(Some(row)) = peer.next()? else {
        return Err(peer.out_of_turn());
    };
    lanes.order(|| Ok(Order::Proceed))?;
    lanes.gather(peer)?.for_each(drop);
    peer.send(&Message::Done(None))?;
    Ok(row)
}
