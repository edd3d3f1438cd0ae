//! Where datagram and DC requests go, who a datagram came from, and multicast groups.

use std::fmt;
use std::marker::PhantomData;
use std::net::Ipv4Addr;
use std::sync::Arc;

use super::connection::route;
use super::core::Aim;
use super::transport::{Datagram, DcInitiator, Transport};
use super::{ConnectOptions, Endpoint, QueuePair};
use crate::error::{Error, Result};
use crate::fallback;
use crate::mlx5::wqe::{self, Credential, Segment};
use crate::verbs::{AddressHandle, DomainId, LinkLayer, Route};
use crate::work::{Details, GRH_BYTES, Gid, Lid, QKey, QpNumber};

const MULTICAST_QP: QpNumber = QpNumber::new(0xff_ffff);

/// A peer of a datagram queue pair, or as `Destination<DcInitiator>` of a DC initiator, ready to be sent to.
///
/// Making one can take a system call, so keep it. It serves every queue pair of its transport, port
/// and protection domain, on any thread.
pub struct Destination<T = Datagram> {
    vector: [Segment; 3],
    domain: DomainId,
    handle: Arc<AddressHandle>,
    qp: QpNumber,
    qkey: QKey,
    transport: PhantomData<fn() -> T>,
}

impl<T> Clone for Destination<T> {
    fn clone(&self) -> Self {
        Self {
            handle: self.handle.clone(),
            ..*self
        }
    }
}

impl<T> fmt::Debug for Destination<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Destination").field(&self.qp).finish()
    }
}

impl<T> Aim for &Destination<T> {
    const SEGMENTS: usize = 3;

    #[inline(always)]
    fn segments(&self) -> impl AsRef<[Segment]> {
        &self.vector
    }

    #[inline(always)]
    fn for_verbs(&self) -> fallback::Aim<'_> {
        fallback::Aim::Datagram(&self.handle, self.qp, self.qkey)
    }

    #[inline(always)]
    fn belongs_to(&self, domain: DomainId) -> bool {
        self.domain == domain
    }
}

/// Who sent a datagram. It can be the key of a map of [`Destination`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SenderAddress {
    /// The sender's queue pair.
    pub qp: QpNumber,
    /// The sender's LID. It means nothing on Ethernet, and is zero whenever there is a GID there.
    pub lid: Lid,
    /// The sender's GID, if the datagram had a global route header, as on Ethernet it always has.
    pub gid: Option<Gid>,
    service_level: u8,
}

/// What a datagram's completion says of its sender, as a number that can outlive the completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin(u64);

impl Origin {
    #[inline(always)]
    pub(super) fn of(details: &Details) -> Self {
        Self(u64::from(details.source) | u64::from(details.source_lid.get()) << 32)
    }

    /// Wraps what [`get`](Self::get) gave in this process.
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The number.
    #[inline(always)]
    pub const fn get(self) -> u64 {
        self.0
    }

    /// Who sent the datagram, given the first 40 bytes of the memory that it came into.
    pub fn sender(self, header: &[u8; GRH_BYTES]) -> SenderAddress {
        const INFINIBAND_NEXT_HEADER: u8 = 0x1b;
        let (source, lid) = (self.0 as u32, Lid::new((self.0 >> 32) as u16));
        let gid = (source & Details::GRH_PRESENT != 0).then(|| source_gid(header));
        // RoCE v2 puts other things where InfiniBand has these two.
        let has_local_header =
            gid.is_none_or(|gid| !gid.is_ipv4() && header[6] == INFINIBAND_NEXT_HEADER);
        SenderAddress {
            qp: QpNumber::new(source & 0xff_ffff),
            lid: if has_local_header {
                lid
            } else {
                Lid::default()
            },
            gid,
            service_level: if has_local_header {
                (source >> 24) as u8 & 0xf
            } else {
                0
            },
        }
    }
}

/// An IPv4 header takes the last 20 bytes, and leaves the first 20 as they were. They may look like
/// the start of an IPv6 header, so the checksum decides.
fn source_gid(header: &[u8; GRH_BYTES]) -> Gid {
    let words = header[20..].as_chunks::<2>().0.iter();
    let sum: u32 = words.map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    if header[20] == 0x45 && (header[0] >> 4 != 6 || sum.is_multiple_of(0xffff)) {
        Ipv4Addr::new(header[32], header[33], header[34], header[35])
            .to_ipv6_mapped()
            .into()
    } else {
        Gid::new(std::array::from_fn(|index| header[8 + index]))
    }
}

