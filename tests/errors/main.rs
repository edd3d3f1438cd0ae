//! What goes wrong, and what each end then sees: one table for the soft NIC and for Soft-RoCE.
//!
//! Each row runs on a soft NIC of its own, on both paths, or with `MLX5_DIRECT_TEST_DEVICE=NAME` on
//! that device. A ConnectX must do as the soft NIC does. docs/softroce.md explains each `rxe` line.
//!
//! An outcome is the requester's, then the responder's. Each lists the post's refusal, the
//! completions, the asynchronous events, the state unless that is still ready to send, and
//! `written` if any of that end's memory has changed.

#![allow(unsafe_code)]

mod bench;

use bench::{ALL, Bench, PAGE};
use mlx5_direct::transport::{Datagram, Reliable, Unreliable};
use mlx5_direct::*;

macro_rules! scenarios {
    ($($name:ident($bench:ident: $transport:ty) $body:block => $model:literal $(, rxe $rxe:literal)?;)*) => {
        $(
            #[test]
            fn $name() {
                Bench::<$transport>::run(|$bench| $body, $model, None$(.or(Some($rxe)))?);
            }
        )*

        #[test]
        fn the_manual_explains_exactly_the_rows_that_differ() {
            let manual = include_str!("../../docs/softroce.md");
            $(
                let rxe: Option<&str> = None$(.or(Some($rxe)))?;
                assert_ne!(rxe, Some($model));
                let listed = manual.contains(concat!("`", stringify!($name), "`"));
                assert_eq!(listed, rxe.is_some(), stringify!($name));
            )*
        }
    };
}

fn with_wrong_key(sge: Sge) -> Sge {
    Sge::new(
        sge.address(),
        sge.len(),
        LocalKey::new(sge.key().get() ^ 0x55),
    )
}

fn with_wrong_remote_key(remote: RemoteAddress) -> RemoteAddress {
    RemoteAddress::new(remote.address(), RemoteKey::new(remote.key().get() ^ 0x55))
}

/// The same length, with its last byte one past the end of the page that `sge` starts.
fn overhanging(sge: Sge) -> Sge {
    Sge::new(
        sge.address().offset(PAGE + 1 - sge.len() as usize),
        sge.len(),
        sge.key(),
    )
}

