//! `mlx5-direct demo`: every operation between two processes, with every byte checked.

use anyhow::Result;
use mlx5_direct::Worker;
use serde_json::json;

use crate::host::{self, Nic};
use crate::output;
use crate::perf::{self, Op, Plan, Side};

const ITERATIONS: u64 = 500;
const TRAFFIC: [(Op, &[usize]); 4] = [
    (Op::Send, &[8, 4096]),
    (Op::Write, &[8, 16_384]),
    (Op::Read, &[4096]),
    (Op::Atomic, &[8]),
];

pub fn run(wanted: Option<&str>, json: bool) -> Result<()> {
    let nic = Nic::open(wanted)?;
    let side = Side::new(&nic);
    let path = perf::default_path(&nic)?;
    if !json {
        let how = match Worker::new(&nic.device)?.fallback_reason() {
            None => "the engine writes the WQEs, rings the doorbell and parses the CQEs".to_owned(),
            Some(reason) => format!("ibv_post_send and ibv_poll_cq, because {reason}"),
        };
        let rows = [
            [
                "device".to_owned(),
                format!("{}: {}", nic.name, nic.model()),
            ],
            ["path".to_owned(), format!("{path}: {how}")],
        ];
        let setting = output::table(rows.map(Vec::from), 2);
        output::print(format_args!(
            "RC traffic between two processes\n\n{setting}\n"
        ))?;
    }

    let (mut reports, mut rows) = (Vec::new(), Vec::new());
    let mut messages = 0;
    for (op, sizes) in TRAFFIC {
        if op == Op::Atomic && !nic.device.info().has_atomics {
            output::note(format_args!("note: {} has no atomics", nic.name));
            continue;
        }
        let plan = Plan {
            iters: ITERATIONS,
            warmup: 20,
            verify: true,
            ..Plan::new(op, sizes.to_vec(), vec![path])
        };
        let report = perf::with_own_peer(&side, &plan, &[])?;
        for row in &report.results {
            let (latency, bandwidth) = (row.latency_ns.iter(), row.bandwidth.iter());
            let mut cells = vec![op.to_string(), output::bytes(row.size as u64)];
            cells.extend(latency.map(|latency| output::nanoseconds(latency.median)));
            cells.extend(bandwidth.flat_map(|bandwidth| bandwidth.cells()));
            cells.push("verified".to_owned());
            rows.push(cells);
            messages += 2 * ITERATIONS;
        }
        reports.push(report);
    }
    if json {
        return output::print_json(&json!({ "runs": reports }));
    }
    let header = [
        "operation",
        "size",
        "median latency",
        "bandwidth",
        "rate",
        "payload",
    ];
    rows.insert(0, header.map(String::from).into());
    output::print(output::table(rows, 1))?;
    let messages = output::count(messages);
    output::print(format_args!(
        "\nEvery byte of {messages} messages was verified."
    ))?;
    if nic.is_soft {
        output::print(host::SOFT_TIMES)?;
    }
    output::print(
        "Next, try `info`, `selftest`, or `perf write --sweep --path both --plot sweep.svg`.",
    )
}
