//! `selftest`.

use serde_json::{Value, json};

use crate::harness::{Host, list, run};

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    let found = list(&report["checks"])
        .iter()
        .find(|check| check["name"] == name);
    found.unwrap_or_else(|| panic!("no check is named {name}"))
}

fn passes_with_nothing_left_out(link: &str) {
    let host = Host::new();
    let report = run(host
        .limited(8 << 20, "selftest --json")
        .env("MLX5_SOFTNIC_LINK", link))
    .json();
    assert_eq!(report["paths"], json!(["direct", "verbs"]));
    assert_eq!(
        (&report["failed"], &report["skipped"]),
        (&0.into(), &0.into()),
        "{report:#}"
    );
    for transport in ["RC", "UC", "UD", "XRC", "DC"] {
        let flush = check(&report, &format!("{transport} flush (a signalled NOP)"));
        assert_eq!(flush["verdict"], "pass");
    }
    assert_eq!(
        check(&report, "probe: split BlueFlame copy")["verdict"],
        "pass"
    );
    assert_eq!(
        check(&report, "probe: atomic reply inside a CQE")["verdict"],
        "note"
    );
}

#[test]
fn it_passes_on_infiniband() {
    passes_with_nothing_left_out("ib");
}

#[test]
fn it_passes_on_roce() {
    passes_with_nothing_left_out("roce");
}

#[test]
fn the_report_says_what_it_ran_on() {
    let finished = Host::new().run("selftest ATOMICS");
    let text = finished.text();
    assert_eq!(
        text.lines()
            .filter(|line| line.starts_with("pass "))
            .count(),
        3,
        "{text}"
    );
    for words in [
        "ConnectX",
        "firmware",
        "libibverbs.so.1.",
        "libmlx5.so.1.",
        "kernel",
        "3 passed",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_device_that_misbehaves_fails_it() {
    let host = Host::new();
    let mut command = host.command("selftest --timeout 0.2 --json");
    let finished = run(command
        .arg("UC send, inline")
        .env("MLX5_SOFTNIC_FAULTS", "loss=1"));
    finished.fails(1, "1 of the checks failed");
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    let failed = check(&report, "UC send, inline");
    assert_eq!(failed["verdict"], "fail");
    assert!(failed["detail"].as_str().unwrap().contains("did not come"));
}

#[test]
fn without_the_direct_path_it_checks_the_fallback_and_says_so() {
    let host = Host::new();
    let report = run(host
        .command("selftest read --json")
        .env("MLX5_SRQ_SIGNATURE", "1"))
    .json();
    assert_eq!(report["paths"], json!(["verbs"]));
    for (name, verdict) in [
        ("the direct path", "skip"),
        ("DC read", "skip"),
        ("RC read", "pass"),
    ] {
        assert_eq!(check(&report, name)["verdict"], verdict, "{name}");
    }
}
