//! Requests that are encoded ahead of time, and slots that are reserved for them.

use std::cell::Cell;
use std::hint::unreachable_unchecked;
use std::marker::PhantomData;

use super::ledger::{RecordKind, SendRecord};
use super::send::Backend;
use super::{Aim, Doorbell, Posting, SendQueue};
use crate::memory::RawHeld;
use crate::mlx5::wqe::{self, Control};
use crate::mlx5::{Image, Shot, Wqe, overhead};
use crate::queue::op::Op;
use crate::work::{
    Flags, INLINED_HEADER, Limits, NoData, Opcode, PostError, RemoteAddress, Shape, Size, Work,
    cold_path,
};

/// A request with `N` bytes inline, in the form of each path.
#[derive(Clone)]
#[repr(C)]
pub struct Template<const N: usize> {
    pub image: Image<N>,
    label: Label,
    work: Work,
    /// How much of the payload is sent.
    len: usize,
    /// The same if the image can be fired, which always writes the blocks of all `N` bytes, and
    /// otherwise past every limit.
    quick_len: u32,
}

/// The start of a [`SendRecord`], which is copied in one move.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Label {
    id: u64,
    kind: RecordKind,
    extra_before: u32,
}

const _: () = assert!(size_of::<Label>() == std::mem::offset_of!(SendRecord, held));

impl<const N: usize> Template<N> {
    pub fn new<O: Op, A: Aim>(posting: &Posting<O, A, &[u8; N]>) -> Self {
        let (route, size) = (posting.aim.segments(), posting.shaped(Size::inline(N)));
        let mut image = Image::new(*posting.data);
        let head = Wqe {
            shape: O::SHAPE,
            work: &posting.work,
            route: route.as_ref(),
            data: NoData,
            size,
        };
        let mut index: usize = 0;
        head.body(|segment| {
            index += 1;
            image.set_head(index, segment);
        });
        let SendRecord { id, kind, .. } = posting.record(posting.blocks(size));
        let mut template = Self {
            image,
            label: Label {
                id,
                kind,
                extra_before: 0,
            },
            work: posting.work,
            len: N,
            quick_len: 0,
        };
        template.set_len::<O, A>(N);
        template
    }

    /// Of a template that was made with an `O` and an `A`. `len` is `N`, or from 1 to `N`.
    #[inline]
    pub fn set_len<O: Op, A: Aim>(&mut self, len: usize) {
        let mut size = Size::inline(len);
        if O::SHAPE == Shape::Frame {
            size = size.as_frame(true);
            let checksums = self.work.opcode == Opcode::FrameWithChecksums;
            self.image.set_frame(size.bytes, checksums);
        } else {
            self.image.set_count(size.bytes);
        }
        let segments = overhead(O::SHAPE, A::SEGMENTS) + size.segments;
        self.image.set_control(Control {
            opcode: wqe::opcode(self.work.opcode),
            segments,
            flags: self.work.flags,
            immediate: self.work.immediate,
        });
        let is_quick = wqe::blocks(segments) == usize::from(self.label.kind.blocks)
            && (O::SHAPE != Shape::Frame || size.bytes >= INLINED_HEADER);
        self.len = len;
        self.quick_len = if is_quick { size.bytes } else { u32::MAX };
    }

    pub fn id(&self) -> u64 {
        self.label.id
    }

    #[inline(always)]
    pub fn set_id(&mut self, id: u64) {
        self.label.id = id;
    }

    /// Of a write that is aimed with an `A`.
    #[inline(always)]
    pub fn set_remote<A: Aim>(&mut self, remote: RemoteAddress) {
        self.work.remote = remote;
        self.image.set_head(1 + A::SEGMENTS, wqe::remote(remote));
    }

    /// # Safety
    /// As for [`Shot::fire`]; it was made with an `O` and an `A`.
    #[inline(always)]
    unsafe fn fire<O: Op, A: Aim>(&self, shot: &Shot<'_>) {
        // SAFETY: passed on from the caller.
        unsafe {
            match O::SHAPE {
                Shape::Frame => shot.fire_frame(&self.image),
                shape => shot.fire(&self.image, overhead(shape, A::SEGMENTS)),
            }
        }
    }

    #[inline(always)]
    fn posting<O, A: Aim, D>(&self, op: PhantomData<O>, aim: A, data: D) -> Posting<O, A, D> {
        Posting {
            op,
            work: Work {
                id: self.label.id,
                ..self.work
            },
            aim,
            data,
            held: RawHeld::NOTHING,
            operation: self.label.kind.operation,
        }
    }
}

/// The next slot of a direct queue: paid for, and holding a NOP that has not been rung.
///
/// If this is forgotten, the NOP goes out with the next doorbell.
pub struct Armed<'a> {
    shot: Shot<'a>,
    record: &'a Cell<SendRecord>,
    flags: Flags,
}

impl SendQueue {
    /// How many blocks `template` takes, if it is within this queue's limits.
    #[inline(always)]
    fn accept<O: Op, A: Aim, const N: usize>(
        &self,
        template: &Template<N>,
        op: PhantomData<O>,
        aim: A,
    ) -> Option<usize> {
        let posting = template.posting(op, aim, &template.image.payload);
        let fits = (O::SHAPE != Shape::Frame && N <= Limits::ALWAYS_INLINE as usize)
            || template.quick_len <= self.limits.inline_bytes;
        (fits && aim.belongs_to(self.domain))
            .then(|| posting.blocks(posting.shaped(Size::inline(N))))
    }

