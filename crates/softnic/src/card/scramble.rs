//! The fault that lands the words of a write out of order.

use std::{ops::Range, thread};

use super::{Shared, qp::Qp};
use crate::{
    fabric::{Operation, Request, Service, Verdict},
    memory::Memory,
};

/// A packet of which only some words have landed.
pub struct HalfLanded {
    packet: (Operation, u32, u32),
    rest: Vec<Range<usize>>,
}

impl Qp {
    /// The parts of a write's payload that are still to land, in the order in which they must.
    ///
    /// If the fault strikes, half of them land at once. On RC the packet is then asked for again,
    /// so that the application gets time to look.
    pub(super) fn scramble(
        &mut self,
        shared: &mut Shared,
        request: &Request,
        memory: &Memory,
        payload: &[u8],
    ) -> Result<Option<Vec<Range<usize>>>, Verdict> {
        let packet = (request.operation, request.offset, request.length);
        if let Some(begun) = self
            .half_landed
            .as_ref()
            .filter(|begun| begun.packet == packet)
        {
            return Ok(Some(begun.rest.clone()));
        }
        let Some(mut first) = shared.faults.scramble(|| words(memory)) else {
            return Ok(None);
        };
        let rest = first.split_off(first.len() / 2);
        for word in &first {
            memory.write(word.start, &payload[word.clone()]);
        }
        if request.service != Service::Reliable || first.is_empty() {
            thread::yield_now();
            return Ok(Some(rest));
        }
        self.half_landed = Some(HalfLanded { packet, rest });
        Err(Verdict::Again)
    }
}

/// Cuts at the multiples of eight of the address, so that no aligned word is torn.
fn words(memory: &Memory) -> Vec<Range<usize>> {
    let lead = memory.identity() % 8;
    let starts = (0..lead + memory.len()).step_by(8);
    starts
        .map(|start| start.saturating_sub(lead)..(start + 8 - lead).min(memory.len()))
        .collect()
}
