//! The selftest's lines, and the report to paste into a bug.

use std::{env, fmt, fs};

use mlx5_direct::{Path, memory_lock_limit};
use serde::Serialize;

use super::rig::Setting;
use crate::output;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Fail,
    Skip,
    /// A probe's finding, where the engine is right whatever the answer.
    Note,
}

#[derive(Serialize)]
pub struct Line {
    pub name: String,
    pub verdict: Verdict,
    pub detail: String,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Pass => "pass",
            Verdict::Fail => "FAIL",
            Verdict::Skip => "skip",
            Verdict::Note => "note",
        };
        write!(f, "{verdict:4}  {:38}  {}", self.name, self.detail)
    }
}

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    device: String,
    soft: bool,
    model: String,
    firmware: String,
    port: u8,
    link_layer: String,
    mtu: usize,
    gid_index: u8,
    gid: String,
    gid_kind: String,
    rdma_core: String,
    kernel: String,
    memory_lock_limit: Option<u64>,
    /// Those that change what libmlx5, the engine or the soft NIC does.
    variables: Vec<String>,
    paths: Vec<String>,
    passed: usize,
    pub failed: usize,
    skipped: usize,
    checks: Vec<Line>,
}

impl Report {
    pub fn new(setting: &Setting, paths: &[Path]) -> Self {
        let (nic, port, host) = (setting.nic, &setting.port, rustix::system::uname());
        let variables =
            env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
        Self {
            version: env!("CARGO_PKG_VERSION"),
            device: nic.name.clone(),
            soft: nic.is_soft,
            model: nic.model(),
            firmware: nic.device.info().firmware.clone(),
            port: port.number.get(),
            link_layer: format!("{:?}", port.link_layer),
            mtu: port.mtu.bytes(),
            gid_index: setting.gid.index.get(),
            gid: setting.gid.gid.to_string(),
            gid_kind: setting.gid.kind.to_string(),
            rdma_core: rdma_core(),
            kernel: format!(
                "{} on {}",
                host.release().to_string_lossy(),
                host.machine().to_string_lossy()
            ),
            memory_lock_limit: memory_lock_limit(),
            variables: variables
                .filter(|variable| variable.starts_with("MLX5_"))
                .collect(),
            paths: paths.iter().map(Path::to_string).collect(),
            passed: 0,
            failed: 0,
            skipped: 0,
            checks: Vec::new(),
        }
    }

    pub fn add(&mut self, line: Line) {
        match line.verdict {
            Verdict::Pass => self.passed += 1,
            Verdict::Fail => self.failed += 1,
            Verdict::Skip => self.skipped += 1,
            Verdict::Note => {}
        }
        self.checks.push(line);
    }
}

/// The libraries in use. The number after `.so.1.N.` in their names is rdma-core's release.
fn rdma_core() -> String {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let loaded = |library: &str| {
        let mut files = maps.lines().filter_map(|line| line.rsplit('/').next());
        files
            .find(|file| file.starts_with(library))
            .unwrap_or("not found")
    };
    let (verbs, mlx5) = (loaded("libibverbs.so"), loaded("libmlx5.so"));
    let release = verbs.splitn(5, '.').nth(4).unwrap_or("unknown");
    format!("{release} ({verbs}, {mlx5})")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            passed,
            failed,
            skipped,
            ..
        } = self;
        let limit = self.memory_lock_limit;
        let rows = [
            ("mlx5-direct", self.version.to_owned()),
            ("card", format!("{}: {}", self.device, self.model)),
            ("firmware", self.firmware.clone()),
            (
                "port",
                format!("{}, {}, MTU {}", self.port, self.link_layer, self.mtu),
            ),
            (
                "GID",
                format!("{}: {} ({})", self.gid_index, self.gid, self.gid_kind),
            ),
            ("rdma-core", self.rdma_core.clone()),
            ("kernel", self.kernel.clone()),
            (
                "ulimit -l",
                limit.map_or("unlimited".to_owned(), output::bytes),
            ),
            ("variables", self.variables.join(" ")),
            ("paths", self.paths.join(", ")),
            (
                "checks",
                format!("{passed} passed, {failed} failed, {skipped} skipped"),
            ),
        ];
        let rows = rows.into_iter().filter(|(_, value)| !value.is_empty());
        let table = output::table(rows.map(|(name, value)| vec![name.to_owned(), value]), 2);
        write!(f, "Report, to paste into a bug:\n{table}")?;
        for line in self
            .checks
            .iter()
            .filter(|line| line.verdict != Verdict::Pass)
        {
            write!(f, "\n  {line}")?;
        }
        if self.soft {
            write!(
                f,
                "\nThis is the soft NIC: the probes answer for the model, not for a card."
            )?;
        }
        Ok(())
    }
}
