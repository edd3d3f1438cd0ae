//! The figures of a session, as text and as JSON.

use std::collections::BTreeSet;
use std::iter;

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::lane::Run;
use super::plan::{Op, Path, Plan};
use super::samples::Samples;
use super::slots::Layout;
use crate::channel::Transport;
use crate::host::{self, Nic};
use crate::output;

#[derive(Serialize)]
pub struct Report {
    pub op: Op,
    pub transport: Transport,
    pub device: String,
    pub soft: bool,
    note: Option<&'static str>,
    /// `direct`, `verbs` or `both`.
    pub path: String,
    protocol: Option<String>,
    pub iters: u64,
    warmup: u64,
    pub threads: usize,
    verified: bool,
    pub results: Vec<Row>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    pub size: usize,
    pub path: Path,
    pub inline: bool,
    /// The one that carried the messages, or several joined by `+`.
    pub protocol: Option<String>,
    pub latency_ns: Option<Latency>,
    pub bandwidth: Option<Bandwidth>,
    #[serde(skip)]
    pub histogram: Option<Histogram<u64>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Latency {
    samples: u64,
    min: f64,
    pub median: f64,
    mean: f64,
    pub p99: f64,
    p99_9: f64,
    max: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Bandwidth {
    messages: u64,
    seconds: f64,
    pub bytes_per_second: f64,
    pub messages_per_second: f64,
    depth: usize,
    batch: usize,
}

impl Row {
    pub fn new(run: &Run, lanes: Vec<Samples>) -> Result<Self> {
        let spans = || lanes.iter().filter_map(|lane| lane.streaming.as_ref());
        let start = spans().map(|span| span.start).min();
        let end = spans().map(|span| span.end).max();
        let bandwidth = start.zip(end).map(|(start, end)| {
            let (layout, seconds) = (Layout::new(run.plan, run.size), (end - start).as_secs_f64());
            let messages = run.plan.iters * lanes.len() as u64;
            Bandwidth {
                messages,
                seconds,
                bytes_per_second: messages as f64 * run.size as f64 / seconds,
                messages_per_second: messages as f64 / seconds,
                depth: match run.plan.op {
                    Op::Message => super::message::depth(run.plan, run.size),
                    _ => layout.depth,
                },
                batch: layout.batch,
            }
        });
        let inline = lanes.iter().all(|lane| lane.inline);
        let used = lanes.iter().flat_map(|lane| &lane.protocols);
        let protocol = joined(used.map(ToString::to_string));
        let mut histograms = lanes.into_iter().filter_map(|lane| lane.latency);
        let mut histogram = histograms.next();
        if let Some(sum) = &mut histogram {
            histograms.try_for_each(|lane| sum.add(lane))?;
        }
        Ok(Self {
            size: run.size,
            path: run.path,
            inline,
            protocol,
            latency_ns: histogram.as_ref().map(Latency::of),
            bandwidth,
            histogram,
        })
    }
}

fn joined(names: impl Iterator<Item = String>) -> Option<String> {
    let distinct: BTreeSet<String> = names.collect();
    distinct.into_iter().reduce(|all, name| all + "+" + &name)
}

impl Latency {
    fn of(histogram: &Histogram<u64>) -> Self {
        let at = |quantile: f64| histogram.value_at_quantile(quantile) as f64;
        Self {
            samples: histogram.len(),
            min: histogram.min() as f64,
            median: at(0.5),
            mean: histogram.mean(),
            p99: at(0.99),
            p99_9: at(0.999),
            max: histogram.max() as f64,
        }
    }

    fn cells(&self) -> [String; 5] {
        [self.min, self.median, self.p99, self.p99_9, self.max].map(output::nanoseconds)
    }
}

impl Bandwidth {
    pub fn cells(&self) -> [String; 2] {
        [
            output::bit_rate(self.bytes_per_second),
            output::message_rate(self.messages_per_second),
        ]
    }
}

impl Report {
    pub fn new(nic: &Nic, plan: &Plan, results: Vec<Row>) -> Self {
        let uses = |path: Path| results.iter().any(|row| row.path == path);
        let path = match (uses(Path::Direct), uses(Path::Verbs)) {
            (true, true) => "both",
            (true, false) => "direct",
            (false, _) => "verbs",
        };
        Self {
            op: plan.op,
            transport: plan.transport,
            device: nic.name.clone(),
            soft: nic.is_soft,
            note: nic.is_soft.then_some(host::SOFT_TIMES),
            path: path.to_owned(),
            protocol: joined(
                results
                    .iter()
                    .flat_map(|row| &row.protocol)
                    .flat_map(|names| names.split('+').map(String::from)),
            ),
            iters: plan.iters,
            warmup: plan.warmup,
            threads: plan.threads,
            verified: plan.verify,
            results,
        }
    }

    pub fn only_size(&self) -> Option<usize> {
        let size = self.results.first()?.size;
        self.results
            .iter()
            .all(|row| row.size == size)
            .then_some(size)
    }

    pub fn title(&self) -> String {
        let device = if self.soft {
            "the soft NIC"
        } else {
            &self.device
        };
        let threads = match self.threads {
            1 => String::new(),
            threads => format!(" on each of {threads} threads"),
        };
        let (op, transport, iters) = (self.op, self.transport, output::count(self.iters));
        let size = self
            .only_size()
            .map(|size| format!(" of {}", output::bytes(size as u64)));
        let size = size.unwrap_or_default();
        format!("{transport} {op}{size} on {device}, {iters} iterations{threads}")
    }

    pub fn latency_meaning(&self) -> &'static str {
        match self.op {
            Op::Send | Op::Write | Op::Message => "half of a round trip",
            Op::Read | Op::Atomic => "from the post to its completion",
        }
    }

    pub fn text(&self) -> String {
        let has_latency = self.results.iter().any(|row| row.latency_ns.is_some());
        let has_bandwidth = self.results.iter().any(|row| row.bandwidth.is_some());
        let mut header = vec!["path", "size"];
        header.extend(self.protocol.is_some().then_some("protocol"));
        if has_latency {
            header.extend(["min", "median", "p99", "p99.9", "max"]);
        }
        if has_bandwidth {
            header.extend(["bandwidth", "rate", "depth", "batch"]);
        }
        let header = header.into_iter().map(String::from).collect();
        let rows = self.results.iter().map(|row| {
            let mut cells = vec![row.path.to_string(), output::bytes(row.size as u64)];
            cells.extend(row.protocol.clone());
            cells.extend(row.latency_ns.iter().flat_map(Latency::cells));
            if let Some(bandwidth) = &row.bandwidth {
                cells.extend(bandwidth.cells());
                cells.extend([bandwidth.depth, bandwidth.batch].map(|n| n.to_string()));
            }
            cells
        });
        let mut parts = vec![
            self.title(),
            output::table(iter::once(header).chain(rows), 1),
        ];
        if self.path == "both" {
            parts.push(self.comparison(has_latency, has_bandwidth));
        }
        let notes = [
            has_latency.then(|| format!("Latency is {}.", self.latency_meaning())),
            self.verified
                .then(|| "Every payload byte was verified, which takes time.".to_owned()),
            self.note.map(String::from),
            (self.soft && self.path == "both").then(|| {
                "Its own work swamps the paths' difference; scripts/compare leaves it out."
                    .to_owned()
            }),
        ];
        parts.push(notes.into_iter().flatten().collect::<Vec<_>>().join("\n"));
        parts.join("\n\n").trim_end().to_owned()
    }

    fn comparison(&self, has_latency: bool, has_bandwidth: bool) -> String {
        let mut header = vec!["size"];
        if has_latency {
            header.extend(["direct median", "verbs median", "speed-up"]);
        }
        if has_bandwidth {
            header.extend(["direct rate", "verbs rate", "speed-up"]);
        }
        let header = header.into_iter().map(String::from).collect();
        let rows = self.results.as_chunks().0.iter().map(|[direct, verbs]| {
            let mut cells = vec![output::bytes(direct.size as u64)];
            if let (Some(direct), Some(verbs)) = (&direct.latency_ns, &verbs.latency_ns) {
                cells.extend([direct.median, verbs.median].map(output::nanoseconds));
                cells.push(format!("{:.2}x", verbs.median / direct.median));
            }
            if let (Some(direct), Some(verbs)) = (&direct.bandwidth, &verbs.bandwidth) {
                let rates = [direct.messages_per_second, verbs.messages_per_second];
                cells.extend(rates.map(output::message_rate));
                cells.push(format!("{:.2}x", rates[0] / rates[1]));
            }
            cells
        });
        output::table(iter::once(header).chain(rows), 0)
    }
}
