//! `capture`, on replayed feeds.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::SystemTime;
use std::{env, thread};

use indicatif::HumanCount;
use pcap_file::DataLink;
use pcap_file::pcap::PcapHeader;
use rustix::fs::{Mode, OFlags, fcntl_setfl, open};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};

use crate::feed::{self, Feed, Frame, GROUPS};
use crate::harness::{Finished, Host, PROGRAM, Running, run, start, wait_until};

const ONE_GROUP: &str = "--udp 239.1.1.1:5000 --write out.pcap";
const FILE_HEADER: usize = 24;
const RECORD_HEADER: usize = 16;

fn replaying(file: &[u8]) -> Host {
    let host = Host::new();
    fs::write(host.file("feed.pcap"), file).unwrap();
    host
}

fn with_replay(mut command: Command, arguments: &str) -> Command {
    command.args(arguments.split_whitespace());
    command.env("MLX5_SOFTNIC_LINK", "roce");
    command.env("MLX5_SOFTNIC_REPLAY", "feed.pcap");
    command
}

fn command(host: &Host, arguments: &str) -> Command {
    let arguments = format!("capture --device soft {arguments}");
    with_replay(host.program(PROGRAM), &arguments)
}

fn capture(host: &Host, arguments: &str) -> Finished {
    run(&mut command(host, arguments))
}

/// A capture of what is written to the pipe.
fn start_on_a_pipe(host: &Host) -> (Running, File) {
    run(host.program("mkfifo").arg("feed.pcap")).text();
    let running = start(&mut command(host, ONE_GROUP));
    // This fails, and does not block, for as long as there is no reader.
    let (path, flags) = (host.file("feed.pcap"), OFlags::WRONLY | OFlags::CLOEXEC);
    let pipe = wait_until("the replay to open its file", || {
        open(&path, flags | OFlags::NONBLOCK, Mode::empty()).ok()
    });
    fcntl_setfl(&pipe, flags).unwrap();
    (running, pipe.into())
}

fn signal(running: &Running, signal: Signal) {
    kill_process(Pid::from_child(&running.process.0), signal).unwrap();
}

#[track_caller]
fn assert_says(finished: &Finished, phrase: &str) {
    assert_eq!(finished.text(), "");
    assert!(finished.stderr.contains(phrase), "{phrase}: {finished:#?}");
}

/// out.pcap holds just `expected`, the command said so, and tcpdump agrees.
#[track_caller]
fn assert_wrote(host: &Host, finished: &Finished, expected: &[Frame]) {
    let (_, frames) = feed::read(&host.file("out.pcap"));
    assert_eq!(frames.len(), expected.len(), "{finished:#?}");
    assert!(frames == expected, "the frames differ");
    let claim = format!("Wrote {} frame", HumanCount(frames.len() as u64));
    assert!(finished.stderr.contains(&claim), "{finished:#?}");
    let tcpdump = run(host.program("tcpdump").args(["-nq", "-r", "out.pcap"]));
    assert_eq!(tcpdump.text().lines().count(), frames.len());
}

#[test]
fn returns_exactly_the_subscribed_frames_from_every_format() {
    let feed = Feed::mixed(3000);
    let expected = feed.of(&GROUPS[..1]);
    assert!(expected.len() > 300 && expected.iter().any(|frame| frame.len() > 8000));
    let count = expected.len();
    for file in feed::in_every_format(&feed.frames()) {
        let host = replaying(&file);
        let arguments = format!("--udp {} --count {count} --write out.pcap", GROUPS[0]);
        let finished = capture(&host, &arguments);
        assert_says(&finished, "; 0 dropped\n");
        assert_wrote(&host, &finished, &expected);
    }
}

#[test]
fn several_groups_lose_no_frame_and_a_repeated_one_doubles_none() {
    let feed = Feed::mixed(3000);
    let host = replaying(&feed::pcap(&feed.frames()));
    // These give the replay time to run, if it could start at the first subscription.
    let idle: String = (1..1000).map(|port| format!("10.0.0.1:{port},")).collect();
    let [a, b, c, d] = GROUPS;
    let groups = format!("--udp {idle}{a} --udp {b} --udp udp://{a} --udp {c},{d} --udp {d}");
    let finished = capture(&host, &format!("{groups} -w out.pcap"));
    assert_says(&finished, "The replay ended\n");
    assert_wrote(&host, &finished, &feed.of(&GROUPS));
}

#[test]
fn stamps_are_the_time_of_arrival_in_nanoseconds() {
    let host = replaying(&feed::pcap(&Feed::mixed(3000).frames()));
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap();
    let before = now();
    capture(&host, ONE_GROUP).text();
    let (during, (stamps, _)) = (before..now(), feed::read(&host.file("out.pcap")));
    assert!(stamps.iter().all(|stamp| during.contains(stamp)));
    assert!(stamps.iter().any(|stamp| stamp.subsec_nanos() % 1000 != 0));
    assert!(stamps.first() < stamps.last());
}

