//! The fabric's directory, where devices find each other.
//!
//! Each device leases `v1/node-N`, which holds its socket and an empty file for each of its
//! addresses and multicast groups, and one while it wants Ethernet frames.

use std::{
    fs::{self, File},
    io,
    net::Ipv6Addr,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::UnixListener,
    },
    path::{self, Path, PathBuf},
};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};

use super::PortAddress;
use crate::{
    ids::Node,
    lease::{self, Lease, Turn},
};

/// Node numbers fit ten bits, so that addresses and XRC SRQ numbers can contain them.
pub const MAX_NODE: u16 = 1023;
/// Names the layout of the directory.
const LAYOUT: &str = "v1";
const PREFIX: &str = "node-";

/// Something that a device answers to.
#[derive(Clone, Copy)]
pub enum Listing {
    Port(PortAddress),
    Group(Ipv6Addr),
    Frames,
}

impl Listing {
    fn file_name(self) -> String {
        match self {
            Self::Port(PortAddress::Lid(lid)) => format!("lid-{}", lid.0),
            Self::Port(PortAddress::Gid(gid, kind)) => format!("gid-{gid}-{kind:?}"),
            Self::Group(gid) => format!("group-{gid}"),
            Self::Frames => "frames".into(),
        }
    }
}

pub struct Directory {
    pub root: PathBuf,
    pub node: Node,
    lease: Lease,
    /// Gives sockets a short path, as the fabric's own may not fit a socket address.
    handle: File,
}

impl Directory {
    pub fn join(fabric: &Path) -> io::Result<Self> {
        let root = path::absolute(fabric)?.join(LAYOUT);
        let turn = Turn::take(&root)?;
        turn.sweep(PREFIX);
        // Numbers rotate, so that a newcomer does not get the traffic of a device that just died.
        let counter = root.join("last-node");
        let last = fs::read_to_string(&counter)
            .ok()
            .and_then(|text| text.parse::<u16>().ok());
        let last = last.unwrap_or(0).min(MAX_NODE);
        for number in (last + 1..=MAX_NODE).chain(1..=last) {
            if let Some(lease) = turn.lease(&format!("{PREFIX}{number}"))? {
                fs::write(counter, number.to_string())?;
                return Ok(Self {
                    handle: File::open(&root)?,
                    root,
                    node: Node(number),
                    lease,
                });
            }
        }
        Err(io::Error::other(format!(
            "the fabric already has {MAX_NODE} devices"
        )))
    }

    pub fn leave(self) {
        // Whatever stays is swept by the next device to join.
        let _ = fs::remove_dir_all(&self.lease.path);
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        let listener = UnixListener::bind(self.socket_path(self.node))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    pub fn dial(&self, node: Node) -> io::Result<OwnedFd> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        connect(&socket, &SocketAddrUnix::new(self.socket_path(node))?)?;
        Ok(socket)
    }

    pub fn list(&self, listing: Listing) -> io::Result<()> {
        File::create(self.lease.path.join(listing.file_name())).map(drop)
    }

    pub fn unlist(&self, listing: Listing) {
        // A listing that stays only brings packets that nobody takes.
        let _ = fs::remove_file(self.lease.path.join(listing.file_name()));
    }

    /// The other devices that answer to `listing`. Some may be dead.
    pub fn look_up(&self, listing: Listing) -> Vec<Node> {
        let name = listing.file_name();
        let nodes = lease::numbered(&self.root, PREFIX).into_iter();
        let listed = nodes.filter(|(_, path)| path.join(&name).exists());
        let listed = listed.filter_map(|(number, _)| number.try_into().ok().map(Node));
        listed.filter(|&node| node != self.node).collect()
    }

    fn socket_path(&self, node: Node) -> String {
        format!(
            "/proc/self/fd/{}/{PREFIX}{}/socket",
            self.handle.as_raw_fd(),
            node.0
        )
    }
}
