//! What a process holds, sampled while all its parties rest.

use std::fs;
use std::sync::{Barrier, Mutex};

/// Tables and queues keep the largest size that they ever needed, which depends on timing.
const HEAP_SLACK_KIB: usize = 1024;
const RESIDENT_SLACK_KIB: usize = 8192;

#[derive(Clone, Copy, Debug)]
struct Footprint {
    descriptors: usize,
    /// Both Rust's and that of the C libraries.
    heap_kib: usize,
    resident_kib: usize,
}

impl Footprint {
    #[allow(unsafe_code)]
    fn now() -> Self {
        // SAFETY: it only reads the allocator's counters.
        let heap = unsafe { libc::mallinfo2() };
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let mut words = status
            .split_whitespace()
            .skip_while(|&word| word != "VmRSS:");
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            heap_kib: (heap.uordblks + heap.hblkhd) / 1024,
            resident_kib: words.nth(1).unwrap().parse().unwrap(),
        }
    }
}

pub struct Checkpoint {
    barrier: Barrier,
    samples: Mutex<Vec<Footprint>>,
}

impl Checkpoint {
    pub fn new(parties: usize) -> Self {
        Self {
            barrier: Barrier::new(parties),
            samples: Mutex::default(),
        }
    }

    /// Each party of the process calls it at the same points.
    pub fn pass(&self) {
        if self.barrier.wait().is_leader() {
            self.samples.lock().unwrap().push(Footprint::now());
        }
        self.barrier.wait();
    }

    pub fn assert_no_growth(&self, who: &str) {
        let samples = self.samples.lock().unwrap();
        samples
            .iter()
            .for_each(|sample| println!("{who}: {sample:?}"));
        let (first, last) = (samples[0], samples[samples.len() - 1]);
        assert!(last.descriptors <= first.descriptors, "{samples:?}");
        assert!(
            last.heap_kib <= first.heap_kib + HEAP_SLACK_KIB,
            "{samples:?}"
        );
        assert!(
            last.resident_kib <= first.resident_kib + RESIDENT_SLACK_KIB,
            "{samples:?}"
        );
    }
}
