//! Setting a group up, among strangers and mistakes.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;

use crate::net::*;

on_any_path!(
    strangers_do_not_block_set_up,
    a_node_that_does_not_fit_is_told_why,
    a_missing_node_is_named,
    a_broken_all_gather_is_named,
    an_all_gather_sets_up_more_than_one_round_of_nodes,
);

pub fn listener() -> TcpListener {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()
}

fn strangers_do_not_block_set_up(lab: &Lab) -> Outcome {
    let listeners = [(); 3].map(|()| listener());
    let addresses = listeners.each_ref().map(|it| it.local_addr().unwrap());
    let (options, mut strangers) = (small(lab), Vec::new());
    let lines: [&[u8]; 4] = [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        b"m5g\x01\0\0",
        &[0xff; 2000],
    ];
    // More than are kept waiting at a time.
    for (address, count) in addresses.iter().zip([100, 4]) {
        for index in 0..count {
            let mut stranger = TcpStream::connect(address)?;
            stranger.write_all(lines[if index < 4 { index } else { 0 }])?;
            strangers.push(stranger);
        }
    }
    on_threads(3, |rank| {
        let listener = listeners[rank.get() as usize].try_clone()?;
        let builder = Group::builder_with(options.clone()).listener(listener);
        let mut group = builder
            .timeout(Duration::from_secs(25))
            .from_addresses(rank, &addresses)?;
        assert_eq!(group.members().collect::<Vec<_>>(), [A, B, C]);
        Ok(group.barrier(PATIENCE)?)
    });
    Ok(())
}

/// Runs `call` on a thread, while `host` answers its door.
fn answering<T: Send>(host: &mut Group<u64>, call: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let caller = scope.spawn(call);
        while !caller.is_finished() {
            host.admit(Duration::from_millis(2)).unwrap();
        }
        caller.join().unwrap()
    })
}

fn a_node_that_does_not_fit_is_told_why(lab: &Lab) -> Outcome {
    let plain = || Group::builder_with(small(lab)).name("job");
    let mut host = alone(plain().row::<u64>().listener(listener()), A);
    let members = [(A, host.address().unwrap())];
    let far = Rank::new(8);
    for (options, rank, known_as, phrase) in [
        (plain().row::<u64>().name("other"), B, A, "another name"),
        (plain().row::<u64>(), far, A, "capacity"),
        (
            plain().row::<u64>(),
            B,
            C,
            "is for rank 2, and this is rank 0",
        ),
    ] {
        let joined = answering(&mut host, || {
            options.join(rank, &[(known_as, members[0].1)]).map(drop)
        });
        assert_error(joined, ErrorKind::PeerGarbled, &["refused", phrase]);
    }
    let narrow = plain().row::<u32>();
    let joined = answering(&mut host, || narrow.join(B, &members).map(drop));
    assert_says(&joined.unwrap_err(), &["have 4 bytes", "have 8"]);
    let answer = answering(&mut host, || {
        let (mut stream, mut answer) = (TcpStream::connect(members[0].1).unwrap(), String::new());
        stream.write_all(b"m5g\x07").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    });
    assert_says(&answer, &["version 7", "version 1"]);
    assert_eq!(host.size(), 1);

    for taken in [false, true] {
        let options = plain().name(" job ").row::<u64>();
        match answering(&mut host, || options.join(B, &members).map(drop)) {
            Ok(()) => assert!(!taken),
            Err(error) => assert!(taken && error.to_string().contains("already"), "{error}"),
        }
        assert_eq!(host.size(), 2);
    }
    assert_error(
        host.connect_member(b"m5g\x01short"),
        ErrorKind::PeerGarbled,
        &["there are 9"],
    );
    Ok(())
}

fn a_missing_node_is_named(lab: &Lab) -> Outcome {
    let options = || Group::builder_with(small(lab)).timeout(Duration::from_millis(50));
    let silent = listener();
    let addresses: [SocketAddr; 3] = [silent.local_addr()?; 3];
    let waited = options().listener(listener()).from_addresses(A, &addresses);
    assert_error(waited, ErrorKind::PeerUnreachable, &["2 of 3", "[1, 2]"]);
    let called = options().listener(listener()).from_addresses(B, &addresses);
    assert_error(called, ErrorKind::PeerUnreachable, &["calling rank 0"]);
    let outside = options().from_addresses(Rank::new(3), &addresses);
    assert_error(outside, ErrorKind::InvalidInput, &["no rank 3"]);
    let mut deaf = alone(options(), A);
    assert_error(deaf.admit(NOW), ErrorKind::InvalidInput, &["listener"]);
    Ok(())
}

fn a_broken_all_gather_is_named(lab: &Lab) -> Outcome {
    type Gather = fn(&[u8]) -> Result<Vec<u8>, &'static str>;
    let cases: [(Gather, &str); 4] = [
        (|_| Err("MPI_ERR_COMM"), "failed: MPI_ERR_COMM"),
        (|own| Ok(own.to_vec()), "from each of 2 nodes"),
        (|own| Ok(own.repeat(2)), "rank 0 in place 1"),
        (|own| Ok(vec![1; 2 * own.len()]), "not a group's card"),
    ];
    for (gather, phrase) in cases {
        let group = Group::builder_with(small(lab)).from_all_gather(A, 2, gather);
        assert_says(&group.unwrap_err(), &[phrase]);
    }
    Ok(())
}

/// Every other node is played by an echo of this one, so its channel to itself must come out right.
fn an_all_gather_sets_up_more_than_one_round_of_nodes(lab: &Lab) -> Outcome {
    let (size, me, mut calls) = (260u32, Rank::new(258), 0);
    let echo = |own: &[u8]| {
        calls += 1;
        let as_rank = |rank: u32| match calls {
            1 => [&own[..4], &rank.to_le_bytes(), &own[8..]].concat(),
            _ => own.to_vec(),
        };
        Ok::<_, String>((0..size).flat_map(as_rank).collect())
    };
    let options = small(lab).send_depth(1).peer_timeout(10 * PATIENCE);
    let mut group = Group::builder_with(options).from_all_gather(me, size as usize, echo)?;
    assert_eq!((group.size(), calls), (260, 4));
    group.send(me, 5, &(), PATIENCE)?;
    assert_eq!(group.receive(ANY, &mut (), PATIENCE)?.peer, me);
    Ok(())
}
