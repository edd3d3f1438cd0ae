//! What the header declares, as clang reads it.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::Value;

use crate::toolchain::{command, output_of};

/// A parameter or a field.
pub struct Typed {
    pub name: String,
    pub c_type: String,
}

pub struct Function {
    pub name: String,
    pub c_type: String,
    pub parameters: Vec<Typed>,
}

pub struct Struct {
    pub name: String,
    pub fields: Vec<Typed>,
}

impl Struct {
    pub fn grows(&self) -> bool {
        self.fields[0].name == "size"
    }
}

#[derive(Default)]
pub struct Header {
    pub path: PathBuf,
    /// Those of the library, and not the inline ones.
    pub functions: Vec<Function>,
    pub structs: Vec<Struct>,
    pub constants: Vec<String>,
    pub uncommented: Vec<String>,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn children<'a>(node: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    let all = node["inner"].as_array().into_iter().flatten();
    all.filter(move |child| child["kind"] == kind)
}

fn typed(node: &Value) -> Typed {
    Typed {
        name: text(&node["name"]),
        c_type: text(&node["type"]["qualType"]).replace("struct m5d_", "m5d_"),
    }
}

pub static HEADER: LazyLock<Header> = LazyLock::new(|| {
    let path = crate::header::checked_against_the_source();
    let mut clang = command(&[
        "clang",
        "-fsyntax-only",
        "-fparse-all-comments",
        "-Xclang",
        "-ast-dump=json",
    ]);
    let unit: Value = serde_json::from_str(&output_of(clang.arg(&path))).unwrap();
    let ours = |kind| children(&unit, kind).filter(|node| text(&node["name"]).starts_with("m5d_"));
    let mut header = Header::default();

    for node in ours("FunctionDecl").filter(|node| node["storageClass"] != "static") {
        let Typed { name, c_type } = typed(node);
        let parameters = children(node, "ParmVarDecl").map(typed).collect();
        header.functions.push(Function {
            name,
            c_type,
            parameters,
        });
    }
    for node in ours("RecordDecl").filter(|node| node["completeDefinition"] == true) {
        let fields = children(node, "FieldDecl").map(typed).collect();
        header.structs.push(Struct {
            name: text(&node["name"]),
            fields,
        });
    }
    let variants = || ours("EnumDecl").flat_map(|node| children(node, "EnumConstantDecl"));
    header
        .constants
        .extend(variants().map(|node| text(&node["name"])));
    let source = fs::read_to_string(&path).unwrap();
    let macros = source
        .lines()
        .filter_map(|line| line.strip_prefix("#define M5D_")?.split(' ').next());
    let numbers = macros.filter(|name| *name != "API" && !name.contains('('));
    header
        .constants
        .extend(numbers.map(|name| format!("M5D_{name}")));

    let fields = ours("RecordDecl").flat_map(|node| children(node, "FieldDecl"));
    let all = ours("FunctionDecl")
        .chain(ours("TypedefDecl"))
        .chain(variants())
        .chain(fields);
    let bare = all.filter(|node| children(node, "FullComment").next().is_none());
    header.uncommented = bare.map(|node| text(&node["name"])).collect();
    Header { path, ..header }
});
