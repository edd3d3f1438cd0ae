//! The receive ring and the shared list.

use fastrand::Rng;

use super::{Guarded, POISON, data_segment, laid_out, random_pieces, record_of};
use crate::mlx5::{ReceiveRing, SharedRing};
use crate::sys::{C_DATA_KEY, C_INVALID_LKEY, C_SRQ_NEXT};
use crate::work::Sge;

const SLOTS: usize = 8;

/// The list of `pieces` in a WQE with `room` for so many.
fn list(pieces: &[Sge], room: usize) -> Vec<u8> {
    let mut bytes: Vec<u8> = pieces.iter().copied().flat_map(data_segment).collect();
    if pieces.len() < room {
        bytes.extend(laid_out(16, &[(C_DATA_KEY, 4, C_INVALID_LKEY as u64)]));
    }
    bytes
}

#[test]
fn every_list_in_every_slot() {
    let rng = &mut Rng::with_seed(5);
    for room in [1, 2, 4, 32] {
        let stride = 16 * room;
        let [memory, record] = [SLOTS * stride, 4].map(Guarded::new);
        // SAFETY: the memory is as large as is said, and outlives the ring.
        let ring = unsafe { ReceiveRing::new(memory.ring(SLOTS, &record)) };
        assert_eq!(ring.is_narrow(), room == 1);
        for counter in (1 << 16) - SLOTS as u64..(1 << 16) + SLOTS as u64 {
            for count in 0..=room {
                let pieces = random_pieces(rng, count);
                memory.poison();
                // SAFETY: only a narrow ring is written as one, and no device reads it.
                unsafe {
                    match pieces[..] {
                        [piece] if room == 1 && counter >> 16 == 1 => {
                            ring.write_narrow(counter, piece);
                        }
                        _ => ring.write(counter, pieces.iter().copied()),
                    }
                    ring.publish(counter + 1);
                }
                let (mut expected, list) = (vec![POISON; memory.len], list(&pieces, room));
                expected[counter as usize % SLOTS * stride..][..list.len()].copy_from_slice(&list);
                assert_eq!(memory.read(), expected);
                assert_eq!(record.read(), record_of(counter + 1));
            }
        }
    }
}

#[test]
fn a_device_that_follows_the_links_finds_each_shared_receive_in_turn() {
    let rng = &mut Rng::with_seed(6);
    for room in [1, 3, 7] {
        let stride = 16 * (1 + room);
        let [memory, record] = [SLOTS * stride, 4].map(Guarded::new);
        for slot in 0..SLOTS {
            let next = ((slot + 1) % SLOTS) as u64;
            memory.write(slot * stride, &laid_out(16, &[(C_SRQ_NEXT, 2, next)]));
        }
        // SAFETY: the memory is as large as is said, linked in order, and outlives the ring.
        let ring = unsafe { SharedRing::new(memory.ring(SLOTS, &record), (0, SLOTS - 1)) };
        assert_eq!(ring.is_narrow(), room == 1);

        // What the device has taken and not finished, and where it will look next.
        let (mut taken, mut next): (Vec<(usize, Vec<Sge>)>, usize) = (Vec::new(), 0);
        let first = (1 << 16) - 1000;
        for posted in first..first + 2000 {
            while taken.len() == SLOTS - 1 || !taken.is_empty() && rng.u8(..3) == 0 {
                ring.free(taken.swap_remove(rng.usize(..taken.len())).0);
            }
            let count = rng.usize(..=room);
            let pieces = random_pieces(rng, count);
            let (slot, pieces) = match pieces[..] {
                _ if !taken.is_empty() && rng.u8(..8) == 0 => {
                    let (faulted, pieces) = taken.swap_remove(rng.usize(..taken.len()));
                    (ring.rewrite(faulted), pieces)
                }
                // SAFETY: the ring is narrow.
                [piece] if room == 1 && rng.bool() => (unsafe { ring.write_narrow(piece) }, pieces),
                _ => (ring.write(pieces.iter().copied()), pieces),
            };
            // SAFETY: no device reads the ring.
            unsafe { ring.publish(posted) };
            assert_eq!(record.read(), record_of(posted));

            assert_eq!(slot, next);
            assert!(taken.iter().all(|(held, _)| *held != slot));
            taken.push((slot, pieces));
            let bytes = memory.read();
            for (held, pieces) in &taken {
                assert!(bytes[held * stride + 16..].starts_with(&list(pieces, room)));
            }
            let link = bytes[slot * stride + C_SRQ_NEXT..].first_chunk().unwrap();
            next = u16::from_be_bytes(*link).into();
        }
    }
}
