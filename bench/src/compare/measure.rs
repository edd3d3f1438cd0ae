//! Runs an implementation twice, in processes of its own: under callgrind, and against the clock.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use mlx5_direct_bench::{Implementation, Meter, ROUND};

use crate::Row;

/// Enough for every ring to wrap, and for leases to be renewed, inside the count.
const COUNTED_ROUNDS: usize = 8;
const TIMED_ROUNDS: usize = 200;
const WARM_UP_ROUNDS: usize = 2;

/// An operation, and its time in nanoseconds.
type Timing = (String, f64);

/// The time that a tenth of the samples beat: the cost on a core that nothing else disturbs.
fn undisturbed(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples.get(samples.len() / 10).copied().unwrap_or_default()
}

/// Runs in the child. It cuts the meter once for itself, then twice for each case.
pub fn run_cases(
    implementation: Implementation,
    only: &[String],
    rounds: usize,
) -> Result<Vec<Timing>> {
    let mut meter = Meter::default();
    (0..rounds).for_each(|_| meter.measure(|| ()));
    let overhead = undisturbed(meter.take());
    let mut cases = implementation.cases()?;
    cases.retain(|case| only.is_empty() || only.contains(&case.op));
    let mut timings: Vec<Timing> = Vec::new();
    for case in cases {
        let failed = || format!("{} through {implementation}", case.op);
        let mut running = case.start().with_context(failed)?;
        let mut run = |count: usize| -> Result<Vec<Duration>> {
            (0..count)
                .try_for_each(|_| running.round(&mut meter))
                .with_context(failed)?;
            Ok(meter.take())
        };
        run(WARM_UP_ROUNDS)?;
        let time = undisturbed(run(rounds)?).saturating_sub(overhead);
        timings.push((case.op, time.as_secs_f64() * 1e9 / ROUND as f64));
    }
    Ok(timings)
}

fn instructions_in(dump: &Path) -> Result<f64> {
    let text = fs::read_to_string(dump).with_context(|| format!("reading {}", dump.display()))?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals:"));
    Ok(total.context("callgrind wrote no total")?.trim().parse()?)
}

/// `ucx` is the prefix of conda-forge's UCX. Its rdma-core is newer than a distribution's, so
/// libmlx5 at its best runs on that too.
pub fn rows(
    implementation: Implementation,
    only: &[String],
    ucx: Option<&Path>,
) -> Result<Vec<Row>> {
    let child = |mut command: Command, rounds: usize| -> Result<Vec<Timing>> {
        command.args([
            format!("--impl={implementation}"),
            format!("--rounds={rounds}"),
        ]);
        command.args(only.iter().map(|op| format!("--op={op}")));
        if let (Implementation::Ucx | Implementation::VerbsWr, Some(prefix)) = (implementation, ucx)
        {
            command.env("LD_LIBRARY_PATH", prefix.join("lib"));
        }
        let output = command.stderr(Stdio::inherit()).output();
        let output =
            output.with_context(|| format!("starting {}", command.get_program().display()))?;
        ensure!(
            output.status.success(),
            "{implementation} ended with {}",
            output.status
        );
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    let (this, dumps) = (env::current_exe()?, tempfile::tempdir()?);
    let mut destination = OsString::from("--callgrind-out-file=");
    destination.push(dumps.path().join("dump"));
    let mut callgrind = Command::new("valgrind");
    callgrind
        .args(["--quiet", "--tool=callgrind"])
        .args(Meter::CALLGRIND_OPTIONS);
    callgrind.arg(destination).arg(&this);
    child(callgrind, COUNTED_ROUNDS)?;

    let counted = |cut: usize| instructions_in(&dumps.path().join(format!("dump.{cut}")));
    let overhead = counted(1)?;
    let timings = child(Command::new(&this), TIMED_ROUNDS)?
        .into_iter()
        .enumerate();
    let row = |(index, (op, ns)): (usize, Timing)| -> Result<Row> {
        let instructions = (counted(2 * index + 3)? - overhead) / (COUNTED_ROUNDS * ROUND) as f64;
        Ok(Row {
            op,
            implementation,
            instructions: (instructions * 10.0).round() / 10.0,
            ns: (ns * 100.0).round() / 100.0,
        })
    };
    timings.map(row).collect()
}
