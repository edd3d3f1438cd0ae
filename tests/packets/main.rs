//! Raw Ethernet through the public API, on both paths of the soft NIC.

/// Declares a test of each listed `fn(Rig)` for each path.
macro_rules! on_both_paths {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn direct() {
                crate::support::run(mlx5_direct::Path::Direct, super::$name);
            }

            #[test]
            fn verbs() {
                crate::support::run(mlx5_direct::Path::Verbs, super::$name);
            }
        }
    )*};
}

mod opening;
mod parsing;
mod receiving;
mod routing;
mod sending;
mod steering;
mod support;
