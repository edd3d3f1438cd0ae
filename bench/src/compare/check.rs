//! The gate on instruction counts. Times never gate.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, bail, ensure};
use mlx5_direct_bench::Implementation::{self, C, CIbv, Fallback, Raw, Safe, Ucx, Verbs, VerbsWr};
use serde::{Deserialize, Serialize};

use crate::Row;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/counts.json");
const VERSION: u32 = 1;
const TOLERANCE: f64 = 1.03;

/// The most instructions that `raw` may take.
const TARGETS: [(&str, f64); 9] = [
    ("write_inline", 62.0),
    ("send_sge", 62.0),
    ("write_inline_x32", 38.0),
    ("send_sge_x32", 36.0),
    ("recv_x32", 24.0),
    ("poll_empty", 11.0),
    ("poll_x32", 37.0),
    ("poll_10k_qps", 48.0),
    ("prepared_fire", 30.0),
];
const SAFE_OVER_TARGET: f64 = 1.25;
const FALLBACK_OVER_VERBS: f64 = 1.15;
const FRAMES_OF_LIBMLX5: f64 = 0.4;
const C_OF_LIBMLX5: f64 = 0.5;
const MANY_OVER_FEW_QPS: f64 = 1.2;

#[derive(Serialize, Deserialize)]
struct Recorded {
    version: u32,
    architecture: String,
    counts: BTreeMap<String, f64>,
}

fn count(rows: &[Row], op: &str, implementation: Implementation) -> Result<f64> {
    let row = rows
        .iter()
        .find(|row| row.op == op && row.implementation == implementation);
    Ok(row
        .with_context(|| format!("{op} was not measured through {implementation}"))?
        .instructions)
}

fn key(row: &Row) -> String {
    format!("{} {}", row.op, row.implementation)
}

fn engine_rows(rows: &[Row]) -> impl Iterator<Item = &Row> {
    rows.iter().filter(|row| row.implementation.is_engine())
}

pub fn record(rows: &[Row]) -> Result<()> {
    let recorded = Recorded {
        version: VERSION,
        architecture: std::env::consts::ARCH.to_owned(),
        counts: engine_rows(rows)
            .map(|row| (key(row), row.instructions))
            .collect(),
    };
    Ok(fs::write(
        FILE,
        serde_json::to_string_pretty(&recorded)? + "\n",
    )?)
}

pub fn check(rows: &[Row]) -> Result<()> {
    let recorded: Recorded = serde_json::from_str(&fs::read_to_string(FILE).context(FILE)?)?;
    ensure!(
        recorded.version == VERSION,
        "{FILE} has version {}, not {VERSION}",
        recorded.version
    );
    let architecture = &recorded.architecture;
    ensure!(
        architecture == std::env::consts::ARCH,
        "the recorded counts are for {architecture}"
    );

    let mut excesses: Vec<String> = Vec::new();
    let mut require = |op: &str, which: Implementation, limit: f64, why: &str| -> Result<()> {
        let measured = count(rows, op, which)?;
        if measured > limit {
            excesses.push(format!(
                "{op} through {which}: {measured}, over {limit:.1} ({why})"
            ));
        }
        Ok(())
    };
    for row in engine_rows(rows) {
        let before = recorded.counts.get(&key(row));
        let before = before.with_context(|| format!("{} has no recorded count", key(row)))?;
        require(
            &row.op,
            row.implementation,
            before * TOLERANCE,
            "recorded, plus 3%",
        )?;
    }
    for (op, target) in TARGETS {
        require(op, Raw, target, "the target")?;
        require(op, Safe, target * SAFE_OVER_TARGET, "the target")?;
    }
    for op in ["write_inline", "send_sge"] {
        require(
            op,
            Fallback,
            count(rows, op, Verbs)? * FALLBACK_OVER_VERBS,
            "verbs, plus 15%",
        )?;
    }
    for (many, few) in [
        ("poll_10k_qps", "poll_10_qps"),
        ("poll_srq_10k_qps", "poll_srq_10_qps"),
    ] {
        require(
            many,
            Raw,
            count(rows, few, Raw)? * MANY_OVER_FEW_QPS,
            "10 queue pairs, plus 20%",
        )?;
    }
    for op in ["frame_recv_x32", "frame_send", "frame_send_sge"] {
        let best = count(rows, op, Verbs)?.min(count(rows, op, VerbsWr)?);
        require(op, Raw, best * FRAMES_OF_LIBMLX5, "40% of libmlx5")?;
    }
    for op in ["write_inline", "write_inline_7", "send_sge"] {
        let (classic, built) = (count(rows, op, Verbs)?, count(rows, op, VerbsWr)?);
        require(
            op,
            C,
            classic.min(built) * C_OF_LIBMLX5,
            "half of the best libmlx5",
        )?;
        require(op, CIbv, classic * C_OF_LIBMLX5, "half of ibv_post_send")?;
    }
    // Only a run that has UCX can judge this.
    if let Ok(theirs) = count(rows, "message_send", Ucx) {
        let half = (theirs + count(rows, "message_recv", Ucx)?) / 2.0;
        let left = half - count(rows, "message_send", Safe)?;
        require("message_recv", Safe, left, "with the send, half of UCX")?;
    }
    if !excesses.is_empty() {
        bail!("too many instructions:\n  {}", excesses.join("\n  "));
    }
    Ok(())
}
