//! Between [`Status`] and `ibv_wc_status`.

use crate::sys;
use crate::work::Status;

const PAIRS: [(Status, sys::ibv_wc_status); 13] = [
    (Status::LocalLength, sys::IBV_WC_LOC_LEN_ERR),
    (Status::LocalOperation, sys::IBV_WC_LOC_QP_OP_ERR),
    (Status::LocalProtection, sys::IBV_WC_LOC_PROT_ERR),
    (Status::Flushed, sys::IBV_WC_WR_FLUSH_ERR),
    (Status::WindowBind, sys::IBV_WC_MW_BIND_ERR),
    (Status::BadResponse, sys::IBV_WC_BAD_RESP_ERR),
    (Status::LocalAccess, sys::IBV_WC_LOC_ACCESS_ERR),
    (Status::RemoteInvalidRequest, sys::IBV_WC_REM_INV_REQ_ERR),
    (Status::RemoteAccess, sys::IBV_WC_REM_ACCESS_ERR),
    (Status::RemoteOperation, sys::IBV_WC_REM_OP_ERR),
    (Status::RetriesExceeded, sys::IBV_WC_RETRY_EXC_ERR),
    (Status::ReceiverNotReady, sys::IBV_WC_RNR_RETRY_EXC_ERR),
    (Status::RemoteAborted, sys::IBV_WC_REM_ABORT_ERR),
];

#[cold]
pub fn from_verbs(code: sys::ibv_wc_status) -> Status {
    let known = PAIRS.iter().find(|(_, theirs)| *theirs == code);
    known.map_or(Status::Unknown(code as u8), |(ours, _)| *ours)
}

/// `is_direct` tells that an unknown code is an mlx5 syndrome, which verbs has no number for.
#[cold]
pub fn to_verbs(status: Status, is_direct: bool) -> sys::ibv_wc_status {
    match (status, PAIRS.iter().find(|(ours, _)| *ours == status)) {
        (_, Some((_, theirs))) => *theirs,
        (Status::Unknown(code), None) if !is_direct => code.into(),
        _ => sys::IBV_WC_GENERAL_ERR,
    }
}
