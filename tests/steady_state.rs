//! A steady post-and-poll loop on the direct path makes no system call, no allocation and no page
//! fault on its thread.
//!
//! The soft NIC is stepped between the metered stretches, so that only the engine is counted.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{io, mem, thread};

use mlx5_direct::message::{Messenger, Rank};
use mlx5_direct::packet::{Interface, MacAddress, UdpRoute};
use mlx5_direct::transport::Datagram;
use mlx5_direct::{
    Address, BufferList, BufferPool, CompletionQueue, Destination, Device, LocalKey, Notify, Path,
    QueuePair, Region, RemoteWrite, Request, Sge, SharedReceiveQueue, Worker,
};
use mlx5_softnic::{Link, PortConfig, SoftDevice};

const ROUNDS: u64 = 600;

#[test]
fn the_direct_path_asks_nothing_of_the_system() {
    metered(|meter| {
        let nic = SoftDevice::builder().stepped().plug().unwrap();
        // Other queues fault the code in, so that these are metered on their first lap too.
        Traffic::new(&nic).run(&nic, meter, 0..ROUNDS / 4);
        // The kernel may migrate or reclaim a page at any time, but not in every attempt.
        let faults = (0..3).map(|_| {
            let mut traffic = Traffic::new(&nic);
            // A soft doorbell register is a file mapping, which faults at its first write.
            traffic.run(&nic, meter, 0..1);
            let cost = traffic.run(&nic, meter, 1..ROUNDS);
            assert_eq!((cost.system_calls, cost.allocator_calls), (0, 0));
            cost.page_faults
        });
        assert_eq!(faults.min(), Some(0), "page faults");
    });
}

#[test]
fn an_eager_message_asks_nothing_of_the_system() {
    metered(|meter| {
        let nic = SoftDevice::builder().stepped().plug().unwrap();
        let options = Messenger::builder(&Device::open(nic.name()).unwrap()).path(Path::Direct);
        let mut messenger = options.linger(Duration::ZERO).build().unwrap();
        let (me, now) = (Rank::new(0), Duration::ZERO);
        let address = messenger.add_peer(me).unwrap();
        messenger.connect(me, &address).unwrap();
        let (sizes, mut bytes) = ([0, 8, 40, 4096], [0u8; 4096]);
        let mut total = Cost::default();
        for round in 0..ROUNDS {
            total.add(meter.measure(|| {
                for len in sizes {
                    messenger.send(me, round, &bytes[..len], now).unwrap();
                }
            }));
            while nic.step() > 0 {}
            total.add(meter.measure(|| {
                // A probe makes them all wait in the inbox.
                if round % 2 == 0 {
                    messenger.probe(me, now).unwrap();
                }
                for len in sizes {
                    assert_eq!(messenger.receive(me, &mut bytes, now).unwrap().len, len);
                }
            }));
        }
        assert_eq!((total.system_calls, total.allocator_calls), (0, 0));
    });
}

#[test]
fn receiving_and_answering_frames_asks_nothing_of_the_system() {
    metered(|meter| {
        let port = PortConfig::new(Link::Roce);
        let nic = SoftDevice::builder().port(port).stepped().plug().unwrap();
        nic.set_recording(true);
        // The first attempt faults the code in.
        let faults = (0..4).map(|_| {
            let cost = answer_frames(&nic, meter);
            assert_eq!((cost.system_calls, cost.allocator_calls), (0, 0));
            cost.page_faults
        });
        assert_eq!(faults.min(), Some(0), "page faults");
    });
}

/// Echoes each datagram of a subscription in each of the four ways to send.
fn answer_frames(nic: &SoftDevice, meter: Meter<'_>) -> Cost {
    let device = Device::open(nic.name()).unwrap();
    let interface = Interface::on_port(&device, mlx5_direct::PortNumber::new(1)).unwrap();
    let worker = Worker::builder(&device).path(Path::Direct).build().unwrap();
    let feed = interface.receiver(&worker).timestamps(true);
    let mut feed = feed.depth(128).build().unwrap();
    let (own, peer) = ("10.0.0.1:5000", "10.0.0.9:7000");
    let _subscription = feed.subscribe(own.parse().unwrap()).unwrap();
    let cq = worker.completion_queue(64).unwrap();
    let mut sender = interface.sender(&worker, &cq).build().unwrap();
    let (own, peer) = (own.parse().unwrap(), peer.parse().unwrap());
    let route = UdpRoute::via(&interface, MacAddress::BROADCAST, own, peer);
    let mut answer = route.prepare::<50>().unwrap();
    let pool = BufferPool::new(&device, 1, 64).unwrap();

    let mut total = Cost::default();
    for round in 0..ROUNDS {
        let (word, mut tick) = (round.to_ne_bytes(), Vec::new());
        etherparse::PacketBuilder::ethernet2([2; 6], [0; 6])
            .ipv4(peer.ip().octets(), own.ip().octets(), 64)
            .udp(peer.port(), own.port())
            .write(&mut tick, &word)
            .unwrap();
        nic.inject_frame(1, &tick);
        let cost = meter.measure(|| {
            assert_eq!(
                cq.poll().map(Result::unwrap).count(),
                usize::from(round > 0)
            );
            let trigger = sender.trigger().unwrap();
            let frame = feed.poll().unwrap().unwrap();
            assert!(frame.checksums_valid() && frame.timestamp().is_some());
            let payload = frame.udp_payload().unwrap();
            answer.payload_mut()[route.header_len()..].copy_from_slice(payload);
            trigger.fire(&answer).unwrap();
            sender.fire(&answer).unwrap();
            sender.send_udp(&route, payload).unwrap();
            let mut buffer = pool.take().unwrap();
            route.write_frame(payload, &mut buffer).unwrap();
            sender.post(Request::frame(buffer).checksums()).unwrap();
            assert!(feed.poll().unwrap().is_none());
        });
        // A soft doorbell register is a file mapping, which faults at its first write.
        if round > 0 {
            total.add(cost);
        }
        while nic.step() > 0 {}
        let sent = nic.take_sent_frames();
        assert!(sent.len() == 4 && sent.iter().all(|frame| frame[42..50] == word));
    }
    total
}

