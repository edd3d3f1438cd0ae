//! `perf message`.

use serde_json::Value;

use crate::harness::{Host, list, run};

fn protocols(report: &Value) -> Vec<&str> {
    assert_eq!(report["verified"], true);
    let rows = list(&report["results"]).iter();
    rows.map(|row| row["protocol"].as_str().unwrap()).collect()
}

#[test]
fn every_protocol_is_verified_on_both_paths() {
    for (protocol, sizes) in [
        ("eager", "0,1,16,17,52,53,4096"),
        ("get", "0,1,4097,1048577"),
        ("put", "0,1,4097,1048577"),
        ("copy", "0,4096,4097,131073"),
    ] {
        let options = "--path both --iters 2 --warmup 0 --verify --json";
        let arguments = format!("perf message --protocol {protocol} --size {sizes} {options}");
        let report = Host::new().run(&arguments).json();
        assert_eq!(
            protocols(&report),
            vec![protocol; 2 * sizes.split(',').count()]
        );
        assert_eq!(report["protocol"], protocol);
    }
}

#[test]
fn the_report_names_the_protocol_that_was_really_used() {
    let host = Host::new();
    let report = host
        .run("perf message --size 4096,4097 --iters 300 --threads 2 --measure bw --verify --json")
        .json();
    assert_eq!(protocols(&report), ["eager", "get"]);
    assert_eq!(report["protocol"], "eager+get");

    let past_the_limit = "perf message --protocol put --size 6M --iters 1 --measure bw --verify";
    let finished = run(&mut host.limited(8 << 20, past_the_limit));
    assert!(finished.text().contains(" copy"), "{}", finished.text());
}

#[test]
fn options_that_do_not_go_with_messages_are_refused() {
    for (arguments, cause) in [
        ("message --protocol eager --size 4097", "at most 4096"),
        ("message --transport ud", "--transport"),
        ("message --batch 2", "--batch"),
        ("write --protocol get", "perf message"),
    ] {
        Host::new()
            .run(&format!("perf {arguments}"))
            .fails(2, cause);
    }
}
