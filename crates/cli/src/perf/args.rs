//! The options of `perf`, and the plan that they make.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::message;
use super::plan::{Measure, Op, Path, Plan, Protocol};
use crate::channel::Transport;
use crate::host::Placement;
use crate::parse::{self, List, Usage};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum PathChoice {
    /// The engine writes the rings itself
    Direct,
    /// ibv_post_send and ibv_poll_cq
    Verbs,
    /// Each in turn, side by side
    Both,
}

#[derive(clap::Args)]
#[command(
    allow_negative_numbers = true,
    arg_required_else_help = true,
    after_help = "\
Examples:
  mlx5-direct perf write --size 4k --verify
  mlx5-direct perf send --sweep --path both --plot sweep.svg
  mlx5-direct perf write --measure bandwidth --iters 10M --batch 32 --threads 2 --cores 2,3
  mlx5-direct perf message --size 64M --protocol put --verify
  mlx5-direct perf read --listen            (on one host)
  mlx5-direct perf read --connect HOST      (on the other)"
)]
pub struct Args {
    /// The operation
    #[arg(ignore_case = true)]
    pub op: Op,
    /// Bytes in a message: 4k, a list such as 8,64,1M, or a range such as 8..1M [default: 8]
    #[arg(short, long, value_parser = parse::sizes)]
    size: Option<List>,
    /// Every power of two from 8 bytes to 1 MiB, or on UD to the MTU
    #[arg(short = 'a', long, conflicts_with = "size")]
    pub sweep: bool,
    /// Measured requests, for each thread, size, path and measure [default: 1000]
    #[arg(short = 'n', long, value_name = "N", value_parser = parse::count)]
    iters: Option<u64>,
    /// Requests before the measured ones [default: 100, or --iters if that is less]
    #[arg(long, alias = "warm-up", value_name = "N", value_parser = parse::count)]
    warmup: Option<u64>,
    /// How requests reach the device [default: direct where the device allows it]
    #[arg(long, ignore_case = true)]
    pub path: Option<PathChoice>,
    /// The transport [default: rc]
    #[arg(short, long, ignore_case = true)]
    transport: Option<Transport>,
    /// The protocol of `perf message` [default: the library chooses]
    #[arg(long, ignore_case = true)]
    protocol: Option<Protocol>,
    /// What to measure [default: both]
    #[arg(short, long, ignore_case = true)]
    measure: Option<Measure>,
    /// Check every payload byte, which takes time of its own
    #[arg(long)]
    verify: bool,
    /// Draw the latency distribution, or the sweep if there are several sizes
    #[arg(long, value_name = "FILE.svg", conflicts_with = "listen")]
    pub plot: Option<PathBuf>,

    /// Requests under way while bandwidth is measured [default: 128, or --batch if that is more]
    #[arg(long, value_name = "N", value_parser = parse::count, help_heading = "Tuning")]
    depth: Option<u64>,
    /// Requests to a doorbell while bandwidth is measured [default: 1]
    #[arg(long, value_name = "N", value_parser = parse::count, help_heading = "Tuning")]
    batch: Option<u64>,
    /// Threads at each end, each with its own queues [default: 1, or one for each of --cores]
    #[arg(long, value_name = "N", value_parser = parse::count, help_heading = "Tuning")]
    threads: Option<u64>,
    /// Pin this process's threads to these cores, such as 2,4-7
    #[arg(long, alias = "core", value_name = "LIST", value_parser = parse::cores, help_heading = "Tuning")]
    pub cores: Option<List>,
    /// Pin the threads of the peer process that this one starts
    #[arg(long, value_name = "LIST", value_parser = parse::cores, help_heading = "Tuning",
          conflicts_with_all = ["listen", "connect"])]
    pub peer_cores: Option<List>,
    /// The largest message to copy into the request itself [default: 188 on mlx5]
    #[arg(long, value_name = "SIZE", value_parser = parse::size, help_heading = "Tuning")]
    inline: Option<usize>,

    /// Wait for one peer at PORT, HOST or HOST:PORT, and run what it asks for
    #[arg(long, value_name = "ADDRESS", value_parser = parse::listen_address, num_args = 0..=1,
          default_missing_value = "0.0.0.0", help_heading = "Two hosts")]
    pub listen: Option<String>,
    /// Run against a listener at HOST or HOST:PORT; the default TCP port is 18515
    #[arg(long, value_name = "ADDRESS", value_parser = parse::address, conflicts_with = "listen",
          help_heading = "Two hosts")]
    pub connect: Option<String>,
    /// How long the peer may be silent, or the traffic stand still [default: 10s; a listener waits
    /// for its peer without limit]
    #[arg(long, value_name = "TIME", value_parser = parse::timeout)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub placement: Placement,
}

