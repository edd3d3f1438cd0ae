//! Runs the tests that are written in C, from `tests/c`.

use crate::toolchain::{C, Prefix, cleanly, in_crate};

/// Each run is a link layer and the program's argument, which names a path.
fn run(name: &str, runs: &[(&str, &str)]) {
    let prefix = Prefix::shared();
    let program = prefix.build(C, &in_crate(&format!("tests/c/{name}.c")), &["-g"], name);
    for (link, path) in runs {
        cleanly(prefix.on_soft_nic(&program, link).arg(path).output());
    }
}

macro_rules! programs {
    ($($name:ident: $runs:expr;)*) => {$(
        #[test]
        fn $name() {
            run(stringify!($name), $runs);
        }
    )*};
}

const EITHER_LINK: &[(&str, &str)] = &[("ib", "direct"), ("roce", "verbs")];
const ETHERNET: &[(&str, &str)] = &[("roce", "direct"), ("roce", "verbs")];

programs! {
    posting: EITHER_LINK;
    batches: EITHER_LINK;
    prepared: EITHER_LINK;
    queues: EITHER_LINK;
    datagrams: &[("ib", "direct"), ("roce", "direct"), ("roce", "verbs")];
    ethernet: ETHERNET;
    out_of_range: ETHERNET;
    growing: &[("roce", "direct")];
    release_order: ETHERNET;
    lookalikes: &[("ib", "unadopted"), ("ib", "direct"), ("ib", "verbs")];
    lookalike_transports: &[("roce", "unadopted"), ("roce", "direct"), ("roce", "verbs")];
    adopting: &[("roce", "direct")];
}
