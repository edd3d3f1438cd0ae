//! XRC domains and target QPs that the processes of a fabric share, as those of one host would.
//!
//! A domain or a target is a file in the fabric's directory, which lasts while a process holds it.
//! A target's file holds its attributes. A request goes to the process that owns the SRQ that it
//! names, which loads the target, serves the request, and stores the target again.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
};

use super::{
    Card,
    qp::{Attributes, Qp, Transport},
    receive_queue::Domain,
};
use crate::{
    ids::{FIRST_SHARED_QPN, MASK_24, Qpn},
    lease::{self, Turn},
};

/// Names the format of the files.
const DIRECTORY: &str = "xrc-v1";
const TARGET: &str = "target-";

/// Exclusive use of the fabric's XRC files.
pub struct Registry {
    directory: PathBuf,
    turn: Turn,
}

impl Registry {
    /// Removes the files that nobody holds.
    pub fn sweep(&self) {
        self.turn.sweep("");
    }

    pub fn has_domain(&self, domain: Domain) -> bool {
        lease::is_held(&self.domain_path(domain))
    }

    pub fn hold_domain(&self, domain: Domain) -> io::Result<File> {
        lease::hold(File::create(self.domain_path(domain))?)
    }

    /// Creates a target, and returns its number and the hold on it.
    pub fn create_target(&self, domain: Domain) -> io::Result<(Qpn, File)> {
        let taken = lease::numbered(&self.directory, TARGET).into_iter();
        let number = taken
            .map(|(number, _)| number.saturating_add(1))
            .fold(FIRST_SHARED_QPN, u32::max);
        if number >= MASK_24 {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.store(Qpn(number), domain, &Attributes::default())?;
        Ok((Qpn(number), self.hold_target(Qpn(number))?))
    }

    pub fn hold_target(&self, qpn: Qpn) -> io::Result<File> {
        lease::hold(File::open(self.target_path(qpn))?)
    }

    fn load(&self, qpn: Qpn) -> Option<(Domain, Attributes)> {
        let path = Some(self.target_path(qpn)).filter(|path| lease::is_held(path))?;
        postcard::from_bytes(&fs::read(path).ok()?).ok()
    }

    fn store(&self, qpn: Qpn, domain: Domain, attributes: &Attributes) -> io::Result<()> {
        let bytes = postcard::to_stdvec(&(domain, attributes)).map_err(io::Error::other)?;
        // Overwriting in place spares the flush that some file systems make after a truncation.
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.target_path(qpn));
        io::Write::write_all(&mut file?, &bytes)
    }

    fn domain_path(&self, domain: Domain) -> PathBuf {
        self.directory.join(match domain {
            Domain::File { device, inode } => format!("domain-{device}-{inode}"),
            Domain::Private(number) => format!("domain-{number}"),
        })
    }

    fn target_path(&self, qpn: Qpn) -> PathBuf {
        self.directory.join(format!("{TARGET}{}", qpn.0))
    }
}

impl Card {
    /// The registry that `domain` belongs in, if it can be shared with other processes.
    pub fn registry_for(&self, domain: Domain) -> io::Result<Option<Registry>> {
        matches!(domain, Domain::File { .. })
            .then(|| self.registry())
            .flatten()
            .transpose()
    }

    pub fn registry(&self) -> Option<io::Result<Registry>> {
        let directory = self.shared.network.directory()?.join(DIRECTORY);
        Some(Turn::take(&directory).map(|turn| Registry { directory, turn }))
    }

    /// Brings a shared target into `qps`, up to date. Other QPs need nothing.
    pub fn borrow_target(&mut self, qpn: Qpn) -> Option<Registry> {
        let registry = qpn.is_shared().then(|| self.registry())??.ok()?;
        let Some((domain, attributes)) = registry.load(qpn) else {
            self.drop_unused_target(qpn, true);
            return None;
        };
        let qp = self
            .qps
            .entry(qpn)
            .or_insert_with(|| Qp::new(qpn, Transport::XrcTarget(domain)));
        (qp.transport, qp.attributes) = (Transport::XrcTarget(domain), attributes);
        Some(registry)
    }

    pub fn return_target(&mut self, qpn: Qpn, registry: Option<Registry>) {
        let (Some(registry), Some(qp)) = (registry, self.qps.get(&qpn)) else {
            return;
        };
        if let Transport::XrcTarget(domain) = qp.transport
            && let Err(error) = registry.store(qpn, domain, &qp.attributes)
        {
            crate::error::print(&format_args!("cannot store XRC target {qpn:?}: {error}"));
        }
        self.drop_unused_target(qpn, false);
    }

    /// A process with no handle on a target keeps it only while a message is arriving.
    fn drop_unused_target(&mut self, qpn: Qpn, is_gone: bool) {
        let unused = |qp: &Qp| qp.listeners.is_empty() && (is_gone || qp.arriving.is_empty());
        if self.qps.get(&qpn).is_some_and(unused) {
            self.qps.remove(&qpn);
        }
    }
}
