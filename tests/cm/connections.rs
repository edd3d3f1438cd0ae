//! The engine at both ends.

use std::thread;
use std::time::Duration;

use crate::support::*;

fn assert_connects(listen_on: &str, connect_to: &str) {
    let listener = Listener::bind(format!("{listen_on}:0")).unwrap();
    let (address, server) = serve(listener, |incoming| (incoming.peer(), echo(incoming, b"")));
    let outgoing = Outgoing::resolve(format!("{connect_to}:{}", address.port()), PATIENCE).unwrap();
    assert_eq!((outgoing.device_name(), outgoing.port().get()), (DEVICE, 1));
    let (mut end, peer) = (End::new(), outgoing.peer());
    let connection = outgoing.connect(&mut end.qp, b"", PATIENCE).unwrap();
    end.assert_echoed();
    let local = connection.address();
    assert_eq!(connection.peer(), peer);
    drop(connection);
    let (claimed, served) = server.join().unwrap();
    assert_eq!(
        (claimed, served.peer(), served.address()),
        (local, local, peer)
    );
}

in_guest! {
    fn over_ipv4() {
        assert_connects(HERE, HERE);
        assert_connects("0.0.0.0", HERE);
    }

    fn over_ipv6() {
        assert_connects(HERE_V6, HERE_V6);
        assert_connects("[::]", HERE_V6);
    }

    fn private_data_crosses_both_ways() {
        for (asked, answered) in [(0, 0), (5, 7), (MAX_CONNECT_DATA, MAX_ACCEPT_DATA)] {
            let (address, server) = serve(listen(), move |incoming| {
                (incoming.private_data().to_vec(), echo(incoming, &pattern(answered)))
            });
            let mut end = End::new();
            let connection = end.connect(address, &pattern(asked))?;
            assert_eq!(connection.private_data(), padded(&pattern(answered), MAX_ACCEPT_DATA));
            end.assert_echoed();
            drop(connection);
            let (seen, served) = server.join().unwrap();
            assert_eq!(seen, padded(&pattern(asked), MAX_CONNECT_DATA));
            assert_eq!(served.private_data(), seen);
        }
    }

    fn writes_reads_and_atomics_reach_a_region_named_in_private_data() {
        let (address, server) = serve(listen(), |incoming| {
            let mut end = End::new();
            let region = Region::<RemoteWrite>::new(&end.device, 16384).unwrap();
            let accepted = incoming.accept(&mut end.qp, &region.remote().to_bytes(), PATIENCE);
            assert!(accepted.unwrap().wait_disconnected(PATIENCE).unwrap());
            let mut bytes = vec![0; 10_008];
            region.read(0, &mut bytes).unwrap();
            bytes
        });
        let (mut end, data) = (End::new(), pattern(10_000));
        let connection = end.connect(address, b"")?;
        let told = &connection.private_data()[..RemoteRegion::BYTES];
        let remote = RemoteRegion::from_bytes(told)?.start();
        end.qp.write(end.pool.copy_of(&data)?, remote.offset(8), 0)?;
        end.qp.fetch_add(end.pool.take_len(8)?, remote, 7, 0)?;
        end.qp.read(end.pool.take_len(10_000)?, remote.offset(8), 0)?;
        end.next()?;
        assert_eq!(end.next()?.fetched(), Some(0));
        assert!(*end.next()?.into_buffer().unwrap() == *data);
        connection.disconnect(&mut end.qp)?;
        assert!(server.join().unwrap() == [&7u64.to_ne_bytes()[..], &data].concat());
    }

    fn the_queue_pairs_options_apply() {
        let (address, server) = serve(listen(), |incoming| {
            let mut end = End::new();
            let _connection = incoming.accept(&mut end.qp, b"", PATIENCE).unwrap();
            end.qp.query().unwrap()
        });
        let options = ConnectOptions::new().timeout(17).retries(3).rnr_retries(4).rnr_timer(5);
        let mut end = End::with(DEVICE, options.traffic_class(104));
        let _connection = end.connect(address, b"")?;
        let (ours, theirs) = (end.qp.query()?, server.join().unwrap());
        let timers = [ours.timeout, ours.retries, ours.rnr_retries, ours.rnr_timer];
        assert_eq!(timers, [17, 3, 4, 5].map(Some));
        assert_eq!((theirs.retries, theirs.peer), (Some(6), Some(end.qp.number())));
        assert_eq!((ours.send_psn, ours.receive_psn), (theirs.receive_psn, theirs.send_psn));
        for attributes in [ours, theirs] {
            assert_eq!(attributes.route.unwrap().global.unwrap().traffic_class, 104);
            assert_eq!(attributes.mtu.unwrap().bytes(), 4096);
        }
    }

    fn a_disconnection_flushes_and_the_queue_pair_connects_again() {
        let mut end = End::new();
        for _ in 0..2 {
            let (address, server) = serve(listen(), |incoming| echo(incoming, b""));
            let mut connection = end.connect(address, b"")?;
            end.assert_echoed();
            assert!(!connection.wait_disconnected(Duration::ZERO)?);
            assert!(!is_readable(&connection, Duration::ZERO));
            connection.disconnect(&mut end.qp)?;
            let flushed = std::iter::repeat_with(|| end.next()).find_map(Result::err).unwrap();
            assert_eq!(flushed.status(), Status::Flushed);
            assert!(server.join().unwrap().wait_disconnected(Duration::ZERO)?);
            end.qp.reset()?;
            end.post_receive();
        }
    }

    fn the_last_message_outlives_the_servers_disconnection() {
        let (address, server) = serve(listen(), |incoming| {
            let mut end = End::new();
            let connection = incoming.accept(&mut end.qp, b"", PATIENCE).unwrap();
            end.say(b"goodbye");
            end.next().unwrap();
            connection.disconnect(&mut end.qp).unwrap();
        });
        let mut end = End::new();
        let mut connection = end.connect(address, b"")?;
        assert!(is_readable(&connection, PATIENCE));
        assert!(connection.wait_disconnected(Duration::ZERO)?);
        assert_eq!(end.message(), b"goodbye");
        connection.disconnect(&mut end.qp)?;
        server.join().unwrap();
    }

    fn requests_are_answered_in_any_order_after_the_listener_is_gone() {
        let mut listener = listen();
        let address = listener.address();
        assert!(listener.next_incoming(Duration::ZERO)?.is_none());
        assert!(listener.next_incoming(MOMENT)?.is_none());
        let clients = [1u8, 2, 3].map(|name| thread::spawn(move || {
            let mut end = End::new();
            let connection = end.connect(address, &[name]).unwrap();
            assert_eq!(connection.private_data()[0], name);
            end.assert_echoed();
        }));
        assert!(is_readable(&listener, PATIENCE));
        let waiting = [(); 3].map(|()| next(&mut listener));
        drop(listener);
        for incoming in waiting.into_iter().rev() {
            let name = incoming.private_data()[0];
            drop(echo(incoming, &[name]));
        }
        clients.into_iter().for_each(|client| client.join().unwrap());
    }
}
