//! Messages that have arrived and wait for a receive: a list for each peer, in one slab.

use super::Envelope;
use super::pool::Landed;
use super::wire::Place;

pub enum Body {
    /// Still in its receive buffer.
    Landed(Landed),
    /// Moved out, so that messages that nobody asks for cannot take every buffer.
    Moved(Box<[u8]>),
    /// Still at its sender.
    Offered { number: u64, place: Place },
}

pub struct Arrival {
    pub envelope: Envelope,
    pub body: Body,
}

struct Node {
    arrival: Option<Arrival>,
    next: usize,
}

/// One peer's part of the inbox, oldest first.
#[derive(Default)]
pub struct List {
    first: usize,
    last: usize,
    len: usize,
}

impl List {
    pub fn len(&self) -> usize {
        self.len
    }
}

pub struct Inbox {
    nodes: Vec<Node>,
    vacant: Vec<usize>,
    landed: usize,
}

impl Inbox {
    pub fn with_capacity(messages: usize) -> Self {
        Self {
            nodes: Vec::with_capacity(messages),
            vacant: Vec::with_capacity(messages),
            landed: 0,
        }
    }

    /// How many receive buffers it holds.
    pub fn landed(&self) -> usize {
        self.landed
    }

    pub fn push(&mut self, list: &mut List, arrival: Arrival) {
        self.landed += usize::from(matches!(arrival.body, Body::Landed(_)));
        let index = self.vacant.pop().unwrap_or_else(|| {
            let (arrival, next) = (None, 0);
            self.nodes.push(Node { arrival, next });
            self.nodes.len() - 1
        });
        self.nodes[index].arrival = Some(arrival);
        match list.len {
            0 => list.first = index,
            _ => self.nodes[list.last].next = index,
        }
        (list.last, list.len) = (index, list.len + 1);
    }

    pub fn first(&self, list: &List) -> Option<Envelope> {
        let node = self.nodes.get(list.first).filter(|_| list.len > 0)?;
        node.arrival.as_ref().map(|arrival| arrival.envelope)
    }

    pub fn pop(&mut self, list: &mut List) -> Option<Arrival> {
        list.len = list.len.checked_sub(1)?;
        self.vacant.push(list.first);
        let node = &mut self.nodes[list.first];
        list.first = node.next;
        let arrival = node.arrival.take()?;
        self.landed -= usize::from(matches!(arrival.body, Body::Landed(_)));
        Some(arrival)
    }

    /// Takes out the offer with `wanted` as its number. Tells whether it was there.
    pub fn remove_offer(&mut self, list: &mut List, wanted: u64) -> bool {
        let before = list.len;
        for _ in 0..before {
            match self.pop(list) {
                Some(Arrival {
                    body: Body::Offered { number, .. },
                    ..
                }) if number == wanted => {}
                Some(other) => self.push(list, other),
                None => {}
            }
        }
        list.len < before
    }
}
