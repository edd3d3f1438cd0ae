//! Turns a scripted request into the engine's types, of which each compiles to code of its own.

use std::fmt::Debug;

use mlx5_direct::transport::{
    Addressee, Carries, Datagram, DcInitiator, Paired, Reaches, Reliable, Sends, Unreliable,
    XrcSender,
};
use mlx5_direct::{
    Address, Batch, Buffer, BufferList, BufferPool, Destination, LocalKey, Payload, QueuePair,
    Region, RemoteAddress, RemoteKey, RemoteWrite, Request as Typed, Sge, SrqNumber, Window, op,
};

use super::canonical::Names;
use super::script::*;

pub struct Memory {
    pub names: Names,
    pub pool: BufferPool,
    pub arena: Region<RemoteWrite>,
    pub windows: Vec<Window>,
}

impl Memory {
    fn key(&self, piece: Piece) -> u32 {
        match piece.bad_key {
            true => BAD_KEY,
            false => self.arena.remote().start().key().get(),
        }
    }

    fn address(&self, piece: Piece) -> Address {
        Address::new(self.names.arena.address(piece.offset))
    }

    pub fn sge(&self, piece: Piece) -> Sge {
        let key = LocalKey::new(self.key(piece));
        Sge::new(self.address(piece), piece.len as u32, key)
    }

    fn remote(&self, piece: Piece) -> RemoteAddress {
        RemoteAddress::new(self.address(piece), RemoteKey::new(self.key(piece)))
    }

    fn bytes<'a>(&self, piece: Piece) -> &'a [u8] {
        // SAFETY: the device works only while it is stepped, and the result is used before that.
        unsafe { self.names.arena.bytes(piece.range()) }
    }

    /// A buffer that stands in for `piece`.
    pub fn buffer(&mut self, piece: Piece) -> Buffer {
        let buffer = self.pool.copy_of(self.bytes(piece)).unwrap();
        let address = Address::of(buffer.as_ptr()).get();
        self.names.buffers.push((address, piece));
        buffer
    }

    pub fn list(&mut self, pieces: &[Piece]) -> BufferList {
        pieces.iter().map(|&piece| self.buffer(piece)).collect()
    }

    /// Puts what a buffer holds now where the reference has it.
    pub fn copy_back(&self, mut buffer: Buffer) {
        buffer.clear();
        let address = Address::of(buffer.as_ptr()).get();
        let mut known = self.names.buffers.iter();
        let (_, piece) = known.find(|known| known.0 == address).unwrap();
        buffer.set_len(piece.len).unwrap();
        // SAFETY: the device works only while it is stepped.
        unsafe { self.names.arena.bytes(piece.range()) }.copy_from_slice(&buffer);
    }
}

/// Runs `$body` with `$payload` bound to the pieces in a form that the device may write.
macro_rules! with_sink {
    ($memory:expr, $form:expr, $pieces:expr, |$payload:ident| $body:expr) => {{
        macro_rules! run {
            ($value:expr) => {{
                let $payload = $value;
                $body
            }};
        }
        match $form {
            Form::Unit => run!(()),
            Form::Sge => run!($memory.sge($pieces[0])),
            Form::Sges => {
                let list: Vec<_> = $pieces.iter().map(|&piece| $memory.sge(piece)).collect();
                match list[..] {
                    [first, second] => run!(&[first, second]),
                    _ => run!(list.as_slice()),
                }
            }
            Form::Slice => run!($memory.arena.slice($pieces[0].range()).unwrap()),
            Form::Buffer => run!($memory.buffer($pieces[0])),
            Form::List => run!($memory.list($pieces)),
            form => unreachable!("{form:?} is not a sink"),
        }
    }};
}
pub(super) use with_sink;

/// As `with_sink`, in any form.
macro_rules! with_source {
    ($memory:expr, $request:expr, |$payload:ident| $body:expr) => {
        with_source!($memory, $request, |$payload| $body, 0 3 8 12 13 28 29 45 220)
    };
    ($memory:expr, $request:expr, |$payload:ident| $body:expr, $($len:literal)*) => {{
        const _: () = assert!(matches!(super::shape::ARRAY_LENGTHS, [$($len),*]));
        let pieces = &$request.pieces;
        match $request.form {
            $(Form::Array($len) => {
                let $payload: &[u8; $len] = $memory.bytes(pieces[0]).try_into().unwrap();
                $body
            })*
            Form::Bytes => {
                let $payload = $memory.bytes(pieces[0]);
                $body
            }
            Form::Parts => {
                let parts: Vec<&[u8]> = pieces.iter().map(|&piece| $memory.bytes(piece)).collect();
                let $payload = parts.as_slice();
                $body
            }
            Form::Frozen => {
                let $payload = $memory.buffer(pieces[0]).freeze();
                $body
            }
            form => with_sink!($memory, form, pieces, |$payload| $body),
        }
    }};
}

