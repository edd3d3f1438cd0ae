//! A queue pair's state and attributes.

use super::{Mtu, Route};
use crate::error::{Error, Result};
use crate::sys;
use crate::work::{Access, PortNumber, Psn, QKey, QpNumber};

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpState {
    /// It takes no requests.
    Reset,
    /// It takes receives, but no packets yet.
    Init,
    /// It takes packets, but does not send.
    ReadyToReceive,
    /// It sends and receives.
    ReadyToSend,
    /// It finishes the sends that it has begun, and holds back the rest.
    Drained,
    /// A send failed on an unreliable transport; receives go on.
    SendError,
    /// It has failed, and flushes every request.
    Error,
}

/// In the order of `ibv_qp_state`.
const STATES: [QpState; 7] = [
    QpState::Reset,
    QpState::Init,
    QpState::ReadyToReceive,
    QpState::ReadyToSend,
    QpState::Drained,
    QpState::SendError,
    QpState::Error,
];

impl QpState {
    pub(super) fn from_verbs(state: sys::ibv_qp_state) -> Self {
        STATES.get(state as usize).copied().unwrap_or(Self::Error)
    }

    pub(super) fn to_verbs(self) -> sys::ibv_qp_state {
        self as sys::ibv_qp_state
    }
}

/// How ready a queue pair is to move to its alternate path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MigrationState {
    /// It has no path to move to.
    Migrated,
    /// It is agreeing on the alternate path with its peer.
    Rearm,
    /// It will move if its path fails.
    Armed,
}

/// In the order of `ibv_mig_state`.
const MIGRATION_STATES: [MigrationState; 3] = [
    MigrationState::Migrated,
    MigrationState::Rearm,
    MigrationState::Armed,
];

/// The path that a connected queue pair moves to when its own fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AlternatePath {
    /// The way to the peer, with the local port.
    pub route: Route,
    /// As [`QpAttributes::pkey_index`].
    pub pkey_index: u16,
    /// As [`QpAttributes::timeout`].
    pub timeout: u8,
}

/// The attributes of a queue pair. A change sets those that are `Some`; a query fills them in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpAttributes {
    /// The state.
    pub state: Option<QpState>,
    /// Whether a move to [`QpState::Drained`] raises an event when the sends have finished.
    pub notify_drained: Option<bool>,
    /// Which of remote read, write and atomics the queue pair serves.
    pub access: Option<Access>,
    /// The position of its partition key in the port's table.
    pub pkey_index: Option<u16>,
    /// Its port.
    pub port: Option<PortNumber>,
    /// The key that a datagram must carry.
    pub qkey: Option<QKey>,
    /// The way to the peer, with the service level and traffic class.
    pub route: Option<Route>,
    /// The MTU of that way.
    pub mtu: Option<Mtu>,
    /// It waits 4.096 µs × 2^`timeout` for an acknowledgement. Up to 31; zero waits for ever.
    pub timeout: Option<u8>,
    /// How often it sends again after a time-out, up to 7.
    pub retries: Option<u8>,
    /// How often it sends again when the peer has no receive, up to 7, which means for ever.
    pub rnr_retries: Option<u8>,
    /// The sequence number that it expects next.
    pub receive_psn: Option<Psn>,
    /// The most reads and atomics that it has under way.
    pub reads_issued: Option<u8>,
    /// The path to move to when its own fails.
    pub alternate_path: Option<AlternatePath>,
    /// How long a peer should wait when it finds no receive, as InfiniBand's code from 0 to 31.
    pub rnr_timer: Option<u8>,
    /// The sequence number that it sends next.
    pub send_psn: Option<Psn>,
    /// The most reads and atomics that it serves at a time.
    pub reads_served: Option<u8>,
    /// How ready it is to move to the alternate path.
    pub migration: Option<MigrationState>,
    /// The peer's queue pair.
    pub peer: Option<QpNumber>,
    /// A cap on its sending rate in kbit/s, where the device paces this transport. Not queried.
    pub rate_limit: Option<u32>,
}

/// Lists each attribute once: its field, its mask bit, and how it is written for verbs.
macro_rules! verbs_form {
    ($($field:ident: $bit:ident, |$raw:ident, $value:ident| $write:expr;)*) => {
        impl QpAttributes {
            pub(super) fn to_verbs(self) -> (sys::ibv_qp_attr, u32) {
                let (mut raw, mut mask) = (sys::ibv_qp_attr::default(), 0);
                $(if let Some($value) = self.$field {
                    let $raw = &mut raw;
                    $write;
                    mask |= sys::$bit;
                })*
                (raw, mask)
            }

            /// The fields that `mask` stands for.
            pub(super) fn names(mask: u32) -> String {
                let all = [$((sys::$bit, concat!("`", stringify!($field), "`"))),*];
                let set = all.iter().filter(|(bit, _)| mask & bit != 0);
                set.map(|(_, name)| *name).collect::<Vec<&str>>().join(", ")
            }
        }
    };
}

