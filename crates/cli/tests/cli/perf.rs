//! What `perf` and the demo measure and print.

use std::fs::File;
use std::io::Read;
use std::thread;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::{Value, json};

use crate::harness::{Host, PROGRAM, Process, list, run, start, wait_until};

fn column(report: &Value, field: &str) -> Value {
    let rows = list(&report["results"]).iter();
    rows.map(|row| row.pointer(field).unwrap().clone())
        .collect()
}

#[test]
fn the_demo_runs_within_an_ordinary_memory_limit() {
    let finished = run(&mut Host::new().limited(8 << 20, "demo"));
    let text = finished.text();
    for words in [
        "direct: ",
        "send",
        "write",
        "read",
        "atomic",
        "was verified",
        "not a card's",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn json_is_one_object_whose_figures_agree() {
    let report = Host::new()
        .run("perf write --size 4k --iters 60 --warmup 7 --json")
        .json();
    let expected = json!({
        "format": 1, "op": "write", "transport": "rc", "device": "soft", "soft": true,
        "path": "direct", "iters": 60, "warmup": 7, "threads": 1, "verified": false,
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&report[field], value, "{field}");
    }
    assert!(report["note"].as_str().unwrap().contains("not a card's"));
    let (latency, bandwidth) = (
        &report["results"][0]["latency_ns"],
        &report["results"][0]["bandwidth"],
    );
    assert_eq!(
        (&latency["samples"], &bandwidth["messages"]),
        (&60.into(), &60.into())
    );
    let times = ["min", "median", "p99", "p99_9", "max"].map(|at| latency[at].as_f64().unwrap());
    assert!(times[0] > 0.0 && times.is_sorted(), "{times:?}");
    let figure = |name: &str| bandwidth[name].as_f64().unwrap();
    assert!((figure("messages_per_second") * figure("seconds") - 60.0).abs() < 1e-6);
    assert!((figure("bytes_per_second") / figure("messages_per_second") - 4096.0).abs() < 1e-6);
}

/// With and without `--verify`, since the loops differ.
fn every_operation(transport: &str, link: &str, ops: &[&str]) {
    let (host, path) = (
        Host::new(),
        if transport == "dc" { "direct" } else { "both" },
    );
    for op in ops {
        let sizes = if *op == "atomic" { "8" } else { "0,5,1000" };
        for verify in ["--verify", ""] {
            let arguments = format!(
                "perf {op} -t {transport} --path {path} -s {sizes} -n 21 --warmup 2 --depth 8 {verify} --json"
            );
            let report = run(host.command(&arguments).env("MLX5_SOFTNIC_LINK", link)).json();
            assert_eq!(report["verified"], !verify.is_empty());
            assert_eq!(report["transport"], transport);
            let runs = sizes.split(',').count() * if path == "both" { 2 } else { 1 };
            assert_eq!(
                column(&report, "/latency_ns/samples"),
                json!(vec![21; runs])
            );
        }
    }
}

const ALL: &[&str] = &["send", "write", "read", "atomic"];

#[test]
fn rc_carries_every_operation() {
    every_operation("rc", "ib", ALL);
}

#[test]
fn uc_carries_sends_and_writes() {
    every_operation("uc", "roce", &["send", "write"]);
}

#[test]
fn ud_carries_sends_on_both_link_layers() {
    every_operation("ud", "ib", &["send"]);
    every_operation("ud", "roce", &["send"]);
}

#[test]
fn xrc_carries_every_operation() {
    every_operation("xrc", "roce", ALL);
}

#[test]
fn dc_carries_every_operation() {
    every_operation("dc", "ib", ALL);
}

#[test]
fn any_depth_and_batch_deliver_everything() {
    let host = Host::new();
    for (depth, batch) in [(1, 1), (3, 2), (7, 7), (16, 13), (128, 32)] {
        for op in ["send --verify", "write", "read --verify"] {
            let report = host
                .run(&format!("perf {op} -m bw -s 8,300 -n 157 --warmup 1 --depth {depth} --batch {batch} --json"))
                .json();
            assert_eq!(column(&report, "/bandwidth/depth"), json!([depth, depth]));
            assert_eq!(column(&report, "/bandwidth/batch"), json!([batch, batch]));
            assert_eq!(column(&report, "/latency_ns"), json!([null, null]));
        }
    }
}

#[test]
fn threads_add_up() {
    let report = Host::new()
        .run("perf atomic --threads 3 -n 30 --verify --json")
        .json();
    assert_eq!(column(&report, "/latency_ns/samples"), json!([90]));
    assert_eq!(column(&report, "/bandwidth/messages"), json!([90]));
}

#[test]
fn a_thread_is_pinned_to_its_core() {
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU)
        .rfind(|&core| allowed.is_set(core))
        .unwrap();
    let host = Host::new();
    let running = start(&mut host.command(&format!("perf send -n 1G --cores {core}")));
    let tasks = format!("/proc/{}/task", running.process.0.id());
    wait_until("a pinned lane", || {
        let mut tasks = std::fs::read_dir(&tasks).unwrap().flatten();
        tasks.find(|task| {
            let status = std::fs::read_to_string(task.path().join("status")).unwrap_or_default();
            status.contains("lane-0") && status.contains(&format!("Cpus_allowed_list:\t{core}\n"))
        })
    });
}

#[test]
fn inline_goes_by_its_threshold() {
    let host = Host::new();
    let inline = |options: &str| {
        column(
            &host
                .run(&format!("perf send -n 5 --verify --json {options}"))
                .json(),
            "/inline",
        )
    };
    assert_eq!(inline("-s 188,189"), json!([true, false]));
    assert_eq!(inline("-s 8,892 --inline 892"), json!([true, true]));
    assert_eq!(inline("--inline 0"), json!([false]));
}

#[test]
fn a_verified_sweep_fits_an_ordinary_memory_limit() {
    let host = Host::new();
    let report = run(&mut host.limited(8 << 20, "perf send --sweep -n 3 --verify --json")).json();
    let sizes: Vec<usize> = (3..=20).map(|power| 1 << power).collect();
    assert_eq!(column(&report, "/size"), json!(sizes));
    let report = host.run("perf send --sweep -t ud -n 3 --json").json();
    assert_eq!(column(&report, "/size"), json!(sizes[..10]));
}

#[test]
fn a_message_may_take_most_of_the_memory_limit() {
    let host = Host::new();
    for op in ["send --verify", "write"] {
        let arguments = format!("perf {op} --size 5M -n 2 --warmup 0 --json");
        let report = run(&mut host.limited(8 << 20, &arguments)).json();
        assert_eq!(column(&report, "/latency_ns/samples"), json!([2]));
    }
}

#[test]
fn both_paths_stand_side_by_side() {
    let finished = Host::new().run("perf read -s 8,1k -n 5 --path both");
    let text = finished.text();
    let starting = |word: &str| {
        text.lines()
            .filter(|line| line.trim_start().starts_with(word))
            .count()
    };
    assert_eq!((starting("direct"), starting("verbs")), (2, 2), "{text}");
    for words in [
        "p99.9",
        "direct median",
        "verbs rate",
        "speed-up",
        "1 KiB",
        "not a card's",
    ] {
        assert!(text.contains(words), "{text}");
    }
    assert_eq!(finished.stderr, "");
}

#[test]
fn the_path_follows_the_device_unless_one_is_asked_for() {
    let host = Host::new();
    let signed = |arguments: &str| run(host.command(arguments).env("MLX5_SRQ_SIGNATURE", "1"));
    assert_eq!(signed("perf send -n 5 --json").json()["path"], "verbs");
    signed("perf send -n 5 --path direct").fails(1, "MLX5_SRQ_SIGNATURE");
}

#[test]
fn values_may_be_typed_loosely() {
    let host = Host::new();
    let mut command = host.program(PROGRAM);
    command.args([
        "perf", "WRITE", "--device", " Soft ", "--size", "4 KiB", "--iters", "1e1",
    ]);
    let report = run(command.args(["--path", "Verbs", "--transport", "RC", "--json"])).json();
    assert_eq!(
        (&report["iters"], &report["path"]),
        (&10.into(), &"verbs".into())
    );
    assert_eq!(column(&report, "/size"), json!([4096]));
}

#[test]
fn a_long_run_shows_its_progress_on_a_terminal() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = openpt(flags).unwrap();
    unlockpt(&terminal).unwrap();
    let (host, screen) = (Host::new(), ioctl_tiocgptpeer(&terminal, flags).unwrap());
    let child = host
        .command("perf send -n 1G")
        .env("TERM", "xterm")
        .stderr(screen)
        .spawn();
    let _process = Process(child.unwrap());
    let reader = thread::spawn(move || {
        let mut shown = std::io::BufReader::new(File::from(terminal))
            .bytes()
            .map_while(Result::ok);
        shown.any(|byte| byte == b'%')
    });
    wait_until("the progress bar", || reader.is_finished().then_some(()));
    assert!(reader.join().unwrap());
}
