//! UCX, whose `rc_mlx5` transport writes WQEs and reads CQEs with code of its own.

use std::{env, path::PathBuf};

use crate::{
    lab::{LINKS, Lab, run_pair},
    pingpong::on_both_links,
};

fn installed(program: &str) -> PathBuf {
    let prefix = env::var_os("MLX5_DIRECT_UCX").expect("MLX5_DIRECT_UCX names UCX's prefix");
    let prefix = std::path::absolute(prefix).unwrap();
    prefix.join("bin").join(program)
}

fn measure(options: &str) {
    let program = installed("ucx_perftest");
    for link in LINKS {
        let lab = Lab::new(link);
        let [server, client] = run_pair(|| {
            let mut command = lab.command(&program, &format!("-n 50 -w 5 {options}"));
            // Nothing else may carry the traffic.
            command.envs([("UCX_TLS", "rc_x"), ("UCX_NET_DEVICES", "mlx5_0:1")]);
            command
        });
        assert!(
            (client.lines()).any(|line| line.split_whitespace().take(2).eq(["Final:", "50"])),
            "{client}"
        );
        assert!(!(server + &client).contains("UCX  ERROR"), "{client}");
    }
}

#[test]
#[ignore = "needs UCX: set MLX5_DIRECT_UCX to its prefix"]
fn active_messages() {
    measure("-d mlx5_0:1 -x rc_mlx5 -t am_lat");
}

#[test]
#[ignore = "needs UCX: set MLX5_DIRECT_UCX to its prefix"]
fn puts() {
    measure("-d mlx5_0:1 -x rc_mlx5 -t put_lat");
}

#[test]
#[ignore = "needs UCX: set MLX5_DIRECT_UCX to its prefix"]
fn tagged_rendezvous() {
    measure("-t tag_bw -s 100000");
}

/// conda-forge's UCX brings the newest rdma-core with it.
#[test]
#[ignore = "needs UCX: set MLX5_DIRECT_UCX to its prefix"]
fn the_rdma_core_that_comes_with_it() {
    for (transport, options) in [
        ("rc", "-N -e"),
        ("rc", "-t"),
        ("rc", "-j"),
        ("ud", ""),
        ("srq", "-q 3"),
    ] {
        let program = installed(&format!("ibv_{transport}_pingpong"));
        on_both_links(program.to_str().unwrap(), options);
    }
}
