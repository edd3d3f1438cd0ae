//! Sends through `ibv_post_send`.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use super::{posted, verbs_piece};
use crate::error::{Error, Result};
use crate::sys;
use crate::verbs::{AddressHandle, Qp, Window};
use crate::work::{
    Contents, Data, Flags, Opcode, PostError, QKey, QpNumber, Shape, SrqNumber, WindowChange,
    WindowKind, Work,
};

type PostSend = unsafe extern "C" fn(
    *mut sys::ibv_qp,
    *mut sys::ibv_send_wr,
    *mut *mut sys::ibv_send_wr,
) -> c_int;

/// Where a request goes, beyond what its queue pair knows.
#[derive(Clone, Copy)]
pub enum Aim<'a> {
    Connected,
    Datagram(&'a Arc<AddressHandle>, QpNumber, QKey),
    Xrc(SrqNumber),
}

/// Requests that wait for their doorbell. The vectors may move, so pointers are filled in last.
#[derive(Default)]
struct Chain {
    /// Only the fields that go with the opcode are written.
    requests: Vec<MaybeUninit<sys::ibv_send_wr>>,
    pieces: Vec<sys::ibv_sge>,
    /// Inline data is copied here, so that the caller's is free when the call returns.
    bytes: Vec<u8>,
}

pub struct Sender {
    qp: *mut sys::ibv_qp,
    post_send: PostSend,
    has_chain: Cell<bool>,
    chain: RefCell<Chain>,
    /// Some providers read the address handle after the post, so each slot keeps its last one.
    handles: Box<[Cell<Option<Arc<AddressHandle>>>]>,
}

impl Sender {
    /// `handle_slots` is the number of requests that can be under way, a power of two, if they
    /// are datagrams, and otherwise zero.
    ///
    /// # Safety
    /// `qp` outlives every call on the result.
    pub unsafe fn new(qp: &Qp, handle_slots: usize) -> Result<Self> {
        // SAFETY: the context is open.
        let post_send = unsafe { (*qp.context().as_ptr()).ops.post_send };
        Ok(Self {
            qp: qp.as_ptr(),
            post_send: post_send.ok_or_else(|| Error::unsupported("the provider cannot send"))?,
            has_chain: Cell::new(false),
            chain: RefCell::default(),
            handles: (0..handle_slots).map(|_| Cell::new(None)).collect(),
        })
    }

    #[inline(always)]
    pub fn has_chain(&self) -> bool {
        self.has_chain.get()
    }

    /// Writes the fields that the provider reads for this request, but for its payload.
    ///
    /// # Safety
    /// `to` is valid for writes.
    #[inline(always)]
    unsafe fn describe(&self, to: *mut sys::ibv_send_wr, head: Head<'_>, inline: bool) {
        let (work, remote) = (head.work, head.work.remote);
        // SAFETY: each line writes a field of `to`, or a member of one of its unions.
        unsafe {
            (*to).wr_id = head.counter;
            (*to).next = ptr::null_mut();
            (*to).opcode = opcode(work.opcode);
            (*to).send_flags = flags(work.flags) | if inline { sys::IBV_SEND_INLINE } else { 0 };
            (*to).__bindgen_anon_1.imm_data = match (head.shape, work.opcode) {
                (Shape::Plain, Opcode::SendInvalidate) => u32::from_be(work.immediate),
                _ => work.immediate,
            };
            match head.shape {
                Shape::Plain => {}
                Shape::Frame if work.opcode == Opcode::FrameWithChecksums => {
                    (*to).send_flags |= sys::IBV_SEND_IP_CSUM
                }
                Shape::Frame => {}
                Shape::Remote => {
                    (*to).wr.rdma.remote_addr = remote.address().get();
                    (*to).wr.rdma.rkey = remote.key().get();
                }
                Shape::Atomic => {
                    let swaps = work.opcode == Opcode::CompareSwap;
                    (*to).wr.atomic.remote_addr = remote.address().get();
                    (*to).wr.atomic.rkey = remote.key().get();
                    (*to).wr.atomic.compare_add = if swaps { work.compare } else { work.operand };
                    (*to).wr.atomic.swap = if swaps { work.operand } else { 0 };
                }
            }
            match head.aim {
                Aim::Connected => {}
                Aim::Xrc(queue) => (*to).qp_type.xrc.remote_srqn = queue.get(),
                Aim::Datagram(handle, qp, key) => {
                    (*to).wr.ud.ah = handle.as_ptr();
                    (*to).wr.ud.remote_qpn = qp.get();
                    (*to).wr.ud.remote_qkey = key.get();
                    let slot = head.counter as usize & self.handles.len().wrapping_sub(1);
                    if let Some(slot) = self.handles.get(slot) {
                        slot.set(Some(handle.clone()));
                    }
                }
            }
        }
    }

