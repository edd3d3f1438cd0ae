//! The `mlx5-direct` command.

mod capture;
mod channel;
mod completions;
mod demo;
mod host;
mod info;
mod options;
mod output;
mod pace;
mod parse;
mod perf;
mod selftest;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

const AFTER_OWN_OPTIONS: usize = 100;

/// Inspects, measures and checks RDMA devices through mlx5-direct.
#[derive(Parser)]
#[command(name = "mlx5-direct", version, args_override_self = true)]
struct Cli<C: Subcommand> {
    /// An RDMA device such as mlx5_0, or `soft` for the embedded soft NIC [default: the first with
    /// an active port, or `soft` on a host that has none]
    #[arg(short, long, global = true, value_name = "NAME", value_parser = parse::name)]
    #[arg(display_order = AFTER_OWN_OPTIONS)]
    device: Option<String>,
    /// Print one JSON object and nothing else on standard output
    #[arg(long, global = true, display_order = AFTER_OWN_OPTIONS)]
    json: bool,
    #[command(subcommand)]
    command: C,
}

#[derive(Subcommand)]
enum Command {
    /// Show devices, ports, GIDs, limits, and anything that would stop a run
    Info,
    /// Measure latency, bandwidth and message rate between two processes
    Perf(Box<perf::Args>),
    /// Check every operation over loopback, through the engine and through libmlx5
    Selftest(selftest::Args),
    /// Receive UDP groups past the kernel, and write their frames to a pcap file
    Capture(capture::Args),
    /// Show each operation, with every byte verified, between two processes
    Demo,
    /// Print the script that completes this command in a shell
    Completions(completions::Args),
}

// Apart from `Command`, since completion scripts would offer a command that is only hidden.
#[derive(Subcommand)]
enum WithInternal {
    #[command(flatten)]
    Public(Command),
    /// The second process of `perf`
    #[command(hide = true)]
    Peer(perf::PeerArgs),
    /// The lines that scripts/api records
    #[command(hide = true)]
    ListOptions,
}

fn main() -> ExitCode {
    let cli = Cli::<WithInternal>::parse();
    let (device, json) = (cli.device.as_deref(), cli.json);
    let public = Cli::<Command>::command;
    let outcome = match cli.command {
        WithInternal::Public(command) => match command {
            Command::Info => info::run(device, json),
            Command::Perf(args) => perf::run(&args, device, json),
            Command::Selftest(args) => selftest::run(&args, device, json),
            Command::Capture(args) => capture::run(&args),
            Command::Demo => demo::run(device, json),
            Command::Completions(args) => completions::run(&args, public(), json),
        },
        WithInternal::Peer(args) => return perf::run_as_peer(&args, device),
        WithInternal::ListOptions => output::print(options::list(public()).join("\n")),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    output::note(format_args!("error: {error:#}"));
    ExitCode::from(if error.is::<parse::Usage>() { 2 } else { 1 })
}
