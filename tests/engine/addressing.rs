//! Connecting with defaults: the choice of port, LID, GID and MTU.

use crate::support::*;

on_both_paths!(
    an_endpoint_tells_its_ports_address,
    a_peer_can_be_described_by_hand,
    the_smaller_mtu_wins,
);

fn an_endpoint_tells_its_ports_address(lab: &Lab) -> Outcome {
    let a = lab.end(|qp| qp);
    let port = lab.device.port(a.query()?.port.unwrap())?;
    let (endpoint, gid) = (a.endpoint(), lab.device.default_gid(port.number)?);
    assert_eq!(port.state, PortState::Active);
    assert_eq!((endpoint.kind, endpoint.qp), (QpKind::Reliable, a.number()));
    assert_eq!((endpoint.lid, endpoint.mtu), (port.lid, port.mtu));
    assert_eq!(
        (endpoint.gid, endpoint.gid_kind),
        (Some(gid.gid), Some(gid.kind))
    );
    assert!(lab.device.gids(port.number)?.contains(&gid));
    let on_ethernet = port.link_layer == LinkLayer::Ethernet;
    assert_eq!(gid.interface_index.is_some(), on_ethernet);
    assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes())?, endpoint);
    Ok(())
}

fn a_peer_can_be_described_by_hand(lab: &Lab) -> Outcome {
    let (mut a, mut b) = (lab.end(|qp| qp), lab.end(|qp| qp));
    let by_hand = |told: Endpoint| {
        let mut peer = Endpoint::new(QpKind::Reliable, told.qp);
        (peer.psn, peer.lid, peer.gid) = (told.psn, told.lid, told.gid);
        peer
    };
    a.connect(&by_hand(b.endpoint()))?;
    b.connect(&by_hand(a.endpoint()))?;
    lab.assert_carries(&mut a, &mut b);
    assert_eq!(a.query()?.mtu, Some(Mtu::new(1024)?));
    Ok(())
}

fn the_smaller_mtu_wins(lab: &Lab) -> Outcome {
    let (small, pool, data) = (Mtu::new(256)?, lab.pool(2, 5000), pattern(1, 5000));
    let mut a = lab.end(|qp| qp.connect_options(ConnectOptions::new().mtu(small)));
    let mut b = lab.end(|qp| qp);
    connect(&mut a, &mut b);
    assert_eq!([a.query()?.mtu, b.query()?.mtu], [Some(small); 2]);
    a.receive(pool.take()?, 0)?;
    b.send(pool.copy_of(&data)?, 0)?;
    assert_eq!(*a.message(), *data);
    assert_error(Mtu::new(1500), ErrorKind::InvalidInput, &["not 1500"]);
    Ok(())
}

mod soft {
    use mlx5_softnic::GidKind::{RoceV1, RoceV2};

    use super::*;

    on_both_paths!(
        an_endpoint_tells_its_ports_address on roce(),
        a_peer_can_be_described_by_hand on roce(),
        the_routable_roce_v2_gid_is_chosen on with_gids([0, 1, 2, 3]),
        the_routable_roce_v2_gid_is_chosen_past_gaps on with_gids([200, 0, 5, 17]),
        any_gid_can_be_asked_for on with_gids([0, 1, 2, 3]),
        a_mismatch_of_gids_names_both on with_gids([0, 1, 2, 3]),
        an_unreachable_gid_names_both on with_gids([0, 1, 2, 3]),
        the_first_active_port_is_taken_with_its_own_lid
            on stepped().port(infiniband(3).down()).port(infiniband(7)),
        two_ports_of_one_device_reach_each_other
            on stepped().port(infiniband(3).mtu(2048)).port(infiniband(7)),
        the_two_link_layers_do_not_connect on stepped().port(infiniband(3)).port(PortConfig::new(Link::Roce)),
    );

    const LINK_LOCAL: &str = "fe80::5";
    const IPV4: &str = "::ffff:192.0.2.5";

    fn with_gids(indices: [u8; 4]) -> SoftDeviceBuilder {
        let table = [
            (LINK_LOCAL, RoceV1),
            (LINK_LOCAL, RoceV2),
            (IPV4, RoceV1),
            (IPV4, RoceV2),
        ];
        let mut port = PortConfig::new(Link::Roce);
        for (index, (gid, kind)) in indices.into_iter().zip(table) {
            port = port.gid(index, gid.parse().unwrap(), kind);
        }
        stepped().port(port)
    }

    fn infiniband(lid: u16) -> PortConfig {
        PortConfig::new(Link::InfiniBand).lid(lid)
    }

