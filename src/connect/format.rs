//! The tag that begins every byte form, and the words in which a wrong one is refused.

use std::fmt;

use zerocopy::FromBytes;

use crate::{Error, ErrorKind, Result};

/// The first four bytes of every format: three letters that name it, and its version.
#[derive(Clone, Copy)]
pub struct Format {
    pub name: &'static str,
    pub tag: [u8; 4],
}

impl Format {
    pub fn garbled(self, why: impl fmt::Display) -> Error {
        let message = format!(
            "the peer's bytes are not {} of mlx5-direct: {why}",
            self.name
        );
        Error::new(ErrorKind::PeerGarbled, message)
    }

    /// Looks only at the tag, so it can judge the start of what is still arriving.
    pub fn check(self, bytes: &[u8]) -> Result<()> {
        let [letters @ .., ours] = self.tag;
        match bytes.strip_prefix(&letters).and_then(<[u8]>::first) {
            Some(&theirs) if theirs == ours => Ok(()),
            Some(theirs) => Err(self.garbled(format_args!(
                "they have version {theirs}, and this library reads version {ours}"
            ))),
            None => {
                let start = bytes[..bytes.len().min(8)].escape_ascii();
                Err(self.garbled(format_args!("they begin \"{start}\"")))
            }
        }
    }

    pub fn read<T: FromBytes>(self, bytes: &[u8]) -> Result<T> {
        self.check(bytes)?;
        T::read_from_bytes(bytes).map_err(|_| {
            self.garbled(format_args!(
                "there are {}, not {}",
                bytes.len(),
                size_of::<T>()
            ))
        })
    }
}
