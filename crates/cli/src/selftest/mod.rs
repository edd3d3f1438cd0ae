//! `mlx5-direct selftest`.
//!
//! A scenario checks what it sees against what it expects, and notes every completion. It runs on
//! the direct path and on the verbs path, which is libmlx5, and the two sets of notes must be equal.

mod failures;
mod features;
mod memory;
mod probes;
mod report;
mod rig;
mod transports;

use std::time::Duration;

use anyhow::{Error, Result, ensure};
use clap::ValueEnum;
use mlx5_direct::{ErrorKind, Path, Worker};

use crate::channel::Transport;
use crate::host::{Nic, Placement};
use crate::output;
use crate::parse::{self, Usage};
use report::{Line, Report, Verdict};
use rig::{LeftOut, Rig, Setting};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the checks whose names contain this
    #[arg(value_name = "FILTER")]
    filter: Option<String>,
    /// How long to wait for one completion
    #[arg(long, value_name = "TIME", value_parser = parse::timeout, default_value = "10s")]
    timeout: Duration,
    #[command(flatten)]
    placement: Placement,
}

type Scenario = fn(&mut Rig) -> Result<()>;
type TransportScenario = fn(&mut Rig, Transport) -> Result<()>;
type Probe = fn(&Setting) -> Result<(Verdict, String)>;

#[derive(Clone, Copy)]
enum Check {
    Scenario(Scenario),
    OnTransport(TransportScenario, Transport),
    Probe(Probe),
}

fn checks() -> Vec<(String, Check)> {
    let mut checks: Vec<(String, Check)> = Vec::new();
    for &transport in Transport::value_variants() {
        for (name, scenario) in transports::scenarios(transport) {
            let check = Check::OnTransport(scenario, transport);
            checks.push((format!("{transport} {name}"), check));
        }
    }
    let scenarios = [features::SCENARIOS, memory::SCENARIOS, failures::SCENARIOS].concat();
    for (name, scenario) in scenarios {
        checks.push((name.to_owned(), Check::Scenario(scenario)));
    }
    for (name, probe) in probes::PROBES {
        checks.push((format!("probe: {name}"), Check::Probe(probe)));
    }
    checks
}

pub fn run(args: &Args, device: Option<&str>, json: bool) -> Result<()> {
    let filter = args.filter.as_deref().unwrap_or_default();
    let filter = filter.trim().to_lowercase();
    let mut checks = checks();
    checks.retain(|(name, _)| name.to_lowercase().contains(&filter));
    if checks.is_empty() {
        return Err(Usage(format!("no check has {filter:?} in its name")).into());
    }

    let nic = Nic::open(device)?;
    let setting = Setting::new(&nic, args.placement, args.timeout)?;
    let no_direct_path = Worker::new(&nic.device)?.fallback_reason().cloned();
    let paths: &[Path] = match no_direct_path {
        None => &[Path::Direct, Path::Verbs],
        Some(_) => &[Path::Verbs],
    };
    let mut report = Report::new(&setting, paths);
    let mut add = |name: String, (verdict, detail): (Verdict, String)| -> Result<()> {
        let line = Line {
            name,
            verdict,
            detail,
        };
        if !json {
            output::print(&line)?;
        }
        report.add(line);
        Ok(())
    };
    if let Some(reason) = no_direct_path {
        add(
            "the direct path".to_owned(),
            (Verdict::Skip, reason.to_string()),
        )?;
    }
    for (name, check) in checks {
        let judged = match check {
            Check::Scenario(scenario) => compare(&setting, paths, scenario),
            Check::OnTransport(scenario, on) => compare(&setting, paths, |rig| scenario(rig, on)),
            Check::Probe(probe) => probe(&setting).unwrap_or_else(|error| judge_error(&error)),
        };
        add(name, judged)?;
    }

    match json {
        true => output::print_json(&report)?,
        false => output::print(format_args!("\n{report}"))?,
    }
    ensure!(report.failed == 0, "{} of the checks failed", report.failed);
    Ok(())
}

