//! A requester and a responder that plain verbs made, driven by libmlx5 or by the engine.

use std::ffi::{c_int, c_void};
use std::net::SocketAddrV4;
use std::ptr::null_mut;

use mlx5_direct::interop::{self, AdoptOptions};
use mlx5_direct::transport::*;
use mlx5_direct::{CompletionQueue, Device, ProtectionDomain, Worker};
use reference::{Capacity, QueuePair, SharedQueue};

use super::*;

const GROUP: SocketAddrV4 = SocketAddrV4::new(std::net::Ipv4Addr::new(239, 1, 1, 1), 5000);

type Post = Box<dyn Fn(*mut c_void, *mut *mut c_void) -> c_int>;
type Poll = Box<dyn Fn(c_int, *mut ibv_wc) -> c_int>;

#[derive(Debug, PartialEq)]
pub struct Seen {
    /// Of each call: its code, and the position of `bad_wr`.
    pub results: Vec<(c_int, Option<usize>)>,
    pub wqes: Vec<Vec<u8>>,
    /// The fields that verbs defines for each.
    pub completions: Vec<Vec<u64>>,
    pub frames: Vec<Vec<u8>>,
}

pub struct Side {
    post_send: Post,
    post_receive: Post,
    polls: [Poll; 2],
    requester: QueuePair,
    responder: QueuePair,
    shared: Option<SharedQueue>,
}

/// # Safety
/// The result is dropped before `qp`.
unsafe fn adopt<T: Sends + 'static>(worker: &Worker, qp: &QueuePair, sends: bool) -> Post {
    // SAFETY: passed on from the caller, who gives valid lists.
    unsafe {
        let qp = worker
            .adopt_queue_pair::<T>(qp.raw(), AdoptOptions::new())
            .unwrap();
        match sends {
            true => Box::new(move |list, bad| interop::post_send(&qp, list, bad)),
            false => Box::new(move |list, bad| interop::post_recv(&qp, list, bad)),
        }
    }
}

/// Links `list`, and posts it.
fn call<W>(list: &mut [W], link: impl Fn(&mut W, *mut W), post: &Post) -> (c_int, Option<usize>) {
    let (mut next, mut bad) = (null_mut::<W>(), null_mut::<c_void>());
    for request in list.iter_mut().rev() {
        link(request, next);
        next = request;
    }
    let code = post(next.cast(), &mut bad);
    (
        code,
        (code != 0).then(|| (bad.addr() - next.addr()) / size_of::<W>()),
    )
}

impl Side {
    pub fn new(rig: &Rig, is_adopted: bool) -> Self {
        let (device, setup) = (&rig.device, rig.setup);
        let cqs = [(); 2].map(|()| device.completion_queue(63));
        let xrc = (setup.kind == Kind::XrcSender).then(|| device.xrc_domain());
        let shared = setup.is_shared.then(|| {
            SharedQueue::new(
                device,
                63,
                setup.scatter,
                xrc.as_ref().map(|xrc| (xrc, &cqs[1])),
            )
        });
        let sending = Capacity {
            max_send_wr: 16,
            max_send_sge: 3,
            max_inline_data: 100,
            ..Capacity::default()
        };
        let receiving = Capacity {
            max_send_wr: 1,
            max_recv_wr: 64,
            max_recv_sge: setup.scatter,
            ..Capacity::default()
        };
        let requester = QueuePair::plain(
            device,
            setup.kind,
            sending,
            [&cqs[0]; 2],
            None,
            setup.signals_all,
        );
        let responder = match &xrc {
            Some(xrc) => QueuePair::xrc_target(device, xrc),
            None => QueuePair::plain(
                device,
                setup.kind,
                receiving,
                [&cqs[1]; 2],
                shared.as_ref(),
                false,
            ),
        };
        for (qp, peer) in [(&responder, &requester), (&requester, &responder)] {
            qp.connect(&reference::Connection {
                route: rig.route,
                peer: peer.number(),
                qkey: QKEY,
                rnr_retries: 0,
            });
        }
        let (send, receive, srq) = (
            requester.raw(),
            responder.raw(),
            shared.as_ref().map(SharedQueue::raw),
        );
        // SAFETY: the calls are dropped before the objects, and are given valid lists and places.
        unsafe {
            let mut side = Self {
                post_send: Box::new(move |list, bad| {
                    ibv_post_send(send.cast(), list.cast(), bad.cast())
                }),
                post_receive: Box::new(move |list, bad| match srq {
                    Some(srq) => ibv_post_srq_recv(srq.cast(), list.cast(), bad.cast()),
                    None => ibv_post_recv(receive.cast(), list.cast(), bad.cast()),
                }),
                polls: cqs
                    .each_ref()
                    .map(|cq| cq.raw())
                    .map(|cq| Box::new(move |most, to| ibv_poll_cq(cq.cast(), most, to)) as Poll),
                requester,
                responder,
                shared,
            };
            if is_adopted {
                side.hand_to_engine(rig, &cqs);
            }
            side
        }
    }

