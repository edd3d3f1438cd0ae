//! Which attributes each change of state requires and allows, as Linux checks them.

use crate::card::qp::{State, Transport};

bitflags::bitflags! {
    /// `enum ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Mask: u32 {
        const STATE = 1;
        const CURRENT_STATE = 1 << 1;
        const ANNOUNCE_DRAIN = 1 << 2;
        const ACCESS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const PATH = 1 << 7;
        const MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRIES = 1 << 10;
        const RNR_RETRIES = 1 << 11;
        const RECEIVE_PSN = 1 << 12;
        const READS_OUT = 1 << 13;
        const ALTERNATE_PATH = 1 << 14;
        const RNR_TIMER = 1 << 15;
        const SEND_PSN = 1 << 16;
        const READS_IN = 1 << 17;
        const MIGRATION = 1 << 18;
        const CAPACITY = 1 << 19;
        const PEER = 1 << 20;
    }
}

/// Whether `mask` may take a QP from one state to another.
pub fn is_allowed(transport: Transport, from: State, to: State, mask: Mask) -> bool {
    let rule = match transport {
        Transport::DcInitiator => dc_initiator(from, to),
        Transport::DcTarget { .. } => dc_target(from, to),
        Transport::Raw(_) => raw(from, to),
        _ => standard(transport, from, to),
    };
    rule.is_some_and(|(required, optional)| {
        mask.contains(required) && (required | optional | Mask::STATE).contains(mask)
    })
}

/// The required attributes, and the optional ones.
type Rule = Option<(Mask, Mask)>;

const NONE: Mask = Mask::empty();

fn standard(transport: Transport, from: State, to: State) -> Rule {
    use State::*;

    let datagram = transport == Transport::Datagram;
    let target = matches!(transport, Transport::XrcTarget(_));
    let requests = matches!(transport, Transport::Reliable | Transport::XrcInitiator);
    let responds = transport == Transport::Reliable || target;
    let when = |condition: bool, mask: Mask| if condition { mask } else { NONE };

    // A datagram QP guards itself with a Q_Key, and a connected one with access flags.
    let guard = if datagram { Mask::QKEY } else { Mask::ACCESS };
    let placement = guard | Mask::PKEY_INDEX | Mask::PORT;
    let retrying = when(
        requests,
        Mask::RETRIES | Mask::RNR_RETRIES | Mask::READS_OUT,
    ) | when(transport.is_reliable(), Mask::TIMEOUT);
    let responding = when(responds, Mask::READS_IN | Mask::RNR_TIMER);
    let running = guard | Mask::CURRENT_STATE | when(responds, Mask::RNR_TIMER);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (NONE, NONE),
        (Reset, Init) => (placement, NONE),
        (Init, Init) => (NONE, placement),
        (Init, ReadyToReceive) => {
            let connection = Mask::PATH | Mask::MTU | Mask::PEER | Mask::RECEIVE_PSN;
            (
                when(!datagram, connection) | responding,
                guard | Mask::PKEY_INDEX,
            )
        }
        (ReadyToReceive, ReadyToSend) => (Mask::SEND_PSN | retrying, running),
        (ReadyToSend | Drain, ReadyToSend) => (NONE, running),
        (ReadyToSend, Drain) => (NONE, Mask::ANNOUNCE_DRAIN),
        (Drain, Drain) => {
            let path = when(!datagram, Mask::PATH) | when(transport.is_reliable(), Mask::PORT);
            (
                NONE,
                guard | Mask::PKEY_INDEX | path | retrying | responding,
            )
        }
        (SendError, ReadyToSend) => (NONE, guard | Mask::CURRENT_STATE),
        _ => return None,
    })
}

/// The driver can neither drain a raw QP nor revive its failed send queue.
fn raw(from: State, to: State) -> Rule {
    use State::*;

    match (from, to) {
        (Reset, Error) => None,
        (Reset, Init) => Some((Mask::PORT, NONE)),
        (_, Reset | Error)
        | (Init, Init | ReadyToReceive)
        | (ReadyToReceive | ReadyToSend, ReadyToSend) => Some((NONE, NONE)),
        _ => None,
    }
}

fn dc_initiator(from: State, to: State) -> Rule {
    use State::*;

    let placement = Mask::PKEY_INDEX | Mask::PORT;
    let retrying = Mask::TIMEOUT | Mask::RETRIES | Mask::RNR_RETRIES | Mask::READS_OUT;
    let (required, optional) = match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (NONE, NONE),
        (Reset, Init) => (placement, NONE),
        (Init, Init) => (NONE, placement),
        (Init, ReadyToReceive) => (Mask::MTU, Mask::PKEY_INDEX | Mask::PATH),
        (ReadyToReceive, ReadyToSend) => (retrying | Mask::SEND_PSN, Mask::RNR_TIMER),
        (ReadyToSend, ReadyToSend) => (NONE, Mask::RNR_TIMER),
        _ => return None,
    };
    Some((required | Mask::STATE, optional))
}

fn dc_target(from: State, to: State) -> Rule {
    let required = match (from, to) {
        (State::Reset, State::Init) => Mask::ACCESS | Mask::PKEY_INDEX | Mask::PORT,
        (State::Init, State::ReadyToReceive) => Mask::RNR_TIMER | Mask::PATH | Mask::MTU,
        _ => return None,
    };
    Some((required | Mask::STATE, NONE))
}
