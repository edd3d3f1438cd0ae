//! Versions.

use std::ffi::c_char;

/// The version of the API that this header describes. It goes up when something is added. Nothing
/// is changed or taken away while the soname is libmlx5_direct.so.1.
pub const M5D_API_VERSION: u32 = 1;

/// The version of the API that the loaded library has. With M5D_API_VERSION or more, it has all
/// that this header declares.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_api_version() -> u32 {
    M5D_API_VERSION
}

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn m5d_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
