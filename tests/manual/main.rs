//! The manual: its links, its code blocks, and the errors that it quotes. The Rust in it runs as
//! doctests, through `src/manual.rs`.

mod page;
mod quotes;
mod structure;
