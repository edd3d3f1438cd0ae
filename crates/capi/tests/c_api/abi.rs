//! Holds the library to `abi.txt`: each line of that is a promise to programs that are already built.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::declarations::HEADER;
use crate::toolchain::{BUILT, C, Prefix, command, in_crate, is_updating, output_of};

/// Sizes, offsets and values come from the compiler.
fn measured_lines() -> String {
    let mut body = String::new();
    for name in HEADER
        .constants
        .iter()
        .filter(|name| *name != "M5D_API_VERSION")
    {
        body += &format!("printf(\"constant {name} = %lld\\n\", (long long){name});\n");
    }
    body += "printf(\"constant M5D_IMMEDIATE(1) = %lld\\n\", (long long)M5D_IMMEDIATE(1));\n";
    for item in &HEADER.structs {
        let name = &item.name;
        if !item.grows() {
            body += &format!("printf(\"struct {name}: %zu bytes\\n\", sizeof({name}));\n");
        }
        for field in &item.fields {
            let (field, c_type) = (&field.name, &field.c_type);
            // A later version may give these a name and a meaning.
            if !field.starts_with("reserved") {
                body += &format!(
                    "printf(\"field {name}.{field}: {c_type} at %zu\\n\", offsetof({name}, {field}));\n"
                );
            }
        }
    }
    let prefix = Prefix::shared();
    let source =
        format!("#include <stdio.h>\n#include <mlx5_direct.h>\nint main(void) {{\n{body}}}\n");
    let program = prefix.build(C, &prefix.write("abi.c", &source), &[], "abi");
    output_of(Command::new(program).env("LD_LIBRARY_PATH", prefix.path("lib")))
}

fn present_lines() -> BTreeSet<String> {
    let dynamic = output_of(command(&["objdump", "-p"]).arg(BUILT.join("libmlx5_direct.so")));
    let soname = dynamic
        .lines()
        .find_map(|line| line.trim().strip_prefix("SONAME"));
    let functions = HEADER
        .functions
        .iter()
        .map(|function| format!("function {}: {}", function.name, function.c_type));
    let measured = measured_lines();
    functions
        .chain(measured.lines().map(str::to_owned))
        .chain([format!("soname {}", soname.unwrap().trim())])
        .collect()
}

#[test]
fn nothing_recorded_has_changed_and_everything_is_recorded() {
    let (path, present) = (in_crate("abi.txt"), present_lines());
    let text = fs::read_to_string(&path).unwrap();
    let (preamble, recorded): (Vec<&str>, Vec<&str>) =
        text.lines().partition(|line| line.starts_with('#'));
    let broken: Vec<&&str> = recorded
        .iter()
        .filter(|line| !present.contains(**line))
        .collect();
    assert!(
        broken.is_empty(),
        "this breaks programs that rely on {broken:#?}"
    );

    let added: Vec<&String> = present
        .iter()
        .filter(|line| !recorded.contains(&line.as_str()))
        .collect();
    if is_updating() {
        let lines: Vec<&str> = preamble
            .into_iter()
            .chain(present.iter().map(String::as_str))
            .collect();
        return fs::write(path, lines.join("\n") + "\n").unwrap();
    }
    assert!(
        added.is_empty(),
        "raise M5D_API_VERSION, and run this test with M5D_UPDATE=1 to record {added:#?}"
    );
}

#[test]
fn the_shared_library_exports_just_what_the_header_declares() {
    let mut list = command(&["nm", "--dynamic", "--defined-only", "--format=just-symbols"]);
    let exported = output_of(list.arg(BUILT.join("libmlx5_direct.so")));
    let declared: BTreeSet<&str> = HEADER
        .functions
        .iter()
        .map(|function| &*function.name)
        .collect();
    assert_eq!(exported.lines().collect::<BTreeSet<&str>>(), declared);
}
