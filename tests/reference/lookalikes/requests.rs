//! Seeded work requests, some of which verbs refuses.

use super::*;
use reference::{Action, Capacity, Target};

/// Longer than any message, with a datagram's header.
const RECEIVE_BYTES: u32 = 900;
/// Frames begin in this many places, where a MAC address is written that no port has.
const FRAME_STARTS: u64 = 8;

pub struct Request {
    pub verbs: ibv_send_wr,
    pub pieces: Vec<ibv_sge>,
}

pub struct Round {
    /// More than the queue has room for.
    pub receives: Vec<reference::Receive>,
    pub calls: Vec<Vec<Request>>,
}

pub fn address_frames(memory: &mut [u8]) {
    (0..FRAME_STARTS as usize).for_each(|start| memory[64 * start] = 2);
}

fn piece(rig: &Rig, len: u32, rng: &mut Rng) -> ibv_sge {
    ibv_sge {
        addr: rig.memory.as_ptr() as u64 + rng.u64(..=MEMORY_BYTES as u64 - u64::from(len)),
        length: len,
        lkey: rig.region.local_key(),
    }
}

impl Round {
    pub fn new(rig: &Rig, capacity: Capacity, rng: &mut Rng) -> Self {
        let receives = (0..70).map(|_| receive(rig, rng)).collect();
        let mut calls: Vec<Vec<Request>> = Vec::new();
        for _ in 0..rng.usize(1..6) {
            let count = if rng.bool() { 1 } else { rng.usize(..12) };
            calls.push((0..count).map(|_| request(rig, capacity, rng)).collect());
        }
        if matches!(rig.setup.kind, Kind::Rc | Kind::Uc) && rng.u8(..4) == 0 {
            // First in the round, where there is room for both.
            calls.insert(0, window_changes(rig, rng));
        }
        // Only the very last, since libmlx5 leaves bytes of a refused request in the ring.
        if let Some(last) = calls.last_mut().and_then(|call| call.last_mut()) {
            spoil(last, rig, capacity, rng);
        }
        Self { receives, calls }
    }
}

fn receive(rig: &Rig, rng: &mut Rng) -> reference::Receive {
    // libmlx5 would give a shared queue's empty piece 2 GiB.
    let lens =
        (1..rng.u32(1..=rig.setup.scatter)).map(|_| rng.u32(u32::from(rig.setup.is_shared)..40));
    let lens: Vec<u32> = lens.chain([RECEIVE_BYTES]).collect();
    reference::Receive {
        id: rng.u64(..),
        pieces: lens.into_iter().map(|len| piece(rig, len, rng)).collect(),
    }
}

fn build(
    rig: &Rig,
    action: Action<'_>,
    flags: u32,
    pieces: Vec<ibv_sge>,
    rng: &mut Rng,
) -> Request {
    let remote = (
        rig.memory.as_ptr() as u64 + 8 * rng.u64(100..1000),
        rig.region.remote_key(),
    );
    let send = reference::Send {
        id: rng.u64(..),
        action,
        flags,
        pieces,
        remote,
    };
    // Each side puts in its own queue's number.
    let target = match rig.setup.kind {
        Kind::Ud => Target::Datagram(&rig.handle, 0, QKEY),
        _ => Target::Peer,
    };
    Request {
        verbs: send.work_request(target),
        pieces: send.pieces,
    }
}

fn request(rig: &Rig, capacity: Capacity, rng: &mut Rng) -> Request {
    let actions = [
        Action::Send,
        Action::SendImmediate(rng.u32(..)),
        Action::Write,
        Action::WriteImmediate(rng.u32(..)),
        Action::Read,
        Action::FetchAdd(rng.u64(..)),
        Action::CompareSwap {
            expected: rng.u64(..),
            new: rng.u64(..),
        },
    ];
    let carried = match rig.setup.kind {
        Kind::Ethernet => 1,
        Kind::Ud => 2,
        Kind::Uc => 4,
        _ => actions.len(),
    };
    let (choice, mut flags) = (rng.usize(..carried), rng.u32(..8));
    let is_inline = choice < 4 && rng.bool();
    let count = if choice > 4 || rng.bool() {
        1
    } else {
        rng.u32(..=3)
    };
    let longest = if is_inline {
        capacity.max_inline_data / count.max(1)
    } else {
        200
    };
    let lens = (0..count).map(|_| match choice {
        5.. => 8,
        _ if rng.bool() => rng.u32(..=longest.min(34)),
        _ => rng.u32(..=longest),
    });
    let lens: Vec<u32> = lens.collect();
    let mut pieces: Vec<ibv_sge> = lens.into_iter().map(|len| piece(rig, len, rng)).collect();
    if is_inline {
        flags |= IBV_SEND_INLINE;
    }
    if rig.setup.kind == Kind::Ethernet {
        // The 18 bytes that go into the WQE, perhaps in two pieces.
        let (start, split) = (
            rig.memory.as_ptr() as u64 + 64 * rng.u64(..FRAME_STARTS),
            rng.u32(1..=18),
        );
        let header = [(start, split), (start + u64::from(split), 18 - split)];
        let header = header.into_iter().filter(|(_, length)| *length > 0);
        pieces.truncate(1);
        pieces.splice(
            ..0,
            header.map(|(addr, length)| ibv_sge {
                addr,
                length,
                lkey: rig.region.local_key(),
            }),
        );
        flags |= IBV_SEND_IP_CSUM * u32::from(rng.bool());
    }
    build(rig, actions[choice], flags, pieces, rng)
}

fn window_changes(rig: &Rig, rng: &mut Rng) -> Vec<Request> {
    let (window, address) = (&rig.window, rig.memory.as_ptr() as u64 + rng.u64(..100));
    let bind = Action::Bind {
        window,
        address,
        len: rng.u64(1..1000),
        access: IBV_ACCESS_REMOTE_READ,
    };
    let [bind, mut invalidate] = [bind, Action::Invalidate(window)]
        .map(|action| build(rig, action, rng.u32(..4), Vec::new(), rng));
    // SAFETY: it is a bind.
    invalidate.verbs.__bindgen_anon_1.invalidate_rkey =
        unsafe { bind.verbs.__bindgen_anon_2.bind_mw.rkey };
    vec![bind, invalidate]
}

fn spoil(request: &mut Request, rig: &Rig, capacity: Capacity, rng: &mut Rng) {
    let is_plain = request.verbs.opcode == IBV_WR_SEND;
    match rng.u8(..8) {
        0 if is_plain => request.verbs.opcode = 200,
        1 if is_plain => {
            request.pieces = vec![piece(rig, 20, rng); capacity.max_send_sge as usize + 1]
        }
        2 if is_plain => {
            let header = if rig.setup.kind == Kind::Ethernet {
                18
            } else {
                0
            };
            request.verbs.send_flags |= IBV_SEND_INLINE;
            request.pieces = vec![piece(rig, capacity.max_inline_data + header + 1, rng)];
        }
        3 if rig.setup.kind == Kind::Ethernet => request.pieces = vec![piece(rig, 17, rng)],
        _ => {}
    }
}
