//! The examples, built through pkg-config alone, between two processes that each have a soft NIC.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Output, Stdio};

use crate::toolchain::{C, CPP, Prefix, cleanly, command, in_crate, output_of};

const HOST: &str = "127.0.0.1";

/// Gives how the server and the client ended. `separator` is what stands between host and port.
fn converse(
    prefix: &Prefix,
    [server, client]: [&Path; 2],
    link: &str,
    separator: char,
) -> [Output; 2] {
    let start = |program: &Path, role: &str, port: &str| {
        let mut run = prefix.on_soft_nic(program, link);
        run.arg(role)
            .args(format!("{HOST}{separator}{port}").split(' '));
        run.stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut server = start(server, "listen", "0");
    let (mut printed, mut first_line) =
        (BufReader::new(server.stdout.take().unwrap()), String::new());
    printed.read_line(&mut first_line).unwrap();
    let Some(port) = first_line.trim().strip_prefix("listening on port ") else {
        panic!("{:?}", server.wait_with_output());
    };
    let client = start(client, "connect", port);
    let mut served = server.wait_with_output().unwrap();
    printed.read_to_end(&mut served.stdout).unwrap();
    [served, client.wait_with_output().unwrap()]
}

fn play(prefix: &Prefix, programs: [&Path; 2], link: &str) {
    let printed = converse(prefix, programs, link, ' ').map(|output| cleanly(Ok(output)));
    assert_eq!(
        printed,
        [
            "200 round trips, 320704 bytes checked\n",
            "200 round trips, 322536 bytes checked\n"
        ]
    );
}

fn imports(program: &Path) -> String {
    output_of(command(&["nm", "--dynamic", "--undefined-only"]).arg(program))
}

#[test]
fn the_ping_pong_talks_to_its_plain_form_from_c_and_from_cpp() {
    let (prefix, source) = (Prefix::shared(), in_crate("examples/pingpong.c"));
    let plain = prefix.build(C, &source, &[], "plain");
    let from_c = prefix.build(C, &source, &["-DWITH_ENGINE"], "from_c");
    let from_cpp = prefix.build(CPP, &source, &["-DWITH_ENGINE", "-O2"], "from_cpp");
    assert!(!imports(&plain).contains("m5d_"));
    for ported in [&from_c, &from_cpp] {
        assert_eq!(imports(ported).matches(" m5d_ibv_").count(), 3);
    }
    play(&prefix, [&plain, &from_c], "ib");
    play(&prefix, [&from_c, &plain], "roce");
    play(&prefix, [&plain, &from_cpp], "roce");
    play(&prefix, [&from_cpp, &from_c], "ib");
}

#[test]
fn the_ping_pong_links_with_the_static_library() {
    let prefix = Prefix::archive();
    let program = prefix.build(
        C,
        &in_crate("examples/pingpong.c"),
        &["-DWITH_ENGINE"],
        "static",
    );
    assert!(!imports(&program).contains("m5d_"));
    play(&prefix, [&program, &program], "ib");
}

#[test]
fn the_ping_pong_notices_one_wrong_byte() {
    let (prefix, source) = (Prefix::shared(), in_crate("examples/pingpong.c"));
    let last_byte_flipped = fs::read_to_string(&source).unwrap().replace(
        "out[place] = byte_of(message, place)",
        "out[place] = byte_of(message, place) ^ (place == LONGEST - 1)",
    );
    let liar = prefix.build(C, &prefix.write("liar.c", &last_byte_flipped), &[], "liar");
    let honest = prefix.build(C, &source, &["-DWITH_ENGINE"], "honest");
    let [_, client] = converse(&prefix, [&liar, &honest], "ib", ' ');
    assert_eq!(
        String::from_utf8_lossy(&client.stderr),
        "pingpong: a message: wrong bytes\n"
    );
    assert_eq!(client.status.code(), Some(1));
}

#[test]
fn every_order_arrives() {
    let (prefix, source) = (Prefix::shared(), in_crate("examples/orders.c"));
    let programs = [
        prefix.build(C, &source, &[], "from_c"),
        prefix.build(CPP, &source, &[], "from_cpp"),
    ];
    let printed = converse(&prefix, [&programs[0], &programs[1]], "roce", ':')
        .map(|output| cleanly(Ok(output)));
    assert_eq!(
        printed,
        ["1000 orders for ACME, worth 500500\n", "1000 orders sent\n"]
    );
}
