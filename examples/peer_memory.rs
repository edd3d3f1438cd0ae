//! What a messenger costs in memory, by itself and for each peer.
//!
//!     cargo run --release --example peer_memory -- [PEERS] [SEND_DEPTH]
//!
//! Without a card, preload `libmlx5_softnic.so`. Its own allocations then stay out of the heap
//! column, though not out of the resident one.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use mlx5_direct::Device;
use mlx5_direct::message::{Messenger, Protocol, Rank};

const PATIENCE: Duration = Duration::from_secs(60);

static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The heap and the resident memory, in KiB.
fn in_use() -> Result<[f64; 2], Box<dyn Error>> {
    let heap = HEAP.load(Relaxed) as f64 / 1024.0;
    let sums = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let mut words = sums
        .split_whitespace()
        .skip_while(|&word| word != "Anonymous:");
    Ok([heap, words.nth(1).ok_or("no resident size")?.parse()?])
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |place, usual| {
        std::env::args()
            .nth(place)
            .map_or(Ok(usual), |it| it.parse())
    };
    let (peers, depth): (usize, usize) = (argument(1, 16)?, argument(2, 128)?);
    let device = Device::open_first()?;
    let mut stages = vec![in_use()?];
    let mut messenger = Messenger::builder(&device).send_depth(depth).build()?;
    // The first peer also pays for what is made on first use, so it counts with the messenger.
    for ranks in [0..1, 1..1 + peers as u32] {
        for rank in ranks.map(Rank::new) {
            let address = messenger.add_peer(rank)?;
            messenger.connect(rank, &address)?;
            exercise(&mut messenger, rank)?;
        }
        stages.push(in_use()?);
    }
    println!("{:32}{:>10}{:>10}", "KiB", "heap", "resident");
    for (stage, name, count) in [
        (1, "a messenger with one peer".to_owned(), 1),
        (2, format!("each of {peers} more peers"), peers),
    ] {
        let each =
            |column: usize| (stages[stage][column] - stages[stage - 1][column]) / count as f64;
        println!("{name:32}{:10.1}{:10.1}", each(0), each(1));
    }
    Ok(())
}

/// Takes the channel, which leads back to this messenger, through every protocol.
fn exercise(messenger: &mut Messenger, rank: Rank) -> Result<(), Box<dyn Error>> {
    for protocol in [
        Protocol::Eager,
        Protocol::Get,
        Protocol::Put,
        Protocol::Copy,
    ] {
        messenger.set_protocol(Some(protocol));
        let receiving = messenger.start_receive(rank, vec![0u8; 8]);
        let sending = messenger.start_send(rank, 0, vec![1u8; 8]);
        messenger.wait(receiving, PATIENCE)?;
        messenger.wait(sending, PATIENCE)?;
    }
    Ok(())
}
