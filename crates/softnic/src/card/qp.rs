//! A queue pair's context, and what happens to it on a change of state.

use std::{collections::BTreeMap, fs::File, mem};

use serde::{Deserialize, Serialize};

use super::{
    Shared,
    cqe::{Cqe, Syndrome},
    ethernet::Loopback,
    events::{Event, Listener},
    keys::User,
    port::Path,
    receive_queue::{Domain, ReceiveRing},
    reception::{Origin, Reception},
    scramble::HalfLanded,
    send_queue::SendQueue,
};
use crate::{
    ids::{Cqn, Handle, Pdn, Psn, Qpn, Srqn},
    memory::Memory,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Reliable,
    Unreliable,
    Datagram,
    XrcInitiator,
    XrcTarget(Domain),
    DcInitiator,
    DcTarget { access_key: u64 },
    Raw(Loopback),
}

impl Transport {
    pub fn is_reliable(self) -> bool {
        !matches!(self, Self::Unreliable | Self::Datagram | Self::Raw(_))
    }
}

/// `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum State {
    #[default]
    Reset,
    Init,
    ReadyToReceive,
    ReadyToSend,
    Drain,
    SendError,
    Error,
}

impl State {
    pub fn receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Init | Self::Error)
    }
}

/// What `ibv_modify_qp` sets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub state: State,
    pub port: u8,
    pub pkey_index: u16,
    pub qkey: u32,
    pub access: u32,
    pub path: Path,
    /// In bytes.
    pub mtu: u32,
    pub peer: Qpn,
    /// The next to be sent, and the next expected.
    pub send_psn: Psn,
    pub receive_psn: Psn,
    pub max_reads_out: u8,
    pub max_reads_in: u8,
    pub rnr_timer: u8,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
}

pub enum Receives {
    Nothing,
    Own(ReceiveRing),
    Shared(Srqn),
}

pub struct Qp {
    pub number: Qpn,
    pub transport: Transport,
    pub attributes: Attributes,
    pub pd: Pdn,
    pub user_index: u32,
    pub send: Option<SendQueue>,
    pub receives: Receives,
    pub receive_cq: Option<Cqn>,
    pub record: Option<Memory>,
    pub uar: Option<Memory>,
    pub signals_all: bool,
    pub scatters_receives: bool,
    pub blocks_own_multicast: bool,
    /// One for each handle: an XRC target may be opened many times.
    pub listeners: BTreeMap<Handle, Listener>,
    /// Keeps a shared XRC target in existence.
    pub hold: Option<File>,
    /// Messages that have begun to arrive. Only a DC target has more than one.
    pub arriving: BTreeMap<Origin, Reception>,
    pub half_landed: Option<HalfLanded>,
    pub established: bool,
    pub announces_drain: bool,
    /// Receive completions that a test is holding back.
    pub held: Option<Vec<(Cqn, Cqe)>>,
}

impl Qp {
    pub fn new(number: Qpn, transport: Transport) -> Self {
        Self {
            number,
            transport,
            attributes: Attributes::default(),
            pd: Pdn::default(),
            user_index: 0,
            send: None,
            receives: Receives::Nothing,
            receive_cq: None,
            record: None,
            uar: None,
            signals_all: false,
            scatters_receives: false,
            blocks_own_multicast: false,
            listeners: BTreeMap::new(),
            hold: None,
            arriving: BTreeMap::new(),
            half_landed: None,
            established: false,
            announces_drain: false,
            held: None,
        }
    }

    pub fn user(&self) -> User {
        User {
            pd: self.pd,
            qp: self.number,
        }
    }

    pub fn uses(&self, cqn: Cqn) -> bool {
        self.receive_cq == Some(cqn) || self.send.as_ref().is_some_and(|send| send.cq == cqn)
    }

    pub fn raise(&mut self, event: Event) {
        self.listeners
            .values_mut()
            .for_each(|listener| listener.raise(event));
    }

    pub fn reset(&mut self, shared: &mut Shared) {
        self.release_held(shared);
        self.attributes = Attributes::default();
        self.arriving.clear();
        self.half_landed = None;
        self.established = false;
        if let Some(send) = &mut self.send {
            send.reset();
        }
        if let Receives::Own(ring) = &mut self.receives {
            ring.reset();
        }
    }

    /// Enters the error state, and flushes both queues.
    pub fn fail(&mut self, shared: &mut Shared) {
        let before = mem::replace(&mut self.attributes.state, State::Error);
        self.release_held(shared);
        for reception in mem::take(&mut self.arriving).into_values() {
            self.fail_reception(shared, &reception, Syndrome::Flushed);
        }
        self.advance(shared);
        let shares = matches!(self.receives, Receives::Shared(_))
            || matches!(self.transport, Transport::XrcTarget(_));
        if shares && before != State::Error {
            self.raise(Event::LastWqeReached);
        }
    }

    /// Does whatever the QP's state and doorbell record call for.
    pub fn advance(&mut self, shared: &mut Shared) {
        match self.attributes.state {
            State::Reset | State::Init | State::ReadyToReceive => {}
            State::ReadyToSend | State::Drain => self.transmit(shared),
            State::SendError => self.flush_sends(shared),
            State::Error => {
                self.flush_sends(shared);
                self.flush_receives(shared);
            }
        }
    }

    pub fn complete_receive(&mut self, shared: &mut Shared, cqn: Cqn, cqe: Cqe) {
        shared.work += 1;
        match &mut self.held {
            Some(held) if self.attributes.state != State::Error => held.push((cqn, cqe)),
            _ => shared.cqs.stage(cqn, cqe),
        }
    }

    pub fn release_held(&mut self, shared: &mut Shared) {
        for (cqn, cqe) in self.held.as_mut().map(mem::take).unwrap_or_default() {
            shared.cqs.stage(cqn, cqe);
        }
    }

    fn flush_receives(&mut self, shared: &mut Shared) {
        if matches!(self.receives, Receives::Own(_)) {
            while let Some(reception) = self.take_receive(shared, None) {
                self.fail_reception(shared, &reception, Syndrome::Flushed);
            }
        }
    }
}
