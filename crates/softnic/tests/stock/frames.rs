//! A C program on raw Ethernet, as an ordinary user.

use std::{fs, path::PathBuf, process::Command};

use etherparse::PacketBuilder;

use crate::lab::{Lab, Running};

fn compile(lab: &Lab) -> PathBuf {
    let (source, program) = (lab.path().join("frames.c"), lab.path().join("frames"));
    fs::write(&source, include_str!("frames.c")).unwrap();
    let mut compiler = Command::new("cc");
    Running::start(compiler.arg(source).args(["-libverbs", "-o"]).arg(&program)).succeed();
    program
}

fn expected(count: usize) -> String {
    (0..count).fold("ready\n".into(), |text, n| text + &format!("frame {n}\n"))
}

#[test]
fn frames_pass_between_processes() {
    let lab = Lab::unprivileged("roce");
    let program = compile(&lab);
    let mut receiver = Running::start(&mut lab.command(&program, "receive 7 20"));
    receiver.wait_until("get ready", |receiver| receiver.output() == "ready\n");
    for arguments in ["send 8 3", "send 7 20"] {
        Running::start(&mut lab.command(&program, arguments)).succeed();
    }
    assert_eq!(receiver.succeed(), expected(20));

    let mut strict = lab.command(&program, "send 7 1");
    let (_, output) = Running::start(strict.env("MLX5_SOFTNIC_REQUIRE_NET_RAW", "1")).finish();
    assert!(
        output.contains("ibv_create_qp(pd, &init): Operation not permitted"),
        "{output}"
    );
}

#[test]
fn the_variable_replays_a_file_and_names_its_fault() {
    let lab = Lab::unprivileged("roce");
    let words = |words: &[u32]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<_>>()
    };
    let mut file = words(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, 65535, 1]);
    for number in 0..600 {
        let link = PacketBuilder::ethernet2([2; 6], [1; 6]);
        let builder = link
            .ipv4([192, 0, 2, 1], [239, 1, 2, 3], 1)
            .udp(9, 7 + number % 2);
        let payload = format!("frame {}", number / 2);
        let length = builder.size(payload.len()) as u32;
        file.extend(words(&[0, 0, length, length]));
        builder.write(&mut file, payload.as_bytes()).unwrap();
    }
    let mut command = lab.command(compile(&lab), "receive 8 300");
    command.env("MLX5_SOFTNIC_REPLAY", "feed.pcap");
    fs::write(lab.path().join("feed.pcap"), &file).unwrap();
    assert_eq!(Running::start(&mut command).succeed(), expected(300));

    fs::write(lab.path().join("feed.pcap"), &file[..file.len() - 1]).unwrap();
    let message = "mlx5-softnic: cannot replay feed.pcap: it is truncated after 599 frames\n";
    Running::start(&mut command).wait_until("complain", |run| run.output().contains(message));
}
