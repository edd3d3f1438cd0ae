//! Two sides that are started apart, and peers that misbehave.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

use mlx5_direct::{SetupLink, SetupListener};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{Host, PATIENCE, Running, start, wait_until};

#[test]
fn a_listener_runs_what_the_other_side_asks_for() {
    let host = Host::new();
    let (listener, address) = host.listen("perf write --path verbs --json");
    let arguments =
        format!("perf write --connect {address} -s 8,4k -n 20 --threads 2 --verify --json");
    let (ours, theirs) = (host.run(&arguments).json(), listener.finish().json());
    assert_eq!(
        (&ours["path"], &theirs["path"]),
        (&"direct".into(), &"verbs".into())
    );
    for field in [
        "/iters",
        "/verified",
        "/threads",
        "/results/1/size",
        "/results/1/latency_ns/max",
    ] {
        assert_eq!(ours.pointer(field).unwrap(), theirs.pointer(field).unwrap());
    }
}

#[test]
fn both_sides_name_what_they_disagree_on() {
    let host = Host::new();
    for (listening, connecting, cause) in [
        (
            "send",
            "read",
            "the operation: the listener has send, and the other side read",
        ),
        ("send -s 64", "send -s 8", "disagree on --size"),
        ("send -t ud", "send", "disagree on --transport"),
        ("send --verify", "send", "disagree on --verify"),
    ] {
        let (listener, address) = host.listen(&format!("perf {listening}"));
        host.run(&format!("perf {connecting} --connect {address}"))
            .fails(1, cause);
        listener.finish().fails(1, cause);
    }
}

#[test]
fn soft_nics_on_different_networks_are_refused() {
    let (here, there) = (Host::new(), Host::new());
    let (listener, address) = there.listen("perf send");
    here.run(&format!("perf send --connect {address}"))
        .fails(1, "MLX5_SOFTNIC_FABRIC");
    listener.finish().fails(1, "MLX5_SOFTNIC_FABRIC");
}

#[test]
fn an_absent_peer_is_named() {
    let host = Host::new();
    // The local end of a connection holds a port on which nobody listens.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap();
    let holder = TcpStream::connect(taken).unwrap();
    let deaf = holder.local_addr().unwrap();
    host.run(&format!("perf send --connect {deaf} --timeout 0.3"))
        .fails(1, "check that the peer listens");
    host.run(&format!("perf send --connect {taken} --timeout 0.3"))
        .fails(1, "silent for 300ms");
    host.run(&format!("perf send --listen {taken}"))
        .fails(1, "in use");
    host.run("perf send --listen 127.0.0.1:0 --timeout 0.3")
        .fails(1, "no peer connected");
}

#[test]
fn a_listener_names_what_a_stranger_sent() {
    let host = Host::new();
    for (bytes, cause) in [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], "they begin \"GET \""),
        (b"m5s\x09\0\0\0\0", "version 9"),
        (b"m5s\x01\xff\xff\xff\xff", "announce"),
        (b"m5s\x01\0\0\0\x10half", "hung up"),
        (b"", "hung up"),
    ] {
        let (listener, address) = host.listen("perf send");
        TcpStream::connect(address)
            .unwrap()
            .write_all(bytes)
            .unwrap();
        listener.finish().fails(1, cause);
    }
}

fn message(body: Value) -> Vec<u8> {
    json!({ "mlx5_direct_perf": 1, "message": body })
        .to_string()
        .into()
}

#[test]
fn a_garbled_answer_is_named() {
    let host = Host::new();
    let lane = json!({ "lane": { "channel": { "sender": [1], "receiver": [2], "xrc_queue": 0 }, "region": [] } });
    for (answers, cause) in [
        (
            vec![b"\xff\x00".to_vec()],
            "does not speak as `mlx5-direct perf` does",
        ),
        (vec![message(json!("goodbye"))], "does not speak as"),
        (
            vec![br#"{"mlx5_direct_perf":2,"message":7}"#.to_vec()],
            "version 2 of the perf protocol",
        ),
        (vec![message(json!({ "done": null }))], "out of turn"),
        (
            vec![message(json!("ready")), message(lane)],
            "not an endpoint",
        ),
        (
            vec![message(json!({ "failed": "no\u{1b}[2Jway" }))],
            "the peer failed: no [2Jway",
        ),
    ] {
        let listener = SetupListener::bind("127.0.0.1:0").unwrap();
        let running =
            start(&mut host.command(&format!("perf send --connect {}", listener.address())));
        let mut link = listener.accept(PATIENCE).unwrap();
        answers.iter().for_each(|answer| link.send(answer).unwrap());
        running.finish().fails(1, cause);
    }
}

#[test]
fn a_listener_checks_the_plan_that_it_is_sent() {
    let host = Host::new();
    for (field, value, cause) in [
        ("depth", json!(0), "--depth must be at least 1"),
        ("threads", json!(1_000_000), "past the limit"),
        ("sizes", json!([u64::MAX]), "past the limit"),
        ("paths", json!([]), "at least 1"),
    ] {
        let mut plan = json!({
            "op": "send", "transport": "rc", "measure": "both", "sizes": [8], "paths": ["direct"],
            "iters": 1, "warmup": 0, "depth": 1, "batch": 1, "threads": 1, "verify": false,
        });
        plan[field] = value;
        let (listener, address) = host.listen("perf send");
        let mut link = SetupLink::connect(address, PATIENCE).unwrap();
        link.send(&message(json!({ "hello": { "plan": plan } })))
            .unwrap();
        listener.finish().fails(1, cause);
    }
}

/// A field of /proc/PID/status.
fn status(process: &str, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(value.trim().to_owned())
}

/// Starts an endless run, and gives the peer process that it started, once that has a lane.
fn endless(host: &Host, options: &str) -> (Running, String) {
    let running = start(&mut host.command(&format!("perf {options} -n 1G")));
    let parent = running.process.0.id().to_string();
    let peer = wait_until("the peer process", || {
        let processes = fs::read_dir("/proc").unwrap().flatten();
        let mut processes = processes.map(|entry| entry.file_name().to_string_lossy().into_owned());
        let peer = processes.find(|process| status(process, "PPid:").as_ref() == Some(&parent))?;
        let mut tasks = fs::read_dir(format!("/proc/{peer}/task")).ok()?.flatten();
        let is_lane = |task: fs::DirEntry| {
            fs::read(task.path().join("comm")).is_ok_and(|name| name == b"lane-0\n")
        };
        tasks.any(is_lane).then_some(peer)
    });
    (running, peer)
}

fn signal(process: &str, signal: Signal) {
    kill_process(Pid::from_raw(process.parse().unwrap()).unwrap(), signal).unwrap();
}

fn has_ended(process: &str) -> bool {
    status(process, "State:").is_none_or(|state| state.starts_with('Z'))
}

#[test]
fn a_killed_peer_ends_the_run() {
    let host = Host::new();
    for options in ["send", "write -m bw --threads 2", "send -t ud"] {
        let (running, peer) = endless(&host, options);
        signal(&peer, Signal::KILL);
        running.finish().fails(1, "hung up");
    }
}

#[test]
fn a_frozen_peer_ends_the_run_and_is_not_left_behind() {
    let host = Host::new();
    let (running, peer) = endless(&host, "send -t ud --timeout 3");
    signal(&peer, Signal::STOP);
    running.finish().fails(1, "for 3s");
    assert!(has_ended(&peer));
}

#[test]
fn the_peer_process_dies_with_its_parent() {
    let host = Host::new();
    let (running, peer) = endless(&host, "read");
    drop(running);
    wait_until("the peer process to end", || has_ended(&peer).then_some(()));
}
