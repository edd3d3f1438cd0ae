//! The header is what the source generates, and every compiler takes it.

use std::fs;

use crate::declarations::HEADER;
use crate::toolchain::{STRICT, command, in_crate, is_updating, output_of};

/// Gives the header's path, once it is up to date.
pub fn checked_against_the_source() -> std::path::PathBuf {
    let config = cbindgen::Config::from_file(in_crate("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new()
        .with_config(config)
        .with_src(in_crate("src/lib.rs"))
        .generate();
    let (mut generated, path) = (Vec::new(), in_crate("include/mlx5_direct.h"));
    bindings.unwrap().write(&mut generated);
    if is_updating() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read(&path).unwrap() == generated,
        "include/mlx5_direct.h is out of date; run this test with M5D_UPDATE=1"
    );
    path
}

#[test]
fn it_is_clean_as_c_and_as_cpp_with_or_without_verbs() {
    let compilers: [&[&str]; 4] = [
        &["gcc", "-xc", "-std=c11", "-Wstrict-prototypes"],
        &["clang", "-xc", "-std=c11"],
        &["g++", "-xc++", "-std=c++17", "-Wold-style-cast"],
        &["clang++", "-xc++", "-std=c++17"],
    ];
    for (index, compiler) in compilers.into_iter().enumerate() {
        let mut check = command(compiler);
        // Padding would be bytes that a later version cannot give a meaning.
        check
            .args(STRICT)
            .args(["-Wpadded", "-Wconversion", "-Wshadow", "-fsyntax-only"]);
        check.args(
            ["-include", "infiniband/verbs.h"]
                .iter()
                .take(index % 2 * 2),
        );
        output_of(
            check
                .arg("-I")
                .arg(HEADER.path.parent().unwrap())
                .arg(in_crate("tests/c/header.c")),
        );
    }
}

#[test]
fn everything_in_it_has_a_comment() {
    assert!(HEADER.functions.len() > 50 && HEADER.structs.len() > 10);
    assert_eq!(HEADER.uncommented, [""; 0]);
}