scenarios! {
    nothing_wrong(b: Reliable) {
        b.receive(b.sink(64));
        b.post(Request::send(b.source(64)));
        b.post(Request::read(b.source(8), b.target()));
    } => "ok ok written | ok written";

    // The requester's own memory
    wrong_local_key(b: Reliable) {
        b.post(Request::write(with_wrong_key(b.source(8)), b.target()));
    } => "LocalProtection Error |",
     rxe "Flushed Error |";
    local_range_past_the_region(b: Reliable) {
        b.post(Request::write(overhanging(b.source(8)), b.target()));
    } => "LocalProtection Error |",
     rxe "Flushed Error |";
    local_key_of_another_domain(b: Reliable) {
        b.register_requester(&b.another_domain(), ALL);
        b.post(Request::write(b.source(8), b.target()));
    } => "LocalProtection Error |",
     rxe "Flushed Error |";
    local_key_deregistered(b: Reliable) {
        let stale = b.source(8);
        b.register_requester(&b.domain(), ALL);
        b.post(Request::write(stale, b.target()));
    } => "LocalProtection Error |",
     rxe "Flushed Error |";
    read_into_a_wrong_local_key(b: Reliable) {
        b.post(Request::read(with_wrong_key(b.source(8)), b.target()));
    } => "LocalProtection Error |";
    read_into_read_only_memory(b: Reliable) {
        b.register_requester(&b.domain(), Access::empty());
        b.post(Request::read(b.source(8), b.target()));
    } => "LocalProtection Error |";
    atomic_into_a_wrong_local_key(b: Reliable) {
        b.post(Request::fetch_add(with_wrong_key(b.source(8)), b.target(), 1));
    } => "LocalProtection Error | written";

    // The responder's memory
    wrong_remote_key(b: Reliable) {
        b.post(Request::write(b.source(8), with_wrong_remote_key(b.target())));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    wrong_remote_key_with_immediate(b: Reliable) {
        b.receive(b.sink(8));
        b.post(Request::write(b.source(8), with_wrong_remote_key(b.target())).immediate(1));
    } => "RemoteAccess Error | LocalAccess QpAccessError Error",
     rxe "RemoteAccess Error | RemoteAccess Error";
    empty_write_with_a_wrong_key(b: Reliable) {
        b.post(Request::write((), with_wrong_remote_key(b.target())));
    } => "ok |";
    write_past_the_region(b: Reliable) {
        b.post(Request::write(b.source(8), b.target().offset(PAGE - 7)));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    long_write_past_the_region(b: Reliable) {
        b.reconnect(|options| options.mtu(Mtu::new(256).unwrap()));
        b.post(Request::write(b.source(PAGE), b.target().offset(1)));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    read_past_the_region(b: Reliable) {
        b.post(Request::read(b.source(8), b.target().offset(PAGE - 7)));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    remote_key_of_another_domain(b: Reliable) {
        b.register_responder(&b.another_domain(), ALL);
        b.post(Request::write(b.source(8), b.target()));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    remote_key_deregistered(b: Reliable) {
        let stale = b.target();
        b.register_responder(&b.domain(), ALL);
        b.post(Request::write(b.source(8), stale));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    region_without_remote_write(b: Reliable) {
        b.register_responder(&b.domain(), ALL - Access::REMOTE_WRITE);
        b.post(Request::write(b.source(8), b.target()));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    region_without_remote_read(b: Reliable) {
        b.register_responder(&b.domain(), ALL - Access::REMOTE_READ);
        b.post(Request::read(b.source(8), b.target()));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    region_without_atomics(b: Reliable) {
        b.register_responder(&b.domain(), ALL - Access::REMOTE_ATOMIC);
        b.post(Request::fetch_add(b.source(8), b.target(), 1));
    } => "RemoteAccess Error | QpAccessError Error",
     rxe "RemoteAccess Error | Error";
    queue_pair_without_remote_write(b: Reliable) {
        let mut change = QpAttributes::default();
        change.access = Some(Access::REMOTE_READ);
        b.responder.qp.modify(&change).unwrap();
        b.post(Request::write(b.source(8), b.target()));
    } => "RemoteInvalidRequest Error | QpRequestError Error",
     rxe "RemoteInvalidRequest Error | Error";
    unaligned_atomic(b: Reliable) {
        b.post(Request::fetch_add(b.source(8), b.target().offset(4), 1));
    } => "Misaligned |";
    invalidation_of_a_wrong_key(b: Reliable) {
        b.receive(b.sink(8));
        let key = with_wrong_remote_key(b.target()).key();
        b.post(Request::send_and_invalidate((), key));
    } => "RemoteAccess Error | LocalAccess Error",
     rxe "ok | RemoteInvalidRequest Error";

    // Receives
    receive_too_small(b: Reliable) {
        b.receive(b.sink(8));
        b.post(Request::send(b.source(9)));
    } => "RemoteInvalidRequest Error | LocalLength Error",
     rxe "RemoteOperation Error | LocalOperation Error";
    receive_with_a_wrong_key(b: Reliable) {
        b.receive(with_wrong_key(b.sink(8)));
        b.post(Request::send(b.source(8)));
    } => "RemoteOperation Error | LocalProtection Error",
     rxe "RemoteOperation Error | LocalOperation Error";
    receive_into_read_only_memory(b: Reliable) {
        b.register_responder(&b.domain(), Access::empty());
        b.receive(b.sink(8));
        b.post(Request::send(b.source(8)));
    } => "RemoteOperation Error | LocalProtection Error",
     rxe "RemoteOperation Error | LocalOperation Error";
    no_receive_until_retries_run_out(b: Reliable) {
        b.reconnect(|options| options.rnr_retries(2).rnr_timer(1));
        b.post(Request::send(b.source(8)));
    } => "ReceiverNotReady Error |";

    // The connection
    peer_has_failed(b: Reliable) {
        b.reconnect(|options| options.timeout(10).retries(1));
        b.responder.fail();
        b.post(Request::write(b.source(8), b.target()));
    } => "RetriesExceeded Error | Error";
    peer_has_failed_and_retries_are_the_default(b: Reliable) {
        b.reconnect(|options| options.timeout(10));
        b.responder.fail();
        b.post(Request::write(b.source(8), b.target()));
    } => "RetriesExceeded Error | Error";
    peer_is_not_connected(b: Reliable) {
        b.reconnect(|options| options.timeout(10).retries(1));
        b.responder.qp.reset().unwrap();
        b.post(Request::write(b.source(8), b.target()));
    } => "RetriesExceeded Error | Init";
    peer_has_a_smaller_mtu(b: Reliable) {
        b.reconnect_with_responder_mtu(256);
        b.post(Request::write(b.source(512), b.target()));
    } => "RemoteInvalidRequest Error | QpRequestError Error",
     rxe "RemoteInvalidRequest Error | Error";

    // Flushes
    a_failure_flushes_what_follows_at_both_ends(b: Reliable) {
        b.receive(b.sink(8));
        b.receive(b.sink(8));
        b.post(Request::write(b.source(8), b.target()));
        b.post(Request::write(b.source(8), with_wrong_remote_key(b.target())));
        b.post(Request::send(b.source(8)));
    } => "ok RemoteAccess Flushed Error | Flushed Flushed QpAccessError Error written",
     rxe "ok RemoteAccess Flushed Error | Flushed Flushed Error written";
    failing_a_queue_pair_flushes_its_sends(b: Reliable) {
        b.post(Request::send(b.source(8)));
        b.post(Request::send(b.source(8)));
        b.requester.fail();
    } => "Flushed Flushed Error |";
    posts_after_the_failure_are_flushed(b: Reliable) {
        b.receive(b.sink(8));
        b.requester.fail();
        b.responder.fail();
        // Otherwise the failure's own flush might still catch the next receive.
        b.expect("Error | Flushed Error");
        b.receive(b.sink(8));
        b.post(Request::send(b.source(8)));
    } => "Flushed Error | Flushed Flushed Error",
     rxe "Flushed Error | Flushed Error";

    // The unreliable transports
    uc_wrong_local_key(b: Unreliable) {
        b.post(Request::write(with_wrong_key(b.source(8)), b.target()));
    } => "LocalProtection SendError |",
     rxe "Flushed Error |";
    uc_wrong_remote_key(b: Unreliable) {
        b.post(Request::write(b.source(8), with_wrong_remote_key(b.target())));
    } => "ok |";
    uc_no_receive(b: Unreliable) {
        b.post(Request::send(b.source(8)));
    } => "ok |";
    uc_receive_too_small(b: Unreliable) {
        b.receive(b.sink(8));
        b.post(Request::send(b.source(9)));
    } => "ok | LocalLength Error",
     rxe "ok | LocalOperation Error";
    ud_nothing_wrong(b: Datagram) {
        b.receive(b.sink(48));
        b.send_datagram(b.source(8), |_| ());
    } => "ok | ok written";
    ud_wrong_local_key(b: Datagram) {
        b.send_datagram(with_wrong_key(b.source(8)), |_| ());
    } => "LocalProtection SendError |",
     rxe "Flushed Error |";
    ud_wrong_qkey(b: Datagram) {
        b.receive(b.sink(48));
        b.send_datagram(b.source(8), |peer| peer.qkey = QKey::new(peer.qkey.get() ^ 1));
    } => "ok |";
    ud_receive_too_small(b: Datagram) {
        b.receive(b.sink(48));
        b.send_datagram(b.source(9), |_| ());
    } => "ok |";
}
