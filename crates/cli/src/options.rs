//! Every command, option and value, one to a line, so that a break always removes a line.

use std::iter;

use clap::{Arg, Command};

pub fn list(mut program: Command) -> Vec<String> {
    program.build();
    let mut lines: Vec<String> = Vec::new();
    let commands = program.get_subcommands();
    for command in iter::once(&program).chain(commands.filter(|it| it.get_name() != "help")) {
        let name = command.get_bin_name().unwrap_or(command.get_name());
        let arguments = || command.get_arguments().filter(|it| !it.is_hide_set());
        let required = arguments().filter(|argument| argument.is_required_set());
        let usage = iter::once(name.to_owned()).chain(required.map(label));
        lines.push(usage.collect::<Vec<_>>().join(" "));
        let aliases = command.get_all_aliases();
        lines.extend(aliases.map(|alias| format!("{name}: also {alias}")));
        for argument in arguments() {
            let subject = format!("{name} {}", label(argument));
            let facts = facts(command, argument).into_iter();
            lines.extend(facts.map(|fact| format!("{subject}: {fact}")));
        }
    }
    lines
}

fn label(argument: &Arg) -> String {
    match argument.get_long() {
        Some(long) => format!("--{long}"),
        None => format!("ARGUMENT{}", argument.get_index().unwrap_or_default()),
    }
}

fn facts(command: &Command, argument: &Arg) -> Vec<String> {
    let count = argument.get_num_args().unwrap_or_default();
    let mut facts: Vec<String> = Vec::new();
    facts.extend((count.min_values() == 0).then(|| "stands alone".to_owned()));
    facts.extend(count.takes_values().then(|| "takes a value".to_owned()));

    let shorts = argument.get_short().into_iter();
    let shorts = shorts.chain(argument.get_all_short_aliases().unwrap_or_default());
    facts.extend(shorts.map(|short| format!("also -{short}")));
    let aliases = argument.get_all_aliases().unwrap_or_default();
    facts.extend(aliases.iter().map(|alias| format!("also --{alias}")));

    if count.takes_values() {
        for value in argument.get_possible_values() {
            let spellings = value.get_name_and_aliases();
            facts.extend(spellings.map(|spelling| format!("takes {spelling}")));
        }
        let defaults = argument.get_default_values().iter();
        facts.extend(defaults.map(|default| format!("default {}", default.display())));
    }
    // A new conflict is a break, so it changes a line instead of adding one.
    for other in command.get_arg_conflicts_with(argument) {
        facts[0] += &format!(", not with {}", label(other));
    }
    facts
}
