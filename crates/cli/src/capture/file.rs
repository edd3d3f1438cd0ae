//! A pcap file that ends in a whole record, even when a write fails.

use std::fs::File;
use std::io::{self, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use byteorder::LittleEndian;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution};
use pcap_file::{DataLink, Endianness};

use super::tally;
use crate::output;

const RESOLUTION: PcapTsResolution = PcapTsResolution::NanoSecond;
/// Small enough for the receive ring to last through one write.
const WRITE_SIZE: usize = 128 << 10;

pub struct CaptureFile {
    file: File,
    name: String,
    is_regular: bool,
    pending: Vec<u8>,
    /// Where in `pending` each record ends.
    ends: Vec<usize>,
    records_written: u64,
}

impl CaptureFile {
    pub fn create(path: &Path) -> Result<Self> {
        let (name, file) = match path == Path::new("-") {
            true => {
                let copy = io::stdout().as_fd().try_clone_to_owned();
                ("standard output".to_owned(), copy.map(File::from))
            }
            false => (path.display().to_string(), File::create(path)),
        };
        let file = file.with_context(|| format!("creating {name}"))?;
        ensure!(
            !file.is_terminal(),
            "{name} is a terminal; pipe the capture to `tcpdump -r -` to read it"
        );
        let mut created = Self {
            is_regular: file.metadata()?.is_file(),
            file,
            name,
            pending: Vec::new(),
            ends: Vec::new(),
            records_written: 0,
        };
        let header = PcapHeader {
            datalink: DataLink::ETHERNET,
            snaplen: u16::MAX.into(),
            ts_resolution: RESOLUTION,
            endianness: Endianness::Little,
            ..PcapHeader::default()
        };
        header.write_to(&mut created.pending)?;
        created.flush()?;
        Ok(created)
    }

    pub fn push(&mut self, arrival: Duration, frame: &[u8]) -> Result<()> {
        let record = PcapPacket::new(arrival, frame.len() as u32, frame)?;
        let record = record.into_raw_packet(RESOLUTION);
        record.write_to::<_, LittleEndian>(&mut self.pending)?;
        self.ends.push(self.pending.len());
        match self.pending.len() < WRITE_SIZE {
            true => Ok(()),
            false => self.flush(),
        }
    }

    /// Writes the pending records. If that fails, those that did not fit whole are left out.
    pub fn flush(&mut self) -> Result<()> {
        let mut counting = Counting {
            file: &self.file,
            written: 0,
        };
        let (outcome, written) = (counting.write_all(&self.pending), counting.written);
        let whole = self.ends.partition_point(|&end| end <= written);
        let torn = written - self.ends[..whole].last().unwrap_or(&0);
        self.records_written += whole as u64;
        self.pending.clear();
        self.ends.clear();
        if outcome.is_err() && self.is_regular {
            let cut = self.cut_off(torn as u64);
            cut.with_context(|| format!("cutting a torn record off {}", self.name))?;
        }
        outcome.with_context(|| format!("writing {}", self.name))
    }

    fn cut_off(&mut self, bytes: u64) -> io::Result<()> {
        let end = self.file.stream_position()?;
        self.file.set_len(end - bytes)
    }

    /// Says how many frames it holds.
    pub fn close(mut self) -> Result<()> {
        let flushed = self.flush();
        if self.is_regular {
            // A network file system may report a full disk only now.
            let synced = self.file.sync_data();
            synced.with_context(|| format!("writing {}", self.name))?;
        }
        let frames = tally::frames(self.records_written);
        output::note(format_args!("Wrote {frames} to {}", self.name));
        flushed
    }
}

/// Tells how far a `write_all` came.
struct Counting<'a> {
    file: &'a File,
    written: usize,
}

impl Write for Counting<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect(|len| self.written += len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
