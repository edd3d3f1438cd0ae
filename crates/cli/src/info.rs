//! `mlx5-direct info`.

use std::collections::BTreeMap;

use anyhow::Result;
use mlx5_direct::{BufferPool, Device, LinkLayer, PortInfo, Worker, memory_lock_limit};
use serde::Serialize;

use crate::host::{self, Nic};
use crate::output;

/// Below this, `perf` with its defaults or its sweep may not fit.
const COMFORTABLE_MEMORY_LOCK: u64 = 8 << 20;

#[derive(Serialize)]
struct Report {
    devices: Vec<DeviceReport>,
    /// `None` is no limit.
    memory_lock_limit: Option<u64>,
    problems: Vec<String>,
}

#[derive(Serialize)]
struct DeviceReport {
    name: String,
    soft: bool,
    model: String,
    firmware: String,
    guid: String,
    numa_node: Option<u32>,
    path: String,
    path_reason: String,
    features: Vec<&'static str>,
    limits: BTreeMap<&'static str, u64>,
    ports: Vec<PortReport>,
}

#[derive(Serialize)]
struct PortReport {
    number: u8,
    state: String,
    link_layer: String,
    lid: Option<u16>,
    mtu: usize,
    megabits_per_second: u32,
    max_message_bytes: usize,
    gids: Vec<GidReport>,
}

#[derive(Serialize)]
struct GidReport {
    index: u8,
    gid: String,
    kind: String,
    default: bool,
}

pub fn run(wanted: Option<&str>, json: bool) -> Result<()> {
    let mut report = Report {
        devices: Vec::new(),
        memory_lock_limit: memory_lock_limit(),
        problems: Vec::new(),
    };
    match wanted {
        Some(_) => report.add(&Nic::open(wanted)?)?,
        None if host::means_soft(None) => {
            report.add(&Nic::open(Some(host::SOFT))?)?;
            let hidden = host::sysfs_class("infiniband")
                .into_iter()
                .map(|name| format!("{name} is hidden from programs; run `modprobe ib_uverbs`"));
            report.problems.extend(hidden);
        }
        None => report.add_all()?,
    }
    if let Some(limit) = report.memory_lock_limit
        && limit < COMFORTABLE_MEMORY_LOCK
    {
        report.problems.push(format!(
            "`ulimit -l` allows only {} of pinned memory; set `memlock unlimited` in \
             /etc/security/limits.conf, or `--ulimit memlock=-1` in Docker",
            output::bytes(limit)
        ));
    }
    match json {
        true => output::print_json(&report),
        false => output::print(report.text()),
    }
}

impl Report {
    fn add_all(&mut self) -> Result<()> {
        let names = Device::list()?;
        if names.is_empty() {
            // The kernel has a device that libibverbs does not list. The library says what to do.
            let cause = Device::open_first().err();
            self.problems.extend(cause.map(|cause| cause.to_string()));
        }
        for name in names {
            if let Err(error) = Nic::open(Some(&name)).and_then(|nic| self.add(&nic)) {
                self.problems.push(format!("{name}: {error:#}"));
            }
        }
        Ok(())
    }

    fn add(&mut self, nic: &Nic) -> Result<()> {
        let (info, worker) = (nic.device.info(), Worker::new(&nic.device)?);
        let mut ports: Vec<PortReport> = Vec::new();
        for port in nic.device.ports()? {
            ports.push(describe_port(&nic.device, &port)?);
            if let Err(error) = try_port(&worker, &port) {
                self.problems.push(error.to_string());
            }
        }
        let features = [
            ("atomics", info.has_atomics),
            ("xrc", info.has_xrc),
            ("shared_receive_queues", info.max_shared_depth > 0),
            ("multicast", info.max_multicast_groups > 0),
            ("memory_windows", info.has_windows),
            ("on_demand_paging", info.has_on_demand_paging),
            ("device_memory", info.device_memory_bytes > 0),
            ("timestamps", info.clock_khz > 0),
        ];
        self.devices.push(DeviceReport {
            name: nic.name.clone(),
            soft: nic.is_soft,
            model: nic.model(),
            firmware: info.firmware.clone(),
            guid: format!("{:#018x}", info.guid),
            numa_node: info.numa_node,
            path: worker.path().to_string(),
            path_reason: worker.fallback_reason().map_or(
                "libmlx5 drives it, and it gives each thread a doorbell register".to_owned(),
                ToString::to_string,
            ),
            features: features
                .into_iter()
                .filter_map(|(name, has)| has.then_some(name))
                .collect(),
            limits: BTreeMap::from([
                ("queue_pairs", info.max_queue_pairs as u64),
                ("queue_depth", info.max_queue_depth as u64),
                ("pieces_per_request", info.max_pieces as u64),
                ("completion_queues", info.max_completion_queues as u64),
                ("completion_queue_depth", info.max_completions as u64),
                ("regions", info.max_regions as u64),
                ("region_bytes", info.max_region_bytes),
                ("shared_receive_queue_depth", info.max_shared_depth as u64),
                ("reads_under_way", info.max_reads_issued.into()),
                ("device_memory_bytes", info.device_memory_bytes),
            ]),
            ports,
        });
        Ok(())
    }