fn compare(
    setting: &Setting,
    paths: &[Path],
    scenario: impl Fn(&mut Rig) -> Result<()>,
) -> (Verdict, String) {
    let run = |&path: &Path| {
        let mut rig = Rig::new(setting, path)?;
        scenario(&mut rig).map(|()| rig.into_notes())
    };
    judge(paths, &paths.iter().map(run).collect::<Vec<_>>())
}

fn judge(paths: &[Path], outcomes: &[Result<Vec<String>>]) -> (Verdict, String) {
    let as_expected = |notes: &[String]| format!("{} as expected", results(notes.len()));
    match outcomes {
        [Ok(notes)] => (Verdict::Pass, as_expected(notes)),
        [Ok(direct), Ok(verbs)] if direct == verbs => (
            Verdict::Pass,
            format!("{}, same as libmlx5", as_expected(direct)),
        ),
        [Ok(direct), Ok(verbs)] => {
            let at = direct.iter().zip(verbs).take_while(|(a, b)| a == b).count();
            let [direct, verbs] =
                [direct, verbs].map(|notes| notes.get(at).map_or("missing", String::as_str));
            (
                Verdict::Fail,
                format!("result {at} differs: direct [{direct}], libmlx5 [{verbs}]"),
            )
        }
        [Ok(direct), Err(reason)] if reason.is::<LeftOut>() => {
            (Verdict::Pass, format!("{}; {reason}", as_expected(direct)))
        }
        [Err(error)] => judge_error(error),
        [Err(direct), Err(verbs)] if is_lacking(direct) && is_lacking(verbs) => judge_error(direct),
        _ => {
            let each = paths
                .iter()
                .zip(outcomes)
                .map(|(path, outcome)| match outcome {
                    Ok(_) => format!("{path}: as expected"),
                    Err(error) => format!("{path}: {error:#}"),
                });
            (Verdict::Fail, each.collect::<Vec<_>>().join(" | "))
        }
    }
}

fn results(count: usize) -> String {
    format!("{count} result{}", if count == 1 { "" } else { "s" })
}

/// Whether the error says only that the device or the path does not have the feature.
fn is_lacking(error: &Error) -> bool {
    let kind = error.downcast_ref().map(mlx5_direct::Error::kind);
    error.is::<LeftOut>() || kind == Some(ErrorKind::Unsupported)
}

fn judge_error(error: &Error) -> (Verdict, String) {
    let verdict = if is_lacking(error) {
        Verdict::Skip
    } else {
        Verdict::Fail
    };
    (verdict, format!("{error:#}"))
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn judged(direct: Result<&[&str]>, verbs: Result<&[&str]>) -> (Verdict, String) {
        let own = |notes: &[&str]| notes.iter().map(ToString::to_string).collect();
        judge(
            &[Path::Direct, Path::Verbs],
            &[direct.map(own), verbs.map(own)],
        )
    }

    #[test]
    fn paths_that_differ_fail() {
        let (verdict, detail) = judged(Ok(&["a", "b"]), Ok(&["a", "c"]));
        assert_eq!(verdict, Verdict::Fail);
        assert_eq!(detail, "result 1 differs: direct [b], libmlx5 [c]");
        assert_eq!(judged(Ok(&["a"]), Ok(&["a", "b"])).0, Verdict::Fail);
        assert_eq!(judged(Ok(&["a"]), Err(anyhow!("lost"))).0, Verdict::Fail);
    }

    #[test]
    fn only_the_verbs_path_may_lack_what_the_other_has() {
        let lacking = || Err(LeftOut("none here").into());
        assert_eq!(judged(Ok(&["a"]), lacking()).0, Verdict::Pass);
        assert_eq!(judged(lacking(), Ok(&["a"])).0, Verdict::Fail);
        assert_eq!(judged(lacking(), lacking()).0, Verdict::Skip);
    }
}
