//! The rings on plain memory. No device is needed, so these run under an emulator too.
//!
//! What is expected is laid out byte by byte, at the offsets that the C compiler gives.

mod completion;
mod formats;
mod receive;
mod send;

use fastrand::Rng;
use memmap2::MmapMut;

use super::Extent;
use crate::sys::{C_DATA_ADDRESS, C_DATA_COUNT, C_DATA_KEY};
use crate::work::{Address, LocalKey, Sge};

const POISON: u8 = 0xa5;

/// Poisoned memory that ends at a page which faults. If it is whole pages, it begins at one too.
struct Guarded {
    start: *mut u8,
    len: usize,
    _mapping: MmapMut,
}

impl Guarded {
    fn new(len: usize) -> Self {
        let page = rustix::param::page_size();
        let end = page + len.next_multiple_of(page);
        let mut mapping = MmapMut::map_anon(end + page).unwrap();
        mapping.fill(POISON);
        let first = mapping.as_mut_ptr();
        for guard in [0, end] {
            // SAFETY: a page of the mapping, which is not lent again.
            let code = unsafe { libc::mprotect(first.add(guard).cast(), page, libc::PROT_NONE) };
            assert_eq!(code, 0);
        }
        Self {
            start: first.wrapping_add(end - len),
            len,
            _mapping: mapping,
        }
    }

    /// All of it as a ring of `count` entries.
    fn ring(&self, count: usize, record: &Self) -> Extent {
        Extent {
            start: self.start,
            count,
            stride: self.len / count,
            record: record.start.cast(),
        }
    }

    fn read(&self) -> Vec<u8> {
        // SAFETY: the memory is live, and the borrow ends here.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }.to_vec()
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: inside the memory.
        unsafe {
            self.start
                .add(offset)
                .copy_from(bytes.as_ptr(), bytes.len())
        };
    }

    fn poison(&self) {
        self.write(0, &vec![POISON; self.len]);
    }
}

/// `len` zeros, with each `(offset, width, value)` written in big-endian.
fn laid_out(len: usize, fields: &[(usize, usize, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for &(offset, width, value) in fields {
        bytes[offset..][..width].copy_from_slice(&value.to_be_bytes()[8 - width..]);
    }
    bytes
}

fn data_segment(piece: Sge) -> Vec<u8> {
    let fields = [
        (C_DATA_COUNT, 4, piece.len().into()),
        (C_DATA_KEY, 4, piece.key().get().into()),
        (C_DATA_ADDRESS, 8, piece.address().get()),
    ];
    laid_out(16, &fields)
}

/// A doorbell record: the counter's low 16 bits.
fn record_of(counter: u64) -> Vec<u8> {
    laid_out(4, &[(2, 2, counter)])
}

fn random_pieces(rng: &mut Rng, count: usize) -> Vec<Sge> {
    let piece = |_| {
        let (address, key) = (Address::new(rng.u64(..)), LocalKey::new(rng.u32(..)));
        Sge::new(address, rng.u32(1..1 << 25), key)
    };
    (0..count).map(piece).collect()
}

fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}
