//! Groups of real processes, on the soft NIC. Each child is this program, running the same test.

use std::io::{BufRead, BufReader, Write, stdin};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, thread};

use crate::net::*;

#[allow(dead_code)]
#[path = "../../examples/halo.rs"]
mod halo;

const CHILD: &str = "MLX5_DIRECT_TEST_RANK";

/// The words that run the calling test again.
fn this_test() -> [String; 4] {
    let program = env::current_exe().unwrap().display().to_string();
    let name = thread::current().name().unwrap().to_owned();
    [program, name, "--exact".into(), "--nocapture".into()]
}

fn child_command(words: &[String], fabric: &tempfile::TempDir, rank: &str) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).env(CHILD, rank);
    command.env("MLX5_SOFTNIC_FABRIC", fabric.path());
    command
}

mod soft {
    use super::*;

    #[test]
    fn the_halo_exchange_is_right_under_mpirun() {
        if env::var_os(CHILD).is_some() {
            mlx5_softnic::install().unwrap();
            return halo::simulate().unwrap();
        }
        let mpirun = "mpirun --allow-run-as-root --oversubscribe --timeout 120 -n 4";
        let words: Vec<String> = mpirun
            .split(' ')
            .map(String::from)
            .chain(this_test())
            .collect();
        let fabric = tempfile::tempdir().unwrap();
        let mut command = child_command(&words, &fabric, "any");
        // Every rank is local, so `mpirun` needs neither ssh nor any other interface.
        command.env("OMPI_MCA_plm_rsh_agent", "false");
        command.env("OMPI_MCA_oob_tcp_if_include", "lo");
        let output = command.output().expect("mpirun, from Debian's openmpi-bin");
        let [out, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(output.status.success(), "{out}{errors}");
        assert_says(&out, &["4 ranks agree with the serial run"]);
    }

    const SIZE: u32 = 16;
    const VICTIM: Rank = Rank::new(5);
    const NEWCOMER: Rank = Rank::new(SIZE);

    struct Node {
        child: Child,
        output: BufReader<ChildStdout>,
    }

    impl Node {
        fn start(fabric: &tempfile::TempDir, rank: u32) -> Self {
            let mut command = child_command(&this_test(), fabric, &rank.to_string());
            let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut child = piped.spawn().unwrap();
            let output = BufReader::new(child.stdout.take().unwrap());
            Self { child, output }
        }

        fn says(&mut self, word: &str) -> String {
            let mut lines = (&mut self.output).lines().map(Result::unwrap);
            let rest = lines.find_map(|line| Some(line.split_once(word)?.1.to_owned()));
            rest.unwrap_or_else(|| panic!("a node ended before it said {word:?}"))
        }

        fn tell(&mut self, line: &str) {
            writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        }
    }

    impl Drop for Node {
        fn drop(&mut self) {
            // It may have ended already.
            let _ = self.child.kill();
            self.child.wait().unwrap();
        }
    }

    #[test]
    fn sixteen_processes_survive_a_death_and_an_arrival() {
        if let Ok(rank) = env::var(CHILD) {
            let Ok(()) = live(Rank::new(rank.parse().unwrap()));
            return;
        }
        let fabric = tempfile::tempdir().unwrap();
        let mut nodes: Vec<Node> = (0..SIZE).map(|rank| Node::start(&fabric, rank)).collect();
        let addresses: Vec<String> = nodes
            .iter_mut()
            .map(|node| node.says("listening "))
            .collect();
        nodes
            .iter_mut()
            .for_each(|node| node.tell(&addresses.join(" ")));
        nodes.iter_mut().for_each(|node| _ = node.says("running"));
        drop(nodes.remove(VICTIM.get() as usize));
        for node in &mut nodes {
            assert_eq!(node.says("lost "), VICTIM.to_string());
        }
        nodes.push(Node::start(&fabric, SIZE));
        nodes.last_mut().unwrap().tell(&addresses.join(" "));
        let sum = (0..=SIZE).sum::<u32>() - VICTIM.get();
        for node in &mut nodes {
            assert_eq!(node.says("sum "), sum.to_string());
            assert!(node.child.wait().unwrap().success());
        }
    }

    /// Sends to the next member and receives from the one before. Without them it gives up.
    fn pass_on(group: &mut Group<u32>, len: usize) -> Result<(), MessageError> {
        let members: Vec<Rank> = group.members().collect();
        let place = members.binary_search(&group.rank()).unwrap();
        let [next, previous] =
            [1, members.len() - 1].map(|on| members[(place + on) % members.len()]);
        let own = pattern(group.rank().get().into(), len);
        let sending = group.start_send(next, 0, own);
        let receiving = group.start_receive(previous, vec![0u8; len]);
        let (received, sent) = (
            group.wait(receiving, PATIENCE),
            group.wait(sending, PATIENCE),
        );
        assert_eq!(received?.1, pattern(previous.get().into(), len));
        Ok(sent.map(drop)?)
    }

    fn live(rank: Rank) -> Outcome {
        mlx5_softnic::install()?;
        let messenger = Messenger::builder(&Device::open_first()?).copy_limit(0);
        let messenger = messenger.peer_timeout(Duration::from_secs(9));
        let listener = crate::setup::listener();
        println!("listening {}", listener.local_addr()?);
        let options = Group::builder_with(messenger)
            .row::<u32>()
            .capacity(32)
            .listener(listener);
        let line = stdin().lines().next().unwrap()?;
        let addresses: Vec<SocketAddr> = line.split(' ').map(|it| it.parse().unwrap()).collect();

        let mut group = if rank == NEWCOMER {
            let members = (0..)
                .map(Rank::new)
                .zip(addresses)
                .filter(|it| it.0 != VICTIM);
            options.join(rank, &members.collect::<Vec<_>>())?
        } else {
            let mut group = options.from_addresses(rank, &addresses)?;
            group.push(&rank.get());
            group.barrier(PATIENCE)?;
            println!("running");
            let lost = survive(&mut group)?;
            println!("lost {lost}");
            assert_eq!(group.admit(PATIENCE)?, Some(NEWCOMER));
            group
        };
        group.push(&rank.get());
        pass_on(&mut group, 20_000)?;
        group.barrier(PATIENCE)?;
        assert_eq!(group.rows().count(), SIZE as usize);
        println!("sum {}", group.rows().map(|row| row.1).sum::<u32>());
        Ok(group.barrier(PATIENCE)?)
    }

    /// Keeps large messages going to and from the victim until it is lost, and then shows that the
    /// others are still there.
    fn survive(group: &mut Group<u32>) -> Outcome<Rank> {
        let mut bytes = vec![0u8; 10_000];
        while group.rank() == VICTIM {
            let asker = group.receive(ANY, &mut bytes[..], PATIENCE)?.peer;
            group.send(asker, 0, &bytes[..], PATIENCE)?;
        }
        let own = pattern(group.rank().get().into(), bytes.len());
        while group.send(VICTIM, 0, &own[..], PATIENCE).is_ok()
            && group.receive(VICTIM, &mut bytes[..], PATIENCE).is_ok()
        {
            assert_eq!(bytes, own);
        }
        let outcome = group.barrier(PATIENCE);
        assert!(
            matches!(outcome, Err(MessageError::Lost { peer: VICTIM, .. })),
            "{outcome:?}"
        );
        let (lost, _) = group.next_lost().unwrap();
        assert!(group.remove_member(lost));
        pass_on(group, 20_000)?;
        Ok(lost)
    }
}
