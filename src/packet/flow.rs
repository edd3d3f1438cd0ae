//! What brings frames to a receiver: attached rules, and subscriptions to UDP groups.

use std::net::{IpAddr, SocketAddr};
use std::{fmt, io};

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use super::{Receiver, Rule};
use crate::queue::FrameQueue;
use crate::{Error, Result, verbs};

/// An attached [`Rule`]. Dropping it detaches the rule.
#[must_use = "the rule is detached when this is dropped"]
pub struct Flow {
    _flow: verbs::Flow<FrameQueue>,
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flow").finish_non_exhaustive()
    }
}

/// A flow for a UDP group and port, with the kernel's membership of the group. Dropping it ends both.
#[derive(Debug)]
#[must_use = "the subscription ends when this is dropped"]
pub struct Subscription {
    group: SocketAddr,
    _membership: Option<Socket>,
    _flow: Flow,
}

impl Subscription {
    /// The group and port.
    pub fn group(&self) -> SocketAddr {
        self.group
    }
}

impl Receiver {
    /// Steers the frames that match `rule` here, until the flow is dropped.
    ///
    /// A rule whose fields contradict each other is refused, with the reason.
    pub fn attach(&self, rule: &Rule) -> Result<Flow> {
        let flow = verbs::Flow::new(&self.ring.queue, self.interface.port(), &rule.spec()?)?;
        Ok(Flow { _flow: flow })
    }

    /// Brings the UDP datagrams for a group and port here, tagged or not, and has the kernel join
    /// the group so that the switch sends them. For a unicast address there is nothing to join.
    pub fn subscribe(&self, group: SocketAddr) -> Result<Subscription> {
        if group.port() == 0 || group.ip().is_unspecified() {
            return Err(Error::invalid(format!(
                "a subscription needs an address and a port, not {group}"
            )));
        }
        let flow = self.attach(&Rule::udp_to(group))?;
        let membership = group
            .ip()
            .is_multicast()
            .then(|| join(group, self.interface.index()));
        let membership = membership.transpose().map_err(|cause| {
            Error::os(
                format_args!("joining {} on {}", group.ip(), self.interface.name()),
                cause,
            )
        })?;
        Ok(Subscription {
            group,
            _flow: flow,
            _membership: membership,
        })
    }
}

/// The socket is bound to no port, so it receives nothing; it only holds the membership.
fn join(group: SocketAddr, interface: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(group), Type::DGRAM, None)?;
    match group.ip() {
        IpAddr::V4(ip) => {
            socket.join_multicast_v4_n(&ip, &InterfaceIndexOrAddress::Index(interface))?
        }
        IpAddr::V6(ip) => socket.join_multicast_v6(&ip, interface)?,
    }
    Ok(socket)
}
