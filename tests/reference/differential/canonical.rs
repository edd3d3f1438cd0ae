//! Rewrites one side's numbers, keys and addresses as what they name, and blanks what is left out.

use std::ops::Range;

use super::script::{Piece, Transport};
use super::shape::route_segments;

pub const FLAGS: usize = 11;
pub const COMPLETION_BIT: u8 = 0x08;

const NOP: u8 = 0x00;
const SEND_INVALIDATE: u8 = 0x01;
const UMR: u8 = 0x25;
const INLINE: u32 = 1 << 31;
const END_OF_LIST: [u8; 8] = [0, 0, 0, 0, 0, 0, 1, 0];

const REQUESTER: u32 = 0xaa_aaaa;
const RESPONDER: u32 = 0xbb_bbbb;
const XRC_QUEUE: u32 = 0xcc_cccc;
const ARENA: u32 = 0xa0a0_a0a0;
const WINDOWED: u32 = 0xb0b0_b0b0;
const WINDOW: u32 = 0xc0c0_0000;

/// What a side's objects are called on the device.
#[derive(Default)]
pub struct Names {
    pub requester: u32,
    pub responder: u32,
    pub xrc_queue: u32,
    pub arena: Area,
    pub windowed: Area,
    /// The key that each window began with.
    pub windows: Vec<u32>,
    /// The engine's buffers of this round by address, and the piece that each stands in for.
    pub buffers: Vec<(u64, Piece)>,
    pub pool_key: Option<u32>,
}

#[derive(Clone, Copy, Default)]
pub struct Area {
    pub start: u64,
    pub len: usize,
    /// Where the engine does not tell, the first that the device is given, which the device checks.
    pub key: Option<u32>,
}

impl Area {
    pub fn of(memory: *mut [u8], key: Option<u32>) -> Self {
        Self {
            start: memory.expose_provenance() as u64,
            len: memory.len(),
            key,
        }
    }

    pub fn address(self, offset: usize) -> u64 {
        self.start + offset as u64
    }

    /// # Safety
    /// Neither the device nor another reference uses `range` while the result lives.
    pub unsafe fn bytes<'a>(self, range: Range<usize>) -> &'a mut [u8] {
        assert!(range.end <= self.len);
        let start = std::ptr::with_exposed_provenance_mut(self.address(range.start) as usize);
        // SAFETY: inside the area, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(start, range.len()) }
    }

    /// One past the end counts, since a fault starts there.
    fn offset(self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.start);
        (offset <= self.len as u64).then_some(offset)
    }
}

fn get(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[8 - bytes.len()..].copy_from_slice(bytes);
    u64::from_be_bytes(word)
}

fn put(bytes: &mut [u8], value: u64) {
    bytes.copy_from_slice(&value.to_be_bytes()[8 - bytes.len()..]);
}

fn rename(bytes: &mut [u8], name: impl FnOnce(u32) -> u32) {
    put(bytes, name(get(bytes) as u32).into());
}

impl Names {
    pub fn qp(&self, number: u32) -> u32 {
        match number {
            _ if number == self.requester => REQUESTER,
            _ if number == self.responder => RESPONDER,
            _ => number,
        }
    }

    /// Which window it is, and in the low byte how often its key has changed.
    pub fn window_key(&self, key: u32) -> u32 {
        let index = self.windows.iter().position(|first| first >> 8 == key >> 8);
        index.map_or(key, |index| {
            WINDOW | (index as u32) << 8 | key.wrapping_sub(self.windows[index]) & 0xff
        })
    }

    /// A segment that names memory, with its address and key at the given offsets.
    fn memory(&mut self, segment: &mut [u8], address_at: usize, key_at: usize) {
        let address = get(&segment[address_at..][..8]);
        let key = get(&segment[key_at..][..4]) as u32;
        let buffer = self.buffers.iter().find(|buffer| buffer.0 == address);
        let (offset, own_key, name) = if let Some((_, piece)) = buffer {
            (piece.offset as u64, &mut self.pool_key, ARENA)
        } else if let Some(offset) = self.arena.offset(address) {
            (offset, &mut self.arena.key, ARENA)
        } else {
            return;
        };
        put(&mut segment[address_at..][..8], offset);
        if *own_key.get_or_insert(key) == key {
            put(&mut segment[key_at..][..4], name.into());
        }
    }

    pub fn send_wqe(&mut self, wqe: &mut [u8], transport: Transport) {
        let opcode = wqe[3];
        rename(&mut wqe[4..7], |number| self.qp(number));
        wqe[FLAGS] &= !COMPLETION_BIT;
        match opcode {
            NOP if transport != Transport::Dc => return,
            UMR => return self.window_change(wqe),
            SEND_INVALIDATE => rename(&mut wqe[12..16], |key| self.window_key(key)),
            _ => {}
        }
        let (route, mut rest) = wqe[16..].split_at_mut(16 * route_segments(transport));
        match transport {
            Transport::Rc | Transport::Uc => {}
            Transport::Ud | Transport::Dc => rename(&mut route[9..12], |number| self.qp(number)),
            Transport::Xrc if get(&route[..4]) == self.xrc_queue.into() => {
                put(&mut route[..4], XRC_QUEUE.into());
            }
            Transport::Xrc => {}
        }
        let operands = match opcode {
            0x08 | 0x09 | 0x10 => 1,
            0x11 | 0x12 => 2,
            _ => 0,
        };
        if operands > 0 {
            self.memory(rest, 0, 8);
            rest = &mut rest[16 * operands..];
        }
        match rest.get(..4).map(|count| get(count) as u32) {
            Some(count) if count & INLINE != 0 => rest[4 + (count & !INLINE) as usize..].fill(0),
            _ => rest
                .chunks_mut(16)
                .for_each(|segment| self.memory(segment, 8, 4)),
        }
    }

    fn window_change(&mut self, wqe: &mut [u8]) {
        const SETS_QP: u64 = 1 << 14;
        let (key, binds) = (get(&wqe[12..16]) as u32, wqe.len() > 128);
        put(&mut wqe[12..16], self.window_key(key).into());
        rename(&mut wqe[68..71], |number| self.qp(number));
        // The invalidation of a window of type 2 has a zero there, and no new key.
        if binds || get(&wqe[24..32]) & SETS_QP == 0 {
            wqe[71] = self.window_key(key & !0xff | u32::from(wqe[71])) as u8;
        }
        if binds {
            for address in [80..88, 136..144] {
                let offset = get(&wqe[address.clone()]).wrapping_sub(self.windowed.start);
                put(&mut wqe[address], offset);
            }
            rename(&mut wqe[132..136], |key| {
                match *self.windowed.key.get_or_insert(key) == key {
                    true => WINDOWED,
                    false => key,
                }
            });
        }
    }

    pub fn receive_wqe(&mut self, wqe: &mut [u8], shared: bool) {
        if shared {
            wqe[2..4].fill(0);
        }
        let mut ended = false;
        for segment in wqe.chunks_mut(16).skip(shared.into()) {
            match ended {
                true => segment.fill(0),
                false if segment[..8] == END_OF_LIST => ended = true,
                false => self.memory(segment, 8, 4),
            }
        }
    }
}