/// A multicast group of datagram queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MulticastGroup {
    gid: Gid,
    lid: Lid,
}

impl MulticastGroup {
    /// The group with a multicast `gid`: one in `ff00::/8`, or an IPv4 group as a mapped address.
    ///
    /// On InfiniBand the subnet manager must know the group, and gives its `lid`, which is from
    /// `0xc000` up. On Ethernet the LID is zero.
    pub fn new(gid: Gid, lid: Lid) -> Result<Self> {
        let address = std::net::Ipv6Addr::from(gid).to_canonical();
        match address.is_multicast() {
            true => Ok(Self { gid, lid }),
            false => Err(Error::invalid(format!("{gid} is not a multicast address"))),
        }
    }

    /// Its GID.
    pub fn gid(self) -> Gid {
        self.gid
    }

    /// Its LID.
    pub fn lid(self) -> Lid {
        self.lid
    }
}

impl<T: Transport> QueuePair<T> {
    fn destination_at(
        &self,
        route: Route,
        described: &str,
        qp: QpNumber,
        credential: Credential,
    ) -> Result<Destination<T>> {
        let domain = self.protection_domain()?;
        let handle = AddressHandle::new(&domain, route, described)?;
        Ok(Destination {
            vector: match domain.device_info().is_mlx5 {
                true => wqe::address_vector(&handle.mlx5_vector()?, qp, credential),
                false => Default::default(),
            },
            domain: domain.id(),
            handle: Arc::new(handle),
            qp,
            qkey: match credential {
                Credential::Datagram(key) => key,
                Credential::Dc(_) => QKey::default(),
            },
            transport: PhantomData,
        })
    }
}

macro_rules! destinations {
    ($transport:ty, |$peer:ident| $credential:expr) => {
        impl QueuePair<$transport> {
            /// The destination of `peer`.
            pub fn destination(&self, peer: &Endpoint) -> Result<Destination<$transport>> {
                let options = self.core.connection()?.identity.options;
                self.destination_with(peer, &options)
            }

            /// As [`destination`](Self::destination), with the service level, traffic class, flow
            /// label and hop limit of `options`.
            pub fn destination_with(
                &self,
                $peer: &Endpoint,
                options: &ConnectOptions,
            ) -> Result<Destination<$transport>> {
                let (route, described) = self.core.connection()?.route_to($peer, options)?;
                self.destination_at(route, &described, $peer.qp, $credential)
            }
        }
    };
}

destinations!(Datagram, |peer| Credential::Datagram(peer.qkey));
destinations!(DcInitiator, |peer| Credential::Dc(peer.dc_key));

impl QueuePair<Datagram> {
    /// The destination of a datagram's sender, which is taken to have this queue pair's Q_Key.
    pub fn reply_to(&self, sender: &SenderAddress) -> Result<Destination> {
        let identity = self.core.connection()?.identity.clone();
        let mut options = identity.options;
        if identity.local.info.link_layer == LinkLayer::InfiniBand {
            options = options.service_level(sender.service_level);
        }
        self.datagram_destination(sender.lid, sender.gid, sender.qp, &options)
    }

    /// The destination of every queue pair that is attached to `group` and has this one's Q_Key.
    pub fn multicast_destination(&self, group: MulticastGroup) -> Result<Destination> {
        let options = self.core.connection()?.identity.options;
        self.datagram_destination(group.lid, Some(group.gid), MULTICAST_QP, &options)
    }

    fn datagram_destination(
        &self,
        lid: Lid,
        gid: Option<Gid>,
        qp: QpNumber,
        options: &ConnectOptions,
    ) -> Result<Destination> {
        let identity = self.core.connection()?.identity.clone();
        let theirs = gid.map_or(format!("LID {lid}"), |gid| format!("GID {gid}"));
        let described = format!("from GID {} to {theirs}", identity.local.gid);
        let route = route(&identity.local, lid, gid, options);
        self.destination_at(route, &described, qp, Credential::Datagram(identity.qkey))
    }

    /// Starts to receive the datagrams of `group`, until it is detached or the queue pair dropped.
    pub fn attach_multicast(&mut self, group: MulticastGroup) -> Result<()> {
        self.core.connection()?.qp.attach(group.gid, group.lid)
    }

    /// Stops receiving the datagrams of `group`.
    pub fn detach_multicast(&mut self, group: MulticastGroup) -> Result<()> {
        self.core.connection()?.qp.detach(group.gid, group.lid)
    }
}
