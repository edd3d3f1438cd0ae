//! `info`, and the choice of device.

use std::path::Path;

use crate::harness::{Host, PROGRAM, list, run};

#[test]
fn it_shows_the_path_and_the_ports() {
    let host = Host::new();
    let finished = host.run("info");
    for words in [
        "software ConnectX",
        "direct: ",
        "active, InfiniBand, LID",
        "queue depth",
    ] {
        assert!(finished.text().contains(words), "{finished:#?}");
    }
    let report = run(host.command("info --json").env("MLX5_SOFTNIC_LINK", "roce")).json();
    let device = &report["devices"][0];
    assert_eq!(
        (&device["name"], &device["path"]),
        (&"soft".into(), &"direct".into())
    );
    let gids = list(&device["ports"][0]["gids"]).iter();
    let defaults: Vec<_> = gids.filter(|gid| gid["default"] == true).collect();
    assert_eq!(defaults.len(), 1);
    assert_eq!(defaults[0]["kind"], "RoCE v2");
}

#[test]
fn it_says_why_the_path_is_not_direct() {
    let host = Host::new();
    let report = run(host.command("info --json").env("MLX5_QP_SIGNATURE", "1")).json();
    assert_eq!(report["devices"][0]["path"], "verbs");
    let reason = report["devices"][0]["path_reason"].as_str().unwrap();
    assert!(reason.contains("MLX5_QP_SIGNATURE"), "{reason}");
}

#[test]
fn a_low_memory_limit_comes_with_its_remedy() {
    let host = Host::new();
    let report = run(&mut host.limited(64 << 10, "info --json")).json();
    assert_eq!(report["memory_lock_limit"], 64 << 10);
    assert!(report["problems"].to_string().contains("limits.conf"));
}

#[test]
fn the_soft_nic_stands_in_only_where_there_is_no_device() {
    let host = Host::new();
    let nodes = Path::new("/sys/class/infiniband_verbs").read_dir();
    let mut nodes = nodes.into_iter().flatten().flatten();
    let has_device = nodes.any(|node| node.file_name().to_string_lossy().starts_with("uverbs"));
    let finished = run(host.program(PROGRAM).args(["info", "--json"]));
    assert_eq!(finished.json()["devices"][0]["soft"] == true, !has_device);
    assert_eq!(finished.stderr.contains("no RDMA device"), !has_device);
}