    fn assert_chooses(lab: &Lab, index: u8) -> Outcome {
        let (mut a, mut b) = lab.pair();
        assert_eq!(lab.device.gids(PortNumber::new(1))?.len(), 4);
        assert_eq!(a.endpoint().gid_kind, Some(GidKind::RoceV2));
        let global = a.query()?.route.unwrap().global.unwrap();
        assert_eq!(
            (global.source_index.get(), global.gid.to_string()),
            (index, IPV4.into())
        );
        lab.assert_carries(&mut a, &mut b);
        Ok(())
    }

    fn the_routable_roce_v2_gid_is_chosen(lab: &Lab) -> Outcome {
        assert_chooses(lab, 3)
    }

    fn the_routable_roce_v2_gid_is_chosen_past_gaps(lab: &Lab) -> Outcome {
        assert_chooses(lab, 17)
    }

    fn any_gid_can_be_asked_for(lab: &Lab) -> Outcome {
        for entry in lab.device.gids(PortNumber::new(1))? {
            let (mut a, mut b) = lab.pair_with(|qp| qp.gid_index(entry.index));
            assert_eq!(
                (a.endpoint().gid, a.endpoint().gid_kind),
                (Some(entry.gid), Some(entry.kind))
            );
            lab.assert_carries(&mut a, &mut b);
        }
        Ok(())
    }

    fn a_mismatch_of_gids_names_both(lab: &Lab) -> Outcome {
        let mut a = lab.end(|qp| qp);
        for (index, theirs, why) in [
            (0, "fe80::5 (RoCE v1)", "RoCE version"),
            (1, "fe80::5 (RoCE v2)", "IPv4"),
        ] {
            let peer = lab.end(|qp| qp.gid_index(GidIndex::new(index))).endpoint();
            let phrases = [
                "::ffff:192.0.2.5 (RoCE v2, index 3)",
                theirs,
                why,
                "gid_index",
            ];
            assert_error(a.connect(&peer), ErrorKind::Address, &phrases);
        }
        Ok(())
    }

    /// The address is looked up among the ports of this device, which is alone on its network.
    fn an_unreachable_gid_names_both(lab: &Lab) -> Outcome {
        const ABSENT: &str = "::ffff:192.0.2.99";
        let mut a = lab.end(|qp| qp.connect_options(impatient()));
        let mut peer = a.endpoint();
        peer.gid = Some(ABSENT.parse::<std::net::Ipv6Addr>()?.into());
        let error = a.connect(&peer).err().unwrap_or_else(|| {
            a.send_inline(()).unwrap();
            a.failed().into()
        });
        assert_says(&error, &[IPV4, ABSENT]);
        Ok(())
    }

    fn the_first_active_port_is_taken_with_its_own_lid(lab: &Lab) -> Outcome {
        let ((mut a, mut b), second) = (lab.pair(), PortNumber::new(2));
        let gids = lab.device.gids(second)?;
        assert!(gids[0].gid.to_string().starts_with("fe80::"));
        assert_eq!(
            (a.endpoint().lid, a.endpoint().gid),
            (Lid::new(7), Some(gids[0].gid))
        );
        let route = a.query()?.route.unwrap();
        assert_eq!(
            (route.port, route.lid, route.global),
            (second, Lid::new(7), None)
        );
        lab.assert_carries(&mut a, &mut b);
        Ok(())
    }

    fn on_port(lab: &Lab, port: u8) -> End<'_> {
        lab.end(|qp| qp.port(PortNumber::new(port)))
    }

    fn two_ports_of_one_device_reach_each_other(lab: &Lab) -> Outcome {
        let (mut a, mut b) = (on_port(lab, 1), on_port(lab, 2));
        connect(&mut a, &mut b);
        assert_eq!((a.endpoint().lid.get(), b.endpoint().lid.get()), (3, 7));
        assert_eq!(b.query()?.mtu, Some(Mtu::new(2048)?));
        lab.assert_carries(&mut a, &mut b);
        lab.assert_carries(&mut b, &mut a);
        Ok(())
    }

    fn the_two_link_layers_do_not_connect(lab: &Lab) -> Outcome {
        let (mut a, mut b) = (on_port(lab, 1), on_port(lab, 2));
        let phrases = ["InfiniBand", "RoCE v2", "same link layer"];
        assert_error(a.connect(&b.endpoint()), ErrorKind::Address, &phrases);
        assert_error(b.connect(&a.endpoint()), ErrorKind::Address, &phrases);
        Ok(())
    }
}
