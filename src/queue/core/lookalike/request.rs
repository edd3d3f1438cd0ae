//! Any `ibv_send_wr` as a WQE.

use super::{Errno, bytes_of, list, pieces};
use crate::mlx5::wqe::{self, Control, Credential};
use crate::mlx5::{WqeWriter, ethernet, inline, overhead};
use crate::queue::core::SendQueue;
use crate::sys;
use crate::verbs::{QpKind, mlx5_vector_in};
use crate::work::{
    Access, Address, FRAME_LEAD, Flags, INLINED_HEADER, LocalKey, Opcode, Operation, QKey,
    QpNumber, RemoteAddress, RemoteKey, Sge, Shape, Size, SrqNumber, WindowChange, WindowKind,
};

/// What an opcode of verbs means on a transport that has it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Transfer(Opcode, Shape),
    Bind,
    Invalidate,
}

impl Form {
    #[inline(always)]
    pub fn of(kind: QpKind, opcode: sys::ibv_wr_opcode) -> Result<Self, Errno> {
        let is_reliable = matches!(kind, QpKind::Reliable | QpKind::XrcSender);
        let is_connected = is_reliable || kind == QpKind::Unreliable;
        let (opcode, shape, is_carried) = match opcode {
            sys::IBV_WR_SEND if kind == QpKind::Ethernet => (Opcode::Frame, Shape::Frame, true),
            sys::IBV_WR_SEND => (
                Opcode::Send,
                Shape::Plain,
                is_connected || kind == QpKind::Datagram,
            ),
            sys::IBV_WR_SEND_WITH_IMM => (
                Opcode::SendImmediate,
                Shape::Plain,
                is_connected || kind == QpKind::Datagram,
            ),
            sys::IBV_WR_SEND_WITH_INV => (Opcode::SendInvalidate, Shape::Plain, is_connected),
            sys::IBV_WR_RDMA_WRITE => (Opcode::Write, Shape::Remote, is_connected),
            sys::IBV_WR_RDMA_WRITE_WITH_IMM => {
                (Opcode::WriteImmediate, Shape::Remote, is_connected)
            }
            sys::IBV_WR_RDMA_READ => (Opcode::Read, Shape::Remote, is_reliable),
            sys::IBV_WR_ATOMIC_CMP_AND_SWP => (Opcode::CompareSwap, Shape::Atomic, is_reliable),
            sys::IBV_WR_ATOMIC_FETCH_AND_ADD => (Opcode::FetchAdd, Shape::Atomic, is_reliable),
            sys::IBV_WR_BIND_MW if is_connected => return Ok(Self::Bind),
            sys::IBV_WR_LOCAL_INV if is_connected => return Ok(Self::Invalidate),
            sys::IBV_WR_TSO => return Err(Errno::UNSUPPORTED),
            _ => return Err(Errno::INVALID),
        };
        is_carried
            .then_some(Self::Transfer(opcode, shape))
            .ok_or(Errno::INVALID)
    }

    #[inline(always)]
    pub fn changes_window(self) -> bool {
        !matches!(self, Self::Transfer(..))
    }

    #[inline(always)]
    pub fn operation(self) -> Operation {
        match self {
            Self::Transfer(opcode, _) => opcode.operation(),
            Self::Bind => Operation::Bind,
            Self::Invalidate => Operation::Invalidate,
        }
    }
}

/// A request that is within its queue's limits.
pub struct Request<'a> {
    raw: *const sys::ibv_send_wr,
    form: Form,
    list: &'a [sys::ibv_sge],
    /// How many bytes of the payload are copied into the WQE.
    inlined: u32,
    pub segments: usize,
}

