//! Gives the shared library its soname, and binds the few structs of verbs that it reads.

use std::env;
use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmlx5_direct.so.1");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("cargo sets OUT_DIR")?);
    bindgen::builder()
        .header_contents("verbs_structs.h", "#include <infiniband/verbs.h>")
        .allowlist_function("ibv_get_cq_event")
        .allowlist_type("ibv_(qp|cq|srq|mr|event_type)")
        .prepend_enum_name(false)
        .derive_debug(false)
        .generate_comments(false)
        .layout_tests(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()?
        .write_to_file(out.join("verbs.rs"))?;
    Ok(())
}
