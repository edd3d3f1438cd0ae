//! A device's connections to the others on its fabric.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    buffer::spare_capacity,
    event::{Timespec, epoll},
};

use super::{
    Arrival, Peer, PortAddress,
    connection::{Connection, ConnectionId, Ended},
    directory::{Directory, Listing},
};
use crate::ids::Node;

const LISTENER: ConnectionId = ConnectionId(0);
/// How long a departing device waits for slow peers to take what it has already sent.
const FAREWELL: Duration = Duration::from_millis(200);

pub struct Switch {
    pub directory: Directory,
    pub poller: Arc<OwnedFd>,
    pub connections: BTreeMap<ConnectionId, Connection>,
    listener: UnixListener,
    dialled: BTreeMap<Node, ConnectionId>,
    routes: BTreeMap<PortAddress, ConnectionId>,
    last_id: u64,
}

impl Switch {
    pub fn join(fabric: &Path) -> io::Result<Self> {
        let directory = Directory::join(fabric)?;
        let listener = directory.listen()?;
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let data = epoll::EventData::new_u64(LISTENER.0);
        epoll::add(&poller, &listener, data, epoll::EventFlags::IN)?;
        Ok(Self {
            directory,
            poller: Arc::new(poller),
            connections: BTreeMap::new(),
            listener,
            dialled: BTreeMap::new(),
            routes: BTreeMap::new(),
            last_id: LISTENER.0,
        })
    }

    pub fn leave(mut self) {
        let start = Instant::now();
        self.flush();
        while !self.connections.values().all(Connection::is_flushed) && start.elapsed() < FAREWELL {
            thread::sleep(Duration::from_millis(1));
            self.flush();
        }
        self.directory.leave();
    }

    pub fn find(&mut self, address: PortAddress) -> Option<ConnectionId> {
        if let Some(&id) = self.routes.get(&address) {
            return Some(id);
        }
        let nodes = self.directory.look_up(Listing::Port(address));
        let id = nodes.into_iter().find_map(|node| self.reach(node))?;
        self.routes.insert(address, id);
        Some(id)
    }

    pub fn reach(&mut self, node: Node) -> Option<ConnectionId> {
        if let Some(&id) = self.dialled.get(&node) {
            return Some(id);
        }
        let id = self.adopt(self.directory.dial(node).ok()?, Some(node))?;
        self.dialled.insert(node, id);
        Some(id)
    }

    /// Accepts new connections, and reads from those that have something.
    pub fn receive(&mut self, inbox: &mut VecDeque<Arrival>) {
        let mut events = Vec::with_capacity(64);
        let now = Timespec::default();
        // An interrupted wait reports nothing, and the next pass asks again.
        let _ = epoll::wait(&self.poller, spare_capacity(&mut events), Some(&now));
        let mut ready: Vec<_> = events
            .iter()
            .map(|event| ConnectionId(event.data.u64()))
            .collect();
        if ready.contains(&LISTENER) {
            while let Ok((socket, _)) = self.listener.accept() {
                ready.extend(self.adopt(socket.into(), None));
            }
        }
        for id in ready {
            let Some(connection) = self.connections.get_mut(&id) else {
                continue;
            };
            if let Err(ended) = connection.receive(inbox) {
                if let Ended::Garbled(error) = ended {
                    inbox.push_back(Arrival::Garbled(error));
                }
                self.disconnect(id);
                inbox.push_back(Arrival::Lost(Peer::Remote(id)));
            }
        }
    }

    pub fn flush(&mut self) {
        self.connections
            .values_mut()
            .for_each(|connection| connection.flush(&self.poller));
    }

    fn adopt(&mut self, socket: OwnedFd, dialled: Option<Node>) -> Option<ConnectionId> {
        self.last_id += 1;
        let id = ConnectionId(self.last_id);
        self.connections
            .insert(id, Connection::new(id, socket, dialled, &self.poller).ok()?);
        Some(id)
    }

    fn disconnect(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.remove(&id) {
            connection.close(&self.poller);
        }
        self.dialled.retain(|_, other| *other != id);
        self.routes.retain(|_, other| *other != id);
    }
}
