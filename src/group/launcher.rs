//! Set-up from the environment of `mpirun` or `srun`.
//!
//! Every node calls rank 0, which then sends them all the list of where the others listen.

use std::env;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::card::garbled;
use super::job::{Job, ROOT_VARIABLE};
use super::{Group, GroupBuilder, Row};
use crate::connect::{listen, resolve};
use crate::message::Rank;
use crate::{Error, Result};

const ROOT: Rank = Rank::new(0);
/// Also the version of the list: for each rank an IPv6 address and a big-endian port.
const LIST_TAG: u64 = u32::from_be_bytes(*b"m5l\x01") as u64;
type Entry = [u8; 18];

fn encode(address: SocketAddr) -> Entry {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut entry: Entry = [0; 18];
    entry[..16].copy_from_slice(&ip.octets());
    entry[16..].copy_from_slice(&address.port().to_be_bytes());
    entry
}

/// A node that rank 0 saw on its loopback is on the host of rank 0.
fn decode([ip @ .., high, low]: Entry, root: IpAddr) -> SocketAddr {
    let ip = Some(Ipv6Addr::from(ip).to_canonical()).filter(|ip| !ip.is_loopback());
    SocketAddr::new(ip.unwrap_or(root), u16::from_be_bytes([high, low]))
}

impl<R: Row> GroupBuilder<R> {
    /// Sets up the group of all processes that one `mpirun` or `srun` has started.
    ///
    /// They meet at rank 0, on a port that follows from the job's id. Where `mpirun` spreads them
    /// over several hosts, or that port is taken, set `MLX5_DIRECT_ROOT` to `HOST` or `HOST:PORT`.
    pub fn from_launcher(mut self) -> Result<Group<R>> {
        let job = Job::read(|name| env::var(name).ok())?;
        self.options.name += &job.name;
        let roots = resolve(&job.root)?;
        let root = *roots
            .iter()
            .find(|root| root.is_ipv4())
            .unwrap_or(&roots[0]);
        let ip: IpAddr = match root.ip() {
            ip if job.on_one_host => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        if job.rank == ROOT && job.size > 1 {
            let listener = listen(&SocketAddr::new(ip, root.port())).map_err(|error| {
                let (kind, advice) = (error.kind(), format!("choose a port with {ROOT_VARIABLE}"));
                error.explained(kind, advice)
            });
            self.options.listener = Some(listener?);
        } else if self.options.listener.is_none() {
            self.options.listener = Some(listen(&SocketAddr::new(ip, 0))?);
        }

        let (mut group, mut pace) = self.alone(job.rank, job.size)?;
        let mut list: Vec<Entry> = vec![[0; 18]; job.size];
        if job.rank == ROOT {
            let note = |rank: Rank, address| list[rank.index()] = encode(address);
            group.admit_all(job.size, &mut pace, note)?;
            for rank in (1..job.size as u32).map(Rank::new) {
                group.send(rank, LIST_TAG, &list[..], pace.left())?;
            }
        } else {
            group.call(ROOT, &root, &mut pace)?;
            let envelope = group
                .receive(ROOT, &mut list[..], pace.left())
                .map_err(|error| {
                    let error = Error::from(error);
                    let kind = error.kind();
                    error.explained(
                        kind,
                        "rank 0 did not send the list of nodes, and may know why",
                    )
                })?;
            if (envelope.tag, envelope.len) != (LIST_TAG, size_of_val(&*list)) {
                let message = "rank 0 sent a list of nodes of another version or size";
                return Err(garbled(message.to_owned()));
            }
            for lower in 1..job.rank.get() {
                let address = decode(list[lower as usize], root.ip());
                group.call(Rank::new(lower), &address, &mut pace)?;
            }
            group.admit_all(job.size, &mut pace, |_, _| {})?;
        }
        Ok(group)
    }
}
