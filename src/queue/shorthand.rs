//! The common requests as one call, on a queue pair and on a batch alike.

use super::transport::{Datagram, Paired, Reliable};
use super::{Batch, Destination, Inline, QueuePair, Request, SafePayload, Sink};
use crate::work::{PostError, RemoteAddress};

macro_rules! shorthands {
    ($poster:ident $(, $lifetime:lifetime)?) => {
        impl<T: Paired> $poster<$($lifetime,)? T> {
            /// Sends `payload`. Its completion carries `id`, and gives a buffer back.
            #[inline(always)]
            pub fn send<P: SafePayload>(&mut self, payload: P, id: u64) -> Result<(), P::Error> {
                self.post(Request::send(payload).id(id).signaled_unless_held())
            }

            /// Sends a copy of `data`. It yields no completion unless it fails.
            #[inline(always)]
            pub fn send_inline(&mut self, data: impl Inline) -> Result<(), PostError> {
                self.post(Request::send(data))
            }

            /// Writes `payload` to `remote`. Its completion carries `id`, and gives a buffer back.
            #[inline(always)]
            pub fn write<P: SafePayload>(&mut self, payload: P, remote: RemoteAddress, id: u64) -> Result<(), P::Error> {
                self.post(Request::write(payload, remote).id(id).signaled_unless_held())
            }

            /// Writes a copy of `data` to `remote`. It yields no completion unless it fails.
            #[inline(always)]
            pub fn write_inline(&mut self, data: impl Inline, remote: RemoteAddress) -> Result<(), PostError> {
                self.post(Request::write(data, remote))
            }

            /// Writes an aligned word, which a reader at the peer never sees torn. It yields no
            /// completion unless it fails.
            #[inline(always)]
            pub fn write_word(&mut self, value: u64, remote: RemoteAddress) -> Result<(), PostError> {
                if !remote.is_word_aligned() {
                    return Err(PostError::Misaligned);
                }
                self.write_inline(&value.to_ne_bytes(), remote)
            }
        }

        impl $poster<$($lifetime,)? Reliable> {
            /// Reads from `remote` as many bytes as `into` is long. Its completion carries `id`.
            #[inline(always)]
            pub fn read<P: SafePayload + Sink>(&mut self, into: P, remote: RemoteAddress, id: u64) -> Result<(), P::Error> {
                self.post(Request::read(into, remote).id(id).signaled_unless_held())
            }

            /// Adds `addend` to the word at `remote`. Its completion carries `id` and the old value.
            #[inline(always)]
            pub fn fetch_add<P: SafePayload + Sink>(
                &mut self,
                result: P,
                remote: RemoteAddress,
                addend: u64,
                id: u64,
            ) -> Result<(), P::Error> {
                self.post(Request::fetch_add(result, remote, addend).id(id))
            }

            /// Sets the word at `remote` to `new` if it is `expected`. Its completion carries `id`
            /// and the old value.
            #[inline(always)]
            pub fn compare_swap<P: SafePayload + Sink>(
                &mut self,
                result: P,
                remote: RemoteAddress,
                expected: u64,
                new: u64,
                id: u64,
            ) -> Result<(), P::Error> {
                self.post(Request::compare_swap(result, remote, expected, new).id(id))
            }
        }

        impl $poster<$($lifetime,)? Datagram> {
            /// Sends `payload` to `to`. Its completion carries `id`, and gives a buffer back.
            #[inline(always)]
            pub fn send_to<P: SafePayload>(&mut self, payload: P, to: &Destination, id: u64) -> Result<(), P::Error> {
                self.post(Request::send(payload).id(id).signaled_unless_held().to(to))
            }

            /// Sends a copy of `data` to `to`. It yields no completion unless it fails.
            #[inline(always)]
            pub fn send_inline_to(&mut self, data: impl Inline, to: &Destination) -> Result<(), PostError> {
                self.post(Request::send(data).to(to))
            }
        }
    };
}

shorthands!(QueuePair);
shorthands!(Batch, '_);

impl<O, P: SafePayload> Request<O, P> {
    /// Makes sure of a completion. A buffer has one anyway, and in a batch can share its CQE.
    #[inline(always)]
    pub(super) fn signaled_unless_held(self) -> Self {
        match self.payload.held() == crate::memory::RawHeld::NOTHING {
            true => self.signaled(),
            false => self,
        }
    }
}