    /// # Safety
    /// `first` begins a valid list, and the memory that it names stays valid until it finishes.
    #[inline(always)]
    unsafe fn submit(&self, first: *mut sys::ibv_send_wr) -> Result<(), PostError> {
        let mut refused = MaybeUninit::<*mut sys::ibv_send_wr>::uninit();
        // SAFETY: the queue pair is live, and the caller vouches for the list.
        posted(unsafe { (self.post_send)(self.qp, first, refused.as_mut_ptr()) })
    }

    /// Posts the program's own `request`, without the rest of its list, under `counter`.
    ///
    /// # Safety
    /// As for `ibv_post_send`. No chain waits.
    pub unsafe fn post_verbatim(
        &self,
        request: *const sys::ibv_send_wr,
        counter: u64,
    ) -> Result<(), PostError> {
        // SAFETY: passed on from the caller, who need not have written the fields that do not apply.
        unsafe {
            let mut copy = request.cast::<MaybeUninit<sys::ibv_send_wr>>().read();
            let copy = copy.as_mut_ptr();
            ((*copy).wr_id, (*copy).next) = (counter, ptr::null_mut());
            self.submit(copy)
        }
    }

    /// Posts a request whose payload is one piece, or with `inline` one run of bytes.
    ///
    /// # Safety
    /// The payload is within the queue's limits, and stays valid until it finishes. No chain waits.
    #[inline(always)]
    unsafe fn post_piece(
        &self,
        head: Head<'_>,
        mut piece: sys::ibv_sge,
        inline: bool,
    ) -> Result<(), PostError> {
        let mut request = MaybeUninit::<sys::ibv_send_wr>::uninit();
        let request = request.as_mut_ptr();
        // SAFETY: a provider reads only the fields that go with the opcode, and those are written.
        unsafe {
            self.describe(request, head, inline);
            (*request).num_sge = (piece.length != 0).into();
            (*request).sg_list = &mut piece;
            self.submit(request)
        }
    }

