//! Makes doctests of the Rust in the manual. `tests/manual` checks that no page is left out.

macro_rules! pages {
    ($($(#[$condition:meta])* $name:ident: $path:literal,)*) => {$(
        $(#[$condition])*
        #[doc = include_str!($path)]
        mod $name {}
    )*};
}

pages! {
    readme: "../README.md",
    adopting: "../docs/adopting.md",
    ethernet: "../docs/ethernet.md",
    groups: "../docs/groups.md",
    guide: "../docs/guide.md",
    messages: "../docs/messages.md",
    moving_from_verbs: "../docs/moving-from-verbs.md",
    performance: "../docs/performance.md",
    #[cfg(feature = "rdma-cm")]
    rdma_cm: "../docs/rdma-cm.md",
    snapshots: "../docs/snapshots.md",
    testing: "../docs/testing.md",
}
