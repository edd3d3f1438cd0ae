//! The verbs queue pair.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::handle::{Handle, check};
use super::memlock::pinning_error;
use super::{
    Cq, ProtectionDomain, QpAttributes, QpState, Srq, ThreadDomain, XrcDomain, misfit, opened_qp,
    transition,
};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::work::{DcKey, Gid, Lid, QpNumber};

/// The transport of a queue pair, and which end of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpKind {
    /// Reliable connected (RC).
    Reliable,
    /// Unreliable connected (UC).
    Unreliable,
    /// Unreliable datagram (UD).
    Datagram,
    /// The sending end of an extended reliable connection (XRC).
    XrcSender,
    /// The receiving end of an extended reliable connection.
    XrcTarget,
    /// The sending end of the dynamically connected transport (DC).
    DcInitiator,
    /// The receiving end of the dynamically connected transport.
    DcTarget,
    /// Raw Ethernet.
    Ethernet,
}

impl QpKind {
    fn verbs_type(self) -> sys::ibv_qp_type {
        match self {
            Self::Reliable => sys::IBV_QPT_RC,
            Self::Unreliable => sys::IBV_QPT_UC,
            Self::Datagram => sys::IBV_QPT_UD,
            Self::Ethernet => sys::IBV_QPT_RAW_PACKET,
            Self::XrcSender => sys::IBV_QPT_XRC_SEND,
            Self::XrcTarget => sys::IBV_QPT_XRC_RECV,
            Self::DcInitiator | Self::DcTarget => sys::IBV_QPT_DRIVER,
        }
    }

    /// The widest requests that the direct path sizes its ring for. Left to itself, libmlx5 would
    /// size every entry for a window bind, and so double the ring.
    fn widest_requests(self, has_atomics: bool) -> u32 {
        match self {
            Self::Datagram | Self::Ethernet => sys::IBV_QP_EX_WITH_SEND,
            Self::Unreliable => sys::IBV_QP_EX_WITH_RDMA_WRITE,
            _ if has_atomics => sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
            _ => sys::IBV_QP_EX_WITH_RDMA_WRITE,
        }
    }
}

pub type QpCapacity = sys::ibv_qp_cap;
pub type QpLayout = sys::mlx5dv_qp;

pub struct QpSpec<'a> {
    pub kind: QpKind,
    pub domain: &'a ThreadDomain,
    pub send_cq: &'a Arc<Cq>,
    pub receive_cq: &'a Arc<Cq>,
    pub srq: Option<&'a Srq>,
    pub capacity: QpCapacity,
    pub direct: bool,
    pub dc_key: DcKey,
}

/// What a queue pair keeps alive. A shared receive queue is kept alive by the queue pair's owner.
#[allow(dead_code)]
pub(super) enum Parents {
    Queues(ThreadDomain, Arc<Cq>, Arc<Cq>),
    Xrc(XrcDomain),
    Adopted(ProtectionDomain),
}

pub struct Qp {
    handle: Handle<sys::ibv_qp, Parents>,
    context: Arc<Context>,
    kind: QpKind,
    /// libmlx5 opened it, and would crash in destroying or resetting it.
    opened_by_mlx5: bool,
    groups: Vec<(Gid, Lid)>,
}

impl Qp {
    /// Gives the capacity that the provider granted as well.
    pub fn new(spec: &QpSpec<'_>) -> Result<(Self, QpCapacity)> {
        let context = spec.domain.protection().context();
        let mut attributes = sys::ibv_qp_init_attr_ex {
            send_cq: spec.send_cq.as_ptr(),
            recv_cq: spec.receive_cq.as_ptr(),
            srq: spec.srq.map_or(std::ptr::null_mut(), Srq::as_ptr),
            cap: spec.capacity,
            qp_type: spec.kind.verbs_type(),
            comp_mask: sys::IBV_QP_INIT_ATTR_PD,
            pd: spec.domain.as_ptr(),
            ..Default::default()
        };
        if spec.direct && spec.kind != QpKind::DcTarget {
            attributes.comp_mask |= sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            attributes.send_ops_flags = spec.kind.widest_requests(context.info.has_atomics).into();
        }
        let (send_cq, receive_cq) = (spec.send_cq.clone(), spec.receive_cq.clone());
        let parents = Parents::Queues(spec.domain.clone(), send_cq, receive_cq);
        // SAFETY: the handle and its owner keep everything that the attributes name alive.
        let handle = unsafe {
            let qp = match context.info.is_mlx5 {
                true => sys::mlx5dv_create_qp(context.as_ptr(), &mut attributes, &mut mlx5(spec)),
                false => sys::ibv_create_qp_ex(context.as_ptr(), &mut attributes),
            };
            Handle::new(qp, sys::ibv_destroy_qp, parents)
        }
        .map_err(|cause| creation_error(spec, cause))?;
        Ok((
            Self::from_handle(handle, context, spec.kind),
            attributes.cap,
        ))
    }

