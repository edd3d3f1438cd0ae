//! The C API of mlx5-direct.

#![allow(unsafe_code)]

/// The version of the API that this header describes.
pub const M5D_API_VERSION: u32 = 1;

/// The version of the API that the library has.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_api_version() -> u32 {
    M5D_API_VERSION
}
