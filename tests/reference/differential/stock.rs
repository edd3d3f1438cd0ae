//! The side that posts through libmlx5.

use mlx5_direct::{Operation, Status};
use mlx5_reference::sys::*;
use mlx5_reference::{self as reference, Action, Capacity, Interface, Kind, QueuePair, Target};
use mlx5_softnic::Link;

use super::canonical::{Area, Names};
use super::engine::Port;
use super::script::*;

/// Far more than are ever unsignalled in a row.
const SEND_DEPTH: u32 = 128;

pub struct Stock {
    setup: Setup,
    names: Names,
    requester: QueuePair,
    responder: QueuePair,
    shared: Option<reference::SharedQueue>,
    cqs: [reference::CompletionQueue; 2],
    handle: reference::AddressHandle,
    windows: Vec<reference::Window>,
    arena: reference::Region,
    _memory: memmap2::MmapMut,
}

impl Stock {
    pub fn new(name: &str, setup: Setup, port: Port) -> Self {
        let device = reference::Device::open(name);
        let mut memory = memmap2::MmapMut::map_anon(ARENA_BYTES + WINDOWED_BYTES).unwrap();
        let (arena_bytes, windowed_bytes) = memory.split_at_mut(ARENA_BYTES);
        let (arena_bytes, windowed_bytes) = (&raw mut *arena_bytes, &raw mut *windowed_bytes);
        let remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
        // SAFETY: the memory is dropped last, and is reached only through pointers.
        let (arena, windowed) = unsafe {
            (
                device.register(arena_bytes, IBV_ACCESS_LOCAL_WRITE | remote),
                device.register(windowed_bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND),
            )
        };
        let kinds = (0..WINDOWS).map(|index| [IBV_MW_TYPE_1, IBV_MW_TYPE_2][index.min(1)]);
        let windows: Vec<_> = kinds.map(|kind| device.window(&windowed, kind)).collect();

        let cqs = [(); 2].map(|()| device.completion_queue(64));
        let (depth, scatter) = (RECEIVE_DEPTH as u32, setup.max_scatter() as u32);
        let domain = (setup.transport == Transport::Xrc).then(|| device.xrc_domain());
        let shared = setup.is_shared().then(|| {
            let xrc = domain.as_ref().map(|domain| (domain, &cqs[1]));
            reference::SharedQueue::new(&device, depth, scatter, xrc)
        });
        let (asking, answering) = match setup.transport {
            Transport::Rc => (Kind::Rc, Kind::Rc),
            Transport::Uc => (Kind::Uc, Kind::Uc),
            Transport::Ud => (Kind::Ud, Kind::Ud),
            Transport::Xrc => (Kind::XrcSender, Kind::XrcTarget),
            Transport::Dc => (Kind::DcInitiator, Kind::DcTarget { key: DC_KEY }),
        };
        let sending = Capacity {
            max_send_wr: SEND_DEPTH,
            max_send_sge: MAX_GATHER as u32,
            max_inline_data: MAX_INLINE as u32,
            ..Capacity::default()
        };
        let mut receiving = Capacity::default();
        if shared.is_none() {
            (receiving.max_recv_wr, receiving.max_recv_sge) = (depth, scatter);
        }
        if setup.transport != Transport::Dc {
            (receiving.max_send_wr, receiving.max_send_sge) = (1, 1);
        }
        let requester = QueuePair::new(&device, asking, sending, &cqs[0], None);
        let responder = match &domain {
            Some(domain) => QueuePair::xrc_target(&device, domain),
            None => QueuePair::new(&device, answering, receiving, &cqs[1], shared.as_ref()),
        };
        let route = route(setup.link, port);
        for (qp, peer) in [(&responder, &requester), (&requester, &responder)] {
            qp.connect(&reference::Connection {
                route,
                peer: peer.number(),
                qkey: QKEY,
                rnr_retries: RNR_RETRIES,
            });
        }
        Self {
            setup,
            names: Names {
                requester: requester.number(),
                responder: responder.number(),
                xrc_queue: domain.map_or(0, |_| shared.as_ref().unwrap().number()),
                arena: Area::of(arena_bytes, Some(arena.local_key())),
                windowed: Area::of(windowed_bytes, Some(windowed.local_key())),
                windows: windows.iter().map(reference::Window::key).collect(),
                ..Names::default()
            },
            requester,
            responder,
            shared,
            cqs,
            handle: device.address_handle(route),
            windows,
            arena,
            _memory: memory,
        }
    }

