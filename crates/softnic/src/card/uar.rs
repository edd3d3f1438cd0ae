//! Checks what is written to the UAR pages against the doorbell records and the rings.
//!
//! A UAR is plain memory here, so the card sees only the last write to each half of a register,
//! and may look while a post is under way. Hence a finding starts as a suspicion, is dropped as
//! soon as correct use could explain it, and becomes a report only once the post must be over.

use std::{collections::BTreeMap, mem, sync::atomic::Ordering::Acquire};

use super::{
    qp::{Qp, Transport},
    wqe::{self, Control, Task, UNIT},
};
use crate::{
    ids::Qpn,
    memory::Memory,
    violation::{Reports, Rule},
};

const REGISTERS: usize = 0x800;
const HALF_SIZE: usize = 256;
/// A page has two registers of two halves.
const HALVES: usize = 4;

/// The first eight bytes of each half, which are all that a plain doorbell writes.
type Heads = [u64; HALVES];

#[derive(Clone, Copy)]
struct Doorbell {
    qpn: Qpn,
    half: usize,
    is_copy: bool,
}

impl Doorbell {
    /// Whether this is a copy that should have gone to the other half.
    ///
    /// Another QP's plain doorbell does not count. It is one store, which leaves nothing in the
    /// half to mix with, and whoever shares a register with libmlx5 cannot know whose turn it is.
    fn collides_with(self, last: Self) -> bool {
        self.is_copy && self.half == last.half && (last.is_copy || last.qpn == self.qpn)
    }
}

struct Page {
    memory: Memory,
    users: usize,
    /// At the last look, and at the one before.
    heads: Heads,
    earlier_heads: Heads,
    /// The registers after the last look that found a change.
    contents: Vec<u8>,
    /// Each register's last doorbell, where that is known.
    last: [Option<Doorbell>; HALVES / 2],
    posts: Vec<(Qpn, u16, u16)>,
    /// A test has wiped the page since the last look.
    wiped: bool,
}

impl Page {
    fn read_heads(&self) -> Heads {
        std::array::from_fn(|half| {
            self.memory
                .word64(REGISTERS + half * HALF_SIZE)
                .load(Acquire)
        })
    }

    fn read(&self, half: usize, halves: usize) -> Vec<u8> {
        let mut bytes = vec![0; halves * HALF_SIZE];
        self.memory.read(REGISTERS + half * HALF_SIZE, &mut bytes);
        bytes
    }
}

/// A record whose doorbell has not been seen yet.
struct Unrung {
    page: usize,
    counter: u16,
    heads_before: Heads,
}

/// A BlueFlame copy that differs from the ring, or is not finished.
struct Differing {
    page: usize,
    half: usize,
    transport: Transport,
    wqe: Vec<u8>,
}

pub struct Uars {
    pages: BTreeMap<usize, Page>,
    unrung: BTreeMap<Qpn, Unrung>,
    differing: BTreeMap<Qpn, Differing>,
    /// Only a stepped device sees posts one at a time.
    checks_copies: bool,
}

impl Uars {
    pub fn new(checks_copies: bool) -> Self {
        Self {
            pages: BTreeMap::new(),
            unrung: BTreeMap::new(),
            differing: BTreeMap::new(),
            checks_copies,
        }
    }

    /// Forgets everything.
    pub fn clear(&mut self) {
        *self = Self::new(self.checks_copies);
    }

    pub fn add_user(&mut self, uar: &Memory) {
        let page = self.pages.entry(uar.identity()).or_insert_with(|| Page {
            memory: uar.clone(),
            users: 0,
            heads: Heads::default(),
            earlier_heads: Heads::default(),
            contents: uar
                .part(REGISTERS, HALVES * HALF_SIZE)
                .map_or_else(Vec::new, |registers| registers.to_vec()),
            last: Default::default(),
            posts: Vec::new(),
            wiped: false,
        });
        page.users += 1;
        // A new QP may bring a new owner of the register, who cannot know its last half.
        page.last = Default::default();
    }

    pub fn remove_user(&mut self, uar: &Memory) {
        if let Some(page) = self.pages.get_mut(&uar.identity()) {
            page.users -= 1;
            // The card will never look at this QP's last posts, so they must not pass for another's.
            (page.contents, page.last) = (page.read(0, HALVES), Default::default());
            if page.users == 0 {
                self.pages.remove(&uar.identity());
            }
        }
    }

    pub fn wipe(&mut self, uar: &Memory) {
        uar.write(0, &vec![0; uar.len()]);
        self.unrung
            .retain(|_, unrung| unrung.page != uar.identity());
        self.pages
            .entry(uar.identity())
            .and_modify(|page| page.wiped = true);
    }

    /// Must come before the records are read.
    pub fn begin_look(&mut self) {
        for page in self.pages.values_mut() {
            let heads = page.read_heads();
            page.earlier_heads = mem::replace(&mut page.heads, heads);
        }
    }

    /// Notes that a QP's send counter has gone `from` one value `to` another.
    pub fn note_post(&mut self, qpn: Qpn, uar: &Memory, from: u16, to: u16, reports: &mut Reports) {
        self.judge_copy(qpn, reports);
        let Some(page) = self.pages.get_mut(&uar.identity()) else {
            return;
        };
        page.posts.push((qpn, from, to));
        if !page.wiped {
            let heads_before = page.earlier_heads;
            self.unrung.insert(
                qpn,
                Unrung {
                    page: uar.identity(),
                    counter: to,
                    heads_before,
                },
            );
        }
    }

