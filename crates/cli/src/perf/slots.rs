//! A lane's memory: slots to send from, slots that data arrives in, and the bytes that belong there.

use std::sync::atomic::Ordering::Acquire;

use anyhow::{Result, bail};
use mlx5_direct::{Device, Region, RemoteRegion, RemoteWrite, Slice};

use super::lane::Role;
use super::plan::{Op, Plan};

const CACHE_LINE: usize = 64;
/// The slots of one direction, over all threads. Both directions and the queues then fit the
/// usual `ulimit -l` of 8 MiB.
const VERIFIED_BYTES: usize = 2 << 20;
/// Unchecked messages may share slots. They get a few, as a card serialises writes to one line.
const UNCHECKED_BYTES: usize = 16 << 10;

/// Where things lie in the region. It follows from the plan, so both sides have the same.
#[derive(Clone, Copy)]
pub struct Layout {
    pub size: usize,
    /// Requests under way: less than the plan's if each needs a large slot of its own.
    pub depth: usize,
    pub batch: usize,
    header: usize,
    stride: usize,
    /// A power of two.
    slots: usize,
    /// Zero if one set of slots serves: data flows only one way, or a ping-pong's messages are so
    /// large that they take turns in one slot.
    first_sink: usize,
}

impl Layout {
    pub fn new(plan: &Plan, size: usize) -> Self {
        let header = plan.transport.header_bytes();
        let stride = (header + size).max(1).next_multiple_of(CACHE_LINE);
        let budget = match plan.verify {
            true => VERIFIED_BYTES / plan.threads,
            false => UNCHECKED_BYTES,
        };
        let wanted = if plan.measures_bandwidth() {
            plan.depth
        } else {
            1
        };
        let slots = wanted
            .next_power_of_two()
            .min(1 << (budget / stride).max(1).ilog2());
        let depth = if plan.verify {
            plan.depth.min(slots)
        } else {
            plan.depth
        };
        let two_way = matches!(plan.op, Op::Send | Op::Write)
            && plan.measures_latency()
            && stride <= VERIFIED_BYTES;
        Self {
            size,
            depth,
            batch: plan.batch.min(depth),
            header,
            stride,
            slots,
            first_sink: if two_way || header > 0 { slots } else { 0 },
        }
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    /// The slot that message `number` uses.
    #[inline]
    pub fn slot(&self, number: u64) -> usize {
        number as usize & (self.slots - 1)
    }

    #[inline]
    pub fn source(&self, number: u64) -> usize {
        self.slot(number) * self.stride
    }

    #[inline]
    pub fn sink(&self, number: u64) -> usize {
        (self.first_sink + self.slot(number)) * self.stride
    }

    pub fn bytes(&self) -> usize {
        (self.first_sink + self.slots) * self.stride
    }
}

pub struct Slots {
    pub layout: Layout,
    region: Region<RemoteWrite>,
    sources: Vec<Slice>,
    sinks: Vec<Slice>,
    /// Stands in for the source slots when messages go inline.
    inline: Option<Vec<u8>>,
    expected: Vec<u8>,
    found: Vec<u8>,
}

impl Slots {
    pub fn new(device: &Device, layout: Layout, inline: bool) -> Result<Self> {
        let region: Region<RemoteWrite> = Region::new(device, layout.bytes())?;
        let slices = |start: fn(&Layout, u64) -> usize, len: usize| {
            let starts = (0..layout.slots as u64).map(|slot| start(&layout, slot));
            starts
                .map(|start| region.slice(start..start + len))
                .collect::<Result<Vec<Slice>, _>>()
        };
        Ok(Self {
            sources: slices(Layout::source, layout.size)?,
            sinks: slices(Layout::sink, layout.header + layout.size)?,
            inline: inline.then(|| vec![0; layout.slots * layout.stride]),
            expected: Vec::new(),
            found: Vec::new(),
            layout,
            region,
        })
    }

    pub fn remote(&self) -> RemoteRegion {
        self.region.remote()
    }

    #[inline]
    pub fn is_inline(&self) -> bool {
        self.inline.is_some()
    }

    #[inline]
    pub fn inline_source(&self, number: u64) -> &[u8] {
        let slots = self.inline.as_deref().unwrap_or_default();
        &slots[self.layout.source(number)..][..self.layout.size]
    }

    #[inline]
    pub fn source(&self, number: u64) -> Slice {
        self.sources[self.layout.slot(number)].clone()
    }

