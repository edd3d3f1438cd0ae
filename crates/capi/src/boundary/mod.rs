//! What every call has in common: its arguments, its result, and the version of it all.

#[macro_use]
mod arguments;
mod code;
mod failure;
mod growable;
mod handles;
mod version;

pub(crate) use arguments::{array, check_flags, copy_out, narrow, text};
pub(crate) use code::m5d_code;
pub(crate) use failure::{
    Failure, Result, call, count, guard, guard_or, null, pointer, refused, remember,
};
pub(crate) use growable::{Growable, read_options, write_info};
pub(crate) use handles::{address_of, create, handle, lend, release, share, take_back};