    /// Makes an XRC target, or opens the one that has `number`.
    pub fn xrc_target(domain: &XrcDomain, number: Option<QpNumber>) -> Result<Self> {
        let (context, kind) = (domain.context(), QpKind::XrcTarget);
        let mut fresh = sys::ibv_qp_init_attr_ex {
            qp_type: kind.verbs_type(),
            comp_mask: sys::IBV_QP_INIT_ATTR_XRCD,
            xrcd: domain.as_ptr(),
            ..Default::default()
        };
        let mut existing = sys::ibv_qp_open_attr {
            comp_mask: sys::IBV_QP_OPEN_ATTR_NUM
                | sys::IBV_QP_OPEN_ATTR_XRCD
                | sys::IBV_QP_OPEN_ATTR_TYPE,
            qp_num: number.unwrap_or_default().get(),
            xrcd: domain.as_ptr(),
            qp_type: kind.verbs_type(),
            ..Default::default()
        };
        let opened_by_mlx5 = number.is_some() && context.info.is_mlx5;
        let destroy = match opened_by_mlx5 {
            true => opened_qp::close,
            false => sys::ibv_destroy_qp,
        };
        // SAFETY: the handle keeps the domain alive.
        let handle = unsafe {
            let qp = match number {
                None => sys::ibv_create_qp_ex(context.as_ptr(), &mut fresh),
                Some(_) => sys::ibv_open_qp(context.as_ptr(), &mut existing),
            };
            Handle::new(qp, destroy, Parents::Xrc(domain.clone()))
        }
        .map_err(|cause| match number {
            None => Error::os("ibv_create_qp for an XRC target", cause),
            Some(number) => Error::os("ibv_open_qp", cause).explained(
                ErrorKind::InvalidInput,
                format_args!("this XRC domain must already have a target numbered {number}"),
            ),
        })?;
        Ok(Self {
            opened_by_mlx5,
            ..Self::from_handle(handle, context, kind)
        })
    }

