//! Messengers and groups to test with.

use std::ops::{Index, IndexMut};
use std::sync::{Barrier, Mutex};
use std::thread;
pub use std::time::Duration;

pub use mlx5_direct::group::*;
pub use mlx5_direct::message::*;

pub use crate::support::*;

pub const A: Rank = Rank::new(0);
pub const B: Rank = Rank::new(1);
pub const C: Rank = Rank::new(2);
pub const NOW: Duration = Duration::ZERO;
pub const EAGER_LIMIT: usize = 256;
pub const COPY_LIMIT: usize = 2000;
pub const RENDEZVOUS: [Protocol; 3] = [Protocol::Get, Protocol::Put, Protocol::Copy];
/// For tests that wait for a peer to be found dead.
pub const SHORT_PEER_TIMEOUT: Duration = Duration::from_secs(4);

/// Small, so that limits are near and many tests fit `ulimit -l` together.
pub fn small(lab: &Lab) -> MessengerBuilder {
    Messenger::builder(&lab.device)
        .path(lab.worker.path())
        .eager_limit(EAGER_LIMIT)
        .copy_limit(COPY_LIMIT)
        .credits(8)
        .receive_buffers(31)
        .send_buffers(16)
        .send_depth(16)
        .completions(64)
        .linger(NOW)
}

/// Messengers on one thread, each connected to all the others.
pub struct Net<'a> {
    lab: &'a Lab,
    pub nodes: Vec<Messenger>,
}

impl<'a> Net<'a> {
    pub fn new(lab: &'a Lab, count: usize) -> Self {
        Self::of(lab, vec![small(lab); count])
    }

    pub fn of(lab: &'a Lab, options: impl IntoIterator<Item = MessengerBuilder>) -> Self {
        let mut nodes: Vec<Messenger> = options.into_iter().map(|it| it.build().unwrap()).collect();
        for high in 0..nodes.len() {
            for low in 0..high {
                let [a, b] = nodes.get_disjoint_mut([low, high]).unwrap();
                link((a, Rank::new(low as u32)), (b, Rank::new(high as u32)));
            }
        }
        Self { lab, nodes }
    }

    #[track_caller]
    pub fn until<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        self.lab.until(what, || {
            self.nodes.iter_mut().for_each(|node| _ = node.progress());
            attempt(self)
        })
    }

    #[track_caller]
    pub fn finish<M>(&mut self, transfer: Transfer<M>) -> (Result<Envelope, MessageError>, M) {
        let outcome = self.until("a transfer", |_| transfer.outcome());
        (outcome, transfer.into_buffer().unwrap())
    }

    #[track_caller]
    pub fn probe(&mut self, at: Rank, from: Rank) -> Envelope {
        self.until("a message", |net| net[at].probe(from, NOW).ok())
    }

    /// Sends `source` from A to B, and gives the protocol that both report.
    #[track_caller]
    pub fn carry<S: Source, T: Target>(&mut self, source: S, target: T) -> (Protocol, S, T) {
        let sending = self[A].start_send(B, u64::MAX - 1, source);
        let receiving = self[B].start_receive(A, target);
        let ((received, target), (sent, source)) = (self.finish(receiving), self.finish(sending));
        let (sent, received) = (sent.unwrap(), received.unwrap());
        assert_eq!(
            (sent.peer, received.peer, received.tag),
            (B, A, u64::MAX - 1)
        );
        assert_eq!((sent.len, sent.protocol), (received.len, received.protocol));
        (sent.protocol, source, target)
    }

    /// Also checks that nothing is written past the message.
    #[track_caller]
    pub fn assert_carries(&mut self, len: usize) -> Protocol {
        let (protocol, sent, received) = self.carry(pattern(len as u64, len), vec![0u8; len + 3]);
        assert!(
            received == [&sent[..], &[0; 3]].concat(),
            "{len} bytes by {protocol}"
        );
        protocol
    }
}

pub fn link((a, a_rank): (&mut Messenger, Rank), (b, b_rank): (&mut Messenger, Rank)) {
    let addresses = (a.add_peer(b_rank).unwrap(), b.add_peer(a_rank).unwrap());
    a.connect(b_rank, &addresses.1).unwrap();
    b.connect(a_rank, &addresses.0).unwrap();
}

impl Index<Rank> for Net<'_> {
    type Output = Messenger;

    fn index(&self, rank: Rank) -> &Messenger {
        &self.nodes[rank.get() as usize]
    }
}

impl IndexMut<Rank> for Net<'_> {
    fn index_mut(&mut self, rank: Rank) -> &mut Messenger {
        &mut self.nodes[rank.get() as usize]
    }
}

/// Runs `body` for each rank of a group on a thread of its own. An all-gather sets the group up.
pub fn each_rank<R: Row>(
    size: usize,
    options: impl Fn() -> GroupBuilder<R> + Sync,
    body: impl Fn(Group<R>) -> Outcome + Sync,
) {
    let (parts, barrier) = (Mutex::new(vec![Vec::new(); size]), Barrier::new(size));
    on_threads(size, |rank| {
        let all_gather = |own: &[u8]| {
            parts.lock().unwrap()[rank.get() as usize] = own.to_vec();
            barrier.wait();
            let all = parts.lock().unwrap().concat();
            barrier.wait();
            Ok::<_, String>(all)
        };
        body(options().from_all_gather(rank, size, all_gather)?)
    });
}

pub fn on_threads(size: usize, body: impl Fn(Rank) -> Outcome + Sync) {
    thread::scope(|scope| {
        for rank in 0..size as u32 {
            let body = &body;
            scope.spawn(move || body(Rank::new(rank)));
        }
    });
}

/// Groups of one each, made members of each other by hand.
pub fn introduce<R: Row>(a: &mut Group<R>, b: &mut Group<R>) {
    let cards = (
        a.add_member(b.rank()).unwrap(),
        b.add_member(a.rank()).unwrap(),
    );
    assert_eq!(a.connect_member(&cards.1).unwrap(), b.rank());
    assert_eq!(b.connect_member(&cards.0).unwrap(), a.rank());
}

pub fn alone<R: Row>(options: GroupBuilder<R>, rank: Rank) -> Group<R> {
    options.capacity(8).join::<&str>(rank, &[]).unwrap()
}
