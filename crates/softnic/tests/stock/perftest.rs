//! The perftest suite. Only its verdict counts: its times mean nothing here.

use crate::lab::{LINKS, Lab, Running, run_pair};

fn measure(lab: &Lab, program: &str, size: u32) {
    let sized = if program == "ib_atomic_lat" {
        String::new()
    } else {
        format!("-s {size}")
    };
    // `-F` accepts a CPU whose frequency varies.
    let [_, client] = run_pair(|| lab.command(program, &format!("-F -n 20 {sized}")));
    assert_row(&client, size);
}

fn assert_row(client: &str, size: u32) {
    let row = [size.to_string(), "20".into()];
    assert!(
        (client.lines()).any(|line| line.split_whitespace().take(2).eq(&row)),
        "{client}"
    );
}

fn on_both_links(program: &str, size: u32) {
    for link in LINKS {
        measure(&Lab::new(link), program, size);
    }
}

#[test]
fn send_latency() {
    on_both_links("ib_send_lat", 2);
}

#[test]
fn write_latency() {
    on_both_links("ib_write_lat", 2);
}

#[test]
fn write_bandwidth() {
    on_both_links("ib_write_bw", 65536);
}

#[test]
fn read_bandwidth() {
    on_both_links("ib_read_bw", 65536);
}

#[test]
fn atomic_latency() {
    on_both_links("ib_atomic_lat", 8);
}

#[test]
fn raw_ethernet_bandwidth() {
    let options = "--client -F -n 20 -s 64 -B 02:00:00:00:00:01 -E 02:00:00:00:00:02";
    let lab = Lab::new("roce");
    assert_row(
        &Running::start(&mut lab.command("raw_ethernet_bw", options)).succeed(),
        64,
    );
}