    pub(super) fn from_handle(
        handle: Handle<sys::ibv_qp, Parents>,
        context: &Arc<Context>,
        kind: QpKind,
    ) -> Self {
        Self {
            handle,
            context: context.clone(),
            kind,
            opened_by_mlx5: false,
            groups: Vec::new(),
        }
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut sys::ibv_qp {
        self.handle.as_ptr()
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn kind(&self) -> QpKind {
        self.kind
    }

    /// An XRC target has none.
    pub fn domain(&self) -> Option<&ProtectionDomain> {
        match self.handle.needs() {
            Parents::Queues(domain, ..) => Some(domain.protection()),
            Parents::Adopted(domain) => Some(domain),
            Parents::Xrc(_) => None,
        }
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.handle.needs(), Parents::Adopted(_))
    }

    /// A DC target has a number only once it is ready to receive.
    pub fn number(&self) -> QpNumber {
        // SAFETY: the queue pair is live, and only `modify`, which borrows it mutably, writes this.
        QpNumber::new(unsafe { (*self.as_ptr()).qp_num })
    }

    pub fn query(&self) -> Result<QpAttributes> {
        let (mut raw, mut unused) = (sys::ibv_qp_attr::default(), Default::default());
        let mask = match self.kind {
            // The driver refuses to be asked for anything that a DC target lacks.
            QpKind::DcTarget => {
                let at = |from: QpState, to: QpState| transition::required(self.kind, from, to);
                sys::IBV_QP_STATE
                    | at(QpState::Reset, QpState::Init)
                    | at(QpState::Init, QpState::ReadyToReceive)
            }
            _ => (sys::IBV_QP_DEST_QPN << 1) - 1,
        };
        // SAFETY: the queue pair is live, and both places are valid for the answer.
        let code =
            unsafe { sys::ibv_query_qp(self.as_ptr(), &mut raw, mask as c_int, &mut unused) };
        check(code, format_args!("ibv_query_qp on {}", self.number()))?;
        Ok(QpAttributes::from_verbs(&raw))
    }

    pub fn modify(&mut self, change: &QpAttributes) -> Result<()> {
        if self.opened_by_mlx5 && change.state == Some(QpState::Reset) {
            return Err(Error::unsupported(
                "libmlx5 cannot reset an XRC target that was opened; reset it where it was made",
            ));
        }
        change.check_ranges(&self.context.info)?;
        self.apply(change, u32::MAX)
    }

    /// Moves from `from` to `to` with just those of `settings` that this transition requires.
    pub fn advance(&mut self, from: QpState, to: QpState, settings: &QpAttributes) -> Result<()> {
        let change = QpAttributes {
            state: Some(to),
            ..*settings
        };
        change.check_ranges(&self.context.info)?;
        let mut wanted = sys::IBV_QP_STATE | transition::required(self.kind, from, to);
        if self.kind == QpKind::DcInitiator && to == QpState::ReadyToReceive {
            // Optional, but on RoCE it is where the source GID comes from.
            wanted |= sys::IBV_QP_AV;
        }
        self.apply(&change, wanted)
    }

    /// Sets those attributes of `change` that are in the mask `wanted`.
    fn apply(&mut self, change: &QpAttributes, wanted: u32) -> Result<()> {
        let (mut raw, present) = change.to_verbs();
        let (mask, to) = (present & wanted, change.state);
        // Soft-RoCE takes any index.
        if mask & sys::IBV_QP_PKEY_INDEX != 0 && raw.pkey_index != 0 {
            let checked = mask & (sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT);
            let port = self.query().ok().and_then(|now| now.port);
            if let Some(cause) = misfit::explain(&self.context, change, checked, port) {
                return Err(Error::new(ErrorKind::Transition, cause));
            }
        }
        let (number, device) = (self.number(), self.context.name());
        // SAFETY: the queue pair is live, and `raw` holds what `mask` names.
        let code = unsafe { sys::ibv_modify_qp(self.as_ptr(), &mut raw, mask as c_int) };
        let action = format_args!("ibv_modify_qp on {device} queue pair {number}");
        let Err(error) = check(code, action) else {
            if to == Some(QpState::Reset) {
                self.context.forget_last_receive(number);
            }
            return Ok(());
        };
        let now = self.query().unwrap_or_default();
        let Some(from) = now.state else {
            return Err(error);
        };
        let to = to.unwrap_or(from);
        let cause = transition::explain(self.kind, from, to, mask)
            .or_else(|| misfit::explain(&self.context, change, mask, now.port))
            .unwrap_or_else(|| {
                let names = QpAttributes::names(mask);
                format!("the device refused the value of one of {names}")
            });
        Err(error.explained(
            ErrorKind::Transition,
            format_args!("going from {from:?} to {to:?}, {cause}"),
        ))
    }

    /// Fails the queue pair, and waits until it has given back every shared receive that it took.
    pub fn stop_shared_receives(&mut self) {
        const PATIENCE: Duration = Duration::from_secs(1);
        // A DC target has no error state; destroying it drains it.
        if self.kind == QpKind::DcTarget {
            return;
        }
        let state = self.query().ok().and_then(|now| now.state);
        if !matches!(state, None | Some(QpState::Reset | QpState::Init))
            && self.modify(&QpAttributes::to(QpState::Error)).is_ok()
        {
            self.context.await_last_receive(self.number(), PATIENCE);
        }
    }

    pub fn attach(&mut self, gid: Gid, lid: Lid) -> Result<()> {
        if !self.groups.contains(&(gid, lid)) {
            let raw = sys::ibv_gid { raw: gid.get() };
            // SAFETY: the queue pair is live.
            let code = unsafe { sys::ibv_attach_mcast(self.as_ptr(), &raw, lid.get()) };
            check(code, format_args!("ibv_attach_mcast to {gid}"))?;
            self.groups.push((gid, lid));
        }
        Ok(())
    }

    pub fn detach(&mut self, gid: Gid, lid: Lid) -> Result<()> {
        let Some(position) = self.groups.iter().position(|&group| group == (gid, lid)) else {
            let message = format!("the queue pair is not attached to the group {gid}");
            return Err(Error::invalid(message));
        };
        let raw = sys::ibv_gid { raw: gid.get() };
        // SAFETY: the queue pair is live.
        let code = unsafe { sys::ibv_detach_mcast(self.as_ptr(), &raw, lid.get()) };
        check(code, format_args!("ibv_detach_mcast from {gid}"))?;
        self.groups.swap_remove(position);
        Ok(())
    }

    pub fn layout(&self) -> Result<QpLayout> {
        // libmlx5 would follow a null pointer for a DC target, which has no rings.
        if self.kind == QpKind::DcTarget {
            return Err(Error::invalid("a DC target has no rings"));
        }
        let mut layout = QpLayout::default();
        let mut objects = sys::mlx5dv_obj::default();
        objects.qp.in_ = self.as_ptr();
        objects.qp.out = &mut layout;
        // SAFETY: both pointers are valid; the call refuses a queue pair that is not libmlx5's.
        let code = unsafe { sys::mlx5dv_init_obj(&mut objects, sys::MLX5DV_OBJ_QP.into()) };
        check(code, "mlx5dv_init_obj on a queue pair").map(|()| layout)
    }

    /// An adopted one is reset, and left to the program. False means that the device may still use
    /// its buffers.
    #[must_use]
    pub fn destroy(mut self) -> bool {
        for (gid, lid) in self.groups.clone() {
            // A group that stays attached makes the destroy fail, which is reported.
            let _ = self.detach(gid, lid);
        }
        if self.is_adopted() {
            return self.modify(&QpAttributes::to(QpState::Reset)).is_ok();
        }
        let number = self.number();
        let destroyed = self.handle.destroy();
        self.context.forget_last_receive(number);
        destroyed
    }
}

fn mlx5(spec: &QpSpec<'_>) -> sys::mlx5dv_qp_init_attr {
    let mut attributes = sys::mlx5dv_qp_init_attr {
        comp_mask: sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
        // Otherwise the CPU would have to copy short payloads to addresses that it may not own,
        // such as offsets into device memory.
        create_flags: sys::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
        ..Default::default()
    };
    let dc = &mut attributes.dc_init_attr;
    match spec.kind {
        QpKind::DcInitiator => dc.dc_type = sys::MLX5DV_DCTYPE_DCI,
        QpKind::DcTarget => {
            dc.dc_type = sys::MLX5DV_DCTYPE_DCT;
            dc.__bindgen_anon_1.dct_access_key = spec.dc_key.get();
        }
        _ => return attributes,
    }
    attributes.comp_mask |= u64::from(sys::MLX5DV_QP_INIT_ATTR_MASK_DC);
    attributes
}

fn creation_error(spec: &QpSpec<'_>, cause: std::io::Error) -> Error {
    let (device, wanted) = (spec.domain.protection().context().name(), &spec.capacity);
    let action = format_args!("ibv_create_qp ({:?}) on {device}", spec.kind);
    if spec.kind == QpKind::Ethernet && cause.raw_os_error() == Some(libc::EPERM) {
        return super::flow::explain_permission(Error::os(action, cause));
    }
    let error = pinning_error(action, cause);
    if error.os_error() != Some(libc::EINVAL) {
        return error;
    }
    error.explained(
        ErrorKind::Limit,
        format_args!(
            "send_depth {} with max_inline {} and max_gather {}, or receive_depth {} with \
             max_scatter {}, is more than the device allows; wider requests leave room for fewer",
            wanted.max_send_wr,
            wanted.max_inline_data,
            wanted.max_send_sge,
            wanted.max_recv_wr,
            wanted.max_recv_sge
        ),
    )
}