fn with_flags<O, P, D>(mut typed: Typed<O, P, D>, request: &Request) -> Typed<O, P, D> {
    if request.signaled {
        typed = typed.signaled();
    }
    if request.solicited {
        typed = typed.solicited();
    }
    if request.fence {
        typed = typed.fence();
    }
    typed
}

fn with_immediate<O: op::Message, P>(typed: Typed<O, P>, request: &Request) -> Typed<O, P> {
    match request.op {
        Op::Send | Op::Write => typed,
        _ => typed.immediate(request.operands[0] as u32),
    }
}

/// Prepares the request of `$posting` as `$make` says, and fires it. Half are prepared with another
/// payload and id, and patched, as `$patch` does with the rest.
macro_rules! fire {
    ($posting:ident, |$payload:ident, $wrong:ident| $make:expr, |$prepared:ident| $patch:expr) => {
        fire!($posting, |$payload, $wrong| $make, |$prepared| $patch, 0 12 13 44 45 220)
    };
    ($posting:ident, |$payload:ident, $wrong:ident| $make:expr, |$prepared:ident| $patch:expr, $($len:literal)*) => {{
        const _: () = assert!(matches!(super::shape::PREPARED_LENGTHS, [$($len),*]));
        let (request, Poster::Alone(qp)) = ($posting.request, &mut $posting.poster) else {
            unreachable!("a batch fires nothing");
        };
        let (bytes, $wrong) = ($posting.memory.bytes(request.pieces[0]), request.id % 2 == 0);
        match bytes.len() {
            $($len => {
                let $payload: &[u8; $len] = if $wrong { &[0xee; $len] } else { bytes.try_into().unwrap() };
                let typed = with_immediate($make, request).id(request.id + u64::from($wrong));
                let mut $prepared = with_flags(typed.to($posting.to), request).prepare();
                if $wrong {
                    $prepared.payload_mut().copy_from_slice(bytes);
                    $prepared.set_id(request.id);
                    $patch;
                }
                match request.form {
                    Form::Fired(_) => qp.fire(&$prepared).unwrap(),
                    _ => qp.trigger().unwrap().fire(&$prepared).unwrap(),
                }
            })*
            len => unreachable!("nothing is prepared with {len} bytes"),
        }
    }};
}

macro_rules! fire_send {
    ($posting:ident) => {
        fire!(
            $posting,
            |payload, wrong| Typed::send(payload),
            |prepared| {}
        )
    };
}

macro_rules! fire_message {
    ($posting:ident) => {
        if $posting.request.op.is_send() {
            fire_send!($posting)
        } else {
            let remote = $posting.memory.remote($posting.request.remote);
            let elsewhere = RemoteAddress::new(Address::new(u64::MAX), RemoteKey::new(u32::MAX));
            fire!(
                $posting,
                |payload, wrong| Typed::write(payload, if wrong { elsewhere } else { remote }),
                |prepared| prepared.set_remote(remote)
            )
        }
    };
}

enum Poster<'a, 'b, T: Sends> {
    Alone(&'a mut QueuePair<T>),
    Batch(&'a mut Batch<'b, T>),
}

/// One request on its way to a queue pair of the transport `T`, addressed with `D`.
pub struct Posting<'a, 'b, T: Sends, D> {
    poster: Poster<'a, 'b, T>,
    to: D,
    memory: &'a mut Memory,
    request: &'a Request,
}

impl<T: Sends + Reaches<D>, D: Addressee> Posting<'_, '_, T, D> {
    fn post<O: op::Op, P: Payload<Error: Debug>>(&mut self, typed: Typed<O, P>)
    where
        T: Carries<O>,
    {
        let typed = with_flags(typed.to(self.to).id(self.request.id), self.request);
        // SAFETY: the pieces are the round's own, and the device checks the faulty ones.
        let posted = unsafe {
            match &mut self.poster {
                Poster::Alone(qp) => qp.post_raw(typed),
                Poster::Batch(batch) => batch.post_raw(typed),
            }
        };
        posted.unwrap();
    }

    fn send(&mut self)
    where
        T: Carries<op::Send>,
    {
        with_source!(self.memory, self.request, |payload| {
            self.post(with_immediate(Typed::send(payload), self.request))
        });
    }

    fn write(&mut self)
    where
        T: Carries<op::Write>,
    {
        let remote = self.memory.remote(self.request.remote);
        with_source!(self.memory, self.request, |payload| {
            self.post(with_immediate(Typed::write(payload, remote), self.request))
        });
    }

