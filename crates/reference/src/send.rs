//! Posting to a send queue, through either of the interfaces that verbs has for it.

use std::ptr;

use crate::object::check;
use crate::sys::*;
use crate::{AddressHandle, QueuePair, Window};

/// What a request does. Numbers are in host order.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Action<'a> {
    Send,
    SendImmediate(u32),
    SendInvalidate(u32),
    Write,
    WriteImmediate(u32),
    Read,
    FetchAdd(u64),
    CompareSwap {
        expected: u64,
        new: u64,
    },
    /// Verbs has none: it is a raw WQE, from `mlx5dv_set_ctrl_seg` and on DC the address handle.
    Nop,
    /// With `IBV_ACCESS_*` flags. A bind is alone in its call.
    Bind {
        window: &'a Window,
        address: u64,
        len: u64,
        access: u32,
    },
    /// For a window of type 1 this is a bind of no bytes, and so alone in its call.
    Invalidate(&'a Window),
}

/// Where a request goes.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// The peer of the connection.
    Peer,
    /// A queue pair's number and Q_Key.
    Datagram(&'a AddressHandle, u32, u32),
    /// The number of a receive queue.
    Xrc(u32),
    /// A target's number and key.
    Dc(&'a AddressHandle, u32, u64),
}

/// A send-queue request.
pub struct Send<'a> {
    /// What its completion carries.
    pub id: u64,
    /// What it does.
    pub action: Action<'a>,
    /// `IBV_SEND_*` flags.
    pub flags: u32,
    /// Its gather or scatter list, or with `IBV_SEND_INLINE` the parts to copy.
    pub pieces: Vec<ibv_sge>,
    /// The address and key at the peer, for the actions that have them.
    pub remote: (u64, u32),
}

/// The two ways to post, which libmlx5 encodes with separate code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interface {
    /// `ibv_post_send`, which knows neither DC nor a NOP.
    PostSend,
    /// `ibv_wr_*`.
    Builder,
}

