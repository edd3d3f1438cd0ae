//! Programs of rdma-core and perftest run on the look-alikes, each against itself on libmlx5.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{fs, thread};

use crate::toolchain::{BUILT, C, Prefix, cleanly, in_crate};

/// A connection would be taken for the client, so this asks the kernel.
fn is_listening(port: u16) -> bool {
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let port = format!(":{port:04X} ");
    let mut rows = tables.iter().flatten().flat_map(|table| table.lines());
    rows.any(|row| row.contains(&port) && row.contains(":0000 0A "))
}

/// Gives what it printed. On a busy host perftest complains of its clock, which is no fault.
fn finish(child: Child) -> String {
    let mut output = child.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    let faults = errors
        .lines()
        .filter(|line| !line.contains("Correlation coefficient"));
    output.stderr = faults.collect::<Vec<_>>().join("\n").into();
    cleanly(Ok(output))
}

/// Each run is a command, and how many completions its client gets.
fn run_all(runs: &[(&str, u64)]) {
    let prefix = Prefix::shared();
    let mut diverted = OsString::from("LD_PRELOAD=");
    let source = in_crate("tests/c/divert.c");
    diverted.push(prefix.build(C, &source, &["-shared", "-fPIC"], "divert.so"));
    diverted.push(":");
    diverted.push(BUILT.join("libmlx5_softnic.so"));
    for (command, completions) in runs {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|probe| probe.local_addr());
        let port = free.unwrap().port();
        let start = |preload: Option<&OsString>, host: Option<&str>| -> Child {
            let mut run = prefix.on_soft_nic("env", "ib");
            run.args(preload).args(command.split(' '));
            run.args(["-p", &port.to_string()]).args(host);
            run.stdout(Stdio::piped()).stderr(Stdio::piped());
            run.spawn().unwrap()
        };
        let mut server = start(None, None);
        while !is_listening(port) && server.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(5));
        }
        let printed = finish(start(Some(&diverted), Some("127.0.0.1")));
        let served = finish(server);
        let report = format!("the engine gave {completions} completions");
        assert!(printed.contains(&report), "{command}:\n{printed}");
        assert!(!served.contains("invalid data"), "{command}:\n{served}");
    }
}

#[test]
fn the_ping_pongs_of_rdma_core() {
    run_all(&[
        ("ibv_rc_pingpong --events -n 100 -s 20 --chk", 200),
        ("ibv_uc_pingpong --events -n 100", 200),
        ("ibv_ud_pingpong --events -n 100 -s 100", 200),
        ("ibv_srq_pingpong --events -n 100 -s 16 -q 1", 200),
    ]);
}

#[test]
fn the_bandwidth_tests_of_perftest() {
    run_all(&[
        (
            "ib_write_bw --use_old_post_send -F -n 400 -s 100 -I 100 -l 8 -Q 8",
            50,
        ),
        ("ib_read_bw --use_old_post_send -F -n 400 -s 16 -Q 1", 400),
        ("ib_atomic_bw --use_old_post_send -F -n 400 -Q 1", 400),
    ]);
}