    fn reliably(&mut self)
    where
        T: Carries<op::Send> + Carries<op::SendInvalidate> + Carries<op::Write>,
        T: Carries<op::Read> + Carries<op::Atomic>,
    {
        let request = self.request;
        let (remote, [operand, expected]) = (self.memory.remote(request.remote), request.operands);
        let key = self.memory.windows[SPARE_WINDOW].key();
        match request.op {
            Op::Send | Op::SendImmediate => self.send(),
            Op::Write | Op::WriteImmediate => self.write(),
            Op::SendInvalidate => with_source!(self.memory, request, |payload| {
                self.post(Typed::send_and_invalidate(payload, key))
            }),
            Op::Read => with_sink!(self.memory, request.form, &request.pieces, |into| {
                self.post(Typed::read(into, remote))
            }),
            op => with_sink!(self.memory, request.form, &request.pieces, |into| {
                self.post(match op {
                    Op::FetchAdd => Typed::fetch_add(into, remote, operand),
                    _ => Typed::compare_swap(into, remote, expected, operand),
                })
            }),
        }
    }
}

impl<T: Paired + Carries<op::Nop>> Posting<'_, '_, T, ()> {
    /// Posts the request if it is one that only RC and UC have, and otherwise runs `other`.
    fn paired_or(&mut self, other: impl FnOnce(&mut Self)) {
        let request = self.request;
        let (id, remote) = (request.id, self.memory.remote(request.remote));
        let word = |memory: &Memory| {
            u64::from_ne_bytes(memory.bytes(request.pieces[0]).try_into().unwrap())
        };
        let posted = match (request.op, request.form, &mut self.poster) {
            (Op::Nop, ..) => return self.post(Typed::nop()),
            (_, Form::Word, Poster::Alone(qp)) => qp.write_word(word(self.memory), remote),
            (_, Form::Word, Poster::Batch(batch)) => batch.write_word(word(self.memory), remote),
            (Op::BindType1 | Op::BindType2, _, Poster::Alone(qp)) => {
                let window = &mut self.memory.windows[request.window];
                let bound = qp.bind(window, request.remote.range(), request.access, id);
                bound.map(drop)
            }
            (Op::InvalidateType1 | Op::InvalidateType2, _, Poster::Alone(qp)) => {
                qp.invalidate(&mut self.memory.windows[request.window], id)
            }
            _ => return other(self),
        };
        posted.unwrap();
    }
}

/// A transport, with the requests that it carries.
pub trait Lane: Sends + Sized {
    type To<'a>: Copy;

    fn dispatch(posting: &mut Posting<'_, '_, Self, Self::To<'_>>);
}

macro_rules! lanes {
    ($($transport:ty, $to:ty, $fire:ident, |$posting:ident| $dispatch:expr;)*) => {$(
        impl Lane for $transport {
            type To<'a> = $to;

            fn dispatch($posting: &mut Posting<'_, '_, Self, Self::To<'_>>) {
                match $posting.request.form.is_prepared() {
                    true => $fire!($posting),
                    false => $dispatch,
                }
            }
        }
    )*};
}

lanes! {
    Reliable, (), fire_message, |posting| posting.paired_or(Posting::reliably);
    Unreliable, (), fire_message, |posting| posting.paired_or(|posting| match posting.request.op.is_send() {
        true => posting.send(),
        false => posting.write(),
    });
    Datagram, &'a Destination, fire_send, |posting| posting.send();
    XrcSender, SrqNumber, fire_message, |posting| posting.reliably();
    DcInitiator, &'a Destination<DcInitiator>, fire_message, |posting| posting.reliably();
}

pub fn post_group<T: Lane>(
    qp: &mut QueuePair<T>,
    to: T::To<'_>,
    memory: &mut Memory,
    group: &Group,
) {
    let mut post = |poster: Poster<'_, '_, T>, request: &Request| {
        let poster = match poster {
            Poster::Alone(qp) if request.op == Op::Flush => return qp.flush(request.id).unwrap(),
            poster => poster,
        };
        T::dispatch(&mut Posting {
            poster,
            to,
            memory,
            request,
        });
    };
    if group.drops_a_trigger {
        drop(qp.trigger().unwrap());
    }
    let alone = usize::from(group.ringing != Ringing::Batch);
    let (batched, last) = group.requests.split_at(group.requests.len() - alone);
    if !batched.is_empty() {
        let mut batch = qp.batch();
        for request in batched {
            post(Poster::Batch(&mut batch), request);
        }
        match group.ringing {
            Ringing::Deferred => batch.defer(),
            _ => batch.ring(),
        }
    }
    for request in last {
        post(Poster::Alone(qp), request);
    }
}
