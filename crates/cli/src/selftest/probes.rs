//! Questions about mlx5 hardware that no public source answers.
//!
//! Three need what the engine never does, so `probes.c` asks them with no engine in between.

use std::ffi::{CStr, CString, c_char, c_int};
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use mlx5_direct::DeviceMemory;

use super::Probe;
use super::report::Verdict;
use super::rig::{LeftOut, Setting, require};

pub const PROBES: [(&str, Probe); 4] = [
    ("split BlueFlame copy", split_blueflame),
    ("arming with a stale number", stale_arming),
    ("atomic reply inside a CQE", atomic_in_cqe),
    ("device memory mapping", device_memory_mapping),
];

/// `struct question` of probes.c.
#[repr(C)]
struct Question {
    device: *const c_char,
    timeout_ms: c_int,
    port: u8,
    gid_index: u8,
    /// The step that failed, if the answer is negative: a static string.
    failed_step: *const c_char,
    error: c_int,
}

#[allow(unsafe_code)]
unsafe extern "C" {
    fn probe_split_blueflame(question: &mut Question) -> c_int;
    fn probe_stale_arming(question: &mut Question) -> c_int;
    fn probe_atomic_in_cqe(question: &mut Question) -> c_int;
}

#[allow(unsafe_code)]
fn ask(setting: &Setting, probe: unsafe extern "C" fn(&mut Question) -> c_int) -> Result<c_int> {
    require(
        setting.nic.device.info().is_mlx5,
        "it asks about mlx5 devices",
    )?;
    let device = CString::new(setting.nic.device.name())?;
    let mut question = Question {
        device: device.as_ptr(),
        timeout_ms: setting.timeout.as_millis().try_into()?,
        port: setting.port.number.get(),
        gid_index: setting.gid.index.get(),
        failed_step: c"the probe".as_ptr(),
        error: 0,
    };
    // SAFETY: the layout is that of probes.c, and the name outlives the call.
    let answer = unsafe { probe(&mut question) };
    if answer < 0 {
        // SAFETY: it is a string literal, of this file or of probes.c.
        let step = unsafe { CStr::from_ptr(question.failed_step) }.to_string_lossy();
        bail!(
            "{step} failed: {}",
            std::io::Error::from_raw_os_error(question.error)
        );
    }
    Ok(answer)
}

/// An interrupt can split any copy, so the engine and libmlx5 both rely on this one.
fn split_blueflame(setting: &Setting) -> Result<(Verdict, String)> {
    match ask(setting, probe_split_blueflame)? {
        0 => bail!(LeftOut("there is no BlueFlame here")),
        splits => Ok((
            Verdict::Pass,
            format!("each of {splits} split copies ran once, intact"),
        )),
    }
}

fn stale_arming(setting: &Setting) -> Result<(Verdict, String)> {
    let finding = match ask(setting, probe_stale_arming)? {
        0 => "it is ignored in silence; the next number works",
        _ => "it arms the queue all the same",
    };
    Ok((Verdict::Note, finding.to_owned()))
}

fn atomic_in_cqe(setting: &Setting) -> Result<(Verdict, String)> {
    require(
        setting.nic.device.info().has_atomics,
        "the device has no atomics",
    )?;
    let finding = match ask(setting, probe_atomic_in_cqe)? {
        0 => "the device put it in memory, not in the CQE",
        1 => "it is in host order, as libmlx5 takes it",
        _ => "it is big-endian, as UCX takes it",
    };
    Ok((Verdict::Note, finding.to_owned()))
}

/// Only root can read a mapping's type, but the cost of a load and a store gives it away.
fn device_memory_mapping(setting: &Setting) -> Result<(Verdict, String)> {
    const BYTES: usize = 2048;
    /// No load crosses PCIe and comes back in this time.
    const CACHED_LOAD_NS: f64 = 100.0;
    let device = &setting.nic.device;
    require(
        device.info().device_memory_bytes > 0,
        "the device has no memory of its own",
    )?;
    let (memory, mut bytes) = (DeviceMemory::new(device, BYTES)?, [0; BYTES]);
    let (mut store, mut load) = (Duration::MAX, Duration::MAX);
    for _ in 0..20 {
        let start = Instant::now();
        memory.write(0, black_box(&bytes))?;
        store = store.min(start.elapsed());
        // This waits for the stores that are still on their way.
        memory.read(0, &mut bytes[..4])?;
        let start = Instant::now();
        memory.read(0, black_box(&mut bytes))?;
        load = load.min(start.elapsed());
    }
    let [store, load] = [store, load].map(|time| time.as_nanos() as f64 / (BYTES / 4) as f64);
    let kind = match () {
        () if load < CACHED_LOAD_NS => "cached memory",
        () if store * 50.0 < load => "write-combining",
        () => "uncached",
    };
    let finding = format!("it behaves as {kind}: {store:.1} ns a store, {load:.1} ns a load");
    Ok((Verdict::Note, finding))
}