    /// Posts `template`, which was made with `op` and `aim`. Gives the new producer.
    ///
    /// # Safety
    /// The queue pair is live.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn fire<O: Op, A: Aim, const N: usize>(
        &self,
        template: &Template<N>,
        op: PhantomData<O>,
        aim: A,
    ) -> Result<u64, PostError> {
        let counter = self.producer();
        if let Some(blocks) = self.accept(template, op, aim)
            && counter + blocks as u64 - 1 < self.gate.get()
        {
            // SAFETY: only the direct path opens the gate, and only over free blocks.
            unsafe {
                let Backend::Direct(ring) = &self.backend else {
                    unreachable_unchecked()
                };
                if ring.has_blueflame() {
                    let record = self.ledger.records.at_place(ring.place(counter));
                    record.as_ptr().cast::<Label>().write(template.label);
                    self.advance(counter, blocks);
                    template.fire::<O, A>(&Shot::new(ring, counter, Flags::empty()));
                    return Ok(counter + blocks as u64);
                }
            }
        }
        cold_path();
        // SAFETY: passed on from the caller.
        unsafe { self.post_template(template, op, aim) }
    }

    /// # Safety
    /// The queue pair is live.
    #[inline(never)]
    pub unsafe fn post_template<O: Op, A: Aim, const N: usize>(
        &self,
        template: &Template<N>,
        op: PhantomData<O>,
        aim: A,
    ) -> Result<u64, PostError> {
        let whole: &[u8; N] = &template.image.payload;
        // SAFETY: passed on from the caller; the payload is copied.
        unsafe {
            match template.len < N {
                true => self
                    .post_general(
                        &template.posting(op, aim, &whole[..template.len]),
                        Doorbell::Now,
                    )
                    .map(|()| self.producer()),
                false => self.post(
                    self.producer(),
                    &template.posting(op, aim, whole),
                    Doorbell::Now,
                ),
            }
        }
    }

    /// Reserves the next slot for any template with up to `head` segments before its payload.
    /// Gives `None` where a template would not go through BlueFlame, and so gains nothing.
    /// `aim` is for the NOP that holds the slot.
    #[inline]
    pub fn arm<A: Aim>(&self, head: usize, aim: A) -> Result<Option<Armed<'_>>, PostError> {
        // The two fences are values of one field, so the small one cannot be ORed into a template.
        let is_plain = self.deferred.get().is_none() && !self.needs_small_fence.get();
        let ring = match &self.backend {
            Backend::Direct(ring) if ring.has_blueflame() && is_plain => ring,
            _ => return self.room_after(1).map(|_| None),
        };
        let widest = head + Size::inline(self.limits.inline_bytes as usize).segments;
        self.room_after(wqe::blocks(widest) as u64)?;
        let (flags, counter) = (self.claim(1, Flags::empty())?, self.producer());
        let mut writer = ring.writer(counter);
        writer.control(Control {
            opcode: wqe::opcode(Opcode::Nop),
            segments: 1 + A::SEGMENTS,
            flags,
            immediate: 0,
        });
        for &segment in aim.segments().as_ref() {
            writer.put(segment);
        }
        self.push(SendRecord {
            id: 0,
            kind: RecordKind::IDLE,
            extra_before: 0,
            held: RawHeld::NOTHING,
        });
        Ok(Some(Armed {
            shot: Shot::new(ring, counter, flags),
            record: self.ledger.records.at(counter),
            flags,
        }))
    }

    /// Gives back the slot of `armed`, which came from this queue's latest post.
    #[inline]
    pub fn disarm(&self, armed: &Armed<'_>) {
        self.ledger.producer.set(armed.shot.counter());
        // The signal that it was to carry falls to the next request.
        if !armed.flags.is_empty() {
            self.refund_lease();
        }
    }

    /// Puts `template` in the slot of `armed`. Gives the new producer.
    ///
    /// # Safety
    /// The queue pair is live. `armed` is its latest post, for a head at least as long as this one,
    /// and is not used again.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn fire_armed<O: Op, A: Aim, const N: usize>(
        &self,
        armed: &Armed<'_>,
        template: &Template<N>,
        op: PhantomData<O>,
        aim: A,
    ) -> Result<u64, PostError> {
        let Some(blocks) = self.accept(template, op, aim) else {
            cold_path();
            self.disarm(armed);
            // SAFETY: passed on from the caller. This names the cause.
            return unsafe { self.post_template(template, op, aim) };
        };
        // SAFETY: `arm` found room for the longest WQE that is accepted, and BlueFlame. The record
        // is not borrowed, and a label is its start.
        unsafe {
            template.fire::<O, A>(&armed.shot);
            armed.record.as_ptr().cast::<Label>().write(template.label);
        }
        if blocks > 1 {
            self.widen_last(blocks as u64 - 1);
        }
        Ok(self.producer())
    }
}
