//! `completions`, in a real bash.

use crate::harness::{Host, PROGRAM, run};

/// What bash offers at the end of `line`.
fn offers(line: &str) -> Vec<String> {
    const TAB: &str = r#"
        source <("$0" completions bash)
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        function=$(complete -p "$1" | grep -oP -- '-F \K\S+')
        "$function" "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}""#;
    let host = Host::new();
    let mut bash = host.program("bash");
    let finished = run(bash.args(["-c", TAB, PROGRAM]).args(line.split(' ')));
    let words = finished.text().split_whitespace();
    words.map(String::from).collect()
}

#[test]
fn bash_completes_commands_options_and_values() {
    assert_eq!(offers("mlx5-direct pe"), ["perf"]);
    assert_eq!(offers("mlx5-direct perf send --ver"), ["--verify"]);
    assert_eq!(offers("mlx5-direct capture --u"), ["--udp"]);
    assert_eq!(
        offers("mlx5-direct perf send --path "),
        ["direct", "verbs", "both"]
    );
}

#[test]
fn no_shell_is_offered_the_internal_commands() {
    for shell in ["bash", "fish", "zsh"] {
        let finished = Host::new().run(&format!("completions {shell}"));
        assert!(finished.text().contains("gid-index"), "{shell}");
        assert!(!finished.text().contains("list-options"), "{shell}");
    }
}
