//! The random requests of one round, with a model of the peer's memory.

use fastrand::Rng;
use mlx5_direct::transport::{Datagram, Paired};
use mlx5_direct::{
    Batch, BufferList, BufferPool, Destination, Operation, PostError, QueuePair, RemoteAddress,
    Request, transport::Reliable,
};

use crate::ledger::{Expected, message};

pub const LONGEST: usize = 3000;
pub const INLINE: usize = 120;
/// A counter, and then bytes.
pub const REGION: usize = 8 + 2 * LONGEST;

pub type Posted = Result<Expected, PostError>;

/// Mostly short, and now and then of several packets.
fn length(random: &mut Rng) -> usize {
    match random.u8(..16) {
        0 => random.usize(8..=LONGEST),
        _ => random.usize(8..=INLINE),
    }
}

/// Adds the message numbered `*sent` to `batch`, in one of its forms.
pub fn send<T: Paired>(
    batch: &mut Batch<'_, T>,
    pool: &BufferPool,
    random: &mut Rng,
    sent: &mut u64,
    id: u64,
) -> Posted {
    let bytes = message(*sent, length(random));
    let (head, tail) = bytes.split_at(random.usize(..bytes.len()));
    let copy = |bytes: &[u8]| pool.copy_of(bytes).unwrap();
    let expected = match random.u8(..5) {
        0 if bytes.len() <= INLINE => batch
            .post(Request::send(&bytes).id(id))
            .map(|()| Expected::Silence)?,
        1 if bytes.len() <= INLINE => batch
            .send(&[head, tail], id)
            .map(|()| Expected::Done(Operation::Send))?,
        2 => {
            batch.send(BufferList::from_iter([copy(head), copy(tail)]), id)?;
            Expected::Done(Operation::Send)
        }
        3 => {
            batch.send(copy(&bytes).freeze(), id)?;
            Expected::Done(Operation::Send)
        }
        _ => {
            batch.post(Request::send(copy(&bytes)).immediate(1).id(id))?;
            Expected::Bytes(Operation::Send, bytes)
        }
    };
    *sent += 1;
    Ok(expected)
}

pub fn send_prepared(qp: &mut QueuePair, random: &mut Rng, sent: &mut u64, id: u64) -> Posted {
    let mut prepared = Request::send(&[0; 60]).id(id).prepare();
    prepared.payload_mut().copy_from_slice(&message(*sent, 60));
    match random.bool() {
        true => qp.fire(&prepared)?,
        false => qp.trigger()?.fire(&prepared)?,
    }
    *sent += 1;
    Ok(Expected::Silence)
}

pub fn send_datagram(
    qp: &mut QueuePair<Datagram>,
    to: &Destination,
    pool: &BufferPool,
    random: &mut Rng,
    sent: &mut u64,
    id: u64,
) -> Posted {
    let bytes = message(*sent, length(random).min(qp.max_message()));
    let expected = if bytes.len() <= INLINE && random.bool() {
        qp.post(Request::send(&bytes).id(id).to(to))?;
        Expected::Silence
    } else {
        qp.send_to(pool.copy_of(&bytes).unwrap(), to, id)?;
        Expected::Bytes(Operation::Send, bytes)
    };
    *sent += 1;
    Ok(expected)
}

/// The peer's region, which only this party changes during a round.
pub struct PeerMemory {
    pub start: RemoteAddress,
    counter: u64,
    bytes: Vec<u8>,
}

impl PeerMemory {
    pub fn zeroed(start: RemoteAddress) -> Self {
        Self {
            start,
            counter: 0,
            bytes: vec![0; REGION],
        }
    }

    /// Adds a write, read or atomic to `batch`. Writes are fenced, so that no earlier read sees them.
    pub fn access(
        &mut self,
        batch: &mut Batch<'_, Reliable>,
        pool: &BufferPool,
        random: &mut Rng,
        id: u64,
    ) -> Posted {
        let len = length(random);
        let offset = random.usize(8..=REGION - len);
        let (place, old) = (self.start.offset(offset), self.counter);
        let modelled = &mut self.bytes[offset..][..len];
        match random.u8(..6) {
            0 | 1 => {
                batch.read(pool.take_len(len).unwrap(), place, id)?;
                Ok(Expected::Bytes(Operation::Read, modelled.to_vec()))
            }
            2 => {
                let addend = random.u64(..);
                batch.fetch_add(pool.take().unwrap(), self.start, addend, id)?;
                self.counter = old.wrapping_add(addend);
                Ok(Expected::Bytes(
                    Operation::FetchAdd,
                    old.to_ne_bytes().into(),
                ))
            }
            3 => {
                let guess = old ^ random.u64(..2);
                batch.compare_swap(pool.take().unwrap(), self.start, guess, id, id)?;
                self.counter = if guess == old { id } else { old };
                Ok(Expected::Bytes(
                    Operation::CompareSwap,
                    old.to_ne_bytes().into(),
                ))
            }
            form => {
                let bytes = message(id, len);
                let expected = if form == 4 && len <= INLINE {
                    batch.post(Request::write(&bytes, place).fence().id(id))?;
                    Expected::Silence
                } else {
                    batch.post(
                        Request::write(pool.copy_of(&bytes).unwrap(), place)
                            .fence()
                            .id(id),
                    )?;
                    Expected::Bytes(Operation::Write, bytes.clone())
                };
                modelled.copy_from_slice(&bytes);
                Ok(expected)
            }
        }
    }
}
