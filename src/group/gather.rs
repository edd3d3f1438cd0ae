//! Set-up through an all-gather that the program already has.

use std::fmt::Display;

use zerocopy::byteorder::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::builder::check_place;
use super::card::{Card, garbled};
use super::{Group, GroupBuilder, Row};
use crate::message::Rank;
use crate::{Endpoint, Error, ErrorKind, Psn, QpNumber, Result};

/// How many peers one round speaks of. It bounds the memory that a round takes.
const ROUND: usize = 256;

/// All in which a node's cards for two peers differ, on one rail.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Queue {
    number: U32,
    psn: U32,
}

impl<R: Row> GroupBuilder<R> {
    /// Sets up a group of `size` through `all_gather`, such as `MPI_Allgather`: it takes as many
    /// bytes from each node, and gives those of all nodes in the order of their ranks.
    ///
    /// Every node calls it twice, and once more for each 256 nodes.
    pub fn from_all_gather<E: Display>(
        self,
        rank: Rank,
        size: usize,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>,
    ) -> Result<Group<R>> {
        check_place(rank, size)?;
        let mut gather = |own: &[u8]| match all_gather(own) {
            Ok(all) if all.len() == size * own.len() => Ok(all),
            Ok(all) => Err(Error::invalid(format!(
                "the all-gather gave {} bytes, and not {} from each of {size} nodes",
                all.len(),
                own.len()
            ))),
            Err(cause) => Err(Error::new(
                ErrorKind::PeerUnreachable,
                format!("the all-gather failed: {cause}"),
            )),
        };
        let (mut group, _) = self.empty(rank, size)?;
        let own = (0..size as u32).map(|peer| group.card_for(Rank::new(peer)));
        let own = own.collect::<Result<Vec<Card>>>()?;
        let all = gather(own[rank.index()].as_bytes())?;
        let cards = all.chunks(Card::BYTES).map(Card::parse);
        let mut cards = cards.collect::<Result<Vec<Card>>>()?;
        for (place, card) in cards.iter_mut().enumerate() {
            if card.rank().index() != place {
                let claimed = card.rank();
                let message = format!("the all-gather has rank {claimed} in place {place}");
                return Err(garbled(message));
            }
            card.channel.known_as.set(rank.get());
            group.check_card(card)?;
        }
        let rails = cards.iter().map(|card| card.channel.rails.get() as usize);
        let rails = rails.max().unwrap_or(1);
        for (round, own) in own.chunks(ROUND).enumerate() {
            let queues = own.iter().flat_map(|card| queues_of(card).take(rails));
            let queues: Vec<Queue> = queues.collect();
            let all = gather(queues.as_bytes())?;
            if rank.index() / ROUND == round {
                let start = rank.index() % ROUND * rails * size_of::<Queue>();
                for (card, theirs) in cards.iter_mut().zip(all.chunks(size_of_val(&*queues))) {
                    set_queues(card, &theirs[start..])?;
                }
            }
        }
        cards.iter().try_for_each(|card| group.add_card(card))?;
        // Nobody may send before all have connected.
        gather(&[0]).map(|_| group)
    }
}

fn queues_of(card: &Card) -> impl Iterator<Item = Queue> {
    card.channel.endpoints.iter().map(|bytes| {
        Endpoint::from_bytes(bytes).map_or(Queue::default(), |endpoint| Queue {
            number: endpoint.qp.get().into(),
            psn: endpoint.psn.get().into(),
        })
    })
}

fn set_queues(card: &mut Card, queues: &[u8]) -> Result<()> {
    let rails = card.channel.rails.get() as usize;
    let endpoints = card.channel.endpoints[..rails].iter_mut();
    for (bytes, queue) in endpoints.zip(queues.as_chunks::<8>().0) {
        let queue: Queue = zerocopy::transmute!(*queue);
        let mut endpoint = Endpoint::from_bytes(bytes)?;
        endpoint.qp = QpNumber::new(queue.number.get());
        endpoint.psn = Psn::new(queue.psn.get());
        *bytes = endpoint.to_bytes();
    }
    Ok(())
}
