//! The receiving end of an XRC connection.

use std::fmt;

use super::connection::{Connection, Identity};
use super::core::Aim;
use super::{ConnectOptions, Endpoint};
use crate::error::Result;
use crate::fallback;
use crate::mlx5::wqe::{self, Segment};
use crate::verbs::{Qp, QpAttributes, QpState, XrcDomain};
use crate::work::{DcKey, GidIndex, PortNumber, QKey, QpNumber, SrqNumber};

/// The end of an XRC connection that delivers to every receive queue of its [`XrcDomain`], in
/// whichever process of this host. It has no queues of its own, so it can cross threads.
///
/// It lives until every process that made or opened it has dropped it.
pub struct XrcTarget {
    connection: Connection,
}

impl XrcTarget {
    /// A target on the first active port, with its default GID.
    pub fn new(domain: &XrcDomain) -> Result<Self> {
        Self::on_port(domain, None, None)
    }

    /// A target on the given port and GID, or the default where one is `None`.
    pub fn on_port(
        domain: &XrcDomain,
        port: Option<PortNumber>,
        gid: Option<GidIndex>,
    ) -> Result<Self> {
        let mut target = Self::over(Qp::xrc_target(domain, None)?, port, gid)?;
        target.connection.start()?;
        Ok(target)
    }

    /// Takes a share in the target numbered `number`, which another process made and connects.
    pub fn open(domain: &XrcDomain, number: QpNumber) -> Result<Self> {
        let qp = Qp::xrc_target(domain, Some(number))?;
        let now = qp.query()?;
        let mut target = Self::over(qp, now.port.filter(|port| port.get() != 0), None)?;
        target.connection.state = now.state.unwrap_or(QpState::Error);
        Ok(target)
    }

    fn over(qp: Qp, port: Option<PortNumber>, gid: Option<GidIndex>) -> Result<Self> {
        let identity = Identity {
            local: qp.context().local_port(port, gid)?,
            pkey_index: 0,
            qkey: QKey::default(),
            dc_key: DcKey::default(),
            options: ConnectOptions::new(),
        };
        let connection = Connection::new(qp, identity);
        Ok(Self { connection })
    }

    /// Its number, by which other processes [`open`](Self::open) it.
    pub fn number(&self) -> QpNumber {
        self.connection.qp.number()
    }

    /// What the sender needs to connect to it.
    pub fn endpoint(&self) -> Endpoint {
        self.connection.endpoint()
    }

    /// Connects to the endpoint of an XRC sender.
    pub fn connect(&mut self, sender: &Endpoint) -> Result<()> {
        self.connect_with(sender, &ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with `options`.
    pub fn connect_with(&mut self, sender: &Endpoint, options: &ConnectOptions) -> Result<()> {
        self.connection.connect(sender, options).map(drop)
    }

    /// Asks the device for its attributes.
    pub fn query(&self) -> Result<QpAttributes> {
        self.connection.qp.query()
    }

    /// Sets the attributes that are `Some`. A refusal names the one at fault.
    pub fn modify(&mut self, change: &QpAttributes) -> Result<()> {
        self.connection.modify(change)
    }

    /// Makes it as good as new, so that it can connect again with its new endpoint.
    pub fn reset(&mut self) -> Result<()> {
        self.modify(&QpAttributes::to(QpState::Reset))?;
        self.connection.start()
    }
}

impl fmt::Debug for XrcTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("XrcTarget").field(&self.number()).finish()
    }
}

impl Aim for SrqNumber {
    const SEGMENTS: usize = 1;

    #[inline(always)]
    fn segments(&self) -> impl AsRef<[Segment]> {
        [wqe::xrc(*self)]
    }

    #[inline(always)]
    fn for_verbs(&self) -> fallback::Aim<'_> {
        fallback::Aim::Xrc(*self)
    }
}
