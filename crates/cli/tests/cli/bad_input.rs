//! Every mistake gets its cause named, the right exit status, and no output.

use std::fs::File;
use std::io;

use crate::harness::{Host, Process, run};

fn refused(code: i32, cases: &[(&str, &str)]) {
    let host = Host::new();
    for (arguments, cause) in cases {
        let finished = host.run(&format!("{arguments} --json"));
        finished.fails(code, cause);
        assert_eq!(finished.stdout, "");
    }
}

#[test]
fn mistakes_of_usage_exit_with_2() {
    refused(
        2,
        &[
            ("", "subcommand"),
            ("perf", "<OP>"),
            ("perf wirte", "write"),
            ("perf send --size lots", "4KiB"),
            ("perf send --size -8", "negative"),
            ("perf send --size 1k..8", "backwards"),
            ("perf send --size 2G", "past the limit of 1073741824"),
            ("perf send --size 8 --sweep", "--sweep"),
            ("perf send --iters 0", "--iters must be at least 1"),
            ("perf send --iters -1", "--iters"),
            ("perf send --iters 1e15", "past the limit"),
            ("perf send --depth 0", "--depth must be at least 1"),
            ("perf send --depth 1M", "past the limit of 8192"),
            ("perf send --depth 4 --batch 5", "does not fit"),
            ("perf send --threads 0", "--threads must be at least 1"),
            ("perf send --threads 1000", "past the limit of 256"),
            ("perf send --threads 2 --cores 0", "1 of the 2 cores"),
            ("perf send --cores 0-99999999", "no core"),
            ("perf send --inline 4k", "past the limit of 892"),
            ("perf send --path fast", "direct, verbs, both"),
            ("perf send --timeout 0", "200ms"),
            ("perf send --connect 127.0.0.1:http", "not a TCP port"),
            (
                "perf send --connect 127.0.0.1 --listen 127.0.0.1",
                "cannot be used with",
            ),
            ("perf send --plot out.png", "must end in .svg"),
            ("perf send --plot out.svg -m bandwidth", "--plot needs"),
            ("perf atomic --size 64", "always 8 bytes"),
            ("perf read -t uc", "UC transport has no read"),
            ("perf write -t ud", "UD transport has no write"),
            ("perf send -t dc --path verbs", "no form for DC"),
            ("selftest nonsense", "no check has"),
            ("perf send --port 18515", "the device's own port"),
            ("selftest --gid-index 256", "from 0 to 255"),
            ("completions", "<SHELL>"),
            ("completions bash", "no --json"),
        ],
    );
}

#[test]
fn what_the_host_cannot_do_exits_with_1() {
    refused(
        1,
        &[
            (
                "info --device mlx5_99",
                "no RDMA device is named \"mlx5_99\"",
            ),
            ("perf send --device mlx5_99", "soft (the embedded soft NIC)"),
            ("selftest --device mlx5_99", "mlx5_99"),
            ("perf send --port 9", "no port 9"),
            ("perf send --gid-index 77", "no GID at index 77"),
            ("selftest --gid-index 77", "no GID at index 77"),
            ("perf send -t ud --size 4097", "one MTU, which is 4 KiB"),
            ("perf send --cores 1023", "core 1023 does not exist"),
            ("perf send --peer-cores 1023", "the peer failed: core 1023"),
            (
                "perf send --plot missing/out.svg",
                "its directory does not exist",
            ),
        ],
    );
}

#[test]
fn a_size_past_the_memory_limit_names_the_limit() {
    let host = Host::new();
    run(&mut host.limited(8 << 20, "perf write --size 16M"))
        .fails(1, "`ulimit -l` allows 8192 KiB");
}

#[test]
fn a_bad_variable_is_named() {
    let host = Host::new();
    run(host.command("info").env("MLX5_SOFTNIC_LINK", "wifi")).fails(1, "MLX5_SOFTNIC_LINK");
}

#[test]
fn a_port_that_goes_down_ends_the_run() {
    let host = Host::new();
    let mut command = host.command("perf read -n 1G");
    run(command.env("MLX5_SOFTNIC_FAULTS", "port_down_after=50")).fails(1, "retries exceeded");
}

#[test]
fn lost_datagrams_are_no_hang_and_never_verified() {
    let host = Host::new();
    let mut command = host.command("perf send -t ud -m bw --verify --timeout 5");
    let finished = run(command.env("MLX5_SOFTNIC_FAULTS", "seed=1,loss=0.1"));
    finished.fails(1, "verification failed at message");
    finished.fails(1, "may have been lost");
    let mut command = host.command("perf send -t ud --timeout 3");
    run(command.env("MLX5_SOFTNIC_FAULTS", "loss=1")).fails(1, "may have been lost");
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let host = Host::new();
    for arguments in [
        "info",
        "perf send -n 5 --json",
        "selftest atomics",
        "completions zsh",
        "--help",
    ] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let child = host
            .command(arguments)
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn();
        assert_eq!(Process(child.unwrap()).code(), Some(0), "{arguments}");
    }
    let full = || File::options().write(true).open("/dev/full").unwrap();
    let child = host.command("info").stdout(full()).stderr(full()).spawn();
    assert_eq!(Process(child.unwrap()).code(), Some(1));
}
