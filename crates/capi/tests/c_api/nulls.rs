//! Passes null for each pointer of each function in turn. The calls are made from the header, so a new
//! function is covered by itself.

use crate::declarations::{Function, HEADER, Typed};
use crate::toolchain::{C, Prefix, cleanly, in_crate};

/// The parameters whose comments allow null, as `function parameter` or just `parameter`.
const OPTIONAL: [&str; 8] = [
    "options",
    "each",
    "m5d_qp_reset context",
    "m5d_device_open name",
    "m5d_device_adopt pd",
    "m5d_cq_adopt worker",
    "m5d_qp_adopt worker",
    "bad_wr",
];

fn is_optional(function: &Function, parameter: &Typed) -> bool {
    let qualified = format!("{} {}", function.name, parameter.name);
    OPTIONAL.contains(&&*parameter.name) || OPTIONAL.contains(&&*qualified)
}

/// A value that gets past every check before that for null. `tests/c/fixtures.h` has the names.
fn valid(function: &Function, parameter: &Typed) -> String {
    let bare = parameter
        .c_type
        .trim_start_matches("const ")
        .trim_end_matches([' ', '*']);
    let declared = HEADER.structs.iter().find(|item| item.name == bare);
    match (parameter.c_type.matches('*').count(), declared) {
        (0, None) => "1".to_owned(),
        (0, Some(_)) => format!("some_{}", &bare[4..]),
        _ if is_optional(function, parameter) => "NULL".to_owned(),
        (1, Some(item)) if item.grows() => format!("&({bare}){{.size = sizeof({bare})}}"),
        (1, Some(_)) => format!("&some_{}", &bare[4..]),
        (1, None) if bare.starts_with("m5d_") => format!("the_{}", &bare[4..]),
        (1, None) if bare.starts_with("struct ibv_") => format!("the_{}", &bare[7..]),
        _ if parameter.c_type == "const char *" => "\"127.0.0.1:1\"".to_owned(),
        _ => "(void *)scratch".to_owned(),
    }
}

fn refusal(function: &Function) -> &'static str {
    match &*function.name {
        "m5d_ibv_poll_cq" => "-EINVAL",
        "m5d_ibv_get_cq_event" => "-1",
        name if name.starts_with("m5d_ibv_") => "EINVAL",
        _ if function.c_type.starts_with("int ") => "M5D_E_NULL",
        _ => "NULL",
    }
}

#[test]
fn every_null_argument_is_refused_by_name() {
    let mut calls: Vec<String> = Vec::new();
    for function in &HEADER.functions {
        let pointers = function
            .parameters
            .iter()
            .filter(|parameter| parameter.c_type.contains('*'));
        for null in pointers.filter(|parameter| !is_optional(function, parameter)) {
            let argument = |other: &Typed| {
                if other.name == null.name {
                    "NULL".to_owned()
                } else {
                    valid(function, other)
                }
            };
            let arguments: Vec<String> = function.parameters.iter().map(argument).collect();
            let (call, code) = (
                format!("{}({})", function.name, arguments.join(", ")),
                refusal(function),
            );
            calls.push(format!(
                "REFUSED({code}, \"`{}` is null\", {call});",
                null.name
            ));
        }
    }
    assert!(calls.len() > 150, "{}", calls.len());
    let fixtures = in_crate("tests/c/fixtures.h");
    let source = format!(
        "#include {fixtures:?}\nint main(void) {{\nmake_fixtures();\n{}\nrelease_fixtures();\n}}\n",
        calls.join("\n")
    );
    let prefix = Prefix::shared();
    let program = prefix.build(C, &prefix.write("nulls.c", &source), &[], "nulls");
    cleanly(prefix.on_soft_nic(program, "roce").output());
}
