//! A QP's rings, record and register, and a CQ's ring, for tests that write and read them by hand.

use std::ptr;

use super::*;

pub const BLOCK: usize = 64;

pub struct SendRing {
    layout: mlx5dv_qp,
    qpn: u32,
}

impl SendRing {
    pub fn of(qp: Qp) -> Self {
        let (mut layout, mut objects) = (mlx5dv_qp::default(), mlx5dv_obj::default());
        (objects.qp.in_, objects.qp.out) = (qp.0, &mut layout);
        done(unsafe { mlx5dv_init_obj(&mut objects, MLX5DV_OBJ_QP.into()) }).unwrap();
        Self {
            layout,
            qpn: qp.number(),
        }
    }

    pub fn blocks(&self) -> u16 {
        self.layout.sq.wqe_cnt as u16
    }

    pub fn register(&self) -> usize {
        self.layout.bf.reg.addr()
    }

    /// A signalled WQE with these units after its control segment.
    pub fn wqe(&self, index: u16, opcode: u8, body: &[[u8; 16]]) -> Vec<u8> {
        let words = [
            u32::from(index) << 8 | u32::from(opcode),
            self.qpn << 8 | (1 + body.len() as u32),
            0x08,
            0,
        ];
        [
            words.map(u32::to_be_bytes).as_flattened(),
            body.as_flattened(),
        ]
        .concat()
    }

    pub fn write(&self, index: u16, wqe: &[u8]) {
        for (block, counter) in wqe.chunks(BLOCK).zip(usize::from(index)..) {
            let offset = counter % usize::from(self.blocks()) * BLOCK;
            let slot = unsafe { self.layout.sq.buf.cast::<u8>().add(offset) };
            unsafe { ptr::copy(block.as_ptr(), slot, block.len()) };
        }
    }

    pub fn set_send_record(&self, counter: u16) {
        unsafe { self.layout.dbrec.add(1).write(u32::from(counter).to_be()) };
    }

    pub fn set_receive_record(&self, counter: u16) {
        unsafe { self.layout.dbrec.write(u32::from(counter).to_be()) };
    }

    /// Fills the receive slot with this counter.
    pub fn write_receive(&self, index: u16, unit: [u8; 16]) {
        let queue = &self.layout.rq;
        let offset = (u32::from(index) % queue.wqe_cnt * queue.stride) as usize;
        unsafe { queue.buf.byte_add(offset).cast::<[u8; 16]>().write(unit) };
    }

    /// Eight bytes are a plain doorbell, and more are a BlueFlame copy.
    pub fn write_register(&self, half: usize, bytes: &[u8]) {
        let size = self.layout.bf.size as usize;
        assert!(half < 2 && bytes.len() <= size.max(8));
        let register = unsafe { self.layout.bf.reg.cast::<u8>().add(half * size) };
        unsafe { ptr::copy(bytes.as_ptr(), register, bytes.len()) };
    }

    /// Posts a WQE by the rules.
    pub fn post(&self, index: u16, wqe: &[u8]) {
        self.write(index, wqe);
        self.set_send_record(index.wrapping_add(wqe.len().div_ceil(BLOCK) as u16));
        self.write_register(usize::from(index % 2), &wqe[..8]);
    }
}

pub fn data_segment(segment: ibv_sge) -> [u8; 16] {
    let bits = u128::from(segment.length) << 96 | u128::from(segment.lkey) << 64;
    (bits | u128::from(segment.addr)).to_be_bytes()
}

pub fn remote_segment(segment: ibv_sge) -> [u8; 16] {
    (u128::from(segment.addr) << 64 | u128::from(segment.lkey) << 32).to_be_bytes()
}

pub struct CompletionRing {
    layout: mlx5dv_cq,
    consumed: u32,
}

impl CompletionRing {
    pub fn of(cq: Cq) -> Self {
        let (mut layout, mut objects) = (mlx5dv_cq::default(), mlx5dv_obj::default());
        (objects.cq.in_, objects.cq.out) = (cq.0, &mut layout);
        done(unsafe { mlx5dv_init_obj(&mut objects, MLX5DV_OBJ_CQ.into()) }).unwrap();
        Self {
            layout,
            consumed: 0,
        }
    }

    /// Takes the new entries, and leaves the consumer index in the record as it is.
    pub fn peek(&mut self) -> Vec<[u8; 64]> {
        let (slots, size) = (self.layout.cqe_cnt, self.layout.cqe_size);
        let next = || {
            let offset = ((self.consumed % slots + 1) * size - 64) as usize;
            let entry = unsafe { self.layout.buf.byte_add(offset).cast::<[u8; 64]>().read() };
            let ours =
                entry[63] >> 4 != 15 && u32::from(entry[63] & 1) == self.consumed / slots % 2;
            self.consumed += u32::from(ours);
            ours.then_some(entry)
        };
        std::iter::from_fn(next).collect()
    }

    pub fn take(&mut self) -> Vec<[u8; 64]> {
        let entries = self.peek();
        unsafe { self.layout.dbrec.write(self.consumed.to_be()) };
        entries
    }

    /// Takes the new entries, and gives each one's syndrome, or zero for a success.
    pub fn syndromes(&mut self) -> Vec<u8> {
        let syndrome = |entry: &[u8; 64]| if entry[63] >> 4 >= 13 { entry[55] } else { 0 };
        self.take().iter().map(syndrome).collect()
    }
}
