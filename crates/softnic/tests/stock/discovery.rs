//! What a program finds when it looks for devices, and what a preloaded library leaves alone.

use std::fs;

use crate::lab::{Lab, Running};

fn has_line(output: &str, words: &str) -> bool {
    let words = words.split_whitespace();
    (output.lines()).any(|line| line.split_whitespace().eq(words.clone()))
}

#[test]
fn devinfo_shows_an_active_port() {
    for (link, layer) in [("ib", "InfiniBand"), (" RoCE ", "Ethernet")] {
        let lab = Lab::unprivileged(link);
        let output = Running::start(&mut lab.command("ibv_devinfo", "-v")).succeed();
        for line in [
            "hca_id: mlx5_0",
            "board_id: SOFTNIC",
            "state: PORT_ACTIVE (4)",
            &format!("link_layer: {layer}"),
        ] {
            assert!(has_line(&output, line), "no {line:?} in\n{output}");
        }
    }
}

#[test]
fn each_of_several_devices_has_its_own_address() {
    let lab = Lab::new("ib");
    let mut command = lab.command("ibv_devinfo", "");
    let output = Running::start(command.env("MLX5_SOFTNIC_DEVICES", "3")).succeed();
    assert_eq!(output.matches("hca_id:").count(), 3);
    for number in 0..3 {
        assert!(
            has_line(&output, &format!("hca_id: mlx5_{number}")),
            "{output}"
        );
        assert!(
            has_line(&output, &format!("port_lid: {}", number + 1)),
            "{output}"
        );
    }
}

#[test]
fn a_bad_variable_is_named_and_gives_no_device() {
    for (name, value) in [
        ("MLX5_SOFTNIC_LINK", "token-ring"),
        ("MLX5_SOFTNIC_FAULTS", "loss=2"),
        ("MLX5_SOFTNIC_STEPPED", "maybe"),
        ("MLX5_SOFTNIC_DEVICES", "0"),
    ] {
        let lab = Lab::new("ib");
        let (status, output) =
            Running::start(lab.command("ibv_devinfo", "").env(name, value)).finish();
        assert!(!status.success(), "{output}");
        let message = format!("mlx5-softnic: {name}={value:?} is not valid");
        assert!(output.contains(&message), "{output}");
    }
}

#[test]
fn a_low_limit_on_file_size_is_named() {
    let lab = Lab::new("ib");
    let mut command = lab.command("sh", "-c");
    let (status, output) = Running::start(command.arg("ulimit -f 64; ibv_devinfo")).finish();
    assert!(!status.success(), "{output}");
    let message = "mlx5-softnic: cannot start the soft NIC: `ulimit -f` allows files of";
    assert!(output.contains(message), "{output}");
}

#[test]
fn a_failure_to_start_still_hides_the_hosts_devices() {
    let lab = Lab::new("ib");
    let mut command = lab.command("ibv_devinfo", "");
    // libibverbs says nothing of a sysfs like this, and complains of one that it cannot read.
    let sysfs = lab.path().join("sys");
    fs::create_dir_all(sysfs.join("class/infiniband_verbs")).unwrap();
    command.envs([
        ("SYSFS_PATH", sysfs.to_str().unwrap()),
        ("MLX5_SOFTNIC_MEMLOCK", "maybe"),
    ]);
    let (_, output) = Running::start(&mut command).finish();
    assert!(
        output.contains("MLX5_SOFTNIC_MEMLOCK=\"maybe\" is not valid"),
        "{output}"
    );
    assert!(output.contains("Failed to get IB devices list"), "{output}");
}

#[test]
fn a_program_without_verbs_is_left_alone() {
    let lab = Lab::new("ib");
    let script = "echo text > a && cp a b && test -f b && cat b && ls /proc/$$/task | wc -l";
    let output = Running::start(lab.command("sh", "-c").arg(script)).succeed();
    assert_eq!(output, "text\n1\n");
    assert!(!lab.path().join("fabric").exists());
}

#[test]
fn a_killed_process_is_swept_from_the_fabric() {
    let lab = Lab::new("ib");
    let nodes = || {
        let entries = fs::read_dir(lab.path().join("fabric/v1"));
        (entries.into_iter().flatten().flatten())
            .filter(|entry| entry.path().is_dir())
            .count()
    };
    let mut watcher = Running::start(&mut lab.command("ibv_asyncwatch", ""));
    watcher.wait_until("join the fabric", |_| nodes() == 1);
    drop(watcher);
    assert_eq!(nodes(), 1);
    Running::start(&mut lab.command("ibv_devinfo", "")).succeed();
    assert_eq!(nodes(), 0);
}