#[test]
fn the_meter_sees_each_of_the_three() {
    metered(|meter| {
        let cost = meter.measure(|| {
            black_box(rustix::process::getppid());
        });
        assert_eq!((cost.system_calls, cost.allocator_calls), (1, 0));

        let cost = meter.measure(|| drop(black_box(Box::new(0u8))));
        assert_eq!(cost.allocator_calls, 2);

        let mut fresh = memmap2::MmapMut::map_anon(1).unwrap();
        let cost = meter.measure(|| *black_box(&mut fresh[0]) = 1);
        assert!(cost.page_faults > 0 && cost.system_calls == 0, "{cost:?}");
    });
}

/// One sender for each way to receive: a private queue, a shared one, and datagrams.
struct Traffic {
    senders: [QueuePair; 2],
    receivers: [QueuePair; 2],
    shared: SharedReceiveQueue,
    datagram: QueuePair<Datagram>,
    itself: Destination,
    cq: CompletionQueue,
    pool: BufferPool,
    region: Region<RemoteWrite>,
}

impl Traffic {
    fn new(nic: &SoftDevice) -> Self {
        let device = Device::open(nic.name()).unwrap();
        let worker = Worker::builder(&device).path(Path::Direct).build().unwrap();
        let cq = worker.completion_queue(1024).unwrap();
        let shared = worker.shared_receive_queue(&cq).build().unwrap();
        let reliable = || worker.reliable(&cq).send_depth(512).receive_depth(512);
        let mut senders = [(); 2].map(|()| reliable().max_gather(2).build().unwrap());
        let mut receivers =
            [reliable(), reliable().shared_receive_queue(&shared)].map(|qp| qp.build().unwrap());
        for (sender, receiver) in senders.iter_mut().zip(&mut receivers) {
            sender.connect(&receiver.endpoint()).unwrap();
            receiver.connect(&sender.endpoint()).unwrap();
        }
        let datagram = worker.datagram(&cq).build().unwrap();
        Self {
            senders,
            receivers,
            shared,
            itself: datagram.destination(&datagram.endpoint()).unwrap(),
            datagram,
            cq,
            pool: BufferPool::new(&device, 64, 4096).unwrap(),
            region: Region::new(&device, 4096).unwrap(),
        }
    }

    fn run(&mut self, nic: &SoftDevice, meter: Meter<'_>, rounds: std::ops::Range<u64>) -> Cost {
        let mut total = Cost::default();
        for round in rounds {
            total.add(meter.measure(|| self.post(round)));
            while nic.step() > 0 {}
            total.add(meter.measure(|| self.poll(round)));
        }
        total
    }

    fn post(&mut self, round: u64) {
        let (pool, word) = (&self.pool, round.to_ne_bytes());
        let (message, empty) = (|| pool.copy_of(&word).unwrap(), || pool.take().unwrap());
        let remote = self.region.remote().start();
        let raw = |offset: usize| {
            let start = Address::of(self.region.words().as_ptr()).offset(offset);
            Sge::new(start, 8, LocalKey::new(remote.key().get()))
        };
        self.region.words()[0].store(round, SeqCst);

        macro_rules! receive {
            ($queue:expr, $raw:expr) => {
                $queue.receive(empty(), round).unwrap();
                // SAFETY: the region outlives the queue, and nothing else uses that word.
                unsafe { $queue.receive_raw($raw, round) }.unwrap();
                let mut batch = $queue.receive_batch();
                (0..4).for_each(|_| batch.receive(empty(), round).unwrap());
                batch.ring();
            };
        }
        receive!(self.receivers[0], raw(8));
        receive!(self.shared, raw(16));
        for qp in &mut self.senders {
            qp.send(message(), round).unwrap();
            // SAFETY: the region outlives the queue pair, and the word changes only between rounds.
            unsafe { qp.post_raw(Request::send(raw(0)).id(round).signaled()) }.unwrap();
            qp.send_inline(&word).unwrap();
            qp.send_inline(&[&word[..3], &word[3..]]).unwrap();
            let mut batch = qp.batch();
            batch.send(message().freeze(), round).unwrap();
            let list = BufferList::from_iter([message(), empty()]);
            batch.send(list, round).unwrap();
            batch.write_inline(&[7; 60][..], remote.offset(64)).unwrap();
            batch.ring();

            qp.write_word(round, remote.offset(24)).unwrap();
            qp.read(message(), remote, round).unwrap();
            qp.fetch_add(empty(), remote.offset(32), 1, round).unwrap();
            let source = self.region.slice(0..8).unwrap();
            let flag = Notify::Flag(remote.offset(48), round);
            qp.write_notify(source, remote.offset(40), flag, round)
                .unwrap();
            qp.flush(round).unwrap();
        }
        self.datagram.receive(empty(), round).unwrap();
        self.datagram
            .send_to(message(), &self.itself, round)
            .unwrap();
    }

