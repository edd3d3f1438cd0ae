//! `capture`: the frames of some UDP groups, counted and written to a pcap file.

mod args;
mod file;
mod tally;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use mlx5_direct::packet::{Frame, Interface, Receiver, Subscription};
use mlx5_direct::{Clock, PortNumber, PortState, Worker};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};

use crate::host::{self, Nic};
use crate::output;
use crate::parse::Usage;
pub use args::Args;
use file::CaptureFile;
use tally::Tally;

const REPLAY: &str = "MLX5_SOFTNIC_REPLAY";
/// Neither a signal nor the end of a replay wakes the receiver.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);

pub fn run(args: &Args) -> Result<()> {
    let no_json = "capture has no --json: its result is the file that --write names";
    ensure!(!args.json, Usage(no_json.into()));
    if let Some(path) = &args.write {
        let clash = format!("{} is the file that {REPLAY} plays", path.display());
        ensure!(!is_replayed(path), Usage(clash));
    }
    // With a handler, a write past `ulimit -f` fails as on a full disk, and does not kill.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;

    let interface = open(args.device.as_deref(), args.port)?;
    let (device, groups) = (interface.device(), args.groups());
    if device.port(interface.port())?.state != PortState::Active {
        output::note(format_args!("note: {} is down", interface.name()));
    }
    let clock = device.clock().ok().filter(Clock::is_wall_clock);
    if clock.is_none() {
        output::note("note: the device does not tell the time of day, so the host stamps frames");
    }
    let worker = Worker::new(&interface)?;
    let builder = interface.receiver(&worker).timestamps(clock.is_some());
    let (receiver, (_subscriptions, file)) = builder.build_with(|receiver| {
        let subscriptions = groups.iter().map(|&group| receiver.subscribe(group));
        let subscriptions: Vec<Subscription> = subscriptions.collect::<Result<_, _>>()?;
        // Last, so that a failed set-up spares an older file of that name.
        let file = args.write.as_deref().map(CaptureFile::create).transpose()?;
        anyhow::Ok((subscriptions, file))
    })?;
    let interrupted: Arc<AtomicBool> = Arc::default();
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let groups: Vec<String> = groups.iter().map(ToString::to_string).collect();
    output::note(format_args!(
        "Capturing {} on {} ({})",
        groups.join(", "),
        interface.name(),
        device.name()
    ));

    let mut capture = Capture {
        receiver,
        clock,
        file,
        tally: Tally::new(),
        count: args.count,
    };
    let outcome = capture.receive(&interrupted);
    output::note(capture.tally.summary(&capture.receiver));
    let closed = capture.file.map_or(Ok(()), CaptureFile::close);
    outcome.and(closed)
}

/// Under any of its names.
fn is_replayed(path: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let replayed = env::var_os(REPLAY).and_then(|replayed| identity(replayed.as_ref()));
    replayed.is_some() && replayed == identity(path)
}

fn open(wanted: Option<&str>, port: Option<PortNumber>) -> Result<Interface> {
    match (wanted, port) {
        (Some(name), Some(_)) if host::sysfs_class("net").iter().any(|known| known == name) => {
            Err(Usage(format!(
                "the interface {name} is on one port; leave out --port"
            ))
            .into())
        }
        (_, Some(port)) => Ok(Interface::on_port(&Nic::open(wanted)?.device, port)?),
        (Some(name), None) if !host::means_soft(wanted) => Ok(Interface::open(name)?),
        _ => Ok(Interface::open(Nic::open(wanted)?.device.name())?),
    }
}

struct Capture {
    receiver: Receiver,
    clock: Option<Clock>,
    file: Option<CaptureFile>,
    tally: Tally,
    count: Option<u64>,
}

impl Capture {
    fn receive(&mut self, interrupted: &AtomicBool) -> Result<()> {
        loop {
            // Read first, so that the frames which came before either are still taken.
            let is_interrupted = interrupted.load(Ordering::Relaxed);
            let replay_end = mlx5_softnic::replay_status().and_then(|status| status.end);
            self.take_waiting_frames()?;
            if self.is_complete() || is_interrupted {
                return Ok(());
            } else if let Some(end) = replay_end {
                let replayed = env::var_os(REPLAY).unwrap_or_default();
                end.with_context(|| format!("replaying {}", replayed.display()))?;
                self.announce_end_of_replay();
                return Ok(());
            }
            if let Some(line) = self.tally.progress(&self.receiver) {
                output::note(line);
            }
            self.receiver.wait(LONGEST_SLEEP)?;
        }
    }

    /// At most a ring of them, so that a flood does not keep a signal waiting.
    fn take_waiting_frames(&mut self) -> Result<()> {
        for _ in 0..self.receiver.depth() {
            if self.is_complete() {
                break;
            }
            let Some(frame) = self.receiver.poll()? else {
                break;
            };
            self.tally.add(frame.len());
            if let Some(file) = &mut self.file {
                file.push(arrival(&frame, self.clock.as_ref()), &frame)?;
            }
        }
        self.file.as_mut().map_or(Ok(()), CaptureFile::flush)
    }

    fn is_complete(&self) -> bool {
        self.count == Some(self.tally.frames())
    }

    fn announce_end_of_replay(&self) {
        match self.count {
            Some(count) => output::note(format_args!(
                "The replay ended after {} of the {} that --count asks for",
                output::count(self.tally.frames()),
                tally::frames(count)
            )),
            None => output::note("The replay ended"),
        }
    }
}

/// As time since 1970.
fn arrival(frame: &Frame<'_>, clock: Option<&Clock>) -> Duration {
    match clock.zip(frame.timestamp()) {
        Some((clock, stamp)) => Duration::from_nanos(clock.nanoseconds(stamp)),
        None => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}
