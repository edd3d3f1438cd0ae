//! The C in the manual compiles, and names only what the header has.

use std::fs;

use crate::declarations::HEADER;
use crate::toolchain::{C, Prefix, cleanly, in_crate};

fn page() -> String {
    fs::read_to_string(in_crate("../../docs/c-api.md")).unwrap()
}

/// The blocks make one program, whose `main` is the first of them.
#[test]
fn its_snippets_compile_and_the_first_runs() {
    let page = page();
    let blocks: Vec<&str> = page
        .split("\n```c\n")
        .skip(1)
        .map(|rest| rest.split("\n```").next().unwrap())
        .collect();
    assert!(blocks.len() >= 5);
    let prefix = Prefix::shared();
    let program = prefix.build(
        C,
        &prefix.write("manual.c", &(blocks.join("\n") + "\n")),
        &[],
        "manual",
    );
    assert_eq!(
        cleanly(prefix.on_soft_nic(program, "ib").output()),
        "tick\n"
    );
}

#[test]
fn its_names_are_the_headers() {
    let (page, header) = (page(), fs::read_to_string(&HEADER.path).unwrap());
    let words = page.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let ours =
        words.filter(|word| word.to_lowercase().starts_with("m5d_") && *word != "M5D_UPDATE");
    assert_eq!(
        ours.filter(|word| !header.contains(word))
            .collect::<Vec<&str>>(),
        [""; 0]
    );
}
