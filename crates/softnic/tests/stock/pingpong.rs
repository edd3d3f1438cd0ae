//! rdma-core's example programs.

use crate::lab::{LINKS, Lab, run_pair};

/// Few receives, so that the rings go round several times.
fn exchange(lab: &Lab, program: &str, options: &str) -> [String; 2] {
    let gid = if lab.is_roce() { "-g 3" } else { "" };
    let outputs = run_pair(|| lab.command(program, &format!("-c -n 30 -r 8 {gid} {options}")));
    for output in &outputs {
        // These programs exit with 0 on bad data.
        assert!(!output.contains("invalid data"), "{output}");
        assert!(output.contains("30 iters in"), "{output}");
    }
    outputs
}

pub fn on_both_links(program: &str, options: &str) {
    for link in LINKS {
        exchange(&Lab::new(link), program, options);
    }
}

#[test]
fn rc() {
    on_both_links("ibv_rc_pingpong", "");
}

#[test]
fn rc_with_messages_of_many_packets() {
    on_both_links("ibv_rc_pingpong", "-s 200000");
}

#[test]
fn rc_sleeping_on_events() {
    on_both_links("ibv_rc_pingpong", "-e");
}

#[test]
fn rc_with_the_new_send_api() {
    on_both_links("ibv_rc_pingpong", "-N");
}

#[test]
fn rc_in_device_memory() {
    on_both_links("ibv_rc_pingpong", "-j");
}

#[test]
fn rc_with_timestamps() {
    for link in LINKS {
        for output in exchange(&Lab::new(link), "ibv_rc_pingpong", "-t") {
            let (_, rest) = output
                .split_once("Max receive completion clock cycles = ")
                .expect(&output);
            let cycles: u64 = rest.lines().next().unwrap().parse().unwrap();
            assert!((1..1 << 40).contains(&cycles), "{output}");
        }
    }
}

#[test]
fn rc_as_an_ordinary_user() {
    for link in LINKS {
        exchange(&Lab::unprivileged(link), "ibv_rc_pingpong", "");
    }
}

#[test]
fn uc() {
    on_both_links("ibv_uc_pingpong", "");
}

#[test]
fn ud() {
    on_both_links("ibv_ud_pingpong", "");
}

#[test]
fn srq() {
    on_both_links("ibv_srq_pingpong", "-q 3");
}

#[test]
fn xrc() {
    for lab in [Lab::new("ib"), Lab::new("roce")] {
        let gid = if lab.is_roce() { "-g 3" } else { "" };
        for output in run_pair(|| lab.command("ibv_xsrq_pingpong", &format!("-n 30 {gid}"))) {
            assert!(output.ends_with("success\n"), "{output}");
        }
    }
}