    /// An XRC responder cannot be adopted, and stays with libmlx5.
    ///
    /// # Safety
    /// Nothing has been posted.
    unsafe fn hand_to_engine(&mut self, rig: &Rig, cqs: &[reference::CompletionQueue; 2]) {
        // SAFETY: as in `new`.
        unsafe {
            let device = Device::adopt(rig.device.raw_context()).unwrap();
            let domain = ProtectionDomain::adopt(&device, rig.device.raw_domain()).unwrap();
            let worker = Worker::builder(&domain)
                .path(mlx5_direct::Path::Direct)
                .build()
                .unwrap();
            let adopt = match rig.setup.kind {
                Kind::Rc => adopt::<Reliable>,
                Kind::Uc => adopt::<Unreliable>,
                Kind::Ud => adopt::<Datagram>,
                Kind::XrcSender => adopt::<XrcSender>,
                _ => adopt::<Ethernet>,
            };
            let cq = |index: usize| -> CompletionQueue {
                worker.adopt_completion_queue(cqs[index].raw()).unwrap()
            };
            let poll = |cq: CompletionQueue| -> Poll {
                Box::new(move |most, to| interop::poll_cq(&cq, most, to.cast::<c_void>()))
            };
            (self.post_send, self.polls[0]) = (adopt(&worker, &self.requester, true), poll(cq(0)));
            if rig.setup.kind == Kind::XrcSender {
                return;
            }
            let own = adopt(&worker, &self.responder, false);
            self.post_receive = match &self.shared {
                None => own,
                Some(shared) => {
                    let shared = worker
                        .adopt_shared_receive_queue(shared.raw(), &cq(1))
                        .unwrap();
                    Box::new(move |list, bad| {
                        assert_eq!(own(list, bad), libc::EINVAL);
                        interop::post_srq_recv(&shared, list, bad)
                    })
                }
            };
            self.polls[1] = poll(cq(1));
        }
    }

    pub fn capacity(&self) -> Capacity {
        self.requester.capacity()
    }

    pub fn play(&self, rig: &Rig, round: &Round) -> Seen {
        let mut receives: Vec<ibv_recv_wr> = (round.receives.iter())
            .map(|receive| ibv_recv_wr {
                wr_id: receive.id,
                next: null_mut(),
                sg_list: receive.pieces.as_ptr().cast_mut(),
                num_sge: receive.pieces.len() as c_int,
            })
            .collect();
        let mut results = vec![call(
            &mut receives,
            |receive, next| receive.next = next,
            &self.post_receive,
        )];
        for requests in &round.calls {
            let mut list: Vec<ibv_send_wr> = requests
                .iter()
                .map(|request| self.aimed(rig, request))
                .collect();
            results.push(call(
                &mut list,
                |request, next| request.next = next,
                &self.post_send,
            ));
        }
        while rig.nic.step() > 0 {}
        if rig.setup.kind == Kind::Ethernet {
            let _flow = self.responder.steer_udp(1, GROUP);
            for is_sound in [true, false] {
                let link = etherparse::PacketBuilder::ethernet2([2; 6], [1, 0, 0x5e, 1, 1, 1]);
                let mut frame = Vec::new();
                link.ipv4([10, 0, 0, 9], GROUP.ip().octets(), 64)
                    .udp(7, GROUP.port())
                    .write(&mut frame, &[7; 30])
                    .unwrap();
                frame[50] += u8::from(!is_sound);
                rig.nic.inject_frame(1, &frame);
            }
        }
        let completions = self
            .polls
            .iter()
            .flat_map(|poll| self.drain(rig, poll))
            .collect();
        let mut wqes = rig.nic.take_send_wqes(self.requester.number());
        wqes.iter_mut()
            .for_each(|wqe| without_numbers(wqe, rig.setup.kind));
        rig.nic.take_receive_wqes(self.responder.number());
        // SAFETY: the device has nothing left to do.
        unsafe { self.requester.zero_send_ring() };
        Seen {
            results,
            wqes,
            completions,
            frames: rig.nic.take_sent_frames(),
        }
    }

