//! The queues of a queue pair, and its place on its completion queues.

use std::cell::{RefCell, RefMut};
use std::ops::Deref;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use super::readiness::Stage;
use super::send::Backend;
use super::{CqCore, ReceiveQueue, SendQueue, SendSpec};
use crate::error::Result;
use crate::queue::Endpoint;
use crate::queue::connection::Connection;
use crate::verbs::{QpKind, QpState};
use crate::work::{GRH_BYTES, Limits, QpNumber};

/// The control side of a queue pair.
pub enum Control {
    Here(Box<Connection>),
    /// Its verbs object is with a snapshot, or gone. This was its endpoint.
    Elsewhere(Endpoint),
}

/// The queues that a completion can name.
#[repr(C, align(128))]
pub struct QpCore {
    /// Its own, or a shared one.
    pub receive: Rc<ReceiveQueue>,
    /// How many bytes of each receive come before the payload.
    pub header_bytes: u8,
    pub send: SendQueue,
    /// Both ends of its connection, for the error that says the peer cannot be reached.
    pub route: RefCell<Option<Arc<str>>>,
    control: RefCell<Control>,
}

impl QpCore {
    fn new(send: SendQueue, receive: Rc<ReceiveQueue>, control: Control) -> Rc<Self> {
        let is_datagram = send.kind() == QpKind::Datagram;
        Rc::new(Self {
            receive,
            header_bytes: if is_datagram { GRH_BYTES as u8 } else { 0 },
            send,
            route: RefCell::default(),
            control: RefCell::new(control),
        })
    }

    /// The verbs side, for one control call.
    pub fn connection(&self) -> Result<RefMut<'_, Connection>> {
        RefMut::filter_map(self.control.borrow_mut(), |control| match control {
            Control::Here(connection) => Some(&mut **connection),
            Control::Elsewhere(_) => None,
        })
        .map_err(|_| self.send.cq.worker.without_verbs())
    }

    pub fn endpoint(&self) -> Endpoint {
        match &*self.control.borrow() {
            Control::Here(connection) => connection.endpoint(),
            Control::Elsewhere(endpoint) => *endpoint,
        }
    }

    pub(super) fn take_connection(&self) -> Option<Box<Connection>> {
        match self.control.replace(Control::Elsewhere(self.endpoint())) {
            Control::Here(connection) => Some(connection),
            Control::Elsewhere(_) => None,
        }
    }

    /// Opens the queues as far as the queue pair's state allows.
    pub fn follow_state(&self) {
        let Ok(connection) = self.connection() else {
            return;
        };
        let (qp, send) = (&connection.qp, &self.send.readiness);
        if !qp.is_adopted() {
            if connection.state() == QpState::ReadyToSend {
                send.set(Stage::Ready);
            }
            return;
        }
        send.set(Stage::Awaiting(qp.watch_for(QpState::ReadyToSend)));
        if !self.receive.is_shared() {
            let first = match qp.kind() {
                // libmlx5 zeroes the doorbell record on the way there.
                QpKind::Ethernet => QpState::ReadyToReceive,
                _ => QpState::Init,
            };
            self.receive
                .readiness
                .set(Stage::Awaiting(qp.watch_for(first)));
        }
    }

    pub(super) fn cqs(&self) -> impl Iterator<Item = &CqCore> {
        let (send, receive) = (&self.send.cq, &self.receive.cq);
        let other = (!Rc::ptr_eq(send, receive)).then_some(&**receive);
        [&**send].into_iter().chain(other)
    }

    /// Its completion queues know it no more.
    pub(super) fn withdraw(&self) {
        let (table, number) = (&self.send.cq.worker.table, self.send.qp);
        if ptr::eq(table.get(number), self) {
            table.remove(number);
        }
        if self.receive.cq.is_dedicated_to(self) {
            // SAFETY: null names nothing.
            unsafe { self.receive.cq.dedicate(ptr::null()) };
        }
        self.cqs().for_each(CqCore::forget_last);
    }
}

impl Drop for QpCore {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// A queue pair that its completion queues know. Dropping this destroys its verbs object.
pub struct Enrolled(pub(super) Rc<QpCore>);

impl Enrolled {
    pub fn new(send: SendQueue, receive: Rc<ReceiveQueue>, control: Control) -> Self {
        let core = QpCore::new(send, receive, control);
        // SAFETY: it withdraws from both before it is freed.
        unsafe {
            core.send
                .cq
                .worker
                .table
                .insert(core.send.qp, Rc::as_ptr(&core));
            // The CQE of a frame has its flow tag in place of the queue pair's number.
            if core.send.kind() == QpKind::Ethernet && core.receive.capacity() > 0 {
                core.receive.cq.dedicate(Rc::as_ptr(&core));
            }
        }
        core.follow_state();
        Self(core)
    }

    /// Stands in for whichever XRC target a message to `receive` came through, which may be another
    /// process's. It gets every completion of that queue's completion queue.
    pub fn for_xrc(receive: Rc<ReceiveQueue>) -> Self {
        let spec = SendSpec {
            qp: QpNumber::default(),
            kind: QpKind::XrcTarget,
            domain: receive.cq.worker.domain,
            depth: 0,
            limits: Limits::default(),
            signals_all: false,
        };
        let send = SendQueue::new(Backend::Absent, 0, &spec, receive.cq.clone());
        let core = QpCore::new(
            send,
            receive,
            Control::Elsewhere(Endpoint::new(spec.kind, spec.qp)),
        );
        // SAFETY: it withdraws before it is freed.
        unsafe { core.receive.cq.dedicate(Rc::as_ptr(&core)) };
        Self(core)
    }
}

impl Deref for Enrolled {
    type Target = QpCore;

    #[inline(always)]
    fn deref(&self) -> &QpCore {
        &self.0
    }
}

impl Drop for Enrolled {
    fn drop(&mut self) {
        match self.take_connection() {
            Some(connection) => self.0.destroy(connection.qp),
            None if self.send.kind() == QpKind::XrcTarget => self.0.destroy_xrc(),
            // Its verbs object is elsewhere, so the device may go on with what is under way.
            None => {}
        }
    }
}
