//! Why a request failed.

/// Why a request failed. Its queue pair is then in the error state; or, after an unreliable or
/// datagram send, in [`SendError`](crate::QpState::SendError), in which it still receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Status {
    /// The message did not fit the posted receive, or the port.
    #[error("local length error: the message is longer than the receive buffer or the port allows")]
    LocalLength,
    /// The device found the request malformed.
    #[error("local operation error: the device found the request malformed")]
    LocalOperation,
    /// A local key does not cover the memory.
    #[error(
        "local protection error: the local key is wrong, belongs to another protection domain, or does not cover the memory"
    )]
    LocalProtection,
    /// The queue pair had failed, or was reset, before this request finished.
    #[error("flushed: the queue pair failed or was reset first; see its earliest failure")]
    Flushed,
    /// A memory window could not be bound or invalidated.
    #[error(
        "window error: it is still bound, was bound by another queue pair, or its region does not allow the access"
    )]
    WindowBind,
    /// The peer's answer broke the protocol.
    #[error("bad response: the peer's answer broke the protocol")]
    BadResponse,
    /// A peer's write with immediate data was refused here.
    #[error("local access error: a peer's write named memory that it may not write")]
    LocalAccess,
    /// The peer refused the request.
    #[error(
        "remote invalid request: the peer's receive buffer is too small, or its queue pair does not allow the operation"
    )]
    RemoteInvalidRequest,
    /// The remote key does not allow this access.
    #[error(
        "remote access error: the remote key is wrong, or its region does not cover the range or allow the access"
    )]
    RemoteAccess,
    /// The peer could not carry out the request.
    #[error("remote operation error: the peer could not carry out the request")]
    RemoteOperation,
    /// The peer never acknowledged the request.
    #[error(
        "retries exceeded: the peer is gone, not connected, or unreachable at its address; on RoCE check that both sides chose GIDs of one version and network"
    )]
    RetriesExceeded,
    /// The peer had no receive posted.
    #[error("receiver not ready: the peer posted no receive in time")]
    ReceiverNotReady,
    /// The peer gave up on the operation.
    #[error("remote abort: the peer gave up on the operation")]
    RemoteAborted,
    /// The verbs provider refused a request of a batch when the batch was rung.
    #[error("the verbs provider refused the request when its batch was rung")]
    Refused,
    /// A code that this library does not know: an mlx5 syndrome on the direct path, an
    /// `ibv_wc_status` on the fallback.
    #[error("unknown completion status {0:#x}")]
    Unknown(u8),
}
