//! The `mlx5-direct` command.

mod capture;
mod channel;
mod demo;
mod host;
mod info;
mod output;
mod pace;
mod parse;
mod perf;
mod selftest;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Inspects, measures and checks RDMA devices through mlx5-direct.
#[derive(Parser)]
#[command(name = "mlx5-direct", version, args_override_self = true)]
struct Cli {
    /// An RDMA device such as mlx5_0, or `soft` for the embedded soft NIC [default: the first with
    /// an active port, or `soft` on a host that has none]
    #[arg(short, long, global = true, value_name = "NAME", value_parser = parse::name)]
    device: Option<String>,
    /// Print one JSON object and nothing else on standard output
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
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
    /// Show verified traffic of every kind between two processes
    Demo,
    /// The second process of `perf`
    #[command(hide = true)]
    Peer(perf::PeerArgs),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let device = cli.device.as_deref();
    let outcome = match cli.command {
        Command::Info => info::run(device, cli.json),
        Command::Perf(args) => perf::run(&args, device, cli.json),
        Command::Selftest(args) => selftest::run(&args, device, cli.json),
        Command::Capture(args) => capture::run(&args),
        Command::Demo => demo::run(device, cli.json),
        Command::Peer(args) => return perf::run_as_peer(&args, device),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    output::note(format_args!("error: {error:#}"));
    ExitCode::from(if error.is::<parse::Usage>() { 2 } else { 1 })
}