impl Request<'_> {
    /// # Safety
    /// `raw` is as `ibv_post_send` needs it for as long as the result is used, and has that `form`.
    #[inline(always)]
    pub unsafe fn check(
        queue: &SendQueue,
        raw: *const sys::ibv_send_wr,
        form: Form,
    ) -> Result<Self, Errno> {
        let mut request = Self {
            raw,
            form,
            list: &[],
            inlined: 0,
            segments: 0,
        };
        let Form::Transfer(_, shape) = form else {
            // SAFETY: passed on from the caller.
            request.segments = wqe::window_segments(&unsafe { request.window_change() }?);
            return Ok(request);
        };
        // SAFETY: every request has these fields.
        let (count, flags) = unsafe { ((*raw).num_sge as u32, (*raw).send_flags) };
        if count > queue.limits.pieces {
            return Err(Errno::NO_ROOM);
        } else if shape == Shape::Atomic && !queue.has_atomics {
            return Err(Errno::UNSUPPORTED);
        }
        // SAFETY: the list is as long as the request says.
        request.list = unsafe { list((*raw).sg_list, count as usize) };
        let route_segments = match queue.rules.kind {
            QpKind::Datagram => {
                // SAFETY: a datagram has a live handle, or none by mistake.
                unsafe { find_vector(queue, (*raw).wr.ud.ah) }?;
                3
            }
            kind => usize::from(kind == QpKind::XrcSender),
        };
        let payload_segments = request.measure(queue, shape, flags & sys::IBV_SEND_INLINE != 0)?;
        request.segments = overhead(shape, route_segments) + payload_segments;
        Ok(request)
    }

    /// Decides what is inlined, and gives the segments that the payload takes.
    #[inline(always)]
    fn measure(
        &mut self,
        queue: &SendQueue,
        shape: Shape,
        is_inline: bool,
    ) -> Result<usize, Errno> {
        let bytes: u64 = self.list.iter().map(|piece| u64::from(piece.length)).sum();
        let header = if shape == Shape::Frame {
            INLINED_HEADER
        } else {
            0
        };
        if is_inline && bytes > u64::from(queue.limits.inline_bytes + header) {
            return Err(Errno::NO_ROOM);
        } else if bytes < header.into() || self.list.iter().any(|piece| (piece.length as i32) < 0) {
            return Err(Errno::INVALID);
        }
        self.inlined = if is_inline { bytes as u32 } else { header };
        let inline = Size::inline(self.inlined as usize);
        let copied = if shape == Shape::Frame {
            inline.as_frame(true)
        } else {
            inline
        };
        Ok(copied.segments
            + if is_inline {
                0
            } else {
                self.not_inlined().count()
            })
    }

    /// The bytes that go into the WQE.
    ///
    /// # Safety
    /// The CPU may read them.
    #[inline(always)]
    unsafe fn inlined(&self) -> impl Iterator<Item = &[u8]> {
        let mut left = self.inlined;
        pieces(self.list).map_while(move |piece| {
            let len = piece.len.min(left);
            left -= len;
            // SAFETY: passed on from the caller.
            (len != 0).then(|| unsafe { bytes_of(Sge { len, ..piece }) })
        })
    }

    #[inline(always)]
    fn not_inlined(&self) -> impl Iterator<Item = Sge> {
        let mut left = self.inlined;
        pieces(self.list).filter_map(move |piece| {
            let skipped = piece.len.min(left);
            left -= skipped;
            let rest = Sge::new(
                piece.address.offset(skipped as usize),
                piece.len - skipped,
                piece.key,
            );
            (!rest.is_empty()).then_some(rest)
        })
    }

    /// # Safety
    /// It is a bind or an invalidation.
    #[cold]
    unsafe fn window_change(&self) -> Result<WindowChange, Errno> {
        let mut change = WindowChange {
            kind: WindowKind::Type2,
            current_key: RemoteKey::new(0),
            new_key: RemoteKey::new(0),
            region_key: LocalKey::new(0),
            start: Address::new(0),
            len: 0,
            access: Access::empty(),
        };
        // SAFETY: each form has the fields that are read for it, and what they point to is live.
        unsafe {
            if self.form == Form::Invalidate {
                change.current_key = RemoteKey::new((*self.raw).__bindgen_anon_1.invalidate_rkey);
                return Ok(change);
            }
            let bind = &(*self.raw).__bindgen_anon_2.bind_mw;
            let (window, range) = (bind.mw.as_ref().ok_or(Errno::INVALID)?, &bind.bind_info);
            if range.length > 1 << 31 {
                return Err(Errno::UNSUPPORTED);
            } else if range.length != 0 {
                change.region_key = LocalKey::new(range.mr.as_ref().ok_or(Errno::INVALID)?.lkey);
            }
            if window.type_ == sys::IBV_MW_TYPE_1 {
                change.kind = WindowKind::Type1;
            }
            (change.current_key, change.new_key) =
                (RemoteKey::new(window.rkey), RemoteKey::new(bind.rkey));
            (change.start, change.len) = (Address::new(range.addr), range.length as u32);
            change.access = Access::from_bits_truncate(range.mw_access_flags);
        }
        Ok(change)
    }

    /// # Safety
    /// It was checked for `queue`, and the blocks from `writer` are free. The CPU may read what is
    /// inlined.
    #[inline(always)]
    pub unsafe fn write(&self, queue: &SendQueue, mut writer: WqeWriter<'_>, flags: Flags) {
        let (raw, segments) = (self.raw, self.segments);
        // SAFETY: only the fields that go with the opcode and the transport are read.
        unsafe {
            let Form::Transfer(opcode, shape) = self.form else {
                if let Ok(change) = self.window_change() {
                    writer.window(&change, queue.qp, flags);
                }
                return;
            };
            writer.control(Control {
                opcode: wqe::opcode(opcode),
                segments,
                flags,
                immediate: immediate_of(raw, opcode),
            });
            match queue.rules.kind {
                QpKind::XrcSender => {
                    writer.put(wqe::xrc(SrqNumber::new((*raw).qp_type.xrc.remote_srqn)))
                }
                QpKind::Datagram => {
                    for segment in queue.vector_of(raw).into_iter().flatten() {
                        writer.put(segment);
                    }
                }
                _ => {}
            }
            write_operands(raw, opcode, shape, &mut writer);
            self.write_payload(shape, &mut writer);
        }
    }

    /// # Safety
    /// The CPU may read what is inlined.
    #[inline(always)]
    unsafe fn write_payload(&self, shape: Shape, writer: &mut WqeWriter<'_>) {
        // SAFETY: passed on from the caller; every request has flags.
        unsafe {
            match self.list {
                _ if shape == Shape::Frame => {
                    let checksums = (*self.raw).send_flags & sys::IBV_SEND_IP_CSUM != 0;
                    let lead = ethernet::lead(self.inlined, checksums);
                    inline::parts_after(lead, FRAME_LEAD, self.inlined(), |segment| {
                        writer.put(segment)
                    });
                }
                _ if self.inlined == 0 => {}
                [only] => {
                    return inline::contiguous(bytes_of(super::piece(only)), |segment| {
                        writer.put(segment)
                    });
                }
                _ => {
                    return inline::gathered(self.inlined(), self.inlined, |segment| {
                        writer.put(segment)
                    });
                }
            }
        }
        for piece in self.not_inlined() {
            // Whatever length the program gives, libmlx5 has an atomic's result be one word.
            let len = if shape == Shape::Atomic { 8 } else { piece.len };
            writer.put(wqe::data(Sge { len, ..piece }));
        }
    }
}

