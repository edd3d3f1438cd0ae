//! Where the payloads of a round come from, and go back to, in each of the engine's tiers.

use anyhow::{Context, Result, ensure};
use mlx5_direct::{
    Access, Buffer, BufferPool, Completion, CompletionQueue, FramePayload, Payload, PostError,
    Registration, Sge, Sink, Worker,
};

use super::BATCH;
use super::site::{PATTERN, check_ids};
use crate::ROUND;

/// Bytes in a message.
pub const MESSAGE: usize = 8;

/// Memory for one round of messages.
///
/// The safe tier's posts are the `unsafe` tier's with a narrower payload type, so one loop calls
/// the latter for both.
pub trait Tier: Sized + 'static {
    type Piece: Sink + FramePayload + Payload<Error: Into<PostError>>;

    /// Each piece holds `len` bytes of the pattern.
    fn new(worker: &Worker, len: usize) -> Result<Self>;

    /// A round's pieces, from the one with the id `first`. The memory of each stays valid while `self` lives.
    fn pieces(&mut self, first: usize) -> impl Iterator<Item = Self::Piece>;

    /// Takes the piece of a completion back.
    fn put_back(&mut self, done: Completion);

    fn fill(&mut self, byte: u8);

    /// The last [`MESSAGE`] bytes of each piece.
    fn messages(&self) -> impl Iterator<Item = &[u8]>;

    /// Takes a round's completions, [`BATCH`] to a poll, and adds up their ids. That of a receive
    /// counts with its length.
    #[inline(never)]
    fn poll<const RECEIVES: bool>(&mut self, cq: &CompletionQueue) -> Result<u64> {
        let mut sum: u64 = 0;
        for _ in 0..ROUND / BATCH {
            for done in cq.poll_up_to(BATCH) {
                let done = done?;
                sum += done.id();
                if RECEIVES {
                    sum += done.received_len().unwrap_or(0) as u64;
                }
                self.put_back(done);
            }
        }
        Ok(sum)
    }

    /// Checks what [`poll`](Self::poll) gave for a round of receives, and wipes the messages.
    fn check_received(&mut self, sum: u64) -> Result<()> {
        check_ids(sum, MESSAGE)?;
        let intact = self.messages().filter(|bytes| *bytes == [PATTERN; MESSAGE]);
        ensure!(intact.count() == ROUND, "a message did not arrive");
        self.fill(0);
        Ok(())
    }
}

pub struct Raw {
    /// The first.
    piece: Sge,
    _registration: Registration,
    memory: Vec<u8>,
}

impl Tier for Raw {
    type Piece = Sge;

    fn new(worker: &Worker, len: usize) -> Result<Self> {
        let mut memory: Vec<u8> = vec![PATTERN; ROUND * len];
        let (start, bytes) = (memory.as_mut_ptr(), memory.len());
        // SAFETY: the memory is dropped after its registration, and no peer has access.
        let registration = unsafe { Registration::new(worker, start, bytes, Access::LOCAL_WRITE) }?;
        Ok(Self {
            piece: registration
                .sge(0, len)
                .context("a piece is out of range")?,
            _registration: registration,
            memory,
        })
    }

    #[inline(always)]
    fn pieces(&mut self, first: usize) -> impl Iterator<Item = Sge> {
        let (len, key) = (self.piece.len(), self.piece.key());
        let mut next = self.piece.address().offset(first * len as usize);
        std::iter::repeat_with(move || {
            let piece = Sge::new(next, len, key);
            next = next.offset(len as usize);
            piece
        })
    }

    #[inline(always)]
    fn put_back(&mut self, _: Completion) {}

    fn fill(&mut self, byte: u8) {
        self.memory.fill(byte);
    }

    fn messages(&self) -> impl Iterator<Item = &[u8]> {
        let pieces = self.memory.chunks(self.piece.len() as usize);
        pieces.map(|piece| &piece[piece.len() - MESSAGE..])
    }
}

pub struct Safe {
    /// By id.
    buffers: [Option<Buffer>; ROUND],
}

impl Tier for Safe {
    type Piece = Buffer;

    fn new(worker: &Worker, len: usize) -> Result<Self> {
        let pool = BufferPool::new(worker, ROUND, len)?;
        let bytes: Vec<u8> = vec![PATTERN; len];
        Ok(Self {
            buffers: std::array::from_fn(|_| pool.copy_of(&bytes).ok()),
        })
    }

    #[inline(always)]
    fn pieces(&mut self, first: usize) -> impl Iterator<Item = Buffer> {
        self.buffers[first..]
            .iter_mut()
            .map(|kept| kept.take().expect("it has come back"))
    }

    #[inline(always)]
    fn put_back(&mut self, done: Completion) {
        let kept = &mut self.buffers[done.id() as usize % ROUND];
        // Its place is empty, so there is nothing to drop.
        std::mem::forget(std::mem::replace(kept, done.into_buffer()));
    }

    fn fill(&mut self, byte: u8) {
        self.buffers
            .iter_mut()
            .flatten()
            .for_each(|buffer| buffer.fill(byte));
    }

    fn messages(&self) -> impl Iterator<Item = &[u8]> {
        self.buffers.iter().flatten().map(|buffer| &buffer[..])
    }
}