    fn aimed(&self, rig: &Rig, request: &requests::Request) -> ibv_send_wr {
        let mut verbs = request.verbs;
        (verbs.sg_list, verbs.num_sge) = (
            request.pieces.as_ptr().cast_mut(),
            request.pieces.len() as c_int,
        );
        match (rig.setup.kind, &self.shared) {
            (Kind::Ud, _) => verbs.wr.ud.remote_qpn = self.responder.number(),
            (Kind::XrcSender, Some(shared)) => verbs.qp_type.xrc.remote_srqn = shared.number(),
            _ => {}
        }
        verbs
    }

    fn drain(&self, rig: &Rig, poll: &Poll) -> Vec<Vec<u64>> {
        let (mut all, mut batch) = (Vec::new(), [ibv_wc::default(); 5]);
        loop {
            let count = poll(batch.len() as c_int, batch.as_mut_ptr()) as usize;
            all.extend(
                batch[..count]
                    .iter()
                    .map(|done| self.defined_fields(rig, done)),
            );
            if count < batch.len() {
                return all;
            }
        }
    }

    fn defined_fields(&self, rig: &Rig, done: &ibv_wc) -> Vec<u64> {
        assert_eq!(done.status, IBV_WC_SUCCESS);
        let name = |qp: u32| {
            u32::from(qp == self.requester.number()) + 2 * u32::from(qp == self.responder.number())
        };
        let mut fields = vec![done.opcode, name(done.qp_num)];
        if done.opcode >= IBV_WC_RECV {
            // Scatter-to-CQE makes libmlx5 read that flag from the payload.
            let undefined = if rig.setup.kind == Kind::Ud {
                0
            } else {
                IBV_WC_GRH
            };
            fields.extend([done.byte_len, done.wc_flags & !undefined]);
            // SAFETY: both members of the union are plain words.
            fields.extend(
                (done.wc_flags & IBV_WC_WITH_IMM != 0)
                    .then_some(unsafe { done.__bindgen_anon_1.imm_data }),
            );
            if rig.setup.kind == Kind::Ud {
                fields.extend([
                    name(done.src_qp),
                    done.slid.into(),
                    done.sl.into(),
                    done.dlid_path_bits.into(),
                ]);
            }
        } else if matches!(
            done.opcode,
            IBV_WC_RDMA_READ | IBV_WC_FETCH_ADD | IBV_WC_COMP_SWAP
        ) {
            fields.push(done.byte_len);
        }
        fields
            .into_iter()
            .map(u64::from)
            .chain([done.wr_id])
            .collect()
    }
}

/// Blanks the queue numbers. The engine packs an inline frame more tightly, so of a frame only the
/// flags count, and what goes on the wire.
fn without_numbers(wqe: &mut Vec<u8>, kind: Kind) {
    const UMR: u8 = 0x25;
    wqe[4..7].fill(0);
    match kind {
        _ if wqe[3] == UMR => wqe[68..71].fill(0),
        Kind::Ud => wqe[25..28].fill(0),
        Kind::XrcSender => wqe[16..20].fill(0),
        Kind::Ethernet => *wqe = vec![wqe[3], wqe[11], wqe[20]],
        _ => {}
    }
}
