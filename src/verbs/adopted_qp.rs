//! A queue pair that the program made: what can be learnt of it, and how its state is followed.

use std::ffi::c_int;
use std::ptr::NonNull;

use super::handle::{Handle, check};
use super::qp::Parents;
use super::{ProtectionDomain, Qp, QpAttributes, QpCapacity, QpKind, QpState};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;

/// What the program made a queue pair with, and has made of it since.
pub struct QpFacts {
    pub send_cq: NonNull<sys::ibv_cq>,
    pub receive_cq: NonNull<sys::ibv_cq>,
    pub srq: Option<NonNull<sys::ibv_srq>>,
    pub capacity: QpCapacity,
    pub signals_all: bool,
    pub attributes: QpAttributes,
}

/// Reads the state that libibverbs notes at each `ibv_modify_qp`, which takes no system call.
#[derive(Clone, Copy)]
pub struct StateWatch {
    noted: *const sys::ibv_qp_state,
    awaited: sys::ibv_qp_state,
}

impl StateWatch {
    /// Whether the queue pair has come as far as the awaited state.
    ///
    /// # Safety
    /// The queue pair is live.
    pub unsafe fn is_reached(self) -> bool {
        // SAFETY: passed on from the caller.
        unsafe { self.noted.read_volatile() >= self.awaited }
    }
}

impl Qp {
    /// # Safety
    /// `qp` is live, and outlives the result.
    pub unsafe fn adopt(
        domain: &ProtectionDomain,
        qp: NonNull<sys::ibv_qp>,
    ) -> Result<(Self, QpFacts)> {
        // SAFETY: passed on from the caller. The copy holds no borrow across the calls below.
        let raw: sys::ibv_qp = unsafe { qp.read() };
        let kind = kind_of(raw.qp_type)?;
        // SAFETY: a queue pair of those types has a domain.
        let domain = unsafe { domain.or_sibling(raw.pd, "queue pair") }?;
        let (send_cq, receive_cq) = (NonNull::new(raw.send_cq), NonNull::new(raw.recv_cq));
        // This also keeps it from `mlx5dv_init_obj`, which would follow a null pointer.
        let (Some(send_cq), Some(receive_cq)) = (send_cq.or(receive_cq), receive_cq.or(send_cq))
        else {
            return Err(no_rings());
        };
        let (mut now, mut made) = (
            sys::ibv_qp_attr::default(),
            sys::ibv_qp_init_attr::default(),
        );
        let everything = ((sys::IBV_QP_DEST_QPN << 1) - 1) as c_int;
        // SAFETY: the queue pair is live, and both places are valid for the answer.
        let code = unsafe { sys::ibv_query_qp(qp.as_ptr(), &mut now, everything, &mut made) };
        check(code, "ibv_query_qp on the queue pair to adopt").map_err(|error| {
            match error.kind() {
                ErrorKind::Unsupported => no_rings(),
                _ => error,
            }
        })?;
        // SAFETY: passed on from the caller.
        let handle = unsafe { Handle::borrowed(qp, Parents::Adopted(domain.clone())) };
        let facts = QpFacts {
            send_cq,
            receive_cq,
            srq: NonNull::new(raw.srq),
            capacity: made.cap,
            signals_all: made.sq_sig_all != 0,
            attributes: QpAttributes::from_verbs(&now),
        };
        Ok((Self::from_handle(handle, domain.context(), kind), facts))
    }

    /// The state that it was last put in, by the library or the program.
    pub fn noted_state(&self) -> QpState {
        // SAFETY: the queue pair is live.
        QpState::from_verbs(unsafe { (*self.as_ptr()).state })
    }

    pub fn watch_for(&self, state: QpState) -> StateWatch {
        StateWatch {
            // SAFETY: the queue pair is live.
            noted: unsafe { &raw const (*self.as_ptr()).state },
            awaited: state.to_verbs(),
        }
    }
}

fn no_rings() -> Error {
    Error::unsupported("a queue pair for receive-side scaling has no rings, and cannot be adopted")
}

fn kind_of(qp_type: sys::ibv_qp_type) -> Result<QpKind> {
    let refusal = match qp_type {
        sys::IBV_QPT_RC => return Ok(QpKind::Reliable),
        sys::IBV_QPT_UC => return Ok(QpKind::Unreliable),
        sys::IBV_QPT_UD => return Ok(QpKind::Datagram),
        sys::IBV_QPT_XRC_SEND => return Ok(QpKind::XrcSender),
        sys::IBV_QPT_RAW_PACKET => return Ok(QpKind::Ethernet),
        sys::IBV_QPT_XRC_RECV => "an XRC target has no rings, and needs no adopting".to_owned(),
        sys::IBV_QPT_DRIVER => "a DC or other driver-specific queue pair cannot be adopted, since \
            verbs does not tell which it is; make it with `Worker::dc_initiator` or `Worker::dc_target`"
            .to_owned(),
        other => format!("a queue pair of the unknown type {other} cannot be adopted"),
    };
    Err(Error::unsupported(refusal))
}
