//! Finding an interface, and what stops a queue from being made on it.

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::support::*;

#[test]
fn an_interface_opens_by_name_address_or_device() {
    let _alone = ALL_DEVICES.write();
    let nic = ethernet().plug().unwrap();
    for typed in [nic.name().to_owned(), format!(" {}:1\n", nic.name())] {
        let interface = Interface::open(&typed).unwrap();
        assert_eq!(
            (interface.device().name(), interface.name()),
            (nic.name(), "lo")
        );
        assert_eq!(
            (interface.ipv4(), interface.mtu()),
            (Some([127, 0, 0, 1].into()), 9978)
        );
    }
    // Every soft Ethernet port has this interface, so any test's device may answer.
    for typed in ["lo", "127.0.0.1"] {
        assert_eq!(Interface::open(typed).unwrap().name(), "lo");
    }
}

#[test]
fn a_device_alone_means_its_first_ethernet_port() {
    let builder = SoftDevice::builder().port(PortConfig::new(Link::InfiniBand));
    let nic = builder.port(PortConfig::new(Link::Roce)).plug().unwrap();
    assert_eq!(
        Interface::open(nic.name()).unwrap().port(),
        PortNumber::new(2)
    );
}

#[test]
fn what_is_not_there_is_named() {
    let _alone = ALL_DEVICES.write();
    let nic = ethernet().plug().unwrap();
    assert_error(
        Interface::open("nope0"),
        ErrorKind::NoDevice,
        &["\"nope0\"", "can use lo"],
    );
    assert_error(
        Interface::open("../lo"),
        ErrorKind::NoDevice,
        &["no interface"],
    );
    assert_error(Interface::open(""), ErrorKind::NoDevice, &["no interface"]);
    assert_error(
        Interface::open("192.0.2.99"),
        ErrorKind::NoDevice,
        &["192.0.2.99"],
    );
    assert_error(
        Interface::open(&format!("{}:x", nic.name())),
        ErrorKind::InvalidInput,
        &["port"],
    );
    assert!(Interface::open(&format!("{}:7", nic.name())).is_err());
}

#[test]
fn an_infiniband_port_is_refused_with_the_remedy() {
    let nic = SoftDevice::builder().plug().unwrap();
    assert_error(
        Interface::open(nic.name()),
        ErrorKind::Unsupported,
        &["InfiniBand", "mlxconfig", "MLX5_SOFTNIC_LINK=roce"],
    );
}

#[test]
fn a_missing_capability_is_named() {
    let nic = ethernet().require_net_raw().plug().unwrap();
    let interface = Interface::open(nic.name()).unwrap();
    let unprivileged = move || {
        let mut sets = capabilities(None).unwrap();
        sets.effective.remove(CapabilitySet::NET_RAW);
        set_capabilities(None, sets).unwrap();
        let worker = Worker::new(&interface).unwrap();
        let cq = worker.completion_queue(8).unwrap();
        let phrases = ["CAP_NET_RAW", "setcap"];
        assert_error(
            interface.receiver(&worker).build(),
            ErrorKind::Permission,
            &phrases,
        );
        assert_error(
            interface.sender(&worker, &cq).build(),
            ErrorKind::Permission,
            &phrases,
        );
    };
    std::thread::spawn(unprivileged).join().unwrap();
}

#[test]
fn a_mac_address_parses_as_people_type_it() {
    for typed in [
        "02:00:5e:10:00:ab",
        "02-00-5E-10-00-AB",
        " 02:00:5E:10:00:AB\n",
    ] {
        assert_eq!(
            typed.parse::<MacAddress>().unwrap().to_string(),
            "02:00:5e:10:00:ab"
        );
    }
    assert_error(
        "02:00".parse::<MacAddress>(),
        ErrorKind::InvalidInput,
        &["not a MAC address"],
    );
}

fn bad_options_are_refused(rig: Rig) {
    assert_error(
        rig.receiver().depth(0).build(),
        ErrorKind::InvalidInput,
        &["depth"],
    );
    assert_error(
        rig.receiver().depth(usize::MAX).build(),
        ErrorKind::Limit,
        &["depth"],
    );
    assert_error(
        rig.receiver().max_frame(0).build(),
        ErrorKind::InvalidInput,
        &["max_frame"],
    );
    assert_error(
        rig.receiver().max_frame(1 << 40).build(),
        ErrorKind::Limit,
        &["max_frame"],
    );
    let stranger = Worker::new(&Device::open(rig.nic.name()).unwrap()).unwrap();
    let cq = stranger.completion_queue(8).unwrap();
    assert_error(
        rig.interface.receiver(&stranger).build(),
        ErrorKind::InvalidInput,
        &["another `Device`"],
    );
    assert_error(
        rig.interface.sender(&stranger, &cq).build(),
        ErrorKind::InvalidInput,
        &["another `Device`"],
    );
    rig.nic.set_port_up(1, false);
    assert_error(
        rig.receiver().build(),
        ErrorKind::PortDown,
        &["ip link set"],
    );
}

on_both_paths!(bad_options_are_refused);