    pub fn end_look(&mut self, qps: &BTreeMap<Qpn, Qp>, reports: &mut Reports) {
        self.drop_explained();
        for (&identity, page) in &mut self.pages {
            let (posts, wiped) = (mem::take(&mut page.posts), mem::take(&mut page.wiped));
            if !self.checks_copies || posts.is_empty() && !wiped && page.heads == page.earlier_heads
            {
                continue;
            }
            let contents = page.read(0, HALVES);
            let before = mem::replace(&mut page.contents, contents);
            let last = mem::take(&mut page.last);
            let Some((qp, half, wqe)) = lone_post(page, &posts, qps).filter(|_| !wiped) else {
                continue;
            };
            let body = half * HALF_SIZE + 8..(half + 1) * HALF_SIZE;
            let is_copy = before
                .get(body.clone())
                .is_some_and(|before| *before != page.contents[body]);
            let doorbell = Doorbell {
                qpn: qp.number,
                half,
                is_copy,
            };
            page.last = last;
            page.last[half / 2] = Some(doorbell);
            if last[half / 2].is_some_and(|last| doorbell.collides_with(last)) {
                let wqe = wqe::describe(qp.transport, &wqe);
                let detail =
                    format!("a BlueFlame copy used the same half as the doorbell before it: {wqe}");
                reports.add(Rule::BlueFlameHalf, Some(qp.number), detail);
            }
            if is_copy && !says_the_same(qp.transport, &wqe, &page.contents[half * HALF_SIZE..]) {
                let differing = Differing {
                    page: identity,
                    half,
                    transport: qp.transport,
                    wqe,
                };
                self.differing.insert(qp.number, differing);
            }
        }
    }

    pub fn suspects(&self) -> Vec<Qpn> {
        self.unrung
            .keys()
            .chain(self.differing.keys())
            .copied()
            .collect()
    }

    /// Reports what is still suspect about a QP on which no post is under way.
    pub fn judge(&mut self, qpn: Qpn, reports: &mut Reports) {
        self.drop_explained();
        self.judge_copy(qpn, reports);
        if let Some(Unrung { counter, .. }) = self.unrung.remove(&qpn) {
            let detail =
                format!("its doorbell record was advanced to {counter} with no write to the UAR");
            reports.add(Rule::MissingDoorbell, Some(qpn), detail);
        }
    }

    fn judge_copy(&mut self, qpn: Qpn, reports: &mut Reports) {
        let Some(Differing {
            page,
            half,
            transport,
            wqe,
        }) = self.differing.remove(&qpn)
        else {
            return;
        };
        let Some(page) = self.pages.get(&page) else {
            return;
        };
        let copy = page.read(half, 1);
        // The copy must have stood still while it was read.
        let stands = copy[..8] == wqe[..8] && page.read_heads()[half].to_ne_bytes() == wqe[..8];
        if stands && !says_the_same(transport, &wqe, &copy) {
            let copy = wqe::describe(transport, &copy[..wqe.len().min(HALF_SIZE)]);
            let wqe = wqe::describe(transport, &wqe);
            let detail =
                format!("a BlueFlame copy differs from the ring\nring: {wqe}\ncopy: {copy}");
            reports.add(Rule::BlueFlameDiffers, Some(qpn), detail);
        }
    }

    /// A doorbell is accounted for if it is there, or if a later one may have replaced it.
    fn drop_explained(&mut self) {
        self.unrung.retain(|&qpn, unrung| {
            let Some(page) = self.pages.get(&unrung.page) else {
                return false;
            };
            let mut halves = page.read_heads().into_iter().zip(unrung.heads_before);
            !halves.any(|(head, before)| match control_of(head) {
                rung if rung.qpn == qpn => {
                    let is_later =
                        head != before && rung.index.wrapping_sub(unrung.counter) < 1 << 15;
                    is_later
                        || [rung.index, rung.index.wrapping_add(rung.blocks())]
                            .contains(&unrung.counter)
                }
                // A QP that was reset may ring with the very bytes that it left there.
                rung => head != before || page.posts.iter().any(|post| post.0 == rung.qpn),
            })
        });
    }
}

fn control_of(head: u64) -> Control {
    let mut unit = [0; UNIT];
    unit[..8].copy_from_slice(&head.to_ne_bytes());
    Control::decode(&unit)
}

/// The QP, the half and the WQE, if one WQE and its doorbell are all that happened on the page.
fn lone_post<'a>(
    page: &Page,
    posts: &[(Qpn, u16, u16)],
    qps: &'a BTreeMap<Qpn, Qp>,
) -> Option<(&'a Qp, usize, Vec<u8>)> {
    let &[(qpn, from, to)] = posts else {
        return None;
    };
    let mut changed = (0..HALVES).filter(|&half| page.heads[half] != page.earlier_heads[half]);
    let half = changed.next().filter(|_| changed.next().is_none())?;
    let (qp, rung) = (qps.get(&qpn)?, control_of(page.heads[half]));
    let is_it = (rung.qpn, rung.index, from.wrapping_add(rung.blocks())) == (qpn, from, to);
    is_it.then_some((qp, half, qp.send.as_ref()?.read_wqe(from).1))
}

/// Padding and reserved bytes may differ.
fn says_the_same(transport: Transport, wqe: &[u8], copy: &[u8]) -> bool {
    let meaning = |bytes: &[u8]| {
        let (unit, body) = bytes.split_first_chunk()?;
        let control = Control::decode(unit);
        Some((control, Task::decode(transport, &control, body)))
    };
    wqe.len() <= HALF_SIZE && meaning(wqe) == meaning(&copy[..wqe.len()])
}
