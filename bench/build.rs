//! Compiles the libmlx5 peer, which is in C so that it is measured as its users call it.

fn main() {
    println!("cargo::rerun-if-changed=c");
    cc::Build::new()
        .files(["c/verbs.c", "c/frames.c"])
        .opt_level(3)
        .compile("verbs_peer");
    println!("cargo::rustc-link-lib=ibverbs");
}