#[test]
fn stops_at_the_count_or_at_the_end_of_the_replay() {
    let feed = Feed::mixed(200);
    let (host, all) = (
        replaying(&feed::pcap(&feed.frames())),
        feed.of(&GROUPS[..1]),
    );
    let finished = capture(&host, &format!("{ONE_GROUP} --count 1k"));
    let short = format!("The replay ended after {} of the 1,000 frames", all.len());
    assert_says(&finished, &short);
    assert_wrote(&host, &finished, &all);

    let finished = capture(&host, &format!("{ONE_GROUP} -c 3"));
    assert_wrote(&host, &finished, &all[..3]);
    let finished = capture(&host, "--udp 239.9.9.9:9 --write out.pcap");
    assert_wrote(&host, &finished, &[]);
    let counted = capture(&host, "--udp 239.1.1.1:5000");
    assert_says(&counted, &format!("Received {} frames", all.len()));
}

#[test]
fn a_frame_beyond_the_mtu_is_counted_and_the_capture_goes_on() {
    let frames = [20, 20_000, 30].map(|len| feed::udp(GROUPS[0], &vec![7; len]));
    let host = replaying(&feed::pcap(&frames));
    let finished = capture(&host, ONE_GROUP);
    assert_says(&finished, "1 too long for the MTU");
    assert_wrote(&host, &finished, &[frames[0].clone(), frames[2].clone()]);
}

