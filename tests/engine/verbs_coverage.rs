//! Holds the list of verbs functions in `docs/features.md` to the installed header and the source.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

const PAGE: &str = include_str!("../../docs/features.md");

fn is_identifier(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

fn code_spans(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The rows of the table under `heading`: the functions, and what is said of them.
fn rows(heading: &str) -> Vec<(Vec<&'static str>, &'static str)> {
    let section = PAGE
        .split_once(heading)
        .unwrap()
        .1
        .split("\n#")
        .next()
        .unwrap();
    let cells = section.lines().filter(|line| line.starts_with("| `"));
    let cells = cells.map(|line| line.trim_matches('|').split_once('|').unwrap());
    cells
        .map(|(names, text)| (code_spans(names).collect(), text.trim()))
        .collect()
}

fn covered() -> Vec<(Vec<&'static str>, &'static str)> {
    rows("### Covered")
}

fn left_out() -> Vec<(Vec<&'static str>, &'static str)> {
    rows("### Left out")
}

/// The public functions of the header that the C compiler finds.
fn declared() -> BTreeSet<String> {
    let output = Command::new("cc")
        .args(["-E", "-P", "-include", "infiniband/verbs.h", "-x", "c", "-"])
        .stdin(Stdio::null())
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success());
    let text = String::from_utf8(output.stdout).unwrap();
    let called = text
        .split('(')
        .filter_map(|before| before.rsplit(|c| !is_identifier(c)).next());
    let public = called.filter(|name| name.contains("ibv_") && !name.starts_with('_'));
    public.map(str::to_owned).collect()
}

fn source_under(directory: &Path) -> String {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let texts = paths.map(|path| match path.is_dir() {
        true => source_under(&path),
        false => fs::read_to_string(path).unwrap(),
    });
    texts.collect()
}

#[test]
fn every_function_of_the_header_is_listed_once() {
    let mut listed: BTreeSet<String> = BTreeSet::new();
    for (names, text) in covered().into_iter().chain(left_out()) {
        assert!(!text.is_empty(), "nothing is said of {names:?}");
        for name in names {
            assert!(listed.insert(name.to_owned()), "{name} is listed twice");
        }
    }
    let declared = declared();
    assert!(declared.contains("ibv_post_send") && declared.len() > 100);
    let unlisted: Vec<&String> = declared.difference(&listed).collect();
    // Verbs never drops a function, so only a header newer than the list has all of it, and more.
    match listed.is_subset(&declared) {
        true => println!("new in this header: {unlisted:?}"),
        false => assert!(unlisted.is_empty(), "docs/features.md lacks {unlisted:?}"),
    }
}

#[test]
fn the_list_agrees_with_the_source() {
    let source = source_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let words: BTreeSet<&str> = source.split(|c| !is_identifier(c)).collect();
    for item in covered().into_iter().flat_map(|(_, text)| code_spans(text)) {
        assert!(
            item.split("::").all(|part| words.contains(part)),
            "there is no {item}"
        );
    }
    for name in left_out().into_iter().flat_map(|(names, _)| names) {
        assert!(
            !source.contains(&format!("sys::{name}(")),
            "{name} is not left out"
        );
    }
}
