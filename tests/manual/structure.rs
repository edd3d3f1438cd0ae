//! No link is dead, no page is out of reach, and no Rust goes uncompiled.

use crate::page::{Page, root};

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn every_link_and_anchor_leads_somewhere() {
    let mut faults = Vec::new();
    for page in Page::all() {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.path.clone(),
                _ => page.path.with_file_name(file),
            };
            let is_live = root().join(&target).exists()
                && (anchor.is_empty() || Page::read(target).anchors.iter().any(|it| it == anchor));
            if !is_live {
                faults.push(format!("{}: {link} is dead", page.path.display()));
            }
        }
    }
    assert_none(&faults);
}

#[test]
fn the_readme_lists_every_page() {
    let pages = Page::all();
    let paths = pages[1..].iter().map(|it| it.path.display().to_string());
    let missing: Vec<_> = paths.filter(|it| !pages[0].links.contains(it)).collect();
    assert_none(&missing);
}

#[test]
fn every_rust_block_is_a_doctest_and_is_shown_whole() {
    let doctests = include_str!("../../src/manual.rs");
    let (mut faults, mut count) = (Vec::new(), 0);
    for page in Page::all() {
        let path = page.path.display();
        for (language, code) in &page.blocks {
            let is_hidden = |line: &str| line.split_whitespace().next() == Some("#");
            let fault = match language.as_str() {
                "" => "names no language",
                other if !other.starts_with("rust") && other != "rs" => continue,
                "rust" | "rust,no_run" if code.lines().any(is_hidden) => "hides lines",
                "rust" | "rust,no_run" if doctests.contains(&format!("\"../{path}\"")) => {
                    count += 1;
                    continue;
                }
                "rust" | "rust,no_run" => "is on a page that src/manual.rs does not list",
                _ => "must be `rust` or `rust,no_run`",
            };
            let start = code.lines().next().unwrap_or_default();
            faults.push(format!("{path}: the block that begins {start:?} {fault}"));
        }
    }
    assert_none(&faults);
    assert!(count > 0);
}
