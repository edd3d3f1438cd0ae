//! Measures the engine beside its peers. `scripts/compare` builds and runs it.

mod check;
mod measure;
mod table;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use mlx5_direct_bench::Implementation;
use serde::{Deserialize, Serialize};

/// What a post and a poll cost the CPU, on the soft NIC: the engine beside libmlx5 and UCX.
#[derive(Parser)]
#[command(name = "scripts/compare")]
struct Arguments {
    /// Print only a list of rows {op, impl, instructions, ns}
    #[arg(long)]
    json: bool,
    /// Fail if one of the engine's counts is more than 3% over the recorded one, or over its target
    #[arg(long, conflicts_with_all = ["record", "op", "implementation"])]
    check: bool,
    /// Record the engine's counts for --check
    #[arg(long, conflicts_with_all = ["op", "implementation"])]
    record: bool,
    /// Measure only these operations
    #[arg(long, value_delimiter = ',')]
    op: Vec<String>,
    /// Measure only these implementations
    #[arg(long = "impl", value_delimiter = ',')]
    implementation: Vec<Implementation>,
    /// Where UCX is installed
    #[arg(long, env = "MLX5_DIRECT_UCX", hide = true)]
    ucx: Option<PathBuf>,
    /// Be the process that runs the cases of one implementation, for this many rounds each
    #[arg(long, hide = true)]
    rounds: Option<usize>,
}

/// The cost of one operation.
#[derive(Serialize, Deserialize)]
struct Row {
    op: String,
    #[serde(rename = "impl")]
    implementation: Implementation,
    instructions: f64,
    ns: f64,
}

fn run(mut arguments: Arguments) -> Result<()> {
    let mut out = io::stdout().lock();
    if let (Some(rounds), [only]) = (arguments.rounds, &arguments.implementation[..]) {
        let times = measure::run_cases(*only, &arguments.op, rounds)?;
        return Ok(serde_json::to_writer(out, &times)?);
    }
    if arguments.implementation.is_empty() {
        let all = Implementation::value_variants().iter().copied();
        let present =
            |&which: &Implementation| which != Implementation::Ucx || arguments.ucx.is_some();
        arguments.implementation = all.filter(present).collect();
    }
    check_names(&arguments.op)?;
    let plan = measure::Plan {
        only: &arguments.op,
        ucx: arguments.ucx.as_deref(),
    };
    let rows = plan.rows(&arguments.implementation)?;
    match arguments.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&rows)?)?,
        false => writeln!(out, "{}", table::render(&rows))?,
    }
    if arguments.record {
        check::record(&rows)?;
    } else if arguments.check {
        check::check(&rows)?;
    }
    Ok(())
}

fn check_names(wanted: &[String]) -> Result<()> {
    let mut known: Vec<String> = Vec::new();
    for case in [
        Implementation::Safe.cases()?,
        Implementation::Verbs.cases()?,
    ]
    .into_iter()
    .flatten()
    {
        if !known.contains(&case.op) {
            known.push(case.op);
        }
    }
    match wanted.iter().find(|op| !known.contains(op)) {
        Some(op) => anyhow::bail!(
            "there is no operation `{op}`; there are {}",
            known.join(", ")
        ),
        None => Ok(()),
    }
}

#[allow(unsafe_code)]
fn main() -> ExitCode {
    // SAFETY: no thread has been started.
    unsafe { mlx5_direct_bench::lift_memory_limit() };
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error:#}");
            ExitCode::FAILURE
        }
    }
}
