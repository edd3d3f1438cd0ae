//! Compiles the selftest's probes.

const PROBES: &str = "src/selftest/probes.c";

fn main() {
    cc::Build::new().file(PROBES).compile("mlx5_direct_probes");
    println!("cargo::rerun-if-changed={PROBES}");
    println!("cargo::rustc-link-lib=ibverbs");
    println!("cargo::rustc-link-lib=mlx5");
}
