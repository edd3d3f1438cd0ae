//! Reads a pcap or pcapng file one frame at a time.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use pcap_parser::{
    Block, Linktype, PcapBlockOwned, PcapError, create_reader,
    traits::{PcapNGPacketBlock, PcapReaderIterator},
};

use crate::{Error, Link, config::DeviceConfig};

/// Capture tools keep at most 256 KiB of a frame.
const BUFFER: usize = 512 << 10;

/// What is wrong with a capture file that is to be replayed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The system cannot open or read it.
    #[error("it cannot be read: {0}")]
    Unreadable(String),
    /// It starts like neither format.
    #[error("it is neither a pcap nor a pcapng file")]
    NotACapture,
    /// It ends inside a header or a frame.
    #[error("it is truncated after {frames} frames")]
    #[non_exhaustive]
    Truncated {
        /// The whole frames before the end.
        frames: u64,
    },
    /// A record makes no sense.
    #[error("it is corrupt after {frames} frames")]
    #[non_exhaustive]
    Corrupt {
        /// The good frames before that record.
        frames: u64,
    },
    /// It holds something other than Ethernet frames: those of this pcap link type.
    #[error(
        "its link type is {0}, not Ethernet (1): capture on one Ethernet interface, not on `any`"
    )]
    LinkType(i32),
    /// The capture kept only the start of a frame.
    #[error(
        "frame {number} was cut from {length} to {kept} bytes: capture with a larger snap length"
    )]
    #[non_exhaustive]
    PartialFrame {
        /// Frames count from 1.
        number: u64,
        /// Its length on the wire.
        length: usize,
        /// Its length in the file.
        kept: usize,
    },
}

/// How far a replay has come.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplayStatus {
    /// The frames that have entered the port, whether or not a flow took them.
    pub played: u64,
    /// Set once no frame is left: to an error if the file did not end well.
    pub end: Option<Result<(), ReplayError>>,
}

pub(crate) struct Replay {
    pub port: u8,
    pub started: bool,
    pub status: ReplayStatus,
    path: PathBuf,
    prints: bool,
    reader: Box<dyn PcapReaderIterator + Send>,
    links: Vec<Linktype>,
    /// The next to be played. It is read ahead, so that the end is known with the last frame.
    frame: Vec<u8>,
}

impl Replay {
    /// The replay that a device is to have. Fails on any error up to the end of the first frame.
    pub fn of(config: &DeviceConfig) -> Result<Option<Self>, Error> {
        let Some(path) = &config.replay else {
            return Ok(None);
        };
        let mut ports = (1..).zip(&config.ports);
        let Some((port, _)) = ports.find(|(_, port)| port.link == Link::Roce) else {
            let advice = "a replay needs an Ethernet port: set MLX5_SOFTNIC_LINK=roce";
            return Err(Error::Config(advice.into()));
        };
        Self::open(path, port, config.prints_reports).map(Some)
    }

    fn open(path: &Path, port: u8, prints: bool) -> Result<Self, Error> {
        let failure = |cause| Error::Replay {
            path: path.into(),
            cause,
        };
        let file = File::open(path)
            .map_err(|cause| failure(ReplayError::Unreadable(cause.to_string())))?;
        let reader = create_reader(BUFFER, file).map_err(|error| match error {
            PcapError::Eof => failure(ReplayError::NotACapture),
            error => failure(error_of(&error, 0)),
        })?;
        let mut replay = Self {
            port,
            started: false,
            status: ReplayStatus {
                played: 0,
                end: None,
            },
            path: path.into(),
            prints,
            reader,
            links: Vec::new(),
            frame: Vec::new(),
        };
        replay.read_frame().map_err(failure)?;
        Ok(replay)
    }

    pub fn frame(&self) -> Option<&[u8]> {
        self.status.end.is_none().then_some(&self.frame)
    }

    pub fn advance(&mut self) {
        self.status.played += 1;
        if let Err(cause) = self.read_frame() {
            self.status.end = Some(Err(cause.clone()));
            if self.prints {
                let path = self.path.clone();
                crate::error::print(&Error::Replay { path, cause });
            }
        }
    }

    fn read_frame(&mut self) -> Result<(), ReplayError> {
        let frames = self.status.played;
        loop {
            let (size, block) = match self.reader.next() {
                Ok(next) => next,
                Err(PcapError::Eof) => {
                    self.status.end = Some(Ok(()));
                    return Ok(());
                }
                Err(PcapError::Incomplete(_)) => {
                    self.reader
                        .refill()
                        .map_err(|error| error_of(&error, frames))?;
                    continue;
                }
                Err(error) => return Err(error_of(&error, frames)),
            };
            let packet = packet_of(&block, &mut self.links);
            if let Some((interface, length, bytes)) = packet {
                match self.links.get(interface as usize) {
                    None => return Err(ReplayError::Corrupt { frames }),
                    Some(&Linktype::ETHERNET) => {}
                    Some(other) => return Err(ReplayError::LinkType(other.0)),
                }
                if bytes.len() < length as usize {
                    return Err(ReplayError::PartialFrame {
                        number: frames + 1,
                        length: length as usize,
                        kept: bytes.len(),
                    });
                }
                bytes.clone_into(&mut self.frame);
            }
            let found = packet.is_some();
            self.reader.consume_noshift(size);
            if found {
                return Ok(());
            }
        }
    }
}

/// The interface, the length on the wire and the bytes of a frame. Other blocks update `links`.
fn packet_of<'a>(
    block: &'a PcapBlockOwned<'_>,
    links: &mut Vec<Linktype>,
) -> Option<(u32, u32, &'a [u8])> {
    match block {
        PcapBlockOwned::Legacy(packet) => return Some((0, packet.origlen, packet.data)),
        PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
            return Some((packet.if_id, packet.origlen, packet.packet_data()));
        }
        PcapBlockOwned::NG(Block::SimplePacket(packet)) => {
            return Some((0, packet.origlen, packet.packet_data()));
        }
        PcapBlockOwned::LegacyHeader(header) => links.push(header.network),
        PcapBlockOwned::NG(Block::InterfaceDescription(interface)) => {
            links.push(interface.linktype)
        }
        PcapBlockOwned::NG(Block::SectionHeader(_)) => links.clear(),
        PcapBlockOwned::NG(_) => {}
    }
    None
}

fn error_of(error: &PcapError<&[u8]>, frames: u64) -> ReplayError {
    match error {
        PcapError::HeaderNotRecognized => ReplayError::NotACapture,
        PcapError::UnexpectedEof | PcapError::Incomplete(_) => ReplayError::Truncated { frames },
        PcapError::ReadError => ReplayError::Unreadable("reading from it failed".into()),
        _ => ReplayError::Corrupt { frames },
    }
}
