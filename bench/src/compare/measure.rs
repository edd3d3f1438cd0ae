//! Runs an implementation twice, in processes of its own: under callgrind, and against the clock.

use std::ffi::OsString;
use std::panic::resume_unwind;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, iter, thread};

use anyhow::{Context, Result, ensure};
use mlx5_direct_bench::{Implementation, Meter, ROUND};

use crate::Row;

/// Enough for every ring to wrap, and for leases to be renewed, inside the count.
const COUNTED_ROUNDS: usize = 8;
const TIMED_ROUNDS: usize = 40;
/// A shared host has slow spells, which must not fall on one implementation alone.
const TIMED_PASSES: usize = 5;
const WARM_UP_ROUNDS: usize = 2;

/// An operation, and its nanoseconds or instructions.
type Cost = (String, f64);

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
) -> Result<Vec<Cost>> {
    let mut meter = Meter::default();
    (0..rounds).for_each(|_| meter.measure(|| ()));
    let overhead = undisturbed(meter.take());
    let mut cases = implementation.cases()?;
    cases.retain(|case| only.is_empty() || only.contains(&case.op));
    let mut timings: Vec<Cost> = Vec::new();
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

/// What to measure.
pub struct Plan<'a> {
    /// Operations; all if it is empty.
    pub only: &'a [String],
    /// The prefix of conda-forge's UCX. Its rdma-core is newer than a distribution's, so libmlx5 at
    /// its best runs on that too.
    pub ucx: Option<&'a Path>,
}

impl Plan<'_> {
    fn run(
        &self,
        mut command: Command,
        implementation: Implementation,
        rounds: usize,
    ) -> Result<Vec<Cost>> {
        command.args([
            format!("--impl={implementation}"),
            format!("--rounds={rounds}"),
        ]);
        command.args(self.only.iter().map(|op| format!("--op={op}")));
        if let (Implementation::Ucx | Implementation::VerbsWr, Some(prefix)) =
            (implementation, self.ucx)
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
    }

    /// Instructions per operation, for each case in turn.
    fn count(&self, implementation: Implementation) -> Result<Vec<Cost>> {
        let dumps = tempfile::tempdir()?;
        let mut destination = OsString::from("--callgrind-out-file=");
        destination.push(dumps.path().join("dump"));
        let mut callgrind = Command::new("valgrind");
        callgrind
            .args(["--quiet", "--tool=callgrind"])
            .args(Meter::CALLGRIND_OPTIONS);
        callgrind.arg(destination).arg(env::current_exe()?);
        let cases = self.run(callgrind, implementation, COUNTED_ROUNDS)?;
        let counted = |cut: usize| instructions_in(&dumps.path().join(format!("dump.{cut}")));
        let (overhead, operations) = (counted(1)?, (COUNTED_ROUNDS * ROUND) as f64);
        (0..)
            .zip(cases)
            .map(|(case, (op, _))| Ok((op, (counted(2 * case + 3)? - overhead) / operations)))
            .collect()
    }

    /// Counts are taken all at once, since load does not change them; times are taken alone.
    pub fn rows(&self, implementations: &[Implementation]) -> Result<Vec<Row>> {
        let counts: Vec<Vec<Cost>> = thread::scope(|scope| {
            let start = |&which: &Implementation| scope.spawn(move || self.count(which));
            let running: Vec<_> = implementations.iter().map(start).collect();
            running
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|cause| resume_unwind(cause)))
                .collect::<Result<_>>()
        })?;
        let mut rows: Vec<Row> = Vec::new();
        for (&implementation, counts) in implementations.iter().zip(counts) {
            rows.extend(counts.into_iter().map(|(op, instructions)| Row {
                op,
                implementation,
                instructions: (instructions * 10.0).round() / 10.0,
                ns: f64::INFINITY,
            }));
        }
        for &implementation in iter::repeat_n(implementations, TIMED_PASSES).flatten() {
            let timings = self.run(
                Command::new(env::current_exe()?),
                implementation,
                TIMED_ROUNDS,
            )?;
            let own = rows
                .iter_mut()
                .filter(|row| row.implementation == implementation);
            for (row, (_, ns)) in own.zip(timings) {
                row.ns = row.ns.min((ns * 100.0).round() / 100.0);
            }
        }
        Ok(rows)
    }
}
