//! `mlx5-direct perf`.
//!
//! The initiator makes a [`Plan`] and measures; the responder follows. For each size and path,
//! `session` starts one `lane` thread for each of `--threads` and keeps watch over the `peer`.

mod args;
mod crew;
mod lane;
mod message;
mod peer;
mod plan;
mod plot;
mod process;
mod report;
mod samples;
mod session;
mod slots;
mod traffic;

use std::time::Duration;

use anyhow::Result;
use mlx5_direct::{SetupLink, SetupListener, Worker};

pub use args::Args;
use args::PathChoice;
use plan::Path;
pub use plan::{Op, Plan};
pub use process::{PeerArgs, run_as_peer, with_own_peer};
use report::Report;
pub use session::Side;

use crate::channel::Transport;
use crate::host::Nic;
use crate::output;

pub fn run(args: &Args, device: Option<&str>, json: bool) -> Result<()> {
    let plan = args.plan()?;
    if let Some(file) = &args.plot {
        plot::check(file, &plan)?;
    }
    let nic = Nic::open(device)?;
    let mut side = Side::new(&nic);
    side.placement = args.placement;
    side.cores = args.cores.as_ref().map_or(&[], |cores| &cores.0);
    side.timeout = args.timeout.unwrap_or(side.timeout);

    let report = match &args.listen {
        Some(address) => listen(args, address, side)?,
        None => initiate(args, plan, &side)?,
    };
    match json {
        true => output::print_json(&report)?,
        false => output::print(report.text())?,
    }
    match &args.plot {
        Some(file) => plot::write(file, &report),
        None => Ok(()),
    }
}

pub fn default_path(nic: &Nic) -> Result<Path> {
    Ok(match Worker::new(&nic.device)?.path() {
        mlx5_direct::Path::Direct => Path::Direct,
        _ => Path::Verbs,
    })
}

fn initiate(args: &Args, mut plan: Plan, side: &Side) -> Result<Report> {
    if args.path.is_none() && plan.transport != Transport::Dc {
        plan.paths = vec![default_path(side.nic)?];
    }
    if args.sweep && plan.transport == Transport::Ud {
        let mtu = side.nic.port(side.placement)?.mtu.bytes();
        plan.sizes.retain(|&size| size <= mtu);
    }
    plan.check_on(side.nic, side.placement)?;
    let peer_cores = args.peer_cores.as_ref();
    match &args.connect {
        Some(address) => side.initiate(SetupLink::connect(address, side.timeout)?, &plan),
        None => with_own_peer(side, &plan, peer_cores.map_or(&[], |cores| &cores.0)),
    }
}

fn listen(args: &Args, address: &str, mut side: Side) -> Result<Report> {
    side.own_path = match args.path {
        Some(PathChoice::Direct) => Some(Path::Direct),
        Some(PathChoice::Verbs) => Some(Path::Verbs),
        Some(PathChoice::Both) | None => None,
    };
    let listener = SetupListener::bind(address)?;
    output::note(format_args!("Listening on {}", listener.address()));
    let link = listener.accept(args.timeout.unwrap_or(Duration::MAX))?;
    drop(listener);
    side.respond(link, |plan| args.agree_with(plan))
}