    fn sge(&self, piece: &Piece) -> ibv_sge {
        ibv_sge {
            addr: self.names.arena.address(piece.offset),
            length: piece.len as u32,
            lkey: match piece.bad_key {
                true => BAD_KEY,
                false => self.arena.local_key(),
            },
        }
    }

    fn send(&self, request: &Request) -> reference::Send<'_> {
        let ([operand, expected], window) = (request.operands, &self.windows[request.window]);
        let flags = [
            (
                request.signaled || request.form.is_held(),
                IBV_SEND_SIGNALED,
            ),
            (request.solicited, IBV_SEND_SOLICITED),
            (request.fence, IBV_SEND_FENCE),
            (request.form.is_inline(), IBV_SEND_INLINE),
        ];
        reference::Send {
            id: request.id,
            action: match request.op {
                Op::Send => Action::Send,
                Op::SendImmediate => Action::SendImmediate(operand as u32),
                Op::SendInvalidate => Action::SendInvalidate(self.windows[SPARE_WINDOW].key()),
                Op::Write => Action::Write,
                Op::WriteImmediate => Action::WriteImmediate(operand as u32),
                Op::Read => Action::Read,
                Op::FetchAdd => Action::FetchAdd(operand),
                Op::CompareSwap => Action::CompareSwap {
                    expected,
                    new: operand,
                },
                Op::Nop | Op::Flush => Action::Nop,
                Op::BindType1 | Op::BindType2 => Action::Bind {
                    window,
                    address: self.names.windowed.address(request.remote.offset),
                    len: request.remote.len as u64,
                    access: request.access.bits(),
                },
                Op::InvalidateType1 | Op::InvalidateType2 => Action::Invalidate(window),
            },
            flags: flags.iter().filter(|flag| flag.0).map(|flag| flag.1).sum(),
            pieces: request.pieces.iter().map(|piece| self.sge(piece)).collect(),
            remote: (
                self.names.arena.address(request.remote.offset),
                match request.remote.bad_key {
                    true => BAD_KEY,
                    false => self.arena.remote_key(),
                },
            ),
        }
    }

    fn success(&self, done: &ibv_wc, round: &Round) -> Success {
        let op = || {
            round
                .requests()
                .find(|sent| sent.id == done.wr_id)
                .unwrap()
                .op
        };
        let has = |flag: u32| done.wc_flags & flag != 0;
        // SAFETY: both members of the union are plain words.
        let word = unsafe { done.__bindgen_anon_1.imm_data };
        let is_receive = done.wr_id & RECEIVE_ID != 0;
        let is_datagram = is_receive && self.setup.transport == Transport::Ud;
        Success {
            operation: match done.opcode {
                IBV_WC_SEND => Operation::Send,
                IBV_WC_RDMA_WRITE => Operation::Write,
                IBV_WC_RDMA_READ => Operation::Read,
                IBV_WC_FETCH_ADD => Operation::FetchAdd,
                IBV_WC_COMP_SWAP => Operation::CompareSwap,
                IBV_WC_BIND_MW if op() == Op::InvalidateType1 => Operation::Invalidate,
                IBV_WC_BIND_MW => Operation::Bind,
                IBV_WC_LOCAL_INV => Operation::Invalidate,
                IBV_WC_DRIVER2 if op() == Op::Flush => Operation::Flush,
                IBV_WC_DRIVER2 => Operation::Nop,
                IBV_WC_RECV => Operation::Receive,
                IBV_WC_RECV_RDMA_WITH_IMM => Operation::ReceiveWrite,
                other => panic!("libmlx5 reported the opcode {other}"),
            },
            received_len: is_receive
                .then(|| done.byte_len as usize - GRH_BYTES * usize::from(is_datagram)),
            immediate: (is_receive && has(IBV_WC_WITH_IMM)).then(|| u32::from_be(word)),
            invalidated_key: has(IBV_WC_WITH_INV).then(|| self.names.window_key(word)),
            sender: is_datagram.then(|| Sender {
                qp: self.names.qp(done.src_qp),
                lid: (self.setup.link == Link::InfiniBand).then_some(done.slid),
                has_gid: has(IBV_WC_GRH),
            }),
        }
    }
}

