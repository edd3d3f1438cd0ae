//! Polling, and what it gives.

use std::ffi::c_int;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;

use mlx5_direct::{Completion, CompletionQueue, Failed, Operation, QpNumber, Status, Timestamp};

use self::m5d_completion_flag::*;
use self::m5d_operation::*;
use crate::boundary::{Failure, guard, m5d_code, remember};
use crate::cq::m5d_cq;

/// What a request did.
#[repr(C)]
pub enum m5d_operation {
    /// A send, a datagram or a frame.
    M5D_OP_SEND = 0,
    /// A write.
    M5D_OP_WRITE = 1,
    /// A read.
    M5D_OP_READ = 2,
    /// A fetch-and-add.
    M5D_OP_FETCH_ADD = 3,
    /// A compare-and-swap.
    M5D_OP_COMPARE_SWAP = 4,
    /// A request that did nothing.
    M5D_OP_NOP = 5,
    /// The marker of m5d_flush.
    M5D_OP_FLUSH = 6,
    /// A bind of a memory window, through m5d_ibv_post_send.
    M5D_OP_BIND = 7,
    /// An invalidation of a memory window, through m5d_ibv_post_send.
    M5D_OP_INVALIDATE = 8,
    /// A receive that a peer's send took, or that failed.
    M5D_OP_RECEIVE = 9,
    /// A receive that a peer's write with immediate data took. Its memory was not written.
    M5D_OP_RECEIVE_WRITE = 10,
}

impl From<Operation> for m5d_operation {
    #[inline(always)]
    fn from(operation: Operation) -> Self {
        match operation {
            Operation::Send => M5D_OP_SEND,
            Operation::Write => M5D_OP_WRITE,
            Operation::Read => M5D_OP_READ,
            Operation::FetchAdd => M5D_OP_FETCH_ADD,
            Operation::CompareSwap => M5D_OP_COMPARE_SWAP,
            Operation::Flush => M5D_OP_FLUSH,
            Operation::Bind => M5D_OP_BIND,
            Operation::Invalidate => M5D_OP_INVALIDATE,
            Operation::Receive => M5D_OP_RECEIVE,
            Operation::ReceiveWrite => M5D_OP_RECEIVE_WRITE,
            _ => M5D_OP_NOP,
        }
    }
}

/// The bits of a completion's `flags`. Later versions may set others.
#[repr(C)]
pub enum m5d_completion_flag {
    /// The peer added immediate data.
    M5D_WITH_IMMEDIATE = 1,
    /// It is a datagram's receive, whose first M5D_DATAGRAM_HEADER_BYTES are not the message.
    M5D_WITH_HEADER = 2,
}

/// A finished request. Its size never changes.
#[derive(Default)]
#[repr(C)]
pub struct m5d_completion {
    /// The number that the request was posted with.
    pub id: u64,
    /// M5D_OK, or the m5d_code of its failure.
    pub status: i32,
    /// An m5d_operation.
    pub operation: u16,
    /// Bits of m5d_completion_flag.
    pub flags: u16,
    /// The queue pair that did the work; 0 for a shared receive whose queue pair has been released.
    pub qp_number: u32,
    /// Of a receive: how many bytes the peer sent or wrote, without a datagram's header.
    pub length: u32,
    /// With M5D_WITH_IMMEDIATE: the peer's number, in host order.
    pub immediate: u32,
    /// Of a failure: the device's own code, which its maker's support will ask for.
    pub vendor_code: u32,
    /// When the device finished it, with M5D_CQ_TIMESTAMPS, and otherwise 0.
    pub timestamp: u64,
    /// With M5D_WITH_HEADER: part of the sender's address, for m5d_destination_reply.
    pub origin: u64,
    /// Zero. A later version that uses it will say so in `flags`.
    pub reserved: u64,
    /// Likewise.
    pub reserved_too: u64,
}

impl m5d_completion {
    /// Stores each field once, but for those that few completions have.
    #[inline(always)]
    fn write_success<'a>(place: &'a mut MaybeUninit<Self>, done: &Completion) -> &'a Self {
        let written = place.write(Self {
            id: done.id(),
            operation: m5d_operation::from(done.operation()) as u16,
            qp_number: done.qp().get(),
            length: done.received_len().unwrap_or(0) as u32,
            timestamp: done.timestamp().map_or(0, Timestamp::cycles),
            ..Self::default()
        });
        if let Some(value) = done.immediate() {
            (written.immediate, written.flags) = (value, M5D_WITH_IMMEDIATE as u16);
        }
        if let Some(origin) = done.origin() {
            written.origin = origin.get();
            written.flags |= M5D_WITH_HEADER as u16;
        }
        written
    }

    /// A failure other than a flush becomes the thread's latest, so that the cause is not buried.
    #[cold]
    #[inline(never)]
    fn write_failure(place: &mut MaybeUninit<Self>, failed: Failed) -> &Self {
        let code = m5d_code::from(failed.status());
        if failed.status() != Status::Flushed {
            remember(Failure::new(code, failed.to_string()));
        }
        place.write(Self {
            id: failed.id(),
            status: code as i32,
            operation: m5d_operation::from(failed.operation()) as u16,
            qp_number: failed.qp().map_or(0, QpNumber::get),
            vendor_code: failed.vendor_code(),
            ..Self::default()
        })
    }

    #[inline(always)]
    pub(crate) fn write(
        place: &mut MaybeUninit<Self>,
        outcome: Result<Completion, Failed>,
    ) -> &Self {
        match outcome {
            // No request of this API holds a buffer, so there is nothing to drop.
            Ok(done) => Self::write_success(place, &ManuallyDrop::new(done)),
            Err(failed) => Self::write_failure(place, failed),
        }
    }
}

/// Takes up to `capacity` finished requests, oldest first. Returns how many, or a code. It never
/// blocks. A request that failed is one of them; unless it was only flushed, m5d_last_error tells more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_poll(
    cq: Option<&m5d_cq>,
    completions: Option<NonNull<m5d_completion>>,
    capacity: c_int,
) -> c_int {
    let (queue, completions) = (&need_quickly!(cq).queue, need_quickly!(completions));
    if capacity >= 0 && !queue.may_have_completions() {
        return 0;
    }
    // SAFETY: the header's contract.
    unsafe { take(queue, completions, capacity) }
}

/// Apart from `m5d_poll`, so that an empty poll saves no registers.
///
/// # Safety
/// `first` has room for `capacity` of them.
#[inline(never)]
unsafe extern "C" fn take(
    queue: &CompletionQueue,
    first: NonNull<m5d_completion>,
    capacity: c_int,
) -> c_int {
    guard(|| {
        let Ok(limit) = usize::try_from(capacity) else {
            return remember(Failure::invalid("`capacity` is negative"));
        };
        // SAFETY: the poll gives no more than there is room for.
        unsafe {
            let end = queue.poll_up_to(limit).fold(
                first,
                #[inline(always)]
                |next, outcome| {
                    m5d_completion::write(next.cast().as_mut(), outcome);
                    next.add(1)
                },
            );
            end.offset_from_unsigned(first) as c_int
        }
    })
}
