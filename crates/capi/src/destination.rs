//! Where datagrams go, and multicast groups.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use mlx5_direct::transport::Datagram;
use mlx5_direct::{Destination, Gid, Lid, MulticastGroup, Origin, QueuePair};

use crate::boundary::{Failure, Result, call, create, handle, release};
use crate::completion::m5d_completion;
use crate::completion::m5d_completion_flag::M5D_WITH_HEADER;
use crate::qp::{endpoint_in, m5d_qp};
use crate::sending::{AnySender, wrong_transport};

/// How many bytes come before the message in a datagram's receive.
pub const M5D_DATAGRAM_HEADER_BYTES: usize = 40;

/// A peer of datagram queue pairs, ready to be sent to. Making one can take a system call, so keep it.
/// It serves every datagram queue pair of its port and protection domain, on any thread.
pub struct m5d_destination {
    pub(crate) destination: Destination,
}

/// A multicast group of datagram queue pairs. Its size never changes.
#[repr(C)]
pub struct m5d_multicast_group {
    /// A GID in ff00::/8, or an IPv4 group as a mapped address, in network order.
    pub gid: [u8; 16],
    /// On InfiniBand the LID that the subnet manager gave it, from 0xc000 up; on Ethernet 0.
    pub lid: u16,
}

impl m5d_multicast_group {
    fn checked(&self) -> Result<MulticastGroup> {
        Ok(MulticastGroup::new(Gid::new(self.gid), Lid::new(self.lid))?)
    }
}

fn datagram(qp: &mut m5d_qp) -> Result<&mut QueuePair<Datagram>> {
    match &mut qp.sender {
        AnySender::Datagram(sender) => Ok(sender.apart_from_sends()),
        _ => Err(wrong_transport()),
    }
}

/// Makes the destination of what a peer's m5d_qp_endpoint wrote, as `qp` reaches it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_destination_create(
    qp: Option<&mut m5d_qp>,
    endpoint: *const c_void,
    length: usize,
    out: Option<&mut MaybeUninit<*mut m5d_destination>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let (qp, peer) = (need!(qp), unsafe { endpoint_in(endpoint, length) }?);
        handle(m5d_destination {
            destination: datagram(qp)?.destination(&peer)?,
        })
    })
}

/// Makes the destination of a datagram's sender, which is taken to have the Q_Key of `qp`. `header` is
/// the first M5D_DATAGRAM_HEADER_BYTES of the receive that yielded `completion`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn m5d_destination_reply(
    qp: Option<&mut m5d_qp>,
    completion: Option<&m5d_completion>,
    header: *const c_void,
    out: Option<&mut MaybeUninit<*mut m5d_destination>>,
) -> c_int {
    create(out, || {
        // SAFETY: the header's contract.
        let header = unsafe { header.cast::<[u8; M5D_DATAGRAM_HEADER_BYTES]>().as_ref() };
        let (qp, completion, header) = (need!(qp), need!(completion), need!(header));
        if completion.flags & M5D_WITH_HEADER as u16 == 0 {
            return Err(Failure::invalid(
                "the completion is not of a datagram's receive",
            ));
        }
        let sender = Origin::new(completion.origin).sender(header);
        handle(m5d_destination {
            destination: datagram(qp)?.reply_to(&sender)?,
        })
    })
}

/// Makes the destination of every queue pair that is attached to `group` and has the Q_Key of `qp`.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_destination_multicast(
    qp: Option<&mut m5d_qp>,
    group: Option<&m5d_multicast_group>,
    out: Option<&mut MaybeUninit<*mut m5d_destination>>,
) -> c_int {
    create(out, || {
        let (qp, group) = (need!(qp), need!(group).checked()?);
        handle(m5d_destination {
            destination: datagram(qp)?.multicast_destination(group)?,
        })
    })
}

/// Gives up the handle. Datagrams that are under way to it, and prepared ones, still go.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_destination_release(destination: Option<Box<m5d_destination>>) -> c_int {
    release(destination, "destination")
}

/// Starts to receive the datagrams of `group`, until it is detached or the queue pair released.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_qp_attach_multicast(
    qp: Option<&mut m5d_qp>,
    group: Option<&m5d_multicast_group>,
) -> c_int {
    call(|| {
        let (qp, group) = (need!(qp), need!(group).checked()?);
        Ok(datagram(qp)?.attach_multicast(group)?)
    })
}

/// Stops receiving the datagrams of `group`.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_qp_detach_multicast(
    qp: Option<&mut m5d_qp>,
    group: Option<&m5d_multicast_group>,
) -> c_int {
    call(|| {
        let (qp, group) = (need!(qp), need!(group).checked()?);
        Ok(datagram(qp)?.detach_multicast(group)?)
    })
}