impl Args {
    /// The plan, as far as it can be made with no device: a sweep has its full range, and a path
    /// that was not chosen is the direct one.
    pub fn plan(&self) -> Result<Plan, Usage> {
        let sizes = match &self.size {
            Some(sizes) => sizes.0.clone(),
            None if self.sweep => parse::sweep(8..=1 << 20),
            None => vec![8],
        };
        let paths = match self.path {
            None | Some(PathChoice::Direct) => vec![Path::Direct],
            Some(PathChoice::Verbs) => vec![Path::Verbs],
            Some(PathChoice::Both) => vec![Path::Direct, Path::Verbs],
        };
        let default = Plan::new(self.op, sizes, paths);
        let or = |given: Option<u64>, default: usize| given.map_or(default, |given| given as usize);
        let iters = self.iters.unwrap_or(match self.op {
            Op::Message => message::default_iterations(default.iters, &default.sizes),
            _ => default.iters,
        });
        let batch = or(self.batch, default.batch);
        let cores = self.cores.as_ref();
        let plan = Plan {
            transport: self.transport.unwrap_or(default.transport),
            measure: self.measure.unwrap_or(default.measure),
            iters,
            warmup: self.warmup.unwrap_or(default.warmup.min(iters)),
            depth: or(self.depth, default.depth.max(batch).min(8192)),
            batch,
            threads: or(self.threads, cores.map_or(1, |cores| cores.0.len())),
            inline: self.inline,
            verify: self.verify,
            protocol: self.protocol,
            ..default
        };
        plan.check().map_err(|error| Usage(error.to_string()))?;
        for (option, cores) in [("--cores", &self.cores), ("--peer-cores", &self.peer_cores)] {
            let (given, threads) = (cores.as_ref().map(|cores| cores.0.len()), plan.threads);
            if let Some(given) = given.filter(|&given| given < threads) {
                return Err(Usage(format!(
                    "{option} names {given} of the {threads} cores that --threads needs"
                )));
            }
        }
        Ok(plan)
    }

    /// A listener takes the peer's plan, unless that contradicts an option of its own.
    pub fn agree_with(&self, theirs: &Plan) -> Result<()> {
        fn same<T: PartialEq + Debug>(what: &str, ours: Option<T>, theirs: T) -> Result<()> {
            let Some(ours) = ours else { return Ok(()) };
            let both = format!("the listener has {ours:?}, and the other side {theirs:?}");
            ensure!(
                ours == theirs,
                "the two sides disagree on {what}: {}",
                both.to_lowercase()
            );
            Ok(())
        }
        same("the operation", Some(self.op), theirs.op)?;
        same("--transport", self.transport, theirs.transport)?;
        same("--measure", self.measure, theirs.measure)?;
        same(
            "--size",
            self.size.as_ref().map(|sizes| &sizes.0),
            &theirs.sizes,
        )?;
        same(
            "--sweep",
            self.sweep.then_some(true),
            theirs.sizes.len() > 1,
        )?;
        same("--iters", self.iters, theirs.iters)?;
        same("--warmup", self.warmup, theirs.warmup)?;
        same("--depth", self.depth, theirs.depth as u64)?;
        same("--batch", self.batch, theirs.batch as u64)?;
        same("--threads", self.threads, theirs.threads as u64)?;
        same("--inline", self.inline.map(Some), theirs.inline)?;
        same("--protocol", self.protocol.map(Some), theirs.protocol)?;
        same("--verify", self.verify.then_some(true), theirs.verify)
    }
}