    #[inline]
    pub fn sink(&self, number: u64) -> Slice {
        self.sinks[self.layout.slot(number)].clone()
    }

    /// Puts the bytes that `seed` stands for in the source slot of message `number`.
    pub fn fill_source(&mut self, number: u64, seed: u64) -> Result<()> {
        let start = self.layout.source(number);
        self.expect(seed);
        match &mut self.inline {
            Some(slots) => slots[start..][..self.expected.len()].copy_from_slice(&self.expected),
            None => self.region.write(start, &self.expected)?,
        }
        Ok(())
    }

    /// Makes every byte of a sink slot differ from what `seed` stands for, so that none can pass
    /// the check without having arrived.
    pub fn spoil_sink(&mut self, number: u64, seed: u64) -> Result<()> {
        self.expect(seed);
        self.expected.iter_mut().for_each(|byte| *byte = !*byte);
        let start = self.layout.sink(number) + self.layout.header;
        Ok(self.region.write(start, &self.expected)?)
    }

    pub fn check_sink(&mut self, number: u64, seed: u64) -> Result<()> {
        self.expect(seed);
        self.found.resize(self.layout.size, 0);
        let start = self.layout.sink(number) + self.layout.header;
        self.region.read(start, &mut self.found)?;
        compare(&self.found, &self.expected)
    }

    fn expect(&mut self, seed: u64) {
        self.expected.resize(self.layout.size, 0);
        fastrand::Rng::with_seed(seed).fill(&mut self.expected);
    }

    /// Sets the last byte of message `number`, which the peer watches for.
    #[inline]
    pub fn mark_source(&mut self, number: u64, from: Role) -> Result<()> {
        let last = self.layout.source(number) + self.layout.size - 1;
        match &mut self.inline {
            Some(slots) => slots[last] = self.layout.mark(number, from),
            None => self.region.write(last, &[self.layout.mark(number, from)])?,
        }
        Ok(())
    }

    #[inline]
    pub fn sink_is_marked(&self, number: u64, from: Role) -> bool {
        let last = self.layout.sink(number) + self.layout.size - 1;
        self.word(last).to_ne_bytes()[last % 8] == self.layout.mark(number, from)
    }

    /// The word that holds the byte at `offset`.
    #[inline]
    pub fn word(&self, offset: usize) -> u64 {
        self.region.words()[offset / 8].load(Acquire)
    }

    pub fn set_word(&self, offset: usize, value: u64) -> Result<()> {
        Ok(self.region.write(offset, &value.to_ne_bytes())?)
    }
}

impl Layout {
    /// Never zero, and never what the slot held a lap earlier or has from the other side.
    #[inline]
    fn mark(&self, number: u64, from: Role) -> u8 {
        let lap = (number >> self.slots.trailing_zeros()) as u8;
        0x80 | lap << 1 | from as u8
    }
}

fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let mut wrong = (0..found.len()).filter(|&at| found[at] != expected[at]);
    let first = wrong.next().unwrap_or_default();
    bail!(
        "{} of its {} bytes are wrong; byte {first} is {:#04x} and should be {:#04x}",
        wrong.count() + 1,
        found.len(),
        found[first],
        expected[first]
    )
}

#[cfg(test)]
mod tests {
    use mlx5_softnic::SoftDevice;

    use super::*;
    use crate::perf::plan::{Measure, Path};

    #[test]
    fn one_wrong_byte_anywhere_fails_the_check() {
        let soft = SoftDevice::builder().stepped().plug().unwrap();
        let device = Device::open(soft.name()).unwrap();
        // In one direction the source and the sink are the same slot.
        let plan = Plan {
            measure: Measure::Bandwidth,
            verify: true,
            ..Plan::new(Op::Write, vec![77], vec![Path::Direct])
        };
        let mut slots = Slots::new(&device, Layout::new(&plan, 77), false).unwrap();
        for at in 0..77 {
            slots.fill_source(3, 9).unwrap();
            slots.check_sink(3, 9).unwrap();
            let wrong = [slots.expected[at] ^ 1];
            slots
                .region
                .write(slots.layout.sink(3) + at, &wrong)
                .unwrap();
            let error = slots.check_sink(3, 9).unwrap_err().to_string();
            assert!(error.starts_with(&format!("1 of its 77 bytes are wrong; byte {at} ")));
        }
        slots.spoil_sink(3, 9).unwrap();
        let error = slots.check_sink(3, 9).unwrap_err().to_string();
        assert!(error.starts_with("77 of its 77"), "{error}");
    }
}
