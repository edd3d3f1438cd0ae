//! The peer process that `perf` starts for itself.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use mlx5_direct::{ErrorKind, SetupLink, SetupListener};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::peer::Peer;
use super::{Plan, Report, Side};
use crate::host::{Nic, Placement};
use crate::{output, parse};

/// How long the peer gets to leave by itself, and so to clean up, once the link is closed.
const GRACE: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
pub struct PeerArgs {
    parent: SocketAddr,
    #[arg(long, value_parser = parse::timeout)]
    timeout: Duration,
    #[arg(long)]
    core: Vec<usize>,
    #[command(flatten)]
    placement: Placement,
}

struct PeerProcess(Child);

impl Drop for PeerProcess {
    fn drop(&mut self) {
        let start = Instant::now();
        while matches!(self.0.try_wait(), Ok(None)) && start.elapsed() < GRACE {
            thread::sleep(LOOK_EVERY);
        }
        // Both do nothing to a process that has been waited for.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn with_own_peer(side: &Side, plan: &Plan, peer_cores: &[usize]) -> Result<Report> {
    let listener = SetupListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let Placement { port, gid_index } = side.placement;
    let child = Command::new(env::current_exe().context("finding this program's file")?)
        .args(["peer", &listener.address().to_string()])
        .arg(format!("--device={}", side.nic.name))
        .arg(format!("--timeout={}ms", side.timeout.as_millis()))
        .args(peer_cores.iter().map(|core| format!("--core={core}")))
        .args(port.map(|port| format!("--port={port}")))
        .args(gid_index.map(|index| format!("--gid-index={index}")))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .spawn();
    let mut process = PeerProcess(child.context("starting the peer process")?);
    let start = Instant::now();
    let link = loop {
        match listener.accept(25 * LOOK_EVERY) {
            Err(error) if error.kind() == ErrorKind::PeerUnreachable => {}
            accepted => break accepted?,
        }
        if let Some(status) = process.0.try_wait()? {
            bail!("the peer process ended before it connected ({status})");
        }
        if start.elapsed() > side.timeout {
            bail!("the peer process did not connect within {:?}", side.timeout);
        }
    };
    drop(listener);
    side.initiate(link, plan)
}

/// Once the link is up, errors go over it, and the parent prints them.
pub fn run_as_peer(args: &PeerArgs, device: Option<&str>) -> ExitCode {
    // The closed link would end it too, but not while it is stopped or still connecting.
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let link = match SetupLink::connect(args.parent, args.timeout) {
        Ok(link) => link,
        Err(error) => {
            output::note(format_args!("error in the peer process: {error}"));
            return ExitCode::FAILURE;
        }
    };
    let outcome = match Nic::open(device) {
        Err(error) => Peer::new(link, args.timeout).reporting(|_| Err(error)),
        Ok(nic) => Side {
            placement: args.placement,
            cores: &args.core,
            timeout: args.timeout,
            ..Side::new(&nic)
        }
        .respond(link, |_| Ok(())),
    };
    outcome.map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS)
}
