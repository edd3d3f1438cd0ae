//! `mlx5-direct completions`.

use anyhow::{Result, ensure};
use clap::Command;
use clap_complete::aot::{self, generate};

use crate::output;
use crate::parse::Usage;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(mlx5-direct completions bash)")]
pub struct Args {
    /// The shell to write it for
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    Bash,
    Fish,
    Zsh,
}

pub fn run(args: &Args, mut command: Command, json: bool) -> Result<()> {
    let no_json = "completions has no --json: it prints a shell script";
    ensure!(!json, Usage(no_json.into()));
    // clap_complete 4.6 writes bash that finds no subcommand if the program's name has a hyphen.
    const STAND_IN: &str = "mlx5_direct";
    let name = command.get_name().to_owned();
    let script = match args.shell {
        Shell::Bash => script(aot::Shell::Bash, &mut command, STAND_IN)?
            .replace(&format!(" {STAND_IN}\n"), &format!(" {name}\n")),
        Shell::Fish => script(aot::Shell::Fish, &mut command, &name)?,
        Shell::Zsh => script(aot::Shell::Zsh, &mut command, &name)?,
    };
    output::print(script.trim_end())
}

fn script(shell: aot::Shell, command: &mut Command, name: &str) -> Result<String> {
    // `generate` panics if a write fails, so it is not given standard output.
    let mut script: Vec<u8> = Vec::new();
    generate(shell, command, name, &mut script);
    Ok(String::from_utf8(script)?)
}
