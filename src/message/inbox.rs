//! Messages that have arrived and wait for a receive: a list for each peer, in one slab.
//!
//! They are copied out of their receive buffers, so those that nobody asks for cannot shut out one
//! that is waited for.

use super::Envelope;
use super::wire::{Place, SHORT};

pub enum Body {
    Short([u8; SHORT]),
    Eager(Vec<u8>),
    /// Still at its sender.
    Offered {
        number: u64,
        place: Place,
    },
}

pub struct Arrival {
    pub envelope: Envelope,
    pub body: Body,
}

impl Arrival {
    /// Those of an eager message.
    pub fn bytes(&self) -> &[u8] {
        match &self.body {
            Body::Short(padded) => &padded[..self.envelope.len],
            Body::Eager(bytes) => bytes,
            Body::Offered { .. } => &[],
        }
    }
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
    /// Room for eager messages, made ahead so that keeping one takes no allocation.
    spare: Vec<Vec<u8>>,
    eager_limit: usize,
}

impl Inbox {
    pub fn new(messages: usize, eager_limit: usize) -> Self {
        Self {
            nodes: Vec::with_capacity(messages),
            vacant: Vec::with_capacity(messages),
            spare: (0..messages)
                .map(|_| Vec::with_capacity(eager_limit))
                .collect(),
            eager_limit,
        }
    }

    /// A copy of an eager message, to be [released](Self::release).
    pub fn keep(&mut self, bytes: &[u8]) -> Body {
        if bytes.len() <= SHORT {
            let mut padded = [0; SHORT];
            padded[..bytes.len()].copy_from_slice(bytes);
            return Body::Short(padded);
        }
        let mut kept = self.spare.pop().unwrap_or_default();
        kept.extend_from_slice(bytes);
        Body::Eager(kept)
    }

    pub fn release(&mut self, body: Body) {
        if let Body::Eager(mut bytes) = body
            && bytes.capacity() >= self.eager_limit
            && self.spare.len() < self.spare.capacity()
        {
            bytes.clear();
            self.spare.push(bytes);
        }
    }

    pub fn push(&mut self, list: &mut List, arrival: Arrival) {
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
        node.arrival.take()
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