impl Side for Stock {
    fn names(&mut self) -> &mut Names {
        &mut self.names
    }

    fn receive(&mut self, round: &Round) {
        let receives = round.receives.iter().map(|receive| {
            let pieces = receive.pieces.iter();
            let pieces = pieces.filter(|piece| piece.len > 0 || self.shared.is_none());
            reference::Receive {
                id: receive.id,
                pieces: pieces.map(|piece| self.sge(piece)).collect(),
            }
        });
        let receives: Vec<_> = receives.collect();
        // SAFETY: the pieces are the round's own.
        unsafe {
            match &self.shared {
                Some(shared) => shared.receive(&receives),
                None => self.responder.receive(&receives),
            }
        }
    }

    fn fail(&mut self, end: End) {
        match end {
            End::Requester => self.requester.fail(),
            End::Responder => self.responder.fail(),
        }
    }

    fn post(&mut self, group: &Group) {
        let requests: Vec<_> = group.requests.iter().map(|one| self.send(one)).collect();
        let target = match self.setup.transport {
            Transport::Rc | Transport::Uc => Target::Peer,
            Transport::Ud => Target::Datagram(&self.handle, self.names.responder, QKEY),
            Transport::Xrc => Target::Xrc(self.names.xrc_queue),
            Transport::Dc => Target::Dc(&self.handle, self.names.responder, DC_KEY),
        };
        let has_nop = requests.iter().any(|one| matches!(one.action, Action::Nop));
        let interface = match group.through_builder || has_nop || matches!(target, Target::Dc(..)) {
            true => Interface::Builder,
            false => Interface::PostSend,
        };
        // SAFETY: the pieces are the round's own, and the device checks the faulty ones.
        unsafe { self.requester.send(&requests, target, interface) };
    }

    fn poll(&mut self, round: &Round) -> Vec<Outcome> {
        let completions = self.cqs.iter();
        let completions = completions.flat_map(|cq| std::iter::from_fn(|| cq.poll()));
        let outcomes = completions.map(|done| Outcome {
            id: done.wr_id,
            qp: self.names.qp(done.qp_num),
            result: match done.status {
                IBV_WC_SUCCESS => Ok(self.success(&done, round)),
                code => Err((status(code), done.vendor_err)),
            },
        });
        let outcomes = outcomes.collect();
        // SAFETY: the device has nothing left to do.
        unsafe { self.requester.zero_send_ring() };
        outcomes
    }
}

fn route(link: Link, port: Port) -> ibv_ah_attr {
    let mut route = ibv_ah_attr {
        dlid: port.lid,
        sl: SERVICE_LEVEL,
        port_num: 1,
        ..Default::default()
    };
    if link == Link::Roce {
        route.is_global = 1;
        route.grh = ibv_global_route {
            dgid: ibv_gid { raw: port.gid },
            flow_label: FLOW_LABEL,
            sgid_index: port.gid_index,
            hop_limit: HOP_LIMIT,
            traffic_class: TRAFFIC_CLASS,
        };
    }
    route
}

fn status(code: ibv_wc_status) -> Status {
    match code {
        IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        IBV_WC_LOC_QP_OP_ERR => Status::LocalOperation,
        IBV_WC_LOC_PROT_ERR => Status::LocalProtection,
        IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        IBV_WC_MW_BIND_ERR => Status::WindowBind,
        IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        IBV_WC_LOC_ACCESS_ERR => Status::LocalAccess,
        IBV_WC_REM_INV_REQ_ERR => Status::RemoteInvalidRequest,
        IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        IBV_WC_REM_OP_ERR => Status::RemoteOperation,
        IBV_WC_RETRY_EXC_ERR => Status::RetriesExceeded,
        IBV_WC_RNR_RETRY_EXC_ERR => Status::ReceiverNotReady,
        IBV_WC_REM_ABORT_ERR => Status::RemoteAborted,
        other => panic!("libmlx5 reported the status {other}"),
    }
}