impl Send<'_> {
    fn binding(&self) -> ibv_mw_bind_info {
        match self.action {
            Action::Bind {
                window,
                address,
                len,
                access,
            } => ibv_mw_bind_info {
                mr: window.region,
                addr: address,
                length: len,
                mw_access_flags: access,
            },
            _ => ibv_mw_bind_info::default(),
        }
    }

    /// As `ibv_post_send` takes it. It points into `self`.
    pub fn work_request(&self, target: Target<'_>) -> ibv_send_wr {
        let mut request = ibv_send_wr {
            wr_id: self.id,
            send_flags: self.flags,
            sg_list: self.pieces.as_ptr().cast_mut(),
            num_sge: self.pieces.len() as i32,
            ..Default::default()
        };
        request.opcode = match self.action {
            Action::Send => IBV_WR_SEND,
            Action::SendImmediate(_) => IBV_WR_SEND_WITH_IMM,
            Action::SendInvalidate(_) => IBV_WR_SEND_WITH_INV,
            Action::Write => IBV_WR_RDMA_WRITE,
            Action::WriteImmediate(_) => IBV_WR_RDMA_WRITE_WITH_IMM,
            Action::Read => IBV_WR_RDMA_READ,
            Action::FetchAdd(_) => IBV_WR_ATOMIC_FETCH_AND_ADD,
            Action::CompareSwap { .. } => IBV_WR_ATOMIC_CMP_AND_SWP,
            Action::Bind { .. } => IBV_WR_BIND_MW,
            Action::Invalidate(_) => IBV_WR_LOCAL_INV,
            Action::Nop => panic!("ibv_post_send has no NOP"),
        };
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = self.remote;
        let mut atomic = |compare_add, swap| {
            (request.wr.atomic.remote_addr, request.wr.atomic.rkey) = self.remote;
            (request.wr.atomic.compare_add, request.wr.atomic.swap) = (compare_add, swap);
        };
        match self.action {
            Action::FetchAdd(addend) => atomic(addend, 0),
            Action::CompareSwap { expected, new } => atomic(expected, new),
            Action::SendImmediate(value) | Action::WriteImmediate(value) => {
                request.__bindgen_anon_1.imm_data = value.to_be();
            }
            Action::SendInvalidate(key) => request.__bindgen_anon_1.invalidate_rkey = key,
            Action::Invalidate(window) => request.__bindgen_anon_1.invalidate_rkey = window.key(),
            Action::Bind { window, .. } => {
                request.__bindgen_anon_2.bind_mw.mw = window.object.raw;
                request.__bindgen_anon_2.bind_mw.rkey = next_key(window);
                request.__bindgen_anon_2.bind_mw.bind_info = self.binding();
            }
            _ => {}
        }
        match target {
            Target::Peer => {}
            Target::Datagram(handle, qp, qkey) => {
                request.wr.ud.ah = handle.0.raw;
                (request.wr.ud.remote_qpn, request.wr.ud.remote_qkey) = (qp, qkey);
            }
            Target::Xrc(queue) => request.qp_type.xrc.remote_srqn = queue,
            Target::Dc(..) => panic!("ibv_post_send has no DC"),
        }
        request
    }

    /// # Safety
    /// `qp` is between `ibv_wr_start` and `ibv_wr_complete`, and the pieces are valid.
    unsafe fn build(&self, qp: *mut ibv_qp_ex, target: Target<'_>) {
        let (address, key) = self.remote;
        // SAFETY: passed on from the caller.
        unsafe {
            ((*qp).wr_id, (*qp).wr_flags) = (self.id, self.flags);
            match self.action {
                Action::Send => ibv_wr_send(qp),
                Action::SendImmediate(value) => ibv_wr_send_imm(qp, value.to_be()),
                Action::SendInvalidate(key) => ibv_wr_send_inv(qp, key),
                Action::Write => ibv_wr_rdma_write(qp, key, address),
                Action::WriteImmediate(value) => {
                    ibv_wr_rdma_write_imm(qp, key, address, value.to_be());
                }
                Action::Read => ibv_wr_rdma_read(qp, key, address),
                Action::FetchAdd(addend) => ibv_wr_atomic_fetch_add(qp, key, address, addend),
                Action::CompareSwap { expected, new } => {
                    ibv_wr_atomic_cmp_swp(qp, key, address, expected, new);
                }
                Action::Nop => return self.build_nop(qp, target),
                Action::Bind { window, .. } => {
                    let binding = self.binding();
                    return ibv_wr_bind_mw(qp, window.object.raw, next_key(window), &binding);
                }
                Action::Invalidate(window) => return ibv_wr_local_inv(qp, window.key()),
            }
            match target {
                Target::Peer => {}
                Target::Datagram(handle, peer, qkey) => {
                    ibv_wr_set_ud_addr(qp, handle.0.raw, peer, qkey);
                }
                Target::Xrc(queue) => ibv_wr_set_xrc_srqn(qp, queue),
                Target::Dc(handle, peer, key) => {
                    mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), handle.0.raw, peer, key);
                }
            }
            if self.flags & IBV_SEND_INLINE == 0 {
                return ibv_wr_set_sge_list(qp, self.pieces.len(), self.pieces.as_ptr());
            }
            let parts = self.pieces.iter().map(|piece| ibv_data_buf {
                addr: piece.addr as _,
                length: piece.length as usize,
            });
            let parts: Vec<ibv_data_buf> = parts.collect();
            ibv_wr_set_inline_data_list(qp, parts.len(), parts.as_ptr());
        }
    }

    /// # Safety
    /// As for [`build`](Self::build).
    unsafe fn build_nop(&self, qp: *mut ibv_qp_ex, target: Target<'_>) {
        let bits = [
            (IBV_SEND_SIGNALED, MLX5_WQE_CTRL_CQ_UPDATE),
            (IBV_SEND_SOLICITED, MLX5_WQE_CTRL_SOLICITED),
            (IBV_SEND_FENCE, MLX5_WQE_CTRL_FENCE),
        ];
        let wanted = bits.iter().filter(|(flag, _)| self.flags & flag != 0);
        let flags: u32 = wanted.map(|(_, bit)| bit).sum();
        let mut wqe = [0u64; 8];
        let (control, nop) = (wqe.as_mut_ptr(), MLX5_OPCODE_NOP as u8);
        // SAFETY: a control segment and a vector are 64 bytes, and the caller vouches for the rest.
        unsafe {
            let mut segments = 1;
            if let Target::Dc(handle, peer, key) = target {
                let mut vector = handle.vector();
                vector.key.dc_key = key.to_be();
                vector.dqp_dct = (peer | MLX5_EXTENDED_UD_AV).to_be();
                control.add(2).cast::<mlx5_wqe_av>().write(vector);
                segments = 4;
            }
            let (control, number) = (control.cast(), (*qp).qp_base.qp_num);
            mlx5dv_set_ctrl_seg(control, 0, nop, 0, number, flags as u8, segments, 0, 0);
            mlx5dv_wr_raw_wqe(mlx5dv_qp_ex_from_ibv_qp_ex(qp), control.cast());
        }
    }
}

fn next_key(window: &Window) -> u32 {
    // SAFETY: it is arithmetic only.
    unsafe { ibv_inc_rkey(window.key()) }
}

impl QueuePair {
    /// Posts `requests` under one doorbell.
    ///
    /// # Safety
    /// The memory that they name is valid, and nothing else uses it until they finish.
    pub unsafe fn send(&self, requests: &[Send<'_>], target: Target<'_>, interface: Interface) {
        let (qp, first) = (self.object.raw, &requests[0]);
        // SAFETY: the queue pair and the windows are live, and the caller vouches for the memory.
        unsafe {
            match (first.action, interface) {
                (Action::Bind { window, .. } | Action::Invalidate(window), _)
                    if window.is_type_1() =>
                {
                    let mut bind = ibv_mw_bind {
                        wr_id: first.id,
                        send_flags: first.flags,
                        bind_info: first.binding(),
                    };
                    return check(ibv_bind_mw(qp, window.object.raw, &mut bind));
                }
                (_, Interface::PostSend) => {
                    let chain = requests.iter().map(|request| request.work_request(target));
                    let mut chain: Vec<ibv_send_wr> = chain.collect();
                    let mut next = ptr::null_mut();
                    for request in chain.iter_mut().rev() {
                        request.next = next;
                        next = request;
                    }
                    check(ibv_post_send(qp, next, &mut ptr::null_mut()));
                }
                (_, Interface::Builder) => {
                    let qp = ibv_qp_to_qp_ex(qp);
                    ibv_wr_start(qp);
                    for request in requests {
                        request.build(qp, target);
                    }
                    check(ibv_wr_complete(qp));
                }
            }
            // Verbs leaves it to the caller to note the new key of a window of type 2.
            if let Action::Bind { window, .. } = first.action {
                (*window.object.raw).rkey = next_key(window);
            }
        }
    }
}
