//! Generates bindings of its own, so that the reference shares nothing with the engine.

use std::env;
use std::path::PathBuf;

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let wrappers = out.join("inline_functions.c");
    bindgen::builder()
        .header("src/bindings.h")
        .allowlist_function("_*ibv_.*")
        .allowlist_function("mlx5dv_(create_qp|init_obj|qp_ex_from_ibv_qp_ex|set_ctrl_seg)")
        .allowlist_function("mlx5dv_wr_(raw_wqe|set_dc_addr)")
        .allowlist_type("ibv_.*|mlx5dv_.*")
        .allowlist_var("IBV_.*|MLX5_OPCODE_.*|MLX5_WQE_CTRL_.*|MLX5_EXTENDED_UD_AV")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_static_fns(true)
        .wrap_static_fns_suffix("_for_mlx5_reference")
        .wrap_static_fns_path(&wrappers)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .expect("the rdma-core headers (libibverbs-dev) are installed")
        .write_to_file(out.join("bindings.rs"))
        .expect("OUT_DIR is writable");
    cc::Build::new()
        .file(&wrappers)
        .include(".")
        .warnings(false)
        .compile("mlx5_reference_inline_functions");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=mlx5");
}
