//! Which attributes each change of state takes. The kernel decides; this explains its `EINVAL`.
//!
//! The rules are those of `qp_state_table` in the Linux RDMA core, and of the mlx5 driver for DC.

use super::{QpAttributes, QpKind, QpState};
use crate::sys::{
    IBV_QP_ACCESS_FLAGS as ACCESS, IBV_QP_ALT_PATH as ALTERNATE, IBV_QP_AV as ROUTE,
    IBV_QP_DEST_QPN as PEER, IBV_QP_EN_SQD_ASYNC_NOTIFY as NOTIFY,
    IBV_QP_MAX_DEST_RD_ATOMIC as READS_SERVED, IBV_QP_MAX_QP_RD_ATOMIC as READS_ISSUED,
    IBV_QP_MIN_RNR_TIMER as RNR_TIMER, IBV_QP_PATH_MIG_STATE as MIGRATION, IBV_QP_PATH_MTU as MTU,
    IBV_QP_PKEY_INDEX as PKEY, IBV_QP_PORT as PORT, IBV_QP_QKEY as QKEY,
    IBV_QP_RETRY_CNT as RETRIES, IBV_QP_RNR_RETRY as RNR_RETRIES, IBV_QP_RQ_PSN as RECEIVE_PSN,
    IBV_QP_SQ_PSN as SEND_PSN, IBV_QP_STATE as STATE, IBV_QP_TIMEOUT as TIMEOUT,
};

const RELIABLE_SENDER: u32 = TIMEOUT | RETRIES | RNR_RETRIES | READS_ISSUED;
const RELIABLE_RECEIVER: u32 = READS_SERVED | RNR_TIMER;
const CONNECTION: u32 = ROUTE | MTU | PEER | RECEIVE_PSN;

/// The masks that a transition requires and those that it also allows; `None` if there is none.
fn rule(kind: QpKind, from: QpState, to: QpState) -> Option<(u32, u32)> {
    use QpKind::{
        Datagram, DcInitiator, DcTarget, Ethernet, Reliable, Unreliable, XrcSender, XrcTarget,
    };
    use QpState::{Drained, Error, Init, ReadyToReceive, ReadyToSend, Reset, SendError};

    let at_init = match kind {
        Datagram => PKEY | PORT | QKEY,
        DcInitiator => PKEY | PORT,
        Ethernet => PORT,
        _ => PKEY | PORT | ACCESS,
    };
    let while_running = match kind {
        Datagram => QKEY,
        Unreliable | XrcSender => ACCESS | ALTERNATE | MIGRATION,
        Reliable | XrcTarget => ACCESS | ALTERNATE | MIGRATION | RNR_TIMER,
        DcInitiator | DcTarget => RNR_TIMER,
        Ethernet => 0,
    };
    Some(match (from, to, kind) {
        (Reset, Init, _) => (at_init, 0),
        (Init, ReadyToReceive, DcTarget) => (ROUTE | MTU | RNR_TIMER, 0),
        (_, _, DcTarget) | (Reset, Error, _) => return None,
        (_, Reset | Error, _) => (0, 0),
        (Init, Init, _) => (0, at_init),
        (Init, ReadyToReceive, Ethernet) | (ReadyToReceive, ReadyToSend, Ethernet) => (0, 0),
        (Init, ReadyToReceive, Datagram) => (0, PKEY | QKEY),
        (Init, ReadyToReceive, DcInitiator) => (MTU, PKEY | ROUTE),
        (Init, ReadyToReceive, Unreliable | XrcSender) => (CONNECTION, ALTERNATE | ACCESS | PKEY),
        (Init, ReadyToReceive, _) => (CONNECTION | RELIABLE_RECEIVER, ALTERNATE | ACCESS | PKEY),
        (ReadyToReceive, ReadyToSend, Datagram | Unreliable) => (SEND_PSN, while_running),
        (ReadyToReceive, ReadyToSend, XrcTarget) => (SEND_PSN | TIMEOUT, while_running),
        (ReadyToReceive, ReadyToSend, _) => (SEND_PSN | RELIABLE_SENDER, while_running),
        (ReadyToSend | Drained, ReadyToSend, _) => (0, while_running),
        (SendError, ReadyToSend, _) => (0, while_running & (QKEY | ACCESS)),
        (ReadyToSend, Drained, _) => (0, NOTIFY),
        (Drained, Drained, Datagram) => (0, PKEY | QKEY),
        (Drained, Drained, Unreliable) => (0, ROUTE | PKEY | while_running),
        (Drained, Drained, _) => {
            let timing = RELIABLE_SENDER | RELIABLE_RECEIVER;
            (0, PORT | ROUTE | PKEY | timing | while_running)
        }
        _ => return None,
    })
}

/// The attributes that the move from `from` to `to` cannot do without.
pub fn required(kind: QpKind, from: QpState, to: QpState) -> u32 {
    rule(kind, from, to).map_or(0, |(required, _)| required)
}

/// Why the kernel would refuse `mask` for this transition, if its form is the reason.
pub fn explain(kind: QpKind, from: QpState, to: QpState, mask: u32) -> Option<String> {
    let Some((required, allowed)) = rule(kind, from, to) else {
        return Some(format!("a queue pair cannot go from {from:?} to {to:?}"));
    };
    let (missing, extra) = (required & !mask, mask & !(required | allowed | STATE));
    let (missing, extra) = (QpAttributes::names(missing), QpAttributes::names(extra));
    match (missing.is_empty(), extra.is_empty()) {
        (true, true) => None,
        (false, true) => Some(format!("this transition needs {missing}")),
        (true, false) => Some(format!("this transition does not take {extra}")),
        (false, false) => Some(format!(
            "this transition needs {missing}, and does not take {extra}"
        )),
    }
}
