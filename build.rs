//! Generates the libibverbs and libmlx5 bindings from the system headers.

use std::path::{Path, PathBuf};
use std::{env, panic, process};

const HEADER: &str = "src/sys/bindings.h";
const CM_HEADER: &str = "src/sys/cm.h";

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let wrappers = out.join("inline_functions.c");
    // bindgen panics when it cannot load libclang.
    match panic::catch_unwind(|| generate(&wrappers)) {
        Ok(Ok(bindings)) => bindings
            .write_to_file(out.join("bindings.rs"))
            .expect("OUT_DIR is writable"),
        Ok(Err(cause)) if cause.to_string().contains("rdma_cma.h") => missing(
            "librdmacm for the feature `rdma-cm`",
            "librdmacm-dev",
            "rdma-core-devel",
        ),
        Ok(Err(cause)) => missing(
            &format!("the rdma-core headers ({cause})"),
            "libibverbs-dev",
            "rdma-core-devel",
        ),
        Err(_) => missing("libclang", "libclang-dev", "clang-devel"),
    }
    let compiled = cc::Build::new()
        .file(&wrappers)
        .include(".")
        .warnings(false)
        .try_compile("mlx5_direct_inline_functions");
    if let Err(cause) = compiled {
        missing(&format!("a C compiler ({cause})"), "gcc", "gcc");
    }
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=mlx5");
    if cfg!(feature = "rdma-cm") {
        println!("cargo::rustc-link-lib=rdmacm");
    }
}

fn generate(wrappers: &Path) -> Result<bindgen::Bindings, bindgen::BindgenError> {
    bindgen::builder()
        .header(HEADER)
        .headers(cfg!(feature = "rdma-cm").then_some(CM_HEADER))
        .allowlist_function("rdma_(.*_event_channel|.*_id|.*_cm_event|bind_addr|resolve_.*|listen)")
        .allowlist_function("rdma_(set_option|init_qp_attr|(dis)?connect|accept|reject|establish)")
        .allowlist_var("RDMA_OPTION_.*")
        .allowlist_function("_*ibv_.*")
        .allowlist_function("mlx5dv_(create_cq|create_qp|get_clock_info|init_obj|is_supported)")
        .allowlist_function("mlx5dv_ts_to_ns")
        .allowlist_type("ibv_.*|mlx5dv_.*|ib_uverbs_query_port_flags")
        .allowlist_var("IBV_.*|C_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .layout_tests(false)
        .wrap_static_fns(true)
        .wrap_static_fns_suffix("_for_mlx5_direct")
        .wrap_static_fns_path(wrappers)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
}

fn missing(what: &str, debian: &str, fedora: &str) -> ! {
    eprintln!(
        "mlx5-direct needs {what}.\nInstall `{debian}` (Debian, Ubuntu) or `{fedora}` (Fedora, RHEL)."
    );
    process::exit(1)
}
