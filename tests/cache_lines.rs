//! Two workers write no cache line in common, so neither slows the other on another core.
//!
//! Their objects are made in turns on one thread, which puts them as close as the allocator ever
//! would. What each writes is found by comparing all of the process's memory before and after.
//! This test is alone in its binary, so that nothing else writes meanwhile.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memmap2::MmapMut;
use mlx5_direct::{Buffer, BufferPool, CompletionQueue, Device, Path, QueuePair, Worker};
use mlx5_softnic::SoftDevice;

const LINE: usize = 64;
const ROOM: usize = 512 << 20;

struct Lane {
    qps: [QueuePair; 2],
    cq: CompletionQueue,
    pool: BufferPool,
}

impl Lane {
    fn post(&mut self) {
        for qp in &mut self.qps {
            qp.receive(self.pool.take().unwrap(), 0).unwrap();
            qp.send(self.pool.copy_of(b"message").unwrap(), 0).unwrap();
        }
    }

    fn poll(&mut self) {
        let buffers = self
            .cq
            .poll()
            .filter_map(|done| done.unwrap().into_buffer());
        assert_eq!(buffers.map(drop::<Buffer>).count(), 4);
    }
}

/// Holds two copies of the writable mappings, one after the other.
struct Camera {
    memory: File,
    film: MmapMut,
}

impl Camera {
    fn mappings(&self) -> Vec<Range<usize>> {
        let (on_stack, film) = (0u8, self.film.as_ptr_range());
        let (stack, film) = (
            (&raw const on_stack).addr(),
            film.start.addr()..film.end.addr(),
        );
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let writable = maps
            .lines()
            .filter(|line| line.split(' ').nth(1).unwrap().as_bytes()[1] == b'w');
        let ranges = writable.map(|line| {
            let mut ends = line
                .split(['-', ' '])
                .map(|end| usize::from_str_radix(end, 16).unwrap());
            ends.next().unwrap()..ends.next().unwrap()
        });
        // The kernel may have merged the film with its neighbours.
        let around_film = |range: Range<usize>| {
            [
                range.start..range.end.min(film.start),
                range.start.max(film.end)..range.end,
            ]
        };
        ranges
            .flat_map(around_film)
            .filter(|range| !range.is_empty() && !range.contains(&stack))
            .collect()
    }

    fn lines_written_by(&mut self, act: impl FnOnce()) -> BTreeSet<usize> {
        let mappings = self.mappings();
        let (before, after) = self.film.split_at_mut(ROOM / 2);
        let expose = |mut film: &mut [u8]| {
            for range in &mappings {
                let frame = film.split_off_mut(..range.len()).unwrap();
                self.memory
                    .read_exact_at(frame, range.start as u64)
                    .unwrap();
            }
        };
        expose(before);
        act();
        expose(after);
        let lines = mappings
            .iter()
            .flat_map(|range| range.clone().step_by(LINE));
        let pairs = before.chunks(LINE).zip(after.chunks(LINE));
        lines
            .zip(pairs)
            .filter(|(_, (old, new))| old != new)
            .map(|(line, _)| line)
            .collect()
    }
}

#[test]
fn two_workers_write_no_cache_line_in_common() {
    let nic = SoftDevice::builder().stepped().plug().unwrap();
    let device = Device::open(nic.name()).unwrap();
    let workers = [(); 2].map(|()| Worker::builder(&device).path(Path::Direct).build().unwrap());
    let cqs = workers
        .each_ref()
        .map(|worker| worker.completion_queue(8).unwrap());
    let pools = [(); 2].map(|()| BufferPool::new(&device, 4, 8).unwrap());
    let shared = [0, 1].map(|lane| {
        workers[lane]
            .shared_receive_queue(&cqs[lane])
            .depth(4)
            .build()
            .unwrap()
    });
    let builder = |lane: usize| {
        workers[lane]
            .reliable(&cqs[lane])
            .send_depth(4)
            .receive_depth(4)
    };
    let own = [0, 1].map(|lane| builder(lane).build().unwrap());
    let sharing = [0, 1].map(|lane| {
        builder(lane)
            .shared_receive_queue(&shared[lane])
            .build()
            .unwrap()
    });
    let parts = own.into_iter().zip(sharing).zip(cqs).zip(pools);
    let mut lanes: Vec<Lane> = parts
        .map(|((qps, cq), pool)| Lane {
            qps: qps.into(),
            cq,
            pool,
        })
        .collect();
    for qp in lanes.iter_mut().flat_map(|lane| &mut lane.qps) {
        qp.connect(&qp.endpoint()).unwrap();
    }

    let mut camera = Camera {
        memory: File::open("/proc/self/mem").unwrap(),
        film: MmapMut::map_anon(ROOM).unwrap(),
    };
    let mut written = [BTreeSet::new(), BTreeSet::new()];
    for _ in 0..2 {
        for (lane, written) in lanes.iter_mut().zip(&mut written) {
            written.extend(camera.lines_written_by(|| lane.post()));
            while nic.step() > 0 {}
            written.extend(camera.lines_written_by(|| lane.poll()));
        }
    }
    assert!(
        written.iter().all(|lines| lines.len() > 20),
        "the camera misses writes: {written:x?}"
    );
    let common: Vec<_> = written[0].intersection(&written[1]).collect();
    assert!(common.is_empty(), "both write {common:x?}");
}
