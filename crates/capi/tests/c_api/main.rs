//! The C API as its users meet it: through the header, pkg-config and the built libraries.

mod abi;
mod declarations;
mod examples;
mod header;
mod manual;
mod nulls;
mod programs;
mod stock;
mod toolchain;