verbs_form! {
    state: IBV_QP_STATE, |raw, value| raw.qp_state = value as u32;
    notify_drained: IBV_QP_EN_SQD_ASYNC_NOTIFY, |raw, value| raw.en_sqd_async_notify = value.into();
    access: IBV_QP_ACCESS_FLAGS, |raw, value| raw.qp_access_flags = value.bits();
    pkey_index: IBV_QP_PKEY_INDEX, |raw, value| raw.pkey_index = value;
    port: IBV_QP_PORT, |raw, value| raw.port_num = value.get();
    qkey: IBV_QP_QKEY, |raw, value| raw.qkey = value.get();
    route: IBV_QP_AV, |raw, value| raw.ah_attr = value.to_verbs();
    mtu: IBV_QP_PATH_MTU, |raw, value| raw.path_mtu = value.to_verbs();
    timeout: IBV_QP_TIMEOUT, |raw, value| raw.timeout = value;
    retries: IBV_QP_RETRY_CNT, |raw, value| raw.retry_cnt = value;
    rnr_retries: IBV_QP_RNR_RETRY, |raw, value| raw.rnr_retry = value;
    receive_psn: IBV_QP_RQ_PSN, |raw, value| raw.rq_psn = value.get();
    reads_issued: IBV_QP_MAX_QP_RD_ATOMIC, |raw, value| raw.max_rd_atomic = value;
    alternate_path: IBV_QP_ALT_PATH, |raw, value| {
        raw.alt_ah_attr = value.route.to_verbs();
        raw.alt_port_num = value.route.port.get();
        raw.alt_pkey_index = value.pkey_index;
        raw.alt_timeout = value.timeout;
    };
    rnr_timer: IBV_QP_MIN_RNR_TIMER, |raw, value| raw.min_rnr_timer = value;
    send_psn: IBV_QP_SQ_PSN, |raw, value| raw.sq_psn = value.get();
    reads_served: IBV_QP_MAX_DEST_RD_ATOMIC, |raw, value| raw.max_dest_rd_atomic = value;
    migration: IBV_QP_PATH_MIG_STATE, |raw, value| raw.path_mig_state = value as u32;
    peer: IBV_QP_DEST_QPN, |raw, value| raw.dest_qp_num = value.get();
    rate_limit: IBV_QP_RATE_LIMIT, |raw, value| raw.rate_limit = value;
}

impl QpAttributes {
    /// A change of state alone, to which other attributes can be added.
    pub fn to(state: QpState) -> Self {
        Self {
            state: Some(state),
            ..Self::default()
        }
    }

    pub(crate) fn from_verbs(raw: &sys::ibv_qp_attr) -> Self {
        Self {
            state: STATES.get(raw.qp_state as usize).copied(),
            notify_drained: Some(raw.en_sqd_async_notify != 0),
            access: Some(Access::from_bits_truncate(raw.qp_access_flags) & Access::REMOTE),
            pkey_index: Some(raw.pkey_index),
            port: Some(PortNumber::new(raw.port_num)),
            qkey: Some(QKey::new(raw.qkey)),
            route: Some(Route::from_verbs(&raw.ah_attr)),
            mtu: (raw.path_mtu != 0).then(|| Mtu::from_verbs(raw.path_mtu)),
            timeout: Some(raw.timeout),
            retries: Some(raw.retry_cnt),
            rnr_retries: Some(raw.rnr_retry),
            receive_psn: Some(Psn::new(raw.rq_psn)),
            reads_issued: Some(raw.max_rd_atomic),
            alternate_path: (raw.alt_port_num != 0).then(|| AlternatePath {
                route: Route::from_verbs(&raw.alt_ah_attr),
                pkey_index: raw.alt_pkey_index,
                timeout: raw.alt_timeout,
            }),
            rnr_timer: Some(raw.min_rnr_timer),
            send_psn: Some(Psn::new(raw.sq_psn)),
            reads_served: Some(raw.max_dest_rd_atomic),
            migration: MIGRATION_STATES.get(raw.path_mig_state as usize).copied(),
            peer: Some(QpNumber::new(raw.dest_qp_num)),
            rate_limit: None,
        }
    }

    /// Refuses values that do not fit their fields, which a driver might cut short in silence.
    pub(super) fn check_ranges(&self, device: &super::DeviceInfo) -> Result<()> {
        const NUMBER: u32 = 0xff_ffff;
        let small = |value: Option<u8>| -> Option<u32> { value.map(u32::from) };
        let ranges: [(&str, Option<u32>, u32); 10] = [
            ("`timeout`", small(self.timeout), 31),
            ("`retries`", small(self.retries), 7),
            ("`rnr_retries`", small(self.rnr_retries), 7),
            ("`rnr_timer`", small(self.rnr_timer), 31),
            (
                "`reads_issued`",
                small(self.reads_issued),
                device.max_reads_issued.into(),
            ),
            (
                "`reads_served`",
                small(self.reads_served),
                device.max_reads_served.into(),
            ),
            (
                "`port`",
                small(self.port.map(PortNumber::get)),
                device.port_count.into(),
            ),
            ("`receive_psn`", self.receive_psn.map(Psn::get), NUMBER),
            ("`send_psn`", self.send_psn.map(Psn::get), NUMBER),
            ("`peer`", self.peer.map(QpNumber::get), NUMBER),
        ];
        for (name, value, most) in ranges {
            Error::check_range(name, value.unwrap_or(0) as usize, 0, most as usize)?;
        }
        let alternate = self.alternate_path.map(|path| path.route);
        self.route
            .iter()
            .chain(&alternate)
            .try_for_each(Route::check)
    }
}