    fn poll(&mut self, round: u64) {
        let (mut completions, mut messages) = (0, 0);
        for done in self.cq.poll() {
            let done = done.unwrap();
            assert_eq!(done.id(), round);
            completions += 1;
            if let Some(message) = done.received() {
                assert_eq!(message[..], round.to_ne_bytes());
                messages += 1;
            }
        }
        assert_eq!((completions, messages), (2 * (6 + 8) + 2, 2 * 5 + 1));
        let words = self.region.words();
        assert_eq!([1, 2].map(|index| words[index].load(SeqCst)), [round; 2]);
        assert!(self.cq.poll().next().is_none());
    }
}

#[derive(Debug, Default)]
struct Cost {
    system_calls: u64,
    allocator_calls: u64,
    page_faults: u64,
}

impl Cost {
    fn add(&mut self, other: Self) {
        self.system_calls += other.system_calls;
        self.allocator_calls += other.allocator_calls;
        self.page_faults += other.page_faults;
    }
}

#[derive(Clone, Copy)]
struct Meter<'a> {
    system_calls: &'a AtomicU64,
}

impl Meter<'_> {
    fn measure(self, work: impl FnOnce()) -> Cost {
        let counts = || (self.system_calls.load(SeqCst), ALLOCATOR_CALLS.get());
        let (faults_before, before) = (page_faults(), counts());
        work();
        let (after, faults_after) = (counts(), page_faults());
        Cost {
            system_calls: after.0 - before.0,
            allocator_calls: after.1 - before.1,
            page_faults: faults_after - faults_before,
        }
    }
}

fn page_faults() -> u64 {
    // SAFETY: the structure is plain numbers, and the call fills it.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        (usage.ru_minflt + usage.ru_majflt) as u64
    }
}

/// Runs `body` on a thread of its own, whose system calls this thread counts and lets through.
fn metered(body: impl FnOnce(Meter<'_>) + Send) {
    let (system_calls, listener) = (&AtomicU64::new(0), AtomicI32::new(-1));
    thread::scope(|scope| {
        let watched = scope.spawn(|| {
            listener.store(report_system_calls(), SeqCst);
            body(Meter { system_calls });
        });
        // The thread cannot wake this one, since that would take a system call.
        while listener.load(SeqCst) < 0 {
            assert!(!watched.is_finished());
            thread::sleep(Duration::from_millis(1));
        }
        while let_one_through(listener.load(SeqCst), system_calls) {}
    });
}

/// Makes each system call of this thread but the meter's own wait for the listener that it gives.
fn report_system_calls() -> i32 {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let number_offset = mem::offset_of!(libc::seccomp_data, nr) as u32;
    let mut filter = [
        (BPF_LD | BPF_W | BPF_ABS, number_offset, 0),
        (BPF_JMP | BPF_JEQ, libc::SYS_getrusage as u32, 1),
        (BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0),
        (BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ]
    .map(|(code, k, jt)| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    });
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, flags) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
    );
    // SAFETY: the program outlives the call.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    assert!(listener >= 0, "seccomp: {}", io::Error::last_os_error());
    listener as i32
}

/// False means that the thread has ended.
fn let_one_through(listener: i32, system_calls: &AtomicU64) -> bool {
    // SAFETY: the structures are plain numbers, and each is the one that its request takes.
    unsafe {
        let mut call: libc::seccomp_notif = mem::zeroed();
        let code = libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call);
        assert_eq!(code, 0, "{}", io::Error::last_os_error());
        system_calls.fetch_add(1, SeqCst);
        let mut answer: libc::seccomp_notif_resp = mem::zeroed();
        answer.id = call.id;
        answer.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let code = libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer);
        assert_eq!(code, 0, "{}", io::Error::last_os_error());
        libc::c_long::from(call.data.nr) != libc::SYS_exit
    }
}

thread_local! {
    static ALLOCATOR_CALLS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it is the system's allocator. The provided methods go through these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(memory, layout) }
    }
}
