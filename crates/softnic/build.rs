//! Generates the uverbs command structures from the kernel's own headers.

use std::{env, panic, path::PathBuf, process};

const HEADERS: &str = "
#include <rdma/ib_user_verbs.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let generate = || {
        bindgen::builder()
            .header_contents("uverbs.h", HEADERS)
            .allowlist_file(".*/rdma/.*")
            .prepend_enum_name(false)
            .derive_default(true)
            .generate_comments(false)
            .layout_tests(false)
            .generate()
    };
    // bindgen panics when it finds no libclang.
    let bindings = match panic::catch_unwind(generate) {
        Ok(Ok(bindings)) => bindings,
        Ok(Err(error)) => fail(&format!(
            "cannot read the kernel's RDMA headers ({error}): \
             install linux-libc-dev (Debian, Ubuntu) or kernel-headers (Fedora, RHEL)"
        )),
        Err(_) => fail(
            "cannot load libclang: install libclang-dev (Debian, Ubuntu) or clang-devel (Fedora, RHEL)",
        ),
    };
    let directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Err(error) = bindings.write_to_file(directory.join("uverbs.rs")) {
        fail(&format!("cannot write the bindings: {error}"));
    }
}

fn fail(message: &str) -> ! {
    eprintln!("mlx5-softnic: {message}");
    process::exit(1)
}
