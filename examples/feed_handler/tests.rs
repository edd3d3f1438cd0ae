use std::ops::Range;

use crate::arbiter::Line::{self, A, B};
use crate::arbiter::{Arbiter, Counts, Event, MOST_HELD};
use crate::exchange::{SESSION, quote, quotes};
use crate::handler::Report;
use crate::mold;

/// An arbiter, and a check that it accounts for each sequence number once and in order.
struct Merger {
    arbiter: Arbiter,
    stream: Stream,
}

struct Stream {
    next: u64,
    gaps: Vec<(u64, u64)>,
}

impl Stream {
    fn take(&mut self, event: Event<'_>) {
        let Range { start, end } = match event {
            Event::Message(sequence, message) => {
                assert_eq!(message, quote(sequence));
                sequence..sequence + 1
            }
            Event::Gap(missing) => {
                self.gaps.push((missing.start, missing.end));
                missing
            }
        };
        assert!(start == self.next && end > start);
        self.next = end;
    }
}

impl Merger {
    fn new() -> Self {
        let (arbiter, gaps) = (Arbiter::new(), Vec::new());
        let stream = Stream { next: 1, gaps };
        Self { arbiter, stream }
    }

    /// Gives the sequence number that is due after it.
    fn accept(&mut self, line: Line, packet: Vec<u8>) -> u64 {
        let mut emit = |event: Event<'_>| self.stream.take(event);
        self.arbiter.accept(line, &packet, &mut emit);
        self.stream.next
    }
}

#[test]
fn runs_on_the_soft_nic() {
    let (report, orders) = crate::demonstrate().unwrap();
    assert_eq!(orders, [10, 20, 30, 40, 60].map(|quote| (quote, 100)));
    let lines = Counts {
        won: [35, 15],
        discarded: 40,
        malformed: 1,
        of_other_sessions: 0,
    };
    let expected = Report {
        messages: 50,
        lost: 10,
        orders: 5,
        lines,
        ..Report::default()
    };
    assert_eq!(report, expected);
}

#[test]
fn the_first_copy_wins_among_duplicates_and_overlaps() {
    let mut merger = Merger::new();
    assert_eq!(merger.accept(A, quotes(1..4)), 4);
    assert_eq!(merger.accept(A, quotes(1..4)), 4);
    assert_eq!(merger.accept(B, quotes(2..6)), 6);
    assert_eq!(merger.accept(A, quotes(7..9)), 6);
    let altered = [quote(6), vec![], vec![], quote(9)];
    assert_eq!(merger.accept(B, mold::encode(SESSION, 6, &altered)), 10);
    let counts = merger.arbiter.counts;
    assert_eq!((counts.won, counts.discarded), ([5, 4], 7));
    assert_eq!(merger.stream.gaps, []);
}

#[test]
fn a_silent_line_is_waited_for_only_so_long() {
    let mut merger = Merger::new();
    assert_eq!(merger.accept(A, quotes(3..5)), 1);
    assert_eq!(merger.arbiter.awaited(), Some(1));
    let stream = &mut merger.stream;
    merger.arbiter.give_up(&mut |event| stream.take(event));
    assert_eq!((merger.stream.next, merger.arbiter.awaited()), (5, None));

    let full = 6 + MOST_HELD as u64;
    assert_eq!(merger.accept(A, quotes(6..full)), 5);
    assert_eq!(merger.accept(A, quotes(full..full + 1)), full + 1);
    assert_eq!(merger.accept(B, quotes(1..6)), full + 1);
    assert_eq!(merger.stream.gaps, [(1, 3), (5, 6)]);
}

#[test]
fn heartbeats_and_the_end_of_the_session_show_a_lost_tail() {
    let mut merger = Merger::new();
    assert_eq!(merger.accept(A, quotes(1..1)), 1);
    assert_eq!(merger.accept(A, mold::encode_end(SESSION, 6)), 1);
    assert_eq!(merger.accept(B, quotes(1..3)), 3);
    assert!(!merger.arbiter.has_ended());
    assert_eq!(merger.accept(B, quotes(6..6)), 6);
    assert!(merger.arbiter.has_ended());
    assert_eq!(merger.stream.gaps, [(3, 6)]);
}

#[test]
fn malformed_and_foreign_packets_change_nothing() {
    let mut merger = Merger::new();
    merger.accept(A, quotes(1..2));
    let whole = quotes(2..5);
    let mut bad: Vec<Vec<u8>> = (0..whole.len()).map(|len| whole[..len].to_vec()).collect();
    bad.push([&whole[..], &[0]].concat());
    bad.push(mold::encode(SESSION, u64::MAX, &[quote(0)]));
    bad.push(mold::encode_end(*b"YESTERDAY ", 2));
    for packet in &bad {
        assert_eq!(merger.accept(B, packet.clone()), 2);
    }
    assert!(!merger.arbiter.has_ended() && merger.arbiter.awaited().is_none());
    let counts = merger.arbiter.counts;
    let malformed = bad.len() as u64 - 1;
    assert_eq!((counts.malformed, counts.of_other_sessions), (malformed, 1));
}

#[test]
fn only_what_both_lines_lose_is_a_gap() {
    const END: u64 = 200;
    for seed in 0..200 {
        let (mut rng, mut merger) = (fastrand::Rng::with_seed(seed), Merger::new());
        let (mut positions, mut lost): ([u64; 2], Vec<u64>) = ([1; 2], (1..END).collect());
        while positions != [END; 2] {
            let line = if rng.bool() { A } else { B };
            let start = positions[line as usize];
            let sent = start..END.min(start + rng.u64(..6));
            positions[line as usize] = sent.end;
            if rng.u8(..3) > 0 {
                lost.retain(|sequence| !sent.contains(sequence));
                merger.accept(line, quotes(sent));
            }
        }
        merger.accept(A, mold::encode_end(SESSION, END));
        assert_eq!(merger.accept(B, mold::encode_end(SESSION, END)), END);
        let gaps = merger.stream.gaps.iter();
        assert!(gaps.flat_map(|&(start, end)| start..end).eq(lost), "{seed}");
    }
}