#[test]
fn a_dash_is_standard_output() {
    let frames = [feed::udp(GROUPS[0], b"tick")];
    let host = replaying(&feed::pcap(&frames));
    let mut shell = host.program("sh");
    shell.args(["-c", r#""$0" "$@" | tcpdump -nq -r -"#, PROGRAM]);
    let arguments = "--device soft capture --udp 239.1.1.1:5000 --write -";
    let finished = run(&mut with_replay(shell, arguments));
    assert!(finished.text().ends_with("239.1.1.1.5000: UDP, length 4\n"));
}

#[test]
fn the_device_may_be_an_interface_or_its_address() {
    let frames = [feed::udp(GROUPS[0], b"tick")];
    let host = replaying(&feed::pcap(&frames));
    let soft_nic = env::current_exe().unwrap();
    let soft_nic = soft_nic.with_file_name("libmlx5_softnic.so");
    let on = |device: &str| {
        let arguments = format!("capture -d {device} {ONE_GROUP} --count 1");
        run(with_replay(host.program(PROGRAM), &arguments).env("LD_PRELOAD", &soft_nic))
    };
    for device in ["lo", "127.0.0.1", "mlx5_0", "mlx5_0:1", "mlx5_0 --port 1"] {
        let finished = on(device);
        assert_says(&finished, "on lo (mlx5_0)");
        assert_wrote(&host, &finished, &frames);
    }
    on("nosuch0").fails(1, "raw Ethernet can use lo (mlx5_0)");
}

#[test]
fn a_signal_in_a_flood_leaves_a_whole_file() {
    let frames: Vec<Frame> = (0..100)
        .map(|len| feed::udp(GROUPS[0], &vec![len as u8; len]))
        .collect();
    for ending in [Signal::INT, Signal::TERM] {
        let host = Host::new();
        let ((running, mut pipe), file) = (start_on_a_pipe(&host), feed::pcap(&frames));
        let endless = thread::spawn(move || {
            pipe.write_all(&file).unwrap();
            while pipe.write_all(&file[FILE_HEADER..]).is_ok() {}
        });
        wait_until("frames in the file", || {
            (fs::metadata(host.file("out.pcap")).ok()?.len() > 50_000).then_some(())
        });
        signal(&running, ending);
        let finished = running.finish();
        endless.join().unwrap();
        let count = feed::read(&host.file("out.pcap")).1.len();
        assert_says(
            &finished,
            &format!("Received {} ", HumanCount(count as u64)),
        );
        let expected: Vec<Frame> = frames.iter().cycle().take(count).cloned().collect();
        assert_wrote(&host, &finished, &expected);
    }
}

#[test]
fn shows_rates_and_drops_while_it_waits_for_ctrl_c() {
    let host = Host::new();
    let running = start(command(&host, ONE_GROUP).env_remove("MLX5_SOFTNIC_REPLAY"));
    let line = " s  0 frames, 0 B; 0 frames/s, 0.00 bit/s; 0 dropped\n";
    wait_until("a line of rates", || {
        running.read("stderr").contains(line).then_some(())
    });
    signal(&running, Signal::INT);
    let finished = running.finish();
    assert_says(&finished, "Received 0 frames");
    assert_wrote(&host, &finished, &[]);
}

#[test]
fn a_full_disk_keeps_every_record_that_fits() {
    let frames: Vec<Frame> = (0..1500)
        .map(|number| feed::udp(GROUPS[0], &[number as u8; 1000]))
        .collect();
    let file = feed::pcap(&frames);
    let exact = FILE_HEADER + 1000 * (RECORD_HEADER + frames[0].len());
    for (limit, fitting) in [(exact - 1, 999), (exact, 1000), (exact + 5, 1000)] {
        let host = Host::new();
        let (running, mut pipe) = start_on_a_pipe(&host);
        // The soft NIC's memory is a file too, so the limit waits until the replay is under way.
        let (beginning, rest) = file.split_at(exact / 2);
        pipe.write_all(beginning).unwrap();
        let limit = Rlimit {
            current: Some(limit as u64),
            maximum: Some(limit as u64),
        };
        let process = Pid::from_child(&running.process.0);
        prlimit(Some(process), Resource::Fsize, limit).unwrap();
        pipe.write_all(rest).ok();
        drop(pipe);
        let finished = running.finish();
        finished.fails(1, "writing out.pcap: File too large");
        assert_wrote(&host, &finished, &frames[..fitting]);
    }
    let host = replaying(&file);
    capture(&host, "--udp 239.1.1.1:5000 --write /dev/full").fails(1, "No space left");
}

#[test]
fn a_truncated_replay_is_named_and_its_whole_frames_are_kept() {
    let frames: Vec<Frame> = (0..5).map(|n| feed::udp(GROUPS[0], &[n; 40])).collect();
    for file in feed::in_every_format(&frames) {
        let host = replaying(&file[..file.len() - 10]);
        let finished = capture(&host, &format!("{ONE_GROUP} --count 5"));
        finished.fails(1, "error: replaying feed.pcap: it is truncated after 4");
        assert_wrote(&host, &finished, &frames[..4]);
    }
}

#[test]
fn a_failed_set_up_spares_the_output() {
    let frames = [feed::udp(GROUPS[0], b"tick")];
    let cooked = PcapHeader {
        datalink: DataLink::LINUX_SLL,
        ..PcapHeader::default()
    };
    let (good, cooked) = (feed::pcap(&frames), feed::pcap_with(cooked, &frames));
    let fails = |file: &[u8], adjust: fn(&mut Command) -> &mut Command, cause| {
        let host = replaying(file);
        fs::write(host.file("out.pcap"), "yesterday").unwrap();
        run(adjust(&mut command(&host, ONE_GROUP))).fails(1, cause);
        assert_eq!(fs::read(host.file("out.pcap")).unwrap(), b"yesterday");
    };
    fails(&cooked, |as_is| as_is, "its link type is 113, not Ethernet");
    fails(&good[..30], |as_is| as_is, "truncated");
    fails(&[b'x'; 99], |as_is| as_is, "neither a pcap nor a pcapng");
    fails(
        &good,
        |command| command.envs([("MLX5_SOFTNIC_LINK", "ib"), ("MLX5_SOFTNIC_REPLAY", "")]),
        "MLX5_SOFTNIC_LINK=roce",
    );
}

#[test]
fn the_replayed_file_is_not_overwritten_under_any_name() {
    let file = feed::pcap(&[feed::udp(GROUPS[0], b"tick")]);
    let host = replaying(&file);
    symlink("feed.pcap", host.file("soft.pcap")).unwrap();
    fs::hard_link(host.file("feed.pcap"), host.file("hard.pcap")).unwrap();
    for name in ["feed.pcap", "./feed.pcap", "soft.pcap", "hard.pcap"] {
        capture(&host, &format!("--udp 239.1.1.1:5000 --write {name}"))
            .fails(2, "is the file that MLX5_SOFTNIC_REPLAY plays");
    }
    assert_eq!(fs::read(host.file("feed.pcap")).unwrap(), file);
}

#[test]
fn bad_arguments_are_named() {
    let host = replaying(&feed::pcap(&[]));
    for (arguments, code, cause) in [
        ("", 2, "--udp <GROUP:PORT>"),
        ("--udp 239.1.1.1", 2, "an IP address and a port"),
        ("--udp 239.1.1.1:70000", 2, "an IP address and a port"),
        ("--udp 239.1.1.1:0", 2, "from 1 to 65535"),
        ("--udp 0.0.0.0:5000", 2, "not a wildcard"),
        ("--udp 239.1.1.1:5000 --count 0", 2, "at least 1"),
        ("--udp 239.1.1.1:5000 --count many", 2, "write a count as"),
        ("--udp 239.1.1.1:5000 --port 2", 1, "no port 2"),
        (
            "--udp 239.1.1.1:5000 --port 5000",
            2,
            "the device's own port",
        ),
        ("--udp 239.1.1.1:5000 -d lo --port 1", 2, "leave out --port"),
        ("--udp 239.1.1.1:5000 --json", 2, "no --json"),
        ("--udp 239.1.1.1:5000 -w no/out", 1, "creating no/out"),
        ("--udp 239.1.1.1:5000 -w .", 1, "Is a directory"),
    ] {
        capture(&host, arguments).fails(code, cause);
    }
    host.run("--json capture --udp 239.1.1.1:5000")
        .fails(2, "no --json");
}