    /// Posts one request, of `pieces` pieces unless it is inline.
    ///
    /// # Safety
    /// As for `post_piece`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn post(
        &self,
        head: Head<'_>,
        data: &impl Data,
        pieces: usize,
    ) -> Result<(), PostError> {
        // SAFETY: passed on from the caller; the provider copies inline bytes before it returns.
        unsafe {
            match data.contents() {
                Contents::Inline(bytes) => self.post_piece(head, inline_piece(bytes), true),
                Contents::Registered(mut list) if pieces <= 1 => self.post_piece(
                    head,
                    list.next().map(verbs_piece).unwrap_or_default(),
                    false,
                ),
                _ => {
                    self.append(head, data);
                    self.ring().map_err(|(_, error)| error)
                }
            }
        }
    }

    /// Adds a request to the chain.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn append(&self, head: Head<'_>, data: &impl Data) {
        let chain: &mut Chain = &mut self.chain.borrow_mut();
        let (pieces_before, bytes_before) = (chain.pieces.len(), chain.bytes.len());
        match data.contents() {
            Contents::Inline(bytes) => chain.bytes.extend_from_slice(bytes),
            Contents::Gathered(parts) => parts.iter().for_each(|part| chain.bytes.extend(*part)),
            Contents::Registered(list) => {
                list.for_each(|piece| chain.pieces.push(verbs_piece(piece)))
            }
        }
        let inline = chain.bytes.len() > bytes_before;
        if inline {
            chain
                .pieces
                .push(inline_piece(&chain.bytes[bytes_before..]));
        }
        let pieces = (chain.pieces.len() - pieces_before) as c_int;
        chain.requests.push(MaybeUninit::uninit());
        if let Some(request) = chain.requests.last_mut().map(MaybeUninit::as_mut_ptr) {
            // SAFETY: `request` is a valid place.
            unsafe {
                self.describe(request, head, inline);
                (*request).num_sge = pieces;
            }
        }
        self.has_chain.set(true);
    }

    /// Posts the chain. On failure, gives the counter of the first request that was not posted.
    ///
    /// # Safety
    /// Its payloads are within the queue's limits, and stay valid until they finish.
    pub unsafe fn ring(&self) -> Result<(), (u64, PostError)> {
        if !self.has_chain.replace(false) {
            return Ok(());
        }
        let chain: &mut Chain = &mut self.chain.borrow_mut();
        let first: *mut sys::ibv_send_wr = chain.requests.as_mut_ptr().cast();
        let count = chain.requests.len();
        let (mut piece, mut byte) = (chain.pieces.as_mut_ptr(), chain.bytes.as_ptr());
        let mut refused = first;
        // SAFETY: `append` put each request's pieces and bytes in order, so the cursors stay inside
        // the vectors. The provider leaves `refused` on a request of the list.
        let outcome = unsafe {
            for index in 0..count {
                let request = first.add(index);
                if (*request).send_flags & sys::IBV_SEND_INLINE != 0 {
                    (*piece).addr = byte.expose_provenance() as u64;
                    byte = byte.add((*piece).length as usize);
                }
                (*request).sg_list = piece;
                piece = piece.add((*request).num_sge as usize);
                if index + 1 < count {
                    (*request).next = request.add(1);
                }
            }
            posted((self.post_send)(self.qp, first, &mut refused)).map_err(|error| {
                (
                    (*if refused.is_null() { first } else { refused }).wr_id,
                    error,
                )
            })
        };
        chain.clear();
        outcome
    }

    /// Forgets the chain, for a queue that was reset.
    pub fn clear(&self) {
        self.has_chain.set(false);
        self.chain.borrow_mut().clear();
    }

    /// Moves the queue pair to the error state, so that no request runs after one that was refused.
    pub fn fail(&self) {
        let mut attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_ERR,
            ..Default::default()
        };
        // SAFETY: the queue pair is live. If even this fails there is nothing more to try.
        unsafe { sys::ibv_modify_qp(self.qp, &mut attributes, sys::IBV_QP_STATE as c_int) };
    }

    /// Binds or invalidates a window.
    ///
    /// # Safety
    /// `window` is of this queue pair's domain, no other thread uses it, and it stays alive until
    /// the request finishes. No chain waits.
    pub unsafe fn change_window(
        &self,
        counter: u64,
        window: &Window,
        change: &WindowChange,
    ) -> Result<(), PostError> {
        let bind_info = sys::ibv_mw_bind_info {
            mr: window.region().as_ptr(),
            addr: change.start.get(),
            length: change.len.into(),
            mw_access_flags: change.access.bits(),
        };
        let mut request = sys::ibv_send_wr {
            wr_id: counter,
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        // SAFETY: the caller vouches for the window, whose key the provider reads from its struct.
        unsafe {
            (*window.as_ptr()).rkey = change.current_key.get();
            if change.kind == WindowKind::Type1 {
                let mut bind = sys::ibv_mw_bind {
                    wr_id: counter,
                    send_flags: request.send_flags,
                    bind_info,
                };
                return posted(sys::ibv_bind_mw(self.qp, window.as_ptr(), &mut bind));
            }
            if change.len == 0 {
                request.opcode = sys::IBV_WR_LOCAL_INV;
                request.__bindgen_anon_1.invalidate_rkey = change.current_key.get();
            } else {
                request.opcode = sys::IBV_WR_BIND_MW;
                request.__bindgen_anon_2.bind_mw.mw = window.as_ptr();
                request.__bindgen_anon_2.bind_mw.rkey = change.new_key.get();
                request.__bindgen_anon_2.bind_mw.bind_info = bind_info;
            }
            self.submit(&mut request)
        }
    }
}

impl Chain {
    fn clear(&mut self) {
        self.requests.clear();
        self.pieces.clear();
        self.bytes.clear();
    }
}

/// A request but for its payload.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub counter: u64,
    pub shape: Shape,
    pub work: &'a Work,
    pub aim: Aim<'a>,
}

#[inline(always)]
fn inline_piece(bytes: &[u8]) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: bytes.as_ptr().expose_provenance() as u64,
        length: bytes.len() as u32,
        lkey: 0,
    }
}

#[inline(always)]
fn opcode(opcode: Opcode) -> sys::ibv_wr_opcode {
    match opcode {
        // The queue refuses a NOP before it gets here.
        Opcode::Send | Opcode::Frame | Opcode::FrameWithChecksums | Opcode::Nop => sys::IBV_WR_SEND,
        Opcode::SendImmediate => sys::IBV_WR_SEND_WITH_IMM,
        Opcode::SendInvalidate => sys::IBV_WR_SEND_WITH_INV,
        Opcode::Write => sys::IBV_WR_RDMA_WRITE,
        Opcode::WriteImmediate => sys::IBV_WR_RDMA_WRITE_WITH_IMM,
        Opcode::Read => sys::IBV_WR_RDMA_READ,
        Opcode::FetchAdd => sys::IBV_WR_ATOMIC_FETCH_AND_ADD,
        Opcode::CompareSwap => sys::IBV_WR_ATOMIC_CMP_AND_SWP,
    }
}

#[inline(always)]
fn flags(flags: Flags) -> u32 {
    let bit = |ours: Flags, theirs: u32| -> u32 { u32::from(flags.contains(ours)) * theirs };
    sys::IBV_SEND_SIGNALED
        | bit(Flags::FENCE, sys::IBV_SEND_FENCE)
        | bit(Flags::SOLICITED, sys::IBV_SEND_SOLICITED)
}