    fn text(&self) -> String {
        let mut parts: Vec<String> = self.devices.iter().map(DeviceReport::text).collect();
        let limit = self.memory_lock_limit;
        let limit = limit.map_or("unlimited".to_owned(), output::bytes);
        let mut verdict = format!("Pinned memory (ulimit -l): {limit}\n");
        verdict += match self.problems.is_empty() {
            true => "Nothing stands in the way of a run.",
            false => "Problems:",
        };
        verdict.extend(self.problems.iter().map(|line| format!("\n  - {line}")));
        parts.push(verdict);
        parts.join("\n\n")
    }
}

/// Does what a run does first, so that its errors and their remedies come out here.
fn try_port(worker: &Worker, port: &PortInfo) -> mlx5_direct::Result<()> {
    let cq = worker.completion_queue(16)?;
    worker.reliable(&cq).port(port.number).build()?;
    BufferPool::new(worker, 1, 4096).map(drop)
}

fn describe_port(device: &Device, port: &PortInfo) -> Result<PortReport> {
    let default = device.default_gid(port.number).ok();
    let gids = device
        .gids(port.number)?
        .into_iter()
        .map(|entry| GidReport {
            index: entry.index.get(),
            gid: entry.gid.to_string(),
            kind: entry.kind.to_string(),
            default: Some(entry) == default,
        });
    Ok(PortReport {
        number: port.number.get(),
        state: format!("{:?}", port.state).to_lowercase(),
        link_layer: format!("{:?}", port.link_layer),
        lid: (port.link_layer == LinkLayer::InfiniBand).then_some(port.lid.get()),
        mtu: port.mtu.bytes(),
        megabits_per_second: port.megabits_per_second,
        max_message_bytes: port.max_message_bytes,
        gids: gids.collect(),
    })
}

impl DeviceReport {
    fn text(&self) -> String {
        let mut rows: Vec<Vec<String>> = Vec::new();
        let mut row = |name: &str, value: String| rows.push(vec![name.to_owned(), value]);
        row("path", format!("{}: {}", self.path, self.path_reason));
        row("firmware", self.firmware.clone());
        row("GUID", self.guid.clone());
        if let Some(node) = self.numa_node {
            row("NUMA node", node.to_string());
        }
        row("features", self.features.join(", ").replace('_', " "));
        for port in &self.ports {
            row(&format!("port {}", port.number), port.text());
            for GidReport {
                index,
                gid,
                kind,
                default,
            } in &port.gids
            {
                let mark = if *default { ", the default" } else { "" };
                row(&format!("  GID {index}"), format!("{gid} ({kind}{mark})"));
            }
        }
        row("limits", String::new());
        for (name, &limit) in &self.limits {
            let limit = match limit {
                u64::MAX => "unlimited".to_owned(),
                _ if name.ends_with("_bytes") => output::bytes(limit),
                _ => output::count(limit),
            };
            let name = name.replace("_bytes", " size");
            row(&format!("  {}", name.replace('_', " ")), limit);
        }
        format!("{}: {}\n{}", self.name, self.model, output::table(rows, 2))
    }
}

impl PortReport {
    fn text(&self) -> String {
        let lid = self.lid.map(|lid| format!(", LID {lid}"));
        format!(
            "{}, {}{}, {} Gbit/s, MTU {}, messages up to {}",
            self.state,
            self.link_layer,
            lid.unwrap_or_default(),
            f64::from(self.megabits_per_second) / 1000.0,
            self.mtu,
            output::bytes(self.max_message_bytes as u64)
        )
    }
}
