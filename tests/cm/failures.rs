//! Rejections, time-outs and misuse.

use crate::support::*;

/// Answers one connection with `answer`, and gives what that returned and the client's error.
fn turned_away<T: Send + 'static>(answer: fn(Incoming) -> T) -> (T, ConnectError) {
    let (address, server) = serve(listen(), answer);
    let failure = End::new().connect(address, b"").unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Rejected, "{failure}");
    (server.join().unwrap(), failure)
}

in_guest! {
    fn a_rejection_carries_its_data() {
        let ((), failure) = turned_away(|incoming| incoming.reject(b"full\n").unwrap());
        assert_eq!(failure.rejection().unwrap(), padded(b"full\n", MAX_REJECT_DATA));
        assert!(failure.to_string().ends_with(r#"rejected the connection: "full\n""#));
        let ((), failure) = turned_away(|it| it.reject(&pattern(MAX_REJECT_DATA)).unwrap());
        assert_eq!(failure.rejection().unwrap(), pattern(MAX_REJECT_DATA));
    }

    fn a_dropped_request_is_rejected() {
        let ((), failure) = turned_away(drop);
        assert_eq!(failure.rejection().unwrap(), [0; MAX_REJECT_DATA]);
    }

    fn a_queue_pair_that_was_turned_away_can_try_again() {
        let mut end = End::new();
        let (address, server) = serve(listen(), drop);
        assert_error(end.connect(address, b""), ErrorKind::Rejected, "rejected");
        server.join().unwrap();
        let failure = end.connect(address, b"").unwrap_err();
        assert_eq!(failure.rejection(), None);
        assert_error(Err::<(), _>(failure), ErrorKind::PeerUnreachable, "nothing listens");

        let (address, server) = serve(listen(), |incoming| echo(incoming, b""));
        let connection = end.connect(address, b"")?;
        end.assert_echoed();
        assert_error(end.connect(address, b""), ErrorKind::Transition, "reset it");
        assert_error(connection.disconnect(&mut End::new().qp), ErrorKind::InvalidInput, "belongs");
        drop(server.join().unwrap());
    }

    fn private_data_past_the_limit_is_refused() {
        let listener = listen();
        let outcome = End::new().connect(listener.address(), &[1; MAX_CONNECT_DATA + 1]);
        assert_error(outcome, ErrorKind::Limit, "57, past the limit of 56");
        let (outcome, _) = turned_away(|it| it.accept(&mut End::new().qp, &[1; 256], PATIENCE));
        assert_error(outcome, ErrorKind::Limit, "256, past the limit of 196");
        let (outcome, _) = turned_away(|it| it.reject(&[1; MAX_REJECT_DATA + 1]));
        assert_error(outcome, ErrorKind::Limit, "149, past the limit of 148");
    }

    fn a_silent_host_times_out() {
        let outgoing = Outgoing::resolve(format!("{SILENT}:7471"), PATIENCE)?;
        let mut end = End::new();
        let outcome = outgoing.connect(&mut end.qp, b"", MOMENT);
        assert_error(outcome, ErrorKind::PeerUnreachable, "192.0.2.2:7471 did not answer within");
        assert_eq!((end.qp.state()?, end.qp.posted_receives()), (QpState::Init, 1));
    }

    fn a_queue_pair_of_another_device_is_refused() {
        let listener = listen();
        let outcome = End::with("rxe1", ConnectOptions::new()).connect(listener.address(), b"");
        assert_error(outcome, ErrorKind::InvalidInput, "is on rxe1 port 1, but");
        let (outcome, _) = turned_away(|incoming| {
            incoming.accept(&mut End::with("rxe1", ConnectOptions::new()).qp, b"", PATIENCE)
        });
        assert_error(outcome, ErrorKind::InvalidInput, "through rxe0 port 1");
    }

    fn an_mtu_below_the_paths_is_refused() {
        let (address, server) = serve(listen(), |it| it.accept(&mut End::new().qp, b"", PATIENCE));
        let mut end = End::with(DEVICE, ConnectOptions::new().mtu(Mtu::new(512)?));
        assert_error(end.connect(address, b""), ErrorKind::Address, "4096, but the queue pair");
        assert_error(server.join().unwrap(), ErrorKind::PeerUnreachable, "gave up");
    }

    fn bad_addresses_are_named() {
        assert_error(Listener::bind(HERE), ErrorKind::InvalidInput, "give HOST:PORT");
        assert_error(Outgoing::resolve("", PATIENCE), ErrorKind::InvalidInput, "give HOST:PORT");
        assert_error(Listener::bind(format!("{SILENT}:0")), ErrorKind::Address, "rdma link");
        let listener = listen();
        assert_error(Listener::bind(listener.address()), ErrorKind::System, "already in use");
        let unrouted = Outgoing::resolve("203.0.113.1:7471", PATIENCE);
        assert_error(unrouted, ErrorKind::PeerUnreachable, "reaches 203.0.113.1:7471");
        let loopback = End::new().connect("127.0.0.1:7471".parse()?, b"");
        assert_error(loopback, ErrorKind::Address, "RDMA device's interface");
    }
}
