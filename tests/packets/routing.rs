//! The next hop, between two network namespaces that the test makes.

use std::process::Command;

use rustix::thread::{CapabilitySet, capabilities};

use crate::support::*;

const INSIDE: &str = "MLX5_DIRECT_TEST_IN_NAMESPACE";

/// `near` is in the test's namespace. The `sleep` holds that of `far`, and ends with the test.
const NETWORK: &str = r#"
unshare --net sleep 120 >/dev/null 2>&1 &
holder=$!
trap 'kill $holder' EXIT
until [ "$(readlink /proc/$holder/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
ip link add near type veth peer name far address 02:00:00:00:00:09 netns $holder
nsenter --target $holder --net sh -ec 'ip address add 10.9.0.9/24 dev far; ip link set far up'
ip address add 10.9.0.1/24 dev near
ip link set near up
ip neighbour add 10.9.0.7 lladdr 02:00:00:00:00:07 dev near
ip route add 10.8.0.0/16 via 10.9.0.9
ip route add 10.8.1.0/24 via 10.9.0.7
"$@"
"#;

#[test]
fn the_next_hop_is_the_host_or_its_gateway() {
    if std::env::var_os(INSIDE).is_none() {
        let mut inside = Command::new("unshare");
        // A chroot gives no user namespace, and its root needs none.
        let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN;
        if !capabilities(None).unwrap().effective.contains(needed) {
            inside.arg("--map-root-user");
        }
        inside
            .args(["--net", "sh", "-ec", NETWORK, "sh"])
            .env(INSIDE, "1");
        inside.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin");
        inside
            .arg(std::env::current_exe().unwrap())
            .arg("the_next_hop_is_the_host_or_its_gateway");
        let output = inside.output().unwrap();
        return assert!(
            String::from_utf8_lossy(&output.stdout).contains("1 passed"),
            "{output:?}"
        );
    }
    let hop = |address: &str| next_hop_mac("near", address.parse().unwrap());
    for (destination, mac) in [
        ("10.8.0.1", "02:00:00:00:00:09"),
        ("10.9.0.9", "02:00:00:00:00:09"),
        ("10.8.1.1", "02:00:00:00:00:07"),
        ("10.9.0.255", "ff:ff:ff:ff:ff:ff"),
        ("239.129.2.3", "01:00:5e:01:02:03"),
    ] {
        assert_eq!(hop(destination).unwrap().to_string(), mac, "{destination}");
    }
    assert_error(
        hop("10.7.0.1"),
        ErrorKind::Address,
        &["no route to 10.7.0.1"],
    );
    assert_error(
        hop("10.9.0.55"),
        ErrorKind::PeerUnreachable,
        &["10.9.0.55", "ARP"],
    );
}