/// # Safety
/// It is the request's own opcode.
#[inline(always)]
pub unsafe fn immediate_of(raw: *const sys::ibv_send_wr, opcode: Opcode) -> u32 {
    // SAFETY: passed on from the caller.
    unsafe {
        match opcode {
            Opcode::SendImmediate | Opcode::WriteImmediate => (*raw).__bindgen_anon_1.imm_data,
            Opcode::SendInvalidate => (*raw).__bindgen_anon_1.invalidate_rkey.to_be(),
            _ => 0,
        }
    }
}

/// # Safety
/// They are the request's own opcode and shape.
#[inline(always)]
pub unsafe fn write_operands(
    raw: *const sys::ibv_send_wr,
    opcode: Opcode,
    shape: Shape,
    writer: &mut WqeWriter<'_>,
) {
    let remote = |address: u64, key: u32| -> wqe::Segment {
        wqe::remote(RemoteAddress::new(
            Address::new(address),
            RemoteKey::new(key),
        ))
    };
    // SAFETY: passed on from the caller.
    unsafe {
        let operands = &raw const (*raw).wr;
        if shape == Shape::Remote {
            writer.put(remote((*operands).rdma.remote_addr, (*operands).rdma.rkey));
        } else if shape == Shape::Atomic {
            writer.put(remote(
                (*operands).atomic.remote_addr,
                (*operands).atomic.rkey,
            ));
            writer.put(match opcode {
                Opcode::CompareSwap => {
                    wqe::atomic((*operands).atomic.swap, (*operands).atomic.compare_add)
                }
                _ => wqe::atomic((*operands).atomic.compare_add, 0),
            });
        }
    }
}

impl SendQueue {
    /// The address vector of a datagram, if it has a handle and [`find_vector`] has seen one.
    ///
    /// # Safety
    /// `raw` is a datagram, whose handle is null or live.
    #[inline(always)]
    pub(super) unsafe fn vector_of(
        &self,
        raw: *const sys::ibv_send_wr,
    ) -> Option<[wqe::Segment; 3]> {
        // SAFETY: passed on from the caller.
        unsafe {
            let to = &(*raw).wr.ud;
            let offset = self
                .rules
                .vector_offset
                .get()
                .filter(|_| !to.ah.is_null())?;
            let (qp, key) = (QpNumber::new(to.remote_qpn), QKey::new(to.remote_qkey));
            Some(wqe::address_vector(
                &*to.ah.byte_add(offset).cast(),
                qp,
                Credential::Datagram(key),
            ))
        }
    }
}

/// Learns where the vector lies in `handle`, which is where it lies in every other.
///
/// # Safety
/// `handle` is null or live.
#[inline(always)]
unsafe fn find_vector(queue: &SendQueue, handle: *mut sys::ibv_ah) -> Result<(), Errno> {
    if handle.is_null() {
        return Err(Errno::INVALID);
    } else if queue.rules.vector_offset.get().is_none() {
        // SAFETY: passed on from the caller.
        let vector = unsafe { mlx5_vector_in(handle) }.map_err(|_| Errno::INVALID)?;
        queue
            .rules
            .vector_offset
            .set(Some(vector.addr() - handle.addr()));
    }
    Ok(())
}
