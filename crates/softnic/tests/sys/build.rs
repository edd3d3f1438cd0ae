//! Generates the bindings, and compiles the functions that the headers define inline.

use std::{env, path::PathBuf};

fn main() {
    println!("cargo::rerun-if-changed=bindings.h");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let wrappers = out.join("inline_functions.c");
    bindgen::builder()
        .header("bindings.h")
        .allowlist_function("_*ibv_.*|mlx5dv_(init_obj|open_device|create_qp|create_cq)")
        .allowlist_type("ibv_.*|mlx5dv_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_static_fns(true)
        .wrap_static_fns_suffix("_for_softnic_tests")
        .wrap_static_fns_path(&wrappers)
        .generate()
        .expect("the rdma-core headers are installed (libibverbs-dev)")
        .write_to_file(out.join("bindings.rs"))
        .expect("OUT_DIR is writable");
    cc::Build::new()
        .file(&wrappers)
        .include(".")
        .warnings(false)
        .compile("softnic_test_inline_functions");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=mlx5");
}
