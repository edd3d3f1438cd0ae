//! A thin layer over libibverbs that checks nothing, so that tests can break any rule.
//!
//! Objects are bare pointers. They last until they are destroyed or their [`Host`] is dropped, and
//! a test must not use them after that: this is what every `unsafe` block here relies on.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod frames;
mod host;
mod pair;
pub mod process;
mod queues;
mod ring;

use std::io;

pub use frames::*;
pub use host::*;
pub use mlx5_softnic_test_sys::*;
pub use pair::*;
pub use queues::*;
pub use ring::*;
pub use rustix::io::Errno;

fn made<T>(pointer: *mut T) -> Result<*mut T, Errno> {
    if pointer.is_null() {
        return Err(Errno::from_io_error(&io::Error::last_os_error()).expect("errno is set"));
    }
    Ok(pointer)
}

fn done(code: i32) -> Result<(), Errno> {
    match code {
        0 => Ok(()),
        code => Err(Errno::from_raw_os_error(code)),
    }
}
